"""Writes element-wise functions, reductions and lookups as loop nests.

The methods and the order of their roundings are those of TensorFlow Lite's reference kernels and
of gemmlowp.
"""

import math
from functools import cache

import numpy as np

from einsmith.micro.layers.nests.terms import (
    IntegerTerm,
    Nests,
    broadcast,
    constant_array,
    counting,
    counting_over,
    element,
    load,
    loops,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    Immediate,
    Linear,
    MaxReduction,
    Variable,
    position_in,
)
from einsmith.models.graph import integer
from einsmith.models.graph.integer import QuantizedMultiplier


def _fraction(real: float, bits: int = 31) -> int:
    return round(real * 2.0**bits)


def _interpolated(table: FlatArray, position: IntegerTerm, bits: int) -> IntegerTerm:
    """Reads a table whose entries lie 2^bits apart. The result gains that many bits."""
    entry = (position >> bits).named("entry")
    below = element(table, entry).named("below")
    assert table.values is not None
    rises = np.diff(table.values)
    rise = (element(table, entry + 1) - below).within(rises.min(), rises.max())
    return below * (1 << bits) + rise * position.applied("&", (1 << bits) - 1)


@cache
def _sigmoid_table() -> FlatArray:
    """Has sigmoid(i / 24) - 1/2 in 65,536ths, each raised by half the error of its chords."""
    middle, before, after = (32_768 * np.tanh((np.arange(255) + x) / 48) for x in (0, -0.5, 0.5))
    entries = np.rint(middle + (middle - (before + after) / 2) / 2)
    return constant_array("sigmoid_table", [*entries, 32_767, 32_767])


def sigmoid(x: IntegerTerm, layer: integer.Sigmoid) -> IntegerTerm:
    """Returns the logistic function or tanh, in 32,768ths."""
    scaled = (x * layer.multiplier).rounded(layer.shift).named("argument")
    if layer.is_tanh:
        position = abs(scaled).clamped(0, 255 << 8)
        size = _interpolated(_sigmoid_table(), position, 8).rounded(8)
        return size.within(0, 32_767) * scaled.sign
    size = _interpolated(_sigmoid_table(), abs(scaled).clamped(0, 254 << 9), 9).rounded(10)
    return size.within(0, 16_383) * scaled.sign + 16_384


def write_function(
    nests: Nests, layer: integer.Rescale | integer.Sigmoid | integer.LookupTable
) -> None:
    over = counting(i=nests.output.size)
    x = nests.centred(0, position_in(tuple(over)))
    if isinstance(layer, integer.Sigmoid):
        value = sigmoid(x, layer)
    elif isinstance(layer, integer.LookupTable):
        value = element(nests.table("levels", layer.levels), load(nests.inputs[0], *over) + 128)
    elif layer.negative == (factor := layer.requantize.factor):
        value = x.times(factor).leveled(layer.requantize)
    else:
        value = x.clamped(low=0).times(factor) + x.clamped(high=0).times(layer.negative)
        value = value.leveled(layer.requantize)
    nests.store(over, value)


def write_arithmetic(nests: Nests, layer: integer.Arithmetic) -> None:
    shapes = [x.shape for x in nests.node.inputs]
    if shapes[0] == shapes[1]:
        shapes = [(nests.output.size,)] * 2
    over, factor = counting_over(np.broadcast_shapes(*shapes)), layer.requantize.factor
    a, b = (nests.centred(at, broadcast(shape, over)) for at, shape in enumerate(shapes))
    match layer.function:
        case "*":
            value = (a * b).times(factor)
        case "min" | "max":
            value = a.applied(layer.function, b).times(factor)
        case "prelu":
            value = a.clamped(low=0).times(*layer.factors) + (a.clamped(high=0) * b).times(factor)
        case _:
            pairs = zip((a, b), layer.factors, strict=True)
            a, b = ((x * (1 << layer.gained_bits)).times(own) for x, own in pairs)
            value = a + b if layer.function == "+" else a - b
            value = (value if layer.function in ("+", "-") else value * value).times(factor)
    nests.store(over, value.leveled(layer.requantize))


