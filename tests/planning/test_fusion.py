"""Sums of contractions in one kernel, and tensors that never reach memory."""

import itertools
import runpy
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fusions import TRIPLES, RandomFusion, fuse, triples_task
from numpy.testing import assert_allclose, assert_array_equal
from support import seeds, with_random_strides

import einsmith as es
from einsmith.runtime import targets
from einsmith.runtime.cpu import native
from einsmith.targets.cpu.machine import this_machine

rng = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("library_kernels")


def routes(kernel):
    return [step["route"] for step in kernel.explain().data["steps"]]


@pytest.mark.parametrize(
    "dtype",
    ["float64", *(pytest.param(x, marks=pytest.mark.slow) for x in ("complex64", "float16"))],
)
@seeds(1, 10)
def test_random_sums(seed, dtype, monkeypatch):
    rng, fused = np.random.default_rng([seed, *dtype.encode()]), 0
    for _ in range(4):
        fuse(monkeypatch, always=True)
        program = RandomFusion(rng, dtype)
        kernel = es.compile(program.text, program.sizes, dtype=dtype, outputs=program.outputs)
        fused += "fused" in routes(kernel)
        for absent in ((), program.some_absent()):
            arrays = {name: with_random_strides(rng, x) for name, x in program.arrays.items()}
            with np.errstate(over="ignore"):
                expected = program.expected(absent)
            for got, wanted in zip(kernel(**arrays | dict.fromkeys(absent)), expected, strict=True):
                assert_array_equal(got, wanted, err_msg=f"{program.text}\n{program.sizes}")
    assert fused


@seeds(1, 40)
def test_many_tiles_with_any_room_for_their_panels(seed, monkeypatch):
    rng = np.random.default_rng([seed, 1])
    dtype = ["float64", "complex64"][seed % 2]
    program = RandomFusion(rng, dtype)
    for l2_bytes, l3_bytes in itertools.product((1 << 9, 1 << 13), (0, 1 << 16, 1 << 24)):
        fuse(monkeypatch, always=True)
        machine = replace(this_machine(), l2_bytes=l2_bytes, l3_bytes=l3_bytes)
        monkeypatch.setattr(targets, "this_machine", lambda machine=machine: machine)
        kernel = es.compile(program.text, program.sizes, dtype=dtype, outputs=program.outputs)
        for absent in ((), program.some_absent()):
            arrays = {name: with_random_strides(rng, x) for name, x in program.arrays.items()}
            results = kernel(**arrays | dict.fromkeys(absent))
            for got, wanted in zip(results, program.expected(absent), strict=True):
                assert_array_equal(got, wanted, err_msg=f"{program.text}\n{program.sizes}")


