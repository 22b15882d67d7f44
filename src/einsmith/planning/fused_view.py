"""A fused statement with its extents and strides, as a target needs it."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from einsmith.ir import Access, Expression, Fused, Sizes, Term
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Layouts, Strides, dense_strides
from einsmith.planning.rewriting import map_reads
from einsmith.planning.view import Axis, index_strides, merge_axes

MAX_RANK, MAX_TERMS, MAX_READS, MAX_SUMS, MAX_RESULTS = 10, 64, 32, 4, 8


class FusedTensor(NamedTuple):
    name: str
    dtype: DType
    strides: Strides  # There is one for each index of the space.
    spans: frozenset[int]  # These are the numbers of the indices that it has.


class FusedProduct(NamedTuple):
    """One term. Its axes of K have the strides of its first and its last factor."""

    sum: int
    scale: complex
    factors: tuple[FusedTensor, ...]
    k_axes: tuple[Axis, ...]

    @property
    def k_extent(self) -> int:
        return prod(axis.extent for axis in self.k_axes)


class Result(NamedTuple):
    """A reduced result is written in parts, each of them dense and in the type of the sums."""

    tensor: FusedTensor
    value: Expression  # It reads "sums[0]", "reads[0]" and so on, so that it can key a kernel.
    is_reduced: bool
    accumulates: bool


@dataclass(frozen=True, slots=True)
class FusedView:
    indices: tuple[str, ...]
    extents: tuple[int, ...]
    sum_type: DType
    sum_count: int
    products: tuple[FusedProduct, ...]
    reads: tuple[FusedTensor, ...]
    results: tuple[Result, ...]
    reduced: frozenset[int]  # The reduced results lack these indices.

    @property
    def multiply_adds(self) -> int:
        return prod(self.extents) * sum(product.k_extent for product in self.products)

    @property
    def part_bytes(self) -> int:
        kept = [extent for at, extent in enumerate(self.extents) if at not in self.reduced]
        return prod(kept) * self.sum_type.itemsize

    def bytes_of(self, tensor: FusedTensor) -> int:
        return prod(self.extents[at] for at in tensor.spans) * tensor.dtype.itemsize


def has_kernel_form(fused: Fused) -> bool:
    """Whether it is within what every target's fused kernel takes."""
    terms = [term for each in fused.sums for term in each.terms]
    counts = (fused.space, terms, fused.extras, fused.sums, fused.results)
    limits = (MAX_RANK, MAX_TERMS, MAX_READS, MAX_SUMS, MAX_RESULTS)
    return (
        all(len(each) <= limit for each, limit in zip(counts, limits, strict=True))
        and not any(access.bounded for access in fused.reads)
        and len({frozenset(x.reduced) for x in fused.results if x.reduced}) <= 1
    )


def make_fused_view(fused: Fused, sizes: Sizes, layouts: Layouts) -> FusedView:
    space, sum_type = fused.space, summed_in(fused.results[0].output.dtype)
    extents = tuple(sizes[index] for index in space)
    reduced = frozenset(space.index(index) for x in fused.results for index in x.reduced)

    def moves(access: Access) -> dict[str, int]:
        return index_strides(access, layouts[access.tensor].strides)

    def tensor(access: Access) -> FusedTensor:
        strides = moves(access)
        spans = frozenset(at for at, index in enumerate(space) if index in strides)
        return FusedTensor(
            access.tensor, access.dtype, tuple(strides.get(x, 0) for x in space), spans
        )

    def parts(output: Access) -> FusedTensor:
        kept = [at for at in range(len(space)) if at not in reduced]
        strides = dense_strides(extents, sum_type.itemsize, kept[::-1])
        return FusedTensor(output.tensor, sum_type, strides, frozenset(kept))

    def product(number: int, term: Term) -> FusedProduct:
        first, last = moves(term.factors[0]), moves(term.factors[-1])
        summed = [index for index in term.indices if index not in space]
        k_axes = [Axis((x,), sizes[x], (first.get(x, 0), last.get(x, 0), 0)) for x in summed]
        return FusedProduct(
            number, term.scale, tuple(map(tensor, term.factors)), merge_axes(k_axes)
        )

    names = {x.output: f"sums[{at}]" for at, x in enumerate(fused.sums)}
    names |= {access: f"reads[{at}]" for at, access in enumerate(fused.extras)}
    results = [
        Result(
            parts(x.output) if x.reduced else tensor(x.output),
            map_reads(x.epilogue, lambda access: Access(names[access], (), access.dtype)),
            bool(x.reduced),
            x.accumulates and not x.reduced,
        )
        for x in fused.results
    ]
    return FusedView(
        space,
        extents,
        sum_type,
        len(fused.sums),
        tuple(product(at, term) for at, each in enumerate(fused.sums) for term in each.terms),
        tuple(map(tensor, fused.extras)),
        tuple(results),
        reduced,
    )
