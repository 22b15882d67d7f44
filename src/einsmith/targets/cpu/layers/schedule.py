"""The arguments of layers.c, and how its work is shared among the threads."""

from typing import Any, NamedTuple

from einsmith.ir.dtypes import DType
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.source import KernelKey

POOLED_PLANES = 8  # It is the most that PLANES can be, in max_pool.h.
LARGEST_IMAGE = 1 << 30  # A place in it, or in its padding, takes 32 bits.

_TASKS_PER_THREAD = 4


class PoolAxis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class PoolShape(NamedTuple):
    planes: int
    depth: PoolAxis
    height: PoolAxis
    width: PoolAxis


class NormShape(NamedTuple):
    batch: int
    channels: int
    points: int
    eps: float


class LayerSchedule(NamedTuple):
    layer: PoolShape | NormShape
    dtype: DType
    machine: Machine
    threads: int

    @property
    def key(self) -> KernelKey:
        return KernelKey("layers", (self.dtype,) * 3, self.machine.isa)

    def fields(self) -> dict[str, Any]:
        """Returns the members of `layer_plan`."""
        return {
            "tasks": self.threads * _TASKS_PER_THREAD,
            "is_pooling": isinstance(self.layer, PoolShape),
            "layer": list(self.layer),
        }
