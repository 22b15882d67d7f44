"""The mapper's search, against exhaustive enumeration and the best known mappings."""

import csv
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml
from accelerators import (
    count_factorisations,
    every_bypass,
    every_mapping,
    nest_of,
    random_task,
)
from support import run_python, seeds, shared_file

import einsmith as es
from einsmith.mapper import solving
from einsmith.mapper.accelerator import search as searching
from einsmith.mapper.accelerator import spatial
from einsmith.mapper.accelerator.model import evaluate
from einsmith.mapper.accelerator.search import MappingSearch, Objective
from einsmith.mapper.accelerator.task import Task
from einsmith.mapper.descriptions import shipped


def memory(name, size, energy, bandwidth):
    ports = {"read_pj": energy, "write_pj": energy, "read_bw": bandwidth, "write_bw": bandwidth}
    return {"name": name, "type": "memory", "size": size, **ports}


# So free of constraints that a large convolution takes minutes to prove.
LOOSE = [
    memory("DRAM", None, 100, 8),
    memory("L3", 1 << 22, 16, 32),
    {"name": "Cores", "type": "fanout", "mesh": 16},
    memory("L2", 65536, 4, 16),
    {"name": "Lanes", "type": "fanout", "mesh": 16},
    memory("L1", 2048, 1, 4),
    memory("Registers", 16, 0.2, 6),
    {"name": "MAC", "type": "compute", "mac_pj": 0.3},
]
HUGE = "conv", {"n": 60, "c": 360, "m": 360, "p": 120, "q": 120, "r": 6, "s": 6}


def small_task(rng, is_factorflow, most_factorisations):
    while True:
        task = random_task(rng, 150, is_factorflow)
        if count_factorisations(task) * len(list(every_bypass(task))) < most_factorisations:
            return task


def front_of(points):
    rounded = sorted(
        {(float(f"{latency:.10g}"), float(f"{energy:.10g}")) for energy, latency in points}
    )
    least = list(itertools.accumulate((energy for _, energy in rounded), min, initial=np.inf))
    return [point for point, before in zip(rounded, least, strict=False) if point[1] < before]


def searched(task, *arguments, **options):
    with MappingSearch(*arguments, **options) as search:
        search.add(task)
        for found in search.results():
            assert [*found.task.faults(found.loops), *task.violations(found.loops)] == []
        return [(x.cost.energy, x.cost.latency) for x in search.results()], search


