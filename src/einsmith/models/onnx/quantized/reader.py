"""Reads a quantised model's nodes in one pass, or raises one error that lists every obstacle."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from einsmith.models.graph import Graph, Node, State, Tensor
from einsmith.models.graph.integer import Rearrange
from einsmith.models.graph.operators import Reshape
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.ends import WantedEnds
from einsmith.models.onnx.lowerings.builder import check_shape, plain_name
from einsmith.models.onnx.quantized.activations import (
    INT8,
    Activation,
    Format,
    KnownOperand,
    Layers,
    LevelView,
    Operand,
    Unscaled,
    block_of,
    in_order,
)
from einsmith.models.onnx.quantized.operators import LOWERINGS, OF_CONSTANTS
from einsmith.models.onnx.quantized.products import PendingProduct
from einsmith.models.onnx.runnable import RunnableReader, graph_for, needed_for, refuse_opaque
from einsmith.models.onnx.values import OnnxValue, constant, shape_in, typed

_WIDEST = (1 << 15) - 1


class QuantizedReader(RunnableReader):
    """Takes a model in the QDQ form. It shares the float reader's loading and limits."""

    kinds = LOWERINGS

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        super().__init__(model, folder)
        self._layers = Layers([], {}, "copy", "the output")
        self._operands: dict[Tensor, Operand] = {}
        self._levels: dict[Tensor, Tensor] = {}  # Each input's first Q gives these.

    def read_quantized(self, notes: list[str], wanted: WantedEnds) -> Graph:
        whole = self.read()
        named, kept = self._ends(whole, whole.outputs[0], wanted, notes)
        refuse_opaque(needed_for([*named.values(), *(x.after for x in kept)], self._nodes)[0])
        outputs, state = [], []
        for name, real in named.items():
            levels = self._result(real)
            outputs.append(renamed := replace(levels, name=name))
            self._layers.nodes.append(Node(name, Reshape(), (levels,), (renamed,), "the output"))
        for before, after, _ in kept:
            if given := self._levels.get(before):
                following = self._result(after, Format(given.scale, given.zero_point))
                state.append(State(given, following, np.full(given.size, given.zero_point)))
        inputs = [self._levels[x] for x in whole.inputs if x in self._levels]
        return graph_for(inputs, self._layers.nodes, outputs, state)

    def _result(self, real: Tensor, to: Format | None = None) -> Tensor:
        if not isinstance(result := self._operands.get(real), Activation):
            raise ValueError("its output does not depend on any input")
        if not to and isinstance(result, Unscaled) and isinstance(result.build, PendingProduct):
            return self._last_product(result, result.build)
        return self._layers.rounded(result, to or _format_of(result), result.addresses)

    def _last_product(self, x: Unscaled, product: PendingProduct) -> Tensor:
        """Gives 16 bits to a product that is left in floats: its sums fill little of its bounds."""
        scale = max(abs(np.clip(product.bounds, x.low, x.high)).max(), 1e-30) / _WIDEST
        to = Format(scale, 0, -_WIDEST, _WIDEST)
        low, high = to.levels([x.low, x.high]).tolist()
        sums = product(to._replace(low=low, high=high))
        copy = Rearrange((block_of(x.addresses),))
        is_in_order = np.array_equal(x.addresses.ravel(), np.arange(sums.size))
        return self._layers.add(Reshape() if is_in_order else copy, [sums], x.addresses.shape, to)

    def _input(self, info: onnx.ValueInfoProto) -> OnnxValue:
        value = super()._input(info)
        build = partial(self._input_levels, value.tensor)
        self._operands[value.tensor] = Unscaled(in_order(value.shape), build)
        return value

    def _input_levels(self, real: Tensor, to: Format) -> Tensor:
        own = Tensor(real.name, real.shape, INT8, scale=to.scale, zero_point=to.zero_point)
        levels = self._levels.setdefault(real, own)
        if (levels.scale, levels.zero_point) != to[:2]:
            raise ValueError("it gives the input a second scale")
        return self._layers.rounded(LevelView.of(levels), to, in_order(real.shape))

    def _operand(self, value: OnnxValue) -> Operand:
        if value.tensor.values is not None:
            return KnownOperand(value.tensor.values)
        if value.tensor not in self._operands:
            raise ValueError("")  # An earlier node is to blame.
        return self._operands[value.tensor]

    def _lowered(self, call: OnnxCall, types: list[onnx.TypeProto]) -> list[OnnxValue]:
        operands = [x and self._operand(x) for x in call.inputs]
        for shape in (shapes := list(map(shape_in, types))):
            check_shape(shape)
        data = operands if call.kind in ("Add", "Concat", "Div", "Mul", "Sub") else operands[:1]
        if call.kind not in OF_CONSTANTS and all(isinstance(x, KnownOperand) for x in data):
            raise ValueError("its input is a constant")
        layers = self._layers._replace(name=plain_name(call.proto.op_type), place=call.place[:200])
        with np.errstate(all="ignore"):
            results = LOWERINGS[call.kind](replace(call, shapes=shapes), layers, *operands)
        listed = results if isinstance(results, list) else [results]
        return list(map(self._value, call.proto.output, types, listed))

    def _value(self, name: str, type_: onnx.TypeProto, result: Operand) -> OnnxValue:
        if isinstance(result, KnownOperand) and result.levels is None:
            return constant(name, result.reals)
        value = typed(name, type_)
        self._operands[value.tensor] = result
        return value


def _format_of(x: Activation) -> Format:
    """Returns the file's format for the output, or else one that spans what it can be."""
    if isinstance(x, LevelView) and x.format:
        return x.format
    low, high = min(x.low, 0), max(x.high, 0)
    if not 1e-30 < (scale := float(high - low) / 255) < 1e30:
        raise ValueError("the file leaves its output in floating point; quantise that too")
    return Format(scale, -128 - round(low / scale))
