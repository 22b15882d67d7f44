"""Runs a convolution as a matrix product, whose microkernel takes a few pixels by four filters."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from einsmith.integers import ceil_div, round_up
from einsmith.ir.dtypes import Array
from einsmith.micro.chips import Chip
from einsmith.micro.layers import dsp
from einsmith.micro.layers.kernels import LayerKernel, lead_of
from einsmith.micro.layers.sums import channel_constants, epilogue_of, padded_to, unrolled
from einsmith.micro.program.placement import WORD
from einsmith.models.graph.integer import Int8Convolution

_ROWS = 4  # A block has this many filters.
_VECTOR = 16  # This is in bytes.
_LONGEST_UNSIGNED = 1 << 15  # A longer sum could overflow with unsigned weights.


class FilterBlocks(NamedTuple):
    """A run of equal blocks, which is one call of a microkernel."""

    rows: int
    blocks: int
    starts: dict[str, int]  # This is where it starts in each table.
    first: int  # This is where it starts in an output pixel.


def _window_step(layer: Int8Convolution) -> int | None:
    """Returns the distance between windows, if they are evenly spaced runs of the input."""
    y, x = layer.y, layer.x
    taps = np.add.outer(np.arange(y.taps) * y.dilation * x.extent, np.arange(x.taps) * x.dilation)
    if y.is_padded or x.is_padded or layer.groups > 1 or taps.max() >= taps.size:
        return None
    rows = np.arange(y.outputs) * y.stride * x.extent
    steps = np.unique(np.diff(np.add.outer(rows, np.arange(x.outputs) * x.stride).ravel()))
    return int(steps.sum()) * layer.channels if len(steps) < 2 else None


def _tables(weights: Array, channels: Array, depth: int) -> list[dict[str, Array]]:
    """Lays out each block: `depth` weights of each filter in turn, and constants by their kind."""
    runs = padded_to(depth, weights, 1).reshape(len(weights), -1, depth)
    return [
        {
            "weights": runs[at : at + _ROWS].swapaxes(0, 1).ravel(),
            "channels": padded_to(_ROWS, channels[at : at + _ROWS], 0).T.ravel().astype(np.int32),
        }
        for at in range(0, len(weights), _ROWS)
    ]


def _blocks(
    layer: Int8Convolution, chip: Chip, live: Array
) -> tuple[dict[str, Any], list[dict[str, Array]]]:
    """Returns what the chip's microkernel must know, and the tables of each block."""
    weights, channels = (
        layer.weights.reshape(layer.filters, -1)[live],
        channel_constants(layer)[live],
    )
    length, is_scattered = weights.shape[1], len(live) < layer.filters
    if chip.kernels == "dsp" and length >= dsp.LANES and layer.groups == 1:
        facts: dict[str, Any] = {"template": "multiply_rows", "unrolled": unrolled(length // 4, 8)}
        return facts, [{"stream": x} for x in dsp.block_streams(layer)]
    if chip.kernels == "helium":
        facts = {"template": "multiply_vectors", "unrolled": unrolled(length // _VECTOR + 1, 9)}
        channels[:, 2] = -channels[:, 2] & 0xFF  # Helium shifts left, by a signed byte.
    else:
        is_unsigned = not chip.loads_signed_bytes and length < _LONGEST_UNSIGNED
        facts = {"template": "multiply_block", "is_unsigned": is_unsigned}
    channels[:, 2] |= live * is_scattered << 8
    stored = (weights + 128).astype(np.uint8) if facts.get("is_unsigned") else weights.astype("i1")
    tables = _tables(stored, channels, _VECTOR if chip.kernels == "helium" else 1)
    return facts | {"is_scattered": is_scattered}, tables


def _live_filters(layer: Int8Convolution, chip: Chip) -> Array:
    """Returns the filters to compute. Constant ones are left out if that saves flash."""
    is_live = layer.weights.any(axis=(1, 2, 3))
    pays = np.mean(~is_live) * layer.weights[0].size > 1 and is_live.any()
    can_skip = chip.kernels != "dsp" and layer.groups == 1
    return np.flatnonzero(is_live | (not (pays and can_skip)))


def _group(layer: Int8Convolution, at: int) -> Int8Convolution:
    share = slice(at * layer.filters // layer.groups, (at + 1) * layer.filters // layer.groups)
    factor = layer.requantize.factor
    requantize = layer.requantize._replace(factor=type(factor)(*(x[share] for x in factor)))
    return replace(
        layer, weights=layer.weights[share], bias=layer.bias[share], requantize=requantize
    )


def blocked_kernel(layer: Int8Convolution, chip: Chip, pixels: int) -> LayerKernel:
    """Returns the kernel that takes so many pixels at once, gathering their windows if it must."""
    groups = [_group(layer, at) for at in range(layer.groups)]
    live = _live_filters(groups[0], chip)
    found = [_blocks(x, chip, live) for x in groups]
    microkernel, blocks = found[0]
    tables = {x: np.concatenate([y[x] for _, part in found for y in part]) for x in blocks[0]}
    whole, left = divmod(len(live), _ROWS)
    is_scattered = len(live) < groups[0].filters
    runs = [FilterBlocks(_ROWS, whole, dict.fromkeys(tables, 0), 0)] * (whole > 0)
    if left:
        starts = {x: whole * len(y) for x, y in blocks[0].items()}
        runs.append(FilterBlocks(left, 1, starts, 0 if is_scattered else whole * _ROWS))
    group_sizes = {x: len(y) // layer.groups for x, y in tables.items()}
    if is_scattered:
        tables["constants"] = layer.requantize(layer.bias).astype(np.int8)

    y, x, length, step = layer.y, layer.x, layer.weights[0].size, _window_step(layer)
    pixels = min(pixels, y.outputs * x.outputs)
    is_gathered = step is None
    microkernel |= {"length": length, "epilogue": epilogue_of(layer), "filters": layer.filters}
    microkernel |= {"step": round_up(length, WORD) if step is None else step}
    facts = {"microkernel": microkernel, "runs": runs, "pixels": pixels}
    facts |= {
        "is_gathered": is_gathered,
        "group_sizes": group_sizes,
        "live": len(live) * layer.groups,
    }
    lead = lead_of(y, x, layer.channels, layer.filters, gathered=pixels)
    if not is_gathered or layer.groups > 1:  # A tile's input is still read while it is written.
        lead += round_up(pixels * layer.filters, WORD)
    scratch = pixels * layer.groups * ceil_div(length, WORD) * is_gathered
    return LayerKernel("blocked", facts, tables, scratch, lead)
