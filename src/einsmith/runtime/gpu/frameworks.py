"""What a call needs from the library that owns its arrays: PyTorch or CuPy."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import gcd
from typing import Any, Protocol

import numpy as np

from einsmith.ir.dtypes import BFLOAT16, DType, as_dtype, name_of
from einsmith.ir.layouts import Layout
from einsmith.runtime import arrays
from einsmith.runtime.operands import Operand
from einsmith.runtime.torch_state import torch_state
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.types import has_type

# Shape, strides, dtype, GPU, conjugated, negated, wants a gradient: in the library's own terms.
ArrayTraits = tuple[Any, ...]


class GpuMemory(Protocol):
    """All that running a plan needs."""

    def address(self, array: Any) -> int: ...

    def stream(self, device: int) -> int: ...

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]: ...


class Framework(GpuMemory, Protocol):
    name: str

    def traits(self, array: Any) -> ArrayTraits:
        """All that a plan depends on, got quickly."""

    def describe(self, array: Any, name: str) -> Operand: ...

    def convert(self, array: Any, dtype: DType) -> Any: ...

    def add(self, first: Any, second: Any) -> Any: ...

    def assign(self, out: Any, values: Any) -> None: ...

    def view(self, array: Any, layout: Layout) -> Any: ...


class Torch:
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch, self._state = torch, torch_state()
        self.address = torch.Tensor.data_ptr
        self.stream = self._state.stream_getter()

    def traits(self, array: Any) -> ArrayTraits:
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.get_device(),
            array.is_conj(),
            array.is_neg(),
            array.requires_grad and self._torch.is_grad_enabled(),
            self._state.is_in_forward_mode() and object(),  # matches no earlier call
        )

    def describe(self, array: Any, name: str) -> Operand:
        arrays.refuse_gradient(array, name)
        try:
            dtype = as_dtype(array.dtype)
        except TypeError:
            raise TypeError(f"{name} has dtype {array.dtype}, which has no kernel") from None
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Operand(Layout(tuple(array.shape), strides, dtype), array.is_conj(), array.is_neg())

    def allocator(self, layout: Layout, device: int) -> Callable[[], Any]:
        torch, where = self._torch, self._torch.device("cuda", device)
        dtype = getattr(torch, name_of(layout.dtype))
        return partial(torch.empty_strided, layout.shape, _steps(layout), dtype=dtype, device=where)

    def convert(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(self._torch, name_of(dtype)))

    def add(self, first: Any, second: Any) -> Any:
        return first + second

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

    def traits(self, array: Any) -> ArrayTraits:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def describe(self, array: Any, name: str) -> Operand:
        return Operand(Layout(array.shape, array.strides, as_dtype(array.dtype)))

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

    def add(self, first: Any, second: Any) -> Any:
        with first.device:
            return first + second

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


_frameworks: dict[type, Framework] = {}  # of the types that have passed `check_arrays`


def traits_of(
    every: Sequence[Any], named: Callable[[], Mapping[str, Any]]
) -> tuple[list[Any], list[int]]:
    """All about the arrays that a plan depends on, and their addresses."""
    traits: list[Any] = []
    addresses = []
    try:
        for array in every:
            framework = _frameworks[type(array)]
            addresses.append(address := framework.address(array))
            traits += framework.traits(array), address % VECTOR_BYTES if address else None
    except (KeyError, RuntimeError):
        check_arrays(named())
        return traits_of(every, named)
    return traits, addresses


def check_arrays(named: Mapping[str, Any]) -> tuple[Framework, int]:
    """The one library and the one GPU that all the arrays belong to."""
    first = next(name for name, array in named.items() if arrays.is_on_gpu(array))
    framework, place = framework_of(named[first]), arrays.place_of(named[first])
    for name, array in named.items():
        if not arrays.is_on_gpu(array) and hasattr(array, "__cuda_array_interface__"):
            arrays.adopt(array, name)  # refuses it
        if (own := arrays.place_of(array)) != place:
            raise TypeError(
                f"{name} is on {own}, but {first} is on {place}; move them to one device"
            )
        if (other := framework_of(array)) is not framework:
            raise TypeError(f"{name} belongs to {other.name}, but {first} to {framework.name}")
        try:
            shape, address = framework.traits(array)[0], framework.address(array)
        except RuntimeError as error:
            raise TypeError(f"{name} cannot be read in place: {error}") from None
        if not address and 0 not in shape:
            raise TypeError(f"{name} cannot be read in place: it has no memory of its own")
        _frameworks[type(array)] = framework
    return framework, int(place.partition(":")[2])


def describe(framework: Framework, name: str, array: Any, address: int) -> Operand:
    described = framework.describe(array, name)
    shape, strides, dtype = described.layout
    if not has_type(dtype):
        raise TypeError(f"{name} has dtype {name_of(dtype)}, which has no kernel")
    moving = [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    if gcd(address, *moving) % dtype.itemsize:
        raise ValueError(f"{name} is not aligned to its elements, as a GPU needs")
    return described
