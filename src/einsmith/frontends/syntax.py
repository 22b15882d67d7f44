"""The tree that index notation is read into. Each node knows its offset in the text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from einsmith.ir import Affine

_SHOWN_AROUND = 60  # An error shows this many characters on each side of the caret.
_LARGEST_WHOLE = 2**31  # Integer arithmetic on indices cannot overflow with numbers up to this.


class Element(NamedTuple):
    """An indexed tensor, such as `x[2*p+r-1, (i+1) % n, 3*index[e]+c]`."""

    at: int
    tensor: str
    subscripts: tuple[Affine, ...]
    places: dict[str, int]  # These are the offsets at which each index first appears.
    periods: dict[int, int | str]  # Each axis that wraps has a number, or a size's name.
    lookups: dict[int, tuple[int, "Element"]]  # Such an axis adds a multiple of an element.

    def is_affine(self, axis: int) -> bool:
        return axis not in self.periods and axis not in self.lookups

    def index_on(self, axis: int) -> str | None:
        """Returns the index, if the subscript is plain."""
        return self.subscripts[axis].index if self.is_affine(axis) else None


class NumberLiteral(NamedTuple):
    at: int
    value: complex


class IndexName(NamedTuple):
    """An index that stands for its value."""

    at: int
    name: str


class FunctionCall(NamedTuple):
    """An application of an operator, a function or a reduction."""

    at: int
    function: str
    arguments: tuple["NotationNode", ...]
    over: tuple[str, ...] | None = None  # Only a reduction has these: the indices that it reduces.


NotationNode: TypeAlias = Element | NumberLiteral | IndexName | FunctionCall


class Assignment(NamedTuple):
    target: Element
    accumulates: bool
    value: NotationNode


@dataclass(frozen=True)
class Notation:
    text: str
    assignments: tuple[Assignment, ...]

    def fail(self, at: int, message: str) -> NoReturn:
        raise error_at(self.text, at, message)


def error_at(text: str, at: int, message: str) -> ValueError:
    start = text.rfind("\n", 0, at) + 1
    first = max(start, at - _SHOWN_AROUND)
    line = text[first : at + _SHOWN_AROUND].partition("\n")[0]
    shown = "".join(x if x.isprintable() else " " for x in line)
    where = f"line {text.count(chr(10), 0, at) + 1}, column {at - start + 1}"
    return ValueError(f"{where}: {message}\n    {shown}\n    {' ' * (at - first)}^")


def is_reduction(node: NotationNode) -> bool:
    return isinstance(node, FunctionCall) and node.over is not None


def children_of(node: NotationNode) -> tuple[NotationNode, ...]:
    if isinstance(node, Element):
        return tuple([table for _, table in node.lookups.values()])
    return node.arguments if isinstance(node, FunctionCall) else ()


def nodes_in(node: NotationNode, enters_reductions: bool = True) -> Iterator[NotationNode]:
    yield node
    for child in children_of(node) if enters_reductions or not is_reduction(node) else ():
        yield from nodes_in(child, enters_reductions)


def elements_in(node: NotationNode) -> list[Element]:
    """Returns every element that is read, those of index arrays too."""
    return [x for x in nodes_in(node) if isinstance(x, Element)]


def indices_in(node: NotationNode) -> dict[str, int]:
    """Returns the indices that the value depends on, each with the offset of its first use."""
    if isinstance(node, IndexName):
        return {node.name: node.at}
    places: dict[str, int] = {}
    for child in children_of(node):
        for index, at in indices_in(child).items():
            places.setdefault(index, at)
    if isinstance(node, Element):
        for index in (index for subscript in node.subscripts for index, _ in subscript.terms):
            places.setdefault(index, node.places[index])
    elif isinstance(node, FunctionCall):
        for index in node.over or ():
            places.pop(index, None)
    return places


def as_subscript(node: NotationNode) -> Affine | None:
    """Returns the value as whole multiples of indices plus a whole number, if it is that."""
    if isinstance(node, IndexName):
        return Affine.of(node.name)
    if isinstance(node, NumberLiteral) and not node.value.imag and node.value.real % 1 == 0:
        return Affine((), int(node.value.real))
    if not (isinstance(node, FunctionCall) and node.function in ("+", "-", "*")):
        return None
    first, second = map(as_subscript, node.arguments)
    if not (first and second):
        return None
    if node.function != "*":
        parts = [(first, 1), (second, 1 if node.function == "+" else -1)]
    elif first.terms and second.terms:
        return None
    else:
        parts = [(first, second.offset) if first.terms else (second, first.offset)]
    steps: dict[str, int] = {}
    for subscript, factor in parts:
        for index, step in subscript.terms:
            steps[index] = steps.get(index, 0) + factor * step
    offset = sum(subscript.offset * factor for subscript, factor in parts)
    if max(map(abs, (offset, *steps.values()))) > _LARGEST_WHOLE or 0 in steps.values():
        return None
    return Affine(tuple(steps.items()), offset)
