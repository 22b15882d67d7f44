"""Rewrites a program into statements that one kernel can run.

Such a statement has one term of one or two factors, writes each element of its output at most once
and inside the array, and has an epilogue whose few reads need no bounds. Only factors are bounded,
and only on the axes that they really leave. A group of statements may become one `Fused` instead.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import cache
from typing import NamedTuple

import numpy as np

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
from einsmith.ir.expressions import accesses_in
from einsmith.ir.layouts import Shape, Strides
from einsmith.ir.statements import TOTAL
from einsmith.planning import scatters
from einsmith.planning.fused_view import has_kernel_form
from einsmith.planning.fusion import Fuser, TooLarge, in_slices, unfused, with_small_scales
from einsmith.planning.groups import find_groups
from einsmith.planning.guards import guarded
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import is_one_step, split_into_pairs
from einsmith.planning.precision import with_scales_inside, with_wide_sums
from einsmith.planning.rewriting import (
    in_copy,
    line,
    map_accesses,
    map_reads,
    redirected,
    substituted,
    tightened,
    with_total,
)
from einsmith.planning.temporaries import Tensors
from einsmith.planning.view import MAX_EXTRAS

_ZERO = Constant(0)


class Lowered(NamedTuple):
    statements: list[Statement | Fused]
    tensors: Tensors


class Scatters(Enum):
    GATHERED = "as gathers, under a guard"
    UNROLLED = "a tap at a time"
    EXACT = "a tap at a time, however many there are, in the place of gathers whose guard failed"


class Choices(NamedTuple):
    """What a target may decide."""

    prefers_fused: Callable[[Lowered, Lowered], bool] | None = None  # given it, and the other way
    scatters: Scatters = Scatters.GATHERED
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
    tensors, given = Tensors(sizes, shapes, strides), set(given)
    lowering = _Lowering(tensors, choices)
    written = [y for x in program.statements for y in with_scales_inside(x, tensors)]
    written = with_wide_sums(written, tensors, given, lowering.is_one_pass)
    statements: dict[int, Statement | Fused] = dict(enumerate(written))
    finishes: dict[int, list[Statement]] = {}
    for group in find_groups(written, {*given, *program.outputs}):
        members = [written[at] for at in group.members]
        with suppress(TooLarge):
            if not any(tensors.is_empty(x) for y in members for x in (y.output, *y.reads)):
                last, fuser = max(group.members), Fuser(group, tensors.sizes, tensors.temporary)
                fused, finishes[last] = fuser.fuse(written)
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
            lowering.add(statement, Statement(tensors.whole(statement.output), (), _ZERO))
        elif waiting and isinstance(then := waiting[0], Statement) and _starts(statement, then):
            lowering.add(then, statement)
            waiting.popleft()
        else:
            lowering.add(statement)
        given.update(output.tensor for output in statement.outputs)
    return Lowered(lowering.statements, tensors)


def _starts(first: Statement, then: Statement) -> bool:
    """Whether `first` only fills in the values that `then` adds to."""
    target = first.output.tensor
    is_read = any(access.tensor == target for access in then.reads)
    return not (first.terms or first.accumulates or is_read) and then.output.tensor == target


class _Lowering:
    def __init__(self, tensors: Tensors, choices: Choices) -> None:
        self.statements: list[Statement | Fused] = []
        self._tensors, self._sizes, self._choices = tensors, tensors.sizes, choices

    def is_one_pass(self, writes: Sequence[Statement]) -> bool:
        """Whether consecutive statements come to write each element of their tensor once."""
        statement = self._simplified(writes[-1])
        if len(writes) == 1:
            return self._is_gather(statement) or self._can_gather(statement)
        return len(writes) == 2 and _starts(*writes) and self._can_gather(statement)

    def _is_gather(self, statement: Statement) -> bool:
        output = statement.output
        if not self._choices.has_fixed_sizes:
            return all(len(subscript.terms) < 2 for subscript in output.subscripts)
        return scatters.is_gather(output, self._tensors.shapes[output.tensor], self._sizes)

    def _can_gather(self, statement: Statement) -> bool:
        may_gather = self._choices.has_fixed_sizes and self._choices.scatters is Scatters.GATHERED
        return may_gather and scatters.can_gather(statement, self._tensors.shapes, self._sizes)

    def add(self, statement: Statement, first_value: Statement | None = None) -> None:
        """`first_value` fills the output first."""
        is_empty, is_fixed = self._tensors.is_empty(statement.output), self._choices.has_fixed_sizes
        statement = self._simplified(self._without_reading_itself(statement))
        is_gather = not is_fixed or self._is_gather(statement)
        if not is_empty and (first_value or not is_gather) and self._can_gather(statement):
            self._add_as_gathers(statement, first_value)
            return
        if first_value:
            self.add(first_value)
        if is_empty:
            return
        if is_gather:
            if first_value and first_value.epilogue == _ZERO and is_fixed:
                statement = replace(statement, accumulates=False)  # so that the zeros are not read
            self._add_gather(statement)
            return
        shape = self._tensors.shapes[statement.output.tensor]
        is_limited = self._choices.scatters is not Scatters.EXACT
        for piece in scatters.unrolled(statement, shape, self._sizes, is_limited):
            self._add_gather(self._simplified(piece))

    def _add_as_gathers(self, scatter: Statement, first_value: Statement | None) -> None:
        has_windows = any(subscript.terms[1:] for subscript in scatter.output.subscripts)
        if has_windows:
            # A guard covers one product, whose only padding is what the gathers add.
            factors = self._two_factors(scatter.factors, scatter.output)
            term = Term(tuple(map(self._unpadded, factors)), scatter.terms[0].scale)
            scatter = replace(scatter, terms=(term,))
            if first_value and _reads(first_value.epilogue) >= MAX_EXTRAS:
                stored = self._stored(first_value.epilogue, first_value.output)
                first_value = replace(first_value, epilogue=stored)  # A guard may need one read.
        start = len(self.statements)
        for piece in scatters.gathers(scatter, self._tensors.shapes, self._sizes, first_value):
            self._add_gather(self._simplified(piece), is_one_product=has_windows)
        if has_windows:
            pieces = [x for x in self.statements[start:] if isinstance(x, Statement)]
            source = (first_value, scatter) if first_value else (scatter,)
            self.statements[start:] = guarded(source, pieces)

    def add_group(self, fused: Fused) -> None:
        earlier, self.statements = self.statements, []
        for statement in unfused(fused, self._tensors.temporary):
            self.add(statement)
        apart, self.statements = Lowered(self.statements, self._tensors), []
        together, prefers_fused = (
            Lowered(self.statements, self._tensors),
            self._choices.prefers_fused,
        )
        has_choice = len(apart.statements) > 1 and prefers_fused and self._add_fused(fused)
        is_fused = has_choice and prefers_fused and prefers_fused(together, apart)
        self.statements = earlier
        may_slice = self._choices.has_fixed_sizes and not is_fused
        if may_slice and len(slices := list(in_slices(fused, self._sizes))) > 1:
            for statement in (x for y in slices for x in unfused(y, self._tensors.temporary)):
                self.add(statement)
        else:
            self.statements += (together if is_fused else apart).statements

    def _add_fused(self, fused: Fused) -> bool:
        space = tuple(index for index in fused.space if self._sizes[index] > 1)
        results = [
            replace(self._simplified(x), reduced=tuple(y for y in x.reduced if y in space))
            for x in fused.results
        ]
        if any(result.reduced for result in results):
            # The kernel tests no bounds, and a padded copy is far smaller than all the addends.
            unpadded = cache(self._unpadded)
            results = [replace(x, epilogue=map_reads(x.epilogue, unpadded)) for x in results]
        sums = list(map(self._simplified, fused.sums))
        if not (space and has_kernel_form(Fused(space, tuple(sums), tuple(results)))):
            return False
        for at, each in enumerate(sums):
            terms = [Term(self._two_factors(x.factors, each.output), x.scale) for x in each.terms]
            sums[at] = replace(each, terms=tuple(terms))
        self.statements.append(with_small_scales(Fused(space, tuple(sums), tuple(results))))
        return True

    def _unpadded(self, access: Access) -> Access:
        """Returns the same read of a copy that has the padding's zeros, if it has any."""
        if not access.bounded:
            return access
        ranges = [subscript.range(self._sizes) for subscript in access.subscripts]
        shape = tuple(high - low + 1 for low, high in ranges)
        dtype = np.dtype(np.uint8) if access.dtype.kind == "b" else access.dtype
        name = self._tensors.shaped_like(access, dtype, shape)
        copy = replace(in_copy(access, name, [low for low, _ in ranges]), dtype=dtype)
        whole = self._tensors.whole(copy)
        places = [line(x, 1, low) for x, (low, _) in zip(whole.subscripts, ranges, strict=True)]
        self._add_gather(
            self._simplified(Statement(whole, (), replace(access, subscripts=tuple(places))))
        )
        return copy

    def _without_reading_itself(self, statement: Statement) -> Statement:
        target = statement.output
        if all(access.tensor != target.tensor for access in statement.reads):
            return statement
        whole = self._tensors.whole(target)
        copy = replace(whole, tensor=self._tensors.shaped_like(target, target.dtype))
        self.add(Statement(copy, (), whole))
        return replace(redirected(statement, target.tensor, copy), output=target)

    def _simplified(self, statement: Statement) -> Statement:
        """Drops indices that have one value, bounds that are never met, and what is all zeros."""
        accesses = (statement.output, *statement.reads)
        single = {x: Affine() for access in accesses for x in access.indices if self._sizes[x] == 1}
        statement = map_accesses(substituted(statement, single), self._tightened)
        epilogue = map_reads(
            statement.epilogue, lambda x: _ZERO if self._tensors.is_empty(x) else x
        )
        if statement.terms and any(map(self._tensors.is_empty, statement.terms[0].factors)):
            return replace(statement, terms=(), epilogue=with_total(epilogue, _ZERO))
        return replace(statement, epilogue=epilogue)

    def _tightened(self, access: Access) -> Access:
        shape = self._tensors.shapes[access.tensor]
        return tightened(access, shape, self._sizes) if self._choices.has_fixed_sizes else access

    def _stored(self, value: Expression, output: Access) -> Access:
        used = {index for access in accesses_in(value) for index in access.indices}
        temporary = self._tensors.temporary([x for x in output.indices if x in used], output)
        self._add_gather(Statement(temporary, (), value))
        return temporary

    def _add_gather(self, statement: Statement, is_one_product: bool = False) -> None:
        output = replace(statement.output, bounded=frozenset())
        if statement.terms and _reads(statement.epilogue) > MAX_EXTRAS:
            used = statement.terms[0].indices
            total = self._tensors.temporary(
                [index for index in output.indices if index in used], output
            )
            self._add_gather(Statement(total, statement.terms))
            statement = replace(statement, terms=(), epilogue=with_total(statement.epilogue, total))
        statement = replace(statement, epilogue=self._with_few_reads(statement.epilogue, output))
        term, epilogue = self._one_term(statement)
        if term.scale != 1:
            epilogue = with_total(epilogue, Apply("*", (Constant(term.scale), TOTAL)))
        factors = term.factors if is_one_product else self._two_factors(term.factors, output)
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
        if is_one_step(Statement(output, (Term(factors),))) or _is_scaled_sum(factors, output):
            return factors
        used = Term(factors).indices
        whole = self._tensors.temporary(
            [index for index in output.indices if index in used], output
        )
        product = Statement(whole, (Term(factors),))
        *early, last = split_into_pairs(
            product, self._sizes, self._tensors.strides, AUTOMATIC, whole.dtype, "'"
        ).statements
        names: dict[str, str] = {}

        def renamed(statement: Statement) -> Statement:
            return map_accesses(
                statement, lambda x: replace(x, tensor=names.get(x.tensor, x.tensor))
            )

        for pair in early:
            names[pair.output.tensor] = self._tensors.nested(pair.output.indices, output).tensor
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


def _is_scaled_sum(factors: Sequence[Access], output: Access) -> bool:
    """Whether one factor only scales the other's sum. Summing first could overflow, for no gain."""
    if len(factors) != 2:
        return False
    scale, summed = sorted((set(x.indices) for x in factors), key=len)
    return scale <= summed & set(output.indices)


def _reads(expression: Expression) -> int:
    return len(set(accesses_in(expression)))
