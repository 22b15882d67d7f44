"""Reads tables of numbers: `.npy` files, data frames, and text as people save it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, dropwhile
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from einsmith.files import read_text
from einsmith.frontends.delimited import guess_separator, split_rows
from einsmith.ir.dtypes import Array

MAX_NUMBERS = 1 << 27
MAX_CHARACTERS = 1 << 29
MAX_MAGNITUDE = 1e30

_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf)", re.IGNORECASE)
_OTHER_FORMATS = (".npz", ".xlsx", ".xls", ".ods", ".mat", ".h5", ".pkl", ".parquet", ".gz", ".zip")
_MISSING = ("NA", "N/A", "n/a", "#N/A", "?", "-", "null", "NULL", "None")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Table(NamedTuple):
    values: Array  # It has two axes.
    header: tuple[str, ...] = ()
    class_column: int | None = None  # This column held the names of classes.
    # These named columns hold no number and read as 0. Each has the error for using it.
    text_columns: Mapping[int, ValueError] = {}


class _TextRow(NamedTuple):
    line: int
    text: str  # It has a line for each cell, as a string for each would take far more memory.
    empty_ends: int = 0  # So many empty cells followed the last one that holds anything.

    @property
    def cells(self) -> list[str]:
        return self.text.split("\n")

    @property
    def width(self) -> int:
        return self.text.count("\n") + 1

    @property
    def is_mostly_numbers(self) -> bool:
        numbers = sum(bool(_NUMBER.fullmatch(x)) or x in _MISSING for x in self.cells)
        return 2 * numbers >= sum(map(bool, self.cells))

    def is_heading(self, width: int) -> bool:
        is_title = self.width < width and not all(map(_NUMBER.fullmatch, self.cells))
        has_numbers = any(map(_NUMBER.fullmatch, self.cells))
        return is_title or not (has_numbers and self.is_mostly_numbers)


def _is_usable(values: Array, allows_missing: bool) -> Array:
    return np.asarray(~(abs(values) > MAX_MAGNITUDE) & (allows_missing | ~np.isnan(values)))


def as_numbers(given: Any, source: object, allows_missing: bool = False) -> Array:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"{source} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{source} holds {array.dtype.name}, not real numbers")
    if array.size > MAX_NUMBERS:
        raise ValueError(f"{source} has over {MAX_NUMBERS:,} numbers, which is the limit")
    values = np.array(array, np.float64)
    if not (is_usable := _is_usable(values, allows_missing)).all():
        at = tuple(map(int, np.argwhere(~is_usable)[0]))
        limit = f"numbers must lie within {MAX_MAGNITUDE:g} of zero"
        raise ValueError(f"{source} holds {values[at]} at {list(at)}; {limit}")
    return values


def frame_table(frame: Any, source: str, classes: Sequence[str], allows_missing: bool) -> Table:
    """Reads a data frame's columns of text as it would those of a file."""
    header, cells = tuple(map(str, frame.columns)), np.asarray(frame)
    if cells.dtype.kind in "biuf":
        return Table(as_numbers(cells, source, allows_missing), header)
    values, class_column, text_columns = np.zeros(cells.shape), None, {}
    fold = _folding(classes)
    positions = {fold(x): position for position, x in enumerate(classes)}
    words = {x for x in positions if not _NUMBER.fullmatch(x)}

    def refusal(at: int, is_sound: Sequence[object], cause: str) -> ValueError:
        row = [*map(bool, is_sound)].index(False)
        place = f"row {row + 1}, column {header[at]!r:.40}"
        return ValueError(f"{source}, {place}: {str(cells[row, at])!r:.40} {cause}")

    for at, column in enumerate(cells.T):
        if all(isinstance(x, Real | np.bool_) for x in column):
            values[:, at] = column
            continue
        texts = [fold(str(x).strip()) for x in column]
        is_number = [None if "," in x else _NUMBER.fullmatch(x) for x in texts]
        if class_column is None and not words.isdisjoint(texts):
            if not all(is_class := [x in positions for x in texts]):
                raise refusal(at, is_class, "is not one of the model's classes")
            values[:, at], class_column = [positions[x] for x in texts], at
        elif all(is_number):
            values[:, at] = list(map(float, texts))
        else:
            text_columns[at] = refusal(at, is_number, "is not a number")
            if any(x and x[0].lower() != "nan" for x in is_number):
                raise text_columns[at]
    return Table(as_numbers(values, source, allows_missing), header, class_column, text_columns)


