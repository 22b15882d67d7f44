"""The cheapest order of a few tensors, by dynamic programming over their subsets."""

from einsmith.planning.ordering.trees import Hypergraph, Path, path_of


def optimal_effort(operands: int) -> float:
    return float(3**operands / 25 + 2 ** (operands + 1))


def optimal(graph: Hypergraph, bound: int | None = None) -> Path:
    """Outer products are weighed too. `bound` is the cost of some order, which saves time."""
    operands = len(graph.tensors)
    unions = [frozenset[int]()]
    for indices in graph.tensors:
        unions += [union | indices for union in unions]
    whole = len(unions) - 1
    if bound is None:
        bound = 2 * operands * graph.storage_cost(graph.size(unions[whole]))
    kept, costs, splits = list(unions), [bound + 1] * len(unions), {}
    for subset in range(1, whole + 1):
        others = subset & (subset - 1)  # The lowest member stays in the second part.
        if not others:
            costs[subset] = 0
            continue
        kept[subset] = unions[subset] & (unions[whole ^ subset] | graph.output)
        storage = graph.storage_cost(graph.size(kept[subset]))
        least, first = bound - storage + 1, others
        if least <= 0:
            continue
        while first:
            second = subset ^ first
            if (cost := costs[first] + costs[second]) < least:
                cost += graph.size(kept[first] | kept[second])
                if cost < least:
                    least, costs[subset], splits[subset] = cost, cost + storage, (first, second)
            first = (first - 1) & others

    def node(subset: int) -> int:
        return operands + subset if subset & (subset - 1) else subset.bit_length() - 1

    children = {node(subset): (node(b), node(a)) for subset, (a, b) in splits.items()}
    return path_of(children, node(whole), operands)
