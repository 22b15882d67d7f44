"""Searches exactly: takes the spatial choices in order of their bounds, and solves each in C."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from math import gcd, inf
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.mapper.accelerator.model import MappingCost, evaluate
from einsmith.mapper.accelerator.spatial import lower_bounds, spatial_choices
from einsmith.mapper.accelerator.tables import SearchTables
from einsmith.mapper.accelerator.task import MappedLoops, Task
from einsmith.targets.includes import Includer
from einsmith.toolchain.errors import BuildError
from einsmith.toolchain.libraries import load_library

MAX_BYTES = 768 << 20

_RUNNING, _FINISHED, _TRIMMED, _OUT_OF_MEMORY = range(4)
_FRONT = 3  # This objective makes the C keep the whole Pareto front.
_SLICE = 200_000  # So many transitions run between looks at the clock.
# So many choices first get a beam search of this width, to prune the exact one.
_SCOUTED, _BEAM = 8, 8
_BATCH = 256
_loading = Lock()


class Objective(IntEnum):
    EDP, ENERGY, LATENCY = range(3)

    def of(self, energy: float, latency: float) -> float:
        """Returns the objective's value, in pJ*cycles, pJ or cycles."""
        return (energy * latency, energy, latency)[self]


class NoMapping(ValueError):
    """No mapping is legal. A task that is past a limit raises a plain ValueError."""


class FoundMapping(NamedTuple):
    task: Task
    loops: MappedLoops
    cost: MappingCost

    def value(self, objective: Objective) -> float:
        return objective.of(self.cost.energy, self.cost.latency)


@cache
def _library() -> SimpleNamespace:
    """Builds and loads the search's C. Calls through the result release the GIL."""
    source = Includer(Path(__file__).with_name("c")).read("search.c")
    try:
        library = load_library(source, ["-ffp-contract=off"], platform.machine())
    except BuildError as error:
        raise BuildError(f"the search cannot be built: {error.cause}", error.remedy) from None
    address, number = ctypes.c_void_p, ctypes.c_int64
    signatures: dict[str, tuple[Any, ...]] = {
        "create": (address, number, number),
        "destroy": (None, address),
        "begin": (None, address, address, address, address, number),
        "advance": (number, address, number),
        "open_bounds": (None, address, address),
        "sift": (None, address, address, number, address),
        "winner_count": (number, address),
        "winner_serial": (number, address, number),
        "winner_steps": (number, address, number, address),
    }
    functions = {x: ctypes.CFUNCTYPE(*types)((x, library)) for x, types in signatures.items()}
    return SimpleNamespace(**functions)


