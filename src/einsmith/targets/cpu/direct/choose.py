"""Lists the direct convolution kernel's candidate schedules, and estimates their cost.

The kernel takes a view in which one operand has bounds on every axis along which a window slides.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf, prod

from einsmith.integers import ceil_div
from einsmith.planning.view import A, Axis, B, C
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.direct.halo import HaloCopy, move_together, without_unread_positions
from einsmith.targets.cpu.geometry import Blocks, Geometry
from einsmith.targets.cpu.lanes import with_stalls, writes_alternate
from einsmith.targets.cpu.machine import LINE_BYTES
from einsmith.targets.cpu.microkernels import best_tile
from einsmith.targets.cpu.schedule import (
    CpuAxisGroup,
    CpuEstimate,
    CpuSchedule,
    OperandAccess,
    make_estimate,
)
from einsmith.targets.cpu.source import HALO_DIMENSIONS

_MAX_TAPS, _TAP_BYTES = 32 << 10, 16
_MAX_COPY_BYTES, _MAX_PACKED_BYTES = 4 << 20, 2 << 20
_MANY_CHANNELS = 5  # With this many, sharing the copy beats sharing the weights.
_FULLER = 1.15  # Another axis is tried if it fills this many times more lanes.
_ENOUGH_ROWS, _WIDE_TILE = 6, 3  # A tile wants this many rows, or if it is wide, vectors.
_FEW_ROWS = 4  # A tile with so few keeps three sets of sums.
_LONG_RUN_VECTORS, _CACHED_RUN_VECTORS = 32, 4
_WEIGHTS_IN_L2 = 3  # L2 has room for this many blocks of weights.
# L2 has room for this many copies, or for fewer where growing cuts the halo to this share.
_COPIES_IN_L2, _AMORTISED_COPIES_IN_L2, _AMORTISED = 16, 4, 0.88
_TINY_COPY_BYTES = 8 << 10  # A block grows this far even if that leaves threads too few.


def direct_candidates(g: Geometry) -> Iterator[tuple[float, Callable[[int], "DirectCandidate"]]]:
    if not _is_taken(g):
        return
    g = Geometry(view := without_unread_positions(g.view), g.machine)
    a, outputs = view.bounds[0].tensor, view.batch + view.m + view.n
    of_weights = [x for x in outputs if not x.strides[a] and x.strides[A + B - a]]
    for lanes in _lane_axes(g, a):
        rivals = [x for x in outputs if x != lanes and move_together(x, lanes)]
        if lanes not in outputs or not lanes.strides[a] or rivals:
            continue
        at_best = (
            view.multiply_adds / g.lanes / _filled(g, lanes) / g.costs.core.multiply_adds_per_cycle
        )
        channels = max(of_weights, key=lambda axis: axis.extent, default=None)
        if channels and not lanes.strides[A + B - a]:
            yield at_best, partial(DirectCandidate, g, a, lanes, channels)
            if channels.extent >= _MANY_CHANNELS:
                continue
        yield at_best, partial(DirectCandidate, g, a, lanes, None)


def _is_taken(g: Geometry) -> bool:
    view = g.view
    if not view.has_b or g.parts > 1 or g.count(g.k_axes) > _MAX_TAPS or any(view.conjugates):
        return False
    a, *others = {bound.tensor for bound in view.bounds}
    sliding = [axis for axis in g.axes if any(axis.moves)]
    plain_taps = [axis for axis in view.k if axis.strides[a] and axis not in sliding]
    for axis in sliding:
        (move, *more), is_tap = filter(None, axis.moves), axis in view.k
        if more or not axis.strides[a] or (move < 0 and not is_tap):
            return False
    return not others and len(view.bounds) + len(plain_taps) + 2 <= HALO_DIMENSIONS


def _filled(g: Geometry, axis: Axis) -> float:
    return axis.extent / (ceil_div(axis.extent, g.lanes) * g.lanes)


def _lane_axes(g: Geometry, a: int) -> list[Axis]:
    """Returns the fastest axes of the result, input and image, and any that waste fewer lanes."""
    view = g.view
    axes = [g.axes[g.fastest[t]] for t in (C, a) if g.fastest[t] >= 0]
    if image := [x for x in view.batch + view.m + view.n if any(x.moves)]:
        axes.append(fastest := min(image, key=lambda axis: abs(axis.strides[a])))
        others = (max(image, key=partial(_filled, g)), *view.batch[:1])
        axes += [x for x in others if _filled(g, x) > _FULLER * _filled(g, fastest)]
    return list(dict.fromkeys(axes))


class DirectCandidate:
    def __init__(
        self, g: Geometry, a: int, lanes: Axis, channels: Axis | None, threads: int
    ) -> None:
        """If `channels` is given, it supplies the rows, and the image's rows become the planes."""
        self._g, self._a, self._b = g, a, A + B - a
        view, b = g.view, self._b
        self._packs_b, self._has_channels = bool(lanes.strides[b]), channels is not None
        absent = Axis((), 1, (0, 0, 0), (0,) * len(view.extra_dtypes), (0,) * len(view.bounds))
        others = [x for x in view.batch + view.m + view.n if x != lanes]
        others.sort(key=lambda axis: abs(axis.strides[C]))
        enough = _WIDE_TILE if channels else _ENOUGH_ROWS  # Planes only share their halo.
        rows = max(
            (x for x in others if x.strides[a] and not x.strides[b]),
            key=lambda axis: min(axis.extent, enough),
            default=absent,
        )
        # Planes share the copy or the packed weights. The copy has room for one more dimension.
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
        self._copy = HaloCopy(g, a, self._outputs[:3])
        self._blocks = self._choose_blocks(threads)
        self._halo = self._copy.halo(self._blocks)
        self.estimate = self._estimate()

    def _first_blocks(self) -> Blocks:
        g, (lanes, rows, *_) = self._g, self._outputs
        is_adjacent = lanes.strides[self._a] == g.itemsize[self._a]
        vectors, height = _LONG_RUN_VECTORS, g.machine.isa.tallest_tile(1)
        if self._has_channels:  # The channels' weights stay in L2.
            fitting = (
                g.machine.l2_bytes // _WEIGHTS_IN_L2 // (g.count(g.k_axes) * g.itemsize[self._b])
            )
            vectors, height = _WIDE_TILE * (2 if is_adjacent else 1), max(height, fitting)
        elif self._packs_b and not is_adjacent:  # Each lane then has a run of its own.
            vectors = 1
        elif self._packs_b:  # DRAM is fastest in long runs.
            vectors = _LONG_RUN_VECTORS if g.first_level is g.dram else _CACHED_RUN_VECTORS
            vectors = min(vectors, self._most_vectors())
        return [min(lanes.extent, vectors * g.lanes), min(rows.extent, height), 1]

    def _most_vectors(self) -> int:
        """Returns how many vectors a block may have, if each one has packed weights."""
        g = self._g
        return max(1, _MAX_PACKED_BYTES // (g.count(g.k_axes) * g.machine.isa.vector_bytes))

    def _choose_blocks(self, threads: int) -> Blocks:
        """Grows the block along the axis that amortises its halo best, while the copy is small."""
        g = self._g
        extents = [axis.extent for axis in self._outputs[:3]]
        units, blocks = [g.lanes, g.machine.isa.tallest_tile(1), 1], self._first_blocks()
        most = [
            min(extents[0], self._most_vectors() * g.lanes) if self._packs_b else extents[0],
            blocks[1] if self._has_channels else extents[1],
            extents[2],
        ]
        share = prod(axis.extent for axis in self._outputs) // (tasks.BLOCKS_PER_THREAD * threads)
        if threads > tasks.FEW_THREADS:
            for at, least in ((0, _WIDE_TILE * g.lanes), (1, units[1])):
                blocks[at] = min(blocks[at], max(least, share * blocks[at] // prod(blocks)))
            most[1] = blocks[1] if self._has_channels else most[1]
        size = self._copy.bytes(blocks)
        while True:
            options = []
            for at, extent in enumerate(most):
                if blocks[at] < extent:
                    wider = [*blocks[:at], min(extent, 2 * blocks[at]), *blocks[at + 1 :]]
                    grown = self._copy.bytes(wider)
                    each = grown / prod(wider) / (size / prod(blocks))
                    copies = _AMORTISED_COPIES_IN_L2 if each < _AMORTISED else _COPIES_IN_L2
                    budget = g.machine.l2_bytes // copies
                    is_too_few = self._has_channels and self._vectors_in(blocks) < 2 * _WIDE_TILE
                    if is_too_few or (
                        grown <= budget and (prod(wider) <= share or grown < _TINY_COPY_BYTES)
                    ):
                        options.append((round(each, 2), at, grown, wider))
            if not options:
                break
            _, _, size, blocks = min(options)
        return [
            min(extent, ceil_div(ceil_div(extent, ceil_div(extent, block)), unit) * unit)
            for extent, block, unit in zip(extents, blocks, units, strict=True)
        ]

    def _vectors_in(self, blocks: Blocks) -> int:
        return ceil_div(blocks[0], self._g.lanes) * blocks[2]

    def _tile(self) -> tuple[tuple[int, int], float, float]:
        """Returns the tile, the cycles per vector and tap, and the tile's overhead per vector."""
        isa, rows = self._g.machine.isa, self._blocks[1]
        core, costs = self._g.costs.core, self._g.costs.direct
        straddling = any(self._outputs[0].moves) * isa.vector_bytes / LINE_BYTES
        if self._has_channels:
            vectors = self._vectors_in(self._blocks)
            core = core._replace(issue_cycles=costs.wide_issue_cycles)  # Its loop is not unrolled.
            (mr, nv), cycles, tiles = best_tile(isa.microkernel, core, rows, max(vectors, 2))
            loading = (straddling + 1) / min(mr, rows) + 1 / min(nv, vectors) + 2 * tiles
            overhead = (costs.tile_cycles + costs.wide_column_cycles * nv) * tiles
            overhead += costs.wide_vector_cycles
            slowing = 1 + costs.overflow_share * self._overflow(mr, nv)
            return (mr, nv), slowing * max(cycles, loading / core.loads_per_cycle), overhead
        tallest = isa.tallest_tile(1)
        height = rows / ceil_div(rows, tallest)
        in_triples = 1 - self._copy.sliding_taps % 3 / self._copy.sliding_taps
        loads = 1 - in_triples * (1 - (height + 2) / (3 * height)) + 1 / height
        loading = loads * (1 + straddling) / core.loads_per_cycle
        waiting = core.latency_cycles / height / (3 if height <= _FEW_ROWS else 1)
        each_tap = max(1 / core.multiply_adds_per_cycle, loading, waiting)
        return (tallest, 1), each_tap, costs.tile_cycles / height

    def _overflow(self, mr: int, nv: int) -> float:
        """Returns how far a wide tile's copy, weights and taps crowd L1, from 0 to 1."""
        g, lanes = self._g, self._outputs[0]
        along = prod(x.extent for x in self._copy.taps if move_together(x, lanes))
        runs = min(along, self._halo.phases) * ceil_div(nv * g.lanes, self._blocks[0])
        copied = (nv * g.machine.isa.vector_bytes + runs * LINE_BYTES) / along
        read = g.count(g.k_axes) * (copied + mr * g.itemsize[self._b] + _TAP_BYTES)
        return min(1, max(0, read / g.machine.l1_bytes - 1 / 2))

    def _packing_cycles(self) -> float:
        """Returns the cycles to pack the weights, which is repeated whenever they change."""
        g, lanes = self._g, self._outputs[0]
        times = (
            1 if lanes.extent <= self._blocks[0] and len(g.batch_axes) == 1 else self._block_count()
        )
        costs, is_adjacent = g.costs.direct, lanes.strides[self._b] == g.itemsize[self._b]
        each = costs.packing_cycles if is_adjacent else costs.packing_lane_cycles * g.lanes
        return times * self._packed_vectors() * each

    def _packed_vectors(self) -> int:
        g = self._g
        return self._packs_b * ceil_div(self._blocks[0], g.lanes) * g.count(g.k_axes)

    def _spilling_cycles(self) -> float:
        """Returns the cycles lost where a block's copies outgrow L2 and are read back."""
        machine = self._g.machine
        scratch = self._halo.bytes + self._packed_vectors() * machine.isa.vector_bytes
        spilled = min(scratch, 2 * max(0, scratch - machine.l2_bytes // 2))
        moved = self._block_count() * machine.costs.direct.spill_passes * spilled
        return moved / machine.costs.memory.l3.bytes_per_cycle

    def _storing_cycles(self) -> float:
        """Returns the cycles to store one vector."""
        g, (lanes, rows, *_) = self._g, self._outputs
        if lanes.strides[C] == g.itemsize[C]:
            return g.costs.direct.store_cycles
        if writes_alternate(g, lanes.strides[C]):
            return g.costs.store.alternate_cycles
        adjacent = min(self._blocks[1], g.per_lane128) if rows.strides[C] == g.itemsize[C] else 1
        is_transposed = g.native[C] and (adjacent == g.per_lane128 or g.machine.isa.masked_stores)
        is_near = abs(lanes.strides[C]) < LINE_BYTES
        each_lane = g.costs.direct.near_lane_cycles if is_near else g.costs.direct.far_lane_cycles
        return each_lane * g.lanes / (adjacent if is_transposed else 1)

    def _block_count(self) -> int:
        blocks = self._blocks + [1] * (len(self._outputs) - 3)
        return prod(ceil_div(x.extent, size) for x, size in zip(self._outputs, blocks, strict=True))

    def _estimate(self) -> CpuEstimate:
        g, lanes, halo, costs = self._g, self._outputs[0], self._halo, self._g.costs.direct
        if halo.bytes > _MAX_COPY_BYTES:
            return make_estimate(g.costs, inf, 0, 0)
        vectors = ceil_div(lanes.extent, g.lanes) * prod(x.extent for x in self._outputs[1:])
        _, each_tap, each_tile = self._tile()
        refetched = max(0, self._block_count() * self._copy.fetched(halo) - g.bytes[self._a])
        memory = sum(g.bytes) * costs.pass_factor / g.first_level.bytes_per_cycle
        memory += costs.refetch_factor * refetched / g.own_level[self._a].bytes_per_cycle
        arithmetic = vectors * g.count(g.k_axes) * each_tap
        copying = self._block_count() * self._copy.cycles(halo)
        if g.own_level[self._a] is g.dram and halo.dimensions[0].stride != g.itemsize[self._a]:
            copying = with_stalls(g, copying, arithmetic)
        copying += self._packing_cycles() + self._spilling_cycles()
        storing = vectors * self._storing_cycles()
        if lanes.strides[C] != g.itemsize[C] and g.is_beyond_l2(C):
            storing = with_stalls(g, storing, arithmetic)
        return make_estimate(
            g.costs,
            arithmetic,
            copying + storing + vectors * each_tile + self._block_count() * costs.block_cycles,
            memory,
            sum(g.bytes),
        )

    def schedule(self, threads: int) -> CpuSchedule:
        g, copy = self._g, self._copy
        blocks = (*self._blocks, *[1] * (len(self._outputs) - 3))
        axes = zip((x.extent for x in self._outputs), blocks, strict=True)
        ways = [tasks.DivisibleGroup(self._block_count(), axes)]
        partition = tasks.partition(g.costs, ways, self.estimate.cycles, threads)
        is_hidden = (
            self._has_channels and self.estimate.bound == "arithmetic" and g.is_beyond_l2(self._a)
        )
        is_far = g.first_level is g.dram or is_hidden
        return CpuSchedule(
            "direct",
            g.view,
            g.machine,
            swapped=self._a == B,
            groups=(
                CpuAxisGroup(
                    "outputs", copy.in_dimensions(self._outputs), blocks, 1, partition.parts[0]
                ),
                CpuAxisGroup(
                    "k", copy.in_dimensions(copy.taps), tuple(x.extent for x in copy.taps)
                ),
            ),
            vector_group=0,
            access=(
                OperandAccess.PACKED,
                OperandAccess.PACKED if self._packs_b else OperandAccess.BROADCAST,
            ),
            prefetches=(
                is_far and self._a == A,
                is_far and self._a == B,
                is_far or g.is_beyond_l2(C),
            ),
            threads=partition.threads,
            estimate=self.estimate,
            cycles=partition.cycles,
            is_even=partition.is_even,
            tile=self._tile()[0],
            halo=self._halo,
        )
