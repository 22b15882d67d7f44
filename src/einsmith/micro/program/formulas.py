"""Expresses each operator as a formula for one element of its result, with no use of memory."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from einsmith import ir
from einsmith.ir.layouts import Shape
from einsmith.micro.program.fusion import long_extents
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Guards,
    Immediate,
    Indices,
    Linear,
    MaxReduction,
    ScalarExpr,
    ScalarOp,
    Variable,
    position_in,
)
from einsmith.models.graph import operators as op

LinearSubscripts: TypeAlias = Sequence[Linear]

_INDEX_NAMES = "ijlmuvwz"


@dataclass(eq=False)
class ElementFormula:
    shape: Shape
    build: Callable[[LinearSubscripts], ScalarExpr]
    name: str = ""
    is_in_memory: bool = False  # If so, each element is only a load or a number.
    _built: dict[object, ScalarExpr] = field(default_factory=dict)

    def at(self, subscripts: LinearSubscripts) -> ScalarExpr:
        key = tuple([x.key for x in subscripts])
        if key not in self._built:
            self._built[key] = element = self.build(subscripts)
            element.name = element.name or self.name
        return self._built[key]


def indices_for(shape: Shape, names: Sequence[str] = _INDEX_NAMES) -> tuple[Indices, list[Linear]]:
    """Returns loops over a shape's axes of several elements, and the subscripts that they make."""
    unused = iter(names)
    axes = [Variable(next(unused) if extent > 1 else "", 0, extent - 1) for extent in shape]
    return tuple([x for x in axes if x.count > 1]), [Linear.of(x) for x in axes]


def flat(shape: Shape, subscripts: LinearSubscripts) -> Linear:
    position = Linear()
    for extent, subscript in zip(shape, subscripts, strict=True):
        position = position * extent + subscript
    return position


def stored_in(buffer: FlatArray, shape: Shape, start: Linear | None = None) -> ElementFormula:
    return ElementFormula(
        shape, lambda at: ArrayLoad(buffer, flat(shape, at) + (start or 0)), "", True
    )


def number(value: float, shape: Shape) -> ElementFormula:
    return ElementFormula(shape, lambda at: Immediate(value), "", True)


def _guards(subscripts: LinearSubscripts, shape: Shape) -> Guards:
    """Returns a guard for each subscript that may fall in the padding."""
    axes = zip(subscripts, shape, strict=True)
    return tuple((x, extent) for x, extent in axes if x.bounds[0] < 0 or x.bounds[1] >= extent)


def _moved(
    source: ElementFormula, shape: Shape, to: Callable[[LinearSubscripts], LinearSubscripts]
) -> ElementFormula:
    return ElementFormula(shape, lambda at: source.at(to(at)), "", source.is_in_memory)


def strided(view: ElementFormula) -> ElementFormula:
    """Collapses a view of a view of memory into one view."""
    _, axes = indices_for(view.shape)
    element = view.at(axes)
    if isinstance(element, Immediate):
        return number(element.value, view.shape)
    assert isinstance(element, ArrayLoad)
    strides = [sum(map(element.address.step, axis.terms)) for axis in axes]
    start = element.address.without(*(x for axis in axes for x in axis.terms))

    def build(at: LinearSubscripts) -> ArrayLoad:
        return ArrayLoad(element.buffer, sum(map(operator.mul, at, strides), start))

    return ElementFormula(view.shape, build, "", True)


def reshaped(source: ElementFormula, shape: Shape) -> ElementFormula | None:
    """Returns a formula in another shape, or None if its elements must first be copied."""
    if long_extents(shape) == long_extents(source.shape):

        def without_unit_axes(at: LinearSubscripts) -> LinearSubscripts:
            kept = (x for x, extent in zip(at, shape, strict=True) if extent > 1)
            return [next(kept) if extent > 1 else Linear() for extent in source.shape]

        return _moved(source, shape, without_unit_axes)
    if not source.is_in_memory:
        return None
    over, subscripts = indices_for(source.shape)
    element = source.at(subscripts)
    if isinstance(element, Immediate):
        return number(element.value, shape)
    assert isinstance(element, ArrayLoad)
    start = element.address - position_in(over)
    return None if set(over) & set(start.terms) else stored_in(element.buffer, shape, start)


