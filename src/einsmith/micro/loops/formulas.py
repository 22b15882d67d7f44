"""Each operator as a formula for one element of its result. Nothing here reaches memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from einsmith import ir
from einsmith.micro.loops.fusion import long_extents
from einsmith.micro.loops.values import (
    Apply,
    Buffer,
    Dot,
    Expression,
    Greatest,
    Linear,
    Load,
    Number,
    Variable,
    position_in,
)
from einsmith.models.graph import operators as op

Shape: TypeAlias = tuple[int, ...]
Subscripts: TypeAlias = Sequence[Linear]

_INDEX_NAMES = "ijlmuvwz"


@dataclass(eq=False)
class Formula:
    shape: Shape
    build: Callable[[Subscripts], Expression]
    name: str = ""
    is_in_memory: bool = False  # each element is only a load or a number
    _built: dict[object, Expression] = field(default_factory=dict)

    def at(self, subscripts: Subscripts) -> Expression:
        key = tuple([x.key for x in subscripts])
        if key not in self._built:
            self._built[key] = element = self.build(subscripts)
            element.name = element.name or self.name
        return self._built[key]


def indices_for(
    shape: Shape, names: Sequence[str] = _INDEX_NAMES
) -> tuple[tuple[Variable, ...], list[Linear]]:
    """Loops over a shape, which skip its axes of one element, and the subscripts that they make."""
    unused = iter(names)
    axes = [Variable(next(unused) if extent > 1 else "", 0, extent - 1) for extent in shape]
    return tuple([x for x in axes if x.count > 1]), [Linear.of(x) for x in axes]


def flat(shape: Shape, subscripts: Subscripts) -> Linear:
    position = Linear()
    for extent, subscript in zip(shape, subscripts, strict=True):
        position = position * extent + subscript
    return position


def stored_in(buffer: Buffer, shape: Shape, start: Linear | None = None) -> Formula:
    return Formula(shape, lambda at: Load(buffer, flat(shape, at) + (start or 0)), "", True)


def number(value: float, shape: Shape) -> Formula:
    return Formula(shape, lambda at: Number(value), "", True)


def _moved(source: Formula, shape: Shape, to: Callable[[Subscripts], Subscripts]) -> Formula:
    return Formula(shape, lambda at: source.at(to(at)), "", source.is_in_memory)


def strided(view: Formula) -> Formula:
    """A view of a view of memory, as one view."""
    _, axes = indices_for(view.shape)
    element = view.at(axes)
    if isinstance(element, Number):
        return number(element.value, view.shape)
    assert isinstance(element, Load)
    strides = [sum(map(element.address.step, axis.terms)) for axis in axes]
    start = element.address.without(*(x for axis in axes for x in axis.terms))

    def build(at: Subscripts) -> Load:
        return Load(element.buffer, sum((x * y for x, y in zip(at, strides, strict=True)), start))

    return Formula(view.shape, build, "", True)


def reshaped(source: Formula, shape: Shape) -> Formula | None:
    """None if its elements must first be copied into order."""
    if long_extents(shape) == long_extents(source.shape):

        def without_unit_axes(at: Subscripts) -> Subscripts:
            kept = (x for x, extent in zip(at, shape, strict=True) if extent > 1)
            return [next(kept) if extent > 1 else Linear() for extent in source.shape]

        return _moved(source, shape, without_unit_axes)
    if not source.is_in_memory:
        return None
    over, subscripts = indices_for(source.shape)
    element = source.at(subscripts)
    if isinstance(element, Number):
        return number(element.value, shape)
    assert isinstance(element, Load)
    start = element.address + position_in(over) * -1
    return None if set(over) & set(start.terms) else stored_in(element.buffer, shape, start)


def transposed(source: Formula, axes: Shape) -> Formula:
    shape = tuple(source.shape[axis] for axis in axes)
    return _moved(source, shape, lambda at: [at[axes.index(axis)] for axis in range(len(axes))])


def mirrored(source: Formula, axis: int) -> Formula:
    last = source.shape[axis] - 1
    return _moved(
        source, source.shape, lambda at: [*at[:axis], at[axis] * -1 + last, *at[axis + 1 :]]
    )


def sliced(source: Formula, starts: Subscripts, shape: Shape) -> Formula:
    return _moved(source, shape, lambda at: [x + y for x, y in zip(starts, at, strict=True)])


def elementwise(function: str, operands: Sequence[Formula], shape: Shape) -> Formula:
    def element(operand: Formula, at: Subscripts) -> Expression:
        aligned = zip(operand.shape, at[len(at) - len(operand.shape) :], strict=True)
        return operand.at([x if extent > 1 else Linear() for extent, x in aligned])

    return Formula(shape, lambda at: Apply(function, tuple([element(x, at) for x in operands])))


def clipped(source: Formula, clip: op.Clip) -> Formula:
    for function, limit in (("max", clip.low), ("min", clip.high)):
        if math.isfinite(limit):
            source = elementwise(function, (source, number(limit, ())), source.shape)
    return source


def pooled(source: Formula, pool: op.MaxPool, shape: Shape) -> Formula:
    def build(at: Subscripts) -> Expression:
        over, taps = indices_for(pool.window, [f"d{x}" for x in _INDEX_NAMES])
        gaps, pads = pool.dilation or [1] * len(at), pool.padding or [(0, 0)] * len(at)
        axes = zip(at, pool.stride, taps, gaps, pads, strict=True)
        places = [x * step + tap * gap + -before for x, step, tap, gap, (before, _) in axes]
        guards = tuple(
            (x, extent)
            for x, extent in zip(places, source.shape, strict=True)
            if x.bounds[0] < 0 or x.bounds[1] >= extent
        )
        element = source.at(places)
        return Greatest(over, element, guards=guards) if over else element

    return Formula(shape, build)


def relabelled(position: Linear, labels: tuple[int, ...]) -> Expression:
    """Evenly spaced labels need no table."""
    steps = {y - x for x, y in pairwise(labels)}
    if len(steps) < 2:
        return position * sum(steps) + labels[0]
    table = Buffer("label", len(labels), "constant", np.array(labels), is_whole=True)
    table.bounds = min(labels), max(labels)
    return Load(table, position)


def normalised(source: Formula) -> Formula:
    def squares(at: Subscripts) -> Expression:
        over, last = indices_for(source.shape[-1:], "c")
        element = source.at([*at, *last])
        return Dot(over, element, element)

    totals = Formula(source.shape[:-1], squares, "squares")
    return Formula(source.shape, lambda at: Apply("normalise", (source.at(at), totals.at(at[:-1]))))


def contracted(product: op.Contraction, operands: dict[str, Formula]) -> Formula:
    """In the shape in which the statement sees its output."""
    statement = product.statement

    def subscripts(access: ir.Access, indices: dict[str, Linear]) -> list[Linear]:
        return [
            sum((indices[index] * step for index, step in x.terms), Linear({}, x.offset))
            for x in access.subscripts
        ]

    def summed(term: ir.Term, kept: dict[str, Linear]) -> Expression:
        names = [x for x in term.indices if x not in kept]
        long_names = [x for x in names if product.sizes[x] > 1]
        over, inner = indices_for(tuple(product.sizes[x] for x in names), long_names)
        places = [subscripts(x, kept | dict(zip(names, inner, strict=True))) for x in term.factors]
        left, right = (
            operands[x.tensor].at(at) for x, at in zip(term.factors, places, strict=True)
        )
        guards = tuple(
            (subscript, extent)
            for access, at in zip(term.factors, places, strict=True)
            for subscript, extent in zip(at, product.shapes[access.tensor], strict=True)
            if subscript.bounds[0] < 0 or subscript.bounds[1] >= extent
        )
        return Dot(over, left, right, guards) if over or guards else Apply("*", (left, right))

    def build(at: Subscripts) -> Expression:
        kept = dict(zip(statement.kept, at, strict=True))
        terms = (summed(term, kept) for term in statement.terms)
        return reduce(lambda x, y: Apply("+", (x, y)), terms)

    return Formula(product.shapes[statement.output.tensor], build)


def is_plain_product(statement: ir.Statement) -> bool:
    """What `contracted` takes: unscaled products of two tensors, each output written once."""
    are_pairs = all(len(term.factors) == 2 and term.scale == 1 for term in statement.terms)
    is_gather = tuple(x.index for x in statement.output.subscripts) == statement.kept
    return (
        are_pairs and is_gather and not statement.accumulates and statement.epilogue == ir.Total()
    )
