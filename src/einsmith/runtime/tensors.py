"""The memory of PyTorch's CPU tensors, reached by address.

`Tensor.numpy` and `torch.from_numpy` both leave a storage that can never be resized, which breaks
`resize_` and sharded training. So operands are read at `data_ptr`, and PyTorch allocates results.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from numpy import ndarray

from einsmith.ir.dtypes import Array, DType, as_dtype, name_of
from einsmith.ir.layouts import Layout
from einsmith.runtime.torch_state import PLAIN_TYPES, torch_state

_HUGE_PAGES_FROM_BYTES = 4 << 20  # NumPy has the same limit.


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """A buffer that starts at a tensor's first element, and keeps that tensor alive."""

    __slots__ = ("tensor",)


_memory_at = _Memory.from_address

# For views that do not outlive their call. It starts at address 1, since NumPy takes 0 for none.
ALL_MEMORY = _memory_at(1)


def address_of(tensor: Any) -> int:
    """Returns 0 for a tensor that is empty, sparse, wrapped by a transform, or freed."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        return 0
    return address


def view_of(tensor: Any) -> Array:
    """Returns the stored values, with no lazy conjugation or negation applied.

    It raises a TypeError or a RuntimeError if the tensor has no such memory.
    """
    shape, strides, dtype = layout_of(tensor.shape, tensor.stride(), tensor.dtype)
    memory = _memory_at(address := tensor.data_ptr())
    if not address and 0 not in shape:
        raise TypeError("it has no memory of its own")
    memory.tensor = tensor
    return ndarray(shape, dtype, memory, 0, strides)


@lru_cache(maxsize=1024)
def layout_of(shape: Any, steps: tuple[int, ...], kind: Any) -> Layout:
    dtype = as_dtype(kind)
    return Layout(tuple(shape), tuple([step * dtype.itemsize for step in steps]), dtype)


def traits_of(given: Iterable[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
    """Returns what a plan depends on and the addresses, if all are plain CPU tensors.

    A plain tensor's values are simply in its memory, and it wants no derivative.
    """
    traits: tuple[Any, ...] = ()
    addresses = []
    try:
        for x in given:
            if type(x) not in PLAIN_TYPES or not x.is_cpu or x.is_neg():
                return None
            if x.requires_grad and torch_state().torch.is_grad_enabled():
                return None
            if (dtype := x.dtype).is_complex and x.is_conj():
                return None
            addresses.append(x.data_ptr())
            traits += (x.shape, x.stride(), dtype)
    except RuntimeError:  # The checked route names the cause.
        return None
    if not addresses or 0 in addresses or torch_state().is_in_forward_mode():
        return None
    return traits, addresses


@cache
def torch_dtype(dtype: DType) -> Any:
    try:
        return getattr(torch_state().torch, name_of(dtype))
    except AttributeError:
        raise TypeError(f"no tensor can hold a result of dtype {name_of(dtype)}") from None


@lru_cache(maxsize=1024)
def allocator(layout: Layout) -> Callable[[], tuple[Any, int]]:
    """Returns a function that gives a new tensor and its address, whatever the default device."""
    torch = torch_state().torch
    empty, dtype, cpu = torch.empty_strided, torch_dtype(layout.dtype), torch.device("cpu")
    shape, size = layout.shape, layout.bytes
    steps = tuple([stride // layout.dtype.itemsize for stride in layout.strides])
    # PyTorch does not ask for huge pages, and the faults of small ones outlast many a kernel.
    wants_huge_pages = size >= _HUGE_PAGES_FROM_BYTES and hasattr(mmap, "MADV_HUGEPAGE")

    def allocate() -> tuple[Any, int]:
        tensor = empty(shape, steps, dtype=dtype, device=cpu)
        if not (address := address_of(tensor)) and size:
            raise TypeError("this call is no operator, so PyTorch cannot transform or fake it")
        if wants_huge_pages:
            skipped = -address % mmap.PAGESIZE
            _madvise()(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
        return tensor, address

    return allocate


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
