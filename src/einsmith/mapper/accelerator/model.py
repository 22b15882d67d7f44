"""Computes a mapping's accesses, energy and latency. docs/cost-model.md states these rules.

Where `is_factorflow` is tested, FactorFlow's rule has a fault that the default model repairs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.nest import OUT, Count, Dataspace, SlidingWindow
from einsmith.mapper.accelerator.task import MappedLoops, Stream, Task

# Each memory has the reads of in, w and out, and then their writes.
Counts: TypeAlias = dict[int, list[Count]]


class StreamTraffic(NamedTuple):
    """The values that a stream's parent sends down, and the partial sums that it takes back."""

    down: Count
    updates: Count


class SpatialLoops:
    """The spatial loops of a mapping. Each factor may be an array, to evaluate many at once."""

    def __init__(self, task: Task, loops: Sequence[Sequence[tuple[str, Count]]]) -> None:
        self.task = task
        self._levels = [(at, x, loops[at]) for at, x in task.architecture.fanouts.items()]

    def _between(
        self, outer: int, inner: int
    ) -> Iterator[tuple[Fanout, Sequence[tuple[str, Count]]]]:
        return ((fanout, loops) for at, fanout, loops in self._levels if outer < at < inner)

    def extents(self, outer: int, inner: int) -> dict[str, Count]:
        return self.task.extents(loops for _, loops in self._between(outer, inner))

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

    def transfers(self, stream: Stream, at: int) -> StreamTraffic:
        """Counts the tiles that cross the level `at` when each child of one instance gets one."""
        extents = self.extents(at, stream.child)
        parts = prod(extents[name] for name in stream.operand.dimensions)
        return StreamTraffic(*(parts * x for x in self.penalty(stream, at, stream.child)))

    def repeats(self, stream: Stream) -> StreamTraffic:
        """Returns what multiplies one parent's transfers. FactorFlow charges a bypass twice."""
        after, instances = next_memory(self.task, stream.parent), self.instances(stream.parent)
        is_charged_twice = self.task.is_factorflow and after < stream.child
        twice = self.penalty(stream, stream.parent, after if is_charged_twice else 0)
        return StreamTraffic(*(instances * x for x in twice))

    def first_touches(self, stream: Stream) -> Count:
        """Counts the reads of an output that are saved because it starts from zero."""
        operand, parent = stream.operand, stream.parent
        each = self.copies(operand, -1, parent) * self.penalty(stream, parent, stream.child).down
        return operand.span(self.task.nest.sizes) * each

    def halo_blockers(self, stream: Stream, at: int) -> dict[str, Count]:
        """Returns the spatial extents that keep a window from reusing its halo at a memory."""
        return self.extents(
            at, next_memory(self.task, at) if self.task.is_factorflow else stream.child
        )


def _irrelevant(loops: Sequence[tuple[str, Count]], operand: Dataspace) -> Count:
    return prod(factor for name, factor in loops if name not in operand.dimensions)


def next_memory(task: Task, at: int) -> int:
    architecture = task.architecture
    return next((x for x in architecture.memories if x > at), len(architecture.levels))


def _sweep(
    task: Task, window: SlidingWindow, tile: Mapping[str, int], name: str, steps: int
) -> int:
    """Counts the values fetched as a tile takes some steps along a window."""
    if task.is_factorflow:  # It counts each value once, even if it leaves and comes back.
        return int(window.span({**tile, name: tile[name] * steps}))
    first, both = window.span(tile), window.span({**tile, name: tile[name] * 2})
    return int(first + (steps - 1) * (both - first))


