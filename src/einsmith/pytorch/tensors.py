"""A call's operands as tensors, whose extents may be symbols, and what autocast makes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from einsmith.ir.dtypes import as_dtype
from einsmith.ir.layouts import Layout
from einsmith.runtime import arrays, dlpack, tensors
from einsmith.runtime.torch_state import torch_state

_EXAMPLE_OF_UNKNOWN = 64  # for an extent that depends on data


def as_tensor(given: Any, name: str) -> Any:
    if isinstance(given, torch.Tensor):
        return given
    if dlpack.is_readable(given):
        return torch.from_dlpack(given)
    array = arrays.adopt(arrays.resolved(given), name).array
    if tensors.torch_dtype(array.dtype) is torch.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy(order="K")).view(torch.bfloat16)
    return torch.from_numpy(array.copy(order="K"))


def check_unrecorded(out: Any, tensors: Sequence[Any]) -> None:
    if not isinstance(out, torch.Tensor) or (
        torch.is_grad_enabled() and any(x.requires_grad for x in (out, *tensors))
    ):
        raise ValueError(
            "out= cannot record a gradient; leave it out, or call under torch.no_grad()"
        )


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
    from torch.fx.experimental import symbolic_shapes as shapes

    # The first of each pair took the place of the second after our oldest PyTorch.
    holds = getattr(shapes, "guard_or_false", None) or shapes.guard_size_oblivious
    hint = getattr(shapes, "optimization_hint", None) or shapes.hint_int
    if holds(number == 1):
        return 1
    example = int(hint(number, _EXAMPLE_OF_UNKNOWN))
    return 2 if example == 1 else example


def autocast(tensor: Any) -> Any:
    """In the type that autocast, if it is on, gives to the operands of a matrix product."""
    if not torch_state().has_autocast():
        return tensor
    device = tensor.device.type
    if not tensor.is_floating_point() or tensor.dtype is torch.float64 or device == "meta":
        return tensor
    is_on = torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_on else tensor
