"""A schedule: how one kernel runs one view."""

from array import array
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import dense_strides
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, Axis, B, C, View
from einsmith.targets.cpu.costs import Costs
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.microkernels import Microkernel
from einsmith.targets.cpu.source import KernelKey


class OperandAccess(IntEnum):
    """How a kernel reads an operand. It mirrors `access` in sums.h."""

    IN_PLACE = 0
    PACKED = 1
    BROADCAST = 2
    ABSENT = 3
    WIDENED = 4  # It is read in place, though it is narrower than the sums.


class CpuAxisGroup(NamedTuple):
    """The batch, rows, columns, outputs or K, fastest axis first, as `group` in blocks.h."""

    name: str
    axes: tuple[Axis, ...]
    blocks: tuple[int, ...]
    run_rank: int = 0
    parts: int = 1
    task_stride: int = 1


class HaloDimension(NamedTuple):
    """One dimension of the direct kernel's copy. It mirrors `dimension` in halo.h."""

    start: int
    extent: int
    length: int
    stride: int
    pitch: int


class RowLayout(IntEnum):
    """How the elements of a halo's row lie in A. It mirrors `row_layout` in halo.h."""

    ADJACENT_ROW = 0
    ALTERNATE_ROW = 1
    INTERLEAVED_ROW = 2
    SCATTERED_ROW = 3


class Halo(NamedTuple):
    """How the direct kernel copies its A; see `plan` in direct_tables.h."""

    shifts: tuple[int, int]
    sliding_taps: int
    phases: int
    bytes: int
    layout: RowLayout
    dimensions: tuple[HaloDimension, ...]


class CpuEstimate(NamedTuple):
    """A schedule's cycles, summed over all threads."""

    arithmetic: float
    rearranging: float  # This covers packing, scattering and bookkeeping.
    memory: float
    traffic_bytes: float  # This counts only traffic beyond L2.
    cycles: float

    @property
    def bound(self) -> str:
        return max(("arithmetic", "rearranging", "memory"), key=lambda part: getattr(self, part))


def make_estimate(
    costs: Costs, arithmetic: float, rearranging: float, memory: float, traffic_bytes: float = 0
) -> CpuEstimate:
    core, exposed = arithmetic + rearranging, costs.core.exposed_share
    cycles = core + exposed * memory if core > memory else memory + exposed * core
    return CpuEstimate(arithmetic, rearranging, memory, traffic_bytes, cycles)


