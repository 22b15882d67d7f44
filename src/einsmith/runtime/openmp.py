"""Lends PyTorch's or PySCF's OpenMP threads to the pool.

They spin after each of that library's calls, on the very cores that our own helpers would need.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

from einsmith.runtime import affinity

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_FORKED_WITHOUT_EXEC = 0x40  # This is Linux's PF_FORKNOEXEC.
_BIND_TO_PRIMARY = 2  # It is OpenMP's `omp_proc_bind_primary`.

team = (ctypes.c_void_p * len(_ENTRY_POINTS))()  # This is `team` in pool.h.


@cache
def borrow_from_pytorch() -> None:
    with suppress(AttributeError):
        borrow_from(sys.modules["torch._C"].__file__)


@cache
def borrow_from(path: str) -> None:
    """Takes the runtime that a loaded library uses, unless one has been borrowed already.

    GNU's runtime waits for ever in the child of a fork, so that keeps to our own threads.
    """
    if team[0]:
        return
    with suppress(OSError, AttributeError), open("/proc/self/stat", "rb") as status:
        flags = int(status.read().rpartition(b")")[2].split()[6])
        library = ctypes.CDLL(path)
        functions = [getattr(library, name) for name in _ENTRY_POINTS]
        if not flags & _FORKED_WITHOUT_EXEC and not _is_crowded(library):
            team[:] = [ctypes.cast(function, ctypes.c_void_p) for function in functions]


def _is_crowded(runtime: ctypes.CDLL) -> bool:
    """A runtime that loaded after another had bound the main thread has only that one's place."""
    if not affinity.is_binding_asked():
        return False
    places = affinity.places_of(runtime)
    if runtime.omp_get_proc_bind() == _BIND_TO_PRIMARY:
        places = places[:1]
    return bool(places) and frozenset().union(*places) < affinity.usable_cores()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: ctypes.memset(team, 0, ctypes.sizeof(team)))
