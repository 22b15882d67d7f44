"""Deals a schedule's blocks into tasks, for threads to claim."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu.geometry import Geometry

CYCLES_PER_THREAD = 30_000  # less work than this does not repay waking a thread
_CYCLES_PER_TASK = 1_500
_LATENESS = 0.2  # of a task: how long the others typically wait for a slowed or late thread


class Divisible(NamedTuple):
    """A group as a way to divide work."""

    blocks: int
    cycles_per_part: float  # repeated by each further part, such as packing the other operand
    least_parts: int = 1
    cycles_once: float = 0  # for dividing it at all


class Deal(NamedTuple):
    threads: int
    parts: list[int]
    cycles: float  # from start to finish


def threads_for(cycles: float, available: int) -> int:
    return max(1, min(available, int(cycles / CYCLES_PER_THREAD)))


def split_depth(g: Geometry, blocks: int, threads: int) -> Divisible:
    """Each part of the depth writes a whole result of its own, which a second pass adds up."""
    result_bytes = g.bytes[C] // g.itemsize[C] * g.scalar_bytes
    affordable = min(threads << 21, (g.bytes[A] + g.bytes[B]) // 4) // result_bytes
    return Divisible(
        max(1, min(blocks, affordable)), threads * result_bytes / 2, cycles_once=threads * 20_000
    )


def deal(groups: Sequence[Divisible], cycles: float, available: int) -> Deal:
    """Divides whichever group is cheapest to divide, for as long as that shortens the run."""
    threads = threads_for(cycles, available)
    parts = [min(group.least_parts, group.blocks) for group in groups]

    def finish_time(parts: list[int]) -> float:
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

    best = finish_time(parts)
    while threads > 1:
        short = ceil_div(threads, prod(parts))
        factor = next(f for f in range(2, short + 1) if short % f == 0) if short > 1 else 2
        trials = [
            [*parts[:at], min(parts[at] * factor, group.blocks), *parts[at + 1 :]]
            for at, group in enumerate(groups)
            if parts[at] < group.blocks
        ]
        time, trial = min([(finish_time(trial), trial) for trial in trials], default=(best, parts))
        if time > best * 0.995:
            break
        best, parts = time, trial
    return Deal(min(threads, prod(parts)), parts, best)


def task_strides(parts: Sequence[int], distances: Sequence[float]) -> list[int]:
    """Numbers the tasks so that consecutive ones are near each other in memory."""
    strides, stride = [1] * len(parts), 1
    for at in sorted(range(len(parts)), key=distances.__getitem__):
        strides[at] = stride
        stride *= parts[at]
    return strides
