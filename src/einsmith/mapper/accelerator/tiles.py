"""Lists the tile sizes that the search tries along a dimension."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from math import prod

from einsmith.integers import round_up
from einsmith.mapper.accelerator.nest import divisors
from einsmith.mapper.accelerator.task import Task

_UNSPLIT = 3  # A loop no longer than this, as along a 3 x 3 window, gets no short tile.


def tile_sizes(task: Task, alias: str, step_counts: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Yields, for each number of steps, what the loops in time up to any memory may multiply to.

    The last size is the whole. The others divide it or, with remainders, divide the next number
    that has a divisor of every scale, or the next multiple of the memories' fixed factors.
    """
    memories = task.architecture.memories
    fixed = prod(x.most for at in memories for x in task.fixed[at] if x.alias == alias)
    for steps in step_counts:
        dense = next_dense(steps) if task.remainders else steps
        filled = round_up(steps, fixed) if task.remainders and fixed < steps else steps
        yield _below(steps, steps, dense, filled)


@lru_cache(maxsize=4096)
def _below(steps: int, *wholes: int) -> tuple[int, ...]:
    return (*sorted({x for whole in set(wholes) for x in divisors(whole) if x < steps}), steps)


@lru_cache(maxsize=4096)
def next_dense(least: int) -> int:
    """Rounds up to a number that has a divisor of every scale."""
    return next(filter(_is_dense, count(least))) if least > _UNSPLIT else least


def _is_dense(number: int) -> bool:
    """Tells whether each divisor is at most twice the one before it.

    That holds if each prime is at most twice the product of the smaller ones (Tenenbaum, 1986).
    """
    smaller, trial = 1, 2
    while trial <= 2 * smaller and trial * trial <= number:
        if number % trial:
            trial += 1
        else:
            smaller, number = smaller * trial, number // trial
    return number <= 2 * smaller
