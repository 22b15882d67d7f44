"""Gives each thread whole tasks, where a task is too short for threads to share it well."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from einsmith.runtime.affinity import unbind_this_thread
from einsmith.runtime.threads import follow_host, get_num_threads


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor]:
    """Inside the block, kernels are planned for one thread."""
    threads = get_num_threads()
    follow_host(1)
    try:
        with ThreadPoolExecutor(threads, initializer=unbind_this_thread) as pool:
            yield pool
    finally:
        follow_host(threads)
