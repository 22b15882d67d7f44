"""Times launches between two events on their stream, without making the host wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from einsmith.runtime import recording
from einsmith.runtime.gpu.driver import Card, api, check
from einsmith.runtime.work import Work


class EventInterval:
    """It is made and marked in its card's context."""

    def __init__(self, card: Card, stream: int) -> None:
        self._cuda, self._card, self._stream = api(), card, stream
        self._events: list[Any] = []

    def mark(self) -> None:
        """Once at its start, and once at its end."""
        self._events.append(check(self._cuda.cuEventCreate(0), "create an event"))
        check(self._cuda.cuEventRecord(self._events[-1], self._stream), "record an event")

    def has_ended(self) -> bool:
        return not self._cuda.cuEventQuery(self._events[-1])[0]

    def wait(self) -> None:
        with self._card.made_current():
            check(self._cuda.cuEventSynchronize(self._events[-1]), "finish a profiled call")

    def seconds(self) -> float:
        """It must have ended."""
        with self._card.made_current():
            return float(check(self._cuda.cuEventElapsedTime(*self._events), "time a call")) / 1e3

    def __del__(self) -> None:
        for event in self._events:
            self._cuda.cuEventDestroy(event)


@contextmanager
def profiled(describe: Callable[[], Work], card: Card, stream: int) -> Iterator[None]:
    """While a CUDA graph is captured nothing runs, so there is nothing to time."""
    call = recording.current_call()
    if not call or check(api().cuStreamIsCapturing(stream), "ask about a stream"):
        if call:
            call.describe = None
        yield
        return
    interval = EventInterval(card, stream)
    interval.mark()
    yield
    interval.mark()
    call.describe, call.interval = describe, interval
