"""Rewrites a program into statements that one kernel can run.

Such a statement has one term of one or two factors, writes each element of its output at most once
and inside the array, and has an epilogue whose few reads need no bounds. Only factors are bounded,
and only on the axes that they really leave. A group of statements may become one `Fused` instead.
A general statement stays as it is, with no terms, and runs as a loop nest.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import cache, partial
from math import inf
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from einsmith.frontends.workload import Workload
from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    Fused,
    Program,
    Statement,
    Term,
)
from einsmith.ir.expressions import accesses_in
from einsmith.ir.layouts import Layout, Layouts
from einsmith.ir.semirings import Semiring, product_in
from einsmith.ir.statements import REDUCTIONS, TOTAL, Cascade
from einsmith.planning import scatters
from einsmith.planning.fused_view import has_kernel_form
from einsmith.planning.fusion import WORTH_OF_MEMORY, Fuser, TooLarge, unfused, with_small_scales
from einsmith.planning.groups import find_groups
from einsmith.planning.guards import guarded
from einsmith.planning.order import AUTOMATIC, Strategy
from einsmith.planning.pairwise import is_one_step, split_into_pairs
from einsmith.planning.precision import has_16_bit_results, with_scales_inside, with_wide_sums
from einsmith.planning.repeats import with_repeats_once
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

if TYPE_CHECKING:
    from einsmith.planning.target import Target

_ZERO, _FIRST = Constant(0), Affine()


class Lowered(NamedTuple):
    """A workload as statements that one kernel can run."""

    workload: Workload
    statements: list[Statement | Fused]
    layouts: dict[str, Layout]  # These and the sizes include what lowering has added.
    sizes: dict[str, int]


class Scatters(Enum):
    GATHERED = "as gathers, under a guard"
    UNROLLED = "a tap at a time"
    EXACT = "a tap at a time, however many there are, in the place of gathers whose guard failed"


class LoweringOptions(NamedTuple):
    cost: Callable[[Lowered], float] | None = None  # Without it, nothing is fused.
    strategy: Strategy = AUTOMATIC
    scatters: Scatters = Scatters.GATHERED
    has_fixed_sizes: bool = True  # If not, bounds and scatters are left for run time.
    nests_for: "Target | None" = None  # Loop nests may be generated for this target.
    cascades_for: "Target | None" = None  # Reductions may share a loop over tiles on this one.


PLAINLY = LoweringOptions()


def lower(workload: Workload, given: Layouts, options: LoweringOptions = PLAINLY) -> Lowered:
    """`given` has the layouts that are not the usual ones. An input's type may be narrower."""
    layouts = workload.layouts(given)
    for name, layout in layouts.items():
        layout.check_size(name)
    statements = workload.program.statements
    if any(x.dtype != layouts[x.tensor].dtype for x in workload.accesses()):
        statements = tuple(
            map_accesses(statement, lambda x: replace(x, dtype=layouts[x.tensor].dtype))
            for statement in statements
        )
    program, tensors = (
        Program(statements, workload.program.outputs),
        Tensors(workload.sizes, layouts),
    )
    lowering = _Lowering(workload, tensors, options)
    fuses_rows = bool(options.cascades_for and options.cascades_for.traits.fuses_rows)
    pairs = None
    if is_plain_product(program) and 0 not in workload.sizes.values() and not options.nests_for:
        lowering.add_product(*statements)
        if not (fuses_rows and lowering.statements[1:]):
            return lowering.lowered(lowering.statements)
        statements = tuple(x for x in lowering.statements if isinstance(x, Statement))
        pairs = program = Program(statements, program.outputs)

    def by_library(part: Program, given: set[str]) -> list[Statement | Fused]:
        if part is pairs:
            return list(part.statements)
        lowering.statements = []
        _add_program(lowering, part, tensors, set(given))
        return lowering.statements

    def cost(statements: list[Statement | Fused]) -> float:
        return options.cost(lowering.lowered(statements)) if options.cost else inf

    best: Callable[[Program, set[str]], list[Statement | Fused]] = by_library
    if options.nests_for:
        from einsmith.planning.nests import NestSearch

        best = NestSearch(tensors, options.nests_for, by_library, cost).best
    may_cascade = any(x.is_general for x in statements) or bool(
        statements[1:] and (options.nests_for or fuses_rows)
    )
    if options.cascades_for and may_cascade:
        from einsmith.planning.cascades.search import CascadeSearch

        may_guard = options.scatters is not Scatters.EXACT
        may_halve = has_16_bit_results(workload.program, layouts)
        best = CascadeSearch(tensors, options.cascades_for, best, cost, may_guard, may_halve).best
    return lowering.lowered(best(program, set(workload.inputs)))


