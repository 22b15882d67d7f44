"""Enumerates the choices of spatial loops, and bounds what a mapping with each can cost."""

from math import prod

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.accelerator.model import (
    SpatialLoops,
    StreamTraffic,
    access_energies,
    accesses,
    compute_cycles,
    leakages,
    next_memory,
    port_cycles,
)
from einsmith.mapper.accelerator.nest import OUT, Count, divisors
from einsmith.mapper.accelerator.task import Stream, Task

MAX_CHOICES = 500_000

# A pair is one option of a fanout, with one choice for those outside it.
_MAX_PAIRS = 100 * MAX_CHOICES
_BATCH = 1 << 15


def spatial_choices(task: Task) -> Array:
    """Returns every legal set of spatial factors, indexed by choice, fanout and dimension."""
    sizes = np.array(list(task.nest.sizes.values()), np.int64)
    choices, run = np.ones((1, 0, len(sizes)), np.int64), 0
    for at, fanout in task.architecture.fanouts.items():
        options, left = _options(task, at, fanout), sizes // choices.prod(axis=1)
        _check_count(fanout, len(options) * len(choices), _MAX_PAIRS)
        fitting = np.ones((len(choices), len(options)), bool)
        for column, factors in zip(left.T, options.T, strict=True):
            distinct, places = np.unique(factors, return_inverse=True)
            fitting &= (column[:, None] % distinct == 0)[:, places]
        if task.is_exclusive(at):
            fitting &= ~((choices[:, -1] > 1) @ (options > 1).T)
        _check_count(fanout, int(fitting.sum()), 4 * MAX_CHOICES)
        outer, own = fitting.nonzero()
        choices = np.concatenate([choices[outer], options[own, None]], axis=1)

        # Among neighbouring fanouts of the usual kind, only each dimension's product matters.
        is_usual = fanout.multicast is True and fanout.reduction and not fanout.power_gating
        run = is_usual * (1 + run * (at - 1 in task.architecture.fanouts))
        if run > 1 and choices.size and not task.is_exclusive(at + 1):
            merged = choices[:, -run:].prod(axis=1, keepdims=True)
            rows = np.concatenate([choices[:, :-run], merged], axis=1).reshape(len(choices), -1)
            whole = rows.view(np.dtype((np.void, rows[0].nbytes))).ravel()
            choices = choices[np.sort(np.unique(whole, return_index=True)[1])]
        _check_count(fanout, len(choices), MAX_CHOICES)
    return choices[_leave_fixed_factors(task, sizes // choices.prod(axis=1))]


def _check_count(fanout: Fanout, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"{fanout.name}: the fanouts down to it can be filled in too many ways (the limit is "
            f"{MAX_CHOICES:,}); narrow them with `dims` or `fixed`"
        )


def _options(task: Task, at: int, fanout: Fanout) -> Array:
    names, allowed = list(task.nest.sizes), task.allowed(at)
    options = np.ones((1, len(names)), np.int64)
    for name in allowed:
        factors = np.array(divisors(task.nest.sizes[name]))
        counts = np.searchsorted(factors, fanout.mesh // options.prod(axis=1), "right")
        _check_count(fanout, int(counts.sum()), MAX_CHOICES)
        options = options.repeat(counts, axis=0)
        starts = (counts.cumsum() - counts).repeat(counts)
        options[:, names.index(name)] = factors[np.arange(len(options)) - starts]
    for _, fixed, factor in task.fixed[at]:
        options = options[options[:, [names.index(x) for x in fixed]].prod(axis=1) == factor]
    for _, bounded, least, most in task.bounds[at]:
        products = options[:, [names.index(x) for x in bounded]].prod(axis=1)
        options = options[(least <= products) & (products <= most)]
    return options


def _leave_fixed_factors(task: Task, left: Array) -> Array:
    """Marks the choices that leave the memories' fixed factors, and no more if none is free."""
    names, suits = list(task.nest.sizes), np.ones(len(left), bool)
    memories = task.architecture.memories
    for alias in {x.alias for x in task.nest.dimensions}:
        demands = [x.factor for at in memories for x in task.fixed[at] if x.alias == alias]
        product = left[:, [names.index(x) for x in task.named(alias)]].prod(axis=1)
        is_free = len(demands) < len(memories)
        suits &= product % prod(demands) == 0 if is_free else product == prod(demands)
    return suits


def spread_of(task: Task, choices: Array) -> SpatialLoops:
    loops: list[list[tuple[str, Count]]] = [[] for _ in task.architecture.levels]
    for number, at in enumerate(task.architecture.fanouts):
        factors = dict(zip(task.nest.sizes, choices[:, number].T.astype(float), strict=True))
        loops[at] = [(name, factors[name]) for name in task.allowed(at)]
    return SpatialLoops(task, loops)


def least_traffic(spread: SpatialLoops, stream: Stream) -> StreamTraffic:
    """Bounds a stream's traffic: each child gets its part once, and a multiplier at every step."""
    task, operand = spread.task, stream.operand
    transfers, last = spread.transfers(stream, stream.parent), max(task.architecture.memories)
    if stream.child > last and (stream.parent == last or not task.is_factorflow):
        each = task.nest.macs / spread.instances(stream.child)
    elif task.is_factorflow and next_memory(task, stream.parent) < stream.child:
        # Across a bypass, FactorFlow's halo lets instances share their windows' overlap.
        each = operand.span(_left(spread, stream.parent))
        transfers = spread.penalty(stream, stream.parent, stream.child)
    else:
        each = operand.span(_left(spread, stream.child))
    down, updates = (each * x * y for x, y in zip(transfers, spread.repeats(stream), strict=True))
    if stream.role != OUT:
        return StreamTraffic(down, 0)
    if task.nest.bias:
        return StreamTraffic(down, updates)
    if not task.is_factorflow:
        return StreamTraffic(down - spread.first_touches(stream), updates)
    if stream.parent < last:
        return StreamTraffic(0, updates)
    left = _left(spread, stream.child)
    return StreamTraffic(
        down - down / prod(n for x, n in left.items() if x not in operand.dimensions), updates
    )


def _left(spread: SpatialLoops, at: int) -> dict[str, Count]:
    """Returns what the spatial loops outside a level leave of each dimension."""
    outside = spread.extents(-1, at)
    return {name: size / outside[name] for name, size in spread.task.nest.sizes.items()}


def variable_costs(spread: SpatialLoops, traffic: list[StreamTraffic]) -> list[Count]:
    """Returns the energy of the accesses, then the cycles of each port from the innermost out."""
    counts = accesses(spread, traffic)
    ports = reversed(port_cycles(spread, counts).values())
    return [sum(access_energies(spread.task, counts).values()), *(x for y in ports for x in y)]


def least_costs(spread: SpatialLoops) -> list[Count]:
    """Bounds `variable_costs` from below, and adds the multipliers' energy."""
    task, compute = spread.task, spread.task.architecture.compute
    energy, *ports = variable_costs(spread, [least_traffic(spread, x) for x in task.streams])
    leaked = task.is_factorflow * leakages(spread)[len(task.architecture.levels)] * compute.cycles
    return [energy + task.nest.macs * compute.mac_pj + leaked, *ports]


def port_leakages(spread: SpatialLoops) -> list[Count]:
    """Returns, for each port, the leakage that lasts as long as the slowest port up to it."""
    *memories, compute = leakages(spread).values()
    if spread.task.is_factorflow:
        return [x for leakage in reversed(memories) for x in (0, 0, leakage)]
    return [0] * (3 * len(memories) - 1) + [sum(memories) + compute]


def lower_bounds(task: Task, choices: Array) -> Array:
    """Returns the least energy and latency of each choice."""
    bounds = np.empty((len(choices), 2))
    for start in range(0, len(choices), _BATCH):
        spread = spread_of(task, choices[start : start + _BATCH])
        (energy, *ports), latency = least_costs(spread), compute_cycles(spread)
        for cycles, leakage in zip(ports, port_leakages(spread), strict=True):
            latency = np.maximum(latency, cycles)
            energy = energy + leakage * latency
        bounds[start : start + _BATCH].T[:] = np.broadcast_arrays(np.atleast_1d(energy), latency)
    return bounds
