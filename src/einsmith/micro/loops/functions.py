"""Non-linear functions on integers: small tables, read with linear interpolation.

Where a table is too coarse, they go through a logarithm or an exponential in base two instead.
"""

import math
from collections.abc import Callable

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.arithmetic import (
    PRECISIONS,
    Fixed,
    Precision,
    at_least,
    clamp,
    multiply,
    negate,
    plus,
    shift,
)
from einsmith.micro.loops.constants import Constants
from einsmith.micro.loops.values import (
    EXP_FRACTION_BITS,
    Apply,
    Expression,
    Lookup,
    Number,
    bits_for,
)

_BETWEEN_ENTRIES = 256
_STEP = 1 / 16  # between entries, which puts the error of a chord near 0.04%
_TANH_REACH = 5.0  # beyond it, tanh is within 0.01% of its limit
_TANH_IS_LINEAR = 1 / 64  # below it, to within 0.01%
_TANH_ONE = 1 << 14
_ERF_REACH = 3.0  # beyond it, erf is within 0.003% of its limit
# Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
_ERF_RATE, _ERF_TERMS = (
    0.3275911,
    (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592),
)
_LOG_REACH = 12.0  # a larger argument has its square root taken first
_DIVISORS = Precision(bits=40, word=43)  # which leaves a quotient its share of 64 bits


