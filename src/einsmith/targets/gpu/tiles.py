"""What the two tiled kernels have in common: the grid of tiles, its traffic, and its `Shape`."""

from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, Axis, B, C
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import Splitter, size_of
from einsmith.targets.gpu.instructions import Instruction
from einsmith.targets.gpu.loads import Load, Tiling
from einsmith.targets.gpu.product import Product, count
from einsmith.targets.gpu.schedule import DigitPool, Fields, Named, divisor
from einsmith.targets.gpu.stores import Staging, Store, staged_type

MAX_PARTS = 1024
_LEAST_PART_DEPTH = 128


class Traffic(NamedTuple):
    bytes: float
    penalised_bytes: float


@dataclass(frozen=True, slots=True)
class Grid:
    product: Product
    device: Device
    instruction: Instruction
    rows: Tiling
    columns: Tiling
    depth: Tiling
    loads: tuple[Load, Load]
    store: Store
    staging: Staging

    @property
    def tiles(self) -> int:
        return count(self.product.batch) * self.rows.tiles * self.columns.tiles

    @property
    def name(self) -> str:
        return f"{self.rows.size} x {self.columns.size} x {self.depth.size}"

    def part_steps(self, resident: int, splits: bool) -> set[int]:
        """The steps that a task might take: all, or so few that the tasks fill a wave."""
        steps = self.depth.tiles
        if not splits:
            return {steps}
        fewest = max(ceil_div(_LEAST_PART_DEPTH, self.depth.size), ceil_div(steps, MAX_PARTS))
        counts = [
            self.device.multiprocessors * x // self.tiles for x in {1, resident, 2 * resident}
        ]
        return {max(fewest, ceil_div(steps, x)) for x in counts if x > 1 and fewest < steps}

    def band(self, resident: int) -> int:
        """So many row tiles make the blocks of one wave cover a square."""
        wave = self.device.multiprocessors * resident
        return max(1, min(self.rows.tiles, isqrt(wave * self.columns.size // self.rows.size)))

    def traffic(self, resident: int, parts: int) -> Traffic:
        """An operand is read again wherever L2 cannot keep it until its next use."""
        sizes, band, kept = self.product.bytes, self.band(resident), self.device.l2_bytes / 3
        batches, across = count(self.product.batch), self.device.multiprocessors * resident / band
        passes = [1.0, 1.0, parts]
        if sizes[A] * band / (batches * self.rows.tiles) > kept:
            passes[A] = max(1, self.columns.tiles / across)
        if sizes[B] / batches > kept:
            passes[B] = self.rows.tiles / band
        moved = [size * times for size, times in zip(sizes, passes, strict=True)]
        penalties = [*(load.memory_penalty for load in self.loads), self.store.memory_penalty]
        return Traffic(sum(moved), sum(x * y for x, y in zip(moved, penalties, strict=True)))

    def constants(self, stages: int, half_ring: int, copying_threads: int) -> Fields:
        a, b = (x.constants(self.product, self.instruction, copying_threads) for x in self.loads)
        return {
            "Element": self.instruction.element,
            "Accumulator": self.instruction.accumulator,
            "Staged": staged_type(self.product),
            "INSTRUCTION": Named("Instruction", self.instruction.kind),
            "TILE_ROWS": self.rows.size,
            "TILE_COLUMNS": self.columns.size,
            "TILE_DEPTH": self.depth.size,
            "SLICE_DEPTH": self.instruction.depth,
            "LANES_DOWN": self.instruction.lanes.down,
            "LANES_ACROSS": self.instruction.lanes.across,
            "STAGES": stages,
            "HALF_RING": half_ring,
            "OperandA": a,
            "OperandB": b,
            "EXCHANGES_COLUMNS": bool(self.columns.order.high),
            "STAGED_TOGETHER": self.staging.together,
            "STAGED_APART": self.staging.apart,
            "RESULT_VECTOR": self.store.vector,
            "HAS_PARTIAL_RESULTS": self.store.has_partial_vectors,
        }

    def shape(self, resident: int, part_steps: int, staging_pitch: int) -> tuple[Fields, bool]:
        """Also whether it needs 64-bit offsets."""
        product, pool = self.product, DigitPool(self.product)
        parts, band = ceil_div(self.depth.tiles, part_steps), self.band(resident)
        batches, part_stride = count(product.batch), product.span(C) * (parts > 1)
        # If a tensor's neighbouring elements are in other batches, those must run at the same time.
        inside = batches if any(axis in product.batch for axis in product.unit_axes) else 1
        along = self._result_axis
        pool.reaches([0, 0, parts * part_stride])
        shape = {
            "batch": pool.group(Splitter(product.batch).rest(product)),
            "rows": _side(self.rows, pool),
            "columns": _side(self.columns, pool),
            "depth": _side(self.depth, pool),
            "tasks": self.tiles * parts,
            "batches_inside": divisor(inside),
            "tiles": divisor(self.tiles // batches),
            "batches_outside": divisor(batches // inside),
            "band_tiles": divisor(band * self.columns.tiles),
            "band": divisor(band),
            "last_band": divisor(self.rows.tiles % band or band),
            "whole_bands": self.rows.tiles // band,
            "steps": self.depth.tiles,
            "part_steps": part_steps,
            "part_stride": part_stride,
            "run": divisor(self.store.run // self.store.vector),
            "staging_pitch": staging_pitch,
            "extra_strides": [*(along.extra_strides if along else [0] * len(product.extras)), 0],
            "spans": [product.reach(tensor)._asdict() for tensor in (A, B)],
            "bounds": pool.bounds,
            "digits": pool.fields,
        }
        return shape, pool.is_wide

    @property
    def _result_axis(self) -> Axis | None:
        return next((digit.axis for digit in self.columns.order.second_digits), None)

    @property
    def extra_spacings(self) -> tuple[str, ...]:
        return self.product.extra_spacings(self._result_axis, self.store.vector)

    def table_bytes(self, half_ring: int, result_positions: int, is_wide: bool) -> int:
        """Of `OperandTables` in kernels/tiles.cuh, and of so many places in the result."""
        in_a, in_b = (2 + len(self.product.bounds_of(tensor)) for tensor in (A, B))
        ring = 2 * half_ring * self.depth.size
        values = (self.rows.size + ring) * in_a + (self.columns.size + ring) * in_b
        return (values + result_positions * (2 + len(self.product.extras))) * (8 if is_wide else 4)

    def facts(self) -> dict[str, str]:
        store = self.store
        return {
            "rows": str(self.rows.order),
            "columns": str(self.columns.order),
            "depth": str(self.depth.order),
            "A": str(self.loads[A]),
            "B": str(self.loads[B]),
            "C": f"staged, and stored {store.vector} at a time in runs of {store.run} columns",
        }


def _side(tiling: Tiling, pool: DigitPool) -> Fields:
    order = tiling.order
    whole = order.size
    if tiling.span < tiling.size or (any(order.guards) and len(order.digits) > 1):
        whole = 0
    elif guard := order.guards[0]:
        whole = guard.extent
    return {
        "group": pool.group(order.digits, order.guards),
        "span": tiling.span,
        "whole": whole,
        "low": divisor(size_of(order.low) if order.high else 1),
        "high": divisor(size_of(order.high)),
    }
