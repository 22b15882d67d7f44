"""What every executor is: a plan, loaded on a device and ready to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from einsmith.planning.absence import without
from einsmith.planning.plan import Plan
from einsmith.runtime.scales import Scales
from einsmith.runtime.work import Place, Work, work_of

LAUNCH_BYTES = 5 << 10  # A schedule and its launch take about so much, beside any tables.


class Executor(ABC):
    """It takes a handle for each of the plan's arguments: an address, or on the host an array."""

    run: Callable[..., None]

    def __init__(self, plan: Plan, place: Place) -> None:
        self.plan, self.place = plan, place
        self.bytes = 0  # This is the memory that it holds.

    @abstractmethod
    def run_scaled(self, handles: Sequence[Any], scales: Scales) -> None:
        """The plan's one output becomes `alpha` times its value, plus `beta` times the old one."""

    @abstractmethod
    def for_plan(self, plan: Plan) -> "Executor":
        """Returns an executor on the same device, which shares the kernels that are loaded."""

    def without(self, absent: frozenset[str]) -> "Executor":
        return self.for_plan(without(self.plan, absent)) if absent else self

    @cached_property
    def _work(self) -> Work:
        return work_of(self.plan, self.place)

    def work(self) -> Work:
        """Describes one run, for a profile."""
        return self._work
