"""Chooses the Winograd kernel's transform and blocks, by their cost."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from operator import mul, truediv

from einsmith.integers import ceil_div, round_up
from einsmith.planning.view import MAX_EXTRAS, A, B, C, View
from einsmith.targets.cpu.machine import LANE128_BYTES, Machine
from einsmith.targets.cpu.microkernels import best_tile
from einsmith.targets.cpu.schedule import make_estimate
from einsmith.targets.cpu.tasks import threads_for
from einsmith.targets.cpu.winograd.schedule import (
    Blocks,
    Reuse,
    WinogradSchedule,
    entries_of,
    lanes_of,
    strip_of,
)
from einsmith.targets.cpu.winograd.tiling import COLUMNS, ROWS, K, WinogradTiling, tilings

_SCRATCH_BYTES = 10 << 20
_MOST_LANES = 1 << 20  # A table has the offset of each.
_TILINGS_TRIED = 3
_ROW_BLOCKS = (12, 24, 48, 96, 192, 384)
_COLUMN_VECTORS = (2, 4, 8, 16, 32)
_K_BLOCKS = (64, 128, 256)


@lru_cache(maxsize=256)
def winograd_schedule(
    view: View, machine: Machine, threads: int, constants: tuple[bool, bool]
) -> WinogradSchedule | None:
    """`constants` says which of the view's operands never change."""
    return min(candidates(view, machine, threads, constants), key=lambda x: x.cycles, default=None)


def candidates(
    view: View, machine: Machine, threads: int, constants: tuple[bool, bool]
) -> Iterator[WinogradSchedule]:
    models = [
        _Model(view, tiling, machine, threads)
        for tiling in tilings(view)
        if max(tiling.extents[COLUMNS], tiling.extents[tiling.lanes]) <= _MOST_LANES
    ]
    for model in sorted(models, key=_Model.least_cycles)[:_TILINGS_TRIED]:
        may_set_up = constants[not model.tiling.swapped] and len(view.extra_dtypes) < MAX_EXTRAS
        yield from map(model.schedule, model.all_blocks(may_set_up))


