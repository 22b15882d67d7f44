"""Finds what must be finite for a rewrite of a convolution to give the formula's result.

Padding reads as zero, and zero times an infinity or a NaN is NaN. So a rewrite that adds padding,
or skips some, is exact only while the tensors that the padding multiplies are finite. Its
statements carry a `Guard`. Whoever runs them checks those tensors, and runs the guard's source if
one fails.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod
from typing import NamedTuple

from einsmith.ir import Apply, Expression, Fused, Sizes, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layouts
from einsmith.ir.statements import TOTAL, Guard
from einsmith.planning.scatters import inside


class Region(NamedTuple):
    """Consecutive statements that stand for one source, or that have no guard."""

    positions: range
    guard: Guard | None


def regions_of(statements: Sequence[Statement | Fused]) -> Iterator[Region]:
    guards = [x.guard if isinstance(x, Statement) else None for x in statements]
    start = 0
    for _, alike in groupby(guards, lambda guard: guard and id(guard.source)):
        first, *others = alike
        tensors = frozenset(name for x in (first, *others) if x for name in x.tensors)
        positions = range(start, start := start + 1 + len(others))
        yield Region(positions, first and Guard(first.source, tensors))


def tensors_of(statement: Statement | Fused) -> list[str]:
    """Returns the tensors that a statement needs, and that its source would."""
    source = statement.guard.source if isinstance(statement, Statement) and statement.guard else ()
    return list({x.tensor: None for y in (statement, *source) for x in (*y.reads, *y.outputs)})


def checked_afterwards(guard: Guard, sizes: Sizes, layouts: Layouts) -> str | None:
    """Returns the result, if it is less to check than the guard's tensors, and proves as much.

    The guard's tensors then need checking only if the result is not finite.
    """
    result = guard.source[0].output.tensor
    is_less = prod(layouts[result].shape) < sum(prod(layouts[x].shape) for x in guard.tensors)
    return result if is_less and _shows_in_result(guard, sizes, layouts) else None


def guarded(source: tuple[Statement, ...], rewritten: Sequence[Statement]) -> list[Statement]:
    """Gives the statements of a rewrite their guard, if they need one."""
    *_, last = source
    outer = last.guard or Guard(source, frozenset())
    operands = {x.tensor for x in outer.source[-1].factors if summed_in(x.dtype).kind in "fc"}
    tensors = outer.tensors | (operands & set(_multiplying_padding([last, *rewritten])))
    guard = Guard(outer.source, tensors) if tensors else None
    return [replace(statement, guard=guard) for statement in rewritten]


def _multiplying_padding(statements: Iterable[Statement]) -> Iterator[str]:
    for factors in (x.factors for x in statements if len(x.factors) == 2):
        yield from (own.tensor for own, other in (factors, factors[::-1]) if other.bounded)


def _shows_in_result(guard: Guard, sizes: Sizes, layouts: Layouts) -> bool:
    """Whether a finite result proves the rewrite right, so that it can be checked afterwards."""
    first, last = guard.source[0], guard.source[-1]
    if first.accumulates:
        return False  # The values that it added to would be lost.
    padded = [factor for factor in last.factors if factor.bounded]
    if not padded:
        return True  # Added padding can only add NaNs.
    (factor, *more), partner = padded, next((x for x in last.factors if not x.bounded), None)
    if more or not partner or not _keeps_infinities(last.epilogue):
        return False
    # Where padding is skipped, each element of the partner must still meet one that is real.
    uses = [index for axis in factor.subscripts for index, _ in axis.terms]
    for axis in factor.bounded:
        subscript, extent = factor.subscripts[axis], layouts[factor.tensor].shape[axis]
        terms = sorted(subscript.terms, key=lambda term: term[0] in partner.indices)
        if [index in partner.indices for index, _ in terms] != [False, True]:
            return False
        (free, free_step), (shared, shared_step) = terms
        if uses.count(free) > 1 or abs(free_step) > extent:
            return False
        for start in (subscript.offset, subscript.offset + shared_step * (sizes[shared] - 1)):
            low, high = inside(free_step, start, sizes[free], extent)
            if low > high:
                return False
    return True


def _keeps_infinities(epilogue: Expression) -> bool:
    if isinstance(epilogue, Apply) and epilogue.function in ("+", "-", "*"):
        return any(map(_keeps_infinities, epilogue.arguments))
    return epilogue == TOTAL
