"""Builds a model that arrives quantised, and reports on it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.accuracy import accuracy_by_answers
from einsmith.micro.builds import Build
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.printing.package import check_fits
from einsmith.micro.program.lowering import work_of
from einsmith.micro.program.values import FlatArray, total_size
from einsmith.micro.report import report_on
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import read_dataset
from einsmith.models.graph import Graph
from einsmith.models.graph.integer import Int8Convolution
from einsmith.models.tflite.functions import nearest
from einsmith.models.tflite.reader import is_tflite


class _TfliteBuild(Build):
    """Rounds inputs as QUANTIZE does: in single precision, with halves away from zero."""

    def _whole(self, steps: Array) -> Array:
        return nearest(steps)

    def _rounded(self, reals: Array, port: FlatArray) -> Array:
        with np.errstate(over="ignore"):
            steps = self._whole(reals.astype(np.float32) / np.float32(port.scale))
        return np.asarray(np.clip(steps + port.zero_point, *port.bounds), np.int64)


class _OnnxBuild(_TfliteBuild):
    """Rounds inputs as QuantizeLinear does, with halves to even."""

    def _whole(self, steps: Array) -> Array:
        return np.asarray(np.rint(steps))


def _in_less_flash(fast: Build, graph: Graph, limits: BuildLimits, notes: list[str]) -> Build:
    """Gives plain loops, which are smaller than kernels, to the layers with the least work."""
    options = fast.options._replace(saves_flash=True)
    chip = replace(options.chip, kernels="plain")
    least = type(fast)(schedule(graph, chip, []), options._replace(chip=chip))
    if limits.broken_by(least):
        return min(fast, least, key=lambda x: x.flash.bytes)
    calls = (x for x in fast.program.kernel_calls if x.kernel.template != "convolution")
    layers = [x.node for x in calls if isinstance(x.node.operator, Int8Convolution)]
    layers.sort(key=work_of)

    @cache
    def built(count: int) -> Build:
        return type(fast)(schedule(graph, options.chip, [], {*layers[:count]}), options)

    count = bisect_left(range(len(layers)), True, key=lambda x: not limits.broken_by(built(x)))
    if count:
        notes.append(f"to save flash, slower plain loops run {count} of {len(layers)} layers")
    return built(count) if count < len(layers) else least


def compile_prequantized(
    path: Path,
    graph: Graph,
    options: CodeOptions,
    test: Any,
    labels: Sequence[str],
    limits: BuildLimits,
    notes: list[str],
) -> tuple[Build, dict[str, Any]]:
    kind = _TfliteBuild if is_tflite(path) else _OnnxBuild
    build: Build = kind(schedule(graph, options.chip, notes), options)
    if limits._replace(ram=None).broken_by(build):
        build = _in_less_flash(build, graph, limits, notes)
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
