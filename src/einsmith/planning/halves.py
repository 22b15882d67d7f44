"""Keeps a product on the 16-bit matrix instructions, though a factor is a float32 intermediate.

Each factor that is not bfloat16 becomes two bfloat16 halves, which the product sums over. Those
have float32's range and 15 bits or more, so they hold a float16 exactly. The method is that of
Henry, Tang and Heinecke (ARITH 2019).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Statement, Term
from einsmith.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from einsmith.ir.expressions import is_redo
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import divided_up
from einsmith.ir.statements import TOTAL
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors

_VECTOR = 8  # Rows of halves start on a multiple of so many elements.
_MOST_MEMORY = 1 / 8  # The halves may take this share of the card's.
_WORTH_MEMORY = 0.9  # In halves, a product may take at most this share of its time as it was.

# The high half is rounded from just short of the value, so that it cannot overflow, and the low
# half has the value's sign and is not zero. An infinity in the other factor then gives no NaN.
_SHORT_OF_ONE = 1 - 2**-8


class _Split(NamedTuple):
    """Statements that fill a tensor with a factor's halves, and the read that takes its place."""

    statements: list[Statement]
    factor: Access


def _has_intermediate(statement: Statement, arguments: Collection[str]) -> bool:
    """Returns whether a factor is a float32 intermediate, and the other is too or has 16 bits."""
    wide = [x for x in statement.factors if x.dtype not in (FLOAT16, BFLOAT16)]
    are_ours = all(x.dtype == FLOAT32 and x.tensor not in arguments for x in wide)
    return (
        len(statement.factors) == 2 and bool(wide) and are_ours and not is_redo(statement.epilogue)
    )


def in_halves(
    statement: Statement, arguments: Collection[str], tensors: Tensors, target: Target
) -> list[Statement]:
    """Returns the statements that fill the halves and then the product, or else the statement.

    A factor that repeats itself along the other's halves takes more memory, but lets the indices
    of the sum merge into one. Each way is priced.
    """
    if not _has_intermediate(statement, arguments):
        return [statement]
    sizes, layouts, known = tensors.sizes, tensors.layouts, set(tensors.layouts)
    own = [
        [sizes.like("half", 2).terms[0][0]] if x.dtype != BFLOAT16 else []
        for x in statement.factors
    ]
    both = [*own[0], *own[1]]

    def cycles(statements: Sequence[Statement]) -> float:
        launch = target.traits.launch_cycles
        return sum(launch + target.kernel_cycles(x, sizes, layouts) for x in statements)

    best, least = [statement], _WORTH_MEMORY * cycles([statement])
    for repeats in (False, True):
        a, b = (
            _split(factor, statement, mine, both if repeats else mine, tensors)
            for factor, mine in zip(statement.factors, own, strict=True)
        )
        product = replace(statement, terms=(Term((a.factor, b.factor), statement.terms[0].scale),))
        statements = [*a.statements, *b.statements, product]
        held = sum(layouts[x].bytes for x in {y.output.tensor for y in statements[:-1]})
        if (
            held <= _MOST_MEMORY * target.traits.memory_bytes
            and (total := cycles(statements)) < least
        ):
            best, least = statements, total
    for name in layouts.keys() - known - {x.output.tensor for x in best}:
        del layouts[name]
    return best


def _split(
    factor: Access, product: Statement, own: list[str], added: list[str], tensors: Tensors
) -> _Split:
    """The new tensor has the `added` indices too, of which any in `own` tells the halves apart."""
    if not added:
        return _Split([], factor)
    whole, layout = tensors.whole(factor), tensors.layouts[factor.tensor]
    name = tensors.declare(factor.tensor, _layout(layout, factor, product, len(added)), "halves")

    def half(number: int) -> Access:
        places = (Affine((), number) if x in own else Affine.of(x) for x in added)
        return Access(name, (*whole.subscripts, *places), BFLOAT16)

    subscripts, terms = (*factor.subscripts, *map(Affine.of, added)), (Term((whole,)),)
    read = Access(name, subscripts, BFLOAT16, bounded=factor.bounded)
    if not own:
        return _Split([Statement(half(0), terms)], read)
    # As a multiple of the value, the rest is absent when that is. The share is NaN for 0 and inf.
    share = Apply("/", (Apply("-", (TOTAL, half(0))), TOTAL))
    rest = Apply("where", (Apply("<", (share, Constant(1))), share, Constant(1)))
    high = Statement(half(0), terms, Apply("*", (Constant(_SHORT_OF_ONE), TOTAL)))
    return _Split([high, Statement(half(1), terms, Apply("*", (rest, TOTAL)))], read)


def _layout(layout: Layout, factor: Access, product: Statement, added: int) -> Layout:
    """Keeps the factor's order, and puts the added axes just outside those that are summed."""
    nesting, rank = layout.fastest_first, len(layout.shape)
    summed = [
        at
        for at, axis in enumerate(nesting)
        if any(x not in product.output.indices for x, _ in factor.subscripts[axis].terms)
    ]
    after = max(summed, default=rank - 1) + 1
    nesting[after:after] = range(rank, rank + added)
    shape = [*layout.shape, *[2] * added]
    # A bounded read takes the whole axis for values, so that axis must have no padding.
    if shape[nesting[0]] > _VECTOR and nesting[0] not in factor.bounded:
        shape[nesting[0]] = _VECTOR * divided_up(shape[nesting[0]], _VECTOR)
    return Layout.nested(tuple(shape), BFLOAT16, nesting)
