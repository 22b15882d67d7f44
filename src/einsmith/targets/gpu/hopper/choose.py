"""Candidates for Hopper's kernel (hopper.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator
from functools import partial
from itertools import product as combinations
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir.sizes import at_most
from einsmith.planning.view import A, B
from einsmith.targets.gpu import stores
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    BlockWork,
    LaunchEstimate,
    MayWin,
)
from einsmith.targets.gpu.devices import LINE_BYTES, REGISTERS
from einsmith.targets.gpu.digits import plain_order
from einsmith.targets.gpu.instructions import LaneLayout
from einsmith.targets.gpu.loads import BOX, TileLoad, TileSide
from einsmith.targets.gpu.product import AxisGroup, count
from einsmith.targets.gpu.schedule import Fields, GpuCandidate, GpuSchedule, Pruned
from einsmith.targets.gpu.sides import SideChooser
from einsmith.targets.gpu.tiles import TileGrid

WARPGROUP = 128
SIZES = (64, 128, 192, 256)

_MOST_CONSUMERS = 3
_LEAST_COPY_BYTES = 8  # With fewer, a thread's copies would not all have one swizzle.
_LANES_WITH_B_FIRST = LaneLayout(4, 8, 2, go_down=True)
_BARRIER_CYCLES = 200  # for each box of results
_FRAGMENT_CYCLES = 150  # from the end of a step's products, through registers, to the next's start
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
_REGISTERS_WITH_FRAGMENTS = {(1, 3): (80, 144)}


class _Buffers(NamedTuple):
    """How shared memory is shared out."""

    stages: int
    staged_boxes: int  # So many of a consumer's boxes are written during its next tile.


def _idea(grid: TileGrid, staged_boxes: int = 1) -> str:
    boxed = sum(load.copy == "TMA" for load in grid.loads)
    overlap = f", {staged_boxes} boxes staged" * (staged_boxes > 1)
    return f"hopper {grid.name}, {boxed} operand(s) by TMA, {grid.instruction.name}{overlap}"


def _is_in_registers(load: TileLoad) -> bool:
    """Tells whether wgmma cannot read the operand from shared memory (hopper/products.cuh)."""
    return not load.k_major and load.k != LINE_BYTES // 2


def _in_wgmmas_order(loads: tuple[TileLoad, TileLoad]) -> tuple[TileLoad, TileLoad]:
    return (loads[B], loads[A]) if _is_in_registers(loads[B]) else loads


def _consumers(grid: TileGrid) -> int:
    return _in_wgmmas_order(grid.loads)[0].rows // BOX


def _width(grid: TileGrid) -> int:
    return _in_wgmmas_order(grid.loads)[1].rows


def _producers(grid: TileGrid) -> int:
    """Counts the producers. Copies through registers need two, to keep enough bytes in flight."""
    return 2 if any(load.registers_per_copy(grid.product) for load in grid.loads) else 1


def _copies(grid: TileGrid, load: TileLoad) -> int:
    return load.rows * load.k // load.vector // (_producers(grid) * WARPGROUP)


def _copies_at_once(grid: TileGrid, load: TileLoad) -> int:
    copies, each = _copies(grid, load), load.registers_per_copy(grid.product)
    most = _HELD_REGISTERS // max(each, 2 + len(grid.product.bounds))
    return ceil_div(copies, ceil_div(copies, most))


def _shared_bytes(grid: TileGrid, buffers: _Buffers, is_wide: bool, pitch: int) -> int:
    """Returns the size of the kernel's `Shared`, the room to align it, and the staged results."""
    tables = grid.result_table_bytes(_consumers(grid) * (BOX + _width(grid)), is_wide)
    if any(load.copy != "TMA" for load in grid.loads):
        tables += grid.operand_table_bytes(_TABLE_STEPS, is_wide)
    box_bytes = BOX * pitch * stores.staged_type(grid.product).itemsize
    staged = _consumers(grid) * buffers.staged_boxes * box_bytes
    return _STAGE_ALIGNMENT + buffers.stages * (grid.stage_bytes + 16) + tables + staged


def _buffers(grid: TileGrid, staged_boxes: int, pitch: int, is_wide: bool) -> _Buffers:
    """Returns as many stages as fit in shared memory."""
    none, one = (_shared_bytes(grid, _Buffers(x, staged_boxes), is_wide, pitch) for x in (0, 1))
    stages = (grid.device.block_shared_bytes - none) // (one - none)
    return _Buffers(min(_MOST_STAGES, stages), staged_boxes)


