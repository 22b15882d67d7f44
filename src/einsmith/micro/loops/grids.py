"""Finds inputs with at most 256 evenly spaced values, such as pixels, which need lose nothing."""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.values import FlatArray

_STEPS = 255
_OFF_GRID = 0.02  # This share of a step allows for data that was saved with few digits.
_FIRST_LOOK = 4096  # So many values rule most data out.


class InputGrid(NamedTuple):
    """Every value is `step` times a whole number from `low` to `high`."""

    step: float
    low: int
    high: int

    def align(self, buffer: FlatArray) -> None:
        """Moves an 8-bit format to the nearest one that holds each of those values exactly."""
        (least, most), parts = buffer.bounds, max(1, int(self.step / buffer.scale + 1e-6))
        buffer.scale = self.step / parts
        buffer.zero_point = min(
            max(buffer.zero_point, least - self.low * parts), most - self.high * parts
        )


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
