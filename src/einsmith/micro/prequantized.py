"""Builds a model that arrives quantised, and reports on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.accuracy import accuracy_by_answers
from einsmith.micro.builds import Build
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.reference import Memory, run_layers, split_rows
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.printing.layers import LayerUnit, layers_source
from einsmith.micro.printing.package import check_fits
from einsmith.micro.report import report_on
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import read_dataset
from einsmith.models.graph import Graph
from einsmith.models.tflite.functions import nearest
from einsmith.models.tflite.reader import read_tflite


class LayerBuild(Build):
    def __init__(self, graph: Graph, options: CodeOptions, notes: list[str]) -> None:
        self._graph, self._unit = graph, LayerUnit(schedule(graph, options.chip, notes), options)
        self.program = self._unit.program

    @property
    def unit(self) -> LayerUnit:
        return self._unit

    def levels_of(self, rows: Array) -> Array:
        """Quantises real inputs, rounding as TFLite's QUANTIZE does."""
        ports, levels = self.unit.inputs.values(), []
        for reals, port in zip(split_rows(rows, [x.size for x in ports]), ports, strict=True):
            with np.errstate(over="ignore"):
                steps = nearest(reals.astype(np.float32) / np.float32(port.scale))
            levels.append(np.clip(steps + port.zero_point, *port.bounds))
        return np.hstack(levels)

    def on_integers(self, inputs: Array, memory: Memory | None = None) -> Array:
        return run_layers(self._graph, inputs, memory)

    def known_input(self) -> Array:
        """Returns a fixed scramble of each input's values, since there may be no data."""
        ports = self.unit.inputs.values()
        lows, highs = np.repeat([x.bounds for x in ports], [x.size for x in ports], axis=0).T
        fractions = np.arange(1, 1 + len(lows)) * 40_503 % 65_536
        return np.asarray(lows + (fractions * (highs - lows + 1) >> 16))[None]

    def _source(self) -> str:
        return layers_source(self.unit)


def compile_tflite(
    path: Path, options: CodeOptions, test: Any, labels: Sequence[str], limits: BuildLimits
) -> tuple[Build, dict[str, Any]]:
    notes: list[str] = []
    build = LayerBuild(read_tflite(path, notes), options, notes)
    check_fits(build.unit)
    ends = build.unit.inputs, build.unit.outputs
    inputs, outputs = (sum(x.size for x in ports.values()) for ports in ends)
    wanted = DataRequirements(inputs, outputs, labels=labels, predict=build.on_reals)
    scored = None if test is None else read_dataset(test, "test", wanted, notes)
    if problem := limits.broken_by(build):
        raise ValueError(problem)
    accuracy = scored and accuracy_by_answers(build, scored, notes)
    return build, report_on(build, 8, accuracy, [], notes)
