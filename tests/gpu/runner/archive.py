"""The one file that a run leaves: gzipped JSON, with a record on each line."""

import fcntl
import gzip
import json
import os
import zlib
from pathlib import Path
from typing import Any

Record = dict[str, Any]

HEADER = {"kind": "einsmith GPU report", "format": 1}


class Archive:
    """It only grows, and is replaced by renaming, so that it is whole whenever a run is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.earlier = read(self.path) if self.path.exists() else []
        self.run = ""  # It marks each record with the start of its stage.
        self.add()

    def add(self, *records: Record) -> None:
        lines = [json.dumps(record | {"run": self.run}) for record in records]
        draft = self.path.with_name(f".{self.path.name}.new")
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Two stages may be running.
            old = self.path.read_bytes() if self.path.exists() else _packed([json.dumps(HEADER)])
            draft.write_bytes(old + _packed(lines))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
            os.close(folder)


def _packed(lines: list[str]) -> bytes:
    """Gzip members that follow one another read as one file (RFC 1952)."""
    return gzip.compress("".join(f"{line}\n" for line in lines).encode())


def read(path: Path) -> list[Record]:
    try:
        header, *records = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    except (gzip.BadGzipFile, EOFError, ValueError, zlib.error):
        header = None
    if header != HEADER:
        raise ValueError(
            f"{path} is not a report of format {HEADER['format']}; give another --output"
        )
    return records
