"""Turns a scatter into gathers, so that no two tasks write one element and nothing needs atomics.

In `x[a*p + b*r] += ...`, the values of r that agree modulo a / gcd(a, b) all reach one residue of
x's positions modulo a. For each residue, x's position becomes the kept index, and those values of r
are summed. No product with an inserted zero is formed, but near the ends the gathers read padding.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise, product
from math import gcd, prod
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Expression, Sizes, Statement
from einsmith.ir.layouts import Layouts, Shape
from einsmith.ir.statements import TOTAL
from einsmith.planning.rewriting import (
    Indices,
    line,
    map_accesses,
    map_reads,
    substitute_in,
    substituted,
)

MAX_PIECES = 4096
_MAX_GAPS = 8 * MAX_PIECES  # These are pieces where nothing lands.


class Residue(NamedTuple):
    """One axis of a piece of the output."""

    subscript: Affine
    values: dict[str, Affine] | None  # These are of the scatter's indices; None if nothing lands.


def is_gather(output: Access, shape: Shape, sizes: Sizes) -> bool:
    """Whether each value of the indices has an element of its own."""
    return all(
        subscript.fits(extent, sizes) and _is_one_to_one(subscript, sizes)
        for subscript, extent in zip(output.subscripts, shape, strict=True)
    )


def _is_one_to_one(subscript: Affine, sizes: Sizes) -> bool:
    span = 0
    for step, size in sorted((abs(step), sizes[index]) for index, step in subscript.terms):
        if step <= span:
            return False
        span += step * (size - 1)
    return True


def can_gather(statement: Statement, layouts: Layouts, sizes: Sizes) -> bool:
    """The sum must be linear, and an index that is solved for must be bounded by its own axis."""
    subscripts = statement.output.subscripts
    indices = [index for subscript in subscripts for index, _ in subscript.terms]
    if statement.epilogue != TOTAL or not statement.terms or len(indices) > len(set(indices)):
        return False
    summed = set(statement.terms[0].indices)
    return all(
        len(x.terms) < 2
        or (
            len(x.terms) == 2
            and summed >= dict(x.terms).keys()
            and _solvable(statement, x, layouts, sizes)
        )
        for x in subscripts
    )


def _solvable(
    statement: Statement, subscript: Affine, layouts: Layouts, sizes: Sizes
) -> list[tuple[str, int]]:
    axes = [
        x for y in statement.reads for x in zip(y.subscripts, layouts[y.tensor].shape, strict=True)
    ]
    return [
        (index, step)
        for index, step in subscript.terms
        if step > 0
        and all(x.index and n == sizes[index] for x, n in axes if index in dict(x.terms))
    ]


def gathers(
    statement: Statement, layouts: Layouts, sizes: Indices, first_value: Statement | None
) -> Iterator[Statement]:
    """If `first_value` is given, it would have filled the output; the pieces then do that too."""
    covers_all, shape = first_value is not None, layouts[statement.output.tensor].shape
    residues = [
        _residues(
            _solvable(statement, subscript, layouts, sizes), subscript, extent, sizes, covers_all
        )
        for subscript, extent in zip(statement.output.subscripts, shape, strict=True)
    ]
    reached = [[x for x in axis if x.values is not None] for axis in residues]
    counts = list(map(len, reached))
    gaps = sum(prod(counts[:at]) * (len(axis) - counts[at]) for at, axis in enumerate(residues))
    _check_count(statement, prod(counts))
    _check_count(statement, gaps, "passes to fill its gaps", _MAX_GAPS)
    for piece in _pieces(residues, reached, shape, sizes):
        output = replace(statement.output, subscripts=tuple(x.subscript for x in piece))
        start = _value_at(first_value, output) if first_value else None
        if any(x.values is None for x in piece):
            yield Statement(output, (), start or Constant(0))
            continue
        values = {index: value for x in piece for index, value in (x.values or {}).items()}
        gather = substituted(map_accesses(statement, _bounded_on(values)), values)
        epilogue = TOTAL if start in (None, Constant(0)) else Apply("+", (TOTAL, start or TOTAL))
        yield Statement(output, gather.terms, epilogue, accumulates=not covers_all)


def _pieces(
    residues: list[list[Residue]], reached: list[list[Residue]], shape: Shape, sizes: Indices
) -> Iterator[tuple[Residue, ...]]:
    """Where nothing lands on one axis, the later ones need no dividing."""
    yield from product(*reached)
    for at, axis in enumerate(residues):
        if gaps := [x for x in axis if x.values is None]:
            whole = [[Residue(sizes.like("i", extent), None)] for extent in shape[at + 1 :]]
            yield from product(*reached[:at], gaps, *whole)


def _value_at(first_value: Statement, output: Access) -> Expression:
    places = zip(first_value.output.subscripts, output.subscripts, strict=True)
    values = {own.index: place for own, place in places if own.index}
    return map_reads(first_value.epilogue, lambda access: substitute_in(access, values))


def _bounded_on(values: dict[str, Affine]) -> Callable[[Access], Access]:
    def bound(access: Access) -> Access:
        axes = {axis for axis, x in enumerate(access.subscripts) if x.index in values}
        return replace(access, bounded=access.bounded | axes)

    return bound


def _residues(
    solvable: list[tuple[str, int]],
    subscript: Affine,
    extent: int,
    sizes: Indices,
    covers_all: bool,
) -> list[Residue]:
    if len(subscript.terms) < 2:
        return list(_of_one_index(subscript, extent, sizes, covers_all))
    axis = _OfTwoIndices(solvable, subscript, extent, sizes, covers_all)
    return [*axis.reached(), *(axis.missed() if covers_all else ())]


class _OfTwoIndices:
    """An axis `a * place + b * tap`. A residue is known by its first tap, and j counts its taps.

    Neighbouring residues of one extent go together, with one more index to tell them apart.
    """

    def __init__(
        self,
        solvable: list[tuple[str, int]],
        subscript: Affine,
        extent: int,
        sizes: Indices,
        covers_all: bool,
    ) -> None:
        self._offset, self._extent = subscript.offset, extent
        self._sizes, self._covers_all = sizes, covers_all
        self._place, self._a = max(solvable, key=lambda x: abs(x[1]) * sizes[x[0]])
        ((self._tap, self._b),) = (term for term in subscript.terms if term[0] != self._place)
        self._period, self._slope = (x // gcd(self._a, self._b) for x in (self._a, self._b))
        self._first_taps = range(min(self._period, sizes[self._tap]))

    def reached(self) -> Iterator[Residue]:
        sizes, place, tap = self._sizes, self._place, self._tap
        for (taps, positions), (first, *others) in groupby(self._first_taps, self._span):
            if positions:
                u, j = sizes.like(place, len(positions)), sizes.like(tap, taps)
                residue = sizes.like(tap, 1 + len(others))
                values = {
                    place: Affine(u.terms + line(j, -self._slope, 0).terms, positions.start),
                    tap: Affine(residue.terms + line(j, self._period, 0).terms, first),
                }
                yield Residue(self._landing(u, positions.start, residue, first), values)

    def missed(self) -> Iterator[Residue]:
        """Yields the ends of the residues that have taps, and all of those that have none."""
        sizes, a, extent = self._sizes, self._a, self._extent
        for ends, (first, *others) in groupby(self._first_taps, self._ends):
            for end in filter(None, ends):
                u, residue = sizes.like("i", len(end)), sizes.like("i", 1 + len(others))
                yield Residue(self._landing(u, end.start, residue, first), None)
        with_taps = sorted({(self._b * first + self._offset) % a for first in self._first_taps})
        for before, after in pairwise([-1, *with_taps, a]):
            yield from _gaps(range(before + 1, min(after, extent)), a, extent, sizes)

    def _positions(self, first_tap: int) -> range:
        """Returns the values of `place + slope * j` that land in the output."""
        start = self._b * first_tap + self._offset
        return range(-(start // self._a), (self._extent - 1 - start) // self._a + 1)

    def _span(self, first_tap: int) -> tuple[int, range]:
        """Returns a residue's count of taps, and its positions. One tap reads no padding."""
        taps = len(range(first_tap, self._sizes[self._tap], self._period))
        every, reach = self._positions(first_tap), self._slope * (taps - 1)
        if self._covers_all and taps > 1:
            return taps, every
        low, end = min(0, reach), self._sizes[self._place] + max(0, reach)
        return taps, range(max(every.start, low), min(every.stop, end))

    def _ends(self, first_tap: int) -> tuple[range, ...]:
        every, (_, own) = self._positions(first_tap), self._span(first_tap)
        return (range(every.start, own.start), range(own.stop, every.stop)) if own else (every,)

    def _landing(self, u: Affine, low: int, residue: Affine, first_tap: int) -> Affine:
        terms = line(u, self._a, 0).terms + line(residue, self._b, 0).terms
        return Affine(terms, self._a * low + self._b * first_tap + self._offset)


