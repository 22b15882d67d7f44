"""A schedule: how one kernel runs one view. `encode` writes it as the kernel's `plan` struct."""

from array import array
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain
from math import prod
from typing import NamedTuple

from einsmith.ir.dtypes import DType
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, Axis, B, C, View, dense_strides
from einsmith.targets.cpu.machine import Machine

EXPOSED_SHARE = 0.4  # memory overlaps with the core's work, but this much of the lesser shows


class Access(IntEnum):
    """How a kernel reads an operand; `access` in stream.c."""

    IN_PLACE = 0
    PACKED = 1
    BROADCAST = 2
    ABSENT = 3


class Group(NamedTuple):
    """`group` in blocks.h, with its axes, fastest first."""

    name: str
    axes: tuple[Axis, ...]
    blocks: tuple[int, ...]
    run_rank: int = 0
    parts: int = 1
    task_stride: int = 1


class Dimension(NamedTuple):
    """`dimension` in halo.h."""

    start: int
    extent: int
    length: int
    stride: int
    pitch: int


class Halo(NamedTuple):
    """How the window kernel copies its A; see `plan` in window.c."""

    shifts: tuple[int, int]
    sliding_taps: int
    phases: int
    bytes: int
    dimensions: tuple[Dimension, ...]


class Estimate(NamedTuple):
    """Cycles, summed over all threads."""

    arithmetic: float
    rearranging: float  # packing, scattering and bookkeeping
    memory: float
    traffic_bytes: float  # beyond L2

    @property
    def cycles(self) -> float:
        core = self.arithmetic + self.rearranging
        return max(core, self.memory) + EXPOSED_SHARE * min(core, self.memory)

    @property
    def bound(self) -> str:
        return max(("arithmetic", "rearranging", "memory"), key=lambda part: getattr(self, part))


@dataclass(frozen=True, slots=True)
class Schedule:
    family: str  # "packed" has batch, rows, columns and depth; the others, outputs and depth
    view: View
    machine: Machine
    swapped: bool  # the kernel's A is the view's B
    groups: tuple[Group, ...]
    vector_group: int  # which group the vectors lie along
    access: tuple[Access, Access]  # of the kernel's A and B
    prefetches: tuple[bool, bool, bool]  # of the view's tensors
    threads: int
    estimate: Estimate
    cycles: float  # predicted, from start to finish
    part_bytes: int = 0
    tile: tuple[int, int] = (0, 0)  # rows by vectors
    halo: Halo | None = None
    # The rest are the packed kernel's alone; see `plan` in packed.c.
    chunk_tiles: int = 0
    bypasses_cache: bool = False

    @property
    def tensors(self) -> tuple[int, int, int]:
        """The view's tensors, in the kernel's order."""
        return (B, A, C) if self.swapped else (A, B, C)

    @property
    def dtypes(self) -> tuple[DType, DType, DType]:
        a, b, c = (self.view.dtypes[tensor] for tensor in self.tensors)
        return a, b, c

    @property
    def depth_parts(self) -> int:
        return self.groups[-1].parts

    def into_partial_results(self, dtype: DType) -> "Schedule":
        """Sends each part of a split depth to a dense array whose axes nest as the result's do."""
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

    def encode(self) -> "array[int]":
        a, b, c = self.tensors
        words, first_axis = self._settings(), 0
        for group in self.groups:
            words += [first_axis, len(group.axes), group.run_rank, group.parts, group.task_stride]
            first_axis += len(group.axes)
        for group in self.groups:
            for (_, extent, strides, extras, moves), block in zip(
                group.axes, group.blocks, strict=True
            ):
                words += [extent, block, strides[a], strides[b], strides[c], *extras, *moves]
        return array("q", words)

    def _settings(self) -> list[int]:
        a, b, c = self.tensors
        packs_a, packs_b = (access == Access.PACKED for access in self.access)
        prefetches = [self.prefetches[a], self.prefetches[b], self.prefetches[c]]
        if halo := self.halo:
            words = [self.tile[0], packs_b, halo.sliding_taps, *halo.shifts, *prefetches]
            return [*words, halo.phases, halo.bytes, *chain(*halo.dimensions)]
        if self.family == "packed":
            words = [*self.tile, self.chunk_tiles, packs_a, self.bypasses_cache]
        else:
            words = [self.vector_group == 1, *self.access]
        conjugates = self.view.conjugates
        return [*words, conjugates[a], conjugates[b], *prefetches, self.part_bytes]
