"""Reads index notation into assignments. Every error shows its line, with a caret."""

import re
from collections.abc import Collection
from functools import cache, lru_cache, reduce
from math import inf
from typing import Any, cast

import pyparsing as pp

from einsmith.frontends.syntax import (
    Assignment,
    Element,
    FunctionCall,
    IndexName,
    Notation,
    NotationNode,
    NumberLiteral,
    elements_in,
    error_at,
    indices_in,
    nodes_in,
)
from einsmith.ir import Affine
from einsmith.ir.expressions import ARITY, COMPARISONS, OPERATORS
from einsmith.ir.statements import REDUCTIONS

MAX_CHARACTERS = 200_000
MAX_NESTING = 24
MAX_OPERATORS = 200  # This limit is for one statement.

_NAME = r"[^\W\d]\w*"
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?j?(?!\w)"
_OPERATOR = r"\*\*|[-+*/%&|]|[<>=!]=|[<>]|(?<!\w)(?:and|or)(?![\w[])"
_FUNCTIONS = [name for name in {**REDUCTIONS, **ARITY} if name not in OPERATORS]
_WORDS = {"&": "and", "|": "or"}
_LEVELS = (("or",), ("and",), COMPARISONS, ("+", "-"), ("*", "/", "%"))  # The loosest comes first.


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
        target, value = _moved(parsed[0], start), _moved(parsed[2], start)
        _check_names(text, target, value)
        value = _resolved(text, value, indices_in(target))
        value = _negated(value.at, value) if parsed[1] == "-=" else value
        assignments.append(Assignment(target, parsed[1] != "=", value))
    if not assignments:
        raise ValueError("the program has no statement")
    return Notation(text, tuple(assignments))


def _statements(text: str, code: str) -> list[tuple[int, int]]:
    """Returns where each statement starts and ends. A line goes on while a bracket is open."""
    spans, start, operators = [], 0, 0
    opened: list[int] = []
    for match in re.finditer(rf"[][()\n]|{_OPERATOR}", code + "\n"):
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
        node = node._replace(arguments=tuple(_moved(x, by) for x in node.arguments))
    elif isinstance(node, Element):
        node = node._replace(
            places={index: at + by for index, at in node.places.items()},
            lookups={axis: (step, _moved(x, by)) for axis, (step, x) in node.lookups.items()},
        )
    return node._replace(at=node.at + by)


def _check_names(text: str, target: Element, value: NotationNode) -> None:
    """A name with no brackets must be an index of its statement, and a function must exist."""
    nodes = list(nodes_in(value))
    known = {index for x in (*elements_in(target), *elements_in(value)) for index in x.places}
    known |= {index for x in nodes if isinstance(x, FunctionCall) for index in x.over or ()}
    for node in nodes:
        if isinstance(node, IndexName) and node.name not in known:
            raise error_at(text, node.at + len(node.name), "expected '[' after a tensor's name")
        if isinstance(node, FunctionCall) and node.function not in (*_FUNCTIONS, *OPERATORS, "%"):
            problem = f"there is no function {node.function!r}; there are: {', '.join(_FUNCTIONS)}"
            raise error_at(text, node.at, problem)


def _resolved(
    text: str, node: NotationNode, outer: Collection[str], is_nested: bool = False
) -> NotationNode:
    """Gives each reduction its indices: those that it names, or else all that are left for it."""
    if not isinstance(node, FunctionCall):
        for index, at in indices_in(node).items():
            if index not in outer:
                problem = "is neither on the left nor inside sum(...)"
                raise error_at(text, at, f"index {index!r} {problem}")
        return node
    over, name = node.over, node.function
    for at, index in enumerate(over or ()):
        if index in outer or index in (over or ())[:at]:
            raise error_at(text, node.at, f"{name} cannot reduce {index!r}, which is in use")
        if index not in indices_in(node.arguments[0]):
            raise error_at(text, node.at, f"{name} reduces {index!r}, which is not inside it")
    if over == ():
        over = tuple(x for x in _unclaimed(node.arguments[0]) if x not in outer)
    if over is not None:
        outer = {*outer, *over}
    inside = is_nested or over is not None
    arguments = tuple([_resolved(text, x, outer, inside) for x in node.arguments])
    if over == ():
        _check_idle(text, node._replace(arguments=arguments), is_nested)
    return FunctionCall(node.at, name, arguments, over)


