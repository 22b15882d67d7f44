"""Chooses which regions of a program become loops, and their tiles."""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import cast

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Fused, Program, Statement
from einsmith.ir.statements import Cascade
from einsmith.planning.buffers import bytes_of
from einsmith.planning.cascades.loop import CascadeLoop
from einsmith.planning.cascades.masks import TileMask, mask_of
from einsmith.planning.cascades.regions import Region, accesses_of, regions_in
from einsmith.planning.cascades.repairs import in_one_pass
from einsmith.planning.fusion import WORTH_OF_MEMORY
from einsmith.planning.groups import is_plain
from einsmith.planning.loops import LoopBuilder, parallel_cycles
from einsmith.planning.plan import Buffer, Launch, Loop, in_order, nodes_in, steps_in
from einsmith.planning.precision import with_wide_sums
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors

_LONGEST_PROGRAM = 256
_MOST_OWN_BYTES = 12 << 20  # This is for each thread. Its kernels' blocks take the rest of 16 MiB.
_WORTH_OF_VAST_MEMORY = 2  # A kernel may be so much slower, if it spares a vast intermediate.
_SHORT_ROW = 384
# A tile has about so many rows and columns. Small ones waste less on a mask's edge, and large ones
# repay packing.
_WHOLE_ROWS = {False: 32, True: 192}
_TILES = {False: ((64, 128),), True: ((32, 32), (64, 64))}
_PACKED_TILES = ((96, 256), (288, 512))
_LEAST_POINTS = 4096  # A tile of fewer takes in more of the batch.
_VECTOR_ROWS = 16

Statements = list[Statement | Fused]


