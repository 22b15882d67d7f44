"""Builds loops over the tiles of an index. Rewrites are made of these."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count
from math import prod

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.sizes import Size, blocks_along
from einsmith.ir.statements import TOTAL
from einsmith.planning.buffers import with_buffers
from einsmith.planning.plan import (
    Deferred,
    Library,
    Loop,
    PlanNode,
    Sequence,
    in_order,
    nodes_in,
    tensors_of,
)
from einsmith.planning.rewriting import map_accesses, substituted
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors

RunTimeSizes = list[tuple[str, str]]  # Each has a variable's name, and its value in C.
Tile = dict[str, Affine]  # It has the subscript that stands for each tiled index.


class LoopBuilder:
    """`fresh_name` gives a variable's name, which an export must keep apart from its own."""

    def __init__(
        self, tensors: Tensors, target: Target, fresh_name: Callable[[str], str] | None = None
    ) -> None:
        self.target = target  # While a parallel loop's body is built, this is its `in_tile`.
        self.tensors, numbers = tensors, count(1)
        self.fresh_name = fresh_name or (lambda wanted: f"{wanted}{next(numbers)}")
        self.placed: set[str] = set()  # These tensors have their buffers already.
        self.constants: Collection[str] = ()  # A set-up may read these inputs.
        self.set_ups: dict[str, PlanNode] = {}

    def set_up(self, node: PlanNode, result: str) -> None:
        """Notes steps on constants, which run once and leave a tensor for every call."""
        self.set_ups[result] = node
        self.placed.update(name for each in nodes_in(node) for name in tensors_of(each))

    def tiled(self, index: str, block: int, body: Callable[[Affine], PlanNode]) -> PlanNode:
        """`body` gets the subscript that stands for the index. A remainder has its own body."""
        sizes, extent = self.tensors.sizes, self.tensors.sizes[index]
        name = self._variable(index)
        start = block * Size.named(name, 0)
        if isinstance(extent, Size):
            constants: RunTimeSizes = []
            value = f"es_smaller({block}, {extent - start})"
            length = self.constant(constants, f"count_{index}", value, block)
            tile = Affine(sizes.like(index, length).terms, start)
            return Loop(
                name, blocks_along([extent], [block]), self.scope(constants, lambda: body(tile))
            )
        tiles, left = divmod(extent, block)
        terms = sizes.like(index, block).terms
        whole = Loop(name, tiles, body(Affine(terms, start))) if tiles > 1 else body(Affine(terms))
        rest = [body(Affine(sizes.like(index, left).terms, extent - left))] if left else []
        return in_order([whole, *rest])

    def parallel(
        self,
        blocks: Mapping[str, int],
        body: Callable[[Tile], PlanNode],
        may_call_python: bool = False,
    ) -> PlanNode:
        """Shares out tiles of those indices, the outermost first. Tiles must write apart.

        `body` is called for each shape of tile, and the tensors that it declares are the thread's
        own. The tiles run in order if the target has no parallel loops, or a step needs Python
        and is too short to repay a wait for its lock.
        """
        outer = self.target
        if inner := outer.in_tile:
            tiles = prod(ceil_div(self.tensors.sizes[x], block) for x, block in blocks.items())
            self.target = inner
            loop = self._shared(list(blocks.items()), {}, body, min(outer.traits.threads, tiles))
            self.target = outer
            if may_call_python or not any(
                isinstance(x, Library | Deferred) for x in nodes_in(loop)
            ):
                return loop
        return self.in_order(blocks, body)

    def in_order(self, blocks: Mapping[str, int], body: Callable[[Tile], PlanNode]) -> PlanNode:
        """Does as `tiled`, for several indices."""
        if not blocks:
            return body({})
        (index, block), *others = blocks.items()

        def inner(own: Affine) -> PlanNode:
            return self.in_order(dict(others), lambda tile: body({index: own, **tile}))

        return self.tiled(index, min(block, int(self.tensors.sizes[index])), inner)

    def _shared(
        self,
        blocks: list[tuple[str, int]],
        tile: Tile,
        body: Callable[[Tile], PlanNode],
        threads: int,
    ) -> PlanNode:
        if not blocks:
            return self.scope([], lambda: body(tile))
        (index, block), sizes = blocks[0], self.tensors.sizes
        name, block = self._variable(index), min(block, sizes[index])
        start, (tiles, left) = block * Size.named(name, 0), divmod(sizes[index], block)

        def of_length(length: int) -> PlanNode:
            own = Affine(sizes.like(index, length).terms, start)
            return self._shared(blocks[1:], tile | {index: own}, body, threads)

        return Loop(name, tiles, of_length(block), of_length(left) if left else None, threads)

    def _variable(self, index: str) -> str:
        return self.fresh_name(f"tile_{index.partition(chr(39))[0]}")

    def constant(self, constants: RunTimeSizes, wanted: str, value: str, guide: int) -> int:
        """Returns a size that an export works out at run time."""
        constants.append((self.fresh_name(wanted), value))
        return Size.named(constants[-1][0], guide)

    def scope(self, constants: RunTimeSizes, body: Callable[[], PlanNode]) -> PlanNode:
        """The body's own temporaries may depend on the constants, so they get buffers here."""
        outer = set(self.tensors.layouts)
        node = body()
        own = [x for x in self.tensors.layouts if x not in outer and x not in self.placed]
        self.placed.update(own)
        return Sequence((with_buffers(node, own, self.tensors.layouts),), False, tuple(constants))


def tile_of(
    statements: Iterable[Statement], tile: Tile, own: Collection[str], tensors: Tensors
) -> list[Statement]:
    """Returns the statements for one tile. Each tensor in `own` gives way to one that holds a tile.

    Those tensors must be written whole, by plain subscripts, before they are read.
    """
    names: dict[str, str] = {}

    def in_buffer(access: Access) -> Access:
        if access.tensor not in own:
            return access
        subscripts = tuple(Affine(x.terms) for x in access.subscripts)
        if access.tensor not in names:
            shape = tuple(tensors.sizes[x.index] if x.index else 1 for x in subscripts)
            names[access.tensor] = tensors.shaped_like(access, access.dtype, shape)
        return replace(access, tensor=names[access.tensor], subscripts=subscripts)

    return [map_accesses(substituted(statement, tile), in_buffer) for statement in statements]


def parallel_cycles(target: Target, tiles: int, cycles_per_tile: float) -> float:
    """Returns the cost of a parallel loop of like tiles. Threads that have none left are idle."""
    threads = target.traits.threads
    return ceil_div(tiles, threads) * threads * cycles_per_tile + target.traits.launch_cycles


def can_add_in_tiles(statement: Statement) -> bool:
    """Tiles of a sum may add to its result, unless that has an epilogue or is rounded."""
    dtype = statement.output.dtype
    return statement.epilogue == TOTAL and summed_in(dtype) == dtype


def sum_and_epilogue(statement: Statement, tensors: Tensors) -> tuple[Statement, Statement]:
    """Splits a statement into its whole sum, which goes to a temporary, and all the rest."""
    used = statement.terms[0].indices
    kept = [index for index in statement.output.indices if index in used]
    total = tensors.temporary(kept, statement.output, "total")
    return Statement(total, statement.terms), replace(statement, terms=(Term((total,)),))
