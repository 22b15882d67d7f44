"""Candidate schedules for the packed kernel (kernels/packed.c), and their cost."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu import packed_blocks, tasks
from einsmith.targets.cpu.geometry import TENSORS, Blocks, Geometry, product_of
from einsmith.targets.cpu.lanes import (
    Lanes,
    lane_options,
    lay_lanes,
    load_cycles,
    staged_store_cycles,
    store_cycles,
    with_stalls,
)
from einsmith.targets.cpu.machine import DRAM, LINE_BYTES, InstructionSet
from einsmith.targets.cpu.members import interleaved_members
from einsmith.targets.cpu.packed_blocks import Roles, is_distant
from einsmith.targets.cpu.schedule import EXPOSED_SHARE, Access, Estimate, Schedule

_CYCLES_PER_TILE = 22
_CYCLES_PER_BLOCK = 70
_CYCLES_PER_MEMBER = 30
_CYCLES_PER_SCRAP = 2
_LONG_PACKING = 0.3  # beside the time in tiles
_GROUP_NAMES = ("batch", "rows", "columns", "depth")


def candidates(g: Geometry, threads: int) -> Iterator[tuple[float, Callable[[], "Candidate"]]]:
    """Each candidate's cycles at best, and how to work it out in full.

    Either operand may supply the vectors, which follow its own order or the result's.
    """
    if not g.m or not g.n:
        return
    memory = sum(g.bytes) / g.first_level.bytes_per_cycle
    members = interleaved_members(g)
    for a, b, rows, columns in ((A, B, g.m, g.n), (B, A, g.n, g.m)):
        m, n, k = g.count(rows), g.count(columns), g.count(g.k)
        if n * 2 < min(g.lanes, m):
            continue
        slots = g.batches * ceil_div(n, g.lanes)
        arithmetic = slots * m * k * g.parts * best_tile(g.machine.isa, min(m, 24), 24)[1]
        by_axis = {g.fastest[t]: t for t in (b, C) if g.fastest[t] in columns}
        for axis, lead in by_axis.items() or [(-1, C)]:
            packing = k * g.parts * (2 if axis == g.fastest[b] else 3)
            storing = m * (2 if axis == g.fastest[C] else 6)
            roles = Roles(a, b, rows, g.ordered_by(lead, columns))
            moving = with_stalls(slots * (packing + storing), arithmetic)
            at_best = Estimate(arithmetic, moving, memory, 0)
            yield at_best.cycles, partial(_better_batched, g, roles, lead, members, threads)


def _better_batched(
    g: Geometry, roles: Roles, lead: int, members: Blocks, threads: int
) -> "Candidate":
    """Interleaved matrices share a block, unless their smaller blocks then cost more."""
    together = Candidate(g, roles, lead, members, threads)
    if max(members) == 1 or together.estimate.bound != "arithmetic":
        return together
    alone = Candidate(g, roles, lead, [1] * len(members), threads)
    return min(together, alone, key=lambda x: x.estimate.cycles)


class _Columns(NamedTuple):
    """One way to lay the columns into vectors, with its cycles."""

    cycles: float
    arithmetic: float
    packing_b: float
    finishing: float
    tile: tuple[int, int]
    stages_c: bool
    lanes: Lanes


class Candidate:
    def __init__(self, g: Geometry, roles: Roles, lead: int, members: Blocks, threads: int) -> None:
        self._g, self._a, self._b = g, roles.a, roles.b
        a, b = roles.a, roles.b
        self._blocks = blocks = packed_blocks.choose_blocks(g, roles, members, threads)
        self._batch = g.ordered_by(_most_interleaved(g), g.batch, g.heaviest)
        self._members = product_of(blocks, g.batch)
        follows_a = g.fastest[C] not in roles.rows and g.fastest[a] in roles.rows
        rows = g.ordered_by(a if follows_a or g.weights[a] > g.weights[C] else C, roles.rows)
        self._depth = g.ordered_by(b, g.k, a) if g.fastest[b] in g.k else g.ordered_by(a, g.k, b)
        self._m, self._k = g.count(rows), g.count(g.k)
        self._mc, self._kc = product_of(blocks, rows), product_of(blocks, g.k)
        self._counts = (
            g.block_count(rows, blocks),
            g.block_count(roles.columns, blocks),
            g.block_count(g.k, blocks),
        )
        rank, adjacent = g.adjacent(a, rows, blocks)
        self._rows = lay_lanes(g, rows, blocks, rank if adjacent >= g.lanes else len(rows))
        self._bypasses_cache = packed_blocks.should_bypass_cache(g, roles.columns[0], blocks)
        then = b if g.weights[b] * 4 > g.weights[C] else C
        self._columns = min(map(self._price, lane_options(g, roles.columns, lead, then, blocks)))

        packing = self._load_cycles(a, self._rows) + 0.7
        self._packing_a = g.batches * self._k * self._rows.total_slots * packing
        self._reading_a = g.batches * self._k * self._m * self._cycles_in_place()
        self._packs_a = not g.native[a] or self._packing_a < self._reading_a
        slot_bytes = self._members * g.machine.isa.vector_bytes
        self._row_bytes = self._columns.lanes.slots * slot_bytes
        self._packed_a_bytes = self._packs_a * self._rows.slots * (self._kc + 8) * slot_bytes
        self._least_parts = packed_blocks.least_parts(
            g, roles.rows, self._counts, self._mc, self._row_bytes, self._packed_a_bytes
        )
        self.estimate, self._cycles_per_part = self._estimate()

    def _load_cycles(self, tensor: int, lanes: Lanes) -> float:
        """A block's members are packed as further slots."""
        if self._members > 1:
            lanes = lanes._replace(order=lanes.order + self._batch)
        return load_cycles(self._g, tensor, lanes, self._depth, self._blocks)

    def _store_cycles(self, lanes: Lanes) -> tuple[float, bool]:
        """And whether those are for a staged block."""
        g, blocks = self._g, self._blocks
        direct = store_cycles(g, lanes, self._rows.order, blocks, has_chains=False)
        if direct > g.lanes:  # each lane may then wait for a line of its own
            direct += 0.7 * g.lanes * min(1, g.spacing[C][lanes.order[0]] / LINE_BYTES) ** 2
        staged_bytes = self._members * self._mc * lanes.slots * g.machine.isa.vector_bytes
        if direct < 4 or not g.native[C] or staged_bytes > min(g.machine.l2_bytes, 2 << 20):
            return direct, False
        return min((direct, False), (staged_store_cycles(g, lanes, blocks), True))

    def _price(self, lanes: Lanes) -> _Columns:
        g = self._g
        row_blocks, _, depth_blocks = self._counts
        mc = ceil_div(self._m, row_blocks) if row_blocks < 4 else self._mc
        tile, step_cycles, tiles = best_tile(g.machine.isa, mc, lanes.slots, self._bypasses_cache)
        vectors = g.batches * self._m * lanes.total_slots
        arithmetic = vectors * self._k * g.parts * step_cycles
        load = self._load_cycles(self._b, lanes) + 6 / min(self._kc, 8)
        packing = g.batches * lanes.total_slots * self._k * g.parts * load
        between_blocks = depth_blocks * _CYCLES_PER_TILE * tiles + 2.5 * (depth_blocks - 1)
        store, stages_c = self._store_cycles(lanes)
        finishing = vectors * (store + between_blocks)
        cycles = arithmetic + packing + finishing
        return _Columns(cycles, arithmetic, packing, finishing, tile, stages_c, lanes)

    def _cycles_in_place(self) -> float:
        """What it costs, for each element of A, to leave A unpacked."""
        g, a, blocks = self._g, self._a, self._blocks
        rows, depth = ([at for at in x if blocks[at] > 1] for x in (self._rows.order, self._depth))
        along_depth = g.adjacent(a, g.ordered_by(a, depth, self._b), blocks)[1]
        along_rows = min(g.adjacent(a, rows, blocks)[1], 4)
        per_line = min(LINE_BYTES // g.itemsize[a], max(along_depth, along_rows))
        panels = self._columns.lanes.total_slots / self._columns.tile[1]
        is_refetched = g.bytes[a] > g.machine.l2_bytes // 2
        if g.has_windows[a] and rows:
            # A tile's windows overlap, so it has far fewer lines than a packed copy would.
            height = min(self._columns.tile[0], blocks[rows[0]])
            tile = [1 if at in rows else size for at, size in enumerate(blocks)]
            tile[rows[0]] = height
            lines, sets = g.lines(a, tile)
            overflows = lines * LINE_BYTES > sets * g.machine.l1_bytes / 2
            fetches = (self._counts[1] - 1) * is_refetched + overflows * panels
            return 3 * fetches * lines / (height * self._kc) + 0.015 * panels
        fetching = 3 / per_line * (self._counts[1] - 1) * is_refetched
        fetching += 0.08 * panels * (self._mc >= 12)  # only a packed A gets the unrolled loop

        # Strides with many factors of two crowd a tile's lines into few cache sets.
        if along_depth * g.itemsize[a] >= LINE_BYTES or not depth:
            is_crowded = bool(rows) and g.spacing[a][rows[0]] % 2048 == 0
            # Where the depth follows B, a line is left after each element, and gone by the next.
            is_lost = is_crowded and depth and depth[0] != g.fastest[a]
            return fetching + panels * (1.5 if is_lost else 0.06 * is_crowded)
        stride = g.spacing[a][depth[0]] or LINE_BYTES
        lines_kept = g.machine.l1_bytes / 2 / min(4096, max(LINE_BYTES, stride & -stride))
        overflows = self._kc * 6 / min(per_line, 4) > lines_kept
        return fetching + overflows * panels * 1.5 / min(per_line, 4)

    def _estimate(self) -> tuple[Estimate, tuple[float, float]]:
        """Also what each further range of rows, or of columns, would add."""
        g, a, b, columns = self._g, self._a, self._b, self._columns
        row_blocks, column_blocks, depth_blocks = self._counts
        row_parts, column_parts = self._least_parts
        stages = g.block_count(g.batch, self._blocks) * depth_blocks * column_blocks
        reach = packed_blocks.with_nearby_batches(g, self._blocks)
        runs = [g.run_bytes(tensor, reach) for tensor in TENSORS]
        first = [g.pass_cycles(tensor, runs[tensor], g.first_level) for tensor in TENSORS]
        first[C] *= 0.4 if self._bypasses_cache else 1.1
        a_again, b_again = (g.pass_cycles(t, runs[t], g.own_level[t]) for t in (a, b))

        b_passes = row_parts if stages > 1 else 1  # a thread keeps the last block that it packed
        moving = (
            columns.packing_b * b_passes
            + (self._packing_a * column_parts if self._packs_a else self._reading_a)
            + columns.finishing
            + _CYCLES_PER_BLOCK * stages * (row_blocks + row_parts)
            + _CYCLES_PER_MEMBER * stages * row_blocks * (self._members - 1)
        )
        estimate = Estimate(
            arithmetic=columns.arithmetic,
            rearranging=with_stalls(moving, columns.arithmetic)
            + _CYCLES_PER_SCRAP * self._scraps(),
            memory=sum(first) + b_again * (b_passes - 1) + a_again * (column_parts - 1),
            traffic_bytes=g.bytes[a] * column_parts + g.bytes[b] * b_passes + g.bytes[C],
        )
        return estimate, (
            (stages > 1) * (columns.packing_b + EXPOSED_SHARE * b_again),
            self._packs_a * self._packing_a + EXPOSED_SHARE * a_again,
        )

    def _scraps(self) -> float:
        """Runs shorter than a line. Each brings a whole line to L1, however near its neighbours."""
        runs = [self._g.run_bytes(tensor, self._blocks) for tensor in TENSORS]
        return sum(x / run for x, run in zip(self._g.bytes, runs, strict=True) if run < LINE_BYTES)

    def schedule(self, threads: int) -> Schedule:
        g, columns = self._g, self._columns.lanes
        row_blocks, column_blocks, depth_blocks = self._counts
        ways = [
            tasks.Divisible(g.block_count(g.batch, self._blocks), 0),
            tasks.Divisible(row_blocks, self._cycles_per_part[0], self._least_parts[0]),
            tasks.Divisible(column_blocks, self._cycles_per_part[1], self._least_parts[1]),
            tasks.split_depth(g, depth_blocks, threads),
        ]
        dealt = tasks.deal(ways, self.estimate.cycles, threads)
        orders = (self._batch, self._rows.order, columns.order, self._depth)
        distances = [max([g.spacing[C][at] for at in ids], default=0) for ids in orders]
        run_ranks = (0, self._rows.run_rank, columns.run_rank, 0)
        strides = tasks.task_strides(dealt.parts, distances)
        stages_c = self._columns.stages_c
        return Schedule(
            "packed",
            g.view,
            g.machine,
            swapped=self._a == B,
            groups=tuple(
                g.group(name, orders[at], self._blocks, run_ranks[at], dealt.parts[at], strides[at])
                for at, name in enumerate(_GROUP_NAMES)
            ),
            vector_group=2,
            access=(Access.PACKED if self._packs_a else Access.IN_PLACE, Access.PACKED),
            prefetches=(self._prefetches(A), self._prefetches(B), self._prefetches(C)),
            threads=dealt.threads,
            estimate=self.estimate,
            cycles=dealt.cycles,
            escorts=(
                self._escorts(self._a, self._packs_a * self._packing_a),
                self._escorts(self._b, self._columns.packing_b),
            ),
            tile=self._columns.tile,
            chunk_tiles=self._chunk_tiles(),
            stages_c=stages_c,
            prefetches_scratch=self._kept_bytes(dealt.parts) > g.machine.l2_bytes // 2,
            bypasses_cache=self._bypasses_cache and dealt.parts[-1] == 1 and not stages_c,
        )

    def _prefetches(self, tensor: int) -> bool:
        """From a near L3 that costs more than it saves, unless arithmetic hides the cost."""
        g = self._g
        is_near = g.machine.has_near_l3 and g.first_level is not DRAM
        return is_distant(g, tensor) and (not is_near or self.estimate.bound == "arithmetic")

    def _escorts(self, tensor: int, packing: float) -> bool:
        """Memory would be idle for too long if only the tiles fetched it."""
        is_far = self._g.own_level[tensor] is DRAM
        return is_far and packing > _LONG_PACKING * (
            self._columns.arithmetic + self._columns.finishing
        )

    def _kept_bytes(self, parts: list[int]) -> int:
        """Of the packed rows and the partial sums that a task comes back to."""
        rows, columns, depth = map(ceil_div, self._counts, parts[1:])
        sums = (depth > 1) * columns * self._mc * self._row_bytes
        return rows * ((columns > 1) * self._packed_a_bytes + sums)

    def _chunk_tiles(self) -> int:
        """A block of B that meets few rows, or outgrows L2, is multiplied a chunk at a time."""
        g, l2 = self._g, self._g.machine.l2_bytes
        slot_bytes = self._members * self._kc * g.parts * g.machine.isa.vector_bytes
        if self._counts[0] > 1 and slot_bytes * self._columns.lanes.slots <= l2 * 3 // 5:
            return self._columns.lanes.slots
        return max(1, l2 // 8 // (slot_bytes * self._columns.tile[1]))


def _most_interleaved(g: Geometry) -> int:
    """Transposes follow the order of the batch in an operand whose fastest axis is of the batch."""
    crossing = [tensor for tensor in (A, B) if g.fastest[tensor] in g.batch]
    return max(crossing, key=g.weights.__getitem__, default=g.heaviest)


@lru_cache(maxsize=4096)
def best_tile(
    isa: InstructionSet, rows: int, slots: int, whole_lines: bool = False
) -> tuple[tuple[int, int], float, float]:
    """The tile, its cycles for one vector and one step of depth, and its tiles for one vector."""
    options: list[tuple[float, float, tuple[int, int]]] = []
    for widest in range(2, isa.widest_tile + 1):
        if options and whole_lines and widest * isa.vector_bytes % LINE_BYTES:
            continue
        tallest = isa.tallest_tile(min(widest, slots))
        mr, nv = rows / ceil_div(rows, tallest), slots / ceil_div(slots, widest)
        # Two multiply-adds and two loads a cycle, with a latency of four; loads take slots too.
        step = max(mr * nv / 2, (mr + nv + 1) / 2, 4) + 0.05 * (mr + nv)
        options.append((step / (mr * nv), 1 / (mr * nv), (tallest, min(widest, slots))))
    step_cycles, tiles, tile = min(options)
    return tile, step_cycles, tiles
