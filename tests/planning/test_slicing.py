"""Slicing keeps intermediates under a limit, and changes no result."""

import math
import string
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import plan_for, run_on_numpy
from support import run_python, seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.frontends.problem import make_problem
from einsmith.planning import slicing
from einsmith.planning.buffers import bytes_of
from einsmith.planning.order import Strategy, strategy_from
from einsmith.planning.plan import Buffer, Loop, nodes_in
from einsmith.planning.target import Policy
from einsmith.runtime import plan_cache, targets


def random_network(rng):
    """Its indices may be on one operand, or on several, and may be kept."""
    letters = string.ascii_lowercase[: rng.integers(4, 9)]
    sizes = {x: int(rng.choice([1, 2, 3, 5, 6, 7, 9])) for x in letters}
    terms = [
        "".join(rng.permutation(list(letters))[: rng.integers(1, 5)])
        for _ in range(rng.integers(3, 7))
    ]
    used = sorted(set("".join(terms)))
    text = f"{','.join(terms)}->{''.join(rng.permutation(used)[: rng.integers(0, 4)])}"
    return text, {x: sizes[x] for x in used}


def temporaries(plan):
    buffers = [node for node in nodes_in(plan.root) if isinstance(node, Buffer)]
    return [plan.layouts[name] for buffer in buffers for slot in buffer.slots for name in slot]


def has_loop(plan):
    return any(isinstance(node, Loop) for node in nodes_in(plan.root))


def limited(limit):
    return Policy(strategy_from(("greedy", limit)))


@pytest.mark.parametrize("dtype", ["float64", "float16", "object"])
@seeds(1, 20)
def test_a_limit_is_kept_and_changes_no_result(dtype, seed):
    rng, loops = np.random.default_rng([seed, len(dtype)]), 0
    for _ in range(12 if dtype == "object" else 40):
        text, sizes = random_network(rng)
        problem, limit = make_problem(text, sizes), int(rng.choice([1, 4, 10, 30, 100]))
        if math.prod(sizes.values()) > 20_000:
            continue
        plan = plan_for(problem, dtype, policy=limited(limit))
        assert all(math.prod(x.shape) <= limit for x in temporaries(plan)), text
        loops += has_loop(plan)

        operands = [rng.integers(-1, 2, shape) for shape in problem.shapes]
        expected = np.einsum(text, *operands)
        given = [with_random_strides(rng, x.astype(dtype)) for x in operands]
        out = rng.integers(-3, 4, np.shape(expected))
        alpha, beta = [(1, 0), (2, 0), (-1, 3)][rng.integers(3)]
        got = es.contract(
            text, *given, alpha=alpha, beta=beta, out=out.astype(dtype), optimize=("greedy", limit)
        )
        assert_array_equal(got, np.asarray(alpha * expected + beta * out).astype(dtype), text)
    assert loops


def test_a_limit_is_kept_by_the_memory_that_a_call_takes():

    a, b, c = (
        small_integers(np.random.default_rng(0), (150, 150), np.dtype(float)) for _ in range(3)
    )
    arguments = "ai,aj,ak,ij,jk,ik->", a, b, c, a, b, c
    expected = es.einsum(*arguments)
    es.einsum(*arguments, optimize=("greedy", 40_000))
    tracemalloc.start()
    try:
        assert es.einsum(*arguments, optimize=("greedy", 40_000)) == expected
        assert tracemalloc.get_traced_memory()[1] < 4 * 40_000 * 8
    finally:
        tracemalloc.stop()


def test_a_long_chain_needs_few_steps_for_each_link():
    """Each large intermediate has a loop of its own, or the loops' turns would multiply."""
    links = 40
    letters = [chr(0x100 + at) for at in range(3 * links + 2)]
    top, bottom, middle = letters[: links + 1], letters[links + 1 : 2 * links + 2], letters[-links:]
    terms = [row[at] + middle[at] + row[at + 1] for at in range(links) for row in (top, bottom)]
    sizes = dict.fromkeys(top + bottom, 16) | dict.fromkeys(middle, 6)
    path = [(0, 1), *[(0, left) for left in range(2 * links - 2, 0, -1)]]
    strategy = Strategy(memory_limit=300, steps=tuple(path))
    plan = plan_for(make_problem(",".join(terms) + "->", sizes), "float64", policy=Policy(strategy))
    assert max(math.prod(x.shape) for x in temporaries(plan)) <= 300
    assert len(plan.steps) < 5 * links


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_sum_of_one_operand_is_sliced_however_it_is_written(target):
    sizes = {"i": 16384, "j": 4096, "k": 3}
    for problem in (
        make_problem("ijk,j->i", sizes),
        make_formula("y[i] = sum(a[i,j,k] * b[j])", sizes),
    ):
        plan = plan_for(problem, "float64", target)
        assert sum(x.bytes for x in temporaries(plan)[:1]) <= plan.target.traits.sum_bytes


