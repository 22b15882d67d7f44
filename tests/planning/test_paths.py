"""Many operands: the order of multiplication, and the intermediates."""

import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import small_integers

import einsmith as es

CHAIN = "ij,jk,kl,lm->im"


@pytest.fixture
def chain():
    rng = np.random.default_rng(0)
    return [small_integers(rng, x, "float64") for x in [(40, 30), (30, 50), (50, 20), (20, 2)]]


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        False,
        None,
        "greedy",
        "optimal",
        "dp",
        "branch-2",
        ("greedy", 10),
        pytest.param(opt_einsum.RandomGreedy(max_repeats=2), id="optimizer"),
        ["einsum_path", (0, 3), (0, 1), (0, 1)],
        ["einsum_path", (0, 1, 2, 3)],
        [(2,), (3, 0, 1), (0, 1)],
    ],
    ids=str,
)
def test_every_kind_of_optimize(chain, optimize):
    assert_array_equal(es.einsum(CHAIN, *chain, optimize=optimize), np.linalg.multi_dot(chain))


def test_paths_pass_between_numpy_and_einsmith(chain):
    path, table = es.einsum_path(CHAIN, *chain)
    assert path == np.einsum_path(CHAIN, *chain, optimize="optimal")[0]
    assert "7,400" in table
    assert es.einsum_path(CHAIN, *chain, optimize=path)[0] == path
    assert es.einsum_path("ij->i", chain[0])[0] == ["einsum_path", (0,)]


@pytest.mark.parametrize(
    ("optimize", "error", "message"),
    [
        ("fastest", ValueError, "names no search"),
        (3.5, TypeError, "optimize must be"),
        ([(0, 1), (0, 3)], ValueError, "step 1 of the path"),
        ([(1, 1)], ValueError, "distinct operands"),
        ([(0, 1)], ValueError, "leaves 3 operands"),
    ],
)
def test_bad_paths(chain, optimize, error, message):
    with pytest.raises(error, match=message):
        es.einsum(CHAIN, *chain, optimize=optimize)


def test_an_intermediate_is_a_plain_matrix_for_its_reader():
    sizes = {"a": 20, "b": 21, "c": 22, "d": 23, "e": 24, "x": 400, "y": 25}
    steps = es.compile("acx,xdb,cdye->baey", sizes).explain().data["steps"]
    view = next(step["view"] for step in steps if "out'1[" in step["statement"].partition("=")[2])
    assert {"ba": 420} in (view["m"], view["n"])
    assert view["k"] == {"cd": 506}


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("batch", [[], [0]], ids=["plain", "shared index"])
def test_a_long_chain(count, batch):
    angle = 0.001
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    operand = np.stack([rotation] * 2) if batch else rotation
    arguments = [x for at in range(1, count + 1) for x in (operand, [*batch, at, at + 1])]
    expected = np.linalg.matrix_power(rotation, count) * (1 + len(batch))
    assert_allclose(es.einsum(*arguments, [1, count + 1]), expected)


def test_as_opt_einsums_backend(chain):
    result = opt_einsum.contract("ij,jk,kl,lm->mi", *chain, backend="einsmith")
    assert_array_equal(result, np.linalg.multi_dot(chain).T)