class MappingSearch:
    """Keeps the best mappings of all the tasks that it is given. Use it in a `with` block.

    Once it has a mapping, it heeds `should_stop`. `bound` is then the least of what it left open.
    """

    def __init__(
        self,
        objective: Objective = Objective.EDP,
        keeps_front: bool = False,
        should_stop: Callable[[], bool] = lambda: False,
        most_bytes: int = MAX_BYTES,
    ) -> None:
        with _loading:
            self._c = _library()
        self._state = self._c.create(_FRONT if keeps_front else objective, most_bytes)
        if not self._state:
            raise MemoryError("there is no memory for the search")
        self._objective, self._should_stop = objective, should_stop
        self._winners: dict[int, tuple[Task, MappedLoops]] = {}
        self._open_bound = inf
        self.is_complete, self.ran_out_of_memory = True, False

    def __enter__(self) -> "MappingSearch":
        return self

    def __exit__(self, *_: object) -> None:
        self._c.destroy(self._state)

    @property
    def is_stopped(self) -> bool:
        return bool(self._winners) and self._should_stop()

    def results(self) -> list[FoundMapping]:
        """Returns the mappings that were kept, the best first."""
        found = [FoundMapping(*each, evaluate(*each)) for each in self._winners.values()]
        return sorted(found, key=lambda x: x.value(self._objective))

    def bound(self) -> float:
        return min(self._open_bound, self.results()[0].value(self._objective))

    def add(self, task: Task) -> None:
        """Searches a task.

        Raises NoMapping if neither it nor an earlier one has a legal mapping.
        """
        tables, choices = SearchTables(task), spatial_choices(task)
        bounds = lower_bounds(task, choices)
        values = np.asarray(self._objective.of(*bounds.T))
        order = np.lexsort((bounds.prod(axis=1), values))
        choices, bounds, values = choices[order], bounds[order], values[order]
        is_open = np.ones(len(choices), bool)
        for width in (_BEAM, 0):
            for scouted, (at, record) in enumerate(self._hopeful(tables, choices, bounds, is_open)):
                if self.is_stopped or (width and self._winners and scouted >= _SCOUTED):
                    break
                status = self._run(tables, choices[at], record, width)
                is_open[at] = status != _FINISHED
                self.ran_out_of_memory |= status == _OUT_OF_MEMORY
                if not width and status != _FINISHED:
                    reachable = np.empty(3)
                    self._c.open_bounds(self._state, reachable.ctypes.data)
                    values[at] = reachable[self._objective] if reachable[0] < inf else values[at]
        is_open &= self._has_hope(bounds)
        self.is_complete &= not is_open.any()
        self._open_bound = min(self._open_bound, values[is_open].min(initial=inf))
        if not self._winners and self.ran_out_of_memory:
            raise MemoryError("the search ran out of memory before it found a legal mapping")
        if not self._winners:
            raise NoMapping(f"no mapping is legal. {_obstacle(task, choices)}")

    def _has_hope(self, bounds: Array) -> Array:
        has_hope = np.empty(len(bounds), bool)
        self._c.sift(self._state, bounds.ctypes.data, len(bounds), has_hope.ctypes.data)
        return has_hope

    def _hopeful(
        self, tables: SearchTables, choices: Array, bounds: Array, is_open: Array
    ) -> Iterator[tuple[int, Array]]:
        """Yields the open choices that could still win in their turn, each with its record."""
        waiting, size = is_open.nonzero()[0], _SCOUTED + 1
        while len(waiting := waiting[self._has_hope(bounds[waiting])]):
            batch, waiting, size = waiting[:size], waiting[size:], min(8 * size, _BATCH)
            records = tables.choice_records(choices[batch])
            for number, at in enumerate(batch.tolist()):
                if self._has_hope(bounds[at : at + 1])[0]:
                    yield at, records[number : number + 1]

    def _run(self, tables: SearchTables, choice: Array, record: Array, width: int) -> int:
        c, state = self._c, self._state
        c.begin(state, *(x.ctypes.data for x in (tables.problem, tables.steps, record)), width)
        while (status := c.advance(state, _SLICE)) == _RUNNING:
            if c.winner_count(state) and self._should_stop():
                break
        before, self._winners = self._winners, {}
        for at in range(c.winner_count(state)):
            if (serial := c.winner_serial(state, at)) not in before:
                trail = np.empty((64, 2), np.int64)
                trail = trail[: c.winner_steps(state, at, trail.ctypes.data)]
                before[serial] = tables.task, tables.loops(choice, trail.tolist())
            self._winners[serial] = before[serial]
        return int(status)


def _obstacle(task: Task, choices: Array) -> str:
    """Says what is wrong with the least demanding mapping, whose free loops are all outermost."""
    levels, left = task.architecture.levels, task.nest.sizes
    loops: list[dict[str, int]] = [{} for _ in levels]
    for at, demands in enumerate(task.fixed):
        for _, names, factor in demands:
            for name in names:
                loops[at][name] = share = gcd(factor, left[name])
                left[name], factor = left[name] // share, factor // share
    for x in task.nest.dimensions:
        free = [at for at in task.architecture.memories if x.alias not in levels[at].fixed]
        if free:
            loops[free[0]][x.name] = left[x.name]
        elif left[x.name] > 1 and not len(choices):
            fixers = ", ".join(level.name for level in levels if x.alias in level.fixed)
            return (
                f"{fixers}: `fixed` leaves a factor of {left[x.name]} of {x.name} that no memory "
                "may loop over and no fanout can take"
            )
    least = tuple(tuple(loop for loop in own.items() if loop[1] > 1) for own in loops)
    faults = sorted(task.faults(least), key=lambda fault: fault.startswith("the loops"))
    if not faults:
        steering = (x for at, x in enumerate(levels) if task.bounds[at] or task.is_exclusive(at))
        listed = ", ".join(level.name for level in steering)
        return f"{listed}: no tiles that fit also meet `least`, `most` and `exclusive`"
    return f"Even with the smallest tiles, {faults[0]}"
