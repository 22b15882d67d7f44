"""Defines every fused schedule, as choices that lead to smaller problems.

A *sequence* runs stages one after another. A *stage* is one layer, or several in a shared loop,
whose body is a sequence again. A tensor that passes between two stages stays in the buffer from the
first to the last; only in the outermost sequence is that a choice.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.nest import OUT
from einsmith.mapper.fusion.buffer import StreamingCost, TensorCopy, subsets
from einsmith.mapper.fusion.layers import LayerTile, PortTraffic
from einsmith.mapper.fusion.runs import LayerRun, SharedLoop
from einsmith.mapper.fusion.tiles import CostWeights, TilePrices, TileQuery, least_cost

_Tensors: TypeAlias = frozenset[int]


class FusionLimits(NamedTuple):
    layers: tuple[int, ...] = (8, 4, 2)  # At each depth, at most this many may share a loop.
    # If a loop could hold more tensors than this, it takes first those that save most traffic.
    loop_tensors: int = 4
    whole_tensors: int = 4  # At most this many stay in the buffer from one stage to the next.
    lone_loops: int = 0  # A layer that is in fewer loops than this may have one of its own.

    def sharing(self, depth: int) -> int:
        return self.layers[depth] if depth < len(self.layers) else 1


class ScheduleStep(NamedTuple):
    """One choice. Its cost is that of its copies and its parts."""

    parts: tuple["Subproblem", ...]
    copies: tuple[TensorCopy, ...] = ()
    held: tuple[tuple[int, int], ...] = ()  # It keeps so many values of each of these tensors.
    loop: SharedLoop | None = None
    way: int = 0
    layers: range = range(0)  # In a sequence, its stage has these layers and these tensors.
    tensors: tuple[int, ...] = ()
    # In a sequence it leads from one state to a later one. The first is 0, and the last is -1.
    source: int = 0
    target: int = -1


@dataclass(frozen=True, eq=False)
class TileProblem:
    """All the tiles of one layer, or of one of its bands."""

    prices: TilePrices
    query: TileQuery
    count: int

    @cached_property
    def _streaming(self) -> StreamingCost:
        held = self.query.resident or frozenset()
        volumes = (
            x for x in enumerate(self.prices.volumes(self.query.extents)) if x[0] not in held
        )
        return self.prices.buffer.least_streaming(volumes, held)

    def estimate(self, weights: CostWeights) -> float:
        floors = self.prices.floors(self.query.extents, weights)
        least = least_cost(floors, self._streaming, weights)
        return self.count * max(least, self.prices.bound(self.query, weights))


class RunProblem:
    """Runs some layers' tiles, given the tensors that are resident and the bits that are free."""

    is_sequence = False

    def __init__(
        self,
        space: "ScheduleSpace",
        run: LayerRun,
        tiles: tuple[LayerTile, ...],
        resident: _Tensors,
        bits: float,
    ) -> None:
        self.space, self.buffer = space, space.buffer
        self.run, self.tiles, self.resident, self.bits = run, tiles, resident, bits

    @cached_property
    def steps(self) -> list[ScheduleStep]:
        return list(self._steps())

    def _steps(self) -> Iterator[ScheduleStep]:
        raise NotImplementedError

    def estimate(self, weights: CostWeights) -> float:
        """Bounds its cost from below, without a look at its steps."""
        traffic, copies = self._least_traffic
        layers = (tile.least(x, weights) for tile, x in zip(self.tiles, traffic, strict=True))
        return sum(layers) + weights.of(*copies)

    def _least_values(self, tensor: int) -> int:
        at, port = self.run.users[tensor][0]
        return self.tiles[at].total(port)

    @property
    def _surely_resident(self) -> _Tensors:
        return self.resident | self.run.internal

    @cached_property
    def _least_traffic(self) -> tuple[list[PortTraffic], tuple[float, float]]:
        """Returns what is known of each layer's ports, and the price of the sure copies."""
        run, resident, traffic = self.run, self._surely_resident, []
        copies = [y for x in run.internal - self.resident for y in self._drains(x)]
        prices = []
        for at, (tile, numbers) in enumerate(zip(self.tiles, run.numbers, strict=True)):
            layer, streamed = tile.layer, []
            for port, tensor in enumerate(numbers):
                is_outside = tensor not in resident and tensor not in run.internal
                if is_outside and run.users[tensor][0] == (at, port):
                    values = self._least_values(tensor)
                    if port > layer.output:
                        copies.append(layer.buffer.residual(tensor, values, False))
                    else:
                        streamed.append((port, values))
                elif port > layer.output:
                    places = (True,) if tensor in resident else (True, False)
                    reads = ([layer.buffer.residual(tensor, tile.total(port), x)] for x in places)
                    each = zip(*map(self.buffer.price, reads), strict=True)
                    prices.append(tuple(map(min, each)))
            if layer.has_bias and (output := numbers[layer.output]) in resident:
                copies.append(layer.buffer.fill(output, OUT, tile.total(layer.output)))
            held = tuple(x for x in range(layer.output + 1) if numbers[x] in resident)
            traffic.append(PortTraffic(tuple(streamed), held))
        energy, cycles = map(sum, zip(self.buffer.price(copies), *prices, strict=True))
        return traffic, (energy, cycles)

    def _drains(self, tensor: int) -> list[TensorCopy]:
        is_needed = self.run.tensors[tensor].is_needed
        return [self.run.moved(tensor, self._least_values(tensor), is_filled=False)] * is_needed

    def _stage(
        self, first: int, end: int, held: Sequence[tuple[int, int]], copies: Sequence[TensorCopy]
    ) -> ScheduleStep | None:
        """Returns the step that runs some layers as a stage of a sequence, if that may be done."""
        part, tensors = self.run.part(first, end)
        bits = self.bits - sum(n * self.run.tensors[x].width for x, n in held)
        if bits < 0 or not (end == first + 1 or part.may_share_loops):
            return None
        here = self.resident.union(x for x, _ in held)
        resident = frozenset(at for at, x in enumerate(tensors) if x in here)
        if not all(map(part.can_hold, resident)):
            return None
        kind = _Looping if end > first + 1 else _Layer
        stage = self.space.problem(kind, part, self.tiles[first:end], resident, bits)
        return ScheduleStep(
            (stage,), tuple(copies), tuple(held), layers=range(first, end), tensors=tensors
        )


