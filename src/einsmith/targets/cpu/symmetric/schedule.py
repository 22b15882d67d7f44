"""Chooses the symmetric kernel's squares and tasks, and estimates their cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt, lcm, prod
from typing import Any, ClassVar

from einsmith.integers import ceil_div, round_up
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import dense_strides
from einsmith.planning.symmetry import SymmetricView
from einsmith.planning.view import A, Axis, C
from einsmith.targets.cpu.choose import choose
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import CpuEstimate, make_estimate
from einsmith.targets.cpu.small.schedule import TYPES, small_schedule
from einsmith.targets.cpu.source import KernelKey
from einsmith.targets.cpu.tasks import threads_for

_MOST_KC = 256
_B_L2_SHARE = 0.4
_MOST_SQUARE_BYTES = 3 << 20
_MOST_PARTS_BYTES = 8 << 20  # The parts of a split-K sum may take so much for each thread.
_MOST_SUM_BYTES = 256 << 20  # An epilogue reads the sum from a temporary of at most this size.
_TILE_VECTORS, _MOST_TILE_ROWS = 3, 8

# These are cycles for each vector: to pack it, to resume its sum, and to write it to C.
_PACKING_CYCLES, _RESUMING_CYCLES, _WRITING_CYCLES = 3.5, 3.0, 3.0
_SCATTERED_LANE_CYCLES = 1.5
_SPILLED_BYTE_CYCLES = 0.1  # This is for writing out a square that has outgrown L2.
_SQUARE_CYCLES, _ROW_CYCLES = 600, 40


@dataclass(frozen=True, slots=True)
class SymmetricSchedule:
    view: SymmetricView
    machine: Machine
    square: int  # C is cut into squares with this side.
    kc: int
    k_splits: int
    threads: int
    estimate: CpuEstimate
    cycles: float  # This is the predicted time from start to finish.
    part_bytes: int = 0

    family: ClassVar[str] = "symmetric"
    swapped: ClassVar[bool] = False

    @property
    def key(self) -> KernelKey:
        return KernelKey(self.family, (self.view.dtype,) * 3, self.machine.isa)

    @property
    def squares(self) -> int:
        """Returns how many lie along a side of C."""
        return ceil_div(self.view.counts[1], self.square)

    @property
    def tasks(self) -> int:
        return self.view.counts[0] * self.k_splits * ceil_div(self.squares**2, 2)

    def into_partial_results(self, dtype: DType) -> "SymmetricSchedule":
        """Sends each part of the sum to a dense array whose axes nest as the result's do."""
        view = self.view
        extents = {y: x.extent for x in view.batch + view.side for y in x.strides[1:]}
        shape, old = tuple(extents.values()), list(extents)
        nesting = sorted(range(len(old)), key=lambda at: abs(old[at]))
        new = dict(zip(old, dense_strides(shape, dtype.itemsize, nesting), strict=True))

        def moved(axis: Axis) -> Axis:
            in_a, as_row, as_column = axis.strides
            return axis._replace(strides=(in_a, new[as_row], new[as_column]))

        view = view._replace(batch=tuple(map(moved, view.batch)), side=tuple(map(moved, view.side)))
        return replace(self, view=view, part_bytes=prod(shape) * dtype.itemsize)

    def fields(self) -> dict[str, Any]:
        """Returns the members of `symmetric_plan` in symmetric.c."""
        view, isa = self.view, self.machine.isa
        vector_bytes = self.kc * isa.vector_bytes
        tiles = int(self.machine.l2_bytes * _B_L2_SHARE) // (vector_bytes * _TILE_VECTORS)
        return {
            "square": self.square,
            "kc": self.kc,
            "chunk_vectors": max(1, tiles) * _TILE_VECTORS,
            "k_splits": self.k_splits,
            "part_bytes": self.part_bytes,
            "conjugates": view.conjugates,
            "counts": tuple(view.counts),
            "ranks": tuple(map(len, (view.batch, view.side, view.k))),
            "axes": [(x.extent, *x.strides) for x in view.batch + view.side + view.k],
        }


def symmetric_schedule(
    view: SymmetricView, machine: Machine, threads: int
) -> SymmetricSchedule | None:
    """Returns None unless it is predicted to beat the direct product."""
    direct = view.direct
    if view.dtype not in TYPES or not view.side or not view.k:
        return None
    if (
        view.has_epilogue
        and direct.multiply_adds // view.counts[2] * view.dtype.itemsize > _MOST_SUM_BYTES
    ):
        return None
    if small_schedule(direct, machine, threads):  # An eager call would never ask the planner.
        return None
    best, parts = _best(view, machine, threads), 2 if view.dtype.kind == "c" else 1
    vectors = direct.multiply_adds * parts * view.dtype.itemsize / machine.isa.vector_bytes
    at_peak = vectors / machine.costs.core.multiply_adds_per_cycle / threads
    wins = best.cycles < at_peak or best.cycles < choose(direct, machine, threads).cycles
    return best if wins else None


