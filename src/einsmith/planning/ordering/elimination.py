"""Orders that sum one index at a time, as variable elimination does in a graphical model."""

from heapq import heapify, heappop, heappush
from random import Random

from einsmith.planning.ordering.trees import CROWD, Hypergraph, Tree


def has_hyper_indices(graph: Hypergraph) -> bool:
    return any(2 < len(own) <= CROWD for own in graph.holders)


def eliminate(graph: Hypergraph, rng: Random, bound: int) -> Tree:
    """Sums the index that brings the fewest others together (the min-fill rule).

    It stops, unfinished, once it costs over `bound`.
    """
    tree = Tree(graph)
    summed = {x for x, own in enumerate(graph.holders) if 0 < len(own) <= CROWD} - graph.output
    holders = {index: set(graph.holders[index]) for index in summed}
    neighbours = {
        index: summed.intersection([x for tensor in own for x in graph.tensors[tensor]])
        for index, own in holders.items()
    }

    def score(index: int) -> float:
        own = neighbours[index]
        if len(own) > CROWD:
            return len(own) ** 2  # There are far too many to be worth counting.
        tree.effort += 2 + len(own) * (0.2 + len(own) / 50)
        return sum([len(own - neighbours[other]) for other in own]) * (1 + 0.2 * rng.random())

    scores = {index: score(index) for index in summed}
    queue = [(value, index) for index, value in scores.items()]
    heapify(queue)
    live = set(range(len(graph.tensors)))
    while queue and tree.cost <= bound:
        value, index = heappop(queue)
        if scores.get(index) != value:
            continue
        members, around = holders.pop(index), neighbours.pop(index) - {index}
        result = tree.join_all(members)
        live -= members
        live.add(result)
        del scores[index]
        tree.effort += len(around) * (1 + len(around) / 30)
        for other in around:
            holders[other] = holders[other] - members | {result}
            neighbours[other] = neighbours[other] - {index} | around
        for other in around:
            scores[other] = score(other)
            heappush(queue, (scores[other], other))
    if tree.cost <= bound:
        tree.join_all(live)
    return tree
