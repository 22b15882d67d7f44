"""Builds a model's C, and the user's own functions, for this machine, and runs them."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.printing.unit import TranslationUnit
from einsmith.micro.program.evaluate import Functions
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import split_rows
from einsmith.models.graph.graphs import error_in
from einsmith.toolchain.compilers import require_compilers
from einsmith.toolchain.cross import write_sources
from einsmith.toolchain.errors import BuildError


def _library(files: Mapping[str, str], linked: Sequence[Path]) -> ctypes.CDLL:
    compiler = require_compilers()[0]
    with tempfile.TemporaryDirectory(prefix="einsmith-", ignore_cleanup_errors=True) as folder:
        built = str(Path(folder, "model.so"))
        sources = [*write_sources(files, folder), *(str(path.absolute()) for path in linked)]
        compiler.run([*compiler.flags(["-fvisibility=default"]), *sources, "-o", built])
        try:
            return ctypes.CDLL(built)
        except OSError as error:
            raise BuildError(str(error).removeprefix(f"{built}: ")) from None


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _call(
    function: Callable[..., Any], arguments: Sequence[Array], shape: tuple[int, ...]
) -> Array:
    arrays = [np.ascontiguousarray(x) for x in arguments]
    result = np.zeros_like(arrays[0])
    for rows in zip(*arrays, result, strict=True):
        function(*map(_pointer, rows), *shape)
    return result


def linked_functions(program: LoopProgram, linked: Sequence[Path]) -> Functions:
    """Loads the user's functions that a program calls: all of them, or with no files, none."""
    if not linked:
        return {}
    for path in linked:
        if not path.is_file() or path.suffix != ".c":
            raise ValueError(f"cannot link {path}: it is not a .c file")
    try:
        library = _library({}, linked)
    except BuildError as error:
        raise ValueError(f"cannot link {', '.join(map(str, linked))}: {error}") from None
    for call in program.calls:
        if not hasattr(library, call.function):
            raise error_in(call.place, f"no linked file defines {call.function}")
    return {x.function: partial(_call, library[x.function]) for x in program.calls}


def _extremes(arguments: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Returns the first argument in half the rows, and in the rest its peak of either sign."""
    peaks = abs(np.hstack(arguments).astype(int)).max(axis=1, keepdims=True)
    turns = arguments[0].sum(axis=1, keepdims=True) % 4
    return np.where(turns < 2, arguments[0], np.where(turns == 2, peaks, -peaks))


def stand_ins(program: LoopProgram) -> Functions:
    """Returns functions to calibrate with when none is linked. They leave room for any result."""
    whole = {call.function for call in program.calls if call.result.is_whole}
    return {call.function: _extremes for call in program.calls if call.function not in whole}


class HostModel:
    def __init__(self, unit: TranslationUnit, files: dict[str, str], linked: Sequence[Path]):
        driver = {f"{unit.name}_rows.c": unit.render("rows.c")}
        self._run = _library(files | driver, linked)[f"{unit.name}_run_rows"]
        self._unit = unit

    def __call__(self, inputs: Array) -> Array:
        """Runs each row in turn, from the initial state."""
        parts = split_rows(inputs, self._unit.inputs.values()).items()
        given = [np.ascontiguousarray(x, f"int{port.bits}") for port, x in parts]
        ports = self._unit.outputs.values()
        outputs = [np.zeros((len(inputs), x.size), f"int{x.bits}") for x in ports]
        self._run(ctypes.c_long(len(inputs)), *map(_pointer, given + outputs))
        return np.hstack(outputs)
