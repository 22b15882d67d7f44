"""Named problems, read from a CSV file with the columns `name`, `subscripts` and `sizes`."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from einsmith.frontends.files import read_text
from einsmith.frontends.presets import AnyProblem, read_problem
from einsmith.frontends.problem import parse_sizes

MAX_FILE_CHARACTERS = 16 << 20

_SEPARATORS = ",;\t|"
_REQUIRED = ("subscripts", "sizes")


class Case(NamedTuple):
    name: str
    problem: AnyProblem


def published(name: str) -> list[Case]:
    """One of the lists that einsmith ships."""
    return read_cases(Path(__file__).with_name("published") / f"{name}.csv")


def read_cases(path: Path) -> list[Case]:
    """Rows above the header, empty rows, `#` comments and other columns are passed over."""
    lines = read_text(path, MAX_FILE_CHARACTERS).split("\n")
    start, separator, header = _find_header(path, lines)
    cases: list[Case] = []
    for number, cells in _rows(path, lines, start, separator):
        if [cell.lower() for cell in cells] != header:
            try:
                cases.append(_case(header, cells, default_name=f"case{len(cases) + 1}"))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has no problem below its header")
    return cases


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS if len(line) < csv.field_size_limit() else "":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if all(name in header for name in _REQUIRED):
                for name in ("name", *_REQUIRED):
                    if header.count(name) > 1:
                        raise ValueError(f"{path}, line {number}: two columns are called {name!r}")
                return number, separator, header
    raise ValueError(f"{path} has no header row with the columns 'subscripts' and 'sizes'")


def _rows(
    path: Path, lines: list[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True
    )
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}") from None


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
