"""Encodes a task and its spatial choices as the records of c/problem.h, and decodes answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.mapper.accelerator.architecture import MAX_LEVELS, MAX_MEMORIES, OPERANDS
from einsmith.mapper.accelerator.nest import MAX_DIMENSIONS, prime_powers
from einsmith.mapper.accelerator.spatial import steps_left
from einsmith.mapper.accelerator.task import MappedLoops, Task
from einsmith.mapper.accelerator.tiles import tile_sizes

MAX_OPTIONAL = 18  # A search decides so many bypasses at most.

_DEPTHS = 80


def _record(**fields: Any) -> "np.dtype[Any]":
    return np.dtype(list(fields.items()))


_INT, _REAL = np.int64, np.float64
_PER_DIMENSION = (_INT, (MAX_DIMENSIONS,))
_WINDOW = _record(dimensions=(_INT, (2,)), steps=(_REAL, (2,)))
_OPERAND = _record(
    sets=(_INT, (3,)),
    window_count=_INT,
    windows=(_WINDOW, (MAX_DIMENSIONS // 2,)),
    keepers=(_INT, (2,)),
)
_MEMORY = _record(
    capacity=_REAL,
    widths=(_REAL, (3,)),
    words=(_REAL, (3,)),
    energies=(_REAL, (3,)),
    port_cycles=(_REAL, (3,)),
    allowed=_INT,
    ranks=_PER_DIMENSION,
    demand_count=_INT,
    demanded=_PER_DIMENSION,
    least=_PER_DIMENSION,
    most=_PER_DIMENSION,
    largest_tile=(_REAL, (MAX_DIMENSIONS,)),
)
_FANOUT = _record(
    memory=_INT, is_gated=_INT, shares=(_INT, (3, 2)), mesh=_REAL, hop_pj=(_REAL, (3,))
)
_PROBLEM = _record(
    flags=(_INT, (3,)),
    counts=(_INT, (3,)),
    work=(_REAL, (5,)),
    sizes=(_REAL, (MAX_DIMENSIONS,)),
    operands=(_OPERAND, (3,)),
    memories=(_MEMORY, (MAX_MEMORIES,)),
    fanouts=(_FANOUT, (MAX_LEVELS,)),
)
# This one is in c/winners.h.
WINNER = _record(
    point=(_REAL, (2,)),
    serial=_INT,
    choice=_INT,
    keepers=(_INT, (3,)),
    step_count=_INT,
    levels=(np.int32, (_DEPTHS,)),
    steps=(np.int32, (_DEPTHS,)),
)


def _put(row: Array, values: Iterable[Any]) -> None:
    """Fills the first places of a row."""
    listed = list(values)
    row[: len(listed)] = listed


@lru_cache(maxsize=4096)
def _with_depths(sizes: tuple[int, ...]) -> Array:
    """Pairs each tile size with its number of primes. The whole counts one more than any other."""
    depths = [sum(prime_powers(size).values()) for size in sizes[:-1]]
    return np.array([*zip(sizes, (*depths, max(depths, default=-1) + 1), strict=True)], _INT)


class SearchTables:
    def __init__(self, task: Task, choices: Array) -> None:
        self.task, self._names = task, list(task.nest.sizes)
        self._memories = list(reversed(task.architecture.memories))
        self.choices, self.problem = np.ascontiguousarray(choices), np.zeros((), _PROBLEM)
        compute, fanouts = task.architecture.compute, task.architecture.fanouts
        self.problem["flags"] = task.is_factorflow, task.nest.bias, task.free_drains
        self.problem["counts"] = len(self._names), len(self._memories), len(fanouts)
        prices = compute.mac_pj, compute.cycles, compute.leak_pj
        self.problem["work"] = task.nest.macs, *prices, task.visits
        _put(self.problem["sizes"], task.nest.sizes.values())
        self._describe_operands()
        self._describe_memories()
        self._describe_fanouts()
        self._tile_tables: dict[int, Array] = {}  # They are by address.
        self.tile_sizes = self._list_tile_sizes()

    def _set(self, names: Iterable[str]) -> int:
        return sum(1 << self._names.index(name) for name in names)

    def _describe_operands(self) -> None:
        memories = [self.task.architecture.memories[at] for at in self._memories]
        for name, record, operand in zip(
            OPERANDS, self.problem["operands"], self.task.nest.operands, strict=True
        ):
            if not operand:
                continue
            relevant = self._set(operand.dimensions)
            record["sets"] = self._set(operand.plain), relevant, self._set(self._names) - relevant
            record["window_count"] = len(operand.windows)
            for at, (names, steps) in enumerate(operand.windows):
                record["windows"][at] = list(map(self._names.index, names)), steps
            record["keepers"] = (
                sum((name in x.must_keep) << number for number, x in enumerate(memories)),
                sum((name in x.may_keep) << number for number, x in enumerate(memories)),
            )
        if (count := sum(len(x.may_keep) for x in memories)) > MAX_OPTIONAL:
            raise ValueError(
                f"there are {count} bypasses to choose, and the limit is {MAX_OPTIONAL}; "
                "decide some of them"
            )

    def _describe_memories(self) -> None:
        task, largest = self.task, dict.fromkeys(self._names, 1.0)
        for record, at in zip(self.problem["memories"], self._memories, strict=False):
            memory, allowed = task.architecture.memories[at], task.allowed(at)
            ranks = task.ranks(memory)
            demands = [*(x for x in task.fixed[at] if x.most > 1), *task.bounds[at]]
            for name in allowed:
                largest[name] *= min((x.most for x in demands if name in x.dimensions), default=inf)
            record["capacity"], record["widths"] = (
                memory.capacity * memory.word,
                task.widths(memory),
            )
            record["words"] = [task.words(memory, role) for role in range(3)]
            record["energies"] = memory.read_pj, memory.write_pj, memory.leak_pj
            record["port_cycles"] = 1 / memory.read_bw, 1 / memory.write_bw, 1 / memory.shared_bw
            record["allowed"], record["demand_count"] = self._set(allowed), len(demands)
            _put(record["ranks"], (ranks.get(name, 0) for name in self._names))
            _put(record["demanded"], (self._set(x.dimensions) for x in demands))
            _put(record["least"], (x.least for x in demands))
            _put(record["most"], (x.most for x in demands))
            _put(record["largest_tile"], largest.values())

    def _describe_fanouts(self) -> None:
        for number, (at, x) in enumerate(self.task.architecture.fanouts.items()):
            inner_memories = sum(memory > at for memory in self._memories)
            shares = [(x.multicasts(role), x.reduction) for role in range(3)]
            hops = [x.hop_pj * self.task.words(x, role) for role in range(3)]
            self.problem["fanouts"][number] = inner_memories, x.power_gating, shares, x.mesh, hops

    def _list_tile_sizes(self) -> Array:
        """Returns, for each choice and dimension, the address of a table of tile sizes."""
        spread = self.choices.prod(axis=1)
        addresses = np.empty(spread.shape, _INT)
        for at, x in enumerate(self.task.nest.dimensions):
            counts, places = np.unique(steps_left(x.size, spread[:, at]), return_inverse=True)
            sizes = tile_sizes(self.task, x.alias, counts.tolist())
            tables = {table.ctypes.data: table for table in map(_with_depths, sizes)}
            addresses[:, at] = np.array(list(tables), _INT)[places]
            self._tile_tables |= tables
        return addresses

    def mapping(self, winner: Array) -> tuple[Task, MappedLoops]:
        """Decodes a winner. The task that comes with its loops has its bypasses."""
        task, count = self.task, winner["step_count"]
        levels: list[dict[str, int]] = [{} for _ in task.architecture.levels]
        choice = self.choices[winner["choice"]].tolist()
        for at, factors in zip(task.architecture.fanouts, choice, strict=True):
            levels[at] = {x: n for x, n in zip(self._names, factors, strict=True) if n > 1}
        tables = [self._tile_tables[x] for x in self.tile_sizes[winner["choice"]].tolist()]
        steps = zip(
            winner["levels"][:count].tolist(), winner["steps"][:count].tolist(), strict=True
        )
        trail = [(number, *divmod(step, MAX_DIMENSIONS)) for number, step in steps][::-1]
        trail += [(len(self._memories) - 1, -1, dimension) for dimension in range(len(tables))]
        for number, place, dimension in trail:
            size, name = int(tables[dimension][place, 0]), self._names[dimension]
            inside = prod(levels[at].get(name, 1) for at in self._memories[:number])
            if size > inside:
                levels[self._memories[number]][name] = ceil_div(size, inside)
        for at, memory in task.architecture.memories.items():
            levels[at] = {
                x: levels[at][x] for x in _in_order(list(levels[at]), task.ranks(memory))[::-1]
            }
        return self._keeping(winner["keepers"].tolist()), tuple(tuple(x.items()) for x in levels)

    def _keeping(self, keepers: Sequence[int]) -> Task:
        memories, owners = (
            self.task.architecture.memories,
            list(zip(OPERANDS, keepers, strict=True)),
        )
        keeps = {
            at: tuple(x for x, own in owners if own >> number & 1 or x in memories[at].must_keep)
            for number, at in enumerate(self._memories)
            if memories[at].may_keep
        }
        return (
            replace(self.task, architecture=self.task.architecture.keeping(keeps))
            if keeps
            else self.task
        )


def _in_order(names: Sequence[str], ranks: Mapping[str, int]) -> list[str]:
    """Sorts the names that have ranks among their own places."""
    ranked = iter(sorted((name for name in names if name in ranks), key=ranks.__getitem__))
    return [next(ranked) if name in ranks else name for name in names]
