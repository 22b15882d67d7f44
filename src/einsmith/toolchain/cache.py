"""Caches compiled kernels on disk. Whatever goes wrong with that costs only a rebuild.

An entry is one file, named by the hash of all that went into it: the binary, then a trailer with
the format's version and a checksum of name and binary. Loaders ignore trailing bytes. Entries are
published by rename and never changed, so processes need no locks.
"""

import hashlib
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from einsmith.files import replace_files

MAX_BYTES = 256 << 20

_TRAILER_MARK = b"einsmith kernel, format 1\n"
_TRAILER_BYTES = len(_TRAILER_MARK) + hashlib.sha256().digest_size
_PREFIX = "kernel-"

_path = lru_cache(maxsize=8)(Path)  # Each plan asks for the folder, and a path is slow to make.


def cache_folder() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("EINSMITH_CACHE_DIR")
    name = chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or usual, "einsmith")
    return _path(os.path.expanduser(name)).absolute()


def key_of(*ingredients: str) -> str:
    return hashlib.sha256("\0".join(ingredients).encode(errors="replace")).hexdigest()[:40]


def _is_ours_alone(status: os.stat_result) -> bool:
    """Tells whether only this user can write to a file, as code that is loaded requires."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trailer(key: str, binary: bytes) -> bytes:
    return _TRAILER_MARK + hashlib.sha256(key.encode() + binary).digest()


@dataclass(frozen=True)
class Cache:
    root: Path
    max_bytes: int = MAX_BYTES
    suffix: str = ".so"

    @property
    def folder(self) -> Path:
        """Returns this user's own folder in the root, which users may share."""
        return self.root / f"kernels-{os.geteuid()}"

    def is_usable(self) -> bool:
        """Tells whether the folder is safe to load code from, and creates it if it is missing."""
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            status = self.folder.lstat()
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) and _is_ours_alone(status)

    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    def find(self, key: str) -> Path | None:
        """Returns the entry's file, if it is there and whole."""
        return None if self.read(key) is None else self._path(key)

    def keys_starting(self, start: str) -> list[str]:
        """Returns the keys that have this prefix, the most recently used first."""
        names = [path.name for path, _ in self.entries(start)]
        return [name.removeprefix(_PREFIX).removesuffix(self.suffix) for name in names]

    def read(self, key: str) -> bytes | None:
        """Returns the entry's binary, if it is there and whole."""
        path = self._path(key)
        try:
            if not self.is_usable() or not _is_ours_alone(path.lstat()):
                return None
            content = path.read_bytes()
        except OSError:
            return None
        if content[-_TRAILER_BYTES:] != _trailer(key, content[:-_TRAILER_BYTES]):
            return None
        with suppress(OSError):
            path.touch(0o600)  # The least recently used entries are evicted first.
        return content[:-_TRAILER_BYTES]

    def store(self, key: str, binary: bytes) -> Path | None:
        """Returns the entry's file, or None if it could not be written."""
        if not self.is_usable():
            return None
        try:
            entry = {self._path(key).name: binary + _trailer(key, binary)}
            replace_files(self.folder, entry, mode=0o600)
        except OSError:
            return None
        self._trim()
        return self._path(key)

    def entries(self, start: str = "") -> list[tuple[Path, os.stat_result]]:
        """Returns the entries' files with their status, the most recently used first."""
        found = []
        with suppress(OSError):
            for path in self.folder.glob(f"{_PREFIX}{start}*"):
                with suppress(OSError):  # Another process may be trimming too.
                    found.append((path, path.stat()))
        return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)

    def _path(self, key: str) -> Path:
        return self.folder / f"{_PREFIX}{key}{self.suffix}"

    def _trim(self) -> None:
        total = 0
        for path, status in self.entries():
            total += status.st_size
            if total > self.max_bytes:
                with suppress(OSError):
                    path.unlink()
