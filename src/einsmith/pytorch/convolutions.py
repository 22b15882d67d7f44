"""`conv` and `conv_transpose`, as an operator."""

from collections.abc import Callable
from typing import Any

import torch

from einsmith.convolutions import check_operands, has_channels_last
from einsmith.frontends.convolution import Convolution, Pass
from einsmith.pytorch.convolve import Settings, convolve
from einsmith.pytorch.tensors import as_tensor, autocast, example_layout, example_of


def run(
    which: Pass, describe: Callable[..., Convolution], named: dict[str, Any], tf32: bool
) -> Any:
    """`describe` takes the shapes of `x` and `w`."""
    x, w, *bias = tensors = [autocast(as_tensor(given, name)) for name, given in named.items()]
    convolution = describe(_shape(x), _shape(w))
    shape, layouts = convolution.shape(which.tensors[-1]), list(map(example_layout, tensors))
    check_operands([x.dtype for x in layouts], _shape(bias[0]) if bias else None, shape[1])
    before, after = zip(*convolution.padding, strict=True)
    settings = Settings(
        which.value,
        shape,
        convolution.stride,
        convolution.dilation,
        before,
        after,
        convolution.groups,
        convolution.flip,
        has_channels_last(layouts[0], len(convolution.image)),
        tf32,
    )
    is_batched = x.ndim == w.ndim
    result = convolve(x if is_batched else x[None], w, bias[0] if bias else None, *settings)
    return result if is_batched else result[0]


def _shape(tensor: Any) -> tuple[Any, ...]:
    return example_of(tensor.shape) if torch.jit.is_tracing() else tuple(tensor.shape)
