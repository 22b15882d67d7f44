"""Prices a table of block products, and shares it among the threads."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.planning.blocks import BlockProducts
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.small.schedule import MOST_AXES, TYPES
from einsmith.targets.cpu.source import KernelKey
from einsmith.targets.cpu.tasks import threads_for

_PRODUCT_CYCLES = 150  # It takes so long to find a product's blocks and choose its method.
_BYTE_CYCLES = 0.06  # This is for each byte of a product's three blocks.
_TASKS_PER_THREAD = 8
# A block is cut into parts of no less than so many cycles, since each part packs again. It may be
# cut finer, down to this share of one thread's work.
_PART_CYCLES, _PART_OF_A_THREAD = 1e6, 0.25


@dataclass(frozen=True, slots=True, eq=False)
class SparseSchedule:
    view: BlockProducts
    machine: Machine
    threads: int
    cycles: float  # This is the predicted time from start to finish.
    arithmetic_cycles: float
    traffic_bytes: float
    milestones: Array  # These are the cycles before each block of C, and then all of them.

    family: ClassVar[str] = "sparse"
    swapped: ClassVar[bool] = False

    @property
    def key(self) -> KernelKey:
        return KernelKey(self.family, (self.view.statement.output.dtype,) * 3, self.machine.isa)

    @property
    def tasks(self) -> int:
        return 1 if self.threads == 1 else self.threads * _TASKS_PER_THREAD

    def fields(self) -> dict[str, Any]:
        """Returns the members of `sparse_plan` in sparse.c, which point into the view's arrays."""
        view, groups = self.view, self.view.groups
        group_of = {index: at for at, group in enumerate(groups) for index in group}
        indices = (*view.c.labels, *groups[-1])
        tensors = view.a, view.b, view.c
        return {
            "tasks": self.tasks,
            "part_cycles": 1 + int(min(_PART_CYCLES, _PART_OF_A_THREAD * self.cycles)),
            "blocks": len(view.c.layout),
            "has_b": len(view.statement.factors) - 1,
            "summed": len(groups[-1]),
            "lists": tuple(map(_address, (self.milestones, view.starts, view.in_a, view.in_b))),
            "tensors": [(_address(x.layout.table), len(x.labels)) for x in tensors],
            "indices": [(group_of[x], view.a.axis_of(x), view.b.axis_of(x)) for x in indices],
        }


def _address(table: Array) -> int:
    assert table.flags.c_contiguous
    assert table.dtype == np.int64
    return table.ctypes.data


def sparse_schedule(view: BlockProducts, machine: Machine, threads: int) -> SparseSchedule | None:
    dtype = view.statement.output.dtype
    if dtype not in TYPES or sum(map(len, view.groups)) > MOST_AXES:
        return None
    a, b, c = (x.layout.extents.prod(1, float) for x in (view.a, view.b, view.c))
    elements = a[view.in_a] + b[view.in_b] + c.repeat(view.starts[1:] - view.starts[:-1])
    vectors = dtype.itemsize * (2 if dtype.kind == "c" else 1) / machine.isa.vector_bytes
    arithmetic = view.multiply_adds * (vectors / machine.costs.core.multiply_adds_per_cycle)
    each = arithmetic + elements * (dtype.itemsize * _BYTE_CYCLES) + _PRODUCT_CYCLES
    milestones = np.concatenate([[0.0], each.cumsum()])[view.starts].astype(np.int64)
    threads = threads_for(machine.costs, cycles := float(milestones[-1]), threads)
    totals = float(arithmetic.sum()), float(elements.sum()) * dtype.itemsize
    return SparseSchedule(view, machine, threads, cycles / threads, *totals, milestones)
