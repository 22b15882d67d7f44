"""How a block's positions are laid into vectors, and the cycles to load or store one."""

from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import C
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import LANE128_BYTES

ALTERNATE_STORE_CYCLES = 6
_STALLS = 1.7
# Three elements of a 128-bit lane move as fast as this many of a full one.
_THREE_LANES_WORTH = 2.4


class VectorLayout(NamedTuple):
    """A block's positions, laid into vectors as in `vector_table` in tables.h."""

    order: Ids
    run_rank: int
    run: int  # A run has this many positions.
    vectors: int  # A full block has this many vectors.
    total_vectors: int  # All blocks together have this many.


def lay_out_vectors(g: Geometry, order: Ids, blocks: Blocks, run_rank: int) -> VectorLayout:
    run_axes, other_axes = order[:run_rank], order[run_rank:]
    run = product_of(blocks, run_axes)
    per_run = ceil_div(run, g.lanes)
    whole_runs, rest = divmod(g.count(run_axes), run)
    total = (whole_runs * per_run + ceil_div(rest, g.lanes)) * g.count(other_axes)
    return VectorLayout(order, run_rank, run, per_run * product_of(blocks, other_axes), total)


def vector_layouts(
    g: Geometry, by_lead: Ids, lead: int, then: int, blocks: Blocks
) -> list[VectorLayout]:
    """Lists layouts that follow the adjacent axes of tensor `lead`, and then those of `then`.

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
    return [lay_out_vectors(g, order, blocks, rank) for rank in ranks[-3:] or [len(order)]]


def with_stalls(moving: float, arithmetic: float) -> float:
    """Adds stalls to the cycles of moves that hit L1. Arithmetic hides some of them."""
    return moving * (1 + _STALLS * moving / (moving + arithmetic + 1))


def load_cycles(g: Geometry, tensor: int, lanes: VectorLayout, steps: Ids, blocks: Blocks) -> float:
    isa = g.machine.isa
    is_one_run = lanes.run_rank == 1 and lanes.run >= g.lanes and g.native[tensor]
    if is_one_run and g.strides[tensor][lanes.order[0]] == 2 * g.itemsize[tensor]:
        return 3  # This is the case `alternates` in tables.h.
    whole, partial, split, transposed, scattered = _shares(g, tensor, lanes, steps, blocks)
    converting = 0 if g.native[tensor] else 0.7 if g.half[tensor] else 3
    is_masked = isa.masked_loads if g.native[tensor] else isa.masked_stores and g.half[tensor]
    one_by_one = (1 + 0.9 * g.lanes) * (1 + converting / 3)
    return (
        whole * (1.3 + converting)
        + partial * (2 + converting if is_masked else 10 + one_by_one)
        + split * 3
        + transposed * (1.2 + (0.6 + converting) * isa.vector_bytes / LANE128_BYTES)
        + scattered * one_by_one
    )


def writes_alternate(g: Geometry, stride: int) -> bool:
    """Says whether `store_alternate` serves vectors with that stride in the result."""
    return stride == 2 * g.itemsize[C] and g.native[C] and g.machine.isa.masked_stores


def store_cycles(
    g: Geometry, lanes: VectorLayout, steps: Ids, blocks: Blocks, has_chains: bool = True
) -> float:
    """Returns the cycles to store one vector. A microkernel's tile is too small for chains."""
    isa = g.machine.isa
    if lanes.run_rank == 1 and writes_alternate(g, g.strides[C][lanes.order[0]]):
        return ALTERNATE_STORE_CYCLES
    if not has_chains:
        lanes = lanes._replace(order=lanes.order[: lanes.run_rank])
    whole, partial, split, transposed, scattered = _shares(g, C, lanes, steps, blocks)
    if not g.native[C] and not g.half[C]:
        return whole * 12 + (1 - whole) * 6 * g.lanes
    return (
        3 * g.half[C]
        + whole * 1.2
        + partial * (1.5 if isa.masked_stores else 8)
        + split * 3.5
        + transposed * (5 + 1.2 * isa.vector_bytes / LANE128_BYTES)
        + scattered * (5 + 1.3 * g.lanes)
    )


def staged_store_cycles(g: Geometry, lanes: VectorLayout, blocks: Blocks) -> float:
    """Returns the cycles to store one vector by way of scratch memory, as staging.h does."""
    isa, run, transposes = g.machine.isa, 1, blocks[lanes.order[0]] >= g.per_lane128
    for at in g.fastest_first[C]:
        is_staged_first = at == lanes.order[0]
        if g.strides[C][at] != run * g.itemsize[C] or (is_staged_first and 2 * run >= g.lanes):
            break
        run, transposes = run * blocks[at], transposes and not is_staged_first
    load = 2 + 0.8 * isa.vector_bytes / LANE128_BYTES if transposes else 5 + 1.3 * g.lanes
    store = 1.2 if run >= g.lanes or isa.masked_stores else 12
    filled = lanes.run / ceil_div(lanes.run, g.lanes)
    return 1.5 + (load + store) * ceil_div(run, g.lanes) / run * filled


def _shares(
    g: Geometry, tensor: int, lanes: VectorLayout, steps: Ids, blocks: Blocks
) -> tuple[float, float, float, float, float]:
    """Returns the shares of vectors that move whole, partly, split, by 128 bits, and singly."""
    _, adjacent = g.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)
    if adjacent == lanes.run:
        return (1, 0, 0, 0, 0) if adjacent >= g.lanes else (0, 1, 0, 0, 0)
    spare = adjacent - g.lanes + gcd(adjacent, g.lanes)
    whole = max(0, spare) / adjacent
    if spare >= 0 and lanes.run >= g.lanes and g.machine.isa.masked_stores and g.native[tensor]:
        return whole, 0, 1 - whole, 0, 0
    fills_lane128s = g.per_lane128 > 1 and not adjacent % g.per_lane128 and g.native[tensor]
    if fills_lane128s and lanes.run >= g.lanes:
        return whole, 0, 0, 1 - whole, 0
    transposes_three = g.per_lane128 == 4 and g.native[tensor] and g.machine.isa.masked_loads
    if g.fastest[tensor] in (beyond_run := lanes.order[lanes.run_rank :]):
        _, chained = g.adjacent(tensor, beyond_run[beyond_run.index(g.fastest[tensor]) :], blocks)
        is_short = transposes_three and chained == 3
        by_lane128 = _THREE_LANES_WORTH / 3 if is_short else float(chained >= g.per_lane128)
    else:
        _, across = g.adjacent(tensor, steps, blocks)
        rest = across % g.per_lane128
        is_short = transposes_three and rest == 3 and tensor != C
        by_lane128 = (across - rest + is_short * _THREE_LANES_WORTH) / across
    return whole, 0, 0, (1 - whole) * by_lane128, (1 - whole) * (1 - by_lane128)
