"""Steps that NumPy runs, a box at a time: they are right, and Ctrl-C stops them."""

import signal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PAIR_ROLES, random_pair, seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu import native, numpy_executor, numpy_sums
from einsmith.toolchain.errors import BuildError


@pytest.fixture
def lose_kernels(monkeypatch):
    """Returns a function, after which no kernel can be built."""

    def refuse(keys):
        raise BuildError("no compiler")

    def lose():
        monkeypatch.setattr(native, "load_kernels", refuse)
        monkeypatch.setattr(numpy_executor, "_has_warned", True)
        plan_cache.clear()

    yield lose
    plan_cache.clear()


@pytest.fixture
def small_boxes(monkeypatch):
    for name in ("BLAS_PRODUCTS", "LOOP_PRODUCTS", "OBJECT_PRODUCTS"):
        monkeypatch.setattr(numpy_sums, name, 150)
    monkeypatch.setattr(numpy_sums, "ELEMENTS", 40)


@seeds(6, 100)
@pytest.mark.parametrize("dtype", [bool, object, np.longdouble, np.clongdouble, "i2", "f4", "c16"])
def test_boxes_add_up_to_the_whole(dtype, seed, small_boxes, lose_kernels):
    lose_kernels()
    rng = np.random.default_rng(seed)
    text, shapes = random_pair(rng, 5000, [*PAIR_ROLES, (0,), (1,)])
    if dtype is bool:  # sparse, or every sum would be true
        operands = [with_random_strides(rng, rng.random(x) < 0.1) for x in shapes]
    else:
        operands = [with_random_strides(rng, small_integers(rng, x, dtype)) for x in shapes]
    assert_array_equal(es.einsum(text, *operands), np.einsum(text, *operands))
    if dtype is not bool:
        product = np.asarray(np.einsum(text, np.conj(operands[0]), operands[1]), dtype)
        out = np.ones_like(product)
        es.contract(text, *operands, alpha=2, beta=3, conj=(True, False), out=out)
        assert_array_equal(out, 2 * product + 3)


def test_diagonals_and_fractions_in_boxes(small_boxes, lose_kernels):
    lose_kernels()
    a = np.arange(30 * 30 * 7).reshape(30, 30, 7).astype(object) * Fraction(1, 3)
    assert es.einsum("iik,jjk->", a, a) == (np.trace(a) ** 2).sum()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_sum_over_many_boxes_is_rounded_once(dtype, small_boxes, lose_kernels):
    lose_kernels()
    x = np.ones((1, 2000, 5), dtype)
    assert es.einsum("nkj,nki->ij", x, x).astype(float).tolist() == [[2000] * 5] * 5
    sums = es.conv(x, x[:, :, :3], padding=1).astype(float)
    assert sums.tolist() == np.array([[[4000, 6000, 6000, 6000, 4000]]], dtype).tolist()


def test_windows_and_epilogues_in_boxes(small_boxes, lose_kernels):
    lose_kernels()
    rng = np.random.default_rng(0)
    x, w, b = (small_integers(rng, shape, "f8") for shape in [(9, 32), (7, 9, 3), (7,)])
    text = "y[k,p] = relu(sum(x[c,p+r] * w[k,c,r]) + b[k])"
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, 1)
    expected = np.maximum(np.einsum("cpr,kcr->kp", windows, w) + b[:, None], 0)
    kernel = es.compile(text, {"k": 7, "p": 30, "c": 9, "r": 3})
    assert_array_equal(kernel(x=x, w=w, b=b), expected)


def assert_stops(call):
    """The call would take days, so that it ends at all shows that the signal was heard."""
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def endless(dtype, *shape):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize("dtype", [bool, object, np.longdouble, np.clongdouble, "i4", "f2", "f8"])
@pytest.mark.parametrize("text", ["ikl,jkl->ij", "ikl,ikl->"])
def test_ctrl_c_stops_a_product(text, dtype, lose_kernels):
    lose_kernels()
    a = endless(dtype, 50, 10**7, 10**7)
    assert_stops(lambda: es.einsum(text, a, a))


def test_ctrl_c_stops_a_convolution(lose_kernels):
    lose_kernels()
    x, w = endless("f4", 20, 10**12, 30), endless("f4", 20, 10**12, 3)
    assert_stops(lambda: es.conv(x, w))
