"""Lists the streaming kernel's candidate schedules, and estimates their cost."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import lcm
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.planning.view import A, B, C
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.digits import BlockBudget, cut
from einsmith.targets.cpu.geometry import NEGLIGIBLE, TENSORS, Geometry, Ids, product_of
from einsmith.targets.cpu.lanes import (
    VectorLayout,
    load_cycles,
    store_cycles,
    vector_layouts,
    with_stalls,
)
from einsmith.targets.cpu.machine import FRESH_BYTES
from einsmith.targets.cpu.schedule import CpuEstimate, CpuSchedule, OperandAccess, make_estimate

_LEAST_CROSSING_CYCLES = 2  # A lower bound takes this to move a vector across its tensor's order.
_UNPACKED_GROWTH = 8  # A block may be this many times L1's size if nothing large is packed.
_SHARED_WORK = 8  # Bytes multiplied, over the cycles that repay a thread, from which it is shared.
_LEAST_POSITIONS = 512
_LEAST_VECTORS, _MOST_LANES = 4, 8192
_LEAST_STEPS, _LEAST_STEPS_ALONG_K, _LEAST_CROSSING_STEPS, _MOST_STEPS = 8, 4, 32, 1024
_STEP_UNIT = 4
_STEPS_OF_WINDOWS = 64
_MOST_STREAMS, _STREAM_BYTES = 16, 256  # Only a longer run than this counts as a stream.
_SHORT_RUN_VECTORS, _FEW_USES = 8, 2
_CONTINUED_RUNS = 4  # A run that goes on in the next block is steady if so many make a steady one.
_NOT_PREFETCHED = 8  # A tensor that is this many times smaller than the largest is not prefetched.


def stream_candidates(g: Geometry) -> Iterator[tuple[float, Callable[[int], "StreamCandidate"]]]:
    """Yields a lower bound on each candidate's cycles, and a function that builds it.

    Vectors may lie along the fastest axes of the result, or of any large operand.
    """
    large = [tensor for tensor in TENSORS if g.bytes[tensor] * NEGLIGIBLE > max(g.bytes)]
    smallest_first = sorted({*large, C}, key=g.bytes.__getitem__)
    by_axis = {g.fastest[tensor]: tensor for tensor in smallest_first if g.fastest[tensor] >= 0}
    arithmetic = g.view.multiply_adds / g.lanes * g.parts  # Each vector also takes a load.
    memory = g.least_memory_cycles()
    if g.view.semiring:  # Only sums of numbers are gathered from a vector's lanes.
        leads = {tensor for axis, tensor in by_axis.items() if axis not in g.k_axes}
        for lead in leads or [g.heaviest]:
            yield memory, partial(_better_blocked, g, lead, large, False)
        return
    for axis, lead in by_axis.items() or [(-1, A)]:
        crossing = sum(g.bytes[t] // g.itemsize[t] for t in large if g.fastest[t] != axis)
        moving = with_stalls(g, crossing * _LEAST_CROSSING_CYCLES / g.lanes, arithmetic)
        at_best = make_estimate(g.costs, arithmetic, moving, memory)
        yield (
            at_best.cycles,
            partial(_better_blocked, g, lead, large, axis in g.k_axes or axis < 0),
        )
    # A very short fastest axis fills no vector, so the next one may serve better.
    for first, second in pairwise(g.fastest_first[g.heaviest][:2]):
        is_short = g.extents[first] <= g.per_lane128 and g.extents[second] >= 2 * g.lanes
        if is_short and (first in g.k_axes) != (second in g.k_axes) and second not in by_axis:
            at_best = make_estimate(
                g.costs, arithmetic, _LEAST_CROSSING_CYCLES * arithmetic, memory
            )
            yield (
                at_best.cycles,
                partial(_better_blocked, g, g.heaviest, large, second in g.k_axes),
            )


def _better_blocked(
    g: Geometry, lead: int, large: list[int], along_k: bool, threads: int
) -> "StreamCandidate":
    """Blocks follow long runs, unless that reads an operand over and over."""
    plain = StreamCandidate(g, lead, large, threads, along_k)
    wasted, tensor = max(zip(plain.reread_bytes, (A, B), strict=True))
    if wasted < sum(g.bytes) / 2:
        return plain
    lacking = [at for at in g.fastest_first[C] if not g.strides[tensor][at]]
    return min(
        plain,
        StreamCandidate(g, lead, large, threads, along_k, lacking),
        key=lambda x: x.estimate.cycles,
    )


def _can_widen(g: Geometry, tensor: int, run: int) -> bool:
    """Only whole vectors widen quickly, and what is used often is better widened just once."""
    if g.native[tensor] or tensor == C or not g.view.has_b or g.view.semiring:
        return False
    is_small_integer = g.view.dtypes[tensor].kind in "biu" and g.itemsize[tensor] < 4
    is_quick = g.half[tensor] or (is_small_integer and g.scalar_bytes == 4)
    uses = g.view.multiply_adds * g.itemsize[tensor] / g.bytes[tensor]
    return is_quick and uses <= _FEW_USES and run >= _SHORT_RUN_VECTORS * g.lanes


class _StreamOption(NamedTuple):
    """One way to lay the vectors, with its cycles."""

    cycles: float
    arithmetic: float
    rearranging: float
    access: tuple[OperandAccess, OperandAccess]  # This is for the view's A and B.
    lanes: VectorLayout
    packs_one_period: tuple[bool, bool]


class StreamCandidate:
    def __init__(
        self,
        g: Geometry,
        lead: int,
        large: list[int],
        threads: int,
        along_k: bool,
        reused: Sequence[int] = (),
    ) -> None:
        self._g = g
        outputs = g.batch_axes + g.m_axes + g.n_axes
        self._along_k = along_k
        lane_ids, step_ids = (g.k_axes, outputs) if self._along_k else (outputs, g.k_axes)
        by_lead = g.ordered_by(lead, lane_ids, g.heaviest)
        budgets = list(self._budgets(by_lead, step_ids, large, threads))
        if reused:
            budgets[self._along_k] = budgets[self._along_k]._replace(reused=reused)
        self._blocks = cut(g, budgets)
        crossing = [t for t in large if t != C and g.fastest[t] in step_ids] or [g.heaviest]
        self._steps = g.ordered_by(max(crossing, key=g.weights.__getitem__), step_ids, g.heaviest)
        self._runs = [g.run_bytes(tensor, self._blocks) for tensor in TENSORS]
        self._own_blocks = [g.block_count(g.fastest_first[t], self._blocks) for t in (A, B)]
        self._lane_blocks = g.block_count(lane_ids, self._blocks)
        self._step_blocks = g.block_count(step_ids, self._blocks)
        # An operand that lacks an axis is read again for each block of that axis.
        self.reread_bytes = [
            size * (self._lane_blocks * self._step_blocks // own - 1) * (size > g.machine.l1_bytes)
            for size, own in zip(g.bytes, self._own_blocks, strict=False)
        ]

        then = max({*TENSORS} - {lead}, key=g.weights.__getitem__)
        self._option = min(
            map(self._option_for, vector_layouts(g, by_lead, lead, then, self._blocks))
        )
        self.estimate = self._estimate()

    def _budgets(
        self, lanes: Ids, steps: Ids, large: list[int], threads: int
    ) -> tuple[BlockBudget, BlockBudget]:
        g = self._g
        positions = g.machine.l1_bytes // g.scalar_bytes
        crosses = any(g.fastest[tensor] in steps for tensor in large if tensor != C)
        fastest = {
            (g.fastest[t], g.spacing[t][g.fastest[t]] / g.itemsize[t])
            for t in large
            if g.fastest[t] >= 0
        }
        is_widened = len(large) == 1 and _can_widen(g, large[0], g.extents[g.fastest[large[0]]])
        if (all(g.native) or is_widened) and not crosses and [step for _, step in fastest] == [1]:
            positions *= _UNPACKED_GROWTH
        lane_count, step_count = g.count(lanes), g.count(steps)
        work, wanted = lane_count * step_count, tasks.BLOCKS_PER_THREAD * threads
        is_shared = work * g.scalar_bytes > _SHARED_WORK * g.costs.threads.least_cycles
        if is_shared:
            positions = max(_LEAST_POSITIONS, min(positions, work // wanted))
        least_steps = _LEAST_STEPS_ALONG_K if self._along_k else _LEAST_STEPS
        least_steps = min(step_count, _LEAST_CROSSING_STEPS if crosses else least_steps)
        lane_budget = min(positions, 2 * positions // least_steps, _MOST_LANES)
        lane_budget = max(_LEAST_VECTORS * g.lanes, lane_budget)
        if is_shared and not self._along_k:  # Enough blocks of outputs avoid split-K.
            long_run = g.costs.memory.long_run_bytes // g.scalar_bytes
            lane_budget = min(lane_budget, max(ceil_div(lane_count, wanted), long_run))
        in_lanes = min(lane_budget, lane_count)
        # Each step of a block is a stream of its own, and the hardware follows only so many.
        few_streams = (
            not self._along_k and not crosses and in_lanes * g.scalar_bytes > _STREAM_BYTES
        )
        most_steps = _MOST_STREAMS if few_streams else _MOST_STEPS
        step_budget = max(least_steps, min(positions // in_lanes, most_steps))
        if any(g.has_windows) and lanes and lanes[0] in g.batch_axes:
            # Along a depthwise layer's channels, the steps overlap, and so are few streams.
            step_budget = max(step_budget, _STEPS_OF_WINDOWS)
        return BlockBudget(lanes, lane_budget, 2 * g.lanes, holds_vectors=True), BlockBudget(
            steps, step_budget, _STEP_UNIT
        )

    def _option_for(self, lanes: VectorLayout) -> _StreamOption:
        g, blocks, costs = self._g, self._blocks, self._g.costs.stream
        step_count = g.count(self._steps)
        vectors = lanes.total_vectors * step_count
        b = self._access(B, lanes, may_broadcast=True) if g.view.has_b else OperandAccess.ABSENT
        a = self._access(
            A, lanes, may_broadcast=b in (OperandAccess.IN_PLACE, OperandAccess.PACKED)
        )
        (a_cycles, a_period), (b_cycles, b_period) = (
            self._cheaper_packing(t, lanes) if how == OperandAccess.PACKED else (0, False)
            for t, how in ((A, a), (B, b))
        )
        widened, widening = self._widened(lanes, (a, b)), g.costs.load.widening_cycles
        if widened == A and a_cycles > widening:
            a, a_cycles, a_period = OperandAccess.WIDENED, widening, False
        elif widened == B and b_cycles > widening:
            b, b_cycles, b_period = OperandAccess.WIDENED, widening, False
        rearranging = vectors * (a_cycles + b_cycles)
        if self._along_k:
            masked = (lanes.run % g.lanes != 0) / ceil_div(lanes.run, g.lanes)
            runs = vectors * g.lanes / lanes.run
            each = (
                costs.adding_lanes_cycles if g.per_lane128 > 1 else costs.adding_wide_lanes_cycles
            )
            each += costs.resuming_cycles * self._lane_blocks
            rearranging += costs.overlap_share * (step_count * each + costs.run_cycles * runs)
        else:
            masked = lanes.run < g.lanes
            store = store_cycles(g, lanes, [], blocks)
            rearranging += lanes.total_vectors * (store + costs.resuming_cycles * self._step_blocks)
        is_short = g.view.has_b and lanes.run < _SHORT_RUN_VECTORS * g.lanes
        each = costs.short_run_factor if is_short else 1
        if self._along_k and any(g.has_windows) and min(g.bytes[:C]) > g.machine.l1_bytes:
            each *= costs.window_factor
        each *= costs.real_vector_cycles if g.parts == 1 else costs.complex_vector_cycles
        each += (g.view.semiring == "log") * 2 * g.costs.functions.exp_cycles
        has_masks = g.machine.isa.masked_loads
        each += masked * (costs.masked_cycles if has_masks else costs.unmasked_cycles)
        rearranging = with_stalls(g, rearranging, vectors * each)
        cycles = vectors * each + rearranging
        return _StreamOption(
            cycles, vectors * each, rearranging, (a, b), lanes, (a_period, b_period)
        )

    def _access(self, tensor: int, lanes: VectorLayout, may_broadcast: bool) -> OperandAccess:
        g, run_axes = self._g, lanes.order[: lanes.run_rank]
        is_uniform = not any(map(g.strides[tensor].__getitem__, run_axes))
        if may_broadcast and is_uniform and not self._along_k:
            return OperandAccess.BROADCAST
        is_adjacent = g.adjacent(tensor, run_axes, self._blocks)[1] == lanes.run
        return OperandAccess.IN_PLACE if is_adjacent and g.native[tensor] else OperandAccess.PACKED

    def _widened(self, lanes: VectorLayout, access: tuple[OperandAccess, ...]) -> int | None:
        """Returns the matrix of a matrix-vector product, if it is narrow and can stay in place."""
        g = self._g
        if self._along_k:
            tensor = B if self._steps and not g.strides[A][self._steps[0]] else A
        elif OperandAccess.BROADCAST in access:
            tensor = A + B - access.index(OperandAccess.BROADCAST)
        else:
            return None
        if not _can_widen(g, tensor, lanes.run):
            return None
        _, adjacent = g.adjacent(tensor, lanes.order[: lanes.run_rank], self._blocks)
        return tensor if adjacent == lanes.run else None

    def _cheaper_packing(self, tensor: int, lanes: VectorLayout) -> tuple[float, bool]:
        """Returns the cycles to pack, and whether only one period of each run is packed."""
        g, whole = self._g, self._packing_cycles(tensor, lanes)
        own = lanes.order[: lanes.run_rank]
        while own and not g.strides[tensor][own[-1]]:
            own.pop()
        share = lcm(product_of(self._blocks, own), g.lanes) / lanes.run
        if self._along_k or share >= 1:
            return whole, False
        return min((whole, False), (whole * share + g.costs.stream.lookup_cycles, True))

    def _packing_cycles(self, tensor: int, lanes: VectorLayout) -> float:
        """Returns the cycles per vector multiplied. What repeats or stays is packed once."""
        g, blocks, strides = self._g, self._blocks, self._g.strides[tensor]
        sharing = self._lane_blocks * self._step_blocks if self._own_blocks[tensor] == 1 else 1
        lacking = [at for at in lanes.order[lanes.run_rank :] + self._steps if not strides[at]]
        own_steps = product_of(blocks, [at for at in self._steps if strides[at]])
        each = load_cycles(g, tensor, lanes, self._steps, blocks)
        each += min(g.costs.stream.most_packing_cycles, g.costs.stream.packing_cycles / own_steps)
        return each / product_of(blocks, lacking) / sharing

    def _estimate(self) -> CpuEstimate:
        g, block_count = self._g, self._lane_blocks * self._step_blocks
        costs = g.costs.stream
        first = [g.pass_cycles(tensor, self._runs[tensor], g.first_level) for tensor in TENSORS]
        memory, traffic = sum(first) + costs.write_share * first[C], sum(g.bytes)
        for tensor, again in enumerate(self.reread_bytes):
            if again:
                level, passes = g.own_level[tensor], again / g.bytes[tensor]
                each = g.pass_cycles(tensor, self._runs[tensor], level)
                memory += costs.reread_share * passes * each
                traffic += again * (level is not g.costs.memory.l2)
        rearranging = self._option.rearranging + block_count * costs.block_cycles
        return make_estimate(g.costs, self._option.arithmetic, rearranging, memory, traffic)

    def _prefetches(self, tensor: int) -> bool:
        g = self._g
        is_far = g.first_level is g.dram and g.bytes[tensor] * _NOT_PREFETCHED > max(g.bytes)
        return is_far and not self._is_prefetched_by_hardware(tensor)

    def _is_prefetched_by_hardware(self, tensor: int) -> bool:
        """The hardware fetches long runs that are read steadily; a new page arrives in cache."""
        g, run, memory = self._g, self._runs[tensor], self._g.costs.memory
        if run < memory.steady_run_bytes:
            return False
        if tensor == C:
            return g.bytes[C] >= FRESH_BYTES
        stays = self._option.access[tensor] in (OperandAccess.IN_PLACE, OperandAccess.WIDENED)
        if not stays or g.has_windows[tensor]:
            return False
        goes_on = self._along_k or run >= memory.long_run_bytes
        least_bytes = memory.steady_run_bytes // (_CONTINUED_RUNS if goes_on else 1)
        return self._option.lanes.run * g.scalar_bytes >= least_bytes

    def schedule(self, threads: int) -> CpuSchedule:
        g, lanes, (a, b) = self._g, self._option.lanes, self._option.access
        sides = [
            (lanes.order, lanes.run_rank, self._lane_blocks),
            (self._steps, 0, self._step_blocks),
        ]
        if self._along_k:
            sides.reverse()
        (outputs, output_rank, output_blocks), (k_axes, k_rank, k_blocks) = sides
        threads = tasks.threads_for(g.costs, self.estimate.cycles, threads)
        ways = [
            tasks.DivisibleGroup(output_blocks, g.blocked(outputs, self._blocks)),
            tasks.split_k(g, k_blocks, g.blocked(k_axes, self._blocks), threads),
        ]
        partition = tasks.partition(g.costs, ways, self.estimate.cycles, threads)

        # Only the kernel's B can be broadcast, or be shared by neighbouring outputs.
        swapped = a == OperandAccess.BROADCAST
        if self._along_k and g.view.has_b and outputs:
            swapped = not g.strides[A][outputs[0]]
        # Runs that are a window's taps overlap, so many can go together and add no streams.
        runs = [] if self._along_k or OperandAccess.BROADCAST in (a, b) else outputs[output_rank:]
        are_taps = 1 < g.count(runs) < g.count(g.k_axes)
        shared = [t for t in (A, B) if are_taps and not any(g.strides[t][at] for at in runs)]
        shared = [t for t in shared if g.view.has_b and g.has_windows[A + B - t]]
        swapped |= shared == [A]
        a_period, b_period = self._option.packs_one_period
        return CpuSchedule(
            "stream",
            g.view,
            g.machine,
            swapped,
            groups=(
                g.group("outputs", outputs, self._blocks, output_rank, partition.parts[0], 1),
                g.group("k", k_axes, self._blocks, k_rank, partition.parts[1], partition.parts[0]),
            ),
            vector_group=int(self._along_k),
            access=(b, a) if swapped else (a, b),
            prefetches=(
                self._prefetches(A),
                self._prefetches(B),
                self._prefetches(C) and k_blocks == 1,
            ),
            threads=partition.threads,
            estimate=self.estimate,
            cycles=partition.cycles,
            is_even=partition.is_even,
            shares_b=bool(shared),
            microkernel=g.microkernel if g.view.semiring else None,
            packs_one_period=(b_period, a_period) if swapped else (a_period, b_period),
        )
