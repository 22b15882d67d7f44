"""Reads and writes a user's files."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path


def read_text(path: Path, most_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    check_length(path, text, most_characters)
    return text


def check_length(path: Path, text: str, most_characters: int) -> None:
    if len(text) > most_characters:
        raise ValueError(f"{path} has over {most_characters:,} characters, which is the limit")


def check_is_no_input(path: Path, inputs: Iterable[str | Path]) -> None:
    """An input may end in `:NAME`, or be no file at all."""
    for given in (name for x in map(str, inputs) for name in (x, x.rpartition(":")[0])):
        if os.path.isfile(given) and path.exists() and path.samefile(given):
            raise ValueError(f"cannot write {path}: it is one of the inputs")


def check_writable(path: Path, inputs: Iterable[str]) -> None:
    """Refuses what `write_file` would, and any of the inputs."""
    try:
        check_is_no_input(path, inputs)
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ValueError(f"cannot write {path}: {cause}")
        if path.is_file() or not path.exists():
            _drafts_beside(Path(os.path.realpath(path))).cleanup()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def _drafts_beside(target: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".einsmith-", dir=target.parent)


def write_file(path: Path, content: bytes) -> None:
    """All of it or nothing. A link, a pipe or a device is written through, and stays what it is."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        with _drafts_beside(target) as drafts:
            Path(drafts, "draft").write_bytes(content)
            Path(drafts, "draft").replace(target)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