def _check_idle(text: str, node: FunctionCall, is_nested: bool) -> None:
    """A reduction over no index is a mistake, unless it is a lone sum."""
    name, (value,) = node.function, node.arguments
    for inner in (x for x in nodes_in(value) if isinstance(x, FunctionCall) and x.over):
        taken = inner.over or ()
        problem = f"the {inner.function} inside takes {', '.join(taken)}"
        cure = f"name this one's indices, as in {name}[{taken[0]}](...)"
        raise error_at(text, node.at, f"{name} has no index left, since {problem}; {cure}")
    if name != "sum" or is_nested:
        problem = "all of its indices are in use outside it; write a new one for the axis to reduce"
        raise error_at(text, node.at, f"{name} has no index left, since {problem}")


def _unclaimed(node: NotationNode) -> dict[str, None]:
    """Returns the indices that are written in it, unless a reduction in it would take them."""
    if not isinstance(node, FunctionCall):
        return dict.fromkeys(indices_in(node))
    inner = () if node.over == () else node.arguments
    return {y: None for x in inner for y in _unclaimed(x) if y not in (node.over or ())}


def _element(text: str, at: int, tokens: Any) -> list[Element]:
    subscripts = []
    element = Element(at, tokens[0], (), {}, {}, {})
    for axis, (terms, *period) in enumerate(tokens[1:]):
        subscripts.append(_subscript(text, terms, element, axis))
        for place, word in period:
            element.periods[axis] = int(word) if word[0] in "0123456789" else word
            if not element.periods[axis]:
                raise pp.ParseFatalException(text, place, "A period cannot be 0")
    return [element._replace(subscripts=tuple(subscripts))]


def _subscript(text: str, terms: Any, element: Element, axis: int) -> Affine:
    """Returns the affine part, and notes the places and any lookup in the element."""
    coefficients: dict[str, int] = {}
    offset = 0
    for signs, *factors in terms:
        value, variables = -1 if signs.count("-") % 2 else 1, []
        for factor in factors:
            place, word = factor[:2]
            if isinstance(factor, Element):
                variables.append(factor)
            elif word[0] in "0123456789":
                value *= int(word)
            else:
                variables.append(word)
                element.places.setdefault(word, place)
            if len(variables) > 1:
                raise pp.ParseFatalException(text, place, "A subscript cannot multiply indices")
            if abs(value) >> 40:
                raise pp.ParseFatalException(text, place, "This number is too large")
        if not variables:
            offset += value
        elif not isinstance(variable := variables[0], Element):
            coefficients[variable] = coefficients.get(variable, 0) + value
        elif axis in element.lookups:
            raise pp.ParseFatalException(text, variable.at, "A subscript takes one index array")
        elif value:
            element.lookups[axis] = value, variable
    return Affine(tuple(x for x in coefficients.items() if x[1]), offset)


def _unbracketed(text: str, at: int, tokens: Any) -> None:
    terms, *period = tokens[0]
    if period and len(terms) > 1:
        raise pp.ParseFatalException(text, at, "Put brackets around all that wraps: (i+1) % n")


def _negated(at: int, node: NotationNode) -> NotationNode:
    if isinstance(node, NumberLiteral) and node.value == inf:
        return NumberLiteral(at, -inf)
    return FunctionCall(at, "*", (NumberLiteral(at, -1.0), node))


def _as_number(node: NotationNode) -> NotationNode:
    """Returns a number with a minus sign as one number, and anything else as it is."""
    match node:
        case FunctionCall(at, "*", (NumberLiteral(_, -1), NumberLiteral(_, size))):
            return NumberLiteral(at, -size)
    return node


def _power(tokens: Any) -> list[NotationNode]:
    """Powers group to the right, and bind tighter than a sign on their left."""
    node = None
    for at, signs, base in reversed(tokens):
        node = FunctionCall(base.at, "**", (base, _as_number(node))) if node else base
        node = _negated(at, node) if signs.count("-") % 2 else node
    assert node
    return [node]


def _grouped(text: str, tokens: list[Any], level: int = 0) -> NotationNode:
    """The tokens are operands, and between them operators with their offsets."""
    if len(tokens) == 1:
        return cast(NotationNode, tokens[0])
    cuts = [n for n in range(1, len(tokens), 2) if tokens[n][1] in _LEVELS[level]]
    spans = zip([-1, *cuts], [*cuts, len(tokens)], strict=True)
    node, *others = operands = [_grouped(text, tokens[a + 1 : b], level + 1) for a, b in spans]
    if _LEVELS[level] is COMPARISONS and len(cuts) > 1:
        return _chained(text, [tokens[n] for n in cuts], operands)
    for cut, operand in zip(cuts, others, strict=True):
        node = FunctionCall(tokens[cut][0], tokens[cut][1], (node, operand))
    return node