@seeds(1, 10)
def test_random_sums_a_term_at_a_time(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    fuse(monkeypatch, always=False)
    for _ in range(4 if seed else 1):
        program = RandomFusion(rng)
        kernel = es.compile(program.text, program.sizes, outputs=program.outputs)
        absent = program.some_absent()
        arrays = {name: with_random_strides(rng, x) for name, x in program.arrays.items()}
        arrays |= dict.fromkeys(absent)
        assert "fused" not in routes(kernel)
        for got, wanted in zip(kernel(**arrays), program.expected(absent), strict=True):
            assert_array_equal(got, wanted, err_msg=program.text)


@pytest.mark.parametrize("always", [True, False])
def test_an_absent_factor_skips_a_reduction(always, monkeypatch):
    fuse(monkeypatch, always)
    text = PRODUCT + "e[i] = sum(t[i,j] * c[i,j])\nf[i] = sum(t[i,j] * t[i,j])"
    kernel, ones = es.compile(text, dict.fromkeys("ijk", 20), outputs=["e", "f"]), np.ones((20, 20))
    e, f = kernel(a=ones * np.nan, b=ones, c=None)
    assert (e.tolist(), np.isnan(f).all()) == ([0] * 20, True)
    assert ("fused" in routes(kernel)) == always


@pytest.mark.parametrize("step", [4000, -4000])
def test_the_partner_of_an_absent_factor_may_be_spread_out(step):
    kernel = es.compile("y[i] = sum(a[i,k] * x[k]) + 1", {"i": 9, "k": 500})
    assert kernel(a=np.empty((9, 2_000_000))[:, ::step], x=None).tolist() == [1] * 9


@pytest.mark.parametrize("extents", [(8,) * 8, (11, 9, 6, 5, 7, 10, 5, 19)])
def test_the_triples(extents):
    sizes = dict(zip("abcijkld", extents, strict=True))
    arrays, energies = triples_task(rng, sizes)
    kernel = es.compile(TRIPLES, sizes, outputs=["bracket", "energy"])
    assert routes(kernel) == ["fused", "stream", "stream"]
    assert [len(x["terms"]) for x in kernel.explain().data["steps"][0]["groups"]].count(2) == 9
    first = kernel(**arrays)
    assert_allclose(first, energies(), rtol=1e-11)
    assert kernel(**arrays) == first

    loaded, absent = len(native._libraries), ["ts2", "vh1", "th5", "tp8", "vp9"]
    arrays["th1"][...] = np.nan
    assert_allclose(kernel(**arrays | dict.fromkeys(absent)), energies(absent), rtol=1e-11)
    assert len(native._libraries) == loaded


def test_the_triples_need_no_buffer_of_six_indices():
    sizes = dict.fromkeys("abcijk", 16) | {"l": 2, "d": 2}
    arrays, _ = triples_task(rng, sizes)
    kernel = es.compile(TRIPLES, sizes)
    tracemalloc.start()
    kernel(**arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16**6


@pytest.mark.slow
def test_the_example_agrees_with_pyscf():
    pytest.importorskip("pyscf")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "pyscf_triples.py")
    energies = example["correction"](*example["solve"]("cc-pvdz"))
    assert_allclose(energies, [-0.003145505784, -0.003060022652], rtol=0, atol=1e-9)


def test_terms_may_name_the_indices_in_their_own_ways():
    text = """
        t[a,b,c] = sum(x[a,k] * y[k,b,c])
        t[b,a,k] += -sum(x[a,c] * y[c,b,k])
        e[] = sum(t[i,j,k] * t[i,j,k]) + sum(t[c,b,a] * y[c,b,a])
    """
    x, y = rng.normal(size=(24, 24)), rng.normal(size=(24, 24, 24))
    t = np.einsum("ak,kbc->abc", x, y)
    t = t - t.transpose(1, 0, 2)
    kernel = es.compile(text, dict.fromkeys("abcijk", 24))
    assert routes(kernel)[0] == "fused"
    assert_allclose(kernel(x=x, y=y), (t * t + t * y).sum())


PRODUCT = "t[i,j] = sum(a[i,k] * b[k,j])\n"


@pytest.mark.parametrize(
    ("rest", "value", "steps"),
    [
        ("u[i,j] = t[i,j] + a[i,j]\ny[j,i] = relu(u[i,j])", lambda t, a: np.maximum(t + a, 0).T, 1),
        ("y[i,j] = t[i,j] * t[i,j]", lambda t, a: t * t, 1),
        ("y[i] = sum(tanh(t[i,j]))", lambda t, a: np.tanh(t).sum(1), 2),
        # These need t in memory: two of its elements at once, its own total, or a second product.
        ("y[i,j] = t[i,j] - t[j,i]", lambda t, a: t - t.T, 2),
        ("n[] = sum(t[i,j])\ny[i,j] = t[i,j] / n[]", lambda t, a: t / t.sum(), 3),
        ("y[i,j] = sum(t[i,k] * a[k,j])", lambda t, a: t @ a, 2),
        (
            "u[i,j] = 2 * t[i,j]\nt[i,j] += a[i,j]\ny[i,j] = u[i,j] * t[i,j]",
            lambda t, a: 2 * t * (t + a),
            None,
        ),
        ("a[i,j] += 1\ny[i,j] = t[i,j] * a[i,j]", lambda t, a: t * (a + 1), None),
    ],
)
def test_what_is_held_and_what_is_not(rest, value, steps, monkeypatch):
    fuse(monkeypatch, always=True)
    a, b = rng.uniform(0, 0.3, (2, 20, 20))
    kernel = es.compile(PRODUCT + rest, dict.fromkeys("ijk", 20))
    assert steps in (None, len(routes(kernel)))
    assert_allclose(kernel(a=a.copy(), b=b), value(a @ b, a), atol=1e-12)


def test_the_model_leaves_large_products_to_the_packed_kernel():
    text = "y[i,j] = sum(a[i,k] * b[k,j]) + sum(c[i,k] * d[k,j])"
    assert routes(es.compile(text, {"i": 2000, "j": 2000, "k": 8})) == ["fused"]
    assert routes(es.compile(text, {"i": 40, "j": 40, "k": 100_000}))[0] == "gemm"


def test_a_long_chain_is_planned_quickly():
    lines = [f"t{n + 1}[i] = t{n}[i] * t{n}[i]" for n in range(60)]
    assert es.compile("\n".join(lines), {"i": 3})(t0=np.array([0.0, 1, -1])).tolist() == [0, 1, 1]


def test_none():
    kernel = es.compile("y[i] += sum(a[i,k] * b[k]) + c[i]", {"i": 2, "k": 3})
    assert kernel(y=np.ones(2), a=np.ones((2, 3)), b=np.ones(3), c=None).tolist() == [4, 4]
    assert kernel(y=np.ones(2), a=None, b=None, c=np.ones(2)).tolist() == [2, 2]
    with pytest.raises(TypeError, match="y is added to, so it cannot be None"):
        kernel(y=None, a=None, b=None, c=np.ones(2))
