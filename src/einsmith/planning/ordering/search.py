"""Searches for about as long as the best order so far is predicted to run."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from random import Random

from einsmith.planning.ordering.annealing import anneal
from einsmith.planning.ordering.elimination import eliminate, has_hyper_indices
from einsmith.planning.ordering.greedy import greedy, join_neighbours, random_score
from einsmith.planning.ordering.optimal import optimal, optimal_effort
from einsmith.planning.ordering.sweeps import sweep
from einsmith.planning.ordering.trees import Hypergraph, Path, Tree, with_least_memory

_COST_PER_EFFORT = 20_000  # A processor gets through this cost in a microsecond.
# Planning the steps' kernels takes longer than this anyway, so a short run may spend it too.
_EXTRA_EFFORT_PER_STEP, _MOST_EXTRA_RUNS = 150, 4
_MOST_EFFORT = 5_000_000
_HOPELESS = 2**80  # No machine will run such an order, so its refusal should not wait long.
_ALWAYS_OPTIMAL = 7  # Up to so many operands, the order is always the best one.
# The exact search of so many operands takes about as long as planning their kernels does.
_OFTEN_OPTIMAL, _COST_WORTH_OPTIMAL = 10, 100 * _COST_PER_EFFORT
_SMALL_STEP = 4096  # A step is small if its factors' sizes multiply to no more.
_HOT, _WARM = 0.7, 0.25


def search(graph: Hypergraph) -> Path:
    if len(graph.tensors) <= _ALWAYS_OPTIMAL:
        return optimal(graph)
    best = greedy(graph)
    if len(graph.tensors) <= _OFTEN_OPTIMAL and best.cost > _COST_WORTH_OPTIMAL:
        return optimal(graph, best.cost)
    if best.effort < _allowance(best):
        best = min(best, _search_simplified(graph, best), key=_cost)
    return with_least_memory(best)


def _cost(tree: Tree) -> int:
    return tree.cost


def _allowance(tree: Tree) -> float:
    """Returns the effort that an order is worth. Small networks have few better orders."""
    graph, operands = tree.graph, len(tree.graph.tensors)
    avoidable = tree.cost - graph.storage_cost(graph.output_size)
    most = _MOST_EFFORT // 10 if avoidable > _HOPELESS else _MOST_EFFORT
    most += _EXTRA_EFFORT_PER_STEP * operands  # The largest networks must get past a greedy start.
    run = avoidable // _COST_PER_EFFORT
    extra = min(_MOST_EXTRA_RUNS * run, _EXTRA_EFFORT_PER_STEP * operands)
    return min(run + extra, most, 20 * operands**3)


def _harmless(product: int, first: int, second: int) -> int | None:
    is_harmless = product <= max(first, second) and first * second <= _SMALL_STEP
    return product - first - second if is_harmless else None


def _search_simplified(graph: Hypergraph, first: Tree) -> Tree:
    """Small steps that enlarge nothing, such as one-qubit gates, would only hide better orders."""
    tree = Tree(graph)
    members = join_neighbours(tree, _harmless)
    if tree.path:
        first = greedy(Hypergraph([tree.tensors[x] for x in members], graph.output, graph.extents))
    for a, b in _Search(first, tree.effort).run().path:
        members.append(tree.join(members[a], members[b]))
    return tree


def _starts(graph: Hypergraph, rng: Random) -> Iterator[Callable[[int], Tree]]:
    """Yields ways to make an order. Each may give up once it costs more than its argument."""
    eliminates = has_hyper_indices(graph)
    for trial in count(0, 4):
        if eliminates:
            yield partial(eliminate, graph, rng)
        yield from (partial(sweep, graph, trial + kind) for kind in range(3))
        yield lambda _: greedy(graph, random_score(rng))
        yield partial(sweep, graph, trial + 3)
        yield lambda _: greedy(graph, random_score(rng))


class _Search:
    """Rounds of fresh starts and annealing, each longer than the last."""

    def __init__(self, first: Tree, spent: float) -> None:
        self._best, self._graph = first, first.graph
        self._spent = spent + first.effort
        self._rng = Random(0)
        self._starts = _starts(first.graph, self._rng)

    def run(self) -> Tree:
        operands = len(self._graph.tensors)
        effort = 40.0 * operands
        while self._left() > 0:
            # The first test keeps the second's power small.
            if operands < 20 and optimal_effort(operands) <= min(self._left(), 8 * effort):
                return Tree(self._graph, optimal(self._graph, self._best.cost))
            fresh = self._fresh_start(max(effort / 3, 45 * operands))
            self._anneal(fresh, effort, _HOT)
            self._anneal(self._best, effort / 3, _WARM)
            effort *= 2
        return self._best

    def _left(self) -> float:
        return _allowance(self._best) - self._spent

    def _weigh(self, tree: Tree) -> None:
        self._spent += tree.effort
        if tree.is_finished and tree.cost < self._best.cost:
            self._best = tree

    def _fresh_start(self, effort: float) -> Tree:
        """Returns the best of some new orders, of each kind in turn."""
        end, fresh = self._spent + effort, self._best
        bound = min(1000 * self._best.cost, _HOPELESS)
        while self._spent < end and self._left() > 0:
            tree = next(self._starts)(bound)
            self._weigh(tree)
            if tree.cost <= bound:
                fresh, bound = tree, tree.cost
        return fresh

    def _anneal(self, tree: Tree, effort: float, temperature: float) -> None:
        if (left := self._left()) > 0:
            self._weigh(
                anneal(tree, left if left < 1.5 * effort else effort, temperature, self._rng)
            )
