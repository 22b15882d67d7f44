"""What the kernels that we put in PyTorch's dispatcher share.

Every call of an operator comes there, from modules and from TorchScript alike, after autograd,
autocast and `torch.func` have done their part. PyTorch runs the first call of a kind, which shows
that it is valid and how its results lie in memory.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from einsmith.integrations.switch.ledger import Kind, Verdict, count, kind_of
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state

FLOATS = (torch.float32, torch.float64)

# Another thread may be waiting for Python's lock inside a kernel as that is withdrawn.
_withdrawn: deque[Any] = deque(maxlen=128)

_waiting: list[Callable[[], None]] = []
_lock = threading.Lock()


class TorchKernel(NamedTuple):
    operator: str
    name: str  # The table of calls has this name.
    run: Callable[..., Any]  # It takes PyTorch's own kernel, and then the arguments.
    has_cpu_kernel: bool = False  # If not, one that is there belongs to another library.


def register(kernels: Sequence[TorchKernel], undo: ExitStack) -> None:
    if not hasattr(torch.library, "get_kernel"):  # It came with PyTorch 2.9.
        return
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_state().withdraw, library)
    for kernel in kernels:
        operator = f"aten::{kernel.operator}"
        if torch_state().has_own_kernel(operator, "CPU") == kernel.has_cpu_kernel:
            run = partial(_outside_graph, kernel, torch.library.get_kernel(operator, "CPU"))
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of any override.
                library.impl(kernel.operator, run, "CPU", with_keyset=True)
            _withdrawn.append(torch.library.get_kernel(operator, "CPU"))


def once_training(hook: Callable[[ExitStack], None], undo: ExitStack) -> None:
    """Runs a hook at the first gradient of a convolution, so that other programs never feel it."""
    _waiting.append(partial(hook, undo.enter_context(ExitStack())))
    undo.callback(_stop_waiting)


def _stop_waiting() -> None:
    with _lock:
        _waiting.clear()


def note_training() -> None:
    if _waiting:
        with _lock:
            while _waiting:
                _waiting.pop()()


def _outside_graph(kernel: TorchKernel, own: Any, keys: Any, *arguments: Any) -> Any:
    host = partial(own.call_boxed, keys)
    if torch_state().is_jit_tracing():  # It records what PyTorch's own kernel calls.
        count(kernel.name, Verdict.WATCHED)
        return host(*arguments)
    if torch.compiler.is_dynamo_compiling():
        from einsmith.pytorch import untraced

        return untraced(kernel.run, host, *arguments)
    return kernel.run(host, *arguments)


def is_dense_on_cpu(x: Any) -> bool:
    return bool(x.is_cpu and x.layout is torch.strided and not x.is_nested)


def traits_of_call(tensors: Sequence[Any], settings: Sequence[Any]) -> tuple[Hashable, ...]:
    """Returns nothing if some tensor is of a subclass."""
    traits: list[Hashable] = [repr(settings)]
    for x in tensors:
        if type(x) in PLAIN_TYPES:
            traits += (x.shape, x.stride(), x.dtype)
        elif x is None:
            traits.append(None)
        else:
            return ()
    return tuple(traits)


def kind_of_call(which: str, tensors: Sequence[Any], settings: Sequence[Any]) -> Kind | None:
    return kind_of((which, traits)) if (traits := traits_of_call(tensors, settings)) else None


def runner(name: str, kind: Kind | None) -> Any:
    """Counts the call, and returns what runs it if it is taken."""
    if kind is None:
        return count(name, Verdict.TYPES)
    if kind.has_earned_plan():
        kind.verdict = Verdict.TAKEN
    if kind.verdict is Verdict.TAKEN and torch_state().is_in_forward_mode():
        return count(name, Verdict.WATCHED)
    count(name, kind.verdict)
    return kind.run if kind.verdict is Verdict.TAKEN else None
