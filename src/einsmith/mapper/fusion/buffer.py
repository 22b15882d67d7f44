"""Picks the memory in which fused layers meet, and prices copies to it and from it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations
from math import inf
from typing import NamedTuple, TypeAlias

from einsmith.mapper.accelerator.architecture import OPERANDS, Architecture, Memory
from einsmith.mapper.accelerator.model import leakages
from einsmith.mapper.accelerator.nest import IN, OUT, W
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.accelerator.traffic import SpatialLoops

Roles: TypeAlias = frozenset[int]


class CopyEnd(NamedTuple):
    at: int  # This is the memory's position.
    is_write: bool
    energy: float
    cycles: float


class TensorCopy(NamedTuple):
    """Accesses outside any layer's mapping. No layer works meanwhile."""

    tensor: int
    role: int
    values: int
    ends: tuple[CopyEnd, ...]


class StreamingCost(NamedTuple):
    energies: list[float]  # These are beyond `floor`'s, and then beyond each of `residences`.
    cycles: float


class FusionBuffer:
    """The outermost memory on chip that keeps inputs, if no fanout is outside it.

    A tensor that is *resident* there takes no part in a layer's traffic with the memories outside.
    Its prices are for the widths of one task's operands.
    """

    def __init__(self, task: Task) -> None:
        self._task, architecture = task, task.architecture
        self._memories = memories = architecture.memories
        keepers = [
            [at for at, x in memories.items() if name in (*x.keeps, *x.may_keep)]
            for name in OPERANDS
        ]
        self.levels = architecture.levels
        self.outer = [own[0] for own in keepers]
        inside = [at for at in keepers[IN][1:2] if self.outer[OUT] < at]
        self.is_present = bool(inside) and inside[0] < min(architecture.fanouts, default=inf)
        self.at = inside[0] if self.is_present else 0
        self.memory = memory = memories[self.at]
        self.bits = memory.capacity * memory.word
        self._kept = frozenset(x for x in range(3) if self.at in keepers[x])
        roles = {IN, OUT} | {W} & {x for x in self._kept if self.outer[x] < self.at}
        self.roles = frozenset(roles if self.is_present else ())
        # A layer's tiles of these pass through it even when they are not resident.
        self.certain = frozenset(x for x in self.roles if OPERANDS[x] in memory.must_keep)
        # Whatever is resident, a layer costs no less than it does with one of these sets.
        others = subsets(sorted(self.roles - self.certain), len(OPERANDS))
        self.residences = [self.certain.union(x) for x in others if self.is_present]
        spread = SpatialLoops(task, [() for _ in architecture.levels])
        self.leakages: dict[int, float] = leakages(spread)
        self._accesses: dict[tuple[int, int, bool], tuple[float, float]] = {}

    def width(self, role: int) -> int:
        return self._task.widths(self.memory)[role]

    def matters(self, resident: Roles) -> bool:
        """Tells whether a layer with these resident operands could use any room."""
        return not self._kept <= resident

    def holding(self, architecture: Architecture, resident: Roles, bits: float) -> Architecture:
        """Returns what a layer sees: these operands are here already, and so many bits are free."""
        names, levels = tuple(OPERANDS[x] for x in sorted(resident)), list(architecture.levels)
        for at, memory in architecture.memories.items():
            if at <= self.at:
                keeps = (
                    x for x in OPERANDS if (at == self.at if x in names else x in memory.keeps)
                )
                free = tuple(x for x in memory.may_keep if x not in names)
                levels[at] = memory = replace(memory, keeps=tuple(keeps), may_keep=free)
            if at == self.at:
                size = None if bits == inf else int(bits // memory.word) * memory.buffering
                word_bits = None if memory.counts_values else memory.word
                levels[at] = replace(memory, resident=names, size=size, word_bits=word_bits)
        return replace(architecture, levels=tuple(levels))

    def floor(self, architecture: Architecture) -> Architecture:
        """Returns an architecture on which a layer costs no more, whatever is resident."""
        held = self.holding(architecture, self.certain, inf if self.is_present else self.bits)
        free = {at: _free(held.memories[at]) for at in self.outer}
        levels = (free.get(at, x) for at, x in enumerate(held.levels))
        return replace(held, levels=tuple(levels))

    def least_streaming(self, volumes: Iterable[tuple[int, float]], held: Roles) -> StreamingCost:
        """Bounds what it takes to stream or copy so many values by role, if some are resident."""
        outside, inside, ports = [0.0] * 3, [0.0] * 3, dict[tuple[int, bool], float]()
        for role, values in volumes:
            at, is_written = self.outer[role], role == OUT
            energy, cycles = self._access(at, role, is_written)
            outside[role] += values * energy
            if not (is_written and self._task.free_drains):
                inside[role] += values * self._access(self.at, role, not is_written)[0]
            ports[at, is_written] = ports.get((at, is_written), 0) + values * cycles
        energies = [sum(outside) + sum(inside[x] for x in self.certain)]
        for roles in self.residences:
            energies.append(sum(outside[x] + inside[x] for x in roles) if held <= roles else inf)
        return StreamingCost(energies, max(ports.values(), default=0))

    def fill(self, tensor: int, role: int, values: int) -> TensorCopy:
        return self._copy(tensor, role, values, (self.outer[role], False), (self.at, True))

    def drain(self, tensor: int, values: int) -> TensorCopy:
        reads = [(self.at, False)] * (not self._task.free_drains)
        return self._copy(tensor, OUT, values, *reads, (self.outer[OUT], True))

    def residual(self, tensor: int, values: int, is_resident: bool) -> TensorCopy:
        return self._copy(tensor, IN, values, (self.at if is_resident else self.outer[IN], False))

    def price(self, copies: Collection[TensorCopy]) -> tuple[float, float]:
        """Returns the energy and the cycles of copies that are made one after another."""
        energy = sum(end.energy for x in copies for end in x.ends)
        cycles = sum(max(end.cycles for end in x.ends) for x in copies)
        return energy + cycles * sum(self.leakages.values()), cycles

    def _copy(self, tensor: int, role: int, values: int, *ends: tuple[int, bool]) -> TensorCopy:
        priced = (CopyEnd(x, y, *(values * z for z in self._access(x, role, y))) for x, y in ends)
        return TensorCopy(tensor, role, values, tuple(priced))

    def _access(self, at: int, role: int, is_write: bool) -> tuple[float, float]:
        """Returns the energy and the cycles of one value."""
        if (key := (at, role, is_write)) not in self._accesses:
            x = self._memories[at]
            energy, bandwidth = (x.write_pj, x.write_bw) if is_write else (x.read_pj, x.read_bw)
            words = self._task.words(x, role)
            self._accesses[key] = words * energy, words / min(bandwidth, x.shared_bw)
        return self._accesses[key]


def subsets(items: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    sizes = range(min(most, len(items)) + 1)
    return chain.from_iterable(combinations(items, size) for size in sizes)


def _free(memory: Memory) -> Memory:
    return replace(memory, read_pj=0, write_pj=0, read_bw=inf, write_bw=inf, shared_bw=inf)