def _chained(text: str, signs: list[tuple[int, str]], operands: list[NotationNode]) -> NotationNode:
    """`a < b <= c` means `a < b and b <= c`. Chains cannot nest, since each would double."""
    for node in (y for x in operands[1:-1] for y in nodes_in(x)):
        if isinstance(node, FunctionCall) and node.function in COMPARISONS:
            raise pp.ParseFatalException(
                text, node.at, "A chain of comparisons cannot hold another"
            )
    pairs = [FunctionCall(at, x, (operands[n], operands[n + 1])) for n, (at, x) in enumerate(signs)]
    return reduce(lambda x, y: FunctionCall(y.at, "and", (x, y)), pairs)


def _call(text: str, at: int, tokens: Any) -> list[FunctionCall]:
    """A reduction that names no index is left with none, until its surroundings are known."""
    name, named, *arguments = tokens
    reduces = name in REDUCTIONS and len(arguments) == 1
    if named and not reduces:
        raise pp.ParseFatalException(text, at, f"A {name} over indices takes one argument")
    return [FunctionCall(at, name, tuple(arguments), tuple(named) if reduces else None)]


def _number(text: str, at: int, tokens: Any) -> list[NumberLiteral]:
    return [NumberLiteral(at, complex(tokens[0]) if tokens[0].endswith("j") else float(tokens[0]))]


def _bare_name(text: str, at: int, tokens: Any) -> list[NotationNode]:
    return [NumberLiteral(at, inf) if tokens[0] == "inf" else IndexName(at, tokens[0])]


@cache
def _grammar() -> pp.ParserElement:
    def placed(pattern: str) -> pp.ParserElement:
        return pp.Regex(pattern).set_parse_action(
            lambda text, at, tokens: [(at, _WORDS.get(tokens[0], tokens[0]))]
        )

    def mark(text: str, wanted: str = "") -> pp.ParserElement:
        return pp.Suppress(pp.Literal(text).set_name(wanted or repr(text)))

    def listed(item: pp.ParserElement, separator: str = ",") -> pp.ParserElement:
        return item + pp.ZeroOrMore(mark(separator) - item)

    name, signs = pp.Regex(_NAME).set_name("a name"), pp.Regex(r"[-+\s]*")
    element, expression = pp.Forward(), pp.Forward()
    read = pp.Regex(rf"(?={_NAME}\s*\[)").suppress() + element
    word = placed(rf"{_NAME}|[0-9]{{1,18}}(?![\w.])").set_name("a size's name or a whole number")
    factors = listed((read | word).set_name("an index or a whole number"), "*")
    terms = pp.Group(
        pp.Group(signs + factors) + pp.ZeroOrMore(pp.Group(pp.Regex(r"[-+][-+\s]*") - factors))
    )
    wrapped = pp.Group(mark("(") - terms + mark(")") + mark("%", "'%' and a period") + word)
    usual = pp.Group(terms + pp.Opt(mark("%") - word)).set_parse_action(_unbracketed)
    subscript = (wrapped | usual).set_name("an index or a whole number")
    subscripts = listed(subscript) + mark("]", "',' or ']'")
    brackets = mark("[", "'[' after a tensor's name") - (mark("]") | pp.Empty() - subscripts)
    element <<= (name - brackets).set_parse_action(_element)

    closing = mark(")", "an operator or ')'")
    reduction = (
        pp.Regex("|".join(REDUCTIONS))
        + mark("[")
        + pp.Group(name + (mark(",") + name)[...])
        + mark("]")
    )
    function = reduction + mark("(") | name + pp.Group(pp.Empty()) + mark("(")
    call = (function - listed(expression) + closing).set_parse_action(_call)
    number = pp.Regex(_NUMBER).set_parse_action(_number)
    atom = (
        number
        | call
        | read
        | name.copy().set_parse_action(_bare_name)
        | mark("(") - expression + closing
    )
    signed = (signs + atom.set_name("a tensor, a number, a function or '('")).set_parse_action(
        lambda text, at, tokens: [(at, *tokens)]
    )
    power = listed(signed, "**").set_parse_action(_power)
    expression <<= (power + pp.ZeroOrMore(placed(_OPERATOR) - power)).set_parse_action(
        lambda text, at, tokens: [_grouped(text, list(tokens))]
    )
    equals = pp.Regex(r"[-+]?=").set_name("'=', '+=' or '-='")
    return (element + equals + expression).set_parse_action(lambda x: [tuple(x)])
