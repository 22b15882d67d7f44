"""Describes runs of consecutive layers, and finds the loops that a run's layers can share."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.nest import IN, OUT, divisors
from einsmith.mapper.fusion.buffer import TensorCopy
from einsmith.mapper.fusion.dataflow import OUTPUT, Dataflow, StoredTensor
from einsmith.mapper.fusion.layers import AxisCut, IndexCut, LayerShape

_MOST_PADDING = 1 / 16  # A tile that does not divide its index may add this much to it.


class RunTensor(NamedTuple):
    width: int  # This is in bits, or 0 if the buffer may not hold it.
    is_needed: bool  # If so, the run writes it, and something after the run reads it.
    awaits: int  # If it is no layer's output, it is made in the outermost memory after this layer.


class SharedLoop(NamedTuple):
    cuts: tuple[IndexCut, ...]  # There is one for each layer.
    # These tensors need more than one tile, for a halo or a reader that lags. Each has how many
    # positions of how many it keeps.
    rings: Mapping[int, tuple[int, int]]
    # These come from outside, or go there, and would be moved less if the buffer held them. A lone
    # layer may hold any, since its other operands can then stream in smaller tiles.
    optional: Mapping[int, tuple[int, int]]


class LayerRun:
    """Consecutive layers, with their tensors numbered from 0. Equal runs share one."""

    def __init__(
        self,
        layers: tuple[LayerShape, ...],
        numbers: tuple[tuple[int, ...], ...],
        tensors: tuple[RunTensor, ...],
        known: dict[object, "LayerRun"],
    ) -> None:
        self.layers, self.numbers, self.tensors, self._known = layers, numbers, tensors, known
        # Each tensor has its layers in order, each with the port that it uses.
        self.users: list[list[tuple[int, int]]] = [[] for _ in tensors]
        for at, own in enumerate(numbers):
            for port, tensor in enumerate(own):
                self.users[tensor].append((at, port))
        self.produced = frozenset(x[y.output] for x, y in zip(numbers, layers, strict=True))
        self.internal = frozenset(x for x in self.produced if self.users[x][1:])
        self._parts: dict[tuple[int, int], tuple[LayerRun, tuple[int, ...]]] = {}

    def part(self, first: int, end: int) -> tuple["LayerRun", tuple[int, ...]]:
        """Returns a shorter run, and the numbers that its tensors have in this one."""
        if (first, end) not in self._parts:
            own: dict[int, int] = {}
            numbers = tuple(
                tuple(own.setdefault(x, len(own)) for x in y) for y in self.numbers[first:end]
            )
            tensors = []
            for tensor in own:
                (width, is_needed, awaits), users = self.tensors[tensor], self.users[tensor]
                is_needed |= users[-1][0] >= end
                is_needed &= tensor in self.produced and users[0][0] >= first
                tensors.append(RunTensor(width, is_needed, max(awaits - first, -1)))
            layers = self.layers[first:end]
            if (key := (tuple(map(id, layers)), numbers, tuple(tensors))) not in self._known:
                self._known[key] = LayerRun(layers, numbers, tuple(tensors), self._known)
            self._parts[first, end] = self._known[key], tuple(own)
        return self._parts[first, end]

    def moved(self, tensor: int, values: int, is_filled: bool) -> TensorCopy:
        """Returns a copy into the buffer or out of it, in the width of the tensor's first user."""
        at, port = self.users[tensor][0]
        layer = self.layers[at]
        if is_filled:
            return layer.buffer.fill(tensor, layer.resident_role(port) or IN, values)
        return layer.buffer.drain(tensor, values)

    def can_hold(self, tensor: int) -> bool:
        roles = (self.layers[at].resident_role(port) for at, port in self.users[tensor])
        return self.tensors[tensor].width > 0 and None not in roles

    @cached_property
    def may_share_loops(self) -> bool:
        """Tells whether tensors that can stay on chip connect all the layers."""
        if any(x.awaits >= 0 for x in self.tensors) or not all(map(self.can_hold, self.internal)):
            return False
        reached, groups = {0}, [{at for at, _ in self.users[x]} for x in self.internal]
        for _ in self.layers:
            reached = reached.union(*(x for x in groups if x & reached))
        return len(reached) == len(self.layers)

    @cached_property
    def loops(self) -> list[SharedLoop]:
        """Returns the loops that can be shared, those with the fewest turns first."""
        found: dict[tuple[IndexCut, ...], None] = {}
        seen: set[tuple[int, IndexCut]] = set()
        for seed in self._seeds() if self.may_share_loops else ():
            if seed not in seen and (cuts := self._spread(*seed, seen)):
                found[cuts] = None
        return [self._loop(x) for x in sorted(found, key=lambda x: x[-1].turns)]

    @cached_property
    def _pads(self) -> bool:
        return self.layers[0].ways[0].parts[0][0].whole.remainders

    def _seeds(self) -> Iterator[tuple[int, IndexCut]]:
        """Yields each cut of each reader of a tensor between the layers, or of a lone layer."""
        readers = sorted((x for y in self.internal for x in self.users[y][1:]), reverse=True)
        if not self.layers[1:]:
            readers = [(0, port) for port in range(self.layers[0].output)]
        for at, port in readers:
            for index, digit in self.layers[at].ports[port].links:
                tiles = set(divisors(extent := digit.extent)[:-1])
                for power in range(1, extent.bit_length()) if self._pads else ():
                    tile = ceil_div(extent, 1 << power)
                    is_near = any(2 * tile < 3 * x and 2 * x < 3 * tile for x in tiles)
                    if not is_near and -extent % tile <= _MOST_PADDING * extent:
                        tiles.add(tile)
                for tile in sorted(tiles):
                    yield at, IndexCut(index, digit.place * extent, digit.place * tile)

    def _spread(
        self, start: int, cut: IndexCut, seen: set[tuple[int, IndexCut]]
    ) -> tuple[IndexCut, ...] | None:
        """Cuts every layer to keep pace with one, if the tensors between them allow that."""
        cuts, waiting = {start: cut}, [start]
        while waiting:
            at = waiting.pop()
            seen.add((at, cuts[at]))
            if cuts[at].top % cuts[at].tile and not self._pads:
                return None
            for port, tensor in zip(self.layers[at].ports, self.numbers[at], strict=True):
                if tensor not in self.internal:
                    continue
                if not (moved := port.axis_cut(cuts[at])):
                    return None
                for other, own in self.users[tensor]:
                    paced = self.layers[other].ports[own].index_cut(*moved[:3])
                    waiting += [other] * (other not in cuts)
                    if not paced or cuts.setdefault(other, paced) != paced:
                        return None
        # A layer's output is either cut or summed over. Windows that scatter are neither.
        for at, layer in enumerate(self.layers):
            if cuts[at].name in layer.kept and not layer.ports[layer.output].axis_cut(cuts[at]):
                return None
        return tuple(cuts[at] for at in range(len(self.layers)))

    def _loop(self, unlagged: Sequence[IndexCut]) -> SharedLoop:
        cuts = list(unlagged)
        for at, layer in enumerate(self.layers):
            for port, tensor in zip(layer.ports, self.numbers[at], strict=True):
                if (
                    tensor in self.internal
                    and port.kind != OUTPUT
                    and (x := port.axis_cut(cuts[at]))
                ):
                    lag = cuts[self.users[tensor][0][0]].lag + max(0, ceil_div(x.high, x.tile) - 1)
                    cuts[at] = cuts[at]._replace(lag=max(lag, cuts[at].lag))
        rings, optional = dict[int, tuple[int, int]](), {}
        for tensor, users in enumerate(self.users):
            moves = [self.layers[at].ports[port].axis_cut(cuts[at]) for at, port in users]
            kept = _kept(moves, [cuts[at].lag for at, _ in users])
            is_reused = not moves[0] or kept[0] > moves[0].tile
            if tensor in self.internal:
                rings |= {tensor: kept} if is_reused else {}
            elif (is_reused or users[1:] or not self.layers[1:]) and self.can_hold(tensor):
                optional[tensor] = kept
        return SharedLoop(tuple(cuts), rings, optional)


