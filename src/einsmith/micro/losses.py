"""Finds where precision is lost: how far each layer's own rounding moves the model's result.

The float model runs on a copy of the rows for each layer, in which that layer alone adds the error
of its integer version. The copies run together, so the time is that of a fixed number of rows.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.baseline import Baseline
from einsmith.micro.builds import CalibratedBuild
from einsmith.micro.program.evaluate import Interpreter, batches
from einsmith.micro.program.steps import Assign, Leaf, LoopProgram, read_by
from einsmith.micro.program.values import Indices, ScalarExpr, to_integers, to_reals
from einsmith.micro.scales.quantization import Probe

# Each layer gets up to 128 rows. A large model gets fewer, and so does a deep one.
_MOST_ROWS, _ROWS_IF_LARGE, _ROWS_IF_DEEP = 128, 16, 4
_POOL = 8  # Those are chosen from this many times as many rows.
_ELEMENTS_IN_ALL, _ROWS_IN_ALL = 1 << 23, 2048


class LayerLoss(NamedTuple):
    name: str
    place: str
    bits: int
    error: float  # It is in per cent of the worst output's spread, or of the label's margin.


class _ErrorInjector(Interpreter):
    """The float model. In a row that a step owns, that step has its integer version's error."""

    def __init__(self, build: CalibratedBuild, layers: Iterable[Sequence[Leaf]]) -> None:
        super().__init__(np.float64, functions=build.model.functions)
        self._quantization = build.quantization
        self._layer_of = {step: at for at, steps in enumerate(layers) for step in steps}
        self._owners: Array = np.empty(0)
        self._scores: list[Array] = []

    def results(self, program: LoopProgram, rows: Array, owners: Array) -> list[Array]:
        """Returns the outputs, and then the scores of each decision, with a row for each row."""
        results, first = [], 0
        for batch in batches(program, rows):
            self._owners, self._scores = owners[first : first + len(batch)], []
            results.append([self.run(program, batch), *self._scores])
            first += len(batch)
        return [np.nan_to_num(np.concatenate(x)) for x in zip(*results, strict=True)]

    def compute(self, expression: ScalarExpr, scope: Indices) -> Any:
        values = super().compute(expression, scope)
        probe = self.step and self._quantization.probes.get(self.step)
        if not (self.step and probe and expression is probe.real):
            return values
        shape = (*(x.count for x in scope[::-1]), self.rows)
        if (owned := np.flatnonzero(self._owners == self._layer_of[self.step])).size:
            values = np.broadcast_to(values, shape).astype(np.float64)
            values[..., owned] += self._error(probe, scope, owned)
        if isinstance(self.step, Assign):
            scores = np.broadcast_to(values, shape).reshape(-1, self.rows)
            self._scores.append(np.where(self.active, scores, 0).T)
        return values

    def _error(self, probe: Probe, scope: Indices, owned: Array) -> Array:
        """Returns a step's own error. Both versions read rounded inputs, so theirs is left out."""
        integer, real = Interpreter(np.int64, len(owned)), Interpreter(np.float64, len(owned))
        integer.scalars = real.scalars = {
            variable: x[owned] if np.ndim(x) else x for variable, x in self.scalars.items()
        }
        for buffer in read_by(probe.real):
            if buffer.role != "constant":
                stored = self._quantization.quantized[buffer]
                integer.memory[stored] = to_integers(self.memory[buffer][:, owned], stored)
                real.memory[buffer] = to_reals(integer.memory[stored], stored)
        found = to_reals(integer.tabulate(probe.integer, scope), probe.kept_in)
        error = found - real.tabulate(probe.real, scope)
        return np.where(np.isfinite(error), error, 0)


def _margin_moved(exact: Array, found: Array) -> Array:
    """Returns for each row the share of the winner's lead that the error could take, up to all."""
    moved, leads = found - exact, abs(exact)
    if exact.shape[1] > 1:
        winners = exact.argmax(axis=1, keepdims=True)
        moved = moved - np.take_along_axis(moved, winners, axis=1)
        leads = exact.max(axis=1, keepdims=True) - exact
    return np.asarray(np.nan_to_num(abs(moved) / np.maximum(leads, abs(moved))).max(axis=1))


def _telling_rows(build: CalibratedBuild, baseline: Baseline, count: int) -> tuple[Array, Array]:
    """Returns that many rows, and the share of all the rows that each stands for.

    A few rows may hold most of the loss, so the worst are all taken, and the rest are sampled.
    """
    pool = baseline.sample(_POOL * count)
    if len(pool.rows) <= count:
        return pool.rows, np.full(len(pool.rows), 1 / len(pool.rows))
    order = np.argsort(-pool.row_losses(build.on_reals(pool.rows)), kind="stable")
    strata = [*order[: count // 2, None], *np.array_split(order[count // 2 :], count - count // 2)]
    shares = np.array([len(x) for x in strata]) / len(order)
    return pool.rows[[x[len(x) // 2] for x in strata]], shares


def losses_of(build: CalibratedBuild, baseline: Baseline) -> list[LayerLoss]:
    """Returns each layer's loss, the worst first."""
    program = build.model.program
    layers: dict[tuple[str, str, int], list[Leaf]] = defaultdict(list)
    layers["input", "", min(x.bits for x in build.program.inputs)] = []
    for step, probe in build.quantization.probes.items():
        layers[probe.kept_in.name, step.place, probe.kept_in.bits].append(step)
    count = min(
        _MOST_ROWS,
        max(_ROWS_IF_LARGE, _ELEMENTS_IN_ALL // (program.elements * len(layers))),
        max(_ROWS_IF_DEEP, _ROWS_IN_ALL // len(layers)),
    )
    rows, weights = _telling_rows(build, baseline, count)
    # The first copy is exact, and the second has its input rounded.
    copies = [rows, build.rounded(rows), *[rows] * (len(layers) - 1)]
    owners = np.arange(-1, len(layers)).repeat(len(rows))
    injector = _ErrorInjector(build, layers.values())
    results = injector.results(program, np.vstack(copies), owners)
    outputs, *decisions = (x.reshape(len(copies), len(rows), -1) for x in results)

    def effect(copy: int) -> float:
        if baseline.spreads is None:
            moved = [_margin_moved(x[0], x[copy]) for x in decisions]
            relabelled = (outputs[copy] != outputs[0]).any(axis=1)
            return float(np.max([*moved, relabelled], axis=0) @ weights)
        error = outputs[copy] - outputs[0]
        if not (abs(error) < 1e60).all():  # A divisor may have been rounded to zero.
            error = np.where(abs(error) < 1e60, error, np.ptp(baseline.outputs, axis=0))
        return float((np.sqrt(weights @ error**2) / baseline.spreads).max())

    with np.errstate(all="ignore"):
        losses = [LayerLoss(*layer, 100 * effect(at)) for at, layer in enumerate(layers, 1)]
    return sorted(losses, key=lambda loss: -loss.error)
