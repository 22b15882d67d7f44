"""Chooses how finely each value is kept, from how much its rounding would disturb the result."""

import math
from typing import NamedTuple

from einsmith.targets.micro.arithmetic import PRECISIONS, Precision
from einsmith.targets.micro.calibration import Ranges
from einsmith.targets.micro.values import Buffer, Expression, Number

_STEP_PER_NOISE = math.sqrt(12)  # Rounding errors are uniform.
# A port has 64 bits only if 32 are far from enough, since the caller has to handle them.
_MOST_BITS_IN_NARROW_PORT = 31


class Tolerances(NamedTuple):
    """The error that one cause may bring to the result, in the units of `Gains`."""

    as_asked: float  # for a tensor or weights at the model's own width
    weights: float  # that have been widened
    values: float  # any other rounding


_TOLERANCES = {
    8: Tolerances(as_asked=0.06, weights=0.01, values=0.01),
    16: Tolerances(as_asked=0.01, weights=0.005, values=0.005),
    32: Tolerances(as_asked=1e-4, weights=1e-4, values=1e-4),
}


class Needs:
    """What the values of a model need, if it is to be about as good as its width suggests."""

    def __init__(self, ranges: Ranges, bits: int) -> None:
        self.tolerances = _TOLERANCES[min(bits, 32)]
        self.can_grow = ranges.stretched is not ranges  # whether the output can
        # Eight bits have no levels to spare for rows that are unlikely to come.
        self.ranges = ranges.stretched if bits > 8 or ranges.is_alarm else ranges

    def noise(self, what: Expression | Buffer, step: float) -> float:
        """Returns the error that rounding to that step would bring to the result."""
        return self.ranges.gains.of(what) * step / _STEP_PER_NOISE

    def step(self, what: Expression | Buffer) -> float:
        """Returns the coarsest step to which it may be rounded."""
        noise = self.noise(what, 1.0)
        return self.tolerances.values / noise if noise else math.inf

    def bits_of(self, what: Expression | Buffer) -> float:
        peak = abs(what.value) if isinstance(what, Number) else self.ranges.peak(what)
        return math.log2(max(1.0, peak / self.step(what)))

    def precision(self, what: Expression | Buffer, least: int = 8) -> Precision:
        bits = self.bits_of(what)
        enough = (x for width, x in PRECISIONS.items() if width >= least and x.bits >= bits)
        return next(enough, PRECISIONS[64])

    def width(self, buffer: Buffer, asked: int) -> int:
        """Returns the width of a stored tensor, which is at least the one asked for."""
        if asked == 8:
            low, high = self.ranges.of(buffer)
            is_exact = buffer.role == "input" and self.ranges.grid and not self.ranges.is_alarm
            if is_exact or self.noise(buffer, (high - low) / 255) <= self.tolerances.as_asked:
                return 8
        if (
            asked == 16
            and self.noise(buffer, self.ranges.peak(buffer) / 2**14) <= self.tolerances.values
        ):
            return 16
        if buffer.role != "arena" and self.bits_of(buffer) <= _MOST_BITS_IN_NARROW_PORT:
            return max(asked, min(32, self.precision(buffer, 16).storage))
        return max(asked, self.precision(buffer, 16).storage)
