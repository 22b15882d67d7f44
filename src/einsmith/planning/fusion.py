"""Makes one `Fused` statement of a group, and plain statements of that where it does not pay."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import mul
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Expression, Fused, Statement, Term, Total
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import accesses_in
from einsmith.ir.statements import TOTAL
from einsmith.planning.groups import Group, is_plain, reduces
from einsmith.planning.rewriting import Indices, map_reads, substituted

_MOST_NODES = 300  # of an expression, which a tensor that is read twice doubles
_LEAST_OUTER_PRODUCTS = 3  # fewer are cheaper as an expression


class TooLarge(Exception):
    pass


class _Value(NamedTuple):
    """A sum of terms, and of an expression if there is one."""

    terms: tuple[Term, ...] = ()
    rest: Expression | None = None
    tensor: Access | None = None  # that the terms were written for

    def times(self, factor: complex) -> "_Value":
        terms = tuple(Term(term.factors, term.scale * factor) for term in self.terms)
        return _Value(terms, self.rest and Apply("*", (Constant(factor), self.rest)), self.tensor)

    def joined(self, sign: str, other: "_Value") -> "_Value":
        signed = other.times(-1) if sign == "-" else other
        rest = Apply(sign, (self.rest, other.rest)) if self.rest and other.rest else None
        tensor = self.tensor if self.terms else other.tensor
        return _Value(self.terms + signed.terms, rest or self.rest or signed.rest, tensor)


def _product(factors: Sequence[Expression], scale: complex) -> Expression:
    every = factors if scale == 1 else [Constant(scale), *factors]
    return reduce(lambda x, y: Apply("*", (x, y)), every)


def _factors(node: Expression) -> Iterator[Expression]:
    if isinstance(node, Apply) and node.function == "*":
        for argument in node.arguments:
            yield from _factors(argument)
    else:
        yield node


def _as_term(node: Expression) -> Term | None:
    """If it is a product of tensors and numbers."""
    factors = list(_factors(node))
    scales = [x.value for x in factors if isinstance(x, Constant)]
    accesses = tuple(x for x in factors if isinstance(x, Access))
    if not accesses or len(accesses) + len(scales) < len(factors):
        return None
    return Term(accesses, reduce(mul, scales, 1))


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
        """Also the statements that finish its reductions. Raises TooLarge."""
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
                value = self._values.get(output.tensor, _Value()).joined("+", value)
                self._values[output.tensor] = value._replace(tensor=output)
                _checked(value.rest or TOTAL)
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
            return _Value(terms)
        if isinstance(node, Access) and node.tensor in self._group.held:
            if self._reads[node.tensor] > 1:
                self._values[node.tensor] = _Value((), self._closed(self._values[node.tensor]))
            return self._values[node.tensor]
        if not isinstance(node, Apply):
            return _Value((), node)
        if (term := _as_term(node)) and self._is_outer_product(term):
            return _Value((term,))
        first, *others = (self._value(x, terms) for x in node.arguments)
        if node.function in ("+", "-"):
            return first.joined(node.function, others[0])
        for value, factor in ((first, *others), (*others, first)) if node.function == "*" else ():
            if value.terms and not factor.terms and isinstance(factor.rest, Constant):
                return value.times(factor.rest.value)
        return _Value((), Apply(node.function, tuple(map(self._closed, (first, *others)))))

    def _is_outer_product(self, term: Term) -> bool:
        counts = [len(factor.indices) for factor in term.factors]
        is_held = any(factor.tensor in self._group.held for factor in term.factors)
        return len(counts) == 2 and all(counts) and sum(counts) == len(term.indices) and not is_held

    def _closed(self, value: _Value) -> Expression:
        """Its terms become a sum of their own."""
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
        parts += [value.rest] if value.rest else []
        return _checked(reduce(lambda x, y: Apply("+", (x, y)), parts))


def _occurrences(statement: Statement) -> list[Access]:
    return [*statement.factors, *accesses_in(statement.epilogue)]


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
        summed = _as_term(result.epilogue)
        if not (summed and set(result.reduced) <= set(summed.indices)):
            summed = Term((new_tensor(fused.space, result.output),))
            yield Statement(summed.factors[0], (), result.epilogue)
        yield Statement(result.output, (summed,), accumulates=result.accumulates)
