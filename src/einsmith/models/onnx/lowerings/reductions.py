"""Lowers the operators that read whole axes: sums, maxima, softmax and normalisations."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import onnx
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.absorption import as_in_float32
from einsmith.models.onnx.lowerings.builder import GraphBuilder, known
from einsmith.models.onnx.lowerings.windows import whole_axes, window_maxima, window_sums

_MOST_FACTORS = 4


def _sum(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return window_sums(build, x, whole_axes(x, axes))


def _mean(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return window_sums(build, x, whole_axes(x, axes), 1 / math.prod(x.shape[at] for at in axes))


def _greatest(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return window_maxima(build, x, whole_axes(x, axes))


def _least(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return build.apply("negate", _greatest(build, build.apply("negate", x), axes))


def _squares(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _sum(build, build.apply("*", x, x), axes)


def _product(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    if math.prod(x.shape[axis] for axis in axes) > _MOST_FACTORS:
        raise ValueError(f"it multiplies over {_MOST_FACTORS} elements together")
    for axis in axes:
        factors = [build.part(x, axis, at, 1) for at in range(x.shape[axis])]
        x = reduce(partial(build.apply, "*"), factors)
    return x


def _log_sum_exp(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    greatest = _greatest(build, x, axes)
    total = _sum(build, build.apply("exp", build.apply("-", x, greatest)), axes)
    return build.apply("+", greatest, build.apply("log_from_1", total))


REDUCTIONS: dict[str, Callable[[GraphBuilder, Tensor, Sequence[int]], Tensor]] = {
    "GlobalAveragePool": _mean,
    "GlobalMaxPool": _greatest,
    "ReduceL1": lambda build, x, axes: _sum(build, build.magnitude(x), axes),
    "ReduceL2": lambda build, x, axes: build.apply("sqrt", _squares(build, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _greatest,
    "ReduceMean": _mean,
    "ReduceMin": _least,
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": _squares,
}


def reduction(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x = build.real(call)
    rank = len(x.shape)
    axes = list(range(2, rank) if "Global" in call.kind else known(call, 1, "axes", []))
    if not (axes or "Global" in call.kind or call.attribute("noop_with_empty_axes")):
        axes = list(range(rank))
    padded = build.reshaped(x, x.shape or (1,))
    result = REDUCTIONS[call.kind](build, padded, normalize_axis_tuple(axes, rank))
    return build.reshaped(result, call.shapes[0])


def probabilities(
    build: GraphBuilder, x: Tensor, axes: Sequence[int], as_logs: bool = False
) -> Tensor:
    with build.named(f"{build.name}_greatest"):
        greatest = _greatest(build, x, axes)
    with build.named(f"{build.name}_terms"):
        shifted = build.apply("-", x, greatest)
        powers = build.apply("exp", shifted)
    with build.named(f"{build.name}_total"):
        total = _sum(build, powers, axes)
        total = build.apply("log_from_1", total) if as_logs else total
    result = build.apply("-", shifted, total) if as_logs else build.apply("share", powers, total)
    if total.size == 1:
        build.logits[result] = x
    return result


def softmax(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers a softmax, which before opset 13 takes all the axes from its own on."""
    x, is_old = build.real(call), call.opset < 13
    axis = normalize_axis_index(call.attribute("axis", 1 if is_old else -1), len(x.shape))
    axes = range(axis, len(x.shape) if is_old else axis + 1)
    if call.input(0).type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
        x = as_in_float32(build, x, axes)
    return probabilities(build, x, axes, call.kind == "LogSoftmax")


def _standardised(call: OnnxCall, build: GraphBuilder, first_axis: int) -> Tensor:
    """Standardises vectors. Epsilon joins each as one more element of its sum of squares."""
    x = build.real(call)
    length = math.prod(x.shape[first_axis:])
    rows = build.reshaped(x, (x.size // length, length))
    centred = build.apply("-", rows, _mean(build, rows, [1]))
    floor = math.sqrt(length * call.attribute("epsilon", 1e-5))
    longer = build.placed([(centred, (0, 0))], (rows.shape[0], length + 1), floor)
    units = build.part(build.add(op.NormaliseL2(), [longer], longer.shape), 1, 0, length)
    return build.reshaped(build.affine(units, math.sqrt(length)), x.shape)


def layer_norm(call: OnnxCall, build: GraphBuilder) -> Tensor:
    result = _standardised(call, build, call.attribute("axis", -1))
    result = build.apply("*", result, build.real(call, 1))
    return build.apply("+", result, build.real(call, 2)) if call.optional(2) else result


def instance_norm(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers an instance norm. PyTorch writes a group norm as one, between two reshapes."""
    result = _standardised(call, build, 2)
    along_channels = (-1,) + (1,) * (len(result.shape) - 2)
    gain, bias = (known(call, at).reshape(along_channels) for at in (1, 2))
    return build.affine(result, gain, bias)


def normalizer(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, norm = build.real(call), call.attribute("norm", "MAX")
    if norm == "L2":
        return build.add(op.NormaliseL2(), [x], x.shape)
    if norm == "MAX":
        return build.apply("divide", x, _greatest(build, x, [len(x.shape) - 1]))
    if norm != "L1":
        raise ValueError(f"its norm is {norm!r:.80}, not L1, L2 or MAX")
    return build.apply("share", x, _sum(build, build.magnitude(x), [len(x.shape) - 1]))
