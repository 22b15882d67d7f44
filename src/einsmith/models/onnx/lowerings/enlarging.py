"""Lowers the operators that repeat, spread or interpolate elements."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder, check_shape, known

_TIE = np.float32(1e-6)  # ONNX Runtime takes a coordinate this near a half to be one.


def _along(build: GraphBuilder, x: Tensor, axis: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change`, which sees that axis as the second of three, in the stored order."""
    source, axes = build.beneath(x)
    before, (extent, *after) = source.shape[: axes[axis]], source.shape[axes[axis] :]
    result = change(build.reshaped(source, (math.prod(before), extent, math.prod(after))))
    length = result.size * extent // x.size
    return build.transposed(build.reshaped(result, (*before, length, *after)), axes)


def _repeated(build: GraphBuilder, x: Tensor, axis: int, times: int, each: bool) -> Tensor:
    """Repeats each element in turn, or else the whole axis."""

    def broadcast(rows: Tensor) -> Tensor:
        at = 2 if each else 1
        spaced = build.reshaped(rows, (*rows.shape[:at], 1, *rows.shape[at:]))
        return build.apply("*", spaced, build.filled((times, *[1] * (3 - at)), 1))

    return x if times == 1 else _along(build, x, axis, broadcast)


def tile(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x = build.real(call)
    for axis, times in enumerate(known(call, 1).tolist()):
        x = _repeated(build, x, axis, times, each=False)
    return x


def interleaved(
    build: GraphBuilder, x: Tensor, steps: Sequence[int], by_channel: bool = True
) -> Tensor:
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


def depth_to_space(call: OnnxCall, build: GraphBuilder) -> Tensor:
    steps = [call.attribute("blocksize")] * 2
    return interleaved(build, build.real(call), steps, call.attribute("mode") == "CRD")


def _sources(call: OnnxCall, extent: int, length: int, scale: np.float32) -> Array:
    """Returns where each element of the result lies among the input's.

    It works in float32, in ONNX Runtime's order, since the last bit decides which pixel is nearest.
    """
    places, half = np.arange(length, dtype=np.float32), np.float32(0.5)
    usual = "half_pixel" if call.opset > 10 else "asymmetric"
    match call.attribute("coordinate_transformation_mode", usual):
        case "asymmetric":
            return places / scale
        case "align_corners":
            return places * np.float32(extent - 1) / np.float32(max(1, length - 1))
        case "pytorch_half_pixel" if length == 1:
            return places
        case "half_pixel" | "pytorch_half_pixel":
            return (places + half) / scale - half
        case "half_pixel_symmetric":
            kept = np.float32(length) / (scale * np.float32(extent))
            offset = np.float32(extent / 2) * (np.float32(1) - kept)
            return np.asarray(offset + (np.arange(length) + 0.5) / scale - 0.5, np.float32)
        case "tf_half_pixel_for_nn":
            return (places + half) / scale
        case other:
            raise ValueError(f"its coordinates are {other!r:.80}")


def _nearest(call: OnnxCall, sources: Array, scale: np.float32) -> Array:
    usual = "round_prefer_floor" if call.opset > 10 else "ceil" if scale < 1 else "floor"
    below = np.floor(sources)
    past_half = sources - below - np.float32(0.5)
    goes_up = {
        "ceil": sources > below,
        "floor": False,
        "round_prefer_ceil": past_half >= -_TIE,
        "round_prefer_floor": past_half > _TIE,
    }
    if (rule := call.attribute("nearest_mode", usual)) not in goes_up:
        raise ValueError(f"there is no nearest_mode {rule!r:.80}")
    return np.asarray(below + goes_up[rule])


def _resized(
    call: OnnxCall, build: GraphBuilder, x: Tensor, axis: int, scale: np.float32
) -> Tensor:
    extent, length = x.shape[axis], call.shapes[0][axis]
    check_shape((length, extent))
    sources = _sources(call, extent, length, scale).clip(0, extent - 1)
    if call.attribute("mode", "nearest") == "nearest":
        sources = _nearest(call, sources, scale)
    if np.array_equal(sources, np.arange(extent).repeat(length // extent)):
        return _repeated(build, x, axis, length // extent, each=True)
    shares = build.constant(np.maximum(0, 1 - abs(sources[:, None] - np.arange(extent))))

    def blended(rows: Tensor) -> Tensor:
        return build.multiplied(rows, shares, "akb,mk->amb")

    return _along(build, x, axis, blended)


def _scales(call: OnnxCall, shape: tuple[int, ...]) -> Array:
    scales = np.divide(call.shapes[0], shape, dtype=np.float32)
    axes = list(call.attribute("axes", range(len(shape))))
    if len(given := known(call, 2 if call.opset > 10 else 1, default=[])):
        scales[axes] = given
    elif (policy := call.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
        asked = np.divide(known(call, 3), np.take(shape, axes), dtype=np.float32)
        scales[axes] = asked.min() if policy == "not_larger" else asked.max()
    return np.asarray(scales)


def resize(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, mode = build.real(call), call.attribute("mode", "nearest")
    if mode not in ("nearest", "linear") or call.attribute("antialias"):
        raise ValueError("only nearest and linear resizing are taken, without antialiasing")
    if call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise ValueError("it also crops; use a Slice for that")
    check_shape(call.shapes[0])
    if call.shapes[0] == x.shape:  # ONNX Runtime then copies, even if a scale is not quite 1.
        return x
    for axis, scale in enumerate(_scales(call, x.shape)):
        x = x if scale == 1 else _resized(call, build, x, axis, scale)
    return x
