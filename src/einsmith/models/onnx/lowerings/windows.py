"""Builds sums and maxima over windows, which pools and reductions are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from einsmith.ir import Affine
from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.lowerings.builder import GraphBuilder, inverse, permuted


class PoolWindow(NamedTuple):
    """A window along one axis. By default it takes each element alone."""

    places: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # This much padding comes first.

    @property
    def end(self) -> int:
        """Returns the position after the last element that the window reaches."""
        return (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before

    def subscript(self, place: str, tap: str) -> Affine:
        return Affine(((place, self.stride), (tap, self.dilation)), -self.before)

    def taps_within(self, low: int, high: int) -> Array:
        """Counts the taps that lie in `range(low, high)` at each place."""
        starts = np.arange(self.places) * self.stride - self.before
        first, end = (np.clip(-((starts - x) // self.dilation), 0, self.taps) for x in (low, high))
        return np.asarray(end - first)


def whole_axes(x: Tensor, axes: Sequence[int]) -> list[PoolWindow]:
    return [PoolWindow(1, n) if axis in axes else PoolWindow(n) for axis, n in enumerate(x.shape)]


def window_sums(
    build: GraphBuilder, x: Tensor, windows: Sequence[PoolWindow], weight: float = 1
) -> Tensor:
    source, axes = build.beneath(x)
    windows = permuted(windows, inverse(axes))
    places, taps = ([f"{x}{axis}" for axis in range(len(axes))] for x in "pt")
    shape, block = tuple(x.places for x in windows), tuple(x.taps for x in windows)
    read = list(map(PoolWindow.subscript, windows, places, taps))
    sizes = dict(zip(places + taps, shape + block, strict=True))
    product = op.product_of(read, taps, places, sizes, source.shape)
    return build.transposed(build.add(product, [source, build.filled(block, weight)], shape), axes)


def window_maxima(build: GraphBuilder, x: Tensor, windows: Sequence[PoolWindow]) -> Tensor:
    source, axes = build.beneath(x)
    windows = permuted(windows, inverse(axes))
    shape, taps, stride, dilation, _ = zip(*windows, strict=True)
    padding = tuple(
        (window.before, max(0, window.end - extent))
        for window, extent in zip(windows, source.shape, strict=True)
    )
    pool = op.MaxPool(
        taps, stride, dilation * (max(dilation) > 1), padding * any(map(any, padding))
    )
    return build.transposed(build.add(pool, [source], shape), axes)
