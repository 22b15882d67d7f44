"""Candidates for Hopper's kernel (kernels/hopper.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.gpu import stores
from einsmith.targets.gpu.cost import (
    BLOCK_START,
    MEMORY_LATENCY,
    Estimate,
    Work,
    estimate_launch,
    with_sum_of_parts,
)
from einsmith.targets.gpu.devices import LINE_BYTES, MAX_BLOCKS, REGISTERS
from einsmith.targets.gpu.digits import plain_order, size_of
from einsmith.targets.gpu.loads import BOX, Load, Tiling
from einsmith.targets.gpu.product import Axes, count
from einsmith.targets.gpu.schedule import Fields, Pruned, Schedule
from einsmith.targets.gpu.sides import Sides
from einsmith.targets.gpu.tiles import Grid

WARPGROUP = 128
ROW_SIZES = (64, 128, 192)
COLUMN_SIZES = (64, 128, 192, 256)
STAGED_COLUMNS = 64

_STAGE_ALIGNMENT = 1024
_LEAST_STAGES, _MOST_STAGES = 3, 6
_HALF_RING = WARPGROUP // BOX  # steps of the depth that a producer tabulates in one go
_HELD_REGISTERS = 40
_LEAST_REGISTERS = 128
_REGISTERS_BESIDE_SUMS = {False: 48, True: 32}  # at launch, by whether a consumer then takes more
# By the numbers of producers and consumers: what each of them takes of the launch's registers.
# In other teams a consumer's equal share is enough.
_REGISTERS = {(1, 2): (72, 216), (2, 2): (88, 168)}
_REGISTERS_WITH_FEWER_SUMS = _REGISTERS | {(1, 2): (120, 192)}  # in all but the widest tiles


@dataclass(frozen=True, slots=True)
class Candidate:
    grid: Grid
    part_steps: int
    estimate: Estimate

    @property
    def idea(self) -> str:
        parts = ceil_div(self.grid.depth.tiles, self.part_steps)
        return _idea(self.grid) + (f", depth in {parts} parts" if parts > 1 else "")

    @property
    def instruction(self) -> str:
        return self.grid.instruction.kind

    def schedule(self) -> Schedule:
        grid, producers = self.grid, _producers(self.grid)
        consumers, pitch = grid.rows.size // BOX, _staging_pitch(grid)
        shares = _REGISTERS if grid.columns.size == COLUMN_SIZES[-1] else _REGISTERS_WITH_FEWER_SUMS
        registers = shares.get((producers, consumers), (0, 0))
        shape, is_wide = grid.shape(1, self.part_steps, pitch)
        stages = _stages(grid, pitch, is_wide)
        constants: Fields = grid.constants(stages, _HALF_RING, producers * WARPGROUP) | {
            "THREADS": (producers + consumers) * WARPGROUP,
            "PRODUCER_REGISTERS": registers[0],
            "CONSUMER_REGISTERS": registers[1],
            "WARP_ROWS": 16,
            "WARP_COLUMNS": grid.columns.size,
            "ADJACENT_ROWS": 1,
            "ADJACENT_COLUMNS": grid.instruction.lanes.adjacent_columns,
            "STAGED_COLUMNS": STAGED_COLUMNS,
        }
        for name, load in zip(("OperandA", "OperandB"), grid.loads, strict=True):
            constants[name]["AT_ONCE"] = _copies_at_once(grid, load)
        tile = (
            f"{grid.name} in {stages} stages; {producers} producer(s) and {consumers} "
            f"consumer(s), on {grid.instruction.name}"
        )
        return Schedule(
            "hopper",
            grid.product,
            grid.device,
            constants,
            shape,
            is_wide,
            blocks=min(shape["tasks"], grid.device.multiprocessors),
            shared_bytes=_shared_bytes(grid, stages, is_wide, pitch),
            k_splits=shape["tasks"] // grid.tiles,
            estimate=self.estimate,
            facts={"tile": tile} | grid.facts(),
            extra_spacings=grid.extra_spacings,
            tensor_maps=tuple(load.tensor_map for load in grid.loads),
        )


def _idea(grid: Grid) -> str:
    boxed = sum(load.copy == "BOXES" for load in grid.loads)
    return f"hopper {grid.name}, {boxed} operand(s) by TMA, {grid.instruction.name}"


def _producers(grid: Grid) -> int:
    """Copies through registers need more threads, to keep enough bytes on their way."""
    return 2 if any(load.registers_per_copy(grid.product) for load in grid.loads) else 1


def _copies(grid: Grid, load: Load) -> int:
    return load.rows * BOX // load.vector // (_producers(grid) * WARPGROUP)


def _copies_at_once(grid: Grid, load: Load) -> int:
    copies, each = _copies(grid, load), load.registers_per_copy(grid.product)
    return ceil_div(
        copies, ceil_div(copies, _HELD_REGISTERS // max(each, 2 + len(grid.product.bounds)))
    )


def _staging_pitch(grid: Grid) -> int:
    staged, row_step = grid.columns._replace(size=STAGED_COLUMNS), size_of(grid.rows.order.high)
    return stores.staging_pitch(
        grid.product, staged, grid.staging, grid.store, row_step, grid.instruction.lanes
    )


def _shared_bytes(grid: Grid, stages: int, is_wide: bool, pitch: int) -> int:
    """`Shared` in the kernel, room to align it, and the staged results."""
    stage = sum(load.tile_bytes(grid.instruction) for load in grid.loads) + 16
    positions = grid.rows.size // BOX * (BOX + grid.columns.size)
    staged = grid.rows.size * pitch * stores.staged_type(grid.product).itemsize
    return (
        _STAGE_ALIGNMENT
        + stages * stage
        + grid.table_bytes(_HALF_RING, positions, is_wide)
        + staged
    )


def _stages(grid: Grid, pitch: int, is_wide: bool) -> int:
    """As many as fit."""
    none, one = (_shared_bytes(grid, stages, is_wide, pitch) for stages in (0, 1))
    return min(_MOST_STAGES, (grid.device.block_shared_bytes - none) // (one - none))


def candidates(sides: Sides, splits: bool) -> Iterator[Candidate | Pruned]:
    product = sides.product
    if (
        product.is_generic
        or min(count(product.m), count(product.n)) < BOX // 2
        or count(product.k) < BOX
    ):
        return
    depths = _with_boxes(sides.depth(BOX), product.k, (A, B))
    sizes = [size for size in ROW_SIZES if size < count(product.m) + BOX]
    all_rows = [x for size in sizes for x in _with_boxes(sides.side(A, size, BOX), product.m, (A,))]
    for size in [size for size in COLUMN_SIZES if size < count(product.n) + BOX]:
        all_columns = _with_boxes(sides.side(B, size, STAGED_COLUMNS), product.n, (B,))
        for rows, columns, depth in combinations(all_rows, all_columns, depths):
            a, b = sides.load(A, rows, depth), sides.load(B, columns, depth)
            if a and b and min(a.vector, b.vector) >= 4:
                store = sides.store(rows._replace(size=BOX), columns._replace(size=STAGED_COLUMNS))
                staging = stores.plan_staging(
                    product, columns, STAGED_COLUMNS, sides.instruction.lanes
                )
                parts = (rows, columns, depth, (a, b), store, staging)
                yield from _priced(Grid(product, sides.device, sides.instruction, *parts), splits)


def _with_boxes(best: Tiling, axes: Axes, operands: tuple[int, ...]) -> list[Tiling]:
    """Adds the orders in which a tile is made of boxes."""
    boxed = [best._replace(order=plain_order(axes, x, BOX)) for x in operands if len(axes) <= 2]
    return list(dict.fromkeys([*boxed, best] if len(axes) > 1 else boxed))


def _priced(grid: Grid, splits: bool) -> Iterator[Candidate | Pruned]:
    product, device, columns = grid.product, grid.device, grid.columns.size
    rows, consumers = grid.rows.size, grid.rows.size // BOX
    team = (_producers(grid), consumers)
    share = REGISTERS // (sum(team) * WARPGROUP)
    needed = max(columns // 2 + _REGISTERS_BESIDE_SUMS[team in _REGISTERS], _LEAST_REGISTERS)
    if needed > share:
        yield Pruned(_idea(grid), f"has {share} and needs {needed} registers a thread")
        return
    pitch = _staging_pitch(grid)
    if _stages(grid, pitch, is_wide=True) < _LEAST_STAGES:
        yield Pruned(_idea(grid), f"has no room for {_LEAST_STAGES} stages in shared memory")
        return
    stages = _stages(grid, pitch, is_wide=False)

    read = consumers * (BOX + columns) * BOX * 2 / LINE_BYTES
    step = Work(rows * columns * BOX / grid.instruction.rate, read, 300, 0)
    step = step.plus(grid.loads[A].work).plus(grid.loads[B].work)
    # A producer waits for each lot of copies that goes through its registers.
    threads = _producers(grid) * WARPGROUP
    waits = sum(
        ceil_div(_copies(grid, load), _copies_at_once(grid, load))
        for load in grid.loads
        if load.registers_per_copy(product)
    )
    producing = waits * MEMORY_LATENCY * 0.6 + 2.5 * step.instructions / (threads / 32)
    step_alone = max(step.cycles(device), producing, 2 * MEMORY_LATENCY / (stages - 1))
    lots = consumers * columns // STAGED_COLUMNS
    ends = stores.staging_work(grid.staging, rows * columns).plus(grid.store.work, lots)
    ends_alone = BLOCK_START / 2 + 2 * ends.cycles(device) + 200 * lots / consumers

    for steps in grid.part_steps(1, splits):
        parts = ceil_div(grid.depth.tiles, steps)
        if grid.tiles * parts <= MAX_BLOCKS:
            waves = ceil_div(grid.tiles * parts, device.multiprocessors)
            alone = ends_alone + steps * step_alone + (BLOCK_START + MEMORY_LATENCY) / waves
            work, traffic = ends.plus(step, steps), grid.traffic(1, parts)
            estimate = estimate_launch(device, grid.tiles * parts, 1, work, alone, *traffic)
            estimate = with_sum_of_parts(estimate, device, parts, product.bytes[C])
            yield Candidate(grid, steps, estimate)
