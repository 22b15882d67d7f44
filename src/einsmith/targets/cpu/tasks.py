"""Partitions a schedule's blocks into tasks, for threads to claim."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import permutations
from math import ceil, log, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.costs import Costs, ThreadCosts
from einsmith.targets.cpu.geometry import Geometry
from einsmith.targets.cpu.schedule import CpuSchedule

FEW_THREADS = 2  # Halving serves this many. More need a grid of tasks, and blocks that suit it.
BLOCKS_PER_THREAD = 4  # With this many, threads can share the blocks out evenly.
EVEN = 1.15  # The busiest thread should have no more than this many times the mean work.
_WORTH_EVENING = 8  # A longer search pays if each thread has this many times its least work.
_PART_BYTES_PER_THREAD = 2 << 20  # The parts of a split-K sum may take this much memory,
_OPERANDS_OVER_PARTS = 4  # and this many times less than the operands.
_SHORTER, _LONGER = 2 / 3, 4 / 3  # A range of blocks is also tried at these shares of its length.
_LOPSIDED = 1.08  # Two threads that take this many times the mean may do better with finer tasks.
_WORTH_DIVIDING = 0.995  # More tasks must cut the time to this share.


class DivisibleGroup(NamedTuple):
    """A group as a way to divide work."""

    blocks: int
    axes: Iterable[tuple[int, int]]  # Each has an extent and a block, and the fastest comes first.
    cycles_per_part: float = 0  # Each further part repeats this much work, such as packing.
    least_parts: int = 1
    cycles_once: float = 0  # Dividing the group at all costs this much.


class TaskPartition(NamedTuple):
    threads: int
    parts: list[int]
    cycles: float  # This is the time from start to finish.
    is_even: bool = True  # Threads have nearly equal work, or too little for that to matter.


def ranking_cycles(plan: TaskPartition | CpuSchedule) -> float:
    """An even partition is preferred, since idle threads are certain and other costs estimated."""
    return plan.cycles if plan.is_even else plan.cycles * EVEN


def threads_for(costs: Costs, cycles: float, available: int) -> int:
    return max(1, min(available, int(cycles / costs.threads.least_cycles)))


def split_k(
    g: Geometry, blocks: int, axes: Iterable[tuple[int, int]], threads: int
) -> DivisibleGroup:
    """Describes split-K: each part writes a whole result, and a second pass adds them up."""
    costs, result_bytes = g.costs.threads, g.bytes[C] // g.itemsize[C] * g.scalar_bytes
    room = min(threads * _PART_BYTES_PER_THREAD, (g.bytes[A] + g.bytes[B]) // _OPERANDS_OVER_PARTS)
    # A few threads wait for that pass, while many share it.
    each = min(threads, FEW_THREADS) * result_bytes * costs.split_k_byte_cycles
    most = max(1, min(blocks, room // result_bytes)) if g.may_split else 1
    return DivisibleGroup(most, axes, each, cycles_once=threads * costs.split_k_cycles)


def partition(
    costs: Costs, groups: Sequence[DivisibleGroup], cycles: float, available: int
) -> TaskPartition:
    threads = threads_for(costs, cycles, available)
    parts = [min(group.least_parts, group.blocks) for group in groups]
    if threads == 1:
        return TaskPartition(1, parts, _total_cycles(costs.threads, groups, parts, cycles))
    search = _by_halving if threads <= FEW_THREADS else _by_grids
    return search(costs.threads, groups, parts, cycles, threads)


def _total_cycles(
    costs: ThreadCosts, groups: Sequence[DivisibleGroup], parts: Sequence[int], cycles: float
) -> float:
    total = cycles + prod(parts) * costs.task_cycles
    for group, count in zip(groups, parts, strict=True):
        if count > 1:
            total += group.cycles_once
            total += group.cycles_per_part * max(0, count - group.least_parts)
    return total


def _doubled(groups: Sequence[DivisibleGroup], parts: list[int]) -> list[list[int]]:
    return [
        [*parts[:at], min(2 * parts[at], group.blocks), *parts[at + 1 :]]
        for at, group in enumerate(groups)
        if parts[at] < group.blocks
    ]


def _by_halving(
    costs: ThreadCosts,
    groups: Sequence[DivisibleGroup],
    parts: list[int],
    cycles: float,
    threads: int,
) -> TaskPartition:
    """Divides whichever group is cheapest to divide, for as long as that shortens the run.

    While the threads' shares are uneven, it looks past a step that gains nothing.
    """
    axes = [list(group.axes) for group in groups]

    def elapsed_cycles(parts: list[int]) -> float:
        tasks, longest = prod(parts), 1.0
        for own, count in zip(axes, parts, strict=True):
            if count > 1:
                longest *= _longest_range(own, count)
        share = (ceil_div(tasks, threads) - 1) / tasks + longest * (1 + costs.late_share)
        return _total_cycles(costs, groups, parts, cycles) * share

    best, trial = elapsed_cycles(parts), parts
    is_long = cycles > threads * _WORTH_EVENING * costs.least_cycles
    while trials := _doubled(groups, trial):
        time, trial = min([(elapsed_cycles(each), each) for each in trials])
        if time <= best * _WORTH_DIVIDING:
            best, parts = time, trial
        elif not is_long or best * threads < _LOPSIDED * _total_cycles(
            costs, groups, trial, cycles
        ):
            break
    return TaskPartition(min(threads, prod(parts)), parts, best)


def _by_grids(
    costs: ThreadCosts,
    groups: Sequence[DivisibleGroup],
    parts: list[int],
    cycles: float,
    threads: int,
) -> TaskPartition:
    """Refines a grid of tasks along its cheapest group, and tries its neighbours on the way."""
    axes = [list(group.axes) for group in groups]
    divisible = [at for at, group in enumerate(groups) if group.blocks > 1]
    is_long = cycles > threads * _WORTH_EVENING * costs.least_cycles
    longest_range = cache(lambda at, count: _longest_range(axes[at], count))

    def judged(parts: Sequence[int]) -> TaskPartition:
        tasks, longest = prod(parts), prod(map(longest_range, range(len(parts)), parts))
        # The second is Graham's bound for list scheduling.
        busiest = min(ceil_div(tasks, threads) * longest, longest + (1 - longest) / threads)
        time = _total_cycles(costs, groups, parts, cycles) * (
            busiest + costs.latest_share * longest
        )
        is_even = busiest * threads <= EVEN or not is_long
        return TaskPartition(min(threads, tasks), list(parts), time, is_even)

    def neighbours(parts: list[int]) -> set[tuple[int, ...]]:
        """One group takes a nearby count that suits its blocks, and another fills the rounds."""
        found, target = {tuple(parts)}, ceil_div(prod(parts), threads) * threads
        for at, filler in permutations(divisible, 2):
            for count in _counts_near(groups[at], parts[at]):
                found.add(filled([*parts[:at], count, *parts[at + 1 :]], filler, target))
        return found | {filled(parts, filler, target) for filler in divisible}

    def filled(parts: list[int], at: int, tasks: int) -> tuple[int, ...]:
        count = max(groups[at].least_parts, tasks * parts[at] // prod(parts))
        return (*parts[:at], min(count, groups[at].blocks), *parts[at + 1 :])

    best, total = judged(parts), _total_cycles(costs, groups, parts, cycles)
    while total / threads < ranking_cycles(best) * _WORTH_DIVIDING:
        if 2 * prod(parts) > threads or not _doubled(groups, parts):
            best = min(best, *map(judged, sorted(neighbours(parts))), key=ranking_cycles)
        trials = _doubled(groups, parts)
        if not trials or (not is_long and prod(parts) > 2 * threads):
            break
        totals = [_total_cycles(costs, groups, trial, cycles) for trial in trials]
        _, total, parts = min(
            ((own - total) / log(prod(trial) / prod(parts)), own, trial)
            for own, trial in zip(totals, trials, strict=True)
        )
    return best


def _counts_near(group: DivisibleGroup, count: int) -> set[int]:
    """Returns `count`, and the fewest parts whose ranges are as long, shorter or longer."""
    length = ceil_div(group.blocks, count)
    lengths = (max(1, int(length * _SHORTER)), length, ceil(length * _LONGER))
    counts = {count, *(ceil_div(group.blocks, x) for x in lengths)}
    return {x for x in counts if x >= group.least_parts}


def _longest_range(axes: Sequence[tuple[int, int]], parts: int) -> float:
    """Returns the share of a group's positions in a longest range of blocks that starts it."""
    left = ceil_div(prod([ceil_div(extent, block) for extent, block in axes]), parts)
    share = 0.0
    for extent, block in axes:
        left, whole = divmod(left, ceil_div(extent, block))
        share = (whole * block + share * min(block, extent - whole * block)) / extent
    return share + left


def task_strides(parts: Sequence[int], distances: Sequence[float]) -> list[int]:
    """Numbers the tasks so that consecutive ones are near each other in memory."""
    strides, stride = [1] * len(parts), 1
    for at in sorted(range(len(parts)), key=distances.__getitem__):
        strides[at] = stride
        stride *= parts[at]
    return strides
