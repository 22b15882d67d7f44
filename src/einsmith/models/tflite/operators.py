"""Lowers each supported TFLite operator to operators of the graph."""

import math

import numpy as np

from einsmith.models.graph import Tensor, integer
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import QuantizedMultiplier, Requantize, Rescale
from einsmith.models.tflite import dequantized, functions, moves, products, state
from einsmith.models.tflite.dequantized import table_of
from einsmith.models.tflite.functions import nearest
from einsmith.models.tflite.uses import (
    BYTES,
    INTEGERS,
    LEVELS,
    Dequantized,
    OperatorUse,
    Reader,
    axes_of,
    checked_factor,
    range_of,
    require,
)

_MOST_CLASSES = 4095  # A softmax's sum has 12 whole bits.
_ONE = QuantizedMultiplier(1 << 30, 1)


def _pool(use: OperatorUse) -> Operator:
    shape = use.images().shape
    y, x = use.window(
        shape, (use.options.get("FilterHeight", 0), use.options.get("FilterWidth", 0))
    )
    use.gives((shape[0], y.outputs, x.outputs, shape[3]))
    return integer.Pool("max" if use.kind == "MAX_POOL_2D" else "average", y, x, *use.limits())


def _reduce(use: OperatorUse) -> Operator:
    source = use.input()
    axes = tuple(sorted(set(axes_of(use.constant(1), len(source.shape)))))
    if use.kind.startswith("ARG"):
        require(len(axes) == 1, "it has not exactly one axis")
        if use.stored_output.type == "INT64":  # No position needs so many bits.
            use.reading.file.tensors[use.outputs[0]] = use.stored_output._replace(type="INT32")
        use.converted(("INT32",))
    use.gives(tuple(x for at, x in enumerate(source.shape) if at not in axes))
    if use.kind.startswith("ARG"):
        return integer.ArgExtreme(axes[0], use.kind == "ARG_MIN")
    if use.kind.startswith("REDUCE"):
        return integer.Reduce(axes, is_least=use.kind == "REDUCE_MIN")
    multiplier, exponent = map(int, checked_factor(source.scale / use.output.scale))
    count = source.size // use.output.size
    if use.kind == "MEAN":
        gained = min(count.bit_length() - 1, 31 + exponent)
        multiplier, exponent = (multiplier << gained) // count, exponent - gained
    require(count << 8 * source.dtype.itemsize < 1 << 31, "its sum could overflow")
    factor, output = QuantizedMultiplier(multiplier, exponent), use.output
    return integer.Reduce(axes, Requantize(factor, output.zero_point, *range_of(output.dtype)))


def _arithmetic(use: OperatorUse) -> Operator:
    a = use.input(0)
    b, output = use.input(1, LEVELS if use.kind == "PRELU" else (a.dtype.name.upper(),)), use.output
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    require(all(x == y or 1 in (x, y) for x, y in pairs), f"{a.shape} does not fit {b.shape}")
    use.gives(np.broadcast_shapes(a.shape, b.shape))
    if use.kind in ("MINIMUM", "MAXIMUM"):
        require(a.zero_point == b.zero_point, "its inputs differ in zero point")
        unchanged = Requantize(_ONE, a.zero_point, *range_of(a.dtype))
        return integer.Arithmetic("min" if use.kind == "MINIMUM" else "max", (), unchanged)
    if use.kind in ("MUL", "PRELU"):
        requantize = use.requantize(a.scale * b.scale / output.scale)
        if use.kind == "MUL":
            return integer.Arithmetic("*", (), requantize)
        return integer.Arithmetic("prelu", (checked_factor(a.scale / output.scale),), requantize)
    common, is_narrow = 2 * max(a.scale, b.scale), a.dtype == np.int8
    factors = tuple(checked_factor(x.scale / common) for x in (a, b))
    if use.kind == "SQUARED_DIFFERENCE":
        gained = 7 * is_narrow
        requantize = use.requantize(common**2 / (4**gained * output.scale))
        return integer.Arithmetic("squared difference", factors, requantize, gained)
    gained = 20 if is_narrow else 15
    requantize = use.requantize(common / (2**gained * output.scale))
    return integer.Arithmetic("+" if use.kind == "ADD" else "-", factors, requantize, gained)


