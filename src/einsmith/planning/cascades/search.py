"""Chooses which regions of a program become loops, and their tiles."""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import cast

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Fused, Program, Statement
from einsmith.ir.statements import Cascade
from einsmith.planning.cascades.loop import CascadeLoop
from einsmith.planning.cascades.masks import Mask, mask_of
from einsmith.planning.cascades.regions import Region, accesses_of, regions_in
from einsmith.planning.cascades.repairs import in_one_pass
from einsmith.planning.groups import is_plain
from einsmith.planning.loops import LoopBuilder, parallel_cycles
from einsmith.planning.plan import Launch, Loop, in_order, nodes_in, steps_in
from einsmith.planning.precision import with_wide_sums
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors

_LONGEST_PROGRAM = 256
_MOST_OWN_BYTES = 12 << 20  # This is for each thread. Its kernels' blocks take the rest of 16 MiB.
_WHOLE_ROWS = (32, 128)
_ONE_PASS_TILES = ((32, 32), (64, 64), (64, 160))  # Each has its rows and its columns.
_LEAST_POINTS = 8192  # A tile of fewer takes in more of the batch.
_VECTOR_ROWS = 16
_WIDE_TENSORS = 4  # About so many are alive at once.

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
    ) -> None:
        self._target, self._may_guard, self._tensors = target, may_guard, tensors
        self._plainly, self._cost = plainly, cost

    def best(self, program: Program, given: set[str]) -> Statements:
        tensors, kept = self._tensors, given.union(program.outputs)
        if len(program.statements) > _LONGEST_PROGRAM or 0 in tensors.sizes.values():
            return self._plainly(program, given)
        statements = with_wide_sums(
            program.statements, tensors, given, lambda x: len(x) == 1 and is_plain(x[0].output)
        )
        for before, region, after in regions_in(statements, kept, tensors):
            if not any(x.terms for x in region.statements):
                continue  # One loop nest can do it all.
            cycles, loop = self._best_loop(region)
            if cycles == inf:
                continue
            fused = [
                *self._part(before, given, kept, [*region.statements, *after]),
                Cascade((), (), tuple(region.statements), loop.declared, loop, cycles),
                *self._part(after, given | _written([*before, *region.statements]), kept, []),
            ]
            if tensors.bytes_of(region.anchor) > _MOST_OWN_BYTES / 4:
                return fused
            return min(fused, self._plainly(program, given), key=self._cost)
        return self._plainly(program, given)

    def _part(
        self, statements: list[Statement], given: set[str], kept: set[str], later: list[Statement]
    ) -> Statements:
        needed = kept.union(y.tensor for x in later for y in accesses_of(x))
        outputs = tuple(sorted(_written(statements) & needed))
        return self.best(Program(tuple(statements), outputs), set(given)) if outputs else []

    def _best_loop(self, region: Region) -> tuple[float, CascadeLoop]:
        """Chooses the tiles first, and then how they are laid out and launched."""
        _, best = min(map(self._priced, self._loops(region)), key=lambda x: x[0])
        others = (
            best._replace(innermost=index, launches_products=launches)
            for index in (best.innermost, max(region.anchor.indices, key=self._width_in(best)))
            for launches in (True, False)
        )
        return min(map(self._priced, others), key=lambda x: x[0])

    def _loops(self, region: Region) -> Iterator[CascadeLoop]:
        sizes, threads = self._tensors.sizes, self._target.traits.threads
        columns = region.columns
        width, column = (
            prod(sizes[x] for x in columns),
            max(columns, key=sizes.__getitem__, default=""),
        )
        row_bytes = _WIDE_TENSORS * width * region.anchor.dtype.itemsize
        for is_parallel in (True, False)[: 1 + bool(region.summed)]:
            most = max(1, _MOST_OWN_BYTES * (1 if is_parallel else threads) // row_bytes)
            for rows in {min(x * (1 if is_parallel else threads), most) for x in _WHOLE_ROWS}:
                blocks = self._blocks(region, rows, width)
                yield CascadeLoop(
                    region, blocks, max(blocks, key=blocks.__getitem__), False, is_parallel
                )
        one_pass = column and not region.summed and in_one_pass(region, column, self._tensors)
        if one_pass and (self._may_guard or not one_pass.checks):
            mask = mask_of(one_pass)
            mask = mask if self._may_guard or not mask.finite else Mask()
            for rows, most in _ONE_PASS_TILES:
                block = _even_block(sizes[column], most)
                blocks = self._blocks(region, rows, width // sizes[column] * block)
                innermost = max(blocks, key=blocks.__getitem__)
                yield CascadeLoop(
                    region, blocks | {column: block}, innermost, False, True, one_pass, mask
                )

    def _blocks(self, region: Region, rows: int, width: int) -> dict[str, int]:
        """The rows that share an operand of the products come first, and then the batch."""
        sizes = self._tensors.sizes
        factors = [set(y.indices) for x in region.statements for y in x.factors]
        blocks = dict.fromkeys(region.rows, 1)
        for index in sorted(region.rows, key=lambda x: (all(x in y for y in factors), -sizes[x])):
            is_batch = all(index in y for y in factors)
            wanted = (_LEAST_POINTS // width if is_batch else rows) // prod(blocks.values())
            blocks[index] = _even_block(sizes[index], max(1, wanted))
        return blocks

    def _width_in(self, loop: CascadeLoop) -> Callable[[str], int]:
        return lambda x: 0 if x == loop.innermost else loop.blocks.get(x, self._tensors.sizes[x])

    def _priced(self, cascade: CascadeLoop) -> tuple[float, CascadeLoop]:
        """Builds the loop, with each launch's cycles in the place of its schedule."""
        tensors = Tensors(self._tensors.sizes, self._tensors.layouts)
        loops = LoopBuilder(tensors, self._target)

        def priced(statement: Statement | Fused) -> Launch:
            cycles = loops.target.kernel_cycles(statement, tensors.sizes, tensors.layouts)
            return Launch(statement, cycles + loops.target.traits.launch_cycles)

        root = cascade.nodes(loops, lambda statements: in_order(map(priced, statements)))
        cycles = sum(cast(Launch, step).schedule * repeats for step, repeats in steps_in(root))
        for loop in (x for x in nodes_in(root) if isinstance(x, Loop) and x.threads):
            return parallel_cycles(self._target, loop.tiles, cycles / loop.tiles), cascade
        return cycles, cascade


def _even_block(extent: int, most: int) -> int:
    """Prefers whole vectors, and no remainder, which would need loop nests of its own."""
    if extent <= most or most < _VECTOR_ROWS:
        return ceil_div(extent, ceil_div(extent, most))
    near = sorted(range(_VECTOR_ROWS, most * 3 // 2 + 1, _VECTOR_ROWS), key=lambda x: abs(x - most))
    even = round_up(ceil_div(extent, ceil_div(extent, most)), _VECTOR_ROWS)
    return next((x for x in near if extent % x == 0 and 2 * x > most), even)


def _written(statements: list[Statement]) -> set[str]:
    return {x.output.tensor for x in statements}
