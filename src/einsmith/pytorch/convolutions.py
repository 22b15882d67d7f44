"""`conv` and `conv_transpose`, as an operator."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from einsmith.frontends.convolution import Convolution, Pass
from einsmith.pytorch.convolve import Settings, convolve
from einsmith.pytorch.registration import as_argument
from einsmith.pytorch.tensors import as_tensor, autocast, example_layout, example_of
from einsmith.runtime import plan_cache
from einsmith.runtime.convolutions import check_operands, has_channels_last
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state


def run(
    which: Pass,
    key: Hashable,
    describe: Callable[..., Convolution],
    named: dict[str, Any],
    precision: str | None,
) -> Any:
    """`describe` takes the shapes of `x` and `w`, and `key` stands for it."""
    x, w, *bias = tensors = [autocast(as_tensor(given, name)) for name, given in named.items()]
    if torch_state().is_transforming() or not all(type(x) in PLAIN_TYPES for x in tensors):
        settings = _settings(which, describe, tensors, precision)  # whose extents may be symbols
    else:
        key = (Settings, which, key, precision, *[(x.shape, x.stride(), x.dtype) for x in tensors])
        known = plan_cache.entries.get(key)
        settings = known or _settings(which, describe, tensors, precision)
        if not known:
            plan_cache.remember(key, settings, 0)
    if which is Pass.FORWARD and torch.jit.is_tracing() and any(n > 1 for n in settings.stride):
        x = _tied_to_extents(x, len(settings.stride))
    is_batched = x.ndim == w.ndim
    result = convolve(x if is_batched else x[None], w, bias[0] if bias else None, *settings)
    return result if is_batched else result[0]


def _settings(
    which: Pass, describe: Callable[..., Convolution], tensors: list[Any], precision: str | None
) -> Settings:
    x, w, *bias = tensors
    # A graph is tied to its window, since Inductor fails on strides that hold a difference of two
    # symbols.
    convolution = describe(_shape(x), (*_shape(w)[:2], *map(int, w.shape[2:])))
    shape, layouts = convolution.shape(which.tensors[-1]), list(map(example_layout, tensors))
    check_operands([x.dtype for x in layouts], _shape(bias[0]) if bias else None, shape[1])
    before, after = zip(*convolution.padding, strict=True)
    return Settings(
        which.value,
        shape,
        convolution.stride,
        convolution.dilation,
        before,
        after,
        convolution.groups,
        convolution.flip,
        has_channels_last(layouts[0], len(convolution.image)),
        as_argument(precision),
    )


def _tied_to_extents(image: Any, rank: int) -> Any:
    """Makes a trace fail on an image of another size, for which "same" would pad differently.

    The operator checks the result's shape, but with a stride several sizes give the same one.
    """
    for axis, extent in enumerate(_shape(image)[-rank:], -rank):
        (image,) = image.split_with_sizes([extent], axis)
    return image


def _shape(tensor: Any) -> tuple[Any, ...]:
    return example_of(tensor.shape) if torch.jit.is_tracing() else tuple(tensor.shape)
