"""Enumerates, prunes and ranks the schedules for a view."""

from einsmith.planning.view import View
from einsmith.targets.cpu import packed, stream
from einsmith.targets.cpu.geometry import Geometry
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import Schedule

Candidate = packed.Candidate | stream.Candidate


def choose(view: View, machine: Machine, threads: int) -> Schedule:
    g = Geometry(view, machine)
    candidates: list[Candidate] = []
    if g.m and g.n:
        candidates += packed.candidates(g, threads)
    if not candidates or min(map(_cycles, candidates)) > 1.15 * stream.at_best(g).cycles:
        candidates += stream.candidates(g, threads)
    return min(candidates, key=_cycles).schedule(threads)


def all_schedules(view: View, machine: Machine, threads: int) -> list[Schedule]:
    """Every candidate, best first, with those that `choose` does not stop to price."""
    g = Geometry(view, machine)
    candidates: list[Candidate] = [*stream.candidates(g, threads)]
    if g.m and g.n:
        candidates += packed.candidates(g, threads)
    return [candidate.schedule(threads) for candidate in sorted(candidates, key=_cycles)]


def _cycles(candidate: Candidate) -> float:
    return candidate.estimate.cycles
