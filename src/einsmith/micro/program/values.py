"""Defines the scalar expressions of a loop program, over real numbers or over integers.

Expressions equal only themselves, so one that is used twice is computed once. An integer one knows
its `bounds`, for any input at all: they choose its C type, which is why nothing can overflow.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from typing import Literal, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph.integer import QuantizedMultiplier

Bounds: TypeAlias = tuple[int, int]

EXP_FRACTION_BITS = 24  # The argument of `exp2` has these.
# `log2` works with so many, for the fraction bits that it gives.
LOG_MANTISSA_BITS = {14: 15, 24: 30}


def signed_range(bits: int) -> Bounds:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def bits_for(bounds: Bounds) -> int:
    """Returns the width of the narrowest of C's signed types that holds the bounds."""
    needed = 1 + max((~x if x < 0 else x).bit_length() for x in bounds)
    return next(bits for bits in (8, 16, 32, 64) if needed <= bits)


@dataclass(eq=False)
class Variable:
    """A loop's index, or an integer that the program works out."""

    name: str
    low: int
    high: int

    @property
    def count(self) -> int:
        return self.high - self.low + 1


Indices: TypeAlias = tuple[Variable, ...]  # These are nested loops, the outermost first.


@dataclass(eq=False)
class FlatArray:
    """A flat array. Where it holds integers, each stands for `(q - zero_point) * scale`."""

    name: str
    size: int
    role: Literal["input", "output", "state", "arena", "constant"] = "arena"
    values: "Array | None" = field(default=None, repr=False)
    is_whole: bool = False  # If so, it holds classes or indices, which have no scale.
    kin: "FlatArray | None" = None  # It shares this buffer's number format.
    bits: int = 0
    bounds: Bounds = (0, 0)
    scale: float = 1.0
    zero_point: int = 0
    shape: tuple[int, ...] = ()  # An input or an output has it, for the header.
    may_be_missing: bool = False  # If so, the least value of its type stands for NaN.

    @property
    def head(self) -> "FlatArray":
        return self.kin.head if self.kin else self

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def is_port(self) -> bool:
        return self.role in ("input", "output")


def total_size(buffers: Iterable[FlatArray]) -> int:
    return sum(x.size for x in buffers)


def split_rows(rows: Array, buffers: Iterable[FlatArray]) -> dict[FlatArray, Array]:
    """Parts rows that start with those arrays, end to end."""
    parts = {}
    for buffer in buffers:
        parts[buffer], rows = rows[:, : buffer.size], rows[:, buffer.size :]
    return parts


def to_integers(values: Array, buffer: FlatArray) -> Array:
    levels = np.rint(np.nan_to_num(values) / buffer.scale) + buffer.zero_point
    integers = np.asarray(np.clip(levels, *buffer.bounds).clip(-(2**62), 2**62), np.int64)
    if buffer.may_be_missing:
        integers[np.isnan(values)] = signed_range(buffer.bits)[0]
    return integers


def to_reals(integers: Array, buffer: FlatArray) -> Array:
    return np.asarray((integers.astype(np.int64) - buffer.zero_point) * buffer.scale)


Widths: TypeAlias = dict[FlatArray, int]  # They are in bits.


class ScalarExpr:
    name = ""  # It is the author's name for it, if there is one.
    operands: tuple["ScalarExpr", ...] = ()

    @cached_property
    def bounds(self) -> Bounds:
        raise NotImplementedError

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """Returns the variables that it depends on, in order of first appearance."""
        return tuple({x: 0 for operand in self.operands for x in operand.variables})

    @cached_property
    def is_constant(self) -> bool:
        """Tells whether it reads only constants. It may still depend on variables."""
        return all(operand.is_constant for operand in self.operands)

    @property
    def magnitude(self) -> int:
        return max(map(abs, self.bounds))

    def parts(
        self, descends: Callable[["ScalarExpr"], bool] | None = None
    ) -> Iterator["ScalarExpr"]:
        """Yields the expression and all that is in it, each once."""
        seen, pending = {self}, [self]
        while pending:
            yield (part := pending.pop())
            if descends is None or descends(part):
                fresh = [x for x in dict.fromkeys(reversed(part.operands)) if x not in seen]
                seen.update(fresh)
                pending += fresh

    def uses(self) -> Counter["ScalarExpr"]:
        """Counts how often each of its parts is an operand."""
        return Counter(x for part in self.parts() for x in part.operands)