def _rescale(use: OperatorUse, source: Tensor, output: Tensor) -> Rescale:
    scale, to_scale = np.float32(source.scale), np.float32(output.scale)
    factor = negative = checked_factor(source.scale / output.scale)
    zero, (low, high) = output.zero_point, range_of(output.dtype)
    match use.kind:
        case "LEAKY_RELU":
            negative = checked_factor(source.scale * use.options.get("Alpha", 0) / output.scale)
        case "ABS":
            negative = factor._replace(multiplier=-factor.multiplier)
        case "RELU":
            low = zero
        case "RELU6":  # TFLite Micro leaves it in the input's scale.
            factor, negative, zero = _ONE, _ONE, source.zero_point
            low, high = zero, min(high, zero + int(nearest(np.float32(6) / scale)))
        case "RELU_N1_TO_1":
            low, high = (
                (nearest(np.array([-1, 1], np.float32) / to_scale) + zero).clip(low, high).tolist()
            )
    return Rescale(Requantize(factor, zero, low, high), negative)


def _piecewise_linear(use: OperatorUse) -> Operator:
    if use.kind == "QUANTIZE" and use.has(0) and (view := use.reading.floats.get(use.inputs[0])):
        use.read, output = [view.source], use.converted(INTEGERS)
        require(view.source.size == output.size, "it changes the number of elements")
        return dequantized.quantizing(view, output)
    source = use.input(0, INTEGERS if use.kind == "QUANTIZE" else LEVELS)
    output = use.converted(INTEGERS) if use.kind == "QUANTIZE" else use.output
    use.gives(source.shape)
    layer = _rescale(use, source, output)
    is_tabulated = source.dtype == output.dtype == np.int8
    return table_of(layer(functions.LEVELS - source.zero_point), output) if is_tabulated else layer


def _curve(use: OperatorUse) -> Operator:
    source, output = use.input(0, LEVELS if use.kind in ("LOGISTIC", "TANH") else BYTES), use.output
    use.gives(source.shape)
    checked_factor(source.scale / output.scale)
    if source.dtype == np.int16:
        require(
            source.scale < 4 and not source.zero_point, "its input's scale or zero point is odd"
        )
        return functions.wide_sigmoid(source.scale, use.kind == "TANH")
    centred, zero = functions.LEVELS - source.zero_point, output.zero_point
    scale, to_scale = np.float32(source.scale), np.float32(output.scale)
    match use.kind:
        case "LOGISTIC" | "TANH":
            levels = functions.sigmoid_levels(centred, source.scale, use.kind == "TANH")
        case "HARD_SWISH":
            require(scale / to_scale < 128, "its output's scale is too fine")
            levels = functions.hard_swish_levels(centred, scale, to_scale, zero)
        case "RSQRT":
            factor = checked_factor(1 / float(np.sqrt(scale) * to_scale))
            levels = functions.inverse_root_levels(centred, factor) + zero
        case _:
            reals = dequantized.function_of(use)(dequantized.reals_of(Dequantized(source)))
            levels = nearest(np.nan_to_num(reals * (1 / to_scale))) + zero
    return table_of(levels.clip(-128, 127), output)


def _rows(use: OperatorUse, source: Tensor, scale: float, zero_point: int) -> None:
    """Checks an operator along the last axis, whose output has a fixed scale."""
    use.gives(source.shape)
    require(source.shape and source.shape[-1] <= _MOST_CLASSES, "it has not 1 to 4,095 classes")
    is_usual = math.isclose(use.output.scale, scale, rel_tol=1e-3)
    problem = f"its output has not the scale 1/{1 / scale:,.0f} and the zero point {zero_point}"
    require(is_usual and use.output.zero_point == zero_point, problem)


