"""`einsum` means what `numpy.einsum` means."""

import string

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import FLOATS, random_pair, reference, seeds, small_integers, with_random_strides

import einsmith as es


def random_expression(rng):
    """Up to five operands, with diagonals, ellipses, broadcasting and the odd empty axis."""
    labels = list(rng.choice(list(string.ascii_letters), rng.integers(1, 6), replace=False))
    sizes = {
        x: int(rng.choice([1, 2, 3, 5, 8, 11, 0], p=[0.1] + [0.176] * 5 + [0.02])) for x in labels
    }
    stretched = [int(rng.integers(2, 4)) for _ in range(rng.choice([0, 0, 1, 2]))]
    terms, shapes = [], []
    for _ in range(rng.integers(1, 6)):
        own = list(rng.choice(labels, rng.integers(0, 5)))
        extents = {x: 1 if rng.random() < 0.1 else sizes[x] for x in own}
        shape = [extents[x] for x in own]
        if stretched and rng.random() < 0.6:
            at = rng.integers(len(own) + 1)
            own.insert(at, "...")
            trailing = stretched[rng.integers(len(stretched) + 1) :]
            shape[at:at] = [1 if rng.random() < 0.2 else n for n in trailing]
        terms.append("".join(own))
        shapes.append(tuple(shape))
    text = ",".join(terms)
    if rng.random() < 0.8:
        output = [x for x in labels if x in text and rng.random() < 0.5]
        output.insert(rng.integers(len(output) + 1), "..." if "..." in text else "")
        text += "->" + "".join(output)
    return text, shapes


@seeds(4, 60)
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        text, shapes = random_expression(rng)
        operands = [with_random_strides(rng, small_integers(rng, x, "float64")) for x in shapes]
        expected, result = np.einsum(text, *operands), es.einsum(text, *operands)
        assert type(result) is type(expected), text
        assert_array_equal(result, expected, err_msg=f"{text} {shapes}", strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@seeds(2, 20)
def test_random_pairs_into_any_out(seed, dtype, set_threads):
    rng = np.random.default_rng(seed)
    set_threads(1 + 2 * (seed % 2))
    for _ in range(40):
        text, shapes = random_pair(rng, 3_000_000)
        operands = [with_random_strides(rng, small_integers(rng, x, dtype)) for x in shapes]
        expected = reference(text, *operands)
        result = es.einsum(text, *operands)
        assert_array_equal(result, expected, err_msg=f"{text} {shapes}")
        assert result.flags.c_contiguous
        out = with_random_strides(rng, np.full(np.shape(expected), np.nan, dtype))
        assert es.einsum(text, *operands, out=out) is out
        assert_array_equal(out, expected, err_msg=f"{text} {shapes}")
        assert np.count_nonzero(out.base == 99) >= out.base.size - out.size


def test_rounding_error_of_a_long_sum_stays_small():
    x = np.random.default_rng(0).random((3, 2_000_000), np.float32)
    assert_allclose(es.einsum("ik,jk->ij", x, x), x.astype(float) @ x.T.astype(float), rtol=1e-5)
    assert_allclose(es.einsum("ik->", x), x.sum(dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ij,jk", [(20, 30), (30, 40)]),
        ("Ba,aA", [(20, 30), (30, 40)]),
        (" i j , j k -> k i ", [(20, 30), (30, 40)]),
        ("...j,j...", [(2, 20, 30), (30, 20)]),
        (",ij", [(), (40, 40)]),
        ("iji->j", [(20, 30, 20)]),
        ("", [()]),
    ],
)
def test_spellings(text, shapes):
    rng = np.random.default_rng(0)
    operands = [small_integers(rng, shape, "float64") for shape in shapes]
    assert_array_equal(es.einsum(text, *operands), np.einsum(text, *operands), strict=True)
    assert_array_equal(es.einsum(text.encode(), *operands), np.einsum(text, *operands))


def test_labels_beyond_ascii_as_opt_einsum_makes_them():
    a = np.arange(600.0).reshape(20, 30)
    assert_array_equal(es.einsum("aÀ,÷À->÷a", a, a), a @ a.T)


def test_sublists():
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (3, 20, 30), "float64"), small_integers(rng, (30, 7), "float64")
    assert_array_equal(
        es.einsum(a, [..., 0, 1], b, [1, 2], [2, ..., 0]), np.einsum("...ij,jk->k...i", a, b)
    )
    assert_array_equal(es.einsum(a[0], [100, 5], b, np.array([5, 9])), (a[0] @ b).T)
    assert es.einsum(b, (0, 1), []) == b.sum()


def test_lists_and_scalars_are_operands():
    assert_array_equal(es.einsum("i,->i", [1, 2, 3], 2), [2, 4, 6], strict=True)
    assert es.einsum("i,i", range(100), range(100)) == 328350


