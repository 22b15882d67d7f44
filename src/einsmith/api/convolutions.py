"""`conv` and `conv_transpose`, and the three passes that they and their gradients are made of."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from einsmith.frontends.convolution import (
    Convolution,
    Pass,
    convolution_of,
    transposed_convolution_of,
)
from einsmith.ir.dtypes import DType, name_of, summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.pytorch import adapter, is_compiling, is_intercepted, traced
from einsmith.runtime.arrays import NeedsAdapter
from einsmith.runtime.options import allows_tf32
from einsmith.runtime.plans import Policy
from einsmith.runtime.programs.calls import Request, call
from einsmith.runtime.programs.shortcuts import result_by_shortcut
from einsmith.targets.cpu.source import can_write

_POLICIES = {lowers: Policy(allows_tf32=lowers) for lowers in (False, True)}


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    flip: bool = False,
    precision: str | None = None,
) -> Any:
    """`torch.nn.functional.conv2d`, for any number of spatial axes and any kind of array.

    `padding` is "same", "valid", or for each axis a number or a pair `(before, after)`. With
    `flip=True` the window is reversed, as in a true convolution.
    """
    options = (stride, padding, dilation, groups, flip)
    if is_compiling():
        return traced("conv", x, w, bias, *options[:-1], flip=flip, precision=precision)
    return _convolve(Pass.FORWARD, convolution_of, options, x, w, bias, precision)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    flip: bool = False,
    precision: str | None = None,
) -> Any:
    """PyTorch's `conv_transpose2d`, for any number of spatial axes and any kind of array."""
    options = (stride, padding, output_padding, groups, dilation, flip)
    if is_compiling():
        return traced("conv_transpose", x, w, bias, *options[:-1], flip=flip, precision=precision)
    return _convolve(Pass.INPUT_GRAD, transposed_convolution_of, options, x, w, bias, precision)


def _convolve(
    which: Pass,
    describe: Callable[..., Convolution],
    options: tuple[Any, ...],
    x: Any,
    w: Any,
    bias: Any,
    precision: Any,
) -> Any:
    lowers = allows_tf32(precision)
    key = repr(options)  # the text tells 1 from 1.0, and serves for lists too
    named = _named(x, w, bias)
    if (result := result_by_shortcut((which, key), named.values())) is not None:
        return result

    def described(x: Shape, w: Shape) -> Convolution:
        return describe(x, w, *options)

    if not is_intercepted(named.values()):
        try:
            return _run(which, key, described, named, lowers)
        except NeedsAdapter:
            pass
    return adapter().convolve(which, key, described, named, lowers)


def _named(x: Any, w: Any, bias: Any) -> dict[str, Any]:
    return {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}


def run_pass(
    which: Pass,
    convolution: Convolution,
    first: Any,
    second: Any,
    bias: Any = None,
    lowers: bool = False,
    channels_last: bool | None = None,
) -> Any:
    """The operands are those of `which.tensors`. `channels_last` is of the result, if given."""
    key, named = (convolution, channels_last), _named(first, second, bias)
    return _run(which, key, lambda *shapes: convolution, named, lowers, channels_last)


def _run(
    which: Pass,
    key: Hashable,
    describe: Callable[..., Convolution],
    named: dict[str, Any],
    lowers: bool,
    channels_last: bool | None = None,
) -> Any:
    request = partial(_request, which, describe, channels_last)
    return call((which, key), named, request, _POLICIES[lowers])[0]


def _request(
    which: Pass,
    describe: Callable[..., Convolution],
    channels_last: bool | None,
    layouts: list[Layout],
) -> Request:
    first, second, *bias = layouts
    convolution, dtype = describe(first.shape, second.shape), first.dtype
    output = which.tensors[-1]
    shape, is_batched = convolution.shape(output), len(first.shape) == len(second.shape)
    check_operands([x.dtype for x in layouts], bias[0].shape if bias else None, shape[1])

    if channels_last is None:
        format_of = second if which is Pass.FILTER_GRAD else first
        channels_last = has_channels_last(format_of, len(convolution.image))
    workload = convolution.workload(which, dtype, bool(bias), "xwy" if channels_last else "")
    seen = {
        name: x.reshaped(workload.shapes[name])
        for name, x in zip(workload.inputs, layouts, strict=True)
    }
    return Request(workload, seen, {output: shape if is_batched else shape[1:]})


def check_operands(dtypes: Sequence[DType], bias_shape: Shape | None, channels: int) -> None:
    """`dtypes` are those of `x`, `w` and any bias."""
    dtype = dtypes[0]
    for name, other in zip(("w", "bias"), dtypes[1:], strict=False):
        if other != dtype:
            raise TypeError(f"x has dtype {name_of(dtype)}, but {name} has {name_of(other)}")
    if summed_in(dtype).kind not in "fc" or not can_write(dtype):
        raise TypeError(
            f"a convolution takes floats of up to 64 bits, real or complex, not {name_of(dtype)}"
        )
    if bias_shape is not None and bias_shape != (channels,):
        raise ValueError(f"bias has shape {bias_shape}, but the result has {channels} channels")


def has_channels_last(layout: Layout, spatial_rank: int) -> bool:
    axes = list(zip(layout.shape, map(abs, layout.strides), strict=True))
    (channels, step), *image = axes[-spatial_rank - 1 :]
    steps = [stride for extent, stride in image if extent > 1]
    return channels > 1 and bool(steps) and 0 < step < min(steps)