def transposed(source: ElementFormula, axes: Shape) -> ElementFormula:
    shape = tuple(source.shape[axis] for axis in axes)
    return _moved(source, shape, lambda at: [at[axes.index(axis)] for axis in range(len(axes))])


def mirrored(source: ElementFormula, axis: int) -> ElementFormula:
    last = source.shape[axis] - 1
    return _moved(source, source.shape, lambda at: [*at[:axis], -at[axis] + last, *at[axis + 1 :]])


def sliced(source: ElementFormula, starts: LinearSubscripts, shape: Shape) -> ElementFormula:
    return _moved(source, shape, lambda at: [x + y for x, y in zip(starts, at, strict=True)])


def elementwise(function: str, operands: Sequence[ElementFormula], shape: Shape) -> ElementFormula:
    def element(operand: ElementFormula, at: LinearSubscripts) -> ScalarExpr:
        aligned = zip(operand.shape, at[len(at) - len(operand.shape) :], strict=True)
        return operand.at([x if extent > 1 else Linear() for extent, x in aligned])

    return ElementFormula(
        shape, lambda at: ScalarOp(function, tuple([element(x, at) for x in operands]))
    )


def clipped(source: ElementFormula, clip: op.Clip) -> ElementFormula:
    for function, limit in (("max", clip.low), ("min", clip.high)):
        if math.isfinite(limit):
            source = elementwise(function, (source, number(limit, ())), source.shape)
    return source


def pooled(source: ElementFormula, pool: op.MaxPool, shape: Shape) -> ElementFormula:
    def build(at: LinearSubscripts) -> ScalarExpr:
        over, taps = indices_for(pool.window, [f"d{x}" for x in _INDEX_NAMES])
        gaps, pads = pool.dilation or [1] * len(at), pool.padding or [(0, 0)] * len(at)
        axes = zip(at, pool.stride, taps, gaps, pads, strict=True)
        places = [x * step + tap * gap - before for x, step, tap, gap, (before, _) in axes]
        element, guards = source.at(places), _guards(places, source.shape)
        return MaxReduction(over, element, guards=guards) if over else element

    return ElementFormula(shape, build)


def relabelled(position: Linear, labels: tuple[int, ...]) -> ScalarExpr:
    """Returns the label at a position. Evenly spaced labels need no table."""
    steps = {y - x for x, y in pairwise(labels)}
    if len(steps) < 2:
        return position * sum(steps) + labels[0]
    table = FlatArray("label", len(labels), "constant", np.array(labels), is_whole=True)
    table.bounds = min(labels), max(labels)
    return ArrayLoad(table, position)


def normalised(source: ElementFormula) -> ElementFormula:
    def squares(at: LinearSubscripts) -> ScalarExpr:
        over, last = indices_for(source.shape[-1:], "c")
        element = source.at([*at, *last])
        return Dot(over, element, element)

    totals = ElementFormula(source.shape[:-1], squares, "squares")
    return ElementFormula(
        source.shape, lambda at: ScalarOp("normalise", (source.at(at), totals.at(at[:-1])))
    )


def contracted(product: op.Contraction, operands: Sequence[ElementFormula]) -> ElementFormula:
    """Returns a product's formula, in the shape in which the statement sees its output.

    The readers give one unscaled pair of factors, and each output element is written once.
    """
    statement, sizes = product.statement, product.sizes
    (term,) = statement.terms
    summed = [x for x in term.indices if x not in statement.kept]

    def subscript(x: ir.Affine, indices: dict[str, Linear]) -> Linear:
        return sum((indices[index] * step for index, step in x.terms), Linear({}, x.offset))

    def build(at: LinearSubscripts) -> ScalarExpr:
        long_names = [x for x in summed if sizes[x] > 1]
        over, inner = indices_for(tuple(sizes[x] for x in summed), long_names)
        indices = dict(zip([*statement.kept, *summed], [*at, *inner], strict=True))
        a, b = ([subscript(x, indices) for x in factor.subscripts] for factor in term.factors)
        left, right = operands[0].at(a), operands[1].at(b)
        guards = _guards(a, operands[0].shape) + _guards(b, operands[1].shape)
        if not (over or guards):
            return ScalarOp("*", (left, right))
        data, shape = (a, operands[0].shape) if right.is_constant else (b, operands[1].shape)
        return Dot(over, left, right, guards, axes=tuple(zip(data, shape, strict=True)))

    return ElementFormula(product.shapes[statement.output.tensor], build)
