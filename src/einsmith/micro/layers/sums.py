"""Prepares a convolution for the fast kernels of any chip.

The input's zero point is folded into the biases, so padding holds it. A sum is doubled before it is
rescaled, so that the high word of one product does TFLite's first rounding.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph.integer import Int8Convolution, QuantizedMultiplier

_LONGEST_SHIFT = 22  # Beyond it, the shifted zero point leaves 32 bits.


class LevelEpilogue(NamedTuple):
    """The constants of the code that requantises sums."""

    zero_point: int
    low: int
    high: int
    rounds_negatives: bool  # After a ReLU, or with no shift, it cannot matter how they round.


class Unrolled(NamedTuple):
    """The steps of a sum after its first: `trips` of `length`, and then the `rest`."""

    trips: int
    length: int
    rest: int


def unrolled(steps: int, most: int) -> Unrolled:
    if steps - 1 <= most:
        return Unrolled(0, 0, steps - 1)
    length = min(range(most // 2 + 1, most + 1), key=lambda x: x + (steps - 1) % x * 2)
    return Unrolled((steps - 1) // length, length, (steps - 1) % length)


def _sum_bounds(layer: Int8Convolution) -> tuple[Array, Array]:
    ends = [layer.weights * (x - layer.input_zero_point) for x in (-128, 127)]
    least, most = (x(*ends).sum(axis=(1, 2, 3)) + layer.bias for x in (np.minimum, np.maximum))
    return least, most


def with_constants_folded(layer: Int8Convolution) -> Int8Convolution:
    """Folds the channels that no input can move, whose biases and scales are often extreme."""
    requantize, (least, most) = layer.requantize, _sum_bounds(layer)
    multiplier, exponent = requantize.factor
    cannot_wrap = np.maximum(-least, most) < 1 << 31 - np.maximum(exponent, 0)
    is_constant = cannot_wrap & (requantize(least) == requantize(most))
    shift = int(np.any(~is_constant & (exponent < 0)))  # They shift only if the others do.
    quarter = QuantizedMultiplier(
        np.where(is_constant, 1 << 29 + shift, multiplier), np.where(is_constant, -shift, exponent)
    )
    return replace(
        layer,
        weights=layer.weights * ~is_constant[:, None, None, None],
        bias=np.where(is_constant, 4 * (requantize(least) - requantize.zero_point), layer.bias),
        requantize=requantize._replace(factor=quarter),
    )


def epilogue_of(layer: Int8Convolution) -> LevelEpilogue:
    factor, zero_point, low, high = layer.requantize
    return LevelEpilogue(
        zero_point, low, high, bool(low < zero_point and factor.exponent.min() < 0)
    )


def obstacle_in(layer: Int8Convolution) -> str | None:
    """Returns the reason why no fast kernel can run the layer, if there is one."""
    (least, most), shifts = _sum_bounds(layer), -layer.requantize.factor.exponent
    if np.maximum(-least, most).max() >= 1 << 30:
        return "its sums can pass 2^30"
    if shifts.min() < epilogue_of(layer).rounds_negatives or shifts.max() > _LONGEST_SHIFT:
        return "its output's scale is unusually far from its products'"
    return None


def channel_constants(layer: Int8Convolution, input_offset: int = 0) -> Array:
    """Returns each channel's bias, multiplier and shift, for inputs that gain the offset."""
    multiplier, exponent = layer.requantize.factor
    zero_point = layer.input_zero_point + input_offset
    bias = layer.bias - zero_point * layer.weights.sum(axis=(1, 2, 3))
    return np.stack([bias, multiplier, -exponent], axis=1)


def padded_to(multiple: int, values: Array, axis: int) -> Array:
    widths = [(0, -x % multiple * (at == axis)) for at, x in enumerate(values.shape)]
    return np.pad(values, widths)
