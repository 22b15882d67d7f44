"""Makes one `Fused` statement of a group, and plain statements of that where it does not pay."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from math import frexp, inf
from operator import mul
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Expression, Fused, Statement, Term, Total
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import accesses_in
from einsmith.ir.statements import TOTAL
from einsmith.planning.groups import Group, is_plain, reduces
from einsmith.planning.rewriting import Indices, map_reads, substituted, with_total

WORTH_OF_MEMORY = 1.1  # A fused kernel may be so much slower, since it needs no intermediates.

_MOST_NODES = 300  # An expression doubles with each tensor that it reads twice.
_LEAST_OUTER_PRODUCTS = 3  # Fewer are cheaper as an expression.
_LARGEST_SCALE = 2**16  # Terms that share a sum must be of like size, or some could underflow.
_EXACT_FACTORS = {sign * 0.5**bits for sign in (1, -1) for bits in range(17)}


class TooLarge(Exception):
    pass


class _Value(NamedTuple):
    """An expression, in which TOTAL stands for the sum of the terms."""

    expression: Expression
    terms: tuple[Term, ...] = ()
    tensor: Access | None = None  # The terms were written for this tensor.

    def times(self, factor: complex) -> "_Value":
        """The terms take the factor, so that they can share a sum, only where that is as exact."""
        terms = tuple(Term(term.factors, term.scale * factor) for term in self.terms)
        is_exact = len(terms) == 1 or factor in _EXACT_FACTORS
        is_moderate = all(1 / _LARGEST_SCALE <= abs(x.scale) <= _LARGEST_SCALE for x in terms)
        if self.expression == TOTAL and is_exact and is_moderate:
            return self._replace(terms=terms)
        return self._replace(expression=Apply("*", (Constant(factor), self.expression)))


def _only_adds_to_total(node: Expression) -> bool:
    if isinstance(node, Apply) and node.function == "+":
        return any(map(_only_adds_to_total, node.arguments))
    return node == TOTAL


def _product(factors: Sequence[Expression], scale: complex) -> Expression:
    """A scale that shrinks comes first and one that grows last, so neither can cause overflow."""
    if scale != 1:
        factors = [*factors, Constant(scale)] if abs(scale) > 1 else [Constant(scale), *factors]
    return reduce(lambda x, y: Apply("*", (x, y)), factors)


def _factors(node: Expression) -> Iterator[Expression]:
    if isinstance(node, Apply) and node.function == "*":
        for argument in node.arguments:
            yield from _factors(argument)
    else:
        yield node


def _as_term(node: Expression) -> Term | None:
    """If it is a product of tensors, and of numbers that can safely multiply them last."""
    factors = list(_factors(node))
    scales = [x.value for x in factors if isinstance(x, Constant)]
    accesses = tuple(x for x in factors if isinstance(x, Access))
    if not accesses or len(accesses) + len(scales) < len(factors):
        return None
    is_safe = all(1 <= abs(scale) < inf for scale in scales)
    return Term(accesses, reduce(mul, scales, 1)) if is_safe else None


def _checked(expression: Expression) -> Expression:
    waiting, count = [expression], 0
    while waiting:
        node, count = waiting.pop(), count + 1
        waiting += node.arguments if isinstance(node, Apply) else ()
        if count > _MOST_NODES:
            raise TooLarge
    return expression


class Fuser:
    """`new_tensor` makes a tensor that has those indices, after the model of another."""

    def __init__(
        self, group: Group, sizes: Indices, new_tensor: Callable[[Sequence[str], Access], Access]
    ) -> None:
        self._group, self._sizes, self._new_tensor = group, sizes, new_tensor
        self._values: dict[str, _Value] = {}
        self._sums: list[Statement] = []

    def fuse(self, statements: Sequence[Statement]) -> tuple[Fused, list[Statement]]:
        """Returns the fused statement, and those that finish its reductions. Raises TooLarge."""
        space, held = self._group.space, self._group.held
        members = [self._renamed(statements[at], x) for at, x in self._group.members.items()]
        self._like = members[0].output
        self._reads = Counter(x.tensor for member in members for x in _occurrences(member))
        maps: dict[str, Statement] = {}
        results, finishes = [], []
        for member in members:
            output = member.output
            if not reduces(member, held):
                value = self._value(member.epilogue, member.terms)
                if output.tensor in self._values:
                    value = self._joined(self._values[output.tensor], "+", value)
                self._values[output.tensor] = value._replace(tensor=output)
                _checked(value.expression)
                if output.tensor not in held:
                    maps.setdefault(output.tensor, member)
                continue
            (term,) = member.terms
            factors = [self._closed(self._value(x, ())) for x in term.factors]
            is_final = (
                member.epilogue == TOTAL and is_plain(output) and {*output.indices} <= {*space}
            )
            is_final &= sum(x.output.tensor == output.tensor for x in members) == 1
            if not is_final:
                output = self._new_tensor([x for x in space if x in output.indices], output)
                finishes.append(replace(member, terms=(Term((output,)),)))
            reduced = tuple(index for index in space if index not in output.indices)
            value_summed = _checked(_product(factors, term.scale))
            adds = is_final and member.accumulates
            results.append(Statement(output, (), value_summed, reduced, adds))
        for name, first in maps.items():
            results.append(replace(first, terms=(), epilogue=self._closed(self._values[name])))
        return Fused(space, tuple(self._sums), tuple(results)), finishes

    def _renamed(self, statement: Statement, names: dict[str, str]) -> Statement:
        values = {own: Affine.of(index) for own, index in names.items()}
        for access in (statement.output, *statement.reads):
            for index in access.indices:
                if index not in values and index in self._group.space:
                    values[index] = self._sizes.like(index, self._sizes[index])
        return substituted(statement, values)

    def _value(self, node: Expression, terms: tuple[Term, ...]) -> _Value:
        if isinstance(node, Total):
            return _Value(TOTAL, terms)
        if isinstance(node, Access) and node.tensor in self._group.held:
            if self._reads[node.tensor] > 1:
                self._values[node.tensor] = _Value(self._closed(self._values[node.tensor]))
            return self._values[node.tensor]
        if not isinstance(node, Apply):
            return _Value(node)
        if (term := _as_term(node)) and self._is_outer_product(term):
            return _Value(TOTAL, (term,))
        first, *others = (self._value(x, terms) for x in node.arguments)
        if node.function in ("+", "-"):
            return self._joined(first, node.function, others[0])
        for value, factor in ((first, *others), (*others, first)) if node.function == "*" else ():
            if value.terms and not factor.terms and isinstance(factor.expression, Constant):
                return value.times(factor.expression.value)
        return _Value(Apply(node.function, tuple(map(self._closed, (first, *others)))))

    def _joined(self, first: _Value, sign: str, second: _Value) -> _Value:
        """Terms share a sum unless that would take apart a difference with something else."""
        if first.terms and second.terms:
            if second.expression == TOTAL and _only_adds_to_total(first.expression):
                more = [Term(x.factors, -x.scale if sign == "-" else x.scale) for x in second.terms]
                return first._replace(terms=(*first.terms, *more))
            if first.expression == TOTAL and sign == "+" and _only_adds_to_total(second.expression):
                return second._replace(terms=first.terms + second.terms, tensor=first.tensor)
            first = _Value(self._closed(first))
        if sign == "+" and second.terms:
            first, second = second, first  # Stored tuning is found by a text that has them so.
        expression = Apply(sign, (first.expression, second.expression))
        return (first if first.terms else second)._replace(expression=expression)

    def _is_outer_product(self, term: Term) -> bool:
        counts = [len(factor.indices) for factor in term.factors]
        is_held = any(factor.tensor in self._group.held for factor in term.factors)
        return len(counts) == 2 and all(counts) and sum(counts) == len(term.indices) and not is_held

    def _closed(self, value: _Value) -> Expression:
        """Its terms become a sum of their own."""
        if not value.terms:
            return _checked(value.expression)
        is_outer = [set(x.indices) <= set(self._group.space) for x in value.terms]
        few = sum(is_outer) < _LEAST_OUTER_PRODUCTS
        summed = [x for x, outer in zip(value.terms, is_outer, strict=True) if not (outer and few)]
        parts = [_product(x.factors, x.scale) for x in value.terms if x not in summed]
        if summed:
            self._sums.append(
                Statement(
                    self._new_tensor(self._group.space, value.tensor or self._like), (*summed,)
                )
            )
            parts.insert(0, self._sums[-1].output)
        total = reduce(lambda x, y: Apply("+", (x, y)), parts)
        return _checked(with_total(value.expression, total))


def _occurrences(statement: Statement) -> list[Access]:
    return [*statement.factors, *accesses_in(statement.epilogue)]


def with_small_scales(fused: Fused) -> Fused:
    """A kernel scales a term's operand, which could overflow if the scale were over 1.

    So the terms of a sum are divided by a power of two, and what reads the sum multiplies by it.
    """
    sums, restored = [], dict[Access, Expression]()
    for each in fused.sums:
        if (largest := max([abs(term.scale) for term in each.terms], default=1)) > 1:
            power = 2.0 ** frexp(largest)[1]
            each = replace(each, terms=tuple(Term(x.factors, x.scale / power) for x in each.terms))
            restored[each.output] = Apply("*", (Constant(power), each.output))
        sums.append(each)
    results = [
        replace(x, epilogue=map_reads(x.epilogue, lambda read: restored.get(read, read)))
        for x in fused.results
    ]
    return Fused(fused.space, tuple(sums), tuple(results))


def unfused(
    fused: Fused, new_tensor: Callable[[Sequence[str], Access], Access]
) -> Iterator[Statement]:
    """Each sum is added up in memory, a term at a time. The last term may go with its result."""
    first, *others = fused.results
    last = fused.sums[-1] if fused.sums and not (others or first.reduced) else None
    is_wide = summed_in(first.output.dtype) == first.output.dtype
    if last and first.epilogue == last.output and is_wide:
        for at, term in enumerate(last.terms):
            yield Statement(first.output, (term,), accumulates=at > 0 or first.accumulates)
        return
    for each in fused.sums:
        for at, term in enumerate(each.terms[: -1 if each is last else None]):
            yield Statement(each.output, (term,), accumulates=at > 0)
    if last:
        total = Apply("+", (last.output, TOTAL)) if len(last.terms) > 1 else TOTAL
        epilogue = map_reads(first.epilogue, lambda x: total if x == last.output else x)
        yield replace(first, terms=last.terms[-1:], epilogue=epilogue)
        return
    for result in fused.results:
        if not result.reduced:
            yield result
            continue
        if not (summed := _as_summed_term(result)):
            summed = Term((new_tensor(fused.space, result.output),))
            yield Statement(summed.factors[0], (), result.epilogue)
        yield Statement(result.output, (summed,), accumulates=result.accumulates)


def _as_summed_term(result: Statement) -> Term | None:
    term = _as_term(result.epilogue)
    return term if term and set(result.reduced) <= set(term.indices) else None
