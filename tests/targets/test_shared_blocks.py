"""The threads of one L3 share their packed blocks of B, and no bit of the result changes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from exports import STRICT, run

from einsmith.export import cpu as cpu_export
from einsmith.export.folder import Destination
from einsmith.export.package import write_export
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.ir.dtypes import as_dtype
from einsmith.planning.plan import Launch, map_children
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, Policy
from einsmith.runtime.cpu import native
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.target import CpuTarget

# Small caches give small problems many blocks.
MACHINE = replace(machine.this_machine(), l2_bytes=64 << 10, l3_bytes=16 << 20, l3_cores=8)
PROBLEMS = [
    ("ik,jk->ij", "i=301 j=99 k=801", "float64"),
    ("aebf,fdec->cabd", "a=19 b=17 c=9 d=11 e=33 f=31", "float64"),
    ("bik,bjk->bij", "b=3 i=200 j=50 k=600", "complex128"),
]


def plan_of(text, sizes, dtype, threads=16, on=MACHINE):
    workload = make_problem(text, parse_sizes(sizes)).workload(as_dtype(dtype))
    return make_plan(workload, {}, CpuTarget(on, threads), ALWAYS_KERNELS)


def with_schedules(plan, **changes):
    def changed(node):
        if isinstance(node, Launch):
            return replace(node, schedule=replace(node.schedule, **changes))
        return map_children(node, changed)

    return replace(plan, root=changed(plan.root))


def operands_for(plan, seed=0):
    rng, layouts = np.random.default_rng(seed), [plan.layouts[x] for x in plan.arguments[:2]]
    return [rng.random((*x.shape, x.dtype.itemsize // 8)).view(x.dtype)[..., 0] for x in layouts]


def result_of(plan, operands):
    shape, _, dtype = plan.layouts[plan.arguments[2]]
    CpuExecutor(plan).run(*operands, out := np.full(shape, np.nan, dtype))
    return out


@pytest.mark.parametrize(("text", "sizes", "dtype"), PROBLEMS)
def test_the_bits_are_those_of_threads_that_each_pack(text, sizes, dtype):
    plan = plan_of(text, sizes, dtype)
    assert plan.launches[0].schedule.shared_bytes
    # One thread turns up, or three; or most blocks find their slot taken.
    variants = [{}, {"threads": 1}, {"threads": 3}, {"shared_bytes": 64 << 10}]
    for seed in range(2):  # Nothing may be left over from other operands.
        operands = operands_for(plan, seed)
        alone = result_of(with_schedules(plan, shared_bytes=0), operands)
        np.testing.assert_allclose(alone, np.einsum(text, *operands, optimize=True))
        for changes in variants:
            assert np.array_equal(result_of(with_schedules(plan, **changes), operands), alone)


def test_callers_that_meet_do_not_see_each_others_blocks():
    plan = plan_of(*PROBLEMS[0])
    operands = [operands_for(plan, seed) for seed in range(4)]
    expected = [result_of(plan, x) for x in operands]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda x: result_of(plan, x), operands * 3))
    assert all(map(np.array_equal, results, expected * 3))


def test_threads_on_several_l3s():
    plan = plan_of(*PROBLEMS[0])
    operands = operands_for(plan)
    expected, l3_map = result_of(plan, operands), native._libraries["interpreter"].l3_map
    real = l3_map[:]
    try:
        l3_map[:] = [1, *range(len(real) - 1)]  # Each core has an L3 of its own.
        assert all(np.array_equal(result_of(plan, operands), expected) for _ in range(5))
    finally:
        l3_map[:] = real


def test_sharing_cuts_the_packing_and_stays_within_half_an_l3():
    problem = "ik,jk->ij", "i=1000 j=1000 k=4000", "float64"
    shared, alone = (
        plan_of(*problem, 64, replace(MACHINE, l2_bytes=1 << 20, l3_cores=x)).launches[0].schedule
        for x in (8, 1)
    )
    assert alone.shared_bytes == 0 < shared.shared_bytes <= MACHINE.l3_bytes // 2
    assert shared.packing_share < 0.75 * alone.packing_share
    assert shared.groups[1].task_stride == 1


def test_cores_are_numbered_by_their_l3(tmp_path, monkeypatch):
    for core in range(8):  # Each core's second hardware thread is numbered four further on.
        (folder := tmp_path / f"cpu{core}/cache/index3").mkdir(parents=True)
        (folder / "shared_cpu_map").write_text(f"00000000,000000{'cc' if core & 2 else '33'}\n")
    monkeypatch.setattr(machine, "_CORES", tmp_path)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert machine.l3_numbers() == [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_export_shares_too(is_dynamic, tmp_path, monkeypatch, library_kernels):
    monkeypatch.setattr(cpu_export, "this_machine", lambda: MACHINE)
    problem = make_problem(PROBLEMS[0][0], parse_sizes(PROBLEMS[0][1]))
    write_export(
        problem,
        as_dtype("float64"),
        None,
        Policy(fixes_shape=not is_dynamic),
        16,
        Destination(tmp_path, "f"),
    )
    assert "publish_block" in (tmp_path / "f.c").read_text()
    flags = ["-O1", "-march=native", "-fopenmp", *STRICT]
    run(tmp_path, "gcc", *flags, "f.c", "f_test.c", "-o", "test", "-lm")
    for threads in ("1", "3", "20"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert "passed" in run(tmp_path, "./test")
