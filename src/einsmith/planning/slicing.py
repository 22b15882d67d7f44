"""Keeps intermediates under a limit, by making and using them a slice at a time.

Statements that are joined by intermediates over the limit form a tree. One index of its root is cut
into tiles, and the whole tree runs once for each tile. What is still too large is then cut again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf, log, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Fused, IndexValue, Statement
from einsmith.ir.expressions import leaves_in
from einsmith.planning.loops import LoopBuilder, can_add_in_tiles, sum_and_epilogue
from einsmith.planning.plan import PlanNode, in_order
from einsmith.planning.rewriting import clearing, map_accesses, substituted
from einsmith.planning.target import Traits

MOST_ADDEND_BYTES = 16 << 20  # This is for a sum of an expression, where no fused kernel runs it.
MOST_MEMORIES = 1024  # An intermediate of more times the memory would take days, and is refused.
_EFFICIENT_EXTENT = 32  # Products run slowly on less, so another index is cut first.
_MULTIPLY_ADDS_PER_READ = 8
_MOST_DIVISORS_TRIED = 1024

Statements = list[Statement | Fused]


class Room(NamedTuple):
    """An intermediate of over `fits` times the target's memory is cut to `slice` times that."""

    fits: float
    slice: float


# These are tried in turn, until the intermediates that are alive together fit.
ROOMS = (Room(1 / 3, 1 / 8), *(Room(0.25**n, 0.25**n) for n in range(2, 6)))


class _Cut(NamedTuple):
    overhead: float  # This is the work that is repeated, for each halving of the intermediates.
    indices: dict[int, str]  # Each statement that is cut has its own name for the index.
    block: int