@dataclass(eq=False)
class Immediate(ScalarExpr):
    value: float

    @cached_property
    def bounds(self) -> Bounds:
        return int(self.value), int(self.value)


@dataclass(eq=False)
class Linear(ScalarExpr):
    """An address or an index: whole multiples of variables, plus a constant."""

    terms: dict[Variable, int] = field(default_factory=dict)
    offset: int = 0

    @staticmethod
    def of(variable: Variable) -> "Linear":
        return Linear({variable: 1}) if variable.count > 1 else Linear({}, variable.low)

    def __add__(self, other: "Linear | int") -> "Linear":
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other)
        terms = {x: self.step(x) + other.step(x) for x in (*self.terms, *other.terms)}
        return Linear({x: step for x, step in terms.items() if step}, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Linear":
        terms = {x: step * factor for x, step in self.terms.items() if factor}
        return Linear(terms, self.offset * factor)

    def __neg__(self) -> "Linear":
        return self * -1

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + -other

    def step(self, variable: Variable) -> int:
        return self.terms.get(variable, 0)

    def without(self, *variables: Variable) -> "Linear":
        return Linear({x: y for x, y in self.terms.items() if x not in variables}, self.offset)

    @property
    def key(self) -> object:
        return frozenset(self.terms.items()), self.offset

    @cached_property
    def bounds(self) -> Bounds:
        ends = [sorted((step * x.low, step * x.high)) for x, step in self.terms.items()]
        return self.offset + sum(x[0] for x in ends), self.offset + sum(x[1] for x in ends)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(self.terms)


# A term of a reduction counts only where each subscript is within its extent.
Guards: TypeAlias = tuple[tuple[Linear, int], ...]


def position_in(variables: Indices) -> Linear:
    """Returns the row-major position among all combinations of the variables' values."""
    position = Linear()
    for variable in variables:
        position = position * variable.count + Linear.of(variable) - variable.low
    return position


def points_in(variables: Indices) -> int:
    return math.prod(variable.count for variable in variables)


@dataclass(eq=False)
class ArrayLoad(ScalarExpr):
    buffer: FlatArray
    address: Linear

    def __post_init__(self) -> None:
        self.operands = (self.address,)

    @cached_property
    def bounds(self) -> Bounds:
        return self.buffer.bounds

    @cached_property
    def is_constant(self) -> bool:
        return self.buffer.role == "constant"


@dataclass(eq=False)
class IndexedLoad(ScalarExpr):
    """Reads at a position that the program works out, and keeps within the array."""

    buffer: FlatArray
    position: ScalarExpr

    def __post_init__(self) -> None:
        self.operands = (self.position,)

    @cached_property
    def bounds(self) -> Bounds:
        return self.buffer.bounds

    @cached_property
    def is_constant(self) -> bool:
        return self.buffer.role == "constant" and self.position.is_constant


def _rescaled_bounds(x: Bounds, multipliers: Bounds, exponents: Bounds) -> Bounds:
    if max(-x[0], x[1] + 1) << max(0, exponents[1]) > 1 << 31:  # It may wrap.
        x, exponents = signed_range(32), (min(0, exponents[0]), min(0, exponents[1]))
    multipliers = max(multipliers[0], -(2**31)), min(multipliers[1], 2**31 - 1)
    corners = [
        int(QuantizedMultiplier(m, e).times(y)) for y, m, e in product(x, multipliers, exponents)
    ]
    return max(min(corners), -(2**31)), min(max(corners), 2**31 - 1)


@dataclass(eq=False)
class ScalarOp(ScalarExpr):
    """A function of scalars.

    Both kinds of program have `+ - * negate min max positive`. Real ones also have `normalise` and
    the graph's other element-wise functions, and integer ones `>> / *high root log2 exp2`.

    `/` cuts toward zero, and the others round down. `*high` is a product with a 32-bit number, over
    2**31. The second operand of `log2` is the count of its fraction bits. `&` keeps low bits, and
    `rescale` takes a value, and the two parts of a `QuantizedMultiplier`.
    """

    function: str
    operands: tuple[ScalarExpr, ...] = ()

    @cached_property
    def bounds(self) -> Bounds:
        if self.function == "positive":
            return 0, 1
        low, high = self.operands[0].bounds
        least, most = self.operands[-1].bounds
        match self.function:
            case "+":
                return low + least, high + most
            case "-":
                return low - most, high - least
            case "negate":
                return -high, -low
            case "*" if self.operands[0] is self.operands[1]:
                return max(low, -high, 0) ** 2, max(-low, high) ** 2
            case "*":
                corners = [x * y for x in (low, high) for y in (least, most)]
                return min(corners), max(corners)
            case "*high":
                low, high = ScalarOp("*", self.operands).bounds
                return low >> 31, high >> 31
            case "rescale":
                return _rescaled_bounds(*(x.bounds for x in self.operands))
            case "&":
                return 0, most
            case "min":
                return min(low, least), min(high, most)
            case "max":
                return max(low, least), max(high, most)
            case ">>":
                return min(low >> least, low >> most), max(high >> least, high >> most)
            case "log2":
                return low.bit_length() - 1 << least, (high.bit_length() << least) - 1
            case "exp2":
                return 0, (1 << (high >> EXP_FRACTION_BITS) + 1) - 1
            case "/":
                return min(low, 0), max(high, 0)
        return math.isqrt(low), math.isqrt(high)


@dataclass(eq=False)
class TableLoad(ScalarExpr):
    """A lookup in a table whose entries lie 256 positions apart, linear between them."""

    table: FlatArray
    origin: int  # This entry is at position zero.
    position: ScalarExpr

    def __post_init__(self) -> None:
        self.operands = (self.position,)

    @cached_property
    def bounds(self) -> Bounds:
        return self.table.bounds


class Reduction(ScalarExpr):
    over: Indices
    guards: Guards

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        inner = {x: 0 for operand in self.operands for x in operand.variables}
        return tuple([x for x in inner if x not in self.over])


@dataclass(eq=False)
class Dot(Reduction):
    """`start` plus the sum of `left * right`."""

    over: Indices
    left: ScalarExpr
    right: ScalarExpr
    guards: Guards = ()
    start: ScalarExpr = field(default_factory=lambda: Immediate(0))
    proven: Bounds | None = None  # The weights themselves bound every partial sum so.
    axes: Guards = ()  # These are all the data's subscripts and extents, padded or not.

    def __post_init__(self) -> None:
        self.operands = (self.left, self.right, self.start, *(x for x, _ in self.guards))

    @property
    def sides(self) -> tuple[ScalarExpr, ScalarExpr]:
        """Returns the data, and then the weights if there are any."""
        return (self.left, self.right) if self.right.is_constant else (self.right, self.left)

    @cached_property
    def bounds(self) -> Bounds:
        if self.proven:
            return self.proven
        low, high = ScalarOp("*", (self.left, self.right)).bounds
        count, (least, most) = points_in(self.over), self.start.bounds
        return least + count * min(low, 0), most + count * max(high, 0)


@dataclass(eq=False)
class MaxReduction(Reduction):
    """The greatest value of the body or, if it `locates`, the first position that has it."""

    over: Indices
    body: ScalarExpr
    locates: bool = False
    guards: Guards = ()

    def __post_init__(self) -> None:
        self.operands = (self.body, *(x for x, _ in self.guards))

    @cached_property
    def bounds(self) -> Bounds:
        return (0, points_in(self.over) - 1) if self.locates else self.body.bounds


def substituted(value: ScalarExpr, rule: Callable[[ScalarExpr], ScalarExpr | None]) -> ScalarExpr:
    """Replaces the outermost parts for which the rule has an answer. Shared parts stay shared."""

    @cache
    def visit(part: ScalarExpr) -> ScalarExpr:
        if found := rule(part):
            return found
        if all(visit(x) is x for x in part.operands):
            return part
        match part:
            case ScalarOp():
                found = replace(part, operands=tuple(map(visit, part.operands)))
            case Dot(_, left, right):
                found = replace(part, left=visit(left), right=visit(right))
            case MaxReduction():
                found = replace(part, body=visit(part.body))
            case TableLoad() | IndexedLoad():
                found = replace(part, position=visit(part.position))
            case _:
                return part
        found.name = part.name
        return found

    return visit(value)


def has_own_range(value: ScalarExpr) -> bool:
    """Tells whether a range is worth recording. A load has its buffer's, unless it is a slice."""
    if isinstance(value, ArrayLoad) and not value.is_constant:
        return points_in(value.variables) < value.buffer.size
    return isinstance(value, ScalarOp | Reduction)


def is_decision(value: ScalarExpr) -> bool:
    """Tells whether an expression turns real values into a class or a truth."""
    if isinstance(value, ScalarOp):
        return value.function == "positive" and not isinstance(value.operands[0], Linear)
    return isinstance(value, MaxReduction) and value.locates
