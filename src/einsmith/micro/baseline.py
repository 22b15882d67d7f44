"""Holds what the model should give on some rows, and measures a build's loss against that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.micro.loops.spreads import ENOUGH_ROWS, spreads_of, varies
from einsmith.micro.loops.steps import LoopProgram
from einsmith.models.data.datasets import Classes, Dataset


class Loss(NamedTuple):
    """A build's loss. Its figures are in per cent, and None where they do not apply."""

    labels: float | None  # This share of the labels differs.
    error: float | None  # This is the worst output's RMS error, over its spread.
    output: int | None = None  # This says which output that is.
    against: str = "spread"  # It is "size" if no output varies.

    @property
    def figure(self) -> float:
        """Returns the figure that `--max-loss` limits."""
        return self.error if self.error is not None else self.labels or 0.0

    def __str__(self) -> str:
        parts = [f"{self.labels:.3g}% of the labels differ"] if self.labels is not None else []
        if self.error is not None:
            parts.append(f"output {self.output} is off by {self.error:.3g}% of its {self.against}")
        return ", and ".join(parts)


class Baseline(NamedTuple):
    rows: Array
    outputs: Array
    spreads: Array | None  # It is None for labels.
    classes: Classes | None = None  # If real outputs are scores, this gives their label.
    against: str = "spread"  # This says what `spreads` holds.

    @staticmethod
    def of(
        program: LoopProgram,
        data: Dataset,
        outputs: Array,
        classes: Classes | None,
        calibration: Baseline | None = None,
    ) -> Baseline:
        """Builds a baseline. Real outputs are scores if `classes` or the data's labels say so."""
        if not (is_usable := (abs(outputs) < 1e60).all(axis=1)).all():
            row = int(is_usable.argmin()) + 1
            raise ValueError(f"{data.source}: on row {row}, the model overflows in floating point")
        if program.output.is_whole:
            return Baseline(data.inputs, outputs, None)
        if not classes and data.answers is not None and data.answers.shape[1] < outputs.shape[1]:
            classes = Classes(tuple(range(outputs.shape[1])))
        seen = outputs
        if calibration and len(outputs) < ENOUGH_ROWS:
            seen = np.vstack([calibration.outputs, outputs])
        against = "spread" if varies(seen) else "size"
        return Baseline(data.inputs, outputs, spreads_of(program, seen), classes, against)

    def sample(self, most_rows: int) -> Baseline:
        step = ceil_div(len(self.rows), most_rows)
        return self._replace(rows=self.rows[::step], outputs=self.outputs[::step])

    def labels_in(self, outputs: Array) -> Array | None:
        if self.spreads is None:
            return outputs[:, 0]
        return self.classes.chosen(outputs) if self.classes else None

    def row_losses(self, found: Array) -> Array:
        """Returns a figure for each row, by which the rows can be ranked."""
        if self.spreads is None:
            return np.asarray(found[:, 0] != self.outputs[:, 0], float)
        return np.asarray((abs(found - self.outputs) / self.spreads).max(axis=1))

    def loss(self, found: Array) -> Loss:
        labels = self.labels_in(found)
        differing = None if labels is None else labels != self.labels_in(self.outputs)
        share = None if differing is None else 100 * float(np.mean(differing))
        if self.spreads is None:
            return Loss(share, None)
        errors = np.sqrt(np.mean((found - self.outputs) ** 2, axis=0)) / self.spreads
        return Loss(share, 100 * float(errors.max()), int(errors.argmax()), self.against)