@pytest.fixture
def little_memory(monkeypatch):
    plan_cache.clear()
    monkeypatch.setattr(targets, "usable_memory", lambda: 100_000)
    yield
    plan_cache.clear()


@pytest.mark.usefixtures("little_memory")
def test_what_would_not_fit_is_sliced_by_default():
    rng, sizes = np.random.default_rng(0), {"i": 300, "j": 301, "d": 5, "c": 4}
    q, k, v = (rng.random(shape) for shape in [(300, 5), (301, 5), (301, 4)])
    text = "s[i,j] = exp(sum(q[i,d] * k[j,d]))\nout[n,c] = sum(s[n,m] * v[m,c])"
    formula = make_formula(text, sizes | {"n": 300, "m": 301})
    assert max(x.bytes for x in temporaries(plan_for(formula, "float64"))) <= 100_000 / 8
    kernel = es.compile(text, formula.sizes)
    np.testing.assert_allclose(kernel(q=q, k=k, v=v), np.exp(q @ k.T) @ v)
    np.testing.assert_allclose(kernel(q=None, k=k, v=v), np.ones((300, 301)) @ v)
    assert not kernel(q=q * np.nan, k=k, v=None).any()


def test_a_writer_does_not_wait_for_its_reader_if_its_own_input_changes(monkeypatch):
    monkeypatch.setattr(
        slicing.Slicer,
        "_limit",
        lambda self, writer, _: 16 if writer.output.tensor == "t" else math.inf,
    )
    text = "t[i,j] = sum(y[i,k] * a[k,j])\ny[i,k] += a[i,k]\nz[i,k] = sum(t[i,j] * y[j,k])"
    a, y = np.random.default_rng(0).integers(-3, 4, (2, 6, 6)).astype(float)
    expected, arrays = y @ a @ (y + a), {"y": y, "a": a, "z": np.empty((6, 6))}
    run_on_numpy(make_formula(text, dict.fromkeys("ijk", 6)).workload(np.dtype(float)), arrays)
    assert_array_equal(arrays["z"], expected)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("side", [60, 63, 70])
def test_intermediates_that_fit_alone_are_sliced_if_they_do_not_fit_together(side):
    vectors = [np.arange(side * 2).reshape(side, 2) % 3 - 1.0] * 8
    text, path = "ia,ja,ib,jb,ic,jc,id,jd->", [(0, 1)] * 7
    policy = Policy(strategy_from(path))
    sizes = {"i": side, "j": side} | dict.fromkeys("abcd", 2)
    plan = plan_for(make_problem(text, sizes), "float64", policy=policy)
    assert bytes_of(plan.root, plan.layouts) <= 100_000 * 2 / 3
    assert es.einsum(text, *vectors, optimize=path) == np.einsum(text, *vectors, optimize=True)


def test_a_limit_that_would_take_for_ever_is_refused():
    a = np.ones((3000, 3000))
    with pytest.raises(ValueError, match=r"within 1 elements takes .* raise the limit"):
        es.einsum("ai,aj,ak,ij,jk,ik->", a, a, a, a, a, a, optimize=("greedy", 1))


@pytest.mark.slow
def test_a_thread_with_a_small_stack_takes_many_operands():
    run_python("""
        import threading, numpy as np, einsmith as es
        operands, results = [np.ones(300)] * 9000, []
        call = lambda: results.append(es.einsum(",".join("i" * len(operands)) + "->", *operands))
        call()
        threading.stack_size(64 << 10)
        (thread := threading.Thread(target=call)).start()
        thread.join()
        assert results == [300, 300]
    """)


def test_ctrl_c_stops_a_loop_of_short_launches():
    run_python(
        """
        import os, signal, threading, numpy as np, einsmith as es
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a = np.ones((3000, 3000))
        es.einsum("ij,jk,kl,li", *[a[:600, :600]] * 4), es.einsum("ij,j", a, a[0])
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            while True:
                es.einsum("ai,aj,ak,ij,jk,ik->", a, a, a, a, a, a, optimize=("greedy", 3000))
        except KeyboardInterrupt:
            pass
    """,
        timeout=60,
    )