class Slicer:
    """`arrange` plans statements that need no slicing. `kept` tensors belong to the caller."""

    def __init__(
        self,
        loops: LoopBuilder,
        arrange: Callable[[Statements], PlanNode],
        kept: set[str],
        traits: Traits,
        room: Room,
        most_elements: int | None,
    ) -> None:
        self._loops, self._arrange, self._kept = loops, arrange, kept
        self._sizes, self._layouts = loops.tensors.sizes, loops.tensors.layouts
        self._traits, self._room, self._most_elements = traits, room, most_elements
        self._limits: dict[str, float] = {}  # They are in bytes.

    def sliced(self, statements: Statements) -> PlanNode:
        summed: set[str] = set()  # These are only added up, perhaps after element-wise work.
        for statement in reversed(statements):
            if isinstance(statement, Statement):
                name = statement.output.tensor
                is_addends = name in summed and "'" in name and not _sums(statement)
                self._limits[name] = self._limit(statement, is_addends)
                if is_addends or _sums_one_tensor(statement):
                    summed.update(access.tensor for access in statement.reads)
        return self._within_limits(statements)

    def _limit(self, writer: Statement, is_addends: bool) -> float:
        output, size = writer.output, self._layouts[writer.output.tensor].bytes
        if output.tensor in self._kept:
            return inf
        memory, sum_bytes = self._traits.memory_bytes, self._traits.sum_bytes
        limit = inf if size <= self._room.fits * memory else self._room.slice * memory
        if self._most_elements is not None:
            limit = min(limit, max(1, self._most_elements) * output.dtype.itemsize)
        if size > MOST_MEMORIES * memory:
            limit = inf
        if "'" in output.tensor and _sums_one_tensor(writer):
            return min(limit, sum_bytes)
        return min(limit, max(sum_bytes, MOST_ADDEND_BYTES)) if is_addends else limit

    def _excess(self, name: str) -> float:
        return self._layouts[name].bytes / self._limits.get(name, inf)

    def _within_limits(self, statements: Statements) -> PlanNode:
        writers = self._large_writers(statements)
        inner = set(writers.values())
        nodes: list[PlanNode] = []
        waiting: Statements = []
        for at, statement in enumerate(statements):
            if at in inner:
                continue
            members = [at]
            for member in members if writers else ():
                reads = {x.tensor: None for x in statements[member].reads}
                members += [writers[name] for name in reads if name in writers]
            if len(members) == 1:
                waiting.append(statement)
                continue
            tree = [x for at in sorted(members) if isinstance(x := statements[at], Statement)]
            nodes += [self._arrange(waiting), self._in_tiles(tree)]
            waiting = []
        return in_order([*nodes, self._arrange(waiting)])

    def _large_writers(self, statements: Statements) -> dict[str, int]:
        """Returns where each intermediate is written that is too large, and that can be cut.

        It has one writer and one reader, each of which takes all of it by plain subscripts. The
        writer will run with its tree's root, so nothing until then may change what it reads.
        """
        large = [x.tensor for y in statements for x in y.outputs if self._excess(x.tensor) > 1]
        if not large:
            return {}
        reads: dict[str, list[tuple[int, Access]]] = defaultdict(list)
        writes: dict[str, list[int]] = defaultdict(list)
        for at, statement in enumerate(statements):
            for access in dict.fromkeys(statement.reads):
                reads[access.tensor].append((at, access))
            for access in statement.outputs:
                writes[access.tensor].append(at)
        writers, roots = {}, dict[int, int]()
        for name in (x for x in reversed(large) if len(reads[x]) == len(writes[x]) == 1):
            (at,), ((later, read),) = writes[name], reads[name]
            writer, reader, root = statements[at], statements[later], roots.get(later, later)
            if not (isinstance(writer, Statement) and isinstance(reader, Statement)):
                continue
            is_changed = any(at <= x <= root for y in writer.reads for x in writes[y.tensor])
            is_plain = not (writer.accumulates or writer.guard or reader.guard or is_changed)
            if is_plain and self._is_whole(writer.output) and self._is_whole(read):
                writers[name], roots[at] = at, root
        return writers

    def _is_whole(self, access: Access) -> bool:
        extents = [
            self._sizes[x.index] if x.index else int(x == Affine()) for x in access.subscripts
        ]
        is_diagonal = len(access.indices) < sum(bool(x.terms) for x in access.subscripts)
        return (
            tuple(extents) == self._layouts[access.tensor].shape
            and access.is_affine
            and not is_diagonal
        )

    def _in_tiles(self, tree: list[Statement]) -> PlanNode:
        *others, root = tree
        cuts = list(self._cuts(tree))
        if not cuts:
            return self._arrange([*tree])
        _, indices, block = min(cuts, key=lambda cut: cut.overhead)
        index, start = indices[len(others)], []
        if index not in root.output.indices:
            # The caller's scales apply to a result once, so tiles of a sum never add to one.
            if root.output.tensor in self._kept or not can_add_in_tiles(root):
                summing, finishing = sum_and_epilogue(root, self._loops.tensors)
                limit = min(self._limits[x.output.tensor] for x in others)
                self._limits[summing.output.tensor] = max(limit, summing.output.dtype.itemsize)
                return self._within_limits([*others, summing, finishing])
            start = [] if root.accumulates else [self._arrange([clearing(root.output)])]
            tree = [*others, replace(root, accumulates=True)]

        def body(tile: Affine) -> PlanNode:
            return self._within_limits(self._tile_of(tree, indices, tile))

        return in_order([*start, self._loops.tiled(index, block, body)])

    def _cuts(self, tree: list[Statement]) -> Iterator[_Cut]:
        """Yields a cut for each index by which the root reads an intermediate, outermost first."""
        writers = {x.output.tensor: at for at, x in enumerate(tree[:-1])}
        for read in (x for x in tree[-1].reads if x.tensor in writers):
            for axis in reversed(self._layouts[read.tensor].fastest_first):
                if index := read.subscripts[axis].index:
                    indices = _followed(tree, writers, index)
                    if all(_can_move_along(tree[at], x) for at, x in indices.items()):
                        yield self._priced(tree, indices, read)

    def _priced(self, tree: list[Statement], indices: dict[int, str], read: Access) -> _Cut:
        sizes, index = self._sizes, indices[len(tree) - 1]
        excess = max(self._excess(tree[at].output.tensor) for at in indices if at < len(tree) - 1)
        block = max(1, int(sizes[index] / excess))
        has_rival = any(sizes[x] > _EFFICIENT_EXTENT for x in read.indices if x != index)
        if has_rival and sizes[index] >= 2 * _EFFICIENT_EXTENT:
            block = max(block, _EFFICIENT_EXTENT)
        block = _even_block(sizes[index], block)
        repeated = 0
        for at, statement in enumerate(tree):
            if at not in indices:
                repeated += prod(sizes[x] for x in _space_of(statement))
            for access in (*statement.reads, statement.output):
                if indices.get(at) not in access.indices:
                    repeated += _MULTIPLY_ADDS_PER_READ * prod(sizes[x] for x in access.indices)
        tiles = ceil_div(sizes[index], block)
        return _Cut(repeated * (tiles - 1) / log(tiles, 2), indices, block)

    def _tile_of(self, tree: list[Statement], indices: dict[int, str], tile: Affine) -> Statements:
        """Returns the tree's statements for one tile, with intermediates that hold just that."""
        names: dict[str, str] = {}

        def in_slice(access: Access) -> Access:
            if access.tensor not in names:
                return access
            subscripts = tuple(Affine(x.terms) for x in access.subscripts)
            return replace(access, tensor=names[access.tensor], subscripts=subscripts)

        statements: Statements = []
        for at, statement in enumerate(tree):
            if at in indices:
                statement = substituted(statement, {indices[at]: tile})
            if at < len(tree) - 1:
                output = statement.output
                shape = [self._sizes[x.terms[0][0]] if x.terms else 1 for x in output.subscripts]
                name = self._loops.tensors.shaped_like(output, output.dtype, tuple(shape))
                names[output.tensor], self._limits[name] = name, self._limits[output.tensor]
            statements.append(map_accesses(statement, in_slice))
        return statements


