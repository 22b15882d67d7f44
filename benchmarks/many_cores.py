"""Plans the benchmark suites for many threads, and reports how evenly the plans share the work.

    python benchmarks/many_cores.py --threads 16 64 128

It builds and runs nothing, so it says nothing of speed: `einsmith bench --scaling` measures that.
A task's work is its share of the step's multiply-adds, and threads claim tasks as in pool.h.
"""

import argparse
import heapq
from itertools import accumulate, pairwise
from math import prod
from statistics import fmean, median
from typing import NamedTuple

from einsmith.bench.problems import own_dtype
from einsmith.bench.suites import suite
from einsmith.ir.dtypes import as_dtype
from einsmith.planning import tuned
from einsmith.planning.plan import Launch, Loop, Sequence, children_of
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.targets.cpu.machine import AVX2, AVX512, Machine
from einsmith.targets.cpu.target import CpuTarget

SUITES = ("tccg-all", "irregular", "gemms", "convs", "shuffled", "random", "mixed")
MACHINES = {
    "avx2": Machine("made-up", AVX2, 32 << 10, 512 << 10, 32 << 20, l3_cores=8),
    "avx512": Machine("made-up", AVX512, 48 << 10, 1 << 20, 32 << 20, l3_cores=8),
}
ENOUGH_CYCLES = 300_000  # A step has enough work if it has this much for each thread: 0.1 ms.
EVEN = 1.15


class Sharing(NamedTuple):
    cycles: float  # This is the work of all threads.
    busiest: float  # This is over the mean of all the threads, woken or not.
    packing: float  # This is a share of the work, with what the tasks repeat.
    tasks: int
    family: str


def range_shares(extents, blocks, parts):
    """Returns the share of a group's positions in each range of its blocks."""
    sizes = [1]
    for extent, block in zip(extents, blocks, strict=True):
        sizes = [x * min(block, extent - at) for at in range(0, extent, block) for x in sizes]
    before = [0, *accumulate(sizes)]
    ends = [before[len(sizes) * part // parts] for part in range(parts + 1)]
    return [(end - start) / before[-1] for start, end in pairwise(ends)]


def task_shares(schedule):
    if schedule.family in ("pad", "small"):
        return [1 / schedule.threads] * schedule.threads
    if schedule.family == "fused":
        view, shares = schedule.view, []
        for is_reduced, parts in ((False, schedule.kept_parts), (True, schedule.k_splits)):
            own = [at for at in schedule.order if (at in view.reduced) == is_reduced]
            extents, blocks = [view.extents[at] for at in own], [schedule.blocks[at] for at in own]
            shares.append(range_shares(extents, blocks, parts))
        return [kept * reduced for kept in shares[0] for reduced in shares[1]]
    groups = [
        (range_shares([axis.extent for axis in x.axes], x.blocks, x.parts), x)
        for x in schedule.groups
    ]
    return [
        prod(shares[task // x.task_stride % x.parts] for shares, x in groups)
        for task in range(prod(x.parts for x in schedule.groups))
    ]


def busiest_work(tasks, threads):
    """A thread works through its own run of the tasks, and then through the others' in turn."""
    ends = [len(tasks) * seat // threads for seat in range(threads + 1)]
    waiting = [tasks[start:end][::-1] for start, end in pairwise(ends)]
    free, latest = [(0.0, seat, 0) for seat in range(threads)], 0.0
    while free:
        work, seat, emptied = heapq.heappop(free)
        if own := waiting[(seat + emptied) % threads]:
            heapq.heappush(free, (work + own.pop(), seat, emptied))
        elif emptied + 1 < threads:
            heapq.heappush(free, (work, seat, emptied + 1))
        latest = max(latest, work)
    return latest


def work_of(schedule):
    return (
        schedule.estimate.cycles
        if hasattr(schedule, "estimate")
        else schedule.cycles * schedule.threads
    )


def sharings(node, threads):
    """Yields one for each launch. Independent launches are one, and pool their tasks."""
    is_joined = isinstance(node, Sequence) and node.is_independent
    if not (is_joined or isinstance(node, Launch)):
        for child in children_of(node):
            yield from list(sharings(child, threads)) * (
                node.count if isinstance(node, Loop) else 1
            )
        return
    schedules = [x.schedule for x in (node.nodes if is_joined else [node])]
    cycles = sum(map(work_of, schedules))
    pieces = [(work_of(x) / cycles, task_shares(x)) for x in schedules]
    placed = [(at / len(own), work * x) for work, own in pieces for at, x in enumerate(own)]
    tasks = [work for _, work in sorted(placed, key=lambda task: task[0])]
    woken = min(threads, len(tasks)) if is_joined else schedules[0].threads
    packing = sum(getattr(x, "packing_share", 0) * work_of(x) for x in schedules) / cycles
    family = max(schedules, key=work_of).family
    yield Sharing(cycles, busiest_work(tasks, woken) * threads, packing, len(tasks), family)


def sharing_of(problem, dtype, machine, threads):
    """Returns the mean over the steps that have enough work, or None if none has."""
    with tuned.watching({}):  # Stored tuning would overrule the model.
        workload = problem.workload(as_dtype(dtype))
        plan = make_plan(workload, {}, CpuTarget(machine, threads), Policy())
    steps = [x for x in sharings(plan.root, threads) if x.cycles >= ENOUGH_CYCLES * threads]
    if not steps:
        return None
    weights = [x.cycles for x in steps]
    return max(steps)._replace(
        busiest=fmean([x.busiest for x in steps], weights),
        packing=fmean([x.packing for x in steps], weights),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--suites", nargs="+", default=SUITES)
    parser.add_argument("--threads", nargs="+", type=int, default=(16, 64, 128))
    parser.add_argument("--machine", choices=MACHINES, default="avx512")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--list", action="store_true", help="list the uneven cases")
    arguments = parser.parse_args()
    machine = MACHINES[arguments.machine]
    cases = [case for name in arguments.suites for case in suite(name, arguments.seed)]
    print("threads  cases  within 15%  busiest: median  worst  packing: median  over 1/4")
    for threads in arguments.threads:
        found = {}
        for name, problem in cases:
            dtype = own_dtype(problem) or "float64"
            if sharing := sharing_of(problem, dtype, machine, threads):
                found[name] = sharing
        if not found:
            print(f"{threads:7}  no case has enough work")
            continue
        busiest = [x.busiest for x in found.values()]
        packing = [x.packing for x in found.values() if x.family == "gemm"] or [0]
        print(
            f"{threads:7}  {len(found):5}  {sum(x <= EVEN for x in busiest):10}"
            f"  {median(busiest):15.2f}  {max(busiest):5.2f}"
            f"  {median(packing):15.0%}  {sum(x > 0.25 for x in packing):8}"
        )
        for name, x in found.items() if arguments.list else ():
            if x.busiest > EVEN:
                print(f"    {name}: {x.busiest:.2f}x, {x.family}, {x.tasks} tasks")


if __name__ == "__main__":
    main()
