"""Collects a graph's nodes, and keeps each tensor in the order in which it was computed.

A transpose is put off for as long as possible: what follows it works on the tensor beneath, and is
transposed in turn. So a chain of convolutions keeps its channels last, where their sums walk
through adjacent memory, and the transposes between them are never needed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import FLOAT32, Array, DType
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import (
    INFINITY,
    MAX_ELEMENTS,
    MAX_RANK,
    Operator,
    long_axes,
    whole,
)
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.products import LabelledTensor, contract

_LONGEST_NAME = 32
_NEVER_NEGATIVE = (op.Elementwise("positive"), op.Elementwise("sigmoid"))


class Label(NamedTuple):
    scores: Tensor  # They are as the model has them.
    position: Tensor  # It is the greatest score's.
    values: tuple[int, ...]  # There is one for each position.
    names: tuple[str, ...] = ()  # Where the model's labels are text, these name the values.
    sign: int = 1  # It is -1 if the position is that of the least score.
    is_mirrored: bool = False  # If so, the position counts from the last score.


class PaddedTensor(NamedTuple):
    source: Tensor
    pads: Array  # There is one before and one after each axis.
    fill: float


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK or not 0 < math.prod(shape) <= MAX_ELEMENTS or -1 in shape:
        limits = f"1 to {MAX_ELEMENTS:,} elements, on {MAX_RANK} axes at most"
        raise ValueError(f"a tensor must have {limits}, not the shape {shape}")


def plain_name(name: str) -> str:
    """Shortens a path such as `/features/0/Conv` to an identifier, keeping its end."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"^onnx::|^node_|[._]weight$", "", name))
    return "_".join(words).lower()[-_LONGEST_NAME:].lstrip("_") or "tensor"


