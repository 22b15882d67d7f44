"""Splits a SeeDot program into tokens, and hands them out with errors that show the place."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

from einsmith.frontends.notation import error_at

MAX_INTEGER = 2**31 - 1

_TOKEN = re.compile(
    r"""(?P<space>\s+|//.*)
    | (?P<real>[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+))
    | (?P<int>[0-9]+)
    | (?P<name>[^\W\d][\w']*)
    | (?P<mark>\^T|\|\*\||<[-+*]>|>=|:\+|\{[kpsdg]|[-+*\#$=?:,()\[\]}])""",
    re.VERBOSE,
)

T = TypeVar("T")


class Token(NamedTuple):
    at: int
    kind: str
    text: str


def _split(text: str) -> list[Token]:
    tokens, at, end = [], 0, 0
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            raise error_at(text, at, f"{text[at]!r} has no meaning here")
        if match.lastgroup != "space":
            tokens.append(Token(at, str(match.lastgroup), match[0]))
            end = match.end()
        at = match.end()
    return [*tokens, Token(end, "end", "")]


class Tokens:
    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = _split(text)
        self._position = 0

    def peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def take(self) -> Token:
        token = self.peek()
        self._position += 1
        return token

    def accept(self, text: str) -> bool:
        is_next = self.peek().text == text
        self._position += is_next
        return is_next

    def expect(self, *texts: str) -> None:
        for text in texts:
            if not self.accept(text):
                self.refuse(repr(text))

    def fail(self, at: int, message: str) -> NoReturn:
        raise error_at(self.text, at, message)

    def refuse(self, wanted: str) -> NoReturn:
        at, kind, text = self.peek()
        found = "the end of the program" if kind == "end" else f"{text!r:.40}"
        if kind == "real" and text[0] in "+-":
            found += (
                f"; a sign sticks to its number, so an operator is written '{text[0]} {text[1:40]}'"
            )
        self.fail(at, f"expected {wanted}, but found {found}")

    def integer(self) -> int:
        if self.peek().kind != "int":
            self.refuse("a whole number with no sign")
        at, _, text = self.take()
        digits = text.lstrip("0") or "0"
        if len(digits) > 10 or int(digits) > MAX_INTEGER:
            self.fail(at, f"this number is over {MAX_INTEGER:,}, which is the limit")
        return int(digits)

    def real(self) -> float:
        if self.peek().kind != "real":
            self.refuse("a real number, such as 1.0")
        at, _, text = self.take()
        if not math.isfinite(float(text)):
            self.fail(at, "this number is too large")
        return float(text)

    def listed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        self.expect(opening)
        items = [item()]
        while self.accept(","):
            items.append(item())
        if not self.accept(closing):
            self.refuse(f"',' or {closing!r}")
        return tuple(items)
