"""Chooses the GEMM kernel's cache blocks, MC, NC and KC, from the machine's caches."""

from math import isqrt, log2, sqrt
from sys import maxsize
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.digits import SLACK, BlockBudget, cut
from einsmith.targets.cpu.gemm.batches import with_more_entries
from einsmith.targets.cpu.gemm.sharing import is_kept
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import FRESH_BYTES, LINE_BYTES
from einsmith.targets.cpu.microkernels import Microkernel
from einsmith.targets.cpu.tasks import BLOCKS_PER_THREAD, FEW_THREADS

# With a block of B, these keep a thread's scratch memory within 10 MiB.
_PACKED_A_BYTES = 5 << 19
_PARTIAL_SUMS_BYTES = 6 << 20

_ROW_UNIT = 24  # This is a multiple of every full tile's MR, unless a tile is taller.
_WIDE_TILE = 3  # The widest tiles have this many vectors.
_LEAST_MC = 8
_FINE_ROW_BLOCKS = 16  # A thread that has this many hardly feels one more.
_FEW_ROWS = 96
_STREAMING_ROWS = 24  # With so few, reading a packed constant takes as long as multiplying by it.
_OUTER_PRODUCT_K = 4  # With so short a K, packing B again costs next to nothing.
_CACHED_STRETCH_BYTES = 8 << 20

# Each block takes a share of L2, up to a limit.
B_L2_SHARE, _MOST_B_BYTES = 0.4, 640 << 10
MOST_L2_SHARE, _MOST_ENTRIES_BYTES = 0.6, 2 << 20  # This is for all the blocks of a batch.
_ROW_BLOCKS_IN_L2, _MOST_MC = 10, 512
_CONTESTED_ROW_BLOCKS_IN_L2, _MOST_CONTESTED_MC = 3, 1024
_STRETCHES_IN_L2, _MOST_STRETCH_BYTES = 8, 128 << 10
_STREAMED_B_BYTES, _CONTESTED_STREAMED_B_BYTES = 160 << 10, 448 << 10
KC_BYTES, _USUAL_KC = 2048, 384  # A row of A's block has at most so many bytes and elements.
_LEAST_KC, _LEAST_STREAMED_KC, _MOST_KC, _KC_UNIT = 16, 32, 1024, 8
_MOST_NC, _MOST_SKINNY_KC = 2048, 4096
_MOST_PER_WORD = 4  # Booleans are packed as bytes before they become bits.
_LONG_SIDE = 1024
_MOST_FRESH_ROWS, _LEAST_FRESH_ROWS = 256, 8

_DWARFS = 8  # A tensor dwarfs what it is this many times larger than.
_SHARED_WORK = 64  # Bytes multiplied, over the cycles that repay a thread, from which it is shared.
_LEAST_SHARED_VECTORS = 8  # A thread's part of the columns has this many.
_WRITE_BOUND = 4  # Writing C is what counts if it is this many times the larger operand.
_STRETCHED_MC = 4  # A block that follows a stretch of C may have this many times the usual rows.
_LONGER, _SHORTER = 3 / 2, 2 / 3  # A block that must change takes a step of this size.
_BEST_EQUAL_BLOCK = 1.2  # Of equal blocks, those a little wider than NC repeat the least work.
_NEARLY_EQUAL = 1.04
_CONTESTED_KC = 2  # KC grows by this to hold a run of each operand, or by less if sides are long.
_STREAMED_KC_SHARE, _STREAMED_KC_PER_ROW = 1 / 4, 3  # A shorter KC leaves B's rows longer runs.
_KEPT_KC = 2  # A packed constant streams past a few rows best in long, narrow blocks.
_PREFETCHING_K = 128  # A longer sum leaves time to prefetch the result's lines.
_SHORT_RUN_BYTES = 1024


class GemmRoles(NamedTuple):
    """Which way round the kernel takes the view's operands."""

    a: int  # This tensor's elements are broadcast.
    b: int  # This tensor is packed into vectors.
    rows: Ids
    columns: Ids  # Vectors follow these axes in this order.
    microkernel: Microkernel

    @property
    def density(self) -> int:
        """Returns how many values of K take the room of one sum while they are packed."""
        return min(self.microkernel.per_lane, _MOST_PER_WORD)

    @property
    def row_unit(self) -> int:
        return max(_ROW_UNIT, self.microkernel.heights[0])


