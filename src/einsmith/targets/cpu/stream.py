"""Candidate schedules for the streaming kernel (kernels/stream.c), and their cost."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from einsmith.planning.view import A, B, C
from einsmith.targets.cpu import costs, tasks
from einsmith.targets.cpu.costs import Lanes
from einsmith.targets.cpu.geometry import Blocks, Geometry, Ids, ceil_div
from einsmith.targets.cpu.schedule import Access, Estimate, Schedule

_CYCLES_PER_BLOCK = 120
_SHORT_RUN_BYTES = 2048  # the hardware's prefetcher has hardly started on a run shorter than this


class Candidate(NamedTuple):
    geometry: Geometry
    along_depth: bool
    blocks: Blocks
    lanes: Lanes
    steps: Ids
    access: tuple[Access, Access]  # of the view's A and B
    estimate: Estimate

    def schedule(self, threads: int) -> Schedule:
        g, blocks, lanes = self.geometry, self.blocks, self.lanes
        outputs, depth = (
            (self.steps, lanes.order) if self.along_depth else (lanes.order, self.steps)
        )
        depth_blocks = g.block_count(depth, blocks)
        result_bytes = g.bytes[C] // g.itemsize[C] * g.scalar_bytes
        dealt = tasks.deal(
            [
                tasks.Divisible(g.block_count(outputs, blocks), 0),
                tasks.split_depth(depth_blocks, result_bytes, threads),
            ],
            self.estimate.cycles,
            threads,
        )
        run_ranks = (0, lanes.run_rank) if self.along_depth else (lanes.run_rank, 0)
        swapped = self.access[A] == Access.BROADCAST
        if self.along_depth and g.view.has_b and outputs:  # neighbouring outputs can share B only
            swapped = not g.strides[A][outputs[0]]
        far = costs.level_holding(sum(g.bytes), g.machine) == costs.DRAM
        a, b, c = (
            far and g.bytes[t] * 8 > max(g.bytes) and g.run_bytes(t, blocks) < _SHORT_RUN_BYTES
            for t in (A, B, C)
        )
        return Schedule(
            "stream",
            g.view,
            g.machine,
            swapped,
            groups=(
                g.group("outputs", outputs, blocks, run_ranks[0], dealt.parts[0], 1),
                g.group("depth", depth, blocks, run_ranks[1], dealt.parts[1], dealt.parts[0]),
            ),
            vector_group=int(self.along_depth),
            access=(self.access[B], self.access[A]) if swapped else self.access,
            prefetches=(a, b, c and depth_blocks == 1),
            tile=(1, 1),
            threads=dealt.threads,
            estimate=self.estimate,
            cycles=dealt.cycles,
        )


def candidates(g: Geometry, threads: int) -> Iterator[Candidate]:
    """Vectors may lie along the fastest axes of any tensor that is not negligible."""
    outputs = g.batch + g.m + g.n
    tried = set()
    for lead in sorted((C, A, B), key=lambda tensor: -g.bytes[tensor]):
        order = g.fastest_first[lead]
        if order and order[0] not in tried and (lead == C or g.bytes[lead] * 16 > max(g.bytes)):
            tried.add(order[0])
            along_depth = order[0] in g.k
            lanes, steps = (g.k, outputs) if along_depth else (outputs, g.k)
            yield _best_for_lead(g, lead, along_depth, lanes, steps, threads)
    if not tried:
        yield _best_for_lead(g, C, True, g.k, outputs, threads)


def _rooms(g: Geometry, along_depth: bool, lanes: Ids, steps: Ids, threads: int) -> tuple[int, int]:
    """Positions in a block of the vectors' group and of the other."""
    positions = g.machine.l1_bytes // g.scalar_bytes
    heavy = [t for t in (A, B, C) if g.bytes[t] * 16 > max(g.bytes)]
    crosses = any(g.leads_with(t, steps) for t in heavy if t != C)
    if all(g.native) and not crosses and len({g.fastest_first[t][0] for t in heavy if g.fastest_first[t]}) == 1:
        positions *= 8  # nothing large is packed, so nothing need stay in L1
    total = g.count(lanes) * g.count(steps)
    if total * g.scalar_bytes > 8 * tasks.CYCLES_PER_THREAD:
        positions = max(512, min(positions, total // (4 * threads)))  # enough blocks to share out
    least_steps = min(g.count(steps), 32 if crosses else 4 if along_depth else 8)
    lane_room = max(4 * g.lanes, min(positions, 2 * positions // least_steps, 8192))
    in_lanes = min(lane_room, g.count(lanes))
    # Each step of a block is a stream of its own, and the hardware follows only so many.
    few_streams = not along_depth and not crosses and in_lanes * g.scalar_bytes > 256
    return lane_room, max(least_steps, min(positions // in_lanes, 16 if few_streams else 1024))


def _best_for_lead(
    g: Geometry, lead: int, along_depth: bool, lane_ids: Ids, step_ids: Ids, threads: int
) -> Candidate:
    weights = costs.run_weights(g)
    heaviest = max((A, B, C), key=weights.__getitem__)
    order = g.ordered_by(lead, lane_ids, heaviest)
    rooms = _rooms(g, along_depth, lane_ids, step_ids, threads)
    blocks = g.cut((order, step_ids), rooms, weights, (0, order, 2 * g.lanes), (4 * g.lanes, 4))
    order = costs.order_for_lanes(
        g, lead, max({A, B, C} - {lead}, key=weights.__getitem__), order, blocks
    )
    crossing = [t for t in (A, B) if g.leads_with(t, step_ids)] or [heaviest]
    steps = g.ordered_by(max(crossing, key=weights.__getitem__), step_ids, heaviest)

    level = costs.level_holding(sum(g.bytes), g.machine)
    memory = traffic = 0.0
    for tensor in (A, B, C):
        memory += costs.memory_cycles(g.bytes[tensor] * (1.3 if tensor == C else 1), g.run_bytes(tensor, blocks), level)
        traffic += g.bytes[tensor]
    block_count = g.block_count(range(len(blocks)), blocks)
    for tensor in (A, B):  # an operand that lacks an axis is read again for each block of that axis
        again = block_count // g.block_count(g.fastest_first[tensor], blocks) - 1
        if again and g.bytes[tensor] > g.machine.l1_bytes:
            nearer = costs.level_holding(2 * g.bytes[tensor], g.machine)
            memory += again * costs.memory_cycles(
                g.bytes[tensor], g.run_bytes(tensor, blocks), nearer
            )
            traffic += again * g.bytes[tensor] * (nearer != costs.L2)

    options = []
    for lanes in costs.lane_options(g, order, blocks, lead):
        access, arithmetic, rearranging = _core_cycles(g, along_depth, lanes, steps, blocks)
        estimate = Estimate(
            arithmetic, rearranging + block_count * _CYCLES_PER_BLOCK, memory, traffic
        )
        options.append(Candidate(g, along_depth, blocks, lanes, steps, access, estimate))
    return min(options, key=lambda option: option.estimate.cycles)


def _core_cycles(
    g: Geometry, along_depth: bool, lanes: Lanes, steps: Ids, blocks: Blocks
) -> tuple[tuple[Access, Access], float, float]:
    step_count = g.count(steps)
    vectors = lanes.total_slots * step_count
    run_axes = lanes.order[: lanes.run_rank]
    access = [Access.ABSENT, Access.ABSENT]
    rearranging = 0.0
    for tensor in (B, A) if g.view.has_b else (A,):
        strides = g.strides[tensor]
        moves = costs.classify(g, tensor, lanes, steps, blocks)
        may_broadcast = g.view.has_b and not along_depth and Access.BROADCAST not in access
        if may_broadcast and not any(strides[at] for at in run_axes):
            access[tensor] = Access.BROADCAST
        elif g.native[tensor] and g.adjacent(tensor, run_axes, blocks)[1] == lanes.run:
            access[tensor] = Access.IN_PLACE
        else:
            access[tensor] = Access.PACKED
            shared = prod([blocks[at] for at in lanes.order[lanes.run_rank :] if not strides[at]])
            shared *= prod([blocks[at] for at in steps if not strides[at]])
            own_steps = prod([blocks[at] for at in steps if strides[at]])
            each = costs.load_cycles(g, tensor, moves) + min(2, 8 / own_steps)
            moves_on = any(strides[at] and blocks[at] < g.extents[at] for at in range(len(blocks)))
            rearranging += vectors / shared * each * moves_on

    if along_depth:
        masked = (lanes.run % g.lanes != 0) / ceil_div(lanes.run, g.lanes)
    else:
        masked = lanes.run < g.lanes
    step_cycles = (1.3 if g.view.has_b and lanes.run < 8 * g.lanes else 1) * (1 + g.parts) / 2 * g.parts
    step_cycles += masked * (0.5 if g.machine.isa.masked_loads else 10)
    if along_depth:
        rearranging += step_count * (8 + 4 * g.block_count(lanes.order, blocks))
    else:
        store = costs.store_cycles(g, C, costs.classify(g, C, lanes, (), blocks))
        rearranging += lanes.total_slots * (store + 3 * g.block_count(steps, blocks))
    return (access[A], access[B]), vectors * step_cycles, rearranging
