"""Joins a kernel's files into one text, so that it compiles with no include path."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def identifiers_in(code: str) -> list[str]:
    return re.findall(r"[A-Za-z_]\w*", re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL))


class Includer:
    """Gives each file once. `generated` has a text or a file for each name not in the folder."""

    def __init__(self, folder: Path, generated: Mapping[str, str | Path] = {}) -> None:
        self._folder, self._generated = folder, generated
        self._seen: set[str] = set()

    def read(self, name: str) -> str:
        """What the file includes at its top comes first, so that its heading stays with it."""
        if name in self._seen:
            return ""
        self._seen.add(name)
        found = self._generated.get(name, self._folder / name)
        text = found if isinstance(found, str) else _text_of(found)
        heading, end, body = text.partition("*/\n")
        before = ""
        while include := _INCLUDE.match(body.lstrip("\n")):
            before, body = before + self.read(include[1]), body.lstrip("\n")[include.end() :]
        body = _INCLUDE.sub(lambda include: self.read(include[1]).rstrip() + "\n", body)
        return before + heading + end + body + "\n" * bool(text)
