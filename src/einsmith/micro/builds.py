"""Builds a model for a chip. A float model is calibrated once, and built at any widths."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.extraction import with_kernels
from einsmith.micro.layers.fitting import fitted
from einsmith.micro.printing.package import model_header
from einsmith.micro.printing.source import model_source
from einsmith.micro.printing.unit import TranslationUnit
from einsmith.micro.program.evaluate import Functions, Interpreter, Memory, in_floats, run_in_turn
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import FlatArray, Widths, split_rows, to_integers, to_reals
from einsmith.micro.scales.calibration import calibrate
from einsmith.micro.scales.precision import Thrift
from einsmith.micro.scales.quantization import Quantization
from einsmith.models.graph import Graph
from einsmith.toolchain.cross import cross_compilers, measured
from einsmith.toolchain.errors import BuildError


class Flash(NamedTuple):
    bytes: int
    compiler: str | None  # It measured them. With none, they are the constants' alone.
    problem: str = ""
    stack_bytes: int | None = None  # The same compiler found this bound.


class Build:
    """An integer program, and its C. A row holds all the inputs end to end, or all the outputs."""

    def __init__(
        self, program: LoopProgram, options: CodeOptions, functions: Functions | None = None
    ) -> None:
        self.program, self.options, self._functions = program, options, functions

    @cached_property
    def unit(self) -> TranslationUnit:
        return TranslationUnit(fitted(self.program, self.options), self.options)

    def on_integers(self, inputs: Array, memory: Memory | None = None) -> Array:
        """Runs the NumPy reference implementation, which gives what the C does bit for bit.

        The rows run in turn, from the state in `memory` or else the initial one.
        """
        safe = np.minimum(inputs, np.int64(2**62))  # A float may round past int64.
        machine = Interpreter(np.int64, functions=self._functions)
        return run_in_turn(machine, self.program, safe, memory)

    def _rounded(self, reals: Array, port: FlatArray) -> Array:
        return to_integers(reals, port)

    def levels_of(self, rows: Array) -> Array:
        """Quantises real inputs to the integers that the C takes."""
        parts = split_rows(rows, self.program.inputs).items()
        return np.hstack([self._rounded(reals, port) for port, reals in parts])

    def known_input(self) -> Array:
        """Returns one row for the self-test: with no data, a scramble of each input's values."""
        ports = self.program.inputs
        lows, highs = np.repeat([x.bounds for x in ports], [x.size for x in ports], axis=0).T
        fractions = np.arange(1, 1 + len(lows)) * 40_503 % 65_536
        return np.asarray(lows + (fractions * (highs - lows + 1) >> 16))[None]

    def reals_of(self, outputs: Array) -> Array:
        parts = split_rows(outputs, self.program.outputs).items()
        return np.hstack([to_reals(levels, port) for port, levels in parts])

    def on_reals(self, rows: Array) -> Array:
        return self.reals_of(self.on_integers(self.levels_of(rows)))

    @cached_property
    def files(self) -> dict[str, str]:
        name = self.unit.name
        return {f"{name}.h": model_header(self.unit), f"{name}.c": model_source(self.unit)}

    @cached_property
    def flash(self) -> Flash:
        chip = self.unit.chip
        name = chip.gcc[0] if chip.gcc else "cc"
        problem = f"{name} is not installed"
        for compiler in cross_compilers(chip.gcc, chip.zig):
            try:
                size, stack = measured(compiler, self.files, chip.optimisation, chip.unseen_stack)
            except BuildError as error:
                problem = str(error)
            else:
                used = f"{'zig cc' if compiler.is_zig else name} {chip.optimisation}"
                return Flash(size, used, stack_bytes=stack)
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
        self, model: Calibrated, asked: Widths, options: CodeOptions, thrift: Thrift
    ) -> None:
        self.model, self.asked = model, asked
        self.quantization = Quantization(model.program, model.ranges, asked, model.possible, thrift)
        program, self.widths = self.quantization.program, self.quantization.widths
        self.notes: list[str] = []
        # An AVR multiplies fastest in the nests' own assembly, and has no RAM for what they fuse.
        if not (options.chip.is_avr or thrift.stays_fused):
            program = with_kernels(program, options.chip, self.notes)
        super().__init__(program, options, model.functions)

    def known_input(self) -> Array:
        return self.levels_of(self.model.rows[:1])

    def rounded(self, rows: Array) -> Array:
        """Returns real rows as the C sees them. Any state after the inputs stays as it is."""
        parts = split_rows(rows, self.program.inputs).items()
        seen = np.hstack([to_reals(to_integers(reals, port), port) for port, reals in parts])
        return np.hstack([seen, rows[:, seen.shape[1] :]])
