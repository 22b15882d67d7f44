"""Padding on a CPU: a kernel reads a slab of the operand, copied with zeros around it.

The slab has the operand's own size, not a window's worth for each output, and a large operand goes
through a slab at a time. The kernels then test no bounds, and can still read it in place.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.ir.statements import TOTAL
from einsmith.planning.rewriting import in_copy
from einsmith.planning.view import index_strides, make_view
from einsmith.targets.cpu.machine import this_machine

BYTES_PER_THREAD = 3 << 20  # beside the 12 MiB of scratch that a kernel may use
_LEAST_REUSE = 8
_MOST_COPIES = 3  # of each element, over all slabs


class Padded(NamedTuple):
    statement: Statement  # reads the slabs, with no bounds
    slabs: dict[str, Access]  # what each holds
    layouts: dict[str, Layout]  # of the slabs


def _slab_shape(access: Access, sizes: Sizes) -> Shape:
    return tuple(high - low + 1 for low, high in (x.range(sizes) for x in access.subscripts))


def laid_like(source: Layout, shape: Shape) -> Layout:
    nesting = sorted(range(len(shape)), key=lambda axis: (abs(source.strides[axis]), -axis))
    return Layout.nested(shape, source.dtype, nesting)


def pad(
    statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], blocks: dict[str, int]
) -> Padded:
    slabs = {
        f"{x.tensor}'padded{at or ''}": x for at, x in enumerate(statement.factors) if x.bounded
    }
    slab_layouts = {
        name: laid_like(layouts[access.tensor], _slab_shape(access, {**sizes, **blocks}))
        for name, access in slabs.items()
    }
    return Padded(reading_slabs(statement, slabs, {**sizes, **blocks}), slabs, slab_layouts)


def reading_slabs(statement: Statement, slabs: Mapping[str, Access], sizes: Sizes) -> Statement:
    """A slab starts at the least value of each subscript."""
    moved = {
        access: in_copy(access, name, [x.range(sizes)[0] for x in access.subscripts])
        for name, access in slabs.items()
    }
    return replace(statement, terms=(Term(tuple(moved.get(x, x) for x in statement.factors)),))


def adds_up_apart(statement: Statement, blocks: dict[str, int]) -> bool:
    """Slabs along a summed index add up in the result, but not under an epilogue or rounding."""
    return not _may_add(statement) and not blocks.keys() <= set(statement.output.indices)


def apart(statement: Statement, name: str) -> tuple[Statement, Statement]:
    """The whole sum, into a tensor of that name; and then the epilogue."""
    output = statement.output
    kept = [index for index in output.indices if index in statement.terms[0].indices]
    total = Access(name, tuple(map(Affine.of, kept)), summed_in(output.dtype))
    return Statement(total, statement.terms), replace(statement, terms=(Term((total,)),))


def _may_add(statement: Statement) -> bool:
    return (
        statement.epilogue == TOTAL and summed_in(statement.output.dtype) == statement.output.dtype
    )


def slab_blocks(
    statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> dict[str, int]:
    """How many values of an index go into one slab, if not all."""
    bounded = [factor for factor in statement.factors if factor.bounded]
    view, output = make_view(statement, sizes, layouts), statement.output
    room = threads * BYTES_PER_THREAD
    if min(prod(axis.extent for axis in group) for group in (view.m, view.n)) < _LEAST_REUSE:
        # It is read so few times that L2 must keep it.
        room = min(room, threads * this_machine().l2_bytes // 2)

    def bytes_with(blocks: dict[str, int]) -> int:
        return sum(prod(_slab_shape(x, {**sizes, **blocks})) * x.dtype.itemsize for x in bounded)

    def cut(indices: list[str]) -> dict[str, int]:
        blocks: dict[str, int] = {}
        for index in indices:
            whole, least = bytes_with(blocks), bytes_with(blocks | {index: 1})
            if whole <= room:
                break
            most = max(1, 1 + (room - least) * (sizes[index] - 1) // (whole - least))
            blocks[index] = ceil_div(sizes[index], ceil_div(sizes[index], most))
        return blocks

    def copied(blocks: dict[str, int]) -> int:
        return bytes_with(blocks) * prod(ceil_div(sizes[x], block) for x, block in blocks.items())

    spans = {
        x: abs(step) * sizes[x]
        for a in bounded
        for x, step in index_strides(a, layouts[a.tensor].strides).items()
    }
    widest_first = sorted(spans, key=lambda index: -spans[index])
    kept = [index for index in widest_first if index in output.indices]
    is_small = prod(sizes[index] for index in output.indices) * output.dtype.itemsize <= room
    blocks = cut(widest_first if is_small and _may_add(statement) else kept)
    if bytes_with(blocks) <= room and copied(blocks) <= _MOST_COPIES * bytes_with({}):
        return blocks
    # A wide window's halo is most of such a slab, so the sum is cut instead.
    summed_first = cut([index for index in widest_first if index not in kept] + kept)
    return min(cut(widest_first), summed_first, key=copied)
