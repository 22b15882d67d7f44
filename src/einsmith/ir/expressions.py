"""Subscripts, tensor accesses and element-wise expressions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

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


@dataclass(frozen=True, slots=True)
class Access:
    """One element of a tensor. Extents and strides are not here: they bind when arrays arrive.

    On the axes in `bounded` the subscript may fall outside the array, where a read gives zero and a
    write is dropped. On any other axis it must stay inside.
    """

    tensor: str
    subscripts: tuple[Affine, ...]
    dtype: DType
    conjugate: bool = False
    bounded: frozenset[int] = frozenset()

    @property
    def indices(self) -> tuple[str, ...]:
        """Returns the distinct indices, in order of first appearance."""
        return tuple({index: 0 for subscript in self.subscripts for index, _ in subscript.terms})

    def __str__(self) -> str:
        text = f"{self.tensor}[{','.join(map(str, self.subscripts))}]"
        return f"conj({text})" if self.conjugate else text


@dataclass(frozen=True, slots=True)
class Constant:
    value: complex

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True, slots=True)
class Total:
    """In an epilogue, the sum of the statement's terms."""

    def __str__(self) -> str:
        return "total"


OPERATORS = ("+", "-", "*", "/")
ARITY = {
    **dict.fromkeys((*OPERATORS, "min", "max"), 2),
    **dict.fromkeys(("relu", "gelu", "sigmoid", "tanh", "exp"), 1),
}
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


Expression: TypeAlias = Access | Constant | Total | Apply


def text_of(expression: Expression, total: str = "total", is_operand: bool = False) -> str:
    """Returns the expression in index notation, with that text for the total."""
    if isinstance(expression, Total):
        return f"({total})" if is_operand and " " in total and total[-1] != ")" else total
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


def accesses_in(expression: Expression) -> Iterator[Access]:
    if isinstance(expression, Access):
        yield expression
    elif isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from accesses_in(argument)
