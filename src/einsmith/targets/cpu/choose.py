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
from einsmith.targets.cpu.tasks import FEW_THREADS, ranking_cycles, threads_for


class CpuCandidate(Protocol):
    estimate: CpuEstimate

    def schedule(self, threads: int) -> CpuSchedule: ...


# A prospect is a lower bound on a candidate's cycles, and a function that builds the candidate with
# enough blocks for a number of threads.
Prospect = tuple[float, Callable[[int], CpuCandidate]]

# A candidate that cannot gain a tenth repays no planning, unless that is for a kernel's constants.
_WORTH_ESTIMATING = 0.9
_OVER_THE_BOUND = 2  # An estimate is typically this many times its lower bound.
_FINER = (1, 2, 4, 16)  # Uneven blocks are made again for this many times the threads.


def choose(view: View, machine: Machine, threads: int, may_split: bool = True) -> CpuSchedule:
    """Returns the cheapest schedule. A view with bounds must suit the direct kernel."""
    prospects = _most_promising_first(view, machine, may_split)
    best = _best(view, prospects, machine, threads).schedule(threads)
    for at_best, work_out in prospects:
        if not best.is_even and at_best < best.cycles * threads:
            best = _evened(best, work_out, threads)
    return best


def best_cycles(view: View, machine: Machine, threads: int) -> float:
    """Returns the least cycles, summed over all threads, or infinity if no kernel suits."""
    prospects = _most_promising_first(view, machine)
    return _cycles(_best(view, prospects, machine, threads)) if prospects else inf


def all_schedules(view: View, machine: Machine, threads: int) -> list[CpuSchedule]:
    """Returns every candidate's schedule, least work first, even those that `choose` prunes."""
    prospects = _most_promising_first(view, machine)
    built = [(work_out(_busy(prospects, machine, threads)), work_out) for _, work_out in prospects]
    return [
        _evened(candidate.schedule(threads), work_out, threads)
        for candidate, work_out in sorted(built, key=lambda x: _cycles(x[0]))
        if _cycles(candidate) < inf
    ]


def _best(view: View, prospects: list[Prospect], machine: Machine, threads: int) -> CpuCandidate:
    (_, first), *others = prospects
    best = first(busy := _busy(prospects, machine, threads))
    worth = 1 if any(view.constants) else _WORTH_ESTIMATING
    for at_best, work_out in others:
        if at_best < worth * _cycles(best):
            best = min(best, work_out(busy), key=_cycles)
    return best


def _busy(prospects: list[Prospect], machine: Machine, threads: int) -> int:
    """Guesses how many threads the work repays, so that blocks are not made small for the rest."""
    if threads <= FEW_THREADS:
        return threads
    return max(FEW_THREADS, threads_for(machine.costs, _OVER_THE_BOUND * prospects[0][0], threads))


def _evened(
    best: CpuSchedule, work_out: Callable[[int], CpuCandidate], threads: int
) -> CpuSchedule:
    """Tries a candidate with smaller and smaller blocks, while the best schedule is uneven."""
    for finer in _FINER:
        if not best.is_even and _cycles(candidate := work_out(finer * threads)) < inf:
            best = min(best, candidate.schedule(threads), key=ranking_cycles)
    return best


def _most_promising_first(view: View, machine: Machine, may_split: bool = True) -> list[Prospect]:
    g = Geometry(view, machine, may_split)
    every: list[Prospect]
    if view.bounds:
        # `einsum` should not wait for this import.
        from einsmith.targets.cpu.direct.choose import direct_candidates

        every = list(direct_candidates(g))
    else:
        every = [*gemm_candidates(g), *stream_candidates(g)]
    return sorted(every, key=itemgetter(0))


def _cycles(candidate: CpuCandidate) -> float:
    return candidate.estimate.cycles
