"""A view's axes by number, and the questions about memory that every schedule asks of them."""

from collections.abc import Iterable, Iterator, Sequence
from math import gcd, prod

from einsmith.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from einsmith.planning.view import A, B, C, View
from einsmith.targets.cpu.costs import MemoryLevel
from einsmith.targets.cpu.machine import LANE128_BYTES, LINE_BYTES, Machine
from einsmith.targets.cpu.microkernels import in_semiring
from einsmith.targets.cpu.schedule import CpuAxisGroup
from einsmith.targets.cpu.source import sum_type_for

Ids = list[int]  # An axis's id is its position in `View.axes`.
Blocks = list[int]  # A block takes this many values of each axis.
Box = Iterable[tuple[int, int]]  # A box has a stride and a size for each axis.

TENSORS = (A, B, C)
NEGLIGIBLE = 16  # A tensor that is this many times smaller than the largest hardly counts.
WAY_BYTES = 4096  # Addresses this far apart share a set of L1.
_LONG_RUN_BYTES = 16 << 10  # Longer runs are no cheaper.
_LARGE_ENTRY_BYTES = 2 << 10  # Smaller batch entries are not worth prefetching one by one.


def product_of(values: Sequence[int], ids: Ids) -> int:
    product = 1  # For so few values, a plain loop is quicker than `prod`.
    for at in ids:
        product *= values[at]
    return product


def _first_run(axes: Box, itemsize: int) -> tuple[int, int, list[tuple[int, int]]]:
    """Returns the bytes that a box's first run of lines uses and spans, and the axes beyond."""
    used = span = itemsize
    left = sorted(((abs(step), size) for step, size in axes if step and size > 1), reverse=True)
    while left and left[-1][0] < span + LINE_BYTES:
        step, size = left.pop()
        span += step * (size - 1)
        used = min(used * size, span)
    return used, span, left


def fetched_bytes(axes: Box, itemsize: int) -> tuple[int, int]:
    """Returns the bytes of a box, and the bytes of the cache lines that it touches."""
    used, span, beyond = _first_run(axes, itemsize)
    runs = prod(size for _, size in beyond)
    return runs * used, runs * (span + LINE_BYTES - itemsize)


