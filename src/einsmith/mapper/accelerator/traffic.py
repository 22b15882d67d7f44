"""Counts the values that each stream of a mapping moves. docs/cost-model.md states these rules.

Where `is_factorflow` is tested, FactorFlow's rule has a fault that the default model repairs.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.nest import OUT, Count, Dataspace, SlidingWindow
from einsmith.mapper.accelerator.task import MappedLoop, MappedLoops, Stream, Task


class StreamTraffic(NamedTuple):
    """The values that a stream's parent sends down, and the partial sums that it takes back."""

    down: Count
    updates: Count


class SpatialLoops:
    """The spatial loops of a mapping."""

    def __init__(self, task: Task, loops: Sequence[Sequence[tuple[str, Count]]]) -> None:
        self.task = task
        self._levels = [(at, x, loops[at]) for at, x in task.architecture.fanouts.items()]
        self._extents: dict[tuple[int, int], dict[str, Count]] = {}

    @cached_property
    def steps(self) -> dict[str, Count]:
        """Returns the steps in time that each dimension takes. Some instances idle in its last."""
        spread = self.extents(-1, len(self.task.architecture.levels))
        return {name: ceil_div(size, spread[name]) for name, size in self.task.nest.sizes.items()}

    def _between(
        self, outer: int, inner: int
    ) -> Iterator[tuple[Fanout, Sequence[tuple[str, Count]]]]:
        return ((fanout, loops) for at, fanout, loops in self._levels if outer < at < inner)

    def extents(self, outer: int, inner: int) -> dict[str, Count]:
        if (outer, inner) not in self._extents:
            levels = (loops for _, loops in self._between(outer, inner))
            self._extents[outer, inner] = self.task.extents(levels)
        return self._extents[outer, inner]

    def instances(self, at: int) -> Count:
        """Counts the instances of a level that are in use."""
        return prod(n for _, loops in self._between(-1, at) for _, n in loops)

    def powered(self, at: int) -> Count:
        return prod(
            prod(n for _, n in loops) if fanout.power_gating else fanout.mesh
            for fanout, loops in self._between(-1, at)
        )

    def copies(self, operand: Dataspace, outer: int, inner: int) -> Count:
        """Counts the instances that have the same part of the operand."""
        levels = self._between(outer, inner)
        return prod(_irrelevant(loops, operand) for _, loops in levels)

    def penalty(self, stream: Stream, outer: int, inner: int) -> StreamTraffic:
        """Counts a value's transfers: one for each copy without multicast or reduction."""
        levels = [(x, _irrelevant(own, stream.operand)) for x, own in self._between(outer, inner)]
        return StreamTraffic(
            prod(copies for fanout, copies in levels if not fanout.multicasts(stream.role)),
            prod(copies for fanout, copies in levels if not fanout.reduction),
        )

    def sharers(self, stream: Stream) -> StreamTraffic:
        """Counts the children that take part in each of a parent's transfers."""
        _, operand, parent, child = stream
        if self.task.is_factorflow:  # It counts every copy, even one with a transfer of its own.
            return StreamTraffic(*[self.copies(operand, parent, child)] * 2)
        levels = [(x, _irrelevant(own, operand)) for x, own in self._between(parent, child)]
        return StreamTraffic(
            prod(copies for fanout, copies in levels if fanout.multicasts(stream.role)),
            prod(copies for fanout, copies in levels if fanout.reduction),
        )

    def transfers(self, stream: Stream, at: int) -> StreamTraffic:
        """Counts the tiles that cross the level `at` when each child of one instance gets one."""
        extents = self.extents(at, stream.child)
        parts = prod(extents[name] for name in stream.operand.dimensions)
        return StreamTraffic(*(parts * x for x in self.penalty(stream, at, stream.child)))

    def repeats(self, stream: Stream) -> StreamTraffic:
        """Returns the factors of a stream's traffic that no temporal loop changes."""
        task, (_, operand, parent, child) = self.task, stream
        if task.is_factorflow:  # It charges a bypass twice.
            after = _next_memory(task, parent)
            each, end = self.instances(parent), after if after < child else 0
        else:
            plain = prod(task.nest.sizes[name] for name in operand.plain)
            each, end = plain * self.copies(operand, -1, parent), child
        return StreamTraffic(*(each * x for x in self.penalty(stream, parent, end)))

    def imbalance(self, operand: Dataspace, at: int) -> Count:
        """Returns the busiest instance's share of an operand at a level, over the mean share."""
        outside, inside = self.extents(-1, at), self.extents(at, len(self.task.architecture.levels))
        ratio, sizes = 1.0, self.task.nest.sizes
        for name in operand.dimensions if self.task.remainders else ():
            idle = self.steps[name] * outside[name] * inside[name] - sizes[name]
            share = self.steps[name] * inside[name]
            share -= max(0, idle - (outside[name] - 1) * inside[name])
            ratio *= share * outside[name] / sizes[name]
        return ratio

    def hops(self, stream: Stream, at: int) -> StreamTraffic:
        """Counts the hops along the fanout `at` for each of the parent's transfers.

        Its instances lie in a line, in the order of the dimensions, and a shared value goes as
        far as its last copy.
        """
        ((fanout, loops),) = self._between(at - 1, at + 1)
        stride, nearest, spare = 1, 1.0, 0
        for name, factor in reversed(self.extents(at - 1, at + 1).items()):
            reach, stride = stride * (factor - 1), stride * factor
            if name in stream.operand.dimensions:
                nearest += reach / 2
            else:
                spare += reach
        copies = _irrelevant(loops, stream.operand)
        shared, apart = nearest + spare, copies * (nearest + spare / 2)
        each = self.copies(stream.operand, stream.parent, at)
        down, updates = self.penalty(stream, stream.parent, stream.child)
        inner = self.penalty(stream, at, stream.child)
        return StreamTraffic(
            each * inner.down / down * (shared if fanout.multicasts(stream.role) else apart),
            each * inner.updates / updates * (shared if fanout.reduction else apart),
        )

    def first_touches(self, stream: Stream) -> Count:
        """Counts the reads of an output that are saved because it starts from zero."""
        operand, parent = stream.operand, stream.parent
        each = self.copies(operand, -1, parent) * self.penalty(stream, parent, stream.child).down
        return _fresh(self.task, operand) * each

    def halo_blockers(self, stream: Stream, at: int) -> dict[str, Count]:
        """Returns the spatial extents that keep a window from reusing its halo at a memory."""
        return self.extents(
            at, _next_memory(self.task, at) if self.task.is_factorflow else stream.child
        )