def hopper_candidates(
    sides: SideChooser, splits_k: bool, may_win: MayWin
) -> Iterator[GpuCandidate | Pruned]:
    product, device, instruction = sides.product, sides.device, sides.instruction
    line = LINE_BYTES // instruction.element.itemsize
    if product.is_generic or min(map(count, (product.m, product.n))) < BOX // 2:
        return
    if count(product.k) < line:
        return
    k_options = _with_box_orders(sides.k(line), product.k, (A, B), line)
    for rows, columns, k in _tiles(sides, line, k_options, may_win):
        a, b = sides.load(A, rows, k), sides.load(B, columns, k)
        if a and b and _can_multiply((a, b), instruction.element.itemsize):
            store = sides.store(rows._replace(size=BOX), columns._replace(size=BOX))
            if not may_win(sides.work_with(rows, columns, k, store)):
                continue
            lanes = _LANES_WITH_B_FIRST if _is_in_registers(b) else instruction.lanes
            staging = stores.plan_staging(product, columns, _warp_tile(lanes)[1], lanes)
            parts = (rows, columns, k, (a, b), store, staging)
            yield from _priced(TileGrid(product, device, instruction, *parts), splits_k)


def _tiles(
    sides: SideChooser, line: int, k_options: list[TileSide], may_win: MayWin
) -> Iterator[tuple[TileSide, TileSide, TileSide]]:
    """The largest come first, since they are the likeliest to win."""
    for rows, columns in combinations(SIZES[::-1], repeat=2):
        if may_win(sides.least_work(rows, columns)):
            down, across = _sides(sides, A, rows, line), _sides(sides, B, columns, line)
            yield from combinations(down, across, k_options)


def _sides(sides: SideChooser, operand: int, size: int, line: int) -> list[TileSide]:
    axes = sides.axes_of(operand)
    box_rows = max(BOX, line) if sides.product.unit_axes[operand] in axes else BOX
    if size >= count(axes) + box_rows:
        return []
    return _with_box_orders(sides.side(operand, size, BOX), axes, (operand,), box_rows)


def _with_box_orders(
    best: TileSide, axes: AxisGroup, operands: tuple[int, ...], multiple: int
) -> list[TileSide]:
    """Adds the orders in which a tile is made of TMA's boxes."""
    orders = [plain_order(axes, x, multiple) for x in operands if len(axes) <= 2]
    boxed = [best._replace(order=order) for order in orders]
    return list(dict.fromkeys([*boxed, best] if len(axes) > 1 else boxed))


def _can_multiply(loads: tuple[TileLoad, TileLoad], size: int) -> bool:
    first, second = _in_wgmmas_order(loads)
    return (
        first.rows <= _MOST_CONSUMERS * BOX
        and (first.k_major or first.rows % first.k == 0)
        and not _is_in_registers(second)
        and all(x.vector * size >= _LEAST_COPY_BYTES for x in loads)
        and not (size == 4 and any(x.copy == "REGISTERS" for x in loads))
    )


def _warp_tile(lanes: LaneLayout) -> tuple[int, int]:
    """Returns a warp's rows and columns of a box of results."""
    return (BOX, 16) if lanes.go_down else (16, BOX)


