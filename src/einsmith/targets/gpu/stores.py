"""How a tile of results leaves through shared memory (kernels/store.cuh), and at what cost."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir.dtypes import DType
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import C
from einsmith.targets.gpu.cost import STORE_COST, BlockWork, memory_penalty
from einsmith.targets.gpu.devices import LINE_BYTES, VECTOR_BYTES, WARP
from einsmith.targets.gpu.digits import footprint, leading, size_of
from einsmith.targets.gpu.instructions import LaneLayout
from einsmith.targets.gpu.loads import TileSide
from einsmith.targets.gpu.product import GpuProduct

MOST_PADDING = 4  # vectors, at the end of a staged row
_ROWS_TOGETHER = 4


class TileStore(NamedTuple):
    columns: TileSide  # So many are staged at once.
    vector: int
    has_partial_vectors: bool
    run: int  # So many columns of one row are written before the next row's.
    rows_together: int  # A thread writes its column in so many rows.
    work: BlockWork  # for a tile, once it is staged
    memory_penalty: float


def staged_type(product: GpuProduct) -> DType:
    """Returns the type of the staged results, such that each is rounded only once."""
    is_final = not product.reads_result and product.epilogue == TOTAL
    return product.dtypes[C] if is_final else product.sum_type


def plan_store(product: GpuProduct, rows: TileSide, columns: TileSide) -> TileStore:
    """Plans the stores of a tile of these sizes, or of that much of a larger tile."""
    size, span = product.itemsizes[C], columns.span
    first, vector = columns.order.vector_digit(is_second=True), 1
    if first and first.axis == product.unit_axes[C]:
        vector = gcd(product.widths[C], first.radix, span)
    row_digits, column_digits = rows.order.second_digits, columns.order.second_digits

    # Where the result's memory passes from the columns to the rows, the writes can too.
    runs = {span}
    for count in range(1, len(column_digits) if row_digits else 0):
        run = size_of(column_digits[:count])
        if span % run == 0 and run % vector == 0 and abs(row_digits[0].stride(C)) <= run:
            runs.add(run)
    options = []
    for run in runs:
        in_row = min(run, WARP * vector)
        digits = leading(column_digits, in_row) + leading(row_digits, WARP * vector // in_row)
        request = footprint(digits, C, size)
        covered = size_of(digits)
        options.append((request.sector_bytes / covered, request.lines / covered, -run))
    bytes_each, lines_each, negated_run = min(options)
    requests = rows.size * span / vector / WARP

    # Single elements would spend most of their time on finding their places.
    in_request = ceil_div(WARP, -negated_run)
    is_shared = vector == 1 and not product.extras and in_request * _ROWS_TOGETHER <= rows.size
    together = _ROWS_TOGETHER if is_shared else 1
    passes = max(1, WARP * vector * staged_type(product).itemsize / LINE_BYTES)
    written = min(rows.span, rows.order.size) * min(span, columns.order.size)
    times = 2 if product.reads_result else 1
    work = BlockWork(
        0,
        requests * (1 + 1 / together + passes) + times * written * lines_each,
        requests * (8 + 10 / together + (vector + 4) * len(product.extras)),
        times * written * bytes_each * STORE_COST,
    )
    area = footprint(leading(column_digits, span) + leading(row_digits, rows.span), C, size)
    is_partial = bool(first and first.axis.extent % vector)
    return TileStore(
        columns, vector, is_partial, -negated_run, together, work, times * memory_penalty(area)
    )


class Staging(NamedTuple):
    """A thread stages `together` accumulators, `apart` in its registers, as one vector."""

    lanes: LaneLayout
    together: int
    apart: int
    passes: float  # over the banks, for each such store


def plan_staging(
    product: GpuProduct, columns: TileSide, warp_columns: int, lanes: LaneLayout
) -> Staging:
    size, order = staged_type(product).itemsize, columns.order
    if not order.high:
        together = min(lanes.adjacent_columns, max(1, VECTOR_BYTES // size))
        return Staging(lanes, together, 1, max(1, WARP * together * size / LINE_BYTES))
    low, together = size_of(order.low), 1
    if low % (lanes.adjacent_columns * lanes.across) == 0 and warp_columns % low == 0:
        together = gcd(warp_columns // low, size_of(order.high), VECTOR_BYTES // size)
    # Each lane's store falls at the same place in a vector, so eight lanes go at once.
    return Staging(lanes, together, low // lanes.across if together > 1 else 1, 4)


def staging_work(staging: Staging, elements: int) -> BlockWork:
    stores = elements / staging.together / WARP
    return BlockWork(0, stores * staging.passes, stores * (2 + 1.5 * staging.together), 0)


def least_pitch(product: GpuProduct, columns: int) -> int:
    return round_up(columns, max(1, VECTOR_BYTES // staged_type(product).itemsize))


def staging_pitch(product: GpuProduct, staging: Staging, store: TileStore, row_step: int) -> int:
    """Returns the row pitch, in elements, with the fewest bank conflicts in writing and reading.

    Neighbouring lanes write rows `row_step` apart.
    """
    size, lanes, columns = staged_type(product).itemsize, staging.lanes, store.columns
    column_step = lanes.adjacent_columns * size_of(columns.order.high)
    least, unit = least_pitch(product, columns.size), max(1, VECTOR_BYTES // size)

    def passes(pitch: int) -> float:
        standing = map(lanes.place, range(WARP))
        writes = [down * row_step * pitch + across * column_step for down, across in standing]
        places = [divmod(lane * store.vector, store.run) for lane in range(WARP)]
        reads = [row * pitch + column for row, column in places]
        moves = ((writes, staging.together), (reads, store.vector))
        return sum(_bank_passes(tuple(x * size for x in at), n * size) / n for at, n in moves)

    return min((least + padding * unit for padding in range(MOST_PADDING + 1)), key=passes)


@cache
def _bank_passes(addresses: tuple[int, ...], width: int) -> int:
    """Counts a warp's passes over the banks, to move `width` bytes at each lane's address."""
    width = min(max(width, 4), VECTOR_BYTES)
    lanes = LINE_BYTES // width

    def passes(group: Iterable[int]) -> int:
        words = {address // width for address in group}
        return max(Counter(word % lanes for word in words).values())

    return sum(passes(addresses[first : first + lanes]) for first in range(0, WARP, lanes))
