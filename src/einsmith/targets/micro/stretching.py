"""Rows like those that calibration did not have, so that a real output can keep growing on them.

An autoencoder's error is the plain case: it is calibrated on healthy rows, and used on faulty ones.
"""

from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.targets.micro.evaluate import Functions, Machine, Scope
from einsmith.targets.micro.spreads import spreads_of
from einsmith.targets.micro.steps import Program, Store
from einsmith.targets.micro.values import Expression, has_own_range

_STRETCH = 4.0  # of each feature's distance from its mean
_COVERED = 0.9  # of the rows; the rest may have met a divisor near zero
_CLIPPED = 0.01  # of all the inputs


class Stretched(NamedTuple):
    peaks: dict[object, tuple[float, float]]  # the least and greatest of each expression and buffer
    is_alarm: bool  # whether the outputs grow much faster than the inputs


class _RowRecorder(Machine):
    def __init__(self, functions: Functions) -> None:
        super().__init__(np.float64, functions=functions)
        self.ends: dict[object, Array] = {}  # how far below and above zero each row went

    def record(self, key: object, values: Array) -> None:
        flat = values.reshape(-1, values.shape[-1])
        ends = np.nan_to_num([-flat.min(axis=0), flat.max(axis=0)], posinf=1e60) * self.active
        self.ends[key] = np.maximum(self.ends.get(key, 0), ends)

    def compute(self, expression: Expression, scope: Scope) -> Any:
        values = super().compute(expression, scope)
        if has_own_range(expression):
            self.record(expression, values)
        return values

    def store(self, step: Store) -> None:
        super().store(step)
        self.record(step.buffer.head, self.memory[step.buffer])


def _unusual(rows: Array, count: int, declared: tuple[float, float] | None) -> Array:
    """Half mix the features of many rows. A feature that is never negative stays so."""
    rng, (length, width) = np.random.default_rng(0), rows.shape
    picks = rng.integers(length, size=(count, width))
    picks[::2] = picks[::2, :1]
    mean, low = rows.mean(axis=0), rows.min(axis=0)
    stretched = mean + _STRETCH * (rows[picks, np.arange(width)] - mean)
    stretched = np.maximum(stretched, np.where(low >= 0, low / _STRETCH, -np.inf))
    return np.asarray(stretched.clip(*declared) if declared else stretched)


def _is_clipped(rows: Array) -> bool:
    """Returns whether most features keep reaching one greatest value, as pixels do."""
    counts = np.count_nonzero(rows == rows.max(), axis=0)
    return bool(np.median(counts) > 1 and counts.sum() > _CLIPPED * rows.size)


def stretch(
    program: Program,
    rows: Array,
    count: int,
    outputs: Array,
    functions: Functions,
    declared: tuple[float, float] | None,
) -> Stretched | None:
    """Returns None for a label or a probability, which cannot grow, and for a clipped input."""
    if program.output.is_whole or program.calls:
        return None
    recorder, unusual = _RowRecorder(functions), _unusual(rows, count, declared)
    found = np.nan_to_num(recorder.run(program, unusual), posinf=1e60, neginf=-1e60)
    if abs(found).max() <= 1 < 2 * abs(outputs).max():
        return None
    recorder.record(program.input, unusual.T)
    peaks = {}
    for key, ends in recorder.ends.items():
        below, above = np.quantile(ends, _COVERED, axis=1)
        peaks[key] = -float(below), float(above)
    mean, spreads = outputs.mean(axis=0), spreads_of(program, outputs)
    after, before = (
        np.quantile(np.linalg.norm((x - mean) / spreads, axis=1), _COVERED)
        for x in (found, outputs)
    )
    is_alarm = bool(after > 2 * _STRETCH * before)
    is_clipped = _is_clipped(rows)
    return Stretched(peaks, is_alarm) if is_alarm or not is_clipped else None
