"""Reads a user's text files, and replaces files without leaving any half-written."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Puts a file, a line or a name in front of any ValueError, unless the place is empty."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}" if place else str(error)) from None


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
    """Refuses a path that is one of the inputs, which may end in `:NAME` or be no file at all."""
    for given in (name for x in map(str, inputs) for name in (x, x.rpartition(":")[0])):
        if os.path.isfile(given) and path.exists() and path.samefile(given):
            raise ValueError(f"cannot write {path}: it is one of the inputs")


def check_writable(path: Path, inputs: Iterable[str]) -> None:
    """Refuses a path that `write_file` would refuse, or that is one of the inputs."""
    try:
        check_is_no_input(path, inputs)
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ValueError(f"cannot write {path}: {cause}")
        if path.is_file() or not path.exists():
            replace_files(Path(os.path.realpath(path)).parent, {})
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def replace_files(folder: Path, contents: Mapping[str, bytes], mode: int = 0o666) -> list[Path]:
    """Writes every file under a temporary name and then renames them, so none is half-written.

    With no contents, it only checks that the folder can be written to.
    """
    with tempfile.TemporaryDirectory(prefix=".einsmith-", dir=folder) as drafts:
        for name, content in contents.items():
            Path(drafts, name).touch(mode)
            Path(drafts, name).write_bytes(content)
        return [Path(drafts, name).replace(folder / name) for name in contents]


def write_file(path: Path, content: bytes) -> None:
    """Writes all of a file or none of it. A link, a pipe or a device is written through."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        replace_files(target.parent, {target.name: content})
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
