"""Host arrays on the GPU and back, with their strides, offsets and gaps."""

import importlib

import ml_dtypes  # noqa: F401
import numpy as np
from numpy.lib.array_utils import byte_bounds
from support import small_integers


def cupy():
    """The real one or the emulator's, which is there only once a test has started."""
    return importlib.import_module("cupy")


def buffer_of(array):
    """The bytes of the array that owns this one's memory."""
    while array.base is not None:
        array = array.base
    return array.reshape(-1, order="A").view(np.uint8)


def upload(array, memory=None):
    """A GPU array like `array`; `memory` is its uploaded buffer, if that is shared.

    Otherwise its memory ends with its last element, where a sanitizer guards it.
    """
    buffer = buffer_of(array)
    offset = array.ctypes.data - buffer.ctypes.data if array.size else 0
    if memory is None:
        end = byte_bounds(array)[1] - buffer.ctypes.data if array.size else None
        memory = cupy().asarray(buffer[:end])
    return cupy().ndarray(array.shape, array.dtype, memory.data + offset, array.strides)


def values(rng, shape, dtype):
    """Small enough that sums are exact before they are rounded to `dtype`."""
    return small_integers(rng, shape, "float32" if dtype == "bfloat16" else dtype).astype(dtype)


def in_longer_rows(rng, array, gap=99):
    """The same values in padded rows, which start on 8 elements or just past that."""
    if not array.ndim:
        return array
    before, length = int(rng.choice([0, 0, 0, 1, 2])), array.shape[-1]
    rows = np.full((*array.shape[:-1], (before + length + 7) // 8 * 8), gap).astype(array.dtype)
    rows[..., before : before + length] = array
    return rows[..., before : before + length]
