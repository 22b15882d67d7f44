"""Cuts a statement at the borders of an image, so that its pieces multiply no padding.

In `y[p] = sum(x[p + r - 1] * w[r])`, the first and the last p each become a piece with two values
of r, and the rest a piece with all three. Those pieces write disjoint parts of the output. Where
p is summed instead, as in a filter's gradient, the same pieces must be added up.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, product
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layouts
from einsmith.planning.rewriting import Indices, clearing
from einsmith.planning.scatters import inside
from einsmith.planning.view import index_strides
from einsmith.planning.windows import Declare, Window, narrowed, windows_of, with_subscript

_WIDEST_BORDER = 1024


class Border(NamedTuple):
    place: str  # The pieces share out this index's values.
    tap: str
    pieces: list[tuple[range, range]]  # Each has its places and its taps.


def useful_share(borders: Sequence[Border], sizes: Sizes) -> float:
    """Returns the share of the products that are not with padding."""
    return prod(
        sum(len(places) * len(taps) for places, taps in x.pieces) / sizes[x.place] / sizes[x.tap]
        for x in borders
    )


def borders_of(
    statement: Statement, sizes: Sizes, layouts: Layouts, cuts_sums: bool = False
) -> list[Border]:
    """Returns the borders that can be cut independently, those with the most padding first."""
    found: list[Border] = []
    for window in windows_of(statement):
        factor, taken = statement.factors[window.factor], {x for y in found for x in y[:2]}
        if window.axis in factor.bounded and taken.isdisjoint((window.kept, window.summed)):
            start = factor.subscripts[window.axis].offset
            extent = layouts[factor.tensor].shape[window.axis]
            if border := _border(window, start, extent, sizes, cuts_sums):
                found.append(border)
    return sorted(found, key=lambda border: useful_share([border], sizes))


def _border(window: Window, start: int, extent: int, sizes: Sizes, cuts_sum: bool) -> Border | None:
    terms = (window.kept, window.kept_step), (window.summed, window.summed_step)
    (place, step), (tap, tap_step) = terms[:: -1 if cuts_sum else 1]
    reach = tap_step * (sizes[tap] - 1)
    low, high = inside(step, start + min(0, reach), sizes[place], extent - abs(reach))
    whole = range(low, high + 1) if low <= high else range(0)
    if sizes[place] - len(whole) > _WIDEST_BORDER or (cuts_sum and not whole):
        return None

    def taps_at(value: int) -> range:
        first, last = inside(tap_step, start + step * value, sizes[tap], extent)
        return range(first, last + 1)

    pieces = [(whole, range(sizes[tap]))] if whole else []
    for side in (range(whole.start), range(whole.stop, sizes[place])):
        for taps, (first, *others) in groupby(side, taps_at):
            if taps or not cuts_sum:  # An output that meets only padding reads one zero.
                pieces.append((range(first, first + 1 + len(others)), taps or range(1)))
    return Border(place, tap, sorted(pieces, key=lambda piece: piece[0].start))


def cut_at(
    statement: Statement, borders: Sequence[Border], sizes: Indices, layouts: Layouts
) -> list[Statement]:
    options = [[dict(zip(x[:2], piece, strict=True)) for piece in x.pieces] for x in borders]
    return [
        narrowed(statement, {index: x for y in each for index, x in y.items()}, sizes, layouts)
        for each in product(*options)
    ]


def summed_in_pieces(
    statement: Statement,
    borders: Sequence[Border],
    sizes: Indices,
    layouts: Layouts,
    declare: Declare,
) -> list[Statement]:
    """Cuts a sum at its borders. Each piece has a result of its own, and those are added up."""
    window = next(x for x in windows_of(statement) if x.summed == borders[0].place)
    factor, used = statement.factors[window.factor], statement.terms[0].indices
    strides = index_strides(factor, layouts[factor.tensor].strides)
    kept = [index for index in statement.output.indices if index in used]
    kept.sort(key=lambda index: -abs(strides.get(index) or inf))
    count, dtype = prod(len(x.pieces) for x in borders), summed_in(statement.output.dtype)
    name = declare((count, *(sizes[index] for index in kept)), dtype)
    parts = Access(name, (sizes.like("part", count), *map(Affine.of, kept)), dtype)
    summing = Statement(parts, statement.terms)
    pieces = [
        replace(x, output=with_subscript(x.output, 0, Affine((), at), is_bounded=False))
        for at, x in enumerate(cut_at(summing, borders, sizes, layouts))
    ]
    return [clearing(parts), *pieces, replace(statement, terms=(Term((parts,)),))]
