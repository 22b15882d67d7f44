"""Finds the schedule with the least weighted sum of energy and cycles, by best-first search.

It is AO* (Martelli and Montanari, 1973) with costly leaves. Every subproblem has a lower bound that
only rises. The schedule with the least bound is followed down to its tiles, and those are searched.
Once that changes nothing, it is the best.
"""

from heapq import heapify, heapreplace
from math import inf
from typing import NamedTuple, TypeAlias

from einsmith.mapper.fusion.space import RunProblem, ScheduleStep, Subproblem, TileProblem
from einsmith.mapper.fusion.tiles import CostWeights, PricedMapping

EQUAL = 1e-12  # Costs that differ by this share are the same.
# Once its bound has grown by this factor, a subproblem gives way, as another may now be better.
_PATIENCE = 1.01
_SLICE = 100  # After so many steps for each layer, the tiles that have been reached are searched.


class FusedSchedule(NamedTuple):
    """A solution of a subproblem: a tile's mapping, or steps with their parts' solutions."""

    energy: float
    cycles: float
    problem: Subproblem
    steps: tuple[tuple[ScheduleStep, tuple["FusedSchedule", ...]], ...] = ()
    mapping: PricedMapping | None = None


class _Edge:
    __slots__ = ("cost", "parts", "price", "step")

    def __init__(self, search: "WeightedSearch", problem: RunProblem, step: ScheduleStep) -> None:
        self.step, self.price = (
            step,
            problem.buffer.price(step.copies) if step.copies else (0.0, 0.0),
        )
        self.cost = search.weights.of(*self.price)
        self.parts = [search.node(x) for x in step.parts]

    def bound(self) -> float:
        return self.cost + sum([x.bound for x in self.parts])

    def value(self) -> float:
        return self.cost + sum([x.value for x in self.parts])


class _SearchNode:
    """A subproblem's bound, and its best schedule so far with that one's value."""

    def __init__(self, search: "WeightedSearch", problem: Subproblem) -> None:
        self.search, self.problem = search, problem
        self.bound, self.value = problem.estimate(search.weights), inf
        self.schedule: FusedSchedule | None = None
        self.round = -1  # In this round, the `path` with the least bound was followed to its tiles.
        self.path: list[_Edge] = []

    @property
    def is_solved(self) -> bool:
        return self.value <= self.bound * (1 + self.search.tolerance)

    @property
    def is_settled(self) -> bool:
        return self.round == self.search.round or self.is_solved

    def advance(self) -> None:
        """Works until it is settled, or its bound has grown."""
        raise NotImplementedError

    def _offer(self, path: list[_Edge]) -> None:
        if (value := sum(x.value() for x in path)) < self.value * (1 - EQUAL):
            steps = tuple((x.step, tuple(y.schedule for y in x.parts if y.schedule)) for x in path)
            costs = [*(x.price for x in path), *(y[:2] for _, x in steps for y in x)]
            energy, cycles = map(sum, zip(*costs, strict=True))
            self.value, self.schedule = value, FusedSchedule(energy, cycles, self.problem, steps)


class _TileNode(_SearchNode):
    problem: TileProblem
    _version = -1

    def advance(self) -> None:
        problem, weights, self.round = self.problem, self.search.weights, self.search.round
        if self._version != problem.prices.version:
            self._version = problem.prices.version
            self.bound = max(self.bound, problem.estimate(weights))
            if best := problem.prices.best(problem.query, weights):
                costs = problem.count * best.energy, problem.count * best.cycles
                self.value = weights.of(*costs)
                self.schedule = FusedSchedule(*costs, problem, mapping=best)


class _RunNode(_SearchNode):
    problem: RunProblem
    _edges: list[_Edge] | None = None

    def advance(self) -> None:
        limit = self.bound * _PATIENCE
        if self._edges is None:
            self.bound = max(self.bound, self.problem.estimate(self.search.weights))
            if self.bound > limit:
                return
            self._edges = [_Edge(self.search, self.problem, x) for x in self.problem.steps]
            self._start(self._edges)
        while self._choose() and self.bound <= limit and not self.is_solved:
            if self.search.work >= self.search.most_work:
                return
            self.search.work += 1
            parts = [x for edge in self.path for x in edge.parts]
            if all(x.is_settled for x in parts):
                self._improve()
                self.round = self.search.round
                return
            for part in parts:
                if not part.is_settled:
                    part.advance()
            self._offer(self.path)

    def _start(self, edges: list[_Edge]) -> None:
        raise NotImplementedError

    def _choose(self) -> bool:
        """Sets the path with the least bound, and tells whether there is one."""
        raise NotImplementedError

    def _improve(self) -> None:
        self._offer(self.path)


