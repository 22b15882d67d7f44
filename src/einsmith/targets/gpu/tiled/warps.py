"""How a block's warps share a tile of the tiled kernel, and what their registers allow."""

from functools import cache
from math import gcd
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.targets.gpu.cost import SCHEDULERS
from einsmith.targets.gpu.devices import MAX_THREAD_REGISTERS, VECTOR_BYTES, Device
from einsmith.targets.gpu.instructions import GpuInstruction, LaneLayout
from einsmith.targets.gpu.loads import TileLoad

_MOST_RESIDENT = 16
_MOST_SUMS = 128  # registers of a thread
_VECTOR_REGISTERS = VECTOR_BYTES // 4


class WarpTile(NamedTuple):
    rows: int  # of each warp's tile
    columns: int
    number: int
    threads: int
    sums: int  # a thread's registers for accumulators
    registers: int  # for those, and for two slices of operands


@cache
def warp_options(
    instruction: GpuInstruction, rows: int, columns: int, staged: int
) -> tuple[WarpTile, ...]:
    """Returns the squarest warp tile that fits the registers, for each number of warps.

    The tile's columns are staged `staged` at a time, so no warp may straddle two such parts.
    """
    # Operands that are converted, or parted into real and imaginary, are held in both forms.
    copies = 1.5 if instruction.kind in ("MMA_16_BIT", "MMA_8_BIT", "MMA_FLOAT64") else 2.0
    copies += instruction.kind != "FMA" and instruction.element.kind == "c"
    (block_rows, block_columns), lanes = instruction.block, instruction.lanes
    best: dict[int, WarpTile] = {}
    for down in (x for x in (1, 2, 3, 4, 8) if rows % (block_rows * x) == 0):
        for across in (x for x in (1, 2, 3, 4, 8) if columns % (block_columns * x) == 0):
            warp_rows, warp_columns, number = rows // down, columns // across, down * across
            sums = warp_rows * warp_columns // lanes.number * instruction.accumulator.itemsize // 4
            if instruction.mfma:
                operands = (warp_rows + warp_columns) // block_rows * _VECTOR_REGISTERS
            elif instruction.kind == "FMA":
                operands = (warp_rows // 8 + warp_columns // 4) * _VECTOR_REGISTERS
            else:
                operands = (warp_rows + warp_columns) // 4 * instruction.register.itemsize // 4
            is_too_small = number > 1 and sums * lanes.number < 512
            if number > 8 or sums > _MOST_SUMS or is_too_small or staged % warp_columns:
                continue
            registers = sums + round(operands * copies)
            if number not in best or registers < best[number].registers:
                threads = number * lanes.number
                best[number] = WarpTile(warp_rows, warp_columns, number, threads, sums, registers)
    return tuple(best[x] for x in best if x in (4, 8) or (x == max(best) and 4 not in best))


def adjacent_rows(instruction: GpuInstruction, load: TileLoad, warp_rows: int) -> int:
    """Returns how many of a lane's rows one read serves, if the operand is not K-major."""
    if load.k_major or instruction.kind not in ("FMA", "MFMA", "MMA_8_BIT"):
        return 1
    if instruction.kind == "MMA_8_BIT":
        return 2
    return gcd(warp_rows // instruction.lanes.down, VECTOR_BYTES // instruction.element.itemsize)


def lanes_over(instruction: GpuInstruction, load_of_b: TileLoad, warp_columns: int) -> LaneLayout:
    """Returns the lanes' layout, in which blocks may interleave along the columns."""
    lanes = instruction.lanes
    if instruction.kind == "FMA":
        return lanes
    interleaved = adjacent_rows(instruction, load_of_b, warp_columns)
    return lanes._replace(adjacent_columns=lanes.adjacent_columns * interleaved)


def blocks_by_registers(
    device: Device, instruction: GpuInstruction, warps: WarpTile, registers: int
) -> int:
    """Returns how many blocks fit the schedulers' registers, or 0 if a thread needs too many."""
    plain = registers - warps.sums * bool(instruction.mfma)  # Accumulators have their own file.
    if device.gfx and not instruction.mfma:
        plain += warps.registers  # Clang reads further ahead of the multiply-adds than NVCC does.
    if plain > MAX_THREAD_REGISTERS + 5:
        return 0
    plain = min(plain, MAX_THREAD_REGISTERS)
    sums = warps.sums * bool(instruction.mfma)
    taken = 2 * max(plain, sums) if device.splits_registers else plain + sums
    fitting = device.registers // SCHEDULERS // (round_up(taken, 8) * device.lanes) * SCHEDULERS
    needed = ceil_div(warps.threads, device.lanes)
    return min(fitting // needed, 32 // needed, _MOST_RESIDENT)
