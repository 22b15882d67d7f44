"""The one way from a call to an executor, for every kind of problem and of array.

A call is known by its request, which stands for all that it asks, and by its arrays' traits. The
first such call is prepared and planned. Later ones find that in the cache, and those on plain
arrays find a shortcut, which goes straight to the executor.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy import ndarray

from einsmith.frontends.workload import Workload
from einsmith.ir.layouts import Layout, Layouts
from einsmith.planning.plan import Plan
from einsmith.planning.target import Policy, Target
from einsmith.runtime import arrays, plan_cache, recording, tensors
from einsmith.runtime.cpu.operands import HostOperands
from einsmith.runtime.executor import LAUNCH_BYTES, Executor
from einsmith.runtime.operands import Operands, PreparedCall

_MOST_SHORTCUT_ARRAYS = 64

shortcut = plan_cache.shortcuts.get


def by_shortcut(request: Hashable, given: Sequence[Any]) -> Any:
    """Returns the result if a call like this has a shortcut, and else None.

    PyTorch must not be watching a call on tensors.
    """
    if len(given) > _MOST_SHORTCUT_ARRAYS:
        return None
    key: tuple[Any, ...] = (request,)
    for x in given:
        if type(x) is not ndarray:
            plain = tensors.traits_of(given)
            call = plain and shortcut((request, *plain[0]))
            return call(*plain[1]) if plain and call else None
        key += (x.shape, x.strides, x.dtype)
    return call(*given) if (call := shortcut(key)) else None


def operands_of(given: Sequence[Any], names: Sequence[str]) -> Operands:
    if any(map(arrays.is_on_gpu, given)):
        from einsmith.runtime.gpu.operands import GpuOperands

        return GpuOperands(given, names)
    return HostOperands(given, names)


def call(
    request: Hashable,
    operands: Operands,
    prepare: Callable[[Operands], PreparedCall],
    options: Any,
) -> Any:
    """`prepare` is asked once for each request and traits. The caller must be `recorded`."""
    key = (request, *operands.traits)
    if (prepared := plan_cache.entries.get(key)) is None:
        recording.planning_starts()
        plan_cache.remember(key, prepared := prepare(operands), 0)
    if prepared.bare and operands.are_plain and not recording.listeners:
        plan_cache.offer_shortcut(key, prepared.bare)
    return prepared.run(operands, options)


@dataclass(frozen=True, slots=True)
class _PlanKey:
    """Only the first two fields are hashed, since hashing a whole program takes long."""

    text: str
    layouts: tuple[Layout, ...]
    workload: Workload = field(hash=False)
    target: Target = field(hash=False)
    policy: Policy = field(hash=False)


def plan_for(workload: Workload, layouts: Layouts, target: Target, policy: Policy) -> Plan:
    """Every way of asking for the same problem on the same layouts gets the same plan."""
    key = _PlanKey(
        workload.text, tuple(workload.layouts(layouts).values()), workload, target, policy
    )
    if (plan := plan_cache.entries.get(key)) is None:
        # The planner is slow to import, so it waits for the first call that needs it.
        from einsmith.planning.planner import make_plan

        plan = make_plan(workload, layouts, target, policy)
        plan_cache.remember(key, plan, LAUNCH_BYTES * len(plan.launches))
    return plan


def executor_for(plan: Plan, operands: Operands) -> Executor:
    if (executor := plan_cache.entries.get(key := (plan, operands.device()))) is None:
        executor = operands.executor(plan)
        plan_cache.remember(key, executor, executor.bytes)
    return executor


def executor_of(
    workload: Workload,
    layouts: Layouts,
    target: Target,
    policy: Policy,
    operands: Operands,
    inputs: Sequence[Any],
) -> Executor:
    """Plans and loads. `inputs` has this call's handles, of which two may be the same array."""
    from einsmith.runtime import repeats

    finds_aliases = isinstance(operands, HostOperands) and operands.finds_aliases
    aliases = finds_aliases and repeats.possible_aliases(workload, layouts)
    if not aliases:
        return executor_for(plan_for(workload, layouts, target, policy), operands)

    workload = replace(workload, constants=frozenset())  # Its plans can share no set-up.

    def load(sources: repeats.Sources) -> Executor:
        recording.planning_starts()
        plan = plan_for(repeats.with_sources(workload, layouts, sources), layouts, target, policy)
        executor = executor_for(plan, HostOperands((), ()))
        recording.planning_ends()
        return executor

    return repeats.AliasingExecutor(aliases, load, inputs)
