"""Integers that are known only at run time: an export's extents, and offsets inside a loop."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from math import gcd, prod
from typing import Any, TypeVar

from einsmith.integers import ceil_div

T = TypeVar("T")
_Polynomial = dict[tuple[str, ...], int]  # It maps each product of variables to its coefficient.


class Size(int):
    """A polynomial in named variables. As an int it has the value that guides the tiling.

    So an ordering follows the guide, while equality holds only if it does for all sizes.
    """

    terms: _Polynomial

    @staticmethod
    def named(variable: str, guide: int) -> int:
        return _size({(variable,): 1}, int(guide))

    def __add__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        terms = dict(self.terms)
        for variables, coefficient in terms_of(other).items():
            terms[variables] = terms.get(variables, 0) + coefficient
        return _size(terms, int(self) + int(other))

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        terms: _Polynomial = {}
        for first, x in self.terms.items():
            for second, y in terms_of(other).items():
                variables = tuple(sorted(first + second))
                terms[variables] = terms.get(variables, 0) + x * y
        return _size(terms, int(self) * int(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        """Only an exact quotient stays a polynomial."""
        if isinstance(other, Size) or any(x % other for x in self.terms.values()):
            return int(self) // int(other)
        return _size({key: x // other for key, x in self.terms.items()}, int(self) // other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        text = ""
        for variables, x in sorted(self.terms.items(), key=lambda term: (not term[0], term[1] < 0)):
            factors = [str(abs(x))] * (abs(x) != 1 or not variables) + list(variables)
            text += f" {'-' if x < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text[1] == "+" else "-" + text[3:]

    __repr__ = __str__

    def __format__(self, specification: str) -> str:
        text = str(self)
        if specification == "+":  # A subscript prints its offset so.
            return ("" if text[0] == "-" else "+") + text.replace(" ", "")
        return text


def terms_of(value: int) -> _Polynomial:
    return value.terms if isinstance(value, Size) else {(): value}


def evaluated(value: int, variables: Mapping[str, int]) -> int:
    terms = terms_of(value).items()
    return sum(factor * prod(map(variables.__getitem__, names)) for names, factor in terms)


def _size(terms: _Polynomial, guide: int) -> int:
    terms = {variables: x for variables, x in terms.items() if x}
    if not any(terms):
        return terms.get((), 0)
    size = Size(guide)
    size.terms = terms
    return size


def largest(values: list[int]) -> str:
    late = {str(x): 0 for x in values if isinstance(x, Size)}
    known = [x for x in values if not isinstance(x, Size)]
    return reduce("es_larger({}, {})".format, [*late, *map(str, sorted(known)[-1:])])


def divided_up(size: int, block: int) -> int:
    """Returns how many blocks cover a size. Either may be known only at run time."""
    if not (isinstance(size, Size) or isinstance(block, Size)):
        return ceil_div(size, block)
    if not isinstance(block, Size) and not any(x % block for x in terms_of(size).values()):
        return size // block
    guide = ceil_div(int(size), max(1, int(block)))
    return Size.named(f"es_divide_up({size}, {block})", max(2, guide))


def at_least(least: int, size: int) -> int:
    if isinstance(size, Size):
        return Size.named(f"es_larger({least}, {size})", max(least, int(size)))
    return max(least, size)


def at_most(most: int, size: int) -> int:
    if isinstance(size, Size):
        return Size.named(f"es_smaller({most}, {size})", min(most, int(size)))
    return min(most, size)


def blocks_along(extents: list[int], blocks: list[int]) -> int:
    """Returns how many blocks cover a box."""
    return prod(divided_up(*pair) for pair in zip(extents, blocks, strict=True))


def _strides(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Terms may cancel at the guides, but a stride that can change must not pass for 0 or 1."""
    least = [2 * gcd(*x.terms.values()) if isinstance(x, Size) else 0 for x in strides]
    return tuple(int(x) if abs(x) >= y else y for x, y in zip(strides, least, strict=True))


def guided(value: T) -> T:
    """Returns the same structure, with each size's guide in its place."""
    given: Any = value
    plain: Any = given
    if isinstance(given, Size):
        plain = int(given)
    elif isinstance(given, tuple) and hasattr(given, "_fields"):
        named = zip(given._fields, given, strict=True)
        plain = type(given)(*(_strides(x) if "strides" in name else guided(x) for name, x in named))
    elif isinstance(given, tuple | list):
        plain = type(given)(map(guided, given))
    elif isinstance(given, dict):
        plain = {key: guided(x) for key, x in given.items()}
    elif is_dataclass(given) and not isinstance(given, type):
        plain = replace(given, **{x.name: guided(getattr(given, x.name)) for x in fields(given)})
    return plain  # type: ignore[no-any-return]
