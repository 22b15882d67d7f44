"""Finds the statements that write disjoint pieces of one tensor, and so may run in any order."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from einsmith.ir import Affine, Fused, Sizes, Statement

_MOST_PIECES = 256
_LONGEST_PERIOD = 4096  # A period's residues are listed.


class _Reach(NamedTuple):
    """The values that a subscript takes."""

    low: int
    high: int
    offset: int
    moves: tuple[tuple[int, int], ...]  # Each index has a step and a size.


def independent_runs(statements: Sequence[Statement | Fused], sizes: Sizes) -> Iterator[range]:
    """Covers the statements with runs, within which the order does not matter."""
    are_apart = cache(_are_apart)
    tensor, start = None, 0
    boxes: list[list[_Reach]] = []
    for at, statement in enumerate(statements):
        box, own = [], None
        if (
            isinstance(statement, Statement)
            and statement.terms
            and not _reads_other_pieces(statement)
        ):
            own, box = (
                statement.output.tensor,
                [_reach(x, sizes) for x in statement.output.subscripts],
            )
        may_join = own and own == tensor and len(boxes) < _MOST_PIECES
        if at and not (may_join and all(any(map(are_apart, box, x)) for x in boxes)):
            yield range(start, at)
            start, boxes = at, []
        tensor = own
        boxes.append(box)
    if statements:
        yield range(start, len(statements))


def _reads_other_pieces(statement: Statement) -> bool:
    output = statement.output
    return any(x.tensor == output.tensor and x != output for x in statement.reads)


def _reach(subscript: Affine, sizes: Sizes) -> _Reach:
    moves = tuple((step, sizes[index]) for index, step in subscript.terms)
    return _Reach(*subscript.range(sizes), subscript.offset, moves)


def _are_apart(one: _Reach, other: _Reach) -> bool:
    if one.high < other.low or other.high < one.low:
        return True
    period = max([1, *(abs(step) for step, _ in one.moves + other.moves)])
    return period <= _LONGEST_PERIOD and not _residues(one, period) & _residues(other, period)


def _residues(reach: _Reach, period: int) -> set[int]:
    moves = [
        [step * value for value in range(min(size, period))]
        for step, size in reach.moves
        if step % period
    ]
    return {(reach.offset + sum(each)) % period for each in product(*moves)}
