"""Reductions, conditions, gathers and scatters on a GPU."""

import numpy as np
import pytest
from arrays import upload
from general_programs import GeneralProgram
from support import seeds, with_random_strides

import einsmith as es

DTYPES = ["float32", "float64", "complex64"]


@seeds(1, 60)
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    program = GeneralProgram(rng, DTYPES[seed % 3], largest=12, depth=2)
    options = {"dtype": program.dtype, "shapes": program.shapes}
    kernel = es.compile(program.text, program.sizes, target="cuda", **options)
    arrays = {x: upload(with_random_strides(rng, y)) for x, y in program.inputs().items()}
    if arrays:
        program.check(kernel(**arrays).get())


def test_a_scatter_adds_in_order_and_checks_its_indices():
    rng, text = np.random.default_rng(0), "y[index[e], c] += x[e, c]"
    kernel = es.compile(text, {"e": 9, "c": 2}, dtype="float32", target="cuda", dynamic=True)
    x, index = rng.normal(size=(700, 3)).astype("f"), rng.integers(0, 40, 700, np.int32)
    expected = np.ones((40, 3), "f")
    y = kernel(y=upload(expected.copy()), index=upload(index), x=upload(x))
    np.add.at(expected, index, x)
    assert np.array_equal(y.get(), expected)
    index[650] = 40
    with pytest.raises(
        IndexError, match=r"index\[650\] is 40, but axis 0 of y allows only 0 to 39"
    ):
        kernel(y=y, index=upload(index), x=upload(x))
    assert np.array_equal(y.get(), expected)


@pytest.mark.parametrize("count", [pytest.param(3, marks=pytest.mark.slow), 700])
def test_logsumexp_of_rows_that_are_masked_or_not_finite(count):
    x = np.random.default_rng(0).normal(size=(5, count)) * 300
    x[2, 1], x[3, 1] = np.nan, np.inf
    text = "y[i] = logsumexp(where(i > 0, x[i,j], -inf))"
    kernel, y = es.compile(text, {"i": 5, "j": count}, target="cuda"), upload(np.zeros(5))
    assert kernel(x=upload(x), out=y) is y
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y.get(), [-np.inf, *np.logaddexp.reduce(x[1:], 1)], 1e-13)
    assert "loop nest" in kernel.explain()
