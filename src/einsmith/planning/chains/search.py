"""Chooses a chain's order of multiplication, its tiles and its intermediates' layouts together.

A rough model ranks the combinations, and the kernels' own model judges the best few against the
chain as it was given. The more a chain could gain, the more of them are tried.
"""

from collections.abc import Collection, Iterator
from itertools import groupby
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Access, Sizes, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout, Layouts
from einsmith.planning.chains.links import aligned, indices_of, is_whole
from einsmith.planning.chains.loop import Arrange, as_loop
from einsmith.planning.chains.model import Strided
from einsmith.planning.chains.orders import ELEMENT_COST, MOST_OPERANDS, other_orders
from einsmith.planning.chains.tiles import Run, Tiler, traffic_cycles
from einsmith.planning.costs import multiplications_in
from einsmith.planning.loops import LoopBuilder
from einsmith.planning.plan import PlanNode, in_order

# Each step must stand to gain so many cycles for one unit of effort. A long chain is usually a
# tensor network that runs once, so it must gain more.
LEAST_STEP_CYCLES = 2_500_000
_SHORT_CHAIN, _LONG_CHAIN_FACTOR = 8, 10
_MOST_ORDERS, _MOST_TILED, _MOST_JUDGED, _PARTITIONS, _BEAM = 6, 3, 3, 2, 2
_SMALL_STEP = 30  # A step with this many times less work than the largest is left out of the chain.
_EXPOSED_SHARE = 0.5  # Arithmetic hides the rest of the traffic.
_SPARED_SHARE = 0.7  # Tiles may spare so much of it, which should not count against an order.
_FREE_BYTES = 16 << 20  # Past this, another order may need no larger intermediate than the given.
_WORTH_OF_MEMORY = 1.08  # A choice with no intermediate past that may be so much slower.
_LEAST_GAIN = 1.03  # Without tiles, a smaller gain over the given chain is the models' error.


class _Chain(NamedTuple):
    early: list[Statement]  # These small steps run first.
    statements: list[Statement]
    temporaries: set[str]
    tiler: Tiler


class _Choice(NamedTuple):
    cycles: float
    chain: _Chain
    runs: list[Run]
    layouts: dict[str, Layout]  # They are of the whole intermediates.


