"""Rewrites for an export whose extents arrive at run time, where no piece can be listed ahead."""

from collections.abc import Callable
from dataclasses import replace

from einsmith.ir import Access, Affine, Fused, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.sizes import Size
from einsmith.planning.fused_view import MAX_RANK
from einsmith.planning.loops import LoopBuilder, RunTimeSizes, sum_and_epilogue
from einsmith.planning.plan import Loop, PlanNode
from einsmith.planning.rewriting import substituted, with_total
from einsmith.planning.scatters import is_gather, unrolled_indices
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors

_ONE_POINT = "'"  # It is an index with one value, since a fused kernel's space needs some index.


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


def as_fused(statement: Statement, tensors: Tensors, target: Target) -> list[Fused]:
    """Rewrites a product for the fused kernel, which tests every bound and takes any extents."""
    if len(statement.output.indices) > MAX_RANK:
        raise ValueError(
            f"{statement.output} has more than {MAX_RANK} indices, "
            "which a GPU's dynamic export cannot take"
        )
    tensors.sizes[_ONE_POINT], used = 1, statement.terms[0].indices
    by_outputs = _over_space(statement, ())
    summed = tuple(index for index in used if index not in statement.output.indices)
    if not summed or len(used) > MAX_RANK:
        return [by_outputs]
    summing, finishing = sum_and_epilogue(statement, tensors)
    by_terms = _over_space(summing, summed)
    one, other = (
        target.kernel_cycles(x, tensors.sizes, tensors.layouts) for x in (by_terms, by_outputs)
    )
    is_better = one + target.traits.launch_cycles < other
    return [by_terms, _over_space(finishing, ())] if is_better else [by_outputs]


def _over_space(statement: Statement, reduced: tuple[str, ...]) -> Fused:
    """Threads share out the `reduced` indices too, which a result with few elements needs."""
    space = (*statement.output.indices, *reduced) or (_ONE_POINT,)
    name, dtype = f"{statement.output.tensor}'sum", summed_in(statement.output.dtype)
    total = Access(name, tuple(map(Affine.of, space)), dtype)
    # A lone factor is read as it is, which keeps the sign of -0.0.
    is_read = len(statement.factors) == 1 and set(statement.factors[0].indices) <= set(space)
    epilogue = with_total(statement.epilogue, statement.factors[0] if is_read else total)
    result = replace(statement, terms=(), epilogue=epilogue, reduced=reduced)
    return Fused(space, () if is_read else (Statement(total, statement.terms),), (result,))
