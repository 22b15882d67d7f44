"""Builds a float model: reads it and its data, calibrates it, chooses widths, and reports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.accuracy import accuracy_of
from einsmith.micro.baseline import Baseline, Loss, labels_in
from einsmith.micro.builds import Build, Calibrated, CalibratedBuild
from einsmith.micro.chips import CodeOptions
from einsmith.micro.host import linked_functions, stand_ins
from einsmith.micro.losses import losses_of
from einsmith.micro.peaks import from_the_peak, scores_of
from einsmith.micro.printing.package import check_fits
from einsmith.micro.program.evaluate import Functions, in_floats, with_state
from einsmith.micro.program.lowering import lower
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import total_size
from einsmith.micro.report import report_on, widths_text
from einsmith.micro.scales.quantization import adjustable
from einsmith.micro.widths import BuildLimits, WidthSearch
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import Classes, Dataset, read_dataset
from einsmith.models.graph import Graph
from einsmith.models.onnx import read_runnable_onnx
from einsmith.models.onnx.ends import WantedEnds
from einsmith.models.seedot.files import read_seedot
from einsmith.models.tflite.reader import is_tflite

if TYPE_CHECKING:
    from einsmith.micro.checking import FileCheck

_DEFAULT_MIXED_LOSS = 0.5  # This is in per cent.


@dataclass
class FloatModel:
    graph: Graph
    program: LoopProgram
    classes: Classes | None  # It is set if the model as written ends in a label.
    check: "FileCheck | None"  # Only an ONNX file has one.
    linked: Sequence[Path]
    functions: Functions
    notes: list[str]

    @property
    def missing(self) -> list[str]:
        """Returns the functions that the model calls, and that no linked file defines."""
        return sorted({call.function for call in self.program.calls} - set(self.functions))

    def datasets(self, calibrate: Any, test: Any, labels: Sequence[str]) -> list[Dataset]:
        program, classes = self.program, self.classes
        count = len(classes.labels) if classes else _count_labels(program)

        def predict(rows: Array) -> Array:
            outputs = in_floats(program, with_state(program, rows), self.functions)
            labels = labels_in(outputs, program, classes)
            return outputs if labels is None else labels[:, None]

        names = classes.names if classes else ()
        sizes = total_size(program.inputs), total_size(program.outputs)
        wanted = DataRequirements(*sizes, count, names, labels, predict)
        try:
            first = read_dataset(calibrate, "calibrate", wanted, self.notes)
        except ValueError as error:
            if len(program.given) == 1:
                raise
            listed = ", ".join(f"{x.name!r:.80} ({x.size:,})" for x in program.inputs)
            hints = [f"a row holds {listed}", *self.notes]
            raise ValueError("; ".join([str(error), *hints])) from None
        others = [] if test is None else [read_dataset(test, "test", wanted, self.notes, first)]
        return [x._replace(inputs=with_state(program, x.inputs)) for x in (first, *others)]

    def baseline(self, model: Calibrated, data: Dataset, first: Baseline | None) -> Baseline:
        """Returns the data's baseline. `first` is the calibration rows', unless these are they."""
        outputs = model.in_floats(data.inputs) if first else model.outputs
        if self.check and np.isfinite(outputs).all():
            outputs = self.check.outputs(model.program, data.inputs, outputs)
        return Baseline.of(model.program, data, outputs, self.classes, first)


def _count_labels(program: LoopProgram) -> int:
    labels = (x.value for x in program.stores if x.buffer.is_whole and x.buffer.role == "output")
    return next((max(2, x.bounds[1] - x.bounds[0] + 1) for x in labels), 0)


def read_model(
    path: Path, scores: bool, clip_tanh: bool, linked: Sequence[Path], ends: WantedEnds
) -> FloatModel:
    notes: list[str] = []
    output_names: list[str] = []
    if path.suffix.lower() != ".onnx" and not is_tflite(path):
        if ends.state:
            raise ValueError("a SeeDot program has one input, so it takes no --state")
        graph, classes, check = read_seedot(path, clip_tanh), None, None
    elif clip_tanh or linked:
        raise ValueError(f"{'--clip-tanh' if clip_tanh else '--link'} is for SeeDot programs")
    else:
        runnable = read_runnable_onnx(path, scores, notes, ends)
        from einsmith.micro.checking import FileCheck  # It imports onnx, which is optional.

        graph, classes, check = runnable.graph, runnable.classes, FileCheck(runnable, notes)
        output_names = runnable.output_names
    if scores and graph.outputs[0].is_integer:
        if not (ranked := scores_of(graph)):
            raise ValueError(
                "the model has no scores to give: its label is not that of an argmax or a sgn"
            )
        graph = replace(graph, outputs=(ranked,))
        classes = classes or Classes(tuple(range(max(2, graph.outputs[0].size))))
    program = lower(graph)
    if len(graph.inputs + graph.outputs) > 2:
        names = [*(x.name for x in graph.inputs), *output_names]
        for port, name in zip(program.inputs + program.outputs, names, strict=True):
            port.name = name
    functions = linked_functions(program, linked)
    model = FloatModel(graph, program, classes, check, linked, functions, notes)
    notes += [
        f"{x} was taken to stay within the size of its arguments; give its C with --link"
        for x in model.missing
    ]
    return model


def _widening_notes(build: CalibratedBuild, bits: int, excess: Loss | None) -> list[str]:
    wider = [(x.name, build.widths[x]) for x in build.quantization.sized if build.widths[x] > bits]
    if not wider:
        return []
    reason = f"at {bits} bits {excess}" if excess else f"{bits} bits would lose too much there"
    return [f"widened to {widths_text(wider)}, since {reason}"]


def compile_calibrated(
    source: FloatModel,
    datasets: Sequence[Dataset],
    bits: int | str,
    options: CodeOptions,
    limits: BuildLimits,
) -> tuple[Build, dict[str, Any]]:
    graph, program, notes, rows = source.graph, source.program, source.notes, datasets[0].inputs
    if not program.calls and (lifted := from_the_peak(graph, rows)):
        graph, program = lifted, lower(lifted)
    model = Calibrated(graph, program, rows, source.functions or stand_ins(program))
    if source.missing:  # Widths are judged with each function returning its first argument.
        model.functions = {}
        model.outputs = model.in_floats(rows)
    baseline = source.baseline(model, datasets[0], None)
    scored = source.baseline(model, datasets[1], baseline) if datasets[1:] else baseline
    if bits == "mixed" and limits.loss is None:
        limits = limits._replace(loss=_DEFAULT_MIXED_LOSS)
    if source.check and (fault := source.check.fault):
        if excess := limits.excess_in(baseline.loss(model.outputs)):
            raise ValueError(f"{limits.name_for(excess)} cannot be met: {excess}, since {fault}")
        notes.append(fault)

    least = 8 if bits == "mixed" else int(bits)
    widths = dict.fromkeys(adjustable(model.program), least)
    search = WidthSearch(model, baseline, limits, options)
    setting = "with every tensor at 8 bits" if bits == "mixed" else f"at {least} bits"
    build, excess = search.run(widths, setting)
    check_fits(build.unit)
    notes += build.notes
    notes += [] if bits == "mixed" else _widening_notes(build, least, excess)
    accuracy = None
    if not source.missing:
        accuracy, loss = accuracy_of(build, source.linked, datasets, scored, notes)
        if excess := limits.excess_in(loss):
            notes.append(
                f"{limits.name_for(excess)} holds on the calibration rows, but on the test rows "
                f"{excess}; calibrate on rows like those"
            )
    shown = bits if bits == "mixed" else least
    return build, report_on(build, shown, accuracy, losses_of(build, baseline), notes)
