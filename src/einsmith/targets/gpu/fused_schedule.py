"""A fused candidate in full: where each bit of a tile goes, and the shape of its launch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from random import Random
from typing import NamedTuple

from einsmith.planning.fused_view import FusedView, Product, Tensor
from einsmith.targets.gpu.cost import Estimate
from einsmith.targets.gpu.devices import LINE_BYTES, Device
from einsmith.targets.gpu.fused import DEPTH_BITS, THREADS, TILE_DEPTH, Candidate, Split, depth_axes
from einsmith.targets.gpu.schedule import Fields, needs_wide_offsets

_THREAD_BITS = THREADS.bit_length() - 1
_SWIZZLE_TRIALS = 400


class Bit(NamedTuple):
    axis: int  # an index of the space; its rank stands for the depth
    power: int


@dataclass(frozen=True)
class FusedSchedule:
    candidate: Candidate
    is_dynamic: bool = False  # its extents may be any, so offsets take 64 bits

    family = "fused"
    threads = THREADS

    @property
    def view(self) -> FusedView:
        return self.candidate.problem.view

    @property
    def device(self) -> Device:
        return self.candidate.problem.device

    @property
    def estimate(self) -> Estimate:
        return self.candidate.estimate

    @property
    def k_splits(self) -> int:
        return self.candidate.parts

    @property
    def blocks(self) -> int:
        return self.candidate.tiles

    @property
    def shared_bytes(self) -> int:
        return self.candidate.shared_bytes

    @cached_property
    def tensors(self) -> list[Tensor]:
        """In the order of the call."""
        view = self.view
        factors = [factor for product in view.products for factor in product.factors]
        return [*factors, *view.reads, *(result.tensor for result in view.results)]

    @cached_property
    def terms(self) -> list[tuple[int, Product, tuple[int | None, int], int]]:
        """Those that have a depth: the split, the product, its A and B, and its first tensor."""
        return [
            (at, self.view.products[number], (a, b), self.first_tensors[number])
            for at, split in enumerate(self.candidate.problem.splits)
            for number, a, b in split.terms
        ]

    @cached_property
    def first_tensors(self) -> list[int]:
        return list(accumulate((len(x.factors) for x in self.view.products), initial=0))

    @cached_property
    def depth_rank(self) -> int:
        return max((len(product.depth) for _, product, _, _ in self.terms), default=1)

    @cached_property
    def shape(self) -> Fields:
        """Strides count elements."""
        depths, view = [], self.view
        for _, product, factors, _ in self.terms:
            axes, unused = depth_axes(product), self.depth_rank - len(product.depth)
            strides = [
                [
                    0 if at is None else x.strides[at] // product.factors[at].dtype.itemsize
                    for x in axes
                ]
                + [0] * unused
                for at in factors
            ]
            depths.append({"extents": [x.extent for x in axes] + [1] * unused, "strides": strides})
        none = [0] * self.depth_rank
        return {
            "extents": list(view.extents),
            "strides": [[step // x.dtype.itemsize for step in x.strides] for x in self.tensors],
            "part_stride": view.part_bytes // view.sum_type.itemsize if view.reduced else 0,
            "depths": [*depths, {"extents": none, "strides": [none, none]}],
        }

    @cached_property
    def is_wide(self) -> bool:
        """A tile's points outside the arrays get offsets too, though they are never used."""
        shape = self.shape
        extents = [x << y for x, y in zip(self.candidate.counts, self.candidate.bits, strict=True)]
        in_space = max(
            sum(abs(x) * n for x, n in zip(row, extents, strict=True)) for row in shape["strides"]
        )
        in_depth = max(
            sum((abs(x) + 1) * (n + TILE_DEPTH) for x, n in zip(row, depth["extents"], strict=True))
            for depth in shape["depths"]
            for row in depth["strides"]
        )
        reach = in_space + in_depth + self.k_splits * shape["part_stride"] + max(extents)
        return self.is_dynamic or needs_wide_offsets(reach)

    def bits_of(self, indices: Iterable[int]) -> list[Bit]:
        return [
            Bit(at, power) for at in sorted(indices) for power in range(self.candidate.bits[at])
        ]

    def code(self, bit: Bit) -> int:
        return 1 << (sum(self.candidate.bits[: bit.axis]) + bit.axis + bit.power)

    def sides(self, split: Split) -> tuple[list[Bit], list[Bit]]:
        return self.bits_of(split.rows), self.bits_of(
            set(range(len(self.view.indices))) - split.rows
        )

    def copy_order(
        self, side: list[Bit], product: Product, factor: int | None
    ) -> list[tuple[int, int]]:
        """Each bit's code and its place in a stage, nearest in the operand first."""
        rank = len(self.view.indices)
        strides = [0] * (rank + 1)
        if factor is not None:
            strides = [*product.factors[factor].strides, depth_axes(product)[0].strides[factor]]
        swizzles = [4, 8, 1, 2, *[0] * len(side)]  # see `offset_in_stage`
        slots = {bit: (TILE_DEPTH << at) ^ swizzles[at] for at, bit in enumerate(side)}
        slots |= {Bit(rank, power): 1 << power for power in range(DEPTH_BITS)}
        order = sorted(slots, key=lambda bit: abs(strides[bit.axis]) << bit.power)
        return [(self.code(bit), slots[bit]) for bit in order]

    @cached_property
    def finishing_bits(self) -> tuple[list[Bit], list[Bit]]:
        """Those that tell threads apart, and a thread's own points. Lanes follow memory."""
        view, direct = self.view, self.candidate.problem.direct
        heaviest = max(direct, key=view.bytes_of, default=None)
        bits = self.bits_of(range(len(view.indices)))
        if heaviest:
            bits.sort(
                key=lambda x: (
                    x.axis not in heaviest.spans,
                    abs(heaviest.strides[x.axis]) << x.power,
                )
            )
        lanes, rest = bits[:5], sorted(bits[5:], key=lambda bit: bit.axis in view.reduced)
        own = sorted(rest[_THREAD_BITS - 5 :], key=lambda bit: bit.axis not in view.reduced)
        return lanes + rest[: _THREAD_BITS - 5], own

    @cached_property
    def places(self) -> dict[Bit, int]:
        """In the tile of sums, swizzled so that the lanes of every split meet different banks."""
        bits = self.bits_of(range(len(self.view.indices)))
        bank_bits = (LINE_BYTES // self.view.sum_type.itemsize).bit_length() - 1
        sides = map(self.sides, self.candidate.problem.splits)
        together = {(*columns[1:3], *rows[: bank_bits - 2]) for rows, columns in sides}
        together.add(tuple(self.finishing_bits[0][:bank_bits]))

        def passes(places: dict[Bit, int]) -> int:
            return sum(
                1 << (len(x) - _rank([places[bit] % (1 << bank_bits) for bit in x]))
                for x in together
            )

        places, draw = {bit: 1 << at for at, bit in enumerate(bits)}, Random(0)
        for _ in range(_SWIZZLE_TRIALS if len(bits) > bank_bits else 0):
            if (least := passes(places)) == len(together):
                break
            bit = draw.choice(bits[bank_bits:])
            trial = places | {bit: places[bit] ^ draw.randrange(1 << bank_bits)}
            places = trial if passes(trial) <= least else places
        return places


def _rank(vectors: Sequence[int]) -> int:
    """Over the field of two elements."""
    basis: list[int] = []
    for vector in vectors:
        for other in basis:
            vector = min(vector, vector ^ other)
        basis += [vector] * bool(vector)
    return len(basis)
