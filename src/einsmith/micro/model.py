"""Defines `quantize`, and the model that it returns."""

import copy
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from einsmith.export.folder import Destination
from einsmith.export.names import check_name
from einsmith.ir.dtypes import Array
from einsmith.micro.builds import Build
from einsmith.micro.calibrated import FloatModel, compile_calibrated, read_model
from einsmith.micro.chips import CodeOptions, chip_named
from einsmith.micro.prequantized import compile_prequantized
from einsmith.micro.printing.package import self_test, sketch
from einsmith.micro.program.evaluate import Memory
from einsmith.micro.program.values import FlatArray, signed_range, split_rows, to_reals, total_size
from einsmith.micro.report import report_text
from einsmith.micro.trees.compiling import compile_trees, tree_datasets
from einsmith.micro.widths import BuildLimits
from einsmith.models.data.columns import ColumnChoice, check_order
from einsmith.models.data.tables import as_numbers
from einsmith.models.files import read_prequantized
from einsmith.models.onnx import read_tree_onnx
from einsmith.models.onnx.ends import WantedEnds

PathName: TypeAlias = "str | os.PathLike[str]"


class QuantizedModel:
    """A model in integer arithmetic. `quantize` makes one; printing it gives its report."""

    def __init__(
        self,
        build: Build,
        report: dict[str, Any],
        missing: list[str],
        inputs: Iterable[Path],
        columns: ColumnChoice | None = None,
    ) -> None:
        self._build, self._report, self._missing = build, report, missing
        self._inputs, self._columns = tuple(inputs), columns
        self._memory: Memory = {}

    @property
    def source(self) -> str:
        """The text of `NAME.c`."""
        return self._build.files[f"{self._build.unit.name}.c"]

    @property
    def report(self) -> dict[str, Any]:
        """What `einsmith quantize --json` prints, but for the list of files."""
        return copy.deepcopy(self._report)

    def __str__(self) -> str:
        return report_text(self._report)

    def __call__(self, rows: Any, *more: Any) -> Any:
        """Rounds real inputs, and runs the integer program. Gives labels, or rows of reals."""
        levels = self._build.levels_of(self._joined([rows, *more]))
        outputs = [
            x[:, 0].astype(np.int64) if port.is_whole and port.size == 1 else to_reals(x, port)
            for port, x in self._outputs(levels).items()
        ]
        return tuple(outputs) if outputs[1:] else outputs[0]

    def run(self, rows: Any, *more: Any) -> Any:
        """Gives for each row of integers exactly what `NAME_run` does.

        It takes rows for each input, and gives a tuple if there are several outputs. Any state
        passes from row to row, and on to the next call.
        """
        inputs = self._joined([rows, *more])
        for port, given in split_rows(inputs, self._build.program.inputs).items():
            if (given != np.clip(np.rint(given), *signed_range(port.bits))).any():
                raise ValueError(
                    f"run takes integers that fit an int{port.bits}_t; for reals, call the model"
                )
        outputs = [x.astype(f"int{port.bits}") for port, x in self._outputs(inputs).items()]
        return tuple(outputs) if outputs[1:] else outputs[0]

    def reset(self) -> None:
        """Puts any state back as it was before the first run, as `NAME_reset` does."""
        self._memory.clear()

    def _outputs(self, levels: Array) -> dict[FlatArray, Array]:
        rows = self._build.on_integers(levels, self._memory)
        return split_rows(rows, self._build.program.outputs)

    def _joined(self, given: Sequence[Any]) -> Array:
        """Returns rows that hold all the inputs end to end, which is also how they may come."""
        if self._missing:
            raise ValueError(f"the model calls {self._missing[0]}, so pass its C file in link=")
        ports = self._build.unit.inputs
        if len(given) == 1:
            return self._rows(given[0], total_size(ports.values()), "the model")
        if len(given) != len(ports):
            raise TypeError(f"the model takes rows for {', '.join(ports)}, not {len(given)} arrays")
        parts = [self._rows(x, ports[y].size, y) for x, y in zip(given, ports, strict=True)]
        if len({*map(len, parts)}) > 1:
            raise ValueError(f"the inputs have unlike numbers of rows: {[*map(len, parts)]}")
        return np.hstack(parts)

    def _rows(self, rows: Any, size: int, taker: str) -> Array:
        header = list(map(str, getattr(rows, "columns", ())))
        if self._columns and (order := self._columns.inputs_in(header)):
            rows = rows[[rows.columns[at] for at in order]]
        elif self._columns and len(header) == size:
            in_order = ColumnChoice([*range(size)], [], tuple(header))
            check_order(in_order, self._columns, "the input", [])
        values = as_numbers(rows, "the input", self._build.program.inputs[0].may_be_missing)
        if values.size != size and (not values.size or math.prod(values.shape[1:]) != size):
            raise ValueError(f"{taker} takes rows of {size} inputs, not the shape {values.shape}")
        return values.reshape(-1, size)

    def export(self, folder: PathName, *, overwrite: bool = False) -> list[Path]:
        """Writes the source, its header, a self-test and, for AVR, an Arduino sketch.

        A file that einsmith did not write is replaced only with `overwrite`.
        """
        build, unit, files = self._build, self._build.unit, dict(self._build.files)
        if not self._missing:
            files[f"{unit.name}_test.c"] = self_test(unit, build.known_input(), build.on_integers)
        if unit.chip.is_avr:
            name, text = sketch(unit, Path(folder).resolve().name, not self._missing)
            files[name] = text
        return Destination(Path(folder), unit.name, overwrite, self._inputs).write(files)


