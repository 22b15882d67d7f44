"""The PyTorch adapter: autograd, `torch.func`, autocast and `torch.compile`, on any device.

A call becomes PyTorch's own views around our operators, whose derivatives and batched forms are
again our operators, so that all of them run on our kernels. This file says when a call needs that,
and imports nothing of PyTorch's. The others are imported on first use, which registers them.
"""

import sys
from collections.abc import Callable, Collection
from functools import cache
from importlib import import_module
from typing import Any

from numpy import ndarray

from einsmith.runtime.arrays import is_tensor
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, rather than Python running it."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


def is_intercepted(given: Collection[Any], out: Any = None) -> bool:
    """Whether PyTorch would record, transform, trace or autocast an operator on these arguments."""
    has_tensor = has_gradient = False
    for x in given:
        if (kind := type(x)) in PLAIN_TYPES or (kind is not ndarray and is_tensor(x)):
            has_tensor, has_gradient = True, has_gradient or x.requires_grad
    if not has_tensor or not (out is None or is_tensor(out)):
        return False
    state = torch_state()
    if state.is_transforming() or (out is None and state.has_autocast()):
        return True
    return has_gradient and state.torch.is_grad_enabled()


@cache
def adapter() -> Any:
    return import_module("einsmith.pytorch.operators")


def traced(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Stands for the public function or the compiled kernel of that name, while `is_compiling`."""
    from einsmith.pytorch import compiling

    return compiling.call(name, *arguments, **options)


def untraced(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """While `is_compiling`: ends the graph, and has Python run the whole of this call."""
    from einsmith.pytorch import compiling

    return compiling.outside_graph(function, arguments, named)
