"""Finds the statements around a large intermediate, and the indices that can tile them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from einsmith.ir import Access, Affine, Apply, Constant, Expression, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import indices_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.groups import is_plain
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import split_into_pairs
from einsmith.planning.precision import with_scales_inside
from einsmith.planning.rewriting import map_accesses, substituted, tightened, with_total
from einsmith.planning.temporaries import Tensors

_LEAST_BYTES = 128 << 10  # A smaller intermediate stays in cache as it is.
_VAST_BYTES, _VAST_RATIO = 16 << 20, 4  # The ratio is to the size of all the arguments.


class Region(NamedTuple):
    """Statements that can run a tile of rows at a time.

    Each is a sum of products of two factors with no epilogue, or else has no terms.
    """

    statements: list[Statement]
    own: frozenset[str]  # No other statement needs these tensors, so they need hold only a tile.
    anchor: Access  # This is the large intermediate.
    rows: tuple[str, ...]
    summed: frozenset[str]  # A result is reduced over these rows, so their tiles run in order.

    @property
    def columns(self) -> list[str]:
        return [index for index in self.anchor.indices if index not in self.rows]


Split = tuple[list[Statement], Region, list[Statement]]


def regions_in(
    statements: list[Statement], kept: Collection[str], tensors: Tensors, takes_chains: bool = False
) -> Iterator[Split]:
    """Yields regions, the largest first, each with what runs before it and after it.

    Unless it `takes_chains`, products alone are left to the tiling of chains, so a general
    statement must be next to the intermediate that is reduced. A vast one need only be next to a
    matrix product and other work.
    """
    statements = _aligned(_needed(statements, kept), kept)
    writers = {x.output.tensor: x for x in reversed(statements) if x.output.tensor not in kept}
    given = {x.tensor: x for y in statements for x in accesses_of(y) if x.tensor in kept}
    vast = max(_VAST_BYTES, _VAST_RATIO * sum(map(tensors.bytes_of, given.values())))
    unchained = {x.tensor for y in statements if not _is_matrix_product(y) for x in accesses_of(y)}
    anchors = {
        writer.output: None
        for statement in statements
        for read in statement.reads
        if (writer := writers.get(read.tensor)) and reduced_in(statement)
        if is_plain(writer.output) and tensors.bytes_of(read) >= _LEAST_BYTES
        if statement.is_general
        or writer.is_general
        or (takes_chains and _is_matrix_product(statement))
        or (
            _is_matrix_product(statement)
            and read.tensor in unchained
            and tensors.bytes_of(read) > vast
        )
    }
    tried: set[int] = set()
    for anchor in sorted(anchors, key=lambda x: -tensors.bytes_of(x)):
        if (members := _Graph(statements, kept).around(anchor)) <= tried:
            continue
        tried |= members
        simple = [
            y
            for at, x in enumerate(statements)
            for y in (_simplified(x, tensors) if at in members else [x])
        ]
        if split := _Graph(simple, kept).split(anchor):
            yield split


def accesses_of(statement: Statement) -> tuple[Access, ...]:
    return (statement.output, *statement.reads)


def reduced_in(statement: Statement) -> tuple[str, ...]:
    summed = (x for term in statement.terms for x in term.indices if x not in statement.kept)
    return (*statement.reduced, *dict.fromkeys(summed))


def space_of(statement: Statement) -> set[str]:
    return {*statement.kept, *reduced_in(statement), *indices_of(statement.epilogue)}


def without_terms(statement: Statement) -> Statement:
    """Returns a sum of products, which has no epilogue, as the sum of an expression."""
    if not statement.terms:
        return statement
    value = _product(statement.factors)
    return replace(statement, terms=(), epilogue=value, reduced=reduced_in(statement))


def _is_matrix_product(statement: Statement) -> bool:
    if len(statement.factors) != 2 or not all(map(is_plain, statement.factors)):
        return False
    a, b = (set(x.indices) for x in statement.factors)
    return bool(a - b and b - a and (a & b).difference(statement.kept))


def _product(factors: Sequence[Expression]) -> Expression:
    return reduce(lambda x, y: Apply("*", (x, y)), factors)


def _needed(statements: list[Statement], kept: Collection[str]) -> list[Statement]:
    needed, live = set(kept), []
    for statement in reversed(statements):
        if statement.output.tensor in needed:
            needed.update(x.tensor for x in statement.reads)
            live.append(statement)
    return live[::-1]


def _aligned(statements: list[Statement], kept: Collection[str]) -> list[Statement]:
    """A statement that reads an intermediate takes its writer's names of indices, if it can."""
    written: dict[str, Access] = {}
    result = []
    for statement in statements:
        for at in range(len(statement.reads)):
            read = statement.reads[min(at, len(statement.reads) - 1)]
            if read.tensor in written and is_plain(read):
                pairs = zip(read.indices, written[read.tensor].indices, strict=True)
                used = space_of(statement)
                statement = substituted(
                    statement, {x: Affine.of(y) for x, y in pairs if y not in used}
                )
        if statement.output.tensor not in kept and is_plain(statement.output):
            written.setdefault(statement.output.tensor, statement.output)
        result.append(statement)
    return result