def read_array(path: Path, allows_missing: bool = False) -> Array:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # A damaged header fails in many ways.
        raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from None
    return as_numbers(mapped, path, allows_missing)


def read_table(
    path: Path, classes: Sequence[str] = (), allows_text: bool = False, allows_missing: bool = False
) -> Table:
    """Reads a file of numbers. A column of the names of `classes` is read as their positions."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"cannot read {path}: save its rows as .npy, .csv or .tsv")
    if path.suffix.lower() != ".npy":
        return _parsed(path, read_text(path, MAX_CHARACTERS), classes, allows_text, allows_missing)
    values = np.atleast_2d(read_array(path, allows_missing))
    if not values.size:
        raise ValueError(f"{path} holds no numbers")
    return Table(values.reshape(len(values), -1))


def _rows(path: Path, text: str) -> list[_TextRow]:
    """Returns the rows that hold anything."""
    lines = [x.strip(" \xa0") for x in text.replace("\u2212", "-").split("\n")]
    lines = ["" if x.startswith("#") and not re.search("[\t;,|]", x) else x for x in lines]
    separator = guess_separator([x for x in lines if re.search(r"\d", x)][-20:])
    rows = split_rows(path, lines, separator)
    joined = ((line, "\n".join(cells)) for line, cells in rows)
    return [_TextRow(line, kept := x.rstrip(), x.count("\n", len(kept))) for line, x in joined]


def _with_empty_ends(rows: list[_TextRow]) -> list[_TextRow]:
    """Gives back to rows of numbers their last cells, where other rows fill those columns."""
    width = max((row.width for row in rows if row.is_mostly_numbers), default=0)
    return [
        _TextRow(row.line, row.text + "\nnan" * min(row.empty_ends, width - row.width))
        if row.empty_ends and row.is_mostly_numbers
        else row
        for row in rows
    ]


def _parsed(
    path: Path, text: str, classes: Sequence[str], allows_text: bool, allows_missing: bool
) -> Table:
    rows = _rows(path, text)
    if allows_missing:
        rows = _with_empty_ends(rows)
    if not (widths := [row.width for row in rows[-20:] if row.is_mostly_numbers]):
        raise ValueError(f"{path} holds no rows of numbers")
    # Above the numbers there may be titles, and then a header, whose names may be numbers too.
    width = max(widths, key=lambda x: (widths.count(x), x))
    body = list(dropwhile(lambda row: row.is_heading(width), rows))
    if body[1:] and _counts_up(body[0].cells):
        body = body[1:]
    above = rows[: len(rows) - len(body)]
    headings = [row for row in above[-2:] if row.width == above[-1].width >= width]
    header = _names_among(headings)
    repeated = {row.text for row in headings}
    if not (body := [row for row in body if row.text not in repeated]):
        raise ValueError(f"{path} holds no rows of numbers")
    margin = min(len(row.text) - len(row.text.lstrip()) for row in body)
    if header[margin:] and not header[margin]:
        margin += 1  # An unnamed first column numbers the rows.
    if allows_text and header and _ends_in_remarks(body, len(header)):
        width = len(header)
        body = [_TextRow(row.line, row.text + "\n" * (row.width == width - 1)) for row in body]
    for row in body:
        if row.width != width:
            counts = f"{row.width} column(s), where other rows have {width}"
            raise ValueError(f"{path}, line {row.line}: {counts}")
    column = _number_classes(path, body, margin, classes)
    text_columns = _blank_text(path, body, margin) if allows_text and header else {}
    values = _numbers(path, body, margin, allows_missing)
    return Table(values, tuple(header[margin:]), column, text_columns)


def _names_among(headings: list[_TextRow]) -> list[str]:
    """Picks the row of names. A row beside it has groups above them, or units below them."""
    rows = [row.cells for row in headings if row.line >= headings[-1].line - 1]
    return max(rows, key=lambda x: sum(not _NUMBER.fullmatch(y) for y in {*x} - {""}), default=[])


def _ends_in_remarks(rows: list[_TextRow], width: int) -> bool:
    """Tells whether the last column holds only text, which some rows may then leave out."""
    lasts = [row.text.rpartition("\n")[2] for row in rows if row.width == width]
    return bool(lasts) and not any(map(_NUMBER.fullmatch, lasts))


def _blank_text(path: Path, rows: list[_TextRow], margin: int) -> dict[int, ValueError]:
    """Puts zeros in the columns that hold no number, such as dates and remarks."""
    first = rows[0]
    columns = list(range(margin, first.width))
    for row in rows:
        cells = row.cells
        if not (columns := [at for at in columns if not _NUMBER.fullmatch(cells[at])]):
            return {}
    for number, row in enumerate(rows):
        cells = row.cells
        for at in columns:
            cells[at] = "0"
        rows[number] = _TextRow(row.line, "\n".join(cells))
    return {at - margin: _refusal(path, first, at, "is not a number") for at in columns}


def _refusal(path: Path, row: _TextRow, column: int, cause: str) -> ValueError:
    place = f"line {row.line}, column {column + 1}"
    return ValueError(f"{path}, {place}: {row.cells[column]!r:.40} {cause}")


def _folding(classes: Sequence[str]) -> Callable[[str], str]:
    """Returns a function that folds letter case, unless case tells two classes apart."""
    return str.casefold if len({x.casefold() for x in classes}) == len(classes) else str


def _number_classes(
    path: Path, rows: list[_TextRow], margin: int, classes: Sequence[str]
) -> int | None:
    """Replaces each class's name with its position, and gives their column."""
    fold = _folding(classes)
    if not (words := {x for x in classes if not _NUMBER.fullmatch(x)}):
        return None

    def columns(spell: Callable[[str], str]) -> Iterator[int]:
        spelt = set(map(spell, words))
        return (at for row in rows for at, x in enumerate(row.cells[margin:]) if spell(x) in spelt)

    if (column := next(chain(columns(str), columns(fold)), None)) is None:
        return None
    positions, at = {fold(x): str(position) for position, x in enumerate(classes)}, margin + column
    for number, row in enumerate(rows):
        if fold((cells := row.cells)[at]) not in positions:
            raise _refusal(path, row, at, "is not one of the model's classes")
        cells[at] = positions[fold(cells[at])]
        rows[number] = _TextRow(row.line, "\n".join(cells))
    return column