def _priced(grid: TileGrid, splits_k: bool) -> Iterator[GpuCandidate | Pruned]:
    device, consumers, boxes = grid.device, _consumers(grid), _width(grid) // BOX
    roles = (_producers(grid), consumers)
    share = REGISTERS // (sum(roles) * WARPGROUP)
    needed = max(_width(grid) // 2 + _REGISTERS_BESIDE_SUMS[roles in _REGISTERS], _LEAST_REGISTERS)
    if needed > share:
        yield Pruned(_idea(grid), f"has {share} and needs {needed} registers a thread")
        return
    pitch = grid.staging_pitch(_adjacent_rows(grid))
    options = [_buffers(grid, x, pitch, grid.product.may_be_wide) for x in range(1, boxes + 1)]
    if _buffers(grid, 1, pitch, is_wide=True).stages < _LEAST_STAGES:
        yield Pruned(_idea(grid), f"has no room for {_LEAST_STAGES} stages in shared memory")
        return
    most_staged = [x for x in options if x.stages >= _LEAST_STAGES][-1]

    step, step_alone = _step(grid)
    staging = stores.staging_work(grid.staging, grid.rows.size * grid.columns.size)
    for stages, late_boxes in dict.fromkeys([options[0], most_staged]):
        step_cycles = max(step_alone, 2 * MEMORY_LATENCY_CYCLES / (stages - 1))
        early = staging.plus(grid.store.work, consumers * (boxes - late_boxes))
        late = BlockWork().plus(grid.store.work, consumers * late_boxes)
        early_cycles = BLOCK_START_CYCLES / 2 + 2 * early.cycles(device)
        early_cycles += _BARRIER_CYCLES * (boxes - late_boxes + 1)
        late_cycles = 2 * late.cycles(device) + _BARRIER_CYCLES * (late_boxes - 1)
        for steps in grid.split_steps(1, splits_k):
            waves = ceil_div(grid.tiles * ceil_div(grid.k.tiles, steps), device.multiprocessors)
            # A block's first tile has no stores to overlap, and its last tile's stores stand alone.
            both = late.plus(step, steps)
            overlapped = max(steps * step_cycles, both.cycles(device), late_cycles)
            once = BLOCK_START_CYCLES + MEMORY_LATENCY_CYCLES + steps * step_cycles + late_cycles
            alone = early_cycles + (once + (waves - 1) * overlapped) / waves
            estimate = grid.estimate(1, steps, early.plus(both), alone)
            schedule = partial(_schedule, grid, steps, late_boxes, pitch, estimate)
            # The evidence from hardware is for the 16-bit instruction alone.
            form = "WGMMA" if grid.instruction.element.itemsize == 2 else grid.instruction.name
            yield GpuCandidate("hopper", form, estimate, partial(_idea, grid, late_boxes), schedule)


def _step(grid: TileGrid) -> tuple[BlockWork, float]:
    """Returns the work of a step of K, and its cycles."""
    consumers, threads = _consumers(grid), _producers(grid) * WARPGROUP
    arithmetic = grid.rows.size * grid.columns.size * grid.k.size / grid.instruction.rate
    step = grid.step_work(BlockWork(arithmetic, consumers * (BOX + _width(grid)), 300))
    # A producer waits for each batch of copies that goes through its registers.
    waits = sum(
        ceil_div(_copies(grid, load), _copies_at_once(grid, load))
        for load in grid.loads
        if load.registers_per_copy(grid.product)
    )
    producing = waits * MEMORY_LATENCY_CYCLES * 0.6 + 2.5 * step.instructions / (threads / 32)
    consuming = 0.0
    if any(map(_is_in_registers, grid.loads)):
        step = step.plus(BlockWork(instructions=30), consumers * WARPGROUP / 32)
        consuming = arithmetic / consumers + _FRAGMENT_CYCLES
    return step, max(step.cycles(grid.device), producing, consuming)


def _adjacent_rows(grid: TileGrid) -> int:
    return 2 if any(map(_is_in_registers, grid.loads)) else 1


def _schedule(
    grid: TileGrid, steps: int, staged_boxes: int, pitch: int, estimate: LaunchEstimate
) -> GpuSchedule:
    producers, consumers = _producers(grid), _consumers(grid)
    shares = _REGISTERS if _width(grid) == SIZES[-1] else _REGISTERS_WITH_FEWER_SUMS
    if any(map(_is_in_registers, grid.loads)):
        shares = shares | _REGISTERS_WITH_FRAGMENTS
    registers = shares.get((producers, consumers), (0, 0))
    launch = grid.launch(1, steps, pitch)
    is_wide, tasks = launch["is_wide"], launch["shape"]["tasks"]
    # Offsets are seldom wider than was foreseen, but their tables then take a box's room.
    options = (_buffers(grid, x, pitch, is_wide) for x in range(staged_boxes, 0, -1))
    buffers = next(x for x in options if x.stages >= _LEAST_STAGES)
    warp_rows, warp_columns = _warp_tile(grid.staging.lanes)
    constants: Fields = grid.constants(buffers.stages, _TABLE_STEPS, producers * WARPGROUP) | {
        "THREADS": (producers + consumers) * WARPGROUP,
        "PRODUCER_REGISTERS": registers[0],
        "CONSUMER_REGISTERS": registers[1],
        "GIVES_B_FIRST": _is_in_registers(grid.loads[B]),
        "FIRST_IN_REGISTERS": any(map(_is_in_registers, grid.loads)),
        "WIDTH": _width(grid),
        "STAGED_BOXES": buffers.staged_boxes,
        "WARP_ROWS": warp_rows,
        "WARP_COLUMNS": warp_columns,
        "ADJACENT_ROWS": _adjacent_rows(grid),
    }
    for name, load in zip(("OperandA", "OperandB"), grid.loads, strict=True):
        constants[name]["AT_ONCE"] = _copies_at_once(grid, load)
    late = f"{buffers.staged_boxes} of {_width(grid) // BOX} boxes stored during the next tile"
    return grid.schedule(
        "hopper",
        f"{buffers.stages} stages; {producers} producer(s) and {consumers} consumer(s); {late}",
        **launch,
        constants=constants,
        blocks=at_most(grid.device.multiprocessors, tasks),
        shared_bytes=_shared_bytes(grid, buffers, is_wide, pitch),
        estimate=estimate,
        tensor_maps=tuple(load.tensor_map for load in grid.loads),
    )
