"""Prices tiles of a layer with the one-layer search, and bounds those that it has not searched.

A bound rests on two facts. Smaller tiles are one way to run larger ones, so they cost no less. And
a tile costs at least a *floor*, its cost with endless room and with operands that are there already
or free to fetch, plus moving each of those once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple, TypeAlias

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.architecture import Memory
from einsmith.mapper.accelerator.nest import Dataspace, MappedNest
from einsmith.mapper.accelerator.search import FoundMapping
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.fusion.buffer import FusionBuffer, Roles, StreamingCost

Extents: TypeAlias = tuple[int, ...]  # They are a tile's, for each of `TilePrices.indices`.


class CostWeights(NamedTuple):
    energy: float
    cycles: float

    def of(self, energy: float, cycles: float) -> float:
        return self.energy * energy + self.cycles * cycles


class TileQuery(NamedTuple):
    extents: Extents
    resident: Roles | None  # None asks for the floor.
    bits: float
    is_relaxed: bool = False  # If so, the outermost memory's constraints are lifted.

    @property
    def family(self) -> tuple[Roles | None, bool]:
        return self.resident, self.is_relaxed


class PricedMapping(NamedTuple):
    """A mapping of one tile, with the costs of all the tiles."""

    energy: float
    cycles: float
    bits: float
    found: FoundMapping


class TilePrices:
    """Holds what is known of the tiles of one task. Equal layers share it."""

    def __init__(self, whole: Task, sizes: Mapping[str, int], buffer: FusionBuffer) -> None:
        self.whole, self.buffer = whole, buffer
        self.indices = tuple(index for x in whole.nest.dimensions for index in x.indices)
        self.sizes = tuple(sizes[index] for index in self.indices)
        kept = whole.nest.operands[2].dimensions
        self._is_summed = [x.name not in kept for x in whole.nest.dimensions for _ in x.indices]
        compute, meshes = whole.architecture.compute, whole.architecture.fanouts.values()
        steps = whole.nest.macs / prod(x.mesh for x in meshes)
        self._work = whole.nest.macs * compute.mac_pj, steps * compute.cycles
        outermost = whole.architecture.memories[0]
        self._takes_any_loops = _takes_any_loops(outermost), _takes_any_loops(_relaxed(outermost))
        self.version = self.floor_version = 0  # They count all searches, and those of floors.
        self._fronts: dict[object, dict[TileQuery, list[PricedMapping]]] = {}
        self._partial: set[TileQuery] = set()
        self._nests: dict[Extents, MappedNest] = {}
        self._volumes: dict[Extents, tuple[float, ...]] = {}
        self._floors: dict[tuple[Extents, CostWeights], tuple[float, ...]] = {}

    def turns(self, extents: Extents) -> int:
        return prod(map(ceil_div, self.sizes, extents))

    def visits(self, extents: Extents) -> int:
        """Counts the tiles that add to each output."""
        return prod(
            x for x, y in zip(map(ceil_div, self.sizes, extents), self._is_summed, strict=True) if y
        )

    def nest(self, extents: Extents) -> MappedNest:
        if extents not in self._nests:
            tile, whole = dict(zip(self.indices, extents, strict=True)), self.whole.nest
            sizes = {x.name: prod(tile[index] for index in x.indices) for x in whole.dimensions}
            self._nests[extents] = _without_ones(whole.resized(sizes))
        return self._nests[extents]

    def is_legal(self, extents: Extents) -> bool:
        """Tells whether a tile leaves room for the factors that the architecture demands."""
        levels = self.whole.architecture.levels
        if extents == self.sizes or all(
            n == 1 for x in levels for n in (*x.fixed.values(), *x.least.values())
        ):
            return True
        return _meets_demands(replace(self.whole, nest=self.nest(extents)), self.whole)

    def volumes(self, extents: Extents) -> tuple[float, ...]:
        """Counts the values of each operand in all the tiles, and an output's once."""
        if extents not in self._volumes:
            nest, turns = self.nest(extents), self.turns(extents)
            inputs, weights, outputs = (x.span(nest.sizes) if x else 0 for x in nest.operands)
            written = turns // self.visits(extents) * outputs
            self._volumes[extents] = turns * inputs, turns * weights, written
        return self._volumes[extents]

    def query(self, extents: Extents, resident: Roles, bits: float) -> TileQuery:
        return TileQuery(extents, resident, bits if self.buffer.matters(resident) else inf)

    def floor_queries(self, extents: Extents) -> list[TileQuery]:
        """Returns the floor, and then the tiles that stream least."""
        is_relaxed = not self._takes_any_loops[False]
        return [TileQuery(extents, x, inf, is_relaxed) for x in (None, *self.buffer.residences)]

    def is_searched(self, query: TileQuery) -> bool:
        return query in self._fronts.get(query.family, ())

    def task(self, query: TileQuery) -> Task:
        whole, (extents, resident, bits, is_relaxed) = self.whole, query
        if resident is None:
            architecture = self.buffer.floor(whole.architecture)
        else:
            architecture = self.buffer.holding(whole.architecture, resident, bits)
        if is_relaxed:
            levels = _relaxed(architecture.memories[0]), *architecture.levels[1:]
            architecture = replace(architecture, levels=levels)
        nest, visits = self.nest(extents), self.visits(extents)
        if visits > 1 and whole.is_factorflow:  # Its rules cannot tell a first visit from the rest.
            nest, visits = replace(nest, bias=True), 1
        return replace(whole, architecture=architecture, nest=nest, visits=visits)

    def record(self, query: TileQuery, front: Sequence[FoundMapping], is_whole: bool) -> None:
        """Stores a search's result. Unless the front `is_whole`, it bounds nothing."""
        turns, at, priced = self.turns(query.extents), self.buffer.at, []
        for found in front:
            task, loops, cost = found
            memory = task.architecture.memories[at]
            bits = task.footprint(memory, task.extents(loops[at:])) * memory.word
            priced.append(PricedMapping(turns * cost.energy, turns * cost.latency, bits, found))
        self._fronts.setdefault(query.family, {})[query] = priced
        self._partial |= set() if is_whole else {query}
        self.version += 1
        if query in self.floor_queries(query.extents):
            self._floors.clear()
            self.floor_version += 1

    def best(self, query: TileQuery, weights: CostWeights) -> PricedMapping | None:
        """Returns the best mapping that is known to suit a query."""
        fronts = self._fronts.get(query.family, {}).items()
        known = (x for y, front in fronts if y.extents == query.extents for x in front)
        fitting = (x for x in known if x.bits <= query.bits)
        return min(fitting, key=lambda x: weights.of(x.energy, x.cycles), default=None)

    def bound(self, query: TileQuery, weights: CostWeights) -> float:
        """Bounds a query's cost by the searches of larger tiles, or with more room."""
        # Unless the outermost memory takes any loops, small tiles may do what a large one cannot.
        is_free = self._takes_any_loops[query.is_relaxed]
        bound = 0.0
        for other, front in self._fronts.get(query.family, {}).items():
            if other.bits < query.bits or other in self._partial:
                continue
            if other.extents == query.extents or (is_free and self._is_made_of(other, query)):
                least = min((weights.of(x.energy, x.cycles) for x in front), default=inf)
                bound = max(bound, least)
        return bound

    def _is_made_of(self, large: TileQuery, small: TileQuery) -> bool:
        extents = zip(large.extents, small.extents, self.sizes, strict=True)
        return all(x % y == 0 or x == whole for x, y, whole in extents)

    def floors(self, extents: Extents, weights: CostWeights) -> tuple[float, ...]:
        """Bounds each of `floor_queries`, by these weights and then by energy."""
        if (extents, weights) not in self._floors:
            pairs = (weights, weights.of(*self._work)), (CostWeights(1, 0), self._work[0])
            self._floors[extents, weights] = tuple(
                max(self.bound(query, own), least)
                for query in self.floor_queries(extents)
                for own, least in pairs
            )
        return self._floors[extents, weights]


