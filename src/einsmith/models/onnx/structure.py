"""Works out how a file's nodes nest, and depend on one another."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def kind_of(node: onnx.NodeProto) -> str:
    """Returns a node's key in tables of operators, such as `Conv` or `com.microsoft.FusedConv`."""
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else str(node.op_type)


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from nested_nodes(body.node)


def captured_by(node: onnx.NodeProto) -> list[str]:
    """Returns the names that a node's bodies read from the graphs around them."""
    names: list[str] = []
    for body in bodies_of(node):
        own = {x.name for x in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in (*inner.input, *captured_by(inner))]
        names += [x for x in (*read, *(y.name for y in body.output)) if x and x not in own]
    return list(dict.fromkeys(names))


def running_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[int]:
    """Yields nodes in the file's order where that can run, which graph editors often break."""
    writers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for at, node in enumerate(nodes):
        sorter.add(at, *(writers[x] for x in (*node.input, *captured_by(node)) if x in writers))
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise ValueError(f"node {node.name or node.op_type!r} depends on itself") from None
    ready: list[int] = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        at = heapq.heappop(ready)
        yield at
        sorter.done(at)
