"""Builds the loop of a region whose tiles have been chosen."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from einsmith.ir import Access, Affine, Apply, Constant, Fused, Sizes, Statement
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size
from einsmith.ir.statements import REDUCTIONS
from einsmith.planning.cascades.masks import TileMask
from einsmith.planning.cascades.regions import Region, accesses_of, space_of
from einsmith.planning.cascades.repairs import OnePass
from einsmith.planning.groups import is_plain
from einsmith.planning.loops import LoopBuilder, Tile, tile_of
from einsmith.planning.nests import nest_of
from einsmith.planning.plan import NOTHING, Deferred, PlanNode, When, in_order
from einsmith.planning.rewriting import map_accesses, substitute, substituted

_MOST_TILES_SAMPLED = 64

Arrange = Callable[[list[Statement | Fused]], PlanNode]


class CascadeLoop(NamedTuple):
    region: Region
    blocks: Mapping[str, int]  # It has the rows, and the column if there is one pass.
    innermost: str  # The tiles' tensors have their vectors along this index.
    launches_products: bool  # If not, a tile's products are in its loop nests.
    is_parallel: bool = True  # If not, the threads share each launch.
    one_pass: OnePass | None = None  # Without it, a tile holds whole rows.
    mask: TileMask = TileMask()

    @property
    def own(self) -> frozenset[str]:
        return (self.one_pass or self.region).own

    @property
    def declared(self) -> frozenset[str]:
        return self.own.union(self.one_pass.checks if self.one_pass else ())

    def nodes(self, loops: LoopBuilder, arrange: Arrange, known: Collection[str] = ()) -> PlanNode:
        """The `known` tensors are finite. If a test fails, the region runs on whole rows."""
        node = _Builder(self, loops, arrange).loop()
        exact = Deferred(tuple(self.region.statements), local=self.region.own)
        finite = tuple(sorted(self.mask.finite.difference(known)))
        tested = (*(self.one_pass.checks if self.one_pass else ()), *finite)
        return in_order([node, When(tested, NOTHING, exact) if tested else NOTHING])


class _Builder:
    def __init__(self, cascade: CascadeLoop, loops: LoopBuilder, arrange: Arrange) -> None:
        self._cascade, self._loops, self._arrange = cascade, loops, arrange
        self._region, self._blocks, self._tensors = cascade.region, cascade.blocks, loops.tensors
        self._own, self._copies = set(cascade.own), list[Statement]()
        one_pass = cascade.one_pass
        self._body = list(
            map(self._with_copies, one_pass.body if one_pass else cascade.region.statements)
        )
        self._start = self._copies + (one_pass.start if one_pass else [])
        self._lay_out(self._start + self._body)
        self._shared = set(self._tensors.layouts)  # Any later tensor is a tile's buffer.

    def loop(self) -> PlanNode:
        apart = {x: self._blocks[x] for x in self._region.rows if x not in self._region.summed}
        loop = self._loops.parallel if self._cascade.is_parallel else self._loops.in_order
        return loop(apart, self._in_one_pass if self._cascade.one_pass else self._on_whole_rows)

    def _with_copies(self, statement: Statement) -> Statement:
        """An operand that every column reads is copied, to lie along the vectors."""
        innermost, columns = self._cascade.innermost, set(self._region.columns)
        written = {x.output.tensor for x in self._region.statements}
        operands = statement.factors
        if not operands and not columns.isdisjoint(space_of(statement)):
            rows = set(self._region.rows)
            operands = tuple(x for x in statement.extras if is_plain(x) and set(x.indices) - rows)
        copies = {}
        for read in dict.fromkeys(operands if innermost in statement.output.indices else ()):
            is_shared = columns.isdisjoint(read.indices) and read.tensor not in written
            if is_shared and innermost in read.indices:
                copies[read] = copy = self._tensors.temporary(read.indices, read, "rows")
                self._copies.append(Statement(copy, (), read))
                self._own.add(copy.tensor)
        return map_accesses(statement, lambda x: copies.get(x, x))

    def _lay_out(self, statements: list[Statement]) -> None:
        layouts, innermost = self._tensors.layouts, self._cascade.innermost
        for output in (x.output for x in statements if not x.accumulates):
            if output.tensor in self._own and innermost in output.indices:
                usual, first = layouts[output.tensor], output.indices.index(innermost)
                nesting = sorted(usual.fastest_first, key=lambda axis: axis != first)
                layouts[output.tensor] = Layout.nested(usual.shape, usual.dtype, nesting)

    def _on_whole_rows(self, outer: Tile) -> PlanNode:
        """A result that lacks one of the rows starts from nothing, and each tile adds to it."""
        region, statements, clearings = self._region, [*self._start], []
        for statement in self._body:
            output = statement.output
            if not (output.tensor in self._own or region.summed <= set(output.indices)):
                if not statement.accumulates:
                    identity = Constant(REDUCTIONS[statement.reduction])
                    clearings.append(substituted(Statement(output, (), identity), outer))
                statement = replace(statement, accumulates=True)
            statements.append(statement)

        def body(inner: Tile) -> PlanNode:
            return self._launches(self._tile_of(statements, outer | inner, self._own))

        summed = {x: self._blocks[x] for x in region.rows if x in region.summed}
        return in_order([self._launches(clearings), self._loops.in_order(summed, body)])

    def _in_one_pass(self, rows: Tile) -> PlanNode:
        one_pass = self._cascade.one_pass
        assert one_pass
        tiled = self._tile_of([*self._start, *self._body, *one_pass.end], rows, self._own)
        first, last = len(self._start), len(self._start) + len(self._body)
        column, start, body, end = one_pass.column, tiled[:first], tiled[first:last], tiled[last:]
        wide = {x.output.tensor for x in body if column in x.output.indices}
        lasting = {x.output.tensor for x in start}

        def turn(columns: Affine) -> PlanNode:
            node = self._launches(self._tile_of(body, {column: columns}, wide), lasting)
            return self._unless_masked(rows | {column: columns}, node)

        turns = self._loops.tiled(column, self._blocks[column], turn)
        return in_order([self._launches(start, lasting), turns, self._launches(end, lasting)])

    def _tile_of(self, statements: list[Statement], tile: Tile, own: set[str]) -> list[Statement]:
        """Buffers lose the axes that have no index, so that a nest can keep them to itself."""
        layouts = self._tensors.layouts
        known, tiled = set(layouts), tile_of(statements, tile, own, self._tensors)
        accesses = [y for x in tiled for y in accesses_of(x)]
        known.update(x.tensor for x in accesses if x.bounded or not x.is_affine)
        axes = {}
        for name in layouts.keys() - known:
            uses = zip(*(x.subscripts for x in accesses if x.tensor == name), strict=True)
            axes[name] = [any(x.terms for x in on_axis) for on_axis in uses]
            shape, strides = (tuple(compress(x, axes[name])) for x in layouts[name][:2])
            layouts[name] = Layout(shape, strides, layouts[name].dtype)

        def squeezed(access: Access) -> Access:
            kept = axes.get(access.tensor, repeat(True))
            return replace(access, subscripts=tuple(compress(access.subscripts, kept)))

        return [map_accesses(statement, squeezed) for statement in tiled]

    def _unless_masked(self, tile: Tile, node: PlanNode) -> PlanNode:
        bounds, sizes = self._cascade.mask.bounds, self._tensors.sizes
        highest = [substitute(x, tile).range(sizes)[1] for x in bounds]
        if any(x < 0 for x in highest if not isinstance(x, Size)):
            return NOTHING
        tests = tuple(x for x in highest if isinstance(x, Size))
        share = unmasked_share(bounds, self._blocks, sizes)
        return When((), node, NOTHING, tests, share) if tests else node

    def _launches(self, statements: list[Statement], lasting: Collection[str] = ()) -> PlanNode:
        """Other statements use the `lasting` buffers too, so no nest may keep those to itself."""
        runs: list[list[Statement]] = []
        for statement in statements:
            if runs and not self._cascade.launches_products and _adds_to(statement, runs[-1]):
                value = Apply("+", (runs[-1].pop().epilogue, statement.epilogue))
                statement = replace(statement, epilogue=value, accumulates=False)
            # A product's nest holds its sums in registers, and so takes in only what maps them.
            is_after_product = runs and runs[-1][0].terms
            is_apart = self._cascade.launches_products or not (
                runs and _maps(statement, runs[-1][-1])
            )
            if not runs or statement.terms or (is_after_product and is_apart):
                runs.append([])
            runs[-1].append(statement)
        launches: list[Statement | Fused] = []
        for run in runs:
            others = (x for other in runs if other is not run for x in other)
            needed = self._shared.union(lasting, (y.tensor for x in others for y in accesses_of(x)))
            is_launched = run[0].terms and self._cascade.launches_products
            launches.append(run[0] if is_launched else nest_of(run, needed))
        return self._arrange(launches)


def _adds_to(product: Statement, run: list[Statement]) -> bool:
    """Whether the product can work out the run's last statement as it stores its own sums."""
    last = run[-1]
    is_plain_map = len(run) > 1 and not (last.terms or last.reduced or last.accumulates)
    is_added = product.accumulates and product.reduction == "sum" and not product.reduced
    is_alike = last.output == product.output and is_plain(last.output)
    return bool(product.terms) and is_plain_map and is_added and is_alike


def _maps(statement: Statement, earlier: Statement) -> bool:
    is_alike = set(statement.output.indices) == set(earlier.output.indices)
    return is_alike and not statement.reduced and earlier.output in statement.reads


def unmasked_share(bounds: Collection[Affine], blocks: Mapping[str, int], sizes: Sizes) -> float:
    """Returns about what share of the tiles cannot be skipped."""
    indices = list({index: 0 for bound in bounds for index, _ in bound.terms})
    lengths = {index: blocks.get(index, sizes[index]) for index in indices}
    steps = [x * max(1, sizes[y] // x // _MOST_TILES_SAMPLED) for y, x in lengths.items()]
    starts = np.ix_(*(np.arange(0, sizes[x], step) for x, step in zip(indices, steps, strict=True)))
    kept = np.asarray(True)
    for bound in bounds:
        moved = sum(step * starts[indices.index(index)] for index, step in bound.terms)
        kept = kept & (moved + bound.range(lengths)[1] >= 0)
    return float(kept.mean())
