"""Plans that are ready to run, kept so that a repeated call costs one look-up."""

import os
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from einsmith.runtime import recording

MAX_BYTES = 128 << 20
# An entry's Python objects take about this much. A call has three: its checks, plan and executor.
ENTRY_BYTES = 3 << 10
SHORTCUT_BYTES = 1 << 10

entries: dict[Hashable, Any] = {}
# These are the bare calls of some entries. No profile would see them.
shortcuts: dict[Hashable, Any] = {}

_oldest_first: deque[tuple[Hashable, int]] = deque()
_total_bytes = 0
# The plans for one other number of threads, by that number: the entries, and their ages and sizes.
_set_aside: dict[int, tuple[dict[Hashable, Any], list[tuple[Hashable, int]]]] = {}


def remember(key: Hashable, value: Any, table_bytes: int) -> None:
    entries[key] = value
    _count(key, ENTRY_BYTES + table_bytes)
    recording.planning_ends()


def _count(key: Hashable, size: int) -> None:
    global _total_bytes
    _oldest_first.append((key, size))
    _total_bytes += size
    if _total_bytes <= MAX_BYTES:
        return
    with suppress(IndexError):  # Another thread may be clearing the cache.
        while _total_bytes > MAX_BYTES and len(_oldest_first) > 2:
            oldest, size = _oldest_first.popleft()
            entries.pop(oldest, None)
            shortcuts.pop(oldest, None)
            _total_bytes -= size


def offer_shortcut(key: Hashable, call: Any) -> None:
    """Adds a shortcut for the entry that has this key."""
    shortcuts[key] = call
    if recording.listeners or key not in entries:  # Another thread came between.
        shortcuts.pop(key, None)


def remember_shortcut(key: Hashable, call: Any) -> None:
    """Adds a shortcut for a call that has no entry, since it needs no plan."""
    _count(key, SHORTCUT_BYTES)
    shortcuts[key] = call
    if recording.listeners:  # Another thread came between.
        shortcuts.pop(key, None)


def clear() -> None:
    global _total_bytes
    entries.clear()
    shortcuts.clear()
    _oldest_first.clear()
    _set_aside.clear()
    _total_bytes = 0


def switch_threads(old: int, new: int) -> None:
    """Sets the plans aside, since a limit on threads may be set and lifted in a loop."""
    global _total_bytes
    leaving = entries.copy(), list(_oldest_first.copy())
    returning, ages = _set_aside.get(new, ({}, []))
    clear()
    _set_aside[old] = leaving
    entries.update(returning)
    _oldest_first.extend(ages)
    _total_bytes = sum(size for _, size in ages)


if hasattr(os, "register_at_fork"):
    # A child is often pinned to fewer cores, and plans hold a number of threads.
    os.register_at_fork(after_in_child=clear)
