"""Candidates for the fused kernel (fused.cu), and their cost."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.planning.fused_view import FusedProduct, FusedTensor, FusedView
from einsmith.planning.view import Axis
from einsmith.targets.epilogues import operations_in
from einsmith.targets.gpu.cost import MEMORY_LATENCY_CYCLES, BlockWork, estimate_launch
from einsmith.targets.gpu.devices import LINE_BYTES, MAX_BLOCKS, SECTOR_BYTES, WARP, Device

THREADS = 256
TILE_K, K_BITS = 16, 4

_MOST_TILE_BITS = 13
_MOST_STAGE_ROWS = 512  # of A and B together
_INSTRUCTIONS_OF = {"/": 24, "exp": 30, "sigmoid": 54, "tanh": 50, "gelu": 70}


class TermGroup(NamedTuple):
    """The terms of one sum that have the same rows and columns, and so share accumulators."""

    sum: int
    rows: frozenset[int]  # the indices of A; the columns have the others
    terms: tuple[tuple[int, int | None, int], ...]  # each one's number, and its factors A and B


class WarpTiling(NamedTuple):
    """How a block's warps share a group's product, which is padded to whole instructions."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int


def _layout_of(group: TermGroup, bits: Sequence[int]) -> WarpTiling:
    row_bits = sum(bits[at] for at in group.rows)
    rows, columns = max(16, 1 << row_bits), max(8, 1 << (sum(bits) - row_bits))
    warp_rows, warp_columns = rows, columns
    for _ in range((THREADS // WARP).bit_length() - 1):
        if warp_rows > 16 and warp_rows >= warp_columns:
            warp_rows //= 2
        elif warp_columns > 8:
            warp_columns //= 2
    return WarpTiling(rows, columns, warp_rows, warp_columns)


def k_axes(product: FusedProduct) -> list[Axis]:
    """Returns K's axes. Steps run along the first, which pads little and is near in memory."""

    def badness(axis: Axis) -> float:
        is_near = min(abs(step) for step in axis.strides[:2] if step or not any(axis.strides))
        return round_up(axis.extent, 8) / axis.extent + 0.5 * (is_near >= SECTOR_BYTES)

    return sorted(product.k_axes, key=badness)


def fused_candidates(view: FusedView, device: Device) -> list["GpuFusedCandidate"]:
    """Returns the best tile of each size, best first. Tiles grow by one bit at a time."""
    problem = GpuFusedProblem(view, device)
    best, found = GpuFusedCandidate(problem, (0,) * len(view.indices)), []
    while sum(best.bits) < _MOST_TILE_BITS:
        wider = [
            GpuFusedCandidate(problem, tuple(x + (at == grown) for at, x in enumerate(best.bits)))
            for grown, extent in enumerate(view.extents)
            if 1 << best.bits[grown] < extent and grown not in problem.shared
        ]
        if not (wider := [candidate for candidate in wider if candidate.fits()]):
            break
        found.append(best)
        best = min(wider, key=GpuFusedCandidate.total_work)
    fitting = [candidate for candidate in (*found, best) if candidate.blocks <= MAX_BLOCKS]
    return sorted(fitting, key=lambda candidate: candidate.estimate.seconds)


class GpuFusedProblem:
    """The facts about a fused statement that do not depend on the tile."""

    def __init__(self, view: FusedView, device: Device) -> None:
        self.view, self.device, self.size = view, device, view.sum_type.itemsize
        deep = [at for at, product in enumerate(view.products) if product.k_axes]
        pairs = [view.products[at].factors for at in deep if len(view.products[at].factors) == 2]
        self.shared = {at for first, second in pairs for at in first.spans & second.spans}
        terms = sorted(map(self._term, deep), key=lambda term: term[:2])
        self.groups = [
            TermGroup(number, frozenset(rows), tuple(term for _, _, term in alike))
            for (number, rows), alike in groupby(terms, lambda term: term[:2])
        ]
        self.tiled_sums = sorted({group.sum for group in self.groups})
        self.outer = [product for product in view.products if not product.k_axes]
        self.mapped = [result.tensor for result in view.results if not result.is_reduced]
        self.direct = [*view.reads, *self.mapped, *(x for y in self.outer for x in y.factors)]

        rates, is_real = device.rates, view.sum_type.kind == "f"
        is_double = self.size == (8 if is_real else 16)
        self.uses_mma = is_real and rates.mma64 > 0
        self.plain_rate = (rates.fma64 if is_double else rates.fma32) / (1 if is_real else 4)
        self.rate = rates.mma64 if self.uses_mma else self.plain_rate
        operations = operations_in(result.value for result in view.results)
        real_instructions = sum(_INSTRUCTIONS_OF.get(x, 1) for x in operations)
        self.instructions = real_instructions * (1 if is_real else 4)
        operands = {x: product.k_extent for product in view.products for x in product.factors}
        self.bytes = sum(view.bytes_of(x) * k for x, k in operands.items())
        self.bytes += sum(map(view.bytes_of, {*view.reads, *self.mapped}))

    def _term(self, number: int) -> tuple[int, list[int], tuple[int, int | None, int]]:
        """Returns a term's sum, rows and factors. A has the first index, so like terms agree."""
        product = self.view.products[number]
        own = [sorted(factor.spans - self.shared) for factor in product.factors]
        if len(own) == 1:
            return product.sum, [], (number, None, 0)
        a = int(not own[0] or (bool(own[1]) and own[1] < own[0]))
        return product.sum, own[a], (number, a, 1 - a)


def _sector_bytes(
    tensor: FusedTensor, bits: Sequence[int], more: Iterable[tuple[int, int]] = ()
) -> float:
    """Returns the bytes of sectors that move for each element of a tile."""
    run = itemsize = tensor.dtype.itemsize
    axes = [(abs(tensor.strides[at]), 1 << bits[at]) for at in tensor.spans]
    for stride, size in sorted([*axes, *more]):
        run *= size if stride == run else 1
    return itemsize * max(1, SECTOR_BYTES / run)


class GpuFusedCandidate:
    def __init__(self, problem: GpuFusedProblem, bits: tuple[int, ...]) -> None:
        self.problem, self.bits = problem, bits
        view, device, size = problem.view, problem.device, problem.size
        self.counts = [ceil_div(x, 1 << y) for x, y in zip(view.extents, bits, strict=True)]
        self.blocks, self.k_splits = prod(self.counts), prod(self.counts[at] for at in view.reduced)
        self.layouts = [_layout_of(group, bits) for group in problem.groups]
        self.stage_rows = max((x.rows + x.columns for x in self.layouts), default=0)
        largest = max((x.warp_rows * x.warp_columns for x in self.layouts), default=128)
        self.warp_blocks = largest // 128
        totals = len(view.results) * THREADS if view.reduced else 0
        workspace = max(2 * self.stage_rows * TILE_K, totals)
        self.shared_bytes = ((len(problem.tiled_sums) << sum(bits)) + workspace) * size
        fitting = device.shared_bytes // max(self.shared_bytes + device.reserved_shared_bytes, 1)
        is_light = size <= 8 and len(view.reads) + len(view.results) + view.sum_count <= 12
        self.resident = max(1, min(fitting, 2 if is_light else 1))
        self._work, steps = self._work_of_tile()
        parts_bytes = bool(view.reduced) * self.k_splits * view.part_bytes * len(view.results)
        traffic: float = problem.bytes + 2 * parts_bytes
        if problem.bytes > device.l2_bytes:  # What L2 misses comes again from DRAM.
            missed = 1 - device.l2_bytes / problem.bytes
            traffic += missed * max(0, self._work.l2_bytes * self.blocks - traffic) / 4
        waiting = steps * 100 + MEMORY_LATENCY_CYCLES * (1 + (1 << sum(bits)) / THREADS / 4)
        alone = self._work.cycles(device) + waiting
        self.estimate = estimate_launch(
            device, self.blocks, self.resident, self._work, alone, traffic, traffic
        )

    @property
    def idea(self) -> str:
        sizes = zip(self.problem.view.indices, self.bits, strict=True)
        return "fused, " + " x ".join(f"{index}:{1 << bits}" for index, bits in sizes)

    def fits(self) -> bool:
        most_blocks = 4 if self.problem.size == 16 else 8
        return (
            self.shared_bytes <= self.problem.device.block_shared_bytes
            and self.stage_rows <= _MOST_STAGE_ROWS
            and self.warp_blocks <= most_blocks
        )

    def total_work(self) -> float:
        """Returns the total work, with a penalty on short sides, which padding would hide."""
        rows = sum(
            1 / (1 << sum(self.bits[at] for at in side))
            for group in self.problem.groups
            for side in (group.rows, set(range(len(self.bits))) - group.rows)
        )
        parts = sum(self._work.cycles_by_part(self.problem.device).values())
        return self.blocks * parts * (1 + rows / max(1, len(self.layouts)))

    def _work_of_tile(self) -> tuple[BlockWork, int]:
        problem, bits = self.problem, self.bits
        points, size, work, steps = 1 << sum(bits), problem.size, BlockWork(), 0
        for group, layout in zip(problem.groups, self.layouts, strict=True):
            adding = 5 * layout.rows * layout.columns / WARP
            work = work.plus(BlockWork(0, 2 * points * size / LINE_BYTES, adding))
            for number, *factors in group.terms:
                own, own_steps = self._work_of_term(problem.view.products[number], factors, layout)
                work, steps = work.plus(own), steps + own_steps
        moved = sum(
            (1 << sum(bits[at] for at in x.spans)) * _sector_bytes(x, bits) for x in problem.direct
        )
        busy, each = max(points, THREADS), 10 + problem.instructions + 4 * len(problem.direct)
        arithmetic = points * problem.instructions / 2 / problem.plain_rate
        passes = busy / WARP * (len(problem.direct) + len(problem.tiled_sums) * size / 4)
        instructions = (busy * each + 200 * THREADS) / WARP
        return work.plus(BlockWork(arithmetic, passes, instructions, moved)), steps

    def _work_of_term(
        self, product: FusedProduct, factors: Iterable[int | None], layout: WarpTiling
    ) -> tuple[BlockWork, int]:
        """Returns the work of one term on a tile, and its number of steps."""
        problem, (rows, columns, warp_rows, warp_columns) = self.problem, layout
        warps, (first, *outer) = rows * columns // (warp_rows * warp_columns), k_axes(product)
        times = prod(axis.extent for axis in outer)
        steps = times * ceil_div(first.extent, TILE_K)
        copies = steps * (rows + columns) * TILE_K / WARP
        if problem.uses_mma:
            k = times * round_up(first.extent, 8)
            reads = warps * (warp_rows + warp_columns) * k / WARP
            passes, multiplying = (reads + copies) * problem.size / 4, rows * columns * k / 1024
        else:
            k = times * first.extent
            reads = warps * (warp_rows / 8 + warp_columns / 4) * k
            passes, multiplying = copies * problem.size / 4 + reads, rows * columns * k / WARP
        fetched = 0.0
        for at in (x for x in factors if x is not None):
            factor, along = product.factors[at], (abs(first.strides[at]), min(first.extent, TILE_K))
            elements = product.k_extent << sum(self.bits[x] for x in factor.spans)
            fetched += elements * _sector_bytes(factor, self.bits, [along])
        instructions = 2 * reads + multiplying + 8 * copies + steps * 70 * THREADS / WARP
        return BlockWork(rows * columns * k / problem.rate, passes, instructions, fetched), steps
