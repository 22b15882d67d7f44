"""The CPU as the planner sees it. Costs are in cycles, summed over all threads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import inf, log2, prod
from typing import TYPE_CHECKING

from einsmith.ir import Access, Affine, Fused, Nest, Sizes, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, Layouts, byte_range
from einsmith.ir.sizes import Size, terms_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.pad_view import PadView, make_pad_view
from einsmith.planning.symmetry import SymmetricView
from einsmith.planning.target import LibraryReason, Target, Traits
from einsmith.planning.tuned import decide, has_recipe
from einsmith.planning.view import View, index_strides, make_view, origin_of
from einsmith.targets.cpu import pad
from einsmith.targets.cpu.choices import CpuFusedChoice, CpuProductChoice
from einsmith.targets.cpu.choose import best_cycles, choose
from einsmith.targets.cpu.geometry import Geometry, fetched_bytes
from einsmith.targets.cpu.machine import LANE128_BYTES, LINE_BYTES, Machine
from einsmith.targets.cpu.schedule import CpuSchedule, make_estimate
from einsmith.targets.cpu.small.choice import SmallChoice
from einsmith.targets.cpu.small.schedule import SmallSchedule, small_schedule
from einsmith.targets.cpu.source import can_read, can_write
from einsmith.targets.cpu.tasks import FEW_THREADS

if TYPE_CHECKING:
    from einsmith.planning.blocks import BlockProducts
    from einsmith.planning.chains.model import RoughModel
    from einsmith.planning.fused_view import FusedView
    from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule
    from einsmith.targets.cpu.nest.schedule import NestSchedule
    from einsmith.targets.cpu.sparse.schedule import SparseSchedule
    from einsmith.targets.cpu.symmetric.schedule import SymmetricSchedule
    from einsmith.targets.cpu.winograd.schedule import WinogradSchedule

_FAR_CACHES = 2  # A tensor of this many times L2 is worth prefetching.
SLAB_BYTES_PER_THREAD = 3 << 20  # This is beside the 12 MiB of scratch that a kernel may use.
_TILE_LAUNCH_CYCLES = 300  # Inside a parallel loop a launch is only a function call.
_TILE_STALL_FACTOR = 0.5  # Moves within a tile seldom miss the inner caches.

_cycles_of_view = lru_cache(512)(best_cycles)  # The pieces of a convolution are often alike.


@dataclass(frozen=True)
class CpuTarget(Target):
    machine: Machine
    threads: int
    memory_bytes: float = inf
    is_in_tile: bool = False  # One thread of a parallel loop runs its launches.
    constants: frozenset[str] = frozenset()
    # Make a target for each plan, since tuning changes which schedule a view gets.
    _schedules: dict[View, CpuSchedule | SmallSchedule] = field(
        default_factory=dict, compare=False, repr=False
    )

    @cached_property
    def traits(self) -> Traits:
        costs, is_in_tile = self.machine.costs.plan, self.is_in_tile
        return Traits(
            threads=self.threads,
            launch_cycles=_TILE_LAUNCH_CYCLES if is_in_tile else self.threads * costs.launch_cycles,
            joined_cycles=None if is_in_tile else costs.joined_launch_cycles,
            fresh_byte_cycles=0 if is_in_tile else costs.fresh_byte_cycles,
            memory_bytes=self.memory_bytes,
            slab_bytes=self.threads * SLAB_BYTES_PER_THREAD,
            cached_slab_bytes=self.threads * self.machine.l2_bytes // 2,
            rewrites_convolutions=True,
            has_semirings=True,
            generates_nests=True,
            library=LibraryReason.NO_KERNEL,
        )

    @cached_property
    def in_tile(self) -> "CpuTarget | None":
        if self.is_in_tile or not self.traits.has_fixed_sizes:
            return None
        costs = self.machine.costs
        costs = costs._replace(core=costs.core._replace(stall_factor=_TILE_STALL_FACTOR))
        machine = replace(self.machine, costs=costs)
        return replace(self, machine=machine, threads=1, is_in_tile=True, _schedules={})

    def with_constants(self, names: frozenset[str]) -> "CpuTarget":
        return replace(self, constants=names, _schedules={})

    def _marked(self, view: View, statement: Statement, layouts: Layouts) -> View:
        """A part of a constant is constant too, unless a loop moves it."""
        if not self.constants:
            return view
        a, b = (
            x.tensor in self.constants
            and not isinstance(origin_of(x, layouts[x.tensor].strides), Size)
            for x in (statement.factors[0], statement.factors[-1])
        )
        return replace(view, constants=(a, b))

    def rough_model(self, dtype: DType) -> "RoughModel":
        from einsmith.targets.cpu.rough import RoughCpu

        return RoughCpu(self.machine, dtype)

    def schedule(
        self, statement: Statement, view: View, layouts: Layouts, may_split: bool
    ) -> CpuSchedule | SmallSchedule | None:
        if not _has_kernel(statement):
            return None
        view = self._marked(view, statement, layouts)
        if not may_split:
            # One of a few threads does so small a step alone, but many would wait too long for it.
            threads = self.threads if self.threads > FEW_THREADS else 1
            return choose(view, self.machine, threads, may_split=False)
        if (schedule := self._schedules.get(view)) is None:
            # The small kernel plans itself at each launch, which a loop's tiles would repeat.
            small = None if self.is_in_tile or view.semiring else self.small(statement, view)
            choice = (
                SmallChoice(small, self.threads)
                if small
                else CpuProductChoice(view, self.machine, self.threads)
            )
            schedule = self._schedules[view] = decide(choice, statement)
        if self.is_in_tile and isinstance(schedule, CpuSchedule) and schedule.family == "gemm":
            return self._with_next_tile(schedule, statement, layouts)
        return schedule

    def _with_next_tile(
        self, schedule: CpuSchedule, statement: Statement, layouts: Layouts
    ) -> CpuSchedule:
        """A tile of a large tensor looks small to the chooser, and yet it has to be prefetched."""
        steps = []
        for access in (*statement.factors, statement.output):
            layout = layouts[access.tensor]
            moves = [y for x, y in terms_of(origin_of(access, layout.strides)).items() if x]
            is_far = layout.bytes > _FAR_CACHES * self.machine.l2_bytes
            steps.append(
                min((x for x in moves if is_far and abs(x) >= LINE_BYTES), key=abs, default=0)
            )
        a, b, c = (bool(x) or y for x, y in zip(steps, schedule.prefetches, strict=True))
        if not any(steps):
            return schedule
        return replace(schedule, prefetches=(a, b, c), next_tile=(steps[0], steps[1], steps[2]))

    def small(self, statement: Statement, view: View) -> SmallSchedule | None:
        """Windows and the pieces of a larger product are left to the kernels made for them."""
        small = small_schedule(view, self.machine, self.threads)
        subscripts = (y for x in (*statement.factors, statement.output) for y in x.subscripts)
        return small if small and all(x.index or x == Affine() for x in subscripts) else None

    def fuse(self, statement: Fused, view: "FusedView") -> "CpuFusedSchedule":
        return decide(CpuFusedChoice(view, self.machine, self.threads), statement)

    def symmetric(self, view: SymmetricView) -> "SymmetricSchedule | None":
        from einsmith.targets.cpu.symmetric.schedule import symmetric_schedule

        return symmetric_schedule(view, self.machine, self.threads)

    def blocks(self, view: "BlockProducts") -> "SparseSchedule | None":
        from einsmith.targets.cpu.sparse.schedule import sparse_schedule

        return sparse_schedule(view, self.machine, self.threads)

    def loop_nest(
        self, statement: Statement | Nest, sizes: Sizes, layouts: Layouts
    ) -> "NestSchedule | None":
        from einsmith.targets.cpu.nest.boxes import best_nest

        assert isinstance(statement, Nest)
        return best_nest(statement, sizes, layouts, self.machine, self.threads)

    def pad(self, view: PadView) -> pad.PadSchedule:
        return pad.schedule_for(self.machine.costs, view, self.threads)

    def kernel_cycles(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> float:
        if isinstance(statement, Nest):
            schedule = self.loop_nest(statement, sizes, layouts)
            return schedule.cycles * schedule.threads if schedule else inf
        if isinstance(statement, Fused):
            from einsmith.planning.fused_view import make_fused_view
            from einsmith.targets.cpu.fused.choose import fused_candidates

            fused = make_fused_view(statement, sizes, layouts)
            options = fused_candidates(fused, self.machine, self.threads)
            return options[0].estimate.cycles if options else inf
        if box := make_pad_view(statement, sizes, layouts):
            return pad.cycles_of(self.machine.costs, box)
        view = self._marked(make_view(statement, sizes, layouts), statement, layouts)
        return _cycles_of_view(view, self.machine, self.threads)

    def is_tuned(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> bool:
        if isinstance(statement, Fused):
            from einsmith.planning.fused_view import make_fused_view

            fused = make_fused_view(statement, sizes, layouts)
            return has_recipe(CpuFusedChoice(fused, self.machine, self.threads))
        view = make_view(statement, sizes, layouts)
        return has_recipe(CpuProductChoice(view, self.machine, self.threads))

    def wasted_cycles(self, statement: Statement, sizes: Sizes, layouts: Layouts) -> float:
        output, accesses = statement.output, (*statement.factors, statement.output)
        level = self.machine.level_holding(sum(layouts[x.tensor].bytes for x in accesses))
        skipped = sum(_skipped_bytes(x, sizes, layouts[x.tensor]) for x in accesses)
        adding = statement.accumulates and self._adding_cycles(
            output, sizes, layouts[output.tensor]
        )
        return adding + skipped / level.bytes_per_cycle

    def _adding_cycles(self, output: Access, sizes: Sizes, layout: Layout) -> float:
        """What is added to is read by vectors where it has runs, and else lane by lane."""
        itemsize = run = output.dtype.itemsize
        for step, index in sorted((y, x) for x, y in index_strides(output, layout.strides).items()):
            run *= sizes[index] if step == run else 1
        costs, has_runs = self.machine.costs.plan, 2 * run >= self.machine.isa.vector_bytes
        each = itemsize * costs.added_byte_cycles if has_runs else costs.added_lane_cycles
        return each * prod(sizes[index] for index in output.indices)

    def winograd(self, view: View, constants: tuple[bool, bool]) -> "WinogradSchedule | None":
        from einsmith.targets.cpu.winograd.choose import winograd_schedule

        return winograd_schedule(view, self.machine, self.threads, constants)

    def fft_cycles(self, length: int, lines: int, together: int, dtype: DType) -> float:
        """NumPy's build of pocketfft has 128-bit vectors, with a line in each lane."""
        costs, parts = self.machine.costs.fft, 1 + (dtype.kind == "c")
        lanes = LANE128_BYTES * parts // dtype.itemsize
        vectors, lone = divmod(together, lanes)
        each = (vectors * (1 + costs.lane_share * (lanes - 1)) + lone) / together
        points = parts * length * log2(length) * each + length * costs.twiddle_factor / together
        return costs.call_cycles + lines * points * costs.point_cycles

    def pass_cycles(self, buffer_bytes: float, product_bytes: float) -> float:
        costs, is_near = self.machine.costs.fft, buffer_bytes <= self.machine.l2_bytes
        each = costs.near_byte_cycles if is_near else costs.far_byte_cycles
        return buffer_bytes * each + product_bytes * costs.product_byte_cycles

    def least_cycles(
        self, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> Callable[[float], float]:
        """The arithmetic runs at the core's peak, beside one pass over the tensors."""
        g = Geometry(make_view(statement, sizes, layouts), self.machine)
        arithmetic = g.view.multiply_adds * g.parts / g.lanes / g.costs.core.multiply_adds_per_cycle
        memory, launch = g.least_memory_cycles(), self.traits.launch_cycles
        return lambda share: make_estimate(g.costs, share * arithmetic, 0, memory).cycles + launch


def _has_kernel(statement: Statement) -> bool:
    dtypes = [x.dtype for x in statement.reads]
    if statement.output.dtype.kind == "b":  # A sum of booleans is true where their count is not 0.
        return statement.epilogue == TOTAL and all(x.kind == "b" for x in dtypes)
    return can_write(statement.output.dtype) and all(map(can_read, dtypes))


def _skipped_bytes(access: Access, sizes: Sizes, layout: Layout) -> float:
    """Returns the bytes that share cache lines with what is read, and are fetched for nothing."""
    strides = index_strides(access, layout.strides)
    axes = [(step, sizes[index]) for index, step in strides.items()]
    used, fetched = fetched_bytes(axes, access.dtype.itemsize)
    low, high = byte_range(layout)
    return max(0, min(fetched, high - low) - used)
