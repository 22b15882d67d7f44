"""What a call needs from the library that owns its arrays: PyTorch or CuPy."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, DType, as_dtype, name_of
from einsmith.runtime import arrays
from einsmith.runtime.plans import Layout

# Shape, strides, dtype, GPU, conjugated, negated, wants a gradient: in the library's own terms.
Traits = tuple[Any, ...]


class Described(NamedTuple):
    layout: Layout
    conjugate: bool = False
    negative: bool = False


class Framework(Protocol):
    name: str

    def traits(self, array: Any) -> Traits:
        """All that a plan depends on, got quickly."""

    def address(self, array: Any) -> int: ...

    def describe(self, array: Any, name: str) -> Described: ...

    def stream(self, device: int) -> int: ...

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]: ...

    def convert(self, array: Any, dtype: DType) -> Any: ...

    def assign(self, out: Any, values: Any) -> None: ...

    def view(self, array: Any, layout: Layout) -> Any: ...


class Torch:
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.address = torch.Tensor.data_ptr
        self.stream = torch._C._cuda_getCurrentRawStream  # current_stream() builds an object

    def traits(self, array: Any) -> Traits:
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.get_device(),
            array.is_conj(),
            array.is_neg(),
            array.requires_grad and self._torch.is_grad_enabled(),
        )

    def describe(self, array: Any, name: str) -> Described:
        arrays.refuse_gradient(array, name)
        try:
            dtype = as_dtype(array.dtype)
        except TypeError:
            raise TypeError(f"{name} has dtype {array.dtype}, which has no kernel") from None
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Described(
            Layout(tuple(array.shape), strides, dtype), array.is_conj(), array.is_neg()
        )

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]:
        torch, where = self._torch, self._torch.device("cuda", device)
        dtype = getattr(torch, name_of(layout.dtype))
        return partial(torch.empty_strided, layout.shape, _steps(layout), dtype=dtype, device=where)

    def convert(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(self._torch, name_of(dtype)))

    def assign(self, out: Any, values: Any) -> None:
        out.copy_(values)

    def view(self, array: Any, layout: Layout) -> Any:
        return array.as_strided(layout.shape, _steps(layout))


def _steps(layout: Layout) -> list[int]:
    return [stride // layout.dtype.itemsize for stride in layout.strides]


class CuPy:
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def traits(self, array: Any) -> Traits:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def describe(self, array: Any, name: str) -> Described:
        return Described(Layout(array.shape, array.strides, as_dtype(array.dtype)))

    def stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]:
        cupy, dtype = self._cupy, _numpy_type(layout.dtype)
        nesting = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
        shape, axes = [layout.shape[axis] for axis in nesting], np.argsort(nesting).tolist()
        is_nested_in_order = nesting == sorted(nesting)

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                array = cupy.empty(shape, dtype)
            return array if is_nested_in_order else array.transpose(axes)

        return allocate

    def convert(self, array: Any, dtype: DType) -> Any:
        with array.device:
            return array.astype(_numpy_type(dtype), copy=False)

    def assign(self, out: Any, values: Any) -> None:
        with out.device:
            self._cupy.copyto(out, values, casting="unsafe")

    def view(self, array: Any, layout: Layout) -> Any:
        return self._cupy.lib.stride_tricks.as_strided(array, layout.shape, layout.strides)


def _numpy_type(dtype: DType) -> DType:
    return np.dtype("bfloat16") if dtype == BFLOAT16 else dtype


@cache
def _framework(module: str) -> Framework:
    return (Torch if module == "torch" else CuPy)(sys.modules[module])


def framework_of(array: Any) -> Framework:
    """For an array that is on a GPU."""
    return _framework("torch" if arrays.is_tensor(array) else "cupy")
