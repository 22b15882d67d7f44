"""Small products: exact beside NumPy, and the same bits by every way of calling."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import standalone
from support import (
    FLOATS,
    NO_COMPILER,
    random_pair,
    reference,
    run_python,
    seeds,
    small_integers,
    with_random_strides,
)

import einsmith as es
from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import parse
from einsmith.ir.layouts import Layout
from einsmith.planning.plan import Plan
from einsmith.planning.view import make_view
from einsmith.runtime import plan_cache
from einsmith.runtime.scales import Scales
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.small.schedule import small_schedule


def plans():
    return [x for x in plan_cache.entries.values() if isinstance(x, Plan)]


def load(dtype):
    """The first small call of a type is planned, which loads its kernel."""
    es.einsum("ij,jk", *np.ones((2, 9, 9), dtype))
    plan_cache.clear()


def route_of(call):
    with es.profile() as report:
        result = call()
    (row,) = report._tallies.read()[0]
    return row[0].route, result


def random_floats(rng, shape, dtype):
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    array = np.asarray(values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)
    if array.ndim and rng.random() < 0.1:
        return np.broadcast_to(array[:1], shape)
    return with_random_strides(rng, array) if rng.random() < 0.6 else array


@seeds(1, 20)
@pytest.mark.parametrize("dtype", FLOATS)
def test_small_products_are_exact(seed, dtype, set_threads):
    rng = np.random.default_rng([seed, FLOATS.index(dtype)])
    set_threads(3)
    load(dtype)
    for _ in range(150):
        text, shapes = random_pair(rng, 100_000)
        a, b = (with_random_strides(rng, small_integers(rng, x, dtype)) for x in shapes)
        expected, result = reference(text, a, b), es.einsum(text, a, b)
        assert np.array_equal(result, expected), (text, shapes)
        assert result.dtype == dtype
        assert result.flags.c_contiguous
        assert isinstance(result, np.ndarray) == bool(expected.ndim)
        out = with_random_strides(rng, old := small_integers(rng, expected.shape, dtype))
        es.contract(text, a, b, alpha=2, beta=-1, out=out)
        assert np.array_equal(out, 2 * expected - old), (text, shapes)


@seeds(1, 20)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_way_of_calling_gives_the_same_bits(seed, dtype):
    rng, routes = np.random.default_rng([seed, FLOATS.index(dtype)]), set()
    load(dtype)
    for _ in range(80):
        text, shapes = random_pair(rng, 300_000)
        a, b = (random_floats(rng, x, dtype) for x in shapes)
        x, y, z = ([ord(c) for c in part] for part in text.replace("->", ",").split(","))
        plan_cache.clear()
        cold = es.einsum(text, a, b)
        was_planned = bool(plans())
        route, profiled = route_of(lambda: es.einsum(text, a, b))  # noqa: B023
        others = [profiled, es.einsum(text, a, b), es.einsum(text, a, b)]
        routes.add(route)
        assert was_planned == (route not in ("small", "numpy")), (text, shapes)
        if route != "numpy":
            sizes = dict(zip(text.split("->")[0].replace(",", ""), a.shape + b.shape, strict=True))
            planned_route, planned = route_of(lambda: es.einsum(text, a, b, order="C"))  # noqa: B023
            assert planned_route == route, (text, shapes)
            others += [planned, es.einsum(a, x, b, y, z)]
            if route == "small":
                kernel = es.compile(text, sizes, dtype=dtype)
                others += [kernel(a, b), kernel(a, b)]
        assert all(other.tobytes() == cold.tobytes() for other in others), (text, shapes)
    assert {"small", "numpy"} <= routes


def test_tensordot_and_sublists_need_no_plan():
    rng = np.random.default_rng(0)
    load("float64")
    for _ in range(300):
        ranks = rng.integers(0, 5, 2)
        count = rng.integers(min(ranks) + 1)
        x, y = (rng.permutation(rank)[:count].tolist() for rank in ranks)
        a_shape, b_shape = (rng.integers(1, 5, rank) for rank in ranks)
        b_shape[y] = a_shape[x]
        a, b = (small_integers(rng, shape, float) for shape in (a_shape, b_shape))
        expected = np.tensordot(a, b, (x, y))
        for axes in ((x, y), [tuple(x), [axis - b.ndim for axis in y]]):
            assert np.array_equal(es.tensordot(a, b, axes), expected)
        a_labels, b_labels = np.arange(a.ndim) + 900, np.arange(b.ndim) + 1000
        b_labels[y] = a_labels[x]
        assert np.array_equal(es.einsum(a, a_labels.tolist(), b, b_labels.tolist()), expected)
    assert not plans()


@pytest.mark.parametrize("n", [3, 12])
def test_what_is_unusual_or_wrong_is_still_checked(n):
    load("float64")
    a, row = np.arange(n * n * 1.0).reshape(n, n), np.ones((1, n))
    for text, x, y in [("ij,jk", a, row), ("ii,ij", a, a), ("...j,jk", a, a), ("ij,kl->k", a, a)]:
        assert np.array_equal(es.einsum(text, x, y), np.einsum(text, x, y))
    assert np.array_equal(es.einsum(" aB , BA ", a, a), np.einsum("aB,BA", a, a))
    assert np.array_equal(es.einsum("i\ud800,\ud800k", a, a), a @ a)
    assert es.einsum("ij,jk", a[:, :0], a[:0]).tolist() == [[0] * n] * n
    for text in ["ij,jk->iz", "ij,jk->ii", "ijl,jk", "i,jk", "ij,jk-", "ij", "ij,jk,", "i1,1k"]:
        with pytest.raises(ValueError, match=r"operand|output"):
            es.einsum(text, a, a)
    with pytest.raises(ValueError, match="index 'j' has extent"):
        es.einsum("ij,jk", a, a[1:])
    with pytest.raises(ValueError, match="index '7' has extent"):
        es.einsum(a, [0, 7], a[1:], [7, 2])
    with pytest.raises(ValueError, match="negative"):
        es.einsum(a, [0, -1], a, [-1, 2])
    for axes in [
        ([0, 0], [0, 1]),
        ([0, 1], [0, 0]),
        ([0, 0], [0, 0]),
        ([2], [0]),
        ([0], []),
        3,
        -1,
    ]:
        with pytest.raises(ValueError, match="ax"):
            es.tensordot(a, a, axes)
    with pytest.raises(ValueError, match="has extent"):
        es.tensordot(a, row, 1)
    kernel = es.compile("ij,jk", {"i": n, "j": n, "k": n})
    assert np.array_equal([kernel(a, a), kernel(a, a)], [a @ a] * 2)
    with pytest.raises(ValueError, match="was compiled for"):
        kernel(a[1:], a)


def test_threads_and_a_forked_child_get_the_same_bits():
    code = """
        import os, numpy as np, einsmith as es
        from concurrent.futures import ThreadPoolExecutor
        es.set_num_threads(2)
        pairs = [np.random.default_rng(n).normal(size=(2, n, n)) for n in range(2, 84)]
        def products(_):
            return [es.tensordot(a, b, 1).tobytes() for a, b in pairs]
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(products, range(8))
        assert all(other == first for other in others)
        if not (child := os.fork()):
            os._exit(products(0) != first)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code)


