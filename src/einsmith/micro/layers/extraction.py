"""Finds the convolutions and dense layers in integer loop nests, and gives each a kernel.

Calibration fuses a product with whatever reads it. Taken out again, it is the operator that a
`.tflite` file would bring, and gets the same kernels. No bit of any result changes.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from einsmith.micro.chips import Chip
from einsmith.micro.layers.schedule import call_of
from einsmith.micro.program.arithmetic import multiply, plus, split
from einsmith.micro.program.evaluate import table_of
from einsmith.micro.program.runs import sparse_tables
from einsmith.micro.program.steps import (
    ArrayStore,
    Assign,
    Conditional,
    KernelCall,
    LoopProgram,
    LoopStep,
    Repeat,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Immediate,
    Indices,
    Linear,
    MaxReduction,
    Reduction,
    ScalarExpr,
    ScalarOp,
    Variable,
    points_in,
    position_in,
    substituted,
)
from einsmith.models.graph import Node, Tensor
from einsmith.models.graph.integer import (
    Int8Convolution,
    QuantizedMultiplier,
    Requantize,
    WindowAxis,
)

_LEAST_PRODUCTS = 2048  # For fewer, a kernel's code outweighs the time that it saves.


class _RoundedSum(NamedTuple):
    """The value `round(dot * factor / 2**shift) + offset`, clamped, and then pooled."""

    dot: Dot
    factor: ScalarExpr
    shift: int
    offset: int
    pools: list[MaxReduction]


def _rounded_sum(value: ScalarExpr) -> _RoundedSum | None:
    """Takes a value apart. Each step keeps the order, so clamps and maxima may all come last."""
    factor: ScalarExpr = Immediate(1)
    pools, added, shift, offset = [], 0, 0, 0
    while not isinstance(value, Dot):
        is_scaled = factor.bounds != (1, 1)
        match value:
            case ScalarOp("min" | "max", (_, Immediate())) if not factor.variables:
                pass
            case MaxReduction(locates=False) if not factor.variables:
                pools.append(value)
            case ScalarOp("+", (_, Immediate(number))) if not is_scaled:
                added += int(number)
            case ScalarOp(">>", (_, Immediate(bits))) if not shift:
                shift, offset, added = int(bits), added, 0
            case ScalarOp("*", (_, by)) if shift and by.is_constant and by.bounds[0] > 0:
                factor = multiply(by, factor)
            case _:
                return None
        value = value.operands[0]
    is_exact = 0 < shift < 32 and added == 1 << shift - 1 and factor.bounds[1] < 1 << shift
    return _RoundedSum(value, factor, shift, offset, pools) if is_exact else None


class _ImageAxis(NamedTuple):
    window: WindowAxis = WindowAxis(1, 1)
    taps: Indices = ()
    place: Linear = Linear()  # This output is the one that the nest needs.
    subscript: Linear = Linear()
    step: int = 0  # The data's elements lie this far apart along it.


def _image_axis(subscript: Linear, extent: int, step: int, dot: Dot) -> _ImageAxis | None:
    taps = tuple(x for x in subscript.terms if x in dot.over)
    start = subscript.without(*taps)
    stride = math.gcd(*start.terms.values()) or 1
    place = Linear({x: each // stride for x, each in start.terms.items()})
    dilation = sum(map(subscript.step, taps)) or 1
    outputs, padding = place.bounds[1] + 1, -start.offset
    window = WindowAxis(extent, outputs, points_in(taps), stride, dilation, padding)
    meets_data = 0 <= padding < window.span(1) and start.bounds[1] < extent
    is_plain = len(taps) < 2 and min(subscript.terms.values(), default=0) > 0
    is_usable = meets_data and is_plain and outputs <= points_in(place.variables)
    return _ImageAxis(window, taps, place, subscript, step) if is_usable else None


def _image_axes(dot: Dot, data: ArrayLoad, groups: Indices) -> list[_ImageAxis] | None:
    """Returns the height and the width: the axes along which a window slides, or is padded."""
    axes, outermost = [], max(map(data.address.step, groups), default=math.inf)
    for subscript, extent in dot.axes:
        step = next((data.address.step(x) // n for x, n in subscript.terms.items()), 0)
        slides = not set(subscript.terms) <= set(dot.right.variables)
        if slides or step > outermost or any(subscript is x for x, _ in dot.guards):
            axis = _image_axis(subscript, extent, step, dot)
            if not axis or set(axis.place.terms) & set(dot.right.variables):
                return None
            axes.append(axis)
    axes.sort(key=lambda x: -x.step)
    return None if axes[2:] else [*axes, _ImageAxis(), _ImageAxis()][:2]


class _Extraction:
    def __init__(self, program: LoopProgram, chip: Chip, notes: list[str]) -> None:
        self._sparse, self._chip, self._notes = sparse_tables(program), chip, notes

    def steps(self, steps: list[LoopStep]) -> list[LoopStep]:
        done: list[LoopStep] = []
        for step in steps:
            if isinstance(step, Repeat):
                done.append(Repeat(step.counter, self.steps(step.steps)))
            elif isinstance(step, Conditional):
                done.append(
                    Conditional(step.condition, *map(self.steps, (step.then, step.otherwise)))
                )
            else:
                done += self._nest(step) if isinstance(step, ArrayStore | Assign) else [step]
        return done

    def _nest(self, step: ArrayStore | Assign) -> list[LoopStep]:
        looped = {
            x for part in step.value.parts() if isinstance(part, Reduction) for x in part.over
        }
        looped.update(step.over if isinstance(step, ArrayStore) else ())
        before: list[LoopStep] = []

        def taken_out(part: ScalarExpr) -> ScalarExpr | None:
            found = _rounded_sum(part) if part.bounds[1] - part.bounds[0] < 256 else None
            return found and self._layer(part, found, looped, step, before)

        value = substituted(step.value, taken_out)
        match step, value, before:
            case ArrayStore(buffer, _, address, terms=0), ArrayLoad(made, at), [
                *_,
                KernelCall() as last,
            ]:
                if (buffer.size, buffer.bits, address.key) == (made.size, 8, at.key):
                    return [*before[:-1], replace(last, output=buffer)]
        return [*before, replace(step, value=value)] if before else [step]

    def _layer(
        self,
        value: ScalarExpr,
        found: _RoundedSum,
        looped: set[Variable],
        step: ArrayStore | Assign,
        before: list[LoopStep],
    ) -> ScalarExpr | None:
        """Adds the layer's steps to `before`, and returns what reads its result."""
        dot = found.dot
        (data, data_offset), weights = split(dot.left), dot.right
        if not (isinstance(data, ArrayLoad) and isinstance(weights, ArrayLoad) and dot.axes):
            return None
        own = [x for x in weights.variables if x not in dot.over]
        groups = tuple(x for x in own if data.address.step(x))
        filters = (*groups, *(x for x in own if x not in groups))
        if not (axes := _image_axes(dot, data, groups)):
            return None
        y, x = axes
        pixels = y.window.outputs * x.window.outputs
        if (
            (data.buffer.bits, weights.buffer.bits) != (8, 8)
            or not looped.issuperset((*filters, *y.place.terms, *x.place.terms))
            or max(dot.magnitude, weights.buffer.size * pixels) >= 1 << 31
            or weights.buffer.size * pixels < _LEAST_PRODUCTS
            or (pixels == 1 and weights.buffer in self._sparse)
        ):
            return None
        summed = (each for each in dot.over if each not in y.taps + x.taps)
        depth = tuple(sorted(summed, key=lambda each: -data.address.step(each)))
        image = _channels_last(data, y, x, groups + depth, step.place, before)

        (low, high), count = value.bounds, points_in(filters)
        moved = max(0, -128 - low) + min(0, 127 - high)  # This brings the result within a byte.

        def table(of: ScalarExpr, *inner: Variable) -> np.ndarray:
            return table_of(of, filters + inner).astype(np.int64).ravel()

        # With an exponent of zero it rounds once, as the nest does.
        factor = QuantizedMultiplier(table(found.factor) << 31 - found.shift, np.zeros(count, int))
        operator = Int8Convolution(
            y.window,
            x.window,
            points_in(groups),
            table(weights, *y.taps, *x.taps, *depth).reshape(
                count, y.window.taps, x.window.taps, -1
            ),
            table(dot.start),
            -data_offset,
            Requantize(factor, found.offset + moved, low + moved, high + moved),
        )
        result = FlatArray(weights.buffer.name.replace("_weights", "_result"), pixels * count)
        result.bits, result.bounds = 8, (low + moved, high + moved)
        shapes = (y.window.extent, x.window.extent, -1), (y.window.outputs, x.window.outputs, -1)
        source, target = map(_tensor, (image, result), shapes)
        name = "convolution" if pixels > 1 else "dense"
        node = Node(name, operator, (source,), (target,), step.place)
        before.append(call_of(node, (image,), result, self._chip, self._notes))
        address = (y.place * x.window.outputs + x.place) * count + position_in(filters)
        load: ScalarExpr = ArrayLoad(result, address)
        for pool in reversed(found.pools):
            load = replace(pool, body=load)
        return plus(load, -moved)


