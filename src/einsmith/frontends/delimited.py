"""Splits delimited text, such as CSV, into cells."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import mode

# A comma comes last, since it is the decimal mark in many files that have another separator.
SEPARATORS = "\t;|,"

_SNIFFED_CHARACTERS = 1000  # The sniffer's time grows with the square of a line's length.


def guess_separator(lines: Iterable[str]) -> str:
    """Returns the separator that most of the lines use, which is a space if they have no other."""
    return mode([_separator_of(line) for line in lines] or " ")


def _separator_of(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    with suppress(csv.Error):
        return sniffer.sniff(line[:_SNIFFED_CHARACTERS], SEPARATORS).delimiter
    return " "


def split_rows(
    path: Path, lines: Iterable[str], separator: str, skipped_lines: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the stripped cells of each row that holds anything."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield skipped_lines + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {skipped_lines + reader.line_num}: {error}") from None
