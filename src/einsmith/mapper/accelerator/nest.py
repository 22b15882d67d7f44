"""Describes a workload as the loops of `out += w * in`, and what each operand touches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

IN, W, OUT = range(3)
MAX_DIMENSIONS = 12
MAX_SIZE_BITS, MAX_WORK_BITS = 40, 62

Count: TypeAlias = Any  # It is a whole number, or else a mean over instances or runs.


class SlidingWindow(NamedTuple):
    """The axis `steps[0] * dimensions[0] + steps[1] * dimensions[1]`. The steps are coprime."""

    dimensions: tuple[str, str]
    steps: tuple[int, int]

    @staticmethod
    def of(first: tuple[str, int], second: tuple[str, int]) -> "SlidingWindow":
        common = gcd(first[1], second[1])
        return SlidingWindow(
            (first[0], second[0]), (abs(first[1]) // common, abs(second[1]) // common)
        )

    def span(self, extents: Mapping[str, Count]) -> Count:
        """Counts the distinct values that the axis takes."""
        first, second = (extents[name] for name in self.dimensions)
        spare = first - self.steps[1], second - self.steps[0]
        return first * second - prod(max(0, x) for x in spare)


@dataclass(frozen=True)
class Dataspace:
    """The axes of one operand. No dimension is on two of them."""

    plain: tuple[str, ...]
    windows: tuple[SlidingWindow, ...] = ()

    @property
    def dimensions(self) -> tuple[str, ...]:
        """Returns the dimensions that are relevant to the operand."""
        return self.plain + tuple(name for window in self.windows for name in window.dimensions)

    def window_of(self, name: str) -> SlidingWindow | None:
        return next((window for window in self.windows if name in window.dimensions), None)

    def span(self, extents: Mapping[str, Count]) -> Count:
        spans = [window.span(extents) for window in self.windows]
        return prod(extents[name] for name in self.plain) * prod(spans)


@dataclass(frozen=True)
class NestDimension:
    name: str
    size: int
    alias: str  # The architecture's constraints call it this. Several may share one.
    # These indices of the statement are merged in it.
    indices: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class MappedNest:
    dimensions: tuple[NestDimension, ...]  # None has size 1.
    operands: tuple[Dataspace, Dataspace | None, Dataspace]  # A lone factor has no weights.
    bias: bool = False  # If so, the outputs start from stored values.
    weights: str = field(default="", compare=False)  # This tensor of the statement is w.

    def __post_init__(self) -> None:
        if len(self.dimensions) > MAX_DIMENSIONS:
            raise ValueError(
                f"there are {len(self.dimensions)} dimensions that cannot be merged, "
                f"and the limit is {MAX_DIMENSIONS}"
            )
        for x in self.dimensions:
            if x.size >> MAX_SIZE_BITS:
                raise ValueError(f"{x.name} is {x.size}, and the limit is 2^{MAX_SIZE_BITS}")
        if self.macs >> MAX_WORK_BITS:
            raise ValueError(
                f"there are {self.macs:.3g} multiply-adds, and the limit is 2^{MAX_WORK_BITS}"
            )

    @property
    def sizes(self) -> dict[str, int]:
        return {dimension.name: dimension.size for dimension in self.dimensions}

    @property
    def macs(self) -> int:
        return prod(self.sizes.values())

    def resized(self, sizes: Mapping[str, int]) -> "MappedNest":
        return replace(
            self, dimensions=tuple(replace(x, size=sizes[x.name]) for x in self.dimensions)
        )


@lru_cache(maxsize=4096)
def prime_powers(number: int) -> dict[int, int]:
    trials = np.arange(2, int(number**0.5) + 2)
    powers: dict[int, int] = {}
    for prime in map(int, trials[number % trials == 0]):
        while number % prime == 0:
            powers[prime], number = powers.get(prime, 0) + 1, number // prime
    return powers | ({number: 1} if number > 1 else {})


def divisors(*factors: int) -> list[int]:
    """Returns the divisors of the factors' product, in order."""
    found = {1}
    for prime, power in (each for number in factors for each in prime_powers(number).items()):
        found = {divisor * prime**times for divisor in found for times in range(power + 1)}
    return sorted(found)
