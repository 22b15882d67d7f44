"""Has glibc keep freed memory, so that the next call need not fault its pages in again."""

import ctypes

_LARGEST_BLOCK_BYTES = 31 << 20  # glibc's thresholds do not follow a block of 32 MiB.


def raise_thresholds(size: int = _LARGEST_BLOCK_BYTES) -> None:
    """Frees one untouched block, since glibc keeps up to twice the largest that it has seen.

    The user's own settings of glibc stand.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(min(size, _LARGEST_BLOCK_BYTES)))))
