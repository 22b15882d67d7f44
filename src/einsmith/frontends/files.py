"""Reads and writes a user's files."""

import os
import tempfile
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


def write_file(path: Path, content: bytes) -> None:
    """All of it or nothing. A link, a pipe or a device is written through, and stays what it is."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".einsmith-", dir=target.parent) as drafts:
            Path(drafts, "draft").write_bytes(content)
            Path(drafts, "draft").replace(target)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
