"""Chooses how finely each value is kept, from how much its rounding would disturb the result."""

import math
from typing import NamedTuple

from einsmith.micro.program.arithmetic import PRECISIONS, Precision
from einsmith.micro.program.values import FlatArray, Immediate, ScalarExpr, ScalarOp
from einsmith.micro.scales.calibration import Ranges

_STEP_PER_NOISE = math.sqrt(12)  # Rounding errors are uniform.
_MOST_GROWTH = 2.0**20  # A range grows by no more than this on outlier rows.
_MOST_BITS_IN_16 = 14  # The sign and the headroom take the rest.
# A port has 64 bits only if 32 are far from enough, since the caller has to handle them.
_MOST_BITS_IN_NARROW_PORT = 31
# A table's chords err as if they rounded to this share of its peak, and some to a fixed step.
_CHORD_STEP = 2.0**-9
_LEAST_STEPS = {"sigmoid": 2.0**-13, "erf": 2.0**-12, "log_from_1": _CHORD_STEP}


class Tolerances(NamedTuple):
    """The error that one cause may bring to the result, in the units of `Gains`."""

    as_asked: float  # It is for a tensor or weights at the model's own width.
    weights: float  # It is for weights that have been widened.
    values: float  # It is for any other rounding.


_TOLERANCES = {
    8: Tolerances(as_asked=0.06, weights=0.01, values=0.01),
    16: Tolerances(as_asked=0.01, weights=0.005, values=0.005),
    32: Tolerances(as_asked=1e-4, weights=1e-4, values=1e-4),
}
# At 16 bits hardly a label should change, and few models need anything more for that.
_FOR_LABELS = Tolerances(as_asked=0.002, weights=0.002, values=0.002)


class Thrift(NamedTuple):
    """What a build gives up so as to be small or fast."""

    leeway: float = 1.0  # It multiplies the tolerances, but not an anomaly detector's.
    stays_fused: bool = False  # If so, no kernel is called, since each needs its result in RAM.
    # A convolution inside a step is rounded for a kernel's sake, if that brings less noise.
    byte_noise: float = math.inf
    room: float = 0.0  # For outliers, an 8-bit range may grow by this share of its peak.


class PrecisionNeeds:
    """What the values of a model need, if it is to be about as good as its width suggests."""

    def __init__(self, ranges: Ranges, bits: int, is_label: bool, thrift: Thrift) -> None:
        leeway, self._byte_noise = thrift.leeway, thrift.byte_noise
        self.byte_noises: list[float] = []  # There is one for each convolution that may be rounded.
        usual = _FOR_LABELS if is_label and bits == 16 else _TOLERANCES[min(bits, 32)]
        self.tolerances = (
            usual if ranges.detects_anomalies else Tolerances(*(x * leeway for x in usual))
        )
        self.can_grow = ranges.outliers is not None
        # Eight bits have few levels to spare for rows that are unlikely to come.
        is_roomy = bits > 8 or ranges.detects_anomalies
        self.ranges = ranges.grown(_MOST_GROWTH if is_roomy else thrift.room)

    def noise(self, what: ScalarExpr | FlatArray, step: float) -> float:
        """Returns the error that rounding to that step would bring to the result."""
        return self.ranges.gains.of(what) * step / _STEP_PER_NOISE

    def allows_a_byte(self, convolution: ScalarExpr, step: float) -> bool:
        noise = self.noise(convolution, step)
        if is_small := noise < min(self._byte_noise, self.tolerances.as_asked):
            self.byte_noises.append(noise)
        return is_small

    def step(self, what: ScalarExpr | FlatArray) -> float:
        """Returns the coarsest step to which it may be rounded."""
        noise = self.noise(what, 1.0)
        return self.tolerances.values / noise if noise else math.inf

    def bits_of(self, what: ScalarExpr | FlatArray) -> float:
        peak = abs(what.value) if isinstance(what, Immediate) else self.ranges.peak(what)
        return math.log2(max(1.0, peak / self.step(what)))

    def precision(self, what: ScalarExpr | FlatArray) -> Precision:
        bits = self.bits_of(what)
        return next((x for x in PRECISIONS.values() if x.bits >= bits), PRECISIONS[64])

    def is_beyond_a_table(self, applied: ScalarOp) -> bool:
        """Returns whether a function needs more than its usual, narrow version gives."""
        peak, step = self.ranges.peak(applied), self.step(applied)
        if applied.function == "exp":  # Its chords err by a share of each value, not of the peak.
            return step < peak * 2**-14 or self.step(applied.operands[0]) < _CHORD_STEP
        if applied.function == "log":
            return step < 2**-13
        return step < max(peak * _CHORD_STEP, _LEAST_STEPS.get(applied.function, 0))

    def width(self, buffer: FlatArray, asked: int) -> int:
        """Returns the width of a stored tensor, which is at least the one asked for."""
        if asked == 8:
            low, high = self.ranges.of(buffer)
            is_exact = buffer in self.ranges.grids and not self.ranges.detects_anomalies
            if is_exact or self.noise(buffer, (high - low) / 255) <= self.tolerances.as_asked:
                return 8
        bits = self.bits_of(buffer)
        most_in_32 = _MOST_BITS_IN_NARROW_PORT if buffer.is_port else PRECISIONS[32].bits
        return max(asked, 16 if bits <= _MOST_BITS_IN_16 else 32 if bits <= most_in_32 else 64)
