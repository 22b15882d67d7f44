"""Keeps freed memory in the process, for the next arrays to use.

glibc gives the top of its heap back to the system after every backward pass, or block of
integrals. Faulting those pages in again can take a quarter of the next step, or more.
"""

import ctypes
import os
import platform
from contextlib import ExitStack

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # These are mallopt's numbers.
# Left alone, glibc raises its thresholds towards these as large blocks are freed.
_USUAL_MMAP_BYTES, _USUAL_TRIM_BYTES = 32 << 20, 64 << 20
_MOST_KEPT_BYTES, _KEPT_SHARE = 1 << 30, 1 / 8


def keep_freed_memory(undo: ExitStack) -> None:
    """Keeps far more than `raise_thresholds` does, for a training step."""
    from einsmith.runtime.memory import usable_memory

    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") and name.endswith("_") for name in os.environ
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP_BYTES)
    libc.mallopt(_TRIM_THRESHOLD, min(_MOST_KEPT_BYTES, int(_KEPT_SHARE * usable_memory())))
    undo.callback(libc.malloc_trim, ctypes.c_size_t(0))
    undo.callback(libc.mallopt, _TRIM_THRESHOLD, _USUAL_TRIM_BYTES)