def _gaps(firsts: range, step: int, end: int, sizes: Indices) -> Iterator[Residue]:
    """Pieces that cover `range(first, end, step)` for each first. The later ones may be shorter."""
    longer = (end - 1 - firsts.start) % step + 1
    for run in filter(None, (firsts[:longer], firsts[longer:])):
        along = line(sizes.like("i", len(range(run.start, end, step))), step, 0)
        yield Residue(Affine(along.terms + sizes.like("i", len(run)).terms, run.start), None)


def _of_one_index(
    subscript: Affine, extent: int, sizes: Indices, covers_all: bool
) -> Iterator[Residue]:
    if subscript.index and sizes[subscript.index] == extent:
        yield Residue(subscript, {})
        return
    index, step = subscript.terms[0] if subscript.terms else ("i", 1)
    low, high = inside(step, subscript.offset, sizes[index] if subscript.terms else 1, extent)
    first = min(step * x + subscript.offset for x in (low, high)) if low <= high else extent
    end = first + abs(step) * (high - low) + 1 if low <= high else extent
    if low <= high:
        kept = sizes.like(index, high - low + 1)
        values = {index: line(kept, 1, low)} if subscript.terms else {}
        yield Residue(line(kept, step, step * low + subscript.offset), values)
    if covers_all:
        yield from _gaps(range(first + 1, min(first + abs(step), end)), abs(step), end, sizes)
        for start, number in ((0, first), (end, extent - end)):
            if number:
                yield Residue(line(sizes.like(index, number), 1, start), None)


