"""Finds the sums that walk through adjacent weights and data, and the weights worth compressing."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.arithmetic import split
from einsmith.micro.program.steps import LoopProgram, leaves, parts_of
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    IndexedLoad,
    Indices,
    Linear,
    TableLoad,
    Variable,
    bits_for,
    points_in,
)

_SHORTEST_RUN = 3
_LONGEST_SKIP = 255
_WORTH_COMPRESSING = 0.8  # Above this share of the dense size, dense weights are as fast.


class GuardWindow(NamedTuple):
    """A guard that only narrows its loop: `0 <= index + shift < extent`, never for no index."""

    shift: Linear
    extent: int


def guards_of(dot: Dot, index: Variable | None) -> list[tuple[Linear, int]]:
    """Returns the guards to test once that index's loop is open; for None, before any is."""
    return [
        (subscript, extent)
        for subscript, extent in dot.guards
        if next((x for x in reversed(dot.over) if x in subscript.terms), None) is index
    ]


def window_of(dot: Dot, index: Variable) -> GuardWindow | None:
    match guards_of(dot, index):
        case [(subscript, extent)] if subscript.step(index) == 1:
            shift = subscript.without(index)
            if -index.count < shift.bounds[0] and shift.bounds[1] < extent:
                return GuardWindow(shift, extent)
    return None


class ContiguousRun(NamedTuple):
    """The innermost loops of a sum, as one call. Only the first of them can have a window."""

    over: Indices
    weights: ArrayLoad
    data: ArrayLoad
    zero_point: int  # It is subtracted from the data.


def run_of(dot: Dot) -> ContiguousRun | None:
    (data, offset), weights = split(dot.left), dot.right
    if not (isinstance(data, ArrayLoad) and isinstance(weights, ArrayLoad)):
        return None
    widest = max(data.buffer.bits, weights.buffer.bits, bits_for((-offset, -offset)))
    is_narrow = widest <= (8 if offset else 16)
    if data.is_constant or not weights.is_constant or not is_narrow or bits_for(dot.bounds) > 32:
        return None
    over: Indices = ()
    for index in reversed(dot.over):
        is_adjacent = data.address.step(index) == weights.address.step(index) == points_in(over)
        if not is_adjacent or (guards_of(dot, index) and not window_of(dot, index)):
            break
        over = (index, *over)
        if guards_of(dot, index):
            break
    return ContiguousRun(over, weights, data, -offset) if points_in(over) >= _SHORTEST_RUN else None


class Sparse(NamedTuple):
    """The weights that are not zero, row by row. Each has the count of zeros before it."""

    length: int  # This is a row's length.
    skips: Array
    weights: Array
    starts: Array  # Each row has one, and the last is the end.

    @property
    def longest(self) -> int:
        return int(np.diff(self.starts).max())

    def bytes(self, bits: int) -> int:
        return len(self.skips) * (1 + bits // 8) + 2 * len(self.starts)


def compressed(values: Array, length: int) -> Sparse:
    rows = values.reshape(-1, length)
    kept = rows != 0
    columns = np.arange(length)
    since = columns - np.maximum.accumulate(np.where(kept, columns, -1), axis=1)
    is_followed = np.logical_or.accumulate(kept[:, ::-1], axis=1)[:, ::-1]
    # A zero ends a long skip.
    kept |= (since > 0) & (since % (_LONGEST_SKIP + 1) == 0) & is_followed
    row, column = np.nonzero(kept)
    is_first = np.diff(row, prepend=-1) > 0
    skips = np.where(is_first, column, np.diff(column, prepend=0) - 1)
    return Sparse(length, skips, rows[kept], np.cumsum([0, *kept.sum(axis=1)]))


def sparse_tables(program: LoopProgram) -> dict[FlatArray, Sparse]:
    """Compresses the tables that are only read a whole row at a time, where that shrinks them."""
    lengths: dict[FlatArray, set[int]] = defaultdict(set)
    for step in leaves(program.steps):
        parts = parts_of(step)
        runs = [run_of(x) for x in parts if isinstance(x, Dot) and not x.guards]
        whole_rows = {x.weights: points_in(x.over) for x in runs if x and not x.zero_point}
        for part in parts:
            if isinstance(part, ArrayLoad):
                lengths[part.buffer].add(whole_rows.get(part, 0))
            elif isinstance(part, IndexedLoad | TableLoad):
                lengths[part.table if isinstance(part, TableLoad) else part.buffer].add(0)
    found = {}
    for table, (length, *others) in lengths.items():
        if length and not others and table.values is not None:
            sparse = compressed(table.values, length)
            is_smaller = sparse.bytes(table.bits) < _WORTH_COMPRESSING * table.bytes
            if is_smaller and 0 < len(sparse.skips) < 2**15:
                found[table] = sparse
    return found
