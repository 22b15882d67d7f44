"""A workload's arrays and launches on a GPU."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from math import gcd
from typing import Any

import numpy as np

from einsmith.runtime.gpu.dispatch import contract
from einsmith.runtime.gpu.driver import api, card
from einsmith.runtime.gpu.frameworks import check_arrays, describe, traits_of
from einsmith.runtime.gpu.launch import LAUNCH_BYTES, Launch
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.layout import Layout
from einsmith.runtime.options import Options
from einsmith.runtime.plans import Policy
from einsmith.runtime.programs.plans import Prepared, plan_program
from einsmith.runtime.programs.steps import in_sequence, launching
from einsmith.runtime.scales import Scales
from einsmith.targets.gpu.devices import VECTOR_BYTES


class GpuOperands:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named, self.arrays = named, list(named.values())
        traits, self.addresses = traits_of(self.arrays, lambda: named)
        self.traits: Hashable = tuple(traits)

    def layouts(self) -> list[Layout]:
        self._framework, self._device = check_arrays(self._named)
        named = zip(self._named.items(), self.addresses, strict=True)
        return [describe(self._framework, name, x, address).layout for (name, x), address in named]

    def allocator(self, layout: Layout) -> Callable[[], tuple[Any, int]]:
        allocate, address = self._framework.allocator(layout, self._device), self._framework.address
        return lambda: ((array := allocate()), address(array))

    def build(
        self, prepared: Prepared, policy: Policy
    ) -> tuple[Callable[[dict[str, int], dict[str, Any]], None], int]:
        gpu, stream = card(self._device), partial(self._framework.stream, self._device)
        inputs = zip(prepared.workload.inputs, self.addresses, strict=True)
        alignments = {name: gcd(address, VECTOR_BYTES) for name, address in inputs}
        plan = plan_program(prepared, OnGpu(gpu.device, policy, alignments=alignments))

        def launch(kernel: Launch, addresses: list[int], scales: Scales) -> None:
            a, b, c, *extras = addresses
            kernel.run(a, b, c, scales, stream(), extras)

        actions = [
            launching(
                statement, plan.layouts, partial(launch, Launch(schedule, gpu, policy.fixes_shape))
            )
            for statement, _, schedule in plan.steps
            if schedule
        ]
        sequence = in_sequence(
            actions,
            plan.layouts,
            plan.inputs + plan.outputs,
            lambda size: self.allocator(Layout((size,), (1,), np.dtype(np.uint8))),
        ).run
        context, current_context = int(gpu.context), api().cuCtxGetCurrent

        def run(addresses: dict[str, int], named: dict[str, Any]) -> None:
            if int(current_context()[1]) == context:
                return sequence(addresses)
            with gpu.made_current():
                sequence(addresses)

        return run, LAUNCH_BYTES * len(actions)

    def copy(self, at: int) -> Any:
        return contract("...->...", [self.arrays[at]], Options(order="K"))

    def finished(self, result: Any) -> Any:
        return result
