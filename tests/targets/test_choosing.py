"""The cost model's choices are sound on any machine, and right on the benchmark problems."""

import numpy as np
import pytest
from plans import plan_for
from support import shared_file

import einsmith as es
from einsmith.bench.suites import SUITES, suite
from einsmith.bench.worker import make_operands
from einsmith.frontends.cases import read_cases
from einsmith.frontends.problem import make_problem
from einsmith.runtime import targets
from einsmith.runtime.cpu import native
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import OperandAccess


def schedules(problem, dtype="float64", threads=2):
    return [
        x.schedule for x in plan_for(problem, dtype, threads=threads).launches if x.route != "pad"
    ]


@pytest.mark.parametrize(
    ("text", "sizes", "family"),
    [
        ("ik,kj->ij", {"i": 500, "j": 500, "k": 500}, "gemm"),
        ("ij,ij->ij", {"i": 500, "j": 500}, "stream"),
        ("ij,j->i", {"i": 500, "j": 500}, "stream"),
        ("ij->j", {"i": 500, "j": 500}, "stream"),
        ("bik,bkj->bij", {"b": 50_000, "i": 2, "j": 2, "k": 2}, "stream"),
        ("ik,kj->ij", {"i": 30, "j": 30, "k": 30}, "small"),
    ],
)
def test_the_family_suits_the_problem(text, sizes, family):
    assert schedules(make_problem(text, sizes))[0].family == family


def test_a_contiguous_operand_streams_in_place():
    (schedule,) = schedules(make_problem("ij,ij->ij", {"i": 500, "j": 500}))
    assert schedule.access == (OperandAccess.IN_PLACE, OperandAccess.IN_PLACE)


def test_two_tensors_that_want_different_axes_innermost_each_get_a_run():
    (schedule,) = schedules(make_problem("ij,ji->ij", {"i": 3000, "j": 3000}))
    assert min(schedule.groups[0].blocks) >= 16


@pytest.mark.parametrize("threads", [2, 6, 16])
@pytest.mark.parametrize(
    "sizes", [(3000, 3000, 3000), (8, 8, 10**7), (10**6, 8, 64), (64, 10**6, 8)]
)
def test_large_problems_use_every_thread(sizes, threads):
    problem = make_problem("ik,kj->ij", dict(zip("ijk", sizes, strict=True)))
    assert schedules(problem, threads=threads)[0].threads == threads


@pytest.mark.parametrize(
    "l2_bytes", [256 << 10, pytest.param(2 << 20, marks=pytest.mark.slow), 16 << 20]
)
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "complex128"])
def test_scratch_memory_keeps_its_bound(dtype, l2_bytes, monkeypatch):
    from dataclasses import replace

    monkeypatch.setattr(targets, "this_machine", lambda: replace(this_machine(), l2_bytes=l2_bytes))
    programs = ("stencils", "elements", "pairs", "attention")  # Their loop nests have no tables.
    for case in (x for name in SUITES if name not in programs for x in suite(name, 0)[:48]):
        for schedule in schedules(case.problem, dtype, threads=1):
            native.load_kernels([schedule.key])
            tables = native.AddressTables(schedule)
            assert tables.scratch_bytes <= 10 << 20, case.name
            assert tables.bytes <= 2 << 20, case.name


def check_against_numpy(case, dtype):
    text, operands = str(case.problem.subscripts), make_operands(case.problem, dtype)
    expected = np.einsum(text, *operands, optimize=True)
    error = np.abs(es.einsum(text, *operands) - expected).max()
    assert error <= 200 * np.finfo(dtype).eps * np.abs(expected).max(), case.name


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["irregular", "shuffled", "random"])
def test_whole_results_on_the_benchmark_problems(name, dtype):
    for case in suite(name, 0):
        check_against_numpy(case, dtype)


def test_the_contractions_of_a_coupled_cluster_solve():
    for case in read_cases(shared_file("workloads/pyscf_ccsd.csv")):
        check_against_numpy(case, "float64")


def test_vectors_pass_over_a_very_short_fastest_axis():
    schedule = schedules(make_problem("fcd,c->fd", {"f": 5000, "c": 77, "d": 2}), "float32")[0]
    assert schedule.groups[schedule.vector_group].axes[0].name == "c"
