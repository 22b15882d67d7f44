"""Builds a model of trees at the least widths that keep its answers, and reports on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from einsmith.micro.accuracy import accuracy_of
from einsmith.micro.baseline import Baseline
from einsmith.micro.builds import Build
from einsmith.micro.chips import CodeOptions
from einsmith.micro.printing.package import check_fits
from einsmith.micro.program.steps import KernelCall, LoopProgram
from einsmith.micro.program.values import FlatArray, bits_for, signed_range
from einsmith.micro.report import report_on
from einsmith.micro.trees.kernel import forest_kernel
from einsmith.micro.trees.rounding import InputFormat, input_format, rounded
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import DataRequirements
from einsmith.models.data.datasets import Dataset, read_dataset
from einsmith.models.graph import Node, Tensor

if TYPE_CHECKING:
    from einsmith.models.onnx.trees.reader import TreeModel

_WIDTHS = (8, 16, 32)
_NEGLIGIBLE_ERROR = 0.1  # This is in per cent of an output's spread.
# With more splits than these, branches would not fit the chip's flash.
_MOST_BRANCHES, _MOST_BRANCHES_ON_AVR = 1 << 16, 1 << 10


class ForestBuild(Build):
    def __init__(
        self, model: "TreeModel", given: InputFormat, bits: int, options: CodeOptions, small: bool
    ) -> None:
        forest, scale, zero_point = rounded(model.forest, given, bits)
        most = _MOST_BRANCHES_ON_AVR if options.chip.is_avr else _MOST_BRANCHES
        forest = replace(forest, in_tables=small or forest.splits > most)
        first = FlatArray("input", model.input.size, "input", bits=given.bits)
        first.scale, first.zero_point = 1 / given.levels_in_one, given.zero_point
        last = FlatArray("output", len(forest.base), "output", bits=32)
        first.bounds, last.bounds = given.bounds, signed_range(32)
        first.may_be_missing = given.may_be_missing
        if forest.labels:
            last.size, last.is_whole, last.bounds = (
                1,
                True,
                (min(forest.labels), max(forest.labels)),
            )
            last.bits = max(16, bits_for(last.bounds))
        else:
            last.scale, last.zero_point = scale, zero_point
        read, written = (Tensor(x.name, (x.size,), np.dtype(f"int{x.bits}")) for x in (first, last))
        node = Node("forest", forest, (read,), (written,), "the trees")
        call = KernelCall(node, forest_kernel(forest), (first,), last)
        super().__init__(LoopProgram([first], [last], [], [call]), options)


def tree_datasets(
    model: "TreeModel", calibrate: Any, test: Any, labels: Sequence[str], notes: list[str]
) -> list[Dataset]:
    forest, classes = model.forest, model.classes
    sizes = model.input.size, 1 if forest.labels else len(forest.base)
    count, names = (len(classes.labels), classes.names) if classes else (0, ())
    predict = replace(forest, labels=classes.labels) if classes else forest
    wanted = DataRequirements(*sizes, count, names, labels, predict, allows_missing=True)
    first = read_dataset(calibrate, "calibrate", wanted, notes)
    others = [] if test is None else [read_dataset(test, "test", wanted, notes, first)]
    for data in first, *others:
        if len(gaps := np.argwhere(np.isnan(data.inputs[:, model.required]))):
            row, at = gaps[0]
            raise ValueError(
                f"{data.source}: row {row + 1} lacks input {model.required[at] + 1}, and the "
                "model's file does not say where missing values go; train it after a "
                "SimpleImputer, or use histogram boosting"
            )
    return [first, *others]


def compile_trees(
    model: "TreeModel",
    datasets: Sequence[Dataset],
    bits: int | str,
    options: CodeOptions,
    limits: BuildLimits,
    notes: list[str],
) -> tuple[Build, dict[str, Any]]:
    forest, rows, least = model.forest, datasets[0].inputs, 8 if bits == "mixed" else int(bits)
    ends = FlatArray(
        "output", 1 if forest.labels else len(forest.base), is_whole=bool(forest.labels)
    )
    outline = LoopProgram([ends], [ends], [])  # It has no function that saturates an output.
    first = Baseline.of(outline, datasets[0], forest(rows), model.classes)
    scored = Baseline.of(outline, datasets[-1], forest(datasets[-1].inputs), model.classes, first)

    # Thresholds are often between the very rows that calibrate, so those cannot show that an input
    # is too coarse. Unless some loss was allowed, its steps must be exact or fine.
    def serves(x: InputFormat) -> bool:
        is_fine = x.is_fine and (limits.loss != 0 or x.bits > 16)
        return bool(x.is_exact or is_fine or limits.loss or x.bits == 64)

    has_gaps = any(np.isnan(x.inputs).any() for x in datasets)
    input_widths = (x for x in (*_WIDTHS, 64) if x >= least)
    formats = filter(serves, (input_format(forest, rows, x, has_gaps) for x in input_widths))
    aim = limits.loss if limits.loss is not None else 0 if forest.labels else _NEGLIGIBLE_ERROR
    widths = [(x, y) for x in formats for y in _WIDTHS if y >= least and (y > 8 or limits.loss)]
    for given, leaf_bits in sorted(widths, key=lambda x: (max(x[0].bits, x[1]), x[1])):
        build = ForestBuild(model, given, leaf_bits, options, small=False)
        if (loss := first.loss(build.on_reals(rows))).figure <= aim:
            break
    if excess := limits.excess_in(loss):
        raise ValueError(f"{limits.name_for(excess)} cannot be met at any width: {excess}")
    if given.bits > least:
        notes.append(f"widened to {given.bits} bits for the input, so that rows keep their leaves")
    if has_gaps:
        notes.append(
            f"the rows have gaps; give a missing value as {options.name.upper()}_INPUT_MISSING"
        )
    if limits.broken_by(build):
        tables = ForestBuild(model, given, leaf_bits, options, small=True)
        build = min(build, tables, key=lambda x: x.flash.bytes)
        if problem := limits.broken_by(build):
            raise ValueError(problem)
        notes.append("the trees are in tables, which are smaller than branches and slower")
    check_fits(build.unit)
    accuracy, loss = accuracy_of(build, [], datasets, scored, notes)
    if excess := limits.excess_in(loss):
        notes.append(f"on the test rows {excess}; calibrate on rows like those")
    return build, report_on(build, bits, accuracy, [], notes)
