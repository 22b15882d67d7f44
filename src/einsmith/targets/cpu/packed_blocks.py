"""Block sizes for the packed kernel, from the machine's caches."""

from math import isqrt
from sys import maxsize
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.digits import Room, cut
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, product_of
from einsmith.targets.cpu.machine import DRAM, FRESH_BYTES, LINE_BYTES
from einsmith.targets.cpu.members import with_more_members
from einsmith.targets.cpu.tasks import CYCLES_PER_THREAD

# With a block of B, these keep a thread's scratch memory within 10 MiB.
_PACKED_A_BYTES = 5 << 19
_PARTIAL_SUMS_BYTES = 6 << 20

_ROW_UNIT = 24  # a multiple of every full tile's height
_FEW_ROWS = 96
_OUTER_DEPTH = 4  # so little that packing B again costs next to nothing
_CACHED_STRETCH_BYTES = 8 << 20


class Roles(NamedTuple):
    """Which way round the kernel takes the view's operands."""

    a: int  # the tensor whose elements are broadcast
    b: int  # the one that is packed into vectors
    rows: Ids
    columns: Ids  # in the order in which vectors follow them


def is_distant(g: Geometry, tensor: int) -> bool:
    """Whether a tensor comes from so far away that its next block is worth prefetching."""
    return g.bytes[tensor] > max(2 * g.machine.l2_bytes, 2048 * g.batches)


