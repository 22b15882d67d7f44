"""Computes non-linear functions on integers, by small tables and linear interpolation.

Where a table is too coarse, they go through a logarithm or an exponential in base two instead.
"""

import math
from collections.abc import Callable

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.arithmetic import (
    PRECISIONS,
    FixedPoint,
    Precision,
    at_least,
    clamp,
    multiply,
    negate,
    plus,
    shift,
)
from einsmith.micro.program.values import (
    EXP_FRACTION_BITS,
    Immediate,
    ScalarExpr,
    ScalarOp,
    TableLoad,
    bits_for,
)
from einsmith.micro.scales.constants import Constants

_Curve = Callable[[Array], Array]

_BETWEEN_ENTRIES = 256
_STEP = 1 / 16  # Entries this far apart put the error of a chord near 0.04%.
_TANH_REACH = 5.0  # Beyond it, tanh is within 0.01% of its limit.
_TANH_IS_LINEAR = 1 / 64  # Below it, tanh is linear to within 0.01%.
_TANH_ONE = 1 << 14
_ERF_REACH = 3.0  # Beyond it, erf is within 0.003% of its limit.
# These are formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
_ERF_RATE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LOG_REACH = 12.0  # A larger argument has its square root taken first.
_DIVISORS = Precision(bits=40, word=43)  # This leaves a quotient its share of 64 bits.