def _sums(statement: Statement) -> bool:
    return not set(_space_of(statement)) <= set(statement.output.indices)


def _space_of(statement: Statement) -> tuple[str, ...]:
    return statement.terms[0].indices if statement.terms else statement.kept


def _sums_one_tensor(statement: Statement) -> bool:
    return len(statement.reads) == 1 and _sums(statement)


def _followed(tree: list[Statement], writers: dict[str, int], index: str) -> dict[int, str]:
    """Follows an index of the root down to the statements that write along it."""
    indices = {len(tree) - 1: index}
    for at in reversed(range(len(tree))):
        for read in (x for x in tree[at].reads if at in indices and x.tensor in writers):
            written = tree[writers[read.tensor]].output
            for own, theirs in zip(read.subscripts, written.subscripts, strict=True):
                if own.index == indices[at] and theirs.index:
                    indices[writers[read.tensor]] = theirs.index
    return indices


def _can_move_along(statement: Statement, index: str) -> bool:
    """From one tile to the next only addresses move: not bounds, periods or an index's value."""
    accesses = (*statement.reads, statement.output)
    fixed = [x.subscripts[axis] for x in accesses for axis in x.bounded | x.periodic]
    fixed += [x.subscript for x in leaves_in(statement.epilogue) if isinstance(x, IndexValue)]
    return index not in statement.reduced and not any(index in dict(x.terms) for x in fixed)


def _even_block(extent: int, most: int) -> int:
    """Prefers a block that leaves no remainder, since a remainder needs a plan of its own."""
    least = max(2, ceil_div(extent, most))
    counts = range(least, min(2 * least, least + _MOST_DIVISORS_TRIED, extent) + 1)
    return ceil_div(extent, next((count for count in counts if extent % count == 0), least))
