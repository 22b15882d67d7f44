"""Describes a layer by its shape alone, and the tiles into which shared loops cut it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod
from typing import NamedTuple, TypeAlias

from einsmith.integers import ceil_div
from einsmith.ir.layouts import Shape
from einsmith.mapper.accelerator.binding import operand_of
from einsmith.mapper.accelerator.nest import IN, OUT, W
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.fusion.buffer import FusionBuffer, StreamingCost
from einsmith.mapper.fusion.dataflow import OUTPUT, RESIDUAL, AxisDigit, TensorUse
from einsmith.mapper.fusion.tiles import CostWeights, Extents, TilePrices, least_cost
from einsmith.mapper.layers import NetworkLayer

TaskMaker: TypeAlias = Callable[[NetworkLayer], Task]
_ByWay: TypeAlias = list[list[float]]


class IndexCut(NamedTuple):
    """A shared loop takes `tile` at a time of every `top` values of one of a layer's indices."""

    name: str
    top: int
    tile: int
    lag: int = 0  # The layer starts so many turns late, to wait for its halo.

    @property
    def turns(self) -> int:
        return ceil_div(self.top, self.tile)


class AxisCut(NamedTuple):
    """What a cut makes of a tensor's axis. Turn `t` needs `t * tile + range(low, high)`."""

    axis: int
    top: int
    tile: int
    low: int
    high: int


