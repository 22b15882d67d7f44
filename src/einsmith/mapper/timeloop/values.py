"""Checks the values in Timeloop's YAML: tables, lists, names, and numbers that name others."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

from einsmith.frontends.documents import plain

MAX_NUMBER = 1 << 48
MAX_TEXT = 200  # This limits the characters in a name or an expression.
MAX_STEPS = 64  # This limits the nested operations and references in an expression.

_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def as_written(value: Any, what: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{what} must hold keys and values, not {value!r:.80}")
    return {str(key): x for key, x in (value or {}).items()}


def as_table(value: Any, what: str) -> dict[str, Any]:
    """Returns a table with `plain` keys, and without those that have no value."""
    table: dict[str, Any] = {}
    for key, x in as_written(value, what).items():
        if x is not None and table.setdefault(plain(key), x) is not x:
            raise ValueError(f"{what}: {key!r:.80} is given twice, in two spellings")
    return table


def as_list(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ValueError(f"{what} must be a list, not {value!r:.80}")
    return value or []


def as_name(value: Any, what: str) -> str:
    if value is None:
        raise ValueError(f"{what} is missing")
    if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_TEXT:
        raise ValueError(f"{what} must be text of 1 to {MAX_TEXT} characters, not {value!r:.80}")
    return value.strip()


@dataclass
class AttributeScope:
    """The attributes of one node, over those that it inherits, over the file's `variables`."""

    owner: str
    values: Mapping[str, Any]
    outer: "AttributeScope | None" = None
    _resolved: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of_variables(document: Mapping[str, Any]) -> "AttributeScope":
        return AttributeScope("variables", as_written(document.get("variables"), "variables"))

    def find(self, *keys: str) -> tuple["AttributeScope", str] | None:
        """Returns the nearest scope that has one of these keys, and that key."""
        scope: AttributeScope | None = self
        while scope:
            for key in keys:
                if key in scope.values:
                    return scope, key
            scope = scope.outer
        return None

    def number(self, *keys: str) -> float | None:
        if not (found := self.find(*keys)):
            return None
        scope, key = found
        value = scope._value_of(key, 0)
        if isinstance(value, bool) or value < 0:
            raise ValueError(f"{scope.owner}: {key} must be a number, 0 or more, not {value}")
        return value

    def count(self, *keys: str) -> int | None:
        if not (found := self.find(*keys)):
            return None
        scope, key = found
        return scope.as_count(scope._value_of(key, 0), f"{scope.owner}: {key}")

    def flag(self, key: str, default: bool) -> bool:
        found = self.find(key)
        return bool(found[0]._value_of(key, 0)) if found else default

    def as_count(self, given: Any, what: str, least: int = 1) -> int:
        value = self.evaluate(given, what)
        if isinstance(value, bool) or not least <= value < inf or value % 1:
            raise ValueError(f"{what} must be a whole number, {least} or more, not {value:g}")
        return int(value)

    def evaluate(self, given: Any, what: str, steps: int = 0, defining: str = "") -> float:
        """Returns a number or a flag. Text may hold names, `+ - * / // **` and parentheses."""
        if isinstance(given, str):
            if "{{" in given or "{%" in given:
                raise ValueError(f"{what} is a Jinja template, {given!r:.80}: render it first")
            try:
                tree = ast.parse(as_name(given, what), mode="eval").body
            except (SyntaxError, ValueError):
                raise ValueError(f"{what} must be a number, not {given!r:.80}") from None
            given = self._walk(tree, what, steps, defining)
        if not isinstance(given, int | float) or given != given:
            raise ValueError(f"{what} must be a number, not {given!r:.80}")
        if MAX_NUMBER < abs(given) != inf:
            raise ValueError(f"{what} is over {MAX_NUMBER:,}, which is the limit")
        return given

    def _value_of(self, key: str, steps: int) -> float:
        if key not in self._resolved:
            what = f"{self.owner}: {key}"
            self._resolved[key] = self.evaluate(self.values[key], what, steps, key)
        return self._resolved[key]

    def _walk(self, node: ast.expr, what: str, steps: int, defining: str) -> Any:
        if steps > MAX_STEPS:
            raise ValueError(f"{what} refers to itself, or nests over {MAX_STEPS} deep")
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return node.value
        if isinstance(node, ast.Name):
            spellings = (node.id, plain(node.id))
            # `datawidth: datawidth` means the inherited one.
            scope = self.outer if defining in spellings else self
            if found := scope and scope.find(*spellings):
                return found[0]._value_of(found[1], steps + 1)
            if plain(node.id) == "inf":
                return inf
            raise ValueError(f"{what} refers to {node.id!r}, which is no variable or attribute")
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            sides = [self._walk(x, what, steps + 1, defining) for x in (node.left, node.right)]
            try:
                return _OPERATORS[type(node.op)](*map(float, sides))
            except (ArithmeticError, TypeError):
                raise ValueError(f"{what}: {ast.unparse(node)} has no value") from None
        raise ValueError(f"{what}: {ast.unparse(node)} is not supported; write its value")
