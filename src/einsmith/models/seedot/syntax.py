"""Parses a SeeDot program into a syntax tree."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import pyparsing as pp

from einsmith.frontends.syntax import error_at

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 64
MAX_INTEGER = 2**31 - 1

_FRAMES_PER_LEVEL = 60  # pyparsing nests up to this many calls for each level of a program.
_UNSIGNED_REAL = r"(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"
_NAME = r"[^\W\d][\w']*"
_RESERVED = r"(?:let|in|relu|exp|argmax|sgn|tanh|reshape|maxpool)(?![\w'])"


@dataclass(frozen=True, eq=False)
class SyntaxNode:
    """An operator or a keyword, with its operands and its arguments that are not expressions.

    A `chain` is an operand followed by operators that lack their left operand. They apply in
    order, so a long sum does not make a deep tree.
    """

    at: int
    kind: str
    operands: tuple["SyntaxNode", ...] = ()
    literals: tuple[Any, ...] = ()

    def descendants(self) -> Iterator["SyntaxNode"]:
        pending = [self]
        while pending:
            node = pending.pop()
            pending += node.operands
            yield node


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Raises Python's recursion limit, for a walk over a program nested as deep as allowed."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES_PER_LEVEL * MAX_NESTING)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@deep_recursion()
def parse(text: str) -> SyntaxNode:
    code = re.sub(r"//.*|[^\S\n]", lambda match: " " * len(match[0]), text).rstrip()
    try:
        program: SyntaxNode = _grammar().parse_string(code)[0]
    except pp.ParseBaseException as error:
        at, message = min(error.loc, len(code)), error.msg
        if message.startswith("Expected"):
            message = f"e{message[1:]}, but found {_describe_token(code[at : at + 38])}"
        raise error_at(text, at, message) from None
    return program


def _describe_token(rest: str) -> str:
    if signed := re.match(f"([-+])({_UNSIGNED_REAL})", rest):
        advice = f"so an operator is written '{signed[1]} {signed[2]}'"
        return f"{signed[0]!r}; a sign sticks to its number, {advice}"
    token = re.match(r"[\w.']+|\S", rest)
    return repr(token[0]) if token else "the end of the program"


def _node(kind: str, *parts: pp.ParserElement) -> pp.ParserElement:
    """Matches the parts in order. With no `kind`, the first token names the node."""

    def build(_: str, at: int, tokens: pp.ParseResults) -> SyntaxNode:
        name, *rest = [kind, *tokens] if kind else tokens
        operands = tuple(x for x in rest if isinstance(x, SyntaxNode))
        return SyntaxNode(at, name, operands, tuple(x for x in rest if type(x) is not SyntaxNode))

    # Once the first part matches, the rest must follow. Never backtracking keeps the time linear.
    first, *others = parts
    return (first - pp.And(others) if others else first.copy()).add_parse_action(build)


def _chain(tokens: pp.ParseResults) -> SyntaxNode:
    nodes: list[SyntaxNode] = list(tokens)
    first, *links = nodes
    if not links:
        return first
    operands = first.operands if first.kind == "chain" else (first,)
    return SyntaxNode(links[-1].at, "chain", (*operands, *links))


def _subscripts(tokens: pp.ParseResults) -> list[SyntaxNode]:
    """Joins adjacent `[start:+length]` brackets into one slice. The others are indices."""
    links = []
    for is_slice, run in groupby(tokens, key=lambda bracket: bool(bracket.literals)):
        brackets = list(run)
        if is_slice:
            starts, lengths = zip(*(x.operands + x.literals for x in brackets), strict=True)
            brackets = [SyntaxNode(brackets[0].at, "slice", starts, lengths)]
        links += brackets
    return links


def _binding(text: str, at: int, tokens: pp.ParseResults) -> SyntaxNode:
    name, *blocks, value = tokens
    if wrong := [x for x in blocks if x.kind != "slice"]:
        message = "only a slice can be assigned, as in a[0:+1][2:+3]"
        raise pp.ParseFatalException(text, wrong[0].at, message)
    return SyntaxNode(at, "assign" if blocks else "bind", (value, *blocks), (name,))


def _integer(text: str, at: int, tokens: pp.ParseResults) -> int:
    if float(tokens[0]) > MAX_INTEGER:
        message = f"this number is over {MAX_INTEGER:,}, which is the limit"
        raise pp.ParseFatalException(text, at, message)
    return int(float(tokens[0]))


def _real(text: str, at: int, tokens: pp.ParseResults) -> float:
    if not math.isfinite(float(tokens[0])):
        raise pp.ParseFatalException(text, at, "this number is too large")
    return float(tokens[0])


def _nesting_limit() -> Callable[[int], pp.ParserElement]:
    """Returns a maker of elements that match nothing, and change the depth by their argument."""
    depth = 0

    def change(step: int, text: str, at: int, _: pp.ParseResults) -> None:
        nonlocal depth
        depth += step
        if depth > MAX_NESTING:
            message = f"this nests over {MAX_NESTING} deep, which is the limit"
            raise pp.ParseFatalException(text, at, message)

    return lambda step: pp.Empty().set_parse_action(partial(change, step))


def _grammar() -> pp.ParserElement:
    """Builds a parser for one program, since it counts the depth of nesting as it goes."""

    def mark(text: str, wanted: str = "") -> pp.ParserElement:
        pattern = re.escape(text) + r"(?![\w'])" * text.isalpha()
        return pp.Regex(pattern).set_name(wanted or repr(text)).suppress()

    def called(words: str) -> pp.ParserElement:
        # The later dialect's words are ordinary names unless a bracket follows.
        return pp.Regex(rf"(?:{words})(?=\s*\()") + mark("(")

    def as_tuple(*parts: pp.ParserElement) -> pp.ParserElement:
        return pp.And(parts).set_parse_action(lambda tokens: [tuple(tokens)])

    def listed(item: pp.ParserElement, closing: str) -> pp.ParserElement:
        return item + pp.ZeroOrMore(comma - item) + mark(closing, f"',' or {closing!r}")

    def integers(opening: str, closing: str) -> pp.ParserElement:
        return as_tuple(mark(opening), listed(integer, closing))

    def groups(**lengths: int) -> pp.ParserElement:
        # An example is `, {s 1 1}, {p 0 0 0 0}`.
        return pp.And(
            [as_tuple(comma, mark("{" + x), integer * n, mark("}")) for x, n in lengths.items()]
        )

    comma, close = mark(","), mark(")")
    integer = pp.Regex(rf"(?!{_UNSIGNED_REAL})[0-9]+").set_name("a whole number with no sign")
    real = pp.Regex(f"[-+]?{_UNSIGNED_REAL}").set_name("a real number, such as 1.0")
    integer.set_parse_action(_integer)
    real.set_parse_action(_real)
    name = pp.Regex(f"(?!{_RESERVED}){_NAME}").set_name("a name that is not reserved")
    expression, additive, unary = pp.Forward(), pp.Forward(), pp.Forward()

    bracket = _node("index", mark("["), expression, pp.Opt(mark(":+") - integer), mark("]"))
    subscripts = pp.OneOrMore(bracket).set_parse_action(_subscripts)
    binding = (name - pp.Opt(subscripts) + mark("=") + expression).set_parse_action(_binding)
    bindings = pp.OneOrMore(mark("let") - binding + mark("in"))
    rounds = mark("=") + mark("[") + integer + mark(":") + integer + mark("]")
    rounds.set_parse_action(lambda tokens: [range(*tokens)])
    interval = as_tuple(mark("in"), mark("["), real, comma, real, mark("]"))
    starts_shape = pp.Regex(r"(?=\(\s*[0-9]+\s*(,|\)\s*in\s*\[))").suppress()
    stage = comma + mark("[") + expression + (comma + expression) * 2 + mark("]")
    pooling = pp.FollowedBy(comma + "{k") - groups(k=2, p=4, s=2) | comma - integer
    group_count = comma + mark("{g") + integer + mark("}")
    arguments = {
        "relu|exp|argmax|sgn|tanh|relu6|sigmoid|normaliseL2": expression,
        "init": integers("[", "]") + comma + real,
        "reshape": expression + (comma + integers("(", ")")) * 2,
        "reverse": expression + comma + integer,
        "maxpool": expression + pooling,
        "conv2d": expression + comma + expression + groups(s=2, p=4, d=2) + group_count,
        "mbconv": expression + stage * 3 + groups(s=2, p=4),
    }
    operand = pp.MatchFirst(
        [
            _node("name", pp.Regex(rf"(?!{_RESERVED}){_NAME}(?![\w']|\s*\()")),
            _node("real", real),
            _node("int", integer),
            _node("let", bindings, expression),
            _node("declaration", starts_shape, integers("(", ")"), interval),
            mark("(") - expression + close,
            _node("negate", mark("-"), unary),
            mark("+") - unary,
            _node("$", mark("$"), mark("("), name, rounds, close, additive),
            _node("", called("loop"), name, rounds, comma, name, close, additive),
            *(_node("", called(words), parts, close) for words, parts in arguments.items()),
            _node("call", name, mark("("), listed(expression, ")")),
        ]
    ).set_name("an expression")

    nest = _nesting_limit()
    postfixes = pp.ZeroOrMore(_node("", pp.Literal("^T")) | subscripts)
    unary <<= (nest(1) - operand + postfixes + nest(-1)).set_parse_action(_chain)
    factors = pp.ZeroOrMore(_node("", pp.Regex(r"\|\*\||<[-+*]>|[*#]"), unary))
    product = (unary + factors).set_parse_action(_chain)
    terms = pp.ZeroOrMore(_node("", pp.Regex(rf"[-+](?!{_UNSIGNED_REAL})"), product))
    additive <<= (product + terms).set_parse_action(_chain)
    zero = pp.Regex(r"0(?![\w.])").set_name("0, the only number that a condition can compare with")
    arms = nest(1), expression, nest(-1), mark(":"), additive
    conditions = pp.ZeroOrMore(_node("?", mark(">="), zero.suppress(), mark("?"), *arms))
    expression <<= (additive + conditions).set_parse_action(_chain)
    return expression + pp.StringEnd().set_name("an operator or the end of the program")