def _fresh(task: Task, output: Dataspace) -> Count:
    """Counts the outputs that start from zero."""
    count = 0 if task.nest.bias else output.span(task.nest.sizes)
    return count if task.visits == 1 else count / task.visits


def _irrelevant(loops: Sequence[tuple[str, Count]], operand: Dataspace) -> Count:
    return prod(factor for name, factor in loops if name not in operand.dimensions)


def _next_memory(task: Task, at: int) -> int:
    architecture = task.architecture
    return next((x for x in architecture.memories if x > at), len(architecture.levels))


def _window_values(
    spread: SpatialLoops,
    stream: Stream,
    window: SlidingWindow,
    tile: Mapping[str, Count],
    swept: Mapping[str, Count],
) -> Count:
    """Counts what all the children fetch along a window, if they visit each of their tiles once.

    It is `window.span` summed over the tiles, less the halos. Where tiles are short, or narrower
    than the other dimension's step, it may be a little more.
    """
    sizes, outside = spread.task.nest.sizes, spread.extents(-1, stream.child)
    inside = spread.extents(stream.child, len(spread.task.architecture.levels))
    overlap = 1
    for name, step in zip(window.dimensions, window.steps[::-1], strict=True):
        tiles, sweeps = (
            outside[name] * ceil_div(spread.steps[name], x[name]) for x in (tile, swept)
        )
        gaps = max(0, step - tile[name] * inside[name]) * max(0, tiles - 2 * sweeps)
        overlap *= max(0, sizes[name] - step * sweeps - gaps)
    return prod(sizes[name] for name in window.dimensions) - overlap


def _tile_traffic(
    spread: SpatialLoops, stream: Stream, tile: Mapping[str, Count], swept: Mapping[str, Count]
) -> StreamTraffic:
    """Counts a stream's traffic under the default model.

    `tile` has the products of the temporal loops inside the first that moves the operand, and
    `swept` includes that loop if it has a halo.
    """
    operand, sizes = stream.operand, spread.task.nest.sizes
    values = prod(_window_values(spread, stream, x, tile, swept) for x in operand.windows)
    for name in sizes:
        if name not in operand.dimensions:
            values *= ceil_div(spread.steps[name], tile[name])
    down, updates = (values * x for x in spread.repeats(stream))
    if stream.role != OUT:
        return StreamTraffic(down, 0)
    return StreamTraffic(down - spread.first_touches(stream), updates)


