"""How a block's positions are laid into vectors, and the cycles to load or store one."""

from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import C
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import LANE128_BYTES

_MOST_WASTE = 4.0  # A run must fill one lane in this many.
_LESS_WASTE = 0.95  # A longer run is an option only if it cuts the waste to this share.
_NO_WASTE = 1.03
_MOST_LAYOUTS = 3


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
    ranks, run, least_waste = [], 1, _MOST_WASTE
    for rank, at in enumerate(order, 1):
        run *= blocks[at]
        waste = g.lanes * ceil_div(run, g.lanes) / run
        if waste < least_waste * _LESS_WASTE or (rank == adjacent_rank and waste <= least_waste):
            ranks.append(rank)
            least_waste = waste
        if least_waste < _NO_WASTE:
            break
    return [
        lay_out_vectors(g, order, blocks, rank) for rank in ranks[-_MOST_LAYOUTS:] or [len(order)]
    ]


def with_stalls(g: Geometry, moving: float, arithmetic: float) -> float:
    """Adds stalls to the cycles of moves that hit L1. Arithmetic hides some of them."""
    return moving * (1 + g.costs.core.stall_factor * moving / (moving + arithmetic + 1))


def load_cycles(g: Geometry, tensor: int, lanes: VectorLayout, steps: Ids, blocks: Blocks) -> float:
    isa, load = g.machine.isa, g.costs.load
    is_one_run = lanes.run_rank == 1 and lanes.run >= g.lanes and g.native[tensor]
    if is_one_run and g.strides[tensor][lanes.order[0]] == 2 * g.itemsize[tensor]:
        return load.alternate_cycles  # This is the case `alternates` in tables.h.
    whole, partial, split, transposed, scattered = _shares(g, tensor, lanes, steps, blocks)
    converting = 0.0
    if not g.native[tensor]:
        converting = load.widening_cycles if g.half[tensor] else load.converting_cycles
    is_masked = isa.masked_loads if g.native[tensor] else isa.masked_halves and g.half[tensor]
    one_by_one = load.scattered_cycles + load.scattered_lane_cycles * g.lanes
    one_by_one *= 1 + converting / load.doubling_cycles
    by_lane128 = (load.transposed_lane128_cycles + converting) * isa.vector_bytes / LANE128_BYTES
    in_part = load.masked_cycles + converting if is_masked else load.unmasked_cycles + one_by_one
    return (
        whole * (load.whole_cycles + converting)
        + partial * in_part
        + split * load.split_cycles
        + transposed * (load.transposed_cycles + by_lane128)
        + scattered * one_by_one
    )


def narrow_load_cycles(
    g: Geometry, tensor: int, lanes: VectorLayout, steps: Ids, blocks: Blocks
) -> float:
    """Returns the cycles for each step of a panel that has several in a lane, as panels.h packs."""
    load, per_word = g.costs.load, g.scalar_bytes // g.itemsize[tensor]
    across = g.adjacent(tensor, steps, blocks)[1]
    if (
        lanes.run >= g.lanes
        and g.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)[1] == lanes.run
    ):
        return load.whole_cycles
    takes_alternate = per_word == 2 and lanes.run_rank == 1 and lanes.run >= g.lanes > g.per_lane128
    if takes_alternate and g.strides[tensor][lanes.order[0]] == g.scalar_bytes:
        return load.alternate_cycles
    if across >= per_word and (not across % per_word or across == product_of(blocks, steps)):
        if across < per_word * g.per_lane128:
            return (load.scattered_cycles + load.scattered_lane_cycles * g.lanes) / per_word
        by_lane128 = load.transposed_lane128_cycles * g.lanes / g.per_lane128
        return (load.transposed_cycles + by_lane128) / per_word
    return load_cycles(g, tensor, lanes, steps, blocks) + load.whole_cycles


def writes_alternate(g: Geometry, stride: int) -> bool:
    """Says whether `store_alternate` serves vectors with that stride in the result."""
    return stride == 2 * g.itemsize[C] and g.native[C] and g.machine.isa.alternate_stores


