"""Orders in which to count through a group of axes, and the memory that a stretch of one covers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, inf, prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.planning.view import Axis
from einsmith.targets.gpu.devices import LINE_BYTES, SECTOR_BYTES
from einsmith.targets.gpu.product import AxisGroup, GpuProduct, LateExtent

MAX_RAGGED = 2  # So many axes of a group may have digits that count past their end.


class Digit(NamedTuple):
    """Adds `weight` to its axis's index for each of its `radix` values."""

    axis: Axis
    radix: int
    weight: int = 1

    def stride(self, tensor: int) -> int:
        return self.axis.strides[tensor] * self.weight

    def __str__(self) -> str:
        name = self.axis.name if self.weight == 1 else f"{self.axis.name}/{self.weight}"
        return f"{name}:{self.radix}"


Digits = tuple[Digit, ...]


def size_of(digits: Iterable[Digit]) -> int:
    return prod([digit.radix for digit in digits])


def ragged_axes(digits: Iterable[Digit]) -> list[Axis]:
    """Returns the axes whose digits may count past their end, in the order of their first ones."""
    covered: dict[Axis, float] = {}
    for axis, radix, weight in digits:
        may_pass = weight > 1 and isinstance(axis.extent, LateExtent)
        covered[axis] = inf if may_pass else max(covered.get(axis, 0), radix * weight)
    return [axis for axis, values in covered.items() if values > axis.extent]


def in_memory_order(axes: AxisGroup, tensor: int) -> list[Axis]:
    """Returns the axes with the tensor's fastest first, and those that it lacks last."""
    return sorted(axes, key=lambda axis: (not axis.strides[tensor], abs(axis.strides[tensor])))


class DigitSplitter:
    """Hands out the digits of some axes, lowest first."""

    def __init__(self, axes: AxisGroup) -> None:
        self._axes = axes
        self._weights = dict.fromkeys(axes, 1)
        self._ragged: set[Axis] = set()

    def take(self, tensor: int, room: int, multiple: int = 1, resumes: bool = True) -> Digits:
        """Returns the digits of a run of the tensor, with at most `room` positions.

        The first digit is a multiple of `multiple` if there is room. Unless `resumes` is set, the
        run ends at an axis that is already split.
        """
        digits: list[Digit] = []
        for axis in in_memory_order(self._axes, tensor):
            weight = self._weights[axis]
            left = ceil_div(axis.extent, weight)
            if left == 1:
                continue
            if weight > 1 and not resumes:
                break
            radix = self._radix(axis, left, room, gcd(multiple, 1 << room.bit_length() - 1))
            if radix < 2:
                break
            digits.append(Digit(axis, radix, weight))
            self._weights[axis] *= radix
            if left % radix or isinstance(axis.extent, LateExtent):
                self._ragged.add(axis)
            if radix != left:
                break
            room, multiple = room // radix, 1
        return tuple(digits)

    def _radix(self, axis: Axis, left: int, room: int, multiple: int) -> int:
        room -= room % multiple
        even = round_up(ceil_div(left, ceil_div(left, room)), multiple)
        radix = even if left % even == 0 or left < even else room
        may_be_ragged = len(self._ragged | {axis}) <= MAX_RAGGED
        if isinstance(axis.extent, LateExtent):
            return radix if may_be_ragged else 1
        if left % radix and not may_be_ragged:
            return next(divisor for divisor in range(room, 0, -1) if left % divisor == 0)
        return radix

    def rest(self, product: GpuProduct) -> Digits:
        """Returns the digits that are left, starting with any that continue a large tensor."""
        digits = [
            Digit(axis, ceil_div(axis.extent, weight), weight)
            for axis, weight in self._weights.items()
            if weight < axis.extent or isinstance(axis.extent, LateExtent)
        ]
        heaviest = max(product.bytes)

        def distance(digit: Digit) -> float:
            strides = [
                abs(digit.stride(t)) * heaviest / size for t, size in enumerate(product.bytes)
            ]
            return min(filter(None, strides), default=0)

        return tuple(sorted(digits, key=distance))


