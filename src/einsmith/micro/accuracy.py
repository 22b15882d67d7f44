"""Scores a build on rows of data, against their answers and against the float model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.baseline import Baseline, Loss
from einsmith.micro.builds import Build, CalibratedBuild
from einsmith.micro.host import HostModel
from einsmith.micro.program.values import Bounds
from einsmith.models.data.datasets import Dataset
from einsmith.toolchain.compilers import find_compilers
from einsmith.toolchain.errors import C_REMEDY, BuildError

_MEASURES = (
    *("float", "quantized", "agreement"),
    *("error", "error_against", "worst_output", "float_rmse", "quantized_rmse"),
)
_NOTABLE = 2  # This is in per cent.
_ROWS_COMPARED = 16


def _as_classes(
    scored: Dataset, others: Sequence[Dataset], classes: Bounds, notes: list[str]
) -> Array:
    """Matches labels such as 1 to 10, or -1 and 1, to classes that count from zero."""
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
    """Returns what runs the build on this machine, and the report's name for that."""
    if not find_compilers():
        notes.append(f"there is no C compiler, so the NumPy reference was scored; {C_REMEDY}")
        return build.on_integers, "NumPy reference"
    try:
        return HostModel(build.unit, build.files, linked), "compiled C"
    except BuildError as error:
        raise ValueError(f"cannot build the model for this machine: {error}") from None


def _input_notes(build: CalibratedBuild, baseline: Baseline, loss: Loss) -> list[str]:
    """Returns a note if most of the loss comes before the model's first step."""
    given, rows = max(build.program.inputs, key=lambda x: x.scale), baseline.rows
    rounded = build.rounded(rows)
    alone = baseline.loss(build.model.in_floats(rounded)).figure
    saturated = np.mean((abs(rounded - rows) > given.scale).any(axis=1))
    if not alone > loss.figure / 2:
        return []
    cause = f"its elements share one scale, in steps of {given.scale:.3g}"
    if saturated > 0.1:
        cause = f"{saturated:.0%} of the rows leave the calibrated range, and saturate"
    return [f"converting the input alone loses {alone:.3g}%: {cause}"]


def accuracy_of(
    build: Build,
    linked: Sequence[Path],
    datasets: Sequence[Dataset],
    baseline: Baseline,
    notes: list[str],
) -> tuple[dict[str, Any], Loss]:
    """Scores the last of the datasets, whose baseline this is."""
    run, measured_on = _runner_of(build, linked, notes)
    *others, scored = datasets
    output, answers = max(build.program.outputs, key=lambda x: x.is_whole), scored.answers
    # The reference implementation chose the widths, so the limit holds only if the C agrees.
    if not linked:
        inputs = build.levels_of(datasets[0].inputs[:_ROWS_COMPARED])
        if not np.array_equal(run(inputs), build.on_integers(inputs)):
            raise ValueError(
                "the compiled C differs from its NumPy reference, which is a fault in einsmith or "
                "in this machine's C compiler"
            )
    found = build.reals_of(run(build.levels_of(scored.inputs)))
    if (loss := baseline.loss(found)).figure > _NOTABLE and isinstance(build, CalibratedBuild):
        notes += _input_notes(build, baseline, loss)
    facts: dict[str, Any] = {"data": "test" if others else "calibration", "rows": len(found)}
    facts |= dict.fromkeys(_MEASURES) | {"error": loss.error, "worst_output": loss.output}
    facts["error_against"] = None if loss.error is None else loss.against
    results = {"float": baseline.outputs, "quantized": found}
    if loss.labels is not None:
        facts["agreement"] = 100 - loss.labels
        if answers is not None and answers.shape[1] == 1:
            labels = baseline.classes.labels if baseline.classes else output.bounds
            right = _as_classes(scored, others, (min(labels), max(labels)), notes)
            for key, outputs in results.items():
                facts[key] = 100 * float(np.mean(baseline.labels_in(outputs) == right))
    elif answers is not None:
        facts |= {f"{key}_rmse": _rmse(outputs, answers) for key, outputs in results.items()}
    return facts | {"measured_on": measured_on}, loss


def accuracy_by_answers(build: Build, scored: Dataset, notes: list[str]) -> dict[str, Any] | None:
    """Scores a model that arrived quantised against the data's own answers."""
    if scored.answers is None:
        notes.append(f"{scored.source} has no labels, and there is no float model to compare with")
        return None
    run, measured_on = _runner_of(build, [], notes)
    levels, answers, ports = build.levels_of(scored.inputs), scored.answers, build.unit.outputs
    are_labels = answers.shape[1] != sum(x.size for x in ports.values())
    classes = next(iter(ports.values())).size
    right = _as_classes(scored, [], (0, classes - 1), notes) if are_labels else answers

    def score(outputs: Array) -> float:
        found = build.reals_of(outputs)
        if are_labels:
            return 100 * float(np.mean(found[:, :classes].argmax(axis=1) == right))
        return _rmse(found, answers)

    if are_labels and len(ports) > 1:
        notes.append("the labels were compared with output0")
    if build.unit.state:
        apart = score(np.vstack([run(x[None]) for x in levels]))
        figure = f"the accuracy is {apart:.2f}%" if are_labels else f"the RMS error is {apart:.4g}"
        notes.append(f"the rows ran as one sequence; with a reset before each, {figure}")
    facts: dict[str, Any] = {"data": "test", "rows": len(levels)} | dict.fromkeys(_MEASURES)
    facts["quantized" if are_labels else "quantized_rmse"] = score(run(levels))
    return facts | {"measured_on": measured_on}


def _rmse(outputs: Array, answers: Array) -> float:
    return float(np.sqrt(np.mean((outputs - answers) ** 2)))
