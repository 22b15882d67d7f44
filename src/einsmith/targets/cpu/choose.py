"""Enumerates, prunes and ranks the schedules for a view."""

from collections.abc import Callable
from math import inf
from operator import itemgetter
from typing import Protocol

from einsmith.planning.view import View
from einsmith.targets.cpu import packed, stream
from einsmith.targets.cpu.geometry import Geometry
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import Estimate, Schedule


class Candidate(Protocol):
    estimate: Estimate

    def schedule(self, threads: int) -> Schedule: ...


Prospect = tuple[float, Callable[[], Candidate]]  # its cycles at best, and how to work it out

_WORTH_PRICING = 0.9  # a candidate that cannot gain a tenth does not repay the planning


def choose(view: View, machine: Machine, threads: int) -> Schedule:
    """A view with bounds must be one that the window kernel takes."""
    return _best(_most_promising_first(view, machine, threads)).schedule(threads)


def best_cycles(view: View, machine: Machine, threads: int) -> float:
    """Summed over all threads; infinite if no kernel takes the view."""
    prospects = _most_promising_first(view, machine, threads)
    return _cycles(_best(prospects)) if prospects else inf


def _best(prospects: list[Prospect]) -> Candidate:
    (_, first), *others = prospects
    best = first()
    for at_best, work_out in others:
        if at_best < _WORTH_PRICING * _cycles(best):
            best = min(best, work_out(), key=_cycles)
    return best


def all_schedules(view: View, machine: Machine, threads: int) -> list[Schedule]:
    """Every candidate, best first, with those that `choose` does not stop to price."""
    candidates = [work_out() for _, work_out in _most_promising_first(view, machine, threads)]
    return [x.schedule(threads) for x in sorted(candidates, key=_cycles) if _cycles(x) < inf]


def _most_promising_first(view: View, machine: Machine, threads: int) -> list[Prospect]:
    g = Geometry(view, machine)
    every: list[Prospect]
    if view.bounds:
        from einsmith.targets.cpu import window  # which `einsum` should not wait to import

        every = list(window.candidates(g, threads))
    else:
        every = [*packed.candidates(g, threads), *stream.candidates(g, threads)]
    return sorted(every, key=itemgetter(0))


def _cycles(candidate: Candidate) -> float:
    return candidate.estimate.cycles
