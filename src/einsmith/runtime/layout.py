"""How a tensor lies in memory, and whether it fits."""

import os
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from einsmith.frontends.equation import Shape
from einsmith.ir.dtypes import DType, name_of
from einsmith.planning.view import Strides, dense_strides
from einsmith.runtime import cgroups
from einsmith.units import format_bytes


class Layout(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: DType

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def contiguous(shape: Shape, dtype: DType) -> "Layout":
        return Layout.nested(shape, dtype, None)

    @staticmethod
    def nested(shape: Shape, dtype: DType, fastest_first: Sequence[int] | None) -> "Layout":
        nesting = list(fastest_first or range(len(shape))[::-1])
        return Layout(shape, dense_strides(shape, dtype.itemsize, nesting), dtype)

    def reshaped(self, shape: Shape | None) -> "Layout":
        """With axes split, joined where they are adjacent, or of extent 1 added or dropped."""
        if shape is None or 0 in shape:
            return self if shape is None else Layout.contiguous(shape, self.dtype)
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, stride = [], 1, self.dtype.itemsize
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = axes.pop()
            while left < extent:
                left *= axes.pop()[0]
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(shape, tuple(strides[::-1]), self.dtype)

    def check_size(self, name: str) -> None:
        if self.bytes >= 1 << 62:
            raise ValueError(f"{name}, of shape {self.shape}, is larger than any array can be")


@cache
def _physical_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 1 << 62
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory() -> int:
    """The machine's bytes, or fewer if a container or a batch system has set a limit."""
    return min(_physical_memory(), cgroups.limits().memory_bytes or _physical_memory())


def check_fits(layout: Layout, what: str) -> None:
    if layout.bytes > usable_memory():
        kind = name_of(layout.dtype)
        check_memory(layout.bytes, f"{what}, of shape {layout.shape} and type {kind},")


def check_memory(size: int, what: str) -> None:
    """Allocation alone may succeed, and the process be killed once the pages are touched."""
    if size > (room := usable_memory()):
        needed = f"{size >> 30:,} GiB" if size >> 40 else format_bytes(size)
        owner = "this machine has" if room == _physical_memory() else "this container or job has"
        raise MemoryError(f"{what} needs {needed}; {owner} {format_bytes(room)}")
