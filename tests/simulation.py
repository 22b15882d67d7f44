"""Simulates a small loop nest step by step, and counts what moves.

It shares nothing with the cost model, which it is there to judge. docs/cost-model.md has its rules.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.model import Counts
from einsmith.mapper.accelerator.nest import OUT, Dataspace
from einsmith.mapper.accelerator.task import MappedLoops, Stream, Task

MAX_MACS = 1_000_000

_Coordinates: TypeAlias = tuple[int, ...]
# These are the counters of the spatial loops outside a level.
_Instance: TypeAlias = tuple[int, ...]
_Tiles: TypeAlias = dict[_Instance, set[_Coordinates]]


class _SimulatedLoop(NamedTuple):
    level: int
    size: int
    move: _Coordinates  # One step goes this far along each axis of the operand.
    fanout: Fanout | None


class Simulation(NamedTuple):
    counts: Counts
    peaks: dict[int, int]  # These are the most values that one instance of each memory held.


def simulate(task: Task, loops: MappedLoops) -> Simulation:
    if task.nest.macs > MAX_MACS:
        raise ValueError(f"the simulation takes at most {MAX_MACS:,} multiply-adds")
    memories = task.architecture.memories
    result = Simulation({at: [0] * 6 for at in memories}, dict.fromkeys(memories, 0))
    for role, operand in enumerate(task.nest.operands):
        if operand:
            streams = [stream for stream in task.streams if stream.role == role]
            _OperandSimulation(task, _flatten(task, loops, operand), streams, result).run()
    return result


def _flatten(task: Task, loops: MappedLoops, operand: Dataspace) -> list[_SimulatedLoop]:
    axes = [{name: 1} for name in operand.plain]
    axes += [dict(zip(*window, strict=True)) for window in operand.windows]
    flat, left = [], task.nest.sizes
    for at, level in enumerate(task.architecture.levels):
        for name, size in loops[at]:
            left[name] //= size
            move = tuple(axis.get(name, 0) * left[name] for axis in axes)
            flat.append(
                _SimulatedLoop(at, size, move, level if isinstance(level, Fanout) else None)
            )
    return flat


def _counters(loops: Sequence[_SimulatedLoop]) -> Iterator[tuple[int, ...]]:
    return product(*(range(loop.size) for loop in loops))


def _moved(
    start: _Coordinates, loops: Sequence[_SimulatedLoop], counters: Sequence[int]
) -> _Coordinates:
    for loop, count in zip(loops, counters, strict=False):
        start = tuple(x + count * step for x, step in zip(start, loop.move, strict=True))
    return start


class _OperandSimulation:
    def __init__(
        self, task: Task, loops: list[_SimulatedLoop], streams: list[Stream], into: Simulation
    ) -> None:
        self._task, self._streams, self._counts = task, streams, into.counts
        self._temporal = [loop for loop in loops if not loop.fanout]
        self._spatial = [loop for loop in loops if loop.fanout]
        operand = streams[0].operand
        self._origin = (0,) * (len(operand.plain) + len(operand.windows))
        self._shapes = {}
        for at in (streams[0].parent, *(stream.child for stream in streams)):
            inside = [loop for loop in loops if loop.level >= at]
            self._shapes[at] = {_moved(self._origin, inside, x) for x in _counters(inside)}
            if at in into.peaks:
                into.peaks[at] += len(self._shapes[at])
        self._held: dict[int, _Tiles] = defaultdict(dict)
        self._starts: dict[int, _Coordinates] = {}
        # Partial sums are held at these places.
        self._summed: set[tuple[int, _Instance, _Coordinates]] = set()
        self._loaded: set[tuple[_Instance, _Coordinates]] = set()  # These outputs have their bias.

    def run(self) -> None:
        for time in _counters(self._temporal):
            self._step({x.child: self._tiles(x.child, time) for x in self._streams})
        self._step({stream.child: {} for stream in self._streams})

    def _tiles(self, at: int, time: Sequence[int]) -> _Tiles:
        start = _moved(self._origin, [x for x in self._temporal if x.level < at], time)
        if self._starts.get(at) == start:
            return self._held[at]
        self._starts[at] = start
        spatial = [loop for loop in self._spatial if loop.level < at]
        corners = {instance: _moved(start, spatial, instance) for instance in _counters(spatial)}
        return {
            instance: {tuple(map(int.__add__, corner, x)) for x in self._shapes[at]}
            for instance, corner in corners.items()
        }

    def _step(self, tiles: dict[int, _Tiles]) -> None:
        for stream in reversed(self._streams) if self._streams[0].role == OUT else ():
            self._drain(
                stream, self._changes(stream, self._held[stream.child], tiles[stream.child])
            )
        for stream in self._streams:
            self._fill(stream, self._changes(stream, tiles[stream.child], self._held[stream.child]))
        self._held.update(tiles)

    def _changes(
        self, stream: Stream, these: _Tiles, but: _Tiles
    ) -> list[tuple[_Instance, _Coordinates]]:
        kept = but if stream.child in self._counts else {}  # A multiplier holds nothing.
        if these is kept:
            return []
        return [(at, x) for at, tile in these.items() for x in tile.difference(kept.get(at, ()))]

    def _port(self, stream: Stream, instance: _Instance, sharing: str = "") -> _Instance:
        """Returns the parent's instance, then the child's place in fanouts without `sharing`."""

        def shares(fanout: Fanout) -> bool:
            if sharing == "multicast":
                return fanout.multicasts(stream.role)
            return fanout.reduction or not sharing

        return tuple(
            count
            for loop, count in zip(self._spatial, instance, strict=False)
            if loop.level < stream.parent or (loop.fanout and not shares(loop.fanout))
        )

    def _drain(self, stream: Stream, leaving: list[tuple[_Instance, _Coordinates]]) -> None:
        updates = {(self._port(stream, at, "reduction"), element) for at, element in leaving}
        self._counts[stream.parent][OUT + 3] += len(updates)
        if stream.child in self._counts and not self._task.free_drains:
            self._counts[stream.child][OUT] += len(leaving)
        for instance, element in leaving:
            self._summed.discard((stream.child, instance, element))
            self._summed.add((stream.parent, self._port(stream, instance), element))

    def _fill(self, stream: Stream, entering: list[tuple[_Instance, _Coordinates]]) -> None:
        if stream.role == OUT:
            entering = [each for each in entering if self._takes_sum(stream, *each)]
        reads = {(self._port(stream, at, "multicast"), element) for at, element in entering}
        self._counts[stream.parent][stream.role] += len(reads)
        if stream.child in self._counts:
            self._counts[stream.child][stream.role + 3] += len(entering)

    def _takes_sum(self, stream: Stream, instance: _Instance, element: _Coordinates) -> bool:
        """Moves the parent's partial sum, if it has one, to this instance alone."""
        parent = self._port(stream, instance)
        is_stored = self._task.nest.bias and stream is self._streams[0]
        if is_stored and (parent, element) not in self._loaded:
            self._loaded.add((parent, element))
        elif (stream.parent, parent, element) not in self._summed:
            return False
        self._summed.discard((stream.parent, parent, element))
        self._summed.add((stream.child, instance, element))
        return True
