"""Two ways to widen a convolution that has too few channels for a good matrix product.

Each makes a window's taps count as more channels of the operand that has no window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layouts
from einsmith.planning.rewriting import Indices, line, substituted, tightened
from einsmith.planning.scatters import inside
from einsmith.planning.view import index_strides
from einsmith.planning.windows import Declare, Window, narrowed, windows_of, with_subscript

_LEAST_ROWS = 192  # A chunk's matrix product keeps so many, where its channels are divided.
_LEAST_RUN = 16  # With so many elements, a kept index stays inside the intermediate's image.


def _uses(access: Access, index: str) -> list[int]:
    return [axis for axis, x in enumerate(access.subscripts) if index in dict(x.terms)]


def own_windows(statement: Statement) -> list[Window]:
    """Returns the windows that can be moved: only the other factor shares the summed index."""
    if len(statement.factors) != 2:
        return []
    return [
        x
        for x in windows_of(statement)
        for own, other in [statement.factors[:: -1 if x.factor else 1]]
        if _uses(own, x.kept) == _uses(own, x.summed) == [x.axis]
        and not _uses(other, x.kept)
        and _uses(other, x.summed)
    ]


def channels(statement: Statement, windowed: int, sizes: Sizes) -> int:
    """Returns how many outputs share each element of that factor, leaving its windows aside."""
    own = statement.factors[windowed].indices
    return prod(sizes[index] for index in statement.output.indices if index not in own)


def can_move(statement: Statement, window: Window, sizes: Sizes, layouts: Layouts) -> bool:
    """The taps are kept, as in a filter's gradient; and past its ends the other factor is zero."""
    other = statement.factors[1 - window.factor]
    axis, *more = _uses(other, window.summed)
    period = window.summed_step // gcd(window.kept_step, window.summed_step)
    return (
        not more
        and other.subscripts[axis].index == window.summed
        and layouts[other.tensor].shape[axis] == sizes[window.summed] >= 2 * sizes[window.kept]
        and 0 < period < sizes[window.kept]
    )


def with_taps_moved(
    statement: Statement, windows: Sequence[Window], sizes: Indices, layouts: Layouts
) -> list[Statement]:
    """`w[r] = sum(y[p] * x[p + r])` becomes `w[r] = sum(y[h - r] * x[h])`.

    With a stride, the taps that reach one residue of x's positions make a piece.
    """
    pieces = [statement]
    for window in windows:
        pieces = [x for piece in pieces for x in _moved(piece, window, sizes, layouts)]
    return pieces


