"""Products in which another pair of operations takes the place of adding and multiplying."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import NamedTuple

from einsmith.ir.expressions import Access, Apply, Expression
from einsmith.ir.statements import Statement


class Semiring(NamedTuple):
    name: str
    reduction: str
    times: str
    zero: float  # This is the value of a sum of nothing.

    def statement(self, output: Access, factors: Sequence[Access]) -> Statement:
        """Returns the general statement that reduces the factors' product."""
        leaves: Sequence[Expression] = factors
        value = reduce(lambda x, y: Apply(self.times, (x, y)), leaves)
        reduced = {x: None for y in factors for x in y.indices if x not in output.indices}
        return Statement(output, (), value, tuple(reduced), reduction=self.reduction)


SEMIRINGS = {
    x.name: x
    for x in (
        Semiring("max-plus", "max", "+", -inf),
        Semiring("min-plus", "min", "+", inf),
        Semiring("max-times", "max", "*", 0.0),
        Semiring("log", "logsumexp", "+", -inf),
    )
}


def semiring_named(name: object) -> Semiring:
    if not isinstance(name, str) or name not in SEMIRINGS:
        raise ValueError(f"semiring must be None or one of {', '.join(SEMIRINGS)}, not {name!r}")
    return SEMIRINGS[name]


def product_in(statement: Statement) -> tuple[Semiring, tuple[Access, ...]] | None:
    """Returns the semiring and the factors, if the statement is no more than such a product."""
    factors, rest = list[Expression](), statement.epilogue
    times = rest.function if isinstance(rest, Apply) else "+"
    while isinstance(rest, Apply) and rest.function == times and times in ("+", "*"):
        rest, last = rest.arguments
        factors.insert(0, last)
    plain = [x for x in (rest, *factors) if isinstance(x, Access) and _is_plain(x)]
    if statement.accumulates or len(plain) <= len(factors) or not _is_plain(statement.output):
        return None
    indices = {index for x in plain for index in x.indices}
    known = (
        x for x in SEMIRINGS.values() if (x.reduction, x.times) == (statement.reduction, times)
    )
    semiring = next(known, None)
    return (semiring, tuple(plain)) if semiring and indices == set(statement.kept) else None


def _is_plain(access: Access) -> bool:
    return access.is_affine and not access.bounded and access.dtype.kind != "c"