class FunctionTables:
    def __init__(self, precision: Precision, constants: Constants) -> None:
        self.precision, self.constants = precision, constants

    def _look_up(
        self, name: str, function: _Curve, x: FixedPoint, step: float, entries: range
    ) -> TableLoad:
        """Builds a lookup whose entry `n` is the function at `n * step`, and is flat beyond."""
        low, high = entries[0] * _BETWEEN_ENTRIES, entries[-1] * _BETWEEN_ENTRIES - 1
        middle = 0 if 0 in entries and max(-low, high) < 2**15 else entries[len(entries) // 2]
        offset = -middle * _BETWEEN_ENTRIES
        bounds = (low + offset, high + offset)
        assert bits_for(bounds) <= 16, "the C's positions have 16 bits"
        position = self.precision.rescaled(x, step / _BETWEEN_ENTRIES, bounds, offset)
        table = self.constants.table(f"{name}_table", function(np.array(entries) * step), bits=16)
        return TableLoad(table, middle - entries[0], clamp(position, bounds))

    def tanh(self, x: FixedPoint) -> FixedPoint:
        """Looks up tanh. Small arguments get their own table, to keep relative precision."""
        reach = x.peak * 2 * self.precision.headroom
        if reach < _TANH_IS_LINEAR:
            one = math.ceil(1 / x.scale)
            return x._replace(integer=clamp(x.integer, (-one, one)))
        zoom = min(1.0, at_least(reach, 1.0)) if reach < 0.25 else 1.0
        step, scale = _STEP * zoom, zoom / _TANH_ONE
        last = round((_TANH_REACH if zoom == 1 else zoom) / step)
        entries = range(-last, last + 1)
        value = self._look_up("tanh", lambda at: np.tanh(at) / scale, x, step, entries)
        return FixedPoint(value, scale, math.tanh(x.peak))

    def sigmoid(self, x: FixedPoint) -> FixedPoint:
        """Computes a sigmoid as (1 + tanh(x / 2)) / 2, so that the two share their table."""
        tanh = self.tanh(FixedPoint(x.integer, x.scale / 2, max(x.peak, 1)))
        return FixedPoint(plus(tanh.integer, _TANH_ONE), tanh.scale / 2, 1.0)

    def erf(self, x: FixedPoint) -> FixedPoint:
        last, scale = round(_ERF_REACH / _STEP), 1 / _TANH_ONE
        function = np.vectorize(lambda at: math.erf(at) / scale)
        value = self._look_up("erf", function, x, _STEP, range(-last, last + 1))
        return FixedPoint(value, scale, math.erf(x.peak))

    def log_from_1(self, x: FixedPoint) -> FixedPoint:
        power, peak = 1, math.log(max(x.peak, 2))
        while (top := x.integer.magnitude * x.scale) > _LOG_REACH:
            x, power = square_root(x, self.precision), 2 * power
        entries = range(round(1 / _STEP), math.ceil(max(top, 2) / _STEP) + 1)
        scale = math.log(_LOG_REACH) / (2**15 - 1)
        value = self._look_up("log", lambda at: np.log(at) / scale, x, _STEP, entries)
        return FixedPoint(value, scale * power, peak)

    def exp(self, x: FixedPoint, peak: float) -> FixedPoint:
        """Looks up exp, from the greatest expected result down to where it rounds to zero."""
        top = x.integer.bounds[1] * x.scale
        top = min(top, math.log(peak * self.precision.headroom) if peak else 0.0)
        last = math.ceil(max(top, -200) / _STEP)
        scale = math.exp(last * _STEP) / (2**15 - 1)
        first = math.floor(math.log(scale / 2) / _STEP)
        first = min(last - 1, max(first, math.floor(x.integer.bounds[0] * x.scale / _STEP)))
        entries = range(first, last + 1)
        value = self._look_up("exp", lambda at: np.exp(at) / scale, x, _STEP, entries)
        return FixedPoint(value, scale, peak)


def logarithm(x: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    """Adds the logarithm of the integer, taken as at least 1, to that of the scale."""
    bits, x = (24, x) if precision.is_wide else (14, PRECISIONS[32].narrowed(x, 32))
    levels = ScalarOp("log2", (clamp(x.integer, (1, 2**62)), Immediate(bits)))
    total = plus(levels, round(math.log2(x.scale) * 2**bits))
    return FixedPoint(total, math.log(2) / 2**bits, peak)


def _power(x: FixedPoint, one: int, most: int, precision: Precision) -> ScalarOp:
    """Returns exp(x) in units of `2**-one`, as an integer under `2**most`."""
    step = 1 << EXP_FRACTION_BITS
    bounds = -step, most * step - 1
    exponent = precision.rescaled(x, math.log(2) / step, bounds, one * step)
    return ScalarOp("exp2", (clamp(exponent, bounds),))


def wide_exp(x: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    top = math.log2(peak * precision.headroom) if peak else 0.0
    one = precision.word - 1 - math.ceil(max(top, -280))
    return FixedPoint(_power(x, one, precision.word - 1, precision), 2.0**-one, peak)


def wide_sigmoid(x: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    divisor = plus(_power(x._replace(integer=negate(x.integer)), 30, 61, precision), 2**30)
    return FixedPoint(clamp(ScalarOp("/", (Immediate(2**60), divisor)), (0, 2**30)), 2.0**-30, peak)


def wide_tanh(x: FixedPoint, precision: Precision) -> FixedPoint:
    sigmoid = wide_sigmoid(FixedPoint(x.integer, 2 * x.scale, 2 * x.peak), 1.0, precision)
    return FixedPoint(plus(sigmoid.integer, -(2**29)), 2.0**-29, math.tanh(x.peak))


def _sign(x: ScalarExpr) -> ScalarExpr:
    """Returns 1 from zero up, and -1 below."""
    return plus(multiply(ScalarOp("positive", (plus(x, 1),)), 2), -1)


def wide_erf(x: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    one, reach = 2**28, (-5 * 2**28, 5 * 2**28)
    near = clamp(precision.rescaled(x, 1 / one, reach), reach)
    size = clamp(multiply(near, sign := _sign(near)), (0, reach[1]))
    divisor = plus(shift(multiply(size, round(_ERF_RATE * one)), 28), one)
    ratio = clamp(ScalarOp("/", (Immediate(one**2), divisor)), (0, one))
    series: ScalarExpr = Immediate(0)
    for term in _ERF_TERMS:
        series = shift(multiply(plus(series, round(term * one)), ratio), 28)
    decay = _power(FixedPoint(negate(multiply(size, size)), 1 / one**2, 25.0), 28, 29, precision)
    rest = shift(multiply(series, decay), 28)
    return FixedPoint(clamp(multiply(plus(negate(rest), one), sign), (-one, one)), 1 / one, peak)


def square_root(x: FixedPoint, precision: Precision) -> FixedPoint:
    """Takes a square root, scaling the value up first so that the root keeps its bits."""
    spare = max(0, (precision.room // max(1, x.integer.magnitude)).bit_length() - 1) // 2
    root = ScalarOp("root", (multiply(clamp(x.integer, (0, 2**62 - 1)), 4**spare),))
    return FixedPoint(root, math.sqrt(x.scale) / 2**spare, math.sqrt(x.peak))


def _over_positive(
    x: FixedPoint, divisor: FixedPoint, peak: float, precision: Precision
) -> FixedPoint:
    """Divides by a positive value, scaling up first so that the quotient keeps its bits."""
    divisor = _DIVISORS.narrowed(divisor, _DIVISORS.word)
    gain = 1 << (precision.room // max(1, x.integer.magnitude)).bit_length() - 1
    scale = x.scale / divisor.scale / gain
    if x.integer.magnitude == 0:
        return FixedPoint(Immediate(0), scale, peak)
    operands = multiply(x.integer, gain), clamp(divisor.integer, (1, 2**62))
    return FixedPoint(ScalarOp("/", operands), scale, peak)


def quotient(x: FixedPoint, divisor: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    if divisor.integer.bounds[0] < 0:
        sign = _sign(divisor.integer)
        x, divisor = (y._replace(integer=multiply(y.integer, sign)) for y in (x, divisor))
    return _over_positive(x, divisor, peak, precision)


def share(x: FixedPoint, total: FixedPoint, peak: float, precision: Precision) -> FixedPoint:
    integer, scale, _ = _over_positive(x, total, peak, precision)
    one = math.ceil(1 / scale)
    return FixedPoint(clamp(integer, (-one, one)), scale, peak)


def over_root(x: FixedPoint, squares: FixedPoint, precision: Precision) -> FixedPoint:
    return share(x, square_root(squares, precision), 1.0, precision)
