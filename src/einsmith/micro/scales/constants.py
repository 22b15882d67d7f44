"""Finds a program's constants in the order of use, and stores them as integer tables."""

import math
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.micro.program.arithmetic import at_least, multiply_wide
from einsmith.micro.program.evaluate import table_of
from einsmith.micro.program.steps import read_by
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Immediate,
    Indices,
    Linear,
    ScalarExpr,
    ScalarOp,
    Widths,
    bits_for,
    points_in,
    position_in,
)


class KnownValues(NamedTuple):
    """Real values that are known before the program runs, and where it reads them."""

    source: FlatArray  # They come from this parameter.
    values: Array  # They have an axis for each variable, if there are variables.
    variables: Indices | None  # It is None if they keep the parameter's own order.
    address: Linear


def known(expression: ScalarExpr, order: Indices) -> KnownValues | None:
    """Lays a constant out as the loops in `order` read it, unless that would repeat elements."""
    sources = read_by(expression) if expression.is_constant else []
    if not sources:
        return None
    source = max(sources, key=lambda x: x.size)
    used = expression.variables
    variables = (*(x for x in used if x not in order), *(x for x in order if x in used))
    if points_in(variables) <= source.size:
        values = table_of(expression, variables)
        is_finite = np.isfinite(values).all()
        return KnownValues(source, values, variables, position_in(variables)) if is_finite else None
    if isinstance(expression, ArrayLoad) and source.values is not None:
        return KnownValues(source, source.values, None, expression.address)
    return None


class AffineChain(NamedTuple):
    """An expression as a core, to which constants are then added or by which it is multiplied."""

    core: ScalarExpr
    links: list[ScalarOp]  # The innermost comes first.

    @staticmethod
    def of(expression: ScalarExpr, shared: Set[ScalarExpr] = frozenset()) -> "AffineChain":
        """Takes the longest chain that has none of the `shared` parts inside it."""
        links = []
        while isinstance(expression, ScalarOp) and expression.function in ("+", "-", "*"):
            a, b = expression.operands
            inner = b if a.is_constant else a
            if a.is_constant == b.is_constant or inner in shared:
                break
            links.append(expression)
            expression = inner
        return AffineChain(expression, links[::-1])

    @property
    def variables(self) -> Indices:
        """Returns those on which the constants depend."""
        constants = (x for link in self.links[::-1] for x in link.operands if x.is_constant)
        return tuple({x: 0 for constant in constants for x in constant.variables})

    @np.errstate(all="ignore")
    def folded(self, gains: Array, over: Indices) -> tuple[Array, Array] | None:
        """Returns gains and offsets, with a row for each point of `over`, unless one overflows."""
        offsets = np.zeros(len(gains))
        for link in self.links:
            a, b = link.operands
            values = table_of(a if a.is_constant else b, over).ravel()
            if link.function == "*":
                gains, offsets = gains * values[:, None], offsets * values
            elif link.function == "-" and a.is_constant:
                gains, offsets = -gains, values - offsets
            else:
                offsets = offsets + (values if link.function == "+" else -values)
        return (gains, offsets) if np.isfinite(gains).all() and np.isfinite(offsets).all() else None


class Constants:
    """A program's integer tables. Equal ones are stored once."""

    def __init__(self, widths: Widths) -> None:
        self._asked, self.widths = widths, dict(widths)
        self.noise: dict[FlatArray, float] = {}  # Rounding each layer's weights brings this error.
        self.sized: set[FlatArray] = set()  # These are the parameters whose width has mattered.
        self._tables: dict[tuple[int, bytes], FlatArray] = {}

    def width_of(self, parameter: FlatArray) -> int:
        self.sized.add(parameter)
        return self._asked[parameter]

    def widen(self, parameter: FlatArray, bits: int, noise: float) -> None:
        """Notes the width that one use of it took, and the error that this brings."""
        self.noise[parameter] = math.hypot(self.noise.get(parameter, 0.0), noise)
        self.widths[parameter] = max(self.widths[parameter], bits)

    def table(self, name: str, values: Array, bits: int = 0) -> FlatArray:
        integers = np.rint(values).astype(np.int64).ravel()
        bounds = int(integers.min()), int(integers.max())
        bits = bits or bits_for(bounds)
        fresh = FlatArray(name, integers.size, "constant", integers, bits=bits, bounds=bounds)
        return self._tables.setdefault((bits, integers.tobytes()), fresh)

    def load(self, name: str, values: Array, address: Linear, bits: int = 0) -> ScalarExpr:
        table = self.table(name, values, bits)
        low, high = table.bounds
        return Immediate(low) if low == high else ArrayLoad(table, address)

    def times(
        self, x: ScalarExpr, name: str, values: Array, at: Linear, unit: float | None, terms: int
    ) -> tuple[ScalarExpr, float]:
        """Returns `x * values` and its scale, such that `terms` of them add up within 64 bits.

        Each value has a mantissa and a shift of its own, so they may differ in size without limit.
        """
        most = 2**31 - 1
        largest, power = multiply_wide(x, Immediate(most))
        spare = max(0, (largest.magnitude * terms).bit_length() - 62)
        scale = at_least((float(abs(values).max()) or 1.0) / most * 2**spare, unit)
        sizes = np.maximum(abs(values) / scale, most / 2.0**62)
        shifts = np.floor(np.log2(most / sizes)).clip(spare, 62)
        mantissas = (values / scale * 2**shifts).clip(-most, most)
        product, _ = multiply_wide(x, self.load(f"{name}_mantissas", mantissas, at))
        shifted = ScalarOp(">>", (product, self.load(f"{name}_shifts", shifts, at)))
        return shifted, scale / 2.0**power
