"""Our kernels as the CPU's kernels of `aten::convolution` and its backward operator.

Every convolution comes there, from modules and from TorchScript alike, after autograd, autocast and
`torch.func` have done their part. PyTorch runs the first call of a kind, which shows that it is
valid and how its results lie in memory.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from einsmith.integrations.switch.ledger import Estimate, Kind, Verdict, count, kind_of
from einsmith.runtime.threads import follow_host, get_num_threads
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state

if TYPE_CHECKING:
    from einsmith.frontends.convolution import Convolution, Pass

# These are seconds on one core.
_PLANNING, _PLANNING_OF_PRODUCT = 1.5e-2, 2e-3
_HOST_CALL, _OWN_CALL = 3e-5, 4e-5
_REORDERED_ELEMENT = 6e-10

# This is PyTorch's time for the arithmetic over ours, with the channels first and last. oneDNN
# has no float64, and its vectors run along the channels.
_SLOWNESS, _SLOWNESS_OF_OTHERS, _LANES = (1.12, 1.05), 1.8, 8

_SMALL_SIZE = 1 << 18  # This is for the image's size times the filters'.
_FORWARD, _BACKWARD = "torch convolution", "torch convolution, backward"

# Another thread may be waiting for Python's lock inside a kernel as that is withdrawn.
_withdrawn: deque[Any] = deque(maxlen=64)


def register(undo: ExitStack) -> None:
    if not hasattr(torch.library, "get_kernel"):  # It came with PyTorch 2.9.
        return
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_state().withdraw, library)
    for name, kernel in (("convolution", _forward), ("convolution_backward", _backward)):
        if not torch_state().has_own_kernel(operator := f"aten::{name}", "CPU"):
            host = torch.library.get_kernel(operator, "CPU").call_boxed
            library.impl(name, partial(_outside_graph, kernel, host), "CPU", with_keyset=True)
            _withdrawn.append(torch.library.get_kernel(operator, "CPU"))


def _outside_graph(kernel: Any, host: Any, *arguments: Any) -> Any:
    if torch_state().is_jit_tracing():  # It records what PyTorch's own kernel calls.
        count(_FORWARD if kernel is _forward else _BACKWARD, Verdict.WATCHED)
        return host(*arguments)
    if torch.compiler.is_dynamo_compiling():
        from einsmith.pytorch import untraced

        return untraced(kernel, host, *arguments)
    return kernel(host, *arguments)


def is_dense_on_cpu(x: Any) -> bool:
    return bool(x.is_cpu and x.layout is torch.strided and not x.is_nested)


def _forward(host: Any, keys: Any, x: Any, w: Any, bias: Any, *settings: Any) -> Any:
    if x.numel() * w.numel() < _SMALL_SIZE:
        count(_FORWARD, Verdict.SMALL)
        return torch_state().own_convolution(x, w, bias, *settings)
    which = "input-grad" if settings[3] else "forward"
    kind = _kind_of(which, (x, w, bias), settings)
    if run := _runner(_FORWARD, kind):
        return run(x, w, bias)
    y = torch_state().own_convolution(x, w, bias, *settings)
    if kind and kind.calls == 1:
        _learn(kind, which, (x, w, y), settings, y)
    return y


def _backward(host: Any, keys: Any, y: Any, x: Any, w: Any, biases: Any, *rest: Any) -> Any:
    """Each of the two gradients is taken or left by itself. A transposed one has them reversed."""
    if x.numel() * w.numel() < _SMALL_SIZE:
        count(_BACKWARD, Verdict.SMALL)
        return host(keys, y, x, w, biases, *rest)
    *settings, wanted = rest
    passes = ("forward" if settings[3] else "input-grad", "filter-grad")
    operands = ((y, w), (x, y) if settings[3] else (y, x))
    results: list[Any] = [None] * 3
    kinds = {at: _kind_of(passes[at], (y, x, w), settings) for at in (0, 1) if wanted[at]}
    for at, kind in kinds.items():
        if run := _runner(_BACKWARD, kind):
            results[at] = run(*operands[at], None)
    if wanted[2] and results[1] is not None:
        results[2] = y.sum([0, *range(2, y.ndim)])
    if any(missing := [x and y is None for x, y in zip(wanted, results, strict=True)]):
        theirs = host(keys, y, x, w, biases, *settings, missing)
        results = [b if a is None else a for a, b in zip(results, theirs, strict=True)]
    for at, kind in kinds.items():
        if kind and kind.calls == 1:
            _learn(kind, passes[at], (x, w, y), settings, results[at])
    return tuple(results)


def _kind_of(which: str, tensors: Sequence[Any], settings: Sequence[Any]) -> Kind | None:
    key: list[Hashable] = [which, repr(settings)]
    for x in tensors:
        if type(x) in PLAIN_TYPES:
            key += (x.shape, x.stride(), x.dtype)
        elif x is not None:
            return None
    return kind_of(tuple(key))


def _runner(name: str, kind: Kind | None) -> Any:
    """Counts the call, and returns what runs it if it is taken."""
    if kind is None:
        return count(name, Verdict.TYPES)
    if kind.has_earned_plan():
        kind.verdict = Verdict.TAKEN
    if kind.verdict is Verdict.TAKEN and torch_state().is_in_forward_mode():
        return count(name, Verdict.WATCHED)
    count(name, kind.verdict)
    return kind.run if kind.verdict is Verdict.TAKEN else None


def _learn(
    kind: Kind, which: str, tensors: Sequence[Any], settings: Sequence[Any], result: Any
) -> None:
    """`tensors` are the forward call's input, filters and output."""
    *options, is_transposed, _, groups = settings
    x, w, y = tensors[::-1] if is_transposed else tensors
    channels_last = not result.is_contiguous()
    if result.dtype not in (torch.float32, torch.float64):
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
            kind.run = partial(_run, Pass(which), convolution, channels_last, result.stride())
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
    return Estimate(host, _OWN_CALL + work / threads, planning)


def _run(
    which: "Pass",
    convolution: "Convolution",
    channels_last: bool,
    strides: tuple[int, ...],
    first: Any,
    second: Any,
    bias: Any,
) -> Any:
    from einsmith.runtime.convolutions import run_pass

    follow_host(torch.get_num_threads())
    with torch.no_grad():
        result = run_pass(which, convolution, first, second, bias, channels_last=channels_last)
    # PyTorch reads a tensor's format from the strides of its axes of extent 1 too.
    return result if result.stride() == strides else result.as_strided_(result.shape, strides)
