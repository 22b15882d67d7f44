"""The implicit-GEMM view: any product of two tensors as a batch of matrix products.

Indices are grouped by which tensors they move through. An address is then a sum with one part from
each group, so no tensor need be rearranged to be multiplied as a matrix.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from einsmith.ir import Access, Expression, Sizes, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layouts, Strides
from einsmith.ir.statements import TOTAL
from einsmith.planning.rewriting import map_reads

A, B, C = range(3)
MAX_EXTRAS = 6  # An epilogue may read so many tensors.


class Axis(NamedTuple):
    """One index, or several that are adjacent in every tensor that has them."""

    indices: tuple[str, ...]  # The slowest comes first.
    extent: int
    strides: tuple[int, int, int]  # They are in A, B and C, and 0 where a tensor lacks the axis.
    extra_strides: Strides = ()  # There is one for each tensor that the epilogue reads.
    moves: tuple[int, ...] = ()  # There is one for each of the view's bounded axes.

    @property
    def name(self) -> str:
        return ("" if all(map(str.isalpha, self.indices)) else ".").join(self.indices)


class Bound(NamedTuple):
    """An axis of A or B that a subscript leaves. What lies outside is zero."""

    tensor: int
    start: int  # This is the subscript when every index is 0.
    extent: int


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
    epilogue: Expression = TOTAL  # Its reads are named "0", "1", ..., so that it can key a kernel.
    extra_dtypes: tuple[DType, ...] = ()
    bounds: tuple[Bound, ...] = ()
    semiring: str | None = None  # Its operations take the place of the sum and the product.
    constants: tuple[bool, bool] = (False, False)  # A or B is the same in every run.

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.batch + self.m + self.n + self.k

    @property
    def multiply_adds(self) -> int:
        return prod([axis.extent for axis in self.axes])


def index_strides(access: Access, strides: Strides) -> dict[str, int]:
    """Returns how far each index moves through a tensor. A diagonal's strides add up."""
    moves: dict[str, int] = {}
    for subscript, stride in zip(access.subscripts, strides, strict=True):
        for index, coefficient in subscript.terms:
            moves[index] = moves.get(index, 0) + coefficient * stride
    return moves


def origin_of(access: Access, strides: Strides) -> int:
    """Returns the offset of the element at which every index is 0."""
    return sum([x.offset * stride for x, stride in zip(access.subscripts, strides, strict=True)])


def make_view(statement: Statement, sizes: Sizes, layouts: Layouts) -> View:
    """Returns the view of a statement with one term of one or two factors."""
    factors, output, extras = statement.factors, statement.output, statement.extras
    first, last = factors[0], factors[-1]
    in_a, in_c = (index_strides(x, layouts[x.tensor].strides) for x in (first, output))
    in_b = index_strides(last, layouts[last.tensor].strides) if len(factors) == 2 else {}
    in_extras = [index_strides(x, layouts[x.tensor].strides) for x in extras]
    bounds, in_bounds = [], []
    for tensor, factor in enumerate(factors):
        for axis in sorted(factor.bounded):
            subscript, extent = factor.subscripts[axis], layouts[factor.tensor].shape[axis]
            bounds.append(Bound(tensor, subscript.offset, extent))
            in_bounds.append(dict(subscript.terms))

    others = (in_extras, in_bounds) if in_extras or in_bounds else ()
    batch: list[Axis] = []
    m: list[Axis] = []
    n: list[Axis] = []
    k: list[Axis] = []
    for index in in_c | in_a | in_b:
        a, b, c = in_a.get(index, 0), in_b.get(index, 0), in_c.get(index, 0)
        is_in_a = a or (first.bounded and index in in_a)  # A zero stride may still meet a bound.
        is_in_b = b or (last.bounded and index in in_b)
        group = k if index not in in_c else m if not is_in_b else batch if is_in_a else n
        if sizes[index] != 1:
            more = [tuple([x.get(index, 0) for x in each]) for each in others]
            group.append(Axis((index,), sizes[index], (a, b, c), *more))
    numbered = {x: Access(str(at), (), x.dtype, x.conjugate) for at, x in enumerate(extras)}
    return View(
        merge_axes(batch),
        merge_axes(m),
        merge_axes(n),
        merge_axes(k),
        (first.dtype, last.dtype, output.dtype),
        (first.conjugate, len(factors) == 2 and last.conjugate),
        len(factors) == 2,
        map_reads(statement.epilogue, numbered.__getitem__),
        tuple([extra.dtype for extra in extras]),
        tuple(bounds),
    )


def merge_axes(axes: list[Axis]) -> tuple[Axis, ...]:
    """Joins axes that continue one another in every tensor. The fastest comes first."""
    axes.sort(key=lambda axis: abs(axis.strides[C] or axis.strides[A] or axis.strides[B]))
    merged = axes[:1]
    for axis in axes[1:]:
        inner = merged[-1]
        steps = inner.strides + inner.extra_strides + inner.moves
        if axis.strides + axis.extra_strides + axis.moves == tuple(
            [x * inner.extent for x in steps]
        ):
            merged[-1] = inner._replace(
                indices=axis.indices + inner.indices, extent=axis.extent * inner.extent
            )
        else:
            merged.append(axis)
    return tuple(merged)
