"""Candidates for the streaming kernel (stream.cu), and their cost."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import gcd, log
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir.expressions import is_redo
from einsmith.ir.sizes import at_least, divided_up
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import Axis, C
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    STORE_COST,
    BlockWork,
    LaunchEstimate,
    estimate_launch,
    memory_penalty,
    with_split_k_reduction,
)
from einsmith.targets.gpu.devices import LINE_BYTES, MAX_BLOCKS, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.digits import (
    Digit,
    Digits,
    DigitSplitter,
    footprint,
    in_memory_order,
    leading,
    ragged_axes,
    size_of,
)
from einsmith.targets.gpu.product import (
    TENSORS,
    AxisGroup,
    GpuProduct,
    LateExtent,
    count,
    has_late_extent,
)
from einsmith.targets.gpu.schedule import (
    DigitPool,
    Enumerator,
    GpuCandidate,
    GpuSchedule,
    divisor,
    split_k,
)
from einsmith.targets.gpu.tiles import MAX_K_SPLITS

THREADS = 256

_AT_ONCE = 4  # The loads of this many steps overlap.
_RESIDENT = 4
_K_LANES = (1, 2, 4, 8, 32, THREADS)

# Lanes follow these tensors in turn, each up to so many lanes in all.
LaneOrder = tuple[tuple[int, int], ...]


class ThreadVector(NamedTuple):
    axis: Axis | None
    width: int

    def stride(self, tensor: int) -> int:
        return self.axis.strides[tensor] if self.axis else 0

    def spacing(self, product: GpuProduct, tensor: int) -> str:
        """Returns a member of `Spacing` in kernels/elements.cuh."""
        if self.stride(tensor) == 0:
            return "SAME"
        needed = min(self.width, VECTOR_BYTES // product.itemsizes[tensor])
        is_adjacent = self.axis == product.unit_axes[tensor] and product.widths[tensor] >= needed
        return "ADJACENT" if is_adjacent else "STRIDED"

    def counted(self, axes: AxisGroup) -> AxisGroup:
        """Returns the axes, with this one counted in vectors."""
        scaled = [self._in_vectors(axis) if axis == self.axis else axis for axis in axes]
        return tuple(axis for axis in scaled if axis.extent > 1 or has_late_extent(axis))

    def _in_vectors(self, axis: Axis) -> Axis:
        a, b, c, *extras = (stride * self.width for stride in axis.strides + axis.extra_strides)
        extent = divided_up(axis.extent, self.width)
        extent = LateExtent(extent) if has_late_extent(axis) else extent
        return Axis(axis.indices, extent, (a, b, c), tuple(extras), axis.moves)


class ThreadMap(NamedTuple):
    """A group's digits that lie across a block's threads, and those that each steps through."""

    lanes: Digits
    steps: Digits


class StepDivision(NamedTuple):
    """How the steps are shared among blocks."""

    block_steps: int
    blocks: int  # for each split of K
    split_steps: int
    k_splits: int

    @property
    def outputs_at_once(self) -> int:
        return _AT_ONCE if self.block_steps % _AT_ONCE == 0 else 1


class StreamMapping(NamedTuple):
    """How a product's axes are spread over vectors, threads and blocks."""

    product: GpuProduct
    device: Device
    vector: ThreadVector
    outputs: ThreadMap
    k: ThreadMap
    k_is_inside: bool
    division: StepDivision

    @property
    def lanes(self) -> Digits:
        outputs, k = self.outputs.lanes, self.k.lanes
        return k + outputs if self.k_is_inside else outputs + k

    def describe(self) -> str:
        vectors = f", vectors of {self.vector.width}" if self.vector.axis else ""
        return f"stream, lanes {' '.join(map(str, self.lanes)) or 'none'}{vectors}"


def _resident(product: GpuProduct, vector: ThreadVector, is_wide: bool = False) -> int:
    """Returns how many resident blocks leave each thread enough registers."""
    words = ceil_div(vector.width * product.sum_type.itemsize, 4)
    if is_wide or product.bounds or product.epilogue != TOTAL or words > 2:
        return 2
    return 3 if words > 1 else _RESIDENT


def stream_candidates(
    product: GpuProduct, device: Device, splits_k: bool
) -> Iterator[GpuCandidate]:
    for vector in _vectors(product):
        yield from _with_vector(product, device, vector, splits_k)


