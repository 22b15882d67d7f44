"""Our kernels as the CPU's kernels of max pooling, and of batch norm in training.

With the channels first, PyTorch pools and takes a batch's statistics one element at a time, which
can take as long as a network's convolutions. Their gradients are as fast where they are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from einsmith.integers import round_up
from einsmith.integrations.switch.dispatcher import FLOATS, TorchKernel, kind_of_call, runner
from einsmith.integrations.switch.ledger import Estimate, Kind, Verdict, count
from einsmith.runtime import plan_cache
from einsmith.runtime.threads import follow_host, get_num_threads

# These are seconds on one core.
_PLANNING, _OWN_CALL = 3e-4, 2e-5
_HOST_POOLED, _HOST_TAP, _OWN_POOLED, _OWN_TAP = 1.7e-8, 1.3e-9, 1e-9, 4e-10
_HOST_NORMALISED, _OWN_NORMALISED, _OWN_IMAGE = 2.2e-9, 5e-10, 1.5e-8

_SMALL_SIZE = 1 << 15
_LEAST_EPS = 1e-30  # A float32 can hold it.
_POOL, _NORM = "torch max pooling", "torch batch norm"


def _judge(kind: Kind, host_seconds: float, own_seconds: float, most_threads: int) -> None:
    follow_host(torch.get_num_threads())
    threads = get_num_threads()
    own_seconds = _OWN_CALL + own_seconds / min(threads, most_threads)
    kind.judge(Estimate(host_seconds / threads, own_seconds, _PLANNING))


def _runner(kind: Kind, layer: Any, results: Sequence[Any]) -> Callable[..., Any]:
    """Returns a function from addresses to results like PyTorch's, or to None with no kernel."""
    from einsmith.runtime import openmp, tensors
    from einsmith.runtime.cpu.executor import lone_launch
    from einsmith.targets.cpu.layers.schedule import LayerSchedule
    from einsmith.targets.cpu.machine import this_machine
    from einsmith.toolchain.errors import BuildError

    layouts = [tensors.layout_of(x.shape, x.stride(), x.dtype) for x in results]
    allocators = list(map(tensors.allocator, layouts))

    def run(*inputs: Any) -> Any:
        follow_host(torch.get_num_threads())
        if (launch := plan_cache.entries.get(kind)) is None:
            openmp.borrow_from_pytorch()
            schedule = LayerSchedule(layer, layouts[0].dtype, this_machine(), get_num_threads())
            try:
                launch = lone_launch(schedule, len(inputs) + len(layouts))
            except BuildError:
                kind.verdict = Verdict.NO_COMPILER
                return None
            plan_cache.remember(kind, launch, 0)
        made, addresses = zip(*[allocate() for allocate in allocators], strict=True)
        launch(*inputs, *addresses)
        return made

    return run


def _max_pool(rank: int, host: Any, x: Any, *settings: Any) -> Any:
    if x.numel() < _SMALL_SIZE:
        count(_POOL, Verdict.SMALL)
        return host(x, *settings)
    kind = kind_of_call(f"max_pool{rank}d", (x,), settings)
    if (run := runner(_POOL, kind)) and (address := x.data_ptr()) and (results := run(address)):
        return results
    results = host(x, *settings)
    if kind and kind.calls == 1:
        if x.dtype not in FLOATS:
            kind.verdict = Verdict.TYPES
        elif not all(each.is_contiguous() and each.numel() for each in (x, *results)):
            kind.verdict = Verdict.AS_FAST
        else:
            _learn_pool(kind, rank, x, results, *settings[:4])
    return results


def _learn_pool(
    kind: Kind,
    rank: int,
    x: Any,
    results: Sequence[Any],
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> None:
    from einsmith.targets.cpu.layers.schedule import (
        LARGEST_IMAGE,
        POOLED_PLANES,
        PoolAxis,
        PoolShape,
    )

    image, pooled = x.shape[-rank:], results[0].shape[-rank:]
    options = (
        [*each] * (rank // len(each)) for each in (window, stride or window, padding, dilation)
    )
    axes = list(map(PoolAxis, image, pooled, *options))
    if prod(axis.inputs + axis.dilation for axis in axes) > LARGEST_IMAGE:
        kind.verdict = Verdict.ARGUMENTS
        return
    planes, taps = x.numel() // prod(image), prod(axis.window for axis in axes)
    kind.run = _runner(kind, PoolShape(planes, *[PoolAxis()] * (3 - rank), *axes), results)
    host = planes * prod(pooled) * (_HOST_POOLED + _HOST_TAP * taps)
    own = round_up(planes, POOLED_PLANES) * prod(pooled) * (_OWN_POOLED + _OWN_TAP * taps)
    _judge(kind, host, own, round_up(planes, POOLED_PLANES) // POOLED_PLANES * prod(pooled[:-1]))


def _batch_norm(host: Any, x: Any, *rest: Any) -> Any:
    *tensors, is_training, momentum, eps = rest
    if not is_training or x.numel() < _SMALL_SIZE:
        count(_NORM, Verdict.SMALL if is_training else Verdict.AS_FAST)
        return host(x, *rest)
    kind = kind_of_call("batch_norm", (x, *tensors), (eps,))
    if (run := runner(_NORM, kind)) and (address := x.data_ptr()):
        others = [0 if each is None else each.data_ptr() for each in tensors]
        if results := run(address, *others, np.array(momentum, np.float64)):
            return results
    results = host(x, *rest)
    if kind and kind.calls == 1:
        _learn_norm(kind, x, [each for each in tensors if each is not None], results, eps)
    return results


def _learn_norm(
    kind: Kind, x: Any, vectors: Sequence[Any], results: Sequence[Any], eps: float
) -> None:
    from einsmith.targets.cpu.layers.schedule import NormShape

    batch, channels, *image = x.shape
    if x.dtype not in FLOATS or any(each.dtype != x.dtype for each in vectors):
        kind.verdict = Verdict.TYPES
    elif not _LEAST_EPS <= eps <= 1 or any(each.shape != (channels,) for each in vectors):
        kind.verdict = Verdict.ARGUMENTS
    elif prod(image) < 2 or not all(each.is_contiguous() for each in (x, *vectors, *results)):
        kind.verdict = Verdict.AS_FAST
    else:
        kind.run = _runner(kind, NormShape(batch, channels, prod(image), eps), results)
        own = _OWN_NORMALISED * x.numel() + _OWN_IMAGE * batch * channels
        _judge(kind, _HOST_NORMALISED * x.numel(), own, channels)


POOLING = [
    TorchKernel(f"max_pool{n}d_with_indices", _POOL, partial(_max_pool, n), True) for n in (2, 3)
]
BATCH_NORM = [TorchKernel("native_batch_norm", _NORM, _batch_norm, True)]
