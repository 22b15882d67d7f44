"""A call's operands as tensors, whose extents may be symbols, and what autocast makes of them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from einsmith.ir.dtypes import DType, as_dtype, name_of
from einsmith.runtime import arrays, dlpack
from einsmith.runtime.layout import Layout

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_EXAMPLE_OF_UNKNOWN = 64  # for an extent that depends on data


def as_tensor(given: Any, name: str) -> Any:
    if isinstance(given, torch.Tensor):
        return given
    if dlpack.is_readable(given):
        return torch.from_dlpack(given)
    return arrays.as_tensor(arrays.adopt(arrays.resolved(given), name).array.copy(order="K"))


@cache
def torch_dtype(dtype: DType) -> Any:
    try:
        return getattr(torch, name_of(dtype))
    except AttributeError:
        raise TypeError(f"no tensor can hold a result of dtype {name_of(dtype)}") from None


def example_layout(tensor: Any) -> Layout:
    dtype = as_dtype(tensor.dtype)
    strides = tuple([step * dtype.itemsize for step in example_of(tensor.stride())])
    return Layout(example_of(tensor.shape), strides, dtype)


def example_of(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Plain integers to plan with. A compiled graph is tied only to which of them are 1."""
    return tuple(map(_example, sizes))


def _example(number: Any) -> int:
    if not isinstance(number, torch.SymInt):
        return int(number)  # under torch.jit.trace, an extent is a tensor
    from torch.fx.experimental.symbolic_shapes import guard_or_false, optimization_hint

    if guard_or_false(number == 1):
        return 1
    example: int = optimization_hint(number, _EXAMPLE_OF_UNKNOWN)
    return 2 if example == 1 else example


def autocast(tensor: Any) -> Any:
    """In the type that autocast, if it is on, gives to the operands of a matrix product."""
    if not torch._C._is_any_autocast_enabled():
        return tensor
    device = tensor.device.type
    if not tensor.is_floating_point() or tensor.dtype is torch.float64 or device == "meta":
        return tensor
    is_on = torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_on else tensor
