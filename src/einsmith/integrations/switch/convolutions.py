"""Our kernels as the CPU's kernels of `aten::convolution` and its backward operator."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from einsmith.integrations.switch.block import allowed_precision
from einsmith.integrations.switch.dispatcher import (
    FLOATS,
    TorchKernel,
    kind_of_call,
    note_training,
    runner,
    traits_of_call,
)
from einsmith.integrations.switch.ledger import Estimate, Kind, Verdict, count, kind_of
from einsmith.runtime import plan_cache
from einsmith.runtime.threads import follow_host, get_num_threads
from einsmith.runtime.torch_state import torch_state

if TYPE_CHECKING:
    from einsmith.frontends.convolution import Convolution, Pass

# These are seconds on one core.
_PLANNING, _PLANNING_OF_PRODUCT = 1.5e-2, 2e-3
_HOST_CALL, _OWN_CALL = 3e-5, 4e-5
_REORDERED_ELEMENT = 6e-10

# This is PyTorch's time for the arithmetic over ours, with the channels first and last. oneDNN
# has no float64, and its vectors run along the channels.
_SLOWNESS, _SLOWNESS_OF_OTHERS, _LANES = (1.12, 1.05), 1.8, 8

_FAST_SHARE = 0.6  # Winograd's method takes this share of our time.

_SMALL_SIZE = 1 << 18  # This is for the image's size times the filters'.
_FORWARD, _BACKWARD = "torch convolution", "torch convolution, backward"


def _forward(host: Any, x: Any, w: Any, bias: Any, *settings: Any) -> Any:
    if x.numel() * w.numel() < _SMALL_SIZE:
        count(_FORWARD, Verdict.SMALL)
        return torch_state().own_convolution(x, w, bias, *settings)
    which = "input-grad" if settings[3] else "forward"
    kind = kind_of_call(which, (x, w, bias), settings)
    if run := runner(_FORWARD, kind):
        return run(x, w) if bias is None else run(x, w, bias)
    y = torch_state().own_convolution(x, w, bias, *settings)
    if kind and kind.calls == 1:
        _learn(kind, which, (x, w, y), settings, y)
    return y


def _backward(host: Any, y: Any, x: Any, w: Any, biases: Any, *rest: Any) -> Any:
    """Each of the two gradients is taken or left by itself. A transposed one has them reversed."""
    if x.numel() * w.numel() < _SMALL_SIZE:
        count(_BACKWARD, Verdict.SMALL)
        return host(y, x, w, biases, *rest)
    note_training()
    *settings, wanted = rest
    passes = ("forward" if settings[3] else "input-grad", "filter-grad")
    traits = traits_of_call((y, x, w), settings)
    results: list[Any] = [None] * 3
    missing, kinds = list(wanted), {}
    for at, operands in enumerate(((y, w), (x, y) if settings[3] else (y, x))):
        if wanted[at]:
            kinds[at] = kind = kind_of((passes[at], traits)) if traits else None
            if run := runner(_BACKWARD, kind):
                results[at], missing[at] = run(*operands), False
    if wanted[2] and results[1] is not None:
        results[2], missing[2] = y.sum([0, *range(2, y.ndim)]), False
    if any(missing):
        theirs = host(y, x, w, biases, *settings, missing)
        results = [b if a is None else a for a, b in zip(results, theirs, strict=True)]
        for at, kind in kinds.items():
            if kind and kind.calls == 1:
                _learn(kind, passes[at], (x, w, y), settings, results[at])
    return tuple(results)


def _learn(
    kind: Kind, which: str, tensors: Sequence[Any], settings: Sequence[Any], result: Any
) -> None:
    """`tensors` are the forward call's input, filters and output."""
    *options, is_transposed, _, groups = settings
    x, w, y = tensors[::-1] if is_transposed else tensors
    channels_last = not result.is_contiguous()
    if result.dtype not in FLOATS:
        kind.verdict = Verdict.TYPES
    elif 0 in (*x.shape, *y.shape) or (channels_last and not result.movedim(1, -1).is_contiguous()):
        kind.verdict = Verdict.ARGUMENTS
    else:
        from einsmith.frontends.convolution import Pass, convolution_of

        stride, padding, dilation = (x if x[1:] else x[0] for x in options)
        shapes = tuple(x.shape), tuple(w.shape)
        convolution = convolution_of(*shapes, stride, padding, dilation, groups, False)
        if convolution.shape("y") != y.shape:  # The padding of the output passes the stride.
            kind.verdict = Verdict.ARGUMENTS
        else:
            kind.run = _runner(Pass(which), convolution, channels_last, result.stride())
            kind.judge(_estimate(convolution, result.element_size(), channels_last))


def _estimate(convolution: "Convolution", itemsize: int, channels_last: bool) -> Estimate:
    from einsmith.integrations.switch.estimates import MULTIPLIED_BYTE, STREAMED_BYTE

    follow_host(torch.get_num_threads())
    threads, elements = get_num_threads(), sum(prod(convolution.shape(x)) for x in "xwy")
    work = itemsize * (MULTIPLIED_BYTE * convolution.multiply_adds + STREAMED_BYTE * elements)
    fills_vectors = convolution.channels // convolution.groups >= _LANES and itemsize == 4
    slowness = _SLOWNESS[channels_last] if fills_vectors else _SLOWNESS_OF_OTHERS
    host = _HOST_CALL + (slowness * work + _REORDERED_ELEMENT * elements) / threads
    planning = _PLANNING if prod(convolution.window) > 1 else _PLANNING_OF_PRODUCT
    is_sliding = prod(convolution.window) > 1 and max(convolution.stride) == 1
    work *= _FAST_SHARE if allowed_precision() and fills_vectors and is_sliding else 1
    return Estimate(host, _OWN_CALL + work / threads, planning)


def _runner(
    which: "Pass", convolution: "Convolution", channels_last: bool, strides: tuple[int, ...]
) -> Callable[..., Any]:
    """The kind has settled the tensors' traits, so a repeated call needs only their addresses.

    Any further work would be slow, since the kernels before it leave Python's caches cold.
    """

    def planned(given: Sequence[Any], precision: str | None) -> Any:
        from einsmith.runtime.convolutions import pass_with_shortcut

        with torch.no_grad():
            result, call = pass_with_shortcut(which, convolution, given, precision, channels_last)
        if call:
            plan_cache.remember_shortcut((planned, precision), call)
        return result

    def run(*given: Any) -> Any:
        follow_host(torch.get_num_threads())
        call = plan_cache.shortcuts.get((planned, precision := allowed_precision()))
        if call and all(addresses := [*map(torch.Tensor.data_ptr, given)]):
            result = call(*addresses)
        else:
            result = planned(given, precision)
        # PyTorch reads a tensor's format from the strides of its axes of extent 1 too.
        return result if result.stride() == strides else result.as_strided_(result.shape, strides)

    return run


KERNELS = (
    TorchKernel("convolution", _FORWARD, _forward),
    TorchKernel("convolution_backward", _BACKWARD, _backward),
)
