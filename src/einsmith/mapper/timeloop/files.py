"""Reads a file as Timeloop would: libconfig, or YAML with includes. No template is run."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from einsmith.files import check_length, errors_in, read_text
from einsmith.frontends.documents import MAX_CHARACTERS, parse_document

YAML_SUFFIXES = (".yaml", ".yml")
SUFFIXES = (*YAML_SUFFIXES, ".cfg")
MAX_FILES = 64  # This limits the files that make up one document.

_INCLUDE = re.compile(r"""\{\{-?\s*include_text\(\s*(['"])([^'"]+)\1\s*\)\s*-?\}\}\s*(#.*)?""")
_TEMPLATE = re.compile(r"""[^#'"]*?\{[{%]""")


def read_file(path: Path) -> Any:
    text = read_text(path, MAX_CHARACTERS)
    with errors_in(path):
        if path.suffix.lower() == ".cfg":
            from einsmith.mapper.timeloop.libconfig import parse_libconfig

            document = parse_libconfig(text)
        else:
            document = _parse_with_includes(path, text)
    if document is None:
        raise ValueError(f"{path} is empty")
    return document


def _parse_with_includes(path: Path, text: str) -> Any:
    places, lines = zip(*_lines((path.resolve(),), text, "", [text]), strict=True)
    try:
        return parse_document("\n".join(lines), places)
    except ValueError:
        for place, line in zip(places, lines, strict=True):
            if _TEMPLATE.match(line):
                raise ValueError(
                    f"{place}: {line.strip()!r:.80} is a Jinja template, which is not run; render "
                    "it first. Only {{include_text('FILE')}}, on a line of its own, is read."
                ) from None
        raise


def _lines(
    chain: tuple[Path, ...], text: str, prefix: str, texts: list[str]
) -> Iterator[tuple[str, str]]:
    """Yields each line after its place. `chain` ends in this file; `texts` has all read so far."""
    for number, line in enumerate(text.split("\n"), 1):
        place = f"{prefix}line {number}"
        if not (match := _INCLUDE.fullmatch(line.strip())):
            yield place, line
            continue
        with errors_in(place):
            texts.append(_included_text(path := (chain[-1].parent / match[2]).resolve(), chain))
            if len(texts) > MAX_FILES:
                raise ValueError(f"it includes over {MAX_FILES} files, which is the limit")
            check_length(chain[0], "".join(texts), MAX_CHARACTERS)
        yield from _lines((*chain, path), texts[-1], f"{match[2]}, ", texts)


def _included_text(path: Path, chain: tuple[Path, ...]) -> str:
    if path in chain:
        raise ValueError(f"{path} includes itself")
    # A file from someone else must not bring any other file's contents into a message.
    if path.suffix.lower() not in YAML_SUFFIXES or (path.exists() and not path.is_file()):
        raise ValueError(f"cannot include {path}: it is not a YAML file")
    return read_text(path, MAX_CHARACTERS)
