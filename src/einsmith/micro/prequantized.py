"""Builds a model that arrives quantised, and reports on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from einsmith.micro.accuracy import accuracy_by_answers
from einsmith.micro.builds import Build
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.printing.package import check_fits
from einsmith.micro.program.values import total_size
from einsmith.micro.report import report_on
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import read_dataset
from einsmith.models.tflite.reader import read_tflite


def compile_tflite(
    path: Path, options: CodeOptions, test: Any, labels: Sequence[str], limits: BuildLimits
) -> tuple[Build, dict[str, Any]]:
    notes: list[str] = []
    build = Build(schedule(read_tflite(path, notes), options.chip, notes), options)
    check_fits(build.unit)
    inputs, outputs = map(total_size, (build.program.inputs, build.program.outputs))
    wanted = DataRequirements(inputs, outputs, labels=labels, predict=build.on_reals)
    scored = None if test is None else read_dataset(test, "test", wanted, notes)
    if problem := limits.broken_by(build):
        raise ValueError(problem)
    accuracy = scored and accuracy_by_answers(build, scored, notes)
    return build, report_on(build, 8, accuracy, [], notes)
