"""Runs the float model on the calibration rows, and records how large each value gets."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import Functions, Interpreter, batches, elements_per_row, run
from einsmith.micro.program.steps import ArrayStore, Assign, ExternalCall, LoopProgram
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Indices,
    ScalarExpr,
    has_own_range,
    split_rows,
)
from einsmith.micro.scales.masking import shrink_masks
from einsmith.micro.scales.outliers import OutlierRanges, outlier_ranges
from einsmith.micro.scales.rounding import Moments
from einsmith.micro.scales.sensitivity import Gains, gains_of
from einsmith.micro.scales.spreads import spreads_of
from einsmith.models.graph.graphs import error_in

_MARGIN_IF_UNREACHED = 4.0
# The sample on which the program is studied as a whole holds about this many values.
_SAMPLE_ELEMENTS, _SAMPLE_ROWS = 1 << 23, (2, 256)
_STEPS = 255
_OFF_GRID = 0.02  # This share of a step allows for data that was saved with few digits.
_FIRST_LOOK = 4096  # So many values rule most data out.


class InputGrid(NamedTuple):
    """Describes an input with at most 256 even values, such as pixels, which need lose nothing.

    Every value is `step` times a whole number from `low` to `high`.
    """

    step: float
    low: int
    high: int

    def align(self, buffer: FlatArray) -> None:
        """Moves an 8-bit format to the nearest one that holds each of those values exactly."""
        (least, most), parts = buffer.bounds, max(1, int(self.step / buffer.scale + 1e-6))
        buffer.scale = self.step / parts
        raised = max(buffer.zero_point, least - self.low * parts)
        buffer.zero_point = min(raised, most - self.high * parts)


def grid_of(rows: Array) -> InputGrid | None:
    for sample in (rows.flat[:_FIRST_LOOK], rows):
        if len(levels := np.union1d(sample, [0])) > _STEPS + 1:
            return None
    if len(levels) < 2 or (rough := np.diff(levels).min()) * 2 * _STEPS < np.ptp(levels):
        return None
    step = np.ptp(levels) / np.rint(np.diff(levels) / rough).sum()
    counts = np.rint(levels / step)
    if np.ptp(counts) > _STEPS or abs(levels / step - counts).max() > _OFF_GRID:
        return None
    return InputGrid(float(step), int(counts[0]), int(counts[-1]))


@dataclass
class _Seen:
    low: float = 0.0
    high: float = 0.0
    rows: int = 0

    def include(self, values: Array) -> None:
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())


class Ranges:
    """Calibrated ranges. Each includes zero, with a margin that is wider if few rows saw it.

    In a branch that no row takes, a range is what the rows would have given there.
    """

    def __init__(
        self, seen: dict[object, _Seen], unreached: dict[object, _Seen], moments: dict[Dot, Moments]
    ) -> None:
        self.moments = moments  # They describe the data that weights multiply.
        self.grids: dict[FlatArray, InputGrid] = {}  # They describe the inputs that have one.
        self.gains = Gains()
        self.outliers: OutlierRanges | None = None  # There are some if the output can grow.
        self._seen, self._ranges = unreached | seen, {}
        for key, each in self._seen.items():
            margin = 1 + 2 / math.sqrt(each.rows) if key in seen else _MARGIN_IF_UNREACHED
            self._ranges[key] = float(each.low * margin), float(each.high * margin)

    @property
    def detects_anomalies(self) -> bool:
        return bool(self.outliers and self.outliers.detects_anomalies)

    def grown(self, growth: float) -> "Ranges":
        """Returns ranges with room for any outliers, up to so many times their peaks."""
        if not (self.outliers and growth):
            return self
        grown = copy.copy(self)
        grown._ranges = dict(self._ranges)
        for key, (below, above) in self.outliers.peaks.items():
            (low, high), seen = self._ranges.get(key, (0.0, 0.0)), self._seen.get(key, _Seen())
            spare = max(-seen.low, seen.high) * growth or math.inf
            least = min(low, max(below, seen.low - spare))
            most = max(high, min(above, seen.high + spare))
            grown._ranges[key] = least, most
        return grown

    def of(self, what: ScalarExpr | FlatArray) -> tuple[float, float]:
        key = what.buffer if isinstance(what, ArrayLoad) and what not in self._ranges else what
        return self._ranges.get(key.head if isinstance(key, FlatArray) else key, (0.0, 0.0))

    def of_pixels(self, what: ScalarExpr) -> tuple[float, float]:
        """Returns an image's range, with no margin: each row has shown many of its values."""
        seen = self._seen.get(what)
        return (seen.low, seen.high) if seen and seen.rows and not self.outliers else self.of(what)

    def peak(self, what: ScalarExpr | FlatArray) -> float:
        """Returns the greatest magnitude in a range, or zero if nothing is known."""
        return max(map(abs, self.of(what)))


