"""Keeps intermediates small, by making and using them a tile at a time.

Statements that are joined by intermediates over the limit form a tree. One index of its root is cut
into tiles, and the whole tree runs once for each tile. What is still too large is then cut again.
What fits in memory is offered to `chains/`, which tiles it in the same way for the threads' caches.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from math import inf, log, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Fused, Statement
from einsmith.planning.chains.links import aligned, indices_of, is_link, is_whole
from einsmith.planning.costs import multiplications_in
from einsmith.planning.loops import LoopBuilder, can_add_in_tiles, sum_and_epilogue, tile_of
from einsmith.planning.plan import PlanNode, in_order
from einsmith.planning.rewriting import clearing
from einsmith.planning.target import Traits

MOST_ADDEND_BYTES = 16 << 20  # This is for a sum of an expression, where no fused kernel runs it.
MOST_MEMORIES = 1024  # An intermediate of more times the memory would take days, and is refused.
_EFFICIENT_EXTENT = 32  # Products run slowly on less, so another index is cut first.
_MULTIPLY_ADDS_PER_READ = 8
_MOST_DIVISORS_TRIED = 1024
# Fewer multiplications than this, times the square of the statements, cannot repay a look at tiles.
_LEAST_CHAIN = 100_000

Statements = list[Statement | Fused]


class Room(NamedTuple):
    """An intermediate of over `fits` times the target's memory is cut to `slice` times that."""

    fits: float
    slice: float


# These are tried in turn, until the intermediates that are alive together fit.
ROOMS = (Room(1 / 3, 1 / 8), *(Room(0.25**n, 0.25**n) for n in range(2, 6)))


class _Cut(NamedTuple):
    overhead: float  # This is the work that is repeated, for each halving of the intermediates.
    along: str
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
        self._product: Statements | None = None

    def sliced(self, statements: Statements, may_reorder: bool = False) -> PlanNode:
        """`may_reorder` says that they are the pairs of one product, whose order is ours."""
        self._product = statements if may_reorder else None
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
            nodes += [self._in_cache(waiting, statements), self._in_tiles(tree)]
            waiting = []
        return in_order([*nodes, self._in_cache(waiting, statements)])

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
            if is_plain and all(is_whole(x, self._loops.tensors) for x in (writer.output, read)):
                writers[name], roots[at] = at, root
        return writers

    def _in_cache(self, statements: Statements, among: Statements) -> PlanNode:
        """Offers each chain of statements that fit in memory to be tiled for the cache."""
        least = _LEAST_CHAIN * len(statements) ** 2
        is_long = len(statements) > 1 and multiplications_in(statements, self._sizes) > least
        if not (is_long and self._most_elements is None and self._loops.target.in_tile):
            return self._arrange(statements)
        largest = max(self._layouts[x.tensor].bytes for y in statements for x in y.outputs)
        if largest > MOST_MEMORIES * self._traits.memory_bytes:
            return self._arrange(statements)  # Its buffer is refused, where tiles would take days.
        from einsmith.planning.chains.search import ChainPlanner

        every, nodes, waiting = _uses(among), [], Statements()
        for _, group in groupby(statements, key=is_link):
            chain = list(filter(is_link, members := list(group)))
            uses, writes = _uses(chain), Counter(x.output.tensor for x in chain)
            own = {x for x, n in writes.items() if n == 1 < uses[x] == every[x]} - self._kept
            if own:
                planner = ChainPlanner(chain, own, self._loops)
                may_reorder = members == self._product
                nodes += [self._arrange(waiting), planner.planned(self._arrange, may_reorder)]
            waiting = [] if own else waiting + members
        return in_order([*nodes, self._arrange(waiting)])

    def _in_tiles(self, tree: list[Statement]) -> PlanNode:
        *others, root = tree = aligned(tree, self._loops.tensors)
        cuts = list(self._cuts(tree))
        if not cuts:
            return self._arrange([*tree])
        (_, index, block), start = min(cuts, key=lambda cut: cut.overhead), []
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
            own = [x.output.tensor for x in others]
            statements = tile_of(tree, {index: tile}, own, self._loops.tensors)
            for name, statement in zip(own, statements, strict=False):
                self._limits[statement.output.tensor] = self._limits[name]
            return self._within_limits([*statements])

        return in_order([*start, self._loops.tiled(index, block, body)])

    def _cuts(self, tree: list[Statement]) -> Iterator[_Cut]:
        """Yields a cut for each index by which the root reads an intermediate, outermost first."""
        written = {x.output.tensor for x in tree[:-1]}
        for read in (x for x in tree[-1].reads if x.tensor in written):
            for axis in reversed(self._layouts[read.tensor].fastest_first):
                index = read.subscripts[axis].index
                if index and all(_can_move_along(statement, index) for statement in tree):
                    yield self._priced(tree, index, read)

    def _priced(self, tree: list[Statement], index: str, read: Access) -> _Cut:
        sizes = self._sizes
        excess = max(self._excess(x.output.tensor) for x in tree[:-1] if index in x.output.indices)
        block = max(1, int(sizes[index] / excess))
        has_rival = any(sizes[x] > _EFFICIENT_EXTENT for x in read.indices if x != index)
        if has_rival and sizes[index] >= 2 * _EFFICIENT_EXTENT:
            block = max(block, _EFFICIENT_EXTENT)
        block = _even_block(sizes[index], block)
        repeated = 0
        for statement in tree:
            if index not in indices_of(statement):
                repeated += prod(sizes[x] for x in _space_of(statement))
            for access in (*statement.reads, statement.output):
                if index not in access.indices:
                    repeated += _MULTIPLY_ADDS_PER_READ * prod(sizes[x] for x in access.indices)
        tiles = ceil_div(sizes[index], block)
        return _Cut(repeated * (tiles - 1) / log(tiles, 2), index, block)


def _uses(statements: Iterable[Statement | Fused]) -> Counter[str]:
    return Counter(x.tensor for each in statements for x in (*each.reads, *each.outputs))


def _sums(statement: Statement) -> bool:
    return not set(_space_of(statement)) <= set(statement.output.indices)


def _space_of(statement: Statement) -> tuple[str, ...]:
    return statement.terms[0].indices if statement.terms else statement.kept


def _sums_one_tensor(statement: Statement) -> bool:
    return len(statement.reads) == 1 and _sums(statement)


def _can_move_along(statement: Statement, index: str) -> bool:
    """From one tile to the next neither bounds nor periods can move."""
    accesses = (*statement.reads, statement.output)
    fixed = [x.subscripts[axis] for x in accesses for axis in x.bounded | x.periodic]
    return index not in statement.reduced and not any(index in dict(x.terms) for x in fixed)


def _even_block(extent: int, most: int) -> int:
    """Prefers a block that leaves no remainder, since a remainder needs a plan of its own."""
    least = max(2, ceil_div(extent, most))
    counts = range(least, min(2 * least, least + _MOST_DIVISORS_TRIED, extent) + 1)
    return ceil_div(extent, next((count for count in counts if extent % count == 0), least))
