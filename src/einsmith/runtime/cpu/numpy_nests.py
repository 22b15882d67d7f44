"""Runs a general statement through NumPy, a box of its indices at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.ir import Access, IndexValue, Sizes, Statement
from einsmith.ir.dtypes import Array, DType, convert, summed_in
from einsmith.ir.evaluate import JOINS, Space, value_of
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.view import index_strides

_MOST_POINTS = 1 << 16  # Each value in an expression is an array of so many elements.

Box = dict[str, range]


class _Box(Space):
    """It reads through views where it can, which is many times faster than through subscripts."""

    def __init__(self, box: Box, arrays: Mapping[str, Array], variables: Sizes) -> None:
        super().__init__(box, arrays, variables)
        self._box = box

    def view(self, access: Access) -> Array:
        array = self._tensors[access.tensor]
        steps = index_strides(access, array.strides)
        first: Any = [slice(self.positions(x).flat[0], None) for x in access.subscripts]
        shape = [len(values) if index in steps else 1 for index, values in self._box.items()]
        return as_strided(array[*first, ...], shape, [steps.get(x, 0) for x in self._box])

    def read(self, leaf: Access | IndexValue, dtype: DType) -> Array:
        if isinstance(leaf, Access) and leaf.is_affine and not (leaf.bounded or leaf.conjugate):
            return convert(self.view(leaf), dtype)
        return super().read(leaf, dtype)


def run_nest(
    statement: Statement, sizes: Sizes, arrays: Mapping[str, Array], variables: Sizes
) -> None:
    output, reduction = statement.output, statement.reduction
    result, dtype = arrays[output.tensor], summed_in(output.dtype)

    def values_in(box: Box) -> Array:
        space = _Box(box, arrays, variables)
        value = value_of(statement.epilogue, 0, partial(space.read, dtype=dtype), dtype)
        return np.broadcast_to(np.asarray(value, dtype), space.shape)

    inner = prod(sizes[index] for index in statement.reduced)
    with np.errstate(all="ignore"):
        for box in _boxes(output.indices, sizes, _MOST_POINTS // inner):
            space = _Box(box, arrays, variables)
            if not output.is_affine:
                space.join(reduction, values_in(box), output, result)
                continue
            total = None
            for part in _boxes(statement.reduced, sizes, _MOST_POINTS):
                values = values_in(box | part).reshape(*space.shape, -1)
                values = _reduced(reduction, values) if part else values[..., 0]
                total = values if total is None else JOINS[reduction](total, values)
            if statement.accumulates:
                total = JOINS[reduction](space.read(output, dtype), total)
            space.view(output)[...] = convert(np.asarray(total), output.dtype)


def _reduced(reduction: str, values: Array) -> Array:
    """Reduces along the last axis."""
    if reduction == "sum":
        return np.asarray(values.sum(axis=-1))
    if reduction != "logsumexp":
        return np.asarray(JOINS[reduction].reduce(values.real, -1, initial=REDUCTIONS[reduction]))
    top = values.real.max(axis=-1, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return np.asarray(top[..., 0] + np.log(np.exp(values.real - top).sum(axis=-1)))


def _boxes(indices: Sequence[str], sizes: Sizes, most_points: int) -> Iterator[Box]:
    """Covers the points in their order, with the last index moving fastest."""
    pieces: list[list[range]] = []
    for index in reversed(indices):
        whole, block = range(sizes[index]), max(1, most_points)
        pieces.insert(0, [whole[start : start + block] for start in whole[::block]])
        most_points //= len(whole)
    return (dict(zip(indices, box, strict=True)) for box in product(*pieces))
