"""A program's constants: their real values in the order of use, and their integer tables."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.loops.arithmetic import at_least, multiply_wide
from einsmith.micro.loops.evaluate import table_of
from einsmith.micro.loops.steps import read_by
from einsmith.micro.loops.values import (
    Apply,
    Buffer,
    Expression,
    Linear,
    Load,
    Number,
    Variable,
    bits_for,
    points_in,
    position_in,
)


class Known(NamedTuple):
    """Real values that are known before the program runs, and where it reads them."""

    source: Buffer  # the parameter that they come from
    values: Array  # with an axis for each variable, if there are variables
    variables: tuple[Variable, ...] | None  # None where they stay in the parameter's own order
    address: Linear


def known(expression: Expression, order: tuple[Variable, ...]) -> Known | None:
    """Layouts out as the loops in `order` read them, unless that would repeat elements."""
    sources = read_by(expression) if expression.is_constant else []
    if not sources:
        return None
    source = max(sources, key=lambda x: x.size)
    used = expression.variables
    variables = (*(x for x in used if x not in order), *(x for x in order if x in used))
    if points_in(variables) <= source.size:
        values = table_of(expression, variables)
        return (
            Known(source, values, variables, position_in(variables))
            if np.isfinite(values).all()
            else None
        )
    if isinstance(expression, Load) and source.values is not None:
        return Known(source, source.values, None, expression.address)
    return None


class Constants:
    """Equal tables are stored once."""

    def __init__(self, widths: Mapping[Buffer, int]) -> None:
        self.widths = dict(widths)
        self.noise: dict[Buffer, float] = {}  # that rounding each layer's weights brings
        self._asked = widths
        self.sized: set[Buffer] = set()  # the parameters whose width has mattered
        self._tables: dict[tuple[int, bytes], Buffer] = {}

    def width_of(self, parameter: Buffer) -> int:
        self.sized.add(parameter)
        return self._asked[parameter]

    def widen(self, parameter: Buffer, bits: int, noise: float) -> None:
        """Notes the width that one use of it took, and the error that this brings."""
        self.noise[parameter] = math.hypot(self.noise.get(parameter, 0.0), noise)
        self.widths[parameter] = max(self.widths[parameter], bits)

    def table(self, name: str, values: Array, bits: int = 0) -> Buffer:
        integers = np.rint(values).astype(np.int64).ravel()
        bounds = int(integers.min()), int(integers.max())
        bits = bits or bits_for(bounds)
        fresh = Buffer(name, integers.size, "constant", integers, bits=bits, bounds=bounds)
        return self._tables.setdefault((bits, integers.tobytes()), fresh)

    def load(self, name: str, values: Array, address: Linear, bits: int = 0) -> Expression:
        table = self.table(name, values, bits)
        return (
            Number(table.bounds[0]) if table.bounds[0] == table.bounds[1] else Load(table, address)
        )

    def times(
        self,
        x: Expression,
        name: str,
        values: Array,
        at: Linear,
        unit: float | None,
        terms: int = 1,
    ) -> tuple[Expression, float]:
        """Returns `x * values` and its scale, such that `terms` of them add up within 64 bits.

        Each value has a mantissa and a shift of its own, so they may differ in size without limit.
        """
        most = 2**31 - 1
        largest, power = multiply_wide(x, Number(most))
        spare = max(0, (largest.magnitude * terms).bit_length() - 62)
        scale = at_least((float(abs(values).max()) or 1.0) / most * 2**spare, unit)
        sizes = np.maximum(abs(values) / scale, most / 2.0**62)
        shifts = np.floor(np.log2(most / sizes)).clip(spare, 62)
        mantissas = (values / scale * 2**shifts).clip(-most, most)
        product, _ = multiply_wide(x, self.load(f"{name}_mantissas", mantissas, at))
        shifted = Apply(">>", (product, self.load(f"{name}_shifts", shifts, at)))
        return shifted, scale / 2.0**power
