"""Lowers each operator of a quantised model, given what is known of its operands.

A lowering returns the node's outputs, or raises a ValueError that says why it cannot.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor, integer
from einsmith.models.graph.integer import CopyBlock, steps_of
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.inference import evaluator_of
from einsmith.models.onnx.lowerings.arithmetic import ACTIVATIONS
from einsmith.models.onnx.lowerings.builder import inverse, known, permuted
from einsmith.models.onnx.quantized import products
from einsmith.models.onnx.quantized.activations import (
    INT8,
    Activation,
    Format,
    KnownOperand,
    Layers,
    LevelView,
    Operand,
    Unscaled,
    in_order,
    need_levels,
    stored_order,
)
from einsmith.models.onnx.values import dtype_of
from einsmith.models.tflite.functions import exponentials, factor_of

_MOST_CLASSES = 4095  # A softmax's sum has 12 whole bits.
_PROBABILITIES = Format(2**-8, -128)
_MOVES = (
    "DepthToSpace Dropout Expand Flatten Gather Identity Reshape Resize Slice SpaceToDepth Split "
    "Squeeze Tile Transpose Unsqueeze"
)


def _numbers(call: OnnxCall, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns a Q or DQ node's scales and zero points, laid out to broadcast to that shape."""
    scales, zeros = known(call, 1), known(call, 2, default=np.zeros((), int))
    if call.attribute("block_size"):
        raise ValueError("it has a scale for each block")
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise ValueError("a scale is negative or not finite")
    along = [1] * len(shape)
    if max(scales.size, zeros.size) > 1:
        along[call.attribute("axis", 1)] = -1
    return scales.astype(np.float32).reshape(along), zeros.astype(np.int64).reshape(along)


def _formats(call: OnnxCall, dtype: np.dtype[Any]) -> tuple[Format, Format]:
    """Returns the formats in which int8 levels stand for the reals, and for the file's integers."""
    scales, zeros = _numbers(call, call.input(0).shape)
    if dtype not in (np.int8, np.uint8):
        raise ValueError(f"its activations are {dtype}, not int8 or uint8")
    if np.ptp(scales) or np.ptp(zeros) or not 1e-30 < scales.flat[0] < 1e30:
        raise ValueError("an activation needs one scale, from 1e-30 to 1e30, and one zero point")
    offset = -128 * (dtype == np.uint8)
    return Format(float(scales.flat[0]), int(zeros.flat[0]) + offset), Format(1.0, offset)


def _quantized_type(call: OnnxCall) -> np.dtype[Any]:
    if zero_point := call.optional(2):
        return zero_point.tensor.dtype
    return dtype_of(call.attribute("output_dtype") or onnx.TensorProto.UINT8)


def _reinterpreted(x: LevelView, before: Format, after: Format) -> LevelView:
    return replace(x, table=after.reals(before.levels(x.table)), format=after)


def _quantize(call: OnnxCall, layers: Layers, x: Operand, *_: Operand) -> Operand:
    dtype = _quantized_type(call)
    if not isinstance(x, KnownOperand):
        real, whole = _formats(call, dtype)
        return _reinterpreted(layers.quantized(x, real), real, whole)
    scales, zeros = _numbers(call, x.reals.shape)
    limits = np.iinfo(dtype)
    return KnownOperand(
        (np.rint(x.reals / scales) + zeros).clip(limits.min, limits.max).astype(dtype)
    )


def _dequantize(call: OnnxCall, layers: Layers, x: Operand, *_: Operand) -> Operand:
    if not isinstance(x, KnownOperand):
        real, whole = _formats(call, call.input(0).tensor.dtype)
        return _reinterpreted(layers.quantized(x, whole), whole, real)
    scales, zeros = _numbers(call, x.reals.shape)
    levels = x.reals.astype(np.int64) - zeros
    if "float" in x.reals.dtype.name:
        raise ValueError(f"its constant is {x.reals.dtype}, not of integers")
    return KnownOperand(
        levels.astype(np.float32) * scales, levels, np.broadcast_to(scales, levels.shape)
    )


