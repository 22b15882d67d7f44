"""A chosen kernel: the constants that it is compiled with, and the shape that it is launched with.

A shape is nested dicts and lists of numbers, which mirror `Shape` in the kernel's source.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from einsmith.ir.dtypes import DType
from einsmith.planning.view import Axis
from einsmith.targets.gpu.cost import LaunchEstimate
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import Digit, size_of
from einsmith.targets.gpu.product import NARROW_LIMIT, TENSORS, GpuProduct

Fields = dict[str, Any]

_DIGIT_CAPACITIES = (16, 64)
_NO_LIMIT = NARROW_LIMIT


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

    @property
    def threads(self) -> int:
        return int(self.constants["THREADS"])

    @property
    def k_splits(self) -> int:
        return self.estimate.k_splits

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
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    signed = multiplier - (multiplier >> 31 << 32)
    return {"value": value, "multiplier": signed, "shift": shift}


def needs_wide_offsets(reach: int) -> bool:
    return reach >= 2 * NARROW_LIMIT - 1


class DigitPool:
    """Collects the digits of a shape's groups."""

    def __init__(self, product: GpuProduct) -> None:
        self.fields: list[Fields] = []
        self.bounds = [{"start": x.start, "extent": x.extent} for x in product.bounds]
        self.bounds.append({"start": 0, "extent": 0})  # A C++ array cannot be empty.
        self.is_wide = False
        self._spans = [0] * (len(TENSORS) + len(product.extras))
        self.reaches([*self._spans, *(abs(x.start) + x.extent for x in product.bounds)])

    def group(
        self, digits: Sequence[Digit], guards: Sequence[Axis | None] = (), has_limits: bool = True
    ) -> Fields:
        guards = [*guards, None, None][:2]
        limits = [guard.extent if guard else _NO_LIMIT for guard in guards]
        group = {
            "first_digit": len(self.fields),
            "digit_count": len(digits),
            "size": size_of(digits),
            "limits": limits if has_limits else [0, 0],
        }
        for digit in digits:
            axis = digit.axis  # It moves each of the OFFSETS in kernels/digits.cuh.
            strides = [x * digit.weight for x in axis.strides + axis.extra_strides + axis.moves]
            weights = [digit.weight * (axis == guard) for guard in guards]
            self.fields.append(
                {"radix": divisor(digit.radix), "strides": strides, "weights": weights}
            )
            self.reaches([(digit.radix - 1) * stride for stride in strides])
        self.is_wide |= size_of(digits) >= NARROW_LIMIT
        return group

    def reaches(self, offsets: Sequence[int]) -> None:
        """Notes how much further an offset into each tensor can go."""
        self._spans = [x + abs(y) for x, y in zip_longest(self._spans, offsets, fillvalue=0)]
        self.is_wide |= needs_wide_offsets(max(self._spans))


def flatten(fields: Any) -> Iterator[int]:
    if isinstance(fields, int):
        yield fields
        return
    for value in fields.values() if isinstance(fields, dict) else fields:
        yield from flatten(value)