def _simplified(statement: Statement, tensors: Tensors) -> Iterator[Statement]:
    """Yields statements of a region's two forms. A reduction gets a whole tensor to itself."""
    statement = map_accesses(statement, lambda x: _inside(x, tensors))
    *early, statement = with_scales_inside(statement, tensors)
    yield from early
    output, over = statement.output, reduced_in(statement)
    value = _product(statement.factors) if statement.terms else statement.epilogue
    finish: Expression = TOTAL
    if statement.terms:
        scale = statement.terms[0].scale
        finish = with_total(
            statement.epilogue, _product([Constant(scale)] * (scale != 1) + [TOTAL])
        )
    if not over:
        yield replace(statement, terms=(), epilogue=with_total(finish, value))
        return
    is_direct = finish == TOTAL and is_plain(output) and not statement.accumulates
    is_direct &= output.dtype == summed_in(output.dtype)
    kept = [index for index in output.indices if index in indices_of(value)]
    total = (
        output
        if is_direct and len(kept) == len(output.indices)
        else tensors.temporary(kept, output)
    )
    factors = statement.factors
    if len(factors) < 2 or any(x.bounded for x in factors):
        yield Statement(total, (), value, over, reduction=statement.reduction)
    else:
        pairs = [Statement(total, (Term(factors),))]
        if len(factors) > 2:
            strides = {x.tensor: tensors.layouts[x.tensor].strides for x in (*factors, total)}
            pairs = split_into_pairs(
                pairs[0], tensors.sizes, strides, AUTOMATIC, lambda x: tensors.nested(x, output)
            )
        yield from (x if reduced_in(x) and x.factors[1:] else without_terms(x) for x in pairs)
    if total is not output:
        value, operator = with_total(finish, total), statement.reduction
        is_joined = statement.accumulates
        yield Statement(output, (), value, (), is_joined, None, operator if is_joined else "sum")


def _inside(access: Access, tensors: Tensors) -> Access:
    return access if access.lookups else tightened(access, tensors.shape_of(access), tensors.sizes)


def axis_of(index: str, accesses: Collection[Access]) -> int | None:
    """Returns the axis, if in each access the index is that axis's subscript and in no other."""
    axes = set()
    for access in accesses:
        own = [at for at, x in enumerate(access.subscripts) if index in dict(x.terms)]
        irregular = access.periodic.union(access.bounded, (x.axis for x in access.lookups))
        is_alone = len(own) == 1 and access.subscripts[own[0]].index and own[0] not in irregular
        axes.add(own[0] if is_alone else None)
    return axes.pop() if len(axes) == 1 else None