class ChainPlanner:
    """No other statements read the `temporaries`, whose layouts it may therefore change."""

    def __init__(
        self, statements: list[Statement], temporaries: Collection[str], loops: LoopBuilder
    ) -> None:
        self._statements, self._temporaries, self._loops = statements, set(temporaries), loops
        self._tensors, self._sizes, self._target = loops.tensors, loops.tensors.sizes, loops.target
        self._model = loops.target.rough_model(summed_in(statements[-1].output.dtype))

    def planned(self, arrange: Arrange, may_reorder: bool) -> PlanNode:
        """`may_reorder` says that the statements are the pairs of one product."""
        if not (effort := self._effort()):
            return arrange([*self._statements])
        choice = min(self._finalists(effort, may_reorder), key=self._judged)
        self._tensors.layouts.update(choice.layouts)
        nodes = [arrange([*choice.chain.early])]
        for _, group in groupby(choice.runs, key=lambda run: run.tiling and run.members):
            runs = list(group)
            members = [choice.chain.statements[at] for run in runs for at in run.members]
            tiling = runs[0].tiling
            nodes.append(
                as_loop(members, tiling, self._loops, arrange) if tiling else arrange([*members])
            )
        return in_order(nodes)

    def _effort(self) -> int:
        """It follows the most that one call could gain: its predicted time, less its floor."""
        _, chain = self._small_first(self._statements)
        model, tensors, is_long = self._model, self._tensors, len(chain) > _SHORT_CHAIN
        least = len(chain) * LEAST_STEP_CYCLES * (_LONG_CHAIN_FACTOR if is_long else 1)
        if 2 * model.peak_cycles(sum(map(self._work, chain))) < least:
            return 0
        sizes = {x.tensor: tensors.bytes_of(x) for y in chain for x in (*y.reads, y.output)}
        inner = sum([size for name, size in sizes.items() if name in self._temporaries])
        outer = sum(sizes.values()) - inner
        arithmetic = model.peak_cycles(multiplications_in(chain, self._sizes))
        floor = max(arithmetic, model.memory_cycles(outer, inf, outer))
        predicted = sum(
            [self._target.kernel_cycles(x, self._sizes, tensors.layouts) for x in chain]
        )
        predicted += inner * self._target.traits.fresh_byte_cycles
        return int(max(0, predicted - floor) / least) if predicted < inf else 0

    def _finalists(self, effort: int, may_reorder: bool) -> list[_Choice]:
        chains = [given := self._chain(self._statements, self._temporaries)]
        if may_reorder and len(self._statements) < MOST_OPERANDS:
            count = min(2 + effort, _MOST_ORDERS)
            for order in other_orders(self._statements, self._tensors, count):
                chains.append(self._chain(order, {x.output.tensor for x in order[:-1]}))
        untiled = sorted((self._laid_out(x, x.tiler.untiled()) for x in chains), key=_in_cache)
        tiled = [
            self._laid_out(chain, runs)
            for _, chain, _, _ in untiled[: min(1 + effort // 3, _MOST_TILED)]
            for runs in chain.tiler.partitions(_PARTITIONS)
            if any(run.tiling for run in runs)
        ]
        ranked = sorted(tiled + untiled, key=lambda choice: choice.cycles)
        as_given = self._laid_out(given._replace(temporaries=set()), given.tiler.untiled())
        best = ranked[: min(1 + effort // 6, _MOST_JUDGED)]
        lean = min(tiled, key=lambda x: (self._is_large(x), x.cycles), default=None)
        if lean and not any(lean is choice for choice in best):
            best.append(lean)
        room = max(self._largest_bytes(as_given), _FREE_BYTES)
        return [as_given, *(choice for choice in best if self._largest_bytes(choice) <= room)]

    def _is_large(self, choice: _Choice) -> bool:
        return self._largest_bytes(choice) > _FREE_BYTES

    def _largest_bytes(self, choice: _Choice) -> int:
        """Returns the size of the largest intermediate that goes to memory."""
        tiled = {name for run in choice.runs if run.tiling for name in run.tiling.own}
        outputs = [x.output for x in (*choice.chain.early, *choice.chain.statements[:-1])]
        return max((self._tensors.bytes_of(x) for x in outputs if x.tensor not in tiled), default=0)

    def _chain(self, statements: list[Statement], temporaries: set[str]) -> _Chain:
        early, late = self._small_first(statements)
        late = aligned(late, self._tensors)
        own = temporaries.difference(x.tensor for y in early for x in (*y.reads, y.output))
        return _Chain(
            early, late, own, Tiler(late, own, self._tensors, self._model, self._target.traits)
        )

    def _work(self, statement: Statement) -> int:
        sizes, accesses = self._sizes, (*statement.reads, statement.output)
        elements = sum([prod([sizes[index] for index in x.indices]) for x in accesses])
        return prod([sizes[index] for index in indices_of(statement)]) + ELEMENT_COST * elements

    def _early_cycles(self, chain: _Chain) -> float:
        return 2 * self._model.peak_cycles(sum(map(self._work, chain.early)))

    def _small_first(self, statements: list[Statement]) -> tuple[list[Statement], list[Statement]]:
        """Moves small steps to the front, where they part no chain."""
        works = list(map(self._work, statements))
        most, early, late = max(works) / _SMALL_STEP, [], []
        written, touched = set[str](), set[str]()
        for statement, work in zip(statements, works, strict=True):
            reads, output = {x.tensor for x in statement.reads}, statement.output.tensor
            if work < most and reads.isdisjoint(written) and output not in touched:
                early.append(statement)
            else:
                late.append(statement)
                written.add(output)
                touched.update(reads, [output])
        return early, late

    def _steps(self, chain: _Chain, runs: list[Run]) -> Iterator[tuple[Statement, Run, Sizes]]:
        """Yields each statement with its run, and the sizes of its indices in one tile."""
        for run in runs:
            blocks = run.tiling.blocks if run.tiling else {}
            for statement in map(chain.statements.__getitem__, run.members):
                sizes = {x: blocks.get(x, self._sizes[x]) for x in indices_of(statement)}
                yield statement, run, sizes

    def _in_tile(self, access: Access, run: Run, sizes: Sizes, chosen: Layouts) -> Layout:
        layout = chosen.get(access.tensor) or self._tensors.layouts[access.tensor]
        if not run.tiling or access.tensor not in run.tiling.own:
            return layout
        shape = tuple([sizes[x.index] if x.index else 1 for x in access.subscripts])
        return layout.dense_like(shape, layout.dtype)

    def _laid_out(self, chain: _Chain, runs: list[Run]) -> _Choice:
        """Lays out each intermediate as its writer's vectors lie, and keeps the best few ways."""
        beam: list[tuple[float, dict[str, Layout]]] = [(self._early_cycles(chain), {})]
        for statement, run, sizes in self._steps(chain, runs):
            output = statement.output
            is_free = output.tensor in chain.temporaries and is_whole(output, self._tensors)
            options = []
            for before, chosen in beam:
                *factors, result = (
                    Strided.of(x, sizes, self._in_tile(x, run, sizes, chosen))
                    for x in (*statement.factors, output)
                )
                ways = self._model.ways(factors, result, is_free, sizes)
                options += [(before + x * run.repeats, y * is_free, chosen) for x, y in ways]
            best: dict[tuple[str, ...], tuple[float, dict[str, Layout]]] = {}
            for cycles, inner, chosen in sorted(options, key=lambda option: option[0]):
                if len(best) < _BEAM and tuple(inner) not in best:
                    best[tuple(inner)] = cycles, chosen | self._with_innermost(output, inner)
            beam = list(best.values())
        cycles, layouts = beam[0]
        return _Choice(cycles + _EXPOSED_SHARE * traffic_cycles(runs), chain, runs, layouts)

    def _with_innermost(self, output: Access, indices: list[str]) -> dict[str, Layout]:
        """The other axes keep the order that suits the reader."""
        usual, axes = self._tensors.layouts[output.tensor], [x.index for x in output.subscripts]
        nesting = list(dict.fromkeys([*map(axes.index, indices), *usual.fastest_first]))
        return {output.tensor: Layout.nested(usual.shape, usual.dtype, nesting)} if indices else {}

    def _judged(self, choice: _Choice) -> float:
        """The two models err in different ways, so their sum chooses better than either."""
        is_safe = not choice.chain.temporaries or any(run.tiling for run in choice.runs)
        cycles = (choice.cycles + self._exact_cycles(choice)) * (1 if is_safe else _LEAST_GAIN)
        return cycles * (_WORTH_OF_MEMORY if self._is_large(choice) else 1)

    def _exact_cycles(self, choice: _Choice) -> float:
        """Prices whole statements, less the traffic of the intermediates that stay in tiles.

        A tile priced alone would seem to find even the largest operand in cache.
        """
        total = self._early_cycles(choice.chain) + sum(run.outer_cycles for run in choice.runs)
        layouts = {**self._tensors.layouts, **choice.layouts}
        for statement, run, _ in self._steps(choice.chain, choice.runs):
            cycles = self._target.kernel_cycles(statement, self._sizes, layouts)
            if run.tiling:
                names = {x.tensor for x in (*statement.reads, statement.output)}
                size = sum([layouts[name].bytes for name in names if name in run.tiling.own])
                cycles -= _EXPOSED_SHARE * self._model.memory_cycles(size, inf, size)
            total += cycles
        return total


def _in_cache(choice: _Choice) -> float:
    return choice.cycles - _SPARED_SHARE * _EXPOSED_SHARE * traffic_cycles(choice.runs)