class LayerPort(NamedTuple):
    """A layer's use of some tensor of this shape."""

    kind: str | int
    shape: Shape
    links: tuple[tuple[str, AxisDigit], ...]

    def axis_cut(self, cut: IndexCut) -> AxisCut | None:
        """Returns None if each turn may need all of the tensor."""
        for x in (digit for index, digit in self.links if index == cut.name):
            if x.reach and (x.place, x.extent) == (1, cut.top):
                scale, low, high = x.reach
                end = (cut.tile - 1) * scale + high + 1
                return AxisCut(x.axis, self.shape[x.axis], cut.tile * scale, low, end)
            if not (
                x.reach or cut.top % x.place or x.place * x.extent % cut.top or cut.tile % x.place
            ):
                tile = cut.tile // x.place * x.unit
                return AxisCut(x.axis, cut.top // x.place * x.unit, tile, 0, tile)
        return None

    def index_cut(self, axis: int, top: int, tile: int) -> IndexCut | None:
        """Returns the cut of the layer that keeps pace with one of the tensor."""
        for index, x in self.links:
            unit = x.reach.scale if x.reach else x.unit
            cut = IndexCut(
                index, x.extent if x.reach else top // unit * x.place, tile // unit * x.place
            )
            if (
                0 < cut.tile < cut.top
                and (found := self.axis_cut(cut))
                and found[:3] == (axis, top, tile)
            ):
                return cut
        return None


class PortTraffic(NamedTuple):
    streamed: tuple[tuple[int, float], ...]  # These ports stream, or copy in so many values.
    held: tuple[int, ...]  # The tensors of these are resident.


class LayerWay(NamedTuple):
    """One way to run a layer: its bands, each with its count; and its factors' roles."""

    parts: tuple[tuple[TilePrices, int], ...]
    roles: tuple[int, ...]  # There is one for each factor, and then the output's.
    is_banded: bool


@dataclass(frozen=True)
class LayerShape:
    """All that the search needs of a layer. Equal layers share one."""

    ports: tuple[LayerPort, ...]  # The factors come first, then the output, then the residuals.
    ways: tuple[LayerWay, ...]
    sizes: tuple[tuple[str, int], ...]
    kept: tuple[str, ...]  # These indices are the output's.
    masked_indices: tuple[str, ...]
    count: int
    has_bias: bool
    buffer: FusionBuffer

    @cached_property
    def whole(self) -> "LayerTile":
        return LayerTile(self, ())

    @cached_property
    def prices(self) -> list[TilePrices]:
        return [x for way in self.ways for x, _ in way.parts]

    @cached_property
    def output(self) -> int:
        return [x.kind for x in self.ports].index(OUTPUT)

    def resident_role(self, port: int) -> int | None:
        """Returns the role in which the buffer can keep one of its tensors, if there is one."""
        roles = [IN] if self.ports[port].kind == RESIDUAL else [x.roles[port] for x in self.ways]
        return next((x for x in roles if x in self.buffer.roles), None)


class LayerTile:
    """A layer inside shared loops, which make these cuts from the outermost in."""

    def __init__(self, layer: LayerShape, cuts: tuple[IndexCut, ...]) -> None:
        self.layer, self.cuts = layer, cuts
        self.turns = layer.count * prod(x.turns for x in cuts)
        self.axis_cuts = [tuple(port.axis_cut(x) for x in cuts) for port in layer.ports]
        self._inner: dict[IndexCut, LayerTile] = {}
        # Floors have the version that they were read at, and the bounds that follow from them.
        self._floors: dict[CostWeights, tuple[int, _ByWay, dict[PortTraffic, float]]] = {}
        self._streamings: dict[PortTraffic, list[StreamingCost]] = {}

    def inside(self, cut: IndexCut) -> "LayerTile":
        if cut not in self._inner:
            self._inner[cut] = LayerTile(self.layer, (*self.cuts, cut))
        return self._inner[cut]

    @cached_property
    def extents(self) -> dict[str, int]:
        sizes = dict(self.layer.sizes)
        return sizes | {x.name: sizes[x.name] // x.top * x.tile for x in self.cuts}

    @cached_property
    def visits(self) -> int:
        """Counts the turns that add to each output."""
        cuts = zip(self.cuts, self.axis_cuts[self.layer.output], strict=True)
        return prod(cut.turns for cut, moved in cuts if not moved)

    @cached_property
    def volumes(self) -> list[int]:
        """Counts the values that a turn needs of each stored tensor."""
        return [
            ceil_div(
                prod(port.shape) * prod(min(x.top, x.high - x.low) for x in cuts if x),
                prod(x.top for x in cuts if x),
            )
            for port, cuts in zip(self.layer.ports, self.axis_cuts, strict=True)
        ]

    def total(self, port: int) -> int:
        """Counts the values that all turns need of a tensor. Only factors are needed at each."""
        if isinstance(self.layer.ports[port].kind, int):
            return self.volumes[port] * self.turns
        # A residual is read as it is added, after any pool.
        return min(self.volumes[port], self.volumes[self.layer.output]) * self.turns // self.visits

    @cached_property
    def ways(self) -> dict[int, list[Extents]]:
        """Returns the numbers of the ways that suit it, with a tile for each of their parts."""
        found, sizes = {}, dict(self.layer.sizes)
        for number, way in enumerate(self.layer.ways):
            tiles = [
                tuple(min(self.extents[x], n) for x, n in zip(y.indices, y.sizes, strict=True))
                for y, _ in way.parts
            ]
            if way.is_banded:
                queries, keys = self.layer.masked_indices
                tile = self.extents[queries]
                heights = [
                    dict(zip(x.indices, x.sizes, strict=True)).get(queries, 1) for x, _ in way.parts
                ]
                is_aligned = tile == sizes[queries] or tile % max(heights) == 0
                is_aligned |= all(x % tile == 0 for x in heights)
                if self.extents[keys] < sizes[keys] or not is_aligned:
                    continue
            if all(x.is_legal(y) for (x, _), y in zip(way.parts, tiles, strict=True)):
                found[number] = tiles
        return found

    def least(self, traffic: PortTraffic, weights: CostWeights) -> float:
        """Bounds its cost from below, and that of any tiles into which it is cut."""
        version = sum([x.floor_version for x in self.layer.prices])
        if self._floors.get(weights, (-1,))[0] != version:
            floors = self._summed(lambda prices, tile: prices.floors(tile, weights))
            self._floors[weights] = version, floors, {}
        _, floors, known = self._floors[weights]
        if traffic not in known:
            each = zip(floors, self._streaming(traffic), strict=True)
            known[traffic] = min((least_cost(*x, weights) for x in each), default=inf)
        return known[traffic]

    def _streaming(self, traffic: PortTraffic) -> list[StreamingCost]:
        if traffic not in self._streamings:
            roles = (self.layer.ways[x].roles for x in self.ways)
            self._streamings[traffic] = [
                self.layer.buffer.least_streaming(
                    ((own[port], min(most, volumes[own[port]])) for port, most in traffic.streamed),
                    frozenset(own[port] for port in traffic.held),
                )
                for own, volumes in zip(roles, self._operand_volumes, strict=True)
            ]
        return self._streamings[traffic]

    @cached_property
    def _operand_volumes(self) -> _ByWay:
        return self._summed(TilePrices.volumes)

    def _summed(self, figures: Callable[[TilePrices, Extents], Sequence[float]]) -> _ByWay:
        """Adds up some figures over the parts of each way."""
        sums: _ByWay = []
        for number, tiles in self.ways.items():
            parts = zip(self.layer.ways[number].parts, tiles, strict=True)
            each = ([count * x for x in figures(prices, tile)] for (prices, count), tile in parts)
            sums.append(list(map(sum, zip(*each, strict=True))))
        return sums


def ways_of(layer: NetworkLayer, swaps: bool) -> list[list[NetworkLayer]]:
    """Lists a layer's bands, and the same with its other factor as the weights if it `swaps`."""
    cuts = layer.cuts()
    if cuts[0][0] is not layer:
        cuts.append(
            [replace(layer, macs=sum((x.macs or 0) * x.count for x in cuts[0]) // layer.count)]
        )
    if not swaps:
        return cuts
    names = [x.tensor for x in layer.statement.factors]
    return [[replace(x, weights=name) for x in cut] for name in names for cut in cuts]


class LayerShapes:
    """Finds the shapes of a network's layers on one design."""

    def __init__(self, task_for: TaskMaker) -> None:
        self._task_for = task_for
        self._buffers: dict[object, FusionBuffer] = {}
        self._shapes: dict[LayerShape, LayerShape] = {}
        self.prices: dict[object, TilePrices] = {}

    def of(
        self, layer: NetworkLayer, uses: Sequence[TensorUse]
    ) -> tuple[LayerShape, list[list[NetworkLayer]]]:
        """Returns its shape, and the parts of each of its ways."""
        task = self._task_for(layer)
        roles, buffer = _roles(layer, task), self._buffer(task)
        # A buffer that keeps no weights can still pass on a result, if that is the other factor.
        swaps = W not in buffer.roles and W in roles
        swaps = swaps and uses[roles.index(W)].tensor.ready > uses[roles.index(IN)].tensor.ready
        named = ways_of(layer, swaps)
        ways = []
        for parts in named:
            tasks = list(map(self._task_for, parts))
            prices = map(self._prices, tasks, (x.sizes for x in parts))
            counted = tuple(zip(prices, (x.count for x in parts), strict=True))
            is_banded = len(parts) > 1 or parts[0].sizes != layer.sizes
            ways.append(LayerWay(counted, (*_roles(parts[0], tasks[0]), OUT), is_banded))
        shape = LayerShape(
            tuple(LayerPort(x.kind, x.tensor.shape, x.links) for x in uses),
            tuple(ways),
            tuple(layer.sizes.items()),
            layer.statement.kept,
            layer.masked_indices,
            layer.count,
            ways[0].parts[0][0].whole.nest.bias,
            buffer,
        )
        return self._shapes.setdefault(shape, shape), named

    def _buffer(self, task: Task) -> FusionBuffer:
        if task.bits not in self._buffers:
            self._buffers[task.bits] = FusionBuffer(task)
        return self._buffers[task.bits]

    def _prices(self, task: Task, sizes: Mapping[str, int]) -> TilePrices:
        indices = tuple((index, sizes[index]) for x in task.nest.dimensions for index in x.indices)
        if (key := (id(task.architecture), task.nest, task.bits, indices)) not in self.prices:
            self.prices[key] = TilePrices(task, sizes, self._buffer(task))
        return self.prices[key]


def _roles(layer: NetworkLayer, task: Task) -> tuple[int, ...]:
    """Returns the role that each factor was bound to."""
    first, *rest = layer.statement.factors
    if not (weights := task.nest.operands[W]):
        return (IN,)
    if first.tensor != rest[0].tensor:
        return (W, IN) if first.tensor == task.nest.weights else (IN, W)
    own = {y for x in task.nest.dimensions if x.name in weights.dimensions for y in x.indices}
    return (W, IN) if set(operand_of(first, layer.sizes).dimensions) == own else (IN, W)
