"""Max pooling and batch norm, as programs in index notation.

With the channels first, PyTorch pools and takes a batch's statistics one element at a time, which
can take as long as a network's convolutions. Their gradients are as fast where they are.
"""

from collections.abc import Sequence
from functools import cache, partial
from math import inf, prod
from typing import Any

import torch

from einsmith.integrations.switch.dispatcher import FLOATS, TorchKernel, kind_of_call, runner
from einsmith.integrations.switch.ledger import Estimate, Kind, Verdict, count
from einsmith.runtime.threads import follow_host, get_num_threads

# These are seconds on one core. A plan includes a compile, since a nest has its shapes built in.
_PLANNING, _OWN_CALL = 0.15, 1e-4
_HOST_POOLED, _HOST_TAP, _OWN_TAP = 1.7e-8, 1.3e-9, 9e-10
_HOST_NORMALISED, _OWN_NORMALISED = 2.2e-9, 8e-10

_SMALL_SIZE = 1 << 15
_LARGEST_IMAGE = 1 << 24  # A float32 holds each position up to here exactly.
_LONGEST_SUM, _SHORTEST_SUM = 1 << 14, 8
_POOL, _NORM = "torch max pooling", "torch batch norm"


def _judge(kind: Kind, host_seconds: float, own_seconds: float) -> None:
    follow_host(torch.get_num_threads())
    threads = get_num_threads()
    kind.judge(Estimate(host_seconds / threads, _OWN_CALL + own_seconds / threads, _PLANNING))


def _compiled_later(lines: Sequence[str], sizes: dict[str, int], **options: Any) -> Any:
    """Returns a function that runs the program, which its first call compiles."""

    @cache
    def kernel() -> Any:
        from einsmith.api.kernel import compile

        return compile("\n".join(lines), sizes, **options)

    def run(**inputs: Any) -> Any:
        follow_host(torch.get_num_threads())
        with torch.no_grad():
            return kernel()(**inputs)

    return run


def _max_pool(rank: int, host: Any, x: Any, *settings: Any) -> Any:
    if x.numel() < _SMALL_SIZE:
        count(_POOL, Verdict.SMALL)
        return host(x, *settings)
    kind = kind_of_call(f"max_pool{rank}d", (x,), settings)
    if run := runner(_POOL, kind):
        return run(x)
    y, places = host(x, *settings)
    if kind and kind.calls == 1:
        if x.dtype not in FLOATS:
            kind.verdict = Verdict.TYPES
        elif not x.is_contiguous() or y.stride() != torch.empty(y.shape, device="meta").stride():
            kind.verdict = Verdict.AS_FAST
        else:
            _learn_pool(kind, rank, x, y.shape, *settings[:4])
    return y, places


