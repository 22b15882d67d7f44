"""The methods that `precision="fast"` allows: they multiply less, and so round differently.

Winograd's transforms and Gauss's complex product are one kernel of the target's. The FFT is a loop
around a library's transforms (`overlap_save.py`). A statement takes one only where it is cheaper
than the best direct form.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import inf, prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir import Access, Affine, Fused, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size
from einsmith.planning.convolutions import RewriteSearch, with_best_rewrites
from einsmith.planning.costs import cycles_in_sequence, cycles_of, multiplications_in
from einsmith.planning.fft_tiles import FftTiles, best_fft_tiles, filter_windows
from einsmith.planning.loops import LoopBuilder
from einsmith.planning.lowering import Lowered
from einsmith.planning.overlap_save import overlap_save
from einsmith.planning.padding import has_windows, sliding_axes
from einsmith.planning.plan import Launch, PlanNode, Transform
from einsmith.planning.rewriting import line, substituted
from einsmith.planning.symmetry import mirrored_indices
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import make_view

_WORTH_ROUNDING = 0.92  # A smaller gain is within the cost model's error.
_LEAST_USEFUL_SHARE = 0.8  # A direct form may skip the rest of the arithmetic, as padding.
_FEWEST_PRODUCTS = 1 << 20  # No gain on fewer would repay the planning.
_TAPS_OVER_OUTPUTS = 6  # A window is cut into parts that are so many times its result's length.
_CYCLES = itemgetter(0)


class _Form(NamedTuple):
    cycles: float
    statements: list[Statement]


def with_fast_methods(lowered: Lowered, target: Target) -> Lowered | None:
    """Marks the products that gain, and rewrites the other convolutions. Or it returns None."""
    tensors, search = Tensors(lowered.sizes, lowered.layouts), RewriteSearch(lowered, target)

    def best(statement: Statement | Fused) -> Sequence[Statement | Fused]:
        form = _fast_form(statement, tensors, target, lowered.workload.constants)
        if form.cycles == inf or not isinstance(statement, Statement):
            return [statement]
        facts, limit = (search.sizes, search.layouts), form.cycles / _WORTH_ROUNDING
        gains = limit < target.least_cycles(statement, *facts)(_LEAST_USEFUL_SHARE)
        gains = gains or limit < cycles_in_sequence(search.best(statement), *facts, target)
        return form.statements if gains else [statement]

    statements = [x for statement in lowered.statements for x in best(statement)]
    if not any(isinstance(x, Statement) and x.is_fast for x in statements):
        return None
    marked = Lowered(lowered.workload, statements, tensors.layouts, tensors.sizes)
    return with_best_rewrites(marked, target)


def fast_cycles_of(lowered: Lowered, target: Target) -> float:
    """Prices a program as if each product took its cheapest method."""
    tensors, cycles = Tensors(lowered.sizes, lowered.layouts), cycles_of(lowered, target)
    for statement in lowered.statements:
        form = _fast_form(statement, tensors, target, lowered.workload.constants)
        if form.cycles < inf:
            cycles -= max(0, _direct_form(statement, tensors, target).cycles - form.cycles)
    return cycles


def _direct_form(statement: Any, tensors: Tensors, target: Target) -> _Form:
    cycles = cycles_in_sequence([statement], tensors.sizes, tensors.layouts, target)
    return _Form(cycles, [statement])


def _fast_form(
    statement: Statement | Fused, tensors: Tensors, target: Target, constants: Collection[str]
) -> _Form:
    def marked(piece: Statement) -> _Form:
        cycles, _ = _cheapest(piece, tensors, target, constants)
        return _Form(cycles, [replace(piece, is_fast=True)])

    is_large = multiplications_in([statement], tensors.sizes) >= _FEWEST_PRODUCTS
    if not (is_large and isinstance(statement, Statement) and len(statement.factors) == 2):
        return _Form(inf, [])
    if mirrored_indices(statement):  # Computing half of the result saves more, and is exact.
        return _Form(inf, [])
    best = marked(statement)
    for index, parts in _long_sums(statement, tensors, target):
        pieces = _in_parts(statement, index, parts, tensors)
        forms = [min(marked(x), _direct_form(x, tensors, target), key=_CYCLES) for x in pieces]
        whole = _Form(sum(map(_CYCLES, forms)), [x for form in forms for x in form.statements])
        best = min(best, whole, key=_CYCLES) if any(x.is_fast for x in whole.statements) else best
    return best


def _long_sums(statement: Statement, tensors: Tensors, target: Target) -> list[tuple[str, int]]:
    """Returns summed indices that a filter's gradient might cut, each with its number of parts.

    Cutting a long window keeps an FFT short, and cutting the batch keeps many threads busy.
    """
    sizes, output, threads = tensors.sizes, statement.output, target.traits.threads
    windows = [x for x in filter_windows(statement, tensors) if x.summed_step > 0]
    if not any(sizes[x.summed] > sizes[x.kept] for x in windows):
        return []
    window = max(windows, key=lambda x: sizes[x.summed] / sizes[x.kept])
    cuts = [(window.summed, sizes[window.summed] // (_TAPS_OVER_OUTPUTS * sizes[window.kept]))]
    taken = {*output.indices, *(x.summed for x in windows)}
    cuts += [(x, min(sizes[x], threads)) for x in statement.terms[0].indices if x not in taken]
    each = prod(sizes[x] for x in output.indices) * summed_in(output.dtype).itemsize
    most = int(target.traits.slab_bytes // each)
    return [(index, min(parts, most)) for index, parts in cuts if min(parts, most) > 1]


def _in_parts(statement: Statement, index: str, parts: int, tensors: Tensors) -> list[Statement]:
    """Returns the equal parts of a sum as one statement, any remainder, and their total."""
    sizes, output, used = tensors.sizes, statement.output, statement.terms[0].indices
    each, left = divmod(sizes[index], parts)
    every = sizes.like("part", parts + bool(left))
    kept = [*dict(every.terms), *(x for x in output.indices if x in used)]
    sums = tensors.nested(kept, output, "parts")

    def piece(part: Affine, length: int) -> Statement:
        start = line(part, each, each * part.offset)
        place = Affine(start.terms + sizes.like(index, length).terms, start.offset)
        into = replace(sums, subscripts=(part, *sums.subscripts[1:]))
        return substituted(Statement(into, statement.terms, guard=statement.guard), {index: place})

    rest = [piece(Affine((), parts), left)] if left else []
    return [
        piece(sizes.like("part", parts), each),
        *rest,
        replace(statement, terms=(Term((sums,)),)),
    ]


def _cheapest(
    statement: Statement, tensors: Tensors, target: Target, constants: Collection[str]
) -> tuple[float, Any]:
    """Returns the cycles, and either the Winograd kernel's schedule or the FFT's tiles."""
    options: list[tuple[float, Any]] = [(inf, None)]
    if len(statement.factors) != 2 or statement.is_general:
        return options[0]
    # A loop that moves through a constant would need a set-up for each of its turns.
    a, b = (
        x.tensor in constants and not any(isinstance(y.offset, Size) for y in x.subscripts)
        for x in statement.factors
    )
    if has_windows(statement) or statement.output.dtype.kind == "c":
        view = make_view(_bounded(statement), tensors.sizes, tensors.layouts)
        is_fixed = not any(isinstance(bound.start, Size) for bound in view.bounds)
        if is_fixed and (schedule := target.winograd(view, (a, b))):
            cycles = schedule.cycles * target.traits.threads + target.traits.launch_cycles
            options.append((cycles, schedule))
    if tiles := best_fft_tiles(statement, tensors, target, (a, b)):
        options.append((tiles.cycles, tiles))
    return min(options, key=_CYCLES)


def _bounded(statement: Statement) -> Statement:
    factors = tuple(replace(x, bounded=sliding_axes(x)) for x in statement.factors)
    return replace(statement, terms=(Term(factors),))


def fast_node(
    marked: Statement, loops: LoopBuilder, directly: Callable[[Statement], PlanNode]
) -> PlanNode:
    """Slicing may have changed the statement since it was marked, so it chooses again."""
    statement, tensors = replace(marked, is_fast=False), loops.tensors
    _, method = _cheapest(statement, tensors, loops.target, loops.constants)
    if method is None:
        return directly(statement)
    if isinstance(method, FftTiles):
        return overlap_save(statement, method, loops, directly)
    if not method.constant_bytes:
        return Launch(_bounded(statement), method)
    constant = statement.factors[not method.swapped]
    layout = Layout.contiguous((method.constant_bytes,), np.dtype(np.uint8))
    kept = Access(
        tensors.declare(constant.tensor, layout, "transformed"), (Affine(),), constant.dtype
    )
    transform = Transform(kept, (Term((constant,)),), function="transform")
    loops.set_up(Launch(transform, method.set_up), kept.tensor)
    return Launch(_bounded(statement), method, prepared=(kept,))
