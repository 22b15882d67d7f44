"""Holds the activations of a quantised model, and builds a layer only when one is needed.

An activation is a view of a stored tensor. Moving its elements changes only the view's addresses,
and an element-wise function changes only its table. So channels stay last between convolutions, and
a chain of functions becomes one lookup.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Tensor, integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import CopyBlock, QuantizedMultiplier, Requantize, steps_of
from einsmith.models.tflite.functions import LEVELS, factor_of

INT8 = np.dtype(np.int8)


class Format(NamedTuple):
    """The scale and the zero point of int8 levels, and the levels that may occur."""

    scale: float
    zero_point: int
    low: int = -128
    high: int = 127

    def levels(self, reals: Any) -> Array:
        """Quantises in single precision, with halves to even, as ONNX defines it."""
        steps = np.rint(np.asarray(reals, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps + self.zero_point, self.low, self.high), np.int64)

    def reals(self, levels: Array) -> Array:
        return (levels - self.zero_point).astype(np.float32) * np.float32(self.scale)

    def requantize(self, scales: Any) -> Requantize:
        """Rescales sums with one rounding, as ONNX Runtime does, where TFLite would have two."""
        ratio = np.divide(scales, self.scale)
        if not np.all(ratio < 2**30):
            raise ValueError("its scales are over 2^30 apart")
        multiplier, exponent = factor_of(ratio)
        is_small = exponent < 0
        unshifted = np.where(is_small, np.rint(ratio * 2**31), multiplier).astype(np.int64)
        factor = QuantizedMultiplier(unshifted[()], np.maximum(exponent, 0))
        return Requantize(factor, self.zero_point, self.low, self.high)


@dataclass(frozen=True, eq=False)
class LevelView:
    """Has, at each position, the table's entry for the level that lies at that address."""

    addresses: Array
    tensor: Tensor
    table: Array
    format: Format | None  # Its levels hold every entry exactly, if there is one.

    @staticmethod
    def of(tensor: Tensor, addresses: "Array | None" = None) -> "LevelView":
        own = Format(tensor.scale, tensor.zero_point)
        addresses = in_order(tensor.shape) if addresses is None else addresses
        return LevelView(addresses, tensor, own.reals(LEVELS), own)

    @property
    def low(self) -> float:
        return float(self.table.min())

    @property
    def high(self) -> float:
        return float(self.table.max())


@dataclass(frozen=True, eq=False)
class Unscaled:
    """A layer's result, which can be built once a QuantizeLinear has given it a format."""

    addresses: Array
    build: Callable[[Format], Tensor]
    # A ReLU sets these limits, and most layers but products know some of their own.
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True, eq=False)
class KnownOperand:
    reals: Array
    # One that is quantised also has these, in its own shape: levels about zero, and their scales.
    levels: "Array | None" = None
    scales: "Array | None" = None


Activation = LevelView | Unscaled
Operand = Activation | KnownOperand


def need_levels(x: Operand) -> LevelView:
    if isinstance(x, KnownOperand):
        raise ValueError("its first input is a constant")
    if not (isinstance(x, LevelView) and x.format):
        raise ValueError("the file leaves its input in floating point")
    return x


def in_order(shape: Shape) -> Array:
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def stored_order(addresses: Array) -> list[int]:
    """Returns a view's axes in the order in which they are stored, the slowest first."""
    first = addresses.flat[0]
    gaps = [
        abs(addresses.flat[step] - first) if extent > 1 else np.inf
        for extent, step in zip(addresses.shape, steps_of(addresses.shape), strict=True)
    ]
    return sorted(range(addresses.ndim), key=lambda axis: -gaps[axis])


def block_of(addresses: Array) -> CopyBlock:
    """Finds the nest of strided loops that visits those addresses."""
    rest = addresses.ravel()
    extents: Shape = ()
    steps: Shape = ()
    while len(rest) > 1:
        gaps = np.diff(rest)
        extent = int(np.gcd.reduce([len(rest), *np.flatnonzero(gaps != gaps[0]) + 1]))
        if extent == 1:
            raise ValueError("it reads elements that are not evenly spaced")
        rest, extents, steps = rest[::extent], (extent, *extents), (int(gaps[0]), *steps)
    return CopyBlock(extents, int(rest[0]), steps, 0, steps_of(extents))


class Layers(NamedTuple):
    """Adds the layers of one of the file's nodes, perhaps long after that node was read."""

    nodes: list[Node]
    built: dict[Hashable, Tensor]  # A view that two nodes read is built once.
    name: str
    place: str

    def add(self, what: Operator, inputs: Sequence[Tensor], shape: Shape, to: Format) -> Tensor:
        dtype = INT8 if to.high < 128 and to.low >= -128 else np.dtype(np.int16)
        output = Tensor(self.place, shape, dtype, scale=to.scale, zero_point=to.zero_point)
        self.nodes.append(Node(self.name, what, tuple(inputs), (output,), self.place))
        return output

    def _once(self, key: Hashable, name: str, what: Operator, x: Tensor, *rest: Any) -> Tensor:
        if key not in self.built:
            self.built[key] = self._replace(name=name).add(what, [x], *rest)
        return self.built[key]

    def quantized(self, x: Activation, to: Format) -> LevelView:
        """Rounds an activation to a format's levels."""
        if isinstance(x, LevelView):
            return replace(x, table=to.reals(to.levels(x.table)), format=Format(*to[:2]))
        low, high = to.levels([x.low, x.high]).tolist()
        if (key := (x.build, limited := to._replace(low=low, high=high))) not in self.built:
            self.built[key] = x.build(limited)
        return LevelView.of(self.built[key], x.addresses)

    def rounded(self, x: Activation, to: Format, addresses: Array) -> Tensor:
        """Returns a tensor of that format, and within its limits, with the elements there."""
        return self.tensor(self.quantized(x, to), addresses)

    def tensor(self, x: LevelView, addresses: Array) -> Tensor:
        """Returns a tensor that holds the levels at those addresses, in their order and shape."""
        assert x.format
        tensor, levels = x.tensor, x.format.levels(x.table)
        if (levels != LEVELS).any():
            table = integer.LookupTable(levels)
            tensor = self._once((tensor, *levels), "lookup", table, tensor, tensor.shape, x.format)
        if not np.array_equal(addresses.ravel(), np.arange(tensor.size)):
            copy = integer.Rearrange((block_of(addresses),))
            tensor = self._once((tensor, copy), "copy", copy, tensor, addresses.shape, x.format)
        return self.add(op.Reshape(), [tensor], addresses.shape, x.format)
