"""Which products the small kernel takes. small_call.h holds the same rule, for eager calls."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

from einsmith.ir.statements import TOTAL
from einsmith.planning.view import View
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.source import KernelKey
from einsmith.targets.cpu.tasks import threads_for

# Beyond this, the choosers' schedules are quicker by enough to repay their planning.
MOST_CYCLES = 100_000
MOST_AXES = 32  # This is MAX_AXES in small_plan.h.
TYPES = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))

_BYTES_MULTIPLIED_PER_CYCLE = 64
# With little reuse and no long run of adjacent elements, the kernel moves them lane by lane.
_LONG_RUN, _LITTLE_REUSE, _CYCLES_PER_SCATTERED_ELEMENT = 8, 2, 3


@dataclass(frozen=True, slots=True)
class SmallSchedule:
    """It holds no choice, since the kernel makes its own."""

    view: View
    machine: Machine
    threads: int
    cycles: float  # This is the predicted time from start to finish.
    elements: int  # This counts those of all three tensors.

    family: ClassVar[str] = "small"
    swapped: ClassVar[bool] = False
    k_splits: ClassVar[int] = 1

    @property
    def key(self) -> KernelKey:
        return KernelKey(self.family, self.view.dtypes, self.machine.isa)

    def fields(self) -> dict[str, Any]:
        """Returns the members of `plan` in small_plan.h."""
        view = self.view
        return {
            "threads": self.threads,
            "ranks": tuple(map(len, (view.batch, view.m, view.n, view.k))),
            "axes": [(axis.extent, *axis.strides) for axis in view.axes],
        }


def small_schedule(view: View, machine: Machine, threads: int) -> SmallSchedule | None:
    """Returns None unless it is a plain product of one type, and small."""
    a, b, c = view.dtypes
    is_plain = view.has_b and view.epilogue == TOTAL and not view.bounds
    if not (is_plain and a == b == c and c in TYPES) or any(view.conjugates):
        return None
    batch, m, n, k = (prod([x.extent for x in y]) for y in (view.batch, view.m, view.n, view.k))
    multiplied_bytes = batch * m * n * k * c.itemsize * (2 if c.kind == "c" else 1)
    elements = batch * (m * k + k * n + m * n)
    has_runs = any(
        x.extent >= _LONG_RUN and {0, c.itemsize}.issuperset(x.strides) for x in view.axes
    )
    is_scattered = not has_runs and batch * m * n * k < _LITTLE_REUSE * elements
    cycles = multiplied_bytes // _BYTES_MULTIPLIED_PER_CYCLE
    cycles += elements * (_CYCLES_PER_SCATTERED_ELEMENT if is_scattered else 1)
    if not 0 < cycles <= MOST_CYCLES:
        return None
    threads = threads_for(machine.costs, cycles, threads)
    return SmallSchedule(view, machine, threads, cycles / threads, elements)
