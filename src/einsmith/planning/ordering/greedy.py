"""Orders that multiply whichever pair of neighbours looks best next."""

from collections.abc import Callable
from heapq import heappop, heappush
from random import Random

from einsmith.planning.ordering.trees import CROWD, Hypergraph, Tree

# From the sizes of a product and its factors. The lowest goes first, and None rules the pair out.
Score = Callable[[int, int, int], int | None]

# A tensor meets only this many others through one index, or a batch index would cost its square.
_NEIGHBOURS = 6
_ABSURD = 2**80  # What follows a tensor of so many elements is not worth choosing well.


def memory_added(product: int, first: int, second: int) -> int:
    return product - first - second


def random_score(rng: Random) -> Score:
    """Weighs the factors against the product anew, with noise (Gray and Kourtis, 2021)."""
    weight, noise = round(2 ** rng.uniform(2, 8)), 2 ** rng.uniform(4, 11)

    def score(product: int, first: int, second: int) -> int:
        return (16 * product - weight * (first + second)) * int(1024 + noise * rng.random())

    return score


def greedy(graph: Hypergraph, score: Score = memory_added) -> Tree:
    tree = Tree(graph)
    tree.join_all(join_neighbours(tree, score))
    return tree


def join_neighbours(tree: Tree, score: Score) -> list[int]:
    """Multiplies the pairs that share an index and have a score. Returns the tensors left."""
    tensors, sizes, uses, extents = tree.tensors, tree.sizes, tree.uses, tree.graph.extents
    # Those that have been multiplied are dropped lazily.
    holders: list[list[int]] = [[] for _ in extents]
    reaches = [1 if count > CROWD else min(count, _NEIGHBOURS) for count in uses]
    queue: list[tuple[int, int, int]] = []
    live: set[int] = set()

    def enter(new: int) -> None:
        indices = tensors[new]
        neighbours: set[int] = set()
        newest: list[int]
        for index in indices:
            own, newest = holders[index], []
            while own and len(newest) < reaches[index]:
                if (other := own.pop()) in live:
                    newest.append(other)
            neighbours.update(newest)
            own += reversed(newest)
            own.append(new)
        for other in neighbours:
            size = sizes[new] * sizes[other]
            for index in indices & tensors[other]:
                size //= extents[index] ** 2 if uses[index] == 2 else extents[index]
            if size < _ABSURD and (value := score(size, sizes[new], sizes[other])) is not None:
                heappush(queue, (value, other, new))
        live.add(new)
        tree.effort += 1 + len(indices) / 3 + 1.5 * len(neighbours)

    for operand in range(len(tensors)):
        enter(operand)
    while queue:
        _, first, second = heappop(queue)
        if first in live and second in live:
            live -= {first, second}
            enter(tree.join(first, second))
    return sorted(live)
