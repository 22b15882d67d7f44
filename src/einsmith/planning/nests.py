"""Gathers statements into loop nests, where the cost model prefers those to the library kernels."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Fused, Nest, Program, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout
from einsmith.ir.semirings import product_in
from einsmith.ir.statements import TOTAL, Cascade
from einsmith.planning.groups import is_plain
from einsmith.planning.precision import with_wide_sums
from einsmith.planning.rewriting import with_total
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors
from einsmith.planning.tuned import has_entries

_MOST_STATEMENTS = 64  # One nest takes no more.
_LONGEST_PROGRAM = 256  # A longer one would need many nests, and a compile for each.
_GEMM_EXTENT = 16  # A product whose M, N and K all reach this suits the GEMM kernel,
_SMALL_OPERATOR_BYTES = 32 << 10  # unless one of its operands stays in L1.
_FEW_RESULTS = 256  # Threads must share the sums of so few.
_WORTH_GENERATING = 1.05

Statements = list[Statement | Fused]


class _Priced(NamedTuple):
    cycles: float
    statements: Statements


def nest_of(statements: Sequence[Statement], needed: Collection[str]) -> Nest:
    """The tensors that are `needed` reach memory, and so does any that is written in pieces.

    No statement may read what it writes, save at the very element that it is writing.
    """
    names = [x.output.tensor for x in statements]
    whole = [x.output for x in statements if not x.accumulates and is_plain(x.output)]
    local = frozenset(x.tensor for x in whole if names.count(x.tensor) == 1) - set(needed)
    return Nest((), (), tuple(statements), local)


def parts_layout(result: Layout, count: int) -> Layout:
    """Returns the layout of the copies of a result that a nest's tasks reduce into."""
    nesting = [*(axis + 1 for axis in result.fastest_first), 0]
    return Layout.nested((count, *result.shape), summed_in(result.dtype), nesting)


def in_parts(
    nest: Nest, results: Collection[str], count: int, tensors: Tensors
) -> tuple[Nest, list[Statement]]:
    """Sends those results to a part for each task. Also returns the statements that join them."""
    statements, joins = list(nest.statements), []
    for at, statement in enumerate(statements):
        if (output := statement.output).tensor in results:
            layout = parts_layout(tensors.layouts[output.tensor], count)
            name, whole = tensors.declare(output.tensor, layout, "parts"), tensors.whole(output)
            part = tensors.sizes.like("part", count)
            parts = Access(name, (part, *whole.subscripts), layout.dtype)
            over = tuple(index for index, _ in part.terms)
            joins.append(replace(statement, output=whole, terms=(), epilogue=parts, reduced=over))
            statements[at] = replace(statement, output=in_part(output, name, part))
    return replace(nest, results=tuple(statements)), joins


def in_part(access: Access, parts: str, part: Affine) -> Access:
    """Returns the same element of one of a result's parts."""
    return Access(
        parts,
        (part, *access.subscripts),
        summed_in(access.dtype),
        bounded=frozenset(axis + 1 for axis in access.bounded),
        periodic=frozenset(axis + 1 for axis in access.periodic),
        lookups=tuple(x._replace(axis=x.axis + 1) for x in access.lookups),
    )


def is_gemm(statement: Statement, tensors: Tensors, target: Target) -> bool:
    factors, kept = statement.factors, set(statement.kept)
    if target.traits.has_semirings and (found := product_in(statement)):
        factors, kept = found[1], set(statement.output.indices)
    if len(factors) != 2 or len(statement.terms) > 1:
        return False
    a, b = (set(x.indices) for x in factors)
    groups = kept & (a - b), kept & (b - a), (a & b) - kept
    extents = [prod(int(tensors.sizes[x]) for x in group) for group in groups]
    smallest = min(int(tensors.bytes_of(x)) for x in factors)
    return min(extents) >= _GEMM_EXTENT and smallest > _SMALL_OPERATOR_BYTES


