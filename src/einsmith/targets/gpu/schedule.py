"""A chosen kernel: the constants that it is compiled with, and the shape that it is launched with.

A shape is nested dicts and lists of numbers, which mirror `Shape` in the kernel's source.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import gcd, prod
from typing import Any, NamedTuple

from einsmith.ir.dtypes import DType
from einsmith.ir.sizes import Size, at_least, divided_up
from einsmith.planning.view import Axis
from einsmith.targets.gpu.cost import LaunchEstimate
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import Digit
from einsmith.targets.gpu.product import NARROW_LIMIT, TENSORS, GpuProduct, LateExtent

Fields = dict[str, Any]

_DIGIT_CAPACITIES = (16, 64)
_NO_LIMIT = NARROW_LIMIT
_LEAST_SPLIT_STEPS = 8


class Enumerator(NamedTuple):
    """A constant that is an enumerator, such as `Copy::ASYNC`."""

    enumeration: str
    member: str


class TensorMap(NamedTuple):
    """Arguments of cuTensorMapEncodeTiled, fastest dimension first."""

    element: str  # a member of CUtensorMapDataType
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the first dimension
    box: tuple[int, ...]


@dataclass(frozen=True)
class GpuSchedule:
    family: str  # "tiled", "hopper" or "stream"
    product: GpuProduct
    device: Device
    constants: Fields  # numbers, types, enumerators, and dicts of those
    shape: Fields
    is_wide: bool  # offsets take 64 bits
    blocks: int
    shared_bytes: int
    estimate: LaunchEstimate
    facts: dict[str, str]  # for `explain`
    extra_spacings: tuple[str, ...]  # along a vector of results
    tensor_maps: tuple[TensorMap | None, ...] = ()
    builtin: str = ""  # of its MFMA instruction
    k_splits: int = 1
    conditions: tuple[str, ...] = ()  # A call's extents must pass these tests, which are in C.

    @property
    def threads(self) -> int:
        return int(self.constants["THREADS"])

    @property
    def digit_capacity(self) -> int:
        return next(size for size in _DIGIT_CAPACITIES if size >= len(self.shape["digits"]))

    def into_partial_results(self, dtype: DType) -> "GpuSchedule":
        """Returns the schedule itself, since split-K is planned for partial results already."""
        return self


class GpuCandidate(NamedTuple):
    """One way to run a step. Few are ever looked at, so its name and schedule wait to be asked."""

    family: str
    instruction: str
    estimate: LaunchEstimate
    describe: Callable[[], str]
    schedule: Callable[[], GpuSchedule]

    @property
    def idea(self) -> str:
        """A few words that set the candidate apart from the others."""
        return f"{self.describe()}{split_k_note(self.estimate.k_splits)}"


def split_k_note(k_splits: int) -> str:
    return f", split-K {k_splits}" if k_splits > 1 else ""


class Pruned(NamedTuple):
    idea: str
    reason: str


def divisor(value: int) -> Fields:
    """Returns a `Divisor` of kernels/digits.cuh. With 64-bit offsets only its value is used."""
    if isinstance(value, Size):
        return {"value": value}  # The export works out the rest.
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    signed = multiplier - (multiplier >> 31 << 32)
    return {"value": value, "multiplier": signed, "shift": shift}


def needs_wide_offsets(reach: int) -> bool:
    return reach >= 2 * NARROW_LIMIT - 1


def split_k(steps: int, tiles: int, split_steps: int, tasks: int) -> tuple[int, int]:
    """Returns the steps of each split of K, and the splits, if a plan of so many tasks splits it.

    Where the counts arrive at run time, the splits make up about as many tasks as were planned.
    """
    if isinstance(steps, Size) or isinstance(tiles, Size):
        splits = divided_up(tasks, at_least(1, tiles))
        split_steps = at_least(min(split_steps, _LEAST_SPLIT_STEPS), divided_up(steps, splits))
    return split_steps, divided_up(steps, split_steps)


class DigitPool:
    """Collects the digits of a shape's groups, with the exact extents and strides of their axes."""

    def __init__(self, product: GpuProduct, exact_axes: Sequence[Axis] = ()) -> None:
        self._product, exact = product, product.exact
        self._axes = {axis.indices: axis for axis in (*exact.axes, *exact_axes)}
        self.fields: list[Fields] = []
        self.bounds = [{"start": x.start, "extent": x.extent} for x in exact.bounds]
        self.bounds.append({"start": 0, "extent": 0})  # A C++ array cannot be empty.
        self._sizes: list[int] = []
        self._spans = [0] * (len(TENSORS) + len(product.extras))
        self.reaches([*self._spans, *(abs(x.start) + x.extent for x in exact.bounds)])

    @property
    def is_wide(self) -> bool:
        is_large = max(self._sizes) >= NARROW_LIMIT or needs_wide_offsets(max(self._spans))
        return is_large or self._product.takes_any_size

    @property
    def conditions(self) -> tuple[str, ...]:
        """The tests of a call's extents: the product's, and that offsets fit their type."""
        late = [] if self.is_wide else [x for x in self._spans + self._sizes if isinstance(x, Size)]
        return (*self._product.conditions, *(f"{x} < 1 << 30" for x in dict.fromkeys(late)))

    def group(
        self,
        digits: Sequence[Digit],
        guards: Sequence[Axis | None] = (),
        has_limits: bool = True,
        fixed: int = 0,
        padding: int = 1,
    ) -> Fields:
        """The first `fixed` digits keep their radices. Others may be padded by up to `padding`."""
        guards = [*guards, None, None][:2]
        limits = [self._axes[guard.indices].extent if guard else _NO_LIMIT for guard in guards]
        radices = [
            x.radix if at < fixed else self._radix(x, padding) for at, x in enumerate(digits)
        ]
        group = {
            "first_digit": len(self.fields),
            "digit_count": len(digits),
            "size": prod(radices),
            "limits": limits if has_limits else [0, 0],
        }
        for digit, radix in zip(digits, radices, strict=True):
            axis = self._axes[digit.axis.indices]  # It moves the OFFSETS of kernels/digits.cuh.
            strides = [x * digit.weight for x in axis.strides + axis.extra_strides + axis.moves]
            weights = [digit.weight * (digit.axis == guard) for guard in guards]
            self.fields.append({"radix": divisor(radix), "strides": strides, "weights": weights})
            self.reaches([(radix - 1) * abs(stride) for stride in strides])
        self._sizes.append(prod(radices))
        return group

    def _radix(self, digit: Digit, padding: int) -> int:
        """Returns the radix of an axis's highest digit."""
        if not isinstance(digit.axis.extent, LateExtent):
            return digit.radix
        is_padded = digit.weight == 1 and digit.radix > digit.axis.extent
        multiple = gcd(digit.radix, padding) if is_padded else 1
        return multiple * divided_up(self._axes[digit.axis.indices].extent, multiple * digit.weight)

    def reaches(self, offsets: Sequence[int]) -> None:
        """Notes how much further an offset into each tensor can go, in either direction."""
        self._spans = [x + y for x, y in zip_longest(self._spans, offsets, fillvalue=0)]


def flatten(fields: Any) -> Iterator[int]:
    if isinstance(fields, int):
        yield fields
        return
    for value in fields.values() if isinstance(fields, dict) else fields:
        yield from flatten(value)
