"""Candidates for the tiled kernel (tiled.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from einsmith.integers import ceil_div, round_up
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B
from einsmith.targets.gpu import stores
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    SCHEDULERS,
    BlockWork,
    LaunchEstimate,
)
from einsmith.targets.gpu.devices import LINE_BYTES, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.digits import size_of
from einsmith.targets.gpu.instructions import GpuInstruction
from einsmith.targets.gpu.loads import TileSide
from einsmith.targets.gpu.product import NARROW_LIMIT, TENSORS, GpuProduct, count
from einsmith.targets.gpu.schedule import GpuSchedule, Pruned, split_k_note
from einsmith.targets.gpu.sides import SideChooser
from einsmith.targets.gpu.tiled.warps import (
    WarpTile,
    adjacent_rows,
    blocks_by_registers,
    lanes_over,
    warp_options,
)
from einsmith.targets.gpu.tiles import TileGrid

ROW_SIZES = (16, 32, 48, 64, 80, 96, 128, 256)
COLUMN_SIZES = (8, 16, 24, 32, 48, 64, 72, 96, 128, 192, 256)

_GENERIC_TILE, _GENERIC_K = (32, 32), 16
_PLENTY_OF_TILES = 2000
_MOST_STAGED_BYTES = 32 << 10
_MOST_COPIES_ON_AMD = 24  # Each predicate takes two of about a hundred scalar registers.
_MOST_STAGES = 4
_BARRIER_CYCLES = 60


@dataclass(frozen=True, slots=True)
class TiledCandidate:
    grid: TileGrid
    warps: WarpTile
    stages: int
    split_steps: int
    by_registers: int  # how many blocks they let a multiprocessor hold
    resident: int
    estimate: LaunchEstimate

    @property
    def idea(self) -> str:
        k_splits = ceil_div(self.grid.k.tiles, self.split_steps)
        return _idea(self.grid, self.warps) + split_k_note(k_splits)

    @property
    def instruction(self) -> str:
        return self.grid.instruction.kind

    def schedule(self) -> GpuSchedule:
        grid, threads, mfma = self.grid, self.warps.threads, self.grid.instruction.mfma
        adjacent = adjacent_rows(grid.instruction, grid.loads[A], self.warps.rows)
        lanes = lanes_over(grid.instruction, grid.loads[B], self.warps.columns)
        row_step, staged = adjacent * size_of(grid.rows.order.high), _staged(grid)
        pitch = stores.staging_pitch(
            grid.product, staged, grid.staging, grid.store, row_step, lanes
        )
        shape, is_wide = grid.shape(self.resident, self.split_steps, pitch)
        constants = grid.constants(self.stages, _table_steps(self.stages), threads) | {
            "Register": grid.instruction.register,
            "THREADS": threads,
            "BLOCKS_PER_SM": self.by_registers,
            "WARP_ROWS": self.warps.rows,
            "WARP_COLUMNS": self.warps.columns,
            "ADJACENT_ROWS": adjacent,
            "ADJACENT_COLUMNS": lanes.adjacent_columns,
            "STAGED_COLUMNS": staged.size,
        }
        if mfma:
            constants |= {"MFMA_K": mfma.k, "MFMA_TOGETHER": mfma.rows_together}
        warps = f"{_number_of(grid, self.warps)} of {self.warps.rows} x {self.warps.columns}"
        return grid.schedule(
            "tiled",
            f"{self.stages} stage(s); {warps}",
            shape,
            constants=constants,
            is_wide=is_wide,
            blocks=shape["tasks"],
            shared_bytes=_shared_bytes(grid, self.stages, self.split_steps, is_wide, pitch),
            estimate=self.estimate,
            builtin=mfma.builtin if mfma else "",
        )


def _number_of(grid: TileGrid, warps: WarpTile) -> str:
    kind = "wave" if grid.instruction.mfma else "half-wave" if grid.device.gfx else "warp"
    return f"{warps.number} {kind}(s)"


def _idea(grid: TileGrid, warps: WarpTile) -> str:
    return f"tiled {grid.name}, {_number_of(grid, warps)}, {grid.instruction.name}"


def tiled_candidates(sides: SideChooser, splits_k: bool) -> Iterator[TiledCandidate | Pruned]:
    product, instruction = sides.product, sides.instruction
    k_options = [_GENERIC_K] if product.is_generic else _k_sizes(sides, count(product.k))
    k_options = [k for k in k_options if k % instruction.k == 0]
    for rows_size, columns_size in _tiles(product, instruction):
        staged = _staged_columns(product, sides.device, rows_size, columns_size)
        if not (options := warp_options(instruction, rows_size, columns_size, staged)):
            continue
        rows = sides.side(A, rows_size)
        columns = sides.side(B, columns_size, staged if staged < columns_size else None)
        store = sides.store(rows, columns._replace(size=staged))
        for k in map(sides.k, k_options):
            a, b = sides.load(A, rows, k), sides.load(B, columns, k)
            if a is None or b is None:
                continue
            for warps in options:
                lanes = lanes_over(instruction, b, warps.columns)
                staging = stores.plan_staging(product, columns, warps.columns, lanes)
                parts = (rows, columns, k, (a, b), store, staging)
                yield from _priced(
                    TileGrid(product, sides.device, instruction, *parts), warps, splits_k
                )


def _tiles(product: GpuProduct, instruction: GpuInstruction) -> list[tuple[int, int]]:
    if product.is_generic:
        return [_GENERIC_TILE]
    m, n = count(product.m), count(product.n)
    # A small tile of a large matrix reads its operands too often, unless tiles are scarce.
    scarce = count(product.batch) * m * n // _PLENTY_OF_TILES
    least = min(max(1024, min(scarce, 2048)), min(m, 64) * min(n, 64) // 2)
    down, across = instruction.block
    tiles = combinations(_sizes(ROW_SIZES, down, m), _sizes(COLUMN_SIZES, across, n))
    return [x for x in tiles if x[0] * x[1] >= least]


def _sizes(options: tuple[int, ...], unit: int, extent: int) -> list[int]:
    """Returns the sizes that pad little. Most must pad less than the next power of two does."""
    sizes = [size for size in options if size % unit == 0]
    least = min(round_up(extent, size) for size in sizes)
    return [
        size
        for size in sizes
        if round_up(extent, size) <= 1.2 * least + (16 if size < 2 * extent else 0)
        and (size >= 32 or extent < 256)
        and (
            size in (96, 192)
            or size & (size - 1) == 0
            or round_up(extent, size) * 1.05 < round_up(extent, 1 << size.bit_length())
        )
    ]


def _k_sizes(sides: SideChooser, extent: int) -> list[int]:
    """Returns sizes for a step of K: all of a short K, or else usually 64 or 128 bytes."""
    instruction = sides.instruction
    unit, size = max(instruction.k, 4), instruction.element.itemsize
    k_options = sorted({max(unit, 64 // size), max(unit, 128 // size)})
    if extent <= max(192 // size, unit) and extent <= 6 * unit:
        in_steps = [
            x for x in k_options if x < extent and sides.device.gfx
        ]  # with fewer copies each
        return [round_up(extent, unit), *in_steps]
    padded = round_up(extent, k_options[-1])
    return k_options + [
        x for x in (3 * unit,) if x * size <= 192 and round_up(extent, x) * 1.05 < padded
    ]


def _staged_columns(product: GpuProduct, device: Device, rows: int, columns: int) -> int:
    """Returns how many columns are staged at once: all, unless they would crowd AMD's LDS."""
    row_bytes = rows * stores.staged_type(product).itemsize
    while device.gfx and columns * row_bytes > _MOST_STAGED_BYTES and columns % 32 == 0:
        columns //= 2
    return columns


