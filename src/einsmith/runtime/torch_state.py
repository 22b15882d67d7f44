"""What PyTorch is doing around a call, and whether its version is one that we support.

Every use of PyTorch's private names is in this file. Each answers a question that has no public
answer, short of passing every call through the dispatcher, which costs more than a small call.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

OLDEST = "2.6"
DYNAMO = "torch._dynamo"  # Until this module is loaded, `torch.compile` cannot be tracing.

# `Tensor` and `Parameter`, once a tensor has arrived. A look-up here is the quickest test for one.
PLAIN_TYPES: set[type] = set()


class TorchState:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self._forward_ad = torch.autograd.forward_ad
        self._is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
        self._has_transforms = torch._C._are_functorch_transforms_active
        self._count_dispatch_modes = torch._C._len_torch_dispatch_stack
        self.is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
        self.has_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
        self.is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled

    def is_in_forward_mode(self) -> bool:
        return bool(self._forward_ad._current_level >= 0 and self._is_forward_mode_enabled())

    def forward_mode_enabled(self) -> Any:
        """Returns a context in which tangents are carried, even inside a derivative's rule."""
        return self._forward_ad._set_fwd_grad_enabled(True)

    def is_transforming(self) -> bool:
        """Whether `torch.func`, a dispatch mode or `torch.jit.trace` watches each operator."""
        return bool(self._has_transforms() or self._count_dispatch_modes() or self.is_jit_tracing())

    def may_have_saving_hooks(self) -> bool:
        """Whether hooks, such as a checkpoint's, see what is saved. An old PyTorch cannot say."""
        innermost = getattr(self.torch._C._autograd, "_top_saved_tensors_default_hooks", None)
        return innermost is None or innermost(True) is not None

    def transforms(self) -> set[str]:
        """Returns those of `torch.func` that are at work: Vmap, Grad, Jvp or Functionalize."""
        return {x.key().name for x in self.torch._C._functorch.get_interpreter_stack() or ()}

    def flop_formulas_in_use(self) -> list[dict[Any, Any]]:
        """Returns the table of each open `FlopCounterMode`, which is a copy made at its start."""
        modes = self.torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        tables = [getattr(getattr(x, "counter", None), "flop_registry", None) for x in modes]
        return [table for table in tables if table is not None]

    def has_own_kernel(self, operator: str, key: str) -> bool:
        """Whether an operator has a kernel for that dispatch key itself, and no composite one."""
        return bool(self.torch._C._dispatch_has_kernel_for_dispatch_key(operator, key))

    def own_convolution(self, *arguments: Any) -> Any:
        """Does what `aten::convolution` does on a CPU, sooner than a call of its kernel would."""
        return self.torch._convolution(*arguments, False, False, False, False)

    def withdraw(self, library: Any) -> None:
        """Takes back a `torch.library.Library`'s kernels now, and not when it is collected."""
        library._destroy()

    def stream_getter(self) -> Callable[[int], int]:
        """Returns what gives a GPU's current stream. The public function builds an object."""
        getter: Callable[[int], int] = self.torch._C._cuda_getCurrentRawStream
        return getter


def _release(version: str) -> list[int]:
    """Vendors' builds, such as 2.6.0a0, count as the release that they lead to."""
    return [int(part) for part in version.split(".")[:2]]


@cache
def torch_state() -> TorchState:
    """Call this only once a tensor has arrived, so that other calls work beside any PyTorch."""
    torch = sys.modules["torch"]
    if _release(torch.__version__) < _release(OLDEST):
        raise RuntimeError(
            f"einsmith needs PyTorch {OLDEST} or later to take tensors, "
            f"but this is {torch.__version__}: upgrade PyTorch, or pass NumPy arrays"
        )
    PLAIN_TYPES.update((torch.Tensor, torch.nn.Parameter))
    return TorchState(torch)