def permuted(entries: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(entries[axis] for axis in axes)


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(map(int, np.argsort(axes)))


def _keeps_sign(what: Operator) -> bool:
    is_arithmetic = what in (op.Elementwise("+"), op.Elementwise("*"))
    return is_arithmetic or isinstance(what, op.Contraction | op.Reshape)


def known(call: OnnxCall, position: int, attribute: str = "", default: Any = None) -> Any:
    """Returns an input that must be a constant. Older opsets have it as an attribute."""
    if (value := call.optional(position)) is None:
        return call.attribute(attribute, default)
    if value.tensor.values is None:
        raise ValueError(f"its input {call.proto.input[position]!r:.80} is not a constant")
    return value.tensor.values


@dataclass
class GraphBuilder:
    nodes: list[Node]
    name: str = ""
    place: str = ""
    makers: dict[Tensor, Node] = field(default_factory=dict)
    labels: dict[Tensor, Label] = field(default_factory=dict)
    # These record cheaper ways to what later operators may ask for.
    logits: dict[Tensor, Tensor] = field(default_factory=dict)  # Each ranks as its key does.
    padded: dict[Tensor, PaddedTensor] = field(default_factory=dict)
    blocks: dict[tuple[Tensor, Shape, Shape], Tensor] = field(default_factory=dict)
    unsigned: set[Tensor] = field(default_factory=set)  # These are known never to be negative.
    # A Where made these sums with one term zero.
    selections: set[Tensor] = field(default_factory=set)

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        outer, self.name = self.name, name
        try:
            yield
        finally:
            self.name = outer

    def add(
        self, what: Operator, inputs: Sequence[Tensor], shape: Shape, dtype: DType = FLOAT32
    ) -> Tensor:
        check_shape(shape)
        output = Tensor(self.name, shape, dtype)
        self.makers[output] = node = Node(self.name, what, tuple(inputs), (output,), self.place)
        self.nodes.append(node)
        if what in _NEVER_NEGATIVE or (_keeps_sign(what) and all(map(self.is_unsigned, inputs))):
            self.unsigned.add(output)
        return output

    def is_unsigned(self, x: Tensor) -> bool:
        return x in self.unsigned or (x.values is not None and x.values.min() >= 0)

    def constant(self, values: Any, name: str = "") -> Tensor:
        array = np.asarray(values, float)
        check_shape(array.shape)
        if np.isnan(array).any():
            raise ValueError(f"its constant {name or self.name} is not finite")
        if np.isinf(array).any():  # Calibration refuses it unless it is a mask.
            array = array.clip(-INFINITY, INFINITY)
        return Tensor(name or self.name, array.shape, values=array)

    def filled(self, shape: Shape, value: float) -> Tensor:
        check_shape(shape)
        return self.constant(np.broadcast_to(np.float64(value), shape))

    def real(self, call: OnnxCall, position: int = 0) -> Tensor:
        value = call.input(position)
        if value.tensor.values is not None:
            return self.constant(value.tensor.values, plain_name(value.tensor.name))
        if value.is_constant:
            raise ValueError(f"its input {value.tensor.name!r:.80} is stored as a sparse tensor")
        if value.tensor in self.labels:
            raise ValueError("it computes with a label")
        return value.tensor

    def beneath(self, x: Tensor) -> tuple[Tensor, Shape]:
        """Returns the tensor that `x` is a transpose of, perhaps itself, and the axes of that."""
        node = self.makers.get(x)
        if node and isinstance(node.operator, op.Transpose):
            return node.inputs[0], node.operator.axes
        return x, tuple(range(len(x.shape)))

    def before_reshape(self, x: Tensor) -> Tensor:
        node = self.makers.get(x)
        return node.inputs[0] if node and isinstance(node.operator, op.Reshape) else x

    def transposed(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.values is not None:
            return self.constant(x.values.transpose(axes), x.name)
        source, earlier = self.beneath(x)
        order = permuted(earlier, axes)
        if order == tuple(sorted(order)):
            return source
        return self._view(op.Transpose(order), source, permuted(source.shape, order))

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if math.prod(shape) != x.size:
            raise ValueError(f"the shape {x.shape} cannot become {shape}")
        if x.values is not None:
            return self.constant(x.values.reshape(shape), x.name)
        source = x if x.shape == shape else self.before_reshape(x)
        return source if source.shape == shape else self._view(op.Reshape(), source, shape)

    def _view(self, what: Operator, source: Tensor, shape: Shape) -> Tensor:
        """Adds a view, which keeps the name and the place of what computes its elements."""
        outer = self.name, self.place
        if node := self.makers.get(source):
            self.name, self.place = node.name, node.place
        view = self.add(what, [source], shape)
        self.name, self.place = outer
        return view

    def mapped(self, what: Operator, *given: Tensor | Array | float) -> Tensor:
        """Adds an element-wise operator, in the axis order of its largest operand."""
        operands = [x if isinstance(x, Tensor) else self.constant(x) for x in given]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = [
            self.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in operands
        ]
        lead = max(operands, key=lambda x: (x.values is None, x.size, self.beneath(x)[0] is not x))
        stored, axes = self.beneath(lead)
        if all(x is lead or (x.size == 1 and x.values is not None) for x in operands):
            source = self.before_reshape(stored)
            inputs = [source if x is lead else self.reshaped(x, ()) for x in operands]
            result = self.reshaped(self.add(what, inputs, source.shape), stored.shape)
        else:
            back = inverse(axes)
            inputs = [self.transposed(x, back) for x in operands]
            result = self.add(what, inputs, permuted(shape, back))
        return self.transposed(result, axes)

    def apply(self, function: Any, *operands: Tensor | Array | float) -> Tensor:
        return self.mapped(op.Elementwise(function), *operands)

    def clipped(self, x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
        return x if (low, high) == (-math.inf, math.inf) else self.mapped(op.Clip(low, high), x)

    def magnitude(self, x: Tensor) -> Tensor:
        return self.apply("-", self.clipped(x, low=0), self.clipped(x, high=0))

    def opposite(self, mask: Tensor) -> Tensor:
        """Negates truth values, which are the reals 0 and 1."""
        if mask.values is not None:
            return self.constant(1 - mask.values, mask.name)
        return self.apply("positive", self.apply("-", 0.5, mask))

    def ranked_as(self, x: Tensor, result: Tensor) -> Tensor:
        """Notes that the result keeps the order of `x`, and returns it."""
        if x in self.logits:
            self.logits[result] = self.logits[x]
        return result

    def affine(self, x: Tensor, factor: Array | float, offset: Array | float = 0) -> Tensor:
        x = x if np.all(factor == 1) else self.apply("*", x, factor)
        return self.apply("+", x, offset) if np.any(offset) else x

    def multiplied(self, x: Tensor, weights: Tensor, subscripts: str = "nk,mk->nm") -> Tensor:
        """Adds a product. By default it is a dense layer's, with weights of (outputs, inputs)."""
        first, second, result = re.split(",|->", subscripts)
        what = contract(
            [LabelledTensor(x, first), LabelledTensor(weights, second)], result, x.dtype
        )
        return self.add(what, [x, weights], what.shapes["y"])

    def sliced(self, x: Tensor, starts: Shape, shape: Shape) -> Tensor:
        if shape == x.shape:
            return x
        if block := self.blocks.get((x, starts, shape)):
            return block
        source, axes = self.beneath(x)
        if source is not x:
            back = inverse(axes)
            block = self.sliced(source, permuted(starts, back), permuted(shape, back))
            return self.transposed(block, axes)
        source, own = self.before_reshape(x), long_axes(x.shape)
        theirs = long_axes(source.shape)
        if source is not x and permuted(source.shape, theirs) == permuted(x.shape, own):
            firsts, lengths = [0] * len(source.shape), [1] * len(source.shape)
            for axis, other in zip(own, theirs, strict=True):
                firsts[other], lengths[other] = starts[axis], shape[axis]
            return self.reshaped(self.sliced(source, tuple(firsts), tuple(lengths)), shape)
        return self.add(op.Slice(), [x, *map(whole, starts)], shape)

    def part(self, x: Tensor, axis: int, start: int, length: int) -> Tensor:
        starts, shape = [0] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, length
        return self.sliced(x, tuple(starts), tuple(shape))

    def placed(
        self, parts: Sequence[tuple[Tensor, Shape]], shape: Shape, fill: float = 0
    ) -> Tensor:
        """Builds a tensor that has blocks at their starts, and `fill` around them."""
        _, axes = self.beneath(max((x for x, _ in parts), key=lambda x: x.size))
        back = inverse(axes)
        result = self.filled(permuted(shape, back), fill)
        for block, starts in parts:
            inputs = [result, self.transposed(block, back), *map(whole, permuted(starts, back))]
            result = self.add(op.Update(), inputs, result.shape)
        return self.transposed(result, axes)

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        starts, shape, blocks = [0] * len(parts[0].shape), list(parts[0].shape), []
        for x in parts:
            blocks.append((x, tuple(starts)))
            starts[axis] += x.shape[axis]
        shape[axis] = starts[axis]
        return self.placed(blocks, tuple(shape))
