"""Defines the operators of a model that arrives quantised, each with its exact integer result.

Images are (batch, height, width, channels). Each tensor has its own width, most often 8 bits.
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
    # If so, the sum has 64 bits, the multiplier is cut to 16, and their product is rounded once.
    has_wide_sums: bool = False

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
    halves_to_even: bool = False  # ONNX rounds an average of bytes that way instead.


@dataclass(frozen=True)
class Reduce:
    """The maximum or minimum over some axes or, with `requantize`, the sum about the zero point."""

    axes: tuple[int, ...]
    requantize: Requantize | None = None
    is_least: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """A broadcast operation about the zero points. Terms gain bits, and then take their `factors`.

    "prelu" multiplies only a negative first operand by the second. Others take the one factor.
    """

    function: Literal["+", "-", "*", "min", "max", "squared difference", "prelu"]
    factors: tuple[QuantizedMultiplier, ...]
    requantize: Requantize
    gained_bits: int = 20


@dataclass(frozen=True)
class Rescale:
    """Requantises about the zero point, with a factor of its own for the negative side."""

    requantize: Requantize
    negative: QuantizedMultiplier

    def __call__(self, centred: Array) -> Array:
        below = self.requantize._replace(factor=self.negative)
        return np.where(centred < 0, below(centred), self.requantize(centred))


@dataclass(frozen=True)
class Sigmoid:
    """The logistic function or tanh, in 16 bits. `x * multiplier >> shift` counts 12,288ths."""

    is_tanh: bool
    multiplier: int = 3
    shift: int = 0


@dataclass(frozen=True)
class MatrixProduct:
    """Multiplies the last two axes of two tensors, about their zero points. Others broadcast."""

    are_transposed: tuple[bool, bool]
    requantize: Requantize
    has_wide_sums: bool = False


@dataclass(frozen=True, eq=False)
class Lstm:
    """Takes a sequence, the hidden state and the cell state, and gives the same three.

    The two dense layers' filters are the input, forget, output and cell gates, in 4,096ths.
    """

    from_input: Int8Convolution
    from_hidden: Int8Convolution
    update: QuantizedMultiplier  # It takes the product of two gates to the cell's scale.
    cell_limit: int | None
    cell_tanh: Sigmoid
    requantize: Requantize
    is_time_major: bool


@dataclass(frozen=True)
class Gather:
    """Takes the first input's slices that the second lists. An index out of range is clamped."""

    axis: int
    counts_back: bool = False  # A negative index then counts from the end, as in Python.


@dataclass(frozen=True, eq=False)
class Bilinear:
    """Resizes images. Each output row or column has two sources, and the second's 1,024ths."""

    rows: tuple[Array, Array, Array]
    columns: tuple[Array, Array, Array]


@dataclass(frozen=True)
class ArgExtreme:
    """The first position, along an axis, of the greatest or the least element."""

    axis: int
    is_least: bool


@dataclass(frozen=True)
class UnitLength:
    """Scales each row of the last axis to a length of 128."""


@dataclass(frozen=True, eq=False)
class LookupTable:
    """Any function of one element, as a lookup table."""

    levels: Array  # These are the results for the inputs -128 to 127.


@dataclass(frozen=True, eq=False)
class Softmax:
    """A softmax of int8 along the last axis. Its results span their type, from 0 to 1."""

    exponentials: Array  # They have 31 bits, and are for 0 to 255 levels below the greatest.


@dataclass(frozen=True, eq=False)
class WideSoftmax:
    """A softmax of int16 along the last axis, in 32,768ths. Its tables have 513 entries."""

    factor: QuantizedMultiplier  # It takes a difference to units of 10 / 65,535.
    exponentials: Array  # They are for -10 to 0.
    reciprocals: Array  # They are for 1 to 2.


@dataclass(frozen=True, eq=False)
class LogSoftmax:
    """The logarithm of a softmax of int8, along the last axis."""

    exponentials: Array  # They are as a softmax's.
    factor: QuantizedMultiplier  # It gives a difference 26 bits after the point.
    radius: int  # Further than this below the greatest, the result is the least of its type.
    fraction_bits: int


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
    Int8Convolution
    | MatrixProduct
    | Lstm
    | Pool
    | Reduce
    | ArgExtreme
    | UnitLength
    | Arithmetic
    | Rescale
    | Sigmoid
    | LookupTable
    | Softmax
    | WideSoftmax
    | LogSoftmax
    | Rearrange
    | Gather
    | Bilinear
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
