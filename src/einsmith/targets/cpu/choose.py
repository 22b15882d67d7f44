"""Enumerates, prunes and ranks the schedules for a view."""

from einsmith.planning.view import View
from einsmith.targets.cpu import packed, stream
from einsmith.targets.cpu.geometry import Geometry
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import Schedule

Candidate = packed.Candidate | stream.Candidate


def choose(view: View, machine: Machine, threads: int) -> Schedule:
    return _ranked(Geometry(view, machine), threads, prune=True)[0].schedule(threads)


def all_schedules(view: View, machine: Machine, threads: int) -> list[Schedule]:
    """Every candidate, best first, with those that `choose` does not stop to price."""
    ranked = _ranked(Geometry(view, machine), threads, prune=False)
    return [candidate.schedule(threads) for candidate in ranked]


def _ranked(g: Geometry, threads: int, prune: bool) -> list[Candidate]:
    candidates: list[Candidate] = []
    is_matrix_product = bool(g.m and g.n)
    if g.view.has_b and (is_matrix_product or not prune):
        candidates += packed.candidates(g, threads)
    # Streaming loads both operands for every multiply-add, so it cannot beat a cycle a vector.
    streaming_at_best = g.view.multiply_adds / g.lanes * g.parts * 1.3
    core = [c.estimate.arithmetic + c.estimate.rearranging for c in candidates]
    if not prune or not candidates or min(core) > streaming_at_best:
        candidates += stream.candidates(g, threads)
    return sorted(candidates, key=lambda candidate: candidate.estimate.cycles)