@seeds(4, 200)
def test_the_search_equals_exhaustive_enumeration(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    # A narrow beam must not be what finds the best, and a run must resume wherever it pauses.
    monkeypatch.setattr(searching, "_BEAM", 1)
    monkeypatch.setattr(searching, "_SLICE", 3)
    for at in range(10):
        task = small_task(rng, at % 3 == 0, 400 if seed < 4 else 1500)
        costs = [evaluate(x, loops) for x in every_bypass(task) for loops in every_mapping(x)]
        points = [(cost.energy, cost.latency) for cost in costs]
        if not points:
            with pytest.raises(ValueError, match=r"no mapping is legal.*(Memory|Fanout)\d.*`"):
                searched(task)
            continue
        front = front_of(points)
        assert np.allclose(front_of(searched(task, keeps_front=True)[0]), front, 1e-9)
        assert np.allclose(searched(task, Objective.LATENCY)[0][0], front[0][::-1], 1e-9)
        assert np.allclose(searched(task, Objective.ENERGY)[0][0], front[-1][::-1], 1e-9)
        (best,), search = searched(task)
        assert search.is_complete
        assert np.prod(best) == pytest.approx(min(map(np.prod, points)), rel=1e-9)

        patience = iter(range(rng.integers(40)))
        (early,), search = searched(
            task, should_stop=lambda left=patience: next(left, None) is None
        )
        assert search.bound() <= np.prod(best) * (1 + 1e-9)
        assert not search.is_complete or np.prod(early) == pytest.approx(np.prod(best), rel=1e-9)


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_best_known_mappings_are_proved(every):
    workloads = yaml.safe_load(shared_file("mapper/workloads.yaml").read_text())
    with shared_file("mapper/baseline.csv").open() as file:
        rows = list(csv.DictReader(file))[::every]
    for row in rows:
        result = es.map(row["workload"], arch=row["arch"].removesuffix("_conv"), model="factorflow")
        assert result.dimensions == nest_of(**workloads[row["workload"]]).sizes
        assert (result.architecture, result.optimal) == (row["arch"], True)
        assert (
            result.lower_bound
            == result.edp
            == pytest.approx(float(row["best_known_edp"]), rel=1e-9)
        )


def test_a_time_limit_gives_a_legal_mapping_and_a_bound():
    result = es.map(*HUGE, LOOSE, time_limit=0)
    assert not result.optimal
    assert 0 < result.lower_bound < result.edp
    assert es.map(*HUGE, LOOSE, mapping=result.mapping).edp == result.edp
    assert "Not proved" in str(result)


def test_ctrl_c_gives_the_best_so_far(monkeypatch):
    run, once = MappingSearch.add, threading.Lock()

    def interrupted(self, *arguments):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return run(self, *arguments)

    monkeypatch.setattr(MappingSearch, "add", interrupted)
    result = es.map(*HUGE, LOOSE, sweep={"L2.size": range(32768, 32800)})
    assert not result.designs[0].result.optimal
    assert 0 < result.designs[0].result.lower_bound < result.designs[0].result.edp
    assert "not searched" in result.designs[-1].error


def test_running_out_of_memory_leaves_a_valid_bound():
    shape = {"N": 32, "C": 256, "M": 256, "P": 56, "Q": 56, "R": 5, "S": 5}
    task = Task(shipped()["simba_conv"], nest_of("conv", shape))
    (best,), _ = searched(task)
    (found,), search = searched(task, most_bytes=600_000)
    assert search.ran_out_of_memory
    assert not search.is_complete
    assert search.bound() <= np.prod(best) <= np.prod(found) * (1 + 1e-9)


def test_too_many_spatial_choices_are_refused():
    wide = [level | {"mesh": 4096} if "mesh" in level else level for level in LOOSE]
    with pytest.raises(ValueError, match=r"Cores: .*too many ways|Lanes: .*too many ways"):
        es.map(*HUGE, wide)


@pytest.mark.slow
def test_the_search_under_sanitizers(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    script = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        import numpy as np
        from test_mapper_search import HUGE, LOOSE, es, searched, small_task
        rng = np.random.default_rng(0)
        for at in range(300):
            try:
                searched(small_task(rng, bool(at % 2), 10**9), keeps_front=True)
            except ValueError:
                pass
        es.map(*HUGE, LOOSE, time_limit=2)
        print(es.map("resnet18", arch="simba", model="factorflow").optimal)
    """
    compiler = "gcc -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "EINSMITH_CC": compiler}
    assert run_python(script, 600, EINSMITH_CACHE_DIR=tmp_path, **settings).stdout == "True\n"


def test_a_stopped_sweep_leaves_the_later_designs_out():
    designs = es.map("resnet18", sweep={"DRAM.read_bw": range(1, 200)}, time_limit=0).designs
    assert len(designs[0].result.layers) == 21
    assert {x.error for x in designs[1:]} == {"layer conv1: not searched: time ran out"}


def test_time_that_is_left_goes_to_the_unproved(monkeypatch, set_threads):
    """On this clock a search's every look takes a second, and the first layer needs the most."""
    set_threads(1)
    looks = itertools.count()
    monkeypatch.setattr(solving, "perf_counter", lambda: next(looks))
    monkeypatch.setattr(searching, "_SLICE", 300)
    sizes = {"i": 360, "j": 240, "k": 720} | {x: at + 2 for at, x in enumerate("abcdefgh")}
    text = "\n".join(
        [
            "t[i,j] = sum(u[i,k] * v[k,j])",
            *(f"y{x}[{x}] = p{x}[{x}] * q{x}[{x}]" for x in "abcdefgh"),
        ]
    )
    assert es.map(text + "\nz[] = sum(t[i,j])", sizes, "simba", time_limit=10**9).optimal
    needed = next(looks)
    assert es.map(text + "\nz[] = sum(t[i,j])", sizes, "simba", time_limit=2 * needed).optimal


def test_paddings_past_a_limit_are_not_called_tried(monkeypatch):
    monkeypatch.setattr(spatial, "MAX_CHOICES", 12)
    result = es.map("gemm", {"m": 167, "k": 61, "n": 31}, pad=True)
    assert "past a limit" in result.notes[-1]
    assert all(es.map("gemm", sizes, remainders=False).edp >= result.edp for sizes in result.tried)
