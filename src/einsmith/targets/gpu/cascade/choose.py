"""Tiles for the cascade kernel (cascade.cu): enumerating, pruning and pricing them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Sizes, Statement
from einsmith.ir.dtypes import BFLOAT16, FLOAT32
from einsmith.ir.layouts import Layouts
from einsmith.planning.cascades.loop import unmasked_share
from einsmith.planning.cascades.regions import accesses_of, space_of
from einsmith.planning.view import index_strides
from einsmith.targets.epilogues import operations_in
from einsmith.targets.gpu.cascade.program import RowProgram, source_of
from einsmith.targets.gpu.cost import (
    BLOCK_START_CYCLES,
    MEMORY_LATENCY_CYCLES,
    SCHEDULERS,
    STORE_COST,
    BlockWork,
    LaunchEstimate,
    estimate_launch,
    overlap,
)
from einsmith.targets.gpu.devices import (
    LINE_BYTES,
    MAX_BLOCKS,
    MAX_THREAD_REGISTERS,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    Device,
)

WARP_ROWS = 16
VOTE_BYTES = 32  # Shared memory starts with a word for each warp.

_WARPS, _COLUMNS = (1, 2, 4, 8), (16, 32, 64)
_OTHER_REGISTERS = 72
_BARRIER_CYCLES = 60
_CONVERSIONS = 16  # to or from float64, in a cycle
_MOST_MULTIPLY_ADDS = (
    4096  # More of them, unrolled for one product, would not fit the code's cache.
)
_INSTRUCTIONS = dict.fromkeys(("+", "-", "*", "where"), 1) | {"max": 3, "min": 3, "<=": 2}
_OTHER_INSTRUCTIONS = 8


class CascadeProblem(NamedTuple):
    program: RowProgram
    sizes: Sizes
    layouts: Layouts
    alignments: Mapping[str, int]  # Other tensors start on a whole vector.
    device: Device
    allows_tf32: bool
    may_halve: bool


class StagedOperand(NamedTuple):
    """A product's second operand in shared memory, as `stage_operand` (rows.cuh) puts it there."""

    access: Access
    k: str
    n: str
    method: str  # a member of `Method`
    k_major: bool
    lines: int
    length: int
    pitch: int
    vector: int
    is_async: bool
    buffers: int

    @property
    def tile_bytes(self) -> int:
        return self.lines * self.pitch * self.access.dtype.itemsize