def _moved(
    statement: Statement, window: Window, sizes: Indices, layouts: Layouts
) -> Iterator[Statement]:
    at, axis, tap, tap_step, place, step = window
    period, slope = (x // gcd(tap_step, step) for x in (step, tap_step))
    extent = layouts[statement.factors[at].tensor].shape[axis]
    for first in range(period):
        taps = range(first, sizes[tap], period)
        piece = substituted(statement, {tap: sizes.over(tap, taps)})
        own, other = piece.factors[:: -1 if at else 1]
        reach = slope * (len(taps) - 1)
        start = own.subscripts[axis].offset + step * min(0, reach)
        low, high = inside(step, start, sizes[place] + abs(reach), extent)
        places = sizes.like(place, max(1, high - low + 1))
        back = [(index, -slope) for index, _ in sizes.over(tap, taps).terms]
        own = with_subscript(own, axis, line(places, step, start + step * low), True)
        behind = Affine((*places.terms, *back), low + min(0, reach))
        other = with_subscript(other, _uses(other, place)[0], behind, True)
        factors = [tightened(x, layouts[x.tensor].shape, sizes) for x in (own, other)]
        yield replace(piece, terms=(Term(tuple(factors[:: -1 if at else 1])),))


def can_multiply_first(window: Window) -> bool:
    """Otherwise a stride would skip most of the products."""
    return window.summed_step % window.kept_step == 0


def multiplied_first(
    statement: Statement,
    windows: Sequence[Window],
    sizes: Indices,
    layouts: Layouts,
    most_bytes: int,
    most_chunks: int,
    declare: Declare,
) -> list[Statement]:
    """`y[p] = sum(x[c, p + r] * w[c, r])` becomes `t[r, h] = sum(x[c, h] * w[c, r])` and
    `y[p] = sum(t[r, p + r])`, a chunk of y at a time. Empty if that takes too many chunks.
    """
    image = {x.kept for x in windows_of(statement)}
    nesting = _nesting(statement, windows, image, sizes, layouts)
    blocks = _chunk_blocks(statement, windows, image, nesting, sizes, most_bytes)
    if not blocks or prod(ceil_div(sizes[x], n) for x, n in blocks.items()) > most_chunks:
        return []
    ranges = [
        [range(sizes[index])[start : start + block] for start in range(0, sizes[index], block)]
        for index, block in blocks.items()
    ]
    statements = []
    for chunk in (dict(zip(blocks, each, strict=True)) for each in product(*ranges)):
        now = {x: sizes.over(x, chunk.get(x) or range(sizes[x])).terms for x in nesting}
        axes = {x: Affine(terms) for x, terms in now.items()}
        reading, piece = dict(axes), narrowed(statement, chunk, sizes, layouts)
        factors, shape = list(piece.factors), {x: len(chunk.get(x) or range(sizes[x])) for x in now}
        for at, axis, kept, kept_step, _, _ in windows:
            subscript, step = factors[at].subscripts[axis], abs(kept_step)
            least, most = subscript.range(sizes)
            extent = layouts[factors[at].tensor].shape[axis]
            low, high = inside(step, least, (most - least) // step + 1, extent)
            start, shape[kept] = least + step * low, max(1, high - low + 1)
            axes[kept] = sizes.sized(f"{kept}'at", shape[kept])
            positions = line(axes[kept], step, start)
            factors[at] = with_subscript(factors[at], axis, positions, low > high)
            steps = tuple((index, each // step) for index, each in subscript.terms)
            reading[kept] = Affine(steps, (subscript.offset - start) // step)
        dtype, extents = summed_in(statement.output.dtype), tuple(shape.values())
        products = Access(declare(extents, dtype), tuple(axes.values()), dtype)
        every = frozenset(range(len(extents)))
        shifted = replace(products, subscripts=tuple(reading.values()), bounded=every)
        statements += [
            Statement(products, (Term(tuple(factors)),)),
            replace(piece, terms=(Term((tightened(shifted, extents, sizes),)),)),
        ]
    return statements


def _nesting(
    statement: Statement,
    windows: Sequence[Window],
    image: set[str],
    sizes: Sizes,
    layouts: Layouts,
) -> list[str]:
    """Returns the intermediate's indices, outermost first. A kept one spans its window too."""
    strides = index_strides(statement.output, layouts[statement.output.tensor].strides)
    kept = sorted(strides, key=lambda index: -abs(strides[index]))
    end = 1 + max(at for at, index in enumerate(kept) if index in image)
    outer, inner = kept[:end], kept[end:]
    is_run = prod(sizes[index] for index in inner) >= _LEAST_RUN
    return [*(x.summed for x in windows), *(kept if is_run else inner + outer)]


def _chunk_blocks(
    statement: Statement,
    windows: Sequence[Window],
    image: set[str],
    nesting: list[str],
    sizes: Sizes,
    most_bytes: int,
) -> dict[str, int]:
    """Returns how many values of each kept index go into a chunk; empty if none fit."""
    halos = {x.kept: abs(x.summed_step // x.kept_step) * (sizes[x.summed] - 1) for x in windows}
    lengths = {index: sizes[index] + halos.get(index, 0) for index in nesting}
    room = most_bytes // summed_in(statement.output.dtype).itemsize
    own, blocks = statement.factors[windows[0].factor].indices, {}
    taps, kept = prod(sizes[x.summed] for x in windows), nesting[len(windows) :]
    for index in sorted(kept, key=lambda x: (x in image, x not in own)):
        halo = halos.get(index, 0)
        least = max(1, 2 * halo) if index in own else ceil_div(_LEAST_ROWS, taps)
        most = max(least, room // (prod(lengths.values()) // lengths[index]) - halo)
        blocks[index] = ceil_div(sizes[index], ceil_div(sizes[index], most))
        lengths[index] = blocks[index] + halo
        if prod(lengths.values()) <= room:
            return blocks
    return {}
