"""The PyTorch adapter: autograd, `torch.func`, autocast and `torch.compile`, on any device.

A call becomes PyTorch's own views around two operators, whose derivatives and batched forms are
again those two, so that all of them run on our kernels. This file says when a call needs that,
and imports nothing of PyTorch's. The others are imported on first use, which registers them.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from einsmith.runtime.arrays import is_tensor


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, rather than Python running it."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


def is_intercepted(given: Iterable[Any], out: Any = None) -> bool:
    """Whether PyTorch would transform, trace or autocast an operator on these arguments."""
    state = sys.modules.get("torch._C")
    if state is None or not (
        state._are_functorch_transforms_active()
        or state._len_torch_dispatch_stack()
        or state._is_tracing()
        or (state._is_any_autocast_enabled() and out is None)
    ):
        return False
    return any(map(is_tensor, given)) and (out is None or is_tensor(out))


def traced(name: str, *arguments: Any, **options: Any) -> Any:
    """Stands for the public function of that name, while `is_compiling`."""
    from einsmith.pytorch import compiling

    return compiling.call(name, *arguments, **options)


def untraced(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """While `is_compiling`: ends the graph, and has Python run the whole of this call."""
    from einsmith.pytorch import compiling

    return compiling.outside_graph(function, arguments, named)
