"""Subscripts, tensor accesses and element-wise expressions."""

from collections.abc import Iterator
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
        """The distinct indices, in order of first appearance."""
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


@dataclass(frozen=True, slots=True)
class Apply:
    """An arithmetic operator or an element-wise function, from `ARITY`."""

    function: str
    arguments: tuple["Expression", ...]

    def __post_init__(self) -> None:
        if ARITY.get(self.function) != len(self.arguments):
            raise ValueError(f"no function {self.function!r} takes {len(self.arguments)} arguments")

    def __str__(self) -> str:
        if self.function in OPERATORS:
            return f"({self.arguments[0]} {self.function} {self.arguments[1]})"
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Expression: TypeAlias = Access | Constant | Total | Apply


def accesses_in(expression: Expression) -> Iterator[Access]:
    if isinstance(expression, Access):
        yield expression
    elif isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from accesses_in(argument)
