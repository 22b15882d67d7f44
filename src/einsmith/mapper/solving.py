"""Searches many tasks on threads, within a time limit, and survives Ctrl-C."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from math import inf
from threading import Event
from time import perf_counter

from einsmith.runtime.threads import get_num_threads
from einsmith.targets.accelerator.mappings import loops_of
from einsmith.targets.accelerator.model import evaluate
from einsmith.targets.accelerator.padding import search_padded
from einsmith.targets.accelerator.search import MAX_BYTES, Found, Objective, Search
from einsmith.targets.accelerator.task import Loop, Task

_MOST_SHARES = 4  # of the memory limit, so that a search on many cores is not starved


@dataclass(frozen=True)
class Goal:
    objective: Objective
    pad: bool = False
    pareto: bool = False
    time_limit: float = inf
    mapping: Mapping[str, Sequence[Loop]] | None = None  # to price, in place of a search


@dataclass(frozen=True)
class Outcome:
    found: Sequence[Found]  # the best first
    bound: float | None = None
    is_optimal: bool = False
    tried: Sequence[dict[str, int]] = ()
    notes: Sequence[str] = ()
    seconds: float = 0


def solve(tasks: Sequence[Task], goal: Goal) -> list[Outcome | ValueError]:
    """A task that has no legal mapping gets the error that says why."""
    workers, interrupted = min(get_num_threads(), len(tasks)), Event()
    end = perf_counter() + goal.time_limit

    def one(at: int) -> Outcome | ValueError:
        start = perf_counter()
        deadline = start + (end - start) * min(1, workers / (len(tasks) - at))
        try:
            if goal.mapping is not None:
                return replace(
                    _price(tasks[at], goal.mapping, goal.pad), seconds=perf_counter() - start
                )
            with Search(
                goal.objective,
                goal.pareto,
                lambda: interrupted.is_set() or perf_counter() > deadline,
                MAX_BYTES // min(workers, _MOST_SHARES),
            ) as search:
                return replace(_search(search, tasks[at], goal.pad), seconds=perf_counter() - start)
        except ValueError as error:
            return error

    pool = ThreadPoolExecutor(workers, "einsmith-map")
    try:
        futures = [pool.submit(one, at) for at in range(len(tasks))]
        try:
            wait(futures)
        except KeyboardInterrupt:
            interrupted.set()  # each search now ends with the first mapping that it has
        return [future.result() for future in futures]
    finally:
        interrupted.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _search(search: Search, task: Task, pad: bool) -> Outcome:
    tried = []
    if pad:
        tried = search_padded(search, task)
    else:
        search.add(task)
    notes = ["A search reached its memory limit."] * (search.ran_out_of_memory > search.is_complete)
    return Outcome(search.results(), search.bound(), search.is_complete, tried, notes)


def _price(task: Task, mapping: Mapping[str, Sequence[Loop]], pad: bool) -> Outcome:
    loops = loops_of(task, mapping)
    if pad:
        sizes = {x: max(n, task.nest.sizes[x]) for x, n in task.extents(loops).items()}
        task = replace(task, nest=task.nest.resized(sizes))
    for fault in task.faults(loops):
        raise ValueError(f"the mapping is illegal: {fault}")
    notes = [f"{disorder}." for disorder in task.disorders(loops)]
    return Outcome([Found(task, loops, evaluate(task, loops))], notes=notes)
