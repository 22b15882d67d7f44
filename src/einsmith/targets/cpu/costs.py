"""What it costs, in cycles of one core, to move data: through the caches, and into vectors."""

from math import gcd, prod
from typing import NamedTuple

from einsmith.planning.view import C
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


def run_weights(geometry: Geometry) -> list[float]:
    """What each tensor pays for starting runs, if they were a byte long."""
    weights = []
    for size in geometry.bytes:
        level = level_holding(2 * size, geometry.machine)
        weights.append(size * level.restart_bytes / level.bytes_per_cycle)
    weights[C] *= 1.3  # a line is read before it is written
    return weights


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
    """Runs worth trying. Longer ones waste fewer lanes; shorter ones stay simple in more tensors."""
    adjacent_rank, _ = geometry.adjacent(lead, order, blocks)
    ranks, run, least_waste = [], 1, 4.0
    for rank, at in enumerate(order, 1):
        run *= blocks[at]
        waste = geometry.lanes * ceil_div(run, geometry.lanes) / run
        if waste < least_waste * 0.95 or (rank == adjacent_rank and waste <= least_waste):
            ranks.append(rank)
            least_waste = waste
        if least_waste < 1.03:
            break
    return [lay_lanes(geometry, order, blocks, rank) for rank in ranks[-3:] or [len(order)]]


class Moves(NamedTuple):
    """The shares of a tensor's vectors by how they lie in memory; the rest are scattered."""

    whole: float
    partial: float
    transposed: float


def classify(geometry: Geometry, tensor: int, lanes: Lanes, steps: Ids, blocks: Blocks) -> Moves:
    width = geometry.lanes
    _, adjacent = geometry.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)
    if adjacent == lanes.run:
        return Moves(1, 0, 0) if adjacent >= width else Moves(0, 1, 0)
    whole = max(0, adjacent - width + gcd(adjacent, width)) / adjacent
    _, across = geometry.adjacent(tensor, steps, blocks)
    in_pieces = (across - across % geometry.piece_lanes) / across
    if across == 1 and geometry.leads_with(tensor, beyond_run := lanes.order[lanes.run_rank :]):
        from_fastest = beyond_run[beyond_run.index(geometry.fastest_first[tensor][0]) :]
        in_pieces = geometry.adjacent(tensor, from_fastest, blocks)[1] >= geometry.piece_lanes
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
    return _average(moves, 1.2, 1.5 if isa.masked_stores else 8, transposed, scattered)


def _average(moves: Moves, whole: float, partial: float, transposed: float, rest: float) -> float:
    costs = moves.whole * whole + moves.partial * partial + moves.transposed * transposed
    return costs + (1 - sum(moves)) * rest
