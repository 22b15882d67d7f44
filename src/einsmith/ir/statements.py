"""Statements and programs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, TypeAlias

from einsmith.ir.expressions import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    Total,
    accesses_in,
    is_affine,
    text_of,
)

Sizes: TypeAlias = Mapping[str, int]

TOTAL = Total()

# Each reduction has its value over nothing. A NaN spreads through all of them.
REDUCTIONS = {"sum": 0.0, "max": -inf, "min": inf, "logsumexp": -inf}


@dataclass(frozen=True, slots=True)
class Term:
    """A scaled product, summed over each of its indices that its statement does not keep."""

    factors: tuple[Access, ...]
    scale: complex = 1

    @property
    def indices(self) -> tuple[str, ...]:
        return tuple({index: 0 for factor in self.factors for index in factor.indices})


@dataclass(frozen=True, slots=True)
class Guard:
    """Marks statements that do the work of `source` as long as `tensors` hold only finite values.

    They multiply those tensors by zeros that the source does not have, or skip zeros that it has.
    """

    source: tuple["Statement", ...]
    tensors: frozenset[str]


@dataclass(frozen=True, slots=True)
class Statement:
    """`output = reduction over reduced of epilogue(sum of terms)`, or `+=` if it accumulates.

    The terms and the epilogue are taken at every value of the kept indices: the output's, and those
    in `reduced`. Only an accumulating statement may send several of them to one output element.
    It joins them to the output by its reduction, which in a front end's statement is then `sum`.
    """

    output: Access
    terms: tuple[Term, ...]
    epilogue: Expression = TOTAL
    reduced: tuple[str, ...] = ()
    accumulates: bool = False
    guard: Guard | None = field(default=None, compare=False)
    reduction: str = "sum"
    is_fast: bool = False  # A planner has chosen Winograd's method or the FFT for it.

    @property
    def kept(self) -> tuple[str, ...]:
        return self.output.indices + self.reduced

    @property
    def factors(self) -> tuple[Access, ...]:
        if len(self.terms) == 1:
            return self.terms[0].factors
        return tuple([factor for term in self.terms for factor in term.factors])

    @property
    def extras(self) -> tuple[Access, ...]:
        """Lists the distinct reads of the epilogue."""
        return () if self.epilogue is TOTAL else tuple(dict.fromkeys(accesses_in(self.epilogue)))

    @property
    def tables(self) -> tuple[Access, ...]:
        """The distinct reads of index arrays, which a term's factors never have."""
        return tuple({table: 0 for x in (*self.extras, self.output) for table in x.tables})

    @property
    def reads(self) -> tuple[Access, ...]:
        if self.epilogue is TOTAL and not self.output.lookups:
            return self.factors
        return self.factors + self.extras + self.tables

    @property
    def is_general(self) -> bool:
        """Whether it needs a loop nest of its own. Front ends give such a statement no terms."""
        is_plain = self.output.is_affine and (self.epilogue is TOTAL or is_affine(self.epilogue))
        return not is_plain or self.reduction != "sum"

    @property
    def outputs(self) -> tuple[Access, ...]:
        return (self.output,)

    @property
    def is_product(self) -> bool:
        """Whether its epilogue does no more than scale."""
        epilogue = self.epilogue
        if isinstance(epilogue, Apply) and epilogue.function == "*":
            return isinstance(epilogue.arguments[0], Constant) and epilogue.arguments[1] == TOTAL
        return epilogue == TOTAL

    def __str__(self) -> str:
        total = " + ".join(map(self._term_text, self.terms)).replace("+ -", "- ") or "0"
        if len(self.terms) > 1 and self.epilogue != TOTAL:
            total = f"({total})"
        value = text_of(self.epilogue, total)
        if self.reduced:
            value = f"{self.reduction}({value})"
        if self.accumulates and self.reduction != "sum":
            return f"{self.output} = {self.reduction}({self.output}, {value})"
        return f"{self.output} {'+=' if self.accumulates else '='} {value}"

    def _term_text(self, term: Term) -> str:
        text = " * ".join(map(str, term.factors))
        if not set(term.indices) <= set(self.kept):
            text = f"sum({text})"
        return (
            text
            if term.scale == 1
            else f"-{text}"
            if term.scale == -1
            else f"{term.scale} * {text}"
        )


@dataclass(frozen=True, slots=True)
class Fused:
    """Statements over one space of indices. The `sums` never reach memory; the `results` read them.

    A sum has terms and no epilogue, and a result has an epilogue and no terms.
    """

    space: tuple[str, ...]
    sums: tuple[Statement, ...]
    results: tuple[Statement, ...]

    @property
    def factors(self) -> tuple[Access, ...]:
        return tuple([factor for each in self.sums for factor in each.factors])

    @property
    def extras(self) -> tuple[Access, ...]:
        """Lists the distinct reads of the results, but for the sums."""
        sums = {each.output for each in self.sums}
        return tuple({x: 0 for each in self.results for x in each.extras if x not in sums})

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.factors + self.extras

    @property
    def outputs(self) -> tuple[Access, ...]:
        return tuple([each.output for each in self.results])

    def __str__(self) -> str:
        return "\n".join(map(str, self.sums + self.results))


@dataclass(frozen=True, slots=True)
class Nest(Fused):
    """Any statements, fused as one generated loop nest. They are its `results`, in order.

    They need not share a space. Of what they write, the `local` tensors never reach memory.
    """

    local: frozenset[str] = frozenset()

    @property
    def statements(self) -> tuple[Statement, ...]:
        return self.results

    @property
    def reads(self) -> tuple[Access, ...]:
        return tuple({x: 0 for y in self.results for x in y.reads if x.tensor not in self.local})

    @property
    def outputs(self) -> tuple[Access, ...]:
        return tuple([x.output for x in self.results if x.output.tensor not in self.local])

    @property
    def boxes(self) -> dict[str, Access]:
        """Returns the tensors in memory of which it takes one box, with the access that does."""
        accesses = dict.fromkeys((*self.reads, *self.outputs))
        uses = Counter(x.tensor for x in accesses)
        return {
            x.tensor: x
            for x in accesses
            if uses[x.tensor] == 1 and x.is_affine and not x.bounded
            if all(Affine(y.terms).index or not y.terms for y in x.subscripts)
        }

    @property
    def origins(self) -> tuple[Access, ...]:
        """Returns the first element of each tensor that is in memory, or of its box."""
        tensors, boxes = {x.tensor: x for x in (*self.reads, *self.outputs)}, self.boxes
        return tuple(
            Access(
                name, tuple(Affine((), y.offset * (name in boxes)) for y in x.subscripts), x.dtype
            )
            for name, x in tensors.items()
        )


@dataclass(frozen=True, slots=True)
class Cascade(Nest):
    """Statements that run a tile at a time, in a loop of launches that a planner has chosen."""

    loop: Any = field(default=None, compare=False)
    cycles: float = 0


@dataclass(frozen=True, slots=True)
class Program:
    """Statements in order. A tensor that is written but not in `outputs` is an intermediate."""

    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.statements))
