"""What tuning may change in the CPU's choice for one step.

A recipe names a candidate, the share of L2 that its blocks are planned for, and whether to do the
opposite of what the model says about prefetching.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from einsmith.planning.signatures import fused_signature, signature
from einsmith.planning.view import View
from einsmith.targets.cpu.choose import all_schedules, choose
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import CpuSchedule

if TYPE_CHECKING:
    from einsmith.planning.fused_view import FusedView
    from einsmith.planning.tuned import Recipe
    from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule

V = TypeVar("V")
S = TypeVar("S", bound="CpuSchedule | CpuFusedSchedule")


_CACHE_SHARES = (0.25, 0.5, 1, 2, 4)
_MOST_SLOWDOWN = 4  # A candidate that is predicted to be slower than this is not timed.


def _cache_share(recipe: Recipe) -> float:
    return next((x for x in _CACHE_SHARES if x == recipe.get("cache")), 1)


class _CpuChoice(ABC, Generic[V, S]):
    def __init__(self, view: V, machine: Machine, threads: int) -> None:
        self._view, self._machine, self._threads = view, machine, threads

    @abstractmethod
    def _signature(self) -> dict[str, Any]: ...

    @abstractmethod
    def ranked(self, machine: Machine) -> list[S]: ...

    @abstractmethod
    def idea(self, schedule: S) -> str: ...

    @abstractmethod
    def _with_other_prefetching(self, schedule: S) -> S: ...

    def _best(self) -> S:
        return self.ranked(self._machine)[0]

    def problem(self) -> dict[str, Any]:
        device = f"{self._machine.name}, {self._machine.isa.name}"
        return {"device": device, "threads": self._threads, **self._signature()}

    def follow(self, recipe: Recipe) -> S:
        if not recipe:
            return self._best()
        share, machine = _cache_share(recipe), self._machine
        l1_bytes, l2_bytes = int(machine.l1_bytes * share), int(machine.l2_bytes * share)
        ranked = self.ranked(replace(machine, l1_bytes=l1_bytes, l2_bytes=l2_bytes))
        named = [x for x in ranked if self.idea(x) == recipe.get("candidate")]
        schedule = named[0] if named else self._best()
        return self._with_other_prefetching(schedule) if recipe.get("flips_prefetch") else schedule

    def seconds(self) -> float:
        return self._best().cycles / self._machine.gigahertz / 1e9

    def neighbours(self, recipe: Recipe) -> list[Recipe]:
        ranked, own = self.ranked(self._machine), {"candidate": self.idea(self._best()), **recipe}
        likely = [x for x in ranked if x.cycles <= _MOST_SLOWDOWN * ranked[0].cycles]
        at = _CACHE_SHARES.index(_cache_share(own))
        return [
            *({"candidate": self.idea(schedule)} for schedule in likely),
            *(own | {"cache": share} for share in _CACHE_SHARES[max(0, at - 1) : at + 2]),
            own | {"flips_prefetch": not own.get("flips_prefetch")},
        ]

    def fingerprint(self, recipe: Recipe) -> str:
        return repr(self.follow(recipe).fields())


class CpuProductChoice(_CpuChoice[View, CpuSchedule]):
    def _signature(self) -> dict[str, Any]:
        return signature(self._view)

    def _best(self) -> CpuSchedule:
        return choose(self._view, self._machine, self._threads)

    def ranked(self, machine: Machine) -> list[CpuSchedule]:
        return all_schedules(self._view, machine, self._threads)

    def idea(self, schedule: CpuSchedule) -> str:
        names = [axis.indices for axis in self._view.axes]
        lanes = schedule.groups[schedule.vector_group].axes
        along = f", vectors along axis {names.index(lanes[0].indices)}" if lanes else ""
        swapped, wide = ", swapped" * schedule.swapped, ", wide" * schedule.is_wide
        named = f", {schedule.microkernel.name}" if schedule.microkernel else ""
        return schedule.family + swapped + along + wide + named

    def _with_other_prefetching(self, schedule: CpuSchedule) -> CpuSchedule:
        on = not any(schedule.prefetches)
        if schedule.family == "direct":  # This kernel cannot prefetch its weights.
            swapped = schedule.swapped
            return replace(schedule, prefetches=(on and not swapped, on and swapped, on))
        return replace(schedule, prefetches=(on, on, on and schedule.family == "gemm"))


class CpuFusedChoice(_CpuChoice["FusedView", "CpuFusedSchedule"]):
    _view: FusedView

    def _signature(self) -> dict[str, Any]:
        return fused_signature(self._view)

    def ranked(self, machine: Machine) -> list[CpuFusedSchedule]:
        from einsmith.targets.cpu.fused.choose import fused_candidates

        return [x.schedule() for x in fused_candidates(self._view, machine, self._threads)]

    def idea(self, schedule: CpuFusedSchedule) -> str:
        return f"fused, vectors along axis {schedule.order[0]}"

    def _with_other_prefetching(self, schedule: CpuFusedSchedule) -> CpuFusedSchedule:
        return replace(schedule, prefetches=not schedule.prefetches)