def choose_blocks(g: Geometry, roles: Roles, members: Blocks, threads: int) -> Blocks:
    """MC, NC and KC: B's block stays in L2, beside the blocks of A and C that pass through.

    `members` has the least blocks of the batch.
    """
    m, n, k = g.count(roles.rows), g.count(roles.columns), g.count(g.k)
    l2, size = g.machine.l2_bytes, g.scalar_bytes
    kc, nc = _block_of_b(g, roles, m, n, k)
    row_bytes = max(kc, min(n, nc)) * size  # in a block of A, or of C
    mc = max(_ROW_UNIT, min(l2 // 10 // row_bytes, 512))

    if is_distant(g, C) and g.bytes[C] > 4 * max(g.bytes[A], g.bytes[B]) and k == kc:
        # Writing C is what counts, so a block takes the shape of one stretch of it.
        stretch = min(l2 // 8, 128 << 10) // size
        tall = max(_ROW_UNIT, min(_rows_in_stretch(g, roles.rows, stretch), 4 * mc, 512))
        mc, nc = max(mc, tall), min(nc, max(stretch // min(tall, m), 6 * g.lanes))
    if _compete(g, roles.a, C, roles.rows):
        mc = max(mc, min(l2 // 3 // row_bytes, 1024))
    elif m <= _FEW_ROWS:
        mc = m
    mc = min(mc, _rows_near_each_other(g, roles.rows))

    if (count := product_of(members, g.batch)) > 1:
        mc, nc, kc = _shared_out(g, count, min(mc, m), min(nc, n), kc)

    unit = g.lanes * (6 if g.machine.isa.vector_bytes < LINE_BYTES else 3)  # whole tiles and lines
    is_long = count * m * n * k * size > 64 * CYCLES_PER_THREAD
    if is_long and g.block_count(g.batch, members) < 4 * threads:
        # Leave enough blocks to share out evenly.
        if min(m, nc) < n < 4 * threads * nc and n >= 8 * g.lanes * threads:
            nc = ceil_div(n, ceil_div(n, nc * threads) * threads)
            if len(roles.columns) == 1 and (equal := _equal_block(g, n, nc, threads)):
                nc = unit = equal
        elif n <= nc * threads:
            mc = min(mc, max(_ROW_UNIT, m // (4 * threads)))

    columns = Room(roles.columns, max(nc, 3 * g.lanes), unit, holds_vectors=True)
    blocks = cut(g, (Room(roles.rows, mc, _ROW_UNIT), columns, Room(g.k, kc, 8)))
    blocks = list(map(max, blocks, members))
    most = g.machine.l1_bytes // 2 // member_bytes(g, m, n, k)
    return (
        with_more_members(g, blocks, min(most, g.batches // (8 * threads))) if most > 1 else blocks
    )


def member_bytes(g: Geometry, m: int, n: int, k: int) -> int:
    """Of one product's packed operands and its result."""
    m, n = (ceil_div(x, g.lanes) * g.lanes for x in (m, n))
    return (k * (m + n * g.parts) + m * n) * g.scalar_bytes


def _shared_out(g: Geometry, members: int, mc: int, nc: int, kc: int) -> tuple[int, int, int]:
    """Shrinks the longest side until L2 has room for every member's blocks."""
    sides, least = [mc, nc, kc], (g.lanes, 3 * g.lanes, 16)
    while members * member_bytes(g, *sides) > min(g.machine.l2_bytes * 3 // 5, 2 << 20):
        # Rows are the cheapest to shorten: B is packed once however many blocks they take.
        worth = [side * weight for side, weight in zip(sides, (2, 1, 1), strict=True)]
        if not (longer := [at for at in range(3) if sides[at] > least[at]]):
            break
        at = max(longer, key=worth.__getitem__)
        sides[at] = max(least[at], sides[at] * 2 // 3)
    mc, nc, kc = sides
    return mc, nc, kc


def _equal_block(g: Geometry, n: int, nc: int, threads: int) -> int:
    """A size near `nc` that gives every thread the same number of whole lines, or 0."""
    line = LINE_BYTES // g.scalar_bytes
    sizes = range(max(3 * g.lanes, nc * 2 // 3) // line * line, nc * 3 // 2 + line, line)
    equal = [size for size in sizes if size >= 3 * g.lanes and n % (size * threads) == 0]
    return min(equal, key=lambda size: abs(size - 1.2 * nc), default=0)


def _block_of_b(g: Geometry, roles: Roles, m: int, n: int, k: int) -> tuple[int, int]:
    element_bytes = g.scalar_bytes * g.parts
    room = min(g.machine.l2_bytes * 2 // 5, 640 << 10)
    kc = min(2048 // g.scalar_bytes, 384)
    if _compete(g, A, B, g.k):  # the block must hold a run of each
        kc = kc * 2 if min(m, n) < 1024 else kc * 3 // 2
    if m <= _FEW_ROWS and is_distant(g, roles.b):
        # B is used so few times that fetching it is what counts, and that wants long runs.
        room = (
            max(room, 448 << 10)
            if _compete(g, roles.b, C, roles.columns)
            else min(room * 2 // 3, 160 << 10)
        )
        if g.fastest[roles.b] not in g.k:
            kc = max(min(kc // 4, 3 * m), room // (n * element_bytes), 32)
    kc = min(ceil_div(k, ceil_div(k, kc)) if k > kc * 1.25 else k, 1024)
    return kc, min(room // (kc * element_bytes), 2048)


def _rows_near_each_other(g: Geometry, rows: Ids) -> int:
    """In a large outer product, only so many of the result's fresh pages stay in cache."""
    is_large = g.bytes[C] > max(FRESH_BYTES, 8 * (g.bytes[A] + g.bytes[B]))
    if not is_large or g.count(g.k) > _OUTER_DEPTH:
        return maxsize
    return max(8, _rows_in_stretch(g, rows, _CACHED_STRETCH_BYTES // g.itemsize[C]))


def _rows_in_stretch(g: Geometry, rows: Ids, elements: int) -> int:
    """How many rows the first so many elements of C touch."""
    touched = 1
    for at in g.fastest_first[C]:
        taken = min(g.extents[at], elements)
        elements //= taken
        touched *= taken if at in rows else 1
    return touched


def _compete(g: Geometry, first: int, second: int, ids: Ids) -> bool:
    """Whether two large tensors want different axes of one group innermost."""
    one, other = g.fastest[first], g.fastest[second]
    inside = one != other and one in ids and other in ids
    return inside and is_distant(g, first) and is_distant(g, second)


def least_parts(
    g: Geometry,
    row_ids: Ids,
    counts: tuple[int, int, int],
    mc: int,
    row_bytes: int,
    packed_a_bytes: int,
) -> tuple[int, int]:
    """Into how many ranges the blocks of rows and of columns must go, whatever the threads.

    A task should reuse what it packs, yet its sums and its packed blocks of A must fit in scratch
    memory. `counts` is of blocks of rows, columns and depth; `row_bytes` is of one block's sums,
    for all its members.
    """
    row_blocks, column_blocks, depth_blocks = counts
    rows, columns = row_blocks, column_blocks
    if packed_a_bytes and column_blocks > 1:
        rows = min(rows, max(1, _PACKED_A_BYTES // packed_a_bytes))
    if depth_blocks > 1:
        fitting = max(1, _PARTIAL_SUMS_BYTES // (mc * row_bytes))
        square = max(1, isqrt(fitting * row_bytes // (mc * g.scalar_bytes)))
        rows = min(rows, fitting, max(square, fitting // column_blocks))
        rows = ceil_div(row_blocks, ceil_div(row_blocks, rows))
        columns = min(columns, fitting // rows)
    elif g.bytes[C] > 8 * (g.bytes[A] + g.bytes[B]) and column_blocks > 1:
        # Finish one stretch of the result while its fresh pages are still in cache.
        rows = min(rows, ceil_div(min(256, _rows_near_each_other(g, row_ids)), mc))
    return ceil_div(row_blocks, rows), ceil_div(column_blocks, columns)


def should_bypass_cache(g: Geometry, vector_axis: int, blocks: Blocks) -> bool:
    """Short runs of a large result are written fastest as whole lines, without being read first."""
    size = g.itemsize[C]
    is_far = g.first_level is DRAM and g.bytes[C] > 8 * g.machine.l2_bytes
    has_time_to_prefetch = g.count(g.k) > 128
    if has_time_to_prefetch or not (is_far and g.native[C] and g.machine.isa.streaming_stores):
        return False
    steps = [step for at, step in enumerate(g.strides[C]) if at != vector_axis]
    steps += [blocks[vector_axis] * size, g.extents[vector_axis] * size]
    is_short = g.strides[C][vector_axis] == size and g.run_bytes(C, blocks) < 1024
    return is_short and not any(step % LINE_BYTES for step in steps)


def with_nearby_batches(g: Geometry, blocks: Blocks) -> Blocks:
    """Small matrices follow one another so soon that, to the caches, they are one block."""
    room = g.machine.l2_bytes * g.batches // (2 * sum(g.bytes))
    if not g.batch or room < 2:
        return blocks
    reach = list(g.extents)
    for at in g.ordered_by(g.heaviest, g.batch):
        reach[at] = min(room, reach[at])
        room //= reach[at]
    return reach
