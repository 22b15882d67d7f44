"""How many threads a call may use."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from einsmith.runtime import plan_cache

MAX_THREADS = 256  # as in pool.c

_chosen: int | None = None
_is_alone = ContextVar("is_alone", default=False)


def set_num_threads(count: int | None) -> None:
    """Sets the most threads that one call may use. `None` restores the default."""
    global _chosen
    if count is not None:
        count = operator.index(count)
        if count < 1:
            raise ValueError(f"the number of threads must be at least 1, not {count}")
    _chosen = count
    plan_cache.clear()


def get_num_threads() -> int:
    """The most threads that one call may use.

    That is the number given to `set_num_threads`, else `EINSMITH_NUM_THREADS`, else the cores that
    this process may run on, or `OMP_NUM_THREADS` if that is fewer.
    """
    return 1 if _is_alone.get() else min(_chosen or _from_environment(), MAX_THREADS)


@contextmanager
def planning_for_one_thread() -> Iterator[None]:
    """Other threads are not affected. What is planned here needs a cache key of its own."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def _from_environment() -> int:
    if own := os.environ.get("EINSMITH_NUM_THREADS", "").strip():
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(f"EINSMITH_NUM_THREADS must be a positive integer, not {own!r}")
        return int(own)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # OpenMP lists a count for each level of nesting. A bad value is OpenMP's to complain of.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(outermost) if outermost.isdecimal() else 0
    return min(cores or 1, limit or MAX_THREADS)
