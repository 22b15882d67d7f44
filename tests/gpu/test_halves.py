"""Chains of 16-bit products, whose intermediates are split into halves whether or not that pays."""

import math

import numpy as np
import pytest
from arrays import upload, values
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.planning import halves
from einsmith.targets.gpu import target

rng = np.random.default_rng(0)
slow = pytest.mark.slow
BOTH = ["bfloat16", pytest.param("float16", marks=slow)]


@pytest.fixture(autouse=True)
def splits(monkeypatch):
    """Makes every split pay, and fails a test in which none is made."""
    made, choose = [], halves.in_halves

    def noting(*arguments):
        statements = choose(*arguments)
        made.extend(statements[:-1])
        return statements

    monkeypatch.setattr(target, "_LEAST_TO_COPY", 0)
    monkeypatch.setattr(halves, "_WORTH_MEMORY", math.inf)
    monkeypatch.setattr(halves, "in_halves", noting)
    yield
    assert made


def check(text, *operands):
    with np.errstate(all="ignore"):
        exact = np.einsum(text, *(x.astype(float) for x in operands)).astype(operands[0].dtype)
    result = es.einsum(text, *map(upload, operands)).get()
    assert_array_equal(result.astype(float), exact.astype(float))


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ij,j,jk->ik", [(20, 35), (35,), (35, 24)]),
        pytest.param("ij,jk,kl->il", [(33, 20), (20, 35), (35, 17)], marks=slow),
        pytest.param("xji,kj->ki", [(3, 35, 20), (24, 35)], marks=slow),
        pytest.param("bijx,bjky->bik", [(2, 20, 9, 3), (2, 9, 24, 4)], marks=slow),
    ],
)
def test_whole_numbers_stay_exact(text, shapes, dtype):
    check(text, *(values(rng, shape, dtype) for shape in shapes))


@pytest.mark.parametrize("dtype", BOTH)
def test_the_low_half_survives_cancellation(dtype):
    """The intermediate 127 * 129 has 14 bits, and differs from 128 * 128 only in the last."""
    a, scale, b = np.zeros((20, 35), dtype), np.ones(35, dtype), np.zeros((35, 24), dtype)
    a[:, :2], scale[:2], b[:2] = [129, 128], [127, 128], [[1], [-1]]
    check("ij,j,jk->ik", a, scale, b)


@pytest.mark.parametrize(
    ("dtype", "bits"), [("bfloat16", 60), pytest.param("float16", 14, marks=slow)]
)
def test_the_range_is_that_of_float32(dtype, bits):
    powers = 2.0 ** np.linspace(-bits, bits, 20).round()
    a, b = np.zeros((20, 35), dtype), np.zeros((35, 24), dtype)
    scale = np.pad(powers, (0, 15)).astype(dtype)
    a[:, :20], b[:20, :20] = np.diag(powers), np.diag(1 / powers)
    check("ij,j,jk->ik", a, scale, b)


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize("at", range(3))
def test_an_infinity_stays_one(at, dtype):
    operands = [rng.integers(1, 4, x).astype(dtype) for x in ((20, 35), 35, (35, 24))]
    operands[at].flat[7] = -np.inf
    check("ij,j,jk->ik", *operands)


@slow
def test_a_window_reads_zeros_past_the_end_of_an_intermediate():
    text = "t[c,w] = sum(x[c,w,j])\ny[m,w] = sum(t[c,w+s-1] * f[m,c,s])"
    sizes = {"c": 16, "w": 21, "j": 2, "m": 16, "s": 3}
    kernel = es.compile(text, sizes, dtype="bfloat16", target="cuda")
    x, f = values(rng, (16, 21, 2), "bfloat16"), values(rng, (16, 16, 3), "bfloat16")
    padded = np.pad(x.astype(float).sum(2), [(0, 0), (1, 1)])
    exact = sum(f.astype(float)[..., s] @ padded[:, s : s + 21] for s in range(3))
    result = kernel(x=upload(x), f=upload(f)).get()
    assert_array_equal(result.astype(float), exact.astype("bfloat16").astype(float))


@slow
def test_an_absent_intermediate_hides_a_nan():
    text = "t[i,j] = sum(a[i,j,x])\ny[i,k] = sum(t[i,j] * b[j,k]) + c[i,k]"
    sizes = {"i": 20, "j": 35, "k": 24, "x": 3}
    kernel = es.compile(text, sizes, dtype="bfloat16", target="cuda")
    b, c = np.full((35, 24), np.nan, "bfloat16"), values(rng, (20, 24), "bfloat16")
    assert_array_equal(kernel(a=None, b=upload(b), c=upload(c)).get(), c)
