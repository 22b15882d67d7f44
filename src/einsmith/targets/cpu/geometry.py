"""A view's axes by number, and how to cut them into blocks that keep every tensor's runs long."""

from collections.abc import Sequence
from math import prod

from einsmith.planning.view import A, B, C, View
from einsmith.targets.cpu.machine import LINE_BYTES, PIECE_BYTES, Machine
from einsmith.targets.cpu.schedule import Group
from einsmith.targets.cpu.source import sum_type_for

Ids = Sequence[int]  # axes, by their position in `View.axes`
Blocks = list[int]  # for each axis, how many of its values a block takes

MAX_RAGGED_AXES = 3  # as in blocks.h
_LONG_RUN_BYTES = 4096


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class _Run:
    """One tensor's run of adjacent elements, as a block grows."""

    __slots__ = ("bytes", "inner_bytes", "spacing", "waiting", "weight")

    def __init__(self, geometry: "Geometry", tensor: int, weight: float) -> None:
        self.weight, self.spacing = weight, geometry.spacing[tensor]
        self.waiting = geometry.fastest_first[tensor][::-1]  # the axis that grows next comes last
        self.bytes = self.inner_bytes = geometry.itemsize[tensor]

    def move_on(self, blocks: Blocks, extents: Sequence[int]) -> bool:
        """Passes the axes that the block has whole, and says whether the run can grow further."""
        while self.waiting and self.spacing[at := self.waiting[-1]] < self.inner_bytes + LINE_BYTES:
            self.bytes = self.inner_bytes * blocks[at]
            if blocks[at] < extents[at]:
                return True
            self.inner_bytes = self.bytes
            self.waiting.pop()
        return False

    def urgency(self) -> float:
        return self.weight / self.bytes


