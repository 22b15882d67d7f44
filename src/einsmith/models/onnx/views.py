"""Works out which part of its inputs each part of an opaque node's output depends on.

Fusion needs that to pass tiles through the node. An operator that is not known here gets no views,
which means that it needs its inputs whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Opaque
from einsmith.models.graph.views import AxisReach, AxisSource, InputView, broadcast_view
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.convolutions import sliding
from einsmith.models.onnx.repeats import CONVERSIONS, RESHAPES
from einsmith.models.onnx.values import OnnxValue

_POINTWISE = frozenset({
    *("Abs", "Add", "And", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp"),
    *("Expand", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf"),
    *("IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul"),
    *("Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign"),
    *("Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where"),
    *("com.microsoft.BiasGelu", "com.microsoft.FastGelu", "com.microsoft.Gelu"),
    "com.microsoft.QuickGelu",
})  # fmt: skip
# Their other inputs are parameters for each tensor or channel.
_PER_CHANNEL = frozenset({"BatchNormalization", "DequantizeLinear", "QuantizeLinear"})
_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
_NORMALISATIONS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_OVER_IMAGES = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "InstanceNormalization")


def with_views(
    nodes: Iterable[Node], steps: Iterable[tuple[OnnxCall, OnnxValue]]
) -> Iterator[Node]:
    """Gives opaque nodes their views. `steps` has each output with its writer."""
    calls = {output.tensor: call for call, output in steps}
    for node in nodes:
        is_shaped = all(min(x.shape, default=1) > 0 for x in (*node.inputs, *node.outputs))
        if isinstance(opaque := node.operator, Opaque) and node.outputs and is_shaped:
            # An attribute may have any value, if only a declared shape made the node valid.
            with suppress(ValueError, TypeError, IndexError, KeyError):
                is_part = " " in opaque.kind
                views = _of_part(node) if is_part else _of_call(calls[node.outputs[0]], node)
                if len(views) <= len(node.inputs) and all(_suits(x, node) for x in views):
                    node = replace(node, operator=replace(opaque, views=tuple(views)))
        yield node


def _suits(view: InputView, node: Node) -> bool:
    axes = (x.axis for x in view.sources if x)
    is_inside = all(0 <= axis < len(view.shape) for axis in axes)
    return is_inside and len(view.sources) == len(node.outputs[0].shape)


def _of_part(node: Node) -> list[InputView]:
    """Returns the views of what an operator does besides its products."""
    first, shape = node.inputs[0].shape, node.outputs[0].shape
    part = node.name.rpartition("/")[2]
    if part == "softmax":
        return [_online(broadcast_view(first, shape), len(shape) - 1)]
    return [broadcast_view(first, shape)] if part in ("bias", "epilogue") else []


def _online(view: InputView, axis: int) -> InputView:
    sources = list(view.sources)
    sources[axis] = AxisSource(axis % len(sources), is_online=True)
    return view._replace(sources=tuple(sources))


def _without(view: InputView, axes: Iterable[int]) -> InputView:
    whole = {range(len(view.shape))[axis] for axis in axes}
    return view._replace(
        sources=tuple(x if x and x.axis not in whole else None for x in view.sources)
    )


def _following(shape: Shape, axes: Iterable[int]) -> InputView:
    return InputView(shape, tuple(map(AxisSource, axes)), is_linear=True)


def _numbers(call: OnnxCall, name: str, position: int) -> list[int] | None:
    """Returns what is an attribute in older opsets and an input in newer ones, if it is given."""
    if not (given := call.optional(position)):
        found: list[int] | None = call.attribute(name)
        return found
    if given.tensor.values is None:
        raise ValueError(f"its {name} are not constant")
    return list(map(int, given.tensor.values.flat))


def _of_call(call: OnnxCall, node: Node) -> Sequence[InputView]:
    """Returns the views of the first inputs. Any others are needed whole."""
    kind, first, shape = call.kind, call.input(0).shape, node.outputs[0].shape
    every, same = range(len(first)), broadcast_view(first, shape)
    if kind in RESHAPES or kind in CONVERSIONS:
        return [broadcast_view(shape, shape, is_linear=True)]
    if kind == "Concat" and max(call.reads, key=lambda x: x.tensor.size).is_constant:
        return []
    if kind in _POINTWISE or kind == "Concat":
        return [broadcast_view(x.shape, shape) for x in node.inputs]
    if kind in _PER_CHANNEL and len(node.outputs) == 1:
        return [same]
    if kind == "Transpose":
        return [_following(first, call.attribute("perm", every[::-1]))]
    if kind in ("Softmax", "LogSoftmax", "LpNormalization"):
        if kind != "LpNormalization" and call.opset < 13:
            axes = every[call.attribute("axis", 1) :]
        else:
            axes = every[call.attribute("axis", -1) :][:1]
        return [
            _online(same, axes[0]) if kind == "Softmax" and not axes[1:] else _without(same, axes)
        ]
    if kind in _NORMALISATIONS:
        return [_without(same, every[call.attribute("axis", -1) :])]
    if kind in _OVER_IMAGES:
        return [_without(same, every[2:])]
    if kind.startswith("Reduce"):
        reduced = [every[axis] for axis in _numbers(call, "axes", 1) or every]
        kept = _following(first, (axis for axis in every if axis not in reduced))
        view = _without(same, reduced) if len(shape) == len(first) else kept
        return [view._replace(is_linear=False)]
    if kind in _POOLS:
        return [_pooled(call, first)]
    if kind == "Pad" and call.attribute("mode", "constant") == "constant" and not call.optional(3):
        before = (_numbers(call, "pads", 1) or [])[: len(first)]
        shifts = (AxisSource(at, AxisReach(1, -x, -x)) for at, x in enumerate(before))
        return [InputView(first, tuple(shifts))]
    if kind == "Slice" and min(_numbers(call, "steps", 4) or [1]) > 0:
        return [same]
    if kind == "Gather" and not call.input(1).shape:
        taken = every[call.attribute("axis", 0)]
        return [_following(first, (axis for axis in every if axis != taken))]
    if kind == "Split":
        axis = every[call.attribute("axis", 0)]
        if any(x.shape != shape for x in node.outputs):
            return [_without(same, [axis])]
        parts = (*first[:axis], len(node.outputs), *shape[axis:])
        return [_following(parts, (at + (at >= axis) for at in every))]
    return []


def _pooled(call: OnnxCall, shape: Shape) -> InputView:
    window = tuple(call.attribute("kernel_shape"))
    moves = sliding(call, shape, (shape[1], 1, *window), shape[1])
    axes = zip(window, moves.stride, moves.dilation, moves.padding, strict=True)
    reaches = [AxisReach(), AxisReach()]
    for taps, stride, dilation, (before, _) in axes:
        reaches.append(AxisReach(stride, -before, dilation * (taps - 1) - before))
    return InputView(shape, tuple(AxisSource(at, x) for at, x in enumerate(reaches)))
