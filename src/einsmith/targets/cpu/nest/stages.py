"""Gathers a nest's statements into stages, which pass their intermediates in registers."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Access, Affine, IndexValue, Nest, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import leaves_in
from einsmith.planning.rewriting import map_accesses
from einsmith.targets.cpu.nest.values import (
    Accumulation,
    Application,
    Load,
    Path,
    Value,
    Values,
    Write,
    needed_part,
    nodes_in,
    uses_in,
)

_MOST_WRITES = 12
_MOST_DEPTH = 150  # Printing recurses, and Python's stack is short.
_MOST_CHEAP_OPERATIONS = 2
MOST_VALUES = 1500  # More would take the compiler seconds.


class Share(NamedTuple):
    """A stage's part of a tile along one dimension: the block, with both its ends moved."""

    dimension: int
    low: int = 0
    high: int = 0


@dataclass(frozen=True)
class Stage:
    """Loops over some indices, which compute and write one or more tensors at each point."""

    roots: tuple[Write, ...]
    kept: tuple[str, ...]  # The outermost comes first.
    shares: dict[str, Share] = field(default_factory=dict)  # These indices cover only a tile.
    vector: str | None = None
    copies: dict[str, int] = field(default_factory=dict)  # A turn takes so many values or vectors.
    is_interleaved: bool = False  # Its copies are long chains, which should run side by side.
    # A microkernel's loops over K come in this order. Its other loops and its vectors are settled.
    summed: tuple[str, ...] = ()

    @property
    def is_copy(self) -> bool:
        (root, *others), (value,) = self.roots, self.roots[0].arguments
        is_alike = isinstance(value, Load) and value.access.subscripts == root.access.subscripts
        return is_alike and not (others or root.join)

    @cached_property
    def values(self) -> list[Value]:
        return nodes_in(self.roots)

    @cached_property
    def uses(self) -> list[tuple[Value, Value | None, Path]]:
        return uses_in(self.roots)

    @cached_property
    def loads(self) -> list[Load]:
        return [x for x in self.values if isinstance(x, Load)]

    @cached_property
    def writes(self) -> list[Write]:
        return [x for x in self.values if isinstance(x, Write)]

    @cached_property
    def moves(self) -> list[Load | Write]:
        return [*self.loads, *self.writes]

    @cached_property
    def reductions(self) -> list[Accumulation]:
        return [x for x in self.values if isinstance(x, Accumulation)]

    @cached_property
    def indices(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys([*self.kept, *self.summed, *(x for y in self.reductions for x in y.over)])
        )


def stages_of(nest: Nest, values: Values, most_repeats: float) -> list[Stage]:
    """Works from the last statement to the first.

    A statement is computed where it is read if each element is then computed once, or at most so
    many times in one pass. If that number is infinite, any pass computes again what it needs.
    """
    stages: list[Stage] = []
    writers, changed = Counter(x.output.tensor for x in nest.statements), set[str]()
    for statement in reversed(nest.statements):
        output, is_local = statement.output, statement.output.tensor in nest.local
        may_move = (
            writers[output.tensor] == 1
            and _defines_whole(statement)
            and changed.isdisjoint(x.tensor for x in statement.reads)
        )
        changed.add(output.tensor)
        if may_move and _inline(statement, is_local, stages, values, most_repeats):
            continue
        stage = Stage((values.write(statement),), output.indices)
        if stages and _can_merge(stage, stages[0]):
            stages[0] = replace(stage, roots=stage.roots + stages[0].roots)
        else:
            stages.insert(0, stage)
    for at, stage in enumerate(stages):
        is_real = stage.roots[0].access.dtype.kind != "c"
        if is_real and {x.operator for x in stage.reductions} == {"sum"}:
            stages[at] = replace(stage, roots=values.with_shared_divisions(stage.roots))
    return stages


def _defines_whole(statement: Statement) -> bool:
    output = statement.output
    is_plain = all(x.index or x == Affine() for x in output.subscripts)
    return is_plain and not statement.accumulates and output.dtype == summed_in(output.dtype)


def _can_merge(first: Stage, then: Stage) -> bool:
    reads = [{x.access.tensor for x in stage.loads} for stage in (first, then)]
    writes = [{x.access.tensor for x in stage.writes} for stage in (first, then)]
    return (
        set(first.kept) == set(then.kept)
        and len(then.roots) < _MOST_WRITES
        and not reads[0].isdisjoint(reads[1])
        and writes[0].isdisjoint(reads[1] | writes[1])
        and writes[1].isdisjoint(reads[0])
    )


