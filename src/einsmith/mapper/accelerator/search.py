"""Searches exactly: lists the choices of spatial loops, and has the C solve them."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import replace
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
from einsmith.mapper.accelerator.spatial import widest_choices
from einsmith.mapper.accelerator.tables import WINNER, SearchTables
from einsmith.mapper.accelerator.task import MappedLoops, Task
from einsmith.targets.includes import Includer
from einsmith.toolchain.errors import BuildError
from einsmith.toolchain.libraries import load_library

MAX_BYTES = 768 << 20

_FRONT = 3  # This objective makes the C keep the whole Pareto front.
_SLICE = 200_000  # This many transitions run between looks at the clock.
_BEAM = 8  # The first few choices get a beam search of this width, to prune the exact one.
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
        "begin": (number, address, address, address, address, number, number),
        "advance": (ctypes.c_double, address, number),
        "open_bounds": (number, address, address),
        "winner_count": (number, address),
        "copy_winners": (None, address, address),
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
        self._winners: dict[int, FoundMapping] = {}
        self._open_bound = inf
        self.is_complete, self.ran_out_of_memory = True, False
        self.progress = 0.0  # This share of the task under way is done.

    def __enter__(self) -> "MappingSearch":
        return self

    def __exit__(self, *_: object) -> None:
        self._c.destroy(self._state)

    @property
    def is_stopped(self) -> bool:
        return bool(self._c.winner_count(self._state)) and self._should_stop()

    def results(self) -> list[FoundMapping]:
        """Returns the mappings that were kept, the best first."""
        return sorted(self._winners.values(), key=lambda x: x.value(self._objective))

    def bound(self) -> float:
        return min(self._open_bound, self.results()[0].value(self._objective))

    def add(self, task: Task) -> None:
        """Searches a task.

        Raises NoMapping if neither it nor an earlier one has a legal mapping.
        """
        c, state, tables = self._c, self._state, SearchTables(*widest_choices(task))
        records = (x.ctypes.data for x in (tables.problem, tables.choices, tables.tile_sizes))
        if not c.begin(state, *records, len(tables.choices), _BEAM):
            raise MemoryError("there is no memory for the search")
        self.progress = 0
        while self.progress < 1 and not self.is_stopped:
            self.progress = c.advance(state, _SLICE)
        reachable = np.empty(3)
        self.ran_out_of_memory |= bool(c.open_bounds(state, reachable.ctypes.data))
        self.is_complete &= bool(reachable[self._objective] == inf)
        self._open_bound = min(self._open_bound, float(reachable[self._objective]))

        winners = np.empty(c.winner_count(state), WINNER)
        c.copy_winners(state, winners.ctypes.data)
        self._winners = {
            serial: self._winners.get(serial) or _costed(*tables.mapping(winner))
            for serial, winner in zip(winners["serial"].tolist(), winners, strict=True)
        }
        if not self._winners and self.ran_out_of_memory:
            raise MemoryError("the search ran out of memory before it found a legal mapping")
        if not self._winners:
            raise NoMapping(f"no mapping is legal. {_obstacle(task, tables.choices)}")


def _costed(task: Task, loops: MappedLoops) -> FoundMapping:
    return FoundMapping(task, loops, evaluate(task, loops))


def _obstacle(task: Task, choices: Array) -> str:
    """Says what is wrong with the least demanding mapping, whose free loops are all outermost."""
    keeps = {at: x.must_keep for at, x in task.architecture.memories.items()}
    task = replace(task, architecture=task.architecture.keeping(keeps), remainders=False)
    levels, left = task.architecture.levels, task.nest.sizes
    loops: list[dict[str, int]] = [{} for _ in levels]
    for at, demands in enumerate(task.fixed):
        for _, names, factor, _ in demands:
            for name in names:
                loops[at][name] = share = gcd(factor, left[name])
                left[name], factor = left[name] // share, factor // share
    unplaced = []
    for x in task.nest.dimensions:
        free = [at for at in task.architecture.memories if x.alias not in levels[at].fixed]
        if free:
            loops[free[0]][x.name] = left[x.name]
        elif left[x.name] > 1:
            fixers = ", ".join(level.name for level in levels if x.alias in level.fixed)
            unplaced.append(
                f"{fixers}: `fixed` leaves a factor of {left[x.name]} of {x.name} that no memory "
                "may loop over and no fanout can take"
            )
    least = tuple(tuple(loop for loop in own.items() if loop[1] > 1) for own in loops)
    faults = [fault for fault in task.faults(least) if not fault.startswith("the loops")]
    if unplaced and not (faults and len(choices)):
        return unplaced[0]
    if not faults:
        steering = (x for at, x in enumerate(levels) if task.bounds[at] or task.is_exclusive(at))
        listed = ", ".join(level.name for level in steering)
        return f"{listed}: no tiles that fit also meet `least`, `most` and `exclusive`"
    return f"Even with the smallest tiles, {faults[0]}"
