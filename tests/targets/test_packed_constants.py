"""A compiled kernel packs its constant once, and keeps that for as long as it lives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import small_integers

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.sizes import Size
from einsmith.planning.rewriting import line, substituted
from einsmith.planning.view import make_view
from einsmith.runtime.targets import this_cpu

LAYER = "y[m,p,q] = sum(x[c,p+r,q+s] * w[m,c,r,s])"
SIZES = {"m": 200, "c": 150, "p": 5, "q": 5, "r": 3, "s": 3}


def layer_for(seed):
    w = small_integers(np.random.default_rng(seed), (200, 150, 3, 3), "float32")
    kernel = es.compile(LAYER, SIZES, dtype="float32", constants={"w": w})
    return kernel, lambda x: np.einsum(
        "cpqrs,mcrs->mpq", sliding_window_view(x, (3, 3), (1, 2)), w, optimize=True
    )


def images(count):
    return small_integers(np.random.default_rng(9), (count, 150, 7, 7), "float32")


def test_kernels_with_one_plan_keep_their_own_constants():
    layers = [layer_for(seed) for seed in range(2)]
    assert "w packed once for all calls" in str(layers[0][0].explain())
    for x in images(2):
        for kernel, reference in layers:
            assert np.array_equal(kernel(x=x), reference(x))
            assert np.array_equal(kernel(x=np.asfortranarray(x)), reference(x))


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_first_call_without_its_input_spoils_nothing(reduction):
    rng = np.random.default_rng(0)
    x, w = (small_integers(rng, shape, "float32") for shape in ((90, 100), (200, 100)))
    text, sizes = f"y[n,m] = {reduction}(x[n,c] * w[m,c])", {"n": 90, "m": 200, "c": 100}
    kernel = es.compile(text, sizes, dtype="float32", constants={"w": w})
    assert "w packed once for all calls" in str(kernel.explain())
    assert not np.any(kernel(x=None))
    assert np.array_equal(kernel(x=x), getattr(np, reduction)(x[:, None] * w, axis=2))


def test_first_calls_may_meet():
    (kernel, reference), given = layer_for(0), images(8)
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda x: kernel(x=x), given)
    assert all(map(np.array_equal, results, map(reference, given)))


def test_a_part_of_a_constant_that_a_loop_moves_is_not_kept():
    sizes = {"i": 20, "j": 500, "k": 300}
    workload = make_formula("y[i,j] = sum(x[i,k] * w[k,j])", sizes).workload(FLOAT32)
    (whole,), layouts = workload.program.statements, workload.layouts({})
    target, (_, w) = this_cpu(1).with_constants(frozenset("w")), whole.factors
    part = substituted(whole, {"k": line(w.subscripts[0], 1, Size.named("tile", 0))})
    schedules = [
        target.schedule(x, make_view(x, sizes, layouts), layouts, True) for x in (whole, part)
    ]
    assert [bool(x.kept_bytes) for x in schedules] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16"])
@pytest.mark.parametrize(("batch", "side", "c", "m"), [(4, 7, 104, 200), (9, 120, 48, 96)])
def test_padded_layers_with_an_epilogue(batch, side, c, m, dtype):
    rng = np.random.default_rng(0)
    x, w, b = (small_integers(rng, y, dtype) for y in ((batch, c, side, side), (m, c, 3, 3), (m,)))
    text = "y[n,m,p,q] = sum(x[n,c,p+r-1,q+s-1] * w[m,c,r,s]) + b[m]"
    sizes = {"n": batch, "m": m, "c": c, "p": side, "q": side, "r": 3, "s": 3}
    kernel = es.compile(text, sizes, dtype=dtype, constants={"w": w, "b": b}, shapes={"x": x.shape})
    for image in (x, x[::-1].copy()):
        assert np.array_equal(kernel(x=image), es.conv(image, w, bias=b, padding=1))


@pytest.mark.parametrize(
    ("reduction", "reference"),
    [("max", np.maximum), pytest.param("logsumexp", np.logaddexp, marks=pytest.mark.slow)],
)
def test_a_constant_in_a_semiring_is_kept(reduction, reference):
    rng = np.random.default_rng(5)
    w = rng.standard_normal((450, 130))
    w[7, 9] = np.nan
    program = f"y[n,j] = {reduction}(x[n,i] + w[i,j])"
    kernel = es.compile(program, {"n": 40, "i": 450, "j": 130}, constants={"w": w})
    assert "once for all calls" in str(kernel.explain())
    for x in rng.standard_normal((2, 40, 450)):
        with np.errstate(invalid="ignore"):
            expected = reference.reduce(x[:, :, None] + w, axis=1)
        np.testing.assert_allclose(kernel(x=x), expected)
