"""Prices a product from its vectors' lengths alone, for a search that weighs very many of them."""

from collections.abc import Iterator, Sequence
from math import prod

from einsmith.integers import ceil_div
from einsmith.ir import Sizes
from einsmith.ir.dtypes import DType
from einsmith.planning.chains.model import Strided
from einsmith.targets.cpu.machine import LANE128_BYTES, Machine
from einsmith.targets.cpu.microkernels import MOST_SHORT_STEPS, best_tile

_AMPLE_SIDE = 24  # So many rows or vectors make only whole tiles.
_PACKING_FACTOR = 1.4  # No arithmetic hides packing's waits for memory.

Way = tuple[float, list[str]]


class RoughCpu:
    """It has the constants of the kernels' own model, without their blocks."""

    def __init__(self, machine: Machine, dtype: DType) -> None:
        self._machine, self._costs, self.cache_bytes = machine, machine.costs, machine.l2_bytes
        self._itemsize, self._parts = dtype.itemsize, 2 if dtype.kind == "c" else 1
        self._lanes = lanes = max(1, machine.isa.vector_bytes // dtype.itemsize)
        load, store = machine.costs.load, machine.costs.store
        lane128s = machine.isa.vector_bytes / LANE128_BYTES
        self._transposing = load.transposed_cycles + load.transposed_lane128_cycles * lane128s
        self._gathering = load.scattered_cycles + load.scattered_lane_cycles * lanes
        self._staging = store.staging_cycles + store.whole_cycles + self._transposing

    def peak_cycles(self, multiply_adds: int) -> float:
        return multiply_adds * self._parts / self._lanes / self._costs.core.multiply_adds_per_cycle

    def memory_cycles(self, size: float, run_bytes: float, footprint: float) -> float:
        level = self._machine.level_holding(int(footprint))
        return size * (1 + level.restart_bytes / run_bytes) / level.bytes_per_cycle

    def ways(
        self, factors: Sequence[Strided], output: Strided, is_free: bool, sizes: Sizes
    ) -> list[Way]:
        ways = list(self._streaming(factors, output, is_free, sizes))
        if len(factors) == 2:
            for a, b in factors, factors[::-1]:
                ways += self._gemm(a, b, output, is_free, sizes)
        return ways

    def _gemm(
        self, a: Strided, b: Strided, c: Strided, is_free: bool, sizes: Sizes
    ) -> Iterator[Way]:
        """Vectors lie along B's own run of columns, the result's, or all the columns."""
        costs, whole = self._costs.gemm, self._costs.load.whole_cycles
        columns = [x for x in b.strides if x in c.strides and x not in a.strides]
        m = prod([sizes[x] for x in a.strides if x in c.strides and x not in b.strides])
        n = prod([sizes[x] for x in columns])
        if m == 1 or n == 1:
            return
        k = prod([sizes[x] for x in a.strides | b.strides if x not in c.strides]) * self._parts
        batch = prod([sizes[x] for x in a.strides if x in b.strides and x in c.strides])
        in_b = self._run(b, columns, sizes)
        in_c = columns if is_free else self._run(c, columns, sizes)
        crossing = self._gathering if in_b else self._transposing
        reading_a = m * k * self._reading_cycles(a, b, c, sizes)
        for run in {tuple(x): x for x in (in_b, in_c, columns) if x}.values():
            length = prod([sizes[x] for x in run])
            vectors = ceil_div(length, self._lanes) * (n // length)
            load = whole if run == in_b[: len(run)] else crossing
            store = self._store(length) if run == in_c[: len(run)] else self._staging
            sides = min(m, _AMPLE_SIDE), min(vectors, _AMPLE_SIDE)
            _, step, tiles = best_tile(self._machine.isa.microkernel, self._costs.core, *sides)
            tiles *= costs.short_tile_share if k <= MOST_SHORT_STEPS else 1
            each = k * load * _PACKING_FACTOR + m * (k * step + store + costs.tile_cycles * tiles)
            starting = costs.block_cycles + costs.batch_entry_cycles
            yield batch * (vectors * each + reading_a + starting), columns

    def _reading_cycles(self, a: Strided, b: Strided, c: Strided, sizes: Sizes) -> float:
        """Returns what an element of A costs, if the steps of K do not go along its cache lines."""
        indices = [index for index in a.strides if sizes[index] > 1]
        if indices[0] not in c.strides:
            return 0
        span = sum([a.strides[x] * (sizes[x] - 1) for x in indices if x not in c.strides])
        if indices[0] in b.strides:
            return self._gathering / self._lanes
        return self._transposing / self._lanes * (span > self._machine.l1_bytes)

    def _streaming(
        self, factors: Sequence[Strided], output: Strided, is_free: bool, sizes: Sizes
    ) -> Iterator[Way]:
        """Vectors lie along the fastest index of the largest factor, or of the result."""
        costs, largest = self._costs.stream, max(factors, key=lambda x: x.bytes)
        points = prod([sizes[x] for x in factors[0].strides | factors[-1].strides | output.strides])
        outputs = prod([sizes[x] for x in output.strides])
        each = costs.real_vector_cycles if self._parts == 1 else costs.complex_vector_cycles
        for lead in (largest, output):
            order = [index for index in lead.strides if sizes[index] > 1]
            kept = [index for index in order if index in output.strides]
            along_k = order[:1] != kept[:1]
            run = self._run(lead, [x for x in order if (x in kept) != along_k], sizes)
            crossing = []
            for other in factors if is_free or along_k else (*factors, output):
                own = self._run(other, run, sizes)
                if run and own[:1] == run[:1]:
                    run = [x for x, y in zip(run, own, strict=False) if x == y]
                elif run and run[0] in other.strides:
                    crossing.append(prod([sizes[x] for x in other.strides]))
                elif run:
                    run = [x for x in run if x not in other.strides]
            length = prod([sizes[x] for x in run])
            per_element = ceil_div(length, self._lanes) / length
            cycles = points * (each * per_element + costs.run_cycles / length / 2)
            cycles += sum(crossing) * per_element * self._gathering
            finishing = costs.adding_lanes_cycles + costs.resuming_cycles
            yield (
                cycles + outputs * (finishing if along_k else per_element * self._store(length)),
                kept,
            )

    def _store(self, length: int) -> float:
        store = self._costs.store
        if length >= self._lanes:
            return store.whole_cycles
        return store.masked_cycles if self._machine.isa.masked_stores else store.unmasked_cycles

    def _run(self, tensor: Strided, among: list[str], sizes: Sizes) -> list[str]:
        """Returns the tensor's first indices, while they are among those and lie end to end."""
        run, step = list[str](), 0
        for index, stride in tensor.strides.items():
            if sizes[index] > 1:
                if index not in among or (run and stride != step):
                    break
                run.append(index)
                step = stride * sizes[index]
        return run