def _files_among(*given: Any) -> list[Path]:
    """Returns absolute paths, since the working folder may change before the export."""
    return [Path(x).absolute() for x in given if isinstance(x, str | os.PathLike)]


def check_destination(folder: Path, name: str, overwrite: bool, model: Path, *inputs: Any) -> None:
    """Refuses what `export` would, before the work of calibrating."""
    check_name(name)
    # A SeeDot program has no self-test if it calls a function that is not linked.
    has_self_test = model.suffix.lower() in (".onnx", ".tflite")
    names = [f"{name}.h", f"{name}.c"] + [f"{name}_test.c"] * has_self_test
    Destination(folder, name, overwrite, tuple(_files_among(model, *inputs))).check(names)


def _limit(name: str, value: Any, kind: Any) -> Any:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, kind) or not value >= 0
    ):
        wanted = "a whole number of bytes" if kind is numbers.Integral else "a number from 0 up"
        raise ValueError(f"{name} must be {wanted}, not {value!r:.80}")
    return value


def _check_placement(section: object, arena: object) -> None:
    if section is not None and arena is not None:
        raise ValueError(
            "--section cannot place an arena that is shared: keep --arena, and define that array "
            "in the section yourself"
        )
    if section is not None and not (
        isinstance(section, str) and re.fullmatch(r"[A-Za-z_.][\w.]*", section, re.ASCII)
    ):
        raise ValueError(f"--section takes a name such as .dtcm_bss, not {section!r:.80}")
    if arena is not None and not (
        isinstance(arena, str) and re.fullmatch(r"[A-Za-z]\w*_arena", arena, re.ASCII)
    ):
        raise ValueError(f"--arena takes a C name that ends in _arena, not {arena!r:.80}")


