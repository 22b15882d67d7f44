"""Gives a product copies of its tensors that it can move in whole vectors, where that pays."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Access, Statement, Term
from einsmith.ir.layouts import Layout, Layouts
from einsmith.ir.sizes import Size, divided_up
from einsmith.planning.padding import sliding_axes
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import C, index_strides

_VECTOR_BYTES, _LINE_BYTES = 16, 128
_WORTH_MEMORY = 0.9  # With its copies, a product may take at most this share of its time without.


class _Option(NamedTuple):
    copies: tuple[Statement, ...]
    product: Statement
    copying_cycles: float
    after: tuple[Statement, ...] = ()  # This copies the sums to the result.


def with_layout_copies(
    statement: Statement, awkward: Iterable[int], tensors: Tensors, target: Target
) -> list[Statement]:
    """Returns the product with the copies that pay, of its factors or result at those positions.

    One copy may pay only beside another, so every combination is priced.
    """
    sizes, layouts, known = tensors.sizes, tensors.layouts, set(tensors.layouts)
    options = [best := _Option((), statement, 0)]
    prices: dict[tuple[int, Layout], float] = {}
    for at in awkward:
        for copies, original, before, after in list(options):
            for copy, product in _with_copy(original, at, tensors):
                key = at, layouts[(product if at == C else copy).output.tensor]
                if key not in prices:
                    prices[key] = target.kernel_cycles(copy, sizes, layouts)
                first, last = (copies, (copy,)) if at == C else ((*copies, copy), after)
                copying = before + target.traits.launch_cycles + prices[key]
                options.append(_Option(first, product, copying, last))

    # The best layouts come first, since their price lets most of the others' candidates be skipped.
    least = inf
    for option in sorted(options[1:], key=lambda x: -len(x.copies + x.after)):
        if (left := least - option.copying_cycles) > 0:
            cycles = target.cycles_below(left, option.product, sizes, layouts)
            if cycles < left:
                best, least = option, option.copying_cycles + cycles
    enough = least / _WORTH_MEMORY
    if options[1:] and target.cycles_below(enough, statement, sizes, layouts) <= enough:
        best = options[0]
    statements = [*best.copies, best.product, *best.after]
    for name in layouts.keys() - known - {x.output.tensor for x in statements}:
        del layouts[name]
    return statements


def _with_copy(
    statement: Statement, at: int, tensors: Tensors
) -> Iterator[tuple[Statement, Statement]]:
    """Yields each copy of one tensor, with the product that uses it."""
    if at == C:
        yield _with_batch_outermost(statement, tensors)
        return
    whole = tensors.whole(statement.factors[at])
    for layout in dict.fromkeys(_better_layouts(statement, at, tensors.layouts)):
        name = tensors.declare(whole.tensor, layout, "copy")
        yield (
            Statement(replace(whole, tensor=name), (Term((whole,)),)),
            _reading(statement, at, name),
        )


def _with_batch_outermost(statement: Statement, tensors: Tensors) -> tuple[Statement, Statement]:
    """The sums go to a temporary, unrounded, and the copy to the result has the epilogue."""
    output, (a, b) = statement.output, (set(x.indices) for x in statement.factors)
    strides = index_strides(output, tensors.layouts[output.tensor].strides)
    kept = sorted((a | b) & strides.keys(), key=lambda x: (x not in a & b, -abs(strides[x]), x))
    sums = tensors.nested(kept, output, "copy")
    return replace(statement, terms=(Term((sums,)),)), Statement(sums, statement.terms)


def _reading(statement: Statement, at: int, tensor: str) -> Statement:
    (term,) = statement.terms
    factors = (replace(x, tensor=tensor) if n == at else x for n, x in enumerate(term.factors))
    return replace(statement, terms=(Term(tuple(factors), term.scale),))


def _better_layouts(statement: Statement, at: int, layouts: Layouts) -> Iterator[Layout]:
    """Yields one with K innermost, and one with the factor's own side of the result innermost.

    Each of those groups takes the order of the other tensor that has it. Windows go outside both.
    """
    factor, other = statement.factors[at], statement.factors[1 - at]
    in_other, in_result = (
        index_strides(x, layouts[x.tensor].strides) for x in (other, statement.output)
    )
    sliding = {
        index
        for x in statement.factors
        for axis in sliding_axes(x)
        for index, _ in x.subscripts[axis].terms
    }
    k = _axes_along(factor, in_other, sliding | in_result.keys())
    side = _axes_along(factor, in_result, sliding | in_other.keys())
    own = layouts[factor.tensor]
    vector = _VECTOR_BYTES // own.dtype.itemsize
    # Each layout is slow to price. Beside whole lines of K, the second helps only as a cheap copy.
    needs_one = own.bytes >= layouts[other.tensor].bytes and own.fastest_first[0] not in side
    for inner, outer in ((k, side), (side, k)):
        if (run := prod(own.shape[axis] for axis in inner)) >= vector:
            shape = list(own.shape)
            # The padding, which aligns the rows, is never written or used.
            if run % vector or isinstance(run, Size):
                shape[inner[0]] = vector * divided_up(shape[inner[0]], vector)
            nesting = list(dict.fromkeys([*inner, *outer, *own.fastest_first]))
            if (layout := Layout.nested(tuple(shape), own.dtype, nesting)) != own:
                yield layout
                if needs_one and run * own.dtype.itemsize >= _LINE_BYTES:
                    return


def _axes_along(factor: Access, strides: dict[str, int], left_out: set[str]) -> list[int]:
    """Returns the factor's axes whose indices have those strides, the fastest first."""
    found = {
        axis: abs(strides[x.terms[0][0]])
        for axis, x in enumerate(factor.subscripts)
        if x.terms and x.terms[0][0] in strides.keys() - left_out
    }
    return sorted(found, key=found.__getitem__)
