"""Wraps each node of the file, and works out how they nest and depend on one another."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Opaque, Tensor
from einsmith.models.graph.graphs import Operator
from einsmith.models.onnx.values import OnnxValue


class CannotRun(ValueError):
    """The model itself fails at a node, which is worse than a node that is not understood."""


@dataclass(frozen=True)
class OnnxCall:
    proto: onnx.NodeProto
    name: str
    place: str
    inputs: Sequence[OnnxValue | None]  # An optional one that is left out is None.
    captured: Mapping[str, OnnxValue]  # Its bodies read these from outside.
    opsets: Mapping[str, int]  # They are the model's, by domain.
    shapes: Sequence[Shape] = ()  # They are its outputs', once those have been inferred.

    @cached_property
    def kind(self) -> str:
        return kind_of(self.proto)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 1)

    @property
    def operands(self) -> Sequence[OnnxValue | None]:
        """Returns the inputs whose values matter. CastLike takes only a type from its second."""
        return self.inputs[:1] if self.kind == "CastLike" else self.inputs

    @property
    def reads(self) -> list[OnnxValue]:
        return [*filter(None, self.inputs), *self.captured.values()]

    def optional(self, position: int | None) -> OnnxValue | None:
        return None if position is None or position >= len(self.inputs) else self.inputs[position]

    def input(self, position: int, rank: int | None = None) -> OnnxValue:
        value = self.optional(position)
        if value is None:
            raise ValueError(f"its input {position} is missing")
        if rank not in (None, len(value.shape)):
            raise ValueError(f"its input {position} has shape {value.shape}, not {rank} axes")
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def output(self, position: int, shape: Shape, dtype: DType) -> Tensor:
        """Returns an output tensor under the file's name for it, by which the reader finds it."""
        names = self.proto.output[position : position + 1]
        return Tensor("".join(names) or f"{self.name}/output{position}", shape, dtype)

    def temporary(self, role: str, shape: Shape, dtype: DType) -> Tensor:
        return Tensor(f"{self.name}/{role}", shape, dtype)

    def node(
        self, operator: Operator, reads: Sequence[Tensor], writes: Sequence[Tensor], part: str = ""
    ) -> Node:
        name = f"{self.name}/{part}" if part else self.name
        return Node(name, operator, tuple(reads), tuple(writes), self.place)

    def opaque_part(self, part: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Node:
        """Returns an opaque node for what an operator does besides its products."""
        return self.node(Opaque(f"{self.proto.op_type} {part}"), reads, writes, part)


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
