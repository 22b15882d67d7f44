"""Chooses and feeds the kernels that use a Cortex-M4's DSP instructions.

Each reads one stream of words, in the order of use: weights, and then for each channel what turns
its sum into a level. The input's zero point is folded into the biases, so padding holds it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div, round_up
from einsmith.ir.dtypes import Array
from einsmith.micro.layers.kernels import LayerKernel, lead_of
from einsmith.micro.program.placement import WORD
from einsmith.models.graph.integer import Int8Convolution, QuantizedMultiplier

LANES = 4  # A word has this many bytes, and this many sums fit in registers beside their operands.
_LONGEST_SHIFT = 22  # Beyond it, the shifted zero point leaves 32 bits.
_FARTHEST_OFFSET = 4095  # A load or a store reaches this far.
_LAST = 1 << 31  # It marks the shift of the channel that ends a stream.
_CONSTANT = 1 << 8  # It marks the output of a filter that has no weights.
_MOST_TAPS = 64  # A depthwise window's code is unrolled.
_PLANE_WORDS = 384


class DspEpilogue(NamedTuple):
    """The constants of the code that requantises sums."""

    zero_point: int
    low: int
    high: int
    rounds_negatives: bool  # After a ReLU, it cannot matter how they round.


class Unrolled(NamedTuple):
    """The words of a sum after its first: `trips` of `length`, and then the `rest`."""

    trips: int
    length: int
    rest: int


def _unrolled(words: int, most: int) -> Unrolled:
    if words - 1 <= most:
        return Unrolled(0, 0, words - 1)
    length = min(range(most // 2 + 1, most + 1), key=lambda x: x + (words - 1) % x * 2)
    return Unrolled((words - 1) // length, length, (words - 1) % length)


def _sum_bounds(layer: Int8Convolution) -> tuple[Array, Array]:
    ends = [layer.weights * (x - layer.input_zero_point) for x in (-128, 127)]
    least, most = (x(*ends).sum(axis=(1, 2, 3)) + layer.bias for x in (np.minimum, np.maximum))
    return least, most


def _with_constants_folded(layer: Int8Convolution) -> Int8Convolution:
    """Folds the channels that no input can move, whose biases and scales are often extreme."""
    requantize, (least, most) = layer.requantize, _sum_bounds(layer)
    multiplier, exponent = requantize.factor
    cannot_wrap = np.maximum(-least, most) < 1 << 31 - np.maximum(exponent, 0)
    is_constant = cannot_wrap & (requantize(least) == requantize(most))
    quarter = QuantizedMultiplier(
        np.where(is_constant, 1 << 30, multiplier), np.where(is_constant, -1, exponent)
    )
    return replace(
        layer,
        weights=layer.weights * ~is_constant[:, None, None, None],
        bias=np.where(is_constant, 4 * (requantize(least) - requantize.zero_point), layer.bias),
        requantize=requantize._replace(factor=quarter),
    )


def _epilogue(layer: Int8Convolution) -> DspEpilogue:
    _, zero_point, low, high = layer.requantize
    return DspEpilogue(zero_point, low, high, rounds_negatives=low < zero_point)


def _obstacle(layer: Int8Convolution) -> str | None:
    (least, most), shifts = _sum_bounds(layer), -layer.requantize.factor.exponent
    if np.maximum(-least, most).max() >= 1 << 30:
        return "its sums can pass 2^30"
    if shifts.min() < _epilogue(layer).rounds_negatives or shifts.max() > _LONGEST_SHIFT:
        return "its output's scale is unusually far from its products'"
    if layer.groups == 1:
        return None
    if layer.groups != layer.channels:
        return "it has groups of several channels"
    y, x = layer.y, layer.x
    reach = (y.span(1) - 1) * x.span(x.outputs) + x.span(1) - 1
    is_large = y.taps * x.taps > _MOST_TAPS or LANES * reach > _FARTHEST_OFFSET
    return "its window is too large" if is_large else None


def _padded(values: Array, axis: int) -> Array:
    widths = [(0, -x % LANES * (at == axis)) for at, x in enumerate(values.shape)]
    return np.pad(values, widths)


def _words(values: Array, element: str) -> Array:
    return np.ascontiguousarray(values, element).view("<u4").astype(np.int64)


def _channel_words(layer: Int8Convolution, last: int) -> Array:
    """Returns, for each channel, twice its bias, its multiplier and its shift."""
    multiplier, exponent = layer.requantize.factor
    bias = layer.bias - layer.input_zero_point * layer.weights.sum(axis=(1, 2, 3))
    marks = _LAST * (np.arange(layer.filters) == last)
    return np.stack([2 * bias, multiplier, marks - exponent], axis=1)


def _weight_words(layer: Int8Convolution) -> Array:
    return _words(_padded(layer.weights.reshape(layer.filters, -1), 1), "i1")


def _in_blocks(weights: Array, channels: Array) -> Array:
    """Lays out the stream four channels at a time, with their weights interleaved."""
    blocks = (slice(at, at + LANES) for at in range(0, len(channels), LANES))
    return np.concatenate([x.ravel() for at in blocks for x in (weights[at].T, channels[at])])


def _dense(layer: Int8Convolution) -> LayerKernel:
    """Returns the kernel for one pixel, in which four channels share each word of the input."""
    last = layer.filters - layer.filters % LANES - 1
    stream = _in_blocks(_weight_words(layer), _channel_words(layer, last))
    facts = {"epilogue": _epilogue(layer), "length": layer.channels}
    facts |= {"unrolled": _unrolled(layer.channels // LANES, 8)}
    return LayerKernel("dense", facts, {"stream": stream.astype(np.uint32)})


def _tiled(layer: Int8Convolution) -> LayerKernel:
    """Returns the kernel in which four pixels, widened to 16 bits, share each word of weights."""
    weights = _weight_words(layer)
    channels = _channel_words(layer, layer.filters - 1)
    stream, is_constant = np.hstack([weights, channels]), np.asarray(~weights.any(axis=1))
    if skips := bool(is_constant.mean() * stream.shape[1] > 1):  # A word for each filter then pays.
        levels = layer.requantize(layer.bias) & 0xFF | _CONSTANT | channels[:, 2] & _LAST
        stream = np.column_stack([levels * is_constant, stream])
        stream = stream[~is_constant[:, None] | (np.arange(stream.shape[1]) == 0)]
    words, is_ragged = weights.shape[1], layer.channels % LANES > 0
    facts = {"epilogue": _epilogue(layer), "words": words, "is_ragged": is_ragged, "skips": skips}
    facts |= {"unrolled": _unrolled(words, 16), "tail_unrolled": _unrolled(words, 4)}
    lead = lead_of(layer.y, layer.x, layer.channels, layer.filters, gathered=LANES)
    scratch = words * (2 * LANES + is_ragged)
    return LayerKernel("tiled", facts, {"stream": stream.astype(np.uint32)}, scratch, lead)


def _depthwise(layer: Int8Convolution) -> LayerKernel:
    """Returns the kernel that takes four channels at a time, from a padded band of their rows."""
    y, x, epilogue = layer.y, layer.x, _epilogue(layer)
    taps = _padded(layer.weights.reshape(layer.filters, -1), 0)
    paired = taps.shape[1] // 2 * 2
    pairs = _words(taps[:, :paired], "<i2").reshape(len(taps) // LANES, LANES, -1).swapaxes(1, 2)
    odd = _words(taps[:, paired:].reshape(len(pairs), -1), "<i2")
    channels = _padded(_channel_words(layer, -1), 0)
    offsets = (2 * epilogue.zero_point + 1) << channels[:, 2] >> 1
    channels = np.column_stack([channels, offsets])
    stream = np.hstack([part.reshape(len(odd), -1) for part in (pairs, odd, channels)])

    width = x.span(x.outputs)
    most_rows = max(1, (_PLANE_WORDS // width - y.span(1)) // y.stride + 1)
    band = ceil_div(y.outputs, ceil_div(y.outputs, most_rows))
    lead = None
    if layer.filters == layer.channels:  # An output then lands only on its own channel.
        ends = np.arange(band, y.outputs, band)
        pixels = ends * x.outputs - np.maximum(ends * y.stride - y.padding, 0) * x.extent
        lead = round_up(int(pixels.max(initial=0)), WORD) * layer.channels
    places = [a * y.dilation * width + b * x.dilation for a, b in np.ndindex(y.taps, x.taps)]
    facts = {"epilogue": epilogue, "band": band, "width": width, "places": places}
    facts |= {"group_words": stream.shape[1]}
    tables = {"stream": stream.astype(np.uint32)}
    return LayerKernel("depthwise", facts, tables, y.span(band) * width, lead)


def dsp_kernel(layer: Int8Convolution) -> LayerKernel | str:
    """Returns a DSP kernel for the layer, or the reason why there is none."""
    layer = _with_constants_folded(layer)
    if obstacle := _obstacle(layer):
        return obstacle
    if layer.groups > 1:
        return _depthwise(layer)
    y, x = layer.y, layer.x
    is_whole = all(a.taps == a.extent == a.span(a.outputs) and not a.is_padded for a in (y, x))
    if is_whole and layer.weights[0].size >= LANES:
        return _dense(replace(layer, weights=layer.weights.reshape(layer.filters, 1, 1, -1)))
    if (LANES - 1) * layer.filters > _FARTHEST_OFFSET:
        return "it has too many filters"
    return _tiled(layer)
