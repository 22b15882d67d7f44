"""Describes an accelerator: memories and fanouts from the outermost in, then the multipliers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import NamedTuple, TypeAlias

OPERANDS = ("in", "w", "out")
OTHERS = "*"  # In an order, it stands for every dimension that is not named.
MAX_LEVELS, MAX_MEMORIES = 24, 12
DEFAULT_WORD_BITS = 8


class Bytes(int):
    """A size that was given in bytes."""


@dataclass(frozen=True)
class Memory:
    """One instance of a memory.

    Energies are for a word, bandwidths in words a cycle, and leakage in pJ a cycle. A value is one
    word unless the task gives bits. Without `word_bits`, a plain size counts values of any width.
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
    may_keep: tuple[str, ...] = ()  # A mapping may keep or bypass these, whatever `keeps` says.
    word_bits: int | None = None
    class_: str | None = None  # It says how energy and area follow the size.
    area_um2: float | None = None
    resident: tuple[str, ...] = ()  # These operands have room outside `size`. Fusion sets it.

    @property
    def word(self) -> int:
        """Returns the bits in a word."""
        return self.word_bits or DEFAULT_WORD_BITS

    @property
    def counts_values(self) -> bool:
        return self.word_bits is None and not isinstance(self.size, Bytes)

    @property
    def words(self) -> float:
        if self.size is None:
            return inf
        return 8 * self.size // self.word if isinstance(self.size, Bytes) else self.size

    @property
    def capacity(self) -> float:
        """Returns the words that tiles may fill."""
        return inf if self.size is None else self.words // self.buffering

    @property
    def must_keep(self) -> tuple[str, ...]:
        return tuple(x for x in self.keeps if x not in self.may_keep)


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
    hop_pj: float = 0  # A word takes this to reach the first instance, or pass on to the next.
    # With the fanout just outside it, as the two axes of a mesh, it spreads at most so much.
    most_together: Mapping[str, int] = field(default_factory=dict)

    def multicasts(self, role: int) -> bool:
        given = self.multicast
        return given if isinstance(given, bool) else OPERANDS[role] in given

    def shares(self, role: int) -> bool:
        """Tells whether an operand has spatial reuse, which for the output is reduction."""
        return self.reduction if OPERANDS[role] == "out" else self.multicasts(role)


@dataclass(frozen=True)
class Compute:
    name: str
    mac_pj: float
    cycles: float = 1
    leak_pj: float = 0
    area_um2: float | None = None


HierarchyLevel: TypeAlias = Memory | Fanout


class StorageLevel(NamedTuple):
    """A level as Timeloop has it, which may keep nothing, and the names of the fanouts below it."""

    name: str
    along_x: str = ""
    along_y: str = ""


@dataclass(frozen=True)
class Architecture:
    name: str
    levels: tuple[HierarchyLevel, ...]
    compute: Compute
    notes: tuple[str, ...] = ()  # They say what its reader had to assume.
    storage_levels: tuple[StorageLevel, ...] = ()  # These are known if Timeloop's files gave it.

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
            holders = [x for x in self.memories.values() if operand in (*x.keeps, *x.may_keep)]
            if not holders:
                raise ValueError(f"no memory keeps the operand {operand!r}")
            if operand in holders[0].may_keep:
                raise ValueError(
                    f"{holders[0].name}: `may_keep` has {operand!r}, which no memory outside it "
                    "keeps; move it to `keeps`"
                )

    @cached_property
    def memories(self) -> dict[int, Memory]:
        """Returns the memories, by their positions in `levels`."""
        return {at: x for at, x in enumerate(self.levels) if isinstance(x, Memory)}

    @cached_property
    def fanouts(self) -> dict[int, Fanout]:
        return {at: x for at, x in enumerate(self.levels) if isinstance(x, Fanout)}

    def keeping(self, keeps: Mapping[int, tuple[str, ...]]) -> "Architecture":
        """Returns a copy in which the memories at these positions keep these operands."""
        changed = {at: replace(self.memories[at], keeps=own) for at, own in keeps.items()}
        return replace(self, levels=tuple(changed.get(at, x) for at, x in enumerate(self.levels)))

    @property
    def dimension_names(self) -> frozenset[str]:
        """Returns the names of the dimensions that the constraints mention."""
        listed = (x.order if isinstance(x, Memory) else x.dims or () for x in self.levels)
        bound = ((*x.fixed, *x.least, *x.most) for x in self.levels)
        return frozenset().union(*listed, *bound) - {OTHERS}
