"""Host arrays on the GPU and back, with their strides, offsets and gaps."""

import importlib

import numpy as np
from support import small_integers


def cupy():
    return importlib.import_module("cupy")


def buffer_of(array):
    """The bytes of the array that owns this one's memory."""
    owner = array if array.base is None else array.base
    return owner.reshape(-1, order="A").view(np.uint8)


def upload(array, memory=None):
    """A GPU array like `array`; `memory` is its uploaded buffer, if that is shared."""
    memory = cupy().asarray(buffer_of(array)) if memory is None else memory
    offset = array.ctypes.data - buffer_of(array).ctypes.data
    return cupy().ndarray(
        array.shape, array.dtype, memory.data + offset * bool(array.size), array.strides
    )


def values(rng, shape, dtype):
    """Small enough that sums are exact before they are rounded to `dtype`."""
    return small_integers(rng, shape, "float32" if dtype == "bfloat16" else dtype).astype(dtype)


def in_a_larger_array(rng, array, gap=99):
    """The same values with padding around each axis, which keeps or breaks the alignment."""
    before, multiple = (0, 8) if rng.random() < 0.6 else (int(rng.integers(3)), 1)
    buffer = np.full([-(-(n + before) // multiple) * multiple for n in array.shape[-1:]], 0)
    shape = (*array.shape[:-1], *buffer.shape)
    view = np.full(shape, gap).astype(array.dtype)[
        (..., *(slice(before, before + n) for n in array.shape[-1:]))
    ]
    view[...] = array
    return view