def _traffic(task: Task, loops: MappedLoops, spread: SpatialLoops, stream: Stream) -> StreamTraffic:
    """Counts a stream's traffic.

    The child's tile stays until a relevant loop moves it, and each loop from there out fetches it
    again.
    """
    operand, memories = stream.operand, list(task.architecture.memories)
    temporal = [(at, *loop) for at in memories if at < stream.child for loop in loops[at]]
    first_moving = max(
        (n for n, (at, name, _) in enumerate(temporal) if name in operand.dimensions), default=-1
    )
    at, name, steps = temporal[first_moving] if first_moving >= 0 else (-1, "", 1)
    counted = [x for n, x in enumerate(temporal) if n <= first_moving or x[0] < stream.parent]
    if stream.child > memories[-1]:  # A multiplier holds nothing.
        is_held = task.is_factorflow and stream.parent < memories[-1] and at < memories[-1]
        counted = counted + [x for x in temporal if x[0] == memories[-1]] if is_held else temporal
        name = name if is_held else ""

    tile = operand.span(task.extents(loops[stream.child :]))
    passing = StreamTraffic(*(tile * x for x in spread.transfers(stream, stream.parent)))
    rounds = prod(factor for _, _, factor in counted)
    window = operand.window_of(name) if at >= stream.parent else None
    if window and all(spread.halo_blockers(stream, at)[x] == 1 for x in window.dimensions):
        inside = task.extents(loops[at + 1 :])
        carried = prod(factor for level, _, factor in counted if level > at)
        swept, rounds = _sweep(task, window, inside, name, steps), rounds // (steps * carried)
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
    if task.is_factorflow:  # It is blind to partial sums that overlapping windows share.
        return StreamTraffic(down - down // _irrelevant([x[1:] for x in counted], operand), updates)
    return StreamTraffic(down - spread.first_touches(stream), updates)


def accesses(spread: SpatialLoops, traffic: Sequence[StreamTraffic]) -> Counts:
    """Returns each memory's reads and writes, which are linear in the streams' traffic."""
    task = spread.task
    counts: Counts = {at: [0] * 6 for at in task.architecture.memories}
    for (role, operand, parent, child), (down, updates) in zip(task.streams, traffic, strict=True):
        above = counts[parent]
        above[role], above[role + 3] = above[role] + down, above[role + 3] + updates
        if child in counts:
            copies = spread.copies(operand, parent, child)
            counts[child][role + 3] = copies * down
            if role == OUT and not task.free_drains:
                counts[child][role] = copies * above[role + 3]
    return counts


def port_cycles(spread: SpatialLoops, counts: Counts) -> dict[int, tuple[Count, Count, Count]]:
    """Returns the cycles that each memory spends reading, writing, and on a port for both."""
    return {
        at: (
            sum(counts[at][:3]) / (spread.instances(at) * memory.read_bw),
            sum(counts[at][3:]) / (spread.instances(at) * memory.write_bw),
            sum(counts[at]) / (spread.instances(at) * memory.shared_bw),
        )
        for at, memory in spread.task.architecture.memories.items()
    }


def access_energies(task: Task, counts: Counts) -> dict[int, Count]:
    return {
        at: sum(counts[at][:3]) * memory.read_pj + sum(counts[at][3:]) * memory.write_pj
        for at, memory in task.architecture.memories.items()
    }


def compute_cycles(spread: SpatialLoops) -> Count:
    architecture = spread.task.architecture
    steps = spread.task.nest.macs // spread.instances(len(architecture.levels))
    return steps * architecture.compute.cycles


def leakages(spread: SpatialLoops) -> dict[int, Count]:
    """Returns the leakage of each memory and, last, of the multipliers, in pJ a cycle."""
    architecture = spread.task.architecture
    leaks = {at: memory.leak_pj for at, memory in architecture.memories.items()}
    leaks[len(architecture.levels)] = architecture.compute.leak_pj
    return {at: leak * spread.powered(at) for at, leak in leaks.items()}


@dataclass(frozen=True)
class MappingCost:
    counts: Counts
    energies: dict[int, float]  # The multipliers' entry follows the memories'.
    ports: dict[int, tuple[float, float, float]]
    compute_cycles: float
    latency: float
    utilisation: float

    @property
    def energy(self) -> float:
        return sum(self.energies.values())


def evaluate(task: Task, loops: MappedLoops) -> MappingCost:
    architecture, spread = task.architecture, SpatialLoops(task, loops)
    compute, last = architecture.compute, len(architecture.levels)
    counts = accesses(spread, [_traffic(task, loops, spread, x) for x in task.streams])
    ports, latency = port_cycles(spread, counts), compute_cycles(spread)
    durations = {last: compute.cycles}
    for at in reversed(ports):
        latency = durations[at] = max(latency, *ports[at])
    energies = access_energies(task, counts) | {last: task.nest.macs * compute.mac_pj}
    for at, leakage in leakages(spread).items():
        energies[at] += leakage * (durations[at] if task.is_factorflow else latency)
    utilisation = spread.instances(last) / prod(x.mesh for x in architecture.fanouts.values())
    return MappingCost(counts, energies, ports, compute_cycles(spread), latency, utilisation)
