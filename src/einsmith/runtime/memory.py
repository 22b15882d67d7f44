"""Whether a tensor fits in the process's memory."""

import os
from functools import cache

from einsmith.ir.dtypes import name_of
from einsmith.ir.layouts import Layout
from einsmith.runtime import cgroups
from einsmith.units import format_bytes


@cache
def _physical_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 1 << 62
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory() -> int:
    """Returns the machine's bytes, or fewer if a container or a batch system has set a limit."""
    return min(_physical_memory(), cgroups.limits().memory_bytes or _physical_memory())


def check_fits(layout: Layout, what: str) -> None:
    if layout.bytes > usable_memory():
        kind = name_of(layout.dtype)
        check_memory(layout.bytes, f"{what}, of shape {layout.shape} and type {kind},")


def check_memory(size: int, what: str) -> None:
    """Allocation alone may succeed, and the process be killed once the pages are touched."""
    if size > (room := usable_memory()):
        needed = f"{size >> 30:,} GiB" if size >> 40 else format_bytes(size)
        owner = "this machine has" if room == _physical_memory() else "this container or job has"
        raise MemoryError(f"{what} needs {needed}; {owner} {format_bytes(room)}")