Subproblem: TypeAlias = TileProblem | RunProblem


class _Layer(RunProblem):
    """Chooses the way in which one layer runs."""

    def _steps(self) -> Iterator[ScheduleStep]:
        (tile,), (numbers,) = self.tiles, self.run.numbers
        layer, output, buffer = tile.layer, tile.layer.output, tile.layer.buffer
        copies = [
            buffer.residual(tensor, tile.total(port), tensor in self.resident)
            for port, tensor in enumerate(numbers)
            if port > output
        ]
        if layer.has_bias and numbers[output] in self.resident:
            copies.append(buffer.fill(numbers[output], OUT, tile.total(output)))
        for number, extents in tile.ways.items():
            way = layer.ways[number]
            roles = frozenset(
                x for x, y in zip(way.roles, numbers, strict=False) if y in self.resident
            )
            if roles <= buffer.roles:
                parts = tuple(
                    self.space.tiles(prices, prices.query(own, roles, self.bits), count)
                    for (prices, count), own in zip(way.parts, extents, strict=True)
                )
                yield ScheduleStep(parts, tuple(copies), way=number)
        if len(tile.cuts) < self.space.limits.lone_loops:
            alone = self.space.problem(_Looping, self.run, self.tiles, self.resident, self.bits)
            yield ScheduleStep((alone,))


