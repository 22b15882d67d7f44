"""Holds what the model should give on some rows, and measures a build's loss against that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import split_rows
from einsmith.micro.scales.spreads import ENOUGH_ROWS, spreads_of, varies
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


def labels_in(outputs: Array, program: LoopProgram, classes: Classes | None) -> Array | None:
    """Returns the first output that is a label, or else the label of the first one's scores."""
    parts = split_rows(outputs, program.outputs)
    if label := next((x for x in parts if x.is_whole), None):
        return parts[label][:, 0]
    return classes.chosen(parts[program.outputs[0]]) if classes else None


class Baseline(NamedTuple):
    rows: Array  # Each ends in the float model's state before it, if there is one.
    outputs: Array
    program: LoopProgram
    spreads: Array | None  # It is None if there are only labels, and infinite for any label.
    classes: Classes | None = None  # If the first output holds scores, this gives their label.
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
        if program.gives_labels:
            return Baseline(data.inputs, outputs, program, None)
        scores = program.outputs[0].size
        if not classes and data.answers is not None and data.answers.shape[1] < scores:
            classes = Classes(tuple(range(scores)))
        seen = outputs
        if calibration and len(outputs) < ENOUGH_ROWS:
            seen = np.vstack([calibration.outputs, outputs])
        against = "spread" if varies(seen) else "size"
        return Baseline(data.inputs, outputs, program, spreads_of(program, seen), classes, against)

    def sample(self, most_rows: int) -> Baseline:
        step = 1 if self.program.state else ceil_div(len(self.rows), most_rows)
        kept = slice(0, step * most_rows, step)
        return self._replace(rows=self.rows[kept], outputs=self.outputs[kept])

    def labels_in(self, outputs: Array) -> Array | None:
        return labels_in(outputs, self.program, self.classes)

    def row_losses(self, found: Array) -> Array:
        """Returns a figure for each row, by which the rows can be ranked."""
        if self.spreads is None:
            return np.asarray((found != self.outputs).any(axis=1), float)
        return np.asarray((abs(found - self.outputs) / self.spreads).max(axis=1))

    def loss(self, found: Array) -> Loss:
        share, outputs = None, self.program.outputs
        if (labels := self.labels_in(found)) is not None:
            are_whole = np.repeat([x.is_whole for x in outputs], [x.size for x in outputs])
            differing = (found != self.outputs)[:, are_whole].any(axis=1)
            share = 100 * float(np.mean(differing | (labels != self.labels_in(self.outputs))))
        if self.spreads is None:
            return Loss(share, None)
        errors = np.sqrt(np.mean((found - self.outputs) ** 2, axis=0)) / self.spreads
        return Loss(share, 100 * float(errors.max()), int(errors.argmax()), self.against)
