"""Candidates for the tiled kernel (tiled.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from functools import partial
from itertools import product as combinations
from math import prod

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
    MayWin,
)
from einsmith.targets.gpu.devices import LINE_BYTES, VECTOR_BYTES, WARP, Device
from einsmith.targets.gpu.instructions import GpuInstruction
from einsmith.targets.gpu.product import GpuProduct, count, has_late_extent
from einsmith.targets.gpu.schedule import GpuCandidate, GpuSchedule, Pruned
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
_PACKING = {1: 3, 2: 1}  # So many instructions pack a register, by the elements' bytes.


def _number_of(grid: TileGrid, warps: WarpTile) -> str:
    kind = "wave" if grid.instruction.mfma else "half-wave" if grid.device.gfx else "warp"
    return f"{warps.number} {kind}(s)"


def _idea(grid: TileGrid, warps: WarpTile) -> str:
    return f"tiled {grid.name}, {_number_of(grid, warps)}, {grid.instruction.name}"


def tiled_candidates(
    sides: SideChooser, splits_k: bool, may_win: MayWin
) -> Iterator[GpuCandidate | Pruned]:
    product, device, instruction = sides.product, sides.device, sides.instruction
    k_options = [_GENERIC_K] if product.is_generic else _k_sizes(sides, count(product.k))
    k_options = [k for k in k_options if k % instruction.k == 0]
    for rows_size, columns_size in _tiles(product, instruction):
        staged = _staged_columns(product, device, rows_size, columns_size)
        if not (options := warp_options(instruction, rows_size, columns_size, staged)):
            continue
        if not may_win(sides.least_work(rows_size, columns_size)):
            continue
        rows = sides.side(A, rows_size)
        columns = sides.side(B, columns_size, staged if staged < columns_size else None)
        store = sides.store(rows, columns._replace(size=staged))
        for k in map(sides.k, k_options):
            a, b = sides.load(A, rows, k), sides.load(B, columns, k)
            if not (a and b and may_win(sides.work_with(rows, columns, k, store))):
                continue
            for warps in options:
                lanes = lanes_over(instruction, b, warps.columns)
                staging = stores.plan_staging(product, columns, warps.columns, lanes)
                parts = (rows, columns, k, (a, b), store, staging)
                yield from _priced(TileGrid(product, device, instruction, *parts), warps, splits_k)


def _tiles(product: GpuProduct, instruction: GpuInstruction) -> list[tuple[int, int]]:
    if product.is_generic:
        return [_GENERIC_TILE]
    m, n = count(product.m), count(product.n)
    # A small tile of a large matrix reads its operands too often, unless tiles are scarce.
    scarce = count(product.batch) * m * n // _PLENTY_OF_TILES
    least = min(max(1024, min(scarce, 2048)), min(m, 64) * min(n, 64) // 2)
    down, across = instruction.block
    tiles = combinations(_sizes(ROW_SIZES, down, m), _sizes(COLUMN_SIZES, across, n))
    # The largest come first, since they are the likeliest to win.
    return sorted((x for x in tiles if prod(x) >= least), key=prod, reverse=True)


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
        # On AMD's chips, shorter steps may pay, since each has fewer copies.
        in_steps = [x for x in k_options if x < extent and sides.device.gfx]
        return [round_up(extent, unit), *in_steps]
    pads_less = round_up(extent, 3 * unit) * 1.05 < round_up(extent, k_options[-1])
    return k_options + [3 * unit] * (3 * unit * size <= 192 and pads_less)


def _staged_columns(product: GpuProduct, device: Device, rows: int, columns: int) -> int:
    """Returns how many columns are staged at once: all, unless they would crowd AMD's LDS."""
    row_bytes = rows * stores.staged_type(product).itemsize
    while device.gfx and columns * row_bytes > _MOST_STAGED_BYTES and columns % 32 == 0:
        columns //= 2
    return columns


def _table_steps(stages: int) -> int:
    return 1 if stages == 1 else _MOST_STAGES


def _shared_bytes(grid: TileGrid, stages: int, steps: int, is_wide: bool, pitch: int) -> int:
    tables = grid.operand_table_bytes(_table_steps(stages), is_wide)
    tables += grid.result_table_bytes(grid.rows.size + grid.columns.size, is_wide)
    used = min(stages, steps) if grid.product.exact is grid.product else stages
    return tables + max(used * grid.stage_bytes, grid.staged_bytes(pitch))


def _registers(grid: TileGrid, warps: WarpTile, held: int, is_one_step: bool) -> int:
    """Estimates a thread's registers, if its copies in flight take `held` of them."""
    product, copies = grid.product, [load.copies(warps.threads) for load in grid.loads]
    if is_one_step:
        registers = max(warps.registers, held + 2 * max(copies)) + 24
    else:
        # The compiler interleaves a few look-ups with their copies, but keeps many in registers.
        is_tight = product.bounds or grid.instruction.kind == "MMA_TF32"
        are_many = max(copies) > (24 if is_tight else 32)
        looked_up = 4 * max(copies) if are_many else min(2 * max(copies), 24)
        registers = warps.registers + held + 40 + looked_up
    registers += 4 * len(product.bounds)
    if product.epilogue != TOTAL:
        registers += 16 + 4 * len(product.extras)
    if not grid.device.gfx and grid.instruction.kind != "FMA":
        # Masks and copies crowd a tensor core's fragments, which need registers in aligned groups.
        registers += 8 * bool(product.bounds or (sum(copies) > 16 and registers > 255))
    return registers


