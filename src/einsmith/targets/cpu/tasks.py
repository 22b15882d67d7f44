"""Partitions a schedule's blocks into tasks, for threads to claim."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.costs import Costs
from einsmith.targets.cpu.geometry import Geometry

BLOCKS_PER_THREAD = 4  # With this many, threads can share the blocks out evenly.
_PART_BYTES_PER_THREAD = 2 << 20  # The parts of a split-K sum may take this much memory,
_OPERANDS_OVER_PARTS = 4  # and this many times less than the operands.
_WORTH_DIVIDING = 0.995  # More tasks must cut the time to this share.


class DivisibleGroup(NamedTuple):
    """A group as a way to divide work."""

    blocks: int
    cycles_per_part: float  # Each further part repeats this much work, such as packing.
    least_parts: int = 1
    cycles_once: float = 0  # Dividing the group at all costs this much.


class TaskPartition(NamedTuple):
    threads: int
    parts: list[int]
    cycles: float  # This is the time from start to finish.


def threads_for(costs: Costs, cycles: float, available: int) -> int:
    return max(1, min(available, int(cycles / costs.threads.least_cycles)))


def split_k(g: Geometry, blocks: int, threads: int) -> DivisibleGroup:
    """Describes split-K: each part writes a whole result, and a second pass adds them up."""
    result_bytes = g.bytes[C] // g.itemsize[C] * g.scalar_bytes
    room = min(threads * _PART_BYTES_PER_THREAD, (g.bytes[A] + g.bytes[B]) // _OPERANDS_OVER_PARTS)
    return DivisibleGroup(
        max(1, min(blocks, room // result_bytes)),
        threads * result_bytes * g.costs.threads.split_k_byte_cycles,
        cycles_once=threads * g.costs.threads.split_k_cycles,
    )


def partition(
    costs: Costs, groups: Sequence[DivisibleGroup], cycles: float, available: int
) -> TaskPartition:
    """Divides whichever group is cheapest to divide, for as long as that shortens the run."""
    threads = threads_for(costs, cycles, available)
    parts = [min(group.least_parts, group.blocks) for group in groups]

    def elapsed_cycles(parts: list[int]) -> float:
        tasks = prod(parts)
        total, longest = cycles + tasks * costs.threads.task_cycles, 1.0
        for group, count in zip(groups, parts, strict=True):
            if count > 1:
                total += group.cycles_once
                total += group.cycles_per_part * max(0, count - group.least_parts)
                longest *= ceil_div(group.blocks, count) / group.blocks
        if threads == 1:
            return total
        rounds = ceil_div(tasks, threads)
        return total * ((rounds - 1) / tasks + longest * (1 + costs.threads.late_share))

    best = elapsed_cycles(parts)
    while threads > 1:
        short = ceil_div(threads, prod(parts))
        factor = next(f for f in range(2, short + 1) if short % f == 0) if short > 1 else 2
        trials = [
            [*parts[:at], min(parts[at] * factor, group.blocks), *parts[at + 1 :]]
            for at, group in enumerate(groups)
            if parts[at] < group.blocks
        ]
        time, trial = min(
            [(elapsed_cycles(trial), trial) for trial in trials], default=(best, parts)
        )
        if time > best * _WORTH_DIVIDING:
            break
        best, parts = time, trial
    return TaskPartition(min(threads, prod(parts)), parts, best)


def task_strides(parts: Sequence[int], distances: Sequence[float]) -> list[int]:
    """Numbers the tasks so that consecutive ones are near each other in memory."""
    strides, stride = [1] * len(parts), 1
    for at in sorted(range(len(parts)), key=distances.__getitem__):
        strides[at] = stride
        stride *= parts[at]
    return strides
