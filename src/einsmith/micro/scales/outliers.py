"""Makes outliers from the calibration rows, so that a real output has room to grow on such.

An autoencoder's error is the plain case: it is calibrated on healthy rows, and used on faulty ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import Functions, Interpreter
from einsmith.micro.program.steps import ArrayStore, LoopProgram
from einsmith.micro.program.values import (
    Indices,
    ScalarExpr,
    has_own_range,
    is_decision,
    split_rows,
)
from einsmith.micro.scales.spreads import ENOUGH_ROWS, spreads_of

_Peaks: TypeAlias = dict[object, tuple[float, float]]  # Each expression and buffer has a range.

_RARE = 0.1  # An anomaly's label is on at most this share of the calibration rows.
_STRETCH, _FAULT_STRETCH = 4.0, 32.0  # These multiply each feature's distance from its mean.
_COVERED = 0.9  # The rest of the rows may have met a divisor near zero.
_CLIPPED = 0.01  # It is a share of all the inputs.


class OutlierRanges(NamedTuple):
    peaks: _Peaks
    detects_anomalies: bool  # If so, such rows are what the model looks for.


class _RowRecorder(Interpreter):
    def __init__(self, functions: Functions) -> None:
        super().__init__(np.float64, functions=functions)
        self.ends: dict[object, Array] = {}  # They say how far below and above zero each row went.

    def record(self, key: object, values: Array) -> None:
        flat = values.reshape(-1, values.shape[-1])
        ends = np.nan_to_num([-flat.min(axis=0), flat.max(axis=0)], posinf=1e60) * self.active
        self.ends[key] = np.maximum(self.ends.get(key, 0), ends)

    def peaks(self) -> _Peaks:
        covered = {key: np.quantile(ends, _COVERED, axis=1) for key, ends in self.ends.items()}
        return {key: (-float(below), float(above)) for key, (below, above) in covered.items()}

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        values = super().compute(expression, scope)
        if has_own_range(expression):
            self.record(expression, values)
        return values

    def store(self, step: ArrayStore) -> None:
        super().store(step)
        self.record(step.buffer.head, self.memory[step.buffer])


def _unusual(rows: Array, count: int, factor: float, declared: tuple[float, float] | None) -> Array:
    """Draws outliers. Half mix the features of many rows, and no feature changes its only sign."""
    rng, (length, width) = np.random.default_rng(0), rows.shape
    picks = rng.integers(length, size=(count, width))
    picks[::2] = picks[::2, :1]
    mean, low = rows.mean(axis=0), rows.min(axis=0)
    stretched = mean + factor * (rows[picks, np.arange(width)] - mean)
    stretched = np.maximum(stretched, np.where(low >= 0, low / factor, -np.inf))
    return np.asarray(stretched.clip(*declared) if declared else stretched)


def _is_clipped(rows: Array) -> bool:
    """Returns whether most features keep reaching one greatest value, as pixels do."""
    counts = np.count_nonzero(rows == rows.max(), axis=0)
    return bool(np.median(counts) > 1 and counts.sum() > _CLIPPED * rows.size)


def outlier_ranges(
    program: LoopProgram,
    rows: Array,
    count: int,
    outputs: Array,
    functions: Functions,
    declared: tuple[float, float] | None,
) -> OutlierRanges | None:
    """Returns None for a model that has no use for more range, such as most classifiers."""

    def run(factor: float) -> tuple[Array, _Peaks]:
        recorder, unusual = _RowRecorder(functions), _unusual(rows, count, factor, declared)
        found = np.nan_to_num(recorder.run(program, unusual), posinf=1e60, neginf=-1e60)
        for buffer, values in split_rows(unusual, program.given).items():
            recorder.record(buffer, values.T)
        return found, recorder.peaks()

    if program.calls:
        return None
    if program.gives_labels:
        return _for_a_threshold(program, outputs, run)
    found, peaks = run(_STRETCH)
    if abs(found).max() <= 1 < 2 * abs(outputs).max():  # They are bounded, as probabilities are.
        return None
    mean, spreads = outputs.mean(axis=0), spreads_of(program, outputs)
    after, before = (
        np.quantile(np.linalg.norm((x - mean) / spreads, axis=1), _COVERED)
        for x in (found, outputs)
    )
    if after <= 2 * _STRETCH * before:
        return None if _is_clipped(rows) else OutlierRanges(peaks, False)
    # An error or a distance moves one way whatever the fault, and faults may be of any size.
    is_distance = np.linalg.norm(np.median((found - mean) / spreads, axis=0)) > _STRETCH * before
    return OutlierRanges(run(_FAULT_STRETCH)[1] if is_distance else peaks, True)


def _for_a_threshold(
    program: LoopProgram, labels: Array, run: Callable[[float], tuple[Array, _Peaks]]
) -> OutlierRanges | None:
    """Widens ranges so that a test that the calibration rows hardly ever pass can still fire."""
    tests = (x.value for x in program.assignments if is_decision(x.value))
    usual = np.median(labels)
    is_rare = len(labels) >= ENOUGH_ROWS and np.mean(labels != usual) <= _RARE
    if not (is_rare and all(x.bounds == (0, 1) for x in tests)):
        return None
    factors = [_STRETCH] if np.ptp(labels) else [_STRETCH, _FAULT_STRETCH]
    for found, peaks in map(run, factors):
        if np.mean(found != usual) > (0.5 if np.ptp(labels) else 1 - _COVERED):
            return OutlierRanges(peaks, True)
    return None
