"""Finds what must be finite for a rewrite of a convolution to give the formula's result.

Padding reads as zero, and zero times an infinity or a NaN is NaN. So a rewrite that adds padding,
or skips some, is exact only while the tensors that the padding multiplies are finite. Its
statements carry a `Guard`, which the planner turns into a `When`, or on a GPU into launches.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod

from einsmith.ir import Access, Apply, Expression, Fused, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import REDO
from einsmith.ir.layouts import Layouts
from einsmith.ir.statements import TOTAL, Guard
from einsmith.planning.plan import NOTHING, Deferred, PlanNode, When, in_order
from einsmith.planning.scatters import inside
from einsmith.planning.temporaries import Tensors


def regions_of(
    statements: list[Statement | Fused],
) -> Iterator[tuple[list[Statement | Fused], Guard | None]]:
    """Yields consecutive statements that stand for one source, or that have no guard."""

    def source_of(statement: Statement | Fused) -> int | None:
        return (
            id(statement.guard.source)
            if isinstance(statement, Statement) and statement.guard
            else None
        )

    for _, alike in groupby(statements, source_of):
        region = list(alike)
        guards = [x.guard for x in region if isinstance(x, Statement) and x.guard]
        tensors = frozenset(name for guard in guards for name in guard.tensors)
        yield region, Guard(guards[0].source, tensors) if guards else None


def branching(guard: Guard, rewrite: PlanNode, tensors: Tensors) -> PlanNode:
    """Returns the rewrite under its test. The source runs if that fails."""
    finite, source = tuple(sorted(guard.tensors)), Deferred(guard.source)
    if result := _checked_afterwards(guard, tensors.sizes, tensors.layouts):
        return in_order([rewrite, When((result,), NOTHING, When(finite, NOTHING, source))])
    return When(finite, rewrite, source)


def as_launches(statements: list[Statement | Fused], tensors: Tensors) -> list[Statement | Fused]:
    """Turns guards into launches, for a host that never waits to learn whether they hold.

    A launch adds up the guard's tensors into a flag. Each gather that reads padding is then
    followed by one that ends at once if the flag is finite, and else redoes it without the padding.
    """
    launches: list[Statement | Fused] = []
    for region, guard in regions_of(statements):
        pieces = [replace(x, guard=None) for x in region if guard and isinstance(x, Statement)]
        launches += _redoing(guard, pieces, tensors) if guard else region
    return launches


def _redoing(guard: Guard, pieces: list[Statement], tensors: Tensors) -> Iterator[Statement]:
    result, saved = guard.source[0].output, ""
    flag = tensors.nested((), result, "finite")
    for at, name in enumerate(sorted(guard.tensors)):
        whole = tensors.whole(Access(name, (), tensors.layouts[name].dtype))
        yield Statement(flag, (Term((whole,)),), accumulates=at > 0)
    if guard.source[0].accumulates:
        old, saved = tensors.whole(result), tensors.shaped_like(result, result.dtype, role="saved")
        yield Statement(replace(old, tensor=saved), (Term((old,)),), Apply(REDO, (flag, TOTAL)))
    for piece in pieces:
        yield piece
        if len(piece.factors) == 2 and any(factor.bounded for factor in piece.factors):
            before = replace(piece.output, tensor=saved)
            value = Apply("+", (piece.epilogue, before)) if piece.accumulates else piece.epilogue
            yield Statement(piece.output, piece.terms, Apply(REDO, (flag, value)))


def _checked_afterwards(guard: Guard, sizes: Sizes, layouts: Layouts) -> str | None:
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
