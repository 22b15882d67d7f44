"""Decides which of a graph's tensors never reach memory, and drops the nodes that nothing needs."""

import math
from collections import defaultdict

from einsmith.models.graph import Branch, Graph, Node, Tensor
from einsmith.models.graph import operators as op

MAX_DEPTH = 20  # This limits the operators in one loop nest.


def long_extents(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent > 1]


def _keeps_positions(node: Node) -> bool:
    """Tells whether each element of a node's result comes from the same position of each input."""
    if isinstance(node.operator, op.Transpose):
        moved = [axis for axis in node.operator.axes if node.inputs[0].shape[axis] > 1]
        return moved == sorted(moved)
    return isinstance(node.operator, op.Elementwise | op.Clip | op.Reshape)


def _reads_once(node: Node, tensor: Tensor) -> bool:
    match node.operator:
        case op.Elementwise() | op.Clip():
            return tensor.size == node.output.size
        case op.Reshape():
            return long_extents(tensor.shape) == long_extents(node.output.shape)
        case op.Contraction() as product:
            named = zip(product.operands, node.inputs, strict=True)
            shapes = [product.shapes[name] for name, x in named if x is tensor]
            is_seen_as_it_is = all(long_extents(x) == long_extents(tensor.shape) for x in shapes)
            return is_seen_as_it_is and math.prod(product.sizes.values()) == tensor.size
        case op.MaxPool(window, stride, dilation, padding):
            is_plain = not (dilation or padding)
            return is_plain and all(x <= step for x, step in zip(window, stride, strict=True))
    return isinstance(
        node.operator, op.Transpose | op.Reverse | op.Slice | op.ArgMax | op.Update | Branch
    )


class TensorUses:
    """The readers of each tensor that one graph defines, and which tensors are fused."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []  # Only the needed ones are kept.
        self.fused: set[Tensor] = set()
        self._own = {*graph.inputs, *(x for node in graph.nodes for x in node.outputs)}
        # None stands for a use that ends the graph or lies in a body.
        self._readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for tensor in graph.results:
            self._readers[tensor].append(None)
        homes: dict[Node, Node] = {}
        depths: dict[Node, int] = defaultdict(int)
        for node in reversed(graph.nodes):
            if not any(map(self._readers.get, node.outputs)):
                continue
            self.nodes.append(node)
            homes[node] = node
            if not node.bodies:
                self._try_fusing(node, homes, depths)
            for tensor in node.inputs:
                self._readers[tensor].append(node)
            for tensor in node.captured:
                self._readers[tensor] += [None, None]
        self.nodes.reverse()

    def _try_fusing(self, node: Node, homes: dict[Node, Node], depths: dict[Node, int]) -> None:
        """Fuses a node if all its uses meet in one loop nest, which needs each element once."""
        tensor, readers = node.output, self._readers[node.output]
        if readers == [None]:
            self.fused.add(tensor)
        if not all(reader and _reads_once(reader, tensor) for reader in readers):
            return
        nests = {homes[reader] for reader in readers if reader}
        depth = 1 + max(depths[reader] for reader in readers if reader)
        if len(nests) == 1 and depth < MAX_DEPTH:
            self.fused.add(tensor)
            depths[node] = depth
            if _keeps_positions(node):
                (homes[node],) = nests

    def is_only_use(self, tensor: Tensor) -> bool:
        return tensor in self._own and len(self._readers[tensor]) == 1
