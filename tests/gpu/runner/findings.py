"""Finds a sanitizer's errors in a process's output, and the lines of source that they name."""

import re
from contextlib import suppress
from pathlib import Path

from runner.archive import Record
from runner.stage import ROOT

_KERNELS = ROOT / "src/einsmith/targets/gpu"
_MOST_LINES = 6

# First comes compute-sanitizer's form, less its banner and its last words; then the emulator's.
_ERROR = re.compile(
    r"(?<!=)={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY|Target application|Tracking kernels)(\S.*)"
    r"|ERROR: (AddressSanitizer.*)|(runtime error: .*)|(emulated GPU, .*)"
)
_PLACE = re.compile(r"(/[^\s:]+\.cu):(\d+)")


def first_error(output: str) -> str | None:
    match = _ERROR.search(output)
    return match[match.lastindex or 0] if match else None


def source_lines(output: str) -> list[Record]:
    """Each has its place in the generated file, and in the project if it was copied from there."""
    found = []
    for name, number in list(dict.fromkeys(_PLACE.findall(output)))[:_MOST_LINES]:
        with suppress(OSError, IndexError):
            lines, at = Path(name).read_text().splitlines(), int(number) - 1
            origin = _origin(lines[max(at - 2, 0) : at + 1]) or _origin([lines[at]])
            found.append(
                {"file": name, "line": at + 1, "text": lines[at].strip(), "origin": origin}
            )
    return found


def _origin(lines: list[str]) -> str | None:
    """Returns the place of the last of the lines, if they stand together in just one place."""
    places = []
    for path in _KERNELS.glob("*/*.cu*"):
        own = path.read_text().splitlines()
        ends = range(len(lines), len(own) + 1)
        places += [
            f"{path.relative_to(_KERNELS)}:{end}"
            for end in ends
            if own[end - len(lines) : end] == lines
        ]
    return places[0] if len(places) == 1 else None
