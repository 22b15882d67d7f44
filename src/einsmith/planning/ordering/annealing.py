"""Simulated annealing of a contraction tree by rotations (Kalachev, Panteleev and Yung, 2021)."""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from math import inf, log2
from random import Random

from einsmith.planning.ordering.trees import Tree, path_of

Children = dict[int, tuple[int, int]]

# A move takes time in proportion to the indices in play, so a large tree is annealed in parts.
_PART_STEPS = 256
_LOG_TOLERANCE = 0.15  # This many bits round each extent by a ninth at most.
_LOG_LIMIT = 200  # Sizes of more bits than this count as infinite.


def anneal(tree: Tree, effort: float, temperature: float, rng: Random) -> Tree:
    """A move that makes its two steps r times dearer is taken with odds r^(-1/temperature)."""
    operands = len(tree.graph.tensors)
    children = dict(enumerate(tree.path, operands))
    for part in list(_costly_parts(tree, children)):
        share = sum(tree.costs[node] for node in part) / tree.cost
        children.update(_anneal_part(tree, part, effort * share, temperature, rng))
    result = Tree(tree.graph, path_of(children, len(tree.tensors) - 1, operands))
    result.effort += effort + 10 * operands
    return result


def _cooled(temperature: float, progress: float) -> float:
    """The tree's shape settles in a narrow range, so the cooling is slow and ends in a quench."""
    return float(temperature / 3 ** (progress / 0.85)) if progress < 0.85 else 0.05


def _costly_parts(tree: Tree, children: Children) -> Iterator[list[int]]:
    """Yields disjoint, connected sets of steps that hold nearly all the cost, each root last."""
    parents = {child: node for node, pair in children.items() for child in pair}
    free, remaining = set(children), tree.cost
    for seed in sorted(children, key=tree.costs.__getitem__, reverse=True):
        part, queue = list[int](), [(0, seed)]
        while queue and len(part) < _PART_STEPS:
            if (node := heappop(queue)[1]) in free:
                free.remove(node)
                part.append(node)
                remaining -= tree.costs[node]
                for other in (*children[node], parents.get(node, node)):
                    heappush(queue, (-tree.costs[other], other))
        if len(part) > 1:
            yield sorted(part)
        if 50 * remaining < tree.cost:
            return


def _unit(extents: Iterable[int]) -> float:
    """Returns a logarithm of which each extent's is nearly a multiple."""
    logs = {log2(extent) for extent in extents if extent > 1} or {1.0}
    parts = 1
    while True:
        unit = min(logs) / parts
        if all(abs(log - unit * round(log / unit)) <= _LOG_TOLERANCE for log in logs):
            return unit
        parts += 1


def _anneal_part(
    tree: Tree, part: list[int], effort: float, temperature: float, rng: Random
) -> Children:
    graph, steps = tree.graph, len(part)
    pairs = [tree.path[node - len(graph.tensors)] for node in part]
    nodes = part + sorted({child for pair in pairs for child in pair}.difference(part))
    place = {node: at for at, node in enumerate(nodes)}
    lefts, rights = ([place[pair[side]] for pair in pairs] for side in (0, 1))

    # An index takes bits in proportion to its logarithm, so that counting bits gives a size.
    indices = frozenset[int]().union(*(tree.tensors[node] for node in nodes))
    unit, fields, bits = _unit(graph.extents[index] for index in indices), {}, 0
    for index in indices:
        width = round(log2(graph.extents[index]) / unit)
        fields[index] = ((1 << width) - 1) << bits
        bits += width
    masks = [sum(map(fields.__getitem__, tree.tensors[node])) for node in nodes]
    size_of = [2 ** (unit * n) for n in range(min(bits, int(_LOG_LIMIT / unit)) + 1)]
    beyond = [inf] * (bits + 1 - len(size_of))
    storage_of = [*map(graph.storage_cost, size_of), *beyond]
    size_of += beyond
    works = [size_of[(masks[a] | masks[b]).bit_count()] for a, b in zip(lefts, rights, strict=True)]
    storages = [storage_of[mask.bit_count()] for mask in masks[:steps]]

    least, best = sum(works) + sum(storages), (lefts[:], rights[:])
    passes, random = int(effort / (steps * (0.6 + bits / 3000))), rng.random
    for done in range(passes):
        heat = _cooled(temperature, done / passes)
        for top in range(steps):
            # (a b) c becomes a (b c).
            inner, c, draw = lefts[top], rights[top], random()
            if inner >= steps or (c < steps and draw < 0.5):
                if c >= steps:
                    continue
                inner, c = c, inner
            if draw % 0.5 < 0.25:
                a, b = lefts[inner], rights[inner]
            else:
                b, a = lefts[inner], rights[inner]
            both = masks[b] | masks[c]
            kept = both & (masks[a] | masks[top])
            inner_work = size_of[both.bit_count()]
            top_work = size_of[(masks[a] | kept).bit_count()]
            storage = storage_of[kept.bit_count()]
            before = works[inner] + works[top] + storages[inner]
            if (inner_work + top_work + storage) * random() ** heat < before:
                lefts[top], rights[top], lefts[inner], rights[inner] = a, inner, b, c
                works[inner], works[top] = inner_work, top_work
                masks[inner], storages[inner] = kept, storage
        if (total := sum(works) + sum(storages)) < least:
            least, best = total, (lefts[:], rights[:])
    return {node: (nodes[a], nodes[b]) for node, a, b in zip(part, *best, strict=True)}