def _traffic(task: Task, loops: MappedLoops, spread: SpatialLoops, stream: Stream) -> StreamTraffic:
    """Counts a stream's traffic.

    The child's tile stays until a relevant loop moves it, and each loop from there out fetches it
    again. A multiplier holds nothing.
    """
    operand, memories = stream.operand, task.architecture.memories
    inside: list[MappedLoop] = []
    for at in reversed([at for at in memories if at >= stream.parent and stream.child in memories]):
        for name, factor in reversed(loops[at]):
            if at < stream.child and name in operand.dimensions:
                tile, window = task.extents([inside]), operand.window_of(name)
                blockers = spread.halo_blockers(stream, at)
                has_halo = window and all(blockers[x] == 1 for x in window.dimensions)
                swept = tile | {name: tile[name] * factor} if has_halo else tile
                return _tile_traffic(spread, stream, tile, swept)
            inside.append((name, factor))
    return _tile_traffic(spread, stream, *[task.extents([inside])] * 2)


def _factorflow_traffic(
    task: Task, loops: MappedLoops, spread: SpatialLoops, stream: Stream
) -> StreamTraffic:
    """Counts a stream's traffic as FactorFlow does."""
    operand, memories = stream.operand, list(task.architecture.memories)
    temporal = [(at, *loop) for at in memories if at < stream.child for loop in loops[at]]
    first_moving = max(
        (n for n, (at, name, _) in enumerate(temporal) if name in operand.dimensions), default=-1
    )
    at, name, steps = temporal[first_moving] if first_moving >= 0 else (-1, "", 1)
    counted = [x for n, x in enumerate(temporal) if n <= first_moving or x[0] < stream.parent]
    if stream.child > memories[-1]:  # A multiplier holds what bypasses the last memory.
        is_held = stream.parent < memories[-1] and at < memories[-1]
        counted = counted + [x for x in temporal if x[0] == memories[-1]] if is_held else temporal
        name = name if is_held else ""

    tile = operand.span(task.extents(loops[stream.child :]))
    passing = StreamTraffic(*(tile * x for x in spread.transfers(stream, stream.parent)))
    rounds = prod(factor for _, _, factor in counted)
    window = operand.window_of(name) if at >= stream.parent else None
    if window and all(spread.halo_blockers(stream, at)[x] == 1 for x in window.dimensions):
        inside = task.extents(loops[at + 1 :])
        carried = prod(factor for level, _, factor in counted if level > at)
        # Each value counts once, even if it leaves the tile and comes back.
        swept = window.span(inside | {name: inside[name] * steps})
        rounds //= steps * carried
        passing = StreamTraffic(
            *(
                carried * tile * here // window.span(inside) * swept * (total // (tile * here))
                for here, total in zip(spread.transfers(stream, at), passing, strict=True)
            )
        )
    down, updates = (x * y * rounds for x, y in zip(passing, spread.repeats(stream), strict=True))
    if stream.role != OUT:
        return StreamTraffic(down, 0)
    if task.nest.bias:
        return StreamTraffic(down, updates)
    # It is blind to partial sums that overlapping windows share.
    return StreamTraffic(down - down // _irrelevant([x[1:] for x in counted], operand), updates)


def stream_traffic(loops: MappedLoops, spread: SpatialLoops, stream: Stream) -> StreamTraffic:
    """Counts a stream's traffic under the task's model, as if no multiplier idled."""
    count = _factorflow_traffic if spread.task.is_factorflow else _traffic
    return count(spread.task, loops, spread, stream)


def without_idle(spread: SpatialLoops, stream: Stream, traffic: StreamTraffic) -> StreamTraffic:
    """Takes out what idle multipliers would fetch. It costs their memories time, but no energy."""
    task, operand = spread.task, stream.operand
    if not task.remainders or stream.child in task.architecture.memories:
        return traffic
    sizes, outside = task.nest.sizes, spread.extents(-1, stream.parent)
    inside = spread.extents(stream.parent, stream.child)
    values, touches = prod(sizes[name] for name in operand.dimensions), _fresh(task, operand)
    for name in sizes:
        if name not in operand.dimensions:
            visits = ceil_div(sizes[name], inside[name])
            values, touches = values * visits, touches * min(visits, outside[name])
    down, updates = spread.penalty(stream, stream.parent, stream.child)
    if stream.role != OUT:
        return StreamTraffic(values * down, 0)
    return StreamTraffic((values - touches) * down, values * updates)
