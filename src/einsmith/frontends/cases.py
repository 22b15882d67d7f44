"""Reads named problems from a CSV file (`name`, `subscripts`, `sizes`) or from MIOpen's log."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from einsmith.files import check_length, errors_in, read_text
from einsmith.frontends import miopen
from einsmith.frontends.delimited import guess_separator, split_rows
from einsmith.frontends.notation import is_notation
from einsmith.frontends.presets import AnyProblem, Layer, is_file, logged_layers, read_problem
from einsmith.frontends.problem import parse_sizes

MAX_FILE_CHARACTERS = 16 << 20

_MAX_HEADER_CHARACTERS = 1 << 17
_REQUIRED = ("subscripts", "sizes")
_REQUIRED_SPAN = re.compile(r"(?i)\b(subscripts.{1,999}sizes|sizes.{1,999}subscripts)\b")


class Case(NamedTuple):
    name: str
    problem: AnyProblem


def published(name: str) -> list[Case]:
    """Returns one of the lists of problems that einsmith ships."""
    return read_cases(Path(__file__).with_name("published") / f"{name}.csv")


def read_cases(path: Path) -> list[Case]:
    return _cases_in(read_text(path, miopen.MAX_LOG_CHARACTERS), path)


def table_of_cases(problem: str, sizes: Sequence[str] | None) -> list[Case]:
    """Returns the cases of the file that a command's problem names, or none if it is no table."""
    if not problem.lower().endswith((".csv", ".tsv")) and (sizes or not _is_table(problem)):
        return []
    if sizes:
        raise ValueError(f"{problem} gives its own sizes, so {sizes[0]!r} has no place")
    return read_cases(Path(problem))


def _is_table(problem: str) -> bool:
    """Tells a table of cases from a file of index notation, whose errors are more useful."""
    if not is_file(problem):
        return False
    text = read_text(Path(problem), MAX_FILE_CHARACTERS)
    return "subscripts" in text.lower() or not is_notation(text)


def _cases_in(text: str, path: Path) -> list[Case]:
    """Parses cases, ignoring rows above the header, empty rows, `#` comments and other columns."""
    lines = text.split("\n")
    if not (found := _find_header(path, lines)):
        if miopen.has_command(text):
            return _logged(text, f"{path}, ")
        raise ValueError(f"{path} has no header row with the columns 'subscripts' and 'sizes'")
    check_length(path, text, MAX_FILE_CHARACTERS)
    start, separator, header = found
    cases: list[Case] = []
    body = (line + "\n" for line in lines[start:])
    for number, cells in split_rows(path, body, separator, start):
        if not cells[0].startswith("#") and [cell.lower() for cell in cells] != header:
            with errors_in(f"{path}, line {number}"):
                cases.append(_case(header, cells, default_name=f"case{len(cases) + 1}"))
    if not cases:
        raise ValueError(f"{path} has no problem below its header")
    return cases


def driver_cases(problem: str) -> list[Case]:
    """Returns the cases of any MIOpenDriver lines in the text, or in the file that it names."""
    if not is_file(problem):
        return _logged(problem, "")
    text = read_text(Path(problem), miopen.MAX_LOG_CHARACTERS)
    return _cases_in(text, Path(problem)) if miopen.has_command(text) else []


def _logged(text: str, place: str) -> list[Case]:
    try:
        return [Case(f"line{number}", layer) for number, layer in logged_layers(text)]
    except ValueError as error:
        raise ValueError(f"{place}{error}") from None


def with_each_pass(cases: list[Case], which: str | None) -> list[Case]:
    """Returns a case for each pass that an MIOpenDriver line asks for, or only for `which`."""
    found = []
    for name, problem in cases:
        if isinstance(problem, Layer):
            layers = problem.each_pass(which)
            found += [Case(f"{name}:{x.asked}" if layers[1:] else name, x) for x in layers]
        else:
            found.append(Case(name, problem))
    return found


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Returns the header's line number, its separator, and its names in lower case."""
    for number, line in enumerate(lines, 1):
        if len(line) < _MAX_HEADER_CHARACTERS and (span := _REQUIRED_SPAN.search(line)):
            separator = guess_separator([span[0]])
            _, header = next(split_rows(path, [line.lower()], separator))
            if separator != " " and all(name in header for name in _REQUIRED):
                for name in ("name", *_REQUIRED):
                    if header.count(name) > 1:
                        raise ValueError(f"{path}, line {number}: two columns are called {name!r}")
                return number, separator, header
    return None


def _case(header: list[str], cells: list[str], default_name: str) -> Case:
    if any(cells[len(header) :]):
        raise ValueError(
            f"{len(cells)} cells under a header of {len(header)}; put quotes around the subscripts"
        )
    row = dict(zip(header, cells, strict=False))
    if not row.get("subscripts"):
        raise ValueError("the subscripts are missing")
    problem = read_problem(row["subscripts"], parse_sizes(row.get("sizes", "")))
    return Case(row.get("name") or default_name, problem)
