"""Cuts a statement at the borders of an image, so that its pieces multiply no padding.

In `y[p] = sum(x[p + r - 1] * w[r])`, the first and the last p each become a piece with two values
of r, and the rest a piece with all three. Pieces write disjoint parts of the output.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby, product
from math import prod
from typing import NamedTuple

from einsmith.ir import Sizes, Statement
from einsmith.planning.rewriting import Indices
from einsmith.planning.scatters import inside
from einsmith.planning.view import Laid
from einsmith.planning.windows import Window, narrowed, windows_of

_WIDEST_BORDER = 1024


class Border(NamedTuple):
    kept: str
    summed: str
    pieces: list[tuple[range, range]]  # the values of each


def useful_share(borders: Sequence[Border], sizes: Sizes) -> float:
    """Of the products, those that are not with padding."""
    return prod(
        sum(len(kept) * len(summed) for kept, summed in x.pieces) / sizes[x.kept] / sizes[x.summed]
        for x in borders
    )


def borders_of(statement: Statement, sizes: Sizes, layouts: Mapping[str, Laid]) -> list[Border]:
    """Those that can be cut independently of each other, with the most padding first."""
    found: list[Border] = []
    for window in windows_of(statement):
        factor, taken = statement.factors[window.factor], {x for y in found for x in y[:2]}
        if window.axis in factor.bounded and taken.isdisjoint((window.kept, window.summed)):
            start = factor.subscripts[window.axis].offset
            if pieces := _pieces(window, start, layouts[factor.tensor].shape[window.axis], sizes):
                found.append(Border(window.kept, window.summed, pieces))
    return sorted(found, key=lambda border: useful_share([border], sizes))


def _pieces(window: Window, start: int, extent: int, sizes: Sizes) -> list[tuple[range, range]]:
    places, taps = sizes[window.kept], sizes[window.summed]
    reach = window.summed_step * (taps - 1)
    low, high = inside(window.kept_step, start + min(0, reach), places, extent - abs(reach))
    whole = range(low, high + 1) if low <= high else range(0)
    if places - len(whole) > _WIDEST_BORDER:
        return []

    def taps_at(place: int) -> range:
        first, last = inside(window.summed_step, start + window.kept_step * place, taps, extent)
        return range(first, last + 1) or range(1)  # a sum of nothing reads one zero

    pieces = [(whole, range(taps))] if whole else []
    for side in (range(whole.start), range(whole.stop, places)):
        for values, (first, *others) in groupby(side, taps_at):
            pieces.append((range(first, first + 1 + len(others)), values))
    return sorted(pieces, key=lambda piece: piece[0].start)


def cut_at(
    statement: Statement, borders: Sequence[Border], sizes: Indices, layouts: Mapping[str, Laid]
) -> list[Statement]:
    options = [[dict(zip(x[:2], piece, strict=True)) for piece in x.pieces] for x in borders]
    return [
        narrowed(statement, {index: x for y in each for index, x in y.items()}, sizes, layouts)
        for each in product(*options)
    ]