def _evaluated(call: OnnxCall, operands: Sequence["Array | None"]) -> list[Array]:
    return evaluator_of(call)(dict(zip(call.proto.input, operands, strict=True)))


def _move(call: OnnxCall, layers: Layers, x: Operand, *_: Operand) -> list[Operand]:
    """Runs the operator on the addresses of the elements, in place of the elements."""
    others = [known(call, at) for at in range(1, len(call.inputs))]
    if call.kind == "Resize" and call.attribute("mode", "nearest") != "nearest":
        raise ValueError("it interpolates")
    if call.kind == "Dropout" and np.any(others[1:]):
        raise ValueError("it is in training mode; call eval() before exporting")
    if call.kind == "Resize" and np.remainder(call.shapes[0], call.input(0).shape).any():
        raise ValueError("it does not enlarge by a whole number")
    given = in_order(x.reals.shape) if isinstance(x, KnownOperand) else x.addresses
    moved = [y.astype(np.int32) for y in _evaluated(call, [given.astype(float), *others])]
    if not isinstance(x, KnownOperand):
        return [replace(x, addresses=y) for y in moved]
    parts = [z for z in (x.reals, x.levels, x.scales) if z is not None]
    return [KnownOperand(*(z.ravel()[y] for z in parts)) for y in moved]


def _tabulated(call: OnnxCall, operands: Sequence[Operand | None]) -> LevelView | None:
    """Tabulates an element-wise operator, if all its operands are functions of one tensor."""
    first, *others = (
        x for x in operands if x and not (isinstance(x, KnownOperand) and x.reals.size == 1)
    )
    if not isinstance(first, LevelView) or not all(
        isinstance(x, LevelView) and x.tensor is first.tensor
        and np.array_equal(x.addresses, first.addresses)
        for x in others
    ):  # fmt: skip
        return None
    columns = [
        x.table if isinstance(x, LevelView) else x and _reals(x).reshape(()) for x in operands
    ]
    (table,) = _evaluated(call, [x if x is None else np.asarray(x, np.float32) for x in columns])
    table = np.nan_to_num(table.astype(np.float32), nan=0, posinf=np.inf, neginf=-np.inf)
    own = first.format
    is_exact = own and np.array_equal(own.reals(own.levels(table)), table)
    addresses = first.addresses.reshape(call.shapes[0])
    return LevelView(addresses, first.tensor, table, own if is_exact else None)


def _function(call: OnnxCall, layers: Layers, *operands: Operand) -> Activation:
    if isinstance(x := operands[0], Unscaled) and call.kind in ("Clip", "Relu"):
        low, high = 0, np.inf
        if call.kind == "Clip":
            low, high = known(call, 1, "min", -np.inf), known(call, 2, "max", np.inf)
        low, high = np.clip([x.low, x.high], low, high).ravel().tolist()
        return replace(x, low=low, high=high)
    if found := _tabulated(call, operands):
        return found
    need_levels(x)
    raise ValueError("its other inputs are not single numbers")


def _constant_levels(x: KnownOperand, shape: tuple[int, ...], order: Sequence[int]) -> Tensor:
    if x.levels is None or x.scales is None:
        raise ValueError("the file leaves its constant in floating point")
    zero_point = -128 - int(x.levels.min(initial=0))
    if np.ptp(x.scales) or x.levels.max(initial=0) + zero_point > 127:
        raise ValueError("its constant does not have 8 bits and one scale")
    values = (x.levels + zero_point).astype(INT8).reshape(shape).transpose(order)
    return Tensor("constant", values.shape, INT8, values, None, float(x.scales.flat[0]), zero_point)


