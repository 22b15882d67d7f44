"""A harness on the first GPU. Its memory comes from the driver, so it needs no array library."""

import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.runtime.gpu.driver import api, card, check
from einsmith.runtime.gpu.executor import GpuExecutor
from einsmith.targets.gpu.target import GpuTarget
from einsmith.tuning.harness import PlanCall, TimingHarness


class _Buffer:
    def __init__(self, size: int) -> None:
        with card(0).made_current():
            answer = api().cuMemAlloc(max(size, 1))
        self.address = int(check(answer, f"allocate {size:,} bytes to tune with"))
        weakref.finalize(self, _free, self.address).atexit = False


def _free(address: int) -> None:
    with card(0).made_current():
        api().cuMemFree(address)


class _DriverMemory:
    """An allocator keeps its one buffer, since calls follow one another on one stream."""

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]:
        return cache(lambda: _Buffer(layout.bytes))

    def address(self, array: Any) -> int:
        return int(array.address)

    def stream(self, device: int) -> int:
        return 0


class GpuTimingHarness(TimingHarness):
    """The card's context must be current."""

    def __init__(
        self, problem: AnyProblem, dtype: DType, policy: Policy, layouts: Mapping[str, Layout]
    ) -> None:
        self._buffer = cache(lambda name: _Buffer(self._layouts[name].bytes))
        super().__init__(problem, dtype, policy, layouts)

    def build(self) -> PlanCall:
        target = GpuTarget(card(0).device, self._policy)
        plan = make_plan(self._workload, self._layouts, target, self._policy)
        addresses = [self._buffer(name).address for name in plan.arguments]
        return partial(GpuExecutor(plan, _DriverMemory(), 0).run, *addresses)

    def _send(self, name: str) -> None:
        host, there = self.arrays[name], self._buffer(name).address
        check(api().cuMemcpyHtoD(there, host.ctypes.data, host.nbytes), "copy to the GPU")

    def _fetch(self, name: str) -> None:
        host, there = self.arrays[name], self._buffer(name).address
        check(api().cuMemcpyDtoH(host.ctypes.data, there, host.nbytes), "run a candidate")

    def _wait(self) -> None:
        check(api().cuStreamSynchronize(0), "run a candidate")