class _ChoiceNode(_RunNode):
    def _start(self, edges: list[_Edge]) -> None:
        self._heap = [(x.bound(), at, x) for at, x in enumerate(edges)]
        heapify(self._heap)

    def _choose(self) -> bool:
        heap = self._heap
        while heap and (bound := heap[0][2].bound()) > heap[0][0]:
            heapreplace(heap, (bound, *heap[0][1:]))
        self.bound = max(self.bound, heap[0][0]) if heap else inf
        # Among choices that are nearly as good, it keeps to one, so that it reaches tiles.
        is_open = any(not x.is_solved for edge in self.path for x in edge.parts)
        if not (is_open and self.path[0].bound() < self.bound * (1 + self.search.tolerance / 4)):
            self.path = [heap[0][2]] if self.bound < inf else []
        return bool(self.path)


class _SequenceNode(_RunNode):
    def _start(self, edges: list[_Edge]) -> None:
        self._arcs = [(x.step.source, x.step.target, x.cost, x.parts[0], x) for x in edges]
        self._states = 1 + max((max(x[:2]) for x in self._arcs), default=0)

    def _shortest(self, is_bound: bool) -> tuple[float, list[_Edge]]:
        least = [0.0] + [inf] * self._states
        last: dict[int, _Edge] = {}
        for source, target, cost, part, edge in self._arcs:
            total = least[source] + cost + (part.bound if is_bound else part.value)
            if (
                total <= least[target] * (1 + EQUAL / 1000) and total < inf
            ):  # Short stages win ties.
                least[target], last[target] = total, edge
        self.search.work += len(self._arcs) // 50
        path, state = [], -1
        while state in last:
            path.append(last[state])
            state = last[state].step.source
        return least[-1], path[::-1]

    def _choose(self) -> bool:
        bound, self.path = self._shortest(is_bound=True)
        self.bound = max(self.bound, bound)
        return bool(self.path)

    def _improve(self) -> None:
        if path := self._shortest(is_bound=False)[1]:
            self._offer(path)


_AnyNode: TypeAlias = _TileNode | _ChoiceNode | _SequenceNode


class WeightedSearch:
    def __init__(self, problem: RunProblem, weights: CostWeights) -> None:
        self.weights, self.round, self.tolerance = weights, 0, EQUAL
        self.work = self.most_work = 0  # They count steps.
        self._nodes: dict[Subproblem, _AnyNode] = {}
        self._root = self.node(problem)
        self._slice = _SLICE * len(problem.tiles)

    @property
    def bound(self) -> float:
        return min(self._root.bound, self._root.value)

    @property
    def schedule(self) -> FusedSchedule | None:
        return self._root.schedule

    @property
    def size(self) -> int:
        return len(self._nodes)

    def is_within(self, tolerance: float) -> bool:
        return self._root.value <= self._root.bound * (1 + tolerance)

    def node(self, problem: Subproblem) -> _AnyNode:
        if problem not in self._nodes:
            if isinstance(problem, TileProblem):
                self._nodes[problem] = _TileNode(self, problem)
            else:
                kind = _SequenceNode if problem.is_sequence else _ChoiceNode
                self._nodes[problem] = kind(self, problem)
        return self._nodes[problem]

    def advance(self, tolerance: float) -> list[TileProblem]:
        """Raises the bound, or returns the tiles that must be searched before it can rise.

        A subproblem counts as solved once its value is within the tolerance of its bound.
        """
        self.tolerance, self.most_work = tolerance, self.work + self._slice
        self._root.advance()
        if not self._root.is_settled and self.work < self.most_work:
            return []
        tiles, seen = [], set()
        waiting: list[_SearchNode] = [self._root]
        while waiting:
            if (node := waiting.pop()) not in seen and not node.is_solved:
                seen.add(node)
                if isinstance(node, _TileNode) and node.round == self.round:
                    tiles.append(node.problem)
                waiting += (x for edge in node.path for x in edge.parts)
        self.round += 1
        return tiles