def _best(view: SymmetricView, machine: Machine, threads: int) -> SymmetricSchedule:
    size, (batch, n, k) = view.dtype.itemsize, view.counts
    adjacent = [x for x in view.side if x.strides[A] == size]
    if adjacent and k > n // 8:  # Reading A then counts for more than writing C.
        view = view._replace(side=tuple(sorted(view.side, key=lambda x: abs(x.strides[A]))))
    room = min(k // _MOST_KC, threads * _MOST_PARTS_BYTES // (batch * n * n * size))
    splits = {max(1, min(room, x)) for x in (1, ceil_div(threads, 8), threads, 4 * threads)}
    sides = _sides_of_squares(view, machine, threads)
    options = [_estimated(view, machine, threads, x, y) for x in sides for y in sorted(splits)]
    return min(options, key=lambda schedule: schedule.cycles)


def _tile_of(machine: Machine, dtype: DType) -> tuple[int, int]:
    """Returns the microkernel's rows, and the lanes of a vector."""
    real_rows = min(_MOST_TILE_ROWS, machine.isa.accumulators // _TILE_VECTORS)
    return real_rows // (2 if dtype.kind == "c" else 1), machine.isa.vector_bytes // dtype.itemsize


def _sides_of_squares(view: SymmetricView, machine: Machine, threads: int) -> Iterator[int]:
    """Yields smaller and smaller sides, down to one that fits in L2 and leaves many tasks."""
    n, size = view.counts[1], view.dtype.itemsize
    unit, squares = (
        lcm(*_tile_of(machine, view.dtype)),
        ceil_div(n, isqrt(_MOST_SQUARE_BYTES // size)),
    )
    while True:
        yield (side := round_up(ceil_div(n, squares), unit))
        if side <= 2 * unit or (4 * side**2 * size < machine.l2_bytes and squares**2 > 8 * threads):
            return
        squares = round_up(squares + 1 + squares // 4, 2)


def _moving_cycles(axes: tuple[Axis, ...], tensor: int, size: int, lanes: int) -> float:
    """Returns the further cycles for a vector whose lanes lie apart."""
    is_adjacent = axes[0].strides[tensor] == size
    return _SCATTERED_LANE_CYCLES * lanes * (min(1, lanes / axes[0].extent) if is_adjacent else 1)


def _estimated(
    view: SymmetricView, machine: Machine, threads: int, side: int, k_splits: int
) -> SymmetricSchedule:
    costs, size, (batch, n, k) = machine.costs, view.dtype.itemsize, view.counts
    (mr, lanes), parts = _tile_of(machine, view.dtype), 2 if view.dtype.kind == "c" else 1
    squares, k_blocks = ceil_div(n, side), ceil_div(k, _MOST_KC * k_splits)
    vectors = batch * round_up(n, mr) * (n + mr + 3 * lanes) / lanes / 2
    arithmetic = vectors * k * parts / costs.core.multiply_adds_per_cycle
    gathering = min(_moving_cycles(x, A, size, lanes) for x in (view.side, view.k))
    packing = batch * squares * n * k / lanes * (_PACKING_CYCLES + gathering)
    writing = _WRITING_CYCLES + _moving_cycles(view.side, C, size, lanes)
    writing += _SPILLED_BYTE_CYCLES * lanes * size * (2 * side**2 * size > machine.l2_bytes)
    rearranging = packing + vectors * k_splits * (k_blocks * _RESUMING_CYCLES + 2 * writing)
    rearranging += batch * k_splits * squares * (squares * _SQUARE_CYCLES + n * _ROW_CYCLES)
    traffic = batch * n * size * (k * squares + n * k_splits)
    memory = traffic / machine.level_holding(batch * n * (n + k) * size).bytes_per_cycle
    estimate = make_estimate(costs, arithmetic, rearranging, memory, traffic)

    tasks = batch * k_splits * ceil_div(squares**2, 2)
    threads = min(tasks, threads_for(costs, estimate.cycles, threads))
    longest = min(2, squares) * min(side, n) ** 2 / (batch * k_splits * n * n)
    rounds = ceil_div(tasks, threads) + costs.threads.late_share * (threads > 1)
    cycles = estimate.cycles * min(rounds * longest, 1 / threads + longest)
    if k_splits > 1 or view.has_epilogue:
        parts_bytes = k_splits * batch * n * n * size
        each = costs.threads.split_k_byte_cycles + costs.plan.fresh_byte_cycles
        cycles += costs.threads.split_k_cycles + parts_bytes * each / threads
    kc = ceil_div(k, k_blocks * k_splits)
    return SymmetricSchedule(view, machine, side, kc, k_splits, threads, estimate, cycles)
