"""Enumerates, prunes and ranks the schedules for a view."""

from collections.abc import Callable
from math import inf
from operator import itemgetter
from typing import Protocol

from einsmith.planning.view import View
from einsmith.targets.cpu.gemm.choose import gemm_candidates
from einsmith.targets.cpu.geometry import Geometry
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import CpuEstimate, CpuSchedule
from einsmith.targets.cpu.stream.choose import stream_candidates


class CpuCandidate(Protocol):
    estimate: CpuEstimate

    def schedule(self, threads: int) -> CpuSchedule: ...


# A prospect is a lower bound on a candidate's cycles, and a function that builds the candidate.
Prospect = tuple[float, Callable[[], CpuCandidate]]

_WORTH_ESTIMATING = 0.9  # A candidate that cannot gain a tenth does not repay the planning.


def choose(view: View, machine: Machine, threads: int) -> CpuSchedule:
    """Returns the cheapest schedule. A view with bounds must suit the direct kernel."""
    return _best(_most_promising_first(view, machine, threads)).schedule(threads)


def best_cycles(view: View, machine: Machine, threads: int) -> float:
    """Returns the least cycles, summed over all threads, or infinity if no kernel suits."""
    prospects = _most_promising_first(view, machine, threads)
    return _cycles(_best(prospects)) if prospects else inf


def _best(prospects: list[Prospect]) -> CpuCandidate:
    (_, first), *others = prospects
    best = first()
    for at_best, work_out in others:
        if at_best < _WORTH_ESTIMATING * _cycles(best):
            best = min(best, work_out(), key=_cycles)
    return best


def all_schedules(view: View, machine: Machine, threads: int) -> list[CpuSchedule]:
    """Returns every candidate's schedule, best first, even those that `choose` prunes."""
    candidates = [work_out() for _, work_out in _most_promising_first(view, machine, threads)]
    return [x.schedule(threads) for x in sorted(candidates, key=_cycles) if _cycles(x) < inf]


def _most_promising_first(view: View, machine: Machine, threads: int) -> list[Prospect]:
    g = Geometry(view, machine)
    every: list[Prospect]
    if view.bounds:
        # `einsum` should not wait for this import.
        from einsmith.targets.cpu.direct.choose import direct_candidates

        every = list(direct_candidates(g, threads))
    else:
        every = [*gemm_candidates(g, threads), *stream_candidates(g, threads)]
    return sorted(every, key=itemgetter(0))


def _cycles(candidate: CpuCandidate) -> float:
    return candidate.estimate.cycles
