"""Subscripts, tensor accesses and element-wise expressions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from einsmith.ir.dtypes import DType


@dataclass(frozen=True, slots=True)
class Affine:
    """A subscript: a sum of indices with integer coefficients, plus a constant."""

    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(index: str) -> "Affine":
        return Affine(((index, 1),))

    @property
    def index(self) -> str | None:
        """Returns the index, if the subscript is plain."""
        is_plain = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset
        return self.terms[0][0] if is_plain else None

    def range(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Returns the least and the greatest value."""
        low = high = self.offset
        for index, step in self.terms:
            reach = step * (sizes[index] - 1)
            low, high = (low, high + reach) if step > 0 else (low + reach, high)
        return low, high

    def fits(self, extent: int, sizes: Mapping[str, int]) -> bool:
        low, high = self.range(sizes)
        return low >= 0 and high < extent

    def __str__(self) -> str:
        parts = [
            {1: f"+{index}", -1: f"-{index}"}.get(coefficient, f"{coefficient:+}*{index}")
            for index, coefficient in self.terms
        ]
        if self.offset or not parts:
            parts.append(f"{self.offset:+}")
        return "".join(parts).removeprefix("+")


class Lookup(NamedTuple):
    """Adds `step` times an element of an index array to the subscript on one axis."""

    axis: int
    table: "Access"
    step: int = 1


@dataclass(frozen=True, slots=True)
class Access:
    """One element of a tensor. Extents and strides are not here: they bind when arrays arrive.

    On the axes in `bounded` the subscript may fall outside the array, where a read gives zero and a
    write is dropped. On those in `periodic` it is taken modulo the axis's extent, after any lookup.
    On any other axis it must stay inside.
    """

    tensor: str
    subscripts: tuple[Affine, ...]
    dtype: DType
    conjugate: bool = False
    bounded: frozenset[int] = frozenset()
    periodic: frozenset[int] = frozenset()
    lookups: tuple[Lookup, ...] = ()  # An axis has at most one.

    @property
    def indices(self) -> tuple[str, ...]:
        """Returns the distinct indices, in order of first appearance."""
        own = {index: 0 for subscript in self.subscripts for index, _ in subscript.terms}
        if self.lookups:
            own = {index: 0 for x in self.lookups for index in x.table.indices} | own
        return tuple(own)

    @property
    def is_affine(self) -> bool:
        return not (self.periodic or self.lookups)

    @property
    def tables(self) -> tuple["Access", ...]:
        """Returns the reads of index arrays that it needs, each after those that it needs."""
        return tuple([y for x in self.lookups for y in (*x.table.tables, x.table)])

    def __str__(self) -> str:
        places = list(map(str, self.subscripts))
        for axis, table, step in self.lookups:
            own = self.subscripts[axis]
            places[axis] = str(Affine(((str(table), step), *own.terms), own.offset))
        for axis in self.periodic:
            places[axis] = f"wrap({places[axis]})"
        text = f"{self.tensor}[{','.join(places)}]"
        return f"conj({text})" if self.conjugate else text


@dataclass(frozen=True, slots=True)
class Constant:
    value: complex

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True, slots=True)
class Total:
    """In an epilogue, this stands for the sum of the statement's terms."""

    def __str__(self) -> str:
        return "total"


@dataclass(frozen=True, slots=True)
class IndexValue:
    """The value of a subscript, worked out as an integer and then used as a number.

    `j <= i` is written `j-i <= 0`, which is exact however few digits the numbers have.
    """

    subscript: Affine
    period: int = 0  # Unless this is 0, the value is the remainder after division by it.

    def __str__(self) -> str:
        text = str(self.subscript)
        if self.period:
            return f"{text if self.subscript.index else f'({text})'} % {self.period}"
        return text


# A comparison, `and` and `or` give 1 or 0. `and`, `or` and `where` take all but 0 as true.
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
OPERATORS = ("+", "-", "*", "/", "**", *COMPARISONS, "and", "or")
ARITY = {
    **dict.fromkeys((*OPERATORS, "min", "max"), 2),
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "conj"), 1),
    **dict.fromkeys(("relu", "gelu", "silu", "sigmoid"), 1),
    "where": 3,
}
# Any other function takes the real parts of complex arguments, and so do all reductions but `sum`.
# `**` takes a complex base only if `whole_exponent` knows its exponent.
COMPLEX_FUNCTIONS = ("+", "-", "*", "/", "abs", "exp", "conj", "where")
WHOLE_EXPONENTS = range(-16, 17)
# Only a planner writes this, as a whole epilogue. `redo(flag, value)` does nothing while the flag
# is finite. Otherwise it is the value, of a total that leaves out each product with padding.
REDO = "redo"


@dataclass(frozen=True, slots=True)
class Apply:
    """An arithmetic operator or an element-wise function, from `ARITY`."""

    function: str
    arguments: tuple["Expression", ...]

    def __post_init__(self) -> None:
        if (2 if self.function == REDO else ARITY.get(self.function)) != len(self.arguments):
            raise ValueError(f"no function {self.function!r} takes {len(self.arguments)} arguments")

    def __str__(self) -> str:
        return text_of(self)


Expression: TypeAlias = Access | Constant | Total | IndexValue | Apply


def text_of(expression: Expression, total: str = "total", is_operand: bool = False) -> str:
    """Returns the expression in index notation, with that text for the total."""
    if isinstance(expression, Total):
        return f"({total})" if is_operand and " " in total and total[-1] != ")" else total
    if isinstance(expression, IndexValue) and is_operand:
        is_plain = expression.subscript.index and not expression.period
        return str(expression) if is_plain else f"({expression})"
    if not isinstance(expression, Apply):
        return str(expression)
    is_operator = expression.function in OPERATORS
    arguments = [text_of(x, total, is_operator) for x in expression.arguments]
    if not is_operator:
        return f"{expression.function}({', '.join(arguments)})"
    text = f" {expression.function} ".join(arguments)
    return f"({text})" if is_operand else text


def is_redo(epilogue: Expression) -> bool:
    return isinstance(epilogue, Apply) and epilogue.function == REDO


def whole_exponent(node: Apply) -> int | None:
    """Returns the exponent of a power that repeated multiplication works out."""
    exponent = node.arguments[-1]
    if node.function != "**" or not isinstance(exponent, Constant):
        return None
    return int(exponent.value.real) if exponent.value in WHOLE_EXPONENTS else None


def takes_complex(node: Apply) -> bool:
    return node.function in COMPLEX_FUNCTIONS or whole_exponent(node) is not None


def leaves_in(expression: Expression) -> Iterator[Expression]:
    if isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from leaves_in(argument)
    else:
        yield expression


def accesses_in(expression: Expression) -> Iterator[Access]:
    """Yields the reads of values, but not those of index arrays."""
    return (leaf for leaf in leaves_in(expression) if isinstance(leaf, Access))


def indices_of(expression: Expression) -> tuple[str, ...]:
    """Returns the distinct indices, in order of first appearance."""
    found: list[str] = []
    for leaf in leaves_in(expression):
        if isinstance(leaf, Access):
            found += leaf.indices
        elif isinstance(leaf, IndexValue):
            found += [index for index, _ in leaf.subscript.terms]
    return tuple(dict.fromkeys(found))


def is_affine(expression: Expression) -> bool:
    """Whether it uses indices only in affine subscripts, as the library kernels require."""
    return not any(
        isinstance(leaf, IndexValue) or (isinstance(leaf, Access) and not leaf.is_affine)
        for leaf in leaves_in(expression)
    )
