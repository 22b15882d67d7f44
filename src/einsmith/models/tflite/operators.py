"""Lowers each supported TFLite operator to an operator of the graph."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from einsmith.ir.layouts import Shape
from einsmith.models.graph import integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import (
    CopyBlock,
    QuantizedMultiplier,
    Requantize,
    WindowAxis,
    steps_of,
)
from einsmith.models.tflite import functions
from einsmith.models.tflite.uses import OperatorUse, checked_factor, require

_MOST_CLASSES = 4095  # A softmax's sum has 12 whole bits.


def _convolution(use: OperatorUse) -> Operator:
    is_dense = use.kind == "FULLY_CONNECTED"
    source = use.input() if is_dense else use.image()
    weights, stored = use.constant(1, "INT8"), use.stored(1)
    require(weights.ndim == (2 if is_dense else 4), f"its weights are {weights.shape}")
    if is_dense:
        rows, rest = divmod(source.size, weights.shape[1])
        fits = not rest and use.output.size == rows * len(weights)
        require(fits, f"weights of {weights.shape} do not fit its input and output")
        require(not use.options.get("WeightsFormat"), "its weights are shuffled")
        weights, groups, y, x = weights[:, None, None], 1, WindowAxis(rows, rows), WindowAxis(1, 1)
    else:
        weights = weights.swapaxes(0, 3) if use.kind == "DEPTHWISE_CONV_2D" else weights
        groups, rest = divmod(source.shape[3], weights.shape[3])
        require(not (rest or len(weights) % groups), f"weights of {stored.shape} do not fit")
        y, x = use.window(source, weights.shape[1:3], len(weights))
    bias = use.constant(2, "INT32").ravel() if use.has(2) else np.zeros(len(weights), np.int64)
    scales = stored.scales
    require(len(bias) == len(weights), "it has not one bias for each channel")
    require(len(scales) in (1, len(weights)), "its weights have not one scale for each channel")
    require((scales >= 0).all(), "its weights have a negative scale")
    require(not stored.zero_points.any(), "its weights have a zero point")
    # A dense layer with one scale multiplies in single precision.
    precision = np.float32 if is_dense and len(scales) == 1 else np.float64
    products = np.multiply(source.scale, scales, dtype=precision).astype(float)
    requantize = use.requantize(np.broadcast_to(products / use.output.scale, len(weights)))
    return integer.Int8Convolution(y, x, groups, weights, bias, source.zero_point, requantize)


def _pool(use: OperatorUse) -> Operator:
    image = use.image()
    taps = use.options.get("FilterHeight", 0), use.options.get("FilterWidth", 0)
    y, x = use.window(image, taps, image.shape[3])
    return integer.Pool("max" if use.kind == "MAX_POOL_2D" else "average", y, x, *use.limits())


def _axes(given: Any, rank: int) -> list[int]:
    axes = np.ravel(given).tolist()
    require(all(-rank <= x < rank for x in axes), f"its input has no axes {axes!s:.40}")
    return [x % rank for x in axes]


def _reduce(use: OperatorUse) -> Operator:
    source = use.input()
    axes = tuple(sorted(set(_axes(use.constant(1), len(source.shape)))))
    use.gives(tuple(x for at, x in enumerate(source.shape) if at not in axes))
    if use.kind == "REDUCE_MAX":
        return integer.Reduce(axes)
    multiplier, exponent = map(int, checked_factor(source.scale / use.output.scale))
    count = source.size // use.output.size
    if use.kind == "MEAN":
        gained = min(count.bit_length() - 1, 31 + exponent)
        multiplier, exponent = (multiplier << gained) // count, exponent - gained
    require(count < 1 << 23, "its sum could overflow")
    factor = QuantizedMultiplier(multiplier, exponent)
    return integer.Reduce(axes, Requantize(factor, use.output.zero_point))


def _arithmetic(use: OperatorUse) -> Operator:
    a, b = use.input(0), use.input(1)
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    require(all(x == y or 1 in (x, y) for x, y in pairs), f"{a.shape} does not fit {b.shape}")
    use.gives(np.broadcast_shapes(a.shape, b.shape))
    if use.kind == "MUL":
        return integer.Arithmetic("*", (), use.requantize(a.scale * b.scale / use.output.scale))
    common = 2 * max(a.scale, b.scale)
    factors = checked_factor(a.scale / common), checked_factor(b.scale / common)
    requantize = use.requantize(common / (2**20 * use.output.scale))
    return integer.Arithmetic("+" if use.kind == "ADD" else "-", factors, requantize)


def _function(use: OperatorUse) -> Operator:
    source, output = use.input(), use.output
    use.gives(source.shape)
    centred = functions.LEVELS - source.zero_point
    scale, to_scale, zero = np.float32(source.scale), np.float32(output.scale), output.zero_point
    ratio = checked_factor(source.scale / output.scale)
    match use.kind:
        case "LOGISTIC" | "TANH":
            levels = functions.sigmoid_levels(centred, source.scale, use.kind == "TANH")
        case "LEAKY_RELU":
            alpha = use.options.get("Alpha", 0.0)
            checked_factor(abs(alpha) * source.scale / output.scale)
            levels = functions.leaky_levels(centred, scale, alpha, to_scale, zero)
        case "HARD_SWISH":
            require(scale / to_scale < 128, "its output's scale is too fine")
            levels = functions.hard_swish_levels(centred, scale, to_scale, zero)
        case "RELU":
            levels = Requantize(functions.factor_of(scale / to_scale), zero, zero)(centred)
        case "RELU6":  # TFLite Micro leaves it in the input's scale.
            levels = centred.clip(0, functions.nearest(np.float32(6) / scale)) + source.zero_point
        case _:
            levels = Requantize(ratio, zero)(centred)
    return op.Reshape() if (levels == functions.LEVELS).all() else integer.LookupTable(levels)


def _softmax(use: OperatorUse) -> Operator:
    source = use.input()
    use.gives(source.shape)
    scale = use.options.get("Beta", 0.0) * source.scale
    require(source.shape and source.shape[-1] <= _MOST_CLASSES, "it has not 1 to 4,095 classes")
    require(scale > 2**-26, "its beta is too small")
    is_usual = use.output.zero_point == -128 and math.isclose(use.output.scale, 2**-8, rel_tol=1e-3)
    require(is_usual, "its output is not in 256ths from -128")
    return integer.Softmax(functions.exponentials(scale))


def _reshape(use: OperatorUse) -> Operator:
    require(use.input().size == use.output.size, "it changes the number of elements")
    return op.Reshape()


def _pad(use: OperatorUse) -> Operator:
    source, widths = use.input(), use.constant(1)
    is_sane = widths.shape == (len(source.shape), 2) and (widths >= 0).all()
    require(is_sane, "its widths are not a pair of counts for each axis")
    shape = tuple((widths.sum(axis=1) + source.shape).tolist())
    use.gives(shape)
    fill = int(use.constant(2, "INT8").flat[0]) if use.has(2) else use.output.zero_point
    start = int(widths[:, 0] @ steps_of(shape))
    block = CopyBlock(source.shape, 0, steps_of(source.shape), start, steps_of(shape))
    return integer.Rearrange((block,), fill)


def _concatenation(use: OperatorUse) -> Operator:
    output, blocks, reached = use.output, [], 0
    (axis,), steps = _axes(use.options.get("Axis", 0), len(output.shape)), steps_of(output.shape)
    require(not use.options.get("FusedActivationFunction"), "it has a fused activation")
    for part in map(use.input, range(use.count)):
        wanted = (*output.shape[:axis], *part.shape[axis : axis + 1], *output.shape[axis + 1 :])
        fits = part.shape == wanted and len(wanted) == len(steps)
        require(fits, f"{part.shape} does not fit {output.shape}")
        is_alike = (part.scale, part.zero_point) == (output.scale, output.zero_point)
        require(is_alike, "its inputs differ from its output in scale or zero point")
        blocks.append(CopyBlock(part.shape, 0, steps_of(part.shape), reached * steps[axis], steps))
        reached += part.shape[axis]
    require(reached == output.shape[axis], "its inputs do not add up to its output")
    return integer.Rearrange(tuple(blocks))


def _view(use: OperatorUse, shape: Shape, start: int, steps: list[int]) -> Operator:
    use.gives(shape)
    return integer.Rearrange((CopyBlock(shape, start, tuple(steps), 0, steps_of(shape)),))


def _transpose(use: OperatorUse) -> Operator:
    shape = use.input().shape
    order = _axes(use.constant(1), len(shape))
    require(sorted(order) == list(range(len(shape))), f"{order!s:.40} is no order of its axes")
    return _view(use, tuple(shape[x] for x in order), 0, [steps_of(shape)[x] for x in order])


def _slice(use: OperatorUse) -> Operator:
    shape, is_strided, ranges = use.input().shape, use.kind == "STRIDED_SLICE", []
    given = [use.constant(at).ravel().tolist() for at in range(1, 3 + is_strided)]
    is_plain = not any(map(use.options.get, ("EllipsisMask", "NewAxisMask", "Offset")))
    require(is_plain and {*map(len, given)} == {len(shape)}, "it has not a range for each axis")
    for axis, (extent, start, end, *step) in enumerate(zip(shape, *given, strict=True)):
        from_first, to_last, is_single = (
            use.options.get(f"{x}Mask", 0) >> axis & 1 for x in ("Begin", "End", "ShrinkAxis")
        )
        require(step != [0], "it has a stride of zero")
        if not is_strided:
            end, to_last = start + end, end < 0
        chosen = slice(None if from_first else start, None if to_last or is_single else end, *step)
        ranges.append(range(extent)[chosen][: 1 if is_single else None])
    pairs = list(zip(ranges, steps_of(shape), strict=True))
    first = sum(x.start * step for x, step in pairs)
    return _view(use, tuple(map(len, ranges)), first, [x.step * step for x, step in pairs])


READERS: dict[str, Callable[[OperatorUse], Operator]] = {
    kind: reader
    for reader, kinds in (
        (_convolution, "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"),
        (_pool, "AVERAGE_POOL_2D MAX_POOL_2D"),
        (_reduce, "MEAN SUM REDUCE_MAX"),
        (_arithmetic, "ADD SUB MUL"),
        (_function, "LOGISTIC TANH RELU RELU6 LEAKY_RELU HARD_SWISH QUANTIZE"),
        (_softmax, "SOFTMAX"),
        (_reshape, "RESHAPE SQUEEZE EXPAND_DIMS"),
        (_pad, "PAD PADV2"),
        (_concatenation, "CONCATENATION"),
        (_transpose, "TRANSPOSE"),
        (_slice, "SLICE STRIDED_SLICE"),
    )
    for kind in kinds.split()
}
