"""Reads a SeeDot program into a tree, by precedence climbing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from einsmith.models.seedot.tokens import Tokens

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 64

_CONDITIONAL, _ADDITIVE, _MULTIPLICATIVE, _PREFIX = range(4)
_LEVELS = {
    ">=": _CONDITIONAL,
    **dict.fromkeys(("+", "-"), _ADDITIVE),
    **dict.fromkeys(("*", "|*|", "<*>", "<+>", "<->", "#"), _MULTIPLICATIVE),
}
_RESERVED = ("let", "in", "relu", "exp", "argmax", "sgn", "tanh", "reshape", "maxpool")
# The later dialect's words are ordinary names in the core one, unless a bracket follows.
_UNARY = ("relu", "exp", "argmax", "sgn", "tanh", "relu6", "sigmoid", "normaliseL2")
_GROUP_LENGTHS = {"{k": 2, "{p": 4, "{s": 2, "{d": 2, "{g": 1}


@dataclass(frozen=True, eq=False)
class Form:
    """An operator or a keyword, its operands, and whatever it takes that is not an expression."""

    at: int
    kind: str
    operands: tuple["Form", ...] = ()
    literals: tuple[Any, ...] = ()

    def descendants(self) -> Iterator["Form"]:
        pending = [self]
        while pending:
            form = pending.pop()
            pending += form.operands
            yield form


def parse(text: str) -> Form:
    parser = _Parser(text)
    program = parser.expression()
    if parser.peek().kind != "end":
        parser.refuse("an operator or the end of the program")
    return program


class _Parser(Tokens):
    depth = 0

    def expression(self, level: int = _CONDITIONAL) -> Form:
        """A chain is an operand, then links that lack their left one: long sums do not nest."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(self.peek().at, f"this nests over {MAX_NESTING} deep, which is the limit")
        links = [self.operand()]
        while link := self.link(level):
            links.append(link)
        self.depth -= 1
        return Form(links[-1].at, "chain", tuple(links)) if links[1:] else links[0]

    def link(self, level: int) -> Form | None:
        at, _, text = self.peek()
        if self.accept("^T"):
            return Form(at, "^T")
        if text == "[":
            return self.subscript()
        if _LEVELS.get(text, -1) < level:
            return None
        self.take()
        if text != ">=":
            return Form(at, text, (self.expression(_LEVELS[text] + 1),))
        if not self.accept("0"):
            self.refuse("0, the only number that a condition can compare with")
        self.expect("?")
        then = self.expression()
        if not self.accept(":+"):  # a colon and a sign, which changes nothing
            self.expect(":")
        return Form(at, "?", (then, self.expression(_ADDITIVE)))

    def subscript(self) -> Form:
        """One index, or the brackets of a slice."""
        at = self.peek().at
        starts: list[Form] = []
        lengths: list[int] = []
        while self.peek().text == "[" and (not starts or self.is_at_slice()):
            self.take()
            starts.append(self.expression())
            if not self.accept(":+"):
                self.expect("]")
                return Form(at, "index", tuple(starts))
            lengths.append(self.integer())
            self.expect("]")
        return Form(at, "slice", tuple(starts), tuple(lengths))

    def is_at_slice(self) -> bool:
        ahead, depth = 1, 1
        while depth and self.peek(ahead).kind != "end":
            depth += {"[": 1, "]": -1}.get(self.peek(ahead).text, 0)
            ahead += 1
        return self.peek(ahead - 3).text == ":+"

    def operand(self) -> Form:
        at, kind, text = self.peek()
        if kind == "int":
            return Form(at, "int", (), (self.integer(),))
        if kind == "real":
            return Form(at, "real", (), (self.real(),))
        if text == "let":
            return self.bindings()
        if text == "(":
            return self.declaration() if self.is_at_declaration() else self.enclosed()
        if self.accept("-") or self.accept("+"):
            operand = self.expression(_PREFIX)
            return Form(at, "negate", (operand,)) if text == "-" else operand
        if self.accept("$"):
            return self.repetition(at, "$")
        if kind != "name" or text == "in":
            self.refuse("an expression")
        if text in _RESERVED or self.peek(1).text == "(":
            return self.application()
        return Form(at, "name", (), (self.name(),))

    def name(self) -> str:
        if self.peek().kind != "name" or self.peek().text in _RESERVED:
            self.refuse("a name that is not reserved")
        return self.take().text

    def enclosed(self) -> Form:
        self.expect("(")
        inner = self.expression()
        self.expect(")")
        return inner

    def is_at_declaration(self) -> bool:
        following = [self.peek(ahead).text for ahead in (2, 3, 4)]
        return self.peek(1).kind == "int" and (following[0] == "," or following == [")", "in", "["])

    def declaration(self) -> Form:
        at, shape = self.peek().at, self.integers()
        self.expect("in", "[")
        low = self.real()
        self.expect(",")
        high = self.real()
        self.expect("]")
        return Form(at, "declaration", (), (shape, (low, high)))

    def integers(self, brackets: str = "()") -> tuple[int, ...]:
        return self.listed(brackets[0], self.integer, brackets[1])

    def bindings(self) -> Form:
        at, bindings = self.peek().at, []
        while self.accept("let"):
            name_at, name = self.peek().at, self.name()
            block = self.subscript() if self.peek().text == "[" else None
            if block and block.kind != "slice":
                self.fail(block.at, "only a slice can be assigned, as in a[0:+1][2:+3]")
            self.expect("=")
            operands = (self.expression(), block) if block else (self.expression(),)
            bindings.append(Form(name_at, "assign" if block else "bind", operands, (name,)))
            self.expect("in")
        return Form(at, "let", (*bindings, self.expression()))

    def repetition(self, at: int, kind: str) -> Form:
        self.expect("(")
        counter = self.name()
        self.expect("=", "[")
        start = self.integer()
        self.expect(":")
        rounds = range(start, self.integer())
        self.expect("]")
        state = None
        if kind == "loop":
            self.expect(",")
            state = self.name()
        self.expect(")")
        return Form(at, kind, (self.expression(_ADDITIVE),), (counter, rounds, state))

    def groups(self, *marks: str) -> list[tuple[int, ...]]:
        """As in `, {s 1 1}, {p 0 0 0 0}`."""
        found = []
        for mark in marks:
            self.expect(",", mark)
            found.append(tuple(self.integer() for _ in range(_GROUP_LENGTHS[mark])))
            self.expect("}")
        return found

    def application(self) -> Form:
        at, _, word = self.take()
        if word == "loop":
            return self.repetition(at, word)
        if word in _UNARY:
            return Form(at, word, (self.enclosed(),))
        if word not in ("init", "reshape", "reverse", "maxpool", "conv2d", "mbconv"):
            return Form(at, "call", self.listed("(", self.expression, ")"), (word,))
        self.expect("(")
        operands = [] if word == "init" else [self.expression()]
        literals: list[Any] = [self.integers("[]")] if word == "init" else []
        if word == "maxpool" and self.peek(1).text == "{k":
            literals = self.groups("{k", "{p", "{s")
        elif word == "mbconv":
            for _ in range(3):
                self.expect(",")
                start = self.peek().at
                operands += (stage := self.listed("[", self.expression, "]"))
                if len(stage) != 3:
                    self.fail(start, "each stage of mbconv is [filter, multiplier, bias]")
            literals = self.groups("{s", "{p")
        else:
            self.expect(",")
            if word == "conv2d":
                operands.append(self.expression())
                literals = self.groups("{s", "{p", "{d", "{g")
            elif word == "reshape":
                literals.append(self.integers())
                self.expect(",")
                literals.append(self.integers())
            else:
                literals.append(self.real() if word == "init" else self.integer())
        self.expect(")")
        return Form(at, word, tuple(operands), tuple(literals))
