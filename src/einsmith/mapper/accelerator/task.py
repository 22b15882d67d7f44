"""Pairs a nest with an architecture and a cost model, and says which mappings are legal."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

from einsmith.integers import ceil_div
from einsmith.mapper.accelerator.architecture import (
    DEFAULT_WORD_BITS,
    OPERANDS,
    OTHERS,
    Architecture,
    Fanout,
    HierarchyLevel,
    Memory,
)
from einsmith.mapper.accelerator.nest import Count, Dataspace, MappedNest, divisors

MappedLoop: TypeAlias = tuple[str, int]
# A mapping has each level's loops, from outer to inner.
MappedLoops: TypeAlias = tuple[tuple[MappedLoop, ...], ...]


class FactorBound(NamedTuple):
    """At one level, the loops over these dimensions multiply to between `least` and `most`."""

    alias: str
    dimensions: tuple[str, ...]
    least: int
    most: int


class Stream(NamedTuple):
    """An operand's traffic between a memory and the next that keeps it, or else the multipliers."""

    role: int  # It is IN, W or OUT.
    operand: Dataspace
    parent: int
    child: int


@dataclass(frozen=True)
class Task:
    architecture: Architecture
    nest: MappedNest
    is_factorflow: bool = False  # If so, FactorFlow's rules apply to the letter, with their faults.
    free_drains: bool = False
    bits: tuple[int, ...] | None = None  # They are by operand. Without them, a value is a word.
    remainders: bool = False  # If so, a dimension's last tile may be short.
    has_few_factors: bool = False  # If so, the search spreads a size only as it would tile it.
    visits: int = 1  # This many runs add to the same outputs, and the costs are their mean.

    def __post_init__(self) -> None:
        if self.remainders and self.is_factorflow:
            raise ValueError("FactorFlow's model has no remainders")

    def words(self, level: HierarchyLevel, role: int) -> float:
        """Returns the words that a value takes to move."""
        word = level.word if isinstance(level, Memory) else DEFAULT_WORD_BITS
        return self.bits[role] / word if self.bits else 1

    def widths(self, memory: Memory) -> tuple[int, ...]:
        """Returns the bits that a value of each operand takes to store."""
        bits = self.bits if self.bits and not memory.counts_values else (memory.word,) * 3
        return tuple(n * (x not in memory.resident) for x, n in zip(OPERANDS, bits, strict=True))

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """Returns each operand's streams, from the outermost in."""
        streams = []
        for role, operand in enumerate(self.nest.operands):
            memories = self.architecture.memories.items()
            keepers = [at for at, memory in memories if OPERANDS[role] in memory.keeps]
            ends = zip(keepers, (*keepers[1:], len(self.architecture.levels)), strict=True)
            streams += [Stream(role, operand, *pair) for pair in ends] if operand else []
        return tuple(streams)

    @cached_property
    def fixed(self) -> tuple[tuple[FactorBound, ...], ...]:
        """Returns each level's fixed factors, lowered to divide what those outside them leave.

        With remainders, a factor that had to be lowered may be anything up to what was asked.
        """
        aliases = [x.alias for x in self.nest.dimensions]
        least_taken, most_taken, levels = dict.fromkeys(aliases, 1), dict.fromkeys(aliases, 1), []
        for level in self.architecture.levels:
            demands = []
            for alias, wanted in level.fixed.items():
                if names := self.named(alias):
                    sizes = [self.nest.sizes[name] for name in names]
                    left = prod(sizes) // least_taken[alias]
                    options = divisors(*sizes) if wanted > 1 else [1]
                    least = most = max(x for x in options if x <= wanted and left % x == 0)
                    least_taken[alias] *= least
                    if self.remainders:
                        least = min(least, ceil_div(prod(sizes), most_taken[alias]))
                        most = min(wanted, left)
                    demands.append(FactorBound(alias, names, least, most))
                    most_taken[alias] *= most
            levels.append(tuple(demands))
        return tuple(levels)

    @cached_property
    def bounds(self) -> tuple[tuple[FactorBound, ...], ...]:
        """Returns each level's bounds, but for the dimensions whose factors it fixes."""
        aliases, whole = dict.fromkeys(x.alias for x in self.nest.dimensions), self.nest.macs
        return tuple(
            tuple(
                FactorBound(x, self.named(x), level.least.get(x, 1), level.most.get(x, whole))
                for x in aliases
                if (x in level.least or x in level.most) and x not in level.fixed
            )
            for level in self.architecture.levels
        )

    def named(self, alias: str) -> tuple[str, ...]:
        return tuple(x.name for x in self.nest.dimensions if x.alias == alias)

    def allowed(self, at: int) -> list[str]:
        """Returns the dimensions that a level may loop over."""
        level = self.architecture.levels[at]
        barred = {x.alias for x in self.fixed[at] if x.most == 1}
        listed = level.dims if isinstance(level, Fanout) else None
        return [
            x.name
            for x in self.nest.dimensions
            if x.alias not in barred and (listed is None or x.alias in listed)
        ]

    def is_exclusive(self, at: int) -> bool:
        fanouts = self.architecture.fanouts
        return at in fanouts and at - 1 in fanouts and fanouts[at].exclusive

    def exclusions(self, at: int) -> list[str]:
        """Returns the dimensions that a level may not spread if the one outside it does.

        A dimension that both must spread covers the two, like one factor on both axes of a mesh.
        """
        if not self.is_exclusive(at):
            return []
        pair = self.architecture.levels[at - 1 : at + 1]
        return [
            x.name
            for x in self.nest.dimensions
            if any(level.fixed.get(x.alias, level.least.get(x.alias, 1)) == 1 for level in pair)
        ]

    def joint_bounds(self, at: int) -> list[FactorBound]:
        """Returns the bounds on the loops of a level and of the fanout just outside it together."""
        fanout = self.architecture.fanouts.get(at)
        bounds = fanout.most_together.items() if fanout else ()
        return [FactorBound(alias, self.named(alias), 1, most) for alias, most in bounds]

    def ranks(self, memory: Memory) -> dict[str, int]:
        """Ranks the dimensions in a memory's `order`, counting from 1 at the innermost."""
        order = memory.order[::-1]
        entries = {x.name: x.alias if x.alias in order else OTHERS for x in self.nest.dimensions}
        return {name: order.index(entry) + 1 for name, entry in entries.items() if entry in order}

    def extents(self, levels: Iterable[Iterable[tuple[str, Count]]]) -> dict[str, Count]:
        """Returns the product of each dimension's loops at these levels."""
        extents: dict[str, Count] = dict.fromkeys(self.nest.sizes, 1)
        for name, factor in (loop for loops in levels for loop in loops):
            extents[name] = extents[name] * factor
        return extents

    def footprint(self, memory: Memory, extents: Mapping[str, int]) -> int:
        """Counts the words in a memory's tiles. FactorFlow takes strides and dilations as 1."""
        tile, bits = {x: min(extents[x], size) for x, size in self.nest.sizes.items()}, 0
        for name, operand, width in zip(
            OPERANDS, self.nest.operands, self.widths(memory), strict=True
        ):
            if operand and name in memory.keeps:
                steady = tuple(window._replace(steps=(1, 1)) for window in operand.windows)
                counted = Dataspace(operand.plain, steady) if self.is_factorflow else operand
                bits += width * counted.span(tile)
        return ceil_div(bits, memory.word)

    def _miscounts(self, loops: MappedLoops) -> Iterator[str]:
        """Yields each dimension whose loops fall short, or have a last round with no work."""
        levels = (*self.architecture.memories, *self.architecture.fanouts)
        for name, extent in self.extents(loops).items():
            size = self.nest.sizes[name]
            outermost = next((n for at in levels for x, n in loops[at] if x == name and n), 1)
            spare = extent // outermost if self.remainders else 1
            if not size <= extent < size + spare:
                idle = ", so a whole round is idle" * (self.remainders and extent > size)
                yield f"the loops over {name} multiply to {extent}, but its size is {size}{idle}"

    def faults(self, loops: MappedLoops) -> Iterator[str]:
        """Yields why a mapping is illegal. `violations` checks what only steers a search."""
        yield from self._miscounts(loops)
        for at, level in enumerate(self.architecture.levels):
            own = self.extents([loops[at]])
            for alias, names, least, most in self.fixed[at]:
                if not least <= (factor := prod(own[name] for name in names)) <= most:
                    wanted = f"{alias}{least} to " * (least < most) + f"{alias}{most}"
                    yield f"{level.name}: `fixed` demands {wanted}, not {alias}{factor}"
            if isinstance(level, Memory):
                if (needed := self.footprint(level, self.extents(loops[at:]))) > level.capacity:
                    unit = "values" if level.counts_values else f"words of {level.word} bits"
                    shared = f" with `buffering` {level.buffering}" * (level.buffering > 1)
                    yield (
                        f"{level.name}: the tiles of {' and '.join(level.keeps)} take {needed:,} "
                        f"{unit}, but `size` {level.words:,}{shared} holds {level.capacity:,}"
                    )
                continue
            for name in (name for name, _ in loops[at] if name not in self.allowed(at)):
                yield f"{level.name}: there is a loop over {name}, which is not among its `dims`"
            if (used := prod(own.values())) > level.mesh:
                yield f"{level.name}: its loops take {used} instances, but `mesh` is {level.mesh}"

    def violations(self, loops: MappedLoops) -> Iterator[str]:
        """Yields the constraints that a mapping breaks while it can still run."""
        for at, level in enumerate(self.architecture.levels):
            own = self.extents([loops[at]])
            for alias, names, least, most in self.bounds[at]:
                if not least <= (factor := prod(own[name] for name in names)) <= most:
                    key, bound = ("least", least) if factor < least else ("most", most)
                    yield f"{level.name}: {alias}{factor} breaks its `{key}`, {bound}"
            for alias, names, _, most in self.joint_bounds(at):
                both = self.extents(loops[at - 1 : at + 1])
                if (factor := prod(both[name] for name in names)) > most:
                    yield f"{level.name}: {alias}{factor}, on both axes, breaks its `most`, {most}"
            for name in self.exclusions(at):
                if own[name] > 1 and name in dict(loops[at - 1]):
                    yield f"{level.name}: it is `exclusive`, but {name} is spread outside it too"
        for at, memory in self.architecture.memories.items():
            ranks = self.ranks(memory)
            order = [ranks[name] for name, _ in loops[at] if name in ranks]
            if order != sorted(order, reverse=True):
                yield f"{memory.name}: its loops break its `order`, {' '.join(memory.order)}"
