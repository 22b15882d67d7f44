"""What a stage is given, and how its time ends."""

import faulthandler
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import time
from typing import NamedTuple

from runner.archive import Archive

ROOT = Path(__file__).parents[3]

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_GRACE_SECONDS = 15  # for ending the processes and writing the summary


class Stage(NamedTuple):
    archive: Archive
    scratch: Path
    started: float  # as a Unix time
    seconds: float
    timeout: float  # for one test, or for one request to a benchmark's process
    is_emulated: bool
    tests: Sequence[str]
    sanitizer: str
    cases: str

    def say(self, text: str) -> None:
        print(f"{time() - self.started:4.0f} s  {text}", flush=True)


class OutOfTime(BaseException):
    """It is no `Exception`, so that nothing on the way takes it for a failure of its own."""


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off the time limit and Ctrl-C, so that a result which was read also gets written."""
    pending: list[int] = []
    handlers = {
        number: signal.signal(number, lambda arrived, _: pending.append(arrived))
        for number in (signal.SIGALRM, *STOPPING_SIGNALS)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if pending:
        signal.raise_signal(pending[0])


@contextmanager
def time_limit(stage: Stage) -> Iterator[None]:
    """Raises `OutOfTime` wherever the stage then is."""

    def ring(*_: object) -> None:
        raise OutOfTime

    left = max(stage.started + stage.seconds - time(), 0.01)
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, left)
    faulthandler.dump_traceback_later(left + _GRACE_SECONDS, exit=True)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
