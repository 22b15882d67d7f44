"""The little of CuPy that einsmith and its tests use, on host memory."""

import mmap
from contextlib import AbstractContextManager
from types import SimpleNamespace

import numpy as np

_devices, _streams = [0], [SimpleNamespace(ptr=0)]
allocated_bytes = []


class Device(AbstractContextManager):
    def __init__(self, device):
        self.id = device

    def __enter__(self):
        _devices.append(self.id)

    def __exit__(self, *error):
        _devices.pop()


class Stream(AbstractContextManager):
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *error):
        _streams.pop()


class MemoryPointer:
    def __init__(self, memory, offset, device_id):
        self.memory, self.offset, self.device_id = memory, offset, device_id
        self.ptr = memory.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.memory, self.offset + offset, self.device_id)


class ndarray:
    def __init__(self, shape, dtype, memptr, strides=None):
        self._host = np.ndarray(shape, dtype, memptr.memory, memptr.offset, strides)
        self.shape, self.strides, self.dtype = (
            self._host.shape,
            self._host.strides,
            self._host.dtype,
        )
        self.data, self.device = memptr, Device(memptr.device_id)

    def get(self):
        return self._host.copy()

    def transpose(self, axes):
        view = self._host.transpose(axes)
        return as_strided(self, view.shape, view.strides)

    def astype(self, dtype, copy=True):
        return asarray(self._host.astype(dtype))

    def __getitem__(self, key):
        """A copy on the host serves for the least and the greatest of a part."""
        return self._host[key].copy()

    def __add__(self, other):
        return asarray(self._host + other._host)


def empty(shape, dtype):
    """Full of NaNs, and of the exact size, so that AddressSanitizer guards its ends."""
    allocated_bytes.append(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    memory = np.full(allocated_bytes[-1], 255, np.uint8)
    return ndarray(shape, dtype, MemoryPointer(memory, 0, _devices[-1]))


def alloc(size):
    return MemoryPointer(np.frombuffer(mmap.mmap(-1, size), np.uint8), 0, _devices[-1])


def asarray(values):
    array = empty(np.shape(values), values.dtype)
    array._host[...] = values
    return array


def copyto(out, values, casting):
    np.copyto(out._host, getattr(values, "_host", values), casting)


def as_strided(array, shape, strides):
    return ndarray(shape, array.dtype, array.data, strides)


cuda = SimpleNamespace(
    alloc=alloc, Device=Device, Stream=Stream, get_current_stream=lambda device: _streams[-1]
)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided))