class Geometry:
    """What every candidate schedule for one view on one machine needs to know."""

    def __init__(self, view: View, machine: Machine) -> None:
        self.view, self.machine = view, machine
        self.axes = view.axes
        self.extents = [axis.extent for axis in self.axes]
        ids = iter(range(len(self.axes)))
        self.batch, self.m, self.n, self.k = (
            [next(ids) for _ in group] for group in (view.batch, view.m, view.n, view.k)
        )
        self.strides = [[axis.strides[tensor] for axis in self.axes] for tensor in (A, B, C)]
        self.spacing = [list(map(abs, strides)) for strides in self.strides]
        self.fastest_first = [
            sorted([at for at, step in enumerate(spacing) if step], key=spacing.__getitem__)
            for spacing in self.spacing
        ]
        self.itemsize = [dtype.itemsize for dtype in view.dtypes]
        self.bytes = [
            self.count(self.fastest_first[tensor]) * self.itemsize[tensor] for tensor in (A, B, C)
        ]
        sum_type = sum_type_for(view.dtypes[C])
        self.scalar_bytes = sum_type.itemsize
        self.parts = 2 if sum_type.kind == "c" else 1
        self.lanes = machine.isa.vector_bytes // self.scalar_bytes
        self.piece_lanes = PIECE_BYTES // self.scalar_bytes
        self.native = [
            dtype == sum_type
            or (dtype.kind == "i" and sum_type.kind == "u" and dtype.itemsize == sum_type.itemsize)
            for dtype in view.dtypes
        ]

    def count(self, ids: Ids) -> int:
        return prod(map(self.extents.__getitem__, ids))

    def block_count(self, ids: Ids, blocks: Blocks) -> int:
        return prod([-(-self.extents[at] // blocks[at]) for at in ids])

    def ordered_by(self, tensor: int, ids: Ids, then: int = C) -> list[int]:
        """Fastest in `tensor` first; axes that it lacks come last, in another tensor's order."""
        spacing = self.spacing[tensor]
        ordered = [at for at in self.fastest_first[tensor] if at in ids]
        if len(ordered) < len(ids):
            ordered += sorted(
                [at for at in ids if not spacing[at]], key=self.spacing[then].__getitem__
            )
        return ordered

    def leads_with(self, tensor: int, ids: Ids) -> bool:
        """Whether the tensor's fastest axis is among these."""
        order = self.fastest_first[tensor]
        return bool(order) and order[0] in ids

    def adjacent(self, tensor: int, ids: Ids, blocks: Blocks) -> tuple[int, int]:
        """How many of the first axes lie end to end in a tensor, and how many elements that is."""
        strides, itemsize = self.strides[tensor], self.itemsize[tensor]
        rank, elements = 0, 1
        for at in ids:
            if strides[at] != elements * itemsize:
                break
            rank, elements = rank + 1, elements * blocks[at]
        return rank, elements

    def run_bytes(self, tensor: int, blocks: Blocks) -> int:
        """The bytes of a block that lie in one unbroken run of cache lines."""
        spacing = self.spacing[tensor]
        used = span = self.itemsize[tensor]
        for at in self.fastest_first[tensor]:
            if spacing[at] >= span + LINE_BYTES or used >= _LONG_RUN_BYTES:
                break
            used *= blocks[at]
            span += (blocks[at] - 1) * spacing[at]
        return used

    def cut(
        self,
        groups: Sequence[Ids],
        rooms: Sequence[int],
        weights: Sequence[float],
        vectors: tuple[int, Ids, int],
        units: Sequence[int],
    ) -> Blocks:
        """Blocks of about `rooms[g]` positions in each group; other axes are not blocked.

        `vectors` is a group's number, the axes that vectors will lie along, and how many positions
        those should have at least. After that, whichever tensor pays most for its short runs gets to
        double them, until the rooms are full. This is what splits indices into digits. A
        group works best on multiples of its entry in `units`.
        """
        extents = self.extents
        blocks = [1] * len(extents)
        group_of = [-1] * len(extents)
        filled = [1] * len(groups)
        for number, ids in enumerate(groups):
            fits = self.count(ids) <= rooms[number] * 1.25
            for at in ids:
                if fits:
                    blocks[at] = extents[at]
                else:
                    group_of[at] = number
        if max(group_of, default=-1) < 0:
            return blocks

        def widen(at: int, wanted: int) -> bool:
            number = group_of[at]
            if number < 0:
                return False
            others = filled[number] // blocks[at]
            most, extent = rooms[number] // others, extents[at]
            size = extent if extent <= min(most * 1.25, wanted * 1.5) else min(wanted, most)
            if size <= blocks[at]:
                return False
            blocks[at], filled[number] = size, others * size
            return True

        vector_group, vector_ids, least = vectors
        for at in vector_ids:
            if filled[vector_group] >= least:
                break
            widen(at, ceil_div(least, filled[vector_group]))

        runs = [_Run(self, tensor, weights[tensor]) for tensor in (A, B, C)]
        while runs := [run for run in runs if run.move_on(blocks, extents)]:
            run = max(runs, key=_Run.urgency)
            at = run.waiting[-1]
            growth = 2 if len(runs) > 1 else extents[at]
            if not widen(at, max(growth * blocks[at], LINE_BYTES // run.inner_bytes)):
                runs.remove(run)

        heaviest = max((A, B, C), key=weights.__getitem__)
        for number, ids in enumerate(groups):
            if not ids or group_of[ids[0]] < 0:
                continue
            order = self.ordered_by(heaviest, ids)
            for at in [at for at in order if 1 < blocks[at] < extents[at]] + order:
                if filled[number] * 1.2 > rooms[number]:
                    break
                widen(at, extents[at])
            self._even_out(
                ids, blocks, vector_ids[0] if number == vector_group else -1, units[number]
            )
        return blocks

    def _even_out(self, ids: Ids, blocks: Blocks, vector_axis: int, unit: int) -> None:
        """Makes an axis's blocks nearly equal, and whole numbers of vectors or tiles."""
        ragged = 0
        for at in ids:
            extent, size = self.extents[at], blocks[at]
            if not 1 < size < extent:
                continue
            if size >= unit and at != vector_axis:
                size -= size % unit
            size = ceil_div(extent, ceil_div(extent, size))
            if at == vector_axis:
                step = (
                    unit
                    if size >= 3 * unit
                    else min(unit, max(self.lanes, LINE_BYTES // self.scalar_bytes))
                )
            else:
                step = (
                    unit
                    if 2 * size > unit and prod([blocks[x] for x in ids]) == blocks[at]
                    else 4
                    if size > 8
                    else 1
                )
            blocks[at] = min(extent, ceil_div(size, step) * step)
            ragged += extent % blocks[at] != 0
            if ragged > MAX_RAGGED_AXES and extent % blocks[at]:
                blocks[at] = 1

    def group(
        self, name: str, ids: Ids, blocks: Blocks, run_rank: int, parts: int, task_stride: int
    ) -> Group:
        axes = tuple([self.axes[at] for at in ids])
        return Group(name, axes, tuple([blocks[at] for at in ids]), run_rank, parts, task_stride)
