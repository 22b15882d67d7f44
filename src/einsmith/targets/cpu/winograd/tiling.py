"""Sees a product as tiles of Winograd's transforms. It mirrors the plan in winograd_tables.h.

Along each window a long index and a short one move together. The long one is cut into tiles: it is
the output's place, or in a filter's gradient the place that is summed over. A complex number's two
parts count as one more window.
"""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir import Access, Apply, Expression, Total
from einsmith.ir.dtypes import DType, summed_in
from einsmith.planning.view import A, Axis, B, Bound, C, View

WINDOWS = 3
BATCH, ROWS, COLUMNS, K = range(4)

# The error grows with the points, and each axis multiplies it. The index counts the axes.
_MOST_POINTS = (0, 8, 8, 6)


class Extent(NamedTuple):
    """A window in one tensor: a tile's values, their stride, and the places that exist."""

    size: int
    stride: int
    low: int
    high: int


class TileWindow(NamedTuple):
    points: int
    gap: int  # A dilation spreads a tile's places so far apart.
    is_complex: bool
    extents: tuple[Extent, ...]  # These are of the data, the filter, the result and any extras.


class TileAxis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    moves: tuple[int, ...] = (0,) * WINDOWS


class WinogradTiling(NamedTuple):
    swapped: bool  # If so, the data is the view's B.
    lanes: int  # The data's vectors lie along this group.
    windows: tuple[TileWindow, ...]
    groups: tuple[tuple[TileAxis, ...], ...]
    shifts: tuple[int, ...]  # Reversing a short index moves each tensor's origin by this.

    @property
    def points(self) -> int:
        return prod(window.points for window in self.windows)

    @property
    def extents(self) -> list[int]:
        return [prod(axis.extent for axis in group) for group in self.groups]

    @property
    def name(self) -> str:
        real = [x.extents for x in self.windows if x.points > 1 and not x.is_complex]
        outputs, taps = ("x".join(str(x[tensor].size) for x in real) for tensor in (C, B))
        names = [f"Winograd's F({outputs}, {taps})"] * bool(real)
        names += ["three real products" for x in self.windows if x.is_complex]
        return " and ".join(names)


