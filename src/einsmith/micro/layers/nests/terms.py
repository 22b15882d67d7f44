"""Builds the loop nests of one integer operator, from expressions that take Python's operators."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.micro.program import arithmetic
from einsmith.micro.program.steps import ArrayStore, LoopStep
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Guards,
    Immediate,
    IndexedLoad,
    Linear,
    MaxReduction,
    ScalarExpr,
    Variable,
    bits_for,
    points_in,
    position_in,
    signed_range,
)
from einsmith.models.graph import Node
from einsmith.models.graph.integer import QuantizedMultiplier, Requantize, steps_of

Operand: TypeAlias = "IntegerTerm | ScalarExpr | int"


def _expression(x: Operand) -> ScalarExpr:
    if isinstance(x, IntegerTerm):
        return x.value
    return x if isinstance(x, ScalarExpr) else Immediate(int(x))


@dataclass(frozen=True)
class IntegerTerm:
    value: ScalarExpr

    def __add__(self, other: Operand) -> "IntegerTerm":
        return IntegerTerm(arithmetic.add(self.value, _expression(other)))

    def __neg__(self) -> "IntegerTerm":
        return IntegerTerm(arithmetic.negate(self.value))

    def __sub__(self, other: Operand) -> "IntegerTerm":
        return self + -IntegerTerm(_expression(other))

    def __mul__(self, other: Operand) -> "IntegerTerm":
        return IntegerTerm(arithmetic.multiply(self.value, _expression(other)))

    def __rshift__(self, bits: Operand) -> "IntegerTerm":
        return self.applied(">>", bits) if _expression(bits).bounds[1] else self

    def __abs__(self) -> "IntegerTerm":
        return self.applied("max", -self).within(0, self.value.magnitude)

    def applied(self, function: str, *others: Operand) -> "IntegerTerm":
        return IntegerTerm(arithmetic.applied(function, self.value, *map(_expression, others)))

    def named(self, name: str) -> "IntegerTerm":
        self.value.name = name
        return self

    def clamped(self, low: int = -(2**62), high: int = 2**62) -> "IntegerTerm":
        return IntegerTerm(arithmetic.clamp(self.value, (low, high)))

    def within(self, low: int, high: int) -> "IntegerTerm":
        """States bounds that the method guarantees, but that interval analysis cannot see."""
        least, most = self.value.bounds
        self.value.bounds = max(int(low), least), min(int(high), most)
        return self

    def saturated(self, bits: int) -> "IntegerTerm":
        return self.clamped(*signed_range(bits))

    @property
    def sign(self) -> "IntegerTerm":
        """Returns -1 where it is negative, and 1 elsewhere."""
        return (self >> max(16, bits_for(self.value.bounds)) - 1) * 2 + 1

    @property
    def top_bit(self) -> "IntegerTerm":
        """Returns the position of the highest bit that is set, in a positive 32-bit number."""
        return (self.clamped(1, 2**31 - 1).applied("log2", 14) >> 14).named("top_bit")

    def rounded(self, bits: int) -> "IntegerTerm":
        """Shifts right, and rounds halves up."""
        return self + (1 << bits >> 1) >> bits

    def times(self, factor: QuantizedMultiplier) -> "IntegerTerm":
        multiplier, exponent = map(_expression, factor)
        is_one = (multiplier.bounds, exponent.bounds) == ((1 << 30, 1 << 30), (1, 1))
        is_idle = is_one and self.value.magnitude < 1 << 30
        return self if is_idle else self.applied("rescale", multiplier, exponent)

    def high(self, other: Operand) -> "IntegerTerm":
        """Multiplies two fractions with 31 bits after the point."""
        return self.times(QuantizedMultiplier(other, 0))

    def leveled(self, requantize: Requantize) -> "IntegerTerm":
        """Adds the zero point and clamps, which is all that is left once it has been rescaled."""
        _, zero_point, low, high = requantize
        return self.clamped(low - zero_point, high - zero_point) + zero_point

    def summed(
        self, over: Sequence[Variable], by: Operand = 1, guards: Guards = ()
    ) -> "IntegerTerm":
        return IntegerTerm(Dot(loops(over), self.value, _expression(by), guards))

    def greatest(self, over: Sequence[Variable], guards: Guards = ()) -> "IntegerTerm":
        return (
            IntegerTerm(MaxReduction(loops(over), self.value, False, guards))
            if loops(over)
            else self
        )


def loops(variables: Sequence[Variable]) -> tuple[Variable, ...]:
    return tuple(x for x in variables if x.count > 1)


def counting(**counts: int) -> list[Variable]:
    return [Variable(name, 0, count - 1) for name, count in counts.items()]


def counting_over(shape: Shape) -> list[Variable]:
    return counting(**{f"i{axis}": extent for axis, extent in enumerate(shape)})


def broadcast(shape: Shape, over: Sequence[Variable]) -> Linear:
    """Returns the address in an array whose axes are the last of those loops, or have extent 1."""
    axes = zip(over[::-1], shape[::-1], steps_of(shape)[::-1], strict=False)
    return Linear({x: step for x, extent, step in axes if extent > 1})


def load(array: FlatArray, *over: Variable) -> IntegerTerm:
    return IntegerTerm(ArrayLoad(array, position_in(over)))


def element(array: FlatArray, position: IntegerTerm) -> IntegerTerm:
    return IntegerTerm(IndexedLoad(array, position.value))


def constant_array(name: str, values: Any, dtype: "DType | None" = None) -> FlatArray:
    """Returns a table of that type, or else of the narrowest that holds its values."""
    flat = np.ravel(values).astype(np.int64)
    bounds = int(flat.min()), int(flat.max())
    bits = 8 * dtype.itemsize if dtype is not None else bits_for(bounds)
    return FlatArray(name, flat.size, "constant", flat, bits=bits, bounds=bounds)


@dataclass
class Nests:
    """The steps of one node, as they are written."""

    node: Node
    inputs: tuple[FlatArray, ...]
    output: FlatArray
    steps: list[LoopStep] = field(default_factory=list)

    def table(self, role: str, values: Any) -> FlatArray:
        return constant_array(f"{self.output.name}_{role}", values)

    def constant(self, role: str, values: Any, *over: Variable) -> IntegerTerm:
        """Reads a table, which is stored only along the loops in which it varies."""
        values = np.reshape(values, [x.count for x in over])
        kept: list[Variable] = []
        for variable in over:
            if np.ptp(values, axis=len(kept)).any():
                kept.append(variable)
            else:
                values = values.take(0, axis=len(kept))
        return (
            load(self.table(role, values), *kept) if kept else IntegerTerm(Immediate(int(values)))
        )

    def centred(self, at: int, address: Linear) -> IntegerTerm:
        return IntegerTerm(ArrayLoad(self.inputs[at], address)) - self.node.inputs[at].zero_point

    def kept(self, role: str, over: Sequence[Variable], value: IntegerTerm) -> IntegerTerm:
        """Stores a value in an array of its own, and returns what reads it back."""
        bounds, size = value.value.bounds, points_in(tuple(over))
        array = FlatArray(f"{self.output.name}_{role}", size, bits=bits_for(bounds), bounds=bounds)
        array.is_whole = True
        self.store(over, value, array)
        return load(array, *over)

    def store(
        self,
        over: Sequence[Variable],
        value: IntegerTerm,
        array: FlatArray | None = None,
        address: Linear | None = None,
    ) -> None:
        """Adds a nest that writes the output, or another array, in order unless it is told."""
        address = address or position_in(tuple(over))
        step = ArrayStore(array or self.output, loops(over), address, value.value)
        step.place = self.node.place
        self.steps.append(step)