def _staged(grid: TileGrid) -> TileSide:
    size = _staged_columns(grid.product, grid.device, grid.rows.size, grid.columns.size)
    return grid.columns._replace(size=size)


def _table_steps(stages: int) -> int:
    return 1 if stages == 1 else _MOST_STAGES


def _shared_bytes(grid: TileGrid, stages: int, steps: int, is_wide: bool, pitch: int) -> int:
    stage = sum(load.tile_bytes(grid.instruction) for load in grid.loads)
    staged = grid.rows.size * pitch * stores.staged_type(grid.product).itemsize
    tables = grid.table_bytes(_table_steps(stages), grid.rows.size + grid.columns.size, is_wide)
    return tables + max(min(stages, steps) * stage, staged)


def _priced(grid: TileGrid, warps: WarpTile, splits_k: bool) -> Iterator[TiledCandidate | Pruned]:
    product, device, threads = grid.product, grid.device, warps.threads
    may_be_wide = max(map(product.span, TENSORS)) >= NARROW_LIMIT // 8
    held = sum(load.copies(threads) * load.registers_per_copy(product) for load in grid.loads)
    is_one_step = grid.k.tiles == 1 and not product.is_generic
    copies = max(load.copies(threads) for load in grid.loads)
    if device.gfx and copies > _MOST_COPIES_ON_AMD:
        yield Pruned(_idea(grid, warps), f"needs {copies} copies a thread, each with its mask")
        return
    if is_one_step:
        registers = max(warps.registers, held + 2 * copies) + 24
    else:
        # The compiler interleaves a few look-ups with their copies, but keeps many in registers.
        is_tight = product.bounds or grid.instruction.kind == "MMA_TF32"
        are_many = copies > (24 if is_tight else 32)
        looked_up = 4 * copies if are_many else min(2 * copies, 24)
        registers = warps.registers + held + 40 + looked_up
    registers += 4 * len(product.bounds) + (16 + 4 * len(product.extras)) * (
        product.epilogue != TOTAL
    )
    if not device.gfx and grid.instruction.kind != "FMA":
        # Masks and copies crowd a tensor core's fragments, which need registers in aligned groups.
        are_crowded = sum(load.copies(threads) for load in grid.loads) > 16 and registers > 255
        registers += 8 * bool(product.bounds or are_crowded)
    if not (by_registers := blocks_by_registers(device, grid.instruction, warps, registers)):
        yield Pruned(_idea(grid, warps), f"needs about {registers} registers a thread")
        return

    # The number of stages depends on the tile alone, so that other extents need no other kernel.
    stage_bytes = sum(load.tile_bytes(grid.instruction) for load in grid.loads)
    room = device.block_shared_bytes // min(by_registers, 4)
    stages = (
        1 if is_one_step else 2 if held else max(3, min(_MOST_STAGES, (room - 8192) // stage_bytes))
    )
    size = stores.staged_type(product).itemsize
    pitch = stores.least_pitch(product, _staged(grid).size) + stores.MOST_PADDING * 16 // size
    if (
        needed := _shared_bytes(grid, stages, grid.k.tiles, True, pitch)
    ) > device.block_shared_bytes:
        yield Pruned(_idea(grid, warps), f"needs {needed >> 10} KiB of shared memory")
        return
    shared = (
        _shared_bytes(grid, stages, grid.k.tiles, may_be_wide, pitch) + device.reserved_shared_bytes
    )
    resident = min(by_registers, device.shared_bytes // shared, device.resident_threads // threads)

    step, ends = _step_work(grid, warps), _prologue_and_epilogue_work(grid, warps)
    # Few warps cannot fill every scheduler, and one warp cannot fill its own.
    share = min(threads / device.lanes / SCHEDULERS * 0.8, 0.92)
    step_alone = max(
        step.cycles(device) / share + _BARRIER_CYCLES, MEMORY_LATENCY_CYCLES / max(stages - 1, 1)
    )
    ends_alone = BLOCK_START_CYCLES + MEMORY_LATENCY_CYCLES + 1.5 * ends.cycles(device) / share
    for steps in grid.split_steps(resident, splits_k):
        alone = ends_alone + max(step.cycles(device) / share, (steps - 1) * step_alone)
        estimate = grid.estimate(resident, steps, ends.plus(step, steps), alone)
        yield TiledCandidate(grid, warps, stages, steps, by_registers, resident, estimate)


def _step_work(grid: TileGrid, warps: WarpTile) -> BlockWork:
    instruction, k = grid.instruction, grid.k.size
    products = grid.rows.size * grid.columns.size * k
    size = instruction.element.itemsize
    read = warps.number * (warps.rows + warps.columns) * k  # elements
    passes = read * size / LINE_BYTES
    if instruction.kind == "FMA":
        # Lanes share what they read, but a wide read takes two passes however little is distinct.
        instructions = products * instruction.real_products / WARP + 2 * passes
        passes *= 2.5
    elif instruction.mfma:
        # A read of under four bytes a lane takes as long as one of four, and must then be packed.
        instructions = passes = 0
        for load, rows in zip(grid.loads, (warps.rows, warps.columns), strict=True):
            width = VECTOR_BYTES if load.k_major else adjacent_rows(instruction, load, rows) * size
            own = warps.number * rows * k * size / LINE_BYTES
            passes += own * max(1, 4 / width)
            instructions += own * (4 / width + (size == 2 and not load.k_major))
        instructions += 2 * products / (instruction.mfma.side**2 * instruction.mfma.k)
    else:
        instructions = products * instruction.real_products / (16 * 8 * instruction.k)
        instructions += passes / 4 if size == 2 else read / WARP * (1 + (size == 4))
    arithmetic = products / instruction.rate
    if instruction.accumulator.itemsize > size >= 4:
        arithmetic = max(arithmetic, read * size / 4 / 16) + read / 64  # 16 conversions a cycle
    tabulating = ceil_div(4 * k, WARP) / 4 * (20 + 12 * len(grid.k.order.digits))
    work = BlockWork(arithmetic, passes, instructions + 30 * warps.threads / WARP + tabulating, 0)
    return work.plus(grid.loads[A].work).plus(grid.loads[B].work)


def _prologue_and_epilogue_work(grid: TileGrid, warps: WarpTile) -> BlockWork:
    """Returns the work of the prologue and the epilogue."""
    tabulating = sum(
        ceil_div(side.size, WARP) * (40 + 12 * len(side.order.digits))
        for side in (grid.rows, grid.columns)
    )
    sums = warps.rows * warps.columns // grid.instruction.lanes.number
    starting = warps.threads / WARP * (200 + sums + 1.5 * warps.rows + 12 * len(grid.product.batch))
    staging = stores.staging_work(grid.staging, grid.rows.size * grid.columns.size)
    return (
        BlockWork(0, 0, tabulating + starting, 0)
        .plus(staging)
        .plus(grid.store.work, grid.columns.size // _staged(grid).size)
    )
