"""Builds a model for a chip. A float model is calibrated once, and built at any widths."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.reference import Memory, split_rows
from einsmith.micro.loops.calibration import calibrate
from einsmith.micro.loops.evaluate import Functions, Interpreter, in_floats, run
from einsmith.micro.loops.quantization import Quantization, to_integers, to_reals
from einsmith.micro.loops.steps import LoopProgram
from einsmith.micro.loops.values import Widths
from einsmith.micro.printing.package import model_header
from einsmith.micro.printing.source import model_source
from einsmith.micro.printing.unit import TranslationUnit
from einsmith.models.graph import Graph
from einsmith.toolchain.cross import cross_compilers, flash_bytes
from einsmith.toolchain.errors import BuildError


class Flash(NamedTuple):
    bytes: int
    compiler: str | None  # It measured them. With none, they are the constants' alone.
    problem: str = ""


class Build(ABC):
    """A row holds all the model's inputs end to end, or all its outputs."""

    program: LoopProgram

    @property
    @abstractmethod
    def unit(self) -> TranslationUnit: ...

    @abstractmethod
    def on_integers(self, inputs: Array, memory: Memory | None = None) -> Array:
        """Runs the NumPy reference implementation, which gives what the C does bit for bit.

        The rows run in turn, from the state in `memory` or else the initial one.
        """

    @abstractmethod
    def levels_of(self, rows: Array) -> Array:
        """Quantises real inputs to the integers that the C takes."""

    @abstractmethod
    def known_input(self) -> Array:
        """Returns one row, for the self-test."""

    @abstractmethod
    def _source(self) -> str: ...

    def reals_of(self, outputs: Array) -> Array:
        ports = self.unit.outputs.values()
        return np.hstack([*map(to_reals, split_rows(outputs, [x.size for x in ports]), ports)])

    def on_reals(self, rows: Array) -> Array:
        return self.reals_of(self.on_integers(self.levels_of(rows)))

    @cached_property
    def files(self) -> dict[str, str]:
        name = self.unit.name
        return {f"{name}.h": model_header(self.unit), f"{name}.c": self._source()}

    @cached_property
    def flash(self) -> Flash:
        chip = self.unit.chip
        name = chip.gcc[0] if chip.gcc else "cc"
        problem = f"{name} is not installed"
        for compiler in cross_compilers(chip.gcc, chip.zig):
            try:
                size = flash_bytes(compiler, self.files, chip.optimisation)
            except BuildError as error:
                problem = str(error)
            else:
                return Flash(size, f"{'zig cc' if compiler.is_zig else name} {chip.optimisation}")
        return Flash(self.unit.constant_bytes, None, problem)


class Calibrated:
    def __init__(
        self, graph: Graph, program: LoopProgram, rows: Array, functions: Functions
    ) -> None:
        self.program, self.rows, self.functions = program, rows, functions
        self.possible, self.exceeds_declared = graph.inputs[0].bounds, False
        if self.possible:
            low, high = self.possible
            slack = 1e-3 * (high - low)  # Declarations are rounded.
            if rows.min() < low - slack or rows.max() > high + slack:
                self.possible, self.exceeds_declared = None, True
        self.ranges, self.outputs = calibrate(program, rows, functions, self.possible)

    def in_floats(self, rows: Array) -> Array:
        return in_floats(self.program, rows, self.functions)


class CalibratedBuild(Build):
    def __init__(
        self, model: Calibrated, asked: Widths, options: CodeOptions, leeway: float = 1.0
    ) -> None:
        self.model, self.asked, self.options = model, asked, options
        self.quantization = Quantization(model.program, model.ranges, asked, model.possible, leeway)
        self.program, self.widths = self.quantization.program, self.quantization.widths

    def on_integers(self, inputs: Array, memory: Memory | None = None) -> Array:
        safe = np.clip(inputs, np.int64(-(2**62)), np.int64(2**62))  # A float may round past int64.
        return run(Interpreter(np.int64, functions=self.model.functions), self.program, safe)

    def levels_of(self, rows: Array) -> Array:
        return to_integers(rows, self.program.input)

    def reals_of(self, outputs: Array) -> Array:
        return to_reals(outputs, self.program.output)  # This spares a search planning each arena.

    def known_input(self) -> Array:
        return self.levels_of(self.model.rows[:1])

    @cached_property
    def unit(self) -> TranslationUnit:
        return TranslationUnit(self.program, self.options)

    def _source(self) -> str:
        return model_source(self.unit)
