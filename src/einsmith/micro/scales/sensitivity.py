"""Measures how much noise in each value would disturb the model's result.

This is reverse-mode differentiation of the loop program, on a sample of rows. Each output is
weighted by a random sign, so one backward pass serves them all (Hutchinson, 1989).
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import Functions, Interpreter
from einsmith.micro.program.steps import ArrayStore, Assign, ExternalCall, Leaf, LoopProgram
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Indices,
    Linear,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
    Variable,
    is_decision,
    points_in,
    split_rows,
)
from einsmith.models.graph.graphs import long_axes

# A margin is taken to be at least this quantile of its kind, so that no single row decides.
_CLOSE_CALLS = 0.1
_SMALL_DIVISORS = 0.01
# A margin counts this much beside a spread, since most noise changes no label.
_DECISION_WEIGHT = 0.5
# A curve's slope changes as its argument moves, so errors that cancel to first order, as that of a
# variance's mean does, must not seem free. Each such slope is varied at random by up to this share.
_JITTER = 0.3
_CALLS_BACK = 4  # Noise in the state is followed through this many later calls.
_STRAIGHT = ("+", "-", "negate", "min", "max")


def _inverse(x: Array, quantile: float, axis: int | None = None) -> Array:
    """Returns 1 / x, but no more than at that quantile of the magnitudes, and 0 at 0."""
    sizes = abs(x)
    floor = np.quantile(sizes, quantile, axis=axis, keepdims=True)
    return np.asarray(np.sign(x) / np.where(x == 0, 1, np.maximum(sizes, floor)))


def _of_quotient(y: Array, _: Array, divisor: Array) -> tuple[Array, Array]:
    inverse = _inverse(divisor, _SMALL_DIVISORS)
    return inverse, -y * inverse


def _of_normalised(y: Array, _: Array, squares: Array) -> tuple[Array, Array]:
    inverse = _inverse(squares, _SMALL_DIVISORS)
    return np.sqrt(inverse), -y * inverse / 2


# Each takes the result and then the operands, and gives a slope for each operand.
_SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "+": lambda y, a, b: (1, 1),
    "-": lambda y, a, b: (1, -1),
    "*": lambda y, a, b: (b, a),
    "negate": lambda y, x: (-1,),
    "min": lambda y, a, b: (a < b, a >= b),
    "max": lambda y, a, b: (a > b, a <= b),
    # A step has no slope, but noise is likelier to cross it the nearer it is.
    "positive": lambda y, x: (abs(_inverse(x, _CLOSE_CALLS, axis=-1)),),
    "exp": lambda y, x: (y,),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "erf": lambda y, x: (np.exp(-x * x) * 2 / math.sqrt(math.pi),),
    "log": lambda y, x: (_inverse(x, _SMALL_DIVISORS),),
    "log_from_1": lambda y, x: (1 / x,),
    "sqrt": lambda y, x: (_inverse(y, _SMALL_DIVISORS) / 2,),
    "divide": _of_quotient,
    "share": _of_quotient,
    "normalise": _of_normalised,
}


class Gains:
    """The result's error for each unit of white noise in a value, both as root mean squares.

    The error is a share of each output's spread, or of the margin by which a label wins.
    """

    def __init__(self) -> None:
        self._squares: dict[ScalarExpr | FlatArray, Any] = defaultdict(float)
        self._axes: dict[ScalarExpr | FlatArray, Indices] = {}

    def include(self, what: ScalarExpr | FlatArray, squares: Array, axes: Indices = ()) -> None:
        self._squares[what] += squares
        self._axes[what] = axes

    def of(self, what: ScalarExpr | FlatArray) -> float:
        return math.sqrt(np.sum(self._squares.get(what, 0.0)))

    def squared_by(self, expression: ScalarExpr, variables: Indices) -> Array:
        """Returns the part of the squared gain that falls on each point of those variables."""
        axes, squares = self._axes.get(expression, ()), self._squares.get(expression, 0.0)
        kept = [axes.index(x) for x in variables if x in axes]
        parts = np.einsum(squares, list(range(len(axes))), kept)
        parts = parts.reshape([x.count if x in axes else 1 for x in variables])
        shared = np.broadcast_to(parts, [x.count for x in variables]).ravel()
        return np.asarray(shared * parts.size / points_in(variables))


class _Frame(NamedTuple):
    """One run of a step, with what it takes to run it again."""

    step: Leaf
    overwritten: "Array | None"
    scalars: dict[Variable, Any]
    active: Array


def _summed(full: Array, shape: tuple[int, ...]) -> Array:
    """Undoes the broadcasting of an array of that shape, on all axes but the rows'."""
    full = np.broadcast_to(full, np.broadcast_shapes(full.shape, shape))
    padded = (1,) * (full.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded[:-1]) if extent < full.shape[axis])
    return np.asarray(full.sum(axes)).reshape(*shape[:-1], -1)


