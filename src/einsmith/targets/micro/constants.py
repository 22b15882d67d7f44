"""A program's constants: their real values in the order of use, and their integer tables."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.targets.micro.evaluate import table_of
from einsmith.targets.micro.steps import read_by
from einsmith.targets.micro.values import (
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
    """Laid out as the loops in `order` read them, unless that would repeat elements."""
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
        self._widths = widths
        self.sized: set[Buffer] = set()  # the parameters whose width has mattered
        self._tables: dict[tuple[int, bytes], Buffer] = {}

    def width_of(self, parameter: Buffer) -> int:
        self.sized.add(parameter)
        return self._widths[parameter]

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
