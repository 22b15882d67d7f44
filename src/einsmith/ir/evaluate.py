"""What a program means, in plain NumPy. It builds the whole index space, so keep sizes small."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith.ir.dtypes import INT64, Array, DType, common_type, convert, summed_in
from einsmith.ir.expressions import (
    Access,
    Affine,
    Constant,
    Expression,
    IndexValue,
    Total,
    takes_complex,
)
from einsmith.ir.sizes import evaluated
from einsmith.ir.statements import REDUCTIONS, Program, Sizes, Statement

_erf = np.vectorize(math.erf, otypes=[float])

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "where": np.where,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "abs": np.abs,
    "conj": np.conj,
}
# Each of these joins two values of a reduction.
JOINS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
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


def value_of(
    expression: Expression,
    total: Any,
    read: Callable[[Access | IndexValue], Any],
    dtype: DType,
) -> Any:
    """Every function gives a value of that type, a comparison too."""
    if isinstance(expression, Total):
        return total
    if isinstance(expression, Constant):
        return expression.value
    if isinstance(expression, Access | IndexValue):
        return read(expression)
    arguments = [value_of(x, total, read, dtype) for x in expression.arguments]
    if not takes_complex(expression):
        arguments = list(map(np.real, arguments))
    return np.asarray(FUNCTIONS[expression.function](*arguments), dtype)


class Space:
    """Every combination of some indices' values, with one array axis for each index."""

    def __init__(
        self,
        values: Mapping[str, range],
        tensors: Mapping[str, Array],
        variables: Mapping[str, int] = {},
    ) -> None:
        """The `variables` are those of the loops around a step of a plan."""
        self._variables = variables
        self.shape, self._tensors = tuple(map(len, values.values())), tensors
        axes = [np.arange(x.start, x.stop) for x in values.values()]
        self._values = dict(zip(values, np.ix_(*axes), strict=True))

    def positions(self, subscript: Affine) -> Array:
        terms = (coefficient * self._values[index] for index, coefficient in subscript.terms)
        return np.asarray(sum(terms, evaluated(subscript.offset, self._variables)))

    def locate(self, access: Access, shape: tuple[int, ...]) -> tuple[Array, list[Array]]:
        """Returns which points fall inside an array of this shape, and their subscripts."""
        inside, places = np.asarray(True), list(map(self.positions, access.subscripts))
        for axis, table, step in access.lookups:
            places[axis] = places[axis] + step * self.read(table, INT64)
        for axis, extent in enumerate(shape):
            if axis in access.periodic:
                places[axis] = places[axis] % max(extent, 1)
            fits = (places[axis] >= 0) & (places[axis] < extent)
            if not fits.all():
                if axis not in access.bounded and 0 not in self.shape:
                    raise IndexError(f"{access} leaves axis {axis}, whose extent is {extent}")
                inside = inside & fits
        return inside, places

    def read(self, leaf: Access | IndexValue, dtype: DType) -> Array:
        """Returns values that broadcast to the space's shape."""
        if isinstance(leaf, IndexValue):
            positions = self.positions(leaf.subscript)
            return np.asarray(positions % leaf.period if leaf.period else positions, dtype)
        array = self._tensors[leaf.tensor]
        inside, places = self.locate(leaf, array.shape)
        if not array.size:
            return np.zeros((), dtype)
        if not inside.all():
            places = [x.clip(0, n - 1) for x, n in zip(places, array.shape, strict=True)]
        values = convert(np.asarray(array[*places]), dtype)
        values = values if inside.all() else np.where(inside, values, 0)
        return np.asarray(values.conj()) if leaf.conjugate else values

    def join(self, reduction: str, values: Array, output: Access, result: Array) -> None:
        """Joins the value at each point to its element of the result, in the points' order."""
        inside, places = self.locate(output, result.shape)
        inside = np.broadcast_to(inside, self.shape)
        values, *places = (np.broadcast_to(x, self.shape)[inside] for x in (values, *places))
        if not places:
            result, places = result[None], [np.zeros(len(values), int)]
        if reduction != "sum":
            result, values = result.real, values.real
        JOINS[reduction].at(result, tuple(places), values)


def _execute(statement: Statement, sizes: Sizes, tensors: Mapping[str, Array]) -> Array:
    output, kept = statement.output, statement.kept
    dtype = summed_in(common_type(x.dtype for x in (output, *statement.factors, *statement.extras)))

    def space_of(indices: Sequence[str]) -> Space:
        return Space({index: range(sizes[index]) for index in indices}, tensors)

    space = space_of(kept)
    total = np.zeros(space.shape, dtype)
    for term in statement.terms:
        summed = tuple(index for index in term.indices if index not in kept)
        inner = space_of(summed + kept)
        product = np.ones(inner.shape, dtype)
        for factor in term.factors:
            product *= inner.read(factor, dtype)
        value = product.sum(axis=tuple(range(len(summed))), dtype=dtype)
        total += value if term.scale == 1 else term.scale * value

    values = value_of(statement.epilogue, total, lambda x: space.read(x, dtype), dtype)
    if statement.accumulates and output.tensor in tensors:
        result = convert(tensors[output.tensor], dtype).copy()
    else:
        shape = [max(x.range(sizes)[1] + 1, 0) for x in output.subscripts]
        result = np.full(shape, REDUCTIONS[statement.reduction], dtype)
    space.join(statement.reduction, np.asarray(values, dtype), output, result)
    return result
