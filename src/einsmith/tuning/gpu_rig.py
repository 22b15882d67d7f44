"""A rig on the first GPU. Its memory comes from the driver, so it needs no array library."""

import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from einsmith.frontends.equation import RESULT
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout
from einsmith.runtime import native
from einsmith.runtime.gpu.driver import api, card, check
from einsmith.runtime.gpu.execution import Executable
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.gpu.programs import runner_for
from einsmith.runtime.plans import Policy, make_plan
from einsmith.runtime.scales import UNSCALED
from einsmith.tuning.rigs import Call, Rig


class _Buffer:
    def __init__(self, size: int) -> None:
        with card(0).made_current():
            answer = api().cuMemAlloc(max(size, 1))
        self.address = int(check(answer, f"allocate {size:,} bytes to tune with"))
        weakref.finalize(self, _free, self.address).atexit = False


def _free(address: int) -> None:
    with card(0).made_current():
        api().cuMemFree(address)


class _Memory:
    """An allocator keeps its one buffer, since calls follow one another on one stream."""

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]:
        return cache(lambda: _Buffer(layout.bytes))

    def address(self, array: Any) -> int:
        return int(array.address)

    def stream(self, device: int) -> int:
        return 0


class GpuRig(Rig):
    """The card's context must be current."""

    def __init__(
        self, problem: AnyProblem, dtype: DType, policy: Policy, layouts: Mapping[str, Layout]
    ) -> None:
        self._buffer = cache(lambda name: _Buffer(self._layouts[name].bytes))
        super().__init__(problem, dtype, policy, layouts)

    def build(self) -> Call:
        inputs, layouts, policy = self._workload.inputs, self._layouts, self._policy
        addresses = {name: self._buffer(name).address for name in layouts}
        target = OnGpu(card(0).device, policy)
        if not self._equation:
            run, _ = runner_for(self._workload, layouts, target, _Memory(), 0)
            return lambda: run(addresses, {})
        given, conjugates = [layouts[name] for name in inputs], [False] * len(inputs)
        plan = make_plan(self._equation, given, conjugates, layouts[RESULT], policy, target)
        executable = Executable(plan, _Memory(), 0, policy)
        operands = [addresses[name] for name in inputs]
        return lambda: executable.run(operands, addresses[RESULT], UNSCALED)

    def _send(self, name: str) -> None:
        host, there = self._host[name], self._buffer(name).address
        check(
            api().cuMemcpyHtoD(there, native.address_of_data(host), host.nbytes), "copy to the GPU"
        )

    def _fetch(self, name: str) -> None:
        host, there = self._host[name], self._buffer(name).address
        check(
            api().cuMemcpyDtoH(native.address_of_data(host), there, host.nbytes), "run a candidate"
        )

    def _wait(self) -> None:
        check(api().cuStreamSynchronize(0), "run a candidate")
