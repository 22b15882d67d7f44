"""Runs a region as written, with no row in memory: each reduction has a pass over the columns.

A pass works out again whatever it needs of the columns' tile. No repair is made and no tile is
skipped, so the results are the formula's for any values.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from einsmith.ir import Statement
from einsmith.planning.cascades.regions import accesses_of, space_of


class Passes(NamedTuple):
    """The statements that run once, before the first pass and after each, and the passes' own."""

    between: list[list[Statement]]
    bodies: list[list[Statement]]


def in_passes(statements: Sequence[Statement], column: str) -> Passes:
    """Each tensor must be finished before it is read. None that has the column is kept."""
    ready: dict[str, int] = defaultdict(int)  # A tensor is known after so many passes.
    once, reductions = defaultdict(list), defaultdict(set)
    for at, statement in enumerate(statements):
        after = max(ready[x.tensor] for x in accesses_of(statement))
        if column not in space_of(statement):
            once[after].append(statement)
        elif column not in statement.output.indices:
            reductions[after].add(at)
            after += 1
        ready[statement.output.tensor] = after
    bodies = [_body(statements, reductions[at], column) for at in range(len(reductions))]
    return Passes([once[at] for at in range(len(bodies) + 1)], bodies)


def _body(statements: Sequence[Statement], reductions: set[int], column: str) -> list[Statement]:
    needed, body = set[str](), []
    for at, statement in reversed(list(enumerate(statements))):
        output = statement.output
        if at in reductions or (output.tensor in needed and column in output.indices):
            needed.update(x.tensor for x in statement.reads)
            body.append(statement)
    return body[::-1]
