"""A problem planned for a named target, as `compile`, `explain` and `emit` need it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout
from einsmith.planning import tuned
from einsmith.planning.guards import regions_of
from einsmith.reports.explanation.report import Explanation
from einsmith.runtime.execution import load_kernels
from einsmith.runtime.plans import EinsumPlan, OnCpu, Plan, Policy, plan_problem
from einsmith.runtime.programs.plans import Prepared, plan_program, prepare
from einsmith.runtime.programs.routes import as_launched, prepare_for_cpu
from einsmith.runtime.work import Place, Work, einsum_work, program_work
from einsmith.targets.cpu.schedule import CpuSchedule
from einsmith.targets.cpu.source import kernel_source
from einsmith.targets.gpu.devices import (
    AMD_DEVICES,
    CAPABILITIES,
    Device,
    amd_device_named,
    device_named,
)

if TYPE_CHECKING:
    from einsmith.targets.gpu.schedule import GpuSchedule

TARGETS = (
    "cpu",
    "cuda",
    *(f"cuda:sm_{capability}" for capability in CAPABILITIES),
    *(device.target for device in AMD_DEVICES.values()),
)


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
            remedy = "To explain or emit a kernel without one, name a target such as 'cuda:sm_90'"
            raise ValueError(f"{error}. {remedy}") from None
    if kind == "cuda" and (device := device_named(architecture)):
        return device
    if kind == "hip" and (device := amd_device_named(architecture)):
        return device
    raise ValueError(f"there is no target {target!r}; the targets are: {', '.join(TARGETS)}")


def _with_tuning(plain: Explanation, watch: tuned.Watch) -> Explanation:
    note = f"Tuning overruled the cost model in {len(watch.tuned)} step(s)."
    sections = [*plain.sections, (note, ())] if watch.tuned else plain.sections
    return Explanation.of(sections, plain.data | {"tuned_steps": len(watch.tuned)})


def _with_guards(plain: Explanation, prepared: Prepared | None) -> Explanation:
    guards = [guard for _, guard in regions_of(prepared.statements if prepared else ()) if guard]
    tensors = sorted({name for guard in guards for name in guard.tensors})
    note = f"Slower steps take over if there is an infinity or a NaN in {' or '.join(tensors)}."
    sections = [*plain.sections, (note, ())] if tensors else plain.sections
    return Explanation.of(sections, plain.data | {"must_be_finite": tensors})


def _work(plan: Plan[Any], prepared: Prepared | None, route: str, place: Place) -> Work:
    if prepared:
        return program_work(prepared, route, place)
    assert isinstance(plan, EinsumPlan)
    return einsum_work(plan, route, place)


class PlannedForCpu:
    """`layouts` has those of a program's arrays that are known."""

    def __init__(
        self,
        problem: AnyProblem,
        dtype: DType,
        policy: Policy,
        threads: int,
        layouts: Mapping[str, Layout] | None = None,
    ) -> None:
        self._text, self._threads, self._has_kernels = problem.text, threads, True
        self.plan: Plan[CpuSchedule]
        self._prepared: Prepared | None = None
        with tuned.watching() as self._watch:
            if isinstance(problem, Problem) and not problem.is_column_major:
                self.plan = plan_problem(problem, dtype, policy, OnCpu(threads))
            else:
                self._prepared = prepare_for_cpu(problem.workload(dtype), layouts or {}, threads)
                self.plan = plan_program(as_launched(self._prepared, threads), OnCpu(threads))

    def build(self) -> None:
        self._has_kernels = load_kernels(self.plan)

    def work(self) -> Work:
        route = self.plan.route if self._has_kernels else "numpy"
        return _work(self.plan, self._prepared, route, Place(self._threads))

    def sources(self) -> list[str]:
        keys = {step.schedule.key: 0 for step in self.plan.steps if step.schedule}
        return list(map(kernel_source, keys))

    def explain(self) -> Explanation:
        from einsmith.reports.explanation.cpu import explain

        plain = explain(self._text, self.plan, self._threads, self._has_kernels)
        return _with_tuning(_with_guards(plain, self._prepared), self._watch)


class PlannedForGpu:
    def __init__(
        self,
        problem: AnyProblem,
        dtype: DType,
        policy: Policy,
        device: Device,
        layouts: Mapping[str, Layout] | None = None,
    ) -> None:
        from einsmith.runtime.gpu.plans import OnGpu

        self._text, self._fixes_shape = problem.text, policy.fixes_shape
        self.target = OnGpu(device, policy)
        self.plan: Plan[GpuSchedule]
        self._prepared: Prepared | None = None
        with tuned.watching() as self._watch:
            if isinstance(problem, Problem) and not problem.is_column_major:
                self.plan = plan_problem(problem, dtype, policy._replace(tiny=0), self.target)
            else:
                workload = problem.workload(dtype)
                self._prepared = prepare(workload, layouts or {}, self.target.seconds)
                self.plan = plan_program(self._prepared, self.target)

    def build(self) -> None:
        from einsmith.toolchain.nvrtc import cubin_for

        for source in () if self.target.device.gfx else self.sources():  # AMD's are only exported
            cubin_for(source, self.target.device.architecture)

    def work(self) -> Work:
        place = Place(gpu=0, allows_tf32=self.target.policy.allows_tf32)
        return _work(self.plan, self._prepared, self.plan.route, place)

    def sources(self) -> list[str]:
        from einsmith.targets.gpu.source import kernel_source

        schedules = [step.schedule for step in self.plan.steps if step.schedule]
        return list({kernel_source(schedule, self._fixes_shape): 0 for schedule in schedules})

    def explain(self) -> Explanation:
        from einsmith.reports.explanation.gpu import explain

        plain = explain(self._text, self.plan, self.target)
        return _with_tuning(_with_guards(plain, self._prepared), self._watch)


Planned = PlannedForCpu | PlannedForGpu


def plan_for(
    target: str,
    problem: AnyProblem,
    dtype: DType,
    policy: Policy,
    threads: int,
    layouts: Mapping[str, Layout] | None = None,
) -> Planned:
    if device := gpu_named(target):
        return PlannedForGpu(problem, dtype, policy, device, layouts)
    return PlannedForCpu(problem, dtype, policy, threads, layouts)
