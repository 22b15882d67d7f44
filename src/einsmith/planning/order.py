"""The order in which many operands are multiplied: by our search, opt_einsum's, or a given path.

A path is a list of pairs. Operands are numbered from 0, and each pair's result takes the next
number.
"""

import math
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from einsmith.ir import Sizes
from einsmith.planning.ordering.search import search
from einsmith.planning.ordering.trees import Hypergraph, Path

IndexSet = frozenset[str]
Steps = Sequence[Sequence[int]]  # NumPy's form: positions in a list that shrinks at each step

# opt_einsum's greedy search weighs every pair that shares an index, so a crowd costs its square.
_CROWD = 64
_MANY = 15  # From so many operands its greedy search is called directly, to stay near linear time.


@dataclass(frozen=True, slots=True)
class Strategy:
    """`optimize=`, checked and hashable: a search by name or as a function, or explicit steps."""

    search: str | Callable[..., Steps] = "auto"
    memory_limit: int | None = None
    steps: tuple[tuple[int, ...], ...] | None = None


AUTOMATIC = Strategy()


def strategy_from(optimize: Any) -> Strategy:
    if optimize is None or isinstance(optimize, bool | np.bool_):
        return AUTOMATIC
    if isinstance(optimize, str) or callable(optimize):
        return Strategy(_known_search(optimize))
    try:
        items = list(optimize)
        if items and isinstance(items[0], str):
            if items[0] != "einsum_path":
                return _search_within(*items)
            del items[0]
        return Strategy(steps=tuple(tuple(map(operator.index, step)) for step in items))
    except (TypeError, OverflowError):
        raise TypeError(
            f"optimize must be a bool, the name of a search, or a path, not {optimize!r:.80}"
        ) from None


def _search_within(name: str, memory_limit: float) -> Strategy:
    return Strategy(_known_search(name), math.floor(memory_limit))


def _known_search(given: Any) -> Any:
    if isinstance(given, str) and given not in ("auto", "greedy", "optimal"):
        from opt_einsum.paths import get_path_fn

        try:
            get_path_fn(given)
        except KeyError:
            raise ValueError(
                f"optimize={given!r} names no search; try 'auto', 'greedy', 'optimal' or 'dp'"
            ) from None
    return given


def find_path(
    inputs: Sequence[IndexSet], output: IndexSet, sizes: Sizes, strategy: Strategy
) -> Path:
    if strategy.steps is not None:
        return _follow(strategy.steps, inputs, output, sizes)
    if len(inputs) <= 2:
        return [(0, 1)][: len(inputs) - 1]

    # Multiplying tensors that have the same indices always pays, and the searches confuse them.
    network = Network(inputs, output)
    path: Path = []
    by_indices: dict[IndexSet, int] = {}
    for number, indices in enumerate(inputs):
        if indices in by_indices:
            path.append((by_indices[indices], number))
            number = network.join(*path[-1])
        by_indices[indices] = number
    if not path:
        if strategy == AUTOMATIC:
            return _default_path(inputs, output, sizes)
        return _ask_opt_einsum(inputs, output, sizes, strategy)
    return path + _multiply_out(network, list(by_indices.values()), sizes, strategy)


def _multiply_out(network: "Network", members: list[int], sizes: Sizes, strategy: Strategy) -> Path:
    """Plans the product of some of a network's tensors. Its number ends up last in `members`."""
    own = [network.tensors[member] for member in members]
    path: Path = []
    for first, second in find_path(own, network.wanted_beyond(members), sizes, strategy):
        path.append((members[first], members[second]))
        members.append(network.join(*path[-1]))
    return path


def _default_path(inputs: Sequence[IndexSet], output: IndexSet, sizes: Sizes) -> Path:
    number = {index: at for at, index in enumerate(sorted(output.union(*inputs)))}
    *tensors, kept = (frozenset(sorted(map(number.__getitem__, x))) for x in (*inputs, output))
    # An export's sizes are polynomials, and count here at their guides.
    extents = tuple([max(1, int(sizes[index])) for index in number])
    return list(_searched(tuple(tensors), kept, extents))


@lru_cache(maxsize=64)
def _searched(
    tensors: tuple[frozenset[int], ...], output: frozenset[int], extents: tuple[int, ...]
) -> Path:
    """A search may take seconds, and serves the same network with any strides, types or device."""
    return search(Hypergraph(tensors, output, extents))


def _ask_opt_einsum(
    inputs: Sequence[IndexSet], output: IndexSet, sizes: Sizes, strategy: Strategy
) -> Path:
    from opt_einsum import get_symbol, paths

    # Some searches join labels into strings, so each must be one character.
    uses = Counter(index for indices in inputs for index in sorted(indices))
    symbol = {index: get_symbol(at) for at, index in enumerate(uses)}
    problem: Any = (
        [frozenset(symbol[index] for index in indices) for indices in inputs],
        frozenset(symbol[index] for index in uses if index in output or uses[index] > _CROWD),
        {symbol[index]: sizes[index] for index in uses},
    )
    named = strategy.search
    if named == "greedy" and len(inputs) >= _MANY:
        return [(first, second) for first, second in paths.ssa_greedy_optimize(*problem)]
    find: Any = paths.get_path_fn(named) if isinstance(named, str) else named
    return _follow(find(*problem, strategy.memory_limit), inputs, output, sizes)


def _follow(steps: Steps, inputs: Sequence[IndexSet], output: IndexSet, sizes: Sizes) -> Path:
    """Turns NumPy's steps into pairs. A step of more than two operands is planned in its turn."""
    network = Network(inputs, output)
    live = list(range(len(inputs)))
    path: Path = []
    for at, step in enumerate(steps):
        if not step or len(set(step)) < len(step) or not all(0 <= n < len(live) for n in step):
            raise ValueError(
                f"step {at} of the path, {tuple(step)}, must name distinct operands "
                f"among the {len(live)} that are left"
            )
        members = [live.pop(position) for position in sorted(step, reverse=True)][::-1]
        path += _multiply_out(network, members, sizes, AUTOMATIC)
        live.append(members[-1])
    if len(live) > 1:
        raise ValueError(f"the path leaves {len(live)} operands unmultiplied")
    return path


def as_steps(path: Path, operands: int) -> list[tuple[int, ...]]:
    """Returns a path in NumPy's form."""
    live = list(range(operands))  # It stays sorted.
    steps: list[tuple[int, ...]] = []
    for pair, result in zip(path, count(operands)):
        low, high = sorted(bisect_left(live, number) for number in pair)
        steps.append((low, high))
        del live[high], live[low]
        live.append(result)
    return steps or [(0,)]


class Network:
    """The indices of each tensor, as a path is followed."""

    def __init__(self, inputs: Sequence[IndexSet], output: IndexSet) -> None:
        self.tensors = list(inputs)
        self._uses = Counter(index for indices in (*inputs, output) for index in indices)

    def wanted_beyond(self, members: Sequence[int]) -> IndexSet:
        """Returns the indices of these tensors that the output or some other tensor has too."""
        inside = Counter(index for member in members for index in self.tensors[member])
        return frozenset(index for index, uses in inside.items() if self._uses[index] > uses)

    def join(self, first: int, second: int) -> int:
        """Multiplies two tensors, and returns the number of the result."""
        kept = self.wanted_beyond((first, second))
        self._uses.subtract([*self.tensors[first], *self.tensors[second]])
        self._uses.update(kept)
        self.tensors.append(kept)
        return len(self.tensors) - 1
