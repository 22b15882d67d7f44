"""Builds integer expressions, folding what their bounds decide, and fixed-point values on them."""

import math
from typing import NamedTuple

from einsmith.micro.program.values import Bounds, Immediate, ScalarExpr, ScalarOp, signed_range

# A 32-bit value may reach this, and still have room for the half that rounds it.
ROOM = 2**31 - 2**26
WIDE_ROOM = 2**62 - 2**57  # This is the same in 64 bits, with a bit to spare.


def applied(function: str, *operands: ScalarExpr) -> ScalarExpr:
    result = ScalarOp(function, operands)
    low, high = result.bounds
    return Immediate(low) if low == high else result


def split(x: ScalarExpr) -> tuple[ScalarExpr, int]:
    """Splits an expression into its variable part and the constant that is added last."""
    if isinstance(x, ScalarOp) and x.function == "+" and isinstance(x.operands[1], Immediate):
        return x.operands[0], int(x.operands[1].value)
    return x, 0


def _negated(x: ScalarExpr) -> ScalarExpr | None:
    return x.operands[0] if isinstance(x, ScalarOp) and x.function == "negate" else None


def negate(x: ScalarExpr) -> ScalarExpr:
    rest, constant = split(x)
    return plus(_negated(rest) or applied("negate", rest), -constant)


def plus(x: ScalarExpr, constant: int) -> ScalarExpr:
    rest, own = split(x)
    return applied("+", rest, Immediate(own + constant)) if own + constant else rest


def add(x: ScalarExpr, y: ScalarExpr) -> ScalarExpr:
    if isinstance(x, Immediate):
        x, y = y, x
    if isinstance(y, Immediate):
        return plus(x, int(y.value))
    (x, first), (y, second) = split(x), split(y)
    if _negated(x):
        x, y = y, x
    subtracted = _negated(y)
    return plus(applied("-", x, subtracted) if subtracted else applied("+", x, y), first + second)


def multiply(x: ScalarExpr, y: ScalarExpr | int) -> ScalarExpr:
    y = Immediate(y) if isinstance(y, int) else y
    return x if y.bounds == (1, 1) else applied("*", x, y)


def multiply_wide(x: ScalarExpr, factor: ScalarExpr) -> tuple[ScalarExpr, int]:
    """Returns `x * factor * 2**power`, within 62 bits, and that power. The factor has 32 bits."""
    if x.magnitude <= 2**31:
        return multiply(x, factor), 0
    spare = max(0, 62 - x.magnitude.bit_length())
    return applied("*high", multiply(x, 1 << spare), factor), spare - 31


def clamp(x: ScalarExpr, bounds: Bounds) -> ScalarExpr:
    low, high = bounds
    if x.bounds[0] < low:
        x = applied("max", x, Immediate(low))
    return applied("min", x, Immediate(high)) if x.bounds[1] > high else x


def shift(x: ScalarExpr, bits: int, bounds: Bounds | None = None, offset: int = 0) -> ScalarExpr:
    """Returns `x / 2**bits + offset`, rounded, and clamped first so that the result is narrow."""
    if bits > x.magnitude.bit_length():
        return Immediate(offset)
    low, high = (x - offset for x in bounds) if bounds else (-(2**62), 2**62)
    x = clamp(plus(x, (1 << bits) >> 1), (low << bits, (high + 1 << bits) - 1))
    return plus(applied(">>", x, Immediate(bits)) if bits else x, offset)


def doublings(ratio: float) -> int:
    """Returns the exponent of the least power of two that reaches the ratio."""
    return math.ceil(math.log2(ratio) - 1e-9)


def is_power_of_two(ratio: float) -> bool:
    return abs(math.log2(ratio) - doublings(ratio)) < 1e-9


def at_least(scale: float, unit: float | None) -> float:
    """Returns the least scale, from `scale` up, that only a shift separates from the unit."""
    return unit * 2.0 ** doublings(scale / unit) if unit and scale else scale


class FixedPoint(NamedTuple):
    """Stands for `integer * scale`, which should stay within `peak` of zero."""

    integer: ScalarExpr
    scale: float
    peak: float


