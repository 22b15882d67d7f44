"""Wraps one operator of the file, with the checks that every kind shares."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, State, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import MAX_ELEMENTS, Operator
from einsmith.models.graph.integer import QuantizedMultiplier, Requantize, WindowAxis
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor
from einsmith.models.tflite.functions import factor_of, nearest

# These have the schema's codes. Each fused activation but tanh clamps to a pair of limits.
ACTIVATION_LIMITS = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
FUSED_TANH, SAME_PADDING = 4, 0
# These are the types that an operator may take.
BYTES, LEVELS, INTEGERS = ("INT8",), ("INT8", "INT16"), ("INT8", "INT16", "INT32")


class UnsupportedError(ValueError):
    """Says what is wrong with one operator."""


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def require_type(stored: TfliteTensor, types: tuple[str, ...]) -> None:
    wanted = " or ".join(types[:2]).lower()
    require(stored.type in types, f"{stored.name!r:.60} is {stored.type.lower()}, not {wanted}")


def as_levels(stored: TfliteTensor) -> Tensor:
    """Checks a quantised tensor."""
    name = f"{stored.name!r:.60}"
    require_type(stored, INTEGERS)
    require(not stored.is_sparse, f"{name} is sparse")
    require(min(stored.shape, default=1) > 0, f"{name} has the shape {stored.shape}")
    require(stored.size <= MAX_ELEMENTS, f"{name} has over {MAX_ELEMENTS:,} elements")
    dtype = np.dtype(stored.type.lower())
    if stored.type == "INT32" and not stored.scales.any():  # It holds indices.
        return Tensor(stored.name, stored.shape, dtype, stored.values)
    require(stored.scales.size == stored.zero_points.size == 1, f"{name} lacks a single scale")
    scale, zero_point = float(stored.scales[0]), int(stored.zero_points[0])
    require(1e-30 < scale < 1e30, f"{name} has the scale {scale:g}")
    low, high = range_of(dtype)
    require(low <= zero_point <= high, f"{name} has the zero point {zero_point}")
    return Tensor(stored.name, stored.shape, dtype, stored.values, None, scale, zero_point)


def range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def checked_factor(real: Any) -> QuantizedMultiplier:
    require(np.all(abs(real) < 2**30), "its scales are over 2^30 apart")
    return factor_of(real)


def axes_of(given: Any, rank: int) -> list[int]:
    axes = np.ravel(given).tolist()
    require(all(-rank <= x < rank for x in axes), f"its input has no axes {axes!s:.40}")
    return [x % rank for x in axes]


def shaped(like: Tensor, shape: Iterable[int]) -> Tensor:
    """Returns a new tensor of the same type and scale."""
    tensor = replace(like, shape=tuple(map(int, shape)), values=None)
    require(0 < tensor.size <= 4 * MAX_ELEMENTS, f"it would need a tensor of {tensor.shape}")
    return tensor


class Dequantized(NamedTuple):
    """A float tensor, each of whose elements is a function of an integer tensor's."""

    source: Tensor
    reals: "Array | None" = None  # They are for each int8 value. With none, it is its own meaning.


class Spread(NamedTuple):
    """How SPACE_TO_BATCH_ND dealt a tensor's pixels out to several images."""

    source: Tensor
    block: list[int]
    padding: list[int]


@dataclass
class FileReading:
    """What is known of a file, part way through its operators. Keys are the tensors' numbers."""

    file: TfliteFile
    notes: list[str]
    unsigned: set[int]  # The file has these as uint8.
    written: set[int] = field(default_factory=set)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    floats: dict[int, Dequantized] = field(default_factory=dict)
    handles: dict[int, Hashable] = field(default_factory=dict)  # Each names a variable.
    initial: dict[Hashable, TfliteTensor] = field(default_factory=dict)
    assigned: dict[Hashable, Tensor | Dequantized] = field(default_factory=dict)
    state: dict[Hashable, State] = field(default_factory=dict)
    writers: dict[Tensor, Node] = field(default_factory=dict)  # They are in the order of running.
    # Each result of a PAD with zeros has its source and its widths.
    padded: dict[Tensor, tuple[Tensor, Array]] = field(default_factory=dict)
    spread: dict[Tensor, Spread] = field(default_factory=dict)

    def levels(self, index: int) -> Tensor:
        return self.tensors.setdefault(index, as_levels(self.file.tensors[index]))

    def origin(self, tensor: Tensor) -> Tensor:
        """Returns the tensor of which this one is only a reshape."""
        while (node := self.writers.get(tensor)) and isinstance(node.operator, op.Reshape):
            tensor = node.inputs[0]
        return tensor


