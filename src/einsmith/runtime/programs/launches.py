"""Turns single statements into launches of the CPU's kernels, and joins independent ones."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from einsmith.ir import Fused, Sizes, Statement
from einsmith.ir.layouts import Layout
from einsmith.planning.view import View
from einsmith.runtime import native
from einsmith.runtime.plans import OnCpu, Scheduler
from einsmith.runtime.programs.steps import (
    ABSENT,
    Action,
    Addresses,
    arguments_of,
    in_sequence,
    launching,
    launching_fused,
)
from einsmith.targets.cpu.schedule import CpuSchedule

if TYPE_CHECKING:
    from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule


def allocator(size: int) -> Callable[[], tuple[Any, int]]:
    def allocate() -> tuple[Any, int]:
        memory, offset = native.aligned_memory(size)
        return memory, native.address_of_data(memory) + offset

    return allocate


class _Remembering:
    """The CPU as a target that schedules each view once, since pieces and chunks are alike."""

    def __init__(self, threads: int, splits_sums: bool) -> None:
        self._target, self._splits_sums = OnCpu(threads), splits_sums
        self._schedules: dict[tuple[View, bool], CpuSchedule | None] = {}
        self.fuse = self._target.fuse

    def schedule(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> CpuSchedule | None:
        if (key := (view, adds_parts)) not in self._schedules:
            schedule = self._target.schedule(statement, view, layouts, adds_parts)
            if schedule and schedule.k_splits > 1 and not self._splits_sums:
                schedule = OnCpu(1).schedule(statement, view, layouts, adds_parts)
            self._schedules[key] = schedule
        return self._schedules[key]


class Launcher:
    """Raises BuildError if a kernel cannot be built."""

    def __init__(self, threads: int) -> None:
        self.routes: dict[str, None] = {}
        self.table_bytes = 0
        self._targets = {splits: _Remembering(threads, splits) for splits in (False, True)}
        self._launches: dict[Hashable, native.Launch] = {}

    def action(
        self,
        statement: Statement | Fused,
        sizes: Sizes,
        layouts: Mapping[str, Layout],
        is_listed: bool = True,
        splits_sums: bool = True,
    ) -> Action:
        """A sum that is split takes two launches, and cannot be joined to others."""
        layouts = {x.tensor: layouts[x.tensor] for x in (*statement.reads, *statement.outputs)}
        scheduler = Scheduler(layouts, sizes, self._targets[splits_sums])
        scheduler.add(statement)
        schedules = [step.schedule for step in scheduler.steps if step.schedule]
        native.load_kernels(schedule.key for schedule in schedules)
        actions = []
        for step, launch in zip(scheduler.steps, map(self._launch, schedules), strict=True):
            if is_listed:
                self.routes[step.route_name] = None
            if isinstance(step.statement, Fused):
                actions.append(launching_fused(step.statement, scheduler.layouts, launch.run_fused))
            else:
                arguments = arguments_of(step.statement, scheduler.layouts)
                action = launching(launch.run_at, *arguments)
                actions.append(action._replace(piece=native.Piece(launch, *arguments)))
        return in_sequence(actions, scheduler.layouts, layouts, allocator)

    def _launch(self, schedule: "CpuSchedule | CpuFusedSchedule") -> native.Launch:
        key = schedule if isinstance(schedule, CpuSchedule) else object()
        if key not in self._launches:
            self._launches[key] = native.Launch(schedule)
            self.table_bytes += self._launches[key].table_bytes
        return self._launches[key]


def joined(independent: Sequence[Action], threads: int) -> list[Action]:
    """With those that are single launches made into one."""
    singles = [action for action in independent if action.piece]
    if len(singles) < 2:
        return list(independent)
    launch = native.JoinedLaunch([action.piece for action in singles if action.piece], threads)
    names = launch.tensors

    def run(addresses: Addresses) -> None:
        if ABSENT not in addresses:
            launch.run([addresses[name] for name in names])
        else:  # each minds the tensors that are absent
            for action in singles:
                action.run(addresses)

    return [Action(run, names), *(action for action in independent if not action.piece)]
