"""Runs plans."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from einsmith.frontends.equation import RESULT, operand_name
from einsmith.ir import Statement
from einsmith.ir.dtypes import Array, summed_in
from einsmith.ir.layouts import Layout
from einsmith.runtime import native, recording
from einsmith.runtime.memory import check_fits
from einsmith.runtime.numpy_route import NumpyStep, store_scaled
from einsmith.runtime.plans import EinsumPlan, Plan, Route, Step
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu.schedule import CpuSchedule
from einsmith.toolchain.errors import BuildError

if TYPE_CHECKING:
    from einsmith.runtime.work import Work

Action = Callable[[Sequence[Array], Array, Scales], None]

_ALIGN_FROM_BYTES = 256 << 10  # below this, aligning costs more than it saves

_new_array: Callable[..., Array] = np.ndarray
_has_warned = False


def allocator(layout: Layout) -> Callable[[], Array]:
    """Large arrays start on a cache line, so that no vector straddles two."""
    shape, strides, dtype = layout
    if layout.bytes < _ALIGN_FROM_BYTES or dtype.hasobject:
        return partial(_new_array, shape, dtype, None, 0, strides)
    size = layout.bytes
    return lambda: _new_array(shape, dtype, *native.aligned_memory(size), strides)


class Profiled:
    """A plan for the CPU, as a profile sees it."""

    route: str

    def __init__(self, plan: EinsumPlan[CpuSchedule]) -> None:
        self.plan, self._threads = plan, get_num_threads()
        self._work: Work | None = None

    def work(self) -> "Work":
        if not self._work:
            from einsmith.runtime.work import Place, einsum_work

            self._work = einsum_work(self.plan, self.route, Place(self._threads))
        return self._work


class Executable(Profiled):
    """A plan with its kernels loaded."""

    def __init__(self, plan: EinsumPlan[CpuSchedule]) -> None:
        super().__init__(plan)
        self.launches: list[native.Launch] = []
        for step in plan.steps[:-1]:
            check_fits(plan.layouts[step.statement.output.tensor], "an intermediate result")
        self.has_kernels = has_kernels = load_kernels(plan)
        self.route = plan.route if has_kernels else "numpy"
        count = len(plan.equation.inputs)
        # Tensors are numbered: the operands, then each step's output.
        numbers = {operand_name(at): at for at in range(count)}
        self._steps: list[tuple[Action, list[int], Callable[[], Array]]] = []
        for step in plan.steps if has_kernels else _without_split_sums(plan.steps):
            statement = step.statement
            reads = [numbers[factor.tensor] for factor in statement.reads]
            numbers[statement.output.tensor] = len(numbers)
            allocate = allocator(plan.layouts[statement.output.tensor])
            self._steps.append((self._action(step, has_kernels), reads, allocate))
        self.allocate_result = self._steps[-1][2]
        self.result = plan.layouts[RESULT]
        self.table_bytes = sum(launch.table_bytes for launch in self.launches)

    def _action(self, step: Step[CpuSchedule], has_kernels: bool) -> Action:
        if step.route is Route.EMPTY:
            return _store_zeros
        if step.schedule is None or not has_kernels:
            return NumpyStep(step.statement, self.plan.sizes, step.route is Route.KERNEL).run
        self.launches.append(native.Launch(step.schedule))
        run = self.launches[-1].run
        return lambda operands, out, scales: run(operands[0], operands[-1], out, scales)

    def run(self, operands: Sequence[Array], out: Array, scales: Scales) -> None:
        if recording.listeners:
            recording.running(self.work)
        tensors: list[Any] = list(operands)
        for action, reads, allocate in self._steps[:-1]:
            tensors.append(allocate())
            action([tensors[number] for number in reads], tensors[-1], UNSCALED)
            for number in reads:
                tensors[number] = None  # each is read once
        action, reads, _ = self._steps[-1]
        action([tensors[number] for number in reads], out, scales)


def _store_zeros(operands: Sequence[Array], out: Array, scales: Scales) -> None:
    if scales.beta == 0:
        out[...] = np.zeros((), out.dtype)
    else:
        store_scaled(np.zeros(out.shape, summed_in(out.dtype)), out, scales)


def _without_split_sums(steps: Sequence[Step[CpuSchedule]]) -> list[Step[CpuSchedule]]:
    """Only a kernel can leave partial results, so NumPy does both of their steps as one."""
    joined: list[Step[CpuSchedule]] = []
    for step in steps:
        if joined and joined[-1].schedule and joined[-1].schedule.k_splits > 1:
            terms = joined.pop().statement.terms
            step = Step(Statement(step.statement.output, terms), Route.KERNEL)
        joined.append(step)
    return joined


def load_kernels(plan: Plan[CpuSchedule]) -> bool:
    keys = {step.schedule.key for step in plan.steps if step.schedule}
    try:
        if keys:
            native.load_kernels(keys)
    except BuildError as error:
        warn_of_numpy(error)
        return False
    return True


def warn_of_numpy(error: BuildError) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        message = f"einsmith answers through NumPy, which is slower: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
