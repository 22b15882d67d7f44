"""Candidates for the tiled kernel (kernels/tiled.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from einsmith.integers import ceil_div, round_up
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B, C
from einsmith.targets.gpu import stores
from einsmith.targets.gpu.cost import (
    BLOCK_START,
    MEMORY_LATENCY,
    SCHEDULERS,
    Estimate,
    Work,
    estimate_launch,
    with_sum_of_parts,
)
from einsmith.targets.gpu.devices import LINE_BYTES, MAX_BLOCKS, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.digits import size_of
from einsmith.targets.gpu.instructions import Instruction
from einsmith.targets.gpu.loads import Tiling
from einsmith.targets.gpu.product import NARROW_LIMIT, TENSORS, Product, count
from einsmith.targets.gpu.schedule import Pruned, Schedule
from einsmith.targets.gpu.sides import Sides
from einsmith.targets.gpu.tiles import Grid
from einsmith.targets.gpu.warps import (
    Warps,
    adjacent_rows,
    blocks_by_registers,
    lanes_over,
    warp_options,
)

ROW_SIZES = (16, 32, 48, 64, 80, 96, 128, 256)
COLUMN_SIZES = (8, 16, 24, 32, 48, 64, 72, 96, 128, 192, 256)

_GENERIC_TILE, _GENERIC_DEPTH = (32, 32), 16
_PLENTY_OF_TILES = 2000
_MOST_STAGED_BYTES = 32 << 10
_MOST_COPIES_ON_AMD = 24  # their masks take two scalar registers each, of about a hundred
_MOST_STAGES = 4
_BARRIER_CYCLES = 60


@dataclass(frozen=True, slots=True)
class Candidate:
    grid: Grid
    warps: Warps
    stages: int
    part_steps: int
    by_registers: int  # how many blocks they let a multiprocessor hold
    resident: int
    estimate: Estimate

    @property
    def idea(self) -> str:
        parts = ceil_div(self.grid.depth.tiles, self.part_steps)
        return _idea(self.grid, self.warps) + (f", depth in {parts} parts" if parts > 1 else "")

    @property
    def instruction(self) -> str:
        return self.grid.instruction.kind

    def schedule(self) -> Schedule:
        grid, threads, mfma = self.grid, self.warps.threads, self.grid.instruction.mfma
        adjacent = adjacent_rows(grid.instruction, grid.loads[A], self.warps.rows)
        lanes = lanes_over(grid.instruction, grid.loads[B], self.warps.columns)
        row_step, staged = adjacent * size_of(grid.rows.order.high), _staged(grid)
        pitch = stores.staging_pitch(
            grid.product, staged, grid.staging, grid.store, row_step, lanes
        )
        shape, is_wide = grid.shape(self.resident, self.part_steps, pitch)
        constants = grid.constants(self.stages, _half_ring(self.stages), threads) | {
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
            constants |= {"MFMA_DEPTH": mfma.depth, "MFMA_TOGETHER": mfma.rows_together}
        tile = (
            f"{grid.name} in {self.stages} stage(s); {_number_of(grid, self.warps)} of "
            f"{self.warps.rows} x {self.warps.columns}, on {grid.instruction.name}"
        )
        return Schedule(
            "tiled",
            grid.product,
            grid.device,
            constants,
            shape,
            is_wide,
            blocks=shape["tasks"],
            shared_bytes=_shared_bytes(grid, self.stages, self.part_steps, is_wide, pitch),
            k_splits=shape["tasks"] // grid.tiles,
            estimate=self.estimate,
            facts={"tile": tile} | grid.facts(),
            extra_spacings=grid.extra_spacings,
            builtin=mfma.builtin if mfma else "",
        )


def _number_of(grid: Grid, warps: Warps) -> str:
    kind = "wave" if grid.instruction.mfma else "half-wave" if grid.device.gfx else "warp"
    return f"{warps.number} {kind}(s)"


def _idea(grid: Grid, warps: Warps) -> str:
    return f"tiled {grid.name}, {_number_of(grid, warps)}, {grid.instruction.name}"


def candidates(sides: Sides, splits: bool) -> Iterator[Candidate | Pruned]:
    product, instruction = sides.product, sides.instruction
    depths = [_GENERIC_DEPTH] if product.is_generic else _depths(sides, count(product.k))
    depths = [depth for depth in depths if depth % instruction.depth == 0]
    for rows_size, columns_size in _tiles(product, instruction):
        staged = _staged_columns(product, sides.device, rows_size, columns_size)
        if not (options := warp_options(instruction, rows_size, columns_size, staged)):
            continue
        rows = sides.side(A, rows_size)
        columns = sides.side(B, columns_size, staged if staged < columns_size else None)
        store = sides.store(rows, columns._replace(size=staged))
        for depth in map(sides.depth, depths):
            a, b = sides.load(A, rows, depth), sides.load(B, columns, depth)
            if a is None or b is None:
                continue
            for warps in options:
                lanes = lanes_over(instruction, b, warps.columns)
                staging = stores.plan_staging(product, columns, warps.columns, lanes)
                parts = (rows, columns, depth, (a, b), store, staging)
                yield from _priced(Grid(product, sides.device, instruction, *parts), warps, splits)


def _tiles(product: Product, instruction: Instruction) -> list[tuple[int, int]]:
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
    """Those that pad little. One that is no power of two must pad less than the next that is."""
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


def _depths(sides: Sides, extent: int) -> list[int]:
    """A short depth is one step. A long one takes 64 or 128 bytes a step, unless that pads much."""
    instruction = sides.instruction
    unit, size = max(instruction.depth, 4), instruction.element.itemsize
    depths = sorted({max(unit, 64 // size), max(unit, 128 // size)})
    if extent <= max(192 // size, unit) and extent <= 6 * unit:
        in_steps = [x for x in depths if x < extent and sides.device.gfx]  # with fewer copies each
        return [round_up(extent, unit), *in_steps]
    padded = round_up(extent, depths[-1])
    return depths + [
        x for x in (3 * unit,) if x * size <= 192 and round_up(extent, x) * 1.05 < padded
    ]


def _staged_columns(product: Product, device: Device, rows: int, columns: int) -> int:
    """A tile leaves a part at a time, if it would take much of AMD's small LDS."""
    row_bytes = rows * stores.staged_type(product).itemsize
    while device.gfx and columns * row_bytes > _MOST_STAGED_BYTES and columns % 32 == 0:
        columns //= 2
    return columns


