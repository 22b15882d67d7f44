"""Chooses the GEMM kernel's cache blocks, MC, NC and KC, from the machine's caches."""

from math import isqrt
from sys import maxsize
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.digits import BlockBudget, cut
from einsmith.targets.cpu.gemm.batches import with_more_entries
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import DRAM, FRESH_BYTES, LINE_BYTES
from einsmith.targets.cpu.tasks import CYCLES_PER_THREAD

# With a block of B, these keep a thread's scratch memory within 10 MiB.
_PACKED_A_BYTES = 5 << 19
_PARTIAL_SUMS_BYTES = 6 << 20

_ROW_UNIT = 24  # This is a multiple of every full tile's MR.
_FEW_ROWS = 96
_OUTER_PRODUCT_K = 4  # With so short a K, packing B again costs next to nothing.
_CACHED_STRETCH_BYTES = 8 << 20


class GemmRoles(NamedTuple):
    """Which way round the kernel takes the view's operands."""

    a: int  # This tensor's elements are broadcast.
    b: int  # This tensor is packed into vectors.
    rows: Ids
    columns: Ids  # Vectors follow these axes in this order.


def choose_blocks(g: Geometry, roles: GemmRoles, entries: Blocks, threads: int) -> Blocks:
    """Returns blocks such that B's stays in L2, beside those of A and C that pass through.

    `entries` has the least blocks of the batch.
    """
    m, n, k = g.count(roles.rows), g.count(roles.columns), g.count(g.k_axes)
    l2, size = g.machine.l2_bytes, g.scalar_bytes
    kc, nc = _block_of_b(g, roles, m, n, k)
    row_bytes = max(kc, min(n, nc)) * size  # This is a row of a block of A or of C.
    mc = max(_ROW_UNIT, min(l2 // 10 // row_bytes, 512))

    if g.is_beyond_l2(C) and g.bytes[C] > 4 * max(g.bytes[A], g.bytes[B]) and k == kc:
        # Writing C is what counts, so a block takes the shape of one stretch of it.
        stretch = min(l2 // 8, 128 << 10) // size
        tall = max(_ROW_UNIT, min(_rows_in_stretch(g, roles.rows, stretch), 4 * mc, 512))
        mc, nc = max(mc, tall), min(nc, max(stretch // min(tall, m), 6 * g.lanes))
    if _compete(g, roles.a, C, roles.rows):
        mc = max(mc, min(l2 // 3 // row_bytes, 1024))
    elif m <= _FEW_ROWS:
        mc = m
    mc = min(mc, _rows_near_each_other(g, roles.rows))

    if (count := product_of(entries, g.batch_axes)) > 1:
        mc, nc, kc = _fitted_to_l2(g, count, min(mc, m), min(nc, n), kc)

    # This makes whole tiles and whole cache lines.
    unit = g.lanes * (6 if g.machine.isa.vector_bytes < LINE_BYTES else 3)
    is_long = count * m * n * k * size > 64 * CYCLES_PER_THREAD
    if is_long and g.block_count(g.batch_axes, entries) < 4 * threads:
        # Leave enough blocks to share out evenly.
        if min(m, nc) < n < 4 * threads * nc and n >= 8 * g.lanes * threads:
            nc = ceil_div(n, ceil_div(n, nc * threads) * threads)
            if len(roles.columns) == 1 and (equal := _equal_block(g, n, nc, threads)):
                nc = unit = equal
        elif n <= nc * threads:
            mc = min(mc, max(_ROW_UNIT, m // (4 * threads)))

    columns = BlockBudget(roles.columns, max(nc, 3 * g.lanes), unit, holds_vectors=True)
    blocks = cut(g, (BlockBudget(roles.rows, mc, _ROW_UNIT), columns, BlockBudget(g.k_axes, kc, 8)))
    blocks = list(map(max, blocks, entries))
    most = g.machine.l1_bytes // 2 // entry_bytes(g, m, n, k)
    return (
        with_more_entries(g, blocks, min(most, g.batches // (8 * threads))) if most > 1 else blocks
    )


def entry_bytes(g: Geometry, m: int, n: int, k: int) -> int:
    """Returns the bytes of one batch entry's packed operands and result."""
    m, n = (ceil_div(x, g.lanes) * g.lanes for x in (m, n))
    return (k * (m + n * g.parts) + m * n) * g.scalar_bytes


def _fitted_to_l2(g: Geometry, entries: int, mc: int, nc: int, kc: int) -> tuple[int, int, int]:
    """Shrinks the longest side until L2 has room for every batch entry's blocks."""
    sides, least = [mc, nc, kc], (g.lanes, 3 * g.lanes, 16)
    while entries * entry_bytes(g, *sides) > min(g.machine.l2_bytes * 3 // 5, 2 << 20):
        # Rows are the cheapest to shorten: B is packed once however many blocks they take.
        worth = [side * weight for side, weight in zip(sides, (2, 1, 1), strict=True)]
        if not (longer := [at for at in range(3) if sides[at] > least[at]]):
            break
        at = max(longer, key=worth.__getitem__)
        sides[at] = max(least[at], sides[at] * 2 // 3)
    mc, nc, kc = sides
    return mc, nc, kc


def _equal_block(g: Geometry, n: int, nc: int, threads: int) -> int:
    """Returns a size near `nc` that gives all threads equal numbers of whole lines, or 0."""
    line = LINE_BYTES // g.scalar_bytes
    sizes = range(max(3 * g.lanes, nc * 2 // 3) // line * line, nc * 3 // 2 + line, line)
    equal = [size for size in sizes if size >= 3 * g.lanes and n % (size * threads) == 0]
    return min(equal, key=lambda size: abs(size - 1.2 * nc), default=0)


def _block_of_b(g: Geometry, roles: GemmRoles, m: int, n: int, k: int) -> tuple[int, int]:
    element_bytes = g.scalar_bytes * g.parts
    budget = min(g.machine.l2_bytes * 2 // 5, 640 << 10)
    kc = min(2048 // g.scalar_bytes, 384)
    if _compete(g, A, B, g.k_axes):  # The block must hold a run of each operand.
        kc = kc * 2 if min(m, n) < 1024 else kc * 3 // 2
    if m <= _FEW_ROWS and g.is_beyond_l2(roles.b):
        # B is used so few times that fetching it is what counts, and that wants long runs.
        budget = (
            max(budget, 448 << 10)
            if _compete(g, roles.b, C, roles.columns)
            else min(budget * 2 // 3, 160 << 10)
        )
        if g.fastest[roles.b] not in g.k_axes:
            kc = max(min(kc // 4, 3 * m), budget // (n * element_bytes), 32)
    kc = min(ceil_div(k, ceil_div(k, kc)) if k > kc * 1.25 else k, 1024)
    return kc, min(budget // (kc * element_bytes), 2048)


def _rows_near_each_other(g: Geometry, rows: Ids) -> int:
    """Limits the rows of a large outer product to those whose fresh pages stay in cache."""
    is_large = g.bytes[C] > max(FRESH_BYTES, 8 * (g.bytes[A] + g.bytes[B]))
    if not is_large or g.count(g.k_axes) > _OUTER_PRODUCT_K:
        return maxsize
    return max(8, _rows_in_stretch(g, rows, _CACHED_STRETCH_BYTES // g.itemsize[C]))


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
        columns = min(columns, fitting // rows)
    elif g.bytes[C] > 8 * (g.bytes[A] + g.bytes[B]) and column_blocks > 1:
        # Finish one stretch of the result while its fresh pages are still in cache.
        rows = min(rows, ceil_div(min(256, _rows_near_each_other(g, row_ids)), mc))
    return ceil_div(row_blocks, rows), ceil_div(column_blocks, columns)


def wants_non_temporal_stores(g: Geometry, vector_axis: int, blocks: Blocks) -> bool:
    """Short runs of a large result are written fastest as whole lines, without being read first."""
    size = g.itemsize[C]
    is_far = g.first_level is DRAM and g.bytes[C] > 8 * g.machine.l2_bytes
    has_time_to_prefetch = g.count(g.k_axes) > 128
    if has_time_to_prefetch or not (is_far and g.native[C] and g.machine.isa.non_temporal_stores):
        return False
    steps = [step for at, step in enumerate(g.strides[C]) if at != vector_axis]
    steps += [blocks[vector_axis] * size, g.extents[vector_axis] * size]
    is_short = g.strides[C][vector_axis] == size and g.run_bytes(C, blocks) < 1024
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
