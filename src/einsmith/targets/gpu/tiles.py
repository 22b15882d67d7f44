"""What the two tiled kernels have in common: the grid of tiles, its traffic, and its `Shape`."""

from dataclasses import dataclass
from math import isqrt
from typing import Any

from einsmith.integers import ceil_div
from einsmith.ir.sizes import at_least, divided_up
from einsmith.planning.view import A, Axis, B, C
from einsmith.targets.gpu.cost import (
    BlockWork,
    LaunchEstimate,
    estimate_launch,
    with_split_k_reduction,
)
from einsmith.targets.gpu.devices import MAX_BLOCKS, VECTOR_BYTES, Device
from einsmith.targets.gpu.digits import DigitSplitter, size_of
from einsmith.targets.gpu.instructions import GpuInstruction
from einsmith.targets.gpu.loads import BOX, TileLoad, TileSide
from einsmith.targets.gpu.product import GpuProduct, count
from einsmith.targets.gpu.schedule import (
    DigitPool,
    Enumerator,
    Fields,
    GpuSchedule,
    divisor,
    split_k,
)
from einsmith.targets.gpu.stores import Staging, TileStore, staged_type, staging_pitch

MAX_K_SPLITS = 1024
_LEAST_SPLIT_K = 128


@dataclass(frozen=True, slots=True)
class TileGrid:
    product: GpuProduct
    device: Device
    instruction: GpuInstruction
    rows: TileSide
    columns: TileSide
    k: TileSide
    loads: tuple[TileLoad, TileLoad]
    store: TileStore
    staging: Staging

    @property
    def tiles(self) -> int:
        return count(self.product.batch) * self.rows.tiles * self.columns.tiles

    @property
    def name(self) -> str:
        return f"{self.rows.size} x {self.columns.size} x {self.k.size}"

    @property
    def stage_bytes(self) -> int:
        return sum(load.tile_bytes(self.instruction) for load in self.loads)

    def staged_bytes(self, pitch: int) -> int:
        return self.rows.size * pitch * staged_type(self.product).itemsize

    def split_steps(self, resident: int, splits_k: bool) -> set[int]:
        """Returns the steps that a task might take: all, or so few that the tasks fill a wave."""
        steps = self.k.tiles
        if not splits_k:
            return {steps} if self.tiles <= MAX_BLOCKS else set()
        fewest = max(ceil_div(_LEAST_SPLIT_K, self.k.size), ceil_div(steps, MAX_K_SPLITS))
        counts = [
            self.device.multiprocessors * x // self.tiles for x in {1, resident, 2 * resident}
        ]
        return {max(fewest, ceil_div(steps, x)) for x in counts if x > 1 and fewest < steps}

    def band(self, resident: int) -> int:
        """Returns how many row tiles make the blocks of one wave cover a square."""
        wave = self.device.multiprocessors * resident
        return max(1, min(self.rows.tiles, isqrt(wave * self.columns.size // self.rows.size)))

    def estimate(self, resident: int, steps: int, work: BlockWork, alone: float) -> LaunchEstimate:
        """Prices the launch, if each task takes `steps` steps of K and does `work`.

        An operand is read again from DRAM wherever L2 cannot keep it.
        """
        k_splits = ceil_div(self.k.tiles, steps)
        sizes, band, kept = self.product.bytes, self.band(resident), self.device.l2_bytes / 3
        batches, across = count(self.product.batch), self.device.multiprocessors * resident / band
        passes = [1.0, 1.0, k_splits]
        if sizes[A] * band / (batches * self.rows.tiles) > kept:
            passes[A] = max(1, self.columns.tiles / across)
        if sizes[B] / batches > kept:
            passes[B] = self.rows.tiles / band
        moved = [size * times for size, times in zip(sizes, passes, strict=True)]
        penalties = [*(load.memory_penalty for load in self.loads), self.store.memory_penalty]
        traffic = sum(moved), sum(x * y for x, y in zip(moved, penalties, strict=True))
        launch = estimate_launch(
            self.device, self.tiles * k_splits, resident, work, alone, *traffic
        )
        return with_split_k_reduction(launch, self.device, k_splits, sizes[C])

    def step_work(self, multiplying: BlockWork) -> BlockWork:
        return multiplying.plus(self.loads[A].work).plus(self.loads[B].work)

    def staging_pitch(self, adjacent_rows: int = 1) -> int:
        row_step = adjacent_rows * size_of(self.rows.order.high)
        return staging_pitch(self.product, self.staging, self.store, row_step)

    def constants(self, stages: int, table_steps: int, copying_threads: int) -> Fields:
        a, b = (x.constants(self.product, self.instruction, copying_threads) for x in self.loads)
        lanes = self.staging.lanes
        return {
            "Element": self.instruction.element,
            "Accumulator": self.instruction.accumulator,
            "Staged": staged_type(self.product),
            "INSTRUCTION": Enumerator("Instruction", self.instruction.kind),
            "TILE_ROWS": self.rows.size,
            "TILE_COLUMNS": self.columns.size,
            "TILE_K": self.k.size,
            "SLICE_K": self.instruction.k,
            "LANES_DOWN": lanes.down,
            "LANES_ACROSS": lanes.across,
            "LANES_GO_DOWN": lanes.go_down,
            "STAGES": stages,
            "TABLE_STEPS": table_steps,
            "OperandA": a,
            "OperandB": b,
            "EXCHANGES_ROWS": bool(self.rows.order.high),
            "EXCHANGES_COLUMNS": bool(self.columns.order.high),
            "ADJACENT_COLUMNS": lanes.adjacent_columns,
            "STAGED_COLUMNS": self.store.columns.size,
            "STAGED_TOGETHER": self.staging.together,
            "STAGED_APART": self.staging.apart,
            "RESULT_VECTOR": self.store.vector,
            "STORED_ROWS": self.store.rows_together,
            "HAS_PARTIAL_RESULTS": self.store.has_partial_vectors,
        }

    def launch(self, resident: int, split_steps: int, pitch: int) -> Fields:
        """Returns the members of a schedule that its shape settles."""
        product, pool, exact = self.product, DigitPool(self.product), self.product.exact
        is_boxed = any(load.tensor_map for load in self.loads)
        batch = pool.group(DigitSplitter(product.batch).rest(product))
        rows, columns, k = (
            _side(x, pool, max(BOX, self.k.size) if is_boxed else VECTOR_BYTES)
            for x in (self.rows, self.columns, self.k)
        )
        down, across, steps = (
            divided_up(x["group"]["size"], x["span"]) for x in (rows, columns, k)
        )
        steps = at_least(1, steps) if product.takes_any_size else steps
        tiles, band = batch["size"] * down * across, self.band(resident)
        if (k_splits := ceil_div(self.k.tiles, split_steps)) > 1:
            split_steps, k_splits = split_k(steps, tiles, split_steps, self.tiles * k_splits)
            pool.reaches([0, 0, k_splits * exact.span(C)])
        else:
            split_steps = steps
        split_stride = 0 if k_splits == 1 else exact.span(C)
        # If a tensor's neighbouring elements are in other batches, those must run at the same time.
        are_inside = any(axis in product.batch for axis in product.unit_axes)
        along = self._result_axis and product.exact_axis(self._result_axis)
        spans = [product.reach(x) if exact is product else exact.arrays[x] for x in (A, B)]
        shape = {
            "batch": batch,
            "rows": rows,
            "columns": columns,
            "k": k,
            "tasks": tiles * k_splits,
            "batches_inside": divisor(batch["size"] if are_inside else 1),
            "tiles": divisor(down * across),
            "batches_outside": divisor(1 if are_inside else batch["size"]),
            "band_tiles": divisor(band * across),
            "band": divisor(band),
            "last_band": divisor(down - (divided_up(down, band) - 1) * band),
            "whole_bands": divided_up(down + 1, band) - 1,
            "steps": steps,
            "split_steps": split_steps,
            "split_stride": split_stride,
            "run": divisor(self.store.run // self.store.vector),
            "staging_pitch": pitch,
            "extra_strides": [*(along.extra_strides if along else [0] * len(product.extras)), 0],
            "spans": [span._asdict() for span in spans],
            "bounds": pool.bounds,
            "digits": pool.fields,
        }
        own = {"is_wide": pool.is_wide, "k_splits": k_splits, "conditions": pool.conditions}
        return {"shape": shape, **own}

    @property
    def _result_axis(self) -> Axis | None:
        return next((digit.axis for digit in self.columns.order.second_digits), None)

    def result_table_bytes(self, positions: int, is_wide: bool) -> int:
        return positions * (2 + len(self.product.extras)) * (8 if is_wide else 4)

    def operand_table_bytes(self, table_steps: int, is_wide: bool) -> int:
        """Returns the size of `OperandTables` (kernels/tiles.cuh)."""
        in_a, in_b = (2 + len(self.product.bounds_of(tensor)) for tensor in (A, B))
        entries = 2 * table_steps * self.k.size
        values = (self.rows.size + entries) * in_a + (self.columns.size + entries) * in_b
        return values * (8 if is_wide else 4)

    def schedule(self, family: str, tile: str, **own: Any) -> GpuSchedule:
        """Returns the schedule, given the members of it that differ between the two kernels."""
        store = self.store
        facts = {
            "tile": f"{self.name} in {tile}, on {self.instruction.name}",
            "rows": str(self.rows.order),
            "columns": str(self.columns.order),
            "K": str(self.k.order),
            "A": str(self.loads[A]),
            "B": str(self.loads[B]),
            "C": f"staged, and stored {store.vector} at a time in runs of {store.run} columns",
        }
        own["extra_spacings"] = self.product.extra_spacings(self._result_axis, store.vector)
        return GpuSchedule(family, self.product, self.device, facts=facts, **own)


def _side(tiling: TileSide, pool: DigitPool, padding: int) -> Fields:
    order = tiling.order
    fixed = len(order.low + order.high) if order.high else 0
    padding = padding if order.digits[1:] else 1  # Only further digits need the first padded.
    group = pool.group(order.digits, order.guards, fixed=fixed, padding=padding)
    whole = group["size"]
    if tiling.span < tiling.size or (any(order.guards) and len(order.digits) > 1):
        whole = 0
    elif order.guards[0]:
        whole = group["limits"][0]
    return {
        "group": group,
        "span": tiling.span,
        "whole": whole,
        "low": divisor(size_of(order.low) if order.high else 1),
        "high": divisor(size_of(order.high)),
    }
