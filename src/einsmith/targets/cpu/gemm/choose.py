"""Lists the GEMM kernel's candidate schedules, and estimates their cost."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import DType, name_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.gemm import sharing
from einsmith.targets.cpu.gemm.batches import interleaved_entries
from einsmith.targets.cpu.gemm.blocks import (
    MOST_L2_SHARE,
    GemmRoles,
    choose_blocks,
    least_parts,
    run_in_place,
    wants_non_temporal_stores,
    with_nearby_batches,
)
from einsmith.targets.cpu.geometry import TENSORS, WAY_BYTES, Blocks, Geometry, product_of
from einsmith.targets.cpu.lanes import (
    VectorLayout,
    lay_out_vectors,
    load_cycles,
    narrow_load_cycles,
    staged_store_cycles,
    store_cycles,
    vector_layouts,
    with_stalls,
)
from einsmith.targets.cpu.machine import LINE_BYTES
from einsmith.targets.cpu.microkernels import MOST_SHORT_STEPS, Microkernel, best_tile
from einsmith.targets.cpu.schedule import CpuEstimate, CpuSchedule, OperandAccess, make_estimate
from einsmith.targets.cpu.source import sum_type_for

# A lower bound takes these cycles to move a vector that lies in its tensor's order, or across it.
_LEAST_CYCLES, _LEAST_CROSSING_LOAD_CYCLES, _LEAST_CROSSING_STORE_CYCLES = 2, 3, 6
_AMPLE_SIDE = 24  # So many rows or vectors make only whole tiles.
_AMPLE_ROWS = 96  # So many rows do for every microkernel.
_MANY_ROW_BLOCKS = 4  # With this many, a shorter last block hardly counts.
_PACKED_STEPS = 8  # Packing starts again after this many steps of K.
_PACKED_A_SKEW = 8  # A packed row has about this many spare vectors.
_FOLDED_STEPS = 20  # A panel of narrow values has so many more while it is made.
_UNROLLED_ROWS = 12  # A block with this many rows has tiles that are tall enough to be unrolled.
_ROWS_SHARING_A_LINE, _TYPICAL_MR = 4, 6
_COLUMNS_FOLLOW_B = 4  # The columns follow B unless C weighs this many times more.
_WORTH_STAGING_CYCLES = 4
_MOST_STAGED_BYTES = 2 << 20
_CHUNKS_IN_L2 = 8
_STREAMED_RUN_BYTES = 4000  # This is about a page.
_LONG_PACKING = 0.3  # Packing is long if it takes this share of the microkernels' time.
_GROUP_NAMES = ("batch", "rows", "columns", "k")


def gemm_candidates(g: Geometry) -> Iterator[tuple[float, Callable[[int], "GemmCandidate"]]]:
    """Yields a lower bound on each candidate's cycles, and a function that builds it.

    Either operand may supply the vectors, which follow its own order or the result's.
    """
    if not g.m_axes or not g.n_axes:
        return
    memory = g.least_memory_cycles()
    entries = interleaved_entries(g)
    for a, b, rows, columns in ((A, B, g.m_axes, g.n_axes), (B, A, g.n_axes, g.m_axes)):
        m, n, k = g.count(rows), g.count(columns), g.count(g.k_axes)
        if n * 2 < min(g.lanes, m):
            continue
        vectors = g.batches * ceil_div(n, g.lanes)
        by_axis = {g.fastest[t]: t for t in (b, C) if g.fastest[t] in columns}
        for microkernel in _microkernels_for(g, a, b):
            _, step, _ = _best_tile(
                g, microkernel, m if m < _AMPLE_SIDE else _AMPLE_ROWS, _AMPLE_SIDE
            )
            steps = microkernel.steps(k) * g.parts
            arithmetic = vectors * m * steps * step
            for axis, lead in by_axis.items() or [(-1, C)]:
                loading = _LEAST_CYCLES if axis == g.fastest[b] else _LEAST_CROSSING_LOAD_CYCLES
                loading *= not g.view.constants[b]
                storing = _LEAST_CYCLES if axis == g.fastest[C] else _LEAST_CROSSING_STORE_CYCLES
                roles = GemmRoles(a, b, rows, g.ordered_by(lead, columns), microkernel)
                moving = with_stalls(g, vectors * (steps * loading + m * storing), arithmetic)
                at_best = make_estimate(g.costs, arithmetic, moving, memory)
                yield at_best.cycles, partial(_better_batched, g, roles, lead, entries)


def _microkernels_for(g: Geometry, a: int, b: int) -> tuple[Microkernel, ...]:
    if g.view.semiring:
        return (g.microkernel,)
    dtypes = g.view.dtypes
    return *_taking(g.machine.microkernels, dtypes[a], dtypes[b], dtypes[C]), g.microkernel


@lru_cache(maxsize=256)
def _taking(known: tuple[Microkernel, ...], a: DType, b: DType, c: DType) -> list[Microkernel]:
    """Returns the fastest microkernel with each kind of tile that takes these types."""
    names = name_of(a), name_of(b), name_of(c if c.kind == "b" else sum_type_for(c))
    return list({x.tile: x for x in reversed(known) if x.takes(*names)}.values())


def _best_tile(
    g: Geometry, microkernel: Microkernel, rows: int, vectors: int, whole_lines: bool = False
) -> tuple[tuple[int, int], float, float]:
    rows_per_load = g.lanes if microkernel.takes_whole_vectors else 1
    together = LINE_BYTES // g.machine.isa.vector_bytes if whole_lines else 1
    return best_tile(microkernel, g.costs.core, rows, vectors, rows_per_load, together)


def _better_batched(
    g: Geometry, roles: GemmRoles, lead: int, entries: Blocks, threads: int
) -> "GemmCandidate":
    """Interleaved matrices share a block, unless their smaller blocks then cost more."""
    together = GemmCandidate(g, roles, lead, entries, threads)
    if max(entries) == 1 or together.estimate.bound != "arithmetic":
        return together
    alone = GemmCandidate(g, roles, lead, [1] * len(entries), threads)
    return min(together, alone, key=lambda x: x.estimate.cycles)


class _ColumnOption(NamedTuple):
    """One way to lay the columns into vectors, with its cycles."""

    cycles: float
    arithmetic: float
    packing_b: float
    write_back: float
    tile: tuple[int, int]
    stages_c: bool
    lanes: VectorLayout


class GemmCandidate:
    def __init__(
        self, g: Geometry, roles: GemmRoles, lead: int, entries: Blocks, threads: int
    ) -> None:
        self._g, self._a, self._b = g, roles.a, roles.b
        a, b, self._microkernel = roles.a, roles.b, roles.microkernel
        self._keeps_b = sharing.is_kept(g, b)
        self._blocks = blocks = choose_blocks(g, roles, entries, threads)
        self._batch = g.ordered_by(_most_interleaved(g), g.batch_axes, g.heaviest)
        self._entries = product_of(blocks, g.batch_axes)
        follows_a = g.fastest[C] not in roles.rows and g.fastest[a] in roles.rows
        rows = g.ordered_by(a if follows_a or g.weights[a] > g.weights[C] else C, roles.rows)
        self._k_axes = (
            g.ordered_by(b, g.k_axes, a)
            if g.fastest[b] in g.k_axes
            else g.ordered_by(a, g.k_axes, b)
        )
        self._m, self._k = g.count(rows), g.count(g.k_axes)
        self._mc, self._kc = product_of(blocks, rows), product_of(blocks, g.k_axes)
        whole_blocks, rest = divmod(self._k, self._kc)
        self._block_steps = self._microkernel.steps(self._kc)
        self._steps = whole_blocks * self._block_steps + self._microkernel.steps(rest)
        self._counts = (
            g.block_count(rows, blocks),
            g.block_count(roles.columns, blocks),
            g.block_count(g.k_axes, blocks),
        )
        rank, adjacent = g.adjacent(a, rows, blocks)
        self._rows = lay_out_vectors(g, rows, blocks, rank if adjacent >= g.lanes else len(rows))
        self._non_temporal = wants_non_temporal_stores(g, roles.columns[0], blocks)
        then = b if g.weights[b] * _COLUMNS_FOLLOW_B > g.weights[C] else C
        self._columns = min(
            map(self._option_for, vector_layouts(g, roles.columns, lead, then, blocks))
        )

        packing = self._load_cycles(a, self._rows) + g.costs.gemm.packing_a_cycles / roles.density
        self._packing_a = g.batches * self._k * self._rows.total_vectors * packing
        self._reading_a = g.batches * self._k * self._m * self._cycles_in_place()
        may_stay = g.native[a] and self._microkernel.is_widening
        self._packs_a = not may_stay or self._packing_a < self._reading_a
        one_vector_bytes = self._entries * g.machine.isa.vector_bytes
        self._row_bytes = self._columns.lanes.vectors * one_vector_bytes
        room = max(self._block_steps, self._kc // roles.density) + _PACKED_A_SKEW
        room += self._kc * (g.view.semiring == "log")  # Its panels keep their values too.
        room += min(self._kc, _FOLDED_STEPS) * (roles.density > 1)
        self._packed_a_bytes = self._packs_a * self._rows.vectors * room * one_vector_bytes
        self._packed_b_bytes = self._row_bytes * room * g.parts
        self._least_parts = least_parts(
            g, roles.rows, self._counts, self._mc, self._row_bytes, self._packed_a_bytes
        )
        self.estimate, self._cycles_per_part = self._estimate()

    def _load_cycles(self, tensor: int, lanes: VectorLayout) -> float:
        """Returns the cycles to pack one step of one vector. Batch entries are further vectors."""
        if self._entries > 1:
            lanes = lanes._replace(order=lanes.order + self._batch)
        if self._microkernel.per_lane == 1:
            each = load_cycles(self._g, tensor, lanes, self._k_axes, self._blocks)
            return each + (self._g.view.semiring == "log") * self._g.costs.functions.exp_cycles
        each = narrow_load_cycles(self._g, tensor, lanes, self._k_axes, self._blocks)
        rearranging = self._microkernel.layout == "transposed" and tensor == self._a
        costs = self._g.costs.gemm
        each_step = costs.arranging_cycles + rearranging * costs.transposing_cycles
        return each + each_step * self._steps / self._k

    def _store_cycles(self, lanes: VectorLayout) -> tuple[float, bool]:
        """Returns the cycles to store one vector, and whether the block is staged for that."""
        g, blocks = self._g, self._blocks
        direct = store_cycles(g, lanes, self._rows.order, blocks, has_chains=False)
        if direct > g.lanes:  # Each lane may then wait for a cache line of its own.
            missing = min(1, g.spacing[C][lanes.order[0]] / LINE_BYTES) ** 2
            direct += g.costs.gemm.missed_lane_cycles * g.lanes * missing
        staged_bytes = self._entries * self._mc * lanes.vectors * g.machine.isa.vector_bytes
        if (
            direct < _WORTH_STAGING_CYCLES
            or not g.native[C]
            or staged_bytes > min(g.machine.l2_bytes, _MOST_STAGED_BYTES)
        ):
            return direct, False
        return min((direct, False), (staged_store_cycles(g, lanes, blocks), True))

    def _option_for(self, lanes: VectorLayout) -> _ColumnOption:
        g, costs = self._g, self._g.costs.gemm
        row_blocks, _, k_blocks = self._counts
        mc = ceil_div(self._m, row_blocks) if row_blocks < _MANY_ROW_BLOCKS else self._mc
        microkernel = self._microkernel
        tile, step_cycles, tiles = _best_tile(g, microkernel, mc, lanes.vectors, self._non_temporal)
        vectors = g.batches * self._m * lanes.total_vectors
        arithmetic = vectors * self._steps * g.parts * step_cycles
        load = self._load_cycles(self._b, lanes) + costs.packing_b_cycles / min(
            self._kc, _PACKED_STEPS
        )
        load += costs.packed_window_cycles * g.has_windows[self._b]
        packing = 0 if self._keeps_b else g.batches * lanes.total_vectors * self._k * g.parts * load
        store, stages_c = self._store_cycles(lanes)
        is_direct = store <= g.costs.store.masked_cycles and g.view.epilogue == TOTAL
        if self._k <= MOST_SHORT_STEPS and k_blocks == 1 and is_direct and not self._non_temporal:
            tiles *= costs.short_tile_share if microkernel.is_widening else 1
        between_blocks = k_blocks * costs.tile_cycles * tiles + costs.resuming_cycles * (
            k_blocks - 1
        )
        if microkernel.takes_whole_vectors:  # Its sums go by way of memory.
            between_blocks += k_blocks * costs.resuming_cycles
        write_back = vectors * (store + between_blocks)
        cycles = arithmetic + packing + write_back
        return _ColumnOption(cycles, arithmetic, packing, write_back, tile, stages_c, lanes)

    def _cycles_in_place(self) -> float:
        """Returns the cycles, for each element of A, that it costs to leave A unpacked."""
        g, a, blocks, costs = self._g, self._a, self._blocks, self._g.costs.gemm
        rows, k_axes = (
            [at for at in x if blocks[at] > 1] for x in (self._rows.order, self._k_axes)
        )
        along_k = g.adjacent(a, g.ordered_by(a, k_axes, self._b), blocks)[1]
        along_rows = min(g.adjacent(a, rows, blocks)[1], _ROWS_SHARING_A_LINE)
        per_line = min(LINE_BYTES // g.itemsize[a], max(along_k, along_rows))
        panels = self._columns.lanes.total_vectors / self._columns.tile[1]
        is_refetched = g.bytes[a] > g.machine.l2_bytes // 2
        if g.has_windows[a] and rows:
            # A tile's windows overlap, so it has far fewer lines than a packed copy would.
            height = min(self._columns.tile[0], blocks[rows[0]])
            tile = [1 if at in rows else size for at, size in enumerate(blocks)]
            tile[rows[0]] = height
            lines, sets = g.lines(a, tile)
            overflows = lines * LINE_BYTES > sets * g.machine.l1_bytes / 2
            fetched = (self._counts[1] - 1) * is_refetched * g.lines(a, blocks)[0] / self._mc
            fetched += overflows * panels * lines / height
            fetching = costs.refetched_line_cycles * fetched / self._kc
            return fetching + costs.window_step_cycles * panels
        fetching = costs.refetched_line_cycles / per_line * (self._counts[1] - 1) * is_refetched
        fetching += costs.listed_step_cycles * panels * (self._mc >= _UNROLLED_ROWS)

        # Strides with many factors of two crowd a tile's lines into few cache sets.
        if along_k * g.itemsize[a] >= LINE_BYTES or not k_axes:
            is_crowded = bool(rows) and g.spacing[a][rows[0]] % (WAY_BYTES // 2) == 0
            # Where K follows B, a line is left after each element, and gone by the next.
            is_lost = is_crowded and k_axes and k_axes[0] != g.fastest[a]
            each = costs.evicted_cycles if is_lost else costs.crowded_cycles * is_crowded
            return fetching + panels * each
        stride = g.spacing[a][k_axes[0]] or LINE_BYTES
        lines_kept = g.machine.l1_bytes / 2 / min(WAY_BYTES, max(LINE_BYTES, stride & -stride))
        sharing = min(per_line, _ROWS_SHARING_A_LINE)
        overflows = self._kc * _TYPICAL_MR / sharing > lines_kept
        return fetching + overflows * panels * costs.evicted_cycles / sharing

    def _estimate(self) -> tuple[CpuEstimate, tuple[float, float]]:
        """Returns the estimate, and what each further range of rows or of columns would add."""
        g, a, b, columns = self._g, self._a, self._b, self._columns
        row_blocks, column_blocks, k_blocks = self._counts
        costs, exposed = g.costs.gemm, g.costs.core.exposed_share
        row_parts, column_parts = self._least_parts
        stages = g.block_count(g.batch_axes, self._blocks) * k_blocks * column_blocks
        reach = with_nearby_batches(g, self._blocks)
        runs = [g.run_bytes(tensor, reach) for tensor in TENSORS]
        runs[b] = g.bytes[b] if self._keeps_b else runs[b]
        first = [g.pass_cycles(tensor, runs[tensor], g.first_level) for tensor in TENSORS]
        first[C] *= costs.non_temporal_factor if self._non_temporal else costs.write_factor
        a_again, b_again = (g.pass_cycles(t, runs[t], g.own_level[t]) for t in (a, b))

        b_passes = row_parts if stages > 1 else 1  # A thread keeps the last block that it packed.
        moving = (
            columns.packing_b * b_passes
            + (self._packing_a * column_parts if self._packs_a else self._reading_a)
            + columns.write_back
            + costs.block_cycles * stages * (row_blocks + row_parts)
            + costs.batch_entry_cycles * stages * row_blocks * (self._entries - 1)
        )
        estimate = make_estimate(
            g.costs,
            arithmetic=columns.arithmetic,
            rearranging=with_stalls(g, moving, columns.arithmetic)
            + costs.short_run_cycles * self._short_runs(runs if reach is self._blocks else None),
            memory=sum(first) + b_again * (b_passes - 1) + a_again * (column_parts - 1),
            traffic_bytes=g.bytes[a] * column_parts + g.bytes[b] * b_passes + g.bytes[C],
        )
        return estimate, (
            (stages > 1) * (columns.packing_b + exposed * b_again),
            self._packs_a * self._packing_a + exposed * a_again,
        )

    def _short_runs(self, runs: list[int] | None) -> float:
        """Counts the runs shorter than a cache line, each of which brings a whole line to L1."""
        runs = runs or [self._g.run_bytes(tensor, self._blocks) for tensor in TENSORS]
        return sum(x / run for x, run in zip(self._g.bytes, runs, strict=True) if run < LINE_BYTES)

    def schedule(self, threads: int) -> CpuSchedule:
        g, columns = self._g, self._columns.lanes
        row_blocks, column_blocks, k_blocks = self._counts
        orders = (self._batch, self._rows.order, columns.order, self._k_axes)
        batch, rows, across, k = (list(g.blocked(ids, self._blocks)) for ids in orders)
        threads = tasks.threads_for(g.costs, self.estimate.cycles, threads)
        ways = [
            tasks.DivisibleGroup(g.block_count(g.batch_axes, self._blocks), batch),
            tasks.DivisibleGroup(row_blocks, rows, self._cycles_per_part[0], self._least_parts[0]),
            tasks.DivisibleGroup(
                column_blocks, across, self._cycles_per_part[1], self._least_parts[1]
            ),
            tasks.split_k(g, k_blocks, k, threads),
        ]
        b_blocks = ways[0].blocks * column_blocks * k_blocks
        if kept_bytes := self._keeps_b * sharing.store_bytes(b_blocks, self._packed_b_bytes):
            partition, shared_bytes = (
                tasks.partition(g.costs, ways, self.estimate.cycles, threads),
                0,
            )
        else:
            partition, shared_bytes = sharing.partition(
                g, ways, self.estimate.cycles, threads, b_blocks, self._packed_b_bytes
            )
        distances = [max([g.spacing[C][at] for at in ids], default=0) for ids in orders]
        if shared_bytes and sharing.l3s_for(g, threads) > 1:
            distances = sharing.TASK_ORDER
        run_ranks = (0, self._rows.run_rank, columns.run_rank, 0)
        strides = tasks.task_strides(partition.parts, distances)
        stages_c = self._columns.stages_c
        return CpuSchedule(
            "gemm",
            g.view,
            g.machine,
            swapped=self._a == B,
            groups=tuple(
                g.group(
                    name, orders[at], self._blocks, run_ranks[at], partition.parts[at], strides[at]
                )
                for at, name in enumerate(_GROUP_NAMES)
            ),
            vector_group=2,
            access=(
                OperandAccess.PACKED if self._packs_a else OperandAccess.IN_PLACE,
                OperandAccess.PACKED,
            ),
            prefetches=(self._prefetches(A), self._prefetches(B), self._prefetches(C)),
            threads=partition.threads,
            estimate=self.estimate,
            cycles=partition.cycles,
            is_even=partition.is_even,
            interleaves_prefetch=(
                self._interleaves_prefetch(self._a, self._packs_a * self._packing_a),
                self._interleaves_prefetch(self._b, self._columns.packing_b),
            ),
            tile=self._columns.tile,
            microkernel=None if self._microkernel.is_widening else self._microkernel,
            packing_share=self._packing_share(partition, bool(shared_bytes)),
            shared_bytes=shared_bytes,
            kept_bytes=kept_bytes,
            chunk_tiles=self._chunk_tiles(),
            stages_c=stages_c,
            prefetches_scratch=g.costs.memory.prefetches_from_l3
            and self._kept_bytes(partition.parts) > g.machine.l2_bytes // 2,
            non_temporal=self._non_temporal and partition.parts[-1] == 1 and not stages_c,
        )

    def _packing_share(self, partition: tasks.TaskPartition, is_shared: bool) -> float:
        """A thread packs B for each of its tasks, or just once if that has only one block."""
        (_, rows, columns, _), (least_rows, least_columns) = partition.parts, self._least_parts
        (each_row, each_column), packing_b = self._cycles_per_part, self._columns.packing_b
        once = packing_b * (least_rows if each_row else 1)
        once += self._packs_a * self._packing_a * least_columns
        again = each_row * (rows - least_rows) if each_row else packing_b * (partition.threads - 1)
        if is_shared:  # Each L3 packs the panels of its own tasks.
            l3s, panels = sharing.l3s_for(self._g, partition.threads), prod(partition.parts) // rows
            again = packing_b * (min(rows, ceil_div(l3s, panels)) - least_rows)
        again += each_column * (columns - least_columns)
        return (once + again) / (self.estimate.cycles + again)

    def _prefetches(self, tensor: int) -> bool:
        """Prefetching from a near L3 costs more than it saves, unless arithmetic hides it."""
        g = self._g
        if tensor == self._a and self._streams_a():
            return False
        is_near = not g.costs.memory.prefetches_from_l3 and g.first_level is not g.dram
        return g.is_beyond_l2(tensor) and (not is_near or self.estimate.bound == "arithmetic")

    def _streams_a(self) -> bool:
        """Says whether A is read once, in runs so long that the hardware prefetches them better."""
        run = min(self._kc, run_in_place(self._g, self._a, self._microkernel))
        is_once = not self._packs_a and self._columns.lanes.total_vectors <= self._columns.tile[1]
        return is_once and run * self._g.itemsize[self._a] >= _STREAMED_RUN_BYTES

    def _interleaves_prefetch(self, tensor: int, packing: float) -> bool:
        """Says whether packing takes so long that memory would idle unless it prefetched too."""
        is_far = self._g.own_level[tensor] is self._g.dram
        return is_far and packing > _LONG_PACKING * (
            self._columns.arithmetic + self._columns.write_back
        )

    def _kept_bytes(self, parts: list[int]) -> int:
        """Returns the bytes of the packed rows and the partial sums that a task comes back to."""
        rows, columns, k_axes = map(ceil_div, self._counts, parts[1:])
        sums = (k_axes > 1) * columns * self._mc * self._row_bytes
        return rows * ((columns > 1) * self._packed_a_bytes + sums)

    def _chunk_tiles(self) -> int:
        """A block of B that meets few rows, or outgrows L2, is multiplied a chunk at a time."""
        g, l2 = self._g, self._g.machine.l2_bytes
        one_vector_bytes = self._entries * self._block_steps * g.parts * g.machine.isa.vector_bytes
        if (
            self._counts[0] > 1
            and one_vector_bytes * self._columns.lanes.vectors <= l2 * MOST_L2_SHARE
        ):
            return self._columns.lanes.vectors
        return max(1, l2 // _CHUNKS_IN_L2 // (one_vector_bytes * self._columns.tile[1]))


def _most_interleaved(g: Geometry) -> int:
    """Returns the tensor whose order the batch follows, so that packing can transpose."""
    crossing = [tensor for tensor in (A, B) if g.fastest[tensor] in g.batch_axes]
    return max(crossing, key=g.weights.__getitem__, default=g.heaviest)
