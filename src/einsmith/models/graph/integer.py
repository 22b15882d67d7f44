"""Defines the operators of a model that arrives quantised, each with its exact int8 result.

Images are (1, height, width, channels).
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array


def high_product(a: Any, b: Any) -> Any:
    """Multiplies two fractions with 31 bits after the point. Halves round up."""
    return a * b + (1 << 30) >> 31


def rounding_shift(x: Any, bits: Any) -> Any:
    """Shifts right, and rounds halves away from zero."""
    return x + (1 << bits >> 1) - ((x < 0) & (bits > 0)) >> bits


class QuantizedMultiplier(NamedTuple):
    """The number `multiplier * 2^(exponent - 31)`, or an array with one for each channel."""

    multiplier: Any
    exponent: Any

    def times(self, x: Any) -> Array:
        """Multiplies `x`, rounding twice as TFLite Micro does. What goes in wraps at 32 bits."""
        widened = np.asarray(x, np.int64) << np.maximum(self.exponent, 0)
        product = high_product(widened.astype(np.int32).astype(np.int64), self.multiplier)
        return np.asarray(rounding_shift(product, np.maximum(-self.exponent, 0)))


class Requantize(NamedTuple):
    """Rescales a 32-bit sum to the output's quantised values."""

    factor: QuantizedMultiplier
    zero_point: int
    low: int = -128
    high: int = 127

    def __call__(self, sums: Any) -> Array:
        return np.asarray(np.clip(self.factor.times(sums) + self.zero_point, self.low, self.high))


class WindowAxis(NamedTuple):
    """How a window slides along the height or the width."""

    extent: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # This much lies before the first element.

    def span(self, outputs: int) -> int:
        """Counts the elements that so many outputs read, padding included."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.padding > 0 or self.span(self.outputs) > self.extent


@dataclass(frozen=True, eq=False)
class Int8Convolution:
    """A convolution.

    A depthwise one has a group for each input channel, and a dense layer is a column of pixels.
    """

    y: WindowAxis
    x: WindowAxis
    groups: int
    weights: Array  # The shape is (filters, y.taps, x.taps, channels in a group).
    bias: Array
    input_zero_point: int
    requantize: Requantize

    @property
    def filters(self) -> int:
        return len(self.weights)

    @property
    def channels(self) -> int:
        return self.groups * int(self.weights.shape[3])


@dataclass(frozen=True)
class Pool:
    """A pooling layer. Padding takes no part, and an average's halves round away from zero."""

    function: Literal["max", "average"]
    y: WindowAxis
    x: WindowAxis
    low: int
    high: int


@dataclass(frozen=True)
class Reduce:
    """The maximum over some axes or, with `requantize`, the sum about the zero point."""

    axes: tuple[int, ...]
    requantize: Requantize | None = None


@dataclass(frozen=True)
class Arithmetic:
    """A broadcast operation. The terms of a sum gain 20 bits, and then take their `factors`."""

    function: Literal["+", "-", "*"]
    factors: tuple[QuantizedMultiplier, ...]
    requantize: Requantize


@dataclass(frozen=True, eq=False)
class LookupTable:
    """Any function of one element, as a lookup table."""

    levels: Array  # These are the results for the inputs -128 to 127.


@dataclass(frozen=True, eq=False)
class Softmax:
    """A softmax along the last axis, whose results count 256ths from -128."""

    exponentials: Array  # They have 31 bits, and are for 0 to 255 levels below the greatest.


class CopyBlock(NamedTuple):
    """A block of elements to copy. Each side has a start, and a step for each axis of `shape`."""

    shape: tuple[int, ...]
    source: int
    source_steps: tuple[int, ...]
    target: int
    target_steps: tuple[int, ...]


@dataclass(frozen=True)
class Rearrange:
    """Moves a block from each input: padding, concatenation, a slice or a transpose."""

    blocks: tuple[CopyBlock, ...]
    fill: int | None = None  # It goes wherever no block does.


Int8Operator: TypeAlias = (
    Int8Convolution | Pool | Reduce | Arithmetic | LookupTable | Softmax | Rearrange
)


def steps_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a shape's row-major strides, in elements."""
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def reciprocal_of_half(fraction: Any) -> Any:
    """Returns 2 / (1 + fraction) in 29 bits, by three Newton steps from 48/17 - 32/17 d."""
    half = fraction + (1 << 31) >> 1
    estimate = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        error = (1 << 29) - high_product(half, estimate)
        estimate = estimate + 4 * high_product(estimate, error)
    return estimate
