"""Wraps one node of the file, for shape inference and the converters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Opaque, Tensor
from einsmith.models.graph.graphs import Operator
from einsmith.models.onnx.structure import kind_of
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
    shapes: Sequence[Shape] = ()  # They are its outputs', once those have been inferred.

    @cached_property
    def kind(self) -> str:
        return kind_of(self.proto)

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