class _Looping(RunProblem):
    """Chooses the next loop that all the layers share."""

    def _steps(self) -> Iterator[ScheduleStep]:
        run, tiles = self.run, self.tiles
        for loop in run.loops:
            pairs = list(zip(tiles, loop.cuts, strict=True))
            if any(x.name == cut.name for tile, cut in pairs for x in tile.cuts):
                continue
            held = [
                (x, _share(run, tiles, x, y))
                for x, y in loop.rings.items()
                if x not in self.resident
            ]
            if (bits := self.bits - sum(n * run.tensors[x].width for x, n in held)) < 0:
                continue
            inner = tuple(tile.inside(cut) for tile, cut in pairs)
            body = _Holding(self.space, run, inner, self.resident.union(x for x, _ in held), bits)
            body.outer = tiles
            body.optional = {
                x: values
                for x, kept in loop.optional.items()
                if x not in self.resident and self._is_one_tile(x)
                if (values := _share(run, tiles, x, kept)) * run.tensors[x].width <= bits
            }
            copies = tuple(y for x, _ in held for y in self._drains(x))
            yield ScheduleStep((body,), copies, tuple(held), loop)

    def _is_one_tile(self, tensor: int) -> bool:
        """Tells whether all of a tensor's users need the same part of it, at the same time."""
        users = ((self.tiles[at], port) for at, port in self.run.users[tensor])
        return (
            len({(x.axis_cuts[port], *((y.lag, y.turns) for y in x.cuts)) for x, port in users})
            == 1
        )


def _share(run: LayerRun, tiles: Sequence[LayerTile], tensor: int, kept: tuple[int, int]) -> int:
    at, port = run.users[tensor][0]
    return ceil_div(tiles[at].volumes[port] * kept[0], kept[1])


class _Holding(RunProblem):
    """Chooses what the buffer holds for as long as a loop runs."""

    outer: tuple[LayerTile, ...]
    optional: Mapping[int, int]  # It would hold so many values of each of these tensors.

    def _least_values(self, tensor: int) -> int:
        at, port = self.run.users[tensor][0]
        return (self.outer if tensor in self.optional else self.tiles)[at].total(port)

    def _steps(self) -> Iterator[ScheduleStep]:
        run, rooms = self.run, self.optional
        choices: Iterable[Sequence[int]] = subsets(list(rooms), len(rooms))
        if len(rooms) > self.space.limits.loop_tensors:
            ranked = sorted(rooms, key=lambda x: (-self._saved(x) / rooms[x], rooms[x]))
            choices = (ranked[:count] for count in range(len(rooms) + 1))
        for chosen in choices:
            if (bits := self.bits - sum(rooms[x] * run.tensors[x].width for x in chosen)) >= 0:
                body = self.space.problem(_Body, run, self.tiles, self.resident.union(chosen), bits)
                copies = tuple(y for x in chosen for y in self._copies(x))
                yield ScheduleStep((body,), copies, tuple((x, rooms[x]) for x in chosen))

    def _saved(self, tensor: int) -> int:
        """Counts the fetches that holding a tensor would spare its users."""
        tiles = ((self.tiles[at], port) for at, port in self.run.users[tensor])
        return sum(x.volumes[port] * x.turns for x, port in tiles) - self._least_values(tensor)

    def _copies(self, tensor: int) -> list[TensorCopy]:
        at, port = self.run.users[tensor][0]
        tile, is_written = self.outer[at], tensor in self.run.produced
        moved = tile.volumes[port] * tile.turns
        filled = moved - is_written * tile.total(port)  # A first visit starts from zero.
        fills = [self.run.moved(tensor, filled, is_filled=True)] * bool(filled)
        return fills + [self.run.moved(tensor, moved, is_filled=False)] * is_written


class _Body(RunProblem):
    """Splits the body of a shared loop into stages. Its states are the layers that are done."""

    is_sequence = True

    def _steps(self) -> Iterator[ScheduleStep]:
        run, count = self.run, len(self.tiles)
        longest = self.space.limits.sharing(len(self.tiles[0].cuts))
        spans = {
            x: (run.users[x][0], run.users[x][-1][0]) for x in sorted(run.internal - self.resident)
        }
        for first in range(count):
            for end in range(first + 1, min(first + longest, count) + 1):
                held, copies = [], []
                for tensor, ((at, port), last) in spans.items():
                    if at < end and last >= first and (at < first or last >= end):
                        held.append((tensor, self.tiles[at].volumes[port]))
                        copies += self._drains(tensor) if at >= first else []
                if step := self._stage(first, end, held, copies):
                    yield step._replace(source=first, target=end if end < count else -1)


