"""Candidates for the streaming kernel (kernels/stream.cu), and their cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, log
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir.expressions import is_redo
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, Axis, B, C
from einsmith.targets.gpu.cost import (
    BLOCK_START,
    MEMORY_LATENCY,
    STORE_COST,
    Estimate,
    Work,
    estimate_launch,
    memory_penalty,
    with_sum_of_parts,
)
from einsmith.targets.gpu.devices import LINE_BYTES, MAX_BLOCKS, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.digits import (
    Digit,
    Digits,
    Splitter,
    footprint,
    in_memory_order,
    leading,
    ragged_axes,
    size_of,
)
from einsmith.targets.gpu.product import TENSORS, Axes, Product, count
from einsmith.targets.gpu.schedule import DigitPool, Named, Schedule, divisor
from einsmith.targets.gpu.tiles import MAX_PARTS

THREADS = 256

_AT_ONCE = 4  # steps whose loads overlap
_RESIDENT = 4
_DEPTH_LANES = (1, 2, 4, 8, 32, THREADS)

Recipe = tuple[tuple[int, int], ...]  # tensors to follow in turn, each up to so many lanes in all


class Vector(NamedTuple):
    axis: Axis | None
    width: int

    def stride(self, tensor: int) -> int:
        return self.axis.strides[tensor] if self.axis else 0

    def spacing(self, product: Product, tensor: int) -> str:
        """A member of `Spacing` in kernels/elements.cuh."""
        if self.stride(tensor) == 0:
            return "SAME"
        needed = min(self.width, VECTOR_BYTES // product.itemsizes[tensor])
        is_adjacent = self.axis == product.unit_axes[tensor] and product.widths[tensor] >= needed
        return "ADJACENT" if is_adjacent else "STRIDED"

    def counted(self, axes: Axes) -> Axes:
        """The axes, with this one counted in vectors."""
        scaled = [self._in_vectors(axis) if axis == self.axis else axis for axis in axes]
        return tuple(axis for axis in scaled if axis.extent > 1)

    def _in_vectors(self, axis: Axis) -> Axis:
        a, b, c, *extras = (stride * self.width for stride in axis.strides + axis.extra_strides)
        return Axis(axis.indices, axis.extent // self.width, (a, b, c), tuple(extras), axis.moves)


class Spread(NamedTuple):
    """A group's digits that lie across a block's threads, and those that each steps through."""

    lanes: Digits
    steps: Digits


class Division(NamedTuple):
    """How the steps are shared among blocks."""

    block_steps: int
    blocks: int  # for each part
    part_steps: int
    parts: int

    @property
    def outputs_at_once(self) -> int:
        return _AT_ONCE if self.block_steps % _AT_ONCE == 0 else 1


@dataclass(frozen=True, slots=True)
class Candidate:
    product: Product
    device: Device
    vector: Vector
    outputs: Spread
    depth: Spread
    depth_is_inside: bool
    division: Division
    estimate: Estimate

    @property
    def lanes(self) -> Digits:
        return _lanes(self.outputs, self.depth, self.depth_is_inside)

    @property
    def idea(self) -> str:
        lanes, parts = " ".join(map(str, self.lanes)) or "none", self.division.parts
        vectors = f", vectors of {self.vector.width}" if self.vector.axis else ""
        return f"stream, lanes {lanes}{vectors}" + (
            f", depth in {parts} parts" if parts > 1 else ""
        )

    @property
    def instruction(self) -> str:
        return "FMA"

    def schedule(self) -> Schedule:
        product, vector, division, pool = (
            self.product,
            self.vector,
            self.division,
            DigitPool(self.product),
        )
        groups = {}
        for name, (lanes, steps) in {"output": self.outputs, "depth": self.depth}.items():
            guards = ragged_axes(lanes + steps)
            groups[f"{name}_lanes"] = pool.group(lanes, guards, has_limits=False)
            groups[f"{name}_steps"] = pool.group(steps, guards)
        part_stride = product.span(C) * (division.parts > 1)
        vector_strides = [vector.stride(tensor) for tensor in TENSORS]
        vector_strides += vector.axis.extra_strides if vector.axis else [0] * len(product.extras)
        pool.reaches([0, 0, division.parts * part_stride])
        pool.reaches([vector.width * stride for stride in vector_strides])
        inner = self.depth if self.depth_is_inside else self.outputs
        shape = groups | {
            "depth_is_inside": int(self.depth_is_inside),
            "inner_lanes": divisor(size_of(inner.lanes)),
            "blocks": divisor(division.blocks),
            "block_steps": division.block_steps,
            "part_steps": division.part_steps,
            "part_stride": part_stride,
            "vector_strides": vector_strides,
            "bounds": pool.bounds,
            "digits": pool.fields,
        }
        is_summed, shares_sums = vector.axis in product.k, bool(self.depth.lanes)
        constants = {
            "THREADS": THREADS,
            "BLOCKS_PER_SM": _resident(product, vector, pool.is_wide),
            "HAS_B": product.has_b,
            "IS_REDO": is_redo(product.epilogue),
            "VECTOR": vector.width,
            "VECTOR_IS_SUMMED": is_summed,
            **{
                f"SPACING_IN_{name}": Named("Spacing", vector.spacing(product, tensor))
                for tensor, name in enumerate("ABC")
            },
            "OUTPUTS_AT_ONCE": division.outputs_at_once,
            "DEPTH_AT_ONCE": _AT_ONCE // division.outputs_at_once,
            "SHARES_SUMS": shares_sums,
        }
        sums = division.outputs_at_once * THREADS if shares_sums else 1
        sums_bytes = sums * (1 if is_summed else vector.width) * product.sum_type.itemsize
        return Schedule(
            "stream",
            product,
            self.device,
            constants,
            shape,
            pool.is_wide,
            blocks=division.blocks * division.parts,
            shared_bytes=round_up(sums_bytes, 16)
            + 2
            * THREADS
            * (5 + len(product.extras) + len(product.bounds))
            * (8 if pool.is_wide else 4),
            k_splits=division.parts,
            estimate=self.estimate,
            facts={
                "vectors": f"{vector.width} along {vector.axis.name}" if vector.axis else "none",
                "lanes": " ".join(map(str, self.lanes)) or "one",
                "steps": " ".join(map(str, self.depth.steps + self.outputs.steps)) or "one",
            },
            extra_spacings=product.extra_spacings(None if is_summed else vector.axis, vector.width),
        )


def _resident(product: Product, vector: Vector, is_wide: bool = False) -> int:
    """How many blocks leave each thread enough registers."""
    words = ceil_div(vector.width * product.sum_type.itemsize, 4)
    return (
        2
        if is_wide or product.bounds or product.epilogue != TOTAL or words > 2
        else 3
        if words > 1
        else _RESIDENT
    )


def _lanes(outputs: Spread, depth: Spread, depth_is_inside: bool) -> Digits:
    return depth.lanes + outputs.lanes if depth_is_inside else outputs.lanes + depth.lanes


def candidates(product: Product, device: Device, splits: bool) -> Iterator[Candidate]:
    for vector in _vectors(product):
        yield from _with_vector(product, device, vector, splits)


def _vectors(product: Product) -> list[Vector]:
    vectors = [Vector(None, 1)]
    for tensor, axis in enumerate(product.unit_axes):
        if axis and not any(axis.moves) and not product.is_generic:
            width = gcd(product.widths[tensor], axis.extent, 32 // product.sum_type.itemsize)
            if width * product.itemsizes[tensor] >= 8 and width > 1:
                vectors.append(Vector(axis, width))
    return list(dict.fromkeys(vectors))


def _with_vector(
    product: Product, device: Device, vector: Vector, splits: bool
) -> Iterator[Candidate]:
    """First the number of lanes along the depth is chosen, and then each group's order."""
    output_axes, depth_axes = (
        vector.counted(product.batch + product.m + product.n),
        vector.counted(product.k),
    )
    output_recipes = _recipes(product, output_axes, (*product.operands, C))
    depth_recipes = _recipes(product, depth_axes, product.operands)

    def options(depth_recipe: Recipe, depth_lanes: int, output_recipe: Recipe) -> list[Candidate]:
        depth = _spread(product, depth_axes, depth_recipe, depth_lanes)
        outputs = _spread(product, output_axes, output_recipe, THREADS // size_of(depth.lanes))
        division = _divide(device, outputs, depth, splits)
        if (division.parts > 1) != splits or division.blocks * division.parts > MAX_BLOCKS:
            return []
        known = (product, device, vector, outputs, depth)
        return [
            Candidate(*known, inside, division, _estimate(*known, inside, division))
            for inside in ((True, False) if depth.lanes and outputs.lanes else (False,))
        ]

    extent = count(depth_axes)
    by_lanes = {
        lanes: options(depth_recipes[0], lanes, output_recipes[0])
        for lanes in {min(lanes, extent) for lanes in _DEPTH_LANES}
    }
    for found in by_lanes.values():
        yield from found
    seconds = {
        lanes: min(x.estimate.seconds for x in found) for lanes, found in by_lanes.items() if found
    }
    if seconds:
        best = min(seconds, key=seconds.__getitem__)
        for recipe in output_recipes[1:]:
            yield from options(depth_recipes[0], best, recipe)
        for recipe in depth_recipes[1:] if best > 1 else ():
            yield from options(recipe, best, output_recipes[0])


def _recipes(product: Product, axes: Axes, tensors: Sequence[int]) -> list[Recipe]:
    """Follow one tensor, the largest first; or give each of two a short run within a warp."""
    by_order: dict[Axes, int] = {}
    for tensor in sorted(tensors, key=lambda tensor: (-product.bytes[tensor], -tensor)):
        by_order.setdefault(tuple(in_memory_order(axes, tensor)), tensor)
    distinct = list(by_order.values())
    recipes: list[Recipe] = [((tensor, THREADS),) for tensor in distinct]
    for at, first in enumerate(distinct):
        for second in distinct[at + 1 :]:
            for run in (4, 8):
                recipes.append(((first, run), (second, WARP), (first, 4 * WARP), (second, THREADS)))
    return recipes


def _spread(product: Product, axes: Axes, recipe: Recipe, most_lanes: int) -> Spread:
    splitter = Splitter(axes)
    lanes: Digits = ()
    for tensor, total in recipe:
        if (room := min(total, most_lanes) // size_of(lanes)) > 1:
            lanes += splitter.take(tensor, room)
    return Spread(lanes, splitter.rest(product))


def _divide(device: Device, outputs: Spread, depth: Spread, splits: bool) -> Division:
    """A block takes enough steps to repay its start, if that leaves enough blocks."""
    output_steps, depth_steps = size_of(outputs.steps), size_of(depth.steps)
    wave = device.multiprocessors * _RESIDENT
    block_steps = max(1, min(output_steps // wave, max(_AT_ONCE, 32 // depth_steps)))
    if block_steps > _AT_ONCE:
        block_steps -= block_steps % _AT_ONCE
    blocks, part_steps = ceil_div(output_steps, block_steps), depth_steps
    if splits and blocks < wave:
        part_steps = max(2 * _AT_ONCE, ceil_div(depth_steps, min(2 * wave // blocks, MAX_PARTS)))
    return Division(block_steps, blocks, part_steps, ceil_div(depth_steps, part_steps))


def _estimate(
    product: Product,
    device: Device,
    vector: Vector,
    outputs: Spread,
    depth: Spread,
    depth_is_inside: bool,
    division: Division,
) -> Estimate:
    lanes = _lanes(outputs, depth, depth_is_inside)
    warps, in_warp = ceil_div(size_of(lanes), WARP), leading(lanes, WARP)
    depth_steps = min(division.part_steps, size_of(depth.steps))
    in_block = [
        *lanes,
        *leading(outputs.steps, division.block_steps),
        *leading(depth.steps, depth_steps),
    ]
    if vector.axis:
        in_block.append(Digit(vector.axis, vector.width))

    terms, results = warps * division.block_steps * depth_steps, warps * division.block_steps
    digits = len(lanes) + (len(outputs.steps) + len(depth.steps)) / 4
    per_term = (
        6 + 2 * len(product.bounds) + vector.width * (4 if product.sum_type.kind == "c" else 1.5)
    )
    rate = device.rates.fma32 if product.sum_type.alignment <= 4 else device.rates.fma64
    work = Work(
        terms * WARP * vector.width / rate,
        terms,
        8 * (100 + 12 * digits) + terms * per_term + results * 25,
    )
    penalised = 0.0
    for tensor in (*product.operands, C):
        size, spacing = product.itemsizes[tensor], vector.spacing(product, tensor)
        width = vector.width if spacing == "ADJACENT" else 1
        requests = (results if tensor == C else terms) * (
            vector.width if spacing == "STRIDED" else 1
        )
        request, area = footprint(in_warp, tensor, size, width), footprint(in_block, tensor, size)
        # L1 joins up a block's reads, but not its writes.
        l2_bytes = (
            STORE_COST * requests * request.sector_bytes if tensor == C else area.sector_bytes
        )
        passes = max(request.lines, WARP * width * size / LINE_BYTES if tensor == C else 1)
        work = work.plus(Work(0, requests * passes, 3 * requests, l2_bytes))
        penalised += (
            product.bytes[tensor] * memory_penalty(area) * (division.parts if tensor == C else 1)
        )

    groups = division.block_steps // division.outputs_at_once
    rounds = groups * ceil_div(depth_steps, _AT_ONCE // division.outputs_at_once)
    sharing = groups * ceil_div(round(log(size_of(depth.lanes), 2)), 3)
    work = work.plus(Work(0, 4, 30), sharing * 8 * division.outputs_at_once)
    alone = BLOCK_START + rounds * MEMORY_LATENCY + 250 * sharing + work.cycles(device) / 2
    traffic = (
        product.bytes[A] + product.bytes[B] * product.has_b + product.bytes[C] * division.parts
    )
    tasks = division.blocks * division.parts
    estimate = estimate_launch(
        device, tasks, _resident(product, vector), work, alone, traffic, penalised
    )
    return with_sum_of_parts(estimate, device, division.parts, product.bytes[C])
