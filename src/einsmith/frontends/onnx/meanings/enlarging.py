"""Operators that repeat, spread or interpolate elements."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from einsmith.frontends.onnx.calls import Call
from einsmith.frontends.onnx.meanings.builder import Builder, check_shape, known
from einsmith.frontends.onnx.products import Operand, contract
from einsmith.graph import Tensor
from einsmith.ir.dtypes import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
}


def _along(build: Builder, x: Tensor, axis: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` sees that axis as the second of three, with the elements in their stored order."""
    source, axes = build.beneath(x)
    before, (extent, *after) = source.shape[: axes[axis]], source.shape[axes[axis] :]
    result = change(build.reshaped(source, (math.prod(before), extent, math.prod(after))))
    length = result.size * extent // x.size
    return build.transposed(build.reshaped(result, (*before, length, *after)), axes)


def _repeated(build: Builder, x: Tensor, axis: int, times: int, each: bool) -> Tensor:
    """Each element in turn, or else the whole axis."""

    def broadcast(rows: Tensor) -> Tensor:
        at = 2 if each else 1
        spaced = build.reshaped(rows, (*rows.shape[:at], 1, *rows.shape[at:]))
        return build.apply("*", spaced, build.filled((times, *[1] * (3 - at)), 1))

    return x if times == 1 else _along(build, x, axis, broadcast)


def tile(call: Call, build: Builder) -> Tensor:
    x = build.real(call)
    for axis, times in enumerate(known(call, 1).tolist()):
        x = _repeated(build, x, axis, times, each=False)
    return x


def interleaved(build: Builder, x: Tensor, steps: Sequence[int], by_channel: bool = True) -> Tensor:
    """Spreads each pixel's channels over a block of pixels. The result has its channels last."""
    (batch, depth, *image), rank = x.shape, len(steps)
    channels = depth // math.prod(steps)
    split = (channels, *steps) if by_channel else (*steps, channels)
    pixels = build.transposed(x, (0, *range(2, rank + 2), 1))
    blocks = build.reshaped(pixels, (batch, *image, *split))
    channel, first_step = (rank + 1, rank + 2) if by_channel else (2 * rank + 1, rank + 1)
    order = (0, *(axis for at in range(rank) for axis in (1 + at, first_step + at)), channel)
    shape = (batch, *(extent * step for extent, step in zip(image, steps, strict=True)), channels)
    larger = build.reshaped(build.transposed(blocks, order), shape)
    return build.transposed(larger, (0, rank + 1, *range(1, rank + 1)))


def depth_to_space(call: Call, build: Builder) -> Tensor:
    steps = [call.attribute("blocksize")] * 2
    return interleaved(build, build.real(call), steps, call.attribute("mode") == "CRD")


def _sources(call: Call, extent: int, length: int, scale: float) -> Array:
    """Where each element of the result lies among the input's."""
    places = np.arange(length)
    match call.attribute("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return places / scale
        case "align_corners":
            return places * (extent - 1) / max(1, length - 1)
        case "pytorch_half_pixel" if length == 1:
            return places
        case "half_pixel" | "pytorch_half_pixel":
            return (places + 0.5) / scale - 0.5
        case other:
            raise ValueError(f"its coordinates are {other!r:.80}")


def _resized(call: Call, build: Builder, x: Tensor, axis: int, scale: float) -> Tensor:
    extent, length = x.shape[axis], call.shapes[0][axis]
    check_shape((length, extent))
    sources = _sources(call, extent, length, scale).clip(0, extent - 1)
    if call.attribute("mode", "nearest") == "nearest":
        if (rule := call.attribute("nearest_mode", "round_prefer_floor")) not in _ROUNDINGS:
            raise ValueError(f"there is no nearest_mode {rule!r:.80}")
        sources = _ROUNDINGS[rule](sources)
    if np.array_equal(sources, np.arange(extent).repeat(length // extent)):
        return _repeated(build, x, axis, length // extent, each=True)
    shares = build.constant(np.maximum(0, 1 - abs(sources[:, None] - np.arange(extent))))

    def blended(rows: Tensor) -> Tensor:
        what = contract([Operand(rows, "akb"), Operand(shares, "mk")], "amb", rows.dtype)
        return build.add(what, [rows, shares], what.shapes["y"])

    return _along(build, x, axis, blended)


def resize(call: Call, build: Builder) -> Tensor:
    x, mode = build.real(call), call.attribute("mode", "nearest")
    if build.opset < 11:
        raise ValueError("it is from an opset before 11")
    if mode not in ("nearest", "linear") or call.attribute("antialias"):
        raise ValueError("only nearest and linear resizing are taken, without antialiasing")
    if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ValueError("it keeps the aspect ratio")
    check_shape(call.shapes[0])
    scales = np.divide(call.shapes[0], x.shape)
    if len(given := known(call, 2, default=[])):
        scales[list(call.attribute("axes", range(len(scales))))] = given
    for axis, scale in enumerate(scales):
        x = x if scale == 1 else _resized(call, build, x, axis, scale)
    return x
