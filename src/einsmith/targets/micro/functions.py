"""Non-linear functions on integers: small tables, read with linear interpolation."""

import math
from collections.abc import Callable

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.targets.micro.arithmetic import (
    ROOM,
    Fixed,
    Precision,
    at_least,
    clamp,
    multiply,
    plus,
)
from einsmith.targets.micro.constants import Constants
from einsmith.targets.micro.values import Apply, Lookup, Number

_BETWEEN_ENTRIES = 256
_STEP = 1 / 16  # between entries, which puts the error of a chord near 0.04%
_TANH_REACH = 5.0  # beyond it, tanh is within 0.01% of its limit
_TANH_ONE = 1 << 14
_ERF_REACH = 3.0  # beyond it, erf is within 0.003% of its limit
_LOG_REACH = 12.0  # a larger argument has its square root taken first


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
        position = self.precision.rescaled(x, step / _BETWEEN_ENTRIES, bounds, offset)
        table = self.constants.table(f"{name}_table", function(np.array(entries) * step), bits=16)
        return Lookup(table, middle - entries[0], clamp(position, bounds))

    def tanh(self, x: Fixed) -> Fixed:
        """Small arguments get a table of their own, so that they keep their relative precision."""
        reach = x.peak * 2 * self.precision.headroom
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

    def log(self, x: Fixed, peak: float) -> Fixed:
        """It is that of the integer, which is at least 1, plus that of the scale."""
        levels = self.log_from_1(Fixed(clamp(x.integer, (1, 2**62)), 1.0, x.peak / x.scale))
        offset = round(math.log(x.scale) / levels.scale)
        return Fixed(plus(levels.integer, offset), levels.scale, peak)

    def log_from_1(self, x: Fixed) -> Fixed:
        power, peak = 1, math.log(max(x.peak, 2))
        while (top := x.integer.magnitude * x.scale) > _LOG_REACH:
            x, power = square_root(x), 2 * power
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


def square_root(x: Fixed) -> Fixed:
    """The value is scaled up first, so that its root keeps its bits."""
    spare = max(0, (ROOM // max(1, x.integer.magnitude)).bit_length() - 1) // 2
    root = Apply("root", (multiply(clamp(x.integer, (0, 2**62)), 4**spare),))
    return Fixed(root, math.sqrt(x.scale) / 2**spare, math.sqrt(x.peak))


def _over_positive(x: Fixed, divisor: Fixed, peak: float) -> Fixed:
    """The value is scaled up first, so that the quotient keeps its bits."""
    gain = 1 << (ROOM // max(1, x.integer.magnitude)).bit_length() - 1
    scale = x.scale / divisor.scale / gain
    if x.integer.magnitude == 0:
        return Fixed(Number(0), scale, peak)
    operands = multiply(x.integer, gain), clamp(divisor.integer, (1, 2**62))
    return Fixed(Apply("/", operands), scale, peak)


def quotient(x: Fixed, divisor: Fixed, peak: float) -> Fixed:
    if divisor.integer.bounds[0] < 0:
        sign = plus(multiply(Apply("positive", (plus(divisor.integer, 1),)), 2), -1)
        x, divisor = (y._replace(integer=multiply(y.integer, sign)) for y in (x, divisor))
    return _over_positive(x, divisor, peak)


def share(x: Fixed, total: Fixed, peak: float) -> Fixed:
    integer, scale, _ = _over_positive(x, total, peak)
    one = math.ceil(1 / scale)
    return Fixed(clamp(integer, (-one, one)), scale, peak)
