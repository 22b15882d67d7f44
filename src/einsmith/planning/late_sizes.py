"""Rewrites for an export whose extents arrive at run time, where no piece can be listed ahead."""

from collections.abc import Callable

from einsmith.ir import Access, Affine, Statement
from einsmith.ir.sizes import Size
from einsmith.planning.loops import LoopBuilder, RunTimeSizes
from einsmith.planning.plan import Loop, PlanNode
from einsmith.planning.rewriting import substituted
from einsmith.planning.scatters import is_gather, unrolled_indices
from einsmith.planning.temporaries import Tensors


def tap_by_tap(
    statement: Statement, loops: LoopBuilder, gather: Callable[[Statement], PlanNode]
) -> PlanNode:
    """A scatter becomes a loop over its taps. Each turn covers what lands in the array."""
    tensors = loops.tensors
    if not _may_scatter(statement.output, tensors):
        return gather(statement)
    taps = {
        x: loops.fresh_name(f"tap_{x}") for x in unrolled_indices(statement.output, tensors.sizes)
    }
    piece = substituted(statement, {x: Affine((), Size.named(name, 0)) for x, name in taps.items()})
    axes = zip(piece.output.subscripts, tensors.shape_of(piece.output), strict=True)
    moving = [(x, extent) for x, extent in axes if not x.index or tensors.sizes[x.index] != extent]

    constants: RunTimeSizes = []
    ranges = {}
    for index in {subscript.terms[0][0]: None for subscript, _ in moving if subscript.terms}:
        first, end = "0", str(tensors.sizes[index])
        for subscript, extent in moving:
            if step := dict(subscript.terms).get(index):
                line = f"{step}, {subscript.offset}, {extent}"
                first, end = f"es_first({first}, {line})", f"es_end({end}, {line})"
        start = loops.constant(constants, f"first_{index}", first, 0)
        value = f"es_larger(0, {end} - {start})"
        count = loops.constant(constants, f"count_{index}", value, tensors.sizes[index])
        ranges[index] = Affine(tensors.sizes.like(index, count).terms, start)
    node = loops.scope(constants, lambda: gather(substituted(piece, ranges)))

    for subscript, extent in moving:
        is_late = isinstance(subscript.offset, Size) or isinstance(extent, Size)
        if not subscript.terms and (is_late or not 0 <= subscript.offset < extent):
            once_if_inside = Size.named(f"es_inside({subscript.offset}, {extent})", 1)
            node = Loop(loops.fresh_name("inside"), once_if_inside, node)
    for index, name in reversed(taps.items()):
        node = Loop(name, tensors.sizes[index], node)
    return node


def _may_scatter(output: Access, tensors: Tensors) -> bool:
    """Whether a write could fall outside its array, or on an element that another one has."""
    shape, sizes = tensors.shape_of(output), tensors.sizes
    if any(isinstance(x, Size) for x in (*shape, *map(sizes.__getitem__, output.indices))):
        axes = zip(output.subscripts, shape, strict=True)
        return any(not x.index or sizes[x.index] != extent for x, extent in axes)
    return not is_gather(output, shape, sizes)