class Precision(NamedTuple):
    """How values are treated on their way through an expression."""

    bits: int  # A value's peak should keep this many.
    word: int  # A value that is about to be multiplied or stored has this many bits.
    headroom: float = 1.5  # A value saturates at this multiple of its peak.

    @property
    def is_wide(self) -> bool:
        return self.word > 16

    @property
    def room(self) -> int:
        """Returns what a sum or a product may reach."""
        return WIDE_ROOM if self.is_wide else ROOM

    def narrowed(self, x: FixedPoint, bits: int) -> FixedPoint:
        """Narrows a value to a signed integer that wide, saturating only to save precision."""
        bounds = low, high = signed_range(bits)
        if low <= x.integer.bounds[0] and x.integer.bounds[1] <= high:
            return x
        never_saturates = max(1, doublings(x.integer.magnitude / high))
        least = min(never_saturates, max(0, doublings(x.peak * self.headroom / x.scale / high)))
        most = max(least, math.floor(math.log2(x.peak / x.scale)) - self.bits)
        # Whole bytes shift fastest on an 8-bit chip.
        shifts = range(least, min(most, never_saturates + 7) + 1)
        best = min(shifts, key=lambda by: (by % 8 > 0, by < never_saturates, min(by % 8, -by % 8)))
        return FixedPoint(shift(x.integer, best, bounds), x.scale * 2.0**best, x.peak)

    def rescaled(self, x: FixedPoint, scale: float, bounds: Bounds, offset: int = 0) -> ScalarExpr:
        """Returns a value's integer at another scale. It multiplies first, and rounds after."""
        if self.is_wide and not is_power_of_two(x.scale / scale):
            x = self.narrowed(x, self.word)
            by = math.floor(math.log2((2**31 - 1) * scale / x.scale))
            product, power = multiply_wide(x.integer, Immediate(round(x.scale / scale * 2.0**by)))
            x = FixedPoint(product, scale / 2.0 ** (by + power), x.peak)
        elif not is_power_of_two(x.scale / scale):
            x = self.narrowed(x, 16)
            most = math.floor(math.log2(2**15 * scale / x.scale))
            by = most - most % 8 if most % 8 <= 14 - self.bits else most
            factor = round(x.scale / scale * 2.0**by)
            x = FixedPoint(multiply(x.integer, min(factor, 2**15 - 1)), scale / 2.0**by, x.peak)
        up = doublings(x.scale / scale)
        if up <= 0:
            return shift(x.integer, -up, bounds, offset)
        up, (low, high) = min(up, 61 if self.is_wide else 32), (end - offset for end in bounds)
        near = clamp(x.integer, (low >> up, -(-high >> up)))
        return clamp(plus(multiply(near, 1 << up), offset), bounds)

    def combined(
        self, function: str, a: FixedPoint, b: FixedPoint, peak: float, unit: float | None
    ) -> FixedPoint:
        """Returns their `+`, `min` or `max`, at the finer scale of the two if there is room."""
        scale, room = min(a.scale, b.scale), self.room
        if not is_power_of_two(a.scale / b.scale):
            if not (unit and is_power_of_two(a.scale / unit)):
                a, b = b, a
            b = self.narrowed(b, self.word)
            scale = at_least(b.scale / 2 ** (self.bits + 1), a.scale)
        scale = max(scale, at_least(max(a.peak, b.peak) * self.headroom / (room // 2), scale))
        reach = sum(x.integer.magnitude * x.scale for x in (a, b))
        never_saturates = max(scale, at_least(reach / room, scale))
        if peak / never_saturates >= 2 ** (self.bits + 2):
            scale, limit = never_saturates, room
        else:
            limit = room // 2
        pair = [self.rescaled(x, scale, (-limit, limit)) for x in (a, b)]
        return FixedPoint(add(*pair) if function == "+" else applied(function, *pair), scale, peak)


# The keys are the widths of the tensors that they suit.
PRECISIONS = {
    8: Precision(bits=10, word=16),
    16: Precision(bits=13, word=16),
    32: Precision(bits=28, word=32),
    64: Precision(bits=51, word=54),  # A double then holds each of its values.
}
