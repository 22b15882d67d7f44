"""Lowers TFLite's convolutions and matrix products."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor, integer
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import CopyBlock, Int8Convolution, Requantize, WindowAxis
from einsmith.models.tflite.uses import OperatorUse, require, shaped

_INT32 = 2  # This is the schema's code for the type.
_MOST_PHASES = 256


def dense(rows: int, weights: Array, bias: Array, source: Tensor, *rest: Any) -> Int8Convolution:
    """Returns a dense layer, which is a convolution over a column of pixels."""
    y, x = WindowAxis(rows, rows), WindowAxis(1, 1)
    return Int8Convolution(y, x, 1, weights[:, None, None], bias, source.zero_point, *rest)


def bias_of(use: OperatorUse, at: int, source: Tensor, filters: int) -> Array:
    types = ("INT32",) if source.dtype == np.int8 else ("INT64", "INT32", "INT16")
    bias = use.constant(at, *types).ravel() if use.has(at) else np.zeros(filters, np.int64)
    require(len(bias) == filters, "it has not one bias for each channel")
    require((abs(bias.astype(float)) < 2**47).all(), "its bias passes 2^47")
    return bias


def _requantize(use: OperatorUse, source: Tensor, filters: int) -> Requantize:
    scales = use.stored(1).scales
    require(len(scales) in (1, filters), "its weights have not one scale for each channel")
    require((scales >= 0).all(), "its weights have a negative scale")
    require(source.dtype == np.int8 or not source.zero_point, "its int16 input has a zero point")
    products = source.scale * scales.astype(float)
    return use.requantize(np.broadcast_to(products / use.output.scale, filters))


def _has_wide_sums(use: OperatorUse, source: Tensor, requantize: Requantize) -> bool:
    is_narrow = use.options.get("QuantizedBiasType") == _INT32
    is_narrow = use.stored(2).type == "INT32" if use.has(2) else is_narrow
    is_wide = source.dtype != np.int8 and (use.kind == "TRANSPOSE_CONV" or not is_narrow)
    require(not is_wide or np.all(requantize.factor.exponent < 8), "its output's scale is too fine")
    return is_wide


def _weights(use: OperatorUse, rank: int) -> Array:
    weights, zero_points = use.constant(1, "INT8", "INT4"), use.stored(1).zero_points
    require(weights.ndim == rank, f"its weights are {weights.shape}")
    if len(zero_points) == 1 and (rank == 2 or use.inputs[1] in use.reading.unsigned):
        require(-128 <= zero_points[0] <= 127, f"its weights have the zero point {zero_points[0]}")
        return np.asarray(weights - zero_points[0])
    require(not zero_points.any(), "its weights have a zero point, which TFLite Micro would ignore")
    return weights


def read_dense(use: OperatorUse) -> Operator:
    source, weights = use.input(), _weights(use, 2)
    rows, rest = divmod(source.size, weights.shape[1])
    fits = not rest and use.output.size == rows * len(weights)
    require(fits, f"weights of {weights.shape} do not fit its input and output")
    require(not use.options.get("WeightsFormat"), "its weights are shuffled")
    bias, requantize = bias_of(use, 2, source, len(weights)), _requantize(use, source, len(weights))
    return dense(rows, weights, bias, source, requantize, _has_wide_sums(use, source, requantize))


def _with_padding_folded(use: OperatorUse, *axes: WindowAxis) -> Sequence[WindowAxis]:
    """Has a convolution read past a PAD of its height and width, as PyTorch's models often have."""
    if not (found := use.reading.padded.get(use.read[0])):
        return axes
    source, widths = found
    if (
        len(widths) != 4
        or widths[::3].any()
        or use.read[0].shape != (*(widths.sum(axis=1) + source.shape),)
    ):
        return axes
    folded = [
        axis._replace(extent=extent, padding=axis.padding + int(before))
        for axis, extent, before in zip(axes, source.shape[1:3], widths[1:3, 0], strict=True)
    ]
    if not all(
        x.padding < x.span(1) and (x.outputs - 1) * x.stride - x.padding < x.extent for x in folded
    ):
        return axes  # Some window would meet only padding.
    use.read = [source]
    return folded