def _counts_up(cells: list[str]) -> bool:
    """Tells whether a row is a header like `label,1,2,3`, or like pandas' `0,1,2,3`."""
    if cells[-1][0].isalpha() and cells[-1] not in _MISSING and cells[0] == "0":
        cells = [cells[-1], *cells[:-1]]  # A label was added as the last column.
    is_named = not _NUMBER.fullmatch(cells[0])
    numbered = cells[is_named:]
    counts = ([str(x + first) for x in range(len(numbered))] for first in range(1 + is_named))
    return len(numbered) > (1 if is_named else 3) and numbered in counts


def _numbers(path: Path, rows: list[_TextRow], margin: int, allows_missing: bool) -> Array:
    width = rows[0].width - margin

    def cells() -> Iterator[str]:
        given = chain.from_iterable(row.cells[margin:] for row in rows)
        return ("nan" if x in _MISSING or not x else x for x in given) if allows_missing else given

    def refusal(at: int, cause: str) -> ValueError:
        return _refusal(path, rows[at // width], at % width + margin, cause)

    spelled = cells()
    if any("," in row.text for row in rows) and any("," in cell for cell in cells()):
        has_points = any("." in cell for cell in cells())
        if has_points or all(_THOUSANDS.fullmatch(cell) for cell in cells() if "," in cell):
            at = next(at for at, cell in enumerate(cells()) if "," in cell)
            raise refusal(at, "is ambiguous; write decimals with a point, and no other mark")
        spelled = (cell.replace(",", ".") for cell in cells())
    try:
        values = np.fromiter(map(float, spelled), np.float64, len(rows) * width)
    except ValueError:
        at = next(at for at, cell in enumerate(cells()) if not _NUMBER.fullmatch(cell))
        raise refusal(at, "is not a number") from None
    if not (is_usable := _is_usable(values, allows_missing)).all():
        raise refusal(int(is_usable.argmin()), f"is not a number within {MAX_MAGNITUDE:g} of zero")
    return values.reshape(len(rows), width)
