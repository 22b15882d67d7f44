"""Orders in which one tensor absorbs its neighbours one by one, as along a chain or a lattice."""

from heapq import heappop, heappush
from itertools import count
from math import log2
from random import Random

import numpy as np

from einsmith.planning.ordering.trees import Hypergraph, Tree

_LOG_UNIT = 1024  # Logarithms are whole numbers, so that equal growths tie exactly.


def _distances(graph: Hypergraph, uncrossed: set[int], start: int) -> dict[int, int]:
    """Counts the steps from `start` to each tensor, nearest first. An index is crossed once."""
    reached, distances = [start], {start: 0}
    for tensor in reached:
        for index in uncrossed & graph.tensors[tensor]:
            uncrossed.remove(index)
            for other in graph.holders[index]:
                if other not in distances:
                    distances[other] = distances[tensor] + 1
                    reached.append(other)
    return distances


def _positions(graph: Hypergraph, smoothings: int, rng: Random) -> list[float]:
    """Where each tensor lies along the network's length, in steps from one end.

    Averaging over neighbours turns a slanted front square to the length, as in a spectral ordering.
    """
    operands = len(graph.tensors)
    # An index that most tensors have, such as a batch, says nothing of where they lie.
    links = [x for x, own in enumerate(graph.holders) if 1 < len(own) <= max(2, operands // 4)]
    positions, outward, back = np.full(operands, -1.0), set(links), set(links)
    for tensor in (rng.randrange(operands), *range(operands)):
        if positions[tensor] < 0:
            *_, end = _distances(graph, outward, tensor)
            distances = _distances(graph, back, end)
            positions[list(distances)] = list(distances.values())
    if smoothings and (length := positions.max()):
        tensors = np.array([tensor for index in links for tensor in graph.holders[index]])
        counts = [len(graph.holders[index]) for index in links]
        indices = np.repeat(np.arange(len(links)), counts)
        shares, degrees = 1 / np.array(counts), np.bincount(tensors, minlength=operands).clip(1)
        for _ in range(smoothings):
            means = np.bincount(indices, positions[tensors]) * shares
            positions = np.bincount(tensors, means[indices], operands) / degrees
        positions *= length / max(np.ptp(positions), 1e-6)
    return list(positions.tolist())


def sweep(graph: Hypergraph, trial: int, bound: int) -> Tree:
    """Absorbs the neighbour that adds least. It stops, unfinished, once it costs over `bound`.

    Trials differ in how strongly the tensors that lag behind are preferred. Among equals, the
    newest neighbour makes a sweep run in rows, and the oldest in a broad front.
    """
    tree, operands = Tree(graph), len(graph.tensors)
    logs = [round(_LOG_UNIT * log2(extent)) for extent in graph.extents]
    growths = [sum(map(logs.__getitem__, indices)) for indices in graph.tensors]
    # Four trials share their draws, so the two without a pull leave one corner by different sides.
    group, kind = divmod(trial, 4)
    rng, side = Random(group), (-1) ** kind
    pull = (4, 0, 0, 2 ** rng.uniform(-3, 3))[kind]
    newest_first = not pull or group % 2
    smoothings = rng.choice((24, 96)) * bool(pull)
    positions = _positions(graph, smoothings, rng)
    slope = pull * sum(logs) / max(1, len(logs))
    growths = [x + round(slope * position) for x, position in zip(growths, positions, strict=True)]
    tree.effort += 30 + smoothings * (4 + operands / 50) + 4 * operands
    waiting, met, parts = set(range(operands)), set[int](), []
    clock = count(0, -1 if newest_first else 1)
    for first in sorted(range(operands), key=positions.__getitem__):
        queue, front = [(0, 0, 0.0, first)], None
        while queue:
            tensor = heappop(queue)[-1]
            if tensor not in waiting:
                continue
            waiting.remove(tensor)
            front = tensor if front is None else tree.join(front, tensor)
            if tree.cost > bound:
                return tree
            now = next(clock)
            tree.effort += 1 + 1.5 * len(graph.tensors[tensor])
            for index in graph.tensors[tensor]:
                # A neighbour no longer brings this index, and the last to have it takes it away.
                is_last = tree.uses[index] == 2 and index not in graph.output
                if fall := logs[index] * ((index not in met) + is_last):
                    met.add(index)
                    for other in graph.holders[index]:
                        if other in waiting:
                            growths[other] -= fall
                            heappush(queue, (growths[other], now, side * rng.random(), other))
        if front is not None:
            parts.append(front)
    tree.join_all(parts)
    return tree