def _learn_pool(
    kind: Kind,
    rank: int,
    x: Any,
    shape: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> None:
    """PyTorch's position is that of the first maximum, or of the last NaN."""
    window, stride, padding, dilation = (
        [*each] * (rank // len(each)) for each in (window, stride or window, padding, dilation)
    )
    image, places, taps = tuple(x.shape[-rank:]), "opq"[-rank:], "trs"[-rank:]
    if prod(image) > _LARGEST_IMAGE or (max(dilation) > 1 and max(padding) > 0):
        kind.verdict = Verdict.ARGUMENTS  # A dilated window may meet nothing but padding.
        return
    sizes = dict(zip(places + taps, (*shape[-rank:], *window), strict=True))
    sizes["n"] = x.numel() // prod(image)
    subscripts, tests = [], []
    for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
        subscripts.append(
            at := f"{stride[axis]}*{place} + {dilation[axis]}*{tap} - {padding[axis]}"
        )
        last = stride[axis] * (sizes[place] - 1) + dilation[axis] * (sizes[tap] - 1) - padding[axis]
        tests += [f"0 <= {at}"] * (padding[axis] > 0)
        tests += [f"{at} < {image[axis]}"] * (last >= image[axis])
    value, out = f"x[n,{','.join(subscripts)}]", f"[n,{','.join(places)}]"
    position = " + ".join(f"{prod(image[at + 1 :])}*({x})" for at, x in enumerate(subscripts))
    is_largest = " and ".join([f"{value} == y{out}", *tests])
    inside = f"where({' and '.join(tests)}, {value}, -inf)" if tests else value
    lines = [
        f"y{out} = max({inside})",
        f"key{out} = min(where({value} != {value}, -({position}),"
        f" where({is_largest}, {position}, inf)))",
        f"position{out} = abs(key{out})",
    ]
    planes = (sizes["n"], *image)
    program = _compiled_later(
        lines, sizes, dtype=x.dtype, outputs=["y", "position"], shapes={"x": planes}
    )

    def run(x: Any) -> Any:
        y, positions = program(x=x.view(planes))
        return y.resize_(shape), positions.view(shape).long()

    kind.run, reads = run, prod(shape) * prod(window)
    _judge(kind, _HOST_POOLED * prod(shape) + _HOST_TAP * reads, _OWN_TAP * reads)


def _batch_norm(host: Any, x: Any, *rest: Any) -> Any:
    *tensors, is_training, momentum, eps = rest
    if not is_training or x.numel() < _SMALL_SIZE:
        count(_NORM, Verdict.SMALL if is_training else Verdict.AS_FAST)
        return host(x, *rest)
    kind = kind_of_call("batch_norm", (x, *tensors), (eps,))
    if run := runner(_NORM, kind):
        return run(x, *tensors, momentum)
    results = host(x, *rest)
    if kind and kind.calls == 1:
        given = [each for each in tensors if each is not None]
        if x.dtype not in FLOATS or any(each.dtype != x.dtype for each in given):
            kind.verdict = Verdict.TYPES
        elif not 0 < eps < inf or any(each.shape != x.shape[1:2] for each in given):
            kind.verdict = Verdict.ARGUMENTS
        else:
            _learn_norm(kind, x, results[0].stride(), tensors[0], tensors[1], eps)
    return results


def _learn_norm(
    kind: Kind, x: Any, strides: tuple[int, ...], weight: Any, bias: Any, eps: float
) -> None:
    """PyTorch sums in float64. Sums of short sums are nearly as accurate."""
    shape, (batch, channels, *image) = x.shape, x.shape
    runs = [prod(image[at:]) for at in range(len(image))]
    run = next((length for length in runs if length <= _LONGEST_SUM), 0)
    if run < _SHORTEST_SUM or not x.is_contiguous():
        kind.verdict = Verdict.AS_FAST
        return
    sizes = {"n": batch, "c": channels, "i": prod(image) // run, "j": run}
    points = batch * prod(image)
    scale, shift = " * weight[c]" * (weight is not None), " + bias[c]" * (bias is not None)
    lines = [
        f"means[n,c,i] = sum(x[n,c,i,j]) / {run}",
        f"mean[c] = sum(means[n,c,i]) / {points // run}",
        f"squares[n,c,i] = sum((x[n,c,i,j] - mean[c]) ** 2) / {run}",
        f"variance[c] = sum(squares[n,c,i]) / {points // run}",
        f"inverse[c] = 1 / sqrt(variance[c] + {eps!r})",
        f"unbiased[c] = variance[c] * {points / (points - 1)!r}",
        f"y[n,c,i,j] = (x[n,c,i,j] - mean[c]) * (inverse[c]{scale}){shift}",
    ]
    outputs = ["y", "mean", "inverse", "unbiased"]
    program = _compiled_later(lines, sizes, dtype=x.dtype, outputs=outputs)

    def normalise(x: Any, weight: Any, bias: Any, means: Any, variances: Any, share: float) -> Any:
        named = {"x": x.view(*sizes.values()), "weight": weight, "bias": bias}
        y, mean, inverse, variance = program(**{k: v for k, v in named.items() if v is not None})
        for running, new in (means, mean), (variances, variance):
            if running is not None:
                running.lerp_(new, share)
        return y.as_strided_(shape, strides), mean, inverse

    kind.run = normalise
    _judge(kind, _HOST_NORMALISED * x.numel(), _OWN_NORMALISED * x.numel())


POOLING = [
    TorchKernel(f"max_pool{n}d_with_indices", _POOL, partial(_max_pool, n), True) for n in (2, 3)
]
BATCH_NORM = [TorchKernel("native_batch_norm", _NORM, _batch_norm, True)]
