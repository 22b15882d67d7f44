"""A parallel loop, built by hand, means the same to every reader of a plan."""

import signal

import numpy as np
import pytest
from exports import Export
from plans import plan_for

from einsmith.frontends.problem import make_problem
from einsmith.planning import planner
from einsmith.planning.loops import tile_of
from einsmith.planning.plan import Loop, nodes_in
from einsmith.reports.explanation.cpu import explain_for_cpu
from einsmith.runtime.cpu.executor import host_executor

SIZES = {"b": 5, "i": 37, "j": 9, "k": 3, "l": 21}
CHAIN = "bij,jk,bkl->bil"


@pytest.fixture(autouse=True)
def tiled_by_hand(monkeypatch):
    """Tiles of b and i are shared out, and each has a loop over l inside."""

    def sliced(slicer, statements, may_reorder):
        loops, own = slicer._loops, {statements[0].output.tensor}

        def tile_body(outer):
            def body(inner):
                return slicer._arrange(tile_of(statements, outer | inner, own, loops.tensors))

            return loops.in_order({"l": 8}, body)

        return loops.parallel({"b": 2, "i": 8}, tile_body)

    monkeypatch.setattr(planner.Slicer, "sliced", sliced)


def operands(sizes, dtype):
    rng, labels = np.random.default_rng(0), CHAIN.split("->")[0].split(",")
    return [rng.integers(-3, 4, [sizes[x] for x in y]).astype(dtype) for y in labels]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_share_the_tiles_and_their_remainders(threads):
    plan = plan_for(make_problem(CHAIN, SIZES), "float64", threads=threads)
    loop = next(x for x in nodes_in(plan.root) if isinstance(x, Loop))
    assert (loop.threads, loop.tiles) == (threads, 15)
    assert {x.schedule.threads for x in plan.launches} == {1}
    arrays, result = operands(SIZES, "float64"), np.full((5, 37, 21), np.nan)
    host_executor(plan).run(*arrays, result)
    assert np.array_equal(result, np.einsum(CHAIN, *arrays))
    assert ("threads share" in explain_for_cpu(plan)) == (threads > 1)


def test_tiles_run_in_order_where_a_step_needs_python():
    plan = plan_for(make_problem(CHAIN, SIZES), "float64")
    layouts = {x: plan.layouts[x]._replace(dtype=np.dtype(">f8")) for x in plan.workload.inputs}
    plan = planner.make_plan(plan.workload, layouts, plan.target, plan.policy)
    assert not any(x.threads for x in nodes_in(plan.root) if isinstance(x, Loop))
    arrays, result = operands(SIZES, ">f8"), np.empty((5, 37, 21))
    host_executor(plan).run(*arrays, result)
    assert np.array_equal(result, np.einsum(CHAIN, *arrays))


def test_ctrl_c_stops_a_tile():
    sizes = {"b": 4, "i": 8, "j": 2, "k": 2, "l": 8 * 10**11}
    plan = plan_for(make_problem(CHAIN, sizes), "float64")
    layouts = {x: plan.layouts[x] for x in plan.arguments}
    layouts = {x: y._replace(strides=(0,) * len(y.shape)) for x, y in layouts.items()}
    run = host_executor(planner.make_plan(plan.workload, layouts, plan.target, plan.policy)).run
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            run(*[np.zeros(64) for _ in range(4)])
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.slow
def test_an_export_shares_them_too(tmp_path):
    export = Export(tmp_path, make_problem(CHAIN, SIZES))
    assert "schedule(dynamic)" in (tmp_path / "f.c").read_text()
    export.self_test()
