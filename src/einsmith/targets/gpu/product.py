"""One step's view as the GPU's planners take it, with strides in elements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from einsmith.ir import Expression
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, Axis, B, Bound, C, View
from einsmith.targets.gpu.devices import VECTOR_BYTES

AxisGroup = tuple[Axis, ...]

TENSORS = (A, B, C)
NARROW_LIMIT = 2**30  # Offsets and positions below this fit 32 bits, even with padding.


class LateExtent(int):
    """Stands in for an extent that arrives at run time; see `late_extents.py`."""


class Scaling(Enum):
    NONE = "C = A B"
    SCALES = "C = alpha A B"
    ADDS = "C = alpha A B + beta C"


class Extra(NamedTuple):
    """A tensor that the epilogue reads."""

    dtype: DType
    alignment: int


class Span(NamedTuple):
    """The offsets from `begin` up to `end`, from the element at which every index is 0."""

    begin: int
    end: int


@dataclass(frozen=True)
class GpuProduct:
    """`C[batch, m, n] = A[batch, m, k] B[batch, k, n]`, where n has C's faster index."""

    batch: AxisGroup
    m: AxisGroup
    n: AxisGroup
    k: AxisGroup
    dtypes: tuple[DType, DType, DType]
    alignments: tuple[int, int, int]  # of the first elements, in bytes
    conjugates: tuple[bool, bool]
    has_b: bool
    swapped: bool  # A is the view's second operand
    scaling: Scaling
    allows_tf32: bool
    epilogue: Expression
    extras: tuple[Extra, ...]
    bounds: tuple[Bound, ...]  # those of A first
    arrays: tuple[Span, Span]  # where the memory of A and of B lies
    is_generic: bool = False  # for one of the few kernels that take any shape

    @property
    def axes(self) -> AxisGroup:
        return self.batch + self.m + self.n + self.k

    @property
    def exact(self) -> "GpuProduct":
        """The product from which a shape is worked out. Only a stand-in has another."""
        return self

    @property
    def takes_any_size(self) -> bool:
        """Whether a call's tensors may be empty, or too large for 32-bit offsets."""
        return False

    @property
    def conditions(self) -> tuple[str, ...]:
        """The tests, in C, that a call's extents must pass."""
        return ()

    @property
    def may_be_wide(self) -> bool:
        return self.takes_any_size or max(map(self.span, TENSORS)) >= NARROW_LIMIT // 8

    def exact_axis(self, axis: Axis) -> Axis:
        return next(x for x in self.exact.axes if x.indices == axis.indices)

    @property
    def reads_result(self) -> bool:
        return self.scaling is Scaling.ADDS

    @property
    def operands(self) -> tuple[int, ...]:
        return (A, B) if self.has_b else (A,)

    @cached_property
    def sum_type(self) -> DType:
        """The accumulator's type. Integers sum as unsigned, since signed overflow is undefined."""
        result = self.dtypes[C]
        if result.kind in "iu":
            return np.dtype(np.uint64 if result.itemsize == 8 else np.uint32)
        return summed_in(result)

    @cached_property
    def itemsizes(self) -> tuple[int, ...]:
        return tuple(dtype.itemsize for dtype in self.dtypes)

    @cached_property
    def bytes(self) -> tuple[int, ...]:
        """The bytes that each tensor takes in memory, less its gaps."""
        counts = [prod([x.extent for x in self.axes if x.strides[t]]) for t in TENSORS]
        return tuple(min(counts[t], self.span(t)) * self.itemsizes[t] for t in TENSORS)

    def span(self, tensor: int) -> int:
        return 1 + sum((axis.extent - 1) * abs(axis.strides[tensor]) for axis in self.axes)

    def reach(self, operand: int) -> Span:
        """Returns the part of an operand's array that the indices move through."""
        begin = sum(min(0, (axis.extent - 1) * axis.strides[operand]) for axis in self.axes)
        array = self.arrays[operand]
        return Span(max(begin, array.begin), min(begin + self.span(operand), array.end))

    @cached_property
    def unit_axes(self) -> tuple[Axis | None, ...]:
        """The axis along which each tensor's elements are adjacent."""
        return tuple(next((x for x in self.axes if x.strides[t] == 1), None) for t in TENSORS)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """How many elements along its unit axis each tensor can move as one aligned vector."""
        widths = []
        for tensor, unit in enumerate(self.unit_axes):
            strides = [axis.strides[tensor] for axis in self.axes if axis is not unit]
            most = gcd(VECTOR_BYTES, self.alignments[tensor]) // self.itemsizes[tensor]
            widths.append(gcd(min(most, 8) if tensor == C else most, *strides) if unit else 1)
        return tuple(widths)

    def bounds_of(self, tensor: int) -> list[int]:
        return [at for at, bound in enumerate(self.bounds) if bound.tensor == tensor]

    def extra_spacings(self, along: Axis | None, width: int) -> tuple[str, ...]:
        """Returns a member of `Spacing` (kernels/elements.cuh) for each tensor of the epilogue."""
        spacings = []
        for at, (dtype, alignment) in enumerate(self.extras):
            stride = along.extra_strides[at] if along and width > 1 else 0
            others = [x.extra_strides[at] * dtype.itemsize for x in self.axes if x != along]
            is_aligned = gcd(alignment, *others) % min(width * dtype.itemsize, VECTOR_BYTES) == 0
            is_adjacent = stride == 1 and is_aligned
            spacings.append("ADJACENT" if is_adjacent else "STRIDED" if stride else "SAME")
        return tuple(spacings)

    def as_generic(self) -> "GpuProduct":
        a, b, c = self.itemsizes
        return replace(self, alignments=(a, b, c), is_generic=True)

    def for_split_k(self) -> "GpuProduct":
        """Returns the product for one split of K, whose result is dense and is not rounded."""
        dense, stride = {}, 1
        for axis in sorted(self.batch + self.m + self.n, key=lambda axis: abs(axis.strides[C])):
            strides = axis.strides[A], axis.strides[B], stride
            dense[axis] = axis._replace(strides=strides, extra_strides=())
            stride *= axis.extent
        batch, m, n = (tuple(dense[axis] for axis in axes) for axes in (self.batch, self.m, self.n))
        dtype = summed_in(self.dtypes[C])
        alignment = dtype.itemsize if self.is_generic else VECTOR_BYTES
        a, b, _ = self.alignments
        return replace(
            self,
            batch=batch,
            m=m,
            n=n,
            k=tuple(axis._replace(extra_strides=()) for axis in self.k),
            epilogue=TOTAL,
            extras=(),
            dtypes=(self.dtypes[A], self.dtypes[B], dtype),
            alignments=(a, b, gcd(alignment, stride * dtype.itemsize)),
            scaling=Scaling.NONE,
        )


