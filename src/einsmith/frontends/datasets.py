"""Rows of data for a model: its inputs, perhaps after the answers that are expected."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontends.tables import Table, as_numbers, read_table
from einsmith.ir.dtypes import Array

_LABEL_NAMES = ("label", "labels", "class", "target", "y")
_NUMBERING_NAMES = ("id", "index", "row", "sample")


class Dataset(NamedTuple):
    source: str
    inputs: Array  # (rows, features)
    answers: "Array | None"  # (rows, 1) for labels, or (rows, outputs)


class Classes(NamedTuple):
    """How a classifier gets from its scores to its label."""

    labels: tuple[int, ...]  # one for each score, or two for a lone score
    sign: int = 1  # -1 if the least score wins
    names: tuple[str, ...] = ()  # of the labels 0, 1 and so on, where the model's own are text

    def chosen(self, scores: Array) -> Array:
        ranked = self.sign * scores
        positions = ranked.argmax(axis=1) if ranked.shape[1] > 1 else (ranked[:, 0] > 0).astype(int)
        return np.asarray(np.take(self.labels, positions))


def read_dataset(
    given: Any, role: str, features: int, outputs: int, classes: Sequence[str] = ()
) -> Dataset:
    """From a file, an array, or a pair of inputs and answers, which may name `classes`."""
    source = str(given) if isinstance(given, str | os.PathLike) else role
    if isinstance(given, str | os.PathLike):
        table = read_table(Path(given), classes)
    elif isinstance(given, tuple) and len(given) == 2:
        inputs, answers = as_numbers(given[0], role), _answers(given[1], role, classes)
        inputs = _as_rows(inputs, role)
        if inputs.shape[1] != features or answers.shape[:1] != inputs.shape[:1]:
            shapes = f"{inputs.shape} and {answers.shape}"
            raise ValueError(
                f"{role} must pair rows of {features} inputs with labels, not {shapes}"
            )
        table = Table(np.hstack([answers.reshape(len(inputs), -1), inputs]))
    else:
        table = Table(_as_rows(as_numbers(given, role), role))
    values, names = table.values, [name.lower() for name in table.header]
    leading = values.shape[1] - features
    if leading not in (0, 1, outputs):
        wanted = f"{features} inputs, or a label and then those"
        raise ValueError(f"{source} has {values.shape[1]} columns, but the model takes {wanted}")
    if (column := table.class_column) is not None:
        if leading != 1:
            raise ValueError(
                f"{source} has a label and {values.shape[1] - 1} inputs, not {features}"
            )
        return Dataset(source, np.delete(values, column, axis=1), values[:, [column]])
    named = _label_columns(names, features)
    if named and len(names) > values.shape[1]:
        raise ValueError(f"{source} has no numbers in its column {table.header[-1]!r:.80}")
    if leading == 1 and len(named) == 1:
        return Dataset(source, np.delete(values, named, axis=1), values[:, named])
    if leading == 1 and named:
        both = " and ".join(table.header[at] for at in named[:2])
        raise ValueError(f"{source} has the columns {both}; rename the one that is not the label")
    if leading == 1 and names and names[0] in _NUMBERING_NAMES:
        return Dataset(source, values[:, 1:], None)
    if not leading and any(names[at] != "y" for at in named):
        raise ValueError(f"{source} has a label and {features - 1} inputs, not {features}")
    return Dataset(source, values[:, leading:], values[:, :leading] if leading else None)


def _answers(given: Any, role: str, classes: Sequence[str]) -> Array:
    if not classes or np.asarray(given).dtype.kind not in "OU":
        return as_numbers(given, role)
    positions = {name: position for position, name in enumerate(classes)}
    try:
        return np.array([positions[str(x)] for x in np.ravel(given)], float)
    except KeyError as error:
        raise ValueError(f"{role}: {error!s:.40} is not one of the model's classes") from None


def _label_columns(names: list[str], features: int) -> list[int]:
    """A `y` is an axis if the label has another name, or if `x` is one of several inputs."""
    named = [at for at, name in enumerate(names) if name in _LABEL_NAMES]
    certain = [at for at in named if names[at] != "y"]
    return certain if certain or (features > 1 and "x" in names) else named


def _as_rows(values: Array, role: str) -> Array:
    if not values.size:
        raise ValueError(f"{role} holds no rows")
    values = np.atleast_2d(values)
    return values.reshape(len(values), -1)
