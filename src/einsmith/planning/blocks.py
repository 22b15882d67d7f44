"""Plans a product of block-sparse tensors. Each step is one launch, over a table of block products.

The tables are made by sorting and searching arrays of keys, so no Python runs for each block.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from einsmith.frontends.equation import RESULT, Equation, operand_name
from einsmith.frontends.subscripts import Labels
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.ir.blocks import BlockLayout
from einsmith.ir.dtypes import Array, DType
from einsmith.ir.layouts import Layout
from einsmith.planning.order import Strategy
from einsmith.planning.pairwise import numbered, split_into_pairs

MOST_PRODUCTS = 10**8  # Planning so many in one step takes some 6 GB.

Cuts = Mapping[str, tuple[int, ...]]  # Each index has the extents of its blocks.
AnyLayout = BlockLayout | Layout


class LabelledBlocks(NamedTuple):
    """Some blocks of a tensor, with a distinct index for each axis."""

    labels: Labels
    layout: BlockLayout

    def codes(self, indices: Sequence[str], cuts: Cuts) -> Array:
        """Numbers each block by its key along those indices. One that it lacks counts as 0."""
        *weights, total = accumulate([len(cuts[x]) for x in reversed(indices)], mul, initial=1)
        weight = dict(zip(reversed(indices), weights, strict=True))
        kind = np.int64 if total < 1 << 62 else object
        return np.asarray(
            self.layout.keys @ np.array([weight.get(x, 0) for x in self.labels], kind)
        )

    def axis_of(self, index: str) -> int:
        return self.labels.index(index) if index in self.labels else -1

    def taken(self, rows: Array) -> "LabelledBlocks":
        own = self.layout
        return self._replace(
            layout=BlockLayout(own.sizes, own.keys[rows], own.table[rows], own.elements)
        )


@dataclass(frozen=True, slots=True, eq=False)
class BlockProducts:
    """One step. Block `n` of C sums the products from `starts[n]` up to `starts[n + 1]`."""

    statement: Statement
    a: LabelledBlocks
    b: LabelledBlocks  # A step with one factor has a single block here, of rank 0.
    c: LabelledBlocks
    in_a: Array  # Each product has the number of its block in A, and in B.
    in_b: Array
    starts: Array
    multiply_adds: Array  # These are for each product, as floats.

    @property
    def groups(self) -> list[list[str]]:
        """Returns the indices of the batch, M, N and K."""
        groups: list[list[str]] = [[], [], [], []]
        a, b, c = self.a.labels, self.b.labels, self.c.labels
        for index in dict.fromkeys(c + a + b):
            group = 3 if index not in c else 1 if index not in b else 0 if index in a else 2
            groups[group].append(index)
        return groups

    @property
    def bytes(self) -> int:
        tables = sum(x.layout.table.nbytes + x.layout.keys.nbytes for x in (self.a, self.b, self.c))
        return tables + 3 * self.in_a.nbytes


_ONE = LabelledBlocks((), BlockLayout.packed((), np.zeros((1, 0), np.int64)))


def cuts_of(tensors: Iterable[tuple[str, Labels, object]]) -> Cuts:
    """Raises a ValueError that names the axes if their blocks do not line up."""
    found: dict[str, tuple[tuple[int, ...], str, int]] = {}
    for name, labels, layout in tensors:
        for axis, sizes in enumerate(layout.sizes if isinstance(layout, BlockLayout) else ()):
            first, other, other_axis = found.setdefault(labels[axis], (sizes, name, axis))
            if first != sizes:
                index = f" along index {labels[axis]!r}" * labels[axis].isalpha()
                raise ValueError(
                    f"the blocks do not line up{index}: axis {other_axis} of {other} has "
                    f"{_difference(first, sizes)}, but axis {axis} of {name} has "
                    f"{_difference(sizes, first)}"
                )
    return {label: sizes for label, (sizes, _, _) in found.items()}


def _difference(own: tuple[int, ...], other: tuple[int, ...]) -> str:
    if len(own) <= 12:
        return f"sizes {list(own)}"
    at = next((at for at, (x, y) in enumerate(zip(own, other, strict=False)) if x != y), None)
    return f"{len(own)} blocks" if at is None else f"{own[at]} for the size of block {at}"


def block_steps(
    equation: Equation,
    layouts: Sequence[AnyLayout],
    result: AnyLayout | None,
    cuts: Cuts,
    dtype: DType,
    strategy: Strategy,
) -> list[BlockProducts]:
    """Without a `result`, the last step's C is packed, and has only the blocks that it writes."""
    sizes, names = equation.sizes, list(map(operand_name, range(len(layouts))))
    whole: Cuts = {index: (extent,) for index, extent in sizes.items()}
    tensors: dict[str, tuple[Labels, AnyLayout]] = {}
    for name, labels, layout in zip(names, equation.inputs, layouts, strict=True):
        tensors[name] = _without_repeats(labels, layout, sizes)

    steps = []
    for statement in _in_pairs(tensors, equation, dtype, strategy):
        output, factors = statement.output, [tensors[x.tensor] for x in statement.factors]
        place = result if output.tensor == RESULT else None
        own: Cuts = {**whole, **cuts}
        is_dense = all(isinstance(x, Layout) for _, x in factors) and 0 not in sizes.values()
        if is_dense and output.tensor != RESULT:
            # Dense tensors are multiplied whole, and cut only where they meet blocks.
            own, place = whole, Layout.contiguous(tuple([sizes[x] for x in output.indices]), dtype)
        steps.append(_products(statement, factors, place, own))
        tensors[output.tensor] = output.indices, place or steps[-1].c.layout
    return steps


