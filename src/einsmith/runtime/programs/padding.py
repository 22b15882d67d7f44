"""Padding on a CPU: a kernel reads a slab of the operand, copied with zeros around it.

The slab has the operand's own size, not a window's worth for each output, and a large operand goes
through a slab at a time. The kernels then test no bounds, and can still read it in place.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from einsmith.frontends.equation import Shape
from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import index_strides, make_view
from einsmith.runtime.layout import Layout
from einsmith.targets.cpu.machine import this_machine

_BYTES_PER_THREAD = 3 << 20  # beside the 12 MiB of scratch that a kernel may use
_LEAST_REUSE = 8


class Padded(NamedTuple):
    statement: Statement  # reads the slabs, with no bounds
    slabs: dict[str, Access]  # what each holds
    layouts: dict[str, Layout]  # of the slabs
    blocks: dict[str, int]  # how many values of an index go into one slab, if not all


def _slab_shape(access: Access, sizes: Sizes) -> Shape:
    return tuple(high - low + 1 for low, high in (x.range(sizes) for x in access.subscripts))


def pad(statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int) -> Padded:
    slabs = {
        f"{x.tensor}'padded{at or ''}": x for at, x in enumerate(statement.factors) if x.bounded
    }
    blocks = _blocks(statement, sizes, layouts, threads)
    slab_layouts = {}
    for name, access in slabs.items():
        strides = layouts[access.tensor].strides
        nesting = sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]), -axis))
        shape = _slab_shape(access, {**sizes, **blocks})
        slab_layouts[name] = Layout.nested(shape, access.dtype, nesting)
    return Padded(reading_slabs(statement, slabs, {**sizes, **blocks}), slabs, slab_layouts, blocks)


def reading_slabs(statement: Statement, slabs: Mapping[str, Access], sizes: Sizes) -> Statement:
    """A slab starts at the least value of each subscript."""
    moved = {
        access: Access(
            name,
            tuple(Affine(x.terms, x.offset - x.range(sizes)[0]) for x in access.subscripts),
            access.dtype,
        )
        for name, access in slabs.items()
    }
    return replace(statement, terms=(Term(tuple(moved.get(x, x) for x in statement.factors)),))


def _blocks(
    statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> dict[str, int]:
    bounded = [factor for factor in statement.factors if factor.bounded]
    view, output = make_view(statement, sizes, layouts), statement.output
    room = threads * _BYTES_PER_THREAD
    if min(prod(axis.extent for axis in group) for group in (view.m, view.n)) < _LEAST_REUSE:
        # It is read so few times that L2 must keep it.
        room = min(room, threads * this_machine().l2_bytes // 2)

    def bytes_with(blocks: dict[str, int]) -> int:
        return sum(prod(_slab_shape(x, {**sizes, **blocks})) * x.dtype.itemsize for x in bounded)

    # Slabs along a summed index add up in the result, which must then be plain and small.
    may_add = statement.epilogue == TOTAL and summed_in(output.dtype) == output.dtype
    is_small = prod(sizes[index] for index in output.indices) * output.dtype.itemsize <= room
    spacing = {
        x: abs(step)
        for a in bounded
        for x, step in index_strides(a, layouts[a.tensor].strides).items()
    }
    indices = [x for x in spacing if may_add or x in output.indices]
    indices.sort(key=lambda x: (not is_small and x not in output.indices, -spacing[x] * sizes[x]))
    blocks: dict[str, int] = {}
    for index in indices:
        whole, least = bytes_with(blocks), bytes_with(blocks | {index: 1})
        if whole <= room:
            break
        most = max(1, 1 + (room - least) * (sizes[index] - 1) // (whole - least))
        blocks[index] = -(-sizes[index] // -(-sizes[index] // most))
    return blocks
