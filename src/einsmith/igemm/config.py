"""Reads and writes MISA's `.config` files, which are like INI files whose sections repeat."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from einsmith.igemm.tunables import Tunable, crossed

MAX_CHARACTERS = 32 << 20

_AXES = {"tensor_a": "C0xC1ExK0xK1", "tensor_b": "C0xC1ExN0xN1B"}


class Entry(NamedTuple):
    line: int
    text: str

    @property
    def word(self) -> str:
        """Returns the text without its optional quotes."""
        quoted = re.fullmatch(r"""(['"])(.*)\1""", self.text)
        return quoted[2] if quoted else self.text

    @property
    def number(self) -> int | None:
        return _number(self.text)

    @property
    def numbers(self) -> range | list[int | None] | None:
        """Returns the numbers of a list, or of a range as in Python."""
        items = list(map(_number, self.text[1:-1].strip().removesuffix(",").split(",")))
        brackets = self.text[:1] + self.text[-1:]
        if brackets == "[]":
            return items
        bounds = [x for x in items if x is not None]
        is_range = brackets == "()" and len(bounds) == len(items) <= 3 and bounds[2:] != [0]
        return range(*bounds) if is_range else None


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", text) else None


@dataclass
class ConfigSection:
    name: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)


class Finding(NamedTuple):
    line: int
    message: str


def parse_sections(text: str) -> tuple[list[ConfigSection], list[Finding]]:
    """Returns the sections, with their values unparsed, and the faults of syntax."""
    sections: list[ConfigSection] = []
    faults = []
    for number, whole in enumerate(text.split("\n"), 1):
        if not (line := whole.partition("#")[0].partition(";")[0].strip()):
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and not equals:
            sections.append(ConfigSection(line.strip("[]").strip(), number))
            if not line.endswith("]"):
                faults.append(Finding(number, f"{line!r:.80} lacks its closing bracket"))
        elif not (key and equals):
            faults.append(Finding(number, f"{line!r:.80} is neither [section] nor key = value"))
        elif not sections:
            faults.append(Finding(number, f"{key:.80} comes before any [section]"))
        elif first := sections[-1].entries.get(key):
            faults.append(Finding(number, f"{key:.80} was already given on line {first.line}"))
        else:
            sections[-1].entries[key] = Entry(number, value)
    return sections, faults


def section_text(tunable: Tunable) -> str:
    """Prints the section of a forward NCHW tunable."""
    lines = [f"[igemm_{tunable.direction}_gtc]"]
    for key, value in tunable._asdict().items():
        text = f"{list(value)}    #  {_AXES[key[:8]]}" if isinstance(value, tuple) else repr(value)
        lines.append(f"{key:<24} = {text}")
    return "\n".join(lines)


def config_text(tunables: Iterable[Tunable], architecture: str) -> str:
    heading = f"[codegen]\narch = {architecture!r}\ncode_object = 'cov3'\nmode = 'flat'\n\n"
    return heading + "".join(
        f"\n#{'-' * 27} {crossed(*tunable.tile[:2])}\n{section_text(tunable)}\n"
        for tunable in tunables
    )
