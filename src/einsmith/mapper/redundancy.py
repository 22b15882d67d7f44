"""Rewrites a model's products so that copies are read once, and masked work can be skipped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Sizes, Statement
from einsmith.models.graph import Contraction
from einsmith.models.graph.redundancy import Mask, Repeats, by_axis, in_common
from einsmith.planning.rewriting import map_accesses

MAX_BAND_SHAPES = 8
_MAX_BANDS = 1024


def copied_digits(product: Contraction) -> tuple[dict[str, list[tuple[str, set[str]]]], Sizes]:
    """Splits each index along which a factor repeats into digits, the highest first.

    Each digit is paired with the factors that repeat along it. The sizes include the digits'.
    """
    statement, sizes = product.statement, dict(product.sizes)
    if not all(x.index for y in (*statement.reads, statement.output) for x in y.subscripts):
        return {}, sizes
    along: dict[str, dict[str, Repeats]] = {}
    for factor in statement.factors:
        axes = by_axis(product.repeats.get(factor.tensor, ()), product.shapes[factor.tensor])
        for subscript, repeats in zip(factor.subscripts, axes, strict=True):
            is_diagonal = factor.subscripts.count(subscript) > 1
            along.setdefault(str(subscript), {})[factor.tensor] = () if is_diagonal else repeats
    spare = (name for at in count(1) if (name := f"r{at}") not in product.sizes)
    digits: dict[str, list[tuple[str, set[str]]]] = {}
    for index, factors in along.items():
        bounds = sorted({1, sizes[index], *(x for y in factors.values() for z in y for x in z)})
        spans = list(pairwise(bounds))[::-1]
        if index in product.masked_indices or any(high % low for low, high in spans):
            continue
        # If every factor repeats along a digit, the model computes one result many times.
        copies = [{x for x, own in factors.items() if in_common(own, (y,))} for y in spans]
        copies = [x if len(x) < len(factors) else set() for x in copies]
        if any(copies):
            names = [index, *(next(spare) for _ in spans[1:])]
            sizes |= {name: high // low for name, (low, high) in zip(names, spans, strict=True)}
            digits[index] = list(zip(names, copies, strict=True))
    return digits, sizes


def without_copies(product: Contraction) -> tuple[Statement, Sizes]:
    """Drops from each factor the digits along which it repeats."""
    digits, sizes = copied_digits(product)
    if not digits:
        return product.statement, sizes

    def split(access: Access) -> Access:
        own = (y for x in map(str, access.subscripts) for y in digits.get(x, [(x, set())]))
        names = (name for name, dropping in own if access.tensor not in dropping)
        return replace(access, subscripts=tuple(map(Affine.of, names)))

    return map_accesses(product.statement, split), sizes


class Band(NamedTuple):
    """Some adjacent queries, with all the keys that any of them sees."""

    first: int
    queries: int
    keys: int
    pairs: int  # These are the pairs of a query and a key that it sees.
    repeats: int  # This counts the bands that are like it.


def cuts_into_bands(mask: Mask) -> Iterator[list[Band]]:
    """Yields 1, 2, 4... bands, for as long as they leave out more and have few shapes."""
    total, least_work = len(mask.ends), None
    for power in range(min(total, _MAX_BANDS).bit_length()):
        height = ceil_div(total, 1 << power)
        firsts: dict[tuple[int, int, int], int] = {}
        shapes: Counter[tuple[int, int, int]] = Counter()
        for first in range(0, total, height):
            starts, ends = mask.starts[first : first + height], mask.ends[first : first + height]
            if (sees := ends > starts).any():
                keys = int(ends[sees].max() - starts[sees].min())
                shapes[shape := (len(ends), keys, int((ends - starts).sum()))] += 1
                firsts.setdefault(shape, first)
        work = sum(queries * keys * n for (queries, keys, _), n in shapes.items())
        if not shapes or len(shapes) > MAX_BAND_SHAPES:
            return
        if least_work is None or work < least_work:
            least_work = work
            yield [Band(firsts[shape], *shape, n) for shape, n in shapes.items()]