def real_type(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype


def tilings(view: View) -> Iterator[WinogradTiling]:
    """Yields each way to transform a view, which must have bounds on every axis that slides."""
    dtype, owners = view.dtypes[C], {bound.tensor for bound in view.bounds}
    is_complex = dtype.kind == "c"
    types = {*view.dtypes, *view.extra_dtypes} - {summed_in(dtype)}
    if summed_in(dtype).kind not in "fc" or view.dtypes[A] != view.dtypes[B] or owners == {A, B}:
        return
    if not types <= {view.dtypes[A]} or is_complex != (view.dtypes[A].kind == "c"):
        return
    if is_complex and (types or not _only_adds(view.epilogue)):
        return
    if view.has_b and 0 < len(view.bounds) + is_complex <= WINDOWS:
        for swapped in [B in owners] if owners else (False, True):
            for lanes in K, ROWS:
                yield from _with_lanes(view, swapped, lanes)


def _only_adds(epilogue: Expression) -> bool:
    """Such an epilogue treats the real and the imaginary parts alike."""
    if isinstance(epilogue, Apply):
        return epilogue.function in ("+", "-") and all(map(_only_adds, epilogue.arguments))
    return isinstance(epilogue, Total) or (isinstance(epilogue, Access) and not epilogue.conjugate)


def _with_lanes(view: View, swapped: bool, lanes: int) -> Iterator[WinogradTiling]:
    def strides(axis: Axis) -> tuple[int, ...]:
        a, b, c = axis.strides
        return (*((b, a) if swapped else (a, b)), c, *axis.extra_strides)

    tiled = ROWS + K - lanes
    groups = [view.batch, *((view.n, view.m) if swapped else (view.m, view.n)), view.k]
    slides = []
    for at, bound in enumerate(view.bounds):
        long, short = ([x for x in groups[group] if x.moves[at]] for group in (tiled, lanes))
        moves = [move for x in view.axes if x.moves[at] for move in x.moves if move]
        if len(long) != 1 or short[1:] or len(moves) != 1 + len(short):
            return
        ends = [TileAxis(x.extent, strides(x), x.moves[at : at + 1]) for x in (*long, *short)]
        if ends[-1].moves[0] % ends[0].moves[0]:
            return
        slides.append(_Slide(bound, *ends))
    slides.sort(key=lambda slide: -abs(slide.long.strides[A]))

    # A group's first axis is the one along which its own operand is best read.
    tensors = 3 + len(view.extra_dtypes)
    plain = [
        sorted(
            (TileAxis(x.extent, strides(x)) for x in group if not any(x.moves)),
            key=lambda axis, owner=owner: abs(axis.strides[owner]),  # type: ignore[misc]
        )
        for group, owner in zip(groups, (A, A, B, A), strict=True)
    ]
    first = [TileWindow(1, 1, False, (Extent(1, 0, 0, 1),) * tensors)] * (WINDOWS - len(slides))
    if (dtype := view.dtypes[C]).kind == "c":
        first[-1] = TileWindow(3, 1, True, (Extent(2, dtype.itemsize // 2, 0, 2),) * tensors)
    most = _MOST_POINTS[sum(slide.short is not None for slide in slides)]
    shifts = tuple(sum(slide.shift(tensor) for slide in slides) for tensor in range(tensors))
    for tiles in product(*(slide.tiles(most) for slide in slides)):
        own = [x for at in range(len(slides)) for x in slides[at].axes(tiles[at], len(first) + at)]
        axes = [[*own[::-1], *x] if at == tiled else x for at, x in enumerate(plain)]
        windows = (x.window(tile, tiled == K) for x, tile in zip(slides, tiles, strict=True))
        filled = tuple(tuple(x or [TileAxis(1, (0,) * tensors)]) for x in axes)
        tiling = WinogradTiling(swapped, lanes, (*first, *windows), filled, shifts)
        if tiling.points > 1:
            yield tiling


class _Slide(NamedTuple):
    """One bounded axis of the data. Places along it are counted in steps of the long index."""

    bound: Bound
    long: TileAxis
    short: TileAxis | None = None

    @property
    def taps(self) -> int:
        return self.short.extent if self.short else 1

    @property
    def dilation(self) -> int:
        """It is negative where the short index runs backwards."""
        return self.short.moves[0] // self.long.moves[0] if self.short else 1

    def tiles(self, most_points: int) -> list[int]:
        """Lists the shortest tile that covers the long index in each number of them."""
        if not self.short:
            return [1]
        places = ceil_div(self.long.extent, abs(self.dilation))
        lengths = range(2, most_points - self.taps + 2)
        return sorted({max(2, ceil_div(places, ceil_div(places, length))) for length in lengths})

    def shift(self, tensor: int) -> int:
        return (
            self.short.strides[tensor] * (self.taps - 1) if self.short and self.dilation < 0 else 0
        )

    def axes(self, tile: int, window: int) -> list[TileAxis]:
        """Returns the residues of any dilation, and then the tiles."""
        gap, (extent, strides, _) = abs(self.dilation), self.long

        def axis(count: int, step: int) -> TileAxis:
            moves = tuple(step * (at == window) for at in range(WINDOWS))
            return TileAxis(count, tuple(step * stride for stride in strides), moves)

        return [axis(min(gap, extent), 1), axis(ceil_div(extent, tile * gap), tile * gap)]

    def window(self, tile: int, sums_tiles: bool) -> TileWindow:
        gap, taps, (extent, strides, (step,)) = abs(self.dilation), self.taps, self.long
        reach, (_, start, length) = gap * (taps - 1), self.bound
        start -= step * reach * (self.dilation < 0)
        if step < 0:
            step, start = -step, length - 1 - start
        low, high = max(0, -(start // step)), min(extent + reach, ceil_div(length - start, step))
        extents = [Extent(tile + taps - 1, gap * strides[A], low, high)]
        for tensor in range(B, len(strides)):
            if (tensor == B) == sums_tiles:
                extents.append(Extent(tile, gap * strides[tensor], 0, extent))
            else:
                stride = self.short.strides[tensor] * self.dilation // gap if self.short else 0
                extents.append(Extent(taps, stride, 0, reach + 1))
        return TileWindow(tile + taps - 1, gap, False, tuple(extents))
