"""A problem planned for a named target, as `compile`, `explain` and `emit` need it."""

from typing import TYPE_CHECKING

from einsmith.explanation.report import Explanation
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.runtime import native
from einsmith.runtime.execution import Executable
from einsmith.runtime.plans import OnCpu, Policy, plan_problem
from einsmith.targets.cpu.source import kernel_source
from einsmith.targets.gpu.devices import CAPABILITIES, Device, device_named

if TYPE_CHECKING:
    from einsmith.runtime.plans import Plan
    from einsmith.targets.gpu.schedule import Schedule

TARGETS = ("cpu", "cuda", *(f"cuda:sm_{capability}" for capability in CAPABILITIES))


def gpu_named(target: str) -> Device | None:
    """None for the CPU. Plain `cuda` is this machine's first GPU."""
    kind, _, architecture = str(target).lower().partition(":")
    if kind == "cpu" and not architecture:
        return None
    if kind == "cuda" and not architecture:
        from einsmith.runtime.gpu.driver import card

        try:
            return card(0).device
        except RuntimeError as error:
            raise ValueError(f"{error}. Without one, name a target such as 'cuda:sm_90'") from None
    if kind == "cuda" and (device := device_named(architecture)):
        return device
    raise ValueError(f"there is no target {target!r}; the targets are: {', '.join(TARGETS)}")


class PlannedForCpu:
    def __init__(self, problem: Problem, dtype: DType, policy: Policy, threads: int) -> None:
        self._text, self._threads = str(problem.subscripts), threads
        self.plan = plan_problem(problem, dtype, policy, OnCpu(threads))
        self._has_kernels = True

    def build(self) -> None:
        self._has_kernels = Executable(self.plan).has_kernels

    def sources(self) -> list[str]:
        keys = {native.key_for(step.schedule): 0 for step in self.plan.steps if step.schedule}
        return list(map(kernel_source, keys))

    def explain(self) -> Explanation:
        from einsmith.explanation.cpu import explain

        return explain(self._text, self.plan, self._threads, self._has_kernels)


class PlannedForGpu:
    def __init__(self, problem: Problem, dtype: DType, policy: Policy, device: Device) -> None:
        from einsmith.runtime.gpu.plans import OnGpu

        self._text, self._fixes_shape = str(problem.subscripts), policy.fixes_shape
        self.target = OnGpu(device, policy)
        self.plan: Plan[Schedule] = plan_problem(
            problem, dtype, policy._replace(tiny=0), self.target
        )

    def build(self) -> None:
        from einsmith.toolchain.nvrtc import cubin_for

        for source in self.sources():
            cubin_for(source, self.target.device.architecture)

    def sources(self) -> list[str]:
        from einsmith.targets.gpu.source import kernel_source

        schedules = [step.schedule for step in self.plan.steps if step.schedule]
        return list({kernel_source(schedule, self._fixes_shape): 0 for schedule in schedules})

    def explain(self) -> Explanation:
        from einsmith.explanation.gpu import explain

        return explain(self._text, self.plan, self.target)


def plan_for(
    target: str, problem: Problem, dtype: DType, policy: Policy, threads: int
) -> PlannedForCpu | PlannedForGpu:
    if device := gpu_named(target):
        return PlannedForGpu(problem, dtype, policy, device)
    return PlannedForCpu(problem, dtype, policy, threads)
