"""`contract`, `tensordot`, `transpose` and `compile`."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import random_pair, reference, seeds, small_integers, with_random_strides

import einsmith as es


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@seeds(1, 12)
def test_alpha_beta_and_conjugation(seed, dtype):
    rng = np.random.default_rng(seed)
    scales = [0, 1, -2, 0.5, 2 - 1j] if dtype == "complex128" else [0, 1, -2, 0.5]
    for _ in range(80):
        text, shapes = random_pair(rng)
        operands = [with_random_strides(rng, small_integers(rng, x, dtype)) for x in shapes]
        conj = tuple(rng.random(2) < 0.5)
        alpha, beta = (scales[at] for at in rng.integers(len(scales), size=2))
        product = reference(
            text, *(x.conj() if c else x for x, c in zip(operands, conj, strict=True))
        )
        before = small_integers(rng, np.shape(product), dtype)
        out = with_random_strides(rng, before)
        es.contract(text, *operands, alpha=alpha, beta=beta, conj=conj, out=out)
        assert_array_equal(out, alpha * product + beta * before, err_msg=f"{text} {shapes}")


@pytest.mark.parametrize("inner", [0, 2, 300])
def test_out_is_read_only_if_beta_is_not_zero(inner):
    a, out = np.ones((3, inner)), np.full((3, 3), np.nan)
    assert_array_equal(es.contract("ik,jk", a, a, alpha=2, out=out), 2 * inner)
    assert_array_equal(es.contract("ik,jk", a, a, beta=3, out=out), 7 * inner)


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize(
    ("dtype", "held"), [("int8", 1000), ("float32", 1 + 1e-10), ("float64", 1j), ("float16", 1e5)]
)
def test_what_out_holds_is_not_narrowed_to_dtype(dtype, held, size):
    a, out = np.ones((size, size), dtype), np.full((size, size), held)
    assert_array_equal(es.contract("ij,jk", a, a, dtype=dtype, beta=2, out=out), size + 2 * held)


@pytest.mark.parametrize("size", [2, 20])
def test_the_result_broadcasts_into_out(size):
    a, out = np.ones((size, size)), np.arange(size * size * 1.0).reshape(size, size)
    expected = out + size
    assert_array_equal(es.contract("ij,jk->ik", a[:1], a, beta=1, out=out), expected)
    assert_array_equal(es.einsum("ij,jk->ik", a[:1], a, out=out), size)


@pytest.mark.parametrize(
    "alpha", [np.float16(0.5), np.array(0.5), Fraction(1, 2), np.longdouble(0.5)]
)
def test_any_number_is_a_scale(alpha):
    assert es.contract("i,i", np.ones(3), np.ones(3), alpha=alpha) == 1.5


def test_accumulating_into_an_operand():
    a = small_integers(np.random.default_rng(0), (50, 50), "float64")
    expected = a @ a - a
    assert_array_equal(es.contract("ij,jk", a, a, beta=-1, out=a), expected)


def test_scales_change_the_kind_of_the_result_but_not_its_precision():
    single, whole = np.ones(3, np.float32), np.ones(3, np.int64)
    assert es.contract("i,i", single, single, alpha=np.float64(2)).dtype == np.float32
    assert es.contract("i,i", single, single, alpha=1j).dtype == np.complex64
    assert es.contract("i,i", whole, whole, alpha=0.5) == 1.5
    assert_array_equal(es.contract("i,i->i", whole, whole, alpha=-3), -3 * whole, strict=True)
    with pytest.raises(TypeError, match="complex64 to out's float32"):
        es.contract("i,i->i", single, single, alpha=1j, out=single.copy())


@pytest.mark.parametrize("size", [3, 3000])
def test_a_real_scale_keeps_a_complex_infinity(size):
    out = np.full(size, complex(np.inf, 1))
    es.contract("i,i->i", np.ones(size, complex), np.ones(size, complex), beta=2, out=out)
    assert_array_equal(out, complex(np.inf, 2))


def test_contract_takes_any_number_of_operands():
    a = small_integers(np.random.default_rng(0), (20, 20), "complex128")
    result = es.contract("ij,jk,kl", a, a, a, alpha=2, conj=(False, True, False))
    assert_array_equal(result, 2 * a @ a.conj() @ a)
    assert_array_equal(es.contract("ij->ji", a, conj=[True]), a.conj().T)


@pytest.mark.parametrize(
    "axes",
    [0, 1, np.array(2), (1, 0), ([0, 2], [2, 1]), [(-1,), (-2,)], ((), ()), np.array([[0], [1]])],
)
def test_tensordot(axes):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (7, 7, 7), "float64") for _ in range(2))
    assert_array_equal(es.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


def test_transpose_is_a_view():
    a = np.arange(24).reshape(2, 3, 4)
    assert_array_equal(es.transpose(a), a.T)
    assert es.transpose(a, (1, -1, 0)).strides == a.transpose(1, 2, 0).strides


def test_a_compiled_kernel():
    rng = np.random.default_rng(0)
    kernel = es.compile("ik,kj->ij", sizes={"i": 3, "j": 4, "k": 5}, dtype="float32")
    a, b = (with_random_strides(rng, small_integers(rng, x, "float32")) for x in [(3, 5), (5, 4)])
    out = kernel(a, b)
    assert_array_equal(out, a @ b, strict=True)
    assert_array_equal(kernel(a, b, out=out, beta=1), 2 * a @ b)
    assert "typedef float real;" in kernel.source
    assert "M = 3 (i), N = 4 (j), K = 5 (k)" in kernel.explain()
    with pytest.raises(ValueError, match=r"operand 1 has shape \(5, 3\).*k=5, j=4"):
        kernel(a, b[:, :3])
    with pytest.raises(TypeError, match="operand 0 cannot be cast from float64"):
        kernel(a.astype(float), b)
    with pytest.raises(TypeError, match="takes 2 operand"):
        kernel(a)


def test_a_dynamic_kernel_takes_any_extents():
    kernel = es.compile("ik,kj->ij", {"i": 30, "j": 40, "k": 50}, dynamic=True)
    assert_array_equal(kernel(np.ones((7, 9)), np.ones((9, 2))), np.full((7, 2), 9.0))
