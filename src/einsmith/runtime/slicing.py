"""Keeps a two-operand call within its memory bound when an operand is first summed on its own."""

from collections.abc import Callable, Sequence
from typing import Any

from einsmith.frontends.equation import RESULT, Equation
from einsmith.frontends.subscripts import Labels
from einsmith.ir.dtypes import Array, summed_in
from einsmith.ir.layouts import Layout
from einsmith.runtime import recording
from einsmith.runtime.execution import Executable, Profiled, allocator
from einsmith.runtime.numpy_route import store_scaled
from einsmith.runtime.plans import EinsumPlan
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.cpu.schedule import CpuSchedule

MAX_SUM_BYTES = 2 << 20  # for each operand, beside the 12 MiB of scratch that a kernel may use


def index_to_slice(plan: EinsumPlan[CpuSchedule]) -> tuple[str, int] | None:
    """An index along which to run the plan in slices, and their size, if it needs that."""
    if len(plan.equation.inputs) != 2:
        return None
    for step in plan.steps[:-1]:
        summed = step.statement.output
        size = plan.layouts[summed.tensor].bytes
        if size <= MAX_SUM_BYTES or len(step.statement.reads) > 1:
            continue
        indices = [x for x in summed.indices if x in plan.equation.output]
        if indices := indices or [x for x in summed.indices if x in plan.equation.sizes]:
            index = max(indices, key=plan.sizes.__getitem__)
            return index, max(1, plan.sizes[index] * MAX_SUM_BYTES // size)
    return None


class Sliced(Profiled):
    """Runs a smaller plan on each slice of one index."""

    def __init__(
        self,
        plan: EinsumPlan[CpuSchedule],
        index: str,
        size: int,
        prepare: Callable[[Equation, Layout], "Executable | Sliced"],
    ) -> None:
        super().__init__(plan)
        self.result = plan.layouts[RESULT]
        self.allocate_result = allocator(self.result)
        self._index, self._size = index, size
        equation = plan.equation
        # Slices of a sum add up in the result, but a 16-bit one must be rounded only once.
        self._sums = self.result
        if index not in equation.output and summed_in(self.result.dtype) != self.result.dtype:
            self._sums = Layout.contiguous(self.result.shape, summed_in(self.result.dtype))
        self._parts = {}
        for length in {size, equation.sizes[index] % size or size}:
            shapes = tuple(
                tuple(length if x == index and n > 1 else n for x, n in zip(*operand, strict=True))
                for operand in zip(equation.inputs, equation.shapes, strict=True)
            )
            part = Equation(
                equation.inputs, equation.output, shapes, {**equation.sizes, index: length}
            )
            self._parts[length] = prepare(part, self._sums._replace(shape=part.output_shape))
        self.route = self._parts[size].route
        self.table_bytes: int = sum(part.table_bytes for part in self._parts.values())

    def run(self, operands: Sequence[Array], out: Array, scales: Scales) -> None:
        recording.running(self.work)
        if self._sums is self.result:
            self._run_slices(operands, out, scales)
        else:
            total = allocator(self._sums)()
            self._run_slices(operands, total, UNSCALED)
            store_scaled(total, out, scales)

    def _run_slices(self, operands: Sequence[Array], out: Array, scales: Scales) -> None:
        equation = self.plan.equation
        extent = equation.sizes[self._index]
        for start in range(0, extent, self._size):
            span = slice(start, min(start + self._size, extent))
            parts = [
                self._cut(x, labels, span)
                for x, labels in zip(operands, equation.inputs, strict=True)
            ]
            self._parts[span.stop - start].run(parts, self._cut(out, equation.output, span), scales)
            if self._index not in equation.output:
                scales = Scales(scales.alpha, 1)

    def _cut(self, array: Array, labels: Labels, span: slice) -> Array:
        axes = zip(labels, array.shape, strict=True)
        spans: list[Any] = [
            span if label == self._index and n > 1 else slice(None) for label, n in axes
        ]
        return array[(*spans, ...)]
