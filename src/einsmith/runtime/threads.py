"""How many threads a call may use."""

import operator
import os

from einsmith.runtime import affinity, cgroups, plan_cache

MAX_THREADS = 256  # It is as in pool.h.

_chosen: int | None = None
_limit = MAX_THREADS  # threadpoolctl sets this.
_host_limit = MAX_THREADS  # This is of the library whose call `accelerate` took last.


def set_num_threads(count: int | None) -> None:
    """Sets the most threads that one call may use. `None` restores the default."""
    global _chosen, _limit
    if count is not None:
        count = operator.index(count)
        if count < 1:
            raise ValueError(f"the number of threads must be at least 1, not {count}")
    _chosen, _limit = count, MAX_THREADS
    plan_cache.clear()


def limit_threads(count: int) -> None:
    """Sets threadpoolctl's limit, which it lifts by setting the old number again."""
    global _limit
    unlimited = min(_chosen or _from_environment(), MAX_THREADS)
    before = get_num_threads()
    _limit = count if 0 < count < unlimited else MAX_THREADS
    _switch_from(before)


def follow_host(count: int = MAX_THREADS) -> None:
    """Keeps to the threads that another library may use. With no count it lifts that limit."""
    global _host_limit
    if _host_limit != count:
        before = get_num_threads()
        _host_limit = count
        _switch_from(before)


def _switch_from(before: int) -> None:
    if (after := get_num_threads()) != before:
        plan_cache.switch_threads(before, after)


def get_num_threads() -> int:
    """Returns the most threads that one call may use.

    That is the number given to `set_num_threads`, else `EINSMITH_NUM_THREADS`, else the cores that
    this process may run on, or its CPU quota or `OMP_NUM_THREADS` if that is fewer. A limit set
    through threadpoolctl lowers it, and so does that of a library whose calls `accelerate` takes.
    """
    return min(_chosen or _from_environment(), _limit, _host_limit)


def _from_environment() -> int:
    if own := os.environ.get("EINSMITH_NUM_THREADS", "").strip():
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(f"EINSMITH_NUM_THREADS must be a positive integer, not {own!r}")
        return int(own)
    cores, quota = len(affinity.usable_cores()), cgroups.limits().cores
    # OpenMP lists a count for each level of nesting. A bad value is OpenMP's to complain of.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(outermost) if outermost.isdecimal() else 0
    return min(cores, quota or cores, limit or cores)
