"""Writes convolutions, pools, matrix products and the LSTM as loop nests, at any width."""

from collections.abc import Sequence

import numpy as np

from einsmith.micro.layers.nests.functions import sigmoid
from einsmith.micro.layers.nests.terms import (
    IntegerTerm,
    Nests,
    broadcast,
    counting,
    counting_over,
    load,
    loops,
)
from einsmith.micro.program.steps import Repeat
from einsmith.micro.program.values import (
    ArrayLoad,
    Dot,
    FlatArray,
    Guards,
    Linear,
    Variable,
    position_in,
)
from einsmith.models.graph import integer
from einsmith.models.graph.integer import Int8Convolution, QuantizedMultiplier, WindowAxis


def _window(
    axes: tuple[WindowAxis, WindowAxis], image: Variable, *places: Variable
) -> tuple[list[Variable], Linear, Guards]:
    """Returns the loops over a window's taps, the pixel that they reach, and its guards."""
    taps, pixel, guards = counting(i=axes[0].taps, j=axes[1].taps), Linear.of(image), []
    for axis, place, tap in zip(axes, places, taps, strict=True):
        subscript = Linear.of(place) * axis.stride + Linear.of(tap) * axis.dilation - axis.padding
        pixel = pixel * axis.extent + subscript
        guards += [(subscript, axis.extent)] * axis.is_padded
    return taps, pixel, tuple(guards)


def _wide_factor(factor: QuantizedMultiplier) -> QuantizedMultiplier:
    """Returns a multiplier of 16 bits, and the shift to the right that follows it."""
    return QuantizedMultiplier(
        np.minimum(factor.multiplier + (1 << 15) >> 16, 32_767), 15 - factor.exponent
    )


def _filtered(
    nests: Nests,
    role: str,
    layer: Int8Convolution,
    data: ArrayLoad,
    filters: Sequence[Variable],
    over: Sequence[Variable],
    guards: Guards = (),
) -> IntegerTerm:
    """Returns one output of a layer. Each filter's weights lie in the order of `over`."""
    weights, bias, zero_point = layer.weights.reshape(layer.filters, -1), layer.bias, 0
    if guards:
        zero_point = layer.input_zero_point
    else:
        bias = bias - layer.input_zero_point * weights.sum(axis=1)
    # Weights about a zero point still fit a byte, if the sum of the data makes up for it.
    shifts = [
        np.maximum(x.max(axis=-1) - 127, 0) + np.minimum(x.min(axis=-1) + 128, 0)
        for x in (weights.ravel(), weights)
    ]
    offsets = np.broadcast_to(shifts[int(np.ptp(weights) > 255)], layer.filters)
    offsets = offsets * (np.ptp(weights, axis=1).max() <= 255)
    stored, centred = weights - offsets[:, None], IntegerTerm(data) - zero_point
    reach = int(abs(stored).sum(axis=1).max()) * centred.value.magnitude
    table = load(nests.table(f"{role}weights", stored), *filters, *over).value
    total = IntegerTerm(Dot(loops(over), centred.value, table, guards, proven=(-reach - 1, reach)))
    total += centred.summed(over, 1, guards) * nests.constant(f"{role}offsets", offsets, *filters)
    total += nests.constant(f"{role}biases", bias, *filters)
    factor = layer.requantize.factor
    tables = zip(
        ("multipliers", "shifts"),
        _wide_factor(factor) if layer.has_wide_sums else factor,
        strict=True,
    )
    multiplier, shift = (nests.constant(role + name, x, *filters) for name, x in tables)
    if layer.has_wide_sums:
        return (total * multiplier >> shift - 1).rounded(1).leveled(layer.requantize)
    return total.times(QuantizedMultiplier(multiplier, shift)).leveled(layer.requantize)


def _images(nests: Nests, y: WindowAxis, x: WindowAxis, channels: int) -> list[Variable]:
    count = nests.inputs[0].size // (y.extent * x.extent * channels)
    return counting(image=count, y=y.outputs, x=x.outputs)