def _vectors(product: GpuProduct) -> list[ThreadVector]:
    vectors = [ThreadVector(None, 1)]
    for tensor, axis in enumerate(product.unit_axes):
        if axis and not any(axis.moves) and not product.is_generic:
            width = gcd(product.widths[tensor], axis.extent, 32 // product.sum_type.itemsize)
            if width * product.itemsizes[tensor] >= 8 and width > 1:
                vectors.append(ThreadVector(axis, width))
    return list(dict.fromkeys(vectors))


def _with_vector(
    product: GpuProduct, device: Device, vector: ThreadVector, splits_k: bool
) -> Iterator[GpuCandidate]:
    """Chooses the number of lanes along K first, and then each group's order."""
    output_axes = vector.counted(product.batch + product.m + product.n)
    k_axes = vector.counted(product.k)
    output_orders = _lane_orders(product, output_axes, (*product.operands, C))
    k_orders = _lane_orders(product, k_axes, product.operands)

    def options(k_order: LaneOrder, k_lanes: int, output_order: LaneOrder) -> list[GpuCandidate]:
        k = _thread_map(product, k_axes, k_order, k_lanes)
        outputs = _thread_map(product, output_axes, output_order, THREADS // size_of(k.lanes))
        division = _divide(device, outputs, k, splits_k)
        if (division.k_splits > 1) != splits_k or division.blocks * division.k_splits > MAX_BLOCKS:
            return []
        return [
            _priced(StreamMapping(product, device, vector, outputs, k, inside, division))
            for inside in ((True, False) if k.lanes and outputs.lanes else (False,))
        ]

    extent = count(k_axes)
    by_lanes = {
        lanes: options(k_orders[0], lanes, output_orders[0])
        for lanes in {min(lanes, extent) for lanes in _K_LANES}
    }
    for found in by_lanes.values():
        yield from found
    seconds = {
        lanes: min(x.estimate.seconds for x in found) for lanes, found in by_lanes.items() if found
    }
    if seconds:
        best = min(seconds, key=seconds.__getitem__)
        for order in output_orders[1:]:
            yield from options(k_orders[0], best, order)
        for order in k_orders[1:] if best > 1 else ():
            yield from options(order, best, output_orders[0])


def _lane_orders(product: GpuProduct, axes: AxisGroup, tensors: Sequence[int]) -> list[LaneOrder]:
    """Returns orders that follow one tensor, the largest first, or give two a run in a warp."""
    by_order: dict[AxisGroup, int] = {}
    for tensor in sorted(tensors, key=lambda tensor: (-product.bytes[tensor], -tensor)):
        by_order.setdefault(tuple(in_memory_order(axes, tensor)), tensor)
    distinct = list(by_order.values())
    orders: list[LaneOrder] = [((tensor, THREADS),) for tensor in distinct]
    for at, first in enumerate(distinct):
        for second in distinct[at + 1 :]:
            for run in (4, 8):
                orders.append(((first, run), (second, WARP), (first, 4 * WARP), (second, THREADS)))
    return orders


def _thread_map(
    product: GpuProduct, axes: AxisGroup, order: LaneOrder, most_lanes: int
) -> ThreadMap:
    splitter = DigitSplitter(axes)
    lanes: Digits = ()
    for tensor, total in order:
        if (room := min(total, most_lanes) // size_of(lanes)) > 1:
            lanes += splitter.take(tensor, room)
    return ThreadMap(lanes, splitter.rest(product))


def _divide(device: Device, outputs: ThreadMap, k: ThreadMap, splits_k: bool) -> StepDivision:
    """Gives each block enough steps to repay its start, if that leaves enough blocks."""
    output_steps, k_steps = size_of(outputs.steps), size_of(k.steps)
    wave = device.multiprocessors * _RESIDENT
    block_steps = max(1, min(output_steps // wave, max(_AT_ONCE, 32 // k_steps)))
    if block_steps > _AT_ONCE:
        block_steps -= block_steps % _AT_ONCE
    blocks, split_steps = ceil_div(output_steps, block_steps), k_steps
    if splits_k and blocks < wave:
        split_steps = max(2 * _AT_ONCE, ceil_div(k_steps, min(2 * wave // blocks, MAX_K_SPLITS)))
    return StepDivision(block_steps, blocks, split_steps, ceil_div(k_steps, split_steps))


def _priced(mapping: StreamMapping) -> GpuCandidate:
    product, device, vector, outputs, k, _, division = mapping
    lanes = mapping.lanes
    warps, in_warp = ceil_div(size_of(lanes), WARP), leading(lanes, WARP)
    k_steps = min(division.split_steps, size_of(k.steps))
    in_block = [*lanes, *leading(outputs.steps, division.block_steps), *leading(k.steps, k_steps)]
    if vector.axis:
        in_block.append(Digit(vector.axis, vector.width))

    terms, results = warps * division.block_steps * k_steps, warps * division.block_steps
    digits = len(lanes) + (len(outputs.steps) + len(k.steps)) / 4
    per_element = 4 if product.sum_type.kind == "c" else 1.5
    per_term = 6 + 2 * len(product.bounds) + vector.width * per_element
    rate = device.rates.fma32 if product.sum_type.alignment <= 4 else device.rates.fma64
    instructions = 8 * (100 + 12 * digits) + terms * per_term + results * 25
    work = BlockWork(terms * WARP * vector.width / rate, terms, instructions)
    traffic, penalised = 0, 0.0
    for tensor in (*product.operands, C):
        size, spacing = product.itemsizes[tensor], vector.spacing(product, tensor)
        width = vector.width if spacing == "ADJACENT" else 1
        pieces = vector.width if spacing == "STRIDED" else 1
        request, area = footprint(in_warp, tensor, size, width), footprint(in_block, tensor, size)
        if tensor == C:  # L1 joins up a block's reads, but not its writes.
            requests, times = results * pieces, division.k_splits
            l2_bytes = STORE_COST * requests * request.sector_bytes
            passes = max(request.lines, WARP * width * size / LINE_BYTES)
        else:
            requests, times = terms * pieces, 1
            l2_bytes, passes = area.sector_bytes, max(request.lines, 1)
        work = work.plus(BlockWork(0, requests * passes, 3 * requests, l2_bytes))
        traffic += product.bytes[tensor] * times
        penalised += product.bytes[tensor] * memory_penalty(area) * times

    groups = division.block_steps // division.outputs_at_once
    rounds = groups * ceil_div(k_steps, _AT_ONCE // division.outputs_at_once)
    sharing = groups * ceil_div(round(log(size_of(k.lanes), 2)), 3)
    work = work.plus(BlockWork(0, 4, 30), sharing * 8 * division.outputs_at_once)
    waiting = BLOCK_START_CYCLES + rounds * MEMORY_LATENCY_CYCLES + 250 * sharing
    alone = waiting + work.cycles(device) / 2
    tasks, resident = division.blocks * division.k_splits, _resident(product, vector)
    launch = estimate_launch(device, tasks, resident, work, alone, traffic, penalised)
    estimate = with_split_k_reduction(launch, device, division.k_splits, product.bytes[C])
    schedule = partial(_schedule, mapping, estimate)
    return GpuCandidate("stream", "FMA", estimate, mapping.describe, schedule)


def _schedule(mapping: StreamMapping, estimate: LaunchEstimate) -> GpuSchedule:
    product, device, vector, outputs, k, k_is_inside, division = mapping
    exact = vector._replace(axis=vector.axis and product.exact_axis(vector.axis))
    pool, groups = DigitPool(product, exact.counted(product.exact.axes)), {}
    for name, (lanes, steps) in {"output": outputs, "k": k}.items():
        guards = ragged_axes(lanes + steps)
        groups[f"{name}_lanes"] = pool.group(lanes, guards, has_limits=False, fixed=len(lanes))
        groups[f"{name}_steps"] = pool.group(steps, guards)
    blocks = divided_up(groups["output_steps"]["size"], division.block_steps)
    split_steps, k_splits, split_stride = groups["k_steps"]["size"], 1, 0
    if division.k_splits > 1:
        k_steps, tasks = at_least(1, split_steps), division.blocks * division.k_splits
        split_steps, k_splits = split_k(k_steps, blocks, division.split_steps, tasks)
        split_stride = product.exact.span(C)
    vector_strides = [exact.stride(tensor) for tensor in TENSORS]
    vector_strides += exact.axis.extra_strides if exact.axis else [0] * len(product.extras)
    pool.reaches([0, 0, k_splits * split_stride])
    pool.reaches([vector.width * abs(stride) for stride in vector_strides])
    inner = k if k_is_inside else outputs
    shape = groups | {
        "k_is_inside": int(k_is_inside),
        "inner_lanes": divisor(size_of(inner.lanes)),
        "blocks": divisor(blocks),
        "block_steps": division.block_steps,
        "split_steps": split_steps,
        "split_stride": split_stride,
        "vector_strides": vector_strides,
        "bounds": pool.bounds,
        "digits": pool.fields,
    }
    is_summed, shares_sums = vector.axis in product.k, bool(k.lanes)
    constants = {
        "THREADS": THREADS,
        "BLOCKS_PER_SM": _resident(product, vector, pool.is_wide),
        "HAS_B": product.has_b,
        "IS_REDO": is_redo(product.epilogue),
        "VECTOR": vector.width,
        "VECTOR_IS_SUMMED": is_summed,
        **{
            f"SPACING_IN_{name}": Enumerator("Spacing", vector.spacing(product, tensor))
            for tensor, name in enumerate("ABC")
        },
        "OUTPUTS_AT_ONCE": division.outputs_at_once,
        "K_AT_ONCE": _AT_ONCE // division.outputs_at_once,
        "SHARES_SUMS": shares_sums,
    }
    sums = division.outputs_at_once * THREADS if shares_sums else 1
    sums_bytes = sums * (1 if is_summed else vector.width) * product.sum_type.itemsize
    location_bytes = (5 + len(product.extras) + len(product.bounds)) * (8 if pool.is_wide else 4)
    return GpuSchedule(
        "stream",
        product,
        device,
        constants,
        shape,
        pool.is_wide,
        blocks=blocks * k_splits,
        k_splits=k_splits,
        conditions=pool.conditions,
        shared_bytes=round_up(sums_bytes, 16) + 2 * THREADS * location_bytes,
        estimate=estimate,
        facts={
            "vectors": f"{vector.width} along {vector.axis.name}" if vector.axis else "none",
            "lanes": " ".join(map(str, mapping.lanes)) or "one",
            "steps": " ".join(map(str, k.steps + outputs.steps)) or "one",
        },
        extra_spacings=product.extra_spacings(None if is_summed else vector.axis, vector.width),
    )