class NestSearch:
    """`library` lowers a program whose given tensors it is told, and `cost` prices statements."""

    def __init__(
        self,
        tensors: Tensors,
        target: Target,
        library: Callable[[Program, set[str]], Statements],
        cost: Callable[[Statements], float],
    ) -> None:
        self._tensors, self._target, self._library, self._cost = tensors, target, library, cost

    def best(self, program: Program, given: set[str]) -> Statements:
        plain = self._library(program, set(given))
        suits_gemm = partial(is_gemm, tensors=self._tensors, target=self._target)
        if len(program.statements) > _LONGEST_PROGRAM or all(map(suits_gemm, program.statements)):
            return plain
        prepared = [y for x in program.statements for y in self._prepared(x)]
        widened = with_wide_sums(prepared, self._tensors, given, _is_one_pass)
        self._statements = list(self._with_zeros(widened, set(given)))
        self._given, self._outputs = given, {*given, *program.outputs}
        chosen, start = [], 0
        for is_product, run in groupby(self._statements, suits_gemm):
            end = start + len(list(run))
            chosen += (self._by_library if is_product else self._best)(start, end).statements
            start = end
        if not any(isinstance(x, Nest) for x in chosen):
            return plain
        is_cheaper = self._priced(chosen).cycles * _WORTH_GENERATING < self._priced(plain).cycles
        return chosen if is_cheaper and not self._is_tuned(plain) else plain

    def _is_tuned(self, statements: Statements) -> bool:
        """Whether it is one kernel with a measured schedule, which outweighs a prediction."""
        (first, *others), tensors = statements, self._tensors
        if others or not has_entries() or isinstance(first, Nest | Cascade):
            return False
        is_kernel = isinstance(first, Fused) or bool(first.terms)
        return is_kernel and self._target.is_tuned(first, tensors.sizes, tensors.layouts)

    def _with_zeros(self, statements: Sequence[Statement], given: set[str]) -> Iterator[Statement]:
        """Clears a temporary before the first statement that adds to it."""
        for statement in statements:
            if statement.accumulates and statement.output.tensor not in given:
                yield Statement(self._tensors.whole(statement.output), (), Constant(0))
            given.add(statement.output.tensor)
            yield statement

    def _prepared(self, statement: Statement) -> Iterator[Statement]:
        """Yields statements that a nest can take, and that leave it the most freedom."""
        tensors, output = self._tensors, statement.output
        own = {x for x in statement.reads if x.tensor == output.tensor}
        is_few = prod(int(tensors.sizes[x]) for x in output.indices) <= _FEW_RESULTS
        is_summed = any(set(x.indices) - set(statement.kept) for x in statement.terms)
        if own and (own != {output} or not is_plain(output)):
            value = tensors.temporary(output.indices, output)
            yield from self._prepared(replace(statement, output=value, accumulates=False))
            yield Statement(output, (), value, accumulates=statement.accumulates)
        elif len(statement.terms) != 1 or statement.reduced or not is_summed:
            yield statement
        elif statement.epilogue != TOTAL or statement.terms[0].scale != 1:
            (term,) = statement.terms
            if not (is_few or self._is_chain(statement)) or abs(term.scale) < 1:
                yield statement
                return
            total = tensors.temporary([x for x in output.indices if x in term.indices], output)
            yield from self._prepared(Statement(total, (Term(term.factors),)))
            scaled = Apply("*", (Constant(term.scale), total)) if term.scale != 1 else total
            yield replace(statement, terms=(), epilogue=with_total(statement.epilogue, scaled))
        elif self._is_chain(statement):
            yield from self._in_pairs(statement)
        else:
            yield statement

    def _is_chain(self, statement: Statement) -> bool:
        """Whether multiplying its factors in pairs could save arithmetic."""
        (term,) = statement.terms
        return len(term.factors) > 2 and all(
            set(x.indices) != set(term.indices) for x in term.factors
        )

    def _in_pairs(self, statement: Statement) -> Iterator[Statement]:
        """Applies the other factors to the largest one at a time, as sum factorisation does.

        The innermost index is replaced while the tensor is smallest, so most vectors are long.
        """
        tensors, output, factors = self._tensors, statement.output, list(statement.factors)

        def points(indices: Collection[str]) -> int:
            return prod(int(tensors.sizes[x]) for x in indices)

        def rank(factor: Access) -> tuple[bool, int, int]:
            new = set(factor.indices) - set(current.indices)
            old = set(factor.indices) - new
            place = max([-1, *map(current.indices.index, old)])
            return not old, points(new), -place if points(new) > points(old) else place

        factors.remove(current := max(factors, key=lambda x: points(x.indices)))
        while factors[1:]:
            factors.remove(factor := min(factors, key=rank))
            wanted = {*output.indices, *(x for y in factors for x in y.indices)}
            new = [x for x in factor.indices if x not in current.indices]
            indices = [y for x in current.indices for y in ([x] if x in wanted else new)] + new
            result = tensors.nested([x for x in dict.fromkeys(indices) if x in wanted], output)
            yield Statement(result, (Term((current, factor)),))
            current = result
        yield replace(statement, terms=(Term((current, *factors)),))

    def _needed_after(self, end: int) -> set[str]:
        later = self._statements[end:]
        return self._outputs.union(x.tensor for y in later for x in (*y.reads, y.output))

    def _best(self, start: int, end: int) -> _Priced:
        """Tries one nest, and two halves too if that nest leaves much to gain."""
        tensors, choices, wasted = self._tensors, [self._by_library(start, end)], inf
        earlier = {x.output.tensor for x in self._statements[:start]}
        nest = nest_of(self._statements[start:end], self._needed_after(end) | earlier)
        if nest.outputs and end - start <= _MOST_STATEMENTS:
            schedule = self._target.loop_nest(nest, tensors.sizes, tensors.layouts)
            if schedule:
                choices.append(self._priced([nest]))
                wasted = schedule.wasted_cycles - choices[-1].cycles / 10
        if end - start > 1 and wasted > self._target.traits.launch_cycles:
            middle = min(range(start + 1, end), key=lambda at: self._crossing(start, at, end))
            first, then = self._best(start, middle), self._best(middle, end)
            choices.append(_Priced(first.cycles + then.cycles, first.statements + then.statements))
        return min(choices, key=lambda x: x.cycles)

    def _crossing(self, start: int, at: int, end: int) -> tuple[int, int]:
        """Returns the bytes that a cut sends through memory, and how uneven its halves are."""
        written = {x.output.tensor for x in self._statements[start:at]} - self._outputs
        read = {x.tensor for y in self._statements[at:end] for x in y.reads}
        size = sum(int(self._tensors.layouts[x].bytes) for x in written & read)
        return size, abs(2 * at - start - end)

    def _by_library(self, start: int, end: int) -> _Priced:
        statements = tuple(self._statements[start:end])
        given = self._given.union(x.output.tensor for x in self._statements[:start])
        outputs = self._needed_after(end).intersection(x.output.tensor for x in statements)
        return self._priced(self._library(Program(statements, tuple(sorted(outputs))), given))

    def _priced(self, statements: Statements) -> _Priced:
        """A general statement costs what a nest of its own does."""
        alone = [
            nest_of([x], [x.output.tensor]) if isinstance(x, Statement) and not x.terms else x
            for x in statements
        ]
        return _Priced(self._cost(alone), statements)


def _is_one_pass(writes: Sequence[Statement]) -> bool:
    return len(writes) == 1 and is_plain(writes[0].output)
