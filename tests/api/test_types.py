"""Element types: promotion, casting, and the narrow types that kernels widen as they load."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import random_pair, small_integers, with_random_strides

import einsmith as es

HALVES = [np.float16, ml_dtypes.bfloat16]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("bool", "bool"),
        ("int8", "int8"),
        ("int64", "int64"),
        ("float32", "float64"),
        ("longdouble", "float64"),
        ("clongdouble", "clongdouble"),
        ("object", "int64"),
        *(
            pytest.param(*pair, marks=slow)
            for pair in [
                ("uint8", "int16"),
                ("uint16", "uint16"),
                ("int32", "int32"),
                ("uint32", "int32"),
                ("uint64", "uint64"),
                ("uint64", "int64"),
                ("bool", "float32"),
                ("int8", "float16"),
                ("float16", "complex64"),
                ("complex64", "float64"),
            ]
        ),
    ],
)
def test_every_dtype_gives_numpys_result(first, second):
    rng = np.random.default_rng(1)
    for _ in range(12):
        text, shapes = random_pair(rng, 600 if second == "float16" else 20_000)
        a, b = (
            with_random_strides(rng, small_integers(rng, shape, dtype))
            for shape, dtype in zip(shapes, (first, second), strict=True)
        )
        if first == "uint64" != second:  # huge values would round
            a %= 5
        assert_array_equal(es.einsum(text, a, b), np.einsum(text, a, b), err_msg=text, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_integers_wrap(dtype):
    limits = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(limits.min, limits.max, (40, 700), dtype)
    assert_array_equal(es.einsum("ik,jk->ij", a, a), np.einsum("ik,jk->ij", a, a), strict=True)


def test_objects_keep_their_arithmetic():
    thirds = np.full((20, 20), Fraction(1, 3))
    assert es.einsum("ij,jk,ki->", thirds, thirds, thirds) == Fraction(8000, 27)
    assert es.einsum("ij,jk->ik", thirds[:, :0], thirds[:0]).tolist() == [[0] * 20] * 20


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_summed_in_float32_and_rounded_once(dtype):
    rng = np.random.default_rng(0)
    for text, shapes in [
        ("ik,kj->ij", [(30, 3000), (3000, 40)]),
        ("ik,ik->i", [(9, 40_000), (9, 40_000)]),
        ("ki,kj->ij", [(100_000, 3), (100_000, 2)]),
        ("i,i->", [(200,), (200,)]),
    ]:
        operands = [rng.integers(0, 2, shape) * 1.125 for shape in shapes]
        expected = np.einsum(text, *operands).astype(np.float32).astype(dtype)
        result = es.einsum(text, *(x.astype(dtype) for x in operands))
        assert result.dtype == dtype
        assert_array_equal(result.astype(float), expected.astype(float), err_msg=text)


def test_an_intermediate_of_halves_does_not_overflow():
    big, small = np.full((30, 30), 1024, np.float16), np.full((30, 30), 2.0**-20, np.float16)
    result = es.einsum("ij,jk,kl->il", big, big, small, optimize=["einsum_path", (0, 1), (0, 1)])
    assert_array_equal(result, np.full((30, 30), 900, np.float16), strict=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("factor", [1, 3, 0.3, 1e-3, 1234])
def test_every_half_widens_and_rounds_correctly(dtype, factor):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    factor = np.array(factor, dtype)
    with np.errstate(all="ignore"):
        expected = (every.astype(np.float32) * factor.astype(np.float32)).astype(dtype)
        assert_array_equal(es.einsum("i,->i", every, factor).astype(float), expected.astype(float))


def test_bfloat16_promotes_to_what_holds_both():
    one = np.ones(3, ml_dtypes.bfloat16)
    for other, common in [("int8", one.dtype), ("float16", "float32"), ("int32", "float64")]:
        assert es.einsum("i,i->i", one, np.ones(3, other)).dtype == common


@pytest.mark.parametrize("size", [2, 40])
def test_outs_type_is_part_of_the_common_type(size):
    a = np.full((size, size), 1 + 2.0**-20, np.float32)
    out = es.einsum("ij,jk->ik", a, a, out=np.empty((size, size)))
    assert_array_equal(out, size * (1 + 2.0**-20) ** 2)


def test_every_step_runs_in_the_common_type():
    small, wide = np.full((30, 30), 100, np.int8), np.ones((30, 30))
    result = es.einsum("ij,jk,kl->il", small, small, wide, optimize=[(0, 1), (0, 1)])
    assert_array_equal(result, 9_000_000)


@pytest.mark.parametrize("size", [2, 40])
def test_casting(size):
    a = np.full((size, size), 1.75)
    with pytest.raises(TypeError, match="operand 0 cannot be cast from float64 to float32"):
        es.einsum("ij,jk", a, a, dtype="float32")
    with pytest.raises(TypeError, match="to out's float32"):
        es.einsum("ij,jk", a, a, out=np.empty(a.shape, "float32"))
    with pytest.raises(TypeError, match="operand 1"):
        es.einsum("ij,jk", a, a.astype("float32"), casting="no")
    for options in (
        {"dtype": "float32", "casting": "same_kind"},
        {"dtype": "int64", "casting": "unsafe"},
        {"out": np.empty(a.shape, "int64"), "casting": "unsafe"},
    ):
        result = es.einsum("ij,jk", a, a, **options).copy()
        expected = size if options.get("dtype") == "int64" else size * 1.75**2
        dtype = options.get("dtype", "int64")
        assert_array_equal(result, np.full(a.shape, expected).astype(dtype), strict=True)
