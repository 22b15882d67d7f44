"""Partitions a schedule's blocks into tasks, for threads to claim."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.geometry import Geometry

CYCLES_PER_THREAD = 30_000  # Less work than this does not repay waking a thread.
_CYCLES_PER_TASK = 1_500
_LATENESS = 0.2  # The others typically wait this share of a task for a slowed or late thread.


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


def threads_for(cycles: float, available: int) -> int:
    return max(1, min(available, int(cycles / CYCLES_PER_THREAD)))


def split_k(g: Geometry, blocks: int, threads: int) -> DivisibleGroup:
    """Describes split-K: each part writes a whole result, and a second pass adds them up."""
    result_bytes = g.bytes[C] // g.itemsize[C] * g.scalar_bytes
    affordable = min(threads << 21, (g.bytes[A] + g.bytes[B]) // 4) // result_bytes
    return DivisibleGroup(
        max(1, min(blocks, affordable)), threads * result_bytes / 2, cycles_once=threads * 20_000
    )


def partition(groups: Sequence[DivisibleGroup], cycles: float, available: int) -> TaskPartition:
    """Divides whichever group is cheapest to divide, for as long as that shortens the run."""
    threads = threads_for(cycles, available)
    parts = [min(group.least_parts, group.blocks) for group in groups]

    def elapsed_cycles(parts: list[int]) -> float:
        tasks = prod(parts)
        total, longest = cycles + tasks * _CYCLES_PER_TASK, 1.0
        for group, count in zip(groups, parts, strict=True):
            if count > 1:
                total += group.cycles_once
                total += group.cycles_per_part * max(0, count - group.least_parts)
                longest *= ceil_div(group.blocks, count) / group.blocks
        if threads == 1:
            return total
        rounds = ceil_div(tasks, threads)
        return total * ((rounds - 1) / tasks + longest * (1 + _LATENESS))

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
        if time > best * 0.995:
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
