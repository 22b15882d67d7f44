"""Lays out tables as plain text."""

from collections.abc import Container, Sequence


def columns(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> str:
    """Aligns the columns whose numbers are in `left` to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join((x.ljust if at in left else x.rjust)(widths[at]) for at, x in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
