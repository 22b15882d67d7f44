"""Chooses, by their cost on the CPU, among the ways to write a statement that has windows."""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import NamedTuple

from einsmith.ir import Fused, Statement
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.planning import taps
from einsmith.planning.borders import Border, borders_of, cut_at, summed_in_pieces, useful_share
from einsmith.planning.guards import guarded
from einsmith.planning.rewriting import Indices
from einsmith.planning.windows import Window, windows_of
from einsmith.runtime.programs import padding
from einsmith.runtime.programs.plans import Prepared
from einsmith.runtime.programs.prices import cycles_in_sequence, least_cycles

WORTH_CHANGING, _WORTH_CHANGING_AGAIN = 0.88, 0.93  # the model flatters small pieces
_WORTH_CHANGING_IF_LONG, _LONG_CYCLES = 0.95, 4_000_000  # a long call has large pieces
_WORTH_LOOKING = 0.8  # the least cycles that any form could take, over the plain one's
_ENOUGH_CHANNELS = 64
_WORTH_CUTTING = 1.25  # of the limit, for a form that may yet lose its padding
# Each piece must be planned, so a short run may have only a few.
_FREE_PIECES, _CYCLES_FOR_A_PIECE, _MOST_PIECES = 28, 50_000, 512
_MOST_UNJOINED_PIECES = 16


class Form(NamedTuple):
    cycles: float
    statements: list[Statement]


def in_best_forms(prepared: Prepared, threads: int, joins: bool) -> Prepared:
    forms = Forms(prepared, threads, joins)
    statements: list[Statement | Fused] = []
    for statement in prepared.statements:
        if isinstance(statement, Statement) and windows_of(statement):
            best = forms.best(statement)
            statements += best if best == [statement] else guarded((statement,), best)
        else:
            statements.append(statement)
    used = {x.tensor for statement in statements for x in statement.outputs}
    layouts = {x: y for x, y in forms.layouts.items() if x in used or x in prepared.layouts}
    return Prepared(prepared.workload, statements, layouts, forms.sizes)


class Forms:
    """Adds to its own `sizes` and `layouts` what the forms need."""

    def __init__(self, prepared: Prepared, threads: int, joins: bool) -> None:
        self.sizes, self.layouts = Indices(prepared.sizes), dict(prepared.layouts)
        self._threads, self._joins = threads, joins
        self._most_pieces, self._limit = 1, inf

    def best(self, statement: Statement) -> list[Statement]:
        self._limit = inf
        plain = self._priced([statement])
        borders = borders_of(statement, self.sizes, self.layouts)
        useful = useful_share(borders, self.sizes)
        least = least_cycles(statement, useful, self.sizes, self.layouts, self._threads)
        if least > _WORTH_LOOKING * plain.cycles:
            return plain.statements
        worth = _WORTH_CHANGING_IF_LONG if plain.cycles > _LONG_CYCLES else WORTH_CHANGING
        best, self._limit = plain, worth * plain.cycles
        for form in self.others(statement, borders, plain.cycles - least):
            if form.cycles < self._limit:
                best, self._limit = form, _WORTH_CHANGING_AGAIN * form.cycles
            if least > self._limit:
                break
        return best.statements

    def others(
        self, statement: Statement, borders: list[Border], most_gain: float
    ) -> Iterator[Form]:
        most = _MOST_PIECES if self._joins else _MOST_UNJOINED_PIECES
        self._most_pieces = int(min(most, _FREE_PIECES + most_gain / _CYCLES_FOR_A_PIECE))
        is_padded = useful_share(borders, self.sizes) < WORTH_CHANGING
        for count in range(1, len(borders) + 1):
            yield self._priced(self._cut([statement], [borders[:count]]))
        yield self._priced(self._cut_along_the_sum(statement))
        for at in range(len(statement.factors)):
            windows = [x for x in taps.own_windows(statement) if x.factor == at]
            is_thin = taps.channels(statement, at, self.sizes) < _ENOUGH_CHANNELS
            if windows and (is_thin or is_padded):
                yield from self._widened(statement, windows)

    def _widened(self, statement: Statement, windows: list[Window]) -> Iterator[Form]:
        sizes, layouts, room = self.sizes, self.layouts, self._threads * padding.BYTES_PER_THREAD
        yield from self._greedily(
            [x for x in windows if taps.can_move(statement, x, sizes, layouts)],
            lambda some: taps.with_taps_moved(statement, some, sizes, layouts),
        )
        last = None
        for form in self._greedily(
            list(filter(taps.can_multiply_first, windows)),
            lambda some: taps.multiplied_first(
                statement, some, sizes, layouts, room, self._most_pieces // 2, self._declare
            ),
        ):
            yield (last := form)
        if last and last.cycles < _WORTH_CUTTING * self._limit:
            borders = [borders_of(x, sizes, layouts) for x in last.statements]
            yield self._priced(self._cut(last.statements, borders))

    def _greedily(
        self, windows: list[Window], rewrite: Callable[[list[Window]], list[Statement]]
    ) -> Iterator[Form]:
        """The best form for one window, then for that and one more, and so on."""
        taken: list[Window] = []
        limit = _WORTH_CUTTING * self._limit
        while left := [x for x in windows if x not in taken]:
            forms = {x: self._priced(rewrite(sorted([*taken, x])), limit) for x in left}
            taken.append(min(left, key=lambda window: forms[window].cycles))
            if (limit := forms[taken[-1]].cycles) == inf:
                return
            yield forms[taken[-1]]

    def _cut(self, statements: list[Statement], borders: list[list[Border]]) -> list[Statement]:
        """Each at its own borders. Empty if that makes too many pieces, or none."""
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
        if not borders or pieces > self._most_pieces or pieces * each > padding.BYTES_PER_THREAD:
            return []
        return summed_in_pieces(statement, borders, self.sizes, self.layouts, self._declare)

    def _priced(self, statements: list[Statement], limit: float | None = None) -> Form:
        if not statements or len(statements) > self._most_pieces:
            return Form(inf, [])
        arguments = (self.sizes, self.layouts, self._threads, self._joins, limit or self._limit)
        return Form(cycles_in_sequence(statements, *arguments), statements)

    def _declare(self, shape: Shape, dtype: DType) -> str:
        self.layouts[name := f"taps'chunk{len(self.layouts)}"] = Layout.contiguous(shape, dtype)
        return name