class _Recorder(Interpreter):
    def __init__(self, functions: Functions) -> None:
        super().__init__(np.float64, functions=functions)
        self.seen: dict[object, _Seen] = {}
        self.unreached: dict[object, _Seen] = {}
        self.moments: dict[Dot, Moments] = {}
        self._counted: dict[object, int] = {}  # A loop sees each of a batch's rows many times.

    def record(self, key: object, values: Array) -> None:
        if not (count := int(self.active.sum())):
            finite = np.nan_to_num(values, posinf=0, neginf=0)
            self.unreached.setdefault(key, _Seen()).include(finite)
            return
        if count < self.rows and values.shape[-1] > 1:
            values = values[..., self.active]
        seen = self.seen.setdefault(key, _Seen())
        if not abs(values).max() < 1e60:
            name = getattr(key, "name", "a value")
            fault = "is not a number" if np.isnan(values).any() else "overflows"
            place = self.step.place if self.step else "the model"
            raise error_in(place, f"on the calibration rows, {name} {fault} in floating point")
        seen.include(values)
        seen.rows += max(0, count - self._counted.get(key, 0))
        self._counted[key] = max(count, self._counted.get(key, 0))

    def start(self, program: LoopProgram, inputs: Array) -> None:
        super().start(program, inputs)
        self._counted = {}
        for buffer in program.given:
            self.record(buffer, self.memory[buffer])

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        values = super().compute(expression, scope)
        if has_own_range(expression):
            self.record(expression, values)
        return values

    def contract(self, dot: Dot, left: Array, right: Array) -> Array:
        terms = tuple(x.count for x in dot.over)
        if dot.sides[1].is_constant and left.shape[: len(terms)] == terms and self.active.any():
            is_partial = left.shape[-1] > 1 and not self.active.all()
            samples = (left[..., self.active] if is_partial else left).reshape(math.prod(terms), -1)
            if dot not in self.moments:
                self.moments[dot] = Moments(len(samples))
            self.moments[dot].include(samples)
        return super().contract(dot, left, right)

    def store(self, step: ArrayStore) -> None:
        super().store(step)
        written = self.memory[step.buffer][self.locate(step.address, step.over)]
        self.record(step.buffer.head, written)

    def call(self, step: ExternalCall) -> None:
        super().call(step)
        self.record(step.result, self.memory[step.result])

    def assign(self, step: Assign) -> None:
        super().assign(step)
        if step.checked:
            wanted = np.broadcast_to(self.tabulate(step.checked, ()), self.rows)
            if (outside := wanted[self.active & (wanted != self.scalars[step.variable])]).size:
                tensor = step.variable.name.removesuffix("_at")
                raise error_in(step.place, f"the index {outside[0]} reaches outside {tensor}")


def calibrate(
    program: LoopProgram,
    inputs: Array,
    functions: Functions,
    declared: tuple[float, float] | None = None,
) -> tuple[Ranges, Array]:
    """Returns the ranges and the float model's outputs. It shrinks the program's masks first."""
    next(batches(program, inputs))  # This refuses a step that is too large for even one row.
    count = int(np.clip(_SAMPLE_ELEMENTS // (elements_per_row(program.steps) or 1), *_SAMPLE_ROWS))
    # It goes evenly from the quietest row to the loudest, since either end may need more bits.
    ranks = np.linspace(0, len(inputs) - 1, min(count, len(inputs))).round().astype(int)
    sample = inputs[np.argsort(inputs.std(axis=1), kind="stable")[ranks]]
    shrink_masks(program, sample, functions)
    recorder = _Recorder(functions)
    outputs = run(recorder, program, inputs)
    for table in program.buffers:
        if table.role == "constant" and table.values is not None:
            recorder.seen.setdefault(table, _Seen(rows=1 << 30)).include(table.values)
    ranges = Ranges(recorder.seen, recorder.unreached, recorder.moments)
    parts = split_rows(inputs, program.inputs).items()
    ranges.grids = {x: grid for x, rows in parts if (grid := grid_of(rows))}
    ranges.gains = gains_of(program, sample, spreads_of(program, outputs), functions)
    ranges.outliers = outlier_ranges(program, inputs, count, outputs, functions, declared)
    return ranges, outputs
