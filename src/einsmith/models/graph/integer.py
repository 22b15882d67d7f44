"""The operators of a model that arrives quantised. Each states its int8 result to the last bit.

Images are (1, height, width, channels).
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from einsmith.ir.dtypes import Array


def high_product(a: Any, b: Any) -> Any:
    """Of two fractions with 31 bits after the point. Halves round up."""
    return a * b + (1 << 30) >> 31


def rounding_shift(x: Any, bits: Any) -> Any:
    """Halves round away from zero."""
    return x + (1 << bits >> 1) - ((x < 0) & (bits > 0)) >> bits


class Factor(NamedTuple):
    """`multiplier * 2^(exponent - 31)`: one number, or an array with one for each channel."""

    multiplier: Any
    exponent: Any

    def times(self, x: Any) -> Array:
        """Rounded twice, as TFLite Micro does. What goes in wraps at 32 bits."""
        widened = np.asarray(x, np.int64) << np.maximum(self.exponent, 0)
        product = high_product(widened.astype(np.int32).astype(np.int64), self.multiplier)
        return np.asarray(rounding_shift(product, np.maximum(-self.exponent, 0)))


class Requantize(NamedTuple):
    """From a 32-bit sum to the output's levels."""

    factor: Factor
    zero_point: int
    low: int = -128
    high: int = 127

    def __call__(self, sums: Any) -> Array:
        return np.asarray(np.clip(self.factor.times(sums) + self.zero_point, self.low, self.high))


class Axis(NamedTuple):
    """How a window slides along the height or the width."""

    extent: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element

    def span(self, outputs: int) -> int:
        """What that many outputs read, padding included."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.padding > 0 or self.span(self.outputs) > self.extent


@dataclass(frozen=True, eq=False)
class Convolution:
    """A depthwise one has a group for each input channel. A dense layer is a column of pixels."""

    y: Axis
    x: Axis
    groups: int
    weights: Array  # (filters, y.taps, x.taps, channels in a group)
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
    """Padding takes no part. An average's halves round away from zero."""

    function: Literal["max", "average"]
    y: Axis
    x: Axis
    low: int
    high: int


@dataclass(frozen=True)
class Reduce:
    """Over some axes: their greatest level, or with `requantize`, the sum about the zero point."""

    axes: tuple[int, ...]
    requantize: Requantize | None = None


@dataclass(frozen=True)
class Arithmetic:
    """With broadcasting. The terms of a sum gain 20 bits, and then take their `factors`."""

    function: Literal["+", "-", "*"]
    factors: tuple[Factor, ...]
    requantize: Requantize


@dataclass(frozen=True, eq=False)
class Table:
    """Any function of one element."""

    levels: Array  # for the inputs -128 to 127


@dataclass(frozen=True, eq=False)
class Softmax:
    """Along the last axis, in 256ths from -128."""

    exponentials: Array  # in 31 bits, for 0 to 255 levels below the greatest


class Block(NamedTuple):
    """Elements that move. Each side has a start, and a step for each axis of `shape`."""

    shape: tuple[int, ...]
    source: int
    source_steps: tuple[int, ...]
    target: int
    target_steps: tuple[int, ...]


@dataclass(frozen=True)
class Rearrange:
    """Moves a block from each input: padding, concatenation, a slice or a transpose."""

    blocks: tuple[Block, ...]
    fill: int | None = None  # of what no block covers


Operator: TypeAlias = Convolution | Pool | Reduce | Arithmetic | Table | Softmax | Rearrange


def steps_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Row-major."""
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def reciprocal_of_half(fraction: Any) -> Any:
    """2 / (1 + fraction) in 29 bits, by three of Newton's steps from the line 48/17 - 32/17 d."""
    half = fraction + (1 << 31) >> 1
    estimate = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
    for _ in range(3):
        error = (1 << 29) - high_product(half, estimate)
        estimate = estimate + 4 * high_product(estimate, error)
    return estimate