def choose_blocks(g: Geometry, roles: GemmRoles, entries: Blocks, threads: int) -> Blocks:
    """Returns blocks such that B's stays in L2, beside those of A and C that pass through.

    `entries` has the least blocks of the batch.
    """
    m, n, k = g.count(roles.rows), g.count(roles.columns), g.count(g.k_axes)
    l2, size = g.machine.l2_bytes, g.scalar_bytes
    kc, nc = _block_of_b(g, roles, m, n, k)
    a_row = kc // roles.density
    if g.has_windows[roles.a]:  # Rows whose windows overlap share their elements.
        a_row = min(a_row, a_row * g.bytes[roles.a] // (g.batches * m * k * g.itemsize[roles.a]))
    row_bytes = max(a_row, min(n, nc)) * size  # This is a row of a block of A or of C.
    mc = max(roles.row_unit, min(l2 // _ROW_BLOCKS_IN_L2 // row_bytes, _MOST_MC))

    if g.is_beyond_l2(C) and g.bytes[C] > _WRITE_BOUND * max(g.bytes[A], g.bytes[B]) and k == kc:
        # A block takes the shape of one stretch of it.
        stretch = min(l2 // _STRETCHES_IN_L2, _MOST_STRETCH_BYTES) // size
        tall = min(_rows_in_stretch(g, roles.rows, stretch), _STRETCHED_MC * mc, _MOST_MC)
        tall = max(roles.row_unit, tall)
        mc, nc = max(mc, tall), min(nc, max(stretch // min(tall, m), 2 * _WIDE_TILE * g.lanes))
    if _compete(g, roles.a, C, roles.rows):
        mc = max(mc, min(l2 // _CONTESTED_ROW_BLOCKS_IN_L2 // row_bytes, _MOST_CONTESTED_MC))
    elif m <= _FEW_ROWS:
        mc = m
    mc = min(mc, _rows_near_each_other(g, roles.rows))

    if (count := product_of(entries, g.batch_axes)) > 1:
        mc, nc, kc = _fitted_to_l2(g, count, min(mc, m), min(nc, n), kc)

    # This makes whole tiles and whole cache lines.
    unit = g.lanes * _WIDE_TILE * (2 if g.machine.isa.vector_bytes < LINE_BYTES else 1)
    is_long = count * m * n * k * size > _SHARED_WORK * g.costs.threads.least_cycles
    wanted = BLOCKS_PER_THREAD * threads
    if is_long and (batch_blocks := g.block_count(g.batch_axes, entries)) < wanted:
        # Leave enough blocks to share out evenly.
        if threads > FEW_THREADS:
            each = threads / batch_blocks
            mc, nc = _for_a_grid(g, roles, min(mc, m), min(nc, n), unit, each)
        elif min(m, nc) < n < wanted * nc and n >= _LEAST_SHARED_VECTORS * g.lanes * threads:
            nc = ceil_div(n, ceil_div(n, nc * threads) * threads)
            if len(roles.columns) == 1 and (equal := _equal_block(g, roles, nc, threads)):
                nc = unit = equal
        elif n <= nc * threads:
            mc = min(mc, max(roles.row_unit, m // wanted))
        if threads == FEW_THREADS and is_kept(g, roles.b):  # Tasks then repeat no packing.
            mc = min(mc, max(2 * roles.row_unit, m // wanted)) if m > _FEW_ROWS else mc

    columns = BlockBudget(roles.columns, max(nc, _WIDE_TILE * g.lanes), unit, holds_vectors=True)
    k_unit = max(_KC_UNIT, roles.microkernel.depth)
    rows = BlockBudget(roles.rows, mc, roles.row_unit)
    blocks = cut(g, (rows, columns, BlockBudget(g.k_axes, kc, k_unit)))
    blocks = list(map(max, blocks, entries))
    most = g.machine.l1_bytes // 2 // entry_bytes(g, m, n, k)
    return (
        with_more_entries(g, blocks, min(most, g.batches // (2 * wanted))) if most > 1 else blocks
    )


def entry_bytes(g: Geometry, m: int, n: int, k: int) -> int:
    """Returns the bytes of one batch entry's packed operands and result."""
    m, n = (ceil_div(x, g.lanes) * g.lanes for x in (m, n))
    return (k * (m + n * g.parts) + m * n) * g.scalar_bytes


def _fitted_to_l2(g: Geometry, entries: int, mc: int, nc: int, kc: int) -> tuple[int, int, int]:
    """Shrinks the longest side until L2 has room for every batch entry's blocks."""
    sides, least = [mc, nc, kc], (g.lanes, _WIDE_TILE * g.lanes, _LEAST_KC)
    room = min(g.machine.l2_bytes * MOST_L2_SHARE, _MOST_ENTRIES_BYTES)
    while entries * entry_bytes(g, *sides) > room:
        # Rows are the cheapest to shorten: B is packed once however many blocks they take.
        worth = [side * weight for side, weight in zip(sides, (2, 1, 1), strict=True)]
        if not (longer := [at for at in range(3) if sides[at] > least[at]]):
            break
        at = max(longer, key=worth.__getitem__)
        sides[at] = max(least[at], int(sides[at] * _SHORTER))
    mc, nc, kc = sides
    return mc, nc, kc


def _for_a_grid(
    g: Geometry, roles: GemmRoles, mc: int, nc: int, unit: int, threads: float
) -> tuple[int, int]:
    """Returns MC and NC such that each thread can take a square of C, which repeats least packing.

    The rows make the blocks fine, since B is packed once however many blocks a task's rows have.
    """
    m, n = g.count(roles.rows), g.count(roles.columns)
    across = min(max(1, threads), sqrt(threads * n / m))  # So many threads lie side by side.
    parts = 1 << max(0, round(log2(across)))
    even = ceil_div(n, ceil_div(n, max(1, nc) * parts) * parts)
    step = unit if even >= 2 * unit else g.lanes
    nc = max(min(nc, ceil_div(even, step) * step), _WIDE_TILE * g.lanes)
    rows = m * min(parts, ceil_div(n, nc)) / threads  # A thread has so many.
    fine = max(roles.row_unit, int(rows) // _FINE_ROW_BLOCKS)
    least = max(_LEAST_MC, g.lanes * roles.microkernel.takes_whole_vectors)
    return min(mc, fine, max(least, int(rows) // BLOCKS_PER_THREAD)), nc


def _equal_block(g: Geometry, roles: GemmRoles, nc: int, threads: int) -> int:
    """Returns a size near `nc` that gives all threads equal shares, or nearly so, or else 0."""
    n, is_along_c = g.count(roles.columns), g.fastest[C] in roles.columns
    step = LINE_BYTES // g.scalar_bytes if is_along_c else g.lanes
    least = round_up(max(_WIDE_TILE * g.lanes, int(nc * _SHORTER)), step)

    def rank(size: int) -> tuple[int, float]:
        return round_up(n, size * threads), abs(size - _BEST_EQUAL_BLOCK * nc)

    best = min(range(least, int(nc * _LONGER) + step, step), key=rank, default=0)
    return best if best and rank(best)[0] <= _NEARLY_EQUAL * n else 0


def _block_of_b(g: Geometry, roles: GemmRoles, m: int, n: int, k: int) -> tuple[int, int]:
    element_bytes = g.scalar_bytes * g.parts // roles.density
    budget = min(int(g.machine.l2_bytes * B_L2_SHARE), _MOST_B_BYTES)
    kc = min(KC_BYTES // g.scalar_bytes, _USUAL_KC) * roles.density
    if _compete(g, A, B, g.k_axes):  # The block must hold a run of each operand.
        kc = int(kc * (_CONTESTED_KC if min(m, n) < _LONG_SIDE else _LONGER))
    if m <= _STREAMING_ROWS and is_kept(g, roles.b):
        kc, budget = int(kc * _KEPT_KC * _LONGER), budget // 2
    elif m <= _FEW_ROWS and is_kept(g, roles.b):
        kc *= _KEPT_KC
    elif m <= _FEW_ROWS and g.is_beyond_l2(roles.b):
        # B is used so few times that fetching it is what counts, and that wants long runs.
        budget = (
            max(budget, _CONTESTED_STREAMED_B_BYTES)
            if _compete(g, roles.b, C, roles.columns)
            else min(int(budget * _SHORTER), _STREAMED_B_BYTES)
        )
        if g.fastest[roles.b] not in g.k_axes:
            kc = min(int(kc * _STREAMED_KC_SHARE), _STREAMED_KC_PER_ROW * m)
            kc = max(kc, budget // (n * element_bytes), _LEAST_STREAMED_KC)
    kc = min(ceil_div(k, ceil_div(k, kc)) if k > kc * SLACK else k, _MOST_KC * roles.density)
    if m > _FEW_ROWS and (run := run_in_place(g, roles.a, roles.microkernel)) > kc:
        # So few columns use A so few times that fetching it counts, and that wants long runs.
        fitting = min(budget // (round_up(n, g.lanes) * element_bytes), _MOST_SKINNY_KC)
        kc = max(kc, ceil_div(run, ceil_div(run, max(1, fitting))))
    return kc, min(budget // (round_up(kc, roles.microkernel.depth) * element_bytes), _MOST_NC)


def run_in_place(g: Geometry, a: int, microkernel: Microkernel) -> int:
    """Returns how many steps of K lie side by side in a large A that needs no packing, or 0."""
    at, may_stay = g.fastest[a], g.native[a] and microkernel.is_widening and not g.has_windows[a]
    is_run = at in g.k_axes and g.strides[a][at] == g.itemsize[a]
    return g.extents[at] if may_stay and is_run and g.is_beyond_l2(a) else 0


def _rows_near_each_other(g: Geometry, rows: Ids) -> int:
    """Limits the rows of a large outer product to those whose fresh pages stay in cache."""
    is_large = g.bytes[C] > max(FRESH_BYTES, _DWARFS * (g.bytes[A] + g.bytes[B]))
    if not is_large or g.count(g.k_axes) > _OUTER_PRODUCT_K:
        return maxsize
    return max(_LEAST_FRESH_ROWS, _rows_in_stretch(g, rows, _CACHED_STRETCH_BYTES // g.itemsize[C]))


def _rows_in_stretch(g: Geometry, rows: Ids, elements: int) -> int:
    """Returns how many rows the first `elements` elements of C touch."""
    touched = 1
    for at in g.fastest_first[C]:
        taken = min(g.extents[at], elements)
        elements //= taken
        touched *= taken if at in rows else 1
    return touched


def _compete(g: Geometry, first: int, second: int, ids: Ids) -> bool:
    """Says whether two large tensors want different axes of one group innermost."""
    one, other = g.fastest[first], g.fastest[second]
    inside = one != other and one in ids and other in ids
    return inside and g.is_beyond_l2(first) and g.is_beyond_l2(second)


def least_parts(
    g: Geometry,
    row_ids: Ids,
    counts: tuple[int, int, int],
    mc: int,
    row_bytes: int,
    packed_a_bytes: int,
) -> tuple[int, int]:
    """Returns the fewest ranges of row blocks and of column blocks, whatever the threads.

    A task should reuse what it packs, yet its sums and its packed blocks of A must fit in scratch
    memory. `counts` has the numbers of blocks of rows, columns and K. `row_bytes` is the size of
    one row of a block's sums, over all its batch entries.
    """
    row_blocks, column_blocks, k_blocks = counts
    rows, columns = row_blocks, column_blocks
    if packed_a_bytes and column_blocks > 1:
        rows = min(rows, max(1, _PACKED_A_BYTES // packed_a_bytes))
    if k_blocks > 1:
        fitting = max(1, _PARTIAL_SUMS_BYTES // (mc * row_bytes))
        square = max(1, isqrt(fitting * row_bytes // (mc * g.scalar_bytes)))
        rows = min(rows, fitting, max(square, fitting // column_blocks))
        rows = ceil_div(row_blocks, ceil_div(row_blocks, rows))
        spare = max(0, _PACKED_A_BYTES - rows * packed_a_bytes)  # The sums may have what A leaves.
        columns = min(columns, (fitting + spare // (mc * row_bytes)) // rows)
    elif g.bytes[C] > _DWARFS * (g.bytes[A] + g.bytes[B]) and column_blocks > 1:
        # Finish one stretch of the result while its fresh pages are still in cache.
        rows = min(rows, ceil_div(min(_MOST_FRESH_ROWS, _rows_near_each_other(g, row_ids)), mc))
    return ceil_div(row_blocks, rows), ceil_div(column_blocks, columns)


def wants_non_temporal_stores(g: Geometry, vector_axis: int, blocks: Blocks) -> bool:
    """Short runs of a large result are written fastest as whole lines, without being read first."""
    size = g.itemsize[C]
    is_far = g.first_level is g.dram and g.bytes[C] > _DWARFS * g.machine.l2_bytes
    has_time_to_prefetch = g.count(g.k_axes) > _PREFETCHING_K
    if has_time_to_prefetch or not (is_far and g.native[C] and g.machine.isa.non_temporal_stores):
        return False
    steps = [step for at, step in enumerate(g.strides[C]) if at != vector_axis]
    steps += [blocks[vector_axis] * size, g.extents[vector_axis] * size]
    is_short = g.strides[C][vector_axis] == size and g.run_bytes(C, blocks) < _SHORT_RUN_BYTES
    return is_short and not any(step % LINE_BYTES for step in steps)


def with_nearby_batches(g: Geometry, blocks: Blocks) -> Blocks:
    """Returns blocks that take in the small matrices which are in cache at the same time."""
    budget = g.machine.l2_bytes * g.batches // (2 * sum(g.bytes))
    if not g.batch_axes or budget < 2:
        return blocks
    reach = list(g.extents)
    for at in g.ordered_by(g.heaviest, g.batch_axes):
        reach[at] = min(budget, reach[at])
        budget //= reach[at]
    return reach
