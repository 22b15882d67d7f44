"""How a block's positions are laid into vectors, and the cycles to load or store one."""

from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import C
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import PIECE_BYTES

ALTERNATE_STORE_CYCLES = 6
_STALLS = 1.7
_SHORT_PIECE_LANES = 2.4  # of its three, that cost what those of a whole piece do


class Lanes(NamedTuple):
    """`slots` in tables.h."""

    order: Ids
    run_rank: int
    run: int  # positions in a run
    slots: int  # vectors in a full block
    total_slots: int  # in all blocks together


def lay_lanes(g: Geometry, order: Ids, blocks: Blocks, run_rank: int) -> Lanes:
    run_axes, other_axes = order[:run_rank], order[run_rank:]
    run = product_of(blocks, run_axes)
    per_run = ceil_div(run, g.lanes)
    whole_runs, rest = divmod(g.count(run_axes), run)
    total = (whole_runs * per_run + ceil_div(rest, g.lanes)) * g.count(other_axes)
    return Lanes(order, run_rank, run, per_run * product_of(blocks, other_axes), total)


def lane_options(g: Geometry, by_lead: Ids, lead: int, then: int, blocks: Blocks) -> list[Lanes]:
    """Vectors follow the axes that are adjacent in one tensor; the rest follow another tensor.

    The options differ in where a run ends. Longer runs waste fewer lanes, and shorter ones stay
    adjacent in more tensors.
    """
    adjacent_rank = max(1, g.adjacent(lead, by_lead, blocks)[0])
    order = by_lead[:adjacent_rank] + g.ordered_by(then, by_lead[adjacent_rank:], lead)
    ranks, run, least_waste = [], 1, 4.0
    for rank, at in enumerate(order, 1):
        run *= blocks[at]
        waste = g.lanes * ceil_div(run, g.lanes) / run
        if waste < least_waste * 0.95 or (rank == adjacent_rank and waste <= least_waste):
            ranks.append(rank)
            least_waste = waste
        if least_waste < 1.03:
            break
    return [lay_lanes(g, order, blocks, rank) for rank in ranks[-3:] or [len(order)]]


def with_stalls(moving: float, arithmetic: float) -> float:
    """Moves are counted as if they all hit L1. They wait, unless arithmetic fills the time."""
    return moving * (1 + _STALLS * moving / (moving + arithmetic + 1))


def load_cycles(g: Geometry, tensor: int, lanes: Lanes, steps: Ids, blocks: Blocks) -> float:
    isa = g.machine.isa
    is_one_run = lanes.run_rank == 1 and lanes.run >= g.lanes and g.native[tensor]
    if is_one_run and g.strides[tensor][lanes.order[0]] == 2 * g.itemsize[tensor]:
        return 3  # `alternates` in tables.h
    whole, partial, seamed, transposed, scattered = _shares(g, tensor, lanes, steps, blocks)
    converting = 0 if g.native[tensor] else 0.7 if g.half[tensor] else 3
    is_masked = isa.masked_loads if g.native[tensor] else isa.masked_stores and g.half[tensor]
    one_by_one = (1 + 0.9 * g.lanes) * (1 + converting / 3)
    return (
        whole * (1.3 + converting)
        + partial * (2 + converting if is_masked else 10 + one_by_one)
        + seamed * 3
        + transposed * (1.2 + (0.6 + converting) * isa.vector_bytes / PIECE_BYTES)
        + scattered * one_by_one
    )


def writes_alternate(g: Geometry, stride: int) -> bool:
    """Whether `store_alternate` serves vectors with that stride in the result."""
    return stride == 2 * g.itemsize[C] and g.native[C] and g.machine.isa.masked_stores


def store_cycles(
    g: Geometry, lanes: Lanes, steps: Ids, blocks: Blocks, has_chains: bool = True
) -> float:
    """A register tile has too few slots for chains."""
    isa = g.machine.isa
    if lanes.run_rank == 1 and writes_alternate(g, g.strides[C][lanes.order[0]]):
        return ALTERNATE_STORE_CYCLES
    if not has_chains:
        lanes = lanes._replace(order=lanes.order[: lanes.run_rank])
    whole, partial, seamed, transposed, scattered = _shares(g, C, lanes, steps, blocks)
    if not g.native[C] and not g.half[C]:
        return whole * 12 + (1 - whole) * 6 * g.lanes
    return (
        3 * g.half[C]
        + whole * 1.2
        + partial * (1.5 if isa.masked_stores else 8)
        + seamed * 3.5
        + transposed * (5 + 1.2 * isa.vector_bytes / PIECE_BYTES)
        + scattered * (5 + 1.3 * g.lanes)
    )


def staged_store_cycles(g: Geometry, lanes: Lanes, blocks: Blocks) -> float:
    """For each vector of sums, by way of scratch memory; `take_run` in staging.h."""
    isa, run, transposes = g.machine.isa, 1, blocks[lanes.order[0]] >= g.piece_lanes
    for at in g.fastest_first[C]:
        is_staged_first = at == lanes.order[0]
        if g.strides[C][at] != run * g.itemsize[C] or (is_staged_first and 2 * run >= g.lanes):
            break
        run, transposes = run * blocks[at], transposes and not is_staged_first
    load = 2 + 0.8 * isa.vector_bytes / PIECE_BYTES if transposes else 5 + 1.3 * g.lanes
    store = 1.2 if run >= g.lanes or isa.masked_stores else 12
    filled = lanes.run / ceil_div(lanes.run, g.lanes)
    return 1.5 + (load + store) * ceil_div(run, g.lanes) / run * filled


def _shares(
    g: Geometry, tensor: int, lanes: Lanes, steps: Ids, blocks: Blocks
) -> tuple[float, float, float, float, float]:
    """The vectors that move whole, in part, as two runs, a piece at a time, and lane by lane."""
    _, adjacent = g.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)
    if adjacent == lanes.run:
        return (1, 0, 0, 0, 0) if adjacent >= g.lanes else (0, 1, 0, 0, 0)
    spare = adjacent - g.lanes + gcd(adjacent, g.lanes)
    whole = max(0, spare) / adjacent
    if spare >= 0 and lanes.run >= g.lanes and g.machine.isa.masked_stores and g.native[tensor]:
        return whole, 0, 1 - whole, 0, 0
    is_in_pieces = g.piece_lanes > 1 and not adjacent % g.piece_lanes and g.native[tensor]
    if is_in_pieces and lanes.run >= g.lanes:
        return whole, 0, 0, 1 - whole, 0
    has_short_pieces = g.piece_lanes == 4 and g.native[tensor] and g.machine.isa.masked_loads
    if g.fastest[tensor] in (beyond_run := lanes.order[lanes.run_rank :]):
        _, chained = g.adjacent(tensor, beyond_run[beyond_run.index(g.fastest[tensor]) :], blocks)
        is_short = has_short_pieces and chained == 3
        in_pieces = _SHORT_PIECE_LANES / 3 if is_short else float(chained >= g.piece_lanes)
    else:
        _, across = g.adjacent(tensor, steps, blocks)
        rest = across % g.piece_lanes
        is_short = has_short_pieces and rest == 3 and tensor != C
        in_pieces = (across - rest + is_short * _SHORT_PIECE_LANES) / across
    return whole, 0, 0, (1 - whole) * in_pieces, (1 - whole) * (1 - in_pieces)
