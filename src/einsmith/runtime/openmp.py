"""Lends PyTorch's OpenMP threads to the pool.

They spin after each of PyTorch's operators, on the very cores that our own helpers would need.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

team = (ctypes.c_void_p * len(_ENTRY_POINTS))()  # `team` in pool.c


@cache
def borrow_from_pytorch() -> None:
    """GNU's runtime waits for ever in the child of a fork, so that keeps to our own threads."""
    with suppress(OSError, AttributeError), open("/proc/self/stat", "rb") as status:
        flags = int(status.read().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = [getattr(library, name) for name in _ENTRY_POINTS]
        if not flags & _FORKED_WITHOUT_EXEC:
            team[:] = [ctypes.cast(function, ctypes.c_void_p) for function in functions]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: ctypes.memset(team, 0, ctypes.sizeof(team)))