def _tensor(buffer: FlatArray, shape: tuple[int, int, int]) -> Tensor:
    height, width, _ = shape
    return Tensor(buffer.name, (1, height, width, buffer.size // height // width), np.dtype("i1"))


def _channels_last(
    data: ArrayLoad,
    y: _ImageAxis,
    x: _ImageAxis,
    channels: Indices,
    place: str,
    before: list[LoopStep],
) -> FlatArray:
    """Returns the data by row, column and channel. Any other order is copied first."""
    row, column = Variable("y", 0, y.window.extent - 1), Variable("x", 0, x.window.extent - 1)
    address = data.address
    for axis, index in ((y, row), (x, column)):
        address += (Linear.of(index) - axis.subscript) * axis.step
    over = tuple(index for index in (row, column, *channels) if index.count > 1)
    if (address.key, data.buffer.size) == (position_in(over).key, points_in(over)):
        return data.buffer
    copy = replace(
        data.buffer, name=f"{data.buffer.name}_pixels", size=points_in(over), role="arena"
    )
    before.append(
        ArrayStore(copy, over, position_in(over), ArrayLoad(data.buffer, address), 0, place)
    )
    return copy


def with_kernels(program: LoopProgram, chip: Chip, notes: list[str]) -> LoopProgram:
    return replace(program, steps=_Extraction(program, chip, notes).steps(program.steps))