class CascadeSearch:
    """`plainly` lowers a program whose given tensors it is told, and `cost` prices statements.

    Unless it `may_guard`, it takes no loop that is exact only on finite values.
    """

    def __init__(
        self,
        tensors: Tensors,
        target: Target,
        plainly: Callable[[Program, set[str]], Statements],
        cost: Callable[[Statements], float],
        may_guard: bool,
        may_halve: bool = False,
    ) -> None:
        self._target, self._may_guard, self._tensors = target, may_guard, tensors
        self._plainly, self._cost, self._may_halve = plainly, cost, may_halve

    def best(self, program: Program, given: set[str]) -> Statements:
        tensors, kept = self._tensors, given.union(program.outputs)
        if len(program.statements) > _LONGEST_PROGRAM or 0 in tensors.sizes.values():
            return self._plainly(program, given)
        statements = with_wide_sums(
            program.statements, tensors, given, lambda x: len(x) == 1 and is_plain(x[0].output)
        )
        has_kernel = self._target.traits.fuses_rows
        for before, region, after in regions_in(statements, kept, tensors, has_kernel):
            if not any(x.terms for x in region.statements):
                continue  # One loop nest can do it all.
            if has_kernel:
                cycles, loop = self._target.cascade(region, tensors, self._may_halve)
            else:
                cycles, loop = self._best_loop(region)
            if cycles == inf:
                continue
            fused = [
                *self._part(before, given, kept, [*region.statements, *after]),
                Cascade((), (), tuple(region.statements), loop.declared, loop, cycles),
                *self._part(after, given | _written([*before, *region.statements]), kept, []),
            ]
            if has_kernel:
                plain = self._plainly(program, given)
                is_vast = tensors.bytes_of(region.anchor) > self._target.traits.sum_bytes
                worth = max(WORTH_OF_MEMORY, _WORTH_OF_VAST_MEMORY * is_vast)
                return fused if self._cost(fused) < self._cost(plain) * worth else plain
            is_large = tensors.bytes_of(region.anchor) > _MOST_OWN_BYTES / 4
            if is_large and any(map(_is_matrix_product, region.statements)):
                return fused
            plain = self._plainly(program, given)
            held = (x for y in plain for x in y.outputs if x.tensor not in kept)
            if any(tensors.bytes_of(x) > _MOST_OWN_BYTES / 4 for x in held):
                return fused
            return min(fused, plain, key=self._cost)
        return self._plainly(program, given)

    def _part(
        self, statements: list[Statement], given: set[str], kept: set[str], later: list[Statement]
    ) -> Statements:
        needed = kept.union(y.tensor for x in later for y in accesses_of(x))
        outputs = tuple(sorted(_written(statements) & needed))
        return self.best(Program(tuple(statements), outputs), set(given)) if outputs else []

    def _best_loop(self, region: Region) -> tuple[float, CascadeLoop]:
        """Chooses the tiles first, and then how they are laid out and launched."""
        best = min(map(self._priced, self._loops(region)), key=_cycles)
        loop, others = best[1], []
        if loop.launches_products:
            others.append(loop._replace(launches_products=False))
        if region.columns and (
            loop.launches_products or loop.blocks[loop.innermost] < _VECTOR_ROWS
        ):
            widest = max(region.columns, key=self._tensors.sizes.__getitem__)
            others += [x._replace(innermost=widest) for x in (loop, *others)]
        return min([best, *map(self._priced, others)], key=_cycles)

    def _loops(self, region: Region) -> Iterator[CascadeLoop]:
        sizes, threads = self._tensors.sizes, self._target.traits.threads
        width = prod(sizes[x] for x in region.columns)
        column = max(region.columns, key=sizes.__getitem__, default="")
        one_pass = (
            None if region.summed or not column else in_one_pass(region, column, self._tensors)
        )
        if one_pass and one_pass.checks and not self._may_guard:
            one_pass = None
        share = prod(sizes[x] for x in region.rows) // threads
        most = max(share, _VECTOR_ROWS)  # A tile of more rows would leave a thread idle.
        if not one_pass or width <= _SHORT_ROW:
            yield self._on_whole_rows(region, width, most, 1)
        if threads > 1 and (region.summed or share < _VECTOR_ROWS):
            yield self._on_whole_rows(region, width, most, threads)
        if one_pass:
            mask, packs = mask_of(one_pass), self._needs_packing(region)
            mask = mask if self._may_guard or not mask.finite else TileMask()
            for rows, columns in _PACKED_TILES if packs else _TILES[bool(mask.bounds)]:
                blocks = self._blocks(region, min(rows, most), width)
                innermost, blocks[column] = _longest(blocks), _even_block(sizes[column], columns, 4)
                yield CascadeLoop(region, blocks, innermost, packs, True, one_pass, mask)

    def _on_whole_rows(self, region: Region, width: int, most: int, sharing: int) -> CascadeLoop:
        """So many threads share each tile, whose buffers must fit their memory."""
        packs = width > _SHORT_ROW or self._needs_packing(region)
        rows = sharing * min(_WHOLE_ROWS[packs], most)
        while True:
            blocks = self._blocks(region, rows, width)
            cascade = CascadeLoop(region, blocks, _longest(blocks), packs, sharing == 1)
            if rows == 1 or self._buffer_bytes(cascade) <= sharing * _MOST_OWN_BYTES:
                return cascade
            rows = rows * 2 // 3

    def _buffer_bytes(self, cascade: CascadeLoop) -> int:
        loops = LoopBuilder(
            tensors := Tensors(self._tensors.sizes, self._tensors.layouts), self._target
        )
        root = loops.scope(
            [], lambda: cascade.nodes(loops, lambda x: in_order(Launch(y, None) for y in x))
        )
        return max(
            (bytes_of(x, tensors.layouts) for x in nodes_in(root) if isinstance(x, Buffer)),
            default=0,
        )

    def _needs_packing(self, region: Region) -> bool:
        """A nest reads its operands in place, which suits short rows of the sums' own type."""
        sizes, tiled = self._tensors.sizes, region.anchor.indices
        return any(
            x.dtype != product.output.dtype
            or prod(sizes[index] for index in x.indices if index not in tiled) > _SHORT_ROW
            for product in region.statements
            for x in product.factors
        )

    def _blocks(self, region: Region, rows: int, width: int) -> dict[str, int]:
        """The rows that share an operand of the products come first, and then the batch."""
        sizes, blocks = self._tensors.sizes, dict.fromkeys(region.rows, 1)
        factors = [y.indices for x in region.statements for y in x.factors]
        batch = [index for index in region.rows if all(index in x for x in factors)]
        for index in sorted(blocks.keys() - batch, key=lambda x: (-sizes[x], x)):
            blocks[index] = _even_block(sizes[index], rows // prod(blocks.values()), _VECTOR_ROWS)
        for index in reversed(batch):
            most = _LEAST_POINTS // (width * prod(blocks.values()))
            blocks[index] = next((x for x in range(most, 0, -1) if sizes[index] % x == 0), 1)
        return blocks

    def _priced(self, cascade: CascadeLoop) -> tuple[float, CascadeLoop]:
        """Builds the loop, with each launch's cycles in the place of its schedule.

        A remainder is priced as its share of a whole tile, since its own nests take long to plan.
        """
        sizes, blocks = self._tensors.sizes, cascade.blocks
        rounded = {index: round_up(sizes[index], block) for index, block in blocks.items()}
        tensors = Tensors(sizes | rounded, self._tensors.layouts)
        loops = LoopBuilder(tensors, self._target)

        def priced(statement: Statement | Fused) -> Launch:
            cycles = loops.target.kernel_cycles(statement, tensors.sizes, tensors.layouts)
            return Launch(statement, cycles + loops.target.traits.launch_cycles)

        root = cascade.nodes(loops, lambda statements: in_order(map(priced, statements)))
        cycles = sum(cast(Launch, step).schedule * repeats for step, repeats in steps_in(root))
        cycles *= prod(sizes[index] / rounded[index] for index in blocks)
        for loop in (x for x in nodes_in(root) if isinstance(x, Loop) and x.threads):
            return parallel_cycles(self._target, loop.tiles, cycles / loop.tiles), cascade
        return cycles, cascade


def _cycles(priced: tuple[float, CascadeLoop]) -> float:
    return priced[0]


def _longest(blocks: dict[str, int]) -> str:
    return max(blocks, key=blocks.__getitem__)


def _even_block(extent: int, wanted: int, unit: int) -> int:
    """Prefers a multiple of the unit with no remainder, which would need nests of its own."""
    even = ceil_div(extent, ceil_div(extent, max(wanted, 1)))
    if even == extent or wanted < unit:
        return even
    near = sorted(range(unit, wanted * 3 // 2 + 1, unit), key=lambda x: abs(x - wanted))
    return next((x for x in near if extent % x == 0 and 2 * x > wanted), round_up(even, unit))


def _is_matrix_product(statement: Statement) -> bool:
    """Whether each of two factors has an index that the other lacks, unlike a sum of squares."""
    indices = [set(x.indices) for x in statement.factors]
    return any(x - y and y - x for x in indices for y in indices)


def _written(statements: list[Statement]) -> set[str]:
    return {x.output.tensor for x in statements}
