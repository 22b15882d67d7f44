"""A problem with arrays of its own, planned and run as a real call would be."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from time import perf_counter

import numpy as np

from einsmith.frontends.index_ranges import allowed_everywhere
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import Array, DType, convert, summed_in
from einsmith.ir.layouts import Layout
from einsmith.planning.plan import Plan, steps_in, tile_threads
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.runtime.cpu import native
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.runtime.memory import check_memory
from einsmith.runtime.targets import this_cpu
from einsmith.tuning.agreement import agree, tolerance_for

PlanCall = Callable[[], None]

_CHUNK = 1 << 20  # elements that are drawn or compared at once
# Sums of their products are exact in any order, so even a quotient of two is the same.
_VALUES = np.array([-4, -3, -2, -1, 1, 2, 3, 4], np.float32) / 8


class TimingHarness:
    """Times plans on the CPU. `layouts` has those of a program's arrays that are not the usual."""

    def __init__(
        self, problem: AnyProblem, dtype: DType, policy: Policy, layouts: Mapping[str, Layout]
    ) -> None:
        self._workload, self._policy = problem.workload(dtype), policy
        every, ends = self._workload.layouts(layouts), self._workload.arguments
        self._layouts = {name: every[name] for name in ends}
        self._outputs = list({*self._workload.program.outputs, *self._workload.changed})
        names = [*self._layouts, *self._outputs]
        count = sum(prod(self._layouts[name].shape) for name in names)
        check_memory(count * dtype.itemsize, "the data to tune with")
        self.arrays = {name: _flat(layout) for name, layout in self._layouts.items()}
        self.turns: dict[str, float] = {}  # One thread runs each step of a loop so many times.
        self._expected: dict[str, Array] = {}
        self._tolerance = tolerance_for(problem, dtype, policy.precision)
        for name in self._layouts.keys() - set(self._outputs):
            self._fill(name)

    def build(self) -> PlanCall:
        """Plans anew. It raises if a kernel cannot be built, so NumPy is never timed instead."""
        return self.call_of(make_plan(self._workload, self._layouts, this_cpu(), self._policy))

    def call_of(self, plan: Plan) -> PlanCall:
        threads = tile_threads(plan.root)
        self.turns = {str(x.statement): n / threads.get(x, 1) for x, n in steps_in(plan.root)}
        return partial(CpuExecutor(plan).run, *map(self.arrays.__getitem__, plan.arguments))

    def _send(self, name: str) -> None:
        """Copies an array to a device that has memory of its own."""

    def _fetch(self, name: str) -> None:
        """Copies an array back from such a device."""

    def _wait(self) -> None:
        """Waits for the calls that such a device has queued."""

    def seconds(self, call: PlanCall, repeats: int) -> float:
        start = perf_counter()
        for _ in range(repeats):
            call()
        self._wait()
        return (perf_counter() - start) / repeats

    def agrees(self, call: PlanCall) -> bool:
        """With the first call that it was given, in every element."""
        for name in self._outputs:
            self._fill(name)
        call()
        for name in self._outputs:
            self._fetch(name)
        self._expected = self._expected or {
            name: self.arrays[name].copy() for name in self._outputs
        }
        return all(
            _is_close(self.arrays[x], self._expected[x], self._tolerance) for x in self._outputs
        )

    def _fill(self, name: str) -> None:
        """What is only written starts with all its bits set, so that a missed element shows."""
        array, rng = self.arrays[name], np.random.default_rng(list(self._layouts).index(name))
        if name in self._workload.tables:
            allowed = allowed_everywhere(self._workload, name)
            array[:] = rng.integers(allowed.start, allowed.stop, len(array))
            return self._send(name)
        if name not in self._workload.inputs:
            array.view(np.uint8)[:] = 0xFF
        for start in range(0, len(array), _CHUNK) if name in self._workload.inputs else ():
            real, imaginary = rng.choice(_VALUES, (2, min(_CHUNK, len(array) - start)))
            kind = summed_in(array.dtype).kind
            values = {"f": real, "c": real + 1j * imaginary}.get(kind, (real * 8).astype(int))
            array[start : start + _CHUNK] = convert(values, array.dtype)
        self._send(name)


def _flat(layout: Layout) -> Array:
    memory, offset = native.aligned_memory(layout.bytes)
    return memory[offset : offset + layout.bytes].view(layout.dtype)


def _is_close(got: Array, expected: Array, tolerance: float) -> bool:
    wide = summed_in(got.dtype)
    chunks = (slice(start, start + _CHUNK) for start in range(0, len(got), _CHUNK))
    return all(agree(convert(got[x], wide), convert(expected[x], wide), tolerance) for x in chunks)
