"""Other libraries' arrays, such as JAX's, in and out through DLPack without a copy."""

import ctypes
import sys
from typing import Any

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, Array, name_of

# DLDeviceType, in dlpack.h.
_HOST_DEVICES = (1, 3, 11)  # These are the CPU's memory, and that pinned by CUDA or ROCm.
_DEVICE_NAMES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}
# DLDataType: a code, the bits and the lanes.
_UINT16, _BFLOAT16 = (1, 16, 1), (4, 16, 1)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """Offers an array with one element type relabelled, since NumPy's DLPack lacks bfloat16."""

    def __init__(self, array: Any, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        self._array, self._old, self._new = array, old, new
        self.is_retyped = False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        is_versioned = name == b"dltensor_versioned"
        tensor = _Tensor.from_address(address + is_versioned * _VersionedTensor.tensor.offset)
        self.is_retyped = (tensor.code, tensor.bits, tensor.lanes) == self._old
        if self.is_retyped:
            tensor.code, tensor.bits, tensor.lanes = self._new
        return capsule


def is_offered(given: Any) -> bool:
    return not isinstance(given, np.ndarray | np.generic) and hasattr(type(given), "__dlpack__")


def _device_type(given: Any) -> int | None:
    try:
        return int(given.__dlpack_device__()[0])
    # A sharded array raises one of these.
    except (AttributeError, BufferError, TypeError, ValueError):
        return None


def is_readable(given: Any) -> bool:
    """Whether it offers DLPack, and lies in one piece in the host's memory."""
    return is_offered(given) and _device_type(given) in _HOST_DEVICES


def is_jax_array(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("jax"), "Array", ()))


def refuse_tracer(given: Any, name: str) -> None:
    if isinstance(given, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{name} is a JAX tracer, which has no values to read: under jax.jit, jax.grad and "
            "jax.vmap, call einsum, contract or conv, or go through jax.pure_callback"
        )


def read(given: Any, name: str) -> Array:
    """Reads it in place if that can be done, and else as `numpy.asarray` does."""
    refuse_tracer(given, name)
    device = _device_type(given)
    if device in _HOST_DEVICES:
        offer = _Retyped(given, _BFLOAT16, _UINT16)
        try:
            array: Array = np.from_dlpack(offer)
            return array.view(BFLOAT16) if offer.is_retyped else array
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            problem = f"cannot be read through DLPack: {error}"
    elif device is None:
        problem = "does not say which device it is on"
    else:
        kind = _DEVICE_NAMES.get(device, f"DLPack type {device}")
        problem = f"is on a device ({kind}) that einsmith cannot read; move it to the CPU"
    try:
        array = np.asarray(given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} {problem} ({error})") from None
    if array.dtype == object and array.ndim == 0:
        raise TypeError(f"{name} {problem}")
    return array


def library_of(given: Any) -> Any:
    """Returns the namespace whose `from_dlpack` makes arrays of this kind, or None."""
    if not is_readable(given):
        return None
    if hasattr(given, "__array_namespace__"):
        library = given.__array_namespace__()
    else:
        library = sys.modules.get(type(given).__module__.partition(".")[0])
    return library if hasattr(library, "from_dlpack") else None


def hand_over(result: Array, model: Any) -> Any:
    """Returns `result`'s memory, as an array of the same library and device as `model`."""
    if result.dtype.kind == "O" or result.dtype.char in "gG":
        raise TypeError(f"DLPack cannot hold a result of dtype {name_of(result.dtype)}")
    if result.dtype.kind in "iufc" and is_jax_array(model):
        _check_jax_holds(result)
    offer: Any = result
    if result.dtype == BFLOAT16:
        offer = _Retyped(result.view(np.uint16), _UINT16, _BFLOAT16)
    array = library_of(model).from_dlpack(offer)
    if hasattr(model, "to_device") and array.device != model.device:
        return array.to_device(model.device)
    return array


def _check_jax_holds(result: Array) -> None:
    """Without x64, JAX narrows what it is given: integers would wrap, and floats overflow."""
    held = sys.modules["jax"].dtypes.canonicalize_dtype(result.dtype)
    if held == result.dtype:
        return
    with np.errstate(all="ignore"):
        narrowed = result.astype(held)
    is_lost = narrowed != result if held.kind in "iu" else np.isinf(narrowed) & np.isfinite(result)
    if is_lost.any():
        raise OverflowError(
            f"the result needs {result.dtype}, but without jax_enable_x64 JAX holds only {held}"
        )