def _softmax(use: OperatorUse) -> Operator:
    source = use.input()
    scale = use.options.get("Beta", 0.0) * source.scale
    require(scale > 2**-26, "its beta is too small")
    if source.dtype == np.int16:
        _rows(use, source, 2**-15, 0)
        require(scale < 1, "its beta is too large")
        return functions.wide_softmax(scale)
    low, _ = range_of(use.converted(LEVELS).dtype)
    _rows(use, source, -0.5 / low, low)
    return integer.Softmax(functions.exponentials(scale))


def _log_softmax(use: OperatorUse) -> Operator:
    _rows(use, source := use.input(0, BYTES), 1 / 16, 127)
    require(source.scale > 2**-26, f"its input has the scale {source.scale:g}")
    return functions.log_softmax(source.scale)


def _normalise(use: OperatorUse) -> Operator:
    _rows(use, use.input(0, BYTES), 1 / 128, 0)
    return integer.UnitLength()


READERS: dict[str, Reader] = {
    kind: reader
    for reader, kinds in (
        (products.read_convolution, "CONV_2D DEPTHWISE_CONV_2D"),
        (products.read_dense, "FULLY_CONNECTED"),
        (products.read_transposed_convolution, "TRANSPOSE_CONV"),
        (products.read_matrix_product, "BATCH_MATMUL"),
        (_pool, "AVERAGE_POOL_2D MAX_POOL_2D"),
        (_reduce, "MEAN SUM REDUCE_MAX REDUCE_MIN ARG_MAX ARG_MIN"),
        (_arithmetic, "ADD SUB MUL MINIMUM MAXIMUM SQUARED_DIFFERENCE PRELU"),
        (_piecewise_linear, "QUANTIZE RELU RELU6 RELU_N1_TO_1 LEAKY_RELU ABS"),
        (_curve, "LOGISTIC TANH HARD_SWISH RSQRT ELU EXP GELU LOG SQRT"),
        (_softmax, "SOFTMAX"),
        (_log_softmax, "LOG_SOFTMAX"),
        (_normalise, "L2_NORMALIZATION"),
        (dequantized.read_dequantize, "DEQUANTIZE"),
        (moves.read_reshape, "RESHAPE SQUEEZE EXPAND_DIMS"),
        (moves.read_fill, "FILL ZEROS_LIKE"),
        (moves.read_pad, "PAD PADV2"),
        (moves.read_mirror_pad, "MIRROR_PAD"),
        (moves.read_gather, "GATHER EMBEDDING_LOOKUP"),
        (moves.read_concatenation, "CONCATENATION PACK"),
        (moves.read_split, "SPLIT SPLIT_V UNPACK"),
        (moves.read_transpose, "TRANSPOSE"),
        (moves.read_reverse, "REVERSE_V2"),
        (moves.read_broadcast, "BROADCAST_TO"),
        (moves.read_tile, "TILE"),
        (moves.read_slice, "SLICE STRIDED_SLICE"),
        (moves.read_depth_to_space, "DEPTH_TO_SPACE SPACE_TO_DEPTH"),
        (moves.read_nearest, "RESIZE_NEAREST_NEIGHBOR"),
        (moves.read_bilinear, "RESIZE_BILINEAR"),
        (moves.read_space_to_batch, "SPACE_TO_BATCH_ND"),
        (moves.read_batch_to_space, "BATCH_TO_SPACE_ND"),
        (state.read_handle, "VAR_HANDLE"),
        (state.read_call_once, "CALL_ONCE"),
        (state.read_variable, "READ_VARIABLE"),
        (state.read_assignment, "ASSIGN_VARIABLE"),
        (state.read_lstm, "UNIDIRECTIONAL_SEQUENCE_LSTM"),
        (state.read_svdf, "SVDF"),
    )
    for kind in kinds.split()
}
