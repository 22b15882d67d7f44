"""Padding for kernels that test no bounds: they read a slab, copied with zeros around it.

A slab has the operand's own size, not a window's worth for each output, and a large operand goes
through one a part at a time. A direct convolution pads for itself, and is taken if it is cheaper.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.layouts import Layouts, Shape
from einsmith.ir.sizes import Size, guided
from einsmith.planning.loops import LoopBuilder, RunTimeSizes, can_add_in_tiles, sum_and_epilogue
from einsmith.planning.pad_view import make_pad_view
from einsmith.planning.plan import PlanNode, in_order
from einsmith.planning.rewriting import clearing, in_copy, line, substituted
from einsmith.planning.target import Target, Traits
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import index_strides, make_view

_LEAST_REUSE = 8
_MOST_COPIES = 3  # All slabs together may copy each element so many times.


class PaddingChoice(NamedTuple):
    """The cheapest way to run a statement: as it stands, directly, or in blocks."""

    cycles: float
    launches: int = 1
    direct: Statement | None = None  # It has bounds on every axis that a window slides along.
    blocks: dict[str, int] | None = None  # A slab takes so many values of each of these indices.
    copied_share: float = 0  # Filling the slabs takes this share of the cycles.


def sliding_axes(access: Access) -> frozenset[int]:
    return access.bounded | {axis for axis, x in enumerate(access.subscripts) if len(x.terms) > 1}


def has_windows(statement: Statement) -> bool:
    return any(map(sliding_axes, statement.factors))


def best_padding(
    statement: Statement, sizes: Sizes, layouts: Layouts, target: Target
) -> PaddingChoice:
    traits = target.traits
    if not traits.has_fixed_sizes:
        own = {x.tensor: layouts[x.tensor] for x in (*statement.reads, statement.output)}
        statement, sizes, layouts = guided((statement, dict(sizes), own))
    is_bare = not traits.slab_bytes or make_pad_view(statement, sizes, layouts)
    if is_bare or not any(factor.bounded for factor in statement.factors):
        best = PaddingChoice(target.kernel_cycles(statement, sizes, layouts))
    elif traits.slab_bytes == inf:
        return _priced_slabs(statement, {}, sizes, layouts, target)
    else:
        blocks = slab_blocks(statement, sizes, layouts, traits)
        best = _priced_slabs(statement, blocks, sizes, layouts, target)
    if is_bare or not traits.has_fixed_sizes or not _has_plain_windows(statement):
        return best
    factors = tuple(replace(x, bounded=sliding_axes(x)) for x in statement.factors)
    direct = replace(statement, terms=(Term(factors),))
    cycles = target.kernel_cycles(direct, sizes, layouts)
    return PaddingChoice(cycles, direct=direct) if cycles < best.cycles else best


def _has_plain_windows(statement: Statement) -> bool:
    """A direct convolution copies a box, so an index of a window may move along no other axis."""
    windowed = [x for x in statement.factors if sliding_axes(x)]
    uses = [sum(len(y.terms) for y in x.subscripts) for x in windowed]
    return bool(windowed) and uses == [len(x.indices) for x in windowed]


def _priced_slabs(
    statement: Statement, blocks: dict[str, int], sizes: Sizes, layouts: Layouts, target: Target
) -> PaddingChoice:
    own = {x.tensor: layouts[x.tensor] for x in (*statement.reads, statement.output)}
    tensors = Tensors({x: sizes[x] for x in statement.terms[0].indices + statement.kept}, own)
    tensors.sizes.update(blocks)
    steps = with_slabs(statement, tensors)
    each = [target.kernel_cycles(x, tensors.sizes, tensors.layouts) for x in steps]
    count = prod(ceil_div(sizes[index], block) for index, block in blocks.items())
    whole = sum(each) * prod(sizes[index] / block for index, block in blocks.items())
    return PaddingChoice(whole, count * len(steps), None, blocks, sum(each[:-1]) / (sum(each) or 1))


def with_slabs(
    statement: Statement, tensors: Tensors, named: Callable[[int], int] = lambda extent: extent
) -> list[Statement]:
    """Returns a copy for each factor that has bounds, and then the statement on those copies."""
    copies, factors = [], list(statement.factors)
    for at, factor in enumerate(factors):
        if factor.bounded:
            starts = [subscript.range(tensors.sizes)[0] for subscript in factor.subscripts]
            shape = tuple(map(named, _slab_shape(factor, tensors.sizes)))
            copies.append(padded_copy(factor, starts, shape, tensors))
            factors[at] = in_copy(factor, copies[-1].output.tensor, starts)
    return [*copies, replace(statement, terms=(Term(tuple(factors)),))]


def padded_copy(source: Access, starts: list[int], shape: Shape, tensors: Tensors) -> Statement:
    """Returns a statement that copies a box of that shape, which may leave its source."""
    name = tensors.shaped_like(source, source.dtype, shape, "padded")
    copy = Access(name, tensors.sizes.spanning(shape), source.dtype)
    places = tuple(line(x, 1, start) for x, start in zip(copy.subscripts, starts, strict=True))
    return Statement(copy, (Term((replace(source, subscripts=places, conjugate=False),)),))


def through_slabs(
    statement: Statement,
    blocks: dict[str, int],
    loops: LoopBuilder,
    launch: Callable[[Statement], PlanNode],
) -> PlanNode:
    """Returns the loops that fill each slab in turn, and run the statement on it."""
    tensors, start = loops.tensors, []
    if not blocks.keys() <= set(statement.output.indices):
        if not can_add_in_tiles(statement):
            summing, finishing = sum_and_epilogue(statement, tensors)
            return in_order([through_slabs(summing, blocks, loops, launch), launch(finishing)])
        start = [] if statement.accumulates else [launch(clearing(statement.output))]
        statement = replace(statement, accumulates=True)

    def nest(tiles: dict[str, Affine]) -> PlanNode:
        if len(tiles) == len(blocks):
            return _on_slabs(substituted(statement, tiles), loops, launch)
        index = list(blocks)[len(tiles)]
        block = max(blocks[index], 1 + isinstance(tensors.sizes[index], Size))
        return loops.tiled(index, block, lambda tile: nest(tiles | {index: tile}))

    return in_order([*start, nest({})])


def _on_slabs(
    statement: Statement, loops: LoopBuilder, launch: Callable[[Statement], PlanNode]
) -> PlanNode:
    constants: RunTimeSizes = []

    def named(extent: int) -> int:
        """An extent that is a sum gets a name, which keeps an export's strides short."""
        if not (isinstance(extent, Size) and len(extent.terms) > 1):
            return extent
        return loops.constant(constants, "slab_extent", f"es_larger(0, {extent})", extent)

    def body() -> PlanNode:
        return in_order(map(launch, with_slabs(statement, loops.tensors, named)))

    shapes = [_slab_shape(x, loops.tensors.sizes) for x in statement.factors if x.bounded]
    is_late = any(isinstance(extent, Size) for shape in shapes for extent in shape)
    return loops.scope(constants, body) if is_late else body()


