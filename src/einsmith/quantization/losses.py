"""Where precision is lost: each step on integers, given the float model's own inputs."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.quantization.builds import Build
from einsmith.targets.micro.evaluate import Machine, Scope, run
from einsmith.targets.micro.fixing import to_integers, to_reals
from einsmith.targets.micro.steps import Program, Store, read_by
from einsmith.targets.micro.values import Apply, Buffer, Expression, Greatest, Load

_ROWS = 128


class Loss(NamedTuple):
    name: str
    place: str
    bits: int
    error: float  # root mean square, as a share of the values'


class _Comparer(Machine):
    def __init__(self, build: Build) -> None:
        super().__init__(np.float64, functions=build.model.functions)
        self.fixing = build.fixing
        self.energies: dict[Store, Array] = defaultdict(lambda: np.zeros(2))  # error, signal

    def store(self, step: Store) -> None:
        if self.active.any() and not step.buffer.head.is_whole:
            twin = Machine(np.int64, self.rows)
            twin.scalars = self.scalars
            for buffer in read_by(step.value):
                if buffer.role != "constant":
                    fixed = self.fixing.twins[buffer]
                    twin.memory[fixed] = to_integers(self.memory[buffer], fixed)
            stored = self.fixing.stores[step]
            found = to_reals(twin.tabulate(stored.value, step.over), stored.buffer)
            expected = self.tabulate(step.value, step.over)
            found, expected, _ = np.broadcast_arrays(found, expected, self.active)
            self.energies[step] += [
                (x[..., self.active] ** 2).sum() for x in (found - expected, expected)
            ]
        super().store(step)


def sample_of(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _ROWS)]


def losses_of(build: Build) -> list[Loss]:
    """The worst first."""
    comparer, rows, given = _Comparer(build), sample_of(build.model.rows), build.program.input
    run(comparer, build.model.program, rows)
    rounded = to_reals(to_integers(rows, given), given)
    losses = [Loss("input", "", given.bits, _relative(rounded - rows, rows))]
    for step, (error, signal) in comparer.energies.items():
        if signal:
            bits = build.fixing.twins[step.buffer].bits
            losses.append(Loss(step.buffer.name, step.place, bits, math.sqrt(error / signal)))
    return sorted(losses, key=lambda loss: -loss.error)


class _Rounder(Machine):
    """The float model with one tensor rounded to 256 levels. It keeps what decisions rest on."""

    def __init__(self, build: Build, rounded: Buffer | None) -> None:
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
        is_sign = isinstance(expression, Apply) and expression.function == "positive"
        if is_sign or (isinstance(expression, Greatest) and expression.locates):
            self.evidence.append(self.known[expression.operands[0]].ravel())
        return values


def rounding_noise(narrow: Build) -> dict[Buffer, float]:
    """How far each tensor, alone at 8 bits, moves the scores and the tests of the branches."""

    def evidence(rounded: Buffer | None) -> list[Array]:
        rounder = _Rounder(narrow, rounded)
        run(rounder, narrow.model.program, sample_of(narrow.model.rows))
        return [np.nan_to_num(x) for x in rounder.evidence]

    exact = evidence(None)
    return {
        tensor: sum(_relative(x - y, y) ** 2 for x, y in zip(evidence(tensor), exact, strict=True))
        for tensor in narrow.fixing.sized
    }


def _relative(error: Array, signal: Array) -> float:
    return float(np.linalg.norm(error) / (np.linalg.norm(signal) or 1))
