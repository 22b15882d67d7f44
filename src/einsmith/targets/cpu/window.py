"""Candidate schedules for the window kernel (kernels/window.c), and their cost.

It takes a view in which one operand has bounds, on every axis along which a window slides.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import gcd, prod
from operator import floordiv

from einsmith.planning.view import A, Axis, B, Bound, C, View
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.geometry import Geometry, ceil_div
from einsmith.targets.cpu.lanes import ALTERNATE_STORE_CYCLES, with_stalls, writes_alternate
from einsmith.targets.cpu.machine import DRAM, LINE_BYTES
from einsmith.targets.cpu.packed import best_tile
from einsmith.targets.cpu.packed_blocks import is_distant
from einsmith.targets.cpu.schedule import Access, Dimension, Estimate, Group, Halo, Schedule
from einsmith.targets.cpu.source import WINDOW_DIMENSIONS

_MAX_TAPS = 32 << 10
_MAX_COPY_BYTES = 4 << 20
_TALLEST_TILE = 8
_MANY_CHANNELS = 5  # from here on, sharing the copy beats sharing the weights
_CYCLES_PER_TILE = 16
_CYCLES_PER_BLOCK = 500


def candidates(g: Geometry, threads: int) -> Iterator[tuple[float, Callable[[], "Candidate"]]]:
    """Vectors lie along the result's fastest axis, the windowed operand's, or one of the image."""
    view = g.view
    if not view.has_b or g.parts > 1 or g.count(g.k) > _MAX_TAPS or any(view.conjugates):
        return
    a, *others = {bound.tensor for bound in view.bounds}
    sliding = [axis for axis in g.axes if any(axis.moves)]
    plain_taps = [axis for axis in view.k if axis.strides[a] and axis not in sliding]
    if others or len(view.bounds) + len(plain_taps) + 2 > WINDOW_DIMENSIONS:
        return
    for axis in sliding:
        (move, *more), is_tap = filter(None, axis.moves), axis in view.k
        if more or not axis.strides[a] or (move < 0 and not is_tap):
            return
    g = Geometry(view := _thinned(view), g.machine)
    outputs = view.batch + view.m + view.n

    def filled(axis: Axis) -> float:
        return axis.extent / (ceil_div(axis.extent, g.lanes) * g.lanes)

    image = sorted((x for x in outputs if any(x.moves)), key=lambda axis: abs(axis.strides[a]))
    fullest = [x for x in image if filled(x) > 1.15 * filled(image[0])]
    fastest = [g.axes[g.fastest[t]] for t in (C, a) if g.fastest[t] >= 0]
    of_b = [x for x in outputs if not x.strides[a] and x.strides[A + B - a]]
    channels = max(of_b, key=lambda axis: axis.extent, default=None)
    groups = [x for x in view.batch if image and filled(x) > 1.15 * filled(image[0])]
    for lanes in dict.fromkeys(
        [*fastest, *image[:1], *sorted(fullest, key=filled)[-1:], *groups[:1]]
    ):
        rivals = [x for x in outputs if x != lanes and any(map(min, x.moves, lanes.moves))]
        if lanes in outputs and lanes.strides[a] and not rivals:
            at_best = view.multiply_adds / g.lanes / filled(lanes) / 2
            rows = None if lanes.strides[A + B - a] else channels
            if rows:
                yield at_best, partial(Candidate, g, a, lanes, rows, threads)
            if not rows or rows.extent < _MANY_CHANNELS:
                yield at_best, partial(Candidate, g, a, lanes, None, threads)


def _thinned(view: View) -> View:
    """Without the positions that no window reaches, as where stride and dilation are both 2."""
    steps = [gcd(*moves) or 1 for moves in zip(*(axis.moves for axis in view.axes), strict=True)]

    def thinned(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(x._replace(moves=tuple(map(floordiv, x.moves, steps))) for x in axes)

    bounds = tuple(
        Bound(tensor, start // step, ceil_div(extent - start % step, step))
        for (tensor, start, extent), step in zip(view.bounds, steps, strict=True)
    )
    batch, m, n, k = map(thinned, (view.batch, view.m, view.n, view.k))
    return replace(view, batch=batch, m=m, n=n, k=k, bounds=bounds)


def _forwards(tap: Axis) -> Axis:
    if min(tap.moves) >= 0:
        return tap
    a, b, c = tap.strides
    return tap._replace(strides=(-a, -b, c), moves=tuple(-move for move in tap.moves))


class Candidate:
    def __init__(
        self, g: Geometry, a: int, lanes: Axis, channels: Axis | None, threads: int
    ) -> None:
        """With `channels`, those are the rows, and the planes are what the rows would have been."""
        self._g, self._a, self._b = g, a, A + B - a
        view, b = g.view, self._b
        self._packs_b, self._has_channels = bool(lanes.strides[b]), channels is not None
        absent = Axis((), 1, (0, 0, 0), (0,) * len(view.extra_dtypes), (0,) * len(view.bounds))
        others = [x for x in view.batch + view.m + view.n if x != lanes]
        others.sort(key=lambda axis: abs(axis.strides[C]))
        rows = max(
            (x for x in others if x.strides[a] and not x.strides[b]),
            key=lambda axis: min(axis.extent, 6),
            default=absent,
        )
        # Planes share the copy or the packed weights; and one more dimension is all there is.
        is_full = not any(lanes.moves) and not any(rows.moves)
        planes = next(
            (
                x
                for x in others
                if x != rows
                and not (self._packs_b and x.strides[b])
                and not (is_full and x.strides[a] and not any(x.moves))
            ),
            absent,
        )
        if channels:
            rows, planes = channels, rows
        self._outputs = [lanes, rows, planes, *(x for x in others if x not in (rows, planes))]
        self._taps = sorted(
            map(_forwards, view.k),
            key=lambda tap: (
                not self._slides(tap, rows),
                not any(map(min, tap.moves, lanes.moves)),
            ),
        )
        is_sliding = self._taps and self._slides(self._taps[0], rows)
        self._sliding_taps = self._taps[0].extent if is_sliding else 1
        self._blocks = self._choose_blocks(threads)
        self.estimate = self._estimate()

    @staticmethod
    def _slides(tap: Axis, rows: Axis) -> bool:
        return any(tap.moves) and tap.moves == rows.moves

    def _sources(self) -> list[int | Axis]:
        """What each dimension of the copy is: a bound by its number, or an axis that has none."""
        spanned = [x for x in self._outputs[:3] + self._taps if x.strides[self._a]]
        found = [next((at for at, y in enumerate(x.moves) if y), x) for x in spanned]
        first, *rest = dict.fromkeys([*found, *range(len(self._g.view.bounds))])
        return [first, *sorted(rest, key=lambda source: abs(self._stride(source)))]

    def _stride(self, source: int | Axis) -> int:
        if isinstance(source, Axis):
            return source.strides[self._a]
        moving = (x for x in self._g.axes if x.moves[source])
        return next((x.strides[self._a] // x.moves[source] for x in moving), 0)

    @staticmethod
    def _move(axis: Axis, source: int | Axis) -> int:
        return int(axis == source) if isinstance(source, Axis) else axis.moves[source]

    def _halo(self, blocks: list[int]) -> Halo:
        g, sources = self._g, self._sources()
        spans = [*zip(self._outputs, blocks, strict=False), *((x, x.extent) for x in self._taps)]
        turned = [tap for tap in g.view.k if min(tap.moves) < 0]
        phases, pitch = self._move(self._outputs[0], sources[0]), g.scalar_bytes
        dimensions: list[Dimension] = []
        for source in sources:
            bound = (
                Bound(0, 0, source.extent) if isinstance(source, Axis) else g.view.bounds[source]
            )
            start = bound.start + sum(self._move(x, source) * (x.extent - 1) for x in turned)
            length = 1 + sum(self._move(axis, source) * (size - 1) for axis, size in spans)
            length = length if dimensions else ceil_div(length, phases)
            dimensions.append(Dimension(start, bound.extent, length, self._stride(source), pitch))
            pitch *= length
            pitch += -pitch % g.machine.isa.vector_bytes
        dimensions[0] = dimensions[0]._replace(pitch=pitch)
        dimensions += [Dimension(0, 1, 1, 0, 0)] * (WINDOW_DIMENSIONS - len(dimensions))
        a, b = (sum(x.strides[t] * (x.extent - 1) for x in turned) for t in (self._a, self._b))
        # The last vector that is written or read may reach past the end.
        size = pitch * phases + LINE_BYTES
        return Halo((a, b), self._sliding_taps, phases, size, tuple(dimensions))

    def _choose_blocks(self, threads: int) -> list[int]:
        """The copy grows along whichever axis makes its halo count least, while it stays small."""
        g = self._g
        extents = [axis.extent for axis in self._outputs[:3]]
        units = [g.lanes, _TALLEST_TILE, 1]
        vectors = 4 if self._packs_b and g.first_level is not DRAM else 32  # DRAM wants long runs
        is_adjacent = self._outputs[0].strides[self._a] == g.itemsize[self._a]
        if self._packs_b and not is_adjacent:  # each lane then has a run of its own
            vectors = 1
        rows = _TALLEST_TILE
        if self._has_channels:  # their weights stay in L2
            rows = max(rows, g.machine.l2_bytes // 3 // (g.count(g.k) * g.itemsize[self._b]))
            vectors = 6 if is_adjacent else 3
        blocks = [min(extents[0], vectors * g.lanes), min(extents[1], rows), 1]
        share = prod(axis.extent for axis in self._outputs) // (4 * threads)
        size = self._halo(blocks).bytes
        while True:
            options = []
            for at, extent in enumerate(extents):
                if blocks[at] < extent and not (self._has_channels and at == 1):
                    wider = [*blocks[:at], min(extent, 2 * blocks[at]), *blocks[at + 1 :]]
                    grown = self._halo(wider).bytes
                    each = grown / prod(wider) / (size / prod(blocks))
                    room = g.machine.l2_bytes // (4 if each < 0.88 else 16)
                    is_too_few = self._has_channels and self._vectors_in(blocks) < 6
                    if is_too_few or (grown <= room and (prod(wider) <= share or grown < 8 << 10)):
                        options.append((round(each, 2), at, grown, wider))
            if not options:
                break
            _, _, size, blocks = min(options)
        return [
            min(extent, ceil_div(ceil_div(extent, ceil_div(extent, block)), unit) * unit)
            for extent, block, unit in zip(extents, blocks, units, strict=True)
        ]

    def _vectors_in(self, blocks: list[int]) -> int:
        return ceil_div(blocks[0], self._g.lanes) * blocks[2]

    def _tile(self) -> tuple[tuple[int, int], float, float]:
        """Also its cycles for one vector and one tap, and its own for one vector."""
        isa, rows = self._g.machine.isa, self._blocks[1]
        straddling = any(self._outputs[0].moves) * isa.vector_bytes / LINE_BYTES
        if self._has_channels:
            vectors = self._vectors_in(self._blocks)
            (mr, nv), cycles, tiles = best_tile(isa, rows, max(vectors, 2))
            loading = (straddling + 1) / min(mr, rows) + 1 / min(nv, vectors) + 2 * tiles
            return (mr, nv), max(cycles, loading / 2), (_CYCLES_PER_TILE + 18 * nv) * tiles + 1
        height = rows / ceil_div(rows, _TALLEST_TILE)
        in_triples = 1 - self._sliding_taps % 3 / self._sliding_taps
        loads = 1 - in_triples * (1 - (height + 2) / (3 * height)) + 1 / height
        each_tap = max(0.5, loads * (1 + straddling) / 2, 4 / height)
        return (_TALLEST_TILE, 1), each_tap, _CYCLES_PER_TILE / height

    def _copying_cycles(self, halo: Halo) -> float:
        g, (row, next_row, *_) = self._g, halo.dimensions
        size, vectors = g.itemsize[self._a], ceil_div(row.length, g.lanes)
        spacing = row.stride * halo.phases / size
        if spacing == 1 or (spacing == 2 and g.native[self._a]):
            each_row = 4 + vectors * 2.5 * spacing
        elif row.stride == size and row.length >= g.lanes + 2 and g.native[self._a]:
            each_row = 10 + self._transposing_cycles(halo.phases, vectors)
        elif next_row.stride == size and next_row.length > 1 and g.native[self._a]:
            each_row = self._transposing_cycles(next_row.length, vectors)
        else:
            each_row = 4 + row.length * 1.5
        return halo.phases * prod(x.length for x in halo.dimensions[1:]) * each_row

    def _transposing_cycles(self, rows: int, vectors: int) -> float:
        """For each row."""
        g = self._g
        return (30 + ceil_div(rows, g.piece_lanes) * vectors * (6 + 1.2 * g.lanes)) / rows

    def _packing_cycles(self) -> float:
        """Of the weights, which stay packed only while the blocks keep to the same ones."""
        g, lanes = self._g, self._outputs[0]
        if not self._packs_b or (lanes.extent <= self._blocks[0] and len(g.batch) == 1):
            return 0
        each = 1.3 if lanes.strides[self._b] == g.itemsize[self._b] else 0.5 * g.lanes
        return self._block_count() * ceil_div(self._blocks[0], g.lanes) * g.count(g.k) * each

    def _storing_cycles(self) -> float:
        """For one vector."""
        g, (lanes, rows, *_) = self._g, self._outputs
        if lanes.strides[C] == g.itemsize[C]:
            return 2.5
        if writes_alternate(g, lanes.strides[C]):
            return ALTERNATE_STORE_CYCLES
        adjacent = min(self._blocks[1], g.piece_lanes) if rows.strides[C] == g.itemsize[C] else 1
        is_transposed = g.native[C] and (adjacent == g.piece_lanes or g.machine.isa.masked_stores)
        return 1.6 * g.lanes / (adjacent if is_transposed else 1)

    def _block_count(self) -> int:
        blocks = self._blocks + [1] * (len(self._outputs) - 3)
        return prod(ceil_div(x.extent, size) for x, size in zip(self._outputs, blocks, strict=True))

    def _estimate(self) -> Estimate:
        g, lanes, halo = self._g, self._outputs[0], self._halo(self._blocks)
        if halo.bytes > _MAX_COPY_BYTES:
            return Estimate(float("inf"), 0, 0, 0)
        vectors = ceil_div(lanes.extent, g.lanes) * prod(x.extent for x in self._outputs[1:])
        _, each_tap, each_tile = self._tile()
        refetched = max(0, self._block_count() * halo.bytes - g.bytes[self._a])
        memory = sum(g.bytes) * 1.15 / g.first_level.bytes_per_cycle
        memory += refetched / g.own_level[self._a].bytes_per_cycle
        arithmetic = vectors * g.count(g.k) * each_tap
        copying = self._block_count() * self._copying_cycles(halo)
        if g.own_level[self._a] is DRAM and halo.dimensions[0].stride != g.itemsize[self._a]:
            copying = with_stalls(copying, arithmetic)
        copying += self._packing_cycles()
        storing = vectors * self._storing_cycles()
        if lanes.strides[C] != g.itemsize[C] and is_distant(g, C):
            storing = with_stalls(storing, arithmetic)
        return Estimate(
            arithmetic,
            copying + storing + vectors * each_tile + self._block_count() * _CYCLES_PER_BLOCK,
            memory,
            sum(g.bytes),
        )

    def schedule(self, threads: int) -> Schedule:
        g, sources = self._g, self._sources()
        dealt = tasks.deal([tasks.Divisible(self._block_count(), 0)], self.estimate.cycles, threads)

        def in_dimensions(axes: list[Axis]) -> tuple[Axis, ...]:
            unused = (0,) * (WINDOW_DIMENSIONS - len(sources))
            return tuple(
                x._replace(moves=(*(self._move(x, y) for y in sources), *unused)) for x in axes
            )

        blocks = (*self._blocks, *[1] * (len(self._outputs) - 3))
        is_far = g.first_level is DRAM
        return Schedule(
            "window",
            g.view,
            g.machine,
            swapped=self._a == B,
            groups=(
                Group("outputs", in_dimensions(self._outputs), blocks, 1, dealt.parts[0]),
                Group("depth", in_dimensions(self._taps), tuple(x.extent for x in self._taps)),
            ),
            vector_group=0,
            access=(Access.PACKED, Access.PACKED if self._packs_b else Access.BROADCAST),
            prefetches=(
                is_far and self._a == A,
                is_far and self._a == B,
                is_far or is_distant(g, C),
            ),
            threads=dealt.threads,
            estimate=self.estimate,
            cycles=dealt.cycles,
            tile=self._tile()[0],
            halo=self._halo(self._blocks),
        )
