"""The operator `einsmith::convolve`: one of a convolution's three passes, with a batch axis."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch

from einsmith.frontends.convolution import Convolution, Pass
from einsmith.frontends.folding import Folding, joined_index
from einsmith.ir.layouts import Shape
from einsmith.pytorch.product import product, spelled
from einsmith.pytorch.registration import (
    PrecisionArgument,
    check_one_device,
    precision_in,
    product_rule,
    register_by_precision,
    save_factors,
)
from einsmith.runtime.convolutions import run_pass

_WRITER_OF = {which.tensors[-1]: which.value for which in Pass}


class Settings(NamedTuple):
    """The operator's arguments after its tensors. They state the result's shape and strides."""

    which: str
    shape: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    groups: int
    flip: bool
    channels_last: bool
    precision: PrecisionArgument


@lru_cache(maxsize=1024)
def _prepared(first: Shape, second: Shape, *rest: Any) -> Callable[..., Any]:
    settings = Settings(*rest)
    shapes = dict(zip(Pass(settings.which).tensors, (first, second, settings.shape), strict=True))
    (batch, channels, *image), (filters, _, *window) = shapes["x"], shapes["w"]
    convolution = Convolution(
        batch,
        channels,
        filters,
        tuple(image),
        tuple(window),
        tuple(settings.stride),
        tuple(settings.dilation),
        tuple(zip(settings.before, settings.after, strict=True)),
        settings.groups,
        settings.flip,
    )
    if any(shape != convolution.shape(name) for name, shape in shapes.items()):
        raise ValueError(
            f"this convolution was recorded for other shapes than {first} and {second}"
        )
    run = partial(run_pass, Pass(settings.which), convolution, channels_last=settings.channels_last)
    return partial(run, precision=precision_in(settings.precision))


class _ConvolutionRules:
    @staticmethod
    def run(first: Any, second: Any, bias: Any, *rest: Any) -> Any:
        hashable = [tuple(x) if type(x) is list else x for x in rest]
        return _prepared(first.shape, second.shape, *hashable)(first, second, bias)

    @staticmethod
    def fake(first: Any, second: Any, bias: Any, *rest: Any) -> Any:
        check_one_device(first, second, bias)
        settings = Settings(*rest)
        axes = list(range(len(settings.shape)))
        if settings.channels_last:
            axes.append(axes.pop(1))
        return torch.empty_permuted(settings.shape, axes, dtype=first.dtype, device=first.device)

    @staticmethod
    def flops(first: Any, second: Any, bias: Any, which: str, shape: Any, *_: Any) -> Any:
        shapes = dict(zip(Pass(which).tensors, (first.shape, second.shape, shape), strict=True))
        return 2 * prod(shapes["y"]) * prod(shapes["w"][1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        first, second, _, *rest = inputs
        ctx.settings, ctx.shapes = Settings(*rest), (first.shape, second.shape)
        save_factors(ctx, first, second)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """Each tensor's gradient is the pass that writes that tensor."""
        gradients: list[Any] = [None] * (3 + len(Settings._fields))
        if gradient is None:
            return tuple(gradients)
        *reads, written = Pass(ctx.settings.which).tensors
        saved = zip(reads, ctx.saved_tensors, strict=True)
        tensors = {name: x.conj() for name, x in saved if x is not None} | {written: gradient}
        for at, name in enumerate(reads):
            if ctx.needs_input_grad[at]:
                settings = ctx.settings._replace(which=_WRITER_OF[name], shape=ctx.shapes[at])
                first, second = (tensors[x] for x in Pass(settings.which).tensors[:2])
                gradients[at] = convolve(first, second, None, *settings)
        if ctx.needs_input_grad[2]:
            per_channel = spelled([range(gradient.ndim)], [1])
            gradients[2] = product(gradient, None, per_channel, gradient.dtype, False)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, first_tangent: Any, second_tangent: Any, bias_tangent: Any, *_: None) -> Any:
        with product_rule(ctx, first_tangent, second_tangent) as pairs:
            terms = [convolve(*pair, None, *ctx.settings) for pair in pairs]
            if bias_tangent is not None:
                shape = ctx.settings.shape
                terms.append(_along_channels(bias_tangent, len(shape)).expand(shape))
            return reduce(torch.add, terms)

    @staticmethod
    def mapped(
        call: Any, info: Any, axes: Sequence[Any], first: Any, second: Any, bias: Any, *rest: Any
    ) -> tuple[Any, int]:
        settings, (*factor_axes, bias_axis) = Settings(*rest), axes[:3]
        result = _as_one(call, first, second, factor_axes, info.batch_size, settings)
        if bias is not None:
            bias = bias[None] if bias_axis is None else bias.movedim(bias_axis, 0)
            result = result + _along_channels(bias, len(settings.shape))[:, None]
        return result, 0


def _along_channels(bias: Any, rank: int) -> Any:
    return bias[(..., *[None] * (rank - 2))]


def _as_one(
    call: Any, first: Any, second: Any, axes: Sequence[Any], count: int, settings: Settings
) -> Any:
    """`count` convolutions as one: the mapped axis joins the index that the same tensors have."""
    *reads, written = Pass(settings.which).tensors
    if axes[0] is axes[1] is None:
        return call(first, second, None, *settings)[None]
    if count == 0:
        return first.new_zeros((0, *settings.shape))
    index = joined_index(Pass(settings.which), axes)
    first, second = (
        x
        if axis is None
        else _folded(x.movedim(axis, 0), *Folding.of(name, index, settings.groups))
        for name, x, axis in zip(reads, (first, second), axes, strict=True)
    )
    folding, shape = Folding.of(written, index, settings.groups), list(settings.shape)
    shape[folding.axis] *= count
    groups = settings.groups * count if index == "g" else settings.groups
    result = call(first, second, None, *settings._replace(shape=shape, groups=groups))
    return _unfolded(result, count, *folding)


def _folded(tensor: Any, at: int, groups: int) -> Any:
    """The tensor's mapped axis is its first."""
    grouped = tensor.unflatten(at + 1, (groups, tensor.shape[at + 1] // groups))
    return grouped.movedim(0, at + 1).flatten(at, at + 2)


def _unfolded(tensor: Any, count: int, at: int, groups: int) -> Any:
    grouped = tensor.unflatten(at, (groups, count, tensor.shape[at] // (groups * count)))
    return grouped.movedim(at + 1, 0).flatten(at + 1, at + 2)


convolve = register_by_precision(
    "convolve",
    "Tensor first, Tensor second, Tensor? bias, str which, SymInt[] shape, int[] stride, "
    "int[] dilation, SymInt[] before, SymInt[] after, SymInt groups, bool flip, "
    "bool channels_last",
    _ConvolutionRules,
)
