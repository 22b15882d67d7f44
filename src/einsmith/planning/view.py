"""The implicit-GEMM view: any product of two tensors as a batch of matrix products.

Indices are grouped by which tensors they move through. An address is then a sum with one part from
each group, so no tensor need be rearranged to be multiplied as a matrix.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from einsmith.ir import Access, Sizes, Statement
from einsmith.ir.dtypes import DType

A, B, C = range(3)

Strides = tuple[int, ...]  # in bytes


class Axis(NamedTuple):
    """One index, or several that are adjacent in every tensor that has them."""

    indices: tuple[str, ...]  # slowest first
    extent: int
    strides: tuple[int, int, int]  # in A, B and C; 0 where the tensor does not depend on it

    @property
    def name(self) -> str:
        return ("" if all(map(str.isalpha, self.indices)) else ".").join(self.indices)


@dataclass(frozen=True, slots=True)
class View:
    """`C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]`. B may be absent."""

    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]
    dtypes: tuple[DType, DType, DType]
    conjugates: tuple[bool, bool]
    has_b: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.batch + self.m + self.n + self.k

    @property
    def multiply_adds(self) -> int:
        return prod([axis.extent for axis in self.axes])


def index_strides(access: Access, strides: Strides) -> dict[str, int]:
    """How far each index moves through a tensor. A diagonal's strides add up."""
    moves: dict[str, int] = {}
    for subscript, stride in zip(access.subscripts, strides, strict=True):
        for index, coefficient in subscript.terms:
            moves[index] = moves.get(index, 0) + coefficient * stride
    return moves


def make_view(statement: Statement, sizes: Sizes, strides: Mapping[str, Strides]) -> View:
    """The view of a statement with one term of one or two factors, none of them bounded."""
    factors, output = statement.terms[0].factors, statement.output
    first, last = factors[0], factors[-1]
    in_a = index_strides(first, strides[first.tensor])
    in_b = index_strides(last, strides[last.tensor]) if len(factors) == 2 else {}
    in_c = index_strides(output, strides[output.tensor])

    batch: list[Axis] = []
    m: list[Axis] = []
    n: list[Axis] = []
    k: list[Axis] = []
    for index in in_c | in_a | in_b:
        a, b, c = in_a.get(index, 0), in_b.get(index, 0), in_c.get(index, 0)
        group = k if index not in in_c else m if not b else batch if a else n
        if sizes[index] != 1:
            group.append(Axis((index,), sizes[index], (a, b, c)))
    return View(
        _merge(batch),
        _merge(m),
        _merge(n),
        _merge(k),
        (first.dtype, last.dtype, output.dtype),
        (first.conjugate, len(factors) == 2 and last.conjugate),
        has_b=len(factors) == 2,
    )


def _merge(axes: list[Axis]) -> tuple[Axis, ...]:
    """Joins axes that continue one another in every tensor. The fastest comes first."""
    axes.sort(key=lambda axis: abs(axis.strides[C] or axis.strides[A] or axis.strides[B]))
    merged = axes[:1]
    for axis in axes[1:]:
        indices, extent, (a, b, c) = merged[-1]
        if axis.strides == (a * extent, b * extent, c * extent):
            merged[-1] = Axis(axis.indices + indices, axis.extent * extent, (a, b, c))
        else:
            merged.append(axis)
    return tuple(merged)


def dense_strides(shape: tuple[int, ...], itemsize: int, fastest_first: list[int]) -> Strides:
    """The strides of an array without gaps whose axes are nested in the given order."""
    strides = [0] * len(shape)
    for axis in fastest_first:
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)
