"""Estimates how long a nest waits for memory, from what its loops can keep in L2."""

from collections.abc import Mapping
from math import prod

from einsmith.integers import ceil_div
from einsmith.ir import Access
from einsmith.planning.view import index_strides
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import NestTiling, transposition_of
from einsmith.targets.cpu.nest.values import Write

FOLLOWED_RUNS = 16  # The hardware's prefetcher follows so many runs at once.


def runs_of(tiling: NestTiling, access: Access, lengths: Mapping[str, int]) -> tuple[int, int]:
    """Returns how many runs of memory a box of an access has, and the bytes of each."""
    steps = index_strides(access, tiling.arrays[access.tensor].layout.strides)
    count, run = 1, access.dtype.itemsize
    for step, length in sorted((abs(y), lengths.get(x, 1)) for x, y in steps.items()):
        if step <= max(run, LINE_BYTES):
            run += step * (length - 1)
        else:
            count *= length
    return count, max(run, LINE_BYTES)


def memory_cycles(tiling: NestTiling, stage: Stage, machine: Machine, footprint: int) -> float:
    """Counts every pass over a tensor that has left L2 since the last. Extents must be fixed."""
    lengths = {x: tiling.length(stage, x) for x in stage.indices}
    names = {share.dimension: index for index, share in stage.shares.items()}
    dimensions = enumerate(tiling.dimensions[: max(names, default=-1) + 1])
    outer = [(names.get(at, ""), x.extent / x.block) for at, x in dimensions if x.block < x.extent]
    for index in stage.indices:
        if sum(prod(runs_of(tiling, x.access, lengths)) for x in stage.moves) <= machine.l2_bytes:
            break
        turn = stage.copies.get(index, 1) * (tiling.lanes if index == stage.vector else 1)
        if turn < lengths[index]:
            outer.append((index, ceil_div(lengths[index], turn)))
            lengths[index] = turn
    total = 0.0
    for move in stage.moves:
        access, loops, array = move.access, list(outer), tiling.arrays[move.access.tensor]
        while loops and loops[-1][0] not in access.indices:
            loops.pop()
        if array.is_own and array.bytes <= machine.l2_bytes:
            continue
        count, run = runs_of(tiling, access, lengths)
        size, restarts = count * run, count
        if loops:
            # The next turn finds the lines that it shares with this one.
            index, turns = loops.pop()
            longer = lengths | {index: round(lengths[index] * turns)}
            all_runs, run = runs_of(tiling, access, longer)
            is_followed = all_runs == count <= FOLLOWED_RUNS
            size, restarts = all_runs * run, count * (1 if is_followed else round(turns))
        repeats = prod(turns for _, turns in loops)
        whole = array.bytes or tiling.layouts[access.tensor].bytes
        first = min(1, whole / (size * repeats)) * (not array.is_own)
        factor = machine.costs.memory.write_factor if isinstance(move, Write) else 1
        for share, held in (first, footprint), (1 - first, max(whole, machine.l2_bytes + 1)):
            level = machine.level_holding(held)
            each = (size * factor + restarts * level.restart_bytes) / level.bytes_per_cycle
            total += share * repeats * each
    if stage.reductions:
        return total
    costs = machine.costs.nest
    return total * (
        costs.transposing_factor if transposition_of(tiling, stage) else costs.copying_factor
    )
