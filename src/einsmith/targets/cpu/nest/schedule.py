"""A nest's schedule: its tiles, its stages' loops, and the threads that share them."""

from dataclasses import dataclass
from functools import cached_property

from einsmith.ir import Nest
from einsmith.ir.dtypes import DType, summed_in
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.nest.printing import PrintedNest, printed
from einsmith.targets.cpu.nest.tiles import NestTiling
from einsmith.targets.cpu.nest.values import Value
from einsmith.targets.cpu.schedule import CpuEstimate
from einsmith.targets.cpu.source import KernelKey


@dataclass(frozen=True, eq=False)
class NestSchedule:
    nest: Nest
    tiling: NestTiling
    labels: dict[Value, str]
    machine: Machine
    threads: int
    tasks: int
    estimate: CpuEstimate
    cycles: float  # This is the predicted time from start to finish.
    wasted_cycles: float  # Threads spend these idle, repeating work, or on tiles that leave L2.
    family: str = "nest"

    @property
    def sum_type(self) -> DType:
        return summed_in(self.nest.outputs[0].dtype)

    @property
    def in_parts(self) -> frozenset[str]:
        """Each task writes its own dense copy of these results, which a later step must join."""
        return self.tiling.in_parts

    @property
    def variables(self) -> list[str]:
        """The kernel takes these loops' variables or run-time extents, after its tensors."""
        return self._printed.variables

    @cached_property
    def _printed(self) -> PrintedNest:
        work = self.estimate.cycles * self.tiling.lanes / self.tiling.tiles
        return printed(self.nest, self.tiling, self.labels, work)

    @cached_property
    def key(self) -> KernelKey:
        stored = {x.dtype for x in self.nest.outputs} - {self.sum_type} or {self.sum_type}
        dtypes = self.sum_type, self.sum_type, stored.pop()
        return KernelKey("nest", dtypes, self.machine.isa, loops=self._printed.text)

    def fields(self) -> dict[str, int]:
        """Returns the kernel's plan, which is only its `needs`."""
        return {"tasks": self.tasks, "scratch_bytes": self._printed.scratch_bytes}
