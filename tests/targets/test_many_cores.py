"""Plans for many threads share their work evenly, and give the right results."""

import random
import runpy
from math import prod
from pathlib import Path
from types import SimpleNamespace

import pytest
from plans import plan_for

import einsmith as es
from einsmith.bench.generators.mixed import mixed
from einsmith.bench.peers import Setting
from einsmith.bench.suites import suite
from einsmith.bench.worker import Worker
from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.ir.dtypes import as_dtype
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.targets.cpu import tasks
from einsmith.targets.cpu.target import CpuTarget

script = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/many_cores.py"))
MACHINE = script.MACHINES["avx512"]


def product(i, j, k):
    return make_problem("ik,kj->ij", {"i": i, "j": j, "k": k})


def launches(problem, threads):
    workload = problem.workload(as_dtype("float64"))
    return make_plan(workload, {}, CpuTarget(MACHINE, threads), ALWAYS_KERNELS).launches


@pytest.fixture
def use_threads():
    yield es.set_num_threads
    es.set_num_threads(None)


def test_the_simulated_threads_take_over_each_others_tasks():
    assert script.busiest_work([1, 1, 1], 2) == 2
    assert script.busiest_work([5, 1, 1, 1], 2) == 5


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_range_is_counted_exactly(seed):
    draw = random.Random(seed)
    extents = [draw.randint(1, 20) for _ in range(3)]
    blocks = [draw.randint(1, extent) for extent in extents]
    count = prod(-(-extent // block) for extent, block in zip(extents, blocks, strict=True))
    each = script.range_shares(extents, blocks, count)
    for parts in range(1, count + 1):
        longest = tasks._longest_range(list(zip(extents, blocks, strict=True)), parts)
        assert longest == pytest.approx(sum(each[: -(-count // parts)]))


@pytest.mark.parametrize("threads", [6, 16, 64, 128])
def test_the_busiest_thread_is_near_the_mean(threads):
    cases = suite("tccg", 0) + suite("gemms", 0)
    found = {name: script.sharing_of(x, "float64", MACHINE, threads) for name, x in cases}
    found = {name: sharing for name, sharing in found.items() if sharing}
    assert len(found) > len(cases) / 2
    assert {name: x for name, x in found.items() if x.busiest > 1.15} == {}


def test_many_threads_take_squares_of_a_large_product():
    assert script.sharing_of(product(8000, 8000, 2000), "float64", MACHINE, 128).packing < 0.1


def test_the_parts_of_a_split_sum_are_added_by_many_threads():
    first, second = launches(product(200, 200, 10**6), 64)
    assert first.schedule.k_splits > 1
    assert (second.schedule.threads > 8, second.schedule.k_splits) == (True, 1)


def test_threads_and_tasks_follow_the_work():
    woken = []
    for side in (100, 130, 200, 1000):
        (step,) = launches(product(side, side, side), 128)
        schedule, count = step.schedule, len(script.task_shares(step.schedule))
        assert schedule.threads <= count <= script.work_of(schedule) / 5_000
        woken.append(schedule.threads)
    assert woken == sorted(set(woken))
    assert (woken[0] < 32, woken[-1] > 110) == (True, True)


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("ik,kj->ij", "i=501 j=433 k=215"),
        ("ik,kj->ij", "i=101 j=83 k=9001"),
        ("aebf,fdec->cabd", "a=19 b=17 c=21 d=15 e=13 f=11"),
        ("ij,ij->j", "i=701 j=1999"),
        ("conv", "n=1 c=32 m=32 groups=32 h=121 w=135 r=5 s=5 pad=2"),
    ],
)
def test_results_on_many_threads(text, sizes, threads, use_threads):
    problem = read_problem(text, parse_sizes(sizes), None, None)
    assert (
        max(x.schedule.threads for x in plan_for(problem, "float64", threads=threads).launches) > 8
    )
    use_threads(threads)
    assert Worker("numpy", Setting("float64", threads)).check(problem, 1)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [16, 64])
def test_results_of_the_mixed_suite_on_many_threads(threads, use_threads):
    pytest.importorskip("torch")
    use_threads(threads)
    for name, problem in mixed(threads)[:45]:
        assert Worker("torch", Setting(problem.drawn.dtype, threads)).check(problem, 1), name
