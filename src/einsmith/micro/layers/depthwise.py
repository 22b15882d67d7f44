"""Runs a depthwise convolution a few channels at a time, from a padded copy of a band of rows."""

import numpy as np

from einsmith.integers import ceil_div, round_up
from einsmith.ir.dtypes import Array
from einsmith.micro.chips import Chip
from einsmith.micro.layers import dsp
from einsmith.micro.layers.kernels import LayerKernel
from einsmith.micro.layers.sums import channel_constants, epilogue_of, padded_to
from einsmith.micro.program.placement import WORD
from einsmith.models.graph.integer import Int8Convolution

PLANE_PIXELS = 384
_MOST_TAPS = 64  # In assembly, a window's code is unrolled.
_HALVES = 8  # A Helium vector has this many lanes of 16 bits.


def _microkernel(layer: Int8Convolution, chip: Chip) -> tuple[str, int, dict[str, Array]]:
    """Returns its template, the channels that it takes at once, and tables with a row for each."""
    y, x, taps = layer.y, layer.x, layer.weights.reshape(layer.filters, -1)
    reach = (y.span(1) - 1) * x.span(x.outputs) + x.span(1) - 1
    if chip.kernels == "helium" and taps.shape[1] <= _MOST_TAPS:
        weights = padded_to(_HALVES, taps, 0).reshape(-1, _HALVES, taps.shape[1]).swapaxes(1, 2)
        channels = padded_to(_HALVES, channel_constants(layer) * (1, 1, -1), 0)
        by_parity = channels.reshape(-1, _HALVES // 2, 2, 3).transpose(0, 2, 3, 1)
        tables: dict[str, Array] = {
            "weights": weights.astype(np.int8),
            "channels": by_parity.astype(np.int32),
        }
        return "filter_vectors", _HALVES, tables
    is_near = taps.shape[1] <= _MOST_TAPS and dsp.LANES * reach <= dsp.FARTHEST_OFFSET
    if chip.kernels == "dsp" and is_near:
        return "filter_plane", dsp.LANES, {"stream": dsp.plane_stream(layer)}
    # Its plane holds unsigned bytes, which some cores load faster.
    channels = channel_constants(layer, input_offset=128).astype(np.int32)
    return "filter_channel", 1, {"weights": taps.astype(np.int8), "channels": channels}


def depthwise_kernel(layer: Int8Convolution, chip: Chip, plane_pixels: int) -> LayerKernel:
    """Returns the kernel whose plane has up to so many pixels, or else one window's rows."""
    y, x = layer.y, layer.x
    width = x.span(x.outputs)
    most_rows = max(1, (plane_pixels // width - y.span(1)) // y.stride + 1)
    band = ceil_div(y.outputs, ceil_div(y.outputs, most_rows))
    lead = None
    if layer.filters == layer.channels:  # An output then lands only on its own channel.
        ends = np.arange(band, y.outputs, band)
        pixels = ends * x.outputs - np.maximum(ends * y.stride - y.padding, 0) * x.extent
        lead = round_up(int(pixels.max(initial=0)), WORD) * layer.channels
    template, lanes, tables = _microkernel(layer, chip)
    places = [a * y.dilation * width + b * x.dilation for a, b in np.ndindex(y.taps, x.taps)]
    facts = {"microkernel": template, "lanes": lanes, "epilogue": epilogue_of(layer)}
    facts |= {"band": band, "width": width, "places": places}
    facts |= {"group_sizes": {name: table[0].size for name, table in tables.items()}}
    return LayerKernel(
        "depthwise", facts, tables, ceil_div(y.span(band) * width * lanes, WORD), lead
    )
