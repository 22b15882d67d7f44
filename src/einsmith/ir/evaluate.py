"""What a program means, in plain NumPy. It builds the whole index space, so keep sizes small."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array, DType, common_type, convert, summed_in
from einsmith.ir.expressions import Access, Affine, Constant, Expression, Total
from einsmith.ir.statements import Program, Sizes, Statement

_erf = np.vectorize(math.erf, otypes=[float])

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
}


def evaluate(program: Program, sizes: Sizes, arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    """Returns the program's outputs. The arrays passed are left unchanged."""
    tensors = dict(arrays)
    last_writes = {x.output.tensor: x for x in program.statements}
    for statement in program.statements:
        output, values = statement.output, _execute(statement, sizes, tensors)
        is_finished = statement is last_writes[output.tensor]
        tensors[output.tensor] = convert(values, output.dtype) if is_finished else values
    return tuple(tensors[name] for name in program.outputs)


def value_of(expression: Expression, total: Any, read: Callable[[Access], Any]) -> Any:
    if isinstance(expression, Total):
        return total
    if isinstance(expression, Constant):
        return expression.value
    if isinstance(expression, Access):
        return read(expression)
    return FUNCTIONS[expression.function](*(value_of(x, total, read) for x in expression.arguments))


class _Space:
    """Every combination of some indices' values, one array axis for each index."""

    def __init__(self, indices: Sequence[str], sizes: Sizes) -> None:
        self.shape = tuple(sizes[index] for index in indices)
        self._values = dict(zip(indices, np.indices(self.shape, sparse=True), strict=True))

    def positions(self, subscript: Affine) -> Array:
        terms = (coefficient * self._values[index] for index, coefficient in subscript.terms)
        return np.broadcast_to(sum(terms, subscript.offset), self.shape)

    def locate(self, access: Access, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns which points fall inside an array of this shape, and their flat positions."""
        inside, flat = np.ones(self.shape, bool), np.zeros(self.shape, np.intp)
        for axis, (subscript, extent) in enumerate(zip(access.subscripts, shape, strict=True)):
            positions = self.positions(subscript)
            fits = (positions >= 0) & (positions < extent)
            if axis not in access.bounded and not fits.all():
                raise IndexError(f"{access} leaves axis {axis}, whose extent is {extent}")
            inside &= fits
            flat[...] = flat * extent + positions
        return inside, flat[inside]

    def read(self, access: Access, array: Array, dtype: DType) -> Array:
        inside, flat = self.locate(access, array.shape)
        values = np.zeros(self.shape, dtype)
        values[inside] = convert(array, dtype).ravel()[flat]
        return np.asarray(values.conj()) if access.conjugate else values


def _execute(statement: Statement, sizes: Sizes, tensors: Mapping[str, Array]) -> Array:
    output, kept = statement.output, statement.kept
    dtype = summed_in(common_type(access.dtype for access in (output, *statement.reads)))
    space = _Space(kept, sizes)

    total = np.zeros(space.shape, dtype)
    for term in statement.terms:
        summed = tuple(index for index in term.indices if index not in kept)
        inner = _Space(summed + kept, sizes)
        product = np.ones(inner.shape, dtype)
        for factor in term.factors:
            product *= inner.read(factor, tensors[factor.tensor], dtype)
        value = product.sum(axis=tuple(range(len(summed))), dtype=dtype)
        total += value if term.scale == 1 else term.scale * value

    values = value_of(statement.epilogue, total, lambda x: space.read(x, tensors[x.tensor], dtype))
    values = np.broadcast_to(values, space.shape)
    if statement.accumulates and output.tensor in tensors:
        result = convert(tensors[output.tensor], dtype).copy()
    else:
        result = np.zeros([max(x.range(sizes)[1] + 1, 0) for x in output.subscripts], dtype)
    inside, flat = space.locate(output, result.shape)
    np.add.at(result.reshape(-1), flat, values[inside].astype(dtype))
    return result