class Geometry:
    """One view on one machine. A list of three entries is indexed by A, B and C."""

    def __init__(self, view: View, machine: Machine, may_split: bool = True) -> None:
        self.view, self.machine, self.costs = view, machine, machine.costs
        self.axes, self.may_split = view.axes, may_split and not view.semiring  # This is split-K.
        usual = machine.isa.microkernel
        self.microkernel = in_semiring(usual, view.semiring) if view.semiring else usual
        self.extents = [axis.extent for axis in self.axes]
        ids = iter(range(len(self.axes)))
        self.batch_axes, self.m_axes, self.n_axes, self.k_axes = (
            [next(ids) for _ in group] for group in (view.batch, view.m, view.n, view.k)
        )
        self.batches = self.count(self.batch_axes)
        self.strides = [[axis.strides[tensor] for axis in self.axes] for tensor in TENSORS]
        self.spacing = [list(map(abs, strides)) for strides in self.strides]
        self.fastest_first = [
            sorted([at for at, step in enumerate(spacing) if step], key=spacing.__getitem__)
            for spacing in self.spacing
        ]
        self.fastest = [order[0] if order else -1 for order in self.fastest_first]
        self.itemsize = [dtype.itemsize for dtype in view.dtypes]
        footprints = list(map(self._footprint, TENSORS))
        self.bytes = [size for size, _ in footprints]
        self.has_windows = [slides for _, slides in footprints]

        # A tensor comes from the first level at first, and from its own if it is read again.
        self.first_level = machine.level_holding(sum(self.bytes))
        self.own_level = [machine.level_holding(2 * size) for size in self.bytes]
        self.dram = self.costs.memory.dram
        # A weight is what a tensor would pay for starting runs, if they were a byte long.
        self.weights = [
            size * level.restart_bytes / level.bytes_per_cycle
            for size, level in zip(self.bytes, self.own_level, strict=True)
        ]
        self.weights[C] *= self.costs.memory.write_factor
        self.heaviest = max(TENSORS, key=self.weights.__getitem__)

        sum_type = sum_type_for(view.dtypes[C])
        self.scalar_bytes = sum_type.itemsize
        self.parts = 2 if sum_type.kind == "c" else 1
        self.lanes = machine.isa.vector_bytes // self.scalar_bytes
        self.per_lane128 = LANE128_BYTES // self.scalar_bytes
        self.native = [  # This mirrors `is_native` in elements.h.
            dtype.itemsize == sum_type.itemsize and dtype.kind.replace("i", "u") == sum_type.kind
            for dtype in view.dtypes
        ]
        halves = (BFLOAT16, FLOAT16) if machine.isa.converts_float16 else (BFLOAT16,)
        self.half = [  # This mirrors `is_vector_half` in halves.h.
            sum_type == FLOAT32 and dtype in halves for dtype in view.dtypes
        ]

    def _footprint(self, tensor: int) -> tuple[int, bool]:
        """Returns a tensor's bytes, and whether its axes overlap, as a sliding window's do."""
        listed = span = self.itemsize[tensor]
        slides, spacing = False, self.spacing[tensor]
        for at in self.fastest_first[tensor]:
            slides |= spacing[at] < span
            span += (self.extents[at] - 1) * spacing[at]
            listed = min(listed * self.extents[at], span)
        return listed, slides

    def is_beyond_l2(self, tensor: int) -> bool:
        """Says whether a tensor is so large that its next block is worth prefetching."""
        return self.bytes[tensor] > max(
            2 * self.machine.l2_bytes, _LARGE_ENTRY_BYTES * self.batches
        )

    def count(self, ids: Ids) -> int:
        return product_of(self.extents, ids)

    def block_count(self, ids: Ids, blocks: Blocks) -> int:
        count = 1
        for at in ids:
            count *= -(-self.extents[at] // blocks[at])
        return count

    def blocked(self, ids: Ids, blocks: Blocks) -> Iterator[tuple[int, int]]:
        """Yields each axis's extent and block."""
        return ((self.extents[at], blocks[at]) for at in ids)

    def ordered_by(self, tensor: int, ids: Ids, then: int = C) -> Ids:
        """Sorts axes fastest first in `tensor`. Those that it lacks follow, in `then`'s order."""
        if len(ids) < 2:
            return ids
        ordered = [at for at in self.fastest_first[tensor] if at in ids]
        if len(ordered) < len(ids):
            lacking = [at for at in ids if not self.spacing[tensor][at]]
            ordered += sorted(lacking, key=self.spacing[then].__getitem__)
        return ordered

    def adjacent(self, tensor: int, ids: Ids, blocks: Blocks) -> tuple[int, int]:
        """Returns how many of the first axes lie end to end in a tensor, and their elements."""
        strides, itemsize = self.strides[tensor], self.itemsize[tensor]
        rank, elements = 0, 1
        for at in ids:
            if strides[at] != elements * itemsize:
                break
            rank, elements = rank + 1, elements * blocks[at]
            if blocks[at] < self.extents[at]:  # A shorter last block would leave a gap.
                break
        return rank, elements

    def run_bytes(self, tensor: int, blocks: Blocks) -> int:
        """Returns the bytes of a block that lie in one unbroken run of cache lines."""
        spacing = self.spacing[tensor]
        used = span = self.itemsize[tensor]
        for at in self.fastest_first[tensor]:
            gap = self._finest_step(tensor, at, blocks) if self.has_windows[tensor] else spacing[at]
            if gap >= span + LINE_BYTES or used >= _LONG_RUN_BYTES:
                break
            used *= blocks[at]
            span += (blocks[at] - 1) * spacing[at]
        return min(used, span)

    def _finest_step(self, tensor: int, at: int, blocks: Blocks) -> int:
        """Returns an axis's gap after a window's taps fill it, as dilation 4 does stride 3's."""
        spacing, step = self.spacing[tensor], self.spacing[tensor][at]
        for other in self.fastest_first[tensor]:
            common = gcd(step, spacing[other])
            if step < spacing[other] < step * blocks[at] and blocks[other] * common >= step:
                return common
        return step

    def lines(self, tensor: int, blocks: Blocks) -> tuple[float, float]:
        """Returns how many cache lines a block touches, and the share of L1's sets they use."""
        box = zip(self.spacing[tensor], blocks, strict=True)
        _, span, beyond = _first_run(box, self.itemsize[tensor])
        runs = prod(size for _, size in beyond)
        sets = prod(min(size, WAY_BYTES // gcd(step, WAY_BYTES)) for step, size in beyond)
        per_run = 1 + (span - self.itemsize[tensor]) / LINE_BYTES
        return runs * per_run, min(1, sets * per_run * LINE_BYTES / WAY_BYTES)

    def pass_cycles(self, tensor: int, run_bytes: int, level: MemoryLevel) -> float:
        """Returns the cycles to go through a whole tensor once."""
        return self.bytes[tensor] * (1 + level.restart_bytes / run_bytes) / level.bytes_per_cycle

    def least_memory_cycles(self) -> float:
        """Returns the cycles to go through all three tensors once, in long runs."""
        return sum(self.bytes) / self.first_level.bytes_per_cycle

    def group(
        self, name: str, ids: Ids, blocks: Blocks, run_rank: int, parts: int, task_stride: int
    ) -> CpuAxisGroup:
        axes, sizes = tuple(map(self.axes.__getitem__, ids)), tuple(map(blocks.__getitem__, ids))
        return CpuAxisGroup(name, axes, sizes, run_rank, parts, task_stride)
