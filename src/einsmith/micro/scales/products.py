"""Quantises sums of products, with scales at which no input can overflow them."""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.arithmetic import (
    ROOM,
    WIDE_ROOM,
    FixedPoint,
    Precision,
    at_least,
    multiply,
    split,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Immediate,
    Indices,
    Linear,
    ScalarExpr,
    bits_for,
    points_in,
    position_in,
)
from einsmith.micro.scales.constants import AffineChain, Constants, known
from einsmith.micro.scales.rounding import Moments

_MAX_FACTOR = 127
# A 32-bit sum serves while the typical weight keeps this many levels.
_LEAST_LEVELS = {8: 8, 16: 96}
# Scales for each channel pay when one scale would multiply the mean squared error by this.
_PER_CHANNEL_GAIN = {8: 1.5, 16: 64.0, 32: 64.0}
# A channel's largest weight comes to so many levels. Above this error, outliers are looked for.
_USUAL_LEVELS = {8: 127, 16: 2000}
_TOLERATED_ERROR = {8: 0.02, 16: 0.002}


class _ChannelScales(NamedTuple):
    """A channel's weights have the scale `base * factor`; its sum is multiplied by the factor."""

    base: float
    factors: Array


def _choose_scales(
    weights: Array, starts: Array, reach: int, bits: int, unit: float | None, room: int
) -> _ChannelScales:
    """Chooses scales for weights of (channels, terms), which multiply integers up to `reach`."""
    worst = abs(weights).sum(axis=1) * reach + abs(starts)
    rounding = min(weights.shape[1] * reach / 2, room / 2)
    finest = np.maximum(abs(weights).max(axis=1) / (2 ** (bits - 1) - 1), worst / (room - rounding))
    coarsest = float(finest.max()) or 1.0
    used = finest[finest > 0]
    is_per_channel = used.size and np.mean((coarsest / used) ** 2) > _PER_CHANNEL_GAIN[bits]
    spare = min(_MAX_FACTOR, int((room - rounding) * coarsest / (worst.max() or coarsest)))
    if not is_per_channel and (bits > 8 or not unit or at_least(coarsest, unit) < 1.1 * coarsest):
        spare = 1
    base = at_least(coarsest / max(1, spare), unit)
    wanted = np.maximum(finest, base) if is_per_channel else np.full(len(finest), coarsest)
    return _ChannelScales(base, np.ceil(wanted / base - 1e-9))


def _typical_level(weights: Array, scales: _ChannelScales) -> float:
    """Returns the RMS integer weight of the median channel, among those that have weights."""
    counts = np.count_nonzero(weights, axis=1)
    sizes = np.sqrt((weights**2).sum(axis=1) / np.maximum(counts, 1))
    levels = sizes / scales.base / scales.factors
    return float(np.median(levels[counts > 0])) if counts.any() else math.inf


class QuantizedLayer(NamedTuple):
    """A layer on integers."""

    integer: ScalarExpr
    scale: float
    errors: Array  # They are its weights', in real units.
    offsets: Array  # This error is left in each channel's mean.


