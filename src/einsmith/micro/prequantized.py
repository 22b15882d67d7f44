"""Builds a model that arrives quantised, and reports on it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.accuracy import accuracy_by_answers
from einsmith.micro.builds import Build
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.printing.package import check_fits
from einsmith.micro.program.values import FlatArray, total_size
from einsmith.micro.report import report_on
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import read_dataset
from einsmith.models.graph import Graph
from einsmith.models.tflite.reader import is_tflite


class _OnnxBuild(Build):
    def _rounded(self, reals: Array, port: FlatArray) -> Array:
        """Rounds as QuantizeLinear does: in single precision, with halves to even."""
        with np.errstate(over="ignore"):
            steps = np.rint(reals.astype(np.float32) / np.float32(port.scale))
        return np.asarray(np.clip(steps + port.zero_point, *port.bounds), np.int64)


def compile_prequantized(
    path: Path,
    graph: Graph,
    options: CodeOptions,
    test: Any,
    labels: Sequence[str],
    limits: BuildLimits,
    notes: list[str],
) -> tuple[Build, dict[str, Any]]:
    kind = Build if is_tflite(path) else _OnnxBuild
    build = kind(schedule(graph, options.chip, notes), options)
    if limits._replace(ram=None).broken_by(build):  # Kernels take more flash than plain loops.
        chip = replace(options.chip, kernels="plain")
        plain = kind(schedule(graph, chip, []), options._replace(chip=chip, saves_flash=True))
        if plain.flash.bytes < build.flash.bytes:
            build = plain
            notes.append("to save flash, the layers run in slower plain loops")
    check_fits(build.unit)
    inputs, outputs = map(total_size, (build.program.inputs, build.program.outputs))
    wanted = DataRequirements(inputs, outputs, labels=labels, predict=build.on_reals)
    scored = None if test is None else read_dataset(test, "test", wanted, notes)
    if problem := limits.broken_by(build):
        raise ValueError(problem)
    accuracy = scored and accuracy_by_answers(build, scored, notes)
    # Indices and conversions at the ends may have other types than the rest.
    types = [y.dtype for x in graph.nodes for y in x.outputs]
    is_wide = types.count(np.dtype(np.int16)) > types.count(np.dtype(np.int8))
    return build, report_on(build, 16 if is_wide else 8, accuracy, [], notes)
