"""Candidates for Hopper's kernel (hopper.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from functools import partial
from itertools import product as combinations

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B
from einsmith.targets.gpu import stores
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    BlockWork,
    LaunchEstimate,
)
from einsmith.targets.gpu.devices import LINE_BYTES, REGISTERS
from einsmith.targets.gpu.digits import plain_order
from einsmith.targets.gpu.loads import BOX, TileLoad, TileSide
from einsmith.targets.gpu.product import AxisGroup, count
from einsmith.targets.gpu.schedule import Fields, GpuCandidate, GpuSchedule, Pruned
from einsmith.targets.gpu.sides import SideChooser
from einsmith.targets.gpu.tiles import TileGrid

WARPGROUP = 128
ROW_SIZES = (64, 128, 192)
COLUMN_SIZES = (64, 128, 192, 256)
STAGED_COLUMNS = 64

_STAGE_ALIGNMENT = 1024
_LEAST_STAGES, _MOST_STAGES = 3, 6
_TABLE_STEPS = WARPGROUP // BOX  # A producer tabulates this many steps of K at once.
_HELD_REGISTERS = 40
_LEAST_REGISTERS = 128
_REGISTERS_BESIDE_SUMS = {False: 48, True: 32}  # at launch, by whether a consumer then takes more
# These are a producer's and a consumer's registers, by the numbers of producers and consumers.
# With other numbers, an equal share is enough for a consumer.
_REGISTERS = {(1, 2): (72, 216), (2, 2): (88, 168)}
_REGISTERS_WITH_FEWER_SUMS = _REGISTERS | {(1, 2): (120, 192)}  # in all but the widest tiles


def _idea(grid: TileGrid) -> str:
    boxed = sum(load.copy == "TMA" for load in grid.loads)
    return f"hopper {grid.name}, {boxed} operand(s) by TMA, {grid.instruction.name}"


def _producers(grid: TileGrid) -> int:
    """Counts the producers. Copies through registers need two, to keep enough bytes in flight."""
    return 2 if any(load.registers_per_copy(grid.product) for load in grid.loads) else 1


def _copies(grid: TileGrid, load: TileLoad) -> int:
    return load.rows * BOX // load.vector // (_producers(grid) * WARPGROUP)


def _copies_at_once(grid: TileGrid, load: TileLoad) -> int:
    copies, each = _copies(grid, load), load.registers_per_copy(grid.product)
    most = _HELD_REGISTERS // max(each, 2 + len(grid.product.bounds))
    return ceil_div(copies, ceil_div(copies, most))


def _shared_bytes(grid: TileGrid, stages: int, is_wide: bool, pitch: int) -> int:
    """Returns the size of the kernel's `Shared`, the room to align it, and the staged results."""
    positions = grid.rows.size // BOX * (BOX + grid.columns.size)
    tables = grid.table_bytes(_TABLE_STEPS, positions, is_wide)
    return _STAGE_ALIGNMENT + stages * (grid.stage_bytes + 16) + tables + grid.staged_bytes(pitch)


