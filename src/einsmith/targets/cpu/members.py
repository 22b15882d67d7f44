"""How many matrices of a batch one block of the packed kernel takes."""

from einsmith.integers import ceil_div
from einsmith.targets.cpu.digits import MAX_RAGGED_AXES
from einsmith.targets.cpu.geometry import TENSORS, Blocks, Geometry, product_of
from einsmith.targets.cpu.machine import LINE_BYTES

_MOST_MEMBERS = 256


def interleaved_members(g: Geometry) -> Blocks:
    """Blocks of the batch's axes that use the whole of each line of the larger tensors."""
    blocks = [1] * len(g.extents)
    for tensor in sorted(TENSORS, key=g.bytes.__getitem__, reverse=True):
        if not g.batch or g.bytes[tensor] * 16 < max(g.bytes):
            break
        for at in g.fastest_first[tensor]:
            if (step := g.spacing[tensor][at]) >= LINE_BYTES:
                break
            if at in g.batch:
                room = _MOST_MEMBERS * blocks[at] // product_of(blocks, g.batch)
                wanted, extent = min(ceil_div(LINE_BYTES, step), room), g.extents[at]
                blocks[at] = max(blocks[at], extent if extent < min(2 * wanted, room) else wanted)
    for at in [at for at in g.batch if g.extents[at] % blocks[at]][MAX_RAGGED_AXES:]:
        blocks[at] = 1
    return blocks


def with_more_members(g: Geometry, blocks: Blocks, most: int) -> Blocks:
    """Tiny matrices share the cost of starting a block."""
    blocks = list(blocks)
    for at in g.ordered_by(g.heaviest, g.batch):
        size = blocks[at] * max(1, most // product_of(blocks, g.batch))
        if size < g.extents[at]:
            ragged = sum(g.extents[x] % blocks[x] > 0 for x in g.batch if x != at)
            blocks[at] = size if ragged < MAX_RAGGED_AXES else blocks[at]
            break
        blocks[at] = g.extents[at]
    return blocks
