"""Gives each thread whole tasks, where a task is too short for threads to share it well."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from einsmith.runtime.affinity import unbind_this_thread
from einsmith.runtime.threads import follow_host, get_num_threads


@contextmanager
def workers(lib: Any) -> Iterator[ThreadPoolExecutor]:
    """Inside the block, kernels are planned for one thread, and so are PySCF's in the workers."""

    def start() -> None:
        unbind_this_thread()
        if lib.num_threads() > 1:
            lib.num_threads(1)  # This holds for the calling thread alone.

    threads = get_num_threads()
    follow_host(1)
    try:
        with ThreadPoolExecutor(threads, initializer=start) as pool:
            yield pool
    finally:
        follow_host(threads)
