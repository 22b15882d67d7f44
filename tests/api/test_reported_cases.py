"""Cases on which other tools were reported slow or wrong, reduced from public bug reports."""

import functools
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal
from support import small_integers

import einsmith as es


def integers(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [small_integers(rng, shape, dtype) for shape in shapes]


def with_peak_bytes(call):
    """The result, and the most that NumPy had allocated during a repeat of the call."""
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def kernels(text, **sizes):
    return [step["route"] for step in es.compile(text, sizes).explain().data["steps"]]


def test_long_batch_with_a_tiny_sum_is_one_streaming_pass():
    a, b = integers((2000, 2000), (2000, 2, 2000), dtype="float32")
    assert_array_equal(es.einsum("ac,abc->cb", a, b), np.einsum("ac,abc->cb", a, b))
    assert set(kernels("ac,abc->cb", a=2000, b=2, c=2000)) == {"stream"}


def test_batched_matrix_product():
    a, b = integers((100, 100, 100), (100, 100, 100))
    assert_array_equal(es.einsum("qij,qjk->qik", a, b), a @ b)
    assert kernels("qij,qjk->qik", q=100, i=100, j=100, k=100) == ["gemm"]


def test_indices_on_one_operand_only_are_summed_first():
    text = "kdyzBvhwcqfnbeg,htiAzxobvudBw->ywukbnvizxo"
    a, b = integers(
        (5, 4, 3, 4, 3, 4, 2, 4, 2, 5, 2, 5, 3, 2, 4), (2, 4, 5, 5, 4, 4, 4, 3, 4, 4, 4, 3, 4)
    )
    summed = np.einsum("kdyzBvhwcqfnbeg->kdyzBvhwnb", a), np.einsum("htiAzxobvudBw->hizxobvudBw", b)
    expected = np.einsum("kdyzBvhwnb,hizxobvudBw->ywukbnvizxo", *summed, optimize=True)
    assert_array_equal(es.einsum(text, a, b), expected)


def test_tiny_call():
    a, x = integers((3, 3), (3,))
    assert_array_equal(es.einsum("...ij,j...->i...", a, x), a @ x)


def test_a_sliding_window_is_read_in_place():
    a, memory = integers((2, 512, 4, 256), (2 * 539648,), dtype="float32")
    window = as_strided(memory, (2, 4, 256, 512, 16), [4 * x for x in (539648, 134912, 527, 1, 1)])
    result, peak = with_peak_bytes(lambda: es.einsum("bshk,bhksc->bhsc", a, window))
    assert_array_equal(result, np.einsum("bshk,bhksc->bhsc", a, window))
    assert peak < 2 << 20


def test_a_repeated_operand_makes_no_large_intermediate():
    a, b, c = integers(*[(500, 500)] * 3, dtype="float32")
    result, peak = with_peak_bytes(lambda: es.einsum("ij,jk,kl,jk->il", a, b, c, b))
    assert_array_equal(result, a @ (b * b) @ c)
    assert peak < 4 * a.nbytes


def test_a_broadcast_axis_does_not_mislead_the_planner():
    t, x, y = integers((32, 32, 32), (10000, 32), (1, 32))
    assert es.einsum_path("ijk,bj,bk->bi", t, x, y)[0][1] == (0, 2)
    assert_array_equal(es.einsum("ijk,bj,bk->bi", t, x, y), x @ (t @ y[0]).T)


def test_the_result_is_c_contiguous():
    a, b = integers((5, 5, 8, 8, 2, 1), (2, 1, 8, 8, 8, 8))
    result = es.einsum("abcdef,efghij->abcdghij", a, b)
    assert result.flags.c_contiguous
    assert_array_equal(result, np.tensordot(a, b))


def test_a_named_index_of_extent_one_broadcasts():
    assert_array_equal(es.einsum("t...i,ti->t...", np.ones((10, 2)), np.ones((1, 2))), [2] * 10)


@pytest.mark.parametrize("optimize", [False, True])
def test_an_ellipsis_that_the_output_lacks_is_summed(optimize):
    assert_array_equal(es.einsum("i...->i", np.ones((3, 3, 3)), optimize=optimize), [9, 9, 9])


def test_two_diagonals():
    assert es.einsum("ijij->", np.arange(625.0).reshape(5, 5, 5, 5)) == 7800


def test_an_empty_sum_is_zero():
    result = es.einsum("ij,jk->ik", np.ones((3, 0)), np.ones((0, 4)))
    assert_array_equal(result, np.zeros((3, 4)), strict=True)


def test_more_than_52_labels():
    matrices = np.random.default_rng(0).random((61, 2, 2))
    arguments = [x for at, matrix in enumerate(matrices) for x in (matrix, [at, at + 1])]
    assert_allclose(es.einsum(*arguments, [0, 61]), functools.reduce(np.matmul, matrices))


def test_out_is_an_input():
    x = np.arange(36).reshape(3, 4, 3)
    es.einsum("j,ijk->ijk", np.array([1, 2, 3]), x[:, 1:], out=x[:, 1:])
    assert (x[0, 1, 0], x[-1, -1, -1]) == (3, 105)


def test_strided_out_of_a_wider_type():
    ones, memory = np.ones((2, 2), np.float32), np.full((2, 4), -1.0)
    es.einsum("ij,jk->ik", ones, ones, out=memory[:, ::2])
    assert_array_equal(memory, [[2, -1, 2, -1]] * 2)


def test_zero_stride():
    row, b = integers((100,), (4, 100))
    for rows in (1, 50):
        a = np.broadcast_to(row, (rows, 100))
        assert_array_equal(es.einsum("mn,ln->ml", a, b), a.copy() @ b.T)


def test_narrow_inputs_with_a_wide_sum():
    a, mask = np.full((2, 2, 3, 3), 65535, np.uint16), np.ones((3, 3), bool)
    assert_array_equal(es.einsum("abij,ij->ab", a, mask, dtype=np.int64), 589815)
    assert_array_equal(es.einsum("abij,ij->ab", a, mask), np.full((2, 2), 65527, "u2"), strict=True)
    large = np.full((500, 500, 3, 3), 65535, np.uint16)
    result, peak = with_peak_bytes(lambda: es.einsum("abij,ij->ab", large, mask, dtype=np.int64))
    assert_array_equal(result, 589815)
    assert peak < 1.1 * result.nbytes


def test_conjugate_mix_and_accumulate_without_copies():
    a, c = integers((256, 256), (256, 256), dtype="complex128")
    (b,) = integers((256, 256))
    once = (2 + 1j) * a.conj() @ b
    expected = once + 3 * (once + 3 * c)
    options = {"alpha": 2 + 1j, "beta": 3, "conj": (True, False), "out": c}
    _, peak = with_peak_bytes(lambda: es.contract("ij,jk->ik", a, b, **options))
    assert_array_equal(c, expected)
    assert peak < b.nbytes / 8


@pytest.mark.parametrize("text", ["abx,bc->ac", "abx,ab->", "abx,aby->b"])
def test_summing_an_operand_first_keeps_to_the_memory_bound(text):
    sizes = {"a": 1501, "b": 1000, "c": 3, "x": 2, "y": 2}
    operands = integers(*([sizes[x] for x in term] for term in text.partition("->")[0].split(",")))
    result, peak = with_peak_bytes(lambda: es.einsum(text, *operands))
    assert_array_equal(result, np.einsum(text, *operands))
    assert peak < 5 << 20


def test_slices_of_a_16_bit_sum_keep_the_bound_and_are_rounded_once():
    halves = np.full((1500, 1000, 2), 2.0**-6, np.float16)
    result, peak = with_peak_bytes(lambda: es.einsum("abx,aby->", halves, halves))
    assert result == np.float16(1500 * 1000 * 2.0**-10)
    assert peak < 5 << 20
