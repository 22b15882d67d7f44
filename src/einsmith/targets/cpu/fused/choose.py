"""Lists the fused kernel's candidate schedules, and estimates their cost."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.fused_view import FusedProduct, FusedTensor, FusedView
from einsmith.planning.view import Axis
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule, CpuTermGroup, TermSide
from einsmith.targets.cpu.gemm.blocks import B_L2_SHARE, KC_BYTES
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.microkernels import best_tile
from einsmith.targets.cpu.schedule import CpuEstimate, make_estimate
from einsmith.targets.epilogues import operations_in

_MOST_RAGGED = 6
_MOST_PANEL_BYTES, _PANELS_L3_SHARE = 12 << 20, 0.75
_PART_BYTES_PER_THREAD = 1 << 20
_LANE_CHOICES = 3
_GUESSED_BLOCK = 4  # A first guess takes this many values or vectors of each index.
_WORTH_WIDENING = 0.998  # A wider block must cut the time to this share.
_GROWTHS = (1.5, 2)  # A block is tried at these multiples of its width.
_LEAST_KC = 8


def fused_candidates(view: FusedView, machine: Machine, threads: int) -> list["CpuFusedCandidate"]:
    """Returns them best first. Vectors lie along an index that no term has in both operands."""
    factor_types = {x.dtype for product in view.products for x in product.factors}
    result_types = {x.tensor.dtype for x in view.results if not x.is_reduced}
    if len(factor_types) > 1 or len(result_types) > 1:
        return []
    pairs = [product.factors for product in view.products if len(product.factors) == 2]
    shared = {at for first, second in pairs for at in first.spans & second.spans}
    options = [
        CpuFusedCandidate(view, machine, threads, at, shared)
        for at in range(len(view.indices))
        if at not in shared
    ]
    likely = sorted(options, key=CpuFusedCandidate.first_guess)[:_LANE_CHOICES]
    blocked = [candidate.with_blocks() for candidate in likely]
    return sorted(blocked, key=lambda candidate: candidate.estimate.cycles)


class _FusedTerm(NamedTuple):
    product: int
    b: int  # This factor supplies the vectors.
    sides: tuple[TermSide, ...]


class CpuFusedCandidate:
    """One way to tile a fused view. Its lists follow the view's own order of indices."""

    def __init__(
        self, view: FusedView, machine: Machine, threads: int, along: int, shared: set[int]
    ) -> None:
        self._view, self._machine, self._threads = view, machine, threads
        self._along, self._shared = along, shared
        self._budget = int(machine.l2_bytes * B_L2_SHARE)  # The sums and B each have this much.
        self._size = view.sum_type.itemsize
        self._lanes = machine.isa.vector_bytes // self._size
        self._parts = 2 if view.sum_type.kind == "c" else 1
        terms = sorted(
            map(self._term, range(len(view.products))),
            key=lambda term: (view.products[term.product].sum, term.sides),
        )
        self._term_groups = [
            list(alike)
            for _, alike in groupby(terms, lambda x: (view.products[x.product].sum, x.sides))
        ]
        self._direct = [*view.reads, *(x.tensor for x in view.results if not x.is_reduced)]
        operands = {x: product for product in view.products for x in product.factors}
        self._bytes = sum(view.bytes_of(x) * y.k_extent for x, y in operands.items())
        self._bytes += sum(map(view.bytes_of, self._direct))
        self._level = machine.level_holding(self._bytes)
        operations = operations_in(result.value for result in view.results)
        self._each_vector = 1 + view.sum_count + sum(map(self._moving_cycles, self._direct))
        self._each_vector += sum(map(self._operation_cycles, operations)) * self._parts
        self.blocks = [1] * len(view.indices)
        self.blocks[along] = min(view.extents[along], self._lanes)

    def _term(self, number: int) -> _FusedTerm:
        factors = self._view.products[number].factors
        b = 0 if len(factors) == 1 or self._along in factors[0].spans else 1
        rows = factors[1 - b].spans if len(factors) == 2 else frozenset()
        sides = [
            TermSide.UNSPLIT
            if at in self._shared
            else TermSide.ROW
            if at in rows
            else TermSide.COLUMN
            for at in range(len(self._view.indices))
        ]
        return _FusedTerm(number, b, tuple(sides))

    def _moving_cycles(self, tensor: FusedTensor) -> float:
        is_plain = tensor.strides[self._along] in (0, tensor.dtype.itemsize)
        costs = self._machine.costs.fused
        scattered = costs.scattered_cycles + costs.scattered_lane_cycles * self._lanes
        converting = costs.converting_cycles * (tensor.dtype.itemsize < 4)
        return (costs.whole_cycles if is_plain else scattered) + converting

    def _operation_cycles(self, operation: str) -> float:
        return self._machine.costs.functions.of(operation)

    def first_guess(self) -> float:
        blocks = [
            1 if at in self._shared else min(x, _GUESSED_BLOCK)
            for at, x in enumerate(self._view.extents)
        ]
        blocks[self._along] = min(self._view.extents[self._along], _GUESSED_BLOCK * self._lanes)
        return self._estimate(blocks).cycles

    def with_blocks(self) -> "CpuFusedCandidate":
        """Widens the block that gains most for its bytes, while the sums fit their part of L2."""
        self.blocks = blocks = [1] * len(self.blocks)
        blocks[self._along] = min(self._view.extents[self._along], self._lanes)
        cycles = self._elapsed_cycles(blocks)
        while True:
            options = [
                ((cycles - own) / (prod(wider) / prod(blocks)) ** 0.5, own, wider)
                for wider in self._wider(blocks)
                if self._scratch_bytes(wider) <= self._budget
                and (own := self._elapsed_cycles(wider)) < cycles * _WORTH_WIDENING
            ]
            if not options:
                break
            _, cycles, blocks[:] = max(options)
        self.estimate = self._estimate(blocks)
        return self

    def _wider(self, blocks: list[int]) -> Iterator[list[int]]:
        for at, extent in enumerate(self._view.extents):
            unit = self._lanes if at == self._along else 1
            for wanted in {int(blocks[at] * x) for x in _GROWTHS if at not in self._shared}:
                size = ceil_div(ceil_div(extent, ceil_div(extent, wanted + unit - 1)), unit) * unit
                wider = [*blocks[:at], min(size, extent), *blocks[at + 1 :]]
                ragged = sum(x % y != 0 for x, y in zip(self._view.extents, wider, strict=True))
                if wider[at] > blocks[at] and ragged <= _MOST_RAGGED:
                    yield wider

    def _vectors(self, blocks: Sequence[int]) -> int:
        along = blocks[self._along]
        return prod(blocks) // along * ceil_div(along, self._lanes)

    def _scratch_bytes(self, blocks: Sequence[int]) -> int:
        vectors = self._vectors(blocks) * max(1, self._view.sum_count)
        return vectors * self._machine.isa.vector_bytes

    def _counts(self, blocks: Sequence[int]) -> list[int]:
        return list(map(ceil_div, self._view.extents, blocks))

    def _elapsed_cycles(self, blocks: list[int]) -> float:
        """Returns the cycles with a penalty for few tiles, which threads share unevenly."""
        costs, cycles = self._machine.costs, self._estimate(blocks).cycles
        threads = tasks.threads_for(costs, cycles, self._threads)
        return cycles * (
            1 + (threads - 1) * costs.fused.imbalance_share / prod(self._counts(blocks))
        )

    def _kc(self, blocks: Sequence[int]) -> int:
        """Returns KC, such that B's packed columns stay in L2 beside the sums."""
        view, limit = self._view, KC_BYTES // self._size
        for group in self._term_groups:
            sides = group[0].sides
            columns = self._vectors(
                [x if y == TermSide.COLUMN else 1 for x, y in zip(blocks, sides, strict=True)]
            )
            rows = prod(x for x, y in zip(blocks, sides, strict=True) if y == TermSide.ROW)
            step_bytes = (columns * self._parts * self._lanes + rows) * self._size
            limit = min(limit, max(_LEAST_KC, self._budget // step_bytes))
        k_extents = [sum(view.products[x.product].k_extent for x in y) for y in self._term_groups]
        return min(limit, max(k_extents, default=1))

    def _fetch_cycles(
        self, tensor: FusedTensor, blocks: Sequence[int], k: Sequence[tuple[int, int]]
    ) -> float:
        """Returns the cycles to fetch one element of a tensor."""
        axes = [(abs(tensor.strides[at]), blocks[at]) for at in tensor.spans]
        run = itemsize = tensor.dtype.itemsize
        for stride, size in sorted([*axes, *k]):
            if stride >= run + LINE_BYTES:
                break
            run += (size - 1) * stride
        level = self._level
        return (
            itemsize
            * (1 + max(level.restart_bytes / run, LINE_BYTES / run - 1))
            / level.bytes_per_cycle
        )

    def _estimate(self, blocks: Sequence[int]) -> CpuEstimate:
        view, lanes, along = self._view, self._lanes, self._along
        machine, costs, counts = self._machine, self._machine.costs.fused, self._counts(blocks)
        sizes = [extent / count for extent, count in zip(view.extents, counts, strict=True)]
        sizes[along] = ceil_div(view.extents[along], lanes) / counts[along]
        vectors, kc = prod(sizes), self._kc(blocks)
        packing = costs.packing_cycles + costs.packing_lane_cycles * lanes
        arithmetic = memory = traffic = 0.0
        rearranging = costs.tile_cycles + vectors * (
            self._each_vector + costs.row_cycles / sizes[along]
        )
        for group in self._term_groups:
            rows = prod(
                x for x, side in zip(sizes, group[0].sides, strict=True) if side == TermSide.ROW
            )
            column_vectors = vectors / rows
            _, step, tiles = best_tile(
                machine.isa.microkernel,
                machine.costs.core,
                round(rows),
                max(1, round(column_vectors)),
            )
            k = sum(view.products[term.product].k_extent for term in group)
            adding = costs.adding_cycles + costs.microkernel_cycles * tiles
            arithmetic += vectors * k * self._parts * step
            rearranging += vectors * ceil_div(k, kc) * adding
            rearranging += (
                k * (ceil_div(round(rows), lanes) + column_vectors * self._parts) * packing
            )
            for term in group:
                product = view.products[term.product]
                rearranging += costs.k_block_cycles * ceil_div(product.k_extent, kc)
                for at, factor in enumerate(product.factors):
                    elements = product.k_extent * (column_vectors * lanes if at == term.b else rows)
                    steps = [(abs(x.strides[at]), min(x.extent, kc)) for x in product.k_axes]
                    memory += elements * self._fetch_cycles(factor, blocks, steps)
                    traffic += elements * factor.dtype.itemsize
        for tensor in self._direct:
            elements = prod(blocks[at] for at in tensor.spans)
            memory += elements * self._fetch_cycles(tensor, blocks, ())
            traffic += elements * tensor.dtype.itemsize
        if view.reduced:
            kept = prod(x for at, x in enumerate(blocks) if at not in view.reduced)
            each = costs.reducing_lane_cycles * (lanes if along in view.reduced else 1)
            rearranging += kept * len(view.results) * each
        tiles = prod(counts)
        return make_estimate(
            machine.costs, arithmetic * tiles, rearranging * tiles, memory * tiles, traffic * tiles
        )

    def _k_blocks(self, product: FusedProduct, b: int, budget: int) -> tuple[tuple[Axis, int], ...]:
        """Blocks K in B's order: whole axes while they fit, and then a part of one."""
        axes = []
        for axis in sorted(product.k_axes, key=lambda x: abs(x.strides[b])):
            block = ceil_div(axis.extent, ceil_div(axis.extent, budget))
            axes.append((axis, block))
            budget = budget // block if block == axis.extent else 1
        return tuple(axes)

    def schedule(self) -> CpuFusedSchedule:
        view, blocks, counts = self._view, self.blocks, self._counts(self.blocks)
        kc, costs = self._kc(blocks), self._machine.costs
        term_groups = []
        for group in self._term_groups:
            sides = group[0].sides
            rows = prod(x for x, y in zip(blocks, sides, strict=True) if y == TermSide.ROW)
            tile = best_tile(
                self._machine.isa.microkernel, costs.core, rows, self._vectors(blocks) // rows
            )[0]
            terms = [
                (x.product, x.b, self._k_blocks(view.products[x.product], x.b, kc)) for x in group
            ]
            term_groups.append(CpuTermGroup(sides, tile, tuple(terms)))

        reduced = prod(counts[at] for at in view.reduced)
        most_parts = max(1, self._threads * _PART_BYTES_PER_THREAD // view.part_bytes)
        largest = max(self._direct, key=view.bytes_of, default=None)
        order = sorted(
            range(len(blocks)),
            key=lambda at: (
                at != self._along,
                blocks[at] == 1,
                abs(largest.strides[at]) if largest and len(largest.spans) > 1 else -blocks[at],
            ),
        )
        kept_axes = [(view.extents[at], blocks[at]) for at in order if at not in view.reduced]
        reduced_axes = [(view.extents[at], blocks[at]) for at in order if at in view.reduced]
        each_part = view.part_bytes * costs.fused.part_byte_cycles
        ways = [
            tasks.DivisibleGroup(prod(counts) // reduced, kept_axes),
            tasks.DivisibleGroup(min(reduced, most_parts), reduced_axes, each_part),
        ]
        partition = tasks.partition(costs, ways, self.estimate.cycles, self._threads)
        l3_share = int(self._machine.l3_bytes * _PANELS_L3_SHARE) // partition.threads
        return CpuFusedSchedule(
            view,
            self._machine,
            tuple(order),
            tuple(blocks),
            tuple(term_groups),
            kc,
            prefetches=self._bytes > self._machine.l2_bytes,
            panel_bytes=min(_MOST_PANEL_BYTES, max(2 * self._machine.l2_bytes, l3_share)),
            kept_parts=partition.parts[0],
            k_splits=partition.parts[1],
            threads=partition.threads,
            estimate=self.estimate,
            cycles=partition.cycles,
        )
