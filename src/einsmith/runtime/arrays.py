"""The caller's arrays, seen as NumPy arrays without a copy, and results of the caller's kind.

PyTorch is touched only when a tensor arrives, by which time the caller has imported it.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, Array, as_dtype, is_numeric
from einsmith.runtime import dlpack, openmp, tensors
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state


class HostArray(NamedTuple):
    """Its values are those of `array`, conjugated and negated as the flags say."""

    array: Array
    conjugate: bool = False
    negative: bool = False


def is_tensor(given: Any) -> bool:
    if type(given) in PLAIN_TYPES:
        return True
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def holds_tensors(given: Any) -> bool:
    """Whether it is a list or a tuple with a tensor among its items."""
    if not isinstance(given, list | tuple) or "torch" not in sys.modules:
        return False
    kind = getattr(sys.modules["torch"], "Tensor", ())
    return any(issubclass(own, kind) for own in set(map(type, given)))


def is_on_gpu(given: Any) -> bool:
    """Whether it is a CUDA tensor or a CuPy array."""
    if given is None or type(given) is np.ndarray:
        return False
    if type(given) in PLAIN_TYPES or is_tensor(given):
        return bool(given.is_cuda)
    return isinstance(given, getattr(sys.modules.get("cupy"), "ndarray", ()))


def place_of(given: Any) -> str:
    """Returns the array's device, as PyTorch would name it."""
    if is_tensor(given):
        return str(given.device)
    return f"cuda:{given.device.id}" if is_on_gpu(given) else "cpu"


def resolved(given: Any) -> Any:
    """Returns the array itself, or a copy if it is lazily conjugated, negated or byte-swapped."""
    if is_tensor(given):
        return given.resolve_conj().resolve_neg() if given.is_conj() or given.is_neg() else given
    if isinstance(given, np.ndarray) and not given.dtype.isnative:
        return given.astype(given.dtype.newbyteorder("="))
    return given


class NeedsAdapter(Exception):
    """The functions that can be PyTorch's operators catch this, so that other calls pay nothing."""


class NeedsGradient(NeedsAdapter, ValueError):
    pass


class HasNoValues(NeedsAdapter, TypeError):
    """The tensor is on the meta device, or its class handles each operator itself."""


def refuse_gradient(tensor: Any, name: str) -> None:
    state = torch_state()
    torch = state.torch
    if state.is_in_forward_mode() and torch.autograd.forward_ad.unpack_dual(tensor)[1] is not None:
        raise NeedsGradient(f"{name} has a tangent, which this call cannot carry forward")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NeedsGradient(
            f"{name} requires a gradient, which this call cannot record: "
            "detach it, or call under torch.no_grad()"
        )


def refuse_proxy(given: Any, name: str) -> None:
    if isinstance(given, getattr(sys.modules.get("torch.fx"), "Proxy", ())):
        raise TypeError(
            f"{name} is a torch.fx proxy, which has no shape or values: use torch.export, "
            "or call einsmith from a function that is marked with torch.fx.wrap"
        ) from None


def adopt(given: Any, name: str) -> HostArray:
    if is_tensor(given):
        return _adopt_tensor(given, name)
    if isinstance(getattr(given, "__cuda_array_interface__", None), dict):
        raise TypeError(f"{name} is on a GPU, where einsmith takes PyTorch and CuPy arrays only")
    if holds_tensors(given):  # NumPy would call `Tensor.numpy` on each.
        given = [adopt(resolved(x), name).array for x in given]
    try:
        array = dlpack.read(given, name) if dlpack.is_offered(given) else np.asarray(given)
    except ValueError as error:
        refuse_proxy(given, name)
        raise ValueError(f"{name} is not an array: {error}") from None
    if not is_numeric(array.dtype):
        if as_dtype(array.dtype) != BFLOAT16:
            raise TypeError(f"{name} has dtype {array.dtype}, which is not numeric")
        array = array.view(BFLOAT16)
    return HostArray(array)


def _adopt_tensor(tensor: Any, name: str) -> HostArray:
    state = torch_state()
    if tensor.requires_grad or state.is_in_forward_mode():
        refuse_gradient(tensor, name)
    if not tensor.is_cpu:
        kind = HasNoValues if tensor.is_meta else TypeError
        raise kind(f"{name} is on {tensor.device}, and einsmith runs on CPUs and CUDA GPUs")
    own = type(tensor)
    if (
        own not in PLAIN_TYPES
        and own.__torch_dispatch__ is not state.torch.Tensor.__torch_dispatch__
    ):
        raise HasNoValues(
            f"{name} is a tensor that cannot be read in place: "
            f"its class, {own.__name__}, handles each operator itself"
        )
    openmp.borrow_from_pytorch()
    try:
        return HostArray(tensors.view_of(tensor), tensor.is_conj(), tensor.is_neg())
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor that cannot be read in place: {error}") from None


def shape_of(given: Any, position: int) -> tuple[int, ...]:
    """Reads nothing of an operand that knows its shape, such as an HDF5 dataset."""
    shape = getattr(given, "shape", None)
    try:
        return tuple(adopt(given, f"operand {position}").array.shape if shape is None else shape)
    except ValueError:
        refuse_proxy(given, f"operand {position}")
        raise


def check_writable(given: Any, name: str) -> None:
    """Refuses the kinds that never are. Whether one array is read-only shows once it is adopted."""
    if isinstance(given, np.ndarray):
        return
    if dlpack.is_jax_array(given):
        raise TypeError(f"{name} would be written to, but JAX's arrays are immutable")
    if not (is_tensor(given) or is_on_gpu(given) or dlpack.is_readable(given)):
        raise TypeError(f"{name} must be an array, to be written to, not {type(given).__name__}")


def mark_written(out: Any) -> None:
    """Lets autograd notice if it saved this tensor for a backward pass."""
    if is_tensor(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)


def model_of(inputs: Sequence[Any]) -> Any:
    """Returns the input whose kind a result takes: a tensor, else any foreign array, or None."""
    model = None
    for given in inputs:
        if type(given) is not np.ndarray:
            if is_tensor(given):
                return given
            if model is None and dlpack.library_of(given):
                model = given
    return model


def like(model: Any, result: Array) -> Any:
    """Returns the result as an array of the model's library, which is not PyTorch.

    With no model it is a NumPy array, or a scalar for rank 0.
    """
    if model is not None:
        return dlpack.hand_over(result, model)
    if result.dtype == BFLOAT16:
        try:
            result = result.view("bfloat16")
        except TypeError:
            raise TypeError("NumPy can hold bfloat16 only once ml_dtypes is imported") from None
    return result if result.ndim else result[()]