@dataclass(frozen=True)
class DigitOrder:
    """The order of a tiled product's rows, columns or K; see `Side` in kernels/tiles.cuh."""

    low: Digits  # a run of the first tensor
    high: Digits  # a run of the second, if it takes these two the other way round
    rest: Digits

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.low, self.high, self.rest))

    @cached_property
    def digits(self) -> Digits:
        return self.low + self.high + self.rest

    @cached_property
    def second_digits(self) -> Digits:
        return self.high + self.low + self.rest

    @cached_property
    def size(self) -> int:
        return size_of(self.digits)

    @cached_property
    def unit(self) -> int:
        """A tile takes a multiple of this many positions."""
        return size_of(self.low + self.high) if self.high else 1

    @cached_property
    def guards(self) -> tuple[Axis | None, Axis | None]:
        """The ragged axis among the low digits, and the ragged axis among the high ones."""
        ragged = ragged_axes(self.digits)
        low, high = ([x.axis for x in run if x.axis in ragged] for run in (self.low, self.high))
        return (low[0] if low else None, high[0] if high else None)

    def vector_digit(self, is_second: bool) -> Digit | None:
        """Returns the digit along which vectors may lie, if its run has no other ragged axis."""
        which = is_second and bool(self.high)
        run = self.high if which else self.low
        return run[0] if run and self.guards[which] in (None, run[0].axis) else None

    def __str__(self) -> str:
        return " ".join(map(str, self.digits)) or "none"


def plain_order(axes: AxisGroup, tensor: int, multiple: int = 1) -> DigitOrder:
    """Returns the tensor's own order, with its first axis padded to a multiple."""
    digits = tuple(Digit(axis, axis.extent) for axis in in_memory_order(axes, tensor))
    padded = tuple(x._replace(radix=round_up(x.radix, multiple)) for x in digits[:1])
    return DigitOrder(padded, (), digits[1:])


class RunRequest(NamedTuple):
    """A request for adjacent elements of a tensor."""

    tensor: int
    length: int
    multiple: int


def interleaved_order(
    product: GpuProduct, axes: AxisGroup, first: RunRequest, second: RunRequest
) -> DigitOrder | None:
    """Starts with a short run of each of two tensors. The second length includes the first."""
    splitter = DigitSplitter(axes)
    low = splitter.take(*first)
    high = splitter.take(second.tensor, second.length // size_of(low), second.multiple, False)
    # A run is guarded at one axis only. One of run-time extent is ragged wherever it stands.
    has_guards = not any(isinstance(x.axis.extent, LateExtent) for x in low[:-1] + high[:-1])
    return DigitOrder(low, high, splitter.rest(product)) if low and high and has_guards else None


def leading(digits: Sequence[Digit], positions: int) -> list[Digit]:
    """Returns the digits that the first positions take, each cut to the values that it takes."""
    taken = []
    for digit in digits:
        if positions <= 1:
            break
        taken.append(digit if digit.radix <= positions else digit._replace(radix=positions))
        positions = ceil_div(positions, digit.radix)
    return taken


class Footprint(NamedTuple):
    runs: int
    run_bytes: int
    alignment: int  # that the runs' starts can be counted on to have

    def _covered(self, unit: int) -> int:
        return self.runs * (self.run_bytes + unit - gcd(self.alignment, self.run_bytes, unit))

    @property
    def sector_bytes(self) -> int:
        """The bytes that move on average, in whole sectors."""
        return self._covered(SECTOR_BYTES)

    @property
    def lines(self) -> float:
        return self._covered(LINE_BYTES) / LINE_BYTES


def footprint(digits: Iterable[Digit], tensor: int, itemsize: int, vector: int = 1) -> Footprint:
    """Returns a tensor's runs in a box of digits, with `vector` elements at each position."""
    runs, span, alignment = 1, itemsize * vector, LINE_BYTES
    steps = [
        (abs(axis.strides[tensor]) * weight * itemsize, min(radix, ceil_div(axis.extent, weight)))
        for axis, radix, weight in digits
    ]
    for stride, values in sorted(steps):
        if runs == 1 and stride < span + SECTOR_BYTES:
            span += (values - 1) * stride
        else:
            runs, alignment = runs * values, gcd(alignment, stride)
    return Footprint(runs, span, alignment)
