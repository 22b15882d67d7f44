"""Blocks a nest of products for the caches, and packs their operands, as a GEMM kernel would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Affine, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size
from einsmith.planning.independence import independent_runs
from einsmith.planning.rewriting import map_accesses
from einsmith.planning.view import index_strides
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import Dimension, NestTiling, with_dimensions
from einsmith.targets.cpu.nest.traffic import FOLLOWED_RUNS
from einsmith.targets.cpu.nest.values import Values

_KC_SHARE = 16  # A row of a block of A takes one part in so many of L1.
_MR, _ROW_UNIT = 6, 24  # This is the usual height of a microkernel, and a multiple of most.
_MOST_ROWS = 960  # So many make the packing of B negligible.
_LEAST_ROWS = 48
_LONG_RUN = 12  # It counts vectors.
_LONG_K, _SHORT_K = 8, 32
_NEAR_BYTES = 512  # The prefetcher follows a B whose steps of K are no further apart.
_TILES_PER_THREAD = 4
_UNEVEN = 1.05  # Blocks that are so much over the mean would keep a thread waiting.
_UNCUT = 1.5  # An index of up to so many times the wanted block stays whole.


def are_products(statements: Sequence[Statement], sizes: dict[str, int]) -> bool:
    """Whether they all multiply the same two tensors into disjoint pieces of a third."""
    accesses = [(x.output, *x.factors) for x in statements]
    return (
        len({tuple(x.tensor for x in each) for each in accesses}) == 1
        and all(x.output.indices for x in statements)
        and len(accesses[0]) == len({x.tensor for x in accesses[0]}) == 3
        and all(len(x.terms) == 1 and not x.is_general and not x.output.bounded for x in statements)
        and not any(x.tensor == y.output.tensor for y in statements for x in y.reads)
        and not any(isinstance(x, Size) for x in sizes.values())
        and not any(isinstance(x.offset, Size) for y in accesses for z in y for x in z.subscripts)
        and len(list(independent_runs(statements, sizes))) == 1
    )


def blocked_products(
    statements: Sequence[Statement], values: Values, machine: Machine, lanes: int, threads: int
) -> Iterator[NestTiling]:
    """Yields tilings that differ in the vector index, and in which tensors are packed."""
    first = statements[0]
    for side in range(2):
        a, b = first.factors[1 - side], first.factors[side]
        blocker = _Blocker(statements, a, b, values, machine, lanes, threads)
        for vector in blocker.vectors():
            for packs in product(*blocker.options(vector)):
                if tiling := blocker.tiling(vector, *packs):
                    yield tiling


class _Blocker:
    """Vectors of B meet single elements of A. Indices are grouped as batch, M, N and K."""

    def __init__(
        self,
        statements: Sequence[Statement],
        a: Access,
        b: Access,
        values: Values,
        machine: Machine,
        lanes: int,
        threads: int,
    ) -> None:
        self._statements, self._values, self._machine = statements, values, machine
        self._a, self._b, self._c = a, b, statements[0].output
        self._sizes, self._lanes, self._threads = values.sizes, lanes, threads
        self._sum_type = summed_in(self._c.dtype)
        self._steps = {
            x.tensor: index_strides(x, values.layouts[x.tensor].strides) for x in (a, b, self._c)
        }
        # Only an index that every statement has, and that is alone on its axes, can be cut.
        every = [x for y in statements for x in (*y.factors, y.output)]
        mixed = {x for y in every for z in y.subscripts if not z.index for x, _ in z.terms}
        spaces = [set(x.terms[0].indices) for x in statements]
        self._plain = set.intersection(*spaces) - mixed
        kept = self._fastest_first(self._c, self._c.indices)
        self._batch = [x for x in kept if x in a.indices and x in b.indices]
        self._m = [x for x in kept if x not in b.indices]
        self._n = [x for x in kept if x in b.indices and x not in a.indices]
        self._k = self._k_order(a, self._c)
        # Such a product spends its time on writing, so its loops follow the result's layout.
        self._is_short = self._points(self._k) <= _SHORT_K and len(statements) == 1
        # Transposing the result costs more than a long run of it can waste in its last vector.
        is_long = self._is_adjacent(self._c, kept[0]) and self._sizes[kept[0]] >= _LONG_RUN * lanes
        self._c_run = (
            kept[0] if is_long and kept[0] in self._plain.difference(self._batch) else None
        )

    def _fastest_first(self, access: Access, indices: Sequence[str]) -> list[str]:
        return sorted(indices, key=lambda x: abs(self._steps[access.tensor].get(x, 0)))

    def _points(self, indices: Sequence[str]) -> int:
        return prod(self._sizes[x] for x in indices)

    def _is_adjacent(self, access: Access, index: str) -> bool:
        return self._steps[access.tensor].get(index) == access.dtype.itemsize

    def vectors(self) -> list[str]:
        """Returns the result's fastest index of N, B's own, and the one that fills most lanes."""
        long = [x for x in self._n if x in self._plain and 2 * self._sizes[x] > self._lanes]
        is_pair = all(
            set(x.terms[0].indices) - set(x.kept) <= set(y.indices)
            for x in self._statements
            for y in x.factors
        )
        if not (long and self._k and is_pair) or self._points(self._m) == 1:
            return []
        if self._c_run:
            return [x for x in long if x == self._c_run]
        fullest = max(long, key=lambda x: self._sizes[x] / round_up(self._sizes[x], self._lanes))
        return list(dict.fromkeys([long[0], self._fastest_first(self._b, long)[0], fullest]))

    def options(self, vector: str) -> list[list[bool]]:
        """Returns whether to pack A, B and C, with both answers where either may be faster."""
        a, b, c = self._a, self._b, self._c
        bounded = {x.tensor for y in self._statements for x in y.factors if x.bounded}
        is_along_k = self._is_adjacent(a, self._k[0]) and self._sizes[self._k[0]] >= self._lanes
        is_b_usable = self._is_adjacent(b, vector) and b.tensor not in bounded
        is_near = abs(self._steps[b.tensor].get(self._k[0], 0)) <= _NEAR_BYTES
        is_b_usable &= is_near or self._points(self._k) <= FOLLOWED_RUNS
        return [
            [True] if a.tensor in bounded else [False] if is_along_k else [False, True],
            [False, True] if is_b_usable else [True],
            [not self._is_adjacent(c, vector) and self._writes_all()],
        ]

    def _writes_all(self) -> bool:
        statements, layout = self._statements, self._values.layouts[self._c.tensor]
        is_alike = len({x.accumulates for x in statements}) == 1
        points = sum(self._points(x.output.indices) for x in statements)
        return is_alike and points == prod(layout.shape)

    def tiling(self, vector: str, packs_a: bool, packs_b: bool, packs_c: bool) -> NestTiling | None:
        a, b, c, values = self._a, self._b, self._c, self._values
        statements, layouts = list(self._statements), dict(values.layouts)
        copies: dict[str, Statement] = {}
        inner = {a: self._fastest_first(a, a.indices)[0], b: vector, c: vector}
        for access in (x for x, packs in ((a, packs_a), (b, packs_b), (c, packs_c)) if packs):
            statements, copy = self._packed(statements, access, inner[access], layouts)
            copies[access.tensor] = copy
        names = frozenset(f"{name}'packed" for name in copies)

        def copying(access: Access) -> list[Stage]:
            copy = copies.get(access.tensor)
            if copy is None:
                return []
            axes = values.layouts[access.tensor].fastest_first[::-1]
            kept = tuple(x for axis in axes if (x := copy.output.subscripts[axis].index))
            return [Stage((values.write(copy),), kept)]

        stages = [*copying(b), *copying(a)]
        stages += [self._stage(statement, vector) for statement in statements]
        whole = NestTiling(
            (*stages, *copying(c)), self._sizes, layouts, names, self._lanes, packed=names
        )
        is_resumable = len(statements) == 1 and (packs_c or self._is_adjacent(c, vector))
        is_resumable &= packs_c or c.dtype == self._sum_type
        for may_cut_k in dict.fromkeys([is_resumable, False]):
            dimensions = self._dimensions(vector, packs_a, packs_c, may_cut_k)
            if tiling := with_dimensions(whole, dimensions):
                return tiling
        return None

    def _stage(self, statement: Statement, vector: str) -> Stage:
        """A few rows of A stay in L1 while the block of B goes past them."""
        b = next(x for x in statement.factors if vector in x.indices)
        steps = index_strides(statement.output, self._values.layouts[self._c.tensor].strides)
        kept = sorted(statement.output.indices, key=lambda x: (x == vector, -abs(steps[x])))
        if not self._is_short:
            kept.sort(key=lambda x: (x not in self._batch, x in b.indices))
        a = next(x for x in statement.factors if x is not b)
        summed = self._k_order(a, statement.output)[::-1]
        return Stage((self._values.write(statement),), (*kept,), vector=vector, summed=(*summed,))

    def _k_order(self, a: Access, c: Access) -> list[str]:
        """The innermost comes first. It is long, since a compiler would unroll it and spill."""
        steps = index_strides(a, self._values.layouts[self._a.tensor].strides)
        summed = [x for x in a.indices if x not in c.indices]
        return sorted(summed, key=lambda x: (self._sizes[x] < _LONG_K, abs(steps[x])))

    def _packed(
        self, statements: list[Statement], access: Access, inner: str, layouts: dict[str, Layout]
    ) -> tuple[list[Statement], Statement]:
        """Returns the statements with a thread's own copy in place of a tensor, and the copying.

        The copy has zeros wherever they read beyond the tensor, so they test no bounds.
        """
        tensor, sizes, sum_type = access.tensor, self._sizes, self._sum_type
        uses = [x for y in statements for x in (*y.factors, y.output) if x.tensor == tensor]
        name, layout = f"{tensor}'packed", layouts[tensor]
        lows, shape, subscripts = [], [], []
        for axis, own in enumerate(access.subscripts):
            ranges = [x.subscripts[axis].range(sizes) for x in uses]
            lows.append(min(low for low, _ in ranges))
            shape.append(max(high for _, high in ranges) + 1 - lows[-1])
            is_kept = own.index in self._plain and own not in subscripts
            subscripts.append(own if is_kept else sizes.sized(f"{tensor}'{axis}", shape[-1]))

        def rank(axis: int) -> int:
            own = access.subscripts[axis]
            order = [inner, *self._k]
            return min([len(order), *(order.index(x) for x, _ in own.terms if x in order)])

        nesting = sorted(layout.fastest_first, key=rank)
        layouts[name] = Layout.nested(tuple(shape), sum_type, nesting)
        copy = Access(name, tuple(subscripts), sum_type)
        places = tuple(Affine(x.terms, low) for x, low in zip(subscripts, lows, strict=True))
        bounded = frozenset().union(*(x.bounded for x in uses))
        original = Access(tensor, places, access.dtype, bounded=bounded)

        def moved(own: Access) -> Access:
            if own.tensor != tensor:
                return own
            pairs = zip(own.subscripts, lows, strict=True)
            shifted = tuple(Affine(x.terms, x.offset - low) for x, low in pairs)
            return Access(name, shifted, sum_type, own.conjugate)

        packed = [map_accesses(statement, moved) for statement in statements]
        if access is not self._c:
            return packed, Statement(copy, (), original)
        unpacking = Statement(original, (), copy, accumulates=statements[0].accumulates)
        return [replace(x, accumulates=False) for x in packed], unpacking

    def _dimensions(
        self, vector: str, packs_a: bool, packs_c: bool, may_cut_k: bool
    ) -> list[Dimension]:
        """The block of B takes half of L2, and A's and C's at most a quarter each."""
        machine, itemsize = self._machine, self._sum_type.itemsize
        room, pieces = machine.l2_bytes // itemsize, len(self._statements)
        k = self._blocks(self._k, machine.l1_bytes // _KC_SHARE // itemsize, {})
        k = k if may_cut_k else {x: self._sizes[x] for x in k}
        depth, is_k_cut = prod(k.values()), prod(k.values()) < self._points(self._k)
        # The copies of A and C go along their own fastest indices, which need a line of each.
        fastest = [self._fastest_first(x, x.indices)[0] for x in (self._c, self._a, self._b)]
        least = dict.fromkeys(fastest, 2 * LINE_BYTES // itemsize)
        columns = sorted(self._n, key=lambda x: (x != vector, x not in fastest))
        rows = sorted(self._m, key=lambda x: (x not in fastest, -self._sizes[x]))
        units = {vector: machine.isa.accumulators // _MR * self._lanes} | dict.fromkeys(
            rows[:1], _ROW_UNIT
        )
        wide = room // 2 // depth
        if packs_c:
            fewest = max(_LEAST_ROWS, self._points([x for x in rows if x not in self._plain]))
            wide = min(wide, max(room // 4 // pieces // fewest, 2 * self._lanes))
        wanted_tiles = _TILES_PER_THREAD * self._threads if self._threads > 1 else 1
        batch = self._blocks(self._batch, 1, {}, least)
        tall, best = _MOST_ROWS, None
        while True:
            n = self._blocks(columns, wide, units, least)
            most = room // 4 // (pieces * prod(n.values())) if packs_c else tall
            most = min(most, room // 4 // depth) if packs_a else most
            m = self._blocks(rows, max(min(tall, most), _ROW_UNIT), units, least)
            cuts = batch | dict(reversed(n.items())) | dict(reversed(m.items()))
            tiles = prod(ceil_div(self._sizes[x], block) for x, block in cuts.items())
            if not best or tiles > best[0]:
                best = tiles, cuts
            is_even = tiles % self._threads == 0 and (is_k_cut or tiles >= wanted_tiles // 2)
            if tiles >= wanted_tiles or is_even or (tall <= _LEAST_ROWS and wide <= self._lanes):
                break
            if tall > _LEAST_ROWS and (not is_k_cut or tall > 2 * wide):
                tall //= 2
            else:
                wide, tall = wide // 2, tall // (1 + (wide <= self._lanes))
        dimensions = [Dimension(x, self._sizes[x], block) for x, block in best[1].items()]
        if self._is_short:
            dimensions.sort(key=lambda x: -abs(self._steps[self._c.tensor][x.name]))
        dimensions += [Dimension(x, self._sizes[x], k[x], True) for x in reversed(k)]
        return [x for x in dimensions if x.block < x.extent]

    def _blocks(
        self,
        indices: Sequence[str],
        points: float,
        units: dict[str, int],
        least: dict[str, int] | None = None,
    ) -> dict[str, int]:
        """Shares about so many points among the indices, of which the first are served first."""
        sizes = self._sizes
        blocks = {
            x: min(sizes[x], (least or {}).get(x, 1)) if x in self._plain else sizes[x]
            for x in indices
        }
        for index in (x for x in indices if x in self._plain):
            wanted = max(blocks[index], points * blocks[index] / prod(blocks.values()))
            unit = units.get(index, 1) if wanted >= units.get(index, 1) / 2 else 1
            unit = max(unit, self._lanes) if index in units and index in self._n else unit
            count = 1 if sizes[index] <= _UNCUT * wanted else ceil_div(sizes[index], int(wanted))
            even = ceil_div(sizes[index], count)
            if unit == _ROW_UNIT and index in self._m and round_up(even, unit) > _UNEVEN * even:
                unit = _MR
            blocks[index] = min(sizes[index], round_up(even, unit))
        return blocks
