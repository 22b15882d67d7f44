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
from einsmith.targets.cpu.geometry import TENSORS, Geometry, Ids, product_of
from einsmith.targets.cpu.lanes import (
    VectorLayout,
    load_cycles,
    store_cycles,
    vector_layouts,
    with_stalls,
)
from einsmith.targets.cpu.machine import DRAM, FRESH_BYTES, L2
from einsmith.targets.cpu.schedule import CpuEstimate, CpuSchedule, OperandAccess

_CYCLES_PER_BLOCK = 280
_STEPS_OF_WINDOWS = 64
_LOOKUP_CYCLES = 0.7  # Each vector is looked up where only one period of a run is packed.
_AGAIN = 0.6  # A further pass costs this share, since the rest is still in a near cache.
_STEADY_BYTES = 2 << 10  # The hardware's prefetcher falls behind on shorter runs.
_LONG_RUN_BYTES = 12 << 10  # The hardware's prefetcher is at its best from this length on.


def stream_candidates(
    g: Geometry, threads: int
) -> Iterator[tuple[float, Callable[[], "StreamCandidate"]]]:
    """Yields a lower bound on each candidate's cycles, and a function that builds it.

    Vectors may lie along the fastest axes of the result, or of any large operand.
    """
    large = [tensor for tensor in TENSORS if g.bytes[tensor] * 16 > max(g.bytes)]
    smallest_first = sorted({*large, C}, key=g.bytes.__getitem__)
    by_axis = {g.fastest[tensor]: tensor for tensor in smallest_first if g.fastest[tensor] >= 0}
    arithmetic = g.view.multiply_adds / g.lanes * g.parts  # Each vector also takes a load.
    memory = sum(g.bytes) / g.first_level.bytes_per_cycle
    for axis, lead in by_axis.items() or [(-1, A)]:
        crossing = sum(g.bytes[t] // g.itemsize[t] for t in large if g.fastest[t] != axis)
        at_best = CpuEstimate(
            arithmetic, with_stalls(crossing * 2 / g.lanes, arithmetic), memory, 0
        )
        yield (
            at_best.cycles,
            partial(_better_blocked, g, lead, large, threads, axis in g.k_axes or axis < 0),
        )
    # A very short fastest axis fills no vector, so the next one may serve better.
    for first, second in pairwise(g.fastest_first[g.heaviest][:2]):
        is_short = g.extents[first] <= g.per_lane128 and g.extents[second] >= 2 * g.lanes
        if is_short and (first in g.k_axes) != (second in g.k_axes) and second not in by_axis:
            at_best = CpuEstimate(arithmetic, 2 * arithmetic, memory, 0)
            yield (
                at_best.cycles,
                partial(_better_blocked, g, g.heaviest, large, threads, second in g.k_axes),
            )


def _better_blocked(
    g: Geometry, lead: int, large: list[int], threads: int, along_k: bool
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
        if all(g.native) and not crosses and [step for _, step in fastest] == [1]:
            positions *= 8  # Nothing large is packed, so nothing need stay in L1.
        lane_count, step_count = g.count(lanes), g.count(steps)
        is_shared = lane_count * step_count * g.scalar_bytes > 8 * tasks.CYCLES_PER_THREAD
        if is_shared:
            positions = max(512, min(positions, lane_count * step_count // (4 * threads)))
        least_steps = min(step_count, 32 if crosses else 4 if self._along_k else 8)
        lane_budget = max(4 * g.lanes, min(positions, 2 * positions // least_steps, 8192))
        if is_shared and not self._along_k:  # Enough blocks of outputs avoid split-K.
            lane_budget = min(
                lane_budget,
                max(ceil_div(lane_count, 4 * threads), _LONG_RUN_BYTES // g.scalar_bytes),
            )
        in_lanes = min(lane_budget, lane_count)
        # Each step of a block is a stream of its own, and the hardware follows only so many.
        few_streams = not self._along_k and not crosses and in_lanes * g.scalar_bytes > 256
        step_budget = max(least_steps, min(positions // in_lanes, 16 if few_streams else 1024))
        if any(g.has_windows) and lanes and lanes[0] in g.batch_axes:
            # Along a depthwise layer's channels, the steps overlap, and so are few streams.
            step_budget = max(step_budget, _STEPS_OF_WINDOWS)
        return BlockBudget(lanes, lane_budget, 2 * g.lanes, holds_vectors=True), BlockBudget(
            steps, step_budget, 4
        )

    def _option_for(self, lanes: VectorLayout) -> _StreamOption:
        g, blocks = self._g, self._blocks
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
        rearranging = vectors * (a_cycles + b_cycles)
        if self._along_k:
            masked = (lanes.run % g.lanes != 0) / ceil_div(lanes.run, g.lanes)
            runs = vectors * g.lanes / lanes.run
            adding_lanes = 2 if g.per_lane128 > 1 else 6
            rearranging += 0.6 * (step_count * (adding_lanes + 3 * self._lane_blocks) + 2.5 * runs)
        else:
            masked = lanes.run < g.lanes
            store = store_cycles(g, lanes, [], blocks)
            rearranging += lanes.total_vectors * (store + 3 * self._step_blocks)
        each = 1.3 if g.view.has_b and lanes.run < 8 * g.lanes else 1
        if self._along_k and any(g.has_windows) and min(g.bytes[:C]) > g.machine.l1_bytes:
            each *= 1.6  # Both operands come from L2, and their vectors straddle lines.
        each = each * (1.4, 2.1)[g.parts - 1] + masked * (0.5 if g.machine.isa.masked_loads else 10)
        rearranging = with_stalls(rearranging, vectors * each)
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

    def _cheaper_packing(self, tensor: int, lanes: VectorLayout) -> tuple[float, bool]:
        """Returns the cycles to pack, and whether only one period of each run is packed."""
        g, whole = self._g, self._packing_cycles(tensor, lanes)
        own = lanes.order[: lanes.run_rank]
        while own and not g.strides[tensor][own[-1]]:
            own.pop()
        share = lcm(product_of(self._blocks, own), g.lanes) / lanes.run
        if self._along_k or share >= 1:
            return whole, False
        return min((whole, False), (whole * share + _LOOKUP_CYCLES, True))

    def _packing_cycles(self, tensor: int, lanes: VectorLayout) -> float:
        """Returns the cycles per vector multiplied. What repeats or stays is packed once."""
        g, blocks, strides = self._g, self._blocks, self._g.strides[tensor]
        sharing = self._lane_blocks * self._step_blocks if self._own_blocks[tensor] == 1 else 1
        lacking = [at for at in lanes.order[lanes.run_rank :] + self._steps if not strides[at]]
        own_steps = product_of(blocks, [at for at in self._steps if strides[at]])
        each = load_cycles(g, tensor, lanes, self._steps, blocks) + min(2, 8 / own_steps)
        return each / product_of(blocks, lacking) / sharing

    def _estimate(self) -> CpuEstimate:
        g, block_count = self._g, self._lane_blocks * self._step_blocks
        first = [g.pass_cycles(tensor, self._runs[tensor], g.first_level) for tensor in TENSORS]
        memory, traffic = sum(first) + 0.3 * first[C], sum(g.bytes)
        for tensor, again in enumerate(self.reread_bytes):
            if again:
                level, passes = g.own_level[tensor], again / g.bytes[tensor]
                memory += _AGAIN * passes * g.pass_cycles(tensor, self._runs[tensor], level)
                traffic += again * (level is not L2)
        rearranging = self._option.rearranging + block_count * _CYCLES_PER_BLOCK
        return CpuEstimate(self._option.arithmetic, rearranging, memory, traffic)

    def _prefetches(self, tensor: int) -> bool:
        g = self._g
        is_far = g.first_level is DRAM and g.bytes[tensor] * 8 > max(g.bytes)
        return is_far and not self._is_prefetched_by_hardware(tensor)

    def _is_prefetched_by_hardware(self, tensor: int) -> bool:
        """The hardware fetches long runs that are read steadily; a new page arrives in cache."""
        g, run = self._g, self._runs[tensor]
        if run < _STEADY_BYTES:
            return False
        if tensor == C:
            return g.bytes[C] >= FRESH_BYTES
        if self._option.access[tensor] != OperandAccess.IN_PLACE or g.has_windows[tensor]:
            return False
        goes_on = self._along_k or run >= _LONG_RUN_BYTES
        return self._option.lanes.run * g.scalar_bytes >= _STEADY_BYTES // (4 if goes_on else 1)

    def schedule(self, threads: int) -> CpuSchedule:
        g, lanes, (a, b) = self._g, self._option.lanes, self._option.access
        sides = [
            (lanes.order, lanes.run_rank, self._lane_blocks),
            (self._steps, 0, self._step_blocks),
        ]
        if self._along_k:
            sides.reverse()
        (outputs, output_rank, output_blocks), (k_axes, k_rank, k_blocks) = sides
        ways = [tasks.DivisibleGroup(output_blocks, 0), tasks.split_k(g, k_blocks, threads)]
        partition = tasks.partition(ways, self.estimate.cycles, threads)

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
            shares_b=bool(shared),
            packs_one_period=(b_period, a_period) if swapped else (a_period, b_period),
        )
