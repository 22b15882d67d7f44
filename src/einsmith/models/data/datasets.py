"""Reads rows of data for a model: its inputs, perhaps with the answers that are expected."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.data.columns import ColumnChoice, ColumnChooser, DataRequirements, check_order
from einsmith.models.data.tables import Table, as_numbers, frame_table, read_table

_NAMES_SHOWN = 40


class Dataset(NamedTuple):
    source: str
    inputs: Array  # The shape is (rows, features).
    answers: "Array | None"  # The shape is (rows, 1) for labels, or (rows, outputs).
    columns: ColumnChoice


class Classes(NamedTuple):
    """How a classifier gets from its scores to its label."""

    labels: tuple[int, ...]  # There is one for each score, or two for a lone score.
    sign: int = 1  # It is -1 if the least score wins.
    names: tuple[str, ...] = ()  # Where the model's labels are text, these name 0, 1 and so on.

    @property
    def notes(self) -> list[str]:
        """Returns a note on which number stands for which name, if the labels are text."""
        shown = [f"{at} for {x!r:.80}" for at, x in enumerate(self.names[:_NAMES_SHOWN])]
        more = ", and so on" * (len(self.names) > _NAMES_SHOWN)
        return [f"the labels are text, so the output is {', '.join(shown)}{more}"] if shown else []

    def chosen(self, scores: Array) -> Array:
        ranked = self.sign * scores
        positions = ranked.argmax(axis=1) if ranked.shape[1] > 1 else (ranked[:, 0] > 0).astype(int)
        return np.asarray(np.take(self.labels, positions))


def read_dataset(
    given: Any, role: str, wanted: DataRequirements, notes: list[str], like: Dataset | None = None
) -> Dataset:
    """Reads a file, an array, a data frame, or a pair of inputs and answers.

    Columns that have names are put in the order of those of `like`.
    """
    source, earlier, answers = role, like and like.columns, None
    if isinstance(given, str | os.PathLike):
        source = str(given)
        table = read_table(Path(given), wanted.class_names, True, wanted.allows_missing)
    elif isinstance(given, tuple) and len(given) == 2:
        table = _as_table(given[0], role, (), wanted.allows_missing)
        answers = _answers(given[1], role, wanted.class_names)
        rows, features = table.values.shape
        fits = answers.shape[:1] == (rows,) and answers.size in (rows, rows * wanted.outputs)
        if features != wanted.features or not fits:
            shapes = f"{table.values.shape} and {answers.shape}"
            raise ValueError(
                f"{role} must pair rows of {wanted.features} inputs with labels, not {shapes}"
            )
        answers = answers.reshape(rows, -1)
    else:
        table = _as_table(given, role, wanted.class_names, wanted.allows_missing)
    chooser = ColumnChooser(table, source, wanted, earlier, notes)
    columns = chooser.columns() if answers is None else chooser.inputs_alone()
    if earlier:
        check_order(columns, earlier, source, notes)
    if columns.answers:
        answers = table.values[:, columns.answers]
        if (is_missing := np.isnan(answers).any(axis=1)).any():
            raise ValueError(f"{source}: row {is_missing.argmax() + 1} has no label")
    return Dataset(source, table.values.take(columns.inputs, axis=1), answers, columns)


def _answers(given: Any, role: str, classes: Sequence[str]) -> Array:
    if not classes or np.asarray(given).dtype.kind not in "OU":
        return as_numbers(given, role)
    positions = {name: position for position, name in enumerate(classes)}
    try:
        return np.array([positions[str(x)] for x in np.ravel(given)], float)
    except KeyError as error:
        raise ValueError(f"{role}: {error!s:.40} is not one of the model's classes") from None


def _as_table(given: Any, role: str, classes: Sequence[str], allows_missing: bool) -> Table:
    if hasattr(given, "columns") and len(given) and len(given.columns):
        return frame_table(given, role, classes, allows_missing)
    values = np.atleast_2d(as_numbers(given, role, allows_missing))
    if not values.size:
        raise ValueError(f"{role} holds no rows")
    return Table(values.reshape(len(values), -1))