def _kept(moves: Sequence[AxisCut | None], lags: Sequence[int]) -> tuple[int, int]:
    """Returns how many positions of how many a tensor's users span in one turn."""
    cuts = [x for x in moves if x]
    if len(cuts) < len(moves) or len({x[:3] for x in cuts}) > 1:
        return 1, 1
    low = min(x.low - lag * x.tile for x, lag in zip(cuts, lags, strict=True))
    high = max(x.high - lag * x.tile for x, lag in zip(cuts, lags, strict=True))
    return min(high - low, cuts[0].top), cuts[0].top


def whole_run(flow: Dataflow, layers: Sequence[LayerShape]) -> tuple[LayerRun, list[StoredTensor]]:
    """Returns the run of all a network's layers, and its tensors in the order of their numbers."""
    widths: dict[StoredTensor, int] = {}
    for layer, uses in zip(layers, flow.uses, strict=True):
        for port, use in enumerate(uses):
            role = OUT if use.kind == OUTPUT else layer.resident_role(port)
            width = 0 if role is None else layer.buffer.width(role)
            widths[use.tensor] = max(widths.get(use.tensor, 0), width)
    numbers = {x: at for at, x in enumerate(widths)}
    tensors = tuple(
        RunTensor(width * (len(x.versions) < 2), x.is_exported, -1 if x.is_produced else x.ready)
        for x, width in widths.items()
    )
    ports = tuple(tuple(numbers[x.tensor] for x in uses) for uses in flow.uses)
    return LayerRun(tuple(layers), ports, tensors, {}), list(widths)
