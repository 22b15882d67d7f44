"""Chooses how many batch entries one block of the GEMM kernel takes."""

from einsmith.integers import ceil_div
from einsmith.targets.cpu.digits import MAX_RAGGED_AXES
from einsmith.targets.cpu.geometry import NEGLIGIBLE, TENSORS, Blocks, Geometry, product_of
from einsmith.targets.cpu.machine import LINE_BYTES

_MOST_ENTRIES = 256


def interleaved_entries(g: Geometry) -> Blocks:
    """Returns the least blocks of the batch that use whole cache lines of the larger tensors."""
    blocks = [1] * len(g.extents)
    for tensor in sorted(TENSORS, key=g.bytes.__getitem__, reverse=True):
        if not g.batch_axes or g.bytes[tensor] * NEGLIGIBLE < max(g.bytes):
            break
        for at in g.fastest_first[tensor]:
            if (step := g.spacing[tensor][at]) >= LINE_BYTES:
                break
            if at in g.batch_axes:
                budget = _MOST_ENTRIES * blocks[at] // product_of(blocks, g.batch_axes)
                wanted, extent = min(ceil_div(LINE_BYTES, step), budget), g.extents[at]
                blocks[at] = max(blocks[at], extent if extent < min(2 * wanted, budget) else wanted)
    for at in [at for at in g.batch_axes if g.extents[at] % blocks[at]][MAX_RAGGED_AXES:]:
        blocks[at] = 1
    return blocks


def with_more_entries(g: Geometry, blocks: Blocks, most: int) -> Blocks:
    """Widens the batch's blocks, so that tiny matrices share the cost of starting a block."""
    blocks = list(blocks)
    for at in g.ordered_by(g.heaviest, g.batch_axes):
        size = blocks[at] * max(1, most // product_of(blocks, g.batch_axes))
        if size < g.extents[at]:
            ragged = sum(g.extents[x] % blocks[x] > 0 for x in g.batch_axes if x != at)
            blocks[at] = size if ragged < MAX_RAGGED_AXES else blocks[at]
            break
        blocks[at] = g.extents[at]
    return blocks
