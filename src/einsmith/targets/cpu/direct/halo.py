"""The copy that the direct kernel makes of what a block's windows cover (halo.h)."""

from dataclasses import replace
from itertools import accumulate
from math import gcd, prod
from operator import floordiv, mul

from einsmith.integers import ceil_div, round_up
from einsmith.planning.view import A, Axis, B, Bound, View
from einsmith.targets.cpu.geometry import Blocks, Geometry, fetched_bytes
from einsmith.targets.cpu.machine import LINE_BYTES
from einsmith.targets.cpu.schedule import Halo, HaloDimension, RowLayout
from einsmith.targets.cpu.source import HALO_DIMENSIONS

# A dimension comes from a bound, given by its number, or from an axis that has no bound.
_Source = int | Axis


def without_unread_positions(view: View) -> View:
    """Drops the positions that no window reaches, as where stride and dilation are both 2."""
    steps = [gcd(*(x.moves[at] for x in view.axes)) or 1 for at in range(len(view.bounds))]
    batch, m, n, k = (
        tuple(x._replace(moves=tuple(map(floordiv, x.moves, steps))) for x in axes)
        for axes in (view.batch, view.m, view.n, view.k)
    )
    bounds = tuple(
        Bound(tensor, start // step, ceil_div(extent - start % step, step))
        for (tensor, start, extent), step in zip(view.bounds, steps, strict=True)
    )
    return replace(view, batch=batch, m=m, n=n, k=k, bounds=bounds)


def move_together(one: Axis, other: Axis) -> bool:
    return any(map(min, one.moves, other.moves))


def _slides(tap: Axis, rows: Axis) -> bool:
    return any(tap.moves) and tap.moves == rows.moves


def _forwards(tap: Axis) -> Axis:
    if min(tap.moves) >= 0:
        return tap
    a, b, c = tap.strides
    return tap._replace(strides=(-a, -b, c), moves=tuple(-move for move in tap.moves))


def _move(axis: Axis, source: _Source) -> int:
    return int(axis == source) if isinstance(source, Axis) else axis.moves[source]


class HaloCopy:
    """The copy of tensor `a` for blocks that span three axes: the lanes, rows and planes."""

    def __init__(self, g: Geometry, a: int, spanned: list[Axis]) -> None:
        self._g, self._a, self._spanned = g, a, spanned
        lanes, rows, _ = spanned
        self.taps = sorted(
            map(_forwards, g.view.k),
            key=lambda tap: (not _slides(tap, rows), not move_together(tap, lanes)),
        )
        is_sliding = self.taps and _slides(self.taps[0], rows)
        self.sliding_taps = self.taps[0].extent if is_sliding else 1
        reading = [x for x in spanned + self.taps if x.strides[a]]
        found = [next((at for at, move in enumerate(x.moves) if move), x) for x in reading]
        first, *rest = dict.fromkeys([*found, *range(len(g.view.bounds))])
        self._sources = [first, *sorted(rest, key=lambda source: abs(self._stride(source)))]
        self._phases = _move(lanes, first)
        turned = [tap for tap in g.view.k if min(tap.moves) < 0]
        in_a, in_b = (sum(x.strides[t] * (x.extent - 1) for x in turned) for t in (a, A + B - a))
        self._shifts = in_a, in_b
        self._of_one_output = [self._dimension(source, turned) for source in self._sources]
        self._moves = [[_move(axis, source) for axis in spanned] for source in self._sources]

    def _dimension(self, source: _Source, turned: list[Axis]) -> HaloDimension:
        bound = (
            Bound(0, 0, source.extent) if isinstance(source, Axis) else self._g.view.bounds[source]
        )
        start = bound.start + sum([_move(x, source) * (x.extent - 1) for x in turned])
        length = 1 + sum([_move(x, source) * (x.extent - 1) for x in self.taps])
        return HaloDimension(start, bound.extent, length, self._stride(source), 0)

    def _stride(self, source: _Source) -> int:
        if isinstance(source, Axis):
            return source.strides[self._a]
        moving = (x for x in self._g.axes if x.moves[source])
        return next((x.strides[self._a] // x.moves[source] for x in moving), 0)

    def _lengths_and_pitches(self, blocks: Blocks) -> tuple[list[int], list[int]]:
        """Each pitch is the bytes of a dimension and those inside it, in one phase."""
        lanes, rows, planes = blocks[0] - 1, blocks[1] - 1, blocks[2] - 1
        lengths = [
            own.length + x * lanes + y * rows + z * planes
            for own, (x, y, z) in zip(self._of_one_output, self._moves, strict=True)
        ]
        lengths[0] = ceil_div(lengths[0], self._phases)
        row = round_up(lengths[0] * self._g.scalar_bytes, self._g.machine.isa.vector_bytes)
        return lengths, list(accumulate(lengths[1:], mul, initial=row))

    def bytes(self, blocks: Blocks) -> int:
        """The last vector that is written or read may reach past the end."""
        return self._lengths_and_pitches(blocks)[1][-1] * self._phases + LINE_BYTES

    def halo(self, blocks: Blocks) -> Halo:
        (lengths, pitches), phases = self._lengths_and_pitches(blocks), self._phases
        dimensions = [
            HaloDimension(own.start, own.extent, lengths[at], own.stride, pitches[at - 1])
            for at, own in enumerate(self._of_one_output)
        ]
        dimensions += [HaloDimension(0, 1, 1, 0, 0)] * (HALO_DIMENSIONS - len(dimensions))
        layout = self._layout(dimensions[0].stride * phases, dimensions[1].stride)
        size = self.bytes(blocks)
        return Halo(self._shifts, self.sliding_taps, phases, size, layout, tuple(dimensions))

    def _layout(self, spacing: int, between_rows: int) -> RowLayout:
        size = self._g.itemsize[self._a]
        if spacing == size:
            return RowLayout.ADJACENT_ROW
        if spacing == 2 * size and self._g.native[self._a]:
            return RowLayout.ALTERNATE_ROW
        return RowLayout.INTERLEAVED_ROW if between_rows == size else RowLayout.SCATTERED_ROW

    def in_dimensions(self, axes: list[Axis]) -> tuple[Axis, ...]:
        """Returns the axes with moves along the copy's dimensions, not the view's bounds."""
        unused = (0,) * (HALO_DIMENSIONS - len(self._sources))
        return tuple(
            x._replace(moves=(*(_move(x, source) for source in self._sources), *unused))
            for x in axes
        )

    def fetched(self, halo: Halo) -> int:
        """Returns the bytes that one block brings into the cache."""
        row, *others = halo.dimensions
        lengths = [(row, row.length * halo.phases), *((x, x.length) for x in others)]
        box = [(x.stride, min(length, x.extent)) for x, length in lengths]
        return fetched_bytes(box, self._g.itemsize[self._a])[1]

    def cycles(self, halo: Halo) -> float:
        """Returns the cycles to copy one block. The cases are those of `copy_box` in halo.h."""
        g, (row, next_row, *_) = self._g, halo.dimensions
        size, is_native, costs = g.itemsize[self._a], g.native[self._a], g.costs.direct
        vectors, spacing = ceil_div(row.length, g.lanes), row.stride * halo.phases / size

        def transposing(rows: int) -> float:
            if rows == spacing == 3 and row.length >= g.lanes and g.machine.isa.copies_thirds:
                return costs.thirds_cycles + vectors * costs.thirds_vector_cycles
            each = costs.transpose_vector_cycles + costs.transpose_lane_cycles * g.lanes
            return (costs.transpose_cycles + ceil_div(rows, g.per_lane128) * vectors * each) / rows

        if spacing == 1 or (spacing == 2 and is_native):
            each_row = costs.row_cycles + vectors * costs.row_vector_cycles * spacing
        elif row.stride == size and row.length >= g.lanes + 2 and is_native:
            each_row = costs.phase_cycles + transposing(halo.phases)
        elif next_row.stride == size and next_row.length > 1 and is_native:
            each_row = transposing(next_row.length)
        else:
            each_row = costs.row_cycles + row.length * costs.row_element_cycles
        return halo.phases * prod(x.length for x in halo.dimensions[1:]) * each_row