@dataclass(frozen=True, slots=True)
class CpuSchedule:
    # The groups of "gemm" are batch, rows, columns and K. The others have outputs and K.
    family: str
    view: View
    machine: Machine
    swapped: bool  # If so, the kernel's A is the view's B.
    groups: tuple[CpuAxisGroup, ...]
    vector_group: int  # The vectors lie along this group.
    access: tuple[OperandAccess, OperandAccess]  # This is for the kernel's A and B.
    prefetches: tuple[bool, bool, bool]  # This is for the view's A, B and C.
    threads: int
    estimate: CpuEstimate
    cycles: float  # This is the predicted time from start to finish.
    is_even: bool  # Threads have nearly equal work, or too little for that to matter.
    part_bytes: int = 0
    tile: tuple[int, int] = (0, 0)  # A tile is MR rows by NR / LANES vectors.
    microkernel: Microkernel | None = None  # None is the instruction set's own.
    halo: Halo | None = None
    shares_b: bool = False  # All the streaming kernel's runs meet the same B.
    packs_one_period: tuple[bool, bool] = (False, False)  # The streaming kernel's A or B repeats.
    # The rest belong to the GEMM kernel; see `plan` in gemm_tables.h.
    packing_share: float = 0  # Packing takes this share of the cycles, with what tasks repeat.
    shared_bytes: int = 0  # The threads of one L3 share so much memory for packed blocks of B.
    kept_bytes: int = 0  # B is constant, and its packed blocks stay in so much memory.
    chunk_tiles: int = 0
    stages_c: bool = False
    prefetches_scratch: bool = False
    interleaves_prefetch: tuple[bool, bool] = (
        False,
        False,
    )
    non_temporal: bool = False
    next_tile: tuple[int, int, int] = (0, 0, 0)  # This is for the view's A, B and C.

    @property
    def tensors(self) -> tuple[int, int, int]:
        """Returns the view's tensors in the kernel's order."""
        return (B, A, C) if self.swapped else (A, B, C)

    @property
    def dtypes(self) -> tuple[DType, DType, DType]:
        a, b, c = (self.view.dtypes[tensor] for tensor in self.tensors)
        return a, b, c

    @property
    def is_wide(self) -> bool:
        """Says whether this is the direct kernel with output channels as a tile's rows."""
        return self.family == "direct" and self.tile[1] > 1

    @property
    def k_splits(self) -> int:
        return self.groups[-1].parts

    def into_partial_results(self, dtype: DType) -> "CpuSchedule":
        """Sends each part of a split-K sum to a dense array whose axes nest as the result's do."""
        outputs = [axis for group in self.groups[:-1] for axis in group.axes]
        shape = tuple(axis.extent for axis in outputs)
        nesting = sorted(range(len(outputs)), key=lambda at: abs(outputs[at].strides[C]))
        moved = {
            axis: axis._replace(
                strides=(axis.strides[A], axis.strides[B], stride), extra_strides=()
            )
            for axis, stride in zip(
                outputs, dense_strides(shape, dtype.itemsize, nesting), strict=True
            )
        }
        return replace(
            self,
            view=replace(
                self.view,
                dtypes=(self.view.dtypes[A], self.view.dtypes[B], dtype),
                epilogue=TOTAL,
                extra_dtypes=(),
            ),
            groups=tuple(
                group._replace(
                    axes=tuple(
                        moved.get(axis) or axis._replace(extra_strides=()) for axis in group.axes
                    )
                )
                for group in self.groups
            ),
            part_bytes=prod(shape) * dtype.itemsize,
        )

    @property
    def key(self) -> KernelKey:
        view = self.view
        return KernelKey(
            self.family,
            self.dtypes,
            self.machine.isa,
            view.epilogue,
            view.extra_dtypes,
            None,
            self.microkernel,
        )

    def fields(self) -> dict[str, Any]:
        """Returns the members of the kernel's `plan` struct, nested as in C."""
        a, b, c = self.tensors
        fields = self._settings()
        axes: list[Any] = []
        for group in self.groups:
            fields[group.name] = {
                "first_axis": len(axes),
                "rank": len(group.axes),
                "run_rank": group.run_rank,
                "parts": group.parts,
                "task_stride": group.task_stride,
            }
            axes += [
                [extent, block, (strides[a], strides[b], strides[c], *extras, *moves)]
                for (_, extent, strides, extras, moves), block in zip(
                    group.axes, group.blocks, strict=True
                )
            ]
        return fields | {"axes": axes}

    def _settings(self) -> dict[str, Any]:
        a, b, c = self.tensors
        packs_a, packs_b = (access == OperandAccess.PACKED for access in self.access)
        prefetches = [self.prefetches[a], self.prefetches[b], self.prefetches[c]]
        if halo := self.halo:
            return {
                "mr": self.tile[0],
                "nv": self.tile[1],
                "is_wide": self.is_wide,
                "packs_b": packs_b,
                "sliding_taps": halo.sliding_taps,
                "shifts": list(halo.shifts),
                "prefetches": prefetches,
                "copy": {
                    "phases": halo.phases,
                    "bytes": halo.bytes,
                    "layout": int(halo.layout),
                    "dimensions": [dimension._asdict() for dimension in halo.dimensions],
                },
            }
        own: dict[str, Any] = {"along_k": self.vector_group == 1, "access": list(self.access)}
        own |= {"shares_b": self.shares_b, "packs_one_period": list(self.packs_one_period)}
        if self.family == "gemm":
            own = {"mr": self.tile[0], "nv": self.tile[1], "chunk_tiles": self.chunk_tiles}
            own |= {"packs_a": packs_a, "stages_c": self.stages_c}
            own |= {"prefetches_scratch": self.prefetches_scratch}
            own |= {"non_temporal": self.non_temporal, "shared_bytes": self.shared_bytes}
            own |= {"kept_bytes": self.kept_bytes}
            own |= {
                "interleaves_prefetch": [
                    x and y for x, y in zip(self.interleaves_prefetch, prefetches, strict=False)
                ]
            }
            own |= {"next_tile": [self.next_tile[tensor] for tensor in self.tensors]}
        conjugates = [self.view.conjugates[a], self.view.conjugates[b]]
        return own | {
            "conjugates": conjugates,
            "prefetches": prefetches,
            "part_bytes": self.part_bytes,
        }


def encode(fields: dict[str, Any] | list[Any], words: "array[int] | None" = None) -> "array[int]":
    """Returns the fields as a kernel's `plan` struct, in which every number takes eight bytes."""
    words = array("q") if words is None else words
    for value in fields.values() if isinstance(fields, dict) else fields:
        if isinstance(value, int):
            words.append(value)
        elif isinstance(value, float):
            words.frombytes(array("d", [value]).tobytes())
        elif isinstance(value, tuple):
            words.extend(value)
        else:
            encode(value, words)
    return words
