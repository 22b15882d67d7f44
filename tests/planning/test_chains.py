"""Chains run in tiles that stay in cache, and mean what they meant."""

import random
import tracemalloc

import numpy as np
import opt_einsum
import pytest
from exports import Export
from plans import plan_for

import einsmith as es
from einsmith.bench.generators.chains import chains
from einsmith.frontends.formula import make_formula
from einsmith.frontends.problem import make_problem
from einsmith.ir.evaluate import evaluate
from einsmith.planning import slicing, tuned
from einsmith.planning.buffers import bytes_of
from einsmith.planning.chains import search, tiles
from einsmith.planning.order import Strategy
from einsmith.planning.plan import Buffer, Loop, nodes_in
from einsmith.planning.target import Policy
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu.executor import host_executor
from einsmith.targets.cpu.choices import CpuProductChoice
from einsmith.tuning.harness import TimingHarness


def parallel_loops(plan):
    return [node for node in nodes_in(plan.root) if isinstance(node, Loop) and node.threads]


@pytest.fixture
def any_tiles(monkeypatch):
    """Tiles the smallest chains, in a way that is drawn at random."""
    draw, priced = random.Random(0), tiles.Tiler._priced

    def at_random(*arguments):
        run = priced(*arguments)
        return run and run._replace(traffic_cycles=-draw.random() * len(run.members) * 1e9)

    monkeypatch.setattr(slicing, "_LEAST_CHAIN", 0)
    monkeypatch.setattr(search, "LEAST_STEP_CYCLES", 1e-3)
    monkeypatch.setattr(search.ChainPlanner, "_exact_cycles", lambda _, choice: choice.cycles)
    monkeypatch.setattr(tiles, "_CACHE_SHARES", (1e-4, 1e-3, 1))
    monkeypatch.setattr(tiles.Tiler, "_priced", at_random)
    plan_cache.clear()
    yield
    plan_cache.clear()


def random_network(rng):
    operands = rng.integers(3, 6)
    tensors = [[] for _ in range(operands + 1)]
    for label in "abcdefg"[: rng.integers(3, 8)]:
        for at in rng.choice(operands + 1, rng.choice([1, 2, 2, 2, 3]), replace=False):
            tensors[at].append(label)
    tensors[-1] = [x for x in tensors[-1] if any(x in own for own in tensors[:-1])]
    tensors[0] += tensors[0][:1] * (rng.random() < 0.2)
    sizes = {x: rng.choice([1, 2, 3, 5, 8, 13]) for x in "abcdefg"}
    *inputs, output = ("".join(rng.permutation(x)) for x in tensors)
    arrays = [rng.integers(-2, 3, [sizes[x] for x in own]).astype(float) for own in inputs]
    if arrays[1].ndim and rng.random() < 0.2:
        arrays[1] = np.broadcast_to(arrays[1][:1], arrays[1].shape)
    return f"{','.join(inputs)}->{output}", [np.flip(x.T.copy().T) for x in arrays[:1]] + arrays[1:]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)])
def test_random_networks_agree_with_numpy(seeds, any_tiles):
    for seed in seeds:
        text, arrays = random_network(np.random.default_rng(seed))
        expected = np.einsum(text, *arrays, optimize=True)
        assert np.array_equal(es.einsum(text, *arrays), expected), text
        out = np.ones_like(expected, shape=np.shape(expected))
        es.contract(text, *arrays, out=out, alpha=2, beta=3)
        assert np.array_equal(out, 2 * expected + 3), text


PROGRAMS = [
    "t[i,k] = sum(x[i,j] * w[j,k])\ny[a,b] = sum(t[a,c] * v[c,b])",
    "t[i,k] = sum(x[i,j] * w[j,k])\ny[j,k] = sum(t[i,k] * x[i,j]) + w[j,k]",
    "t[i,k] = sum(x[i,j] * w[j,k])\ny[i,k] += sum(t[i,j] * t[k,j])",
    "t[i,k] = sum(x[i,j] * w[j,k])\ny[i,k] = sum(t[i,j] * t[j,k])",
    "t[i,k] = sum(x[i,j] * w[j,k])\nu[j,k] = sum(t[i,k] * x[i,j])\ny[i,j] = sum(t[i,k] * u[j,k])",
    "t[i,k] = sum(x[i,j] * w[j,k])\nu[i,j] = sum(t[i,k] * v[k,j])\ny[j,k] = sum(u[i,j] * t[i,k])",
    "t[i,k] = sum(x[i,j] * w[j,k])\nx[i,j] += sum(t[i,k] * w[j,k])\ny[i] = sum(x[j,i] * t[i,j])",
    "t[i,k] = sum(x[2*i,j] * w[j,k])\nt[i,k] += v[k,i]\ny[i,j] = sum(t[i,k] * w[j,k] * v[i,j])",
]


@pytest.mark.parametrize("text", PROGRAMS)
def test_programs_agree_with_the_evaluator(text, any_tiles):
    problem = make_formula(text, {x: 11 for x in "ijkabc" if f"{x}]" in text or f"[{x}" in text})
    rng, tiled = np.random.default_rng(0), 0
    for threads in (1, 2, 3, 5):
        plan = plan_for(problem, "float64", threads=threads)
        workload, tiled = plan.workload, tiled + bool(parallel_loops(plan))
        arrays = {x: rng.integers(-2, 3, plan.layouts[x].shape) * 1.0 for x in plan.arguments}
        expected = evaluate(
            workload.program, workload.sizes, {x: arrays[x] for x in workload.inputs}
        )
        host_executor(plan).run(*arrays.values())
        assert np.array_equal(arrays["y"], expected[-1])
    assert tiled or text not in PROGRAMS[:2]


