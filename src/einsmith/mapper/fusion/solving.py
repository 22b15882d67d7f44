"""Minimises a network's objective over a space of schedules, and bounds it.

Energy and latency add up over layers, but EDP does not. Its least value is at a corner of the hull
of all schedules' costs, which has the least energy + rate * cycles for some rate. Each rate's lower
bound is a line that no schedule lies below, and the least EDP above all the lines is a bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from math import inf, sqrt
from threading import Event
from time import perf_counter

from einsmith.mapper.accelerator.search import NoMapping, Objective
from einsmith.mapper.fusion.search import EQUAL, FusedSchedule, WeightedSearch
from einsmith.mapper.fusion.space import RunProblem
from einsmith.mapper.fusion.tiles import CostWeights, TilePrices, TileQuery
from einsmith.mapper.solving import Goal, SearchOutcome, solve

# With no time limit, the search ends after so much effort if it is within this gap of its bound.
# A tile's search counts as 1, and so do `_STEPS` steps between tiles, or `_SUBPROBLEMS` new ones.
EFFORTS = ((250, 0.001), (700, 0.01), (1500, 0.02), (3000, inf))
_STEPS, _SUBPROBLEMS = 400, 100
MAX_SUBPROBLEMS = 180_000  # They take about 4 KB each.
_TOLERANCES = (0.1, 0.03, 0.015, 0.007, 0.003, 0.001, EQUAL)
_PROVED = 1e-9
_TIE = 1e-10  # The cost that only breaks ties has this share of the weight.
_MAX_RATES = 24


class TileSearcher:
    """Runs the one-layer search, within the time limit. Ctrl-C ends the time."""

    def __init__(self, goal: Goal, interrupted: Event, design: str) -> None:
        """`design` begins each report of progress."""
        self._show, self._design = goal.show_progress, design
        is_edp = goal.objective is Objective.EDP
        self.goal = replace(goal, pareto=is_edp, show_progress=lambda _: self.show_progress())
        self._end = perf_counter() + goal.time_limit
        self.interrupted = interrupted
        self.searches, self.is_exact = 0, True
        self.has_remainders = True  # It is False once any search has left some out.
        self.errors: dict[tuple[TilePrices, TileQuery], ValueError] = {}

    @property
    def is_late(self) -> bool:
        return self.interrupted.is_set() or perf_counter() > self._end

    def show_progress(self) -> None:
        self._show(f"{self._design}{self.searches:,} tiles")

    def search(self, wanted: Iterable[tuple[TilePrices, TileQuery]]) -> None:
        queries = [(x, y) for x, y in dict.fromkeys(wanted) if not x.is_searched(y)]
        left = 0 if self.is_late else self._end - perf_counter()
        goal = replace(self.goal, time_limit=max(left, 0))
        tasks = [prices.task(query) for prices, query in queries]
        outcomes = solve(tasks, goal, len(tasks), self.interrupted)
        self.searches += len(tasks)
        for (prices, query), outcome in zip(queries, outcomes, strict=True):
            if isinstance(outcome, SearchOutcome):
                prices.record(query, outcome.found, outcome.is_optimal)
                self.is_exact &= outcome.is_optimal
                searched = outcome.found[0].task
                self.has_remainders &= searched.remainders and not searched.has_few_factors
            else:
                prices.record(query, (), isinstance(outcome, NoMapping))
                self.is_exact &= isinstance(outcome, NoMapping)
                self.errors[prices, query] = outcome


@dataclass(frozen=True)
class NetworkOutcome:
    schedule: FusedSchedule | None
    bound: float
    is_optimal: bool
    is_full: bool  # If so, it stopped for want of memory.


class NetworkSearch:
    def __init__(
        self, root: RunProblem, searcher: TileSearcher, start: FusedSchedule | None
    ) -> None:
        self._root, self._searcher, self._goal = root, searcher, searcher.goal
        self._first_search = searcher.searches
        self._best = start
        self._least = root.estimate(CostWeights(1, 0)), root.estimate(CostWeights(0, 1))
        energy, cycles = start[:2] if start else self._least
        rate = (energy or 1) / (cycles or 1) if energy < inf else 1
        weights = (1, rate), (1, rate * _TIE), (_TIE / rate, 1)
        self._searches = [WeightedSearch(root, CostWeights(*weights[self._goal.objective]))]

    def run(self, most_effort: float = inf, least_tolerance: float = 0) -> NetworkOutcome:
        try:
            for tolerance in (x for x in _TOLERANCES if x >= least_tolerance):
                while not self._should_stop(most_effort) and (search := self._next(tolerance)):
                    self._searcher.show_progress()
                    if not self._advance(search, tolerance):
                        break
        except KeyboardInterrupt:
            if not self._best or self._searcher.interrupted.is_set():
                raise
            self._searcher.interrupted.set()
        value, bound = self._value(self._best), self._bound()
        is_optimal = value <= bound * (1 + _PROVED)
        bound, is_full = (value, False) if is_optimal else (bound, self._size >= MAX_SUBPROBLEMS)
        return NetworkOutcome(self._best, bound, is_optimal, is_full)

    @property
    def _size(self) -> int:
        return sum(x.size for x in self._searches)

    def _advance(self, search: WeightedSearch, tolerance: float) -> bool:
        """Takes one step, and tells whether another could help."""
        tiles = search.advance(tolerance)
        found = (x for x in (self._best, search.schedule) if x)
        self._best = min(found, key=self._ranking, default=None)
        wanted = [(x.prices, x.query) for x in tiles if not x.prices.is_searched(x.query)]
        self._searcher.search(wanted)
        return bool(wanted) or not tiles or self._searcher.is_exact

    def _value(self, schedule: FusedSchedule | None) -> float:
        return self._goal.objective.of(*schedule[:2]) if schedule else inf

    def _ranking(self, schedule: FusedSchedule) -> float:
        if self._goal.objective is Objective.EDP:
            return self._value(schedule)
        return self._searches[0].weights.of(*schedule[:2])

    def _should_stop(self, most_effort: float) -> bool:
        if not self._best:
            return False
        effort = self._searcher.searches - self._first_search + self._size // _SUBPROBLEMS
        effort += sum(x.work for x in self._searches) // _STEPS
        if self._searcher.is_late or effort >= most_effort or self._size >= MAX_SUBPROBLEMS:
            return True
        if self._goal.time_limit < inf:
            return False
        gaps = [gap for most, gap in EFFORTS if effort >= most]
        return bool(gaps) and 1 - self._bound() / self._value(self._best) <= gaps[-1]

    def _bound(self) -> float:
        if self._goal.objective is Objective.EDP:
            return self._corner()[0]
        (search,), best = self._searches, self._best
        weights = search.weights
        tie = 0 if not best else min(weights.energy * best.energy, weights.cycles * best.cycles)
        return max(search.bound - tie, 0)

    def _corner(self) -> tuple[float, float, float]:
        """Returns the least EDP above all the lines, and the rates of the two that meet there."""
        lines = [(1.0, 0.0, self._least[0]), (0.0, 1.0, self._least[1])]
        lines[1:1] = sorted((*x.weights, x.bound) for x in self._searches)
        corners = []
        for (a, b, first), (c, d, second) in combinations(lines, 2):
            energy = (first * d - second * b) / (a * d - b * c)
            cycles = (a * second - c * first) / (a * d - b * c)
            if all(x * energy + y * cycles >= bound * (1 - _PROVED) for x, y, bound in lines):
                corners.append((energy * cycles, b, d if c else inf))
        return min(corners, default=(0, 0, inf))

    def _next(self, tolerance: float) -> WeightedSearch | None:
        """Returns the search that should go on, unless the objective is within the tolerance."""
        if self._goal.objective is not Objective.EDP or not self._best:
            return None if self._searches[0].is_within(tolerance) else self._searches[0]
        (least, low, high), best = self._corner(), self._best[:2]
        if self._value(self._best) <= least * (1 + max(3 * tolerance, _PROVED)):
            return None
        near = [x for x in self._searches if low <= x.weights.cycles <= high]
        if unsolved := [x for x in near if not x.is_within(tolerance)]:
            return min(unsolved, key=lambda x: x.bound / x.weights.of(*best))
        rates = [x.weights.cycles for x in self._searches]
        rate = sqrt((low or min(rates) / 16) * (high if high < inf else max(rates) * 16))
        if len(rates) >= _MAX_RATES or rate in rates:
            return None
        self._searches.append(WeightedSearch(self._root, CostWeights(1, rate)))
        return self._searches[-1]