class _Network(RunProblem):
    """Splits the network into stages, and chooses the whole tensors that stay between them.

    A state is the layers that are done, the tensors in the buffer, and those that are only there.
    """

    is_sequence = True

    @property
    def _surely_resident(self) -> _Tensors:
        return frozenset()

    def _drains(self, tensor: int) -> list[TensorCopy]:
        return []  # A layer may write the tensor out as it works, which takes no time of its own.

    def _steps(self) -> Iterator[ScheduleStep]:
        count, none = len(self.tiles), frozenset[int]()
        states: list[dict[tuple[_Tensors, _Tensors], int]] = [{} for _ in range(count + 1)]
        states[0][none, none], states[count][none, none], numbered = 0, -1, 1
        for first in range(count):
            for (kept, unsaved), source in states[first].items():
                for end in range(first + 1, min(first + self.space.limits.sharing(0), count) + 1):
                    for step, after in self._stages(first, end, kept, unsaved):
                        target = states[end].setdefault(after, numbered)
                        numbered += target == numbered
                        yield step._replace(source=source, target=target)

    def _stages(
        self, first: int, end: int, kept: _Tensors, unsaved: _Tensors
    ) -> Iterator[tuple[ScheduleStep, tuple[_Tensors, _Tensors]]]:
        run = self.run
        part, tensors = run.part(first, end)
        if end > first + 1 and not part.may_share_loops:
            return
        later = {x for x in (*tensors, *kept) if run.users[x][-1][0] >= end}
        free = [
            x
            for at, x in enumerate(tensors)
            if x in later
            and part.can_hold(at)
            and self._size(x) * run.tensors[x].width <= self.bits
        ]
        passing = kept.difference(tensors)
        for staying in subsets(free, self.space.limits.whole_tensors - len(passing)):
            written = unsaved.union(x for x in staying if tensors.index(x) in part.produced)
            copies = [
                part.moved(tensors.index(x), self._size(x), is_filled=True)._replace(tensor=x)
                for x in staying
                if x not in kept and x not in written
            ]
            after = passing.union(staying)
            leaving = sorted(written - after)
            copies += [
                run.moved(x, self._size(x), is_filled=False)
                for x in leaving
                if x in later or run.tensors[x].is_needed
            ]
            held = [(x, self._size(x)) for x in sorted(kept | after)]
            if step := self._stage(first, end, held, copies):
                yield step, (after, written & after)

    def _size(self, tensor: int) -> int:
        at, port = self.run.users[tensor][0]
        return self.tiles[at].volumes[port]


class ScheduleSpace:
    """The schedules of a network that are within some limits. Equal subproblems are one object."""

    def __init__(self, run: LayerRun, limits: FusionLimits) -> None:
        self.buffer, self.limits = run.layers[0].buffer, limits
        self._problems: dict[object, Any] = {}
        tiles = tuple(x.whole for x in run.layers)
        self.root: RunProblem = _Network(self, run, tiles, frozenset(), self.buffer.bits)

    def problem(
        self,
        kind: type[RunProblem],
        run: LayerRun,
        tiles: tuple[LayerTile, ...],
        resident: _Tensors,
        bits: float,
    ) -> RunProblem:
        if (key := (kind, run, tiles, resident, bits)) not in self._problems:
            self._problems[key] = kind(self, run, tiles, resident, bits)
        found: RunProblem = self._problems[key]
        return found

    def tiles(self, prices: TilePrices, query: TileQuery, count: int) -> TileProblem:
        if (key := (prices, query, count)) not in self._problems:
            self._problems[key] = TileProblem(prices, query, count)
        found: TileProblem = self._problems[key]
        return found
