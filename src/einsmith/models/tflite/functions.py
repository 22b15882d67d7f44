"""Tabulates TFLite Micro's fixed-point functions, mostly for each of the 256 int8 values.

The methods and the order of their roundings are those of TensorFlow Lite's reference kernels and
of gemmlowp. Where they compute a scale in single precision, so does this file.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph.integer import (
    LogSoftmax,
    QuantizedMultiplier,
    Sigmoid,
    WideSoftmax,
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


def log_softmax(scale: float) -> LogSoftmax:
    factor = factor_of(min(scale * 2**26, _ONE))
    return LogSoftmax(exponentials(scale), factor, _radius(5, factor), 4)


def wide_sigmoid(scale: float, is_tanh: bool) -> Sigmoid:
    """Returns the function for an int16 input, with a multiplier of 15 bits."""
    power = math.log2(scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in (0, is_tanh):
        return Sigmoid(is_tanh, 3 << round(power))
    shift = next((x for x in range(31) if scale * 12_288 * 2**x > 32_767 / 2), 31)
    return Sigmoid(is_tanh, int(scale * 12_288 * 2**shift), shift)


def _interpolated(function: Callable[[Array], Array], span: float, zero_point: int) -> Array:
    """Returns 513 samples, each moved by half the error midway to the next, in single precision."""
    first, last = (
        np.float32(span)
        / np.float32(65_535)
        * (np.array([-32_768, 32_767], np.float32) - zero_point)
    )
    step, unit = (last - first) / np.float32(512), np.float32(2) / np.float32(65_535)
    gain = np.float32(65_536) / (unit * np.float32(32_767) - unit * np.float32(-32_768))
    places = first + np.arange(513, dtype=np.float32) * step
    samples, middles = function(places) * gain, function(places[:-1] + step / 2) * gain
    rounded = nearest(samples)
    errors = nearest((samples[1:] + rounded[:-1].astype(np.float32)) / 2) - nearest(middles)
    return np.asarray((rounded - np.append(nearest(errors / 2), 0)).clip(-32_768, 32_767))


def wide_softmax(scale: float) -> WideSoftmax:
    powers = _interpolated(in_float32(np.exp), 10, 32_767)
    reciprocals = _interpolated(lambda x: 1 / (1 + x), 1, -32_768)
    return WideSoftmax(factor_of(scale / (10 / 65_535)), powers, reciprocals)


def in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Rounds a function correctly, as C's library nearly always does and NumPy's does not."""
    return lambda x: function(x.astype(float)).astype(np.float32)


def inverse_root_levels(centred: Array, factor: QuantizedMultiplier) -> Array:
    """Tabulates 1 / sqrt(x) by five Newton steps. Where x is not positive, it is the greatest."""
    values = np.maximum(centred, 2)
    pairs = (29 - np.frexp(values)[1].astype(np.int64)) // 2
    half, root = values << 2 * pairs - 2, np.full_like(values, 1 << 28)
    for _ in range(5):
        cube = np.minimum(high_product(high_product(root, root), root) << 6, _ONE)
        root = high_product(3 << 27, root) - high_product(half, cube) << 3
    fine = QuantizedMultiplier(high_product(root, _fraction(0.5**0.5)), 9 + pairs).times(1)
    fine = np.where(centred == 1, 1 << 20, fine)
    return np.where(centred > 0, factor._replace(exponent=factor.exponent - 20).times(fine), 255)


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
