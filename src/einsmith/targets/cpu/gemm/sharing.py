"""Decides whether threads share their packed blocks of B, or calls do. See shared_blocks.h."""

from collections.abc import Sequence
from math import prod

from einsmith.integers import ceil_div, round_up
from einsmith.planning.view import MAX_EXTRAS, B
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.geometry import Geometry

_BYTES_PER_THREAD = 3 << 20
_MOST_KEPT_BYTES = 128 << 20  # A larger constant is not worth a second copy.
_WORTH_SHARING = 0.02  # Packing B again must take this share of the work.
_COLD_PASSES = 2  # Shared memory is not in the packer's L2, so its lines come in and go out.
_FLAG_UNIT, _BYTES_PER_FLAG = 64 << 10, 8 << 10  # These mirror `flag_bytes` in call.h.

ROWS, COLUMNS = 1, 2  # The groups are the batch, the rows, the columns and K.
TASK_ORDER = [3, 0, 2, 1]  # Tasks that differ only in their rows are neighbours, and so in one L3.


def is_kept(g: Geometry, b: int) -> bool:
    """Says whether that operand stays packed from call to call, if it supplies the vectors."""
    if not g.view.constants[b] or len(g.view.extra_dtypes) == MAX_EXTRAS:
        return False
    columns = g.n_axes if b == B else g.m_axes
    elements = g.batches * round_up(g.count(columns), g.lanes) * g.count(g.k_axes)
    return elements * g.parts * g.scalar_bytes <= _MOST_KEPT_BYTES


def store_bytes(blocks: int, block_bytes: int) -> int:
    """Returns the memory for so many blocks and their flags."""
    payload = blocks * max(block_bytes, _BYTES_PER_FLAG)
    return round_up(payload + 8 * ceil_div(payload, _BYTES_PER_FLAG - 8), _FLAG_UNIT)


def l3s_for(g: Geometry, threads: int) -> int:
    return ceil_div(threads, g.machine.l3_cores)


def partition(
    g: Geometry,
    ways: Sequence[tasks.DivisibleGroup],
    cycles: float,
    threads: int,
    blocks: int,
    block_bytes: int,
) -> tuple[tasks.TaskPartition, int]:
    """Returns the better partition, with sharing or without, and the bytes that each L3 shares.

    B has so many packed blocks. With sharing, a further range of rows only reads them from L3.
    """
    alone, rows = tasks.partition(g.costs, ways, cycles, threads), ways[ROWS]
    sharers, l3s = min(threads, g.machine.l3_cores), l3s_for(g, threads)
    if sharers == 1 or rows.cycles_per_part * min(threads, rows.blocks) < _WORTH_SHARING * cycles:
        return alone, 0
    room = min(g.machine.l3_bytes // 2, sharers * _BYTES_PER_THREAD)
    packed = store_bytes(blocks, block_bytes)
    reading = g.costs.core.exposed_share * blocks * block_bytes / g.costs.memory.l3.bytes_per_cycle
    each = reading + rows.cycles_per_part / sharers * (l3s > 1)
    if each >= rows.cycles_per_part or packed > room * min(l3s, ways[COLUMNS].blocks):
        return alone, 0
    shared = list(ways)
    shared[ROWS] = rows._replace(cycles_per_part=each, cycles_once=_COLD_PASSES * reading)
    least_columns = max(ways[COLUMNS].least_parts, ceil_div(packed, room))
    shared[COLUMNS] = ways[COLUMNS]._replace(least_parts=least_columns)
    added = ways[COLUMNS].cycles_per_part * (least_columns - ways[COLUMNS].least_parts)
    saved = (rows.cycles_per_part - each) * (rows.least_parts - 1)
    together = tasks.partition(g.costs, shared, cycles + added - saved, threads)
    if together.parts[ROWS] == 1 or tasks.ranking_cycles(together) >= tasks.ranking_cycles(alone):
        return alone, 0
    # An L3's tasks may begin and end in the middle of a panel.
    panels = prod(together.parts) // together.parts[ROWS]
    own = ceil_div(blocks, panels) * (ceil_div(panels, l3s) + 1)
    return together, min(store_bytes(min(own, blocks), block_bytes), round_up(room, _FLAG_UNIT))