def _priced(grid: TileGrid, warps: WarpTile, splits_k: bool) -> Iterator[GpuCandidate | Pruned]:
    product, device, threads = grid.product, grid.device, warps.threads
    idea = partial(_idea, grid, warps)
    if device.gfx and (copies := max(x.copies(threads) for x in grid.loads)) > _MOST_COPIES_ON_AMD:
        yield Pruned(idea(), f"needs {copies} copies a thread, each with its mask")
        return
    held = sum(load.copies(threads) * load.registers_per_copy(product) for load in grid.loads)
    is_one_step = grid.k.tiles == 1 and not (product.is_generic or has_late_extent(*product.k))
    registers = _registers(grid, warps, held, is_one_step)
    if not (by_registers := blocks_by_registers(device, grid.instruction, warps, registers)):
        yield Pruned(idea(), f"needs about {registers} registers a thread")
        return

    # The number of stages depends on the tile alone, so that other extents need no other kernel.
    fitting = (device.block_shared_bytes // min(by_registers, 4) - 8192) // grid.stage_bytes
    stages = 1 if is_one_step else 2 if held else max(3, min(_MOST_STAGES, fitting))
    padding = stores.MOST_PADDING * VECTOR_BYTES // stores.staged_type(product).itemsize
    pitch = stores.least_pitch(product, grid.store.columns.size) + padding
    needed = _shared_bytes(grid, stages, grid.k.tiles, True, pitch)
    if needed > device.block_shared_bytes:
        yield Pruned(idea(), f"needs {needed >> 10} KiB of shared memory")
        return
    shared = _shared_bytes(grid, stages, grid.k.tiles, product.may_be_wide, pitch)
    by_memory = device.shared_bytes // (shared + device.reserved_shared_bytes)
    resident = min(by_registers, by_memory, device.resident_threads // threads)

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
        schedule = partial(_schedule, grid, warps, stages, steps, by_registers, estimate)
        yield GpuCandidate("tiled", grid.instruction.kind, estimate, idea, schedule)


def _schedule(
    grid: TileGrid, warps: WarpTile, stages: int, steps: int, blocks: int, estimate: LaunchEstimate
) -> GpuSchedule:
    """Each task takes `steps` steps, and the registers let a multiprocessor hold `blocks`."""
    adjacent = adjacent_rows(grid.instruction, grid.loads[A], warps.rows)
    pitch = grid.staging_pitch(adjacent)
    launch = grid.launch(estimate.terms.resident, steps, pitch)
    constants = grid.constants(stages, _table_steps(stages), warps.threads) | {
        "Register": grid.instruction.register,
        "THREADS": warps.threads,
        "BLOCKS_PER_SM": blocks,
        "WARP_ROWS": warps.rows,
        "WARP_COLUMNS": warps.columns,
        "ADJACENT_ROWS": adjacent,
    }
    if mfma := grid.instruction.mfma:
        constants |= {"MFMA_K": mfma.k, "MFMA_TOGETHER": mfma.rows_together}
    return grid.schedule(
        "tiled",
        f"{stages} stage(s); {_number_of(grid, warps)} of {warps.rows} x {warps.columns}",
        **launch,
        constants=constants,
        blocks=launch["shape"]["tasks"],
        shared_bytes=_shared_bytes(grid, stages, steps, launch["is_wide"], pitch),
        estimate=estimate,
        builtin=mfma.builtin if mfma else "",
    )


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
            instructions += own * (4 / width + (0 if load.k_major else _PACKING.get(size, 0)))
        instructions += 2 * products / (instruction.mfma.side**2 * instruction.mfma.k)
    else:
        instructions = products * instruction.real_products / (16 * 8 * instruction.k)
        instructions += passes / 4 if size <= 2 else read / WARP * (1 + (size == 4))
        for load, rows in zip(grid.loads, (warps.rows, warps.columns), strict=True):
            if size == 1 and not load.k_major:  # Each register's bytes are then permuted.
                instructions += warps.number * rows * k / LINE_BYTES
    arithmetic = products / instruction.rate
    if instruction.accumulator.itemsize > size >= 4:
        arithmetic = max(arithmetic, read * size / 4 / 16) + read / 64  # 16 conversions a cycle
    tabulating = ceil_div(4 * k, WARP) / 4 * (20 + 12 * len(grid.k.order.digits))
    instructions = instructions + 30 * warps.threads / WARP + tabulating
    return grid.step_work(BlockWork(arithmetic, passes, instructions))


def _prologue_and_epilogue_work(grid: TileGrid, warps: WarpTile) -> BlockWork:
    tabulating = sum(
        ceil_div(side.size, WARP) * (40 + 12 * len(side.order.digits))
        for side in (grid.rows, grid.columns)
    )
    sums = warps.rows * warps.columns // grid.instruction.lanes.number
    starting = warps.threads / WARP * (200 + sums + 1.5 * warps.rows + 12 * len(grid.product.batch))
    staging = stores.staging_work(grid.staging, grid.rows.size * grid.columns.size)
    work = BlockWork(instructions=tabulating + starting).plus(staging)
    return work.plus(grid.store.work, grid.columns.size // grid.store.columns.size)