@dataclass(frozen=True)
class CascadeTiling:
    problem: CascadeProblem
    warps: int
    columns: int
    widens: bool  # Single precision goes through the double-precision tensor cores.

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def rows(self) -> int:
        return self.warps * WARP_ROWS

    @property
    def blocks(self) -> int:
        first, *others = (self.problem.sizes[index] for index in self.problem.program.rows)
        return ceil_div(first, self.rows) * prod(others)

    @property
    def idea(self) -> str:
        return f"cascade {self.rows} x {self.columns}" + ", in float64" * self.widens

    def width(self, index: str) -> int:
        is_column = index == self.problem.program.column
        return self.columns if is_column else round_up(self.problem.sizes[index], 16)

    @cached_property
    def operands(self) -> list[StagedOperand]:
        products = (x for x in self.problem.program.statements if x.terms)
        return list(dict.fromkeys(map(self.operand_of, products)))

    def operand_of(self, product: Statement) -> StagedOperand:
        program, sizes, layouts, alignments, device, *_ = self.problem
        (tile, access), method = product.factors, self._method(product)
        k, n = (program.width_of(x) or "" for x in (tile, product.output))
        size = access.dtype.itemsize
        strides = index_strides(access, layouts[access.tensor].strides)
        along, across = sorted((k, n), key=lambda x: (sizes[x] == 1, abs(strides[x])))
        others = [stride for index, stride in strides.items() if index != along]
        aligned = gcd(VECTOR_BYTES, alignments.get(access.tensor, 0), *others)
        vector = aligned // size if strides[along] == size else 1
        is_async = device.copies_async and vector * size >= 4
        # An odd number of these units keeps the lines that a warp reads together in other banks.
        is_wide_mma = size > 2 and method != "MULTIPLY_ADDS"
        unit = 8 if along == k and is_wide_mma else VECTOR_BYTES // size
        lines, length = self.width(across), self.width(along)
        buffers = 2 if program.column in (k, n) and sizes[program.column] > self.columns else 1
        layout = along == k, lines, length, (length // unit | 1) * unit
        return StagedOperand(
            access, k, n, method, *layout, vector if is_async else 1, is_async, buffers
        )

    def _method(self, product: Statement) -> str:
        problem, (tile, operand) = self.problem, product.factors
        rates, sums = problem.device.rates, problem.program.sum_type
        if operand.dtype.kind in "biu" or (sums != FLOAT32 and operand.dtype != sums):
            return "MULTIPLY_ADDS"
        if sums != FLOAT32:
            return "FLOAT64" if rates.mma64 >= rates.fma64 else "MULTIPLY_ADDS"
        if operand.dtype == FLOAT32:
            plainly = "FLOAT64" if self.widens else "MULTIPLY_ADDS"
            return "TF32" if problem.allows_tf32 and rates.tf32 else plainly
        source = source_of(tile, problem.program)
        if rates.mma16 and source and source.dtype == operand.dtype:
            return "EXACT_16_BIT"
        if rates.mma16 and (problem.may_halve or problem.allows_tf32):
            return "BFLOAT16_HALVES" if operand.dtype == BFLOAT16 else "TF32_HALVES"
        return "MULTIPLY_ADDS"

    @property
    def shared_bytes(self) -> int:
        return VOTE_BYTES + sum(x.buffers * x.tile_bytes for x in self.operands)

    @cached_property
    def registers(self) -> int:
        """Estimates a thread's registers, from the tiles that a pass or a statement needs."""
        program = self.problem.program
        packed = {
            x.factors[0]
            for x in program.statements
            if x.terms and self._method(x) == "EXACT_16_BIT"
        }

        def words(accesses: set[Access]) -> int:
            own = accesses & {x.output for x in program.statements}
            widths = {x: self.width(y) for x in own if (y := program.width_of(x))}
            return sum(width // (4 if x in packed else 2) for x, width in widths.items())

        passes = [x for x in (program.quick, program.exact) if x]
        in_passes = [
            self.columns
            + words({x for y in body for x in accesses_of(y) if program.column not in x.indices})
            for each in passes
            for body in each.bodies
        ]
        once = [words({x.output, *x.factors}) for y in passes for z in y.between for x in z]
        # A widened product has both its tiles in two forms, as the compiler converts ahead.
        widened = max(self.width(x.k) + self.width(x.n) for x in self.operands) // 2 * self.widens
        return max(in_passes + once) * program.sum_type.itemsize // 4 + widened + _OTHER_REGISTERS

    @property
    def blocks_by_registers(self) -> int:
        warps = self.problem.device.registers // SCHEDULERS // (round_up(self.registers, 8) * WARP)
        return min(warps * SCHEDULERS // self.warps, 16)

    @property
    def fits(self) -> bool:
        plain = (x.lines * x.length for x in self.operands if x.method == "MULTIPLY_ADDS")
        return (
            self.registers <= MAX_THREAD_REGISTERS
            and self.shared_bytes <= self.problem.device.block_shared_bytes
            and self.blocks <= MAX_BLOCKS
            and max(plain, default=0) // 8 <= _MOST_MULTIPLY_ADDS
        )

    @cached_property
    def estimate(self) -> LaunchEstimate:
        program, sizes, layouts, _, device, *_ = self.problem
        passes, blocks = program.quick or program.exact, dict.fromkeys(program.rows, 1)
        blocks |= {program.rows[0]: self.rows, program.column: self.columns}
        steps: float = ceil_div(sizes[program.column], self.columns)
        steps *= unmasked_share(program.mask.bounds, blocks, sizes)
        share = min(self.warps / SCHEDULERS * 0.8, 0.92)
        work = self._work([x for each in passes.between for x in each]).plus(self._stores())
        work = work.plus(BlockWork(instructions=200 * self.warps))
        alone = BLOCK_START_CYCLES + 2 * MEMORY_LATENCY_CYCLES + work.cycles(device) / share
        for step in map(self._work, passes.bodies):
            work = work.plus(step, steps)
            alone += steps * max(
                step.cycles(device) / share + _BARRIER_CYCLES, MEMORY_LATENCY_CYCLES
            )
        by_memory = device.shared_bytes // (self.shared_bytes + device.reserved_shared_bytes)
        resident = min(self.blocks_by_registers, by_memory, device.resident_threads // self.threads)
        names = {x.tensor for y in program.region.statements for x in accesses_of(y)}
        traffic = sum(layouts[name].bytes for name in names - program.region.own)
        return estimate_launch(device, self.blocks, resident, work, alone, traffic, traffic)

    def _work(self, statements: Sequence[Statement]) -> BlockWork:
        program, work = self.problem.program, BlockWork()
        written = {x.output.tensor for x in program.statements}
        for statement in statements:
            if statement.terms:
                work = work.plus(self._product_work(self.operand_of(statement)))
                continue
            widths = space_of(statement).difference(program.rows)
            requests = self.warps * (self.width(widths.pop()) // 2 if widths else 2)
            operations = operations_in([statement.epilogue])
            operations += ["+" if statement.reduction == "sum" else statement.reduction] * bool(
                statement.reduced
            )
            each = sum(_INSTRUCTIONS.get(x, _OTHER_INSTRUCTIONS) for x in operations)
            slowdown = 1 if program.sum_type == FLOAT32 else WARP / self.problem.device.rates.fma64
            work = work.plus(
                BlockWork(each * slowdown * (program.sum_type != FLOAT32), 0, each), requests
            )
            work = work.plus(BlockWork(0, 4, 20), self.warps * bool(statement.reduced))
            for read in (x for x in statement.reads if x.tensor not in written):
                lines = self._sectors(read) if program.rows[0] in read.indices else 1
                work = work.plus(BlockWork(0, lines, 6, WARP * read.dtype.itemsize), requests)
        return work

    def _sectors(self, access: Access) -> float:
        """Returns how many sectors a warp's access to 8 rows and 4 columns touches."""
        program, size = self.problem.program, access.dtype.itemsize
        strides = index_strides(access, self.problem.layouts[access.tensor].strides)
        if strides.get(program.width_of(access) or "") == size:
            return 8 * ceil_div(8 * size, SECTOR_BYTES)
        return 4 * ceil_div(8 * size, SECTOR_BYTES) if strides[program.rows[0]] == size else WARP

    def _stores(self) -> BlockWork:
        program, work = self.problem.program, BlockWork()
        for access in program.stored:
            width, sectors = program.width_of(access), self._sectors(access)
            requests = self.warps * (self.width(width) // 2 if width else 2)
            work = work.plus(
                BlockWork(0, sectors, 6, sectors * SECTOR_BYTES * STORE_COST), requests
            )
        return work

    def _product_work(self, operand: StagedOperand) -> BlockWork:
        device, size = self.problem.device, operand.access.dtype.itemsize
        rates, elements = device.rates, operand.lines * operand.length
        is_single = self.problem.program.sum_type == FLOAT32
        # Each has a rate, and instructions for each 8 x 8 of the operand and each value of K.
        rate, per_block, per_k = {
            "MULTIPLY_ADDS": (rates.fma32 if is_single else rates.fma64, 40, 2),
            "FLOAT64": (rates.mma64, 3, 0),
            "TF32": (rates.tf32, 5, 0.5),
            "EXACT_16_BIT": (rates.mma16, 0.75, 0),
            "BFLOAT16_HALVES": (rates.mma16 / 2, 1.25, 3),
            "TF32_HALVES": (rates.tf32 / 2, 4.25, 3),
        }[operand.method]
        # Plain multiply-adds read each element in a quarter of the lanes, and so in more passes.
        passes = elements * (0.25 if operand.method == "MULTIPLY_ADDS" else size / LINE_BYTES)
        instructions = elements / 64 * per_block + self.width(operand.k) * per_k
        arithmetic = WARP_ROWS * elements / rate
        if self.widens and operand.method == "FLOAT64":
            converted = elements + WARP_ROWS * (self.width(operand.k) + 2 * self.width(operand.n))
            arithmetic = overlap(arithmetic, converted / _CONVERSIONS)
            instructions += converted / WARP
        work = BlockWork(arithmetic, passes, instructions)
        copies = elements / operand.vector / WARP
        copying = BlockWork(
            0, copies + 2 * elements * size / LINE_BYTES, 14 * copies, elements * size
        )
        return copying.plus(work, self.warps)


def cascade_candidates(problem: CascadeProblem) -> list[CascadeTiling]:
    """Returns the tilings that fit, best first."""
    return sorted((x for x in _tilings(problem) if x.fits), key=lambda x: x.estimate.seconds)


def _tilings(problem: CascadeProblem) -> Iterator[CascadeTiling]:
    rows, columns = (problem.sizes[x] for x in (problem.program.rows[0], problem.program.column))
    rates = problem.device.rates
    for warps in (x for x in _WARPS if x == 1 or x * WARP_ROWS < 2 * rows):
        for width in sorted({min(x, round_up(columns, 16)) for x in _COLUMNS}):
            yield CascadeTiling(problem, warps, width, widens=False)
            if problem.program.sum_type == FLOAT32 and rates.mma64 >= rates.fma32:
                yield CascadeTiling(problem, warps, width, widens=True)