def test_c_and_python_draw_the_limit_in_the_same_place():
    rng, routes = np.random.default_rng(0), set()
    load("float64")
    for _ in range(150):
        text, shapes = random_pair(rng, 150_000)
        a, b = (with_random_strides(rng, np.ones(shape)) for shape in shapes)
        eager, _ = route_of(partial(es.einsum, text, a, b))
        assert route_of(partial(es.contract, text, a, b, order="C"))[0] == eager, (text, shapes)
        routes.add(eager)
    assert {"small", "stream"} <= routes


def test_tiny_steps_of_a_chain_are_launches():
    matrices = small_integers(np.random.default_rng(0), (5, 3, 3), float)
    route, result = route_of(lambda: es.einsum("ab,bc,cd,de,ef", *matrices))
    assert route == "small"
    assert np.array_equal(result, np.linalg.multi_dot(matrices))


def test_tiny_calls_need_no_compiler_and_no_plan_and_others_fall_back():
    code = """
        import warnings, numpy as np, einsmith as es
        from einsmith.runtime import plan_cache
        warnings.simplefilter("error")
        a, big = np.full((3, 3), 2.0), np.ones((20, 20))
        for _ in range(2):
            assert es.einsum("ij,jk", a, a)[0, 0] == es.tensordot(a, a, 1)[0, 0] == 12
        assert not plan_cache.entries
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert es.einsum("ij,jk", big, big)[0, 0] == es.tensordot(big, big, 1)[0, 0] == 20
        assert len(caught) == 1
    """
    run_python(code, EINSMITH_CC=NO_COMPILER)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        pytest.param(build, dtype, marks=[pytest.mark.slow] * (not is_quick))
        for build in standalone.BUILDS
        for dtype in FLOATS
        for is_quick in [(build, dtype) in (("avx2", "float32"), ("neon", "complex64"))]
    ],
)
def test_the_kernel_keeps_to_its_memory_on_every_instruction_set(build, dtype, tmp_path):
    machine, cases = Machine("test", standalone.instruction_set(build)), []
    rng = np.random.default_rng(FLOATS.index(dtype))
    for _ in range(200):
        text, shapes = random_pair(rng, 10_000)
        a, b = (with_random_strides(rng, small_integers(rng, x, dtype)) for x in shapes)
        product, scales = reference(text, a, b), Scales(*rng.choice([[1, 0], [1, 0], [2, -1]]))
        out = with_random_strides(rng, small_integers(rng, product.shape, dtype))
        equation = bind(parse(text), shapes)
        statement = equation.statement([a.dtype] * 2, [False] * 2, a.dtype)
        arrays = {"x0": a, "x1": b, "out": out}
        layouts = {name: Layout(x.shape, x.strides, x.dtype) for name, x in arrays.items()}
        schedule = small_schedule(make_view(statement, equation.sizes, layouts), machine, 1)
        expected = scales.alpha * product + scales.beta * out
        threads = int(rng.integers(1, 5))
        cases.append(
            standalone.Case(replace(schedule, threads=threads), (a, b, out), expected, scales)
        )
    assert standalone.check(build, cases, tmp_path) == {"small"}


@pytest.mark.parametrize("n", [5, 12, 120])
def test_a_hot_call_into_out_keeps_its_bits_and_its_checks(n):
    a, b, out = np.random.default_rng(n).normal(size=(3, n, n))
    plan_cache.clear()
    results = [es.einsum("ij,kj->ik", a, b, out=out).copy() for _ in range(3)]
    assert np.allclose(out, a @ b.T)
    assert all(np.array_equal(x, out) for x in results)
    assert np.allclose(es.einsum("ij,kj->ik", a, b, out=a), out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        es.einsum("ij,kj->ik", a, b, out=out)


def test_tiny_calls_that_are_planned_keep_their_bits_once_hot():
    rng = np.random.default_rng(0)
    for dtype in FLOATS * 100:
        text, shapes = random_pair(rng, 128)
        a, b, c = (random_floats(rng, x, dtype) for x in (*shapes, ()))
        for arguments in [(text, a, b), (text.replace("->", ",->"), a, b, c)]:
            cold, hot = (es.einsum(*arguments, order="C").tobytes() for _ in range(2))
            assert cold == hot, (text, shapes)