def read_convolution(use: OperatorUse) -> Operator:
    source, weights = use.images(), _weights(use, 4)
    weights = weights.swapaxes(0, 3) if use.kind == "DEPTHWISE_CONV_2D" else weights
    groups, rest = divmod(source.shape[3], weights.shape[3])
    require(not (rest or len(weights) % groups), f"weights of {use.stored(1).shape} do not fit")
    y, x = use.window(source.shape, weights.shape[1:3])
    use.gives((source.shape[0], y.outputs, x.outputs, len(weights)))
    bias, requantize = bias_of(use, 2, source, len(weights)), _requantize(use, source, len(weights))
    is_wide = _has_wide_sums(use, source, requantize)
    y, x = _with_padding_folded(use, y, x)
    return Int8Convolution(y, x, groups, weights, bias, source.zero_point, requantize, is_wide)


def _phase(forward: WindowAxis, first: int) -> tuple[WindowAxis, Array]:
    """Returns the window and the taps that give every `stride`th output from the first.

    A tap that the filter lacks is given as one past its last.
    """
    ahead, tap = divmod(first + forward.padding, forward.stride)
    count = max(ahead + 1, ceil_div(forward.taps - tap, forward.stride))
    taps = np.minimum(tap + forward.stride * np.arange(count)[::-1], forward.taps)
    outputs = ceil_div(forward.extent - first, forward.stride)
    return WindowAxis(forward.outputs, outputs, count, padding=count - 1 - ahead), taps


def read_transposed_convolution(use: OperatorUse) -> Operator:
    """Gives each phase of the strides a plain convolution, and interleaves their outputs."""
    source, weights, shape = use.images(2), _weights(use, 4), use.output.shape
    require(len(shape) == 4 and weights.shape[3] == source.shape[3], "its weights do not fit")
    y, x = use.window(shape, weights.shape[1:3])
    fits = source.shape[:3] == (shape[0], y.outputs, x.outputs) and shape[3] == len(weights)
    require(fits, f"its output is {shape}, which does not follow from {source.shape}")
    require(y.stride * x.stride <= _MOST_PHASES, "its strides cover over 256 pixels")
    bias, requantize = bias_of(use, 3, source, len(weights)), _requantize(use, source, len(weights))
    numbers = bias, source.zero_point, requantize, _has_wide_sums(use, source, requantize)
    padded, steps = np.pad(weights, [(0, 0), (0, 1), (0, 1), (0, 0)]), integer.steps_of(shape)
    use.read, blocks = [], []
    for row, column in product(*(range(min(a.stride, a.extent)) for a in (y, x))):
        (down, rows), (across, columns) = _phase(y, row), _phase(x, column)
        layer = Int8Convolution(down, across, 1, padded[:, rows][:, :, columns], *numbers)
        part = shaped(use.output, (shape[0], down.outputs, across.outputs, shape[3]))
        use.read.append(use.add(layer, [source], part))
        start = row * steps[1] + column * steps[2]
        strides = steps[0], steps[1] * y.stride, steps[2] * x.stride, 1
        blocks.append(CopyBlock(part.shape, 0, integer.steps_of(part.shape), start, strides))
    return integer.Rearrange(tuple(blocks))


def read_matrix_product(use: OperatorUse) -> Operator:
    a = use.input(0)
    b = use.input(1, (a.dtype.name.upper(),))
    flips = bool(use.options.get("AdjX")), bool(use.options.get("AdjY"))
    require(min(len(a.shape), len(b.shape)) > 1, "its inputs are not matrices")
    rows, depth = a.shape[-2:][:: -1 if flips[0] else 1]
    inner, columns = b.shape[-2:][:: -1 if flips[1] else 1]
    pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    fits = depth == inner and all(x == y or 1 in (x, y) for x, y in pairs)
    require(fits, f"{a.shape} does not fit {b.shape}")
    use.gives((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns))
    real, is_wide = a.scale * b.scale / use.output.scale, a.dtype != np.int8
    require(real < 128 or not is_wide, "its output's scale is too fine")
    if b.values is None or b.size > depth * columns or flips[0] or is_wide:
        return integer.MatrixProduct(flips, use.requantize(real), is_wide)
    use.read, matrix = [a], b.values.reshape(b.shape[-2:]).astype(np.int64) - b.zero_point
    weights, requantize = matrix if flips[1] else matrix.T, use.requantize(np.full(columns, real))
    return dense(a.size // depth, weights, np.zeros(columns, np.int64), a, requantize)
