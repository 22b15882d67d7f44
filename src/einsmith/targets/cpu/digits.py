"""Cuts groups of axes into blocks that keep every tensor's runs long.

Where two tensors want different axes innermost, each gets a part of the block. That splits both
indices into digits, and it is what spares a contraction its transposed copies.
"""

from collections.abc import Container, Sequence
from operator import attrgetter
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.targets.cpu.geometry import TENSORS, Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import LINE_BYTES

MAX_RAGGED_AXES = 3  # This must equal the constant in blocks.h.
SLACK = 1.25  # A block may pass its budget by this factor to take a whole axis.
_REUSE = 8  # Using what a block reads more often than this gains little.
_NEARLY_WHOLE = 1.5  # A block takes a whole axis that is at most this many times what it wants.
_SHORT_UNIT = 4  # A block that is too short for its unit takes a multiple of this, if it has two.
_urgency = attrgetter("urgency")


class BlockBudget(NamedTuple):
    ids: Ids
    positions: int  # A block may have about this many positions.
    unit: int  # Multiples of this size work best.
    holds_vectors: bool = False  # If so, vectors follow its axes, and a block has two at least.
    reused: Sequence[int] = ()  # A block takes some of these axes, even if that shortens its runs.


def cut(g: Geometry, budgets: Sequence[BlockBudget]) -> Blocks:
    """Returns each axis's block size. An axis that is in no budget gets blocks of 1."""
    blocks = [1] * len(g.extents)
    tight = []
    for budget in budgets:
        if g.count(budget.ids) > budget.positions * SLACK:
            tight.append(_GrowingBlock(g, budget, blocks))
        else:
            for at in budget.ids:
                blocks[at] = g.extents[at]
    growing_of = {at: growing for growing in tight for at in growing.budget.ids}

    # The tensor that pays most for its short runs doubles them, until the budgets are spent.
    runs = [_GrowingRun(g, tensor, growing_of) for tensor in TENSORS] if tight else []
    while runs := [run for run in runs if run.find_next_axis(blocks)]:
        run = max(runs, key=_urgency)
        growing = growing_of[at := run.axis]
        has_rival = len([x for x in runs if growing_of[x.axis] is growing]) > 1
        wanted = max(2 * blocks[at], LINE_BYTES // run.inner_bytes) if has_rival else g.extents[at]
        if not growing.widen(at, wanted):
            runs.remove(run)

    for growing in tight:
        growing.use_what_is_left()
        growing.even_out()
    return blocks


class _GrowingRun:
    """One tensor's run of adjacent elements, as a block grows."""

    def __init__(self, g: Geometry, tensor: int, can_grow: Container[int]) -> None:
        self._weight, self._spacing, self._extents = g.weights[tensor], g.spacing[tensor], g.extents
        self._waiting, self._can_grow = g.fastest_first[tensor][::-1], can_grow
        self.axis, self.urgency = -1, 0.0
        self.inner_bytes = g.itemsize[tensor]  # This counts the axes that the block has whole.

    def find_next_axis(self, blocks: Blocks) -> bool:
        """Says whether an axis that can grow continues the run."""
        while self._waiting:
            self.axis = at = self._waiting[-1]
            if self._spacing[at] >= self.inner_bytes + LINE_BYTES:
                break
            if blocks[at] < self._extents[at]:
                self.urgency = self._weight / (self.inner_bytes * blocks[at])
                return at in self._can_grow
            self.inner_bytes *= blocks[self._waiting.pop()]
        return False


class _GrowingBlock:
    """The block of a group that is too large for its budget, while it grows."""

    def __init__(self, g: Geometry, budget: BlockBudget, blocks: Blocks) -> None:
        self.g, self.budget, self.blocks = g, budget, blocks
        self.positions = 1
        for at in budget.ids if budget.holds_vectors else ():
            if self.positions >= 2 * g.lanes:
                break
            self.widen(at, ceil_div(2 * g.lanes, self.positions))
        uses = 1
        for at in budget.reused:
            self.widen(at, ceil_div(_REUSE, uses))
            uses *= blocks[at]

    def widen(self, at: int, wanted: int) -> bool:
        others = self.positions // self.blocks[at]
        most, extent = self.budget.positions // others, self.g.extents[at]
        size = extent if extent <= min(most * SLACK, wanted * _NEARLY_WHOLE) else min(wanted, most)
        if size <= self.blocks[at]:
            return False
        self.blocks[at], self.positions = size, others * size
        return True

    def use_what_is_left(self) -> None:
        if self.positions * SLACK > self.budget.positions:
            return
        order, extents = self.g.ordered_by(self.g.heaviest, self.budget.ids), self.g.extents
        for at in [at for at in order if 1 < self.blocks[at] < extents[at]] + order:
            self.widen(at, extents[at])
            if self.positions * SLACK > self.budget.positions:
                return

    def even_out(self) -> None:
        """Makes each axis's blocks nearly equal, and whole numbers of vectors or tiles."""
        ragged = 0
        for at in self.budget.ids:
            extent = self.g.extents[at]
            if 1 < self.blocks[at] < extent:
                self.blocks[at] = min(extent, self._even_size(at))
                if extent % self.blocks[at]:
                    ragged += 1
                    if ragged > MAX_RAGGED_AXES:
                        self.blocks[at] = 1

    def _even_size(self, at: int) -> int:
        extent, size, unit = self.g.extents[at], self.blocks[at], self.budget.unit
        holds_vectors = self.budget.holds_vectors and at == self.budget.ids[0]
        if size >= unit * (2 if holds_vectors else 1):
            size -= size % unit
        size = ceil_div(extent, ceil_div(extent, size))
        if holds_vectors:
            step = unit if size >= 2 * unit else min(unit, LINE_BYTES // self.g.scalar_bytes)
        elif 2 * size > unit and product_of(self.blocks, self.budget.ids) == self.blocks[at]:
            step = unit
        else:
            step = _SHORT_UNIT if size > 2 * _SHORT_UNIT else 1
        return ceil_div(size, step) * step