class OperatorUse:
    def __init__(self, reading: FileReading, operation: Operation, place: str) -> None:
        self.kind, self.inputs, self.outputs, self.options = operation
        self.reading, self.operation, self.place = reading, operation, place
        self.read: list[Tensor] = []  # The graph's node takes these, in order.

    def has(self, at: int) -> bool:
        return at < len(self.inputs) and self.inputs[at] >= 0

    def stored(self, at: int) -> TfliteTensor:
        require(self.has(at), f"it lacks input {at}")
        return self.reading.file.tensors[self.inputs[at]]

    def input(self, at: int = 0, types: tuple[str, ...] = LEVELS) -> Tensor:
        require_type(stored := self.stored(at), types)
        is_ready = self.inputs[at] in self.reading.written or stored.values is not None
        require(is_ready, f"{stored.name!r:.60} has no value when it runs")
        self.read.append(self.reading.levels(self.inputs[at]))
        return self.read[-1]

    def constant(self, at: int, *types: str) -> Array:
        require_type(stored := self.stored(at), types or ("INT32", "INT64"))
        require(stored.values is not None, f"{stored.name!r:.60} is not a dense constant")
        return np.asarray(stored.values, np.int64)

    @property
    def stored_output(self) -> TfliteTensor:
        require(len(self.outputs) == 1, "it has not exactly one output")
        return self.reading.file.tensors[self.outputs[0]]

    def converted(self, types: tuple[str, ...]) -> Tensor:
        """Returns the output of an operator that may change the type."""
        require_type(self.stored_output, types)
        return self.reading.levels(self.outputs[0])

    @property
    def output(self) -> Tensor:
        """Returns the output, which has the type of the first input that was read."""
        if self.outputs[:1] and (known := self.reading.tensors.get(self.outputs[0])):
            return known
        return self.converted((self.read[0].dtype.name.upper(),) if self.read else INTEGERS)

    def add(self, operator: Operator, inputs: Iterable[Tensor], *outputs: Tensor) -> Tensor:
        """Adds a node to the graph, and returns its first output."""
        node = Node(self.kind, operator, tuple(inputs), outputs, self.place)
        self.reading.writers |= dict.fromkeys(outputs, node)
        return outputs[0]

    def gives(self, shape: Shape, output: Tensor | None = None) -> None:
        """Checks the output's shape. Axes of 1 move no element, so they need not agree."""
        given = (output or self.output).shape
        ours, theirs = ([x for x in y if x != 1] for y in (shape, given))
        require(ours == theirs, f"its output is {given}, where {shape} follows")

    def limits(self) -> tuple[int, int]:
        """Returns the quantised values that bound the fused activation."""
        code, output = self.options.get("FusedActivationFunction", 0), self.output
        require(code in ACTIVATION_LIMITS, "its fused activation is no kind of ReLU")
        ends = np.asarray(ACTIVATION_LIMITS[code], np.float32) / np.float32(output.scale)
        low, high = (nearest(ends) + output.zero_point).clip(*range_of(output.dtype)).tolist()
        return low, high

    def requantize(self, real: Any) -> Requantize:
        return Requantize(checked_factor(real), self.output.zero_point, *self.limits())

    def window(self, image: Shape, taps: Shape) -> tuple[WindowAxis, WindowAxis]:
        axes = []
        for letter, extent, count in zip("HW", image[1:3], taps, strict=True):
            stride = self.options.get(f"Stride{letter}", 0)
            dilation = self.options.get(f"Dilation{letter}Factor", 1)
            span = (count - 1) * dilation + 1
            is_sane = min(stride, dilation, count) > 0 and max(stride, span) < 1 << 14
            require(is_sane, "its window, stride or dilation is not from 1 to 16,383")
            reach = extent if self.options.get("Padding") == SAME_PADDING else extent - span + 1
            outputs = ceil_div(reach, stride)
            padding = max(0, (outputs - 1) * stride + span - extent) // 2
            axes.append(WindowAxis(extent, outputs, count, stride, dilation, padding))
        y, x = axes
        padded = image[0] * y.span(y.outputs) * x.span(x.outputs) * image[3]
        require(padded <= 4 * MAX_ELEMENTS, "its padded input is too large")
        return y, x

    def images(self, at: int = 0, types: tuple[str, ...] = LEVELS) -> Tensor:
        images = self.input(at, types)
        require(len(images.shape) == 4, f"{images.shape} is not the shape of images")
        return images


# It gives the operator from `use.read` to `use.output`, unless it has added its own nodes.
Reader: TypeAlias = Callable[[OperatorUse], "Operator | None"]
