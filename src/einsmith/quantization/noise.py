"""How far each tensor, alone at 8 bits, moves the result."""

from typing import Any

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.quantization.builds import CalibratedBuild
from einsmith.targets.micro.evaluate import Machine, Scope, run
from einsmith.targets.micro.fixing import to_integers, to_reals
from einsmith.targets.micro.steps import Program, Store
from einsmith.targets.micro.values import Buffer, Expression, Load, is_decision

_ROWS = 128


def _sample_of(rows: Array) -> Array:
    return rows[:: ceil_div(len(rows), _ROWS)]


class _Rounder(Machine):
    """The float model with one tensor rounded to 256 levels. It keeps what decisions rest on."""

    def __init__(self, build: CalibratedBuild, rounded: Buffer | None) -> None:
        super().__init__(np.float64, functions=build.model.functions)
        self.twins, self.rounded = build.fixing.twins, rounded
        self.evidence: list[Array] = []

    def _round(self, buffer: Buffer) -> None:
        if buffer.head is self.rounded:
            twin = self.twins[buffer]
            self.memory[buffer] = to_reals(to_integers(self.memory[buffer], twin), twin)

    def start(self, program: Program, inputs: Array) -> None:
        super().start(program, inputs)
        self._round(program.input)

    def store(self, step: Store) -> None:
        super().store(step)
        self._round(step.buffer)
        if step.buffer.role == "output" and not step.buffer.is_whole:
            self.evidence.append(self.memory[step.buffer].ravel())

    def compute(self, expression: Expression, scope: Scope) -> Any:
        values = super().compute(expression, scope)
        if (
            isinstance(expression, Load)
            and expression.buffer is self.rounded
            and expression.is_constant
        ):
            step = abs(np.asarray(expression.buffer.values)).max() / 127
            return np.rint(values / step) * step
        if is_decision(expression):
            self.evidence.append(self.known[expression.operands[0]].ravel())
        return values


def rounding_noise(narrow: CalibratedBuild) -> dict[Buffer, float]:
    """How far each tensor, alone at 8 bits, moves the scores and the tests of the branches."""

    def evidence(rounded: Buffer | None) -> list[Array]:
        rounder = _Rounder(narrow, rounded)
        run(rounder, narrow.model.program, _sample_of(narrow.model.rows))
        return [np.nan_to_num(x) for x in rounder.evidence]

    exact = evidence(None)
    return {
        tensor: sum(_relative(x - y, y) ** 2 for x, y in zip(evidence(tensor), exact, strict=True))
        for tensor in narrow.fixing.sized
    }


def _relative(error: Array, signal: Array) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(signal) or 1))