def write_convolution(nests: Nests, layer: Int8Convolution) -> None:
    depth, outer = layer.weights.shape[3], _images(nests, layer.y, layer.x, layer.channels)
    *filters, c = counting(group=layer.groups, filter=layer.filters // layer.groups, c=depth)
    taps, pixel, guards = _window((layer.y, layer.x), *outer)
    data = ArrayLoad(nests.inputs[0], pixel * layer.channels + position_in((filters[0], c)))
    nests.store(outer + filters, _filtered(nests, "", layer, data, filters, [*taps, c], guards))


def _clear_taps(axis: WindowAxis) -> np.ndarray:
    """Counts, for each output, the taps that miss the padding."""
    starts = np.arange(axis.outputs) * axis.stride - axis.padding
    return np.asarray(np.minimum(starts + axis.taps, axis.extent) - np.maximum(starts, 0))


def write_pool(nests: Nests, layer: integer.Pool) -> None:
    (c,) = counting(c=nests.node.inputs[0].shape[3])
    outer = _images(nests, layer.y, layer.x, c.count)
    taps, pixel, guards = _window((layer.y, layer.x), *outer)
    data = IntegerTerm(ArrayLoad(nests.inputs[0], pixel * c.count + Linear.of(c)))
    if layer.function == "max":
        value = data.greatest(taps, guards)
    else:
        rows, columns = (
            nests.constant(f"{x.name}_taps", _clear_taps(axis), x)
            for axis, x in zip((layer.y, layer.x), outer[1:], strict=True)
        )
        total, count = data.summed(taps, 1, guards), rows * columns
        if layer.halves_to_even:
            is_odd = abs(total).applied("/", count).applied("&", 1)
            magnitude = (abs(total) + (count + is_odd - 1 >> 1)).applied("/", count)
        else:
            magnitude = (abs(total) + (count >> 1)).applied("/", count)
        value = magnitude * total.sign
    nests.store([*outer, c], value.clamped(layer.low, layer.high))


def write_matrix_product(nests: Nests, layer: integer.MatrixProduct) -> None:
    shapes, flips = [x.shape for x in nests.node.inputs], layer.are_transposed
    batch = counting_over(np.broadcast_shapes(*(x[:-2] for x in shapes)))
    rows, depth = shapes[0][-2:][:: -1 if flips[0] else 1]
    row, column, k = counting(row=rows, column=shapes[1][-2 if flips[1] else -1], k=depth)
    a, b = (
        nests.centred(at, broadcast(shapes[at], batch + axes[:: -1 if flips[at] else 1]))
        for at, axes in enumerate(([row, k], [k, column]))
    )
    total, factor = a.summed([k], b), layer.requantize.factor
    if layer.has_wide_sums:
        multiplier, shift = map(int, _wide_factor(factor))
        total = (total * multiplier).rounded(shift)
    value = total if layer.has_wide_sums else total.times(factor)
    nests.store([*batch, row, column], value.leveled(layer.requantize))


def write_lstm(nests: Nests, layer: integer.Lstm) -> None:
    """Updates the hidden state and the cell state where they lie."""
    (source, hidden, cell), shape = nests.inputs, nests.node.outputs[0].shape
    step, each = counting(step=shape[not layer.is_time_major], sequence=shape[layer.is_time_major])
    when = (step, each) if layer.is_time_major else (each, step)
    units, before = shape[2], len(nests.steps)
    gate, first_three, unit = counting(gate=4, i=3 * units, unit=units)
    j, k = counting(j=layer.from_input.channels, k=units)
    gates = FlatArray(f"{nests.output.name}_gates", 4 * units, bits=16, bounds=(-32_768, 32_767))
    gates.scale = 2**-12
    total = _filtered(
        nests,
        "input_",
        layer.from_input,
        ArrayLoad(source, position_in((*when, j))),
        [gate, unit],
        [j],
    )
    total += _filtered(
        nests,
        "hidden_",
        layer.from_hidden,
        ArrayLoad(hidden, position_in((each, k))),
        [gate, unit],
        [k],
    )
    nests.store([gate, unit], total.saturated(16), gates)
    nests.store([first_three], sigmoid(load(gates, first_three), integer.Sigmoid(False)), gates)

    places = (Linear.of(unit) + units * at for at in range(4))
    admitted, kept, shown, candidate = (IntegerTerm(ArrayLoad(gates, x)) for x in places)
    own = position_in((each, unit))
    old = (kept * load(cell, each, unit)).times(QuantizedMultiplier(1 << 30, -14)).saturated(16)
    new = (admitted * sigmoid(candidate, integer.Sigmoid(True))).times(layer.update).saturated(16)
    limits = (
        (-32_768, 32_767) if layer.cell_limit is None else (-layer.cell_limit, layer.cell_limit)
    )
    nests.store([unit], (old + new).clamped(*limits), cell, own)
    result = shown * sigmoid(load(cell, each, unit), layer.cell_tanh)
    nests.store(
        [unit], result.times(layer.requantize.factor).leveled(layer.requantize), hidden, own
    )
    nests.store([unit], load(hidden, each, unit), nests.output, position_in((*when, unit)))
    for counter in loops((each, step)):
        nests.steps[before:] = [Repeat(counter, nests.steps[before:])]
