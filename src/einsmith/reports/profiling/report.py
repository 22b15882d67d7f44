"""`profile`, and the report that it fills."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from einsmith.ir.dtypes import name_of
from einsmith.reports.facts import Facts
from einsmith.reports.profiling import table
from einsmith.reports.profiling.tallies import Tallies, Tally
from einsmith.runtime import plan_cache, recording
from einsmith.runtime.floor import floor_at
from einsmith.runtime.work import Work


class Report:
    """Prints as a table, and renders as one in a notebook. Read early, it has the calls so far."""

    def __init__(self) -> None:
        self._tallies, self._start = Tallies(), perf_counter()
        self._end: float | None = None

    @property
    def data(self) -> Facts:
        """Gives the report as plain data, with every row and nothing shortened."""
        elapsed = (self._end or perf_counter()) - self._start
        kinds, lumped = self._tallies.read()
        every = [lumped, *(tally for _, tally in kinds)]
        places = {(work.place, work.dtype): 0 for work, tally in kinds if tally.calls}
        return {
            "elapsed_seconds": elapsed,
            "calls": sum(x.calls for x in every),
            "seconds": sum(x.seconds for x in every),
            "planning_seconds": sum(x.planning_seconds for x in every),
            "contractions": [_row(work, tally) for work, tally in kinds],
            "floors": [
                {
                    "device": place.name,
                    "threads": place.threads or None,
                    "dtype": name_of(dtype),
                    "precision": "tf32" if place.allows_tf32 else None,
                    **floor_at(place, dtype).facts(),
                }
                for place, dtype in places
            ],
        }

    def __repr__(self) -> str:
        return table.as_text(self.data)

    def _repr_html_(self) -> str:
        return table.as_html(self.data)


def _row(work: Work, tally: Tally) -> Facts:
    floor = floor_at(work.place, work.dtype) if tally.calls else None
    least = floor.seconds(work.flops, work.bytes) * tally.calls if floor else 0.0
    return {
        "contraction": work.text,
        "sizes": dict(work.sizes),
        "shapes": [None if shape is None else list(shape) for shape in work.shapes],
        "dtype": name_of(work.dtype),
        "device": work.place.name,
        "route": work.route,
        "calls": tally.calls,
        "seconds": tally.seconds,
        "planning_seconds": tally.planning_seconds,
        "flops": work.flops * tally.calls,
        "bytes": work.bytes * tally.calls,
        "floor_seconds": least,
        "over_floor": tally.seconds / least if least else None,
        "bound": floor.bound(work.flops, work.bytes) if floor and least else None,
    }


@contextmanager
def profile() -> Iterator[Report]:
    """`with profile() as report:` times every contraction in the block, from any thread.

    The report lists them by their total time, with their routes and their distance from the floor.
    """
    report = Report()
    listener = report._tallies.add
    recording.listeners.append(listener)
    try:
        plan_cache.shortcuts.clear()
        yield report
    finally:
        report._end = perf_counter()
        if listener in recording.listeners:  # A forked child has no listeners.
            recording.listeners.remove(listener)
