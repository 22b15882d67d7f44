"""Rewrites a program into statements that one kernel can run.

Such a statement has one term of one or two factors, writes each element of its output at most once
and inside the array, and has an epilogue whose few reads need no bounds. Only factors are bounded,
and only on the axes that they really leave. A group of statements may become one `Fused` instead.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from einsmith.frontends.equation import Shape
from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    Fused,
    Program,
    Sizes,
    Statement,
    Term,
)
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.expressions import accesses_in
from einsmith.ir.statements import TOTAL
from einsmith.planning import scatters
from einsmith.planning.fused_view import has_kernel_form
from einsmith.planning.fusion import Fuser, TooLarge, unfused
from einsmith.planning.groups import find_groups
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import is_one_step, split_into_pairs
from einsmith.planning.rewriting import (
    Indices,
    map_accesses,
    map_reads,
    substituted,
    tightened,
    with_total,
)
from einsmith.planning.view import MAX_EXTRAS, Strides, dense_strides, index_strides

_ZERO = Constant(0)


class Lowered(NamedTuple):
    statements: list[Statement | Fused]
    sizes: dict[str, int]
    temporaries: dict[str, tuple[Shape, DType]]  # C-contiguous


class Choices(NamedTuple):
    """What a target may decide."""

    prefers_fused: Callable[[Lowered, Lowered], bool] | None = None  # given it, and the other way
    unrolls_scatters: bool = False
    has_fixed_sizes: bool = True  # if not, bounds and scatters are left for run time


def lower(
    program: Program,
    sizes: Sizes,
    shapes: Mapping[str, Shape],
    strides: Mapping[str, Strides],
    given: set[str],
    choices: Choices,
) -> Lowered:
    """`shapes` and `strides` have all of the program's tensors. Those `given` hold values."""
    lowering, given = _Lowering(sizes, shapes, strides, choices), set(given)
    statements: dict[int, Statement | Fused] = dict(enumerate(program.statements))
    finishes: dict[int, list[Statement]] = {}
    for group in find_groups(program.statements, {*given, *program.outputs}):
        members = [program.statements[at] for at in group.members]
        with suppress(TooLarge):
            if not any(lowering.is_empty(x) for y in members for x in (y.output, *y.reads)):
                last, fuser = max(group.members), Fuser(group, lowering.sizes, lowering.temporary)
                fused, finishes[last] = fuser.fuse(program.statements)
                for at in group.members:
                    statements[at] = fused
                for at in group.members.keys() - {last}:
                    del statements[at]
    waiting = deque(x for at, y in statements.items() for x in (y, *finishes.get(at, ())))
    while waiting:
        statement = waiting.popleft()
        if isinstance(statement, Fused):
            lowering.add_group(statement)
        elif statement.accumulates and statement.output.tensor not in given:
            lowering.add(statement, lowering.filling(statement.output, _ZERO))
        elif waiting and isinstance(then := waiting[0], Statement) and _starts(statement, then):
            lowering.add(then, statement)
            waiting.popleft()
        else:
            lowering.add(statement)
        given.update(output.tensor for output in statement.outputs)
    return Lowered(lowering.statements, lowering.sizes, lowering.temporaries)


def _starts(first: Statement, then: Statement) -> bool:
    """Whether `first` only fills in the values that `then` adds to."""
    target = first.output.tensor
    is_read = any(access.tensor == target for access in then.reads)
    return not (first.terms or first.accumulates or is_read) and then.output.tensor == target