def is_plain_product(program: Program) -> bool:
    """Whether einsum's subscripts could say it, so that only its order is left to choose."""
    statement, *others = program.statements
    if others or len(statement.terms) != 1 or statement.accumulates or statement.reduced:
        return False
    (term,), output = statement.terms, statement.output
    if statement.epilogue != TOTAL or term.scale != 1 or not _is_dense(output):
        return False
    return set(output.indices) <= set(term.indices) and all(
        x.tensor != output.tensor
        and not x.bounded
        and all(y.index or y == _FIRST for y in x.subscripts)
        for x in term.factors
    )


def _is_dense(output: Access) -> bool:
    named = [x.index for x in output.subscripts if x != _FIRST]
    return all(named) and len(set(named)) == len(named)


def _add_program(
    lowering: "_Lowering", program: Program, tensors: Tensors, given: set[str]
) -> None:
    """The tensors that are `given` hold values."""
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


def _starts(first: Statement, then: Statement) -> bool:
    """Whether `first` only fills in the values that `then` adds to."""
    target = first.output.tensor
    is_read = any(access.tensor == target for access in then.reads)
    is_general = first.is_general or then.is_general
    return (
        not (first.terms or first.accumulates or is_read or is_general)
        and then.output.tensor == target
    )


class _Lowering:
    def __init__(self, workload: Workload, tensors: Tensors, options: LoweringOptions) -> None:
        self.statements: list[Statement | Fused] = []
        self._workload, self._options = workload, options
        self._tensors, self._sizes = tensors, tensors.sizes

    def lowered(self, statements: list[Statement | Fused]) -> Lowered:
        used = [
            x.tensor for statement in statements for x in (*statement.reads, *statement.outputs)
        ]
        used += [name for x in statements if isinstance(x, Cascade) for name in sorted(x.local)]
        names = (*self._workload.arguments, *used)
        layouts = {name: self._tensors.layouts[name] for name in names}
        return Lowered(self._workload, statements, layouts, self._sizes)

    def add_product(self, product: Statement) -> None:
        """A plain product skips the rewrites that cannot apply, since `einsum` waits for this."""
        if any(self._sizes[index] == 1 for index in product.terms[0].indices):
            product = self._simplified(product)
        factors = self._two_factors(product.factors, product.output)
        self.statements.append(Statement(product.output, (Term(factors),)))

    def is_one_pass(self, writes: Sequence[Statement]) -> bool:
        """Whether consecutive statements come to write each element of their tensor once."""
        if any(x.is_general for x in writes):
            return len(writes) == 1 and writes[0].output.is_affine
        statement = self._simplified(writes[-1])
        if len(writes) == 1:
            return self._is_gather(statement) or self._can_gather(statement)
        return len(writes) == 2 and _starts(*writes) and self._can_gather(statement)

    def _is_gather(self, statement: Statement) -> bool:
        output = statement.output
        if not self._options.has_fixed_sizes:
            return all(len(subscript.terms) < 2 for subscript in output.subscripts)
        return scatters.is_gather(output, self._tensors.shape_of(output), self._sizes)

    def _can_gather(self, statement: Statement) -> bool:
        may_gather = self._options.has_fixed_sizes and self._options.scatters is Scatters.GATHERED
        return may_gather and scatters.can_gather(statement, self._tensors.layouts, self._sizes)

    def add(self, statement: Statement, first_value: Statement | None = None) -> None:
        """`first_value` fills the output first."""
        if statement.is_general:
            self._add_general(statement, first_value)
            return
        is_empty, is_fixed = self._tensors.is_empty(statement.output), self._options.has_fixed_sizes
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
                statement = replace(statement, accumulates=False)  # The zeros need not be read.
            self._add_gather(statement)
            return
        shape = self._tensors.shape_of(statement.output)
        is_limited = self._options.scatters is not Scatters.EXACT
        for piece in scatters.unrolled(statement, shape, self._sizes, is_limited):
            self._add_gather(self._simplified(piece))

    def _add_general(self, statement: Statement, first_value: Statement | None) -> None:
        if first_value:
            self.add(first_value)
        if self._tensors.is_empty(statement.output):
            return
        if any(self._sizes[index] == 0 for index in statement.reduced):
            nothing = Constant(REDUCTIONS[statement.reduction])
            self.add(Statement(statement.output, (), nothing, accumulates=statement.accumulates))
        elif self._workload.caption and (found := product_in(statement)):
            self._add_in_semiring(statement, *found)
        else:
            self.statements.append(self._simplified(self._without_reading_itself(statement)))

    def _add_in_semiring(
        self, statement: Statement, semiring: Semiring, factors: tuple[Access, ...]
    ) -> None:
        """An index of one operand is reduced first, unless a negative factor could undo that."""
        pairs = [Statement(statement.output, (Term(factors),))]
        if len(factors) > 2 or semiring.times == "+":
            tensors, output = self._tensors, statement.output
            strides = {x.tensor: tensors.layouts[x.tensor].strides for x in (*factors, output)}
            declare = partial(tensors.nested, like=output)
            pairs = split_into_pairs(
                pairs[0], self._sizes, strides, self._options.strategy, declare
            )
        self.statements += [semiring.statement(x.output, x.factors) for x in pairs]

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
        for piece in scatters.gathers(scatter, self._tensors.layouts, self._sizes, first_value):
            self._add_gather(self._simplified(piece), is_one_product=has_windows)
        if has_windows:
            pieces = [x for x in self.statements[start:] if isinstance(x, Statement)]
            source = (first_value, scatter) if first_value else (scatter,)
            self.statements[start:] = guarded(source, pieces)

    def add_group(self, fused: Fused) -> None:
        if any(result.reduced for result in fused.results):
            # Neither the fused kernel nor a loop over slices can test bounds, and a padded copy is
            # far smaller than all the addends.
            unpadded = cache(lambda access: self._unpadded(self._tightened(access)))
            results = [replace(x, epilogue=map_reads(x.epilogue, unpadded)) for x in fused.results]
            fused = replace(fused, results=tuple(results))
        earlier, self.statements = self.statements, []
        for statement in unfused(fused, self._tensors.temporary):
            self.add(statement)
        apart, self.statements, cost = self.statements, [], self._options.cost
        is_fused = (
            cost is not None
            and len(apart) > 1
            and self._add_fused(fused)
            and cost(self.lowered(self.statements)) < cost(self.lowered(apart)) * WORTH_OF_MEMORY
        )
        earlier += self.statements if is_fused else apart
        self.statements = earlier

    def _add_fused(self, fused: Fused) -> bool:
        space = tuple(index for index in fused.space if self._sizes[index] > 1)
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
        self.statements.append(with_small_scales(Fused(space, tuple(sums), tuple(results))))
        return True

    def _unpadded(self, access: Access) -> Access:
        """Returns the same read of a copy that has the padding's zeros, if it has any."""
        if not access.bounded or self._tensors.is_empty(access):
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
        shape = self._tensors.shape_of(access)
        return tightened(access, shape, self._sizes) if self._options.has_fixed_sizes else access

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
        tensors, strategy = self._tensors, self._options.strategy
        is_one = is_one_step(Statement(output, (Term(factors),))) or _is_scaled_sum(factors, output)
        if is_one and strategy.steps is None:
            return factors
        used = Term(factors).indices
        whole = tensors.temporary([x for x in output.indices if x in used], output, "product")
        if len(factors) > 3 and len({x.tensor for x in factors}) < len(factors):
            declare = partial(tensors.nested, like=output)
            shared, factors = with_repeats_once(factors, whole, self._sizes, strategy, declare)
            self.statements += shared
        *early, last = split_into_pairs(
            Statement(whole, (Term(factors),)),
            self._sizes,
            {x.tensor: tensors.layouts[x.tensor].strides for x in (*factors, whole)},
            strategy,
            lambda indices: tensors.nested(indices, output),
        )
        self.statements += early
        return last.factors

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
