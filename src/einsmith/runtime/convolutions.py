"""Binds one of a convolution's three passes to a call's arrays."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from einsmith.frontends.convolution import Convolution, Pass
from einsmith.ir.dtypes import DType, name_of, summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime import dispatch, tensors
from einsmith.runtime.programs import Binding, run_program
from einsmith.targets.cpu.source import can_write

NAMES = ("x", "w", "bias")


def run_pass(
    which: Pass,
    convolution: Convolution,
    first: Any,
    second: Any,
    bias: Any = None,
    precision: str | None = None,
    channels_last: bool | None = None,
) -> Any:
    """The operands are those of `which.tensors`. `channels_last` is of the result, if given."""
    given = (first, second) if bias is None else (first, second, bias)
    request = (which, convolution, precision, channels_last)
    return convolve(request, given, which, lambda *shapes: convolution, precision, channels_last)


def pass_with_shortcut(
    which: Pass,
    convolution: Convolution,
    given: Sequence[Any],
    precision: str | None,
    channels_last: bool,
) -> tuple[Any, Callable[..., Any] | None]:
    """Runs a pass on tensors. It also returns any shortcut, which takes like ones' addresses."""
    request = (which, convolution, precision, channels_last)
    result = convolve(request, given, which, lambda *shapes: convolution, precision, channels_last)
    plain = tensors.traits_of(given)
    return result, dispatch.shortcut((request, *plain[0])) if plain else None


def convolve(
    request: Hashable,
    given: Sequence[Any],
    which: Pass,
    describe: Callable[[Shape, Shape], Convolution],
    precision: str | None,
    channels_last: bool | None = None,
) -> Any:
    """`request` stands for the arguments after the arrays."""
    bind = partial(bind_pass, which, describe, precision, channels_last)
    return run_program(request, given, NAMES[: len(given)], bind)


def bind_pass(
    which: Pass,
    describe: Callable[[Shape, Shape], Convolution],
    precision: str | None,
    channels_last: bool | None,
    layouts: list[Layout],
) -> Binding:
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
    policy = ALWAYS_KERNELS.with_precision(precision)
    return Binding(workload, seen, policy, {output: shape if is_batched else shape[1:]})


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
