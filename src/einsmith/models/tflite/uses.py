"""Wraps one operator of the file, with the checks that every kind shares."""

from typing import Any

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor
from einsmith.models.graph.graphs import MAX_ELEMENTS
from einsmith.models.graph.integer import QuantizedMultiplier, Requantize, WindowAxis
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor
from einsmith.models.tflite.functions import factor_of, nearest

_ACTIVATIONS = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
_SAME = 0


class UnsupportedError(Exception):
    """Says what is wrong with one operator."""


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def as_levels(stored: TfliteTensor, allows_unsigned: bool = False) -> Tensor:
    """Checks a quantised tensor. A uint8 one is held as int8, with each value 128 lower."""
    name = f"{stored.name!r:.60}"
    is_unsigned = allows_unsigned and stored.type == "UINT8" and stored.values is None
    require(stored.type == "INT8" or is_unsigned, f"{name} is {stored.type.lower()}, not int8")
    require(not (stored.is_sparse or stored.is_variable), f"{name} is sparse or a variable")
    require(min(stored.shape, default=1) > 0, f"{name} has the shape {stored.shape}")
    require(stored.size <= MAX_ELEMENTS, f"{name} has over {MAX_ELEMENTS:,} elements")
    require(stored.scales.size == stored.zero_points.size == 1, f"{name} lacks a single scale")
    scale, zero_point = float(stored.scales[0]), int(stored.zero_points[0]) - 128 * is_unsigned
    require(1e-30 < scale < 1e30, f"{name} has the scale {scale:g}")
    require(-128 <= zero_point <= 127, f"{name} has the zero point {stored.zero_points[0]}")
    return Tensor(
        stored.name, stored.shape, np.dtype("int8"), stored.values, None, scale, zero_point
    )


def checked_factor(real: Any) -> QuantizedMultiplier:
    require(np.all(real < 2**30), "its scales are over 2^30 apart")
    return factor_of(real)


class OperatorUse:
    def __init__(self, file: TfliteFile, operation: Operation, tensors: dict[int, Tensor]) -> None:
        self.kind, self.options = operation.kind, operation.options
        self._file, self._operation, self._tensors = file, operation, tensors
        self.count = len(operation.inputs)
        self.read: list[Tensor] = []  # The graph's node takes these, in order.

    def _levels(self, index: int) -> Tensor:
        tensor = as_levels(self._file.tensors[index], allows_unsigned=self.kind == "QUANTIZE")
        return self._tensors.setdefault(index, tensor)

    def has(self, at: int) -> bool:
        return at < self.count and self._operation.inputs[at] >= 0

    def stored(self, at: int) -> TfliteTensor:
        require(self.has(at), f"it lacks input {at}")
        return self._file.tensors[self._operation.inputs[at]]

    def input(self, at: int = 0) -> Tensor:
        self.stored(at)
        self.read.append(self._levels(self._operation.inputs[at]))
        return self.read[-1]

    def constant(self, at: int, *types: str) -> Array:
        stored = self.stored(at)
        name, wanted = f"{stored.name!r:.60}", types or ("INT32", "INT64")
        require(stored.type in wanted, f"{name} is {stored.type.lower()}, not {wanted[0].lower()}")
        require(stored.values is not None, f"{name} is not a dense constant")
        return np.asarray(stored.values, np.int64)

    @property
    def output(self) -> Tensor:
        require(len(self._operation.outputs) == 1, "it has not exactly one output")
        return self._levels(self._operation.outputs[0])

    def gives(self, shape: tuple[int, ...]) -> None:
        """Checks the output's shape. Axes of 1 move no element, so they need not agree."""
        ours, theirs = ([x for x in y if x != 1] for y in (shape, self.output.shape))
        require(ours == theirs, f"its output is {self.output.shape}, where {shape} follows")

    def limits(self) -> tuple[int, int]:
        """Returns the quantised values that bound the fused activation."""
        code, output = self.options.get("FusedActivationFunction", 0), self.output
        require(code in _ACTIVATIONS, "its fused activation is no kind of ReLU")
        ends = np.asarray(_ACTIVATIONS[code], np.float32) / np.float32(output.scale)
        low, high = (nearest(ends) + output.zero_point).clip(-128, 127).tolist()
        return low, high

    def requantize(self, real: Any) -> Requantize:
        return Requantize(checked_factor(real), self.output.zero_point, *self.limits())

    def window(
        self, image: Tensor, taps: tuple[int, ...], channels: int
    ) -> tuple[WindowAxis, WindowAxis]:
        axes = []
        for letter, extent, count in zip("HW", image.shape[1:3], taps, strict=True):
            stride = self.options.get(f"Stride{letter}", 0)
            dilation = self.options.get(f"Dilation{letter}Factor", 1)
            span = (count - 1) * dilation + 1
            is_sane = min(stride, dilation, count) > 0 and max(stride, span) < 1 << 14
            require(is_sane, "its window, stride or dilation is not from 1 to 16,383")
            reach = extent if self.options.get("Padding") == _SAME else extent - span + 1
            outputs = ceil_div(reach, stride)
            padding = max(0, (outputs - 1) * stride + span - extent) // 2
            axes.append(WindowAxis(extent, outputs, count, stride, dilation, padding))
        self.gives((1, axes[0].outputs, axes[1].outputs, channels))
        padded = channels * axes[0].span(axes[0].outputs) * axes[1].span(axes[1].outputs)
        require(padded <= 4 * MAX_ELEMENTS, "its padded input is too large")
        return axes[0], axes[1]

    def image(self) -> Tensor:
        image = self.input()
        require(len(image.shape) == 4 and image.shape[0] == 1, f"{image.shape} is not one image")
        return image