def store_cycles(
    g: Geometry, lanes: VectorLayout, steps: Ids, blocks: Blocks, has_chains: bool = True
) -> float:
    """Returns the cycles to store one vector. A microkernel's tile is too small for chains."""
    isa, store = g.machine.isa, g.costs.store
    if lanes.run_rank == 1 and writes_alternate(g, g.strides[C][lanes.order[0]]):
        return store.alternate_cycles
    if not has_chains:
        lanes = lanes._replace(order=lanes.order[: lanes.run_rank])
    whole, partial, split, transposed, scattered = _shares(g, C, lanes, steps, blocks)
    if not g.native[C] and not g.half[C]:
        return whole * store.converted_cycles + (1 - whole) * store.converted_lane_cycles * g.lanes
    by_lane128 = store.transposed_lane128_cycles * isa.vector_bytes / LANE128_BYTES
    return (
        store.narrowing_cycles * g.half[C]
        + whole * store.whole_cycles
        + partial * (store.masked_cycles if isa.masked_stores else store.unmasked_cycles)
        + split * store.split_cycles
        + transposed * (store.transposed_cycles + by_lane128)
        + scattered * (store.scattered_cycles + store.scattered_lane_cycles * g.lanes)
    )


def staged_store_cycles(g: Geometry, lanes: VectorLayout, blocks: Blocks) -> float:
    """Returns the cycles to store one vector by way of scratch memory, as staging.h does."""
    isa, run, transposes = g.machine.isa, 1, blocks[lanes.order[0]] >= g.per_lane128
    for at in g.fastest_first[C]:
        is_staged_first = at == lanes.order[0]
        if g.strides[C][at] != run * g.itemsize[C] or (is_staged_first and 2 * run >= g.lanes):
            break
        run, transposes = run * blocks[at], transposes and not is_staged_first
    store = g.costs.store
    if transposes:
        by_lane128 = store.staged_transposed_lane128_cycles * isa.vector_bytes / LANE128_BYTES
        each = store.staged_transposed_cycles + by_lane128
    else:
        each = store.scattered_cycles + store.scattered_lane_cycles * g.lanes
    is_plain = run >= g.lanes or isa.masked_stores
    each += store.whole_cycles if is_plain else store.staged_unmasked_cycles
    filled = lanes.run / ceil_div(lanes.run, g.lanes)
    return store.staging_cycles + each * ceil_div(run, g.lanes) / run * filled


def _shares(
    g: Geometry, tensor: int, lanes: VectorLayout, steps: Ids, blocks: Blocks
) -> tuple[float, float, float, float, float]:
    """Returns the shares of vectors that move whole, partly, split, by 128 bits, and singly."""
    _, adjacent = g.adjacent(tensor, lanes.order[: lanes.run_rank], blocks)
    if adjacent == lanes.run:
        return (1, 0, 0, 0, 0) if adjacent >= g.lanes else (0, 1, 0, 0, 0)
    spare = adjacent - g.lanes + gcd(adjacent, g.lanes)
    whole = max(0, spare) / adjacent
    if spare >= 0 and lanes.run >= g.lanes and g.machine.isa.split_vectors and g.native[tensor]:
        return whole, 0, 1 - whole, 0, 0
    fills_lane128s = g.per_lane128 > 1 and not adjacent % g.per_lane128 and g.native[tensor]
    if fills_lane128s and lanes.run >= g.lanes:
        return whole, 0, 0, 1 - whole, 0
    three_lanes = g.costs.load.three_lanes_factor
    transposes_three = g.per_lane128 == 4 and g.native[tensor] and g.machine.isa.masked_loads
    if g.fastest[tensor] in (beyond_run := lanes.order[lanes.run_rank :]):
        _, chained = g.adjacent(tensor, beyond_run[beyond_run.index(g.fastest[tensor]) :], blocks)
        is_short = transposes_three and chained == 3
        by_lane128 = three_lanes / 3 if is_short else float(chained >= g.per_lane128)
    else:
        _, across = g.adjacent(tensor, steps, blocks)
        rest = across % g.per_lane128
        is_short = transposes_three and rest == 3 and tensor != C
        by_lane128 = (across - rest + is_short * three_lanes) / across
    return whole, 0, 0, (1 - whole) * by_lane128, (1 - whole) * (1 - by_lane128)
