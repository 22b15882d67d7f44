"""A fused candidate in full: where each bit of a tile goes, and the shape of its launch."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from random import Random
from typing import NamedTuple

from einsmith.planning.fused_view import FusedProduct, FusedTensor
from einsmith.targets.gpu.devices import LINE_BYTES
from einsmith.targets.gpu.fused.choose import (
    K_BITS,
    THREADS,
    TILE_K,
    GpuFusedCandidate,
    TermGroup,
    k_axes,
)
from einsmith.targets.gpu.schedule import Fields, needs_wide_offsets

_THREAD_BITS = THREADS.bit_length() - 1
_SWIZZLE_TRIALS = 400


class TileBit(NamedTuple):
    axis: int  # an index of the space; the rank stands for K
    power: int


class GpuFusedSchedule(GpuFusedCandidate):
    family, threads = "fused", THREADS

    def __init__(self, chosen: GpuFusedCandidate) -> None:
        super().__init__(chosen.problem, chosen.bits)
        self.view, self.device = chosen.problem.view, chosen.problem.device

    @cached_property
    def tensors(self) -> list[FusedTensor]:
        """The tensors, in the order in which a call passes them."""
        view = self.view
        factors = [factor for product in view.products for factor in product.factors]
        return [*factors, *view.reads, *(result.tensor for result in view.results)]

    @cached_property
    def terms(self) -> list[tuple[int, FusedProduct, tuple[int | None, int], int]]:
        """Each term that has a K: its group, its product, its A and B, and its first tensor."""
        return [
            (at, self.view.products[number], (a, b), self.first_tensors[number])
            for at, group in enumerate(self.problem.groups)
            for number, a, b in group.terms
        ]

    @cached_property
    def first_tensors(self) -> list[int]:
        return list(accumulate((len(x.factors) for x in self.view.products), initial=0))

    @cached_property
    def k_rank(self) -> int:
        return max((len(product.k_axes) for _, product, _, _ in self.terms), default=1)

    @cached_property
    def shape(self) -> Fields:
        """The kernel's `Shape`, whose strides count elements."""
        k_of_terms, view = [], self.view
        for _, product, factors, _ in self.terms:
            axes, strides = k_axes(product), [[0] * self.k_rank for _ in factors]
            for own, at in zip(strides, factors, strict=True):
                if at is not None:
                    size = product.factors[at].dtype.itemsize
                    own[: len(axes)] = [x.strides[at] // size for x in axes]
            extents = [x.extent for x in axes] + [1] * (self.k_rank - len(axes))
            k_of_terms.append({"extents": extents, "strides": strides})
        none = [0] * self.k_rank
        return {
            "extents": list(view.extents),
            "strides": [[step // x.dtype.itemsize for step in x.strides] for x in self.tensors],
            "split_stride": view.part_bytes // view.sum_type.itemsize if view.reduced else 0,
            "k_of_terms": [*k_of_terms, {"extents": none, "strides": [none, none]}],
        }

    @cached_property
    def is_wide(self) -> bool:
        """Whether offsets need 64 bits, counting those of a tile's points outside the arrays."""
        shape = self.shape
        extents = [x << y for x, y in zip(self.counts, self.bits, strict=True)]
        in_space = max(
            sum(abs(x) * n for x, n in zip(row, extents, strict=True)) for row in shape["strides"]
        )
        in_k = max(
            sum((abs(x) + 1) * (n + TILE_K) for x, n in zip(row, k["extents"], strict=True))
            for k in shape["k_of_terms"]
            for row in k["strides"]
        )
        reach = in_space + in_k + self.k_splits * shape["split_stride"] + max(extents)
        return needs_wide_offsets(reach)

    def bits_of(self, indices: Iterable[int]) -> list[TileBit]:
        return [TileBit(at, power) for at in sorted(indices) for power in range(self.bits[at])]

    def code(self, bit: TileBit) -> int:
        return 1 << (sum(self.bits[: bit.axis]) + bit.axis + bit.power)

    def sides(self, group: TermGroup) -> tuple[list[TileBit], list[TileBit]]:
        columns = set(range(len(self.bits))) - group.rows
        return self.bits_of(group.rows), self.bits_of(columns)

    def copy_order(
        self, side: list[TileBit], product: FusedProduct, factor: int | None
    ) -> list[tuple[int, int]]:
        """Returns each bit's code and its offset in a stage, nearest in the operand first."""
        rank = len(self.view.indices)
        strides = [0] * (rank + 1)
        if factor is not None:
            strides = [*product.factors[factor].strides, k_axes(product)[0].strides[factor]]
        swizzles = [4, 8, 1, 2, *[0] * len(side)]  # These match `offset_in_stage`.
        offsets = {bit: (TILE_K << at) ^ swizzles[at] for at, bit in enumerate(side)}
        offsets |= {TileBit(rank, power): 1 << power for power in range(K_BITS)}
        order = sorted(offsets, key=lambda bit: abs(strides[bit.axis]) << bit.power)
        return [(self.code(bit), offsets[bit]) for bit in order]

    @cached_property
    def epilogue_bits(self) -> tuple[list[TileBit], list[TileBit]]:
        """The bits that number threads, with lanes along memory, and then a thread's own bits."""
        view, bits = self.view, self.bits_of(range(len(self.bits)))
        if heaviest := max(self.problem.direct, key=view.bytes_of, default=None):
            spans, strides = heaviest.spans, heaviest.strides
            bits.sort(key=lambda x: (x.axis not in spans, abs(strides[x.axis]) << x.power))
        lanes, rest = bits[:5], sorted(bits[5:], key=lambda bit: bit.axis in view.reduced)
        own = sorted(rest[_THREAD_BITS - 5 :], key=lambda bit: bit.axis not in view.reduced)
        return lanes + rest[: _THREAD_BITS - 5], own

    @cached_property
    def tile_offsets(self) -> dict[TileBit, int]:
        """Each bit's offset in the tile of sums, swizzled against every group's bank conflicts."""
        bits = self.bits_of(range(len(self.view.indices)))
        bank_bits = (LINE_BYTES // self.view.sum_type.itemsize).bit_length() - 1
        sides = map(self.sides, self.problem.groups)
        together = {(*columns[1:3], *rows[: bank_bits - 2]) for rows, columns in sides}
        together.add(tuple(self.epilogue_bits[0][:bank_bits]))

        def passes(tile_offsets: dict[TileBit, int]) -> int:
            return sum(
                1 << (len(x) - _rank([tile_offsets[bit] % (1 << bank_bits) for bit in x]))
                for x in together
            )

        tile_offsets, draw = {bit: 1 << at for at, bit in enumerate(bits)}, Random(0)
        for _ in range(_SWIZZLE_TRIALS if len(bits) > bank_bits else 0):
            if (least := passes(tile_offsets)) == len(together):
                break
            bit = draw.choice(bits[bank_bits:])
            trial = tile_offsets | {bit: tile_offsets[bit] ^ draw.randrange(1 << bank_bits)}
            tile_offsets = trial if passes(trial) <= least else tile_offsets
        return tile_offsets


def _rank(vectors: Sequence[int]) -> int:
    """Returns the rank of bit vectors over the field of two elements."""
    basis: list[int] = []
    for vector in vectors:
        for other in basis:
            vector = min(vector, vector ^ other)
        basis += [vector] * bool(vector)
    return len(basis)
