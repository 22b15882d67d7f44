"""Lowers the operators that only choose, move or retype elements."""

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder, PaddedTensor, known
from einsmith.models.onnx.lowerings.classifiers import relabelled
from einsmith.models.onnx.lowerings.windows import PoolWindow, window_maxima
from einsmith.models.onnx.values import UNKNOWN, dtype_of

_MOST_PIECES = 1024  # Each piece of a gather is a loop in the C.
_WIDE_FLOATS = ("float16", "bfloat16", "float", "double")


def identity(call: OnnxCall, build: GraphBuilder) -> Tensor:
    tensor = call.input(0).tensor
    return tensor if tensor in build.labels else build.real(call)


def dropout(call: OnnxCall, build: GraphBuilder) -> list[Tensor]:
    if np.any(known(call, 2, default=False)):
        raise ValueError("it is in training mode; call eval() before exporting")
    x = build.real(call)
    return [x, build.filled(x.shape, 1)]


def cast(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers a cast that keeps every value: to a float of 16 bits or more, or a wider integer."""
    x, like = identity(call, build), call.optional(1)
    to = like.type.tensor_type.elem_type if like else call.attribute("to")
    before, after = dtype_of(call.input(0).type.tensor_type.elem_type), dtype_of(to)
    name = onnx.TensorProto.DataType.Name(to).lower()
    is_whole = name == "bool" or name.removeprefix("u") in ("int8", "int16", "int32", "int64")
    if label := build.labels.get(x):
        cast_values = np.array(label.values).astype(onnx.helper.tensor_dtype_to_np_dtype(to))
        is_kept = label.names or cast_values.tolist() == list(label.values)
    elif after.kind == "b" != before.kind:
        return build.apply("positive", build.magnitude(x))
    else:
        is_kept = name in _WIDE_FLOATS or (is_whole and np.can_cast(before, after))
    if not is_kept:
        raise ValueError(f"a cast to {name} changes its values")
    return x


def reshape(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if (x := identity(call, build)) in build.labels:
        return x
    if UNKNOWN in call.shapes[0]:
        raise ValueError("its shape depends on the data")
    return build.ranked_as(x, build.reshaped(x, call.shapes[0]))


def transpose(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if (x := identity(call, build)) in build.labels:
        return x
    return build.transposed(x, call.attribute("perm", range(len(x.shape))[::-1]))


def expand(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x = build.real(call)
    shape = np.broadcast_shapes(x.shape, tuple(known(call, 1)))
    return x if shape == x.shape else build.apply("*", x, build.filled(shape, 1))


def concat(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if len(call.inputs) == 1:
        return identity(call, build)
    parts = [build.real(call, at) for at, x in enumerate(call.reads) if x.tensor.size]
    return build.joined(parts, call.attribute("axis"))


def split(call: OnnxCall, build: GraphBuilder) -> list[Tensor]:
    x, axis, start, parts = build.real(call), call.attribute("axis", 0), 0, []
    for shape in call.shapes:
        if UNKNOWN in shape:
            raise ValueError("its sizes depend on the data")
        parts.append(build.part(x, axis, start, shape[axis]))
        start += shape[axis]
    return parts


def _stepped(build: GraphBuilder, x: Tensor, axis: int, taken: range) -> Tensor:
    if not taken:
        raise ValueError("it takes no elements")
    first, last = sorted((taken[0], taken[-1]))
    x = build.part(x, axis, first, last - first + 1)
    if len(taken) > 1 and abs(taken.step) > 1:
        windows = [PoolWindow(extent) for extent in x.shape]
        windows[axis] = PoolWindow(len(taken), stride=abs(taken.step))
        x = window_maxima(build, x, windows)
    return build.add(op.Reverse(axis), [x], x.shape) if taken[0] > taken[-1] else x


def slice_(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, starts, ends = build.real(call), known(call, 1, "starts"), known(call, 2, "ends")
    axes = known(call, 3, "axes", range(len(starts)))
    steps = known(call, 4, default=[1] * len(starts))
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normalize_axis_index(given, len(x.shape))
        # Unlike Python, ONNX clamps it even for a step backwards.
        first = max(int(start), -x.shape[axis])
        x = _stepped(build, x, axis, range(x.shape[axis])[first : int(end) : int(step)])
    return x


def _taken(build: GraphBuilder, x: Tensor, axis: int, indices: Array) -> Tensor:
    """Gathers along an axis, in runs of evenly spaced elements, forwards or backwards."""
    extent = x.shape[axis]
    if not indices.size or indices.min() < -extent or indices.max() >= extent:
        raise ValueError(f"its indices do not lie on an axis of {extent}")
    runs: list[range] = []
    for index in (indices.ravel() % extent).tolist():
        step = index - runs[-1][-1] if runs else 0
        if step and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, index + step, step)
        else:
            runs.append(range(index, index + 1))
    if len(runs) > _MOST_PIECES:
        raise ValueError(f"it gathers over {_MOST_PIECES:,} separate runs, which is the limit")
    return build.joined([_stepped(build, x, axis, run) for run in runs], axis)


def gather(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if (label := call.input(1).tensor) in build.labels:
        return relabelled(build, label, known(call, 0))
    if (x := identity(call, build)) in build.labels:
        return x
    indices, axis = known(call, 1), normalize_axis_index(call.attribute("axis", 0), len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return build.reshaped(_taken(build, x, axis, indices), shape)


def extract_features(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if (label := call.input(1).tensor) in build.labels:
        return relabelled(build, label, known(call, 0))
    x = build.real(call)
    return _taken(build, x, len(x.shape) - 1, known(call, 1))


def pad(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, mode = build.real(call), call.attribute("mode", "constant")
    pads = np.zeros((len(x.shape), 2), int)
    pads[known(call, 3, default=slice(None))] = np.reshape(known(call, 1, "pads"), (2, -1)).T
    for axis, (before, after) in enumerate(np.minimum(pads, 0).tolist()):
        x = build.part(x, axis, -before, x.shape[axis] + before + after)
    if not (pads := np.maximum(pads, 0)).any():
        return x
    if mode == "constant":
        fill = float(np.asarray(known(call, 2, "value", 0)).item())
        shape = tuple((x.shape + pads.sum(axis=1)).tolist())
        result = build.placed([(x, tuple(pads[:, 0].tolist()))], shape, fill)
        build.padded[result] = PaddedTensor(x, pads, fill)
        return result
    if mode not in ("edge", "reflect", "wrap") or pads.max() > _MOST_PIECES:
        raise ValueError(f"it pads by {pads.max():,} in the mode {mode!r:.80}")
    for axis, widths in enumerate(pads):
        x = _taken(build, x, axis, np.pad(np.arange(x.shape[axis]), widths, mode))
    return x
