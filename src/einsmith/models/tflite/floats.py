"""Translates a float `.tflite` file to ONNX nodes, which are lowered and checked like any others.

Weights that the file stores as integers or as float16 become floats. Each image operator stands
between two transposes, which the lowering cancels.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from einsmith.ir.dtypes import Array
from einsmith.models.graph.graphs import MAX_ELEMENTS
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor
from einsmith.models.tflite.float_state import with_state_passed
from einsmith.models.tflite.shapes import resolve_shapes
from einsmith.models.tflite.state import check_lstm
from einsmith.models.tflite.uses import ACTIVATION_LIMITS, FUSED_TANH, SAME_PADDING

_OPSET = 20
_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_ONNX_GATES = (0, 3, 1, 2)  # The file has them in the order input, forget, cell, output.


def _reals(stored: TfliteTensor) -> Array:
    assert stored.values is not None
    if not stored.scales.size or stored.type.startswith("FLOAT"):
        return stored.values.astype(np.float32 if stored.type.startswith("FLOAT") else np.int64)
    along = [1] * len(stored.shape)
    if stored.scales.size > 1:
        along[stored.quantized_axis if len(along) > 1 else 0] = -1
    zero_points = stored.zero_points.reshape(along) if stored.zero_points.any() else 0
    return np.asarray((stored.values - np.int64(zero_points)) * stored.scales.reshape(along), "f4")


class _Use:
    """One operator of the file, and the ONNX nodes that it becomes."""

    def __init__(self, file: TfliteFile, operation: Operation, name: str, names: list[str]) -> None:
        self._file, self.operation, self._name, self._names = file, operation, name, names
        self.kind, self.count = operation.kind, len(operation.inputs)
        self.shapes = [file.tensors[x].shape for x in operation.outputs]
        self.graph = onnx.GraphProto()

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operation.options.get(name, default)

    def has(self, at: int) -> bool:
        return at < self.count and self.operation.inputs[at] >= 0

    def stored(self, at: int) -> TfliteTensor:
        if not self.has(at):
            raise ValueError(f"it lacks input {at}")
        tensor = self._file.tensors[self.operation.inputs[at]]
        if tensor.is_sparse or tensor.is_variable:
            raise ValueError(f"{tensor.name!r:.60} is sparse or a variable")
        return tensor

    def input(self, at: int = 0) -> str:
        self.stored(at)
        return self._names[self.operation.inputs[at]]

    def integers(self, at: int) -> Array:
        if (stored := self.stored(at)).values is None or stored.values.dtype.kind != "i":
            raise ValueError(f"{stored.name!r:.60} is not a constant of integers")
        return stored.values.astype(np.int64)

    def __call__(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a node. An input that is not a name is a constant."""
        stem, names = f"{self._name}/{len(self.graph.node)}", []
        for at, x in enumerate(inputs):
            names.append(x if isinstance(x, str) else f"{stem}/{at}")
            if not isinstance(x, str):
                values = np.asarray(x, "f4" if isinstance(x, float) else "i8")
                self.graph.initializer.append(onnx.numpy_helper.from_array(values, names[-1]))
        node = onnx.helper.make_node(kind, names, [output or stem], self._name, **attributes)
        self.graph.node.append(node)
        return output or stem

    def clipped(self, x: str, low: float, high: float) -> str:
        return self("Clip", x, float(low), float(high))

    def on_image(self, kind: str, *others: Any, **attributes: Any) -> str:
        image = self("Transpose", self.input(), perm=_TO_FIRST)
        return self("Transpose", self(kind, image, *others, **attributes), perm=_TO_LAST)

    def window(self, taps: tuple[int, ...], image_at: int = 0) -> dict[str, Any]:
        """Returns a window's attributes. Where padding is uneven, more of it comes after."""
        strides = [self.option(f"Stride{x}") for x in "HW"]
        gaps = [self.option(f"Dilation{x}Factor", 1) for x in "HW"]
        spans = (np.array(taps) - 1) * gaps + 1
        large, small = self.stored(image_at).shape[1:3], self.shapes[0][1:3]
        large, small = (small, large) if image_at else (large, small)
        totals = np.maximum((np.array(small) - 1) * strides + spans - large, 0)
        totals *= self.option("Padding") == SAME_PADDING
        pads = [*(totals // 2).tolist(), *(totals - totals // 2).tolist()]
        return {"kernel_shape": taps, "strides": strides, "dilations": gaps, "pads": pads}

    def biased(self, x: str, at: int = 2) -> str:
        return self("Add", x, self.input(at)) if self.has(at) else x


def _convolution(use: _Use) -> str:
    order = (3, 0, 1, 2) if use.kind == "DEPTHWISE_CONV_2D" else _TO_FIRST
    _, depth, *taps = (use.stored(1).shape[axis] for axis in order)
    given = [use("Transpose", use.input(1), perm=order)] + [use.input(2) for _ in range(use.has(2))]
    groups = use.stored(0).shape[3] // max(depth, 1)
    return use.on_image("Conv", *given, group=groups, **use.window(tuple(taps)))


def _transposed_convolution(use: _Use) -> str:
    window = use.window(taps := use.stored(1).shape[1:3], image_at=2)
    reach = (np.array(use.stored(2).shape[1:3]) - 1) * window["strides"] + taps
    window["output_padding"] = np.maximum(use.shapes[0][1:3] - reach, 0).tolist()
    image = use("Transpose", use.input(2), perm=_TO_FIRST)
    sums = use("ConvTranspose", image, use("Transpose", use.input(1), perm=(3, 0, 1, 2)), **window)
    return use.biased(use("Transpose", sums, perm=_TO_LAST), 3)


def _dense(use: _Use) -> str:
    if use.option("WeightsFormat"):
        raise ValueError("its weights are shuffled")
    rows = use("Reshape", use.input(), [-1, use.stored(1).shape[1]])
    return use.biased(use("Gemm", rows, use.input(1), transB=1))


def _matrix_product(use: _Use) -> str:
    def operand(at: int, option: str) -> str:
        *batch, rows, columns = range(len(use.stored(at).shape))
        given = use.input(at)
        return (
            use("Transpose", given, perm=[*batch, columns, rows]) if use.option(option) else given
        )

    return use("MatMul", operand(0, "AdjX"), operand(1, "AdjY"))


def _pool(kind: str, use: _Use) -> str:
    return use.on_image(kind, **use.window((use.option("FilterHeight"), use.option("FilterWidth"))))


def _reduce(kind: str, use: _Use) -> str:
    axes = np.unique(use.integers(1) % max(1, len(use.stored(0).shape)))
    return use(kind, use.input(), axes, noop_with_empty_axes=1)


def _pad(use: _Use) -> str:
    pads = use.integers(1).T.ravel()
    if use.kind == "MIRROR_PAD" and use.option("Mode") and pads.max() > 1:
        raise ValueError("it repeats the edge in its mirror")
    mode = ("reflect", "edge")[use.option("Mode")] if use.kind == "MIRROR_PAD" else "constant"
    fill = use("Reshape", use.input(2), []) if use.has(2) else 0.0
    return use("Pad", use.input(), pads, fill, mode=mode)


def _slice(use: _Use) -> str:
    shape, is_strided, ranges = use.stored(0).shape, use.kind == "STRIDED_SLICE", []
    if any(map(use.option, ("EllipsisMask", "NewAxisMask", "Offset"))):
        raise ValueError("it has not a range for each axis")
    given = [use.integers(at).ravel().tolist() for at in range(1, 3 + is_strided)]
    for axis, (extent, start, end, *step) in enumerate(zip(shape, *given, strict=False)):
        from_first, to_last, is_single = (
            use.option(f"{x}Mask") >> axis & 1 for x in ("Begin", "End", "ShrinkAxis")
        )
        if not is_strided:
            end, to_last = start + end, end < 0
        chosen = slice(None if from_first else start, None if to_last or is_single else end, *step)
        taken = range(extent)[chosen][: 1 if is_single else None]
        ranges.append((taken.start, taken.stop - extent * (taken.stop < 0), axis, taken.step))
    return use("Slice", use.input(), *zip(*ranges, strict=True))


def _split(use: _Use) -> list[str]:
    at, at_axis = {"SPLIT": (1, 0), "SPLIT_V": (0, 2), "UNPACK": (0, None)}[use.kind]
    axis = use.option("Axis") if at_axis is None else use.integers(at_axis).item()
    ends = np.cumsum([1 if at_axis is None else shape[axis] for shape in use.shapes])
    pairs = zip([0, *ends], ends, strict=False)
    return [use("Slice", use.input(at), [start], [end], [axis]) for start, end in pairs]


def _join(use: _Use) -> str:
    parts, axis = list(map(use.input, range(use.count))), use.option("Axis")
    parts = [use("Unsqueeze", x, [axis]) for x in parts] if use.kind == "PACK" else parts
    return use("Concat", *parts, axis=axis)


def _resize(use: _Use) -> str:
    is_nearest, is_centred = use.kind == "RESIZE_NEAREST_NEIGHBOR", use.option("HalfPixelCenters")
    centres = "half_pixel" if is_centred else "asymmetric"
    return use.on_image(
        "Resize",
        *("", "", [use.shapes[0][axis] for axis in _TO_FIRST]),
        mode="nearest" if is_nearest else "linear",
        coordinate_transformation_mode="align_corners" if use.option("AlignCorners") else centres,
        nearest_mode="round_prefer_ceil" if is_centred or use.option("AlignCorners") else "floor",
    )


def _blocks(use: _Use) -> str:
    """Translates the operators that stand around a convolution to dilate it."""
    (batch, *rest), steps, ends = use.stored(0).shape, use.integers(1), use.integers(2)
    image, channels, rank = np.array(rest[: len(steps)]), rest[len(steps) :], len(steps)
    pads = np.pad(ends, ((1, len(channels)), (0, 0))).T.ravel()
    # This takes (batch, rows, row in a block, ...) to (row in a block, ..., batch, rows, ...).
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), 2 * rank + 1]
    if use.kind == "SPACE_TO_BATCH_ND":
        split = np.column_stack([(image + ends.sum(axis=1)) // steps, steps]).ravel()
        blocks = use("Reshape", use("Pad", use.input(), pads), [batch, *split, -1])
        return use("Transpose", blocks, perm=order)
    blocks = use("Reshape", use.input(), [*steps, use.shapes[0][0], *image, -1])
    spread = use("Transpose", blocks, perm=np.argsort(order).tolist())
    return use("Pad", use("Reshape", spread, [-1, *image * steps, *channels]), -pads)


def _lstm(use: _Use) -> list[str]:
    check_lstm(use.operation)
    order = (0, 1, 2) if use.option("TimeMajor") else (1, 0, 2)
    steps, batch, units = (use.shapes[0][axis] for axis in order)

    def gates(first: int) -> str:
        joined = use("Concat", *(use.input(first + x) for x in _ONNX_GATES), axis=0)
        return use("Unsqueeze", joined, [0])

    given = [use("Transpose", use.input(), perm=order), gates(1), gates(5)]
    given += [use("Pad", gates(12), [0, 0, 0, 4 * units]), ""]
    given += [use("Reshape", use.input(at), [1, batch, units]) for at in (18, 19)]
    # ONNX has no clip for the cell, but lets a program add attributes with two underscores.
    clip = {"__cell_clip": x} if (x := use.option("CellClip")) > 0 else {}
    every = use("LSTM", *given, hidden_size=units, **clip)
    use.graph.node[-1].output.extend(state := [f"{every}/hidden", f"{every}/cell"])
    return [use("Transpose", use("Reshape", every, [steps, batch, units]), perm=order), *state]


def _svdf(use: _Use) -> list[str]:
    (batch, units), (filters, length) = use.shapes[0], use.stored(2).shape
    newest = use("Unsqueeze", use("Gemm", use.input(), use.input(1), transB=1), [2])
    joined = use("Concat", use("Reshape", use.input(4), [batch, filters, length]), newest, axis=2)
    history = use("Slice", joined, [1], [length + 1], [2])
    terms = use("Reshape", use("Mul", history, use.input(2)), [batch, units, -1])
    return [use.biased(use("ReduceSum", terms, [2], keepdims=0), 3), history]


def _squared(use: _Use, x: str) -> str:
    return use("Mul", x, x)


def _plain(kind: str, use: _Use) -> str:
    return use(kind, *map(use.input, range(use.count)))


_RENAMED = {
    **{x.upper(): x for x in ("Abs", "Add", "Div", "Elu", "Exp", "Log", "Mul", "Neg", "Pow")},
    **{x.upper(): x for x in ("Relu", "Sqrt", "Sub", "Tanh", "Tile")},
    "ADD_N": "Sum",
    "BROADCAST_TO": "Expand",
    "HARD_SWISH": "HardSwish",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
}
_TRANSLATIONS: dict[str, Callable[[_Use], str | list[str]]] = {
    **{kind: partial(_plain, own) for kind, own in _RENAMED.items()},
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    **dict.fromkeys(("DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _Use.input),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _pad),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _slice),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _split),
    **dict.fromkeys(("CONCATENATION", "PACK"), _join),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"), _blocks),
    "ARG_MAX": lambda use: use("ArgMax", use.input(), axis=use.integers(1).item()),
    "ARG_MIN": lambda use: use("ArgMin", use.input(), axis=use.integers(1).item()),
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _matrix_product,
    "DEPTH_TO_SPACE": lambda use: use.on_image("DepthToSpace", blocksize=use.option("BlockSize")),
    "FULLY_CONNECTED": _dense,
    "GELU": lambda use: use(
        "Gelu", use.input(), approximate="tanh" if use.option("Approximate") else "none"
    ),
    "L2_NORMALIZATION": lambda use: use(
        "Div", use.input(), use.clipped(use("ReduceL2", use.input(), [-1]), 1e-6, np.inf)
    ),
    "LEAKY_RELU": lambda use: use("LeakyRelu", use.input(), alpha=use.option("Alpha", 0.0)),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "MEAN": partial(_reduce, "ReduceMean"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "RELU6": lambda use: use.clipped(use.input(), 0, 6),
    "RELU_0_TO_1": lambda use: use.clipped(use.input(), 0, 1),
    "RELU_N1_TO_1": lambda use: use.clipped(use.input(), -1, 1),
    "RSQRT": lambda use: use("Pow", use.input(), -0.5),
    "SOFTMAX": lambda use: use(
        "Softmax",
        use.input() if (x := use.option("Beta", 0.0)) == 1 else use("Mul", use.input(), x),
    ),
    "SQUARE": lambda use: _squared(use, use.input()),
    "SQUARED_DIFFERENCE": lambda use: _squared(use, _plain("Sub", use)),
    "SUM": partial(_reduce, "ReduceSum"),
    "SVDF": _svdf,
    "TRANSPOSE": lambda use: use("Transpose", use.input(), perm=use.integers(1).tolist()),
    "TRANSPOSE_CONV": _transposed_convolution,
    _LSTM: _lstm,
}


def _translated(
    file: TfliteFile, at: int, operation: Operation, names: list[str]
) -> onnx.GraphProto:
    if operation.kind not in _TRANSLATIONS:
        raise ValueError("this operator is not supported in a float model")
    use = _Use(file, operation, f"{operation.kind} {at}", names)
    found = _TRANSLATIONS[operation.kind](use)
    x, *others = [found] if isinstance(found, str) else found
    code = 0 if use.kind == _LSTM else use.option("FusedActivationFunction")
    if code not in (FUSED_TANH, *ACTIVATION_LIMITS):
        raise ValueError("its fused activation is neither a ReLU nor a tanh")
    if code:
        x = use("Tanh", x) if code == FUSED_TANH else use.clipped(x, *ACTIVATION_LIMITS[code])
    for result, index, shape in zip([x, *others], operation.outputs, use.shapes, strict=True):
        use("Reshape", result, shape, output=names[index])
    return use.graph


def _names(file: TfliteFile) -> list[str]:
    """Names the tensors. An input or an output keeps its own name, if no other can have that."""
    own = {x: file.tensors[x].name for x in file.inputs + file.outputs}
    counts = Counter(own.values())
    kept = {at: x for at, x in own.items() if x and " " not in x and counts[x] == 1}
    return [kept.get(at, f"tensor {at}") for at in range(len(file.tensors))]


def as_onnx(stored_file: TfliteFile) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Returns the model and its state's inputs and outputs, or lists every obstacle in an error."""
    resolve_shapes(stored_file)
    file, pairs = with_state_passed(stored_file)
    graph, names = onnx.GraphProto(), _names(file)
    wanted = {names[x] for x in file.outputs}
    problems: list[str] = []
    for at, operation in reversed(list(enumerate(file.operations))):
        if wanted.isdisjoint(names[x] for x in operation.outputs):
            continue
        try:
            graph.MergeFrom(part := _translated(file, at, operation, names))
            wanted.update(name for node in part.node for name in node.input)
        except (ValueError, IndexError) as error:  # A damaged file may have any shapes.
            problems.insert(0, f"\n  node {at}, {operation.kind}: {error}")
            wanted.update(names[x] for x in operation.inputs)
    if problems:
        count = f"{len(problems)} node{'s' * (len(problems) > 1)}"
        raise ValueError(f"{count} cannot be quantised:{''.join(problems)}")
    for index, stored in enumerate(file.tensors):
        if (name := names[index]) in wanted and stored.size > MAX_ELEMENTS:
            raise ValueError(f"{stored.name!r:.60} has over {MAX_ELEMENTS:,} elements")
        if name in wanted and stored.values is not None and index not in file.inputs:
            graph.initializer.append(onnx.numpy_helper.from_array(_reals(stored), name))
    for index in file.inputs:
        shape, real = file.tensors[index].shape, onnx.TensorProto.FLOAT
        graph.input.append(onnx.helper.make_tensor_value_info(names[index], real, shape))
    graph.output.extend(onnx.ValueInfoProto(name=names[x]) for x in file.outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])
    return model, {names[x]: names[y] for x, y in pairs.items()}
