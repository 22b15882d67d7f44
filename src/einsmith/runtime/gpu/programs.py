"""A workload's arrays and launches on a GPU."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import Any

import numpy as np

from einsmith.frontends.workload import Workload
from einsmith.ir.layouts import Layout
from einsmith.runtime import recording
from einsmith.runtime.gpu.dispatch import contract
from einsmith.runtime.gpu.driver import Card, api, card, check
from einsmith.runtime.gpu.frameworks import Memory, check_arrays, describe, traits_of
from einsmith.runtime.gpu.guards import with_guards_as_launches
from einsmith.runtime.gpu.launch import LAUNCH_BYTES, FusedLaunch, Launch
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.gpu.timing import profiled
from einsmith.runtime.options import Options
from einsmith.runtime.plans import FusedStep, Policy, Scheduler, Step
from einsmith.runtime.programs.plans import prepare
from einsmith.runtime.programs.shortcuts import Runner
from einsmith.runtime.programs.steps import (
    Action,
    arguments_of,
    in_sequence,
    launching,
    launching_fused,
    minding_absence,
    noting_absence,
)
from einsmith.runtime.scales import Scales
from einsmith.runtime.work import Place, ProgramRuns
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.schedule import GpuSchedule


def _launching(
    step: Step[GpuSchedule] | FusedStep,
    layouts: dict[str, Layout],
    gpu: Card,
    policy: Policy,
    stream: Callable[[], int],
) -> Action:
    if isinstance(step, FusedStep):
        fused = FusedLaunch(step.schedule, gpu, policy.fixes_shape)
        return launching_fused(step.statement, layouts, lambda at: fused.run(at, stream()))
    assert step.schedule
    kernel = Launch(step.schedule, gpu, policy.fixes_shape)

    def launch(addresses: list[int], scales: Scales, absent: int) -> None:
        a, b, c, *extras = addresses
        kernel.run(a, b, c, scales, stream(), extras, absent)

    return launching(launch, *arguments_of(step.statement, layouts))


def runner_for(
    workload: Workload, layouts: dict[str, Layout], target: OnGpu, framework: Memory, device: int
) -> tuple[Runner, int]:
    """And the bytes that it holds."""
    gpu, policy, stream = card(device), target.policy, partial(framework.stream, device)
    prepared = with_guards_as_launches(prepare(workload, layouts, target.seconds))

    def memory(size: int) -> Callable[[], tuple[Any, int]]:
        allocate = framework.allocator(Layout((size,), (1,), np.dtype(np.uint8)), device)
        return lambda: ((array := allocate()), framework.address(array))

    def zeros(size: int) -> tuple[Any, int]:
        array, address = memory(size)()
        check(api().cuMemsetD8Async(address, 0, size, stream()), "clear memory")
        return array, address

    actions = []
    routes: dict[str, None] = {}
    for statement in prepared.statements:
        scheduler = Scheduler(prepared.layouts, prepared.sizes, target)
        scheduler.add(statement)
        routes |= {step.route_name: None for step in scheduler.steps}
        steps = [_launching(x, scheduler.layouts, gpu, policy, stream) for x in scheduler.steps]
        actions.append(in_sequence(steps, scheduler.layouts, prepared.layouts, memory))
    absence = prepared.absence()
    actions = [minding_absence(prepared, absence, *each, zeros) for each in enumerate(actions)]
    ends = workload.inputs + workload.program.outputs
    sequence = noting_absence(absence, in_sequence(actions, prepared.layouts, ends, memory).run)
    context, current_context = int(gpu.context), api().cuCtxGetCurrent
    place = Place(gpu=device, allows_tf32=policy.allows_tf32)
    runs = ProgramRuns(prepared, "+".join(routes), place)

    def run(addresses: dict[str, int], named: dict[str, Any]) -> None:
        if int(current_context()[1]) != context:
            with gpu.made_current():
                return run(addresses, named)
        if not recording.listeners:
            return sequence(addresses)
        with profiled(runs.given(addresses), gpu, stream()):
            sequence(addresses)

    return run, LAUNCH_BYTES * len(actions)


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

    def placing(self, names: Sequence[str]) -> Hashable:
        return self._framework, self._device, *self._alignments(names).items()

    def _alignments(self, names: Sequence[str]) -> dict[str, int]:
        placed = zip(names, self.addresses, strict=True)
        return {name: gcd(at, VECTOR_BYTES) for name, at in placed if at % VECTOR_BYTES}

    def build(
        self, workload: Workload, layouts: dict[str, Layout], policy: Policy, names: Sequence[str]
    ) -> tuple[Runner, int]:
        target = OnGpu(card(self._device).device, policy, alignments=self._alignments(names))
        return runner_for(workload, layouts, target, self._framework, self._device)

    def copy(self, at: int) -> Any:
        return contract("...->...", [self.arrays[at]], Options(order="K"))

    def finished(self, result: Any) -> Any:
        return result