def _arithmetic(call: OnnxCall, layers: Layers, a: Operand, b: Operand) -> Activation:
    if found := _tabulated(call, (a, b)):
        return found
    function = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}[call.kind]
    for x, other, sign in ((a, b, 1), (b, a, -1)):
        if isinstance(other, KnownOperand) and not isinstance(x, KnownOperand):
            c = other.reals.astype(float)
            forms = {"+": (1, c), "-": (sign, -sign * c), "*": (c, 0), "/": (1 / c, 0)}
            has_levels = isinstance(x, LevelView) and other.scales is not None
            if sign == 1 if function == "/" else not has_levels:
                return products.affine(layers, x, *forms[function])
    if function == "/":
        raise ValueError("its divisor is not a constant")
    shape = call.shapes[0]
    given = [x if isinstance(x, KnownOperand) else need_levels(x) for x in (a, b)]
    shapes = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in call.reads]
    views = {
        x: x.addresses.reshape(y)
        for x, y in zip(given, shapes, strict=True)
        if isinstance(x, LevelView)
    }
    order = stored_order(max(views.values(), key=np.size))
    first, second = (
        _constant_levels(x, own, order)
        if isinstance(x, KnownOperand)
        else layers.tensor(x, views[x].transpose(order))
        for x, own in zip(given, shapes, strict=True)
    )

    def build(to: Format) -> Tensor:
        if function == "*":
            layer = integer.Arithmetic("*", (), to.requantize(first.scale * second.scale))
        else:
            common = 2 * max(first.scale, second.scale)
            factors = factor_of(first.scale / common), factor_of(second.scale / common)
            # The terms have gained 20 bits, so a second rounding changes nothing.
            fine = to.requantize(common / 2**20)._replace(
                factor=factor_of(common / 2**20 / to.scale)
            )
            layer = integer.Arithmetic("+" if function == "+" else "-", factors, fine)
        return layers.add(layer, [first, second], permuted(shape, order), to)

    ends = [LevelView.of(x).table[[0, -1]] for x in (first, second)]
    corners = {"+": np.add, "-": np.subtract, "*": np.multiply}[function](*np.ix_(*ends))
    addresses = in_order(permuted(shape, order)).transpose(inverse(order))
    return Unscaled(addresses, build, corners.min(), corners.max())


def _reals(x: Operand) -> Array:
    if not isinstance(x, KnownOperand):
        raise ValueError("its parameters are not constants")
    return x.reals.astype(float)


def _batch_norm(call: OnnxCall, layers: Layers, x: Activation, *others: Operand) -> Activation:
    shape = call.input(0).shape
    gain, bias, average, variance = (_reals(y).reshape(-1, *[1] * (len(shape) - 2)) for y in others)
    factor = gain / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return products.affine(layers, x, factor, bias - average * factor)