def _in_pairs(
    tensors: Mapping[str, tuple[Labels, AnyLayout]],
    equation: Equation,
    dtype: DType,
    strategy: Strategy,
) -> list[Statement]:
    """The order is the one that dense tensors of these shapes would take."""
    factors = [Access(name, tuple(map(Affine.of, x)), dtype) for name, (x, _) in tensors.items()]
    output = Access(RESULT, tuple(map(Affine.of, equation.output)), dtype)
    strides = {x.tensor: tuple(range(len(x.subscripts), 0, -1)) for x in (*factors, output)}
    product = Statement(output, (Term(tuple(factors)),))
    return split_into_pairs(product, equation.sizes, strides, strategy, numbered("t", dtype))


def _without_repeats(
    labels: Labels, layout: AnyLayout, sizes: Mapping[str, int]
) -> tuple[Labels, AnyLayout]:
    """A repeated index takes a diagonal, and a dense axis of extent 1 is broadcast."""
    distinct = tuple(dict.fromkeys(labels))
    if isinstance(layout, Layout):
        strides = dict.fromkeys(distinct, 0)
        for label, extent, stride in zip(labels, layout.shape, layout.strides, strict=True):
            strides[label] += stride * (extent != 1)
        shape = tuple([sizes[label] for label in distinct])
        return distinct, Layout(shape, tuple(strides.values()), layout.dtype)
    if distinct == labels:
        return labels, layout
    axes = list(map(labels.index, distinct))
    rows = (layout.keys == layout.keys[:, list(map(labels.index, labels))]).all(1)
    summing = np.array([[x == y for y in distinct] for x in labels], np.int64)
    table = np.column_stack([layout.offsets, layout.extents[:, axes], layout.strides @ summing])
    own = tuple([layout.sizes[axis] for axis in axes])
    return distinct, BlockLayout(own, layout.keys[rows][:, axes], table[rows], layout.elements)