class _Graph:
    """Statements are known by their positions."""

    def __init__(self, statements: list[Statement], kept: Collection[str]) -> None:
        self._statements, self._kept = statements, kept
        self._touched = [{x.tensor for x in accesses_of(each)} for each in statements]
        self._needs: list[set[int]] = []  # Each must follow these, directly or not.
        for at, statement in enumerate(statements):
            direct = [
                earlier
                for earlier in range(at)
                if statements[earlier].output.tensor in self._touched[at]
                or statement.output.tensor in self._touched[earlier]
            ]
            self._needs.append(set(direct).union(*map(self._needs.__getitem__, direct)))

    def around(self, anchor: Access) -> set[int]:
        """Returns what is linked by intermediates as large as this, and all that comes between."""
        written = {x.output.tensor for x in self._statements}.difference(self._kept)
        wide, known = {anchor.tensor}, set[str]()
        while wide != known:
            known = set(wide)
            core = {at for at, touched in enumerate(self._touched) if touched & wide}
            wide.update(
                x.tensor
                for at in core
                for x in accesses_of(self._statements[at])
                if x.tensor in written and set(x.indices) >= set(anchor.indices)
            )
        return self._closed(core)

    def _closed(self, members: set[int]) -> set[int]:
        needed = set[int]().union(*map(self._needs.__getitem__, members))
        return members | {at for at in needed if self._needs[at] & members}

    def split(self, anchor: Access) -> Split | None:
        """Element-wise neighbours join the region, if they cost it none of its rows."""
        members = self.around(anchor)
        region = self._region(members, anchor)
        for at, statement in enumerate(self._statements):
            is_map = not (statement.terms or statement.reduced or statement.accumulates)
            if is_map and at not in members and self._touched[at] & self._linked(members):
                wider = self._region(more := members | {at}, anchor)
                is_alike = (wider.rows, wider.summed) == (region.rows, region.summed)
                if is_alike and wider.own > region.own and self._closed(more) == more:
                    members, region = more, wider
        if not region.rows or anchor.tensor not in region.own:
            return None
        others = [
            (x, self._needs[at] & members)
            for at, x in enumerate(self._statements)
            if at not in members
        ]
        return [x for x, late in others if not late], region, [x for x, late in others if late]

    def _linked(self, members: set[int]) -> set[str]:
        return set[str]().union(*map(self._touched.__getitem__, members))

    def _region(self, members: set[int], anchor: Access) -> Region:
        statements = [self._statements[at] for at in sorted(members)]
        outside = self._linked(set(range(len(self._statements))) - members).union(self._kept)
        writers, reads = defaultdict(list), defaultdict(list)
        for statement in statements:
            writers[statement.output.tensor].append(statement)
            for read in statement.reads:
                reads[read.tensor].append(read)
        own = frozenset(
            name
            for name, (first, *others) in writers.items()
            if name not in outside and is_plain(first.output) and not first.accumulates
            if not any(
                y.offset for x in (*reads[name], *(z.output for z in others)) for y in x.subscripts
            )
        )
        rows, summed = list(anchor.indices), set[str]()
        for name, writes in writers.items():
            accesses = [*reads[name], *(x.output for x in writes)]
            for index in (x for x in list(rows) if axis_of(x, accesses) is None):
                uses = [index in space_of(x) for x in writes]
                if all(uses) and not reads[name] and _can_join_tiles(writes):
                    summed.add(index)
                elif any(uses) or name not in own or any(index in x.indices for x in reads[name]):
                    rows.remove(index)
        summed.intersection_update(rows)
        if summed and len(rows) == len(anchor.indices) > 1:
            # This becomes the column of reductions that do not depend on others.
            rows.remove(column := max(summed, key=rows.index))
            summed.remove(column)
        return Region(statements, own, anchor, tuple(rows), frozenset(summed))


def _can_join_tiles(writes: list[Statement]) -> bool:
    dtype = writes[0].output.dtype
    return dtype == summed_in(dtype) and len({x.reduction for x in writes}) == 1