class LinearLayer(NamedTuple):
    """The sum `sum(data * weights) + bias`, where each channel has its own weights and bias."""

    dot: Dot
    data: ScalarExpr
    source: FlatArray
    address: Linear  # This is a weight's address.
    channels: Indices
    weights: Array  # The shape is (channels, terms).
    bias: Array

    def parts(self, bits: int, moments: Moments | None) -> list["LinearLayer"]:
        """Splits off the few terms, if any, whose weights are far larger than the rest."""
        if not moments or bits > 16 or self.dot.over[1:] or self.dot.guards:
            return [self]
        outlying = moments.outlying(self.weights, _USUAL_LEVELS[bits], _TOLERATED_ERROR[bits])
        if outlying is None:
            return [self]
        large = self.weights * outlying
        centring = -large @ moments.mean
        rest = self._replace(weights=self.weights - large, bias=self.bias - centring)
        return [rest, self._replace(weights=large, bias=centring)]

    def on(
        self,
        x: FixedPoint,
        bits: int,
        is_wide: bool,
        moments: Moments | None,
        unit: float | None,
        constants: Constants,
    ) -> QuantizedLayer:
        """Quantises the layer on data `x`. Sums have 32 bits if they can, unless `is_wide`."""
        dot, name, weights = self.dot, self.source.name, self.weights
        # With no padding, a zero point only changes the bias.
        operand, offset = (x.integer, 0) if dot.guards else split(x.integer)
        if bits_for(operand.bounds) > 16:
            operand, offset = x.integer, 0
        reach, starts = max(1, operand.magnitude + abs(offset)), self.bias / x.scale
        scales, wide = (
            _choose_scales(weights, starts, reach, bits, unit and unit / x.scale, room)
            for room in (ROOM, WIDE_ROOM // 2)
        )
        if is_wide or _typical_level(weights, scales) < min(
            _LEAST_LEVELS[bits], _typical_level(weights, wide) / 4
        ):
            scales = wide
        steps = scales.base * scales.factors
        levels, starts = weights / steps[:, None], starts / steps
        rounded, has_start = np.rint(levels), bool(is_wide or offset or starts.any())
        if moments:
            rounded = moments.rounded(levels, 2 ** (bits - 1) - 1, has_start)
            starts += has_start * (levels - rounded) @ moments.mean / x.scale
        integers, errors = rounded.astype(np.int64), (rounded - levels) * steps[:, None]
        offsets = (np.rint(starts) - starts) * steps * x.scale
        if moments and not has_start:
            offsets = errors @ moments.mean
        starts = np.rint(starts).astype(np.int64) + offset * integers.sum(axis=1)

        ends = [integers * end for end in (0, *operand.bounds)]
        low = int((starts + np.minimum.reduce(ends).sum(axis=1)).min())
        high = int((starts + np.maximum.reduce(ends).sum(axis=1)).max())
        table = ArrayLoad(constants.table(f"{name}_weights", integers, bits), self.address)
        channel = position_in(self.channels)
        start = constants.load(f"{name}_bias", starts, channel)
        total = Dot(dot.over, operand, table, dot.guards, start, (low, high), dot.axes)
        factor = constants.load(f"{name}_factor", scales.factors, channel)
        return QuantizedLayer(multiply(total, factor), x.scale * scales.base, errors, offsets)

    def with_shifts(
        self, x: FixedPoint, peak: float, unit: float | None, constants: Constants
    ) -> FixedPoint:
        """Quantises with a shift for each weight, which suits features and outputs in any units."""
        name, terms = self.source.name, 2 * self.weights.shape[1]
        largest = float(abs(self.bias).max()) / x.scale / max(1, x.integer.magnitude)
        terms *= math.ceil(max(1, largest / (float(abs(self.weights).max()) or 1) / terms * 2))
        wish = unit and unit / x.scale
        term, scale = constants.times(x.integer, name, self.weights, self.address, wish, terms)
        scale *= x.scale
        start = constants.load(f"{name}_bias", self.bias / scale, position_in(self.channels))
        total = Dot(self.dot.over, term, Immediate(1), self.dot.guards, start)
        return FixedPoint(total, scale, peak)


def noise_of(
    parts: Sequence[QuantizedLayer], moments: Moments | None, squared_gains: Array
) -> float:
    """Returns the error that the rounded weights of a layer's parts bring to the model's result."""
    if not moments:
        return 0.0
    errors, offsets = np.sum([x.errors for x in parts], 0), np.sum([x.offsets for x in parts], 0)
    return math.sqrt(squared_gains @ (moments.noise(errors) + offsets**2))


def joined(
    parts: Sequence[QuantizedLayer], peak: float, unit: float | None, precision: Precision
) -> FixedPoint:
    if len(parts) == 1:
        return FixedPoint(parts[0].integer, parts[0].scale, peak)
    rest, outliers = (FixedPoint(x.integer, x.scale, x.integer.magnitude * x.scale) for x in parts)
    return precision.combined("+", rest, outliers, peak or rest.peak, unit)


def layer_in(expression: ScalarExpr, order: Indices, shared: Set[ScalarExpr]) -> LinearLayer | None:
    """Folds the constants that follow a sum with weights, such as a batch norm's, into it."""
    chain = AffineChain.of(expression, shared)
    if not isinstance(dot := chain.core, Dot):
        return None
    data, side = dot.sides
    weights = known(side, order + dot.over)
    if not (weights and weights.variables and set(dot.over) <= set(weights.variables)):
        return None
    channels = tuple([x for x in weights.variables if x not in dot.over])
    if not set(chain.variables) <= set(channels):
        return None
    folded = chain.folded(weights.values.reshape(points_in(channels), -1), channels)
    return folded and LinearLayer(dot, data, weights.source, weights.address, channels, *folded)


def sum_of_products(
    dot: Dot, a: FixedPoint, b: FixedPoint, peak: float, precision: Precision
) -> FixedPoint:
    """Quantises a sum with no weights. Both sides give up bits for a 32-bit sum if they can."""
    spare = (precision.room // points_in(dot.over)).bit_length() - 1
    bits = min(precision.word, spare // 2 + 1)
    bits = bits if bits >= precision.bits or precision.is_wide else 16
    left = precision.narrowed(a, bits)
    right = left if b.integer is a.integer else precision.narrowed(b, bits)
    coarsening = left.scale / a.scale if right is left else right.scale / b.scale
    scale = left.scale * b.scale * coarsening
    return FixedPoint(Dot(dot.over, left.integer, right.integer, dot.guards), scale, peak)