def test_a_rearranged_operand_is_a_writeable_view():
    a = np.zeros((4, 4, 3))
    for text in ("iij->ji", "iij->ij"):
        es.einsum(text, a)[0, 0] += 1
    es.einsum(a, [0, 0, 1], [1, 0])[2, 3] = 7
    es.einsum("kji", a)[1, 2, 3] = 5
    assert (a[0, 0, 0], a[3, 3, 2], a[3, 2, 1], a.sum()) == (2, 7, 5, 14)
    a.flags.writeable = False
    assert not es.einsum("iij->ij", a).flags.writeable
    assert not es.einsum(a, [0, 0, 1], [0, 1]).flags.writeable


@pytest.mark.parametrize("option", [{"order": "C"}, {"dtype": float}])
def test_any_option_makes_it_a_copy(option):
    a = np.arange(6000.0).reshape(60, 100)
    result = es.einsum("ij->ji", a, **option)
    assert result.flags.c_contiguous
    assert not np.shares_memory(result, a)
    assert_array_equal(result, a.T)


@pytest.mark.parametrize("size", [2, 30])
@pytest.mark.parametrize("order", ["C", "F", "A", "K", "f"])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_order(order, layout, size):
    a = layout(small_integers(np.random.default_rng(0), (size, size + 1, 3), "float64"))
    for text in ("ijk,ijk->ijk", "ijk,ijk->kij", "ijk,ijk->ik"):
        expected, result = np.einsum(text, a, a, order=order), es.einsum(text, a, a, order=order)
        assert result.strides == expected.strides, text
        assert_array_equal(result, expected)


@pytest.mark.parametrize("size", [3, 90])
def test_out_may_overlap_an_operand(size):
    a = small_integers(np.random.default_rng(0), (size, size), "float64")
    expected = a @ a
    es.einsum("ij,jk->ik", a, a, out=a)
    assert_array_equal(a, expected)
    es.einsum("ij->ji", a, out=a)
    assert_array_equal(a, expected.T)


def test_rank_zero_out():
    out, x = np.array(np.nan), np.ones(1000)
    assert es.einsum("i,i", x, x, out=out) is out
    assert out == 1000


@pytest.mark.parametrize("size", [2, 50])
def test_zeros_are_not_skipped(size):
    a, b = np.zeros((size, size)), np.ones((size, size))
    b[1, 0], b[0, 1] = np.nan, np.inf
    result = es.einsum("ij,jk->ik", a, b)
    assert np.isnan(result[:, :2]).all()
    assert not result[:, 2:].any()


def test_infinity_stays_in_its_own_results():
    """The unused lanes of a vector must not make a NaN of it."""
    a, x = np.ones((37, 37)), np.ones(37)
    x[-1] = np.inf
    for text in ("ij,j->i", "ji,j->i"):
        assert np.isposinf(es.einsum(text, a, x)).all()
    assert_array_equal(es.einsum("ij,i->i", a, x), 37 * x)


def test_unaligned_and_byte_swapped_operands():
    a = small_integers(np.random.default_rng(0), (40, 40), "float64")
    record = np.zeros(a.shape, [("pad", "u1"), ("value", "f8")])
    record["value"] = a
    shifted = np.frombuffer(b"x" + a.tobytes(), offset=1).reshape(a.shape)
    for odd in (record["value"], shifted, a.astype(">f8")):
        assert_array_equal(es.einsum("ij,kj->ik", odd, odd), a @ a.T, strict=True)
    for out in (record["value"], a.astype(">f8")):
        assert_array_equal(es.einsum("ij,kj->ik", a, a, out=out), a @ a.T)


def test_arrays_of_one_shape_but_other_strides_or_types_get_their_own_plans():
    a = small_integers(np.random.default_rng(0), (40, 40), "float64")
    for x in (a, a.T, a.astype("int64"), a[::-1], a.astype("complex64")):
        assert_array_equal(es.einsum("ij,jk->ik", x, x), x @ x, strict=True)


def test_overlapping_windows_whose_axes_only_seem_adjacent():
    memory = small_integers(np.random.default_rng(0), 40_000, "float64")
    for step in (8, 16, 24, 48, 64, 512, 1024, 2048):
        windows = np.lib.stride_tricks.sliding_window_view(memory, 20_011)[::step][:7]
        for text in ("ij,ij->ij", "ij,ij->", "ij,ij->j"):
            assert_array_equal(es.einsum(text, windows, windows), np.einsum(text, windows, windows))


def test_sixty_four_axes():
    a = np.arange(4096.0).reshape((2,) * 12 + (1,) * 52)
    labels = list(range(64))
    assert_array_equal(es.einsum(a, labels, a, labels, labels[::-1]), (a * a).T)
    assert es.einsum(a[:1, :1, :1, :1, :1, :1, :1, :1], labels, []) == 120
