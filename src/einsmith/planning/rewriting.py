"""Substitutions in statements, and the names of what a planner adds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from einsmith.ir import (
    Access,
    Affine,
    Apply,
    Constant,
    Expression,
    IndexValue,
    Sizes,
    Statement,
    Term,
    Total,
)
from einsmith.ir.layouts import Shape


def map_leaves(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if isinstance(expression, Apply):
        return Apply(
            expression.function, tuple(map_leaves(x, change) for x in expression.arguments)
        )
    return change(expression)


def map_reads(expression: Expression, change: Callable[[Access], Expression]) -> Expression:
    return map_leaves(expression, lambda x: change(x) if isinstance(x, Access) else x)


def with_total(expression: Expression, total: Expression) -> Expression:
    return map_leaves(expression, lambda leaf: total if isinstance(leaf, Total) else leaf)


def _with_tables(access: Access, change: Callable[[Access], Access]) -> Access:
    """Changes the access, and each read of an index array in it."""
    if access.lookups:
        lookups = tuple(x._replace(table=_with_tables(x.table, change)) for x in access.lookups)
        access = replace(access, lookups=lookups)
    return change(access)


def map_accesses(statement: Statement, change: Callable[[Access], Access]) -> Statement:
    terms = tuple(Term(tuple(map(change, x.factors)), x.scale) for x in statement.terms)
    epilogue = map_reads(statement.epilogue, lambda x: _with_tables(x, change))
    output = _with_tables(statement.output, change)
    return replace(statement, output=output, terms=terms, epilogue=epilogue)


def redirected(statement: Statement, name: str, to: Access) -> Statement:
    """Each access to the tensor `name` goes to the same element of another tensor."""
    return map_accesses(
        statement, lambda x: replace(x, tensor=to.tensor, dtype=to.dtype) if x.tensor == name else x
    )


def substitute(subscript: Affine, values: Mapping[str, Affine]) -> Affine:
    if len(subscript.terms) == 1 and subscript.terms[0][1] and subscript.terms[0][0] not in values:
        return subscript
    coefficients: dict[str, int] = {}
    offset = subscript.offset
    for index, coefficient in subscript.terms:
        value = values.get(index) or Affine.of(index)
        offset += coefficient * value.offset
        for inner, factor in value.terms:
            coefficients[inner] = coefficients.get(inner, 0) + coefficient * factor
    return Affine(tuple(term for term in coefficients.items() if term[1]), offset)


def substitute_in(access: Access, values: Mapping[str, Affine]) -> Access:
    subscripts = tuple([substitute(x, values) for x in access.subscripts])
    lookups = tuple([x._replace(table=substitute_in(x.table, values)) for x in access.lookups])
    return replace(access, subscripts=subscripts, lookups=lookups)


def substitute_through(expression: Expression, values: Mapping[str, Affine]) -> Expression:
    def change(leaf: Expression) -> Expression:
        if isinstance(leaf, IndexValue):
            return replace(leaf, subscript=substitute(leaf.subscript, values))
        return substitute_in(leaf, values) if isinstance(leaf, Access) else leaf

    return map_leaves(expression, change)


def substituted(statement: Statement, values: Mapping[str, Affine]) -> Statement:
    terms = tuple(
        Term(tuple([substitute_in(x, values) for x in term.factors]), term.scale)
        for term in statement.terms
    )
    reduced = [substitute(Affine.of(index), values) for index in statement.reduced]
    return replace(
        statement,
        output=substitute_in(statement.output, values),
        terms=terms,
        epilogue=substitute_through(statement.epilogue, values),
        reduced=tuple([index for x in reduced for index, _ in x.terms]),
    )


def line(index: Affine, step: int, start: int) -> Affine:
    """Returns `step * index + start`, for an index from `Indices`."""
    return Affine(tuple((name, step) for name, _ in index.terms), start)


def in_copy(access: Access, copy: str, starts: Iterable[int]) -> Access:
    """Returns the same elements, in a copy that begins at those places and needs no bounds."""
    places = zip(access.subscripts, starts, strict=True)
    subscripts = tuple(Affine(x.terms, x.offset - at) for x, at in places)
    return Access(copy, subscripts, access.dtype, access.conjugate)


def clearing(access: Access) -> Statement:
    return Statement(access, (Term((access,)),), Constant(0))


def tightened(access: Access, shape: Shape, sizes: Sizes) -> Access:
    """Returns the access without the bounds that it never meets."""
    left = [x for x in access.bounded if not access.subscripts[x].fits(shape[x], sizes)]
    return access if len(left) == len(access.bounded) else replace(access, bounded=frozenset(left))


class Indices(dict[str, int]):
    """Sizes that a planner may add to. No user's name has an apostrophe."""

    def like(self, index: str, size: int) -> Affine:
        """Returns a new index, or 0 if it would have just one value."""
        if size == 1:
            return Affine()
        name = f"{index.partition(chr(39))[0]}'{len(self)}"
        self[name] = size
        return Affine.of(name)

    def spanning(self, shape: Shape) -> tuple[Affine, ...]:
        """Returns subscripts of new indices that reach every element of that shape."""
        return tuple(self.like("i", extent) for extent in shape)

    def sized(self, index: str, size: int) -> Affine:
        """Does as `like`, but gives the same index each time, so that like pieces share a plan."""
        if size == 1:
            return Affine()
        self[name := f"{index}'of{size}"] = size
        return Affine.of(name)

    def over(self, index: str, values: range) -> Affine:
        """Returns a subscript that takes those of the index's values."""
        if len(values) == self[index]:
            return Affine.of(index)
        return line(self.sized(index, len(values)), values.step, values.start)