def least_cost(floors: Sequence[float], streaming: StreamingCost, weights: CostWeights) -> float:
    """Adds the energy of streaming to floors. Its cycles may overlap theirs."""
    (per_pj, per_cycle), (energies, cycles) = weights, streaming
    free, *resident = [
        max(floor, per_pj * energy + per_cycle * cycles) + per_pj * more
        for floor, energy, more in zip(floors[::2], floors[1::2], energies, strict=True)
    ]
    return max(free, min(resident, default=0))


def _takes_any_loops(memory: Memory) -> bool:
    return not (memory.order or memory.fixed or memory.least or memory.most)


def _relaxed(memory: Memory) -> Memory:
    """Lifts a memory's constraints, but for the fixed factors on which inner ones depend."""
    demanded = {x: n for x, n in memory.fixed.items() if n > 1}
    return replace(memory, order=(), fixed=demanded, least={}, most={})


def _meets_demands(tile: Task, whole: Task) -> bool:
    """Tells whether a tile can have fixed factors that suit the whole, and its bounded loops."""
    for own, demands in zip(tile.fixed, whole.fixed, strict=True):
        factors = {x.alias: x.most for x in own}
        if not all(x.least <= factors.get(x.alias, 1) <= x.most for x in demands):
            return False
    return all(tile.named(x.alias) for bounds in whole.bounds for x in bounds if x.least > 1)


def _without_ones(nest: MappedNest) -> MappedNest:
    sizes = nest.sizes

    def shrunk(operand: Dataspace) -> Dataspace:
        windows = tuple(x for x in operand.windows if all(sizes[y] > 1 for y in x.dimensions))
        sliding = {name for x in windows for name in x.dimensions}
        plain = (x for x in operand.dimensions if sizes[x] > 1 and x not in sliding)
        return Dataspace(tuple(sorted(plain)), windows)

    inputs, weights, output = nest.operands
    dimensions = tuple(x for x in nest.dimensions if x.size > 1)
    operands = (shrunk(inputs), weights and shrunk(weights), shrunk(output))
    return replace(nest, dimensions=dimensions, operands=operands)
