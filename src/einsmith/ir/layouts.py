"""How a tensor lies in memory."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from einsmith.ir.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]  # They are in bytes.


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
        nesting = fastest_first or range(len(shape))[::-1]
        return Layout(shape, dense_strides(shape, dtype.itemsize, nesting), dtype)

    @property
    def fastest_first(self) -> list[int]:
        """Returns its axes, in the order of their strides."""
        return sorted(range(len(self.shape)), key=lambda axis: (abs(self.strides[axis]), -axis))

    def dense_like(self, shape: Shape, dtype: DType) -> "Layout":
        """Returns a layout without gaps whose axes are nested as these are."""
        return Layout.nested(shape, dtype, self.fastest_first)

    def reshaped(self, shape: Shape | None) -> "Layout":
        """Splits axes, joins those that are adjacent, and adds or drops those of extent 1."""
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


Layouts: TypeAlias = Mapping[str, Layout]  # The keys are tensors' names.


def dense_strides(shape: Shape, itemsize: int, fastest_first: Sequence[int]) -> Strides:
    """Returns the strides of an array without gaps whose axes are nested in the given order."""
    strides = [0] * len(shape)
    for axis in fastest_first:
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def overlaps_itself(layout: Layout) -> bool:
    """True unless the axes plainly nest, as they do in any array made by slicing."""
    span = layout.dtype.itemsize
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1:
            if stride < span:
                return True
            span += (extent - 1) * stride
    return False


def byte_range(layout: Layout) -> tuple[int, int]:
    """Returns where a tensor's memory starts and ends, counted from its first element."""
    reaches = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
    below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return below, above + layout.dtype.itemsize
