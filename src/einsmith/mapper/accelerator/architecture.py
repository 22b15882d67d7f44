"""Describes an accelerator: memories and fanouts from the outermost in, then the multipliers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import TypeAlias

OPERANDS = ("in", "w", "out")
OTHERS = "*"  # In an order, it stands for every dimension that is not named.
MAX_LEVELS, MAX_MEMORIES = 24, 12


@dataclass(frozen=True)
class Memory:
    """One instance of a memory.

    Sizes are in values, bandwidths in values a cycle, and leakage in pJ a cycle.
    """

    name: str
    read_pj: float
    write_pj: float
    size: int | None = None
    keeps: tuple[str, ...] = OPERANDS
    read_bw: float = inf
    write_bw: float = inf
    buffering: int = 1
    leak_pj: float = 0
    order: tuple[str, ...] = ()  # It runs from outer to inner. Other dimensions go anywhere.
    fixed: Mapping[str, int] = field(default_factory=dict)
    shared_bw: float = inf  # It limits reads and writes together.
    least: Mapping[str, int] = field(default_factory=dict)  # It bounds loops that are not fixed.
    most: Mapping[str, int] = field(default_factory=dict)

    @property
    def capacity(self) -> float:
        return inf if self.size is None else self.size // self.buffering


@dataclass(frozen=True)
class Fanout:
    name: str
    mesh: int
    dims: tuple[str, ...] | None = None  # None takes any dimension but those fixed at 1.
    fixed: Mapping[str, int] = field(default_factory=dict)
    multicast: bool | tuple[str, ...] = True  # A tuple names the operands that have it.
    reduction: bool = True
    power_gating: bool = False
    least: Mapping[str, int] = field(default_factory=dict)  # It bounds loops that are not fixed.
    most: Mapping[str, int] = field(default_factory=dict)
    exclusive: bool = False  # It spreads no dimension that the fanout just outside it does.

    def multicasts(self, role: int) -> bool:
        given = self.multicast
        return given if isinstance(given, bool) else OPERANDS[role] in given


@dataclass(frozen=True)
class Compute:
    name: str
    mac_pj: float
    cycles: float = 1
    leak_pj: float = 0


HierarchyLevel: TypeAlias = Memory | Fanout


@dataclass(frozen=True)
class Architecture:
    name: str
    levels: tuple[HierarchyLevel, ...]
    compute: Compute
    notes: tuple[str, ...] = ()  # They say what its reader had to assume.

    def __post_init__(self) -> None:
        names = [level.name for level in (*self.levels, self.compute)]
        if len(names) > MAX_LEVELS:
            raise ValueError(f"there are {len(names)} levels, and the limit is {MAX_LEVELS}")
        if (count := len(self.memories)) > MAX_MEMORIES:
            raise ValueError(f"there are {count} memories, and the limit is {MAX_MEMORIES}")
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two levels are named {name!r}")
        if not self.levels or not isinstance(self.levels[0], Memory):
            raise ValueError(f"the first level must be a memory, and {names[0]} is not")
        for operand in OPERANDS:
            if not any(operand in memory.keeps for memory in self.memories.values()):
                raise ValueError(f"no memory keeps the operand {operand!r}")

    @cached_property
    def memories(self) -> dict[int, Memory]:
        """Returns the memories, by their positions in `levels`."""
        return {at: x for at, x in enumerate(self.levels) if isinstance(x, Memory)}

    @cached_property
    def fanouts(self) -> dict[int, Fanout]:
        return {at: x for at, x in enumerate(self.levels) if isinstance(x, Fanout)}

    @property
    def dimension_names(self) -> frozenset[str]:
        """Returns the names of the dimensions that the constraints mention."""
        listed = (x.order if isinstance(x, Memory) else x.dims or () for x in self.levels)
        bound = ((*x.fixed, *x.least, *x.most) for x in self.levels)
        return frozenset().union(*listed, *bound) - {OTHERS}
