"""Tries padded extents. A prime size cannot be tiled, so a little wasted work can pay well."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.mapper.accelerator.nest import divisors
from einsmith.mapper.accelerator.search import MappingSearch, NoMapping
from einsmith.mapper.accelerator.task import Task

_WASTE = 1 / 8  # No more is added for the sake of divisors alone.
_QUANTA = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


def padded_sizes(task: Task, name: str) -> list[int]:
    """Returns the sizes to try: round numbers rich in divisors, and those that fill fanouts."""
    size, sizes = task.nest.sizes[name], [task.nest.sizes[name]]

    def rounded(quantum: int) -> int:
        return round_up(size, quantum)

    for padded in sorted({rounded(quantum) for quantum in _QUANTA}):
        if padded <= size * (1 + _WASTE) + 1 and len(divisors(padded)) > len(divisors(sizes[-1])):
            sizes.append(padded)
    fanouts = task.architecture.fanouts
    meshes = [fanout.mesh for at, fanout in fanouts.items() if name in task.allowed(at)]
    for mesh in {*meshes, prod(meshes)}:
        rounds = ceil_div(size, mesh)  # The fanout allows no fewer.
        filling = (rounded(rounds), rounded(mesh), rounded(4 * mesh), rounded(16 * mesh))
        sizes += [x for at, x in enumerate(filling) if x < size * (2 if at < 2 else 1 + _WASTE)]
    return sorted(set(sizes))


class Attempts(NamedTuple):
    tried: list[dict[str, int]]
    refused: list[dict[str, int]]  # These were past a limit, and so not searched.


def search_padded(search: MappingSearch, task: Task) -> Attempts:
    """Changes one extent at a time for as long as that gains."""
    options = {name: padded_sizes(task, name) for name in task.nest.sizes}
    tried, refused = attempts = Attempts([], [])

    def attempt(sizes: dict[str, int]) -> None:
        if sizes in tried or sizes in refused:
            return
        if search.is_stopped:
            search.is_complete = False
            return
        try:
            with suppress(NoMapping):
                search.add(replace(task, nest=task.nest.resized(sizes)))
            tried.append(sizes)
        except ValueError:
            refused.append(sizes)

    def roundest(name: str) -> int:
        cheap = [x for x in options[name] if x <= options[name][0] * (1 + _WASTE / 2)]
        return max(cheap, key=lambda size: len(divisors(size)))

    def best() -> dict[str, int]:
        return (search.results()[0].task if search.results() else task).nest.sizes

    attempt(task.nest.sizes)
    attempt({name: roundest(name) for name in options})
    start = None
    while start != best():
        start = best()
        for name, size in ((name, size) for name, sizes in options.items() for size in sizes):
            attempt(best() | {name: size})
    if not search.results() or task.nest.sizes in refused:
        search.add(task)  # This raises the error that says why.
    return attempts
