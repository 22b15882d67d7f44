"""Adds up calls as they end, in memory that does not grow with their number."""

import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from einsmith.runtime.recording import RecordedCall
from einsmith.runtime.work import Work

if TYPE_CHECKING:
    from einsmith.runtime.recording import Interval

MAX_KINDS = 10_000
_FEWEST_TO_COLLECT = 64  # A GPU's pending calls are collected once there are this many.


@dataclass(slots=True)
class Tally:
    calls: int = 0
    seconds: float = 0.0
    planning_seconds: float = 0.0

    def add(self, calls: int, seconds: float, planning_seconds: float) -> None:
        self.calls += calls
        self.seconds += seconds
        self.planning_seconds += planning_seconds


class Tallies:
    """One for each kind of call. Past `MAX_KINDS`, the quicker half are lumped together."""

    def __init__(self) -> None:
        self._kinds: dict[Work, Tally] = {}
        self._lumped = Tally()
        self._on_gpu: list[tuple[Work, Interval]] = []
        self._collect_at = _FEWEST_TO_COLLECT
        self._lock = threading.RLock()  # A signal's handler may contract too.

    def add(self, work: Work, call: RecordedCall) -> None:
        with self._lock:
            seconds = 0.0 if call.interval or not call.runs else call.seconds
            self._tally(work).add(call.runs, seconds, call.planning_seconds)
            if call.interval:
                self._on_gpu.append((work, call.interval))
            if len(self._on_gpu) >= self._collect_at:
                self._collect()

    def _tally(self, work: Work) -> Tally:
        tally = self._kinds.get(work)
        if tally is None:
            if len(self._kinds) >= MAX_KINDS:
                for other, quick in self._by_time()[MAX_KINDS // 2 :]:
                    self._lumped.add(quick.calls, quick.seconds, quick.planning_seconds)
                    del self._kinds[other]
            tally = self._kinds[work] = Tally()
        return tally

    def _collect(self) -> None:
        """Takes the times of the calls that a GPU has finished, and waits for none."""
        queued, self._on_gpu = self._on_gpu, []
        for work, interval in queued:
            if interval.has_ended():
                self._tally(work).seconds += interval.seconds()
            else:
                self._on_gpu.append((work, interval))
        self._collect_at = max(_FEWEST_TO_COLLECT, 2 * len(self._on_gpu))

    def _by_time(self) -> list[tuple[Work, Tally]]:
        return sorted(self._kinds.items(), key=lambda kind: -kind[1].seconds)

    def read(self) -> tuple[list[tuple[Work, Tally]], Tally]:
        """Waits for the GPU. Returns each kind, the slowest first, and those that were lumped."""
        for _, interval in list(self._on_gpu):
            interval.wait()
        with self._lock:
            self._collect()
            return [(work, replace(x)) for work, x in self._by_time()], replace(self._lumped)
