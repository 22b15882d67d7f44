"""Shrinks the huge constants that only mean "leave this out", so that they set no scale.

Such a constant reaches nothing but a maximum or a function that is flat out there, as a softmax's
mask or a max pool's padding does. Any other that is far enough from the data does the same job.
"""

from typing import Any, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import Functions, Interpreter
from einsmith.micro.program.steps import ArrayStore, ExternalCall, LoopProgram, leaves, parts_of
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Immediate,
    Indices,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
)
from einsmith.models.graph.graphs import INFINITY, error_in

_MaskConstant: TypeAlias = Immediate | FlatArray
_Carriers: TypeAlias = set[ScalarExpr | FlatArray]

_HUGE = 1000.0
_CARRIES = ("+", "-", "*", "negate")
_ABSORBS = ("exp", "sigmoid", "tanh", "min", "max", "positive")
# A mask stays this many times beyond the calibrated values, plus the reach of an exponential.
_CLEARANCE, _EXP_REACH = 8.0, 16.0
_LARGER_TRIES = (1, 8, 64)  # These serve a mask that is scaled down before it is read.


def _values(constant: _MaskConstant) -> Array:
    return np.asarray(constant.value if isinstance(constant, Immediate) else constant.values)


def _replace(constant: _MaskConstant, values: Array) -> None:
    if isinstance(constant, Immediate):
        constant.value = float(values)
    else:
        constant.values = values


def _huge_constants(program: LoopProgram) -> dict[_MaskConstant, str]:
    """Returns each huge constant with its place, but for clips' limits, which set no scale."""
    found: dict[_MaskConstant, str] = {}
    for step in leaves(program.steps):
        parts = parts_of(step)
        clips = (x for x in parts if isinstance(x, ScalarOp) and x.function in ("min", "max"))
        limits = {x.operands[1] for x in clips}
        for part in parts:
            if isinstance(part, Immediate) and part not in limits:
                found[part] = step.place
            elif isinstance(part, ArrayLoad) and part.is_constant and not part.buffer.is_whole:
                found[part.buffer] = step.place
    return {x: place for x, place in found.items() if abs(_values(x)).max() >= _HUGE}


def _carriers(program: LoopProgram, constant: _MaskConstant) -> _Carriers | None:
    """Returns all that its size passes into, or None if that is not absorbed everywhere."""
    reached: _Carriers = {constant}
    count = 0
    while count < (count := len(reached)):
        for step in leaves(program.steps):
            if isinstance(step, ExternalCall) and reached.intersection(step.arguments):
                return None
            for part in reversed(parts_of(step)):
                function = part.function if isinstance(part, ScalarOp) else ""
                if isinstance(part, ArrayLoad) and part.buffer in reached:
                    reached.add(part)
                elif reached.isdisjoint(part.operands):
                    continue
                elif function in _CARRIES:
                    reached.add(part)
                elif function not in _ABSORBS and not isinstance(part, MaxReduction):
                    return None
            if isinstance(step, ArrayStore) and step.value in reached:
                reached.add(step.buffer)
    return reached if reached.isdisjoint(program.outputs + program.state) else None


class _PeakRecorder(Interpreter):
    def __init__(self, program: LoopProgram, rows: Array, functions: Functions) -> None:
        super().__init__(np.float64, functions=functions)
        self.peaks: dict[ScalarExpr | FlatArray, float] = {}
        self.graded: set[ScalarExpr] = set()  # These are not always 0 or 1.
        self._winners: list[Array] = []
        outputs = self.run(program, rows)
        self.results = np.concatenate([outputs.ravel(), *self._winners])

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        values = super().compute(expression, scope)
        self.peaks[expression] = max(self.peaks.get(expression, 0.0), float(np.max(abs(values))))
        if np.any(values * (values - 1)):
            self.graded.add(expression)
        if isinstance(expression, MaxReduction) and expression.locates:
            scores = self.known[expression.body]
            self._winners.append(scores.reshape(-1, scores.shape[-1]).max(axis=0))
        return values


def shrink_masks(program: LoopProgram, rows: Array, functions: Functions) -> None:
    """Changes the program in place, where that changes none of its results on those rows."""
    huge = _huge_constants(program)
    if masks := {x: found for x in huge if (found := _carriers(program, x))}:
        _shrink(masks, program, rows, functions)
    for constant, place in huge.items():
        # The reader's stand-in for an infinity may have been scaled on its way here.
        if abs(_values(constant)).max() > INFINITY * 1e-6:
            raise error_in(place, "a constant is infinite, but is no mask for a softmax or a max")


def _shrink(
    masks: dict[_MaskConstant, _Carriers], program: LoopProgram, rows: Array, functions: Functions
) -> None:
    exact, given = _PeakRecorder(program, rows, functions), {x: _values(x) for x in masks}
    for constant, values in given.items():
        _replace(constant, np.where(abs(values) < _HUGE, values, 0.0))
    peaks = _PeakRecorder(program, rows, functions).peaks
    for constant, values in given.items():
        _replace(constant, values)
    for constant, carriers in masks.items():
        products = (x for x in carriers if isinstance(x, ScalarOp) and x.function == "*")
        factors = {y for x in products for y in x.operands if not (y in carriers or y.is_constant)}
        if factors & exact.graded:
            continue  # It multiplies the data, so its size matters.
        values = given[constant]
        least = _CLEARANCE * max(peaks.get(x, 0.0) for x in carriers) + _EXP_REACH
        for size in (least * x for x in _LARGER_TRIES if least * x < abs(values).max()):
            _replace(constant, np.where(abs(values) < _HUGE, values, values.clip(-size, size)))
            results = _PeakRecorder(program, rows, functions).results
            if np.allclose(results, exact.results, 1e-6, 1e-6 * np.median(abs(results))):
                break
        else:
            _replace(constant, values)