class Tables:
    def __init__(self, precision: Precision, constants: Constants) -> None:
        self.precision, self.constants = precision, constants

    def _look_up(
        self, name: str, function: Callable[[Array], Array], x: Fixed, step: float, entries: range
    ) -> Lookup:
        """Entry `n` is the function at `n * step`. Beyond the entries, it is flat."""
        low, high = entries[0] * _BETWEEN_ENTRIES, entries[-1] * _BETWEEN_ENTRIES - 1
        middle = 0 if 0 in entries and max(-low, high) < 2**15 else entries[len(entries) // 2]
        offset = -middle * _BETWEEN_ENTRIES
        bounds = (low + offset, high + offset)
        assert bits_for(bounds) <= 16, "the C's positions have 16 bits"
        position = self.precision.rescaled(x, step / _BETWEEN_ENTRIES, bounds, offset)
        table = self.constants.table(f"{name}_table", function(np.array(entries) * step), bits=16)
        return Lookup(table, middle - entries[0], clamp(position, bounds))

    def tanh(self, x: Fixed) -> Fixed:
        """Small arguments get a table of their own, so that they keep their relative precision."""
        reach = x.peak * 2 * self.precision.headroom
        if reach < _TANH_IS_LINEAR:
            one = math.ceil(1 / x.scale)
            return x._replace(integer=clamp(x.integer, (-one, one)))
        zoom = min(1.0, at_least(reach, 1.0)) if reach < 0.25 else 1.0
        step, scale = _STEP * zoom, zoom / _TANH_ONE
        last = round((_TANH_REACH if zoom == 1 else zoom) / step)
        entries = range(-last, last + 1)
        value = self._look_up("tanh", lambda at: np.tanh(at) / scale, x, step, entries)
        return Fixed(value, scale, math.tanh(x.peak))

    def sigmoid(self, x: Fixed) -> Fixed:
        """It is (1 + tanh(x / 2)) / 2, so the two share their table."""
        tanh = self.tanh(Fixed(x.integer, x.scale / 2, max(x.peak, 1)))
        return Fixed(plus(tanh.integer, _TANH_ONE), tanh.scale / 2, 1.0)

    def erf(self, x: Fixed) -> Fixed:
        last, scale = round(_ERF_REACH / _STEP), 1 / _TANH_ONE
        function = np.vectorize(lambda at: math.erf(at) / scale)
        value = self._look_up("erf", function, x, _STEP, range(-last, last + 1))
        return Fixed(value, scale, math.erf(x.peak))

    def log_from_1(self, x: Fixed) -> Fixed:
        power, peak = 1, math.log(max(x.peak, 2))
        while (top := x.integer.magnitude * x.scale) > _LOG_REACH:
            x, power = square_root(x, self.precision), 2 * power
        entries = range(round(1 / _STEP), math.ceil(max(top, 2) / _STEP) + 1)
        scale = math.log(_LOG_REACH) / (2**15 - 1)
        value = self._look_up("log", lambda at: np.log(at) / scale, x, _STEP, entries)
        return Fixed(value, scale * power, peak)

    def exp(self, x: Fixed, peak: float) -> Fixed:
        """From the greatest result that is expected, down to where results round to zero."""
        top = x.integer.bounds[1] * x.scale
        top = min(top, math.log(peak * self.precision.headroom) if peak else 0.0)
        last = math.ceil(max(top, -200) / _STEP)
        scale = math.exp(last * _STEP) / (2**15 - 1)
        first = math.floor(math.log(scale / 2) / _STEP)
        first = min(last - 1, max(first, math.floor(x.integer.bounds[0] * x.scale / _STEP)))
        value = self._look_up(
            "exp", lambda at: np.exp(at) / scale, x, _STEP, range(first, last + 1)
        )
        return Fixed(value, scale, peak)


def logarithm(x: Fixed, peak: float, precision: Precision) -> Fixed:
    """It is that of the integer, which is at least 1, plus that of the scale."""
    bits, x = (24, x) if precision.is_wide else (14, PRECISIONS[32].narrowed(x, 32))
    levels = Apply("log2", (clamp(x.integer, (1, 2**62)), Number(bits)))
    return Fixed(plus(levels, round(math.log2(x.scale) * 2**bits)), math.log(2) / 2**bits, peak)


def _power(x: Fixed, one: int, most: int, precision: Precision) -> Apply:
    """Returns exp(x) in units of `2**-one`, as an integer under `2**most`."""
    step = 1 << EXP_FRACTION_BITS
    bounds = -step, most * step - 1
    exponent = precision.rescaled(x, math.log(2) / step, bounds, one * step)
    return Apply("exp2", (clamp(exponent, bounds),))


def wide_exp(x: Fixed, peak: float, precision: Precision) -> Fixed:
    top = math.log2(peak * precision.headroom) if peak else 0.0
    one = precision.word - 1 - math.ceil(max(top, -280))
    return Fixed(_power(x, one, precision.word - 1, precision), 2.0**-one, peak)


def wide_sigmoid(x: Fixed, peak: float, precision: Precision) -> Fixed:
    divisor = plus(_power(x._replace(integer=negate(x.integer)), 30, 61, precision), 2**30)
    return Fixed(clamp(Apply("/", (Number(2**60), divisor)), (0, 2**30)), 2.0**-30, peak)


def wide_tanh(x: Fixed, precision: Precision) -> Fixed:
    sigmoid = wide_sigmoid(Fixed(x.integer, 2 * x.scale, 2 * x.peak), 1.0, precision)
    return Fixed(plus(sigmoid.integer, -(2**29)), 2.0**-29, math.tanh(x.peak))


def _sign(x: Expression) -> Expression:
    """Returns 1 from zero up, and -1 below."""
    return plus(multiply(Apply("positive", (plus(x, 1),)), 2), -1)


def wide_erf(x: Fixed, peak: float, precision: Precision) -> Fixed:
    one, reach = 2**28, (-5 * 2**28, 5 * 2**28)
    near = clamp(precision.rescaled(x, 1 / one, reach), reach)
    size = clamp(multiply(near, sign := _sign(near)), (0, reach[1]))
    divisor = plus(shift(multiply(size, round(_ERF_RATE * one)), 28), one)
    ratio = clamp(Apply("/", (Number(one**2), divisor)), (0, one))
    series: Expression = Number(0)
    for term in _ERF_TERMS:
        series = shift(multiply(plus(series, round(term * one)), ratio), 28)
    decay = _power(Fixed(negate(multiply(size, size)), 1 / one**2, 25.0), 28, 29, precision)
    rest = shift(multiply(series, decay), 28)
    return Fixed(clamp(multiply(plus(negate(rest), one), sign), (-one, one)), 1 / one, peak)


def square_root(x: Fixed, precision: Precision) -> Fixed:
    """The value is scaled up first, so that its root keeps its bits."""
    spare = max(0, (precision.room // max(1, x.integer.magnitude)).bit_length() - 1) // 2
    root = Apply("root", (multiply(clamp(x.integer, (0, 2**62 - 1)), 4**spare),))
    return Fixed(root, math.sqrt(x.scale) / 2**spare, math.sqrt(x.peak))


def _over_positive(x: Fixed, divisor: Fixed, peak: float, precision: Precision) -> Fixed:
    """The value is scaled up first, so that the quotient keeps its bits."""
    divisor = _DIVISORS.narrowed(divisor, _DIVISORS.word)
    gain = 1 << (precision.room // max(1, x.integer.magnitude)).bit_length() - 1
    scale = x.scale / divisor.scale / gain
    if x.integer.magnitude == 0:
        return Fixed(Number(0), scale, peak)
    operands = multiply(x.integer, gain), clamp(divisor.integer, (1, 2**62))
    return Fixed(Apply("/", operands), scale, peak)


def quotient(x: Fixed, divisor: Fixed, peak: float, precision: Precision) -> Fixed:
    if divisor.integer.bounds[0] < 0:
        sign = _sign(divisor.integer)
        x, divisor = (y._replace(integer=multiply(y.integer, sign)) for y in (x, divisor))
    return _over_positive(x, divisor, peak, precision)


def share(x: Fixed, total: Fixed, peak: float, precision: Precision) -> Fixed:
    integer, scale, _ = _over_positive(x, total, peak, precision)
    one = math.ceil(1 / scale)
    return Fixed(clamp(integer, (-one, one)), scale, peak)