def write_reduction(nests: Nests, layer: integer.Reduce | integer.ArgExtreme) -> None:
    axes = layer.axes if isinstance(layer, integer.Reduce) else (layer.axis,)
    every = counting_over(nests.node.inputs[0].shape)
    inner, x = [every[at] for at in axes], load(nests.inputs[0], *every)
    ranked = -x if layer.is_least else x
    if isinstance(layer, integer.ArgExtreme):
        value = IntegerTerm(
            MaxReduction(loops(inner), ranked.value, True) if loops(inner) else Linear()
        )
    elif layer.requantize:
        total = (x - nests.node.inputs[0].zero_point).summed(inner)
        value = total.times(layer.requantize.factor).leveled(layer.requantize)
    else:
        value = -ranked.greatest(inner) if layer.is_least else ranked.greatest(inner)
    nests.store([x for x in every if x not in inner], value)


def _rows(nests: Nests) -> list[Variable]:
    """Returns a loop over the rows, and several over the last axis."""
    length = nests.node.inputs[0].shape[-1]
    return counting(row=nests.output.size // length, i=length, j=length, k=length)


def _reciprocal(fraction: IntegerTerm) -> IntegerTerm:
    """Returns 1 / (1 + fraction) in 31 bits, by three Newton steps from 48/17 - 32/17 d."""
    half = (fraction + (1 << 31) >> 1).within(1 << 29, 2**31 - 1).named("half")
    estimate = half.high(_fraction(-32 / 17, 29)) + _fraction(48 / 17, 29)
    for step in range(3):
        error = (-half.high(estimate.named(f"estimate{step}")) + (1 << 29)).within(-(2**27), 2**27)
        estimate += estimate.high(error) * 4
    return (estimate * 2).saturated(32)


def _logarithm(total: IntegerTerm) -> IntegerTerm:
    """Takes a number from 1 up with 19 bits after the point, and gives 26.

    A power of two and a quarter brings it near 2^(-1/4), about which a rational function holds.
    """
    root, fourth_root = _fraction(0.5**0.5), 2**0.25
    top, lower_top = total.top_bit, total.high(root).top_bit
    first = (((total * (1 << 30)) >> top).high(root) * 2).saturated(32)
    reduced = first.applied("min", ((total * (1 << 30)) >> lower_top).saturated(32)).named(
        "reduced"
    )
    quarters = (top * 4 - 75).applied("max", lower_top * 4 - 73)
    mean = (reduced + _fraction(1 / fourth_root)).rounded(1)
    gap = ((reduced - _fraction(1 / fourth_root)) * 2).named("gap")
    square = gap.high(gap)
    above = gap.high(reduced) + gap.high(square).high(_fraction(11 / 240 * fourth_root))
    inner = gap + square.high(_fraction(fourth_root / 20))
    below = mean.high(inner + _fraction(2 / fourth_root - fourth_root))
    below += gap.high(_fraction(fourth_root / 4))
    rest = above.times(QuantizedMultiplier(2**31 - 1, -6)).high(_reciprocal(below))
    return (((quarters * (1 << 23)).high(_fraction(math.log(2))) + rest) * 2).named("logarithm")


def write_softmax(nests: Nests, layer: integer.Softmax | integer.LogSoftmax) -> None:
    (row, i, j, k), scores = _rows(nests), nests.inputs[0]
    powers = nests.table("powers", layer.exponentials)
    greatest = nests.kept("greatest", [row], load(scores, row, k).greatest([k]))
    below, each = ((greatest - load(scores, row, x)).within(0, 255) for x in (i, j))
    total = ((element(powers, each) >> 11) + 1 >> 1).summed([j]).within(1 << 19, 2**31 - 1)
    if isinstance(layer, integer.Softmax):
        top, bits = total.top_bit, nests.output.bits
        inverse = _reciprocal((total * (1 << 31) >> top).within(1 << 31, 2**32 - 1) - (1 << 31))
        share = element(powers, below).times(QuantizedMultiplier(inverse, -top + (bits - 12)))
        value = share - (1 << bits - 1)
    else:
        multiplier, exponent = map(int, layer.factor)
        difference = (below * -multiplier).rounded(31 - exponent) - _logarithm(total)
        is_far = (
            (below - layer.radius).applied("positive")
            if layer.radius < 255
            else IntegerTerm(Immediate(0))
        )
        size = (is_far * (1 << 31) - difference).rounded(26 - layer.fraction_bits)
        value = -size + nests.node.output.zero_point
    nests.store([row, i], value.saturated(nests.output.bits))


def write_wide_softmax(nests: Nests, layer: integer.WideSoftmax) -> None:
    (row, i, j, k), scores = _rows(nests), nests.inputs[0]

    def looked_up(role: str, values: object, position: IntegerTerm) -> IntegerTerm:
        result = _interpolated(nests.table(role, values), position.clamped(0, 65_535), 7)
        return result.rounded(7).within(0, 32_767)

    difference = load(scores, row, i) - load(scores, row, k).greatest([k])
    position = difference.within(-65_535, 0).times(layer.factor) + 65_535
    power = nests.kept("powers", [row, i], looked_up("exp", layer.exponentials, position))
    assert isinstance(power.value, ArrayLoad)
    total = load(power.value.buffer, row, j).summed([j])
    top = total.top_bit
    position = ((total * (1 << 30)) >> top).rounded(14) - 65_536
    inverse = looked_up("reciprocals", layer.reciprocals, position).named("inverse")
    nests.store([row, i], ((power * inverse * 2) >> top).rounded(1).saturated(16))


def write_normalisation(nests: Nests, _: integer.UnitLength) -> None:
    """Finds each row's inverse length by five Newton steps."""
    row, i, j, _k = _rows(nests)
    each = nests.centred(0, position_in((row, j)))
    squares = each.summed([j], each).clamped(low=1)
    pairs = ((-squares.top_bit + 28) >> 1).within(0, 14).named("pairs")
    half = ((squares * (1 << 28)) >> -pairs * 2 + 29).rounded(1).within(0, 1 << 27).named("half")
    root = IntegerTerm(Immediate(1 << 28))
    for _step in range(5):
        cube = (root.high(root).high(root) * 64).saturated(32)
        root = ((root.high(3 << 27) - half.high(cube)) * 8).within(0, 1 << 30).named("root")
    root = (root.high(_fraction(0.5**0.5)) * 8) >> (-pairs + 14).clamped(high=3)
    factor = QuantizedMultiplier(root.saturated(32), (pairs - 4).clamped(high=7))
    nests.store([row, i], nests.centred(0, position_in((row, i))).times(factor).saturated(8))


def write_rearrangement(nests: Nests, layer: integer.Rearrange) -> None:
    if layer.fill is not None:
        nests.store(counting(i=nests.output.size), IntegerTerm(Immediate(layer.fill)))
    for block, source in zip(layer.blocks, nests.inputs, strict=True):
        over = counting_over(block.shape)
        read, written = (
            sum(map(Linear.__mul__, map(Linear.of, over), steps), Linear({}, start))
            for start, steps in (block[1:3], block[3:])
        )
        nests.store(over, IntegerTerm(ArrayLoad(source, read)), address=written)


def write_gather(nests: Nests, layer: integer.Gather) -> None:
    (table, indices), shape = nests.inputs, nests.node.inputs[0].shape
    extent, length = shape[layer.axis], math.prod(shape[layer.axis + 1 :])
    over = row, i, j = counting(row=table.size // extent // length, i=indices.size, j=length)
    index = load(indices, i).clamped(-extent * layer.counts_back, extent - 1)
    if layer.counts_back:
        index = (index + (-index).applied("positive") * extent).within(0, extent - 1)
    start = index * length
    nests.store(over, element(table, start + (Linear.of(row) * (extent * length) + Linear.of(j))))


def write_bilinear(nests: Nests, layer: integer.Bilinear) -> None:
    count, height, width, channels = nests.node.inputs[0].shape
    over = counting(image=count, y=len(layer.rows[0]), x=len(layer.columns[0]), c=channels)
    image, y, x, c = over

    def sources(axis: tuple[np.ndarray, ...], step: int, index: Variable) -> list[IntegerTerm]:
        tables = {"first": axis[0] * step, "second": axis[1] * step, "share": axis[2]}
        return [nests.constant(f"{index.name}_{role}", x, index) for role, x in tables.items()]

    *rows, down = sources(layer.rows, width * channels, y)
    *columns, across = sources(layer.columns, channels, x)
    start = Linear.of(image) * (height * width * channels) + Linear.of(c)
    corners = [[element(nests.inputs[0], a + b + start) for b in columns] for a in rows]
    upper, lower = (left * 1024 + (right - left) * across for left, right in corners)
    value = upper * 1024 + (lower - upper) * down
    nests.store(over, (abs(value).rounded(20) * value.sign).within(-128, 127))
