"""Measures each output's own spread, against which its error is judged."""

from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import Interpreter
from einsmith.micro.program.steps import Assign, LoopProgram
from einsmith.micro.program.values import (
    Dot,
    Immediate,
    Indices,
    ScalarExpr,
    ScalarOp,
    split_rows,
    total_size,
)

ENOUGH_ROWS = 20  # With fewer, some spread among many is small by chance.
_CHANCE = 4  # Chance may shrink it by this factor.
_FLOAT_NOISE = 1e-9  # An output that varies by less than this share of its value is constant.
# An output under this share of the typical spread is a zero that was badly rounded. A few outputs
# may be in unlike units, so among those it must be far smaller than among many, such as pixels.
_ZERO_AMONG_FEW, _ZERO_AMONG_MANY, _MANY = 1e-12, 3e-7, 32
_SHARE_OF_PEERS = 0.1  # A saturated output is given at least this share of their spread.
_CLIPPED_ROWS = 0.9  # A clip counts as saturated if this share of the rows has one value.
_SQUASHING = ("sigmoid", "share", "tanh", "erf", "log_from_1")
_CLIPPING = ("min", "max", "positive")


class _Tracer(Interpreter):
    """Marks each value with the saturating function that it last went through, or else with zero.

    A clip's mark is negative. A constant factor multiplies the mark, since it changes the unit.
    """

    def __init__(self) -> None:
        super().__init__(np.float64)
        self._marks = np.random.default_rng(0)

    def assign(self, step: Assign) -> None:
        self.scalars[step.variable] = np.full(1, max(step.variable.low, 0))

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        if isinstance(expression, Dot) and not isinstance(expression.right, Immediate):
            return 0.0  # Only a mean, as in a pool, keeps its terms' mark.
        if expression.is_constant or not isinstance(expression, ScalarOp):
            return super().compute(expression, scope)
        if (function := expression.function) in _SQUASHING + _CLIPPING:
            return self._marks.uniform(1, 2) * (1 if function in _SQUASHING else -1)
        a, *rest = sorted(expression.operands, key=lambda x: x.is_constant)
        first = self._value(a, scope)
        if not rest or (rest[0].is_constant and function != "*"):
            return first
        second = self._value(rest[0], scope)
        if rest[0].is_constant:
            return first * abs(second)
        if function == "*":  # It is a gate, as in SiLU.
            return np.where(first == 0, second, first)
        return np.where(first * second == 0, 0, np.maximum(first, second))


def varies(outputs: Array) -> bool:
    """Tells whether any output has a spread over the rows. If none has, their size stands in."""
    return bool((outputs.std(axis=0) > _FLOAT_NOISE * abs(outputs).max(axis=0)).any())


def spreads_of(program: LoopProgram, outputs: Array) -> Array:
    """Returns a spread for each element of the outputs. A label's is infinite: it has no error."""
    marks = np.nan_to_num(_Tracer().run(program, np.zeros((1, total_size(program.given)))))
    values, traced = (split_rows(x, program.outputs) for x in (outputs, marks))
    return np.hstack([np.inf if x.is_whole else _spreads(values[x], traced[x][0]) for x in values])


def _spreads(outputs: Array, marks: Array) -> Array:
    """Returns each output's standard deviation over the rows, or a stand-in where it has none.

    The probability of a class that no row has is nearly constant, and so is a ReLU that hardly ever
    fires. Such an output gets a share of the spread of the others from the same function.
    """
    if len(outputs) == 1:
        return np.full(outputs.shape[1], np.sqrt(np.mean(outputs**2)) or 1.0)
    spreads, sizes = outputs.std(axis=0), abs(outputs).max(axis=0)
    spreads[spreads <= _FLOAT_NOISE * sizes] = 0
    if spreads.any():
        share = _ZERO_AMONG_FEW if len(spreads) < _MANY else _ZERO_AMONG_MANY
        is_zero = sizes < share * np.quantile(spreads[spreads > 0], 0.5, method="lower")
        spreads[is_zero] = sizes[is_zero] = 0
    if len(outputs) < ENOUGH_ROWS:
        spreads = np.clip(np.median(spreads), spreads, _CHANCE * spreads)
    _, groups = np.unique(marks, return_inverse=True)
    peers = np.sqrt(np.bincount(groups, spreads**2) / np.bincount(groups))[groups]
    held = np.mean(outputs == np.median(outputs, axis=0), axis=0)
    is_clipped = held >= min(_CLIPPED_ROWS, 1 - 2 / len(outputs))
    may_saturate = (marks > 0) | ((marks < 0) & is_clipped)
    spreads = np.maximum(spreads, may_saturate * _SHARE_OF_PEERS * peers)
    # A constant is measured against its own size, and a zero against the typical output.
    spreads = np.where(spreads > 0, spreads, sizes)
    return np.where(spreads > 0, spreads, np.median(spreads[spreads > 0]) if spreads.any() else 1)
