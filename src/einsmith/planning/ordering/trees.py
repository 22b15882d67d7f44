"""Contraction trees, and what they cost.

IndexNumbers are numbers here, since sets of numbers iterate in the same order in every process. The
searches count their effort as they go, in units of about a microsecond, and never read a clock.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from heapq import heapify, heappop, heapreplace
from math import prod
from typing import TypeVar

IndexNumbers = frozenset[int]
Path = list[tuple[int, int]]
CostNumber = TypeVar("CostNumber", int, float)

# Costs are in multiply-adds. Writing an element and reading it again takes as long as this many.
ELEMENT_COST = 32
# Past this many elements memory may run out, so each costs more in proportion to the tensor's size.
LARGE = 2**27
# An index on more tensors than this is like a batch index, and says little about their order.
CROWD = 64


class Hypergraph:
    """A tensor network. Each index is on two tensors or more, or is in the output."""

    def __init__(
        self, tensors: Sequence[IndexNumbers], output: IndexNumbers, extents: Sequence[int]
    ) -> None:
        self.tensors, self.output, self.extents = tensors, output, extents
        self.sizes = [self.size(indices) for indices in tensors]
        self.output_size = self.size(output)
        self._large = max(LARGE, self.output_size, *self.sizes)

    def size(self, indices: Iterable[int]) -> int:
        return prod(map(self.extents.__getitem__, indices))

    def storage_cost(self, size: CostNumber) -> CostNumber:
        """Returns the cost of holding an intermediate of this many elements."""
        return (
            ELEMENT_COST * size
            if size <= self._large
            else ELEMENT_COST * size * size // self._large
        )

    @cached_property
    def holders(self) -> list[list[int]]:
        """Returns the tensors that have each index."""
        holders: list[list[int]] = [[] for _ in self.extents]
        for number, indices in enumerate(self.tensors):
            for index in indices:
                holders[index].append(number)
        return holders

    @cached_property
    def uses(self) -> list[int]:
        """How many tensors have each index, counting the output."""
        return [len(own) + (index in self.output) for index, own in enumerate(self.holders)]


class Tree:
    """An order, as it is built. Each product takes the next number after the operands'."""

    def __init__(self, graph: Hypergraph, path: Iterable[tuple[int, int]] = ()) -> None:
        self.graph = graph
        self.path: Path = []
        self.tensors, self.sizes = list(graph.tensors), list(graph.sizes)
        self.uses = list(graph.uses)
        self.costs = [0] * len(self.tensors)  # Each is that of the step that makes a tensor.
        self.cost = 0
        self.effort = len(self.tensors) / 20
        for pair in path:
            self.join(*pair)

    @property
    def is_finished(self) -> bool:
        return len(self.path) == len(self.graph.tensors) - 1

    def join(self, first: int, second: int) -> int:
        """Multiplies two tensors, and returns the number of the result."""
        left, right, uses = self.tensors[first], self.tensors[second], self.uses
        work = size = self.sizes[first] * self.sizes[second]
        summed = []
        for index in left & right:
            extent = self.graph.extents[index]
            work //= extent
            uses[index] -= 1
            if uses[index] == 1:
                summed.append(index)
                extent *= extent
            size //= extent
        kept = (left | right).difference(summed)
        cost = work + self.graph.storage_cost(size)
        self.path.append((first, second))
        self.tensors.append(kept)
        self.sizes.append(size)
        self.costs.append(cost)
        self.cost += cost
        self.effort += 2 + len(kept) / 20
        return len(self.tensors) - 1

    def join_all(self, members: Iterable[int]) -> int:
        """Multiplies tensors, the two smallest first."""
        queue = [(self.sizes[member], member) for member in members]
        heapify(queue)
        while len(queue) > 1:
            result = self.join(heappop(queue)[1], queue[0][1])
            heapreplace(queue, (self.sizes[result], result))
        return queue[0][1]


def path_of(children: dict[int, tuple[int, int]], root: int, operands: int) -> Path:
    """Lists a tree's steps depth first, whatever its inner nodes are called."""
    nodes, stack = [], [root]
    while stack:
        if (node := stack.pop()) in children:
            nodes.append(node)
            stack += children[node]
    nodes.reverse()
    number = {node: at for at, node in enumerate(nodes, operands)}
    pairs = map(children.__getitem__, nodes)
    return [(number.get(first, first), number.get(second, second)) for first, second in pairs]


def with_least_memory(tree: Tree) -> Path:
    """Reorders the steps to do the hungrier branch of each first (Liu's rule for trees)."""
    operands = len(tree.graph.tensors)
    held, peaks, children = [0] * operands + tree.sizes[operands:], [0] * operands, {}
    for node, (first, second) in enumerate(tree.path, operands):
        if peaks[second] - held[second] > peaks[first] - held[first]:
            first, second = second, first
        children[node] = first, second
        peaks.append(max(peaks[first], held[first] + max(peaks[second], held[second] + held[node])))
    return [(min(pair), max(pair)) for pair in path_of(children, len(held) - 1, operands)]