class _Lowering:
    def __init__(
        self,
        sizes: Sizes,
        shapes: Mapping[str, Shape],
        strides: Mapping[str, Strides],
        choices: Choices,
    ) -> None:
        self._prefers_fused, self._unrolls_scatters, self._has_fixed_sizes = choices
        self.statements: list[Statement | Fused] = []
        self.sizes = Indices(sizes)
        self.temporaries: dict[str, tuple[Shape, DType]] = {}
        self._shapes, self._strides = dict(shapes), dict(strides)
        self._numbers = count(sum("'" in name for name in shapes))  # past the frontend's own

    def filling(self, like: Access, value: Expression) -> Statement:
        subscripts = tuple(self.sizes.like("i", extent) for extent in self._shapes[like.tensor])
        return Statement(Access(like.tensor, subscripts, like.dtype), (), value)

    def add(self, statement: Statement, first_value: Statement | None = None) -> None:
        """`first_value` fills the output first."""
        output, shape = statement.output, self._shapes[statement.output.tensor]
        statement = self._simplified(self._without_reading_itself(statement))
        is_empty = 0 in shape or any(self.sizes[index] == 0 for index in output.indices)
        is_gather = not self._has_fixed_sizes or scatters.is_gather(
            statement.output, shape, self.sizes
        )
        may_gather = self._has_fixed_sizes and not (is_empty or self._unrolls_scatters)
        if may_gather and scatters.can_gather(statement) and (first_value or not is_gather):
            for piece in scatters.gathers(statement, shape, self.sizes, first_value):
                self._add_gather(self._simplified(piece))
            return
        if first_value:
            self.add(first_value)
        if is_empty:
            return
        if is_gather:
            if first_value and first_value.epilogue == _ZERO and self._has_fixed_sizes:
                statement = replace(statement, accumulates=False)  # so that the zeros are not read
            self._add_gather(statement)
        else:
            for piece in scatters.unrolled(statement, shape, self.sizes):
                self._add_gather(self._simplified(piece))

    def add_group(self, fused: Fused) -> None:
        earlier, self.statements = self.statements, []
        for statement in unfused(fused, self.temporary):
            self.add(statement)
        apart, self.statements = Lowered(self.statements, self.sizes, self.temporaries), []
        together = apart._replace(statements=self.statements)
        has_choice = len(apart.statements) > 1 and self._prefers_fused and self._add_fused(fused)
        is_fused = has_choice and self._prefers_fused and self._prefers_fused(together, apart)
        self.statements = earlier
        self.statements += (together if is_fused else apart).statements

    def _add_fused(self, fused: Fused) -> bool:
        space = tuple(index for index in fused.space if self.sizes[index] > 1)
        results = [
            replace(self._simplified(x), reduced=tuple(y for y in x.reduced if y in space))
            for x in fused.results
        ]
        sums = list(map(self._simplified, fused.sums))
        if not (space and has_kernel_form(Fused(space, tuple(sums), tuple(results)))):
            return False
        for at, each in enumerate(sums):
            terms = [Term(self._two_factors(x.factors, each.output), x.scale) for x in each.terms]
            sums[at] = replace(each, terms=tuple(terms))
        self.statements.append(Fused(space, tuple(sums), tuple(results)))
        return True

    def _without_reading_itself(self, statement: Statement) -> Statement:
        target = statement.output
        if all(access.tensor != target.tensor for access in statement.reads):
            return statement
        whole = self.filling(target, _ZERO).output
        copy = self._declare(whole.subscripts, self._shapes[target.tensor], target)
        self.add(Statement(copy, (), whole))
        moved = map_accesses(
            statement,
            lambda x: (
                replace(x, tensor=copy.tensor, dtype=copy.dtype) if x.tensor == target.tensor else x
            ),
        )
        return replace(moved, output=target)

    def _simplified(self, statement: Statement) -> Statement:
        """Drops indices that have one value, bounds that are never met, and what is all zeros."""
        accesses = (statement.output, *statement.reads)
        single = {x: Affine() for access in accesses for x in access.indices if self.sizes[x] == 1}
        statement = map_accesses(substituted(statement, single), self._tightened)
        epilogue = map_reads(statement.epilogue, lambda x: _ZERO if self.is_empty(x) else x)
        if statement.terms and any(map(self.is_empty, statement.terms[0].factors)):
            return replace(statement, terms=(), epilogue=with_total(epilogue, _ZERO))
        return replace(statement, epilogue=epilogue)

    def _tightened(self, access: Access) -> Access:
        shape = self._shapes[access.tensor]
        return tightened(access, shape, self.sizes) if self._has_fixed_sizes else access

    def is_empty(self, access: Access) -> bool:
        return 0 in self._shapes[access.tensor] or any(self.sizes[x] == 0 for x in access.indices)

    def _declare(self, subscripts: tuple[Affine, ...], shape: Shape, like: Access) -> Access:
        stem = like.tensor.partition("'")[0]
        access = Access(f"{stem}'{next(self._numbers)}", subscripts, summed_in(like.dtype))
        self.temporaries[access.tensor], self._shapes[access.tensor] = (shape, access.dtype), shape
        nesting = list(range(len(shape)))[::-1]
        self._strides[access.tensor] = dense_strides(shape, access.dtype.itemsize, nesting)
        return access

    def temporary(self, indices: Sequence[str], like: Access) -> Access:
        """Named after another tensor, and nested as that is."""
        steps = index_strides(like, self._strides[like.tensor])
        if steps.keys() >= set(indices):
            indices = sorted(indices, key=lambda index: -abs(steps[index]))
        return self._nested(indices, like)

    def _nested(self, indices: Sequence[str], like: Access) -> Access:
        shape = tuple(self.sizes[index] for index in indices)
        return self._declare(tuple(map(Affine.of, indices)), shape, like)

    def _stored(self, value: Expression, output: Access) -> Access:
        used = {index for access in accesses_in(value) for index in access.indices}
        temporary = self.temporary([x for x in output.indices if x in used], output)
        self._add_gather(Statement(temporary, (), value))
        return temporary

    def _add_gather(self, statement: Statement) -> None:
        output = replace(statement.output, bounded=frozenset())
        if statement.terms and _reads(statement.epilogue) > MAX_EXTRAS:
            used = statement.terms[0].indices
            total = self.temporary([index for index in output.indices if index in used], output)
            self._add_gather(Statement(total, statement.terms))
            statement = replace(statement, terms=(), epilogue=with_total(statement.epilogue, total))
        statement = replace(statement, epilogue=self._with_few_reads(statement.epilogue, output))
        term, epilogue = self._one_term(statement)
        if term.scale != 1:
            epilogue = with_total(epilogue, Apply("*", (Constant(term.scale), TOTAL)))
        factors = self._two_factors(term.factors, output)
        epilogue = map_reads(epilogue, lambda x: self._stored(x, output) if x.bounded else x)
        self.statements.append(
            Statement(output, (Term(factors),), epilogue, (), statement.accumulates)
        )

    def _one_term(self, statement: Statement) -> tuple[Term, Expression]:
        """A kernel must read something: an access of the epilogue, or else the output, unused."""
        if statement.terms:
            return statement.terms[0], statement.epilogue
        reads = list(accesses_in(statement.epilogue))
        first = max(reads, key=lambda x: (bool(x.bounded), len(x.indices)), default=None)
        epilogue = map_reads(statement.epilogue, lambda x: TOTAL if x == first else x)
        return Term((first or replace(statement.output, bounded=frozenset()),)), epilogue

    def _two_factors(self, factors: tuple[Access, ...], output: Access) -> tuple[Access, ...]:
        """Multiplies all but the last pair into temporaries."""
        if is_one_step(Statement(output, (Term(factors),))):
            return factors
        used = Term(factors).indices
        whole = self.temporary([index for index in output.indices if index in used], output)
        product = Statement(whole, (Term(factors),))
        *early, last = split_into_pairs(
            product, self.sizes, self._strides, AUTOMATIC, whole.dtype, "'"
        ).statements
        del self.temporaries[whole.tensor]
        names: dict[str, str] = {}

        def renamed(statement: Statement) -> Statement:
            return map_accesses(
                statement, lambda x: replace(x, tensor=names.get(x.tensor, x.tensor))
            )

        for pair in early:
            names[pair.output.tensor] = self._nested(pair.output.indices, output).tensor
            self.statements.append(renamed(pair))
        return renamed(last).terms[0].factors

    def _with_few_reads(self, expression: Expression, output: Access) -> Expression:
        """Stores parts of an expression that lacks the total, until few enough reads are left."""
        if not isinstance(expression, Apply) or _reads(expression) <= MAX_EXTRAS:
            return expression
        arguments = [self._with_few_reads(x, output) for x in expression.arguments]
        while _reads(Apply(expression.function, tuple(arguments))) > MAX_EXTRAS:
            most = max(arguments, key=_reads)
            arguments[arguments.index(most)] = self._stored(most, output)
        return Apply(expression.function, tuple(arguments))


def _reads(expression: Expression) -> int:
    return len(set(accesses_in(expression)))
