"""The limits that a container or a batch system sets through Linux's control groups.

The files are those of the kernel's guides, `cgroup-v2.rst` and `cgroup-v1/`.
"""

import re
from collections.abc import Iterator
from functools import cache
from os import fsdecode
from pathlib import Path
from typing import NamedTuple

from einsmith.integers import ceil_div

_PROCESS = Path("/proc/self")


class GroupLimits(NamedTuple):
    cores: int | None  # This is the CPU quota, rounded up.
    memory_bytes: int | None


@cache
def limits() -> GroupLimits:
    """Returns the tightest limits of this process's group, and of any group above it."""
    memberships, mounts = _lines(_PROCESS / "cgroup"), _lines(_PROCESS / "mountinfo")
    cores = [x for group in _groups("cpu", memberships, mounts) for x in _cores(group)]
    memory = [x for group in _groups("memory", memberships, mounts) for x in _memory(group)]
    return GroupLimits(min(cores, default=None), min(memory, default=None))


def _cores(group: Path) -> list[int]:
    words = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
    numbers = _positive(words)  # Without a quota, the first word is "max" or -1.
    return [ceil_div(*numbers)] if len(numbers) == 2 else []


def _memory(group: Path) -> list[int]:
    """Version 1 also tells the limit of the groups above, which a container cannot see."""
    words = _words(group, "memory.max", "memory.limit_in_bytes")
    for line in _lines(group / "memory.stat"):
        if line.startswith("hierarchical_memory_limit "):
            words += line.split()
    return _positive(words)


def _groups(controller: str, memberships: list[str], mounts: list[str]) -> Iterator[Path]:
    """Yields the folders of this process's group, and of those above it that are mounted."""
    paths: dict[str, Path] = {}  # The keys are controllers. Version 2 has one path, and names none.
    for membership in memberships:
        names, _, path = membership.partition(":")[2].partition(":")
        paths |= dict.fromkeys(names.split(","), Path(path))
    is_version_1 = controller in paths
    own = paths.get(controller if is_version_1 else "")
    kind = " - cgroup " if is_version_1 else " - cgroup2 "
    for mount in mounts:
        fields = mount.split(" ")
        if (
            not own
            or kind not in mount
            or (is_version_1 and controller not in fields[-1].split(","))
        ):
            continue
        root, folder = map(_unescaped, fields[3:5])
        # A path with ".." is that of a group outside the process's namespace.
        if own.is_relative_to(root) and ".." not in (below := own.relative_to(root)).parts:
            yield from (folder / path for path in (below, *below.parents))


def _unescaped(path: str) -> Path:
    """The list of mounts has spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _positive(words: list[str]) -> list[int]:
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _words(group: Path, *files: str) -> list[str]:
    return [word for file in files for line in _lines(group / file) for word in line.split()]


def _lines(file: Path) -> list[str]:
    try:
        return fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []
