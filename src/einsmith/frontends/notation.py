"""Reads index notation into assignments. Every error shows its line, with a caret."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn, TypeAlias

import pyparsing as pp

from einsmith.ir import Affine

MAX_CHARACTERS = 200_000
MAX_NESTING = 24
MAX_OPERATORS = 200  # This limit is for one statement.

_NAME = r"[^\W\d]\w*"
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?j?(?!\w)"
_SHOWN_AROUND = 60  # An error shows this many characters on each side of the caret.


class Element(NamedTuple):
    """An indexed tensor, such as `x[2*p+r-1, c]`."""

    at: int
    tensor: str
    subscripts: tuple[Affine, ...]
    places: dict[str, int]  # These are the offsets at which each index first appears.


class NumberLiteral(NamedTuple):
    at: int
    value: complex


class FunctionCall(NamedTuple):
    """An application of an operator, a function or `sum`."""

    at: int
    function: str
    arguments: tuple["NotationNode", ...]


NotationNode: TypeAlias = Element | NumberLiteral | FunctionCall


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


def nodes_in(node: NotationNode) -> Iterator[NotationNode]:
    yield node
    for argument in node.arguments if isinstance(node, FunctionCall) else ():
        yield from nodes_in(argument)


def elements_in(node: NotationNode) -> list[Element]:
    return [x for x in nodes_in(node) if isinstance(x, Element)]


def indices_in(node: NotationNode) -> dict[str, int]:
    """Returns the indices in order, each with the offset at which it first appears."""
    places: dict[str, int] = {}
    for element in elements_in(node):
        for index in (index for subscript in element.subscripts for index, _ in subscript.terms):
            places.setdefault(index, element.places[index])
    return places


def is_sum(node: NotationNode) -> bool:
    return isinstance(node, FunctionCall) and node.function == "sum"


def error_at(text: str, at: int, message: str) -> ValueError:
    start = text.rfind("\n", 0, at) + 1
    first = max(start, at - _SHOWN_AROUND)
    line = text[first : at + _SHOWN_AROUND].partition("\n")[0]
    shown = "".join(x if x.isprintable() else " " for x in line)
    where = f"line {text.count(chr(10), 0, at) + 1}, column {at - start + 1}"
    return ValueError(f"{where}: {message}\n    {shown}\n    {' ' * (at - first)}^")


def is_notation(text: Any) -> bool:
    """Tells notation from einsum subscripts, which have neither brackets nor equals signs."""
    return isinstance(text, str) and ("[" in text or "=" in text)


@lru_cache(maxsize=256)
def parse_notation(text: str) -> Notation:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the program has over {MAX_CHARACTERS:,} characters, which is the limit")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    code = re.sub(r"#.*|[^\S\n]", lambda match: " " * len(match[0]), text)
    assignments = []
    for start, end in _statements(text, code):
        try:
            parsed = _grammar().parse_string(code[start:end], parse_all=True)[0]
        except pp.ParseBaseException as error:
            wanted = error.msg.replace("end of text", "an operator or the end of the line")
            at = start + min(error.loc, len(code[start:end].rstrip()))
            raise error_at(text, at, wanted[0].lower() + wanted[1:]) from None
        assignments.append(
            Assignment(_moved(parsed[0], start), parsed[1], _moved(parsed[2], start))
        )
    if not assignments:
        raise ValueError("the program has no statement")
    return Notation(text, tuple(assignments))


def _statements(text: str, code: str) -> list[tuple[int, int]]:
    """Returns where each statement starts and ends. A line goes on while a bracket is open."""
    spans, start, operators = [], 0, 0
    opened: list[int] = []
    for match in re.finditer(r"[][()\n*/+-]", code + "\n"):
        mark, at = match[0], match.start()
        if mark in "([":
            opened.append(at)
            if len(opened) > MAX_NESTING:
                raise error_at(
                    text, at, f"brackets nest over {MAX_NESTING} deep, which is the limit"
                )
        elif mark in ")]":
            if not opened or code[opened.pop()] + mark not in ("()", "[]"):
                raise error_at(text, at, f"this {mark!r} closes nothing of its kind")
        elif mark != "\n":
            operators += not opened or code[opened[-1]] == "("
            if operators > MAX_OPERATORS:
                raise error_at(text, at, f"a statement may have {MAX_OPERATORS} operators at most")
        elif not opened:
            if code[start:at].strip():
                spans.append((start, at))
            start, operators = at + 1, 0
    if opened:
        raise error_at(text, opened[-1], f"this {code[opened[-1]]!r} is never closed")
    return spans


def _moved(node: Any, by: int) -> Any:
    """Returns the node with its offsets counted from the start of the text, not the statement."""
    if isinstance(node, FunctionCall):
        return FunctionCall(
            node.at + by, node.function, tuple(_moved(x, by) for x in node.arguments)
        )
    if isinstance(node, Element):
        node = node._replace(places={index: at + by for index, at in node.places.items()})
    return node._replace(at=node.at + by)


def _element(text: str, at: int, tokens: Any) -> list[Element]:
    subscripts = []
    places: dict[str, int] = {}
    for terms in tokens[1:]:
        coefficients: dict[str, int] = {}
        offset = 0
        for signs, *factors in terms:
            value, indices = -1 if signs.count("-") % 2 else 1, []
            for place, factor in factors:
                if factor[0] in "0123456789":
                    value *= int(factor)
                else:
                    indices.append(factor)
                    places.setdefault(factor, place)
                if len(indices) > 1:
                    raise pp.ParseFatalException(text, place, "A subscript cannot multiply indices")
                if abs(value) >> 40:
                    raise pp.ParseFatalException(text, place, "This number is too large")
            if indices:
                coefficients[indices[0]] = coefficients.get(indices[0], 0) + value
            else:
                offset += value
        subscripts.append(Affine(tuple(x for x in coefficients.items() if x[1]), offset))
    return [Element(at, tokens[0], tuple(subscripts), places)]


def _chain(tokens: Any) -> list[NotationNode]:
    node = tokens[0]
    for (at, operator), operand in zip(tokens[1::2], tokens[2::2], strict=True):
        node = FunctionCall(at, operator, (node, operand))
    return [node]


def _signed(text: str, at: int, tokens: Any) -> list[NotationNode]:
    signs, node = tokens
    return [
        FunctionCall(at, "*", (NumberLiteral(at, -1.0), node)) if signs.count("-") % 2 else node
    ]


def _number(text: str, at: int, tokens: Any) -> list[NumberLiteral]:
    return [NumberLiteral(at, complex(tokens[0]) if tokens[0].endswith("j") else float(tokens[0]))]


@cache
def _grammar() -> pp.ParserElement:
    def placed(pattern: str) -> pp.ParserElement:
        return pp.Regex(pattern).set_parse_action(lambda text, at, tokens: [(at, tokens[0])])

    def mark(text: str, wanted: str = "") -> pp.ParserElement:
        return pp.Suppress(pp.Literal(text).set_name(wanted or repr(text)))

    name, signs = pp.Regex(_NAME).set_name("a name"), pp.Regex(r"[-+\s]*")
    factor = placed(rf"{_NAME}|[0-9]{{1,18}}(?![\w.])").set_name("an index or a whole number")
    factors = factor + pp.ZeroOrMore(mark("*") - factor)
    subscript = pp.Group(
        pp.Group(signs + factors) + pp.ZeroOrMore(pp.Group(pp.Regex(r"[-+][-+\s]*") - factors))
    )
    subscripts = subscript + pp.ZeroOrMore(mark(",") - subscript) + mark("]", "',' or ']'")
    brackets = mark("[", "'[' after a tensor's name") - (mark("]") | pp.Empty() - subscripts)
    element = (name - brackets).set_parse_action(_element)

    expression = pp.Forward()
    arguments = expression + pp.ZeroOrMore(mark(",") - expression) + mark(")", "an operator or ')'")
    call = (name + mark("(") - arguments).set_parse_action(
        lambda text, at, tokens: [FunctionCall(at, tokens[0], tuple(tokens[1:]))]
    )
    group = mark("(") - expression + mark(")", "an operator or ')'")
    number = pp.Regex(_NUMBER).set_parse_action(_number)
    atom = (number | call | element | group).set_name("a tensor, a number, a function or '('")
    signed = (signs + atom).set_parse_action(_signed)
    product = (signed + pp.ZeroOrMore(placed("[*/]") - signed)).set_parse_action(_chain)
    expression <<= (product + pp.ZeroOrMore(placed("[-+]") - product)).set_parse_action(_chain)
    equals = pp.Regex(r"\+?=").set_name("'=' or '+='")
    return (element + equals + expression).set_parse_action(lambda x: [(x[0], x[1] == "+=", x[2])])
