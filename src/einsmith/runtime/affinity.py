"""The cores that our threads may run on.

Told to bind its threads, an OpenMP runtime pins the main thread to its first place, and every
thread started later inherits that. Its list of places still has all the cores that it was given,
and none that `taskset`, Slurm or MPI withheld, so our threads take those.
"""

import ctypes
import os
from contextlib import suppress
from functools import cache

Cores = frozenset[int]

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIMES = ("libgomp", "libomp", "libiomp")
_MASK_BYTES = 1024  # It is as in pool.h. Linux runs at most 8,192 processors.

helpers_mask = (ctypes.c_ubyte * _MASK_BYTES)()  # New helpers get it, or inherit if it is empty.


def usable_cores() -> Cores:
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    own = frozenset(os.sched_getaffinity(0))
    return _before_binding(own) if is_binding_asked() else own


def is_binding_asked() -> bool:
    return hasattr(os, "sched_setaffinity") and any(map(os.environ.get, _BINDING_VARIABLES))


def unbind_this_thread() -> None:
    """Lets a new thread of our own, and the programs that it runs, use all the usable cores."""
    if is_binding_asked():
        with suppress(OSError):  # The cores may have been taken from the process since.
            os.sched_setaffinity(0, usable_cores())


def update_helpers_mask() -> None:
    if is_binding_asked():
        bits = sum(1 << core for core in usable_cores())
        ctypes.memmove(helpers_mask, bits.to_bytes(_MASK_BYTES, "little"), _MASK_BYTES)


def places_of(runtime: ctypes.CDLL) -> list[Cores]:
    """Returns an OpenMP runtime's list of places. It is empty if the runtime binds nothing."""
    own, places = os.sched_getaffinity(0), []
    for place in range(runtime.omp_get_num_places() if runtime.omp_get_proc_bind() else 0):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        places.append(frozenset(cores))
    # LLVM's runtime binds a thread when it is first asked anything.
    if os.sched_getaffinity(0) != own:
        os.sched_setaffinity(0, own)
    return places


@cache
def _before_binding(own: Cores) -> Cores:
    """Any other set of cores than a first place was chosen by the program, and stands.

    Packages bring their own runtimes, and only the first to load saw all the cores.
    """
    cores = own
    for path in _loaded_runtimes():
        with suppress(OSError, AttributeError):
            places = places_of(ctypes.CDLL(path, os.RTLD_NOLOAD))
            if places[:1] == [own]:
                cores = cores.union(*places)
    return cores


def _loaded_runtimes() -> set[str]:
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        paths = {os.fsdecode(line.split(maxsplit=5)[-1].rstrip(b"\n")) for line in mappings}
        return {path for path in paths if os.path.basename(path).startswith(_RUNTIMES)}
    return set()
