"""Predicts the tables and tiles that a kernel will make of a schedule, as kernels/tables.h does.

Each answer must hold for any run-time extents, and for any vectors that are no wider than the
planned ones.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import DType
from einsmith.ir.sizes import Size
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule, TermSide
from einsmith.targets.cpu.machine import InstructionSet
from einsmith.targets.cpu.schedule import CpuSchedule, OperandAccess
from einsmith.targets.cpu.source import sum_type_for

AnyCpuSchedule: TypeAlias = CpuSchedule | CpuFusedSchedule
Tile: TypeAlias = tuple[int, int]

_UNKNOWN_STRIDE = -1  # No fast path takes this.


class BlockedAxis(NamedTuple):
    """One axis of a block, in one tensor."""

    extent: int
    block: int
    stride: int = 0  # This counts elements.

    @property
    def is_fixed(self) -> bool:
        return not isinstance(self.extent, Size) and 0 < self.block <= self.extent

    @property
    def sizes(self) -> set[int]:
        """Returns how many values a block may have."""
        if not self.is_fixed:
            return {1, *range(1, self.block + 1)}
        return {self.block, self.extent % self.block or self.block}


def position_counts(axes: Sequence[BlockedAxis]) -> set[int]:
    """Returns how many positions a block of these axes may have."""
    counts = {1}
    for axis in axes:
        counts = {x * y for x, y in product(counts, axis.sizes)}
    return counts


def has_unit_stride(axes: Sequence[BlockedAxis]) -> bool:
    return any(axis.stride == 1 and axis.block > 1 for axis in axes)


class VectorTable(NamedTuple):
    """What `make_vectors` is given: a run, and the axes beyond it."""

    lanes: int
    run: Sequence[BlockedAxis] = ()
    beyond: Sequence[BlockedAxis] = ()
    overlaps: bool = True  # A run's last vector moves back until it is full.
    steps: Sequence[BlockedAxis] = ()  # A tensor that is packed has these too.

    @property
    def is_scattered(self) -> bool:
        expected: int | None = 1
        for axis in (x for x in self.run if x.block > 1):
            if axis.stride != expected:
                return True
            expected = axis.stride * axis.block if len(axis.sizes) == 1 else None
        return False

    @property
    def is_uneven(self) -> bool:
        return any(count % self.lanes for count in position_counts(self.run))

    @property
    def is_partial(self) -> bool:
        return min(position_counts(self.run)) < self.lanes if self.overlaps else self.is_uneven

    @property
    def first_stride(self) -> int:
        return next((axis.stride for axis in self.run if axis.block > 1), 1)


class VectorAccesses(NamedTuple):
    """The tables through which one launch moves vectors."""

    packed: list[VectorTable]
    read: list[VectorTable]
    written: list[VectorTable]


def all_axes(schedule: AnyCpuSchedule) -> list[BlockedAxis]:
    axes = [BlockedAxis(extent, block) for extent, block, _ in schedule.fields()["axes"]]
    if isinstance(schedule, CpuFusedSchedule):
        axes += map(BlockedAxis, schedule.view.extents, schedule.blocks)
    return axes


def is_fixed(schedule: AnyCpuSchedule) -> bool:
    """Says whether the plan suits every call as it is, with no fitting to the extents."""

    def varies(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(varies, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Size)

    return not varies(schedule.fields()) and all(axis.is_fixed for axis in all_axes(schedule))


def accesses_of(schedule: AnyCpuSchedule) -> VectorAccesses:
    lanes = _lanes(schedule, schedule.machine.isa)
    if isinstance(schedule, CpuFusedSchedule):
        return _fused_accesses(schedule, lanes)
    return _product_accesses(schedule, lanes)


def _lanes(schedule: AnyCpuSchedule, isa: InstructionSet) -> int:
    return isa.vector_bytes // sum_type_for(schedule.key.dtypes[C]).itemsize


def _in_elements(stride: int, dtype: DType) -> int:
    is_unknown = isinstance(stride, Size) or stride % dtype.itemsize
    return _UNKNOWN_STRIDE if is_unknown else stride // dtype.itemsize


def _group_axes(schedule: CpuSchedule, group: int, tensor: int = C) -> list[BlockedAxis]:
    own, dtype = (
        schedule.groups[group],
        (*schedule.view.dtypes, *schedule.view.extra_dtypes)[tensor],
    )
    strides = [_in_elements((x.strides + x.extra_strides)[tensor], dtype) for x in own.axes]
    return list(map(BlockedAxis, (x.extent for x in own.axes), own.blocks, strides))


def _product_accesses(schedule: CpuSchedule, lanes: int) -> VectorAccesses:
    along, is_gemm = schedule.vector_group, schedule.family == "gemm"
    is_along_k = schedule.groups[along].name == "k"

    def table(tensor: int, group: int = along) -> VectorTable:
        axes = _group_axes(schedule, group, tensor) + _group_axes(schedule, 0, tensor) * is_gemm
        end, steps = schedule.groups[group].run_rank, _group_axes(schedule, is_along_k - 1, tensor)
        return VectorTable(lanes, axes[:end], axes[end:], not is_along_k, steps)

    (a, b, _), packs = schedule.tensors, [x == OperandAccess.PACKED for x in schedule.access]
    packed = [table(a, 1 if is_gemm else along)] * (packs[A] and not schedule.halo)
    packed += [table(b)] * packs[B]
    extras = [table(C + 1 + at) for at in range(len(schedule.view.extra_dtypes))]
    short = [VectorTable(lanes)]
    if is_along_k:  # Results are written singly. An absent operand leaves K a single step.
        return VectorAccesses(packed, short, [])
    if schedule.stages_c:  # A staged block is written along C's own runs, of any length.
        return VectorAccesses(packed, [_with_stride(lanes, _UNKNOWN_STRIDE)] * bool(extras), short)
    return VectorAccesses(packed, [x for x in extras if any(y.stride for y in x.run)], [table(C)])


def _with_stride(lanes: int, stride: int) -> VectorTable:
    return VectorTable(lanes, [BlockedAxis(2 * lanes, 2 * lanes, stride)])


def _terms(schedule: CpuFusedSchedule) -> list[dict[str, Any]]:
    return list(schedule.fields()["terms"][: len(schedule.view.products)])


def _side_axes(schedule: CpuFusedSchedule, term: dict[str, Any], operand: int) -> list[BlockedAxis]:
    (strides,), dtype = term["operands"][operand], schedule.key.dtypes[operand]
    return [
        BlockedAxis(schedule.view.extents[at], schedule.blocks[at], _in_elements(stride, dtype))
        for at, side, stride in zip(schedule.order, term["sides"], strides, strict=True)
        if side == (TermSide.ROW, TermSide.COLUMN)[operand]
    ]


def _fused_accesses(schedule: CpuFusedSchedule, lanes: int) -> VectorAccesses:
    view, k_axes, packed = schedule.view, schedule.fields()["axes"], []
    for term, operand in product(_terms(schedule), (A, B)):
        axes, (first, rank, *_) = _side_axes(schedule, term, operand), term["k"]
        steps = [
            BlockedAxis(extent, block, _in_elements(strides[operand], schedule.key.dtypes[operand]))
            for extent, block, strides in k_axes[first : first + rank]
        ]
        end = len(axes) if operand == A else 1
        packed.append(VectorTable(lanes, axes[:end], axes[end:], operand == A, steps))
    results = [x.tensor for x in view.results if not x.is_reduced]
    read, written = (
        [_with_stride(lanes, _in_elements(x.strides[schedule.order[0]], x.dtype)) for x in tensors]
        for tensors in (view.reads, results)
    )
    read += written * any(x.accumulates for x in view.results)
    return VectorAccesses(packed, [x for x in read if x.first_stride], written)


def microkernels(
    schedules: Sequence[AnyCpuSchedule], isa: InstructionSet
) -> tuple[list[Tile], list[int]]:
    """Returns the tiles that the steps can take, and the heights of the direct kernel's others."""
    tiles: set[Tile] = set()
    heights: set[int] = set()
    for schedule in schedules:
        for (mr, nv), rows, columns in _tilings(schedule, _lanes(schedule, isa)):
            if isinstance(schedule, CpuSchedule) and schedule.halo and not schedule.is_wide:
                heights |= _tile_sizes(position_counts(rows), mr)
                continue
            nv = min(nv, isa.widest_tile)
            mr = min(mr, isa.accumulators // nv)
            if not is_fixed(schedule):
                tiles.update(product(range(1, mr + 1), range(1, nv + 1)))
                continue
            runs = product(position_counts(columns.run), position_counts(columns.beyond))
            vectors = {ceil_div(run, columns.lanes) * count for run, count in runs}
            tiles.update(product(_tile_sizes(position_counts(rows), mr), _tile_sizes(vectors, nv)))
    return sorted(tiles), sorted(heights)


def _tile_sizes(counts: set[int], largest: int) -> set[int]:
    """Returns the sizes of the tiles that `make_tiling` in blocks.h covers these counts with."""
    tiles = {count: ceil_div(count, largest) for count in counts}
    return {size for x, y in tiles.items() for size in (x // y, ceil_div(x, y))}


def _tilings(
    schedule: AnyCpuSchedule, lanes: int
) -> Iterator[tuple[Tile, list[BlockedAxis], VectorTable]]:
    """Yields each planned tile, with the rows and the columns that it covers."""
    if isinstance(schedule, CpuFusedSchedule):
        for term in _terms(schedule):
            rows, columns = (_side_axes(schedule, term, operand) for operand in (A, B))
            yield (term["mr"], term["nv"]), rows, VectorTable(lanes, columns[:1], columns[1:])
    elif schedule.halo:
        along, row, plane, *_ = _group_axes(schedule, 0)
        yield schedule.tile, [row], VectorTable(lanes, [along], [plane])
    elif schedule.family == "gemm":
        columns, end = _group_axes(schedule, 2), schedule.groups[2].run_rank
        yield (
            schedule.tile,
            _group_axes(schedule, 1),
            VectorTable(lanes, columns[:end], columns[end:]),
        )
