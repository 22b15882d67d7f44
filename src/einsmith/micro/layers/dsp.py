"""Feeds the kernels that use a Cortex-M4's DSP instructions.

Each reads one stream of words, in the order of use: weights, and then for each channel what turns
its sum into a level.
"""

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.layers.kernels import LayerKernel, lead_of
from einsmith.micro.layers.sums import channel_constants, epilogue_of, padded_to, unrolled
from einsmith.models.graph.integer import Int8Convolution

LANES = 4  # A word has this many bytes, and this many sums fit in registers beside their operands.
FARTHEST_OFFSET = 4095  # A load or a store reaches this far.
_LAST = 1 << 31  # It marks the shift of the channel that ends a stream.
_CONSTANT = 1 << 8  # It marks the output of a filter that has no weights.


def _words(values: Array, element: str) -> Array:
    return np.ascontiguousarray(values, element).view("<u4").astype(np.int64)


def _channel_words(layer: Int8Convolution, last: int) -> Array:
    """Returns, for each channel, twice its bias, its multiplier and its shift."""
    words = channel_constants(layer) * (2, 1, 1)
    words[:, 2] += _LAST * (np.arange(layer.filters) == last)
    return np.asarray(words)


def _weight_words(layer: Int8Convolution) -> Array:
    return _words(padded_to(LANES, layer.weights.reshape(layer.filters, -1), 1), "i1")


def block_streams(layer: Int8Convolution) -> list[Array]:
    """Returns the stream for each four filters, which share each word of one pixel's window."""
    weights = _weight_words(layer)
    channels = _channel_words(layer, layer.filters - layer.filters % LANES - 1)
    blocks = (slice(at, at + LANES) for at in range(0, layer.filters, LANES))
    return [np.append(weights[at].T, channels[at]).astype(np.uint32) for at in blocks]


def plane_stream(layer: Int8Convolution) -> Array:
    """Returns a row of words for each four channels of a depthwise layer."""
    taps = padded_to(LANES, layer.weights.reshape(layer.filters, -1), 0)
    paired = taps.shape[1] // 2 * 2
    pairs = _words(taps[:, :paired], "<i2").reshape(len(taps) // LANES, LANES, -1).swapaxes(1, 2)
    odd = _words(taps[:, paired:].reshape(len(pairs), -1), "<i2")
    channels = padded_to(LANES, _channel_words(layer, -1), 0)
    offsets = (2 * layer.requantize.zero_point + 1) << channels[:, 2] >> 1
    channels = np.column_stack([channels, offsets])
    return np.hstack([x.reshape(len(odd), -1) for x in (pairs, odd, channels)]).astype(np.uint32)


def tiled_kernel(layer: Int8Convolution) -> LayerKernel:
    """Returns the kernel in which four pixels, widened to 16 bits, share each word of weights."""
    weights = _weight_words(layer)
    channels = _channel_words(layer, layer.filters - 1)
    stream, is_constant = np.hstack([weights, channels]), np.asarray(~weights.any(axis=1))
    if skips := bool(is_constant.mean() * stream.shape[1] > 1):  # A word for each filter then pays.
        levels = layer.requantize(layer.bias) & 0xFF | _CONSTANT | channels[:, 2] & _LAST
        stream = np.column_stack([levels * is_constant, stream])
        stream = stream[~is_constant[:, None] | (np.arange(stream.shape[1]) == 0)]
    words, is_ragged = weights.shape[1], layer.channels % LANES > 0
    facts = {"epilogue": epilogue_of(layer), "words": words, "is_ragged": is_ragged, "skips": skips}
    facts |= {"unrolled": unrolled(words, 16), "tail_unrolled": unrolled(words, 4)}
    facts |= {"live": layer.filters - int(is_constant.sum()) * skips}
    lead = lead_of(layer.y, layer.x, layer.channels, layer.filters, gathered=LANES)
    scratch = words * (2 * LANES + is_ragged)
    return LayerKernel("tiled", facts, {"stream": stream.astype(np.uint32)}, scratch, lead)
