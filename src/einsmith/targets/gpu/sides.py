"""For each size of a tile's side, the order of digits that serves its two tensors best."""

from collections.abc import Iterable, Iterator
from functools import cache

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.gpu.cost import BlockWork
from einsmith.targets.gpu.devices import LINE_BYTES, SECTOR_BYTES, Device
from einsmith.targets.gpu.digits import (
    DigitOrder,
    RunRequest,
    in_memory_order,
    interleaved_order,
    plain_order,
)
from einsmith.targets.gpu.instructions import GpuInstruction
from einsmith.targets.gpu.loads import TileLoad, TileSide, plan_load, preferred_multiple
from einsmith.targets.gpu.product import AxisGroup, GpuProduct, count
from einsmith.targets.gpu.stores import TileStore, plan_staging, plan_store, staging_work

_USUAL_SIDE = 128  # of the tiles beside which one side's orders are weighed


class SideChooser:
    """Weighs one side at a time, with the others at usual sizes."""

    def __init__(self, product: GpuProduct, device: Device, instruction: GpuInstruction) -> None:
        self.product, self.device, self.instruction = product, device, instruction
        self.load = cache(self._plan_load)
        self.store = cache(self._plan_store)
        self.k = cache(self._best_k)
        self.side = cache(self._best_side)
        self._usual = cache(self._usual_side)
        self._usual_k = min(4 * instruction.k, 32)

    def _plan_load(self, tensor: int, rows: TileSide, k: TileSide) -> TileLoad | None:
        return plan_load(self.product, self.device, self.instruction, tensor, rows, k)

    def _plan_store(self, rows: TileSide, columns: TileSide) -> TileStore:
        return plan_store(self.product, rows, columns)

    def axes_of(self, operand: int) -> AxisGroup:
        return self.product.m if operand == A else self.product.n

    def least_work(self, rows: int, columns: int) -> BlockWork:
        """Returns what all the tiles of this size must do, whatever their orders and copies."""
        product = self.product
        down, across = ceil_div(count(product.m), rows), ceil_div(count(product.n), columns)
        lines = count(product.batch) * down * across * count(product.k)
        stored = (rows + columns) * self.instruction.element.itemsize / LINE_BYTES
        return BlockWork().plus(BlockWork(rows * columns / self.instruction.rate, stored), lines)

    def work_with(
        self, rows: TileSide, columns: TileSide, k: TileSide, store: TileStore
    ) -> BlockWork:
        """Returns what all the tiles must do with these sides, however the warps share them."""
        step = BlockWork(rows.size * columns.size * k.size / self.instruction.rate)
        for load in filter(None, (self.load(A, rows, k), self.load(B, columns, k))):
            step = step.plus(load.work)
        tiles = count(self.product.batch) * rows.tiles * columns.tiles
        return BlockWork().plus(store.work.plus(step, k.tiles), tiles)

    def _usual_side(self, operand: int, tensor: int) -> TileSide:
        axes = self.axes_of(operand)
        return TileSide(plain_order(axes, tensor), min(max(count(axes), 8), _USUAL_SIDE))

    def _multiple(self, tensor: int) -> int:
        if tensor == C:
            return self.product.widths[C]
        return preferred_multiple(self.product, tensor, self.instruction)

    def _orders(
        self, axes: AxisGroup, first: int, second: int, sizes: Iterable[int]
    ) -> Iterator[DigitOrder]:
        """Yields the orders worth weighing. A pair of runs may fill any of `sizes`."""
        for tensor in (first, second):
            yield plain_order(axes, tensor)
            if any(x.strides[tensor] == 1 for x in axes) and not self.product.is_generic:
                yield plain_order(axes, tensor, self._multiple(tensor))
        if self.product.is_generic or in_memory_order(axes, first) == in_memory_order(axes, second):
            return
        shortest = max(2, SECTOR_BYTES // 4 // self.product.itemsizes[first])
        for size in sizes:
            for length in (shortest << doublings for doublings in range(4)):
                if 2 * length <= size:
                    low = RunRequest(first, length, self._multiple(first))
                    high = RunRequest(second, size, self._multiple(second))
                    if order := interleaved_order(self.product, axes, low, high):
                        yield order

    def _cycles(self, tensor: int, work: BlockWork, times: float, penalty: float) -> float:
        on_chip = work.cycles(self.device) * times / self.device.multiprocessors
        return on_chip + self.product.bytes[tensor] * penalty / self.device.memory_bytes_per_cycle

    def _load_cycles(self, operand: int, rows: TileSide, k: TileSide) -> float:
        load = self.load(operand, rows, k)
        if load is None:
            return float("inf")
        other = self._usual(B if operand == A else A, C)
        arithmetic = rows.size * k.size * other.size / self.instruction.rate
        steps = count(self.product.batch) * rows.tiles * k.tiles * other.tiles
        work = load.work._replace(arithmetic=arithmetic / 2)
        return self._cycles(operand, work, steps, load.memory_penalty)

    def _best_k(self, size: int) -> TileSide:
        orders = dict.fromkeys(self._orders(self.product.k, A, B, [size]))
        options = [TileSide(order, size) for order in orders if size % order.unit == 0]
        if len(options) == 1:
            return options[0]
        return min(
            options, key=lambda x: sum(self._load_cycles(t, self._usual(t, t), x) for t in (A, B))
        )

    def _best_side(self, operand: int, size: int, staged: int | None = None) -> TileSide:
        """Returns the cheapest order. If `staged` positions leave at a time, runs divide that."""
        room = staged or size
        orders = dict.fromkeys(self._orders(self.axes_of(operand), operand, C, [room, room // 2]))
        options = [TileSide(x, size) for x in orders if not staged or staged % x.unit == 0]
        if len(options) == 1:
            return options[0]
        k, other = self.k(self._usual_k), self._usual(B if operand == A else A, C)

        def cycles(option: TileSide) -> float:
            rows, columns = (option, other) if operand == A else (other, option)
            store = self.store(rows, columns)
            staging = plan_staging(
                self.product, columns, ceil_div(columns.size, 64) * 64, self.instruction.lanes
            )
            work = store.work.plus(staging_work(staging, rows.size * columns.size))
            tiles = count(self.product.batch) * rows.tiles * columns.tiles
            storing = self._cycles(C, work, tiles, store.memory_penalty)
            return storing + self._load_cycles(operand, option, k)

        return min(options, key=cycles)
