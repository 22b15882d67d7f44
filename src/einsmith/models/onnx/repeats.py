"""Follows the copies that Expand, Tile and their kin make, as far as the products that read them.

Exporters spell grouped-query attention so: they repeat each head of keys and values.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Contraction, Node, Tensor
from einsmith.models.graph.redundancy import Repeats, by_axis, in_common, of_axes
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.values import OnnxValue

RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
CONVERSIONS = frozenset({"Cast", "CastLike", "Dropout", "Identity"})

_QUANTISERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
_ELEMENTWISE = frozenset({
    *("Abs", "Add", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Gelu", "LeakyRelu", "Log", "Max"),
    *("Min", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Sub", "Sum"),
    *("Tanh", "Where", "LayerNormalization", "RMSNormalization", "LpNormalization", "Softmax"),
})  # fmt: skip
# Their results keep the rank of the first input, and its order on each axis of the same extent.
_SHRINKING = frozenset({"ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "Slice", "Split"})


def with_repeats(
    nodes: Iterable[Node], steps: Iterable[tuple[OnnxCall, OnnxValue]]
) -> Iterator[Node]:
    """Tells each product of its operands' repeats. `steps` has each output with its writer."""
    found = _find(steps)
    for node in nodes:
        if isinstance(product := node.operator, Contraction):
            operands = zip(product.operands, node.inputs, strict=True)
            repeats = {name: found[x] for name, x in operands if x in found}
            node = replace(node, operator=replace(product, repeats=repeats))
        yield node


def _find(steps: Iterable[tuple[OnnxCall, OnnxValue]]) -> dict[Tensor, Repeats]:
    found: dict[Tensor, Repeats] = {}
    for call, output in steps:
        values = (*call.reads, output)
        if call.optional(0) and all(x.is_resolved and x.tensor.size for x in values):
            try:
                repeats = _of_output(call, output.shape, found)
            except (ValueError, TypeError, IndexError):  # Only its declared shape made it valid.
                continue
            if repeats:
                found[output.tensor] = repeats
    return found


def _of_output(call: OnnxCall, shape: Shape, found: dict[Tensor, Repeats]) -> Repeats:
    kind, first = call.kind, call.input(0)
    is_per_tensor = kind in _QUANTISERS and all(x.tensor.size == 1 for x in call.reads[1:])
    if kind in RESHAPES or kind in CONVERSIONS or is_per_tensor:
        return found.get(first.tensor, ())

    def axes_of(value: OnnxValue) -> list[Repeats]:
        return by_axis(found.get(value.tensor, ()), value.shape)

    def broadcast(value: OnnxValue) -> list[Repeats]:
        added = len(shape) - len(value.shape)
        own = zip([()] * added + axes_of(value), (1,) * added + value.shape, shape, strict=True)
        return [((1, extent),) if before == 1 else x for x, before, extent in own]

    def unchanged(value: OnnxValue) -> list[Repeats]:
        own = zip(axes_of(value), value.shape, shape, strict=True)
        return [x if before == extent else () for x, before, extent in own]

    def shared(inputs: Iterable[list[Repeats]]) -> list[Repeats]:
        return [reduce(in_common, axis) for axis in zip(*inputs, strict=True)]

    if kind == "Expand":
        axes = broadcast(first)
    elif kind == "Tile" or (kind == "Concat" and len(set(call.proto.input)) == 1):
        own = zip(axes_of(first), first.shape, shape, strict=True)
        axes = [(*x, (before, extent)) for x, before, extent in own]
    elif kind == "Transpose":
        axes = [axes_of(first)[at] for at in call.attribute("perm", range(len(shape))[::-1])]
    elif kind in _ELEMENTWISE:
        axes = shared(map(broadcast, call.reads))
    elif kind == "Concat":
        axes = shared(map(unchanged, call.reads))
    elif kind in _SHRINKING and len(shape) == len(first.shape):
        axes = unchanged(first)
    elif kind == "Gather" and len(call.input(1).shape) == 1:
        axes, indices = axes_of(first), call.input(1).tensor.values
        axes[call.attribute("axis", 0)] = () if indices is None else _of_vector(indices)
    else:
        return ()
    return of_axes(axes, shape)


def _of_vector(values: Array) -> Repeats:
    """Finds each element repeated in place, as by repeat_interleave, and the whole tiled."""
    run = int(np.gcd.reduce(np.flatnonzero(np.diff(values)) + 1, initial=values.size))
    periods = (x for x in range(run, values.size + 1, run) if values.size % x == 0)
    period = next(x for x in periods if (values.reshape(-1, x) == values[:x]).all())
    return (1, run), (period, values.size)