def test_an_absent_operand_skips_its_steps_in_a_tile(any_tiles, library_kernels):
    text = "t[i,k] = sum(x[i,j] * w[j,k])\ny[j,k] = sum(t[i,k] * v[i,j]) + b[j,k]"
    kernel, ones = es.compile(text, dict.fromkeys("ijk", 11)), np.ones((11, 11))
    assert "threads share" in kernel.explain() or es.get_num_threads() == 1
    assert np.array_equal(kernel(x=None, w=ones, v=ones * np.nan, b=ones), ones)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["ij,jk,kl->il", "io,ij,ik->ojk"])
def test_exports(text, any_tiles, tmp_path):
    sizes = {x: n for x, n in zip("ijklo", (67, 9, 5, 7, 3), strict=True) if x in text}
    export = Export(tmp_path, make_problem(text, sizes))
    assert "es_next_pass" in (tmp_path / "f.c").read_text()
    export.self_test()


def test_a_batch_of_small_chains_needs_no_large_intermediate():
    for name, problem in chains(0):
        if name in ("elements", "galerkin", "bilinear", "bilinear3"):
            plan = plan_for(problem, problem.drawn.dtype, policy=Policy())
            buffers = [node for node in nodes_in(plan.root) if isinstance(node, Buffer)]
            assert parallel_loops(plan)
            assert max(bytes_of(buffer, plan.layouts) for buffer in buffers) <= 4 << 20


def test_a_sum_over_tiles_repeats_bit_for_bit_in_little_memory():
    x, y, z = np.random.default_rng(0).normal(size=(3, 30_000, 16))
    first = es.einsum("ni,nj,nk->ijk", x, y, z)
    tracemalloc.start()
    try:
        assert all(np.array_equal(es.einsum("ni,nj,nk->ijk", x, y, z), first) for _ in range(5))
        assert tracemalloc.get_traced_memory()[1] < 30_000 * 16 * 16 * 8 / 4
    finally:
        tracemalloc.stop()
    assert np.allclose(first, np.einsum("ni,nj,nk->ijk", x, y, z, optimize="optimal"))


def test_a_given_path_is_kept():
    problem = make_problem("ni,oij,nj->no", {"n": 20_000, "i": 24, "j": 8, "o": 20})
    plan = plan_for(problem, "float32", policy=Policy(Strategy(steps=((1, 2), (0, 1)))))
    assert {x.tensor for x in plan.launches[0].statement.factors} == {"x1", "x2"}


def test_a_short_chain_is_not_searched(monkeypatch):
    monkeypatch.setattr(search.ChainPlanner, "_finalists", None)
    plan = plan_for(make_problem("ij,jk,kl->il", dict.fromkeys("ijkl", 100)), "float64")
    assert len(plan.launches) == 2


def test_a_chain_that_is_near_its_floor_is_not_searched(monkeypatch):
    monkeypatch.setattr(search.ChainPlanner, "_finalists", None)
    assert plan_for(make_problem("ij,jk,kl->il", dict.fromkeys("ijkl", 256)), "float64").launches


def test_opt_einsum_never_waits_for_a_search(monkeypatch):
    monkeypatch.setattr(search, "ChainPlanner", None)
    x, d = np.ones((20_000, 6, 6)), np.ones((8, 6))
    assert (opt_einsum.contract("eij,ai,bj->eab", x, d, d, backend="einsmith") == 36).all()


def test_tiles_get_no_credit_for_an_operand_that_is_read_once():
    sizes = {"c": 4, "f": 66, "d": 3, "b": 25, "g": 2, "e": 21, "a": 123}
    plan = plan_for(make_problem("c,fdb,ged,gbafe->gacb", sizes), "float64", threads=1)
    assert not parallel_loops(plan)


def test_a_tiled_plan_is_tuned_and_profiled(monkeypatch, tmp_path):
    """A tile is a tiny share of the call, and is tuned for all its turns. One challenger wins."""
    calls = {}

    def seconds(self, call, repeats):
        return 1e-3 if calls.setdefault(call, len(calls)) == 1 else 2e-3

    monkeypatch.setattr(TimingHarness, "seconds", seconds)
    monkeypatch.setattr(tuned, "store_folder", lambda: tmp_path)
    monkeypatch.setattr(CpuProductChoice, "neighbours", lambda *_: [{"flips_prefetch": True}])
    kernel = es.compile("ni,nj,nk,kl->ijl", {"n": 100_000, "i": 16, "j": 16, "k": 16, "l": 16})
    steps = kernel.tune(600).data["steps"]
    assert "tile_" in steps[-1]["statement"]
    assert all(trial["correct"] for step in steps for trial in step["trials"])
    assert kernel.explain().data["tuned_steps"] == 1
    x = np.ones((100_000, 16))
    with es.profile() as profile:
        assert (kernel(x, x, x, x[:16]) == 1_600_000).all()
    assert "ni,nj,nk,kl->ijl" in str(profile)
    plan_cache.clear()
