"""Computes a mapping's accesses, energy and latency. docs/cost-model.md states these rules.

Where `is_factorflow` is tested, FactorFlow's rule has a fault that the default model repairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from einsmith.mapper.accelerator.nest import OUT, Count
from einsmith.mapper.accelerator.task import MappedLoops, Task
from einsmith.mapper.accelerator.traffic import (
    SpatialLoops,
    StreamTraffic,
    stream_traffic,
    without_idle,
)

# Each memory has the reads of in, w and out, and then their writes.
Counts: TypeAlias = dict[int, list[Count]]


def accesses(spread: SpatialLoops, traffic: Sequence[StreamTraffic]) -> Counts:
    """Returns each memory's reads and writes, which are linear in the streams' traffic."""
    task = spread.task
    counts: Counts = {at: [0] * 6 for at in task.architecture.memories}
    for stream, (down, updates) in zip(task.streams, traffic, strict=True):
        role, _, parent, child = stream
        above = counts[parent]
        above[role], above[role + 3] = above[role] + down, above[role + 3] + updates
        if child in counts:
            sharers = spread.sharers(stream)
            counts[child][role + 3] = sharers.down * down
            if role == OUT and not task.free_drains:
                counts[child][role] = sharers.updates * above[role + 3]
    return counts


def port_cycles(spread: SpatialLoops, counts: Counts) -> dict[int, tuple[Count, Count, Count]]:
    """Returns the cycles that each memory's busiest instance reads, writes, and does either."""
    task, cycles = spread.task, {}
    for at, memory in task.architecture.memories.items():
        reads, writes, instances = 0, 0, spread.instances(at)
        for role, operand, parent, _ in task.streams:
            if parent == at:
                words = task.words(memory, role) * spread.imbalance(operand, at)
                reads += words * counts[at][role]
                writes += words * counts[at][role + 3]
        cycles[at] = (
            reads / (instances * memory.read_bw),
            writes / (instances * memory.write_bw),
            (reads + writes) / (instances * memory.shared_bw),
        )
    return cycles


def access_energies(task: Task, counts: Counts) -> dict[int, Count]:
    return {
        at: sum(
            task.words(memory, role)
            * (counts[at][role] * memory.read_pj + counts[at][role + 3] * memory.write_pj)
            for role in range(3)
        )
        for at, memory in task.architecture.memories.items()
    }


def hop_energies(spread: SpatialLoops, traffic: Sequence[StreamTraffic]) -> dict[int, Count]:
    """Returns the energy of each fanout that has any."""
    task = spread.task
    return {
        at: sum(
            fanout.hop_pj * task.words(fanout, stream.role) * transfers * hops
            for stream, terms in zip(task.streams, traffic, strict=True)
            if stream.parent < at < stream.child
            for transfers, hops in zip(terms, spread.hops(stream, at), strict=True)
        )
        for at, fanout in task.architecture.fanouts.items()
        if fanout.hop_pj
    }


def compute_cycles(spread: SpatialLoops) -> Count:
    return prod(spread.steps.values()) * spread.task.architecture.compute.cycles


def leakages(spread: SpatialLoops) -> dict[int, Count]:
    """Returns the leakage of each memory and, last, of the multipliers, in pJ a cycle."""
    architecture = spread.task.architecture
    leaks = {at: memory.leak_pj for at, memory in architecture.memories.items()}
    leaks[len(architecture.levels)] = architecture.compute.leak_pj
    return {at: leak * spread.powered(at) for at, leak in leaks.items()}


@dataclass(frozen=True)
class MappingCost:
    counts: Counts
    energies: dict[int, float]  # They are by level, with the multipliers' last.
    ports: dict[int, tuple[float, float, float]]
    compute_cycles: float
    latency: float
    utilisation: float

    @property
    def energy(self) -> float:
        return sum(self.energies.values())


def evaluate(task: Task, loops: MappedLoops) -> MappingCost:
    architecture, spread = task.architecture, SpatialLoops(task, loops)
    compute, last = architecture.compute, len(architecture.levels)
    traffic = [stream_traffic(loops, spread, x) for x in task.streams]
    ports, latency = port_cycles(spread, accesses(spread, traffic)), compute_cycles(spread)
    traffic = [without_idle(spread, *x) for x in zip(task.streams, traffic, strict=True)]
    counts = accesses(spread, traffic)
    durations = {last: compute.cycles}
    for at in reversed(ports):
        latency = durations[at] = max(latency, *ports[at])
    energies = access_energies(task, counts) | hop_energies(spread, traffic)
    energies[last] = task.nest.macs * compute.mac_pj
    for at, leakage in leakages(spread).items():
        energies[at] += leakage * (durations[at] if task.is_factorflow else latency)
    multipliers = prod(x.mesh for x in architecture.fanouts.values())
    utilisation = task.nest.macs / (prod(spread.steps.values()) * multipliers)
    return MappingCost(counts, energies, ports, compute_cycles(spread), latency, utilisation)
