"""A standardiser: a gain and an offset for each feature of the input.

Raw features may differ in size a million times over, yet the input has one scale. So each is
centred exactly, and the gains get more bits than other constants.
"""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.arithmetic import ROOM, Fixed, add, at_least, multiply, negate
from einsmith.micro.loops.constants import Constants
from einsmith.micro.loops.evaluate import table_of
from einsmith.micro.loops.values import (
    Apply,
    Buffer,
    Expression,
    Load,
    Variable,
    points_in,
    position_in,
)

_USUAL_SPREAD = 8  # of the gains; within it, they are constants like any others
_WIDEST_PRODUCT = 2**58
_SHORTFALL = 16  # by which the least gain may be coarser than was asked


class Standardiser(NamedTuple):
    """`load * gains + offsets`, where those have an axis for each variable."""

    load: Load
    variables: tuple[Variable, ...]
    gains: Array
    offsets: Array

    @property
    def least_gain(self) -> float:
        return float(abs(self.gains[self.gains != 0]).min())

    def needs_care(self, given: Buffer) -> bool:
        is_uneven = bool(abs(self.gains).max() > _USUAL_SPREAD * self.least_gain)
        return given.bits == 32 or (given.bits < 32 and is_uneven)

    def on(
        self, given: Buffer, bits: int, peak: float, unit: float | None, constants: Constants
    ) -> Fixed | None:
        """Even the least gain keeps about `bits`. Returns None if they differ too much for that."""
        steps = self.gains * given.scale
        middles = np.divide(-self.offsets, steps, out=np.zeros_like(steps), where=steps != 0)
        middles = np.rint(middles + given.zero_point).clip(*given.bounds)
        rest = self.offsets + (middles - given.zero_point) * steps
        most_gain = min(ROOM, _WIDEST_PRODUCT >> given.bits)
        finest = max(abs(steps).max() / most_gain, abs(rest).max() / ROOM)
        wanted = self.least_gain * given.scale / 2 ** (bits + 1)
        if finest > wanted * _SHORTFALL:
            return None
        scale = at_least(max(wanted, finest), unit)
        at = position_in(self.variables)
        centre, gain, offset = (
            constants.load(f"input_{role}", values, at)
            for role, values in (
                ("centre", middles),
                ("gain", steps / scale),
                ("rest", rest / scale),
            )
        )
        centred = add(Load(given, self.load.address), negate(centre))
        return Fixed(add(multiply(centred, gain), offset), scale, peak)


def standardiser_in(expression: Expression) -> Standardiser | None:
    """If it is one, as a whole."""
    chain: list[tuple[str, Expression, bool]] = []
    while isinstance(expression, Apply) and expression.function in ("+", "-", "*"):
        a, b = expression.operands
        if a.is_constant == b.is_constant:
            return None
        chain.append((expression.function, a if a.is_constant else b, a.is_constant))
        expression = b if a.is_constant else a
    is_input = isinstance(expression, Load) and expression.buffer.role == "input"
    if not (isinstance(expression, Load) and is_input and any(x[0] == "*" for x in chain)):
        return None
    variables = tuple({x: 0 for _, constant, _ in chain for x in constant.variables})
    if not set(variables) <= set(expression.variables):
        return None
    if points_in(variables) > expression.buffer.size:
        return None
    gains = np.ones([x.count for x in variables])
    offsets = 0 * gains
    for function, constant, is_first in reversed(chain):
        values = table_of(constant, variables)
        if function == "*":
            gains, offsets = gains * values, offsets * values
        elif function == "-" and is_first:
            gains, offsets = -gains, values - offsets
        else:
            offsets = offsets + (values if function == "+" else -values)
    is_sound = gains.any() and np.isfinite(gains).all() and np.isfinite(offsets).all()
    return Standardiser(expression, variables, np.asarray(gains), offsets) if is_sound else None
