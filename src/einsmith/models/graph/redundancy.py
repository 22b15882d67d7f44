"""Describes what a product need not read or compute: an operand's copies, and masked work."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd, lcm
from typing import TypeAlias

from einsmith.ir.dtypes import Array

# Each pair (low, high) says that the element at a row-major position p is the same for every
# value of the digit p % high // low. A reshape leaves that true.
Repeats: TypeAlias = tuple[tuple[int, int], ...]


def in_common(first: Repeats, second: Repeats) -> Repeats:
    """Returns the digits along which two tensors of one shape both repeat."""
    pairs = ((lcm(a, c), gcd(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in pairs if high > low and high % low == 0)


def by_axis(repeats: Repeats, shape: tuple[int, ...]) -> list[Repeats]:
    """Returns the repeats along each axis, in positions on that axis."""
    axes, stride = [], 1
    for extent in reversed(shape):
        own = in_common(repeats, ((stride, stride * extent),))
        axes.append(tuple((low // stride, high // stride) for low, high in own))
        stride *= extent
    return axes[::-1]


def of_axes(axes: Iterable[Repeats], shape: tuple[int, ...]) -> Repeats:
    """Undoes `by_axis`, and joins digits that are adjacent."""
    joined: list[tuple[int, int]] = []
    stride = 1
    for own, extent in reversed(list(zip(axes, shape, strict=True))):
        for low, high in sorted(x for x in own if x[0] < x[1]):
            is_adjacent = joined and joined[-1][1] == low * stride
            joined.append((joined.pop()[0] if is_adjacent else low * stride, high * stride))
        stride *= extent
    return tuple(joined)


@dataclass(frozen=True, eq=False)
class Mask:
    """Attention's query `i` sees no key outside `range(starts[i], ends[i])`."""

    starts: Array
    ends: Array