def quantize(
    model: PathName,
    *,
    calibrate: Any = None,
    test: Any = None,
    bits: int | Literal["mixed"] | None = None,
    target: str = "generic",
    name: str = "model",
    scores: bool = False,
    clip_tanh: bool = False,
    max_loss: float | None = None,
    ram: int | None = None,
    flash: int | None = None,
    link: "PathName | Iterable[PathName]" = (),
    in_place: bool = False,
    label: str | int | Sequence[str | int] | None = None,
    all_outputs: bool = False,
    state: Mapping[str, str] | None = None,
    section: str | None = None,
    arena: str | None = None,
) -> QuantizedModel:
    """Compiles an ONNX or TFLite model, a SeeDot program, or a trainer's folder, to integer C.

    `calibrate` sets the scales, and `test` is only scored. Each is a file, an array whose rows may
    start with a label, a data frame, or a pair of inputs and labels. `label` names the label's
    column, or gives its position from 1. `bits` is 16 unless it is given.

    If over 5% of the labels would differ, or an output's error pass 10% of its spread, the tensors
    that cause it are widened. If that fails, it raises ValueError. `max_loss` sets another limit.

    A file that is already quantised has its own scales, so it takes neither `calibrate` nor `bits`.

    `in_place` puts the input and the output in the model's own memory, where later layers reuse
    their bytes. `section` names the linker's section for that memory. Models that are given one
    `arena`, a name in C, share it instead.

    An ONNX model gives its label or its first output, or with `all_outputs`, every one. `state`
    maps each input that is state to the output that the next call takes. By default, names decide.
    """
    if bits not in (8, 16, "mixed", None):
        raise ValueError(f"bits must be 8, 16 or 'mixed', not {bits!r:.80}")
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"the model is the path of a file or a folder, not a {type(model).__name__}"
        )
    if not isinstance(state, Mapping | None):
        raise ValueError(f"state must map inputs' names to outputs' names, not be {state!r:.80}")
    if scores and all_outputs:
        raise ValueError("--scores replaces the label, and --all-outputs keeps it; choose one")
    check_name(name)
    ends = WantedEnds(bool(all_outputs), state)
    limits = BuildLimits(
        _limit("max_loss", max_loss, numbers.Real),
        _limit("ram", ram, numbers.Integral),
        _limit("flash", flash, numbers.Integral),
    )
    _check_placement(section, arena)
    options = CodeOptions(chip_named(target), name, bool(in_place), limits.ram, section, arena)
    linked = [Path(x) for x in ([link] if isinstance(link, str | os.PathLike) else link)]
    labels = [] if label is None else [str(x) for x in np.ravel(label)]
    inputs = _files_among(model, calibrate, test, *linked)

    notes: list[str] = []
    if graph := read_prequantized(Path(model), notes, ends):
        needless = {"--calibrate": calibrate is not None, f"--bits {bits}": bits not in (8, None)}
        needless |= {"--clip-tanh": clip_tanh, "--link": bool(linked)}
        needless |= {"--max-loss": max_loss is not None}
        if given := " or ".join(x for x, is_given in needless.items() if is_given):
            raise ValueError(f"{Path(model)} has its own scales, so it takes no {given}")
        compiled = compile_prequantized(Path(model), graph, options, test, labels, limits, notes)
        return QuantizedModel(*compiled, [], inputs)
    is_onnx = Path(model).suffix.lower() == ".onnx" and not (clip_tanh or linked)
    trees = read_tree_onnx(Path(model), scores, notes) if is_onnx else None
    if trees and (all_outputs or state):
        raise ValueError(f"{model} has trees, so it takes neither --all-outputs nor --state")
    source = trees or read_model(Path(model), scores, clip_tanh, linked, ends)
    if calibrate is None:
        raise ValueError(f"{model} needs rows of data to set its scales: pass --calibrate")
    if not isinstance(source, FloatModel):
        datasets = tree_datasets(source, calibrate, test, labels, notes)
        compiled = compile_trees(source, datasets, bits or 16, options, limits, notes)
        return QuantizedModel(*compiled, [], inputs, datasets[0].columns)
    # The products are small, and on a busy machine BLAS's threads make them three times slower.
    with threadpool_limits(1, "blas"):
        datasets = source.datasets(calibrate, test, labels)
        compiled = compile_calibrated(source, datasets, bits or 16, options, limits)
    return QuantizedModel(*compiled, source.missing, inputs, datasets[0].columns)
