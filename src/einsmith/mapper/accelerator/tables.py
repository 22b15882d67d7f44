"""Encodes a task and its spatial choices as the records of c/problem.h, and decodes answers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.mapper.accelerator.architecture import MAX_MEMORIES, OPERANDS
from einsmith.mapper.accelerator.model import StreamTraffic, compute_cycles
from einsmith.mapper.accelerator.nest import MAX_DIMENSIONS, OUT, divisors, prime_powers
from einsmith.mapper.accelerator.spatial import (
    least_costs,
    least_traffic,
    port_leakages,
    spread_of,
    variable_costs,
)
from einsmith.mapper.accelerator.task import FactorBound, MappedLoops, Task

_STREAMS, _PORTS = 3 * MAX_MEMORIES, 3 * MAX_MEMORIES


def _record(**fields: Any) -> "np.dtype[Any]":
    return np.dtype(list(fields.items()))


_INT, _REAL = np.int64, np.float64
_PER_DIMENSION = (_INT, (MAX_DIMENSIONS,))
_WINDOW = _record(dimensions=(_INT, (2,)), steps=(_REAL, (2,)))
_OPERAND = _record(
    plain=_INT, relevant=_INT, window_count=_INT, windows=(_WINDOW, (MAX_DIMENSIONS // 2,))
)
_STEP = _record(dimension=_INT, factor=_INT, prime_count=_INT, increment=_INT, field=_INT)
_MEMORY = _record(
    capacity=_REAL,
    keeps=_INT,
    allowed=_INT,
    ranks=_PER_DIMENSION,
    demand_count=_INT,
    demanded=_PER_DIMENSION,
    least=_PER_DIMENSION,
    most=_PER_DIMENSION,
)
_PROBLEM = _record(
    flags=(_INT, (2,)),
    counts=(_INT, (3,)),
    first_step=(_INT, (MAX_DIMENSIONS + 1,)),
    operands=(_OPERAND, (3,)),
    memories=(_MEMORY, (MAX_MEMORIES,)),
    streams=(_INT, (_STREAMS, 3)),
)
_STREAM_COSTS = _record(
    transfers=(_REAL, (MAX_MEMORIES, 2)),
    repeats=(_REAL, (2,)),
    first_touches=_REAL,
    no_halo=(_INT, (MAX_MEMORIES,)),
    least=(_REAL, (2,)),
    unit_costs=(_REAL, (2, 1 + _PORTS)),
)
_CHOICE = _record(
    temporal=(_REAL, (MAX_DIMENSIONS,)),
    inside=(_REAL, (MAX_MEMORIES, MAX_DIMENSIONS)),
    compute_cycles=_REAL,
    least=(_REAL, (1 + _PORTS,)),
    leakages=(_REAL, (_PORTS,)),
    streams=(_STREAM_COSTS, (_STREAMS,)),
)


def _put(columns: Array, values: Iterable[Any]) -> None:
    """Fills the first places of the last axis. A value may be an array with one for each row."""
    for at, value in enumerate(values):
        columns[..., at] = value


class SearchTables:
    def __init__(self, task: Task) -> None:
        self.task, self._names = task, list(task.nest.sizes)
        self._memories = list(reversed(task.architecture.memories))
        self.problem = np.zeros((), _PROBLEM)
        self.steps = self._steps()
        self.problem["flags"] = task.is_factorflow, task.nest.bias
        self.problem["counts"] = len(self._names), len(self._memories), len(task.streams)
        self._describe_operands()
        self._describe_memories()

    def _set(self, names: Iterable[str]) -> int:
        return sum(1 << self._names.index(name) for name in names)

    def _steps(self) -> Array:
        steps, shift = [], 0
        for at, size in enumerate(self.task.nest.sizes.values()):
            # Each divisor gets its number of primes, and what it adds to a packed tile.
            packed, fields = {1: (0, 0)}, {}
            for prime, power in prime_powers(size).items():
                packed = {
                    factor * prime**times: (count + times, increment + (times << shift))
                    for factor, (count, increment) in packed.items()
                    for times in range(power + 1)
                }
                fields[prime] = (1 << power.bit_length()) - 1 << shift
                shift += power.bit_length()
            factors = sorted(divisors(size)[1:], key=lambda factor: factor not in fields)
            steps += [(at, factor, *packed[factor], fields.get(factor, 0)) for factor in factors]
            self.problem["first_step"][at + 1] = len(steps)
        return np.array(steps, _STEP)

    def _describe_operands(self) -> None:
        for record, operand in zip(self.problem["operands"], self.task.nest.operands, strict=True):
            if operand:
                record["plain"] = self._set(operand.plain)
                record["relevant"] = self._set(operand.dimensions)
                record["window_count"] = len(operand.windows)
                for at, (names, steps) in enumerate(operand.windows):
                    record["windows"][at] = list(map(self._names.index, names)), steps
        numbers = {at: number for number, at in enumerate(self._memories)}
        for at, (role, _, parent, child) in enumerate(self.task.streams):
            self.problem["streams"][at] = role, numbers[parent], numbers.get(child, -1)

    def _describe_memories(self) -> None:
        task = self.task
        for record, at in zip(self.problem["memories"], self._memories, strict=False):
            memory = task.architecture.memories[at]
            demands = [FactorBound(*x, x.factor) for x in task.fixed[at] if x.factor > 1]
            demands += task.bounds[at]
            present = [role for role, operand in enumerate(task.nest.operands) if operand]
            record["capacity"], record["allowed"] = memory.capacity, self._set(task.allowed(at))
            record["keeps"] = sum(1 << role for role in present if OPERANDS[role] in memory.keeps)
            _put(record["ranks"], (task.ranks(memory).get(name, 0) for name in self._names))
            record["demand_count"] = len(demands)
            _put(record["demanded"], (self._set(x.dimensions) for x in demands))
            _put(record["least"], (x.least for x in demands))
            _put(record["most"], (x.most for x in demands))

    def choice_records(self, choices: Array) -> Array:
        task, records = self.task, np.zeros(len(choices), _CHOICE)
        spread, last = spread_of(task, choices), len(task.architecture.levels)
        spatial = spread.extents(-1, last)
        _put(records["temporal"], (size / spatial[x] for x, size in task.nest.sizes.items()))
        for number, at in enumerate(self._memories):
            _put(records["inside"][:, number], spread.extents(at, last).values())
        records["compute_cycles"] = compute_cycles(spread)
        _put(records["least"], least_costs(spread))
        _put(records["leakages"], port_leakages(spread))

        # Costs are linear, so those of one unit of each term are its coefficients.
        count = len(task.streams)
        units = np.eye(2 * count).reshape(count, 2, count, 2, 1)
        unit_costs = records["streams"]["unit_costs"][:, :count].transpose(1, 2, 0, 3)
        _put(unit_costs, variable_costs(spread, [StreamTraffic(*unit) for unit in units]))
        for own, stream in zip(records["streams"].T, task.streams, strict=False):
            _put(own["repeats"], spread.repeats(stream))
            _put(own["least"], least_traffic(spread, stream))
            own["first_touches"] = spread.first_touches(stream) if stream.role == OUT else 0
            for number, at in enumerate(self._memories):
                if stream.parent <= at < stream.child:
                    _put(own["transfers"][:, number], spread.transfers(stream, at))
                    blockers = spread.halo_blockers(stream, at).values()
                    own["no_halo"][:, number] = sum(
                        (x > 1) * (1 << d) for d, x in enumerate(blockers)
                    )
        return records

    def loops(self, choice: Array, trail: Sequence[Sequence[int]]) -> MappedLoops:
        """Decodes a mapping. `trail` has each step's memory and number, outermost first."""
        task = self.task
        levels: list[dict[str, int]] = [{} for _ in task.architecture.levels]
        for at, factors in zip(task.architecture.fanouts, choice.tolist(), strict=True):
            levels[at] = {x: n for x, n in zip(self._names, factors, strict=True) if n > 1}
        for number, step in reversed(trail):
            dimension, factor = self.steps[step].tolist()[:2]
            own, name = levels[self._memories[number]], self._names[dimension]
            own[name] = own.get(name, 1) * factor
        for name, extent in task.extents(x.items() for x in levels).items():
            if extent < task.nest.sizes[name]:
                levels[0][name] = levels[0].get(name, 1) * task.nest.sizes[name] // extent
        for at, memory in task.architecture.memories.items():
            levels[at] = {
                x: levels[at][x] for x in _in_order(list(levels[at]), task.ranks(memory))[::-1]
            }
        return tuple(tuple(level.items()) for level in levels)


def _in_order(names: Sequence[str], ranks: Mapping[str, int]) -> list[str]:
    """Sorts the names that have ranks among their own places."""
    ranked = iter(sorted((name for name in names if name in ranks), key=ranks.__getitem__))
    return [next(ranked) if name in ranks else name for name in names]
