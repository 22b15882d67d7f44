"""Quantises a standardiser, which has a gain and an offset for each feature of the input.

Raw features may differ in size a million times over, yet the input has one scale. So each is
centred exactly, and the gains get more bits than other constants.
"""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.arithmetic import ROOM, FixedPoint, add, at_least, multiply, negate
from einsmith.micro.loops.constants import Constants
from einsmith.micro.loops.evaluate import table_of
from einsmith.micro.loops.values import (
    ArrayLoad,
    FlatArray,
    ScalarExpr,
    ScalarOp,
    Variable,
    points_in,
    position_in,
)

_USUAL_SPREAD = 8  # Gains within this ratio are constants like any others.
_WIDEST_PRODUCT = 2**58
_SHORTFALL = 16  # The least gain may be this much coarser than was asked.


class Standardiser(NamedTuple):
    """The value `load * gains + offsets`, where those have an axis for each variable."""

    load: ArrayLoad
    variables: tuple[Variable, ...]
    gains: Array
    offsets: Array

    @property
    def least_gain(self) -> float:
        return float(abs(self.gains[self.gains != 0]).min())

    def needs_care(self, given: FlatArray) -> bool:
        is_uneven = bool(abs(self.gains).max() > _USUAL_SPREAD * self.least_gain)
        return given.bits == 32 or (given.bits < 32 and is_uneven)

    def on(
        self, given: FlatArray, bits: int, peak: float, unit: float | None, constants: Constants
    ) -> FixedPoint | None:
        """Quantises so that the least gain keeps about `bits`, or returns None if it cannot."""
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
        centred = add(ArrayLoad(given, self.load.address), negate(centre))
        return FixedPoint(add(multiply(centred, gain), offset), scale, peak)


def standardiser_in(expression: ScalarExpr) -> Standardiser | None:
    """Returns the standardiser that the whole expression is, if it is one."""
    chain: list[tuple[str, ScalarExpr, bool]] = []
    while isinstance(expression, ScalarOp) and expression.function in ("+", "-", "*"):
        a, b = expression.operands
        if a.is_constant == b.is_constant:
            return None
        chain.append((expression.function, a if a.is_constant else b, a.is_constant))
        expression = b if a.is_constant else a
    is_input = isinstance(expression, ArrayLoad) and expression.buffer.role == "input"
    if not (isinstance(expression, ArrayLoad) and is_input and any(x[0] == "*" for x in chain)):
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