def _staged(grid: Grid) -> Tiling:
    size = _staged_columns(grid.product, grid.device, grid.rows.size, grid.columns.size)
    return grid.columns._replace(size=size)


def _half_ring(stages: int) -> int:
    return 1 if stages == 1 else _MOST_STAGES


def _shared_bytes(grid: Grid, stages: int, steps: int, is_wide: bool, pitch: int) -> int:
    stage = sum(load.tile_bytes(grid.instruction) for load in grid.loads)
    staged = grid.rows.size * pitch * stores.staged_type(grid.product).itemsize
    tables = grid.table_bytes(_half_ring(stages), grid.rows.size + grid.columns.size, is_wide)
    return tables + max(min(stages, steps) * stage, staged)


def _priced(grid: Grid, warps: Warps, splits: bool) -> Iterator[Candidate | Pruned]:
    product, device, threads = grid.product, grid.device, warps.threads
    may_be_wide = max(map(product.span, TENSORS)) >= NARROW_LIMIT // 8
    held = sum(load.copies(threads) * load.registers_per_copy(product) for load in grid.loads)
    is_one_step = grid.depth.tiles == 1 and not product.is_generic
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

    # A ring's stages depend on the tile alone, so that other extents need no other kernel.
    stage_bytes = sum(load.tile_bytes(grid.instruction) for load in grid.loads)
    room = device.block_shared_bytes // min(by_registers, 4)
    stages = (
        1 if is_one_step else 2 if held else max(3, min(_MOST_STAGES, (room - 8192) // stage_bytes))
    )
    size = stores.staged_type(product).itemsize
    pitch = stores.least_pitch(product, _staged(grid).size) + stores.MOST_PADDING * 16 // size
    if (
        needed := _shared_bytes(grid, stages, grid.depth.tiles, True, pitch)
    ) > device.block_shared_bytes:
        yield Pruned(_idea(grid, warps), f"needs {needed >> 10} KiB of shared memory")
        return
    shared = (
        _shared_bytes(grid, stages, grid.depth.tiles, may_be_wide, pitch)
        + device.reserved_shared_bytes
    )
    resident = min(by_registers, device.shared_bytes // shared, device.resident_threads // threads)

    step, ends = _step_work(grid, warps), _end_work(grid, warps)
    # Few warps cannot fill every scheduler, and one warp cannot fill its own.
    share = min(threads / device.lanes / SCHEDULERS * 0.8, 0.92)
    step_alone = max(
        step.cycles(device) / share + _BARRIER_CYCLES, MEMORY_LATENCY / max(stages - 1, 1)
    )
    ends_alone = BLOCK_START + MEMORY_LATENCY + 1.5 * ends.cycles(device) / share
    for steps in grid.part_steps(resident, splits):
        parts = ceil_div(grid.depth.tiles, steps)
        if grid.tiles * parts <= MAX_BLOCKS:
            estimate = estimate_launch(
                device,
                grid.tiles * parts,
                resident,
                ends.plus(step, steps),
                ends_alone + max(step.cycles(device) / share, (steps - 1) * step_alone),
                *grid.traffic(resident, parts),
            )
            estimate = with_sum_of_parts(estimate, device, parts, product.bytes[C])
            yield Candidate(grid, warps, stages, steps, by_registers, resident, estimate)


def _step_work(grid: Grid, warps: Warps) -> Work:
    instruction, depth = grid.instruction, grid.depth.size
    products = grid.rows.size * grid.columns.size * depth
    size = instruction.element.itemsize
    read = warps.number * (warps.rows + warps.columns) * depth  # elements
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
            own = warps.number * rows * depth * size / LINE_BYTES
            passes += own * max(1, 4 / width)
            instructions += own * (4 / width + (size == 2 and not load.k_major))
        instructions += 2 * products / (instruction.mfma.side**2 * instruction.mfma.depth)
    else:
        instructions = products * instruction.real_products / (16 * 8 * instruction.depth)
        instructions += passes / 4 if size == 2 else read / WARP * (1 + (size == 4))
    arithmetic = products / instruction.rate
    if instruction.accumulator.itemsize > size >= 4:
        arithmetic = max(arithmetic, read * size / 4 / 16) + read / 64  # 16 conversions a cycle
    tabulating = ceil_div(4 * depth, WARP) / 4 * (20 + 12 * len(grid.depth.order.digits))
    work = Work(arithmetic, passes, instructions + 30 * warps.threads / WARP + tabulating, 0)
    return work.plus(grid.loads[A].work).plus(grid.loads[B].work)


def _end_work(grid: Grid, warps: Warps) -> Work:
    """Before the first step and after the last."""
    tabulating = sum(
        ceil_div(side.size, WARP) * (40 + 12 * len(side.order.digits))
        for side in (grid.rows, grid.columns)
    )
    sums = warps.rows * warps.columns // grid.instruction.lanes.number
    starting = warps.threads / WARP * (200 + sums + 1.5 * warps.rows + 12 * len(grid.product.batch))
    staging = stores.staging_work(grid.staging, grid.rows.size * grid.columns.size)
    return (
        Work(0, 0, tabulating + starting, 0)
        .plus(staging)
        .plus(grid.store.work, grid.columns.size // _staged(grid).size)
    )
