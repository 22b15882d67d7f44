"""What it costs, in cycles of one core, to move data: through the caches, and into vectors."""

from math import gcd, prod
from typing import NamedTuple

from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, ceil_div
from einsmith.targets.cpu.machine import PIECE_BYTES, Machine


class Level(NamedTuple):
    bytes_per_cycle: float
    restart_bytes: int  # starting a new run costs as much as reading this many bytes more


L2, L3, DRAM = Level(32, 48), Level(12, 160), Level(3.6, 400)


def level_holding(size: float, machine: Machine) -> Level:
    """Other cores and other data share the last cache, so only some of it counts."""
    if size <= machine.l2_bytes:
        return L2
    return L3 if size <= min(machine.l3_bytes // 2, 24 << 20) else DRAM


def memory_cycles(size: float, run_bytes: int, level: Level) -> float:
    return size * (1 + level.restart_bytes / run_bytes) / level.bytes_per_cycle


class Lanes(NamedTuple):
    """How a block of one group is laid into vectors: `slots` in tables.h."""

    order: Ids
    run_rank: int
    run: int  # positions in a run
    slots: int  # vectors in a full block
    total_slots: int  # in all blocks together


def lay_lanes(geometry: Geometry, order: Ids, blocks: Blocks, run_rank: int) -> Lanes:
    run_axes, other_axes = order[:run_rank], order[run_rank:]
    run = prod([blocks[at] for at in run_axes])
    per_run = ceil_div(run, geometry.lanes)
    whole_runs, rest = divmod(geometry.count(run_axes), run)
    total = (whole_runs * per_run + ceil_div(rest, geometry.lanes)) * geometry.count(other_axes)
    return Lanes(order, run_rank, run, per_run * prod([blocks[at] for at in other_axes]), total)


def order_for_lanes(geometry: Geometry, lead: int, then: int, ids: Ids, blocks: Blocks) -> Ids:
    """The axes that are adjacent in one tensor, and then the rest in another's order."""
    by_lead = geometry.ordered_by(lead, ids)
    rank = max(1, geometry.adjacent(lead, by_lead, blocks)[0])
    while rank > 1 and blocks[by_lead[rank - 1]] == 1:
        rank -= 1
    return by_lead[:rank] + geometry.ordered_by(then, by_lead[rank:], lead)


def lane_options(geometry: Geometry, order: Ids, blocks: Blocks, lead: int) -> list[Lanes]:
    """Runs worth trying: the shortest of whole vectors, the lead's adjacent axes, and all."""
    adjacent_rank, _ = geometry.adjacent(lead, order, blocks)
    ranks = {adjacent_rank or len(order)}
    run, wasteful = 1, True
    for rank, at in enumerate(order, 1):
        run *= blocks[at]
        if run % geometry.lanes == 0:
            ranks, wasteful = {rank} if rank <= adjacent_rank else ranks | {rank}, False
            break
        if rank < adjacent_rank and run > 0.7 * geometry.lanes * ceil_div(run, geometry.lanes):
            ranks.add(rank)
    if wasteful:
        ranks.add(len(order))
    return [lay_lanes(geometry, order, blocks, rank) for rank in sorted(ranks)]


class Moves(NamedTuple):
    """The shares of a tensor's vectors by how they lie in memory; the rest are scattered."""

    whole: float
    partial: float
    transposed: float


def classify(geometry: Geometry, tensor: int, lanes: Lanes, steps: Ids, blocks: Blocks) -> Moves:
    width = geometry.lanes
    _, adjacent = geometry.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)
    if adjacent == lanes.run:
        partial = (adjacent % width != 0) / ceil_div(adjacent, width)
        return Moves(1 - partial, partial, 0)
    whole = max(0, adjacent - width + gcd(adjacent, width)) / adjacent
    _, across = geometry.adjacent(tensor, steps, blocks)
    if across == 1 and geometry.leads_with(tensor, lanes.order[lanes.run_rank :]):
        _, across = geometry.adjacent(tensor, geometry.fastest_first[tensor][:1], blocks)
    in_pieces = (across - across % geometry.piece_lanes) / across
    return Moves(whole, 0, (1 - whole) * in_pieces)


def load_cycles(geometry: Geometry, tensor: int, moves: Moves) -> float:
    """To pack one vector."""
    isa = geometry.machine.isa
    scattered = 1 + 0.9 * geometry.lanes
    converting = 0 if geometry.native[tensor] else 3
    partial = 2 if isa.masked_loads and not converting else 10 + scattered
    transposed = 1.2 + (0.6 + converting) * isa.vector_bytes / PIECE_BYTES
    return _average(moves, 1.3 + converting, partial, transposed, scattered * (1 + converting / 3))


def store_cycles(geometry: Geometry, tensor: int, moves: Moves) -> float:
    """To store one vector."""
    isa = geometry.machine.isa
    scattered = 5 + 1.3 * geometry.lanes
    if not geometry.native[tensor]:
        return _average(moves, 12, 6 * geometry.lanes, 6 * geometry.lanes, 6 * geometry.lanes)
    transposed = 5 + 1.2 * isa.vector_bytes / PIECE_BYTES
    return _average(moves, 1.2, 4 if isa.masked_stores else 7, transposed, scattered)


def _average(moves: Moves, whole: float, partial: float, transposed: float, rest: float) -> float:
    costs = moves.whole * whole + moves.partial * partial + moves.transposed * transposed
    return costs + (1 - sum(moves)) * rest