def inside(step: int, start: int, size: int, extent: int) -> tuple[int, int]:
    """Returns the first and last i below `size` for which `step * i + start` lies in the axis."""
    if step < 0:
        step, start = -step, extent - 1 - start
    return max(0, -(start // step)), min(size - 1, (extent - 1 - start) // step)


def unrolled_indices(output: Access, sizes: Sizes) -> list[str]:
    """Returns all but the longest index of each axis."""
    fixed: list[str] = []
    for subscript in output.subscripts:
        free = sorted((x for x, _ in subscript.terms if x not in fixed), key=sizes.__getitem__)
        fixed += free[:-1]
    return fixed


def unrolled(
    statement: Statement, shape: Shape, sizes: Indices, is_limited: bool
) -> Iterator[Statement]:
    """Yields one piece of a scatter for each value of its unrolled indices."""
    fixed = unrolled_indices(statement.output, sizes)
    if is_limited:
        _check_count(statement, prod(sizes[index] for index in fixed))
    for numbers in product(*(range(sizes[index]) for index in fixed)):
        piece = substituted(
            statement, {x: Affine((), n) for x, n in zip(fixed, numbers, strict=True)}
        )
        ranges = {index: (0, sizes[index] - 1) for index in piece.output.indices}
        for subscript, extent in zip(piece.output.subscripts, shape, strict=True):
            index, step = subscript.terms[0] if subscript.terms else ("", 1)
            low, high = inside(step, subscript.offset, sizes.get(index, 1), extent)
            least, most = ranges.get(index, (0, 0))
            ranges[index] = max(least, low), min(most, high)
        if all(low <= high for low, high in ranges.values()):
            ranges.pop("", None)
            yield substituted(
                piece,
                {
                    x: line(sizes.like(x, high - low + 1), 1, low)
                    for x, (low, high) in ranges.items()
                },
            )


def _check_count(
    statement: Statement, pieces: int, what: str = "passes", limit: int = MAX_PIECES
) -> None:
    if pieces > limit:
        raise ValueError(
            f"the scatter into {statement.output} takes {pieces:,} {what}; the limit is {limit:,}"
        )
