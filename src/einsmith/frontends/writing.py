"""Writes the tree of index notation as text, which reads back as the same program."""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import count

from einsmith.frontends.syntax import (
    Assignment,
    Element,
    FunctionCall,
    IndexName,
    NotationNode,
    NumberLiteral,
)
from einsmith.ir import Affine
from einsmith.ir.expressions import OPERATORS

_OPERATORS = (*OPERATORS, "%")  # The IR keeps a remainder in an index's value.
_CHAINS = {"+": "+-", "-": "+-", "*": "*/", "/": "*/"}  # These group to the left.


def written(assignments: Iterable[Assignment]) -> str:
    return "\n".join(
        f"{text_of(target)} {'+=' if accumulates else '='} {text_of(value)}"
        for target, accumulates, value in assignments
    )


def text_of(node: NotationNode) -> str:
    if isinstance(node, IndexName):
        return node.name
    if isinstance(node, NumberLiteral):
        return repr(node.value).removesuffix(".0").replace("infj", "1e999j")
    if isinstance(node, Element):
        return (
            f"{node.tensor}[{','.join(_subscript(node, x) for x in range(len(node.subscripts)))}]"
        )
    name, (first, *others) = node.function, node.arguments
    if name not in _OPERATORS:
        over = f"[{','.join(node.over)}]" if node.over else ""
        return f"{name}{over}({', '.join(map(text_of, node.arguments))})"
    if _is_negation(node):
        return f"-{_operand(others[0])}"
    tighter = "*/" if name in "+-" else ""
    left = _operand(first, _CHAINS.get(name, "") + tighter)
    if name == "**" and left[0] == "-":
        left = f"({left})"
    return f"{left} {name} {_operand(others[0], tighter)}"


def _is_negation(node: FunctionCall) -> bool:
    first = node.arguments[0]
    return node.function == "*" and isinstance(first, NumberLiteral) and first.value == -1


def _operand(node: NotationNode, unbracketed: str = "") -> str:
    if not isinstance(node, FunctionCall) or node.function not in _OPERATORS:
        return text_of(node)
    return text_of(node) if node.function in list(unbracketed) else f"({text_of(node)})"


def _subscript(element: Element, axis: int) -> str:
    subscript = element.subscripts[axis]
    if axis in element.lookups:
        step, table = element.lookups[axis]
        subscript = Affine(((text_of(table), step), *subscript.terms), subscript.offset)
    return f"({subscript}) % {element.periods[axis]}" if axis in element.periods else str(subscript)


def element(tensor: str, indices: Iterable[str]) -> Element:
    places = dict.fromkeys(indices, 0)
    return Element(0, tensor, tuple(map(Affine.of, places)), places, {}, {})


def map_elements(node: NotationNode, change: Callable[[Element], NotationNode]) -> NotationNode:
    """Index arrays are left to `change`, with the elements whose subscripts they are in."""
    if isinstance(node, FunctionCall):
        return node._replace(arguments=tuple(map_elements(x, change) for x in node.arguments))
    return change(node) if isinstance(node, Element) else node


class FreshNames:
    """Gives names that are not among the words of some texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._taken = set(re.findall(r"\w+", " ".join(texts)))

    def fresh(self, wanted: str) -> str:
        names = (f"{wanted}{number}" if number > 1 else wanted for number in count(1))
        self._taken.add(name := next(x for x in names if x not in self._taken))
        return name


def with_index(assignment: Assignment, index: str, tensors: Collection[str]) -> Assignment:
    """Returns the assignment with one more axis at the front of those tensors."""

    def widened(use: Element) -> Element:
        shift = use.tensor in tensors
        return use._replace(
            subscripts=(Affine.of(index),) * shift + use.subscripts,
            places={index: use.at, **use.places},
            periods={axis + shift: period for axis, period in use.periods.items()},
            lookups={axis + shift: (step, widened(x)) for axis, (step, x) in use.lookups.items()},
        )

    target, accumulates, value = assignment
    return Assignment(widened(target), accumulates, map_elements(value, widened))
