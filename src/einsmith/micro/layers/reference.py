"""Runs each integer operator in NumPy. Every array has a leading axis for the rows."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Node, integer
from einsmith.models.graph.forests import Forest
from einsmith.models.graph.integer import (
    WindowAxis,
    high_product,
    reciprocal_of_half,
    rounding_shift,
)


def _taps(images: Array, y: WindowAxis, x: WindowAxis, fill: int) -> Iterator[Array]:
    """Yields, for each tap of the window, what every output reads there."""
    widths = [(a.padding, max(0, a.span(a.outputs) - a.padding - a.extent)) for a in (y, x)]
    images = images.reshape(len(images), y.extent, x.extent, -1)
    padded = np.pad(images, [(0, 0), *widths, (0, 0)], constant_values=fill)
    for row, column in product(range(y.taps), range(x.taps)):
        strided = padded[:, row * y.dilation :: y.stride, column * x.dilation :: x.stride]
        yield strided[:, : y.outputs, : x.outputs]


def _convolution(layer: integer.Int8Convolution, images: Array) -> Array:
    depth = layer.weights.shape[3]
    weights = layer.weights.reshape(layer.groups, layer.filters // layer.groups, -1, depth)
    taps = _taps((images - layer.input_zero_point).astype(float), layer.y, layer.x, 0)
    sums = sum(
        tap.reshape(-1, layer.groups, depth).swapaxes(0, 1) @ weights[:, :, at].swapaxes(1, 2)
        for at, tap in enumerate(taps)
    )
    whole = np.asarray(sums, np.int64).swapaxes(0, 1).reshape(-1, layer.filters)
    return layer.requantize(whole + layer.bias)


def _pool(layer: integer.Pool, images: Array) -> Array:
    if layer.function == "max":
        levels = np.array(-128)
        for tap in _taps(images, layer.y, layer.x, -128):
            levels = np.maximum(levels, tap)
    else:
        both = images, np.ones_like(images)
        sums, counts = (np.asarray(sum(_taps(x, layer.y, layer.x, 0))) for x in both)
        levels = np.sign(sums) * ((abs(sums) + counts // 2) // counts)
    return levels.clip(layer.low, layer.high)


def _softmax(layer: integer.Softmax, scores: Array) -> Array:
    powers = layer.exponentials[scores.max(axis=-1, keepdims=True) - scores]
    total = rounding_shift(powers, 12).sum(axis=-1, keepdims=True)
    length = np.frexp(total)[1].astype(np.int64)
    reciprocal = np.minimum(2 * reciprocal_of_half((total << 32 - length) - 2**31), 2**31 - 1)
    return np.asarray(
        rounding_shift(high_product(reciprocal, powers), length + 3).clip(0, 255) - 128
    )


def _addresses(shape: tuple[int, ...], start: int, steps: tuple[int, ...]) -> Array:
    places = np.indices(shape, sparse=True)
    return np.ravel(start + sum(x * step for x, step in zip(places, steps, strict=True)))


def result_of(node: Node, inputs: list[Array]) -> Array:
    first, rows = inputs[0], len(inputs[0])
    match layer := node.operator:
        case integer.Int8Convolution():
            return _convolution(layer, first)
        case Forest():
            return layer(first)
        case integer.Pool():
            return _pool(layer, first)
        case integer.Softmax():
            return _softmax(layer, first)
        case integer.LookupTable(levels):
            return np.asarray(levels[first + 128])
        case integer.Reduce(axes, requantize):
            over = tuple(axis + 1 for axis in axes)
            if requantize:
                return requantize((first - node.inputs[0].zero_point).sum(axis=over))
            return np.asarray(first.max(axis=over))
        case integer.Arithmetic(function, factors, requantize):
            rank = max(x.ndim for x in inputs)
            a, b = (
                np.expand_dims(x - tensor.zero_point, tuple(range(1, 1 + rank - x.ndim)))
                for x, tensor in zip(inputs, node.inputs, strict=True)
            )
            if function == "*":
                return requantize(a * b)
            a, b = factors[0].times(a << 20), factors[1].times(b << 20)
            return requantize(a + b if function == "+" else a - b)
        case integer.Rearrange(blocks, fill):
            result = np.full((rows, node.output.size), fill or 0)
            for block, source in zip(blocks, inputs, strict=True):
                moved = source.reshape(rows, -1)[:, _addresses(*block[:3])]
                result[:, _addresses(block.shape, block.target, block.target_steps)] = moved
            return result
    raise ValueError(f"{node.place} is no integer operator")