def _reduce(call: OnnxCall, layers: Layers, given: Operand, *_: Operand) -> Activation:
    x, rank = need_levels(given), len(call.input(0).shape)
    axes = list(range(2, rank) if "Global" in call.kind else known(call, 1, "axes", []))
    if not (axes or "Global" in call.kind or call.attribute("noop_with_empty_axes")):
        axes = list(range(rank))
    order = stored_order(x.addresses)
    source = layers.tensor(x, x.addresses.transpose(order))
    over = tuple(sorted(map(order.index, normalize_axis_tuple(axes, rank))))
    shape = tuple(1 if at in over else extent for at, extent in enumerate(source.shape))
    addresses = in_order(shape).transpose(inverse(order)).reshape(call.shapes[0])
    if "Max" in call.kind:
        own = Format(source.scale, source.zero_point)
        return LevelView.of(layers.add(integer.Reduce(over), [source], shape, own), addresses)
    if (count := source.size // addresses.size) >= 1 << 23:
        raise ValueError("its sum could overflow")
    weight = 1 if call.kind == "ReduceSum" else 1 / count

    def build(to: Format) -> Tensor:
        layer = integer.Reduce(over, to.requantize(source.scale * weight))
        return layers.add(layer, [source], shape, to)

    return Unscaled(addresses, build, x.low * weight * count, x.high * weight * count)


def _softmax(call: OnnxCall, layers: Layers, given: Operand) -> LevelView:
    """Lowers a softmax, which before opset 13 takes all the axes from its own on."""
    x, is_old = need_levels(given), call.opset < 13
    axis = normalize_axis_index(call.attribute("axis", 1 if is_old else -1), x.addresses.ndim)
    addresses = x.addresses.reshape(*x.addresses.shape[:axis], -1) if is_old else x.addresses
    scores = layers.tensor(x, np.moveaxis(addresses, axis, -1))
    if scores.shape[-1] > _MOST_CLASSES:
        raise ValueError(f"it has over {_MOST_CLASSES:,} classes")
    layer = integer.Softmax(exponentials(max(scores.scale, 2**-26)))
    result = layers.add(layer, [scores], scores.shape, _PROBABILITIES)
    return LevelView.of(
        result, np.moveaxis(in_order(scores.shape), -1, axis).reshape(call.shapes[0])
    )


def _placed(
    call: OnnxCall, layers: Layers, parts: dict[tuple[int, ...], Activation], fill: float | None
) -> Activation:
    """Builds a tensor with each part at its starts. It keeps their format, if they have one."""
    order = stored_order(max((x.addresses for x in parts.values()), key=np.size))
    shape = permuted(call.shapes[0], order)
    steps, addresses = steps_of(shape), in_order(shape).transpose(inverse(order))

    def build(to: Format) -> Tensor:
        inputs = [layers.rounded(x, to, x.addresses.transpose(order)) for x in parts.values()]
        blocks = tuple(
            CopyBlock(x.shape, 0, steps_of(x.shape), int(addresses[starts]), steps)
            for x, starts in zip(inputs, parts, strict=True)
        )
        level = None if fill is None else int(to.levels(fill))
        return layers.add(integer.Rearrange(blocks, level), inputs, shape, to)

    own, *others = {x.format if isinstance(x, LevelView) else None for x in parts.values()}
    if own and not others and (fill is None or own.reals(own.levels([fill]))[0] == fill):
        return LevelView.of(build(own), addresses)
    ends = [fill or 0, *(end for x in parts.values() for end in (x.low, x.high))]
    return Unscaled(addresses, build, min(ends), max(ends))


def _concat(call: OnnxCall, layers: Layers, *operands: Operand) -> Activation:
    axis, starts, parts = call.attribute("axis"), [0] * len(call.shapes[0]), {}
    for x, value in zip(operands, call.reads, strict=True):
        if isinstance(x, KnownOperand):
            x = LevelView.of(_constant_levels(x, value.shape, range(len(value.shape))))
        parts[tuple(starts)] = x
        starts[axis] += value.shape[axis]
    return _placed(call, layers, parts, None)


def _pad(call: OnnxCall, layers: Layers, x: Activation, *_: Operand) -> Activation:
    pads = np.zeros((x.addresses.ndim, 2), int)
    pads[known(call, 3, default=slice(None))] = np.reshape(known(call, 1, "pads"), (2, -1)).T
    if call.attribute("mode", "constant") != "constant" or pads.min() < 0:
        raise ValueError("it crops, or pads with something other than a constant")
    fill = float(np.asarray(known(call, 2, "value", 0)).item())
    return _placed(call, layers, {tuple(pads[:, 0].tolist()): x}, fill)


# These also take a constant for their first operand.
OF_CONSTANTS: dict[str, Callable[..., Operand | list[Operand]]] = {
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _dequantize),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _quantize),
}
LOWERINGS: dict[str, Callable[..., Operand | list[Operand]]] = {
    **OF_CONSTANTS,
    **dict.fromkeys((*ACTIVATIONS.keys() - {"Not"}, "Clip", "Max", "Min", "Pow"), _function),
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), _arithmetic),
    **dict.fromkeys(("Gemm", "MatMul"), products.dense),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduce),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceSum"), _reduce),
    "AveragePool": products.average_pool,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Conv": products.convolution,
    "MaxPool": products.max_pool,
    "Pad": _pad,
    "Softmax": _softmax,
}