def _cut(labels: Labels, layout: AnyLayout, partner: LabelledBlocks, cuts: Cuts) -> LabelledBlocks:
    """Of a dense tensor it returns only the blocks that meet one of its partner's."""
    if isinstance(layout, BlockLayout):
        return LabelledBlocks(labels, layout)
    shared = [index for index in labels if index in partner.labels]
    _, rows = np.unique(partner.codes(shared, cuts), return_index=True)
    free = [np.flatnonzero(cuts[index]) for index in labels if index not in shared]
    _check_count(len(rows) * prod(map(len, free)))
    grid = np.meshgrid(rows, *free, indexing="ij", copy=False)
    keys, others = np.empty((grid[0].size, len(labels)), np.int64), iter(grid[1:])
    for axis, index in enumerate(labels):
        at = partner.axis_of(index)
        keys[:, axis] = (next(others) if at < 0 else partner.layout.keys[grid[0], at]).ravel()
    return LabelledBlocks(
        labels, BlockLayout.within(layout, tuple([cuts[x] for x in labels]), keys)
    )


def _check_count(products: int) -> None:
    if products > MOST_PRODUCTS:
        raise ValueError(
            f"one step would take {products:,} products of blocks, and the most is "
            f"{MOST_PRODUCTS:,}: use larger blocks"
        )


def _products(
    statement: Statement,
    factors: Sequence[tuple[Labels, AnyLayout]],
    place: AnyLayout | None,
    cuts: Cuts,
) -> BlockProducts:
    first, (b_labels, b_layout) = (*factors, _ONE)[:2]
    partner = LabelledBlocks(b_labels, b_layout) if isinstance(b_layout, BlockLayout) else _ONE
    b = _cut(b_labels, b_layout, a := _cut(*first, partner, cuts), cuts)
    shared = [index for index in a.labels if index in b.labels]
    in_a, in_b = _matches(a.codes(shared, cuts), b.codes(shared, cuts))

    labels = statement.output.indices
    only_b = b._replace(labels=tuple(["" if x in shared else x for x in b.labels]))
    codes = a.codes(labels, cuts)[in_a] + only_b.codes(labels, cuts)[in_b]
    order = codes.argsort(kind="stable")
    in_a, in_b, codes = in_a[order], in_b[order], codes[order]
    is_start = np.ones(len(codes) + 1, bool)
    is_start[1:-1] = codes[1:] != codes[:-1]
    starts = is_start.nonzero()[0]

    firsts, sizes = starts[:-1], tuple([cuts[index] for index in labels])
    both = np.concatenate([a.layout.keys[in_a[firsts]], b.layout.keys[in_b[firsts]]], 1)
    keys = both.take(list(map((a.labels + b.labels).index, labels)), 1)
    if isinstance(place, BlockLayout):
        c = _among(LabelledBlocks(labels, place), codes[firsts], keys, cuts)
    elif place:
        c = LabelledBlocks(labels, BlockLayout.within(place, sizes, keys))
    else:
        c = LabelledBlocks(labels, BlockLayout.packed(sizes, keys))
    own_axes = [axis for axis, index in enumerate(b.labels) if index not in shared]
    columns = b.layout.extents.take(own_axes, 1).prod(1, float)
    multiply_adds = a.layout.extents.prod(1, float)[in_a] * columns[in_b]
    return BlockProducts(statement, a, b, c, in_a, in_b, starts, multiply_adds)


def _matches(first: Array, second: Array) -> tuple[Array, Array]:
    """Returns every pair of places at which the two arrays hold the same value."""
    order = second.argsort(kind="stable")
    ranked = second[order]
    low = ranked.searchsorted(first)
    counts = ranked.searchsorted(first, "right") - low
    _check_count(total := int(counts.sum()))
    shifts = (low + counts - counts.cumsum()).repeat(counts)
    return np.arange(len(first)).repeat(counts), order[np.arange(total) + shifts]


def _among(out: LabelledBlocks, codes: Array, keys: Array, cuts: Cuts) -> LabelledBlocks:
    found, rows = _matches(codes, out.codes(out.labels, cuts))
    if len(found) < len(codes):
        missing = tuple(np.delete(keys, found, 0)[0].tolist())
        raise ValueError(f"the result has block {missing}, which out lacks")
    return out.taken(rows)
