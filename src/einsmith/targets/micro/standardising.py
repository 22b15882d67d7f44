"""A standardiser: a gain and an offset for each feature of the input.

Raw features may differ in size a million times over, yet the input has one scale. So the input may
need a wider type than the rest of the model, and the gains more bits than other constants.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.targets.micro.arithmetic import ROOM, Fixed, add, at_least, multiply, negate
from einsmith.targets.micro.constants import Constants
from einsmith.targets.micro.evaluate import table_of
from einsmith.targets.micro.steps import External, Program, leaves
from einsmith.targets.micro.values import (
    Apply,
    Buffer,
    Expression,
    Load,
    Variable,
    points_in,
    position_in,
)

_USUAL_SPREAD = 8  # of the gains; within it, they are constants like any others
# The share of the standardised features that rounding the input may cost, by the model's width.
_TOLERATED_ERROR = {8: 0.04, 16: 0.003}
_WIDEST_PRODUCT = 2**58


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
        return given.bits > 16 or bool(abs(self.gains).max() > _USUAL_SPREAD * self.least_gain)

    def on(
        self, given: Buffer, bits: int, peak: float, unit: float | None, constants: Constants
    ) -> Fixed:
        """Each feature is centred first, and even the least gain keeps `bits`."""
        steps = self.gains * given.scale
        middles = np.divide(-self.offsets, steps, out=np.zeros_like(steps), where=steps != 0)
        middles = np.rint(middles + given.zero_point).clip(*given.bounds)
        rest = self.offsets + (middles - given.zero_point) * steps
        most_gain = min(ROOM, _WIDEST_PRODUCT >> given.bits)
        finest = max(abs(steps).max() / most_gain, abs(rest).max() / ROOM)
        scale = at_least(max(self.least_gain * given.scale / 2 ** (bits + 1), finest), unit)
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


def _standardisers(program: Program) -> Iterator[Standardiser]:
    for step in leaves(program.steps):
        parts = (
            () if isinstance(step, External) else step.value.parts(lambda x: not standardiser_in(x))
        )
        yield from filter(None, map(standardiser_in, parts))


def input_bits(program: Program, rows: Array, bits: int, is_on_grid: bool) -> int:
    """The narrowest type, from `bits` up, that keeps the features which are then magnified."""
    gains = np.zeros(program.input.size)
    for found in _standardisers(program):
        address = found.load.address
        variables = (*(x for x in address.variables if x not in found.variables), *found.variables)
        if found.gains.size > 1 and points_in(variables) <= len(gains):
            gains[table_of(address, variables).clip(0, len(gains) - 1)] = found.gains
    spread = np.linalg.norm((rows - rows.mean(axis=0)) * gains) if gains.any() else 0
    if not spread or (is_on_grid and bits == 8):
        return bits
    for width in (8, 16):
        # Its range gets a margin, and at 16 bits a sign and a scale that is a power of two.
        step = (max(rows.max(), 0) - min(rows.min(), 0)) * (1.1 if width == 8 else 4.3) / 2**width
        error = np.linalg.norm((np.rint(rows / step) * step - rows) * gains)
        if width >= bits and error <= _TOLERATED_ERROR[bits] * spread:
            return width
    return 32
