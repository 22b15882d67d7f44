"""Keeps what plans work out once from a kernel's constants, for as long as that kernel lives."""

import copy
import weakref
from typing import Any

from einsmith.planning.plan import Plan
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.runtime.cpu.operands import array_allocator
from einsmith.runtime.executor import Executor
from einsmith.runtime.memory import check_fits

_MOST_PLANS = 4  # A kernel that takes any extents or layouts has a plan for each.


class SetUps:
    """It belongs to one kernel, since kernels with other constants may share a plan."""

    def __init__(self) -> None:
        self.results: dict[Plan, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, since copied results would lose their alignment."""
        return SetUps, ()


def with_set_up(executor: Executor, owner: SetUps) -> Executor:
    """Returns an executor that takes no handles for the set-up's results, and keeps none alive."""
    plan, run, kept = executor.plan, executor.run, weakref.ref(owner)
    if not isinstance(executor, CpuExecutor) or not executor.set_up:
        return executor
    set_up, run_set_up = executor.set_up.plan, executor.set_up.run
    places = [plan.arguments.index(name) for name in set_up.workload.inputs]

    def run_after_set_up(*handles: Any) -> None:
        known = (kept() or SetUps()).results
        if (results := known.get(set_up)) is None:
            layouts = [set_up.layouts[name] for name in set_up.workload.program.outputs]
            for layout in layouts:
                check_fits(layout, "a transformed constant")
            results = [array_allocator(layout, always_aligns=True)() for layout in layouts]
            run_set_up(*[handles[at] for at in places], *results)
            known[set_up] = results
            for oldest in list(known)[:-_MOST_PLANS]:
                known.pop(oldest, None)
        run(*handles, *results)

    bound = copy.copy(executor)
    bound.run = run_after_set_up
    return bound