def has_late_extent(*axes: Axis) -> bool:
    return any(isinstance(axis.extent, LateExtent) for axis in axes)


def count(axes: AxisGroup) -> int:
    return prod([axis.extent for axis in axes])


def make_product(
    view: View,
    alignments: Sequence[int],
    arrays: Sequence[Span],
    scaling: Scaling,
    allows_tf32: bool,
) -> GpuProduct:
    """Returns the view in elements, with its operands in the order that suits the result.

    `alignments` are those of the view's A, B and C, and then of the epilogue's tensors. `arrays`
    says where its A and B lie, in elements.
    """
    fastest = min(view.m + view.n, key=lambda axis: abs(axis.strides[C]), default=None)
    swapped = view.has_b and fastest in view.m
    a, b = (B, A) if swapped else (A, B)
    sizes = [dtype.itemsize for dtype in view.dtypes]

    extra_sizes = [dtype.itemsize for dtype in view.extra_dtypes]
    bounds = sorted(range(len(view.bounds)), key=lambda at: view.bounds[at].tensor != a)

    def in_elements(axes: AxisGroup) -> AxisGroup:
        return tuple(
            Axis(
                indices,
                extent,
                (s[a] // sizes[a], s[b] // sizes[b], s[C] // sizes[C]),
                tuple(stride // size for stride, size in zip(extras, extra_sizes, strict=True)),
                tuple(moves[at] for at in bounds),
            )
            for indices, extent, s, extras, moves in axes
        )

    m, n = (view.n, view.m) if swapped else (view.m, view.n)
    return GpuProduct(
        in_elements(view.batch),
        in_elements(m),
        in_elements(n),
        in_elements(view.k),
        (view.dtypes[a], view.dtypes[b], view.dtypes[C]),
        (alignments[a], alignments[b], alignments[C]),
        (view.conjugates[a], view.conjugates[b]),
        view.has_b,
        swapped,
        scaling,
        allows_tf32,
        view.epilogue,
        tuple(map(Extra, view.extra_dtypes, alignments[C + 1 :])),
        tuple(view.bounds[at]._replace(tensor=int(view.bounds[at].tensor != a)) for at in bounds),
        (arrays[a], arrays[b]),
    )
