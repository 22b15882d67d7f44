"""What a call does, as a profile lists it, and how much arithmetic and memory that takes."""

import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, count
from math import prod
from typing import Any, NamedTuple

from einsmith.frontends.equation import Equation
from einsmith.frontends.workload import Workload
from einsmith.ir import Fused, Sizes, Statement, Term
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, Shape, byte_range
from einsmith.planning.absence import Absence
from einsmith.runtime.plans import EinsumPlan
from einsmith.runtime.programs.plans import Prepared

_MOST_VARIANTS = 64


class Place(NamedTuple):
    """Where a call runs: on so many of the CPU's threads, or on a GPU."""

    threads: int = 0
    gpu: int | None = None
    allows_tf32: bool = False

    @property
    def name(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


class Work(NamedTuple):
    """Calls whose work is equal are alike."""

    text: str
    sizes: tuple[tuple[str, int], ...]
    shapes: tuple[Shape | None, ...]  # None for an input that is left out
    dtype: DType
    route: str
    place: Place
    flops: int
    bytes: int  # of one pass over the operands and results


def flops_of(multiplications: int, dtype: DType, has_two_factors: bool = True) -> int:
    is_complex = dtype.kind == "c"
    return multiplications * ((8 if is_complex else 2) if has_two_factors else 1 + is_complex)


def _flops_in(terms: Iterable[Term], sizes: Sizes, dtype: DType) -> int:
    return sum(
        flops_of(prod(sizes[index] for index in term.indices), dtype, len(term.factors) > 1)
        * max(1, len(term.factors) - 1)
        for term in terms
    )


def _bytes_in(layouts: Iterable[Layout]) -> int:
    """A broadcast array has less memory than elements."""
    spans = ((layout.bytes, *byte_range(layout)) for layout in layouts if layout.bytes)
    return sum(min(size, end - start) for size, start, end in spans)


def _letters(equation: Equation) -> dict[str, str]:
    """The caller's own, and unused ones for numbers and for the axes of an ellipsis."""
    every = chain(string.ascii_letters, filter(str.isalpha, map(chr, count(0xC0))))
    unused = (letter for letter in every if letter not in equation.sizes)
    return {
        label: label if len(label) == 1 and label not in string.digits else next(unused)
        for label in equation.sizes
    }


def einsum_work(plan: EinsumPlan[Any], route: str, place: Place) -> Work:
    equation, letters = plan.equation, _letters(plan.equation)
    *inputs, output = (
        "".join(map(letters.__getitem__, x)) for x in (*equation.inputs, equation.output)
    )
    dtype = plan.layouts[plan.outputs[0]].dtype
    # Adding up the parts of a split sum is work that the problem does not ask for.
    useful = [x for at, x in enumerate(plan.steps) if not (at and plan.splits_at(at - 1))]
    return Work(
        f"{','.join(inputs)}->{output}",
        tuple((letters[label], extent) for label, extent in equation.sizes.items()),
        equation.shapes,
        dtype,
        route,
        place,
        _flops_in((x.statement.terms[0] for x in useful), plan.sizes, dtype),
        _bytes_in(plan.layouts[name] for name in (*plan.inputs, *plan.outputs)),
    )


def _terms_run(
    statements: Sequence[Statement | Fused], workload: Workload, absent: frozenset[str]
) -> Iterator[Term]:
    absence = Absence(statements, workload.inputs, workload.program.outputs)
    holding = absence.holding(absent)
    for each, reads in zip(statements, absence.reads, strict=True):
        for statement in each.sums if isinstance(each, Fused) else [each]:
            for term in statement.terms:
                if holding.isdisjoint(reads.get(x.tensor) for x in term.factors):
                    yield term


def program_flops(prepared: Prepared, absent: frozenset[str] = frozenset()) -> int:
    """As written, a product of three has too many; as lowered, a scatter multiplies padding."""
    workload = prepared.workload
    dtype = prepared.layouts[workload.program.outputs[0]].dtype
    forms = (workload.program.statements, workload.sizes), (prepared.statements, prepared.sizes)
    return min(_flops_in(_terms_run(x, workload, absent), sizes, dtype) for x, sizes in forms)


def program_work(
    prepared: Prepared, route: str, place: Place, absent: frozenset[str] = frozenset()
) -> Work:
    workload, layouts = prepared.workload, prepared.layouts
    shapes = tuple(None if name in absent else layouts[name].shape for name in workload.inputs)
    text, shapes = workload.caption or (workload.text.strip(), shapes)
    return Work(
        text,
        tuple(sorted(workload.sizes.items())),
        shapes,
        layouts[workload.program.outputs[0]].dtype,
        route,
        place,
        program_flops(prepared, absent),
        _bytes_in(layouts[x] for x in {*workload.inputs, *workload.program.outputs} - absent),
    )


class ProgramRuns:
    """Describes the runs of one program, which differ in the inputs that they leave out."""

    def __init__(self, prepared: Prepared, route: str, place: Place) -> None:
        self._inputs = prepared.workload.inputs
        self._work = lru_cache(_MOST_VARIANTS)(partial(program_work, prepared, route, place))

    def given(self, addresses: Mapping[str, int]) -> Callable[[], Work]:
        """An input at address 0 is left out."""
        return lambda: self._work(frozenset(x for x in self._inputs if not addresses[x]))