def _contracted(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """Returns `_summed(a * b, shape)`, without forming the product."""
    arguments: list[Any] = []
    for x in (a, b):
        arguments += [x.squeeze(), [len(shape) - x.ndim + at for at in long_axes(x.shape)]]
    present = {*arguments[1], *arguments[3]}
    kept = [at for at in sorted(present) if shape[at] > 1 or at == len(shape) - 1]
    total = np.einsum(*arguments, kept, optimize=max(a.size, b.size) > 1 << 12)
    extents = dict(zip(kept, total.shape, strict=True))
    return np.asarray(total.reshape([extents.get(at, 1) for at in range(len(shape))]))


class _Tape(Interpreter):
    """Runs the float model on one batch, and then runs it backwards."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(np.float64, functions=functions)
        self.gains, self._rng = Gains(), np.random.default_rng(0)
        self._frames: list[_Frame] = []
        # They are in the order in which they were finished.
        self._scopes: dict[ScalarExpr, Indices] = {}
        self._adjoints: dict[FlatArray, Array] = {}

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        values = super().compute(expression, scope)
        self._scopes[expression] = scope
        return values

    def perform(self, step: Leaf) -> None:
        overwritten = None
        if isinstance(step, ExternalCall):
            overwritten = self.memory.get(step.result)
        elif isinstance(step, ArrayStore) and step.buffer in self.memory:
            overwritten = self.memory[step.buffer][self.locate(step.address, step.over)].copy()
        self._frames.append(_Frame(step, overwritten, dict(self.scalars), self.active))
        super().perform(step)

    def adjoint_of(self, buffer: FlatArray) -> Array:
        if buffer not in self._adjoints:
            self._adjoints[buffer] = np.zeros((buffer.size, self.rows))
        return self._adjoints[buffer]

    def note(
        self, what: ScalarExpr | FlatArray, adjoint: Array, values: Array, scope: Indices
    ) -> None:
        """Records a value's gain. A zero is exact in any format, so it brings no noise."""
        squares = np.nan_to_num((adjoint**2 * (values != 0)).mean(axis=-1), posinf=0)
        if isinstance(what, FlatArray):
            self.gains.include(what, squares.sum())
        else:
            axes = scope[: squares.ndim][::-1]
            kept = tuple(axes[at] for at in long_axes(squares.shape))
            self.gains.include(what, squares.squeeze(), kept)

    def backwards(self) -> None:
        """Runs backwards. Each step is undone and computed again, so no value need be kept."""
        while self._frames:
            step, overwritten, self.scalars, active = self._frames.pop()
            if isinstance(step, ExternalCall):
                if overwritten is not None:
                    self.memory[step.result] = overwritten
                self.adjoint_of(step.arguments[0])[:] += self.adjoint_of(step.result)
                self.adjoint_of(step.result)[:] = 0
            elif isinstance(step, ArrayStore) and not step.buffer.is_whole:
                adjoints, at = self.adjoint_of(step.buffer), self.locate(step.address, step.over)
                if overwritten is not None:
                    self.memory[step.buffer][at] = overwritten
                adjoint = adjoints[at] * active
                if not step.terms:
                    adjoints[at] -= adjoint
                self._pass_back(step.value, step.over, adjoint)
                self.note(step.buffer.head, adjoint, self.known[step.value], ())
            elif isinstance(step, Assign) and is_decision(step.value):
                self._pass_back(step.value, (), active * _DECISION_WEIGHT)

    def _pass_back(self, root: ScalarExpr, over: Indices, seed: Array) -> None:
        self._scopes = {}
        adjoints = {root: _summed(seed, self.tabulate(root, over).shape)}
        for expression, scope in reversed(self._scopes.items()):
            if (adjoint := adjoints.pop(expression, None)) is None:
                continue
            self.note(expression, adjoint, self.known[expression], scope)
            if not expression.is_constant:
                for operand, share in self._shares(expression, adjoint, scope):
                    share = _summed(share, self.known[operand].shape)
                    adjoints[operand] = adjoints.get(operand, 0) + share

    def _shares(
        self, expression: ScalarExpr, adjoint: Array, scope: Indices
    ) -> list[tuple[ScalarExpr, Array]]:
        """Returns each operand's adjoint, which may still be broadcast."""
        match expression:
            case ArrayLoad(buffer, address):
                at = self.linear(address, scope).clip(0, buffer.size - 1)
                places, shares = np.broadcast_arrays(at * self.rows + np.arange(self.rows), adjoint)
                memory = self.adjoint_of(buffer).reshape(-1)
                np.add.at(memory, places.ravel(), shares.ravel())
            case ScalarOp(function, operands):
                slopes = _SLOPES[function](*(self.known[x] for x in (expression, *operands)))
                if function not in _STRAIGHT and not any(x.is_constant for x in operands):
                    adjoint = adjoint * self._rng.uniform(1 - _JITTER, 1 + _JITTER, adjoint.shape)
                pairs = zip(operands, slopes, strict=True)
                return [(x, adjoint * slope) for x, slope in pairs if not isinstance(x, Linear)]
            case MaxReduction(over, body, locates):
                values = self.inside(body, scope, over)
                if not locates:
                    return [(body, adjoint * (values == self.known[expression]))]
                ranked = np.sort(values.reshape(-1, values.shape[-1]), axis=0)
                best, second = ranked[-1], ranked[-2:][0]
                signs = (values == best) * 1.0 - (values == second)
                return [(body, adjoint * signs * _inverse(best - second, _CLOSE_CALLS))]
            case Dot(over):
                mask, sides = self.unpadded(expression, scope), []
                for side, other in (expression.sides, expression.sides[::-1]):
                    if not side.is_constant:
                        own, theirs = (self.inside(x, scope, over) for x in (side, other))
                        shape = np.broadcast_shapes(own.shape, np.shape(mask))
                        sides.append((side, _contracted(adjoint, theirs, shape) * mask))
                return sides
        return []


def gains_of(program: LoopProgram, rows: Array, spreads: Array, functions: Functions) -> Gains:
    """Measures the gains on `rows`, a sample that fits in memory, for outputs of those spreads."""
    signs = np.random.default_rng(0).choice([-1, 1], (len(spreads), len(rows))).T
    seeds = split_rows(signs / spreads / math.sqrt(len(spreads)), program.outputs)
    for _ in range(_CALLS_BACK if program.state else 1):
        tape = _Tape(functions)
        tape.run(program, rows)
        for buffer, seed in seeds.items():
            tape.adjoint_of(buffer)[:] = seed.T
        with np.errstate(all="ignore"):
            tape.backwards()
            for buffer, values in split_rows(rows, program.inputs).items():
                tape.note(buffer, tape.adjoint_of(buffer), values.T, ())
        # What a row's own state does to it stands in for what the next state does to the next row.
        seeds |= {x: np.nan_to_num(tape.adjoint_of(x).T) for x in program.state}
    return tape.gains