def _slab_shape(access: Access, sizes: Sizes) -> Shape:
    return tuple(high - low + 1 for low, high in (x.range(sizes) for x in access.subscripts))


def slab_blocks(
    statement: Statement, sizes: Sizes, layouts: Layouts, traits: Traits
) -> dict[str, int]:
    """Returns how many values of an index go into one slab, where not all do."""
    bounded = [factor for factor in statement.factors if factor.bounded]
    view, output = make_view(statement, sizes, layouts), statement.output
    room = int(traits.slab_bytes)
    if min(prod(axis.extent for axis in group) for group in (view.m, view.n)) < _LEAST_REUSE:
        # It is read so few times that the inner caches must keep it.
        room = int(min(room, traits.cached_slab_bytes))

    def bytes_with(blocks: dict[str, int]) -> int:
        return sum(prod(_slab_shape(x, {**sizes, **blocks})) * x.dtype.itemsize for x in bounded)

    def cut(indices: list[str]) -> dict[str, int]:
        blocks: dict[str, int] = {}
        for index in indices:
            whole, least = bytes_with(blocks), bytes_with(blocks | {index: 1})
            if whole <= room:
                break
            most = max(1, 1 + (room - least) * (sizes[index] - 1) // max(1, whole - least))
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
    blocks = cut(widest_first if is_small and can_add_in_tiles(statement) else kept)
    if bytes_with(blocks) <= room and copied(blocks) <= _MOST_COPIES * bytes_with({}):
        return blocks
    # A wide window's halo is most of such a slab, so the sum is cut instead.
    summed_first = cut([index for index in widest_first if index not in kept] + kept)
    return min(cut(widest_first), summed_first, key=copied)
