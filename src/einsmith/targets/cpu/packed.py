"""Candidate schedules for the packed kernel (kernels/packed.c), and their cost."""

from collections.abc import Iterator
from functools import cache
from math import isqrt, prod
from typing import NamedTuple

from einsmith.planning.view import A, B, C
from einsmith.targets.cpu import costs, tasks
from einsmith.targets.cpu.costs import Lanes
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, ceil_div
from einsmith.targets.cpu.machine import LINE_BYTES, InstructionSet
from einsmith.targets.cpu.schedule import Access, Estimate, Schedule

# A thread's scratch memory stays under 16 MiB.
_PACKED_A_BYTES = 3 << 20
_PARTIAL_SUMS_BYTES = 8 << 20

_CYCLES_PER_TILE = 22
_CYCLES_PER_BLOCK = 70


class Candidate(NamedTuple):
    geometry: Geometry
    a: int  # the view's tensor whose elements are broadcast
    b: int  # the one that is packed into vectors
    blocks: Blocks
    rows: Lanes
    columns: Lanes
    depth: Ids
    tile: tuple[int, int]
    packs_a: bool
    bypasses_cache: bool
    least_parts: tuple[int, int]  # of the rows and the columns, for scratch memory's sake
    repeat_cycles: tuple[float, float]  # for each further part of the rows or the columns
    estimate: Estimate

    def schedule(self, threads: int) -> Schedule:
        g, blocks = self.geometry, self.blocks
        batch = g.ordered_by(max((A, B, C), key=g.bytes.__getitem__), g.batch)
        orders = (batch, self.rows.order, self.columns.order, self.depth)
        counts = [g.block_count(ids, blocks) for ids in orders]
        result_bytes = g.bytes[C] // g.itemsize[C] * g.scalar_bytes
        dealt = tasks.deal(
            [
                tasks.Divisible(counts[0], 0),
                tasks.Divisible(counts[1], self.repeat_cycles[0], self.least_parts[0]),
                tasks.Divisible(counts[2], self.repeat_cycles[1], self.least_parts[1]),
                tasks.split_depth(counts[3], result_bytes, threads),
            ],
            self.estimate.cycles,
            threads,
        )
        reach = [max([g.spacing[C][at] for at in ids], default=0) for ids in orders]
        strides = tasks.task_strides(dealt.parts, reach)
        panel_bytes = prod([blocks[at] for at in self.depth]) * g.parts * g.machine.isa.vector_bytes
        chunk_bytes = g.machine.l2_bytes * 3 // 5
        if counts[1] == 1 or panel_bytes * self.columns.slots > chunk_bytes:
            chunk_bytes = g.machine.l2_bytes // 8
        names = ("batch", "rows", "columns", "depth")
        run_ranks = (0, self.rows.run_rank, self.columns.run_rank, 0)
        return Schedule(
            "packed",
            g.view,
            g.machine,
            swapped=self.a == B,
            groups=tuple(
                g.group(names[at], orders[at], blocks, run_ranks[at], dealt.parts[at], strides[at])
                for at in range(4)
            ),
            vector_group=2,
            access=(Access.PACKED if self.packs_a else Access.IN_PLACE, Access.PACKED),
            prefetches=(_is_distant(g, A), _is_distant(g, B), _is_distant(g, C)),
            tile=self.tile,
            threads=dealt.threads,
            estimate=self.estimate,
            cycles=dealt.cycles,
            chunk_tiles=max(1, chunk_bytes // (panel_bytes * self.tile[1])),
            bypasses_cache=self.bypasses_cache and dealt.parts[3] == 1,
        )


def _is_distant(g: Geometry, tensor: int) -> bool:
    """Whether a tensor comes from so far away that its next block is worth prefetching."""
    matrix_bytes = g.bytes[tensor] // g.count(g.batch)
    return g.bytes[tensor] > 2 * g.machine.l2_bytes and matrix_bytes >= 2048


def candidates(g: Geometry, threads: int) -> Iterator[Candidate]:
    """Either operand may supply the vectors, which follow its own order or the result's."""
    for a, b, rows, columns in ((A, B, g.m, g.n), (B, A, g.n, g.m)):
        if not columns or g.count(columns) * 2 < min(g.lanes, g.count(rows)):
            continue
        by_result, by_operand = g.ordered_by(C, columns), g.ordered_by(b, columns)
        result_leads, operand_leads = g.leads_with(C, columns), g.leads_with(b, columns)
        if result_leads or not operand_leads:
            yield _best_for_lead(g, a, b, rows, by_result, C, threads)
        if operand_leads and not (result_leads and by_operand[0] == by_result[0]):
            yield _best_for_lead(g, a, b, rows, by_operand, b, threads)


def _rooms(g: Geometry, b: int, rows: Ids, columns: Ids, threads: int) -> tuple[int, int, int]:
    """MC, NC and KC: B's block stays in L2, beside the blocks of A and C that pass through."""
    m, n, k = g.count(rows), g.count(columns), g.count(g.k)
    l2, size = g.machine.l2_bytes, g.scalar_bytes
    kc = 2048 // size if size > 4 else 384
    b_room = min(l2 * 2 // 5, 640 << 10)
    if _compete(g, A, B, g.k):
        kc *= 2
    if m <= 96 and _is_distant(g, b):
        # B is used so few times that fetching it is what counts, and that wants long runs.
        b_room = max(b_room, 448 << 10) if _compete(g, b, C, columns) else b_room * 2 // 3
        if not g.leads_with(b, g.k):
            kc = max(min(kc // 4, 3 * m), b_room // (n * size * g.parts), 16)
    kc = min(ceil_div(k, ceil_div(k, kc)) if k > kc * 1.25 else k, 1024)
    nc = min(b_room // (kc * size * g.parts), 2048)
    mc = max(24, min(l2 // 10 // (max(kc, min(n, nc)) * size), 512))
    if _is_distant(g, C) and g.bytes[C] > 4 * max(g.bytes[A], g.bytes[B]) and k == kc:
        # Writing C is what counts, so a block takes the shape of one stretch of it.
        elements = min(l2 // 8, 128 << 10) // size
        tall = max(24, min(_rows_in_stretch(g, rows, elements), 4 * mc, 512))
        nc = min(nc, max(elements // min(tall, m), 6 * g.lanes))
        mc = max(mc, tall)
    if _compete(g, B - b, C, rows):
        mc = max(mc, min(l2 // 3 // (max(kc, min(n, nc)) * size), 1024))
    elif m <= 96:
        mc = m
    if g.count(g.batch) < 4 * threads and m * n * k > 64 * tasks.CYCLES_PER_THREAD // size:
        if n > m and n < 4 * threads * nc and n >= 8 * g.lanes * threads:
            nc = ceil_div(n, ceil_div(n, nc * threads) * threads)
        elif n <= nc * threads:
            mc = min(mc, max(24, m // (4 * threads)))
    return mc, max(nc, 2 * g.lanes), kc


def _rows_in_stretch(g: Geometry, rows: Ids, elements: int) -> int:
    """How many rows the first so many elements of C touch."""
    touched = 1
    for at in g.fastest_first[C]:
        taken = min(g.extents[at], elements)
        elements //= taken
        touched *= taken if at in rows else 1
    return touched


def _compete(g: Geometry, first: int, second: int, ids: Ids) -> bool:
    """Whether two tensors want different axes of one group innermost, and both are large."""
    return (
        g.leads_with(first, ids)
        and g.leads_with(second, ids)
        and g.fastest_first[first][0] != g.fastest_first[second][0]
        and _is_distant(g, first)
        and _is_distant(g, second)
    )


def _best_for_lead(
    g: Geometry, a: int, b: int, rows: Ids, columns: Ids, lead: int, threads: int
) -> Candidate:
    m, k = g.count(rows), g.count(g.k)
    rooms = _rooms(g, b, rows, columns, threads)
    weights = costs.run_weights(g)
    unit = g.lanes * (2 if g.machine.isa.accumulators < 24 else 3)
    blocks = g.cut((rows, columns, g.k), rooms, weights, (1, columns, unit), (24, unit, 8))
    columns = costs.order_for_lanes(
        g, lead, b if weights[b] * 4 > weights[C] else C, columns, blocks
    )

    row_lead = (
        a if weights[a] > weights[C] or (not g.leads_with(C, rows) and g.leads_with(a, rows)) else C
    )
    rows = g.ordered_by(row_lead, rows)
    depth = g.ordered_by(b, g.k, a) if g.leads_with(b, g.k) else g.ordered_by(a, g.k, b)
    mc, kc = prod([blocks[at] for at in rows]), prod([blocks[at] for at in depth])
    batch = g.count(g.batch)
    row_blocks, column_blocks, depth_blocks = (
        g.block_count(x, blocks) for x in (rows, columns, depth)
    )
    even_mc = ceil_div(m, row_blocks) if row_blocks < 4 else mc

    options = []
    for lanes in costs.lane_options(g, columns, blocks, lead):
        tile, step_cycles, tiles = _best_tile(g.machine.isa, even_mc, lanes.slots)
        vectors = batch * m * lanes.total_slots
        arithmetic = vectors * k * g.parts * step_cycles
        pack_b = batch * lanes.total_slots * k
        pack_b *= costs.load_cycles(g, b, costs.classify(g, b, lanes, depth, blocks)) + 6 / min(
            kc, 8
        )
        finish = vectors * (
            costs.store_cycles(g, C, costs.classify(g, C, lanes, rows, blocks))
            + depth_blocks * _CYCLES_PER_TILE * tiles
            + 2.5 * (depth_blocks - 1)
        )
        options.append((arithmetic + pack_b + finish, arithmetic, pack_b, finish, tile, lanes))
    _, arithmetic, pack_b, finish, tile, column_lanes = min(options)
    pack_b *= g.parts

    adjacent_rank, adjacent = g.adjacent(a, rows, blocks)
    row_lanes = costs.lay_lanes(
        g, rows, blocks, adjacent_rank if adjacent >= g.lanes else len(rows)
    )
    pack_a = batch * row_lanes.total_slots * k
    pack_a *= costs.load_cycles(g, a, costs.classify(g, a, row_lanes, depth, blocks)) + 0.7
    panels = column_lanes.total_slots / tile[1]
    in_place = batch * m * k * _in_place_cycles(g, a, rows, depth, blocks, panels, column_blocks)

    # A task should reuse what it packs, yet its sums and its packed rows must fit in scratch memory.
    slot_bytes = column_lanes.slots * g.machine.isa.vector_bytes
    packs_a = not g.native[a] or pack_a < in_place
    task_rows, task_columns = row_blocks, column_blocks
    if packs_a and column_blocks > 1:
        packed_bytes = row_lanes.slots * (kc + 8) * g.machine.isa.vector_bytes
        task_rows = min(task_rows, max(1, _PACKED_A_BYTES // packed_bytes))
    if depth_blocks > 1:
        fitting = max(1, _PARTIAL_SUMS_BYTES // (mc * slot_bytes))
        square = max(1, isqrt(fitting * slot_bytes // (mc * g.scalar_bytes)))
        task_rows = min(task_rows, fitting, max(square, fitting // column_blocks))
        task_rows = ceil_div(row_blocks, ceil_div(row_blocks, task_rows))
        task_columns = min(task_columns, fitting // task_rows)
    elif g.bytes[C] > 8 * (g.bytes[a] + g.bytes[b]) and column_blocks > 1:
        # Finish one stretch of the result, while its fresh pages are still in cache.
        task_rows = min(task_rows, ceil_div(256, mc))
    row_parts, column_parts = ceil_div(row_blocks, task_rows), ceil_div(column_blocks, task_columns)

    level = costs.level_holding(sum(g.bytes), g.machine)
    reach = _blocks_with_nearby_batches(g, blocks)
    once = [costs.memory_cycles(g.bytes[t], g.run_bytes(t, reach), level) for t in (A, B, C)]
    bypasses_cache = _should_bypass_cache(g, column_lanes, blocks)
    once[C] *= 0.4 if bypasses_cache else 1.1
    again = [
        costs.memory_cycles(
            g.bytes[t], g.run_bytes(t, reach), costs.level_holding(2 * g.bytes[t], g.machine)
        )
        for t in (A, B)
    ]
    b_repeats = row_parts - 1 if column_blocks * depth_blocks * batch > 1 else 0
    memory = once[a] + once[b] + once[C] + again[b] * b_repeats + again[a] * (column_parts - 1)
    traffic = g.bytes[a] * column_parts + g.bytes[b] * (1 + b_repeats) + g.bytes[C]
    bookkeeping = (
        _CYCLES_PER_BLOCK * batch * depth_blocks * column_blocks * (row_blocks + row_parts)
    )
    rearranging = (
        pack_b * (1 + b_repeats)
        + (pack_a * column_parts if packs_a else in_place)
        + finish
        + bookkeeping
    )
    repeat_b = pack_b + 0.4 * again[b] if column_blocks * depth_blocks * batch > 1 else 0
    repeat_a = (pack_a if packs_a else 0) + 0.4 * again[a]
    return Candidate(
        g, a, b, blocks, row_lanes, column_lanes, depth, tile, packs_a, bypasses_cache,
        (row_parts, column_parts), (repeat_b, repeat_a),
        Estimate(arithmetic, rearranging, memory, traffic),
    )  # fmt: skip


def _should_bypass_cache(g: Geometry, columns: Lanes, blocks: Blocks) -> bool:
    """Short runs of a large result are written fastest as whole lines, without being read first."""
    if not g.native[C] or costs.level_holding(sum(g.bytes), g.machine) != costs.DRAM:
        return False
    first = columns.order[0]
    size = g.itemsize[C]
    return (
        g.strides[C][first] == size
        and g.bytes[C] > 8 * g.machine.l2_bytes
        and g.run_bytes(C, blocks) < 1024
        and not (blocks[first] * size % LINE_BYTES or g.extents[first] * size % LINE_BYTES)
        and not any(step % LINE_BYTES for at, step in enumerate(g.strides[C]) if at != first)
    )


def _blocks_with_nearby_batches(g: Geometry, blocks: Blocks) -> Blocks:
    """Small matrices follow one another so soon that their cache lines serve them all."""
    if not g.batch:
        return blocks
    room = g.machine.l2_bytes * g.count(g.batch) // (2 * sum(g.bytes))
    if room < 2:
        return blocks
    reach = list(g.extents)
    for at in g.ordered_by(max((A, B, C), key=g.bytes.__getitem__), g.batch):
        reach[at] = max(1, min(room, reach[at]))
        room //= reach[at]
    return reach


def _in_place_cycles(
    g: Geometry, a: int, rows: Ids, depth: Ids, blocks: Blocks, panels: float, passes: int
) -> float:
    """What it costs, for each element of A, to leave A unpacked."""
    adjacent_rows, row_stride = g.adjacent(a, rows, blocks)[1], g.spacing[a][rows[0]] if rows else 1
    along_depth = g.adjacent(a, g.ordered_by(a, depth, B - a), blocks)[1] * g.itemsize[a]
    per_line = (
        min(LINE_BYTES, max(along_depth, min(adjacent_rows, 4) * g.itemsize[a])) / g.itemsize[a]
    )
    each_pass = 3 / per_line * (passes - 1) * (g.bytes[a] > g.machine.l2_bytes // 2)
    if along_depth >= LINE_BYTES or not depth:
        return each_pass + 0.06 * panels * (row_stride % 2048 == 0)  # the rows share cache sets
    # Each step is in another line. Strides with many factors of two crowd those into few cache sets.
    kc = prod([blocks[at] for at in depth])
    stride = g.spacing[a][depth[0]] or LINE_BYTES
    lines_kept = g.machine.l1_bytes / 2 / min(4096, max(LINE_BYTES, stride & -stride))
    lines = kc * 6 / min(per_line, 4)
    return each_pass + (panels * 1.5 / min(per_line, 4) if lines > lines_kept else 0)


@cache
def _best_tile(isa: InstructionSet, rows: int, slots: int) -> tuple[tuple[int, int], float, float]:
    """The tile, its cycles for one vector and one step of depth, and its tiles for one vector."""
    options = []
    for widest in range(2, isa.widest_tile + 1):
        tallest = isa.tallest_tile(min(widest, slots))
        row_tiles, column_tiles = ceil_div(rows, tallest), ceil_div(slots, widest)
        mr, nv = rows / row_tiles, slots / column_tiles
        # Two multiply-adds and two loads a cycle, a latency of four, and B arriving from L2.
        step = max(mr * nv / 2, (mr + nv + 1) / 2, 4) + nv * isa.vector_bytes / 200
        tile = (tallest, min(widest, slots))
        options.append((step / (mr * nv), 1 / (mr * nv), tile))
    step_cycles, tiles, tile = min(options)
    return tile, step_cycles, tiles
