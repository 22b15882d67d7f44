"""Searches many tasks on threads, within a time limit, and survives Ctrl-C."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from statistics import fmean
from threading import Event
from time import perf_counter

from einsmith.mapper.accelerator.mappings import LoopsByName, loops_of
from einsmith.mapper.accelerator.model import evaluate
from einsmith.mapper.accelerator.padding import Attempts, search_padded
from einsmith.mapper.accelerator.search import MAX_BYTES, FoundMapping, MappingSearch, Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.runtime.affinity import unbind_this_thread
from einsmith.runtime.memory import usable_memory
from einsmith.runtime.threads import get_num_threads

_MOST_WORKERS = 8  # They share the memory limit.
_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True)
class Goal:
    objective: Objective
    pad: bool = False
    pareto: bool = False
    time_limit: float = inf
    mapping: LoopsByName | None = None  # It is evaluated in place of a search.
    show_progress: Callable[[str], None] = lambda done: None


@dataclass(frozen=True)
class SearchOutcome:
    found: Sequence[FoundMapping]  # The best is first.
    bound: float | None = None
    is_optimal: bool = False
    tried: Sequence[dict[str, int]] = ()
    notes: Sequence[str] = ()
    seconds: float = 0

    @property
    def is_open(self) -> bool:
        return self.bound is not None and not self.is_optimal


def solve(
    tasks: Sequence[Task], goal: Goal, needed: int, interrupted: Event | None = None
) -> list[SearchOutcome | ValueError]:
    """Solves each task. One that has no legal mapping gets the error that says why.

    However little time there is, the first `needed` tasks each get a mapping. Ctrl-C sets
    `interrupted`.
    """
    stop, end = interrupted or Event(), perf_counter() + goal.time_limit
    not_searched = ValueError("not searched: time ran out")
    outcomes: list[SearchOutcome | ValueError] = [not_searched] * len(tasks)
    shares = [0.0] * len(tasks)  # Each is the fraction of its search that is done.

    def work(waiting: Sequence[int], turn: int, workers: int) -> None:
        at, start, before = waiting[turn], perf_counter(), outcomes[waiting[turn]]
        share = (end - start) * min(1, workers / (len(waiting) - turn))
        earlier = before if isinstance(before, SearchOutcome) else None
        is_late = stop.is_set() or share <= (earlier.seconds if earlier else 0)
        if is_late and (earlier or at >= needed):
            return

        def should_stop(done: float) -> bool:
            shares[at] = done
            return stop.is_set() or perf_counter() > start + share

        most_bytes = min(MAX_BYTES, usable_memory() // 2) // workers
        try:
            outcome = _attempt(tasks[at], goal, should_stop, most_bytes)
        except ValueError as error:
            outcomes[at] = error
            return
        finally:
            shares[at] = 1
        if earlier and not outcome.is_optimal:
            outcome = min(outcome, earlier, key=lambda x: x.found[0].value(goal.objective))
        outcomes[at] = replace(outcome, seconds=perf_counter() - start)

    def look() -> None:
        ended = f", {shares.count(1)} of {len(tasks)} searches" * (len(tasks) > 1)
        goal.show_progress(f"{fmean(shares):.0%}{ended}")

    # Each task first has its share of the time and memory. The unproved then share what is left.
    waiting = list(range(len(tasks)))
    while waiting:
        workers = min(get_num_threads(), len(waiting), _MOST_WORKERS)
        jobs = [partial(work, waiting, turn, workers) for turn in range(len(waiting))]
        _on_threads(jobs, workers, stop, look)
        unproved = [
            at for at in waiting if isinstance(x := outcomes[at], SearchOutcome) and x.is_open
        ]
        waiting = unproved if len(unproved) < len(waiting) else []
    return outcomes


def _on_threads(
    jobs: Sequence[Callable[[], None]], workers: int, interrupted: Event, look: Callable[[], None]
) -> None:
    """Runs the jobs on a pool of threads. The first Ctrl-C only sets `interrupted`."""
    pool, futures = ThreadPoolExecutor(workers, "einsmith-map", unbind_this_thread), []
    try:
        try:
            for job in jobs:
                futures.append(pool.submit(job))
            while wait(futures, _PROGRESS_SECONDS).not_done:
                look()
        except KeyboardInterrupt:
            interrupted.set()
            futures += map(pool.submit, jobs[len(futures) :])
        for future in futures:
            future.result()
    except BaseException:
        interrupted.set()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _attempt(
    task: Task, goal: Goal, should_stop: Callable[[float], bool], most_bytes: int
) -> SearchOutcome:
    if goal.mapping is not None:
        return _evaluate_given(task, goal.mapping, goal.pad)
    search: MappingSearch
    with MappingSearch(
        goal.objective, goal.pareto, lambda: should_stop(search.progress), most_bytes
    ) as search:
        attempts, notes = Attempts([], []), []
        if goal.pad:
            attempts = search_padded(search, task)
        else:
            search.add(task)
        searched = search.results()[0].task
        if searched.has_few_factors or task.remainders > searched.remainders:
            notes.append(
                "With every remainder, the fanouts can be filled in too many ways, so the proof "
                "covers only dividing tiles. Narrow the fanouts with `dims` or `fixed`."
            )
        if attempts.refused:
            notes.append(f"{len(attempts.refused)} paddings were past a limit, and not tried.")
        if search.ran_out_of_memory and not search.is_complete:
            notes.append("A search reached its memory limit.")
        return SearchOutcome(
            search.results(), search.bound(), search.is_complete, attempts.tried, notes
        )


def _evaluate_given(task: Task, mapping: LoopsByName, pad: bool) -> SearchOutcome:
    loops = loops_of(task, mapping)
    if pad:
        sizes = {x: max(n, task.nest.sizes[x]) for x, n in task.extents(loops).items()}
        task = replace(task, nest=task.nest.resized(sizes))
    for fault in task.faults(loops):
        raise ValueError(f"the mapping is illegal: {fault}")
    notes = [f"{disorder}." for disorder in task.violations(loops)]
    return SearchOutcome([FoundMapping(task, loops, evaluate(task, loops))], notes=notes)