def _stages(grid: TileGrid, pitch: int, is_wide: bool) -> int:
    """Returns as many stages as fit in shared memory."""
    none, one = (_shared_bytes(grid, stages, is_wide, pitch) for stages in (0, 1))
    return min(_MOST_STAGES, (grid.device.block_shared_bytes - none) // (one - none))


def hopper_candidates(sides: SideChooser, splits_k: bool) -> Iterator[GpuCandidate | Pruned]:
    product, device, instruction = sides.product, sides.device, sides.instruction
    m, n = count(product.m), count(product.n)
    if product.is_generic or min(m, n) < BOX // 2 or count(product.k) < BOX:
        return
    k_options = _with_box_orders(sides.k(BOX), product.k, (A, B))
    best_rows = [sides.side(A, size, BOX) for size in ROW_SIZES if size < m + BOX]
    all_rows = [x for best in best_rows for x in _with_box_orders(best, product.m, (A,))]
    for size in [size for size in COLUMN_SIZES if size < n + BOX]:
        all_columns = _with_box_orders(sides.side(B, size, STAGED_COLUMNS), product.n, (B,))
        for rows, columns, k in combinations(all_rows, all_columns, k_options):
            a, b = sides.load(A, rows, k), sides.load(B, columns, k)
            if a and b and min(a.vector, b.vector) >= 4:
                store = sides.store(rows._replace(size=BOX), columns._replace(size=STAGED_COLUMNS))
                staging = stores.plan_staging(product, columns, STAGED_COLUMNS, instruction.lanes)
                parts = (rows, columns, k, (a, b), store, staging)
                yield from _priced(TileGrid(product, device, instruction, *parts), splits_k)


def _with_box_orders(best: TileSide, axes: AxisGroup, operands: tuple[int, ...]) -> list[TileSide]:
    """Adds the orders in which a tile is made of TMA's boxes."""
    boxed = [best._replace(order=plain_order(axes, x, BOX)) for x in operands if len(axes) <= 2]
    return list(dict.fromkeys([*boxed, best] if len(axes) > 1 else boxed))


def _priced(grid: TileGrid, splits_k: bool) -> Iterator[GpuCandidate | Pruned]:
    product, device, columns = grid.product, grid.device, grid.columns.size
    rows, consumers = grid.rows.size, grid.rows.size // BOX
    roles = (_producers(grid), consumers)
    share = REGISTERS // (sum(roles) * WARPGROUP)
    needed = max(columns // 2 + _REGISTERS_BESIDE_SUMS[roles in _REGISTERS], _LEAST_REGISTERS)
    if needed > share:
        yield Pruned(_idea(grid), f"has {share} and needs {needed} registers a thread")
        return
    pitch = grid.staging_pitch()
    if _stages(grid, pitch, is_wide=True) < _LEAST_STAGES:
        yield Pruned(_idea(grid), f"has no room for {_LEAST_STAGES} stages in shared memory")
        return
    stages = _stages(grid, pitch, is_wide=False)

    read = consumers * (BOX + columns) * BOX * 2 / LINE_BYTES
    step = grid.step_work(BlockWork(rows * columns * BOX / grid.instruction.rate, read, 300))
    # A producer waits for each batch of copies that goes through its registers.
    threads = _producers(grid) * WARPGROUP
    waits = sum(
        ceil_div(_copies(grid, load), _copies_at_once(grid, load))
        for load in grid.loads
        if load.registers_per_copy(product)
    )
    producing = waits * MEMORY_LATENCY_CYCLES * 0.6 + 2.5 * step.instructions / (threads / 32)
    step_alone = max(step.cycles(device), producing, 2 * MEMORY_LATENCY_CYCLES / (stages - 1))
    passes = consumers * columns // STAGED_COLUMNS
    ends = stores.staging_work(grid.staging, rows * columns).plus(grid.store.work, passes)
    ends_alone = BLOCK_START_CYCLES / 2 + 2 * ends.cycles(device) + 200 * passes / consumers

    for steps in grid.split_steps(1, splits_k):
        waves = ceil_div(grid.tiles * ceil_div(grid.k.tiles, steps), device.multiprocessors)
        starting = (BLOCK_START_CYCLES + MEMORY_LATENCY_CYCLES) / waves
        alone = ends_alone + steps * step_alone + starting
        estimate = grid.estimate(1, steps, ends.plus(step, steps), alone)
        schedule = partial(_schedule, grid, steps, pitch, estimate)
        yield GpuCandidate("hopper", "WGMMA", estimate, partial(_idea, grid), schedule)


def _schedule(grid: TileGrid, steps: int, pitch: int, estimate: LaunchEstimate) -> GpuSchedule:
    producers, consumers = _producers(grid), grid.rows.size // BOX
    shares = _REGISTERS if grid.columns.size == COLUMN_SIZES[-1] else _REGISTERS_WITH_FEWER_SUMS
    registers = shares.get((producers, consumers), (0, 0))
    shape, is_wide = grid.shape(1, steps, pitch)
    stages = _stages(grid, pitch, is_wide)
    constants: Fields = grid.constants(stages, _TABLE_STEPS, producers * WARPGROUP) | {
        "THREADS": (producers + consumers) * WARPGROUP,
        "PRODUCER_REGISTERS": registers[0],
        "CONSUMER_REGISTERS": registers[1],
        "WARP_ROWS": 16,
        "WARP_COLUMNS": grid.columns.size,
        "ADJACENT_ROWS": 1,
    }
    for name, load in zip(("OperandA", "OperandB"), grid.loads, strict=True):
        constants[name]["AT_ONCE"] = _copies_at_once(grid, load)
    return grid.schedule(
        "hopper",
        f"{stages} stages; {producers} producer(s) and {consumers} consumer(s)",
        shape=shape,
        constants=constants,
        is_wide=is_wide,
        blocks=min(shape["tasks"], grid.device.multiprocessors),
        shared_bytes=_shared_bytes(grid, stages, is_wide, pitch),
        estimate=estimate,
        tensor_maps=tuple(load.tensor_map for load in grid.loads),
    )
