"""Quantises a standardiser, which has a gain and an offset for each feature of the input.

Raw features may differ in size a million times over, yet the input has one scale. So each is
centred exactly, and the gains get more bits than other constants.
"""

from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.arithmetic import ROOM, FixedPoint, add, at_least, multiply, negate
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Indices,
    ScalarExpr,
    points_in,
    position_in,
)
from einsmith.micro.scales.constants import AffineChain, Constants

_USUAL_SPREAD = 8  # Gains within this ratio are constants like any others.
_WIDEST_PRODUCT = 2**58
_SHORTFALL = 16  # The least gain may be this much coarser than was asked.


class Standardiser(NamedTuple):
    """The value `load * gains + offsets`, where those have an entry for each feature."""

    load: ArrayLoad
    variables: Indices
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
        centre = constants.load("input_centre", middles, at)
        gain = constants.load("input_gain", steps / scale, at)
        offset = constants.load("input_rest", rest / scale, at)
        centred = add(ArrayLoad(given, self.load.address), negate(centre))
        return FixedPoint(add(multiply(centred, gain), offset), scale, peak)


def standardiser_in(expression: ScalarExpr) -> Standardiser | None:
    """Returns the standardiser that the whole expression is, if it is one."""
    load, links = chain = AffineChain.of(expression)
    is_scaled = any(x.function == "*" for x in links)
    if not (isinstance(load, ArrayLoad) and load.buffer.role == "input" and is_scaled):
        return None
    variables = chain.variables
    if not set(variables) <= set(load.variables) or points_in(variables) > load.buffer.size:
        return None
    folded = chain.folded(np.ones((points_in(variables), 1)), variables)
    if not (folded and folded[0].any()):
        return None
    return Standardiser(load, variables, *map(np.ravel, folded))
