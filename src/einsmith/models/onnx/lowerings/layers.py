"""Lowers matrix products, convolutions and pools."""

import math
from dataclasses import replace

import numpy as np

from einsmith.frontends.convolution import Convolution, convolution_of, per_axis
from einsmith.ir import Affine, Term
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.convolutions import scattering, sliding
from einsmith.models.onnx.lowerings.builder import (
    GraphBuilder,
    check_shape,
    inverse,
    known,
    permuted,
)
from einsmith.models.onnx.lowerings.enlarging import interleaved
from einsmith.models.onnx.lowerings.windows import PoolWindow, window_maxima, window_sums
from einsmith.models.onnx.products import InputPositions, einsum, matrix_product

_MOST_SPATIAL_AXES = 3
_BELOW_ANY_DATA = -1e30


def product(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers a product that the converters find. Its scale and bias become separate operators."""
    if call.kind == "Einsum" and len(call.inputs) != 2:
        raise ValueError("it does not have two operands")
    factors = [replace(call.input(at), tensor=build.real(call, at)) for at in range(2)]
    bare = replace(call, inputs=factors)
    (node,) = einsum(bare) if call.kind == "Einsum" else matrix_product(bare, InputPositions())
    found = node.operator
    assert isinstance(found, op.Contraction)
    (term,) = found.statement.terms
    unscaled = replace(found, statement=replace(found.statement, terms=(Term(term.factors),)))
    result = build.affine(build.add(unscaled, node.inputs, node.output.shape), term.scale.real)
    if not call.optional(2):
        return result
    return build.apply("+", result, build.affine(build.real(call, 2), call.attribute("beta", 1)))


def _windows(found: Convolution, places: Shape) -> list[PoolWindow]:
    if len(found.image) > _MOST_SPATIAL_AXES:
        raise ValueError(f"it has over {_MOST_SPATIAL_AXES} spatial axes")
    starts = (before for before, _ in found.padding)
    return list(map(PoolWindow, places, found.window, found.stride, found.dilation, starts))


def convolution(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, w = build.real(call), build.real(call, 1)
    found = sliding(call, x.shape, w.shape, call.attribute("group", 1))
    if (padded := build.padded.get(x)) and not (padded.fill or padded.pads[:2].any()):
        x, pads, _ = padded
        padding = tuple(map(tuple, (pads[2:] + found.padding).tolist()))
        found = replace(found, image=x.shape[2:], padding=padding)
    return _convolved(build, x, w, build.real(call, 2) if call.optional(2) else None, found)


def _convolved(
    build: GraphBuilder, x: Tensor, w: Tensor, bias: Tensor | None, found: Convolution
) -> Tensor:
    """Builds a convolution whose result has its channels last, behind a transpose."""
    windows, rank = _windows(found, found.output), len(found.image)
    places, taps = "opq"[-rank:], "trs"[-rank:]
    sizes = dict(zip("gmc" + taps, found.grouped_shape("w"), strict=True))
    sizes |= zip("n" + places, (found.batch, *found.output), strict=True)
    pixels = list(map(PoolWindow.subscript, windows, places, taps))
    to_last, channels = (0, *range(2, rank + 2), 1), (sizes["g"], sizes["c"])
    read: list[str | Affine]
    if build.before_reshape(x) not in build.makers:  # The caller's own order stays.
        read, seen = ["n", "g", "c", *pixels], found.grouped_shape("x")
    else:
        read, seen = ["n", *pixels, "g", "c"], (found.batch, *found.image, *channels)
        x = build.transposed(x, to_last)
    what = op.product_of(read, "gmc" + taps, f"n{places}gm", sizes, seen)
    y = build.add(what, [x, w], what.shapes["y"])
    if bias:
        y = build.apply("+", y, build.reshaped(bias, y.shape[-2:]))
    y = build.reshaped(y, permuted(found.shape("y"), to_last))
    return build.transposed(y, inverse(to_last))


def _phase_filters(w: Array, found: Convolution, groups: int) -> Array:
    """Turns a ConvTranspose's weights into a Conv's, with a filter for each phase of a stride."""
    reaches = (np.array(found.window) - 1) * found.dilation + 1
    taps = -(-reaches // found.stride)
    check_shape(shape := (*w.shape[:2], *(taps * found.stride).tolist()))
    spread = np.zeros(shape)
    spread[tuple(map(slice, [0] * w.ndim, (*w.shape[:2], *reaches), (1, 1, *found.dilation)))] = w
    split = spread.reshape(groups, -1, w.shape[1], *np.c_[taps, found.stride].ravel())
    tap_axes = tuple(range(3, split.ndim, 2))
    filters = np.flip(split, tap_axes).transpose(0, 2, *(x + 1 for x in tap_axes), 1, *tap_axes)
    return filters.reshape(-1, len(w) // groups, *taps)


def transposed_convolution(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers a ConvTranspose to one convolution for all its phases, so nothing is scattered."""
    x, given, groups = build.real(call), build.real(call, 1), call.attribute("group", 1)
    found = scattering(call, x, given)
    w = build.constant(_phase_filters(known(call, 1), found, groups), given.name)
    starts, bias = [before for before, _ in found.padding], None
    axes = zip(w.shape[2:], starts, found.image, found.stride, x.shape[2:], strict=True)
    padding = tuple(
        (taps - 1, max(0, math.ceil((start + length) / stride) - extent))
        for taps, start, length, stride, extent in axes
    )
    if call.optional(2):
        each = known(call, 2).repeat(math.prod(found.stride))
        bias = build.constant(each, build.real(call, 2).name)
    phases = _convolved(build, x, w, bias, convolution_of(x.shape, w.shape, 1, padding, 1, groups))
    whole = interleaved(build, phases, found.stride)
    return build.sliced(whole, (0, 0, *starts), (*whole.shape[:2], *found.image))


def _without_low_padding(
    build: GraphBuilder, x: Tensor, windows: list[PoolWindow]
) -> tuple[Tensor, list[PoolWindow]]:
    """Folds a Pad that no maximum could come from into the pool's padding, which is free."""
    if not (padded := build.padded.get(x)) or padded.fill > _BELOW_ANY_DATA:
        return x, windows
    befores = padded.pads[:, 0].tolist()
    moved = [a._replace(before=a.before + n) for a, n in zip(windows, befores, strict=True)]
    axes = zip(moved, padded.source.shape, strict=True)
    all_meet_data = all(a.taps_within(0, n).all() for a, n in axes)
    return (padded.source, moved) if all_meet_data else (x, windows)


def pool(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x = build.real(call)
    channels, rank = x.shape[1], len(x.shape) - 2
    kernel = per_axis("kernel_shape", call.attribute("kernel_shape"), rank)
    found = sliding(call, x.shape, (channels, 1, *kernel), channels)
    # The inferred shape has the windows that `ceil_mode` adds.
    windows = _windows(found, call.shapes[0][2:])
    pads = found.padding if call.attribute("count_include_pad") else [(0, 0)] * rank
    axes = zip(windows, found.image, pads, strict=True)
    counts = [a.taps_within(-before, extent + after) for a, extent, (before, after) in axes]
    if not all(map(np.all, counts)):
        raise ValueError("one of its windows holds only padding")
    windows[:0] = map(PoolWindow, x.shape[:2])
    if call.kind == "MaxPool":
        return window_maxima(build, *_without_low_padding(build, x, windows))
    shares = 1 / np.asarray(math.prod(np.ix_(*counts)))
    if shares.min() == shares.max():
        return window_sums(build, x, windows, shares.item(0))
    return build.affine(window_sums(build, x, windows), shares)
