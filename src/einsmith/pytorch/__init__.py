"""The PyTorch adapter: autograd, `torch.func`, autocast and `torch.compile`, on any device.

A call becomes PyTorch's own views around two operators, whose derivatives and batched forms are
again those two, so that all of them run on our kernels. This file says when a call needs that,
and imports nothing of PyTorch's. The others are imported on first use, which registers them.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from importlib import import_module
from typing import Any

from einsmith.runtime.arrays import is_tensor


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, rather than Python running it."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


def is_intercepted(given: Collection[Any], out: Any = None) -> bool:
    """Whether PyTorch would record, transform, trace or autocast an operator on these arguments."""
    state = sys.modules.get("torch._C")
    if state is None or not (out is None or is_tensor(out)):
        return False
    if is_transforming(state) or (out is None and state._is_any_autocast_enabled()):
        return any(map(is_tensor, given))
    return bool(state.is_grad_enabled() and state._any_requires_grad(*given))


def is_transforming(state: Any) -> Any:
    """`state` is `torch._C`."""
    return (
        state._are_functorch_transforms_active()
        or state._len_torch_dispatch_stack()
        or state._is_tracing()
    )


def transforms_of(state: Any) -> set[str]:
    """Which of `torch.func`'s are at work: `Vmap`, `Grad`, `Jvp` or `Functionalize`."""
    return {x.key().name for x in state._functorch.get_interpreter_stack() or ()}


def refuse_tracing(given: Iterable[Any]) -> None:
    """For a call that is no operator: a trace would keep its result as a constant."""
    state = sys.modules.get("torch._C")
    if state is None or not is_transforming(state) or not any(map(is_tensor, given)):
        return
    if state._is_tracing() or state._get_dispatch_mode(state._TorchDispatchModeKey.PROXY):
        raise TypeError("a compiled kernel cannot be traced; einsum, contract and conv can")
    if "Functionalize" in transforms_of(state):  # whose tensors' memory does not hold their values
        raise TypeError("a compiled kernel cannot be functionalized; einsum, contract and conv can")


@cache
def adapter() -> Any:
    return import_module("einsmith.pytorch.operators")


def traced(name: str, *arguments: Any, **options: Any) -> Any:
    """Stands for the public function of that name, while `is_compiling`."""
    from einsmith.pytorch import compiling

    return compiling.call(name, *arguments, **options)


def untraced(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """While `is_compiling`: ends the graph, and has Python run the whole of this call."""
    from einsmith.pytorch import compiling

    return compiling.outside_graph(function, arguments, named)
