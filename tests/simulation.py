"""Simulates a small loop nest step by step, and counts what moves.

It shares nothing with the cost model, which it is there to judge. docs/cost-model.md has its rules.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import ceil, prod
from typing import NamedTuple, TypeAlias

from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.nest import OUT
from einsmith.mapper.accelerator.task import MappedLoops, Stream, Task

MAX_MACS = 1_000_000

_Coordinates: TypeAlias = tuple[int, ...]
# These are the counters of the spatial loops outside a level.
_Instance: TypeAlias = tuple[int, ...]
_Tiles: TypeAlias = dict[_Instance, set[_Coordinates]]
_Moves: TypeAlias = list[tuple[_Instance, _Coordinates]]


class _SimulatedLoop(NamedTuple):
    level: int
    name: str
    size: int
    fanout: Fanout | None


@dataclass
class Simulation:
    steps: int = 0
    macs: int = 0
    # Each instance of a memory has its reads of in, w and out, and then its writes.
    accesses: dict[tuple[int, _Instance], list[int]] = field(
        default_factory=lambda: defaultdict(lambda: [0] * 6)
    )
    hops: Counter[tuple[int, int]] = field(default_factory=Counter)  # By fanout and operand.
    peaks: Counter[tuple[int, int]] = field(default_factory=Counter)  # By memory and operand.
    counts: dict[int, list[int]] = field(default_factory=dict)


def simulate(task: Task, loops: MappedLoops) -> Simulation:
    if task.nest.macs > MAX_MACS:
        raise ValueError(f"the simulation takes at most {MAX_MACS:,} multiply-adds")
    nest, result = _Nest(task, loops), Simulation()
    last = len(task.architecture.levels)
    for time in nest.times:
        result.steps += 1
        result.macs += sum(all(x.values()) for x in nest.indices(last, time).values())
    for role, operand in enumerate(task.nest.operands):
        if operand:
            streams = [stream for stream in task.streams if stream.role == role]
            _OperandSimulation(task, nest, streams, result).run()
    for at in task.architecture.memories:
        rows = [row for (level, _), row in result.accesses.items() if level == at]
        result.counts[at] = [sum(row[column] for row in rows) for column in range(6)]
    return result


def _counters(loops: Sequence[_SimulatedLoop]) -> Iterator[tuple[int, ...]]:
    return product(*(range(loop.size) for loop in loops))


def _number(loops: Sequence[_SimulatedLoop], counters: Sequence[int], keep) -> int:
    """Reads the counters of some of the loops as the digits of one number."""
    number = 0
    for loop, count in zip(loops, counters, strict=True):
        number = number * loop.size + count if keep(loop) else number
    return number


class _Nest:
    """Knows which indices each instance of each level covers, at each time."""

    def __init__(self, task: Task, loops: MappedLoops) -> None:
        self.loops = [
            _SimulatedLoop(at, name, size, level if isinstance(level, Fanout) else None)
            for at, level in enumerate(task.architecture.levels)
            for name, size in loops[at]
        ]
        self.temporal = [loop for loop in self.loops if not loop.fanout]
        self.spatial = [loop for loop in self.loops if loop.fanout]
        self._covered: dict[str, dict[tuple[int, ...], list[int]]] = {}
        steps = {}
        for name, size in task.nest.sizes.items():
            own = [loop for loop in self.loops if loop.name == name]
            width = prod(loop.size for loop in own if loop.fanout)
            steps[name] = ceil(size / width)

            # Every step but the last has work for all instances. Indices go in the loops' order.
            working = (
                x
                for x in _counters(own)
                if _number(own, x, lambda y: not y.fanout) * width
                + _number(own, x, lambda y: y.fanout)
                < size
            )
            self._covered[name] = covered = defaultdict(list)
            for index, counters in enumerate(working):
                for depth in range(len(own) + 1):
                    covered[counters[:depth]].append(index)
        self.times = [
            time
            for time in _counters(self.temporal)
            if all(
                _number(self.temporal, time, lambda x, y=y: x.name == y) < steps[y] for y in steps
            )
        ]

    def indices(self, at: int, time: Sequence[int]) -> dict[_Instance, dict[str, list[int]]]:
        found = {}
        for instance in _counters([loop for loop in self.spatial if loop.level < at]):
            places, moments, outside = iter(instance), iter(time), defaultdict(list)
            for loop in (loop for loop in self.loops if loop.level < at):
                outside[loop.name].append(next(places if loop.fanout else moments))
            found[instance] = {x: own[tuple(outside[x])] for x, own in self._covered.items()}
        return found


class _OperandSimulation:
    def __init__(self, task: Task, nest: _Nest, streams: list[Stream], into: Simulation) -> None:
        self._task, self._nest, self._streams, self._result = task, nest, streams, into
        self._memories = task.architecture.memories
        self._held: dict[int, _Tiles] = defaultdict(dict)
        self._times: dict[int, Sequence[int]] = {}
        # Partial sums are held at these places.
        self._summed: set[tuple[int, _Instance, _Coordinates]] = set()
        self._loaded: set[tuple[_Instance, _Coordinates]] = set()  # These outputs have their bias.

    def run(self) -> None:
        self._tiles(self._streams[0].parent, self._nest.times[0])
        for time in self._nest.times:
            self._step({x.child: self._tiles(x.child, time) for x in self._streams})
        self._step({stream.child: {} for stream in self._streams})

    def _tiles(self, at: int, time: Sequence[int]) -> _Tiles:
        role, operand, *_ = self._streams[0]
        outside = time[: sum(loop.level < at for loop in self._nest.temporal)]
        if self._times.get(at) == outside:
            return self._held[at]
        self._times[at], tiles = outside, {}
        for instance, indices in self._nest.indices(at, time).items():
            if at in self._memories or all(indices.values()):
                axes = [indices[name] for name in operand.plain]
                for (x, y), (a, b) in operand.windows:
                    axes.append({a * i + b * j for i in indices[x] for j in indices[y]})
                tiles[instance] = set(product(*axes))
        self._result.peaks |= {(at, role): max(map(len, tiles.values()))}
        return tiles

    def _step(self, tiles: dict[int, _Tiles]) -> None:
        for stream in reversed(self._streams) if self._streams[0].role == OUT else ():
            self._drain(
                stream, self._changes(stream, self._held[stream.child], tiles[stream.child])
            )
        for stream in self._streams:
            self._fill(stream, self._changes(stream, tiles[stream.child], self._held[stream.child]))
        self._held.update(tiles)

    def _changes(self, stream: Stream, these: _Tiles, but: _Tiles) -> _Moves:
        kept = but if stream.child in self._memories else {}  # A multiplier holds nothing.
        if these is kept:
            return []
        return [(at, x) for at, tile in these.items() for x in tile.difference(kept.get(at, ()))]

    def _outside(self, at: int, instance: _Instance) -> _Instance:
        return instance[: sum(loop.level < at for loop in self._nest.spatial)]

    def _transfers(
        self, stream: Stream, moves: _Moves, at: int, is_up: bool
    ) -> list[list[_Instance]]:
        """Groups the children that share each transfer which passes the level `at`."""
        groups = defaultdict(list)
        for instance, element in moves:
            apart = tuple(
                count
                for (level, _, _, fanout), count in zip(self._nest.spatial, instance, strict=False)
                if level < at or not (fanout.reduction if is_up else fanout.multicasts(stream.role))
            )
            groups[apart, element].append(instance)
        return list(groups.values())

    def _move(self, stream: Stream, moves: _Moves, is_up: bool) -> None:
        """Counts the parent's accesses, the hops, and the children's accesses."""
        role, _, parent, child = stream
        for first, *_ in self._transfers(stream, moves, parent, is_up):
            self._result.accesses[parent, self._outside(parent, first)][role + 3 * is_up] += 1
        for at, fanout in self._task.architecture.fanouts.items():
            if fanout.hop_pj and parent < at < child:
                for group in self._transfers(stream, moves, at, is_up):
                    self._result.hops[at, role] += 1 + max(self._place(at, x) for x in group)
        if child in self._memories and not (is_up and self._task.free_drains):
            for instance, _ in moves:
                self._result.accesses[child, instance][role + 3 * (not is_up)] += 1

    def _place(self, at: int, instance: _Instance) -> int:
        """Returns an instance's place along a fanout, whose loops go in the dimensions' order."""
        own = {
            x.name: (x, n)
            for x, n in zip(self._nest.spatial, instance, strict=False)
            if x.level == at
        }
        ordered = [own[name] for name in self._task.nest.sizes if name in own]
        return _number([x for x, _ in ordered], [n for _, n in ordered], bool)

    def _drain(self, stream: Stream, leaving: _Moves) -> None:
        self._move(stream, leaving, is_up=True)
        for instance, element in leaving:
            self._summed.discard((stream.child, instance, element))
            self._summed.add((stream.parent, self._outside(stream.parent, instance), element))

    def _fill(self, stream: Stream, entering: _Moves) -> None:
        if stream.role == OUT:
            entering = [each for each in entering if self._takes_sum(stream, *each)]
        self._move(stream, entering, is_up=False)

    def _takes_sum(self, stream: Stream, instance: _Instance, element: _Coordinates) -> bool:
        """Moves the parent's partial sum, if it has one, to this instance alone."""
        parent = self._outside(stream.parent, instance)
        is_stored = self._task.nest.bias and stream is self._streams[0]
        if is_stored and (parent, element) not in self._loaded:
            self._loaded.add((parent, element))
        elif (stream.parent, parent, element) not in self._summed:
            return False
        self._summed.discard((stream.parent, parent, element))
        self._summed.add((stream.child, instance, element))
        return True
