"""Folds expressions in which some names, members and functions are known."""

import operator
from collections.abc import Collection, Mapping
from itertools import product, starmap

from einsmith.export.trimming.syntax import (
    ASSIGNMENT,
    PRECEDENCE,
    CStatement,
    CToken,
    Tokens,
    declarators,
    is_member,
    last_operator,
    replaced,
    spaced,
    split,
    text_of,
    tokens_of,
    with_commas,
    words_of,
)

Folded = tuple[Tokens, int | None]  # An expression has a value if it is constant.

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_ARITHMETIC |= {"%": operator.mod}
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_COMPARISONS |= {"<=": operator.le, ">=": operator.ge}
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1}


def _truth(value: object) -> Folded:
    return tokens_of("true" if value else "false"), int(bool(value))


def parameters_of(function: CStatement) -> list[str]:
    return [name for part in split(function.head[-1].inner) for name in declarators(part)]


def bracketed(tokens: Tokens) -> Tokens:
    return tokens if last_operator(tokens) is None else (CToken("(", "", spaced(tokens, ""), ")"),)


class ExpressionFolder:
    """It learns of constants and functions as they are declared, which C does before their use."""

    def __init__(
        self, members: Mapping[str, str], possible: Mapping[str, Collection[int | str]]
    ) -> None:
        self.values = {"true": 1, "false": 0, "NULL": 0}
        # Any variable equals such an enumerator, or none does.
        self.is_always: dict[str, bool] = {}
        # Each function has lost the parameters at those places.
        self.functions: dict[str, tuple[CStatement, frozenset[int]]] = {}
        self.unread: set[str] = set()  # These members no longer exist.
        self._members, self._possible = members, possible

    def fold(self, tokens: Tokens) -> Folded:
        if not tokens:
            return (), None
        at = last_operator(tokens) if len(tokens) > 1 else None
        if at is None:
            result, value = self._operand(tokens)
            if value is None and len(each := self._values_of(tokens)) == 1:
                value = next((x for x in each if isinstance(x, int)), None)
        elif tokens[at].text == "?":
            result, value = self._choice(tokens[:at], tokens[at], tokens[at + 1 :])
        else:
            result, value = self._binary(tokens[:at], tokens[at], tokens[at + 1 :])
        return spaced(result, tokens[0].space), value

    def _values_of(self, tokens: Tokens, value: int | None = None) -> Collection[int | str]:
        if value is not None:
            return [value]
        return self._possible.get(text_of(tokens).strip(), ()) if self._possible else ()

    def _choice(self, test: Tokens, mark: CToken, rest: Tokens) -> Folded:
        colon = words_of(rest).index(":")
        (test, value), yes, no = map(self.fold, (test, rest[:colon], rest[colon + 1 :]))
        if value is not None or text_of(yes[0]).strip() == text_of(no[0]).strip():
            return yes if value else no
        if words_of(yes[0] + no[0]) == ["true", "false"]:
            return test, None
        return (*test, mark, *yes[0], rest[colon], *no[0]), None

    def _binary(self, left: Tokens, mark: CToken, right: Tokens) -> Folded:
        sign = mark.text
        left, x = (self._inside(left), None) if PRECEDENCE[sign] == ASSIGNMENT else self.fold(left)
        right, y = self.fold(right)
        whole = (*left, mark, *right)
        if sign in ("&&", "||"):
            decisive = sign == "||"
            if decisive in [bool(value) for value in (x, y) if value is not None]:
                return _truth(decisive)
            if x is not None and y is not None:
                return _truth(not decisive)
            return right if x is not None else left if y is not None else whole, None
        if sign in _COMPARISONS:
            pairs = product(self._values_of(left, x), self._values_of(right, y))
            if len(outcomes := set(starmap(_COMPARISONS[sign], pairs))) == 1:
                return _truth(outcomes.pop())
            own, other = (text_of(side).strip() for side in (left, right))
            is_equal = self.is_always.get(other)
            if own == other and own.isupper():
                return _truth(_COMPARISONS[sign](0, 0))
            if is_equal is not None and sign in ("==", "!="):
                return _truth(is_equal == (sign == "=="))
        if sign in _ARITHMETIC:
            if (sign == "*" and 0 in (x, y)) or (sign == "%" and y == 1):
                return tokens_of("0"), 0
            if y is not None and y == _IDENTITIES.get(sign):
                return left, x
            if x is not None and x == _IDENTITIES.get(sign) and sign in "+*":
                return right, y
            if x is not None and y is not None and min(x, y) > 0:
                return whole, _ARITHMETIC[sign](x, y)
        return whole, None

    def _operand(self, tokens: Tokens) -> Folded:
        first = tokens[0]
        if len(tokens) == 1 and first.text == "(":
            inner, value = self.fold(first.inner)
            return tokens if inner == first.inner else bracketed(inner), value
        if len(tokens) == 1 and not first.inner:
            return tokens, int(first.text) if first.text.isdigit() else self.values.get(first.text)
        if first.text == "!":
            rest, value = self.fold(tokens[1:])
            return ((first, *rest), None) if value is None else _truth(not value)
        if len(tokens) == 2 and tokens[1].text == "(" and first.text in self.functions:
            return self._call(*self._inside(tokens))
        tokens = self._inside(tokens)
        last = max((at for at, x in enumerate(tokens) if x.text != "["), default=0)
        if is_member(tokens, last) and tokens[0].text not in (".", "&"):
            known = self._members.get(text_of(tokens[last:])) or self._members.get(
                tokens[last].text
            )
            start = next(at for at, x in enumerate(tokens) if x.text.isidentifier())
            if known:
                return self.fold((*tokens[:start], *tokens_of(known)))
        return tokens, None

    def _inside(self, tokens: Tokens) -> Tokens:
        """Folds what is in brackets, without the arguments and members that no longer exist."""
        result = list(tokens)
        for at, token in enumerate(tokens):
            if not token.inner:
                continue
            parts = split(token.inner)
            if token.text == "{":
                parts = [x for x in parts if not self._sets_unread(x)] or [tokens_of("0")]
            elif at and tokens[at - 1].text in self.functions and not is_member(tokens, at - 1):
                lost = self.functions[tokens[at - 1].text][1]
                parts = [part for number, part in enumerate(parts) if number not in lost]
            inner = with_commas([self.fold(x)[0] for x in parts], token.inner[0].space)
            result[at] = token._replace(inner=inner)
        return tuple(result)

    def _sets_unread(self, part: Tokens) -> bool:
        return len(part) > 2 and part[0].text == "." and part[1].text in self.unread

    def _call(self, name: CToken, brackets: CToken) -> Folded:
        """Replaces a call of a function that does nothing, or returns a name or a fixed truth."""
        function, _ = self.functions[name.text]
        if not function.body:
            return (), None
        word, *result = function.body[0].head
        if word.text != "return" or not result:
            return (name, brackets), None
        arguments = dict(zip(parameters_of(function), split(brackets.inner), strict=True))
        if len(result) == 1 and not result[0].inner:
            argument = arguments.get(result[0].text)
            return (bracketed(argument), None) if argument else self.fold(tuple(result))
        if "bool" in words_of(function.head):
            texts = {x: text_of(y) for x, y in arguments.items() if len(y) == 1}
            fixed = {
                x: y for x, y in texts.items() if y.strip().isdigit() or y.strip() in self.values
            }
            if fixed and (value := self.fold(replaced(tuple(result), fixed))[1]) is not None:
                return _truth(value)
        return (name, brackets), None
