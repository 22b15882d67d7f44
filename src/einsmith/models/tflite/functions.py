"""Tabulates TFLite Micro's fixed-point functions for each of the 256 int8 values.

The methods and the order of their roundings are those of TensorFlow Lite's reference kernels and
of gemmlowp. Where they compute a scale in single precision, so does this file.
"""

import math
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph.integer import (
    QuantizedMultiplier,
    Requantize,
    high_product,
    reciprocal_of_half,
    rounding_shift,
)

LEVELS = np.arange(-128, 128)
_ONE = (1 << 31) - 1


def nearest(x: Any) -> Array:
    """Rounds to integers, with halves away from zero."""
    wide = np.clip(np.asarray(x, float), -(2.0**40), 2.0**40)
    return np.asarray(np.trunc(wide + np.copysign(0.5, wide)), np.int64)


def factor_of(real: Any) -> QuantizedMultiplier:
    fraction, exponent = np.frexp(np.asarray(real, float))
    multiplier = nearest(fraction * 2**31)
    carry = multiplier >> 31 == 1
    is_kept = exponent + carry >= -31
    return QuantizedMultiplier(
        (multiplier >> carry) * is_kept, (exponent.astype(np.int64) + carry) * is_kept
    )


def _fraction(real: float) -> int:
    return round(real * 2**31)


def _exp(x: Array, whole_bits: int) -> Array:
    """Returns exp(x) for x <= 0, by a series about -1/8 and a factor for each higher bit."""
    quarter = 1 << 29 - whole_bits
    rest = (x & quarter - 1) - quarter
    near = (rest << whole_bits) + (1 << 28)
    square = high_product(near, near)
    higher = rounding_shift(high_product(square, square), 2) + high_product(square, near)
    series = near + rounding_shift(high_product(higher, _fraction(1 / 3)) + square, 1)
    result = _fraction(math.exp(-1 / 8)) + high_product(_fraction(math.exp(-1 / 8)), series)
    for bit in range(whole_bits + 2):
        scaled = high_product(result, _fraction(math.exp(-(2**bit) / 4)))
        result = np.where((rest - x) & quarter << bit, scaled, result)
    return np.where(x == 0, _ONE, result)


def _radius(whole_bits: int, factor: QuantizedMultiplier) -> int:
    """Returns the most quantisation steps that the fixed-point argument has room for."""
    return math.floor(((1 << whole_bits) - 1) * 2.0 ** (31 - whole_bits - int(factor.exponent)))


def exponentials(scale: float) -> Array:
    factor, below = factor_of(min(scale * 2**26, _ONE)), np.arange(256)
    is_near = below <= _radius(5, factor)
    return np.asarray(_exp(factor.times(-below * is_near), 5) * is_near)


def sigmoid_levels(centred: Array, scale: float, is_tanh: bool) -> Array:
    factor = factor_of(scale * 2**27)
    radius = _radius(4, factor)
    x = factor.times(centred * (abs(centred) < radius))
    if is_tanh:
        size = np.minimum(4 * (reciprocal_of_half(_exp(-abs(x), 5)) - (1 << 29)), _ONE)
        levels = rounding_shift(np.sign(x) * size, 24)
    else:
        above = np.minimum(2 * reciprocal_of_half(_exp(-abs(x), 4)), _ONE)
        levels = rounding_shift(np.select([x > 0, x < 0], [above, _ONE - above], 1 << 30), 23) - 128
    return np.select([centred <= -radius, centred >= radius], [-128, 127], levels.clip(-128, 127))


def leaky_levels(centred: Array, scale: Any, alpha: float, to_scale: Any, zero_point: int) -> Array:
    above, below = (
        Requantize(factor_of(x / to_scale), zero_point)(centred)
        for x in (scale, scale * np.float32(alpha))
    )
    return np.where(centred >= 0, above, below)


def hard_swish_levels(centred: Array, scale: Any, to_scale: Any, zero_point: int) -> Array:
    """Tabulates a hard swish, in 16 bits throughout."""

    def times(x: Array, factor: QuantizedMultiplier) -> Array:
        return np.asarray(x * min(factor.multiplier + (1 << 15) >> 16, 32767) + (1 << 14) >> 15)

    def doubled(x: Array, count: int) -> Array:
        return np.asarray(np.clip(x << count, -32768, 32767))

    fine, fine_scale = centred << 7, scale / np.float32(128)
    to_gate, to_output = (factor_of(fine_scale / x) for x in (np.float32(3 / 32768), to_scale))
    if to_gate.exponent > 0:
        gate = doubled(times(doubled(fine, to_gate.exponent - 1), to_gate), 1)
    else:
        gate = rounding_shift(times(fine, to_gate), -to_gate.exponent)
    product = (gate + (1 << 15) >> 1) * times(fine, to_output)
    levels = rounding_shift(np.sign(product) * (abs(product) >> 15), -to_output.exponent)
    return np.asarray(np.clip(levels + zero_point, -128, 127))
