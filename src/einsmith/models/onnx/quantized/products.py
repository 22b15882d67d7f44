"""Lowers the convolutions, dense layers and pools of a quantised model."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from einsmith.frontends.convolution import Convolution, per_axis
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Tensor, integer
from einsmith.models.graph.integer import WindowAxis
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.convolutions import sliding
from einsmith.models.onnx.quantized.activations import (
    Activation,
    Format,
    KnownOperand,
    Layers,
    LevelView,
    Operand,
    Unscaled,
    in_order,
    need_levels,
    stored_order,
)


@dataclass(frozen=True, eq=False)
class PendingProduct:
    """A convolution that awaits its output's format. A dense layer is a column of pixels."""

    layers: Layers
    source: LevelView  # Its addresses have the channels last.
    y: WindowAxis
    x: WindowAxis
    weights: Array  # They are whole numbers about zero, with the channels last.
    scales: Array  # Each filter's weights have one.
    bias: Array  # It is in real numbers.

    def __call__(self, to: Format) -> Tensor:
        assert self.source.format
        addresses, groups = self.source.addresses, self.groups
        weights = self.weights * np.sign(self.scales).astype(int)[:, None, None, None]
        if (parts := math.ceil(max(weights.max() / 127, weights.min() / -128))) > 1:
            # A zero point can leave nine bits, so copies of each input share such a weight.
            shares = (weights[..., None] + np.arange(parts)) // parts
            weights, addresses = shares.reshape(*weights.shape[:3], -1), addresses.repeat(parts, -1)
        scales = np.where(self.scales, abs(self.scales) * self.source.format.scale, to.scale / 4)
        if not (abs(bias := np.rint(self.bias / scales)) <= 2**31).all():
            raise ValueError("a bias does not fit 32 bits")
        bias = bias.clip(max=2**31 - 1).astype(np.int64)
        given = self.layers.tensor(self.source, addresses)
        layer = integer.Int8Convolution(
            self.y, self.x, groups, weights, bias, given.zero_point, to.requantize(scales)
        )
        return self.layers.add(layer, [given], (1, self.y.outputs, self.x.outputs, len(bias)), to)

    @property
    def bounds(self) -> tuple[float, float]:
        """Returns the least and the greatest result that any input gives."""
        unit, (low, high) = self.scales[:, None, None, None], (self.source.low, self.source.high)
        ends = self.weights * unit * min(low, 0), self.weights * unit * max(high, 0)
        least, most = (x(*ends).sum(axis=(1, 2, 3)) + self.bias for x in (np.minimum, np.maximum))
        return float(least.min()), float(most.max())

    @property
    def groups(self) -> int:
        return int(self.source.addresses.shape[-1] // self.weights.shape[-1])


def _each_alone(layers: Layers, x: LevelView, varied: Shape) -> Unscaled:
    """Returns `x` as a depthwise product, with a filter for each element of a broadcast shape."""
    varied = (1,) * (x.addresses.ndim - len(varied)) + varied
    order = sorted(stored_order(x.addresses), key=lambda axis: varied[axis] > 1)
    view, filters = x.addresses.transpose(order), math.prod(varied)
    source = replace(x, addresses=view.reshape(-1, filters))
    column = WindowAxis(view.size // filters, view.size // filters)
    # A large weight leaves the bias finer steps.
    weights, scales = np.full((filters, 1, 1, 1), 127), np.full(filters, 1 / 127)
    product = PendingProduct(
        layers, source, column, WindowAxis(1, 1), weights, scales, np.zeros(filters)
    )
    return Unscaled(in_order(view.shape).transpose(np.argsort(order)), product)


def affine(layers: Layers, x: Activation, gain: ArrayLike, offset: ArrayLike) -> Unscaled:
    """Builds `x * gain + offset`, within the product that makes `x` if there is one."""
    varied = np.broadcast_shapes(np.shape(gain), np.shape(offset))
    shape = np.broadcast_shapes(x.addresses.shape, varied)
    x = replace(x, addresses=np.broadcast_to(x.addresses, shape))
    if not (
        isinstance(x, Unscaled)
        and isinstance(x.build, PendingProduct)
        and x.low == -x.high == -np.inf
    ):
        x = _each_alone(layers, need_levels(x), varied)
    product = x.build
    assert isinstance(product, PendingProduct)
    filters, (gains, offsets) = x.addresses % len(product.bias), np.ones((2, len(product.bias)))
    gains[filters], offsets[filters] = gain, offset
    if (gains[filters] != gain).any() or (offsets[filters] != offset).any():
        raise ValueError("the file leaves its input in floating point")
    scales, bias = product.scales * gains, product.bias * gains + offsets
    return replace(x, build=replace(product, scales=scales, bias=bias))


def _filters(weights: Operand, order: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns a constant's levels with their axes in that order, and each filter's scale."""
    if not isinstance(weights, KnownOperand):
        raise ValueError("its weights are not a constant")
    if weights.levels is None or weights.scales is None:
        raise ValueError("the file leaves its weights in floating point")
    levels, scales = weights.levels.transpose(order), weights.scales.transpose(order)
    scales = scales.reshape(len(scales), -1)
    if np.ptp(scales, axis=1).any() or abs(levels).max() > 255:
        raise ValueError("its weights do not have 8 bits, and one scale for each output at most")
    return levels, scales[:, 0].astype(float)


def _bias(bias: Operand | None, filters: int) -> Array:
    if bias is None:
        return np.zeros(filters)
    if not isinstance(bias, KnownOperand) or bias.reals.shape[-1:] not in ((), (1,), (filters,)):
        raise ValueError("its bias is not a constant for each output")
    if bias.reals.size not in (1, filters):
        raise ValueError("its bias differs between rows")
    if bias.levels is not None and bias.scales is not None:  # A float32 would lose its last bits.
        return np.resize(bias.levels * bias.scales.astype(float), filters)
    return np.resize(bias.reals.astype(float), filters)


def _image(x: Activation) -> Array:
    """Returns the addresses of one image of one or two axes, by row, column and channel."""
    if x.addresses.ndim not in (3, 4) or len(x.addresses) > 1:
        raise ValueError(f"{x.addresses.shape} is not one image, of one or two spatial axes")
    pixels = np.moveaxis(x.addresses, 1, -1)
    return pixels if pixels.ndim == 4 else pixels[None]


def _windows(call: OnnxCall, found: Convolution) -> tuple[WindowAxis, WindowAxis]:
    befores = (before for before, _ in found.padding)
    places = call.shapes[0][2:]  # The inferred shape has the windows that `ceil_mode` adds.
    axes = map(WindowAxis, found.image, places, found.window, found.stride, found.dilation, befores)
    y, x = [WindowAxis(1, 1), *axes][-2:]
    return y, x


def _channels_first(call: OnnxCall) -> Array:
    """Returns the addresses of a node's output, which is stored with its channels last."""
    batch, channels, *places = call.shapes[0]
    return np.moveaxis(in_order((batch, *places, channels)), -1, 1)


def convolution(
    call: OnnxCall, layers: Layers, x: Operand, w: Operand, bias: Operand | None = None
) -> Unscaled:
    source = replace(x := need_levels(x), addresses=_image(x))
    found = sliding(call, x.addresses.shape, call.input(1).shape, call.attribute("group", 1))
    weights, scales = _filters(w, (0, *range(2, x.addresses.ndim), 1))
    weights = weights if weights.ndim == 4 else weights[:, None]
    windows = _windows(call, found)
    product = PendingProduct(layers, source, *windows, weights, scales, _bias(bias, len(scales)))
    return Unscaled(_channels_first(call), product)


def dense(
    call: OnnxCall, layers: Layers, x: Operand, w: Operand, bias: Operand | None = None
) -> Unscaled:
    x = need_levels(x)
    if len(call.input(1).shape) != 2:
        raise ValueError("its weights are not a matrix")
    weights, scales = _filters(w, (0, 1) if call.attribute("transB") else (1, 0))
    rows = (x.addresses.T if call.attribute("transA") else x.addresses).reshape(-1, len(weights[0]))
    # The weights follow the stored order, so an image is flattened for free.
    order = rows[0].argsort(kind="stable")
    source, column = replace(x, addresses=rows[:, order]), WindowAxis(len(rows), len(rows))
    product = PendingProduct(
        layers,
        source,
        column,
        WindowAxis(1, 1),
        weights[:, None, None, order],
        scales * call.attribute("alpha", 1),
        _bias(bias, len(scales)) * call.attribute("beta", 1),
    )
    return Unscaled(in_order(call.shapes[0]), product)


def _pool_windows(call: OnnxCall) -> tuple[WindowAxis, WindowAxis, Convolution]:
    shape = call.input(0).shape
    kernel = per_axis("kernel_shape", call.attribute("kernel_shape"), len(shape) - 2)
    found = sliding(call, shape, (shape[1], 1, *kernel), shape[1])
    windows = _windows(call, found)
    if max(found.dilation) > 1 or any(call.proto.output[1:]):
        raise ValueError("it has dilation, or gives indices")
    if any(
        a.padding >= a.taps or a.span(a.outputs) - a.taps >= a.padding + a.extent for a in windows
    ):
        raise ValueError("one of its windows holds only padding")
    return *windows, found


def max_pool(call: OnnxCall, layers: Layers, given: Activation) -> Activation:
    """Lowers a MaxPool. Rounding keeps the order of values, so it may as well come first."""
    pixels, (y, x, _) = _image(given), _pool_windows(call)

    def pooled(source: LevelView) -> Tensor:
        assert source.format
        image, pool = layers.tensor(source, pixels), integer.Pool("max", y, x, -128, 127)
        return layers.add(pool, [image], (1, y.outputs, x.outputs, image.shape[3]), source.format)

    if isinstance(given, LevelView) and given.format:
        return LevelView.of(pooled(given), _channels_first(call))

    def build(to: Format) -> Tensor:
        return pooled(layers.quantized(given, to))

    return Unscaled(_channels_first(call), build, given.low, given.high)


def average_pool(call: OnnxCall, layers: Layers, given: Operand) -> Unscaled:
    source = replace(given := need_levels(given), addresses=_image(given))
    (y, x, found), channels = _pool_windows(call), source.addresses.shape[3]
    ends = [extent + sum(pads) for extent, pads in zip(found.image, found.padding, strict=True)]
    overhangs = any(a.span(a.outputs) > end for a, end in zip((x, y), ends[::-1], strict=False))
    is_padded = y.is_padded or x.is_padded
    counts_padding = is_padded and call.attribute("count_include_pad") and np.any(found.padding)
    if counts_padding and overhangs:
        raise ValueError("it counts its padding, and ceil_mode takes a window beyond that")
    ones = np.ones((channels, y.taps, x.taps, 1), np.int64)
    shares = np.full(channels, 1 / ones[0].size)
    product = PendingProduct(layers, source, y, x, ones, shares, np.zeros(channels))

    def pooled(to: Format) -> Tensor:
        assert source.format
        if counts_padding or not (is_padded or to[:2] == source.format[:2]):
            return product(to)
        image, shape = layers.tensor(source, source.addresses), (1, y.outputs, x.outputs, channels)
        pool = integer.Pool("average", y, x, -128, 127, halves_to_even=True)
        means = layers.add(pool, [image], shape, source.format)
        return layers.rounded(LevelView.of(means), to, in_order(shape))

    return Unscaled(_channels_first(call), pooled, min(source.low, 0), max(source.high, 0))
