"""Scores a build on rows of data, against their answers and against the float model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.frontends.datasets import Classes, Dataset
from einsmith.ir.dtypes import Array
from einsmith.quantization.builds import Build, CalibratedBuild
from einsmith.quantization.host import Compiled
from einsmith.quantization.losses import loss_between
from einsmith.targets.micro.fixing import to_reals
from einsmith.targets.micro.values import Bounds
from einsmith.toolchain.compilers import find_compilers
from einsmith.toolchain.errors import C_REMEDY, BuildError

_MEASURES = ("float", "quantized", "agreement", "error", "float_rmse", "quantized_rmse")
_NOTABLE = 2  # per cent


def _as_classes(
    scored: Dataset, others: Sequence[Dataset], classes: Bounds, notes: list[str]
) -> Array:
    """Labels such as 1 to 10, or -1 and 1, are matched to classes that count from zero."""
    assert scored.answers is not None
    labels = scored.answers[:, 0]
    if not (is_whole := labels == np.rint(labels)).all():
        row = int(is_whole.argmin())
        raise ValueError(
            f"{scored.source}: row {row + 1} has the label {labels[row]:g}, which is not whole"
        )
    given = [x.answers[:, 0] for x in others if x.answers is not None]
    distinct, (low, high) = np.unique(np.concatenate([labels, *given])), classes
    span = f"the labels run from {distinct[0]:g} to {distinct[-1]:g}"
    if low <= distinct[0] and distinct[-1] <= high:
        return labels
    if len(distinct) == high - low + 1:
        notes.append(f"{span}, so they are scored in order as the classes {low} to {high}")
        return np.asarray(low + np.searchsorted(distinct, labels))
    if distinct[-1] - distinct[0] <= high - low:
        notes.append(f"{span}, so the least of them is scored as the class {low}")
        return np.asarray(labels - distinct[0] + low)
    notes.append(f"{span}, but the model's classes run from {low} to {high}")
    return labels


def _runner_of(
    build: Build, linked: Sequence[Path], notes: list[str]
) -> tuple[Callable[[Array], Array], str]:
    """What runs the build on this machine, and the report's name for that."""
    if not find_compilers():
        notes.append(f"there is no C compiler, so the C's Python twin was scored; {C_REMEDY}")
        return build.on_integers, "Python twin"
    try:
        return Compiled(build.name, build.files, build.program, linked), "compiled C"
    except BuildError as error:
        raise ValueError(f"cannot build the model for this machine: {error}") from None


def _input_notes(
    build: CalibratedBuild, scored: Dataset, expected: Array, loss: float
) -> list[str]:
    """Says so if most of the loss comes before the model's first step."""
    given, output = build.program.input, build.program.output
    rounded = to_reals(build.levels_of(scored.inputs), given)
    alone = loss_between(expected, build.model.in_floats(rounded), output.is_whole)
    if not alone > loss / 2:
        return []
    cause = f"its elements share one scale, in steps of {given.scale:.3g}"
    if (saturated := np.mean((abs(rounded - scored.inputs) > given.scale).any(axis=1))) > 0.1:
        cause = f"{saturated:.0%} of the rows leave the calibrated range, and saturate"
    return [f"converting the input alone loses {alone:.3g}%: {cause}"]


def accuracy_of(
    build: CalibratedBuild,
    linked: Sequence[Path],
    datasets: Sequence[Dataset],
    gives_scores: bool,
    classes: Classes | None,
    notes: list[str],
) -> dict[str, Any]:
    """On the last of the datasets."""
    run, measured_on = _runner_of(build, linked, notes)
    *others, scored = datasets
    output = build.program.output
    expected = build.model.in_floats(scored.inputs) if others else build.model.outputs
    if not (is_usable := (abs(expected) < 1e60).all(axis=1)).all():
        row = int(is_usable.argmin()) + 1
        raise ValueError(f"{scored.source}: on row {row}, the model overflows in floating point")
    found = to_reals(run(build.levels_of(scored.inputs)), output)
    if (loss := loss_between(expected, found, output.is_whole)) > _NOTABLE:
        notes += _input_notes(build, scored, expected, loss)
    facts: dict[str, Any] = {"data": "test" if others else "calibration", "rows": len(found)}
    facts |= dict.fromkeys(_MEASURES)
    if not output.is_whole:
        facts["error"] = loss_between(expected, found, is_label=False)
    answers = scored.answers
    are_labels = answers is not None and answers.shape[1] == 1 and output.size > 1
    if output.is_whole or gives_scores or are_labels:
        classes = classes or Classes(tuple(range(max(2, output.size))))
        labels = {
            key: outputs[:, 0] if output.is_whole else classes.chosen(outputs)
            for key, outputs in (("float", expected), ("quantized", found))
        }
        facts["agreement"] = 100 * float(np.mean(labels["float"] == labels["quantized"]))
        if answers is not None and answers.shape[1] == 1:
            span = output.bounds if output.is_whole else (min(classes.labels), max(classes.labels))
            right = _as_classes(scored, others, span, notes)
            facts |= {key: 100 * float(np.mean(x == right)) for key, x in labels.items()}
    elif answers is not None:
        for key, outputs in (("float_rmse", expected), ("quantized_rmse", found)):
            facts[key] = _rmse(outputs, answers)
    return facts | {"measured_on": measured_on}


def accuracy_by_answers(build: Build, scored: Dataset, notes: list[str]) -> dict[str, Any] | None:
    """Of a model that arrived quantised."""
    if scored.answers is None:
        notes.append(f"{scored.source} has no labels, and there is no float model to compare with")
        return None
    run, measured_on = _runner_of(build, [], notes)
    found = to_reals(run(build.levels_of(scored.inputs)), build.program.output)
    facts: dict[str, Any] = {"data": "test", "rows": len(found)}
    facts |= dict.fromkeys(_MEASURES)
    if scored.answers.shape == found.shape:
        facts["quantized_rmse"] = _rmse(found, scored.answers)
    else:
        right = _as_classes(scored, [], (0, found.shape[1] - 1), notes)
        facts["quantized"] = 100 * float(np.mean(found.argmax(axis=1) == right))
    return facts | {"measured_on": measured_on}


def _rmse(outputs: Array, answers: Array) -> float:
    return float(np.sqrt(np.mean((outputs - answers) ** 2)))


def accuracy_lost(facts: dict[str, Any]) -> float:
    """In points, or for outputs that are not labels, in per cent."""
    if facts["error"] is not None:
        return float(facts["error"])
    return float(
        100 - facts["agreement"] if facts["float"] is None else facts["float"] - facts["quantized"]
    )
