"""`conv` and `conv_transpose`."""

from collections.abc import Callable
from typing import Any

from numpy import ndarray

from einsmith import jax
from einsmith.frontends.convolution import (
    Convolution,
    Pass,
    convolution_of,
    transposed_convolution_of,
)
from einsmith.ir.layouts import Shape
from einsmith.planning.target import precision_named
from einsmith.pytorch import adapter, is_compiling, is_intercepted, traced
from einsmith.pytorch.public import traceable
from einsmith.runtime.arrays import NeedsAdapter
from einsmith.runtime.convolutions import NAMES, convolve
from einsmith.runtime.dispatch import by_shortcut


@traceable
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
    """Computes `torch.nn.functional.conv2d`, for any number of spatial axes and kind of array.

    `padding` is "same", "valid", or for each axis a number or a pair `(before, after)`. With
    `flip=True` the window is reversed, as in a true convolution. `precision="fast"` allows
    Winograd's method and the FFT, which round differently.
    """
    options = (stride, padding, dilation, groups, flip)
    if is_compiling():
        return traced("conv", x, w, bias, *options[:-1], flip=flip, precision=precision)
    return _convolve(Pass.FORWARD, convolution_of, options, x, w, bias, precision)


@traceable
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
    """Computes PyTorch's `conv_transpose2d`, for any number of spatial axes and kind of array."""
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
    precision = precision_named(precision)
    # The text tells 1 from 1.0, and serves for lists too.
    request, given = (which, repr(options), precision), (x, w) if bias is None else (x, w, bias)
    is_numpy = type(x) is type(w) is ndarray and (bias is None or type(bias) is ndarray)
    if is_numpy and (result := by_shortcut(request, given)) is not None:
        return result

    def described(x: Shape, w: Shape) -> Convolution:
        return describe(x, w, *options)

    if jax.is_traced(given):
        from einsmith.jax import convolutions as on_tracers

        return on_tracers.convolve(which, described, given, precision)
    if not is_intercepted(given):
        try:
            return convolve(request, given, which, described, precision)
        except NeedsAdapter:
            pass
    return adapter().convolve(
        which, request, described, dict(zip(NAMES, given, strict=False)), precision
    )
