"""A profile's data as a table, in text or for a notebook."""

from collections.abc import Sequence
from itertools import groupby

from einsmith.reports import notebook
from einsmith.reports.facts import Facts
from einsmith.reports.tables import columns
from einsmith.units import format_flops, format_seconds

_NUMBERS = ("time", "share", "calls", "each", "over floor", "planning")
_HEADINGS = (*_NUMBERS, "route", "dtype", "contraction", "shapes")
_MOST_ROWS = 20
_WIDEST_CELL = 72
_LONGEST_RUN = 4  # More equal extents than this are written as a power.


def as_text(data: Facts) -> str:
    rows = [_HEADINGS, *([*map(_on_one_line, row)] for row in _rows(data))]
    if not rows[1:]:
        return _summary(data)
    table = columns(rows, left=range(len(_NUMBERS), len(_HEADINGS)))
    return "\n".join([_summary(data), "", table, "", *_floors(data)]).rstrip()


def as_html(data: Facts) -> str:
    body = notebook.table(_HEADINGS, _rows(data), len(_NUMBERS))
    return notebook.page(
        notebook.paragraph(_summary(data)), body, *map(notebook.paragraph, _floors(data))
    )


def _summary(data: Facts) -> str:
    return (
        f"{data['calls']:,} call(s) ran for {format_seconds(data['seconds'])}, with "
        f"{format_seconds(data['planning_seconds'])} of planning and compiling. "
        f"The block took {format_seconds(data['elapsed_seconds'])}."
    )


def _floors(data: Facts) -> list[str]:
    lines = []
    for floor in data["floors"]:
        place = f"{floor['threads']} thread(s)" if floor["threads"] else floor["device"]
        lines.append(
            f"Floor for {floor['dtype']}{' as TF32' if floor['precision'] else ''} on {place}: "
            f"{format_flops(floor['gflops'] * 1e9)}, {floor['gigabytes_per_second']:.1f} GB/s, "
            + ("as measured." if floor["threads"] else "from the card's figures.")
        )
    return lines


def _rows(data: Facts) -> list[Sequence[str]]:
    shown = data["contractions"][:_MOST_ROWS]
    rows: list[Sequence[str]] = [
        [
            *_numbers(row, data["seconds"]),
            row["route"] if row["device"] == "cpu" else f"{row['route']} on {row['device']}",
            row["dtype"],
            row["contraction"],
            ", ".join(map(_shape_text, row["shapes"])),
        ]
        for row in shown
    ]
    if len(data["contractions"]) > _MOST_ROWS:
        totals = ("calls", "seconds", "planning_seconds")
        rest = {key: max(0, data[key] - sum(row[key] for row in shown)) for key in totals}
        rows.append([*_numbers(rest, data["seconds"]), "", "", "(the rest)", ""])
    return rows


def _numbers(row: Facts, total_seconds: float) -> list[str]:
    calls, seconds, planning = row["calls"], row["seconds"], row["planning_seconds"]
    over = row.get("over_floor")
    return [
        format_seconds(seconds) if calls else "-",
        f"{seconds / total_seconds:.0%}" if seconds else "-",
        f"{calls:,}",
        format_seconds(seconds / calls) if calls else "-",
        "-" if over is None else f"{over:.2f}x" if over < 10 else f"{over:,.0f}x",
        format_seconds(planning) if planning else "-",
    ]


def _shape_text(shape: list[int] | None) -> str:
    """A quantum circuit's 2x2x2x2x2x2 is 2^6."""
    if shape is None:
        return "None"
    runs = [[str(extent) for extent in run] for _, run in groupby(shape)]
    parts = ["x".join(x) if len(x) <= _LONGEST_RUN else f"{x[0]}^{len(x)}" for x in runs]
    return "x".join(parts) or "()"


def _on_one_line(cell: str) -> str:
    """A program's lines are joined, without their comments, and the middle of a long cell goes."""
    lines = (" ".join(line.partition("#")[0].split()) for line in cell.splitlines())
    text, half = "; ".join(filter(None, lines)), _WIDEST_CELL // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[: half - 2]}...{text[1 - half :]}"
