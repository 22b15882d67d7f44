"""Finds the tiles that a condition on indices masks out, so that they add nothing to any result."""

from collections.abc import Iterator
from math import ceil, floor, isfinite
from typing import NamedTuple

import numpy as np

from einsmith.ir import Access, Affine, Apply, Constant, Expression, IndexValue
from einsmith.ir.evaluate import FUNCTIONS
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.cascades.regions import without_terms
from einsmith.planning.cascades.repairs import OnePass

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class TileMask(NamedTuple):
    """A tile can be skipped if one of the `bounds` is negative all over it."""

    bounds: tuple[Affine, ...] = ()
    finite: frozenset[str] = frozenset()  # The zeros of such a tile would multiply these tensors.


def mask_of(one_pass: OnePass) -> TileMask:
    """Tries each condition both ways, to see if every reduction then gets only its identity."""
    mask = TileMask()
    for condition in dict.fromkeys(y for x in one_pass.work for y in _conditions(x.epilogue)):
        for is_kept in (True, False):
            bounds, folder = tuple(_bounds(condition, is_kept)), _Folder(condition, not is_kept)
            if bounds and folder.adds_nothing(one_pass):
                mask = TileMask(mask.bounds + bounds, mask.finite | folder.finite)
    return mask


def _conditions(node: Expression) -> Iterator[Expression]:
    if isinstance(node, Apply):
        if node.function in (*_OPPOSITES, "and", "or"):
            yield node
        else:
            yield from (y for x in node.arguments for y in _conditions(x))


def _bounds(condition: Expression, truth: bool) -> Iterator[Affine]:
    """Yields subscripts that are at least 0 wherever the condition has that truth."""
    if not isinstance(condition, Apply):
        return
    if condition.function == ("and" if truth else "or"):
        yield from (y for x in condition.arguments for y in _bounds(x, truth))
    if condition.function not in _OPPOSITES:
        return
    sign, (left, right) = condition.function, condition.arguments
    sign = sign if truth else _OPPOSITES[sign]
    if not (isinstance(right, Constant) and isfinite(limit := right.value.real)):
        return
    is_size = isinstance(left, Apply) and left.function == "abs"
    left = left.arguments[0] if isinstance(left, Apply) and is_size else left
    if isinstance(left, IndexValue) and not left.period:
        terms, offset = left.subscript.terms, left.subscript.offset
        if sign in ("<", "<=", "=="):
            most = ceil(limit) - 1 if sign == "<" else floor(limit)
            yield Affine(tuple((x, -step) for x, step in terms), most - offset)
            yield from [Affine(terms, most + offset)] * is_size
        if sign in (">", ">=", "==") and not is_size:
            yield Affine(terms, offset - (floor(limit) + 1 if sign == ">" else ceil(limit)))


class _Folder:
    """Works out the values that are constant where a condition has one truth."""

    def __init__(self, condition: Expression, truth: bool) -> None:
        self._condition, self._truth = condition, truth
        self._values: dict[str, float | None] = {}
        self.finite: set[str] = set()

    def adds_nothing(self, one_pass: OnePass) -> bool:
        # A base is finite, and is only ever taken from its own maximum's identity.
        self._values = dict.fromkeys(one_pass.bases, 0.0)
        for statement in map(without_terms, one_pass.work):
            value, output = self._value(statement.epilogue), statement.output
            is_identity = value == REDUCTIONS[statement.reduction]
            if one_pass.column in output.indices:
                is_known = not statement.accumulates and (is_identity or not statement.reduced)
                self._values[output.tensor] = value if is_known else None
            elif not is_identity:
                return False
        written = (*one_pass.start, *one_pass.work)
        return self.finite.isdisjoint(x.output.tensor for x in written)

    def _value(self, node: Expression) -> float | None:
        if node == self._condition:
            return float(self._truth)
        if isinstance(node, Access):
            return self._values.get(node.tensor)
        if not isinstance(node, Apply):
            return node.value.real if isinstance(node, Constant) else None
        if node.function == "where":
            test = self._value(node.arguments[0])
            return None if test is None else self._value(node.arguments[1 if test else 2])
        values = list(map(self._value, node.arguments))
        if None not in values:
            with np.errstate(all="ignore"):
                return float(FUNCTIONS[node.function](*values))
        if node.function == "*" and 0 in values:
            other = node.arguments[values.index(None)]
            if isinstance(other, Access):
                self.finite.add(other.tensor)
                return 0.0
        return None
