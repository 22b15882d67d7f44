"""Chooses, by their cost, among the rewrites of statements that have windows.

The rewrites are in `borders.py`, `taps.py` and `scatters.py`, but for the shared padding below.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import NamedTuple

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Fused, Statement
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.planning import taps
from einsmith.planning.borders import Border, borders_of, cut_at, summed_in_pieces, useful_share
from einsmith.planning.costs import cycles_in_sequence, cycles_of, multiplications_in
from einsmith.planning.guards import guarded
from einsmith.planning.lowering import Lowered, LoweringOptions, Scatters, lower
from einsmith.planning.padding import best_padding, padded_copy, sliding_axes
from einsmith.planning.rewriting import in_copy, map_accesses
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors
from einsmith.planning.windows import Window, windows_of

# A rewrite must bring the cost down to these shares, since the model flatters small pieces.
_WORTH_CHANGING, _WORTH_CHANGING_AGAIN = 0.88, 0.93
_WORTH_CHANGING_IF_LONG, _LONG_CYCLES = 0.95, 4_000_000  # A long call has large pieces.
_WORTH_CHANGING_AHEAD = 0.98  # With constants it also has time to plan them.
_WORTH_LOOKING = 0.8  # Some rewrite must be able to reach this share of the plain cycles.
_ENOUGH_CHANNELS, _MUCH_PADDING = 32, 0.8
_TAP_PRODUCTS = 16  # Storing a tap's sum and adding it later takes as long as so many products.
_WELL_SERVED = 0.7  # With this share of the peak, pieces would find no better kernel.
_LUCK = 0.97  # And their blocks may fit only so much better.
_WORTH_CUTTING = 1.25  # A rewrite may pass the limit by so much, if it may yet lose its padding.
# Each piece must be planned, so a short run may have only a few.
_FREE_PIECES, _CYCLES_FOR_A_PIECE, _MOST_PIECES = 28, 50_000, 512
_WASTE_WORTH_AVOIDING = 1.12
_MOST_PASSES = 64


class Rewrite(NamedTuple):
    cycles: float
    statements: list[Statement]


def rewritten(gathering: Lowered, target: Target, options: LoweringOptions) -> Lowered:
    """Returns the cheapest form of a program, which was lowered with its scatters as gathers."""
    best = with_best_rewrites(gathering, target)
    starts = [best] if best.statements == gathering.statements else [best, gathering]
    forms = [best, *filter(None, (padded_once(start, target) for start in starts))]
    may_unroll = _may_unroll(gathering.workload, gathering)
    if len(forms) == 1 and not may_unroll:
        return best
    costs = [cycles_of(form, target) for form in forms]
    if may_unroll:
        unrolling = options._replace(scatters=Scatters.UNROLLED)
        workload = gathering.workload
        ends = {x: gathering.layouts[x] for x in workload.arguments}
        forms.append(lower(workload, ends, unrolling))
        costs.append(cycles_of(forms[-1], target) / _WORTH_CHANGING)
    return forms[costs.index(min(costs))]


def _may_unroll(workload: Workload, gathering: Lowered) -> bool:
    """Gathers multiply the zeros around a small image, which one pass for each tap does not."""
    scatters = [x for x in workload.program.statements if x.terms and sliding_axes(x.output)]
    passes = sum(
        prod(min(workload.sizes[i] for i, _ in y.terms) for y in x.output.subscripts if y.terms[1:])
        for x in scatters
    )
    is_rounded = any(summed_in(x.output.dtype) != x.output.dtype for x in scatters)
    if not scatters or is_rounded or passes > _MOST_PASSES:
        return False
    if any(y.terms[2:] for x in scatters for y in x.output.subscripts):
        return False
    needed = multiplications_in(workload.program.statements, workload.sizes)
    done = multiplications_in(gathering.statements, gathering.sizes)
    return done >= needed * _WASTE_WORTH_AVOIDING


def padded_once(lowered: Lowered, target: Target) -> Lowered | None:
    """Pads a small input once, for all the pieces that would each have copied it into a slab."""
    workload, statements = lowered.workload, list(lowered.statements)
    readers: dict[str, dict[int, Statement]] = {}
    for at, statement in enumerate(statements):
        if isinstance(statement, Statement):
            for name in {x.tensor: None for x in statement.factors if x.bounded}:
                readers.setdefault(name, {})[at] = statement
    shared = [
        x for x in workload.inputs if x not in workload.changed and len(readers.get(x, ())) > 1
    ]
    if not shared:
        return None
    name = max(shared, key=lambda x: len(readers[x]))
    reads = {x for y in readers[name].values() for x in y.factors if x.tensor == name and x.bounded}
    tensors = Tensors(lowered.sizes, lowered.layouts)
    spans = [
        range(min(low for low, _ in ends), 1 + max(high for _, high in ends))
        for ends in zip(
            *([x.range(tensors.sizes) for x in y.subscripts] for y in reads), strict=True
        )
    ]
    source = replace(next(iter(reads)), bounded=frozenset().union(*(x.bounded for x in reads)))
    starts = [span.start for span in spans]
    copy = padded_copy(source, starts, tuple(map(len, spans)), tensors)
    if tensors.bytes_of(copy.output) > target.traits.slab_bytes:
        return None

    def moved(access: Access) -> Access:
        return in_copy(access, copy.output.tensor, starts) if access in reads else access

    for at, statement in readers[name].items():
        statements[at] = map_accesses(statement, moved)
    return Lowered(workload, [copy, *statements], tensors.layouts, tensors.sizes)


def with_best_rewrites(lowered: Lowered, target: Target) -> Lowered:
    search = RewriteSearch(lowered, target)
    statements: list[Statement | Fused] = []
    for statement in lowered.statements:
        if isinstance(statement, Statement) and windows_of(statement) and not statement.is_fast:
            best = search.best(statement)
            statements += best if best == [statement] else guarded((statement,), best)
        else:
            statements.append(statement)
    used = {x.tensor for statement in statements for x in statement.outputs}
    layouts = {x: y for x, y in search.layouts.items() if x in used or x in lowered.layouts}
    return Lowered(lowered.workload, statements, layouts, search.sizes)


class RewriteSearch:
    """Adds to its own `sizes` and `layouts` what the rewrites need."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        self._tensors, self._target = Tensors(lowered.sizes, lowered.layouts), target
        self.sizes, self.layouts = self._tensors.sizes, self._tensors.layouts
        self._constants = lowered.workload.constants
        self._room = int(target.traits.slab_bytes)
        self._most_pieces, self._limit = 1, inf

    def best(self, statement: Statement) -> list[Statement]:
        self._limit = inf
        plain = self._priced([statement])
        borders = borders_of(statement, self.sizes, self.layouts)
        useful = useful_share(borders, self.sizes)
        least_for = self._target.least_cycles(statement, self.sizes, self.layouts)
        looking, worth, again = _WORTH_LOOKING, _WORTH_CHANGING, _WORTH_CHANGING_AGAIN
        if plain.cycles > _LONG_CYCLES:
            worth = _WORTH_CHANGING_IF_LONG
            if self._has_small_constant(statement):
                looking, worth, again = _WORTH_CHANGING_AHEAD, _WORTH_CHANGING_AHEAD, 1
        if (least := least_for(useful)) > looking * plain.cycles:
            return plain.statements
        best, self._limit = plain, worth * plain.cycles
        gain = plain.cycles - least
        self._most_pieces = int(min(_MOST_PIECES, _FREE_PIECES + gain / _CYCLES_FOR_A_PIECE))
        for rewrite in self.others(statement, borders, plain.cycles, least_for):
            if rewrite.cycles < self._limit:
                best, self._limit = rewrite, again * rewrite.cycles
            if least > self._limit:
                break
        return best.statements

    def _has_small_constant(self, statement: Statement) -> bool:
        """Each piece keeps a packed copy of its taps, which must cost little memory."""
        most = self._tensors.bytes_of(statement.output)
        return any(
            x.tensor in self._constants and self._tensors.bytes_of(x) <= most
            for x in statement.factors
        )

    def others(
        self,
        statement: Statement,
        borders: list[Border],
        cycles: float,
        least: Callable[[float], float],
    ) -> Iterator[Rewrite]:
        """Each piece takes long to price, so a quick bound on each rewrite comes first."""
        sizes, useful = self.sizes, useful_share(borders, self.sizes)
        padding = best_padding(statement, sizes, self.layouts, self._target)
        is_served = padding.direct or least(1) > _WELL_SERVED * cycles
        uncopied = _LUCK * cycles * (1 - padding.copied_share) if is_served else 0
        for count in range(1, len(borders) + 1):
            if uncopied * useful_share(borders[:count], sizes) < self._limit:
                yield self._priced(self._cut([statement], [borders[:count]]))
        if uncopied * useful < self._limit:
            yield self._priced(self._cut_along_the_sum(statement))
        terms = prod(sizes[x] for x in statement.terms[0].indices if x not in statement.kept)
        for at in range(len(statement.factors)):
            windows = [x for x in taps.own_windows(statement) if x.factor == at]
            is_thin = taps.channels(statement, at, self.sizes) < _ENOUGH_CHANNELS
            if is_thin or useful < _MUCH_PADDING:
                yield from self._greedily(
                    [x for x in windows if taps.can_move(statement, x, sizes, self.layouts)],
                    partial(taps.with_taps_moved, statement, sizes=sizes, layouts=self.layouts),
                )
                yield from self._multiplied_first(
                    statement,
                    [
                        x
                        for x in filter(taps.can_multiply_first, windows)
                        if least(useful * (1 + _TAP_PRODUCTS * sizes[x.summed] / terms))
                        < _WORTH_CHANGING * self._limit
                    ],
                )

    def _multiplied_first(self, statement: Statement, windows: list[Window]) -> Iterator[Rewrite]:
        sizes, layouts, last = self.sizes, self.layouts, None
        for rewrite in self._greedily(
            windows,
            lambda some: taps.multiplied_first(
                statement, some, sizes, layouts, self._room, self._most_pieces // 2, self._declare
            ),
        ):
            yield (last := rewrite)
        if last and last.cycles < _WORTH_CUTTING * self._limit:
            borders = [borders_of(x, sizes, layouts) for x in last.statements]
            yield self._priced(self._cut(last.statements, borders))

    def _greedily(
        self, windows: list[Window], rewrite: Callable[[list[Window]], list[Statement]]
    ) -> Iterator[Rewrite]:
        """Yields the best rewrite for one window, then for that and one more, and so on."""
        taken: list[Window] = []
        limit = _WORTH_CUTTING * self._limit
        while left := [x for x in windows if x not in taken]:
            priced = {x: self._priced(rewrite(sorted([*taken, x])), limit) for x in left}
            taken.append(min(left, key=lambda window: priced[window].cycles))
            if (limit := priced[taken[-1]].cycles) == inf:
                return
            yield priced[taken[-1]]

    def _cut(self, statements: list[Statement], borders: list[list[Border]]) -> list[Statement]:
        """Cuts each at its own borders. Returns nothing if that makes too many pieces, or none."""
        pieces = sum(prod(len(x.pieces) for x in each) for each in borders)
        if not any(borders) or pieces > self._most_pieces:
            return []
        return [
            piece
            for statement, each in zip(statements, borders, strict=True)
            for piece in cut_at(statement, each, self.sizes, self.layouts)
        ]

    def _cut_along_the_sum(self, statement: Statement) -> list[Statement]:
        borders = borders_of(statement, self.sizes, self.layouts, cuts_sums=True)
        pieces, output = prod(len(x.pieces) for x in borders), statement.output
        each = prod(self.sizes[x] for x in output.indices) * summed_in(output.dtype).itemsize
        room = self._room // self._target.traits.threads
        if not borders or pieces > self._most_pieces or pieces * each > room:
            return []
        return summed_in_pieces(statement, borders, self.sizes, self.layouts, self._declare)

    def _priced(self, statements: list[Statement], limit: float | None = None) -> Rewrite:
        if not statements or len(statements) > self._most_pieces:
            return Rewrite(inf, [])
        arguments = (self.sizes, self.layouts, self._target, limit or self._limit)
        return Rewrite(cycles_in_sequence(statements, *arguments), statements)

    def _declare(self, shape: Shape, dtype: DType) -> str:
        return self._tensors.declare("taps", Layout.contiguous(shape, dtype))