class _Reader(NamedTuple):
    """How one stage reads a tensor."""

    at: int
    loads: list[Load]
    in_scope: set[str]
    passes: int  # It reads the tensor in so many different loops.
    repeats: int  # Each pass reads an element so many times.


def _reader(at: int, stage: Stage, tensor: str, values: Values) -> _Reader:
    uses = [(x, y) for x, _, y in stage.uses if isinstance(x, Load) and x.access.tensor == tensor]
    passes = {(load, needed_part(path, load)) for load, path in uses}
    around = {x for _, path in passes for over, _ in path for x in over}.union(stage.kept)
    plain = {x.index for load, _ in uses for x in load.access.subscripts if x.index}
    in_scope = {x for each in stage.reductions for x in each.over if _reads(each, tensor)}
    repeats = prod(int(values.sizes[x]) for x in around - plain)
    loads = list({load: None for load, _ in uses})
    return _Reader(at, loads, in_scope.union(stage.kept), len(passes), repeats)


def _reads(value: Value, tensor: str) -> bool:
    return any(isinstance(x, Load) and x.access.tensor == tensor for x in nodes_in([value]))


def _inline(
    statement: Statement, is_local: bool, stages: list[Stage], values: Values, most_repeats: float
) -> bool:
    """Puts the statement's value in the place of its loads, if it should go there."""
    tensor, own = statement.output.tensor, values.write(statement)
    readers = [_reader(at, x, tensor, values) for at, x in enumerate(stages)]
    readers = [x for x in readers if x.loads]
    if not readers:
        return is_local

    def can_take(reader: _Reader) -> bool:
        stage, size = stages[reader.at], len(nodes_in([own])) * len(reader.loads)
        return (
            all(_as_read(statement, x.access, values) for x in reader.loads)
            and own.depth + max(x.depth for x in stage.roots) <= _MOST_DEPTH
            and len(stage.values) + size <= MOST_VALUES
        )

    is_once = sum(x.passes for x in readers) == 1 or _is_cheap(own)
    is_free = is_once and all(len(x.loads) == 1 and x.repeats <= most_repeats for x in readers)
    is_stored = not (is_local and (is_free or most_repeats == inf) and all(map(can_take, readers)))
    if is_stored:
        # The first reader stores what it computes, if it comes to every element exactly once.
        first = readers[0]
        readers, read = [first], first.loads[0].access
        extents = [
            [values.sizes.get(x.index or "") for x in y.subscripts] for y in (read, own.access)
        ]
        is_whole = extents[0] == extents[1] and len(read.indices) == len(own.access.indices)
        is_whole &= read.is_affine
        if not (can_take(first) and first.passes == first.repeats == 1 and is_whole):
            return False
    for reader in readers:
        new: dict[Value, Value] = {}
        for load in reader.loads:
            source = _as_read(statement, load.access, values) or statement
            value = values.at(source, load.access, reader.in_scope)
            new[load] = values.one(Write((value,), load.access)) if is_stored else value
        stage = stages[reader.at]
        stages[reader.at] = replace(stage, roots=values.replaced(stage.roots, new))
    return True


def _as_read(statement: Statement, read: Access, values: Values) -> Statement | None:
    """Returns a statement that holds wherever the read falls, even beyond a periodic axis."""
    if read.bounded or read.lookups:
        return None
    wrapped = {statement.output.subscripts[axis].index for axis in read.periodic}
    if not wrapped:
        return statement

    def axes_of(access: Access) -> dict[int, str]:
        axes = enumerate(access.subscripts)
        return {axis: index for axis, x in axes for index, _ in x.terms if index in wrapped}

    # What it reads must repeat with the same period.
    for access in statement.reads:
        for axis, index in axes_of(access).items():
            subscript = access.subscripts[axis]
            is_periodic = axis in access.periodic or (
                subscript.index and axis not in access.bounded
            )
            has_period = values.layouts[access.tensor].shape[axis] == values.sizes[index]
            if not (is_periodic and has_period) or subscript.terms[1:]:
                return None
    if statement.tables or any(isinstance(x, IndexValue) for x in leaves_in(statement.epilogue)):
        return None
    return map_accesses(statement, lambda x: replace(x, periodic=x.periodic.union(axes_of(x))))


def _is_cheap(value: Value) -> bool:
    functions = [x.function for x in nodes_in([value]) if isinstance(x, Application)]
    is_light = set(functions) <= {"+", "-", "*"}
    return not value.height and is_light and len(functions) <= _MOST_CHEAP_OPERATIONS
