"""Where precision is lost: each step on integers, given the float model's own inputs."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.quantization.builds import CalibratedBuild
from einsmith.targets.micro.evaluate import Machine, Scope, run
from einsmith.targets.micro.fixing import to_integers, to_reals
from einsmith.targets.micro.steps import Assign, Program, Store, read_by
from einsmith.targets.micro.values import Buffer, Expression, Load, is_decision

_ROWS = 128


class Loss(NamedTuple):
    name: str
    place: str
    bits: int
    error: float  # root mean square, as a share of the values'


class _Comparer(Machine):
    def __init__(self, build: CalibratedBuild) -> None:
        super().__init__(np.float64, functions=build.model.functions)
        self.fixing = build.fixing
        self.energies: dict[Store | Assign, Array] = defaultdict(lambda: np.zeros(2))

    def store(self, step: Store) -> None:
        self._compare(step)
        super().store(step)

    def assign(self, step: Assign) -> None:
        self._compare(step)
        super().assign(step)

    def _compare(self, step: Store | Assign) -> None:
        """Adds to the energy of its error, and of its values."""
        if not ((probe := self.fixing.probes.get(step)) and self.active.any()):
            return
        twin = Machine(np.int64, self.rows)
        twin.scalars = self.scalars
        for buffer in read_by(probe.real):
            if buffer.role != "constant":
                fixed = self.fixing.twins[buffer]
                twin.memory[fixed] = to_integers(self.memory[buffer], fixed)
        found = to_reals(twin.tabulate(probe.integer, probe.over), probe.kept_in)
        found, expected, _ = np.broadcast_arrays(
            found, self.tabulate(probe.real, probe.over), self.active
        )
        self.energies[step] += [
            (x[..., self.active] ** 2).sum() for x in (found - expected, expected)
        ]


def _sample_of(rows: Array) -> Array:
    return rows[:: ceil_div(len(rows), _ROWS)]


def losses_of(build: CalibratedBuild) -> list[Loss]:
    """The worst first."""
    comparer, rows, given = _Comparer(build), _sample_of(build.model.rows), build.program.input
    run(comparer, build.model.program, rows)
    rounded = to_reals(to_integers(rows, given), given)
    losses = [Loss("input", "", given.bits, _relative(rounded - rows, rows))]
    for step, (error, signal) in comparer.energies.items():
        if signal:
            buffer = build.fixing.probes[step].kept_in
            losses.append(Loss(buffer.name, step.place, buffer.bits, math.sqrt(error / signal)))
    return sorted(losses, key=lambda loss: -loss.error)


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


def loss_between(expected: Array, outputs: Array, is_label: bool) -> float:
    """In per cent: of the labels that differ, or of the outputs' root mean square."""
    if is_label:
        return 100 * float(np.mean(expected != outputs))
    return 100 * _relative(outputs - expected, expected)