class _Model:
    """The costs of one tiling. Lists of three are indexed by A, B and C."""

    def __init__(self, view: View, tiling: WinogradTiling, machine: Machine, threads: int) -> None:
        self.view, self.tiling, self.machine, self.threads = view, tiling, machine, threads
        self.costs, self.lanes = machine.costs.winograd, lanes_of(view, machine)
        self.batch, self.rows, self.columns, self.k = tiling.extents
        self.point_bytes = tiling.points * machine.isa.vector_bytes // self.lanes
        self.transforms = [self._transform_cycles(tensor) for tensor in (A, B, C)]
        self.bytes = [self._bytes(tensor) for tensor in (A, B, C)]

    def _groups(self, tensor: int) -> tuple[int, int]:
        return self.tiling.lanes if tensor == A else COLUMNS, entries_of(self.tiling, tensor)

    def _values(self, tensor: int) -> int:
        """Returns the values of a tile that its neighbours lack."""
        sizes = [[x.size for x in window.extents] for window in self.tiling.windows]
        long = C if self.tiling.lanes == K else B
        return prod(size[long if tensor == A else tensor] for size in sizes)

    def _bytes(self, tensor: int) -> int:
        tiles = self.batch * prod(self.tiling.extents[group] for group in self._groups(tensor))
        return tiles * self._values(tensor) * self.point_bytes // self.tiling.points

    def _transform_cycles(self, tensor: int) -> float:
        """Returns the cost of moving and transforming the whole tensor once."""
        tiling, costs, (lanes, entries) = self.tiling, self.costs, self._groups(tensor)
        strip, _ = strip_of(tiling, tensor, self.machine)
        *sizes, last = (window.extents[tensor].size for window in tiling.windows)
        step = tiling.groups[entries][0].moves[-1] // tiling.windows[-1].gap or last
        moved = prod(sizes) * (step + (last - step) / strip)
        cycles = costs.strip_cycles / strip + moved * self._move_cycles(tensor, lanes, entries)
        for window, size in zip(tiling.windows[:-1], sizes, strict=True):
            moved *= window.points / size
            cycles += moved * costs.point_cycles * (window.points > 1)
        cycles += tiling.points * costs.packed_point_cycles
        vectors = ceil_div(tiling.extents[lanes], self.lanes)
        return self.batch * vectors * tiling.extents[entries] * cycles

    def _move_cycles(self, tensor: int, lanes: int, entries: int) -> float:
        """Mirrors the choice that `move_box` makes."""
        tiling, costs = self.tiling, self.costs
        dtype = self.view.dtypes[tensor]
        run = itemsize = dtype.itemsize // (2 if dtype.kind == "c" else 1)
        first, along = tiling.groups[lanes][0], tiling.groups[entries][0]
        if first.extent >= self.lanes and first.strides[tensor] == itemsize:
            return costs.whole_cycles
        axes = [(abs(x.extents[tensor].stride), x.extents[tensor].size) for x in tiling.windows]
        for stride, size in sorted([*axes, (abs(along.strides[tensor]), along.extent)]):
            run *= size if stride == run else 1
        if run >= LANE128_BYTES or (tensor != C and first.strides[tensor] == 2 * itemsize):
            return costs.transposed_cycles
        return costs.scattered_lane_cycles * self.lanes

    def _products(self) -> int:
        """Counts the multiply-adds of whole vectors."""
        vectors = ceil_div(self.columns, self.lanes)
        return self.batch * self.tiling.points * self.rows * vectors * self.k

    def least_cycles(self) -> float:
        peak = self.machine.costs.core.multiply_adds_per_cycle
        return self._products() / peak + sum(self.transforms)

    def all_blocks(self, may_set_up: bool) -> Iterator[Blocks]:
        def even(group: int, wanted: tuple[int, ...], unit: int) -> set[int]:
            extent = self.tiling.extents[group]
            unit = self.lanes if group == self.tiling.lanes else unit
            return {round_up(ceil_div(extent, ceil_div(extent, x)), unit) for x in wanted}

        widths = tuple(self.lanes * vectors for vectors in _COLUMN_VECTORS)
        for rows in even(ROWS, _ROW_BLOCKS, 1 if self.rows < 100 else 6):
            for columns in even(COLUMNS, widths, self.lanes):
                for k in even(K, _K_BLOCKS, 1):
                    yield from self._with_reuses(rows, columns, k, may_set_up)

    def _with_reuses(self, rows: int, columns: int, k: int, may_set_up: bool) -> Iterator[Blocks]:
        room = _SCRATCH_BYTES // self.point_bytes - rows * columns - (rows + columns) * k
        further_a = rows * (round_up(self.k, k) - k)
        keeps_a = columns < self.columns and further_a <= room
        of_a = Reuse.KEPT if keeps_a else Reuse.EACH_TIME
        whole_b = round_up(self.columns, columns) * round_up(self.k, k)
        keeps_b = rows < self.rows and whole_b <= room - keeps_a * further_a
        for of_b in [Reuse.EACH_TIME, *[Reuse.KEPT] * keeps_b, *[Reuse.CONSTANT] * may_set_up]:
            if room >= 0:
                yield Blocks(rows, columns, k, (of_a, of_b))

    def schedule(self, blocks: Blocks) -> WinogradSchedule:
        machine, costs, (rows, columns, _, (of_a, of_b)) = self.machine, self.costs, blocks
        row_blocks, column_blocks, k_blocks = map(ceil_div, self.tiling.extents[1:], blocks[:3])
        tasks = self.batch * row_blocks * column_blocks
        tile, step_cycles, tiles = best_tile(
            machine.isa.microkernel, machine.costs.core, min(rows, self.rows), columns // self.lanes
        )
        step_cycles *= costs.listed_step_factor if self.tiling.lanes == K else 1
        each = step_cycles * costs.step_factor + k_blocks / self.k * tiles * costs.tile_cycles
        arithmetic = self._products() * each
        arithmetic += tasks * k_blocks * self.tiling.points * costs.block_cycles
        threads = threads_for(machine.costs, arithmetic, min(self.threads, tasks))

        # Each thread that takes a part of a row or a column of blocks transforms that for itself.
        sharing_a = min(column_blocks, 1 + (threads - 1) / (self.batch * row_blocks))
        sharing_b = min(row_blocks, max(1, threads / self.batch))
        passes = (column_blocks, sharing_a)[of_a], (row_blocks, sharing_b, 0)[of_b], 1
        rearranging = sum(map(mul, passes, self.transforms))
        traffic = sum(map(mul, passes, self.bytes))
        rate = machine.level_holding(sum(self.bytes)).bytes_per_cycle
        missing, missed, waiting = self._misses(blocks, passes, threads)
        memory = costs.tensor_factor * traffic / rate + waiting
        estimate = make_estimate(machine.costs, arithmetic, rearranging, memory, traffic + missed)
        late = machine.costs.threads.late_share * (threads > 1)
        cycles = estimate.cycles * (ceil_div(tasks, threads) + late) / tasks
        facts = tile, (missing[A] > 0.5, missing[B] > 0.5), threads, estimate, cycles
        return WinogradSchedule(self.view, machine, self.tiling, blocks, *facts)

    def _misses(
        self, blocks: Blocks, passes: tuple[float, ...], threads: int
    ) -> tuple[list[float], float, float]:
        """Returns each transformed tensor's share that leaves L2, and all the bytes and cycles."""
        machine, costs, (rows, columns, k, (of_a, of_b)) = self.machine, self.costs, blocks
        row_blocks, column_blocks, k_blocks = map(ceil_div, self.tiling.extents[1:], blocks[:3])
        held = (
            rows * (self.k if of_a is Reuse.KEPT else k),
            columns * k if of_b is Reuse.EACH_TIME else self.batch * self.columns * self.k,
            rows * columns,
        )
        # Only reads of A and B are prefetched, so any other access costs more.
        moved = (
            self.rows * self.k * (column_blocks + costs.unfetched_factor * passes[A]),
            self.columns * self.k * (row_blocks + costs.unfetched_factor * passes[B]),
            self.rows * self.columns * costs.unfetched_factor * (2 * k_blocks - 1),
        )
        passing = (rows + columns) * k + rows * columns
        room = machine.l2_bytes * costs.l2_share / self.point_bytes
        missing = [min(1, max(0, (x + passing) / room / 2 - 0.5)) for x in held]
        missed = [self.batch * self.point_bytes * x for x in map(mul, moved, missing)]
        copies = threads, 1 if of_b is Reuse.CONSTANT else threads, threads
        sizes = (machine.l2_bytes + 1 + self.point_bytes * x for x in map(mul, held, copies))
        rates = (machine.level_holding(size).bytes_per_cycle for size in sizes)
        return missing, sum(missed), costs.block_factor * sum(map(truediv, missed, rates))
