"""`semiring=` against NumPy's reduction of the whole product."""

from functools import reduce

import numpy as np
import pytest
from support import random_pair, with_random_strides

import einsmith as es

REDUCE = {
    "max-plus": np.maximum,
    "min-plus": np.minimum,
    "max-times": np.maximum,
    "log": np.logaddexp,
}
ZERO = {"max-plus": -np.inf, "min-plus": np.inf, "max-times": 0, "log": -np.inf}
QUICK = {("max-plus", "float32"), ("log", "float64")}
KINDS = [
    pytest.param(x, y, marks=() if (x, y) in QUICK else pytest.mark.slow)
    for x in REDUCE
    for y in ("float16", "float32", "float64")
]


def reference(text, operands, semiring):
    inputs, output = text.split("->")
    labels = [*output, *sorted(set(inputs) - {",", *output})]
    spread = []
    for own, x in zip(inputs.split(","), operands, strict=True):
        x = np.einsum(f"{own}->{''.join(y for y in labels if y in own)}", np.asarray(x, float))
        spread.append(x[tuple(slice(None) if y in own else None for y in labels)])
    with np.errstate(all="ignore"):
        whole = np.asarray(reduce(np.multiply if semiring == "max-times" else np.add, spread))
        flat = whole.reshape(*whole.shape[: len(output)], -1)
        return REDUCE[semiring].reduce(flat, axis=-1)


def assert_close(result, expected, semiring):
    error = 4 * np.finfo(result.dtype).eps * (8 if semiring == "log" else 1)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(result, expected.astype(result.dtype), rtol=error, atol=error)


@pytest.mark.parametrize(("semiring", "dtype"), KINDS)
def test_random_pairs(semiring, dtype):
    """Some have the semiring's zero, NaNs and infinities, or a range that underflows `exp`."""
    rng = np.random.default_rng(3)
    chosen = [("ik,kj->ij", [(37, 900), (900, 45)]), ("kia,jk->aji", [(50, 9, 13), (61, 50)])] * 4
    routes = set()
    for number, (text, shapes) in enumerate(chosen + [random_pair(rng) for _ in range(60)]):
        operands = [
            np.array(rng.normal(0, 300 if number % 3 == 2 else 2, x), dtype) for x in shapes
        ]
        specials = [[], [ZERO[semiring]], [np.nan], [np.inf, -np.inf, 0]][number // 2 % 4]
        for x in operands if specials else ():
            x[rng.random(x.shape) < (0.5 if number // 2 % 4 == 1 else 0.001)] = rng.choice(specials)
        if number % 2:
            operands = [with_random_strides(rng, x) for x in operands]
        if semiring != "max-times" and number // 2 % 4 == 3 and number >= len(chosen):
            continue  # Reducing an operand first may keep two infinities apart.
        result = es.einsum(text, *operands, semiring=semiring)
        assert result.dtype == dtype
        if semiring == "log" and number % 3 == 2:  # A sum of large values rounds as they do.
            np.testing.assert_allclose(
                result, reference(text, operands, semiring), atol=4000 * np.finfo(dtype).eps
            )
        else:
            assert_close(np.asarray(result), reference(text, operands, semiring), semiring)
        routes |= {x["route"] for x in es.explain(text, *operands, semiring=semiring).data["steps"]}
    assert routes == {"gemm", "stream"}


@pytest.mark.parametrize(
    "semiring", ["log", *(pytest.param(x, marks=pytest.mark.slow) for x in list(REDUCE)[:3])]
)
def test_networks(semiring):
    rng = np.random.default_rng(4)
    for text in ("ab,bc,cd,da->", "abx,bc,cd->ad", "aa,ab,cb->c", "ab->b", "ab->ba", "a,b,a->ab"):
        operands = [rng.random((7,) * len(x)) for x in text.partition("->")[0].split(",")]
        assert_close(
            np.asarray(es.einsum(text, *operands, semiring=semiring)),
            reference(text, operands, semiring),
            semiring,
        )


def test_integers_give_floats_and_out_may_be_an_operand():
    a = np.random.default_rng(5).integers(-50, 50, (40, 40))
    expected = reference("ik,kj->ij", [a, a], "log")
    assert_close(es.einsum("ik,kj->ij", a, a, semiring="log"), expected, "log")
    paths = a.astype(float)
    assert es.contract("ik,kj->ij", paths, paths, out=paths, semiring="log") is paths
    assert_close(paths, expected, "log")


@pytest.mark.parametrize("semiring", REDUCE)
def test_a_sum_of_nothing_is_the_zero(semiring):
    result = es.einsum("ik,kj->ij", np.ones((3, 0)), np.ones((0, 2)), semiring=semiring)
    assert np.array_equal(result, np.full((3, 2), ZERO[semiring]))


def test_notation_takes_the_gemm_kernel():
    rng = np.random.default_rng(6)
    a, b = rng.random((2, 96, 96), np.float32)
    kernel = es.compile("c[i,j] = max(a[i,k] + b[k,j])", dict.fromkeys("ijk", 96), dtype="float32")
    assert [x["route"] for x in kernel.explain().data["steps"]] == ["gemm"]
    assert np.array_equal(kernel(a=a, b=b), (a[:, :, None] + b).max(1))
    assert np.array_equal(kernel(a=None, b=b), np.broadcast_to(b.max(0), (96, 96)))


@pytest.mark.parametrize("semiring", ["log", pytest.param("max-times", marks=pytest.mark.slow)])
def test_gradients(semiring):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    given = [torch.rand(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(
        lambda *x: es.einsum("ab,bc,cd->ad", *x, semiring=semiring), given
    )


@pytest.mark.slow
@pytest.mark.parametrize("semiring", REDUCE)
def test_torch_compile(semiring):
    torch = pytest.importorskip("torch")
    given = list(torch.randn(3, 5, 5, dtype=torch.float64))
    run = torch.compile(
        lambda *x: es.einsum("ab,bc,cd->ad", *x, semiring=semiring),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_close(run(*given).numpy(), reference("ab,bc,cd->ad", given, semiring), semiring)


@pytest.mark.parametrize(
    ("options", "scale", "error", "message"),
    [
        ({"semiring": "tropical"}, 1, ValueError, "one of max-plus, min-plus, max-times, log"),
        ({"semiring": "log", "alpha": 2}, 1, ValueError, "alpha, beta and conj"),
        ({"semiring": "log"}, 1j, TypeError, "takes real numbers, not complex128"),
        ({"semiring": "log", "dtype": int}, 1, TypeError, "dtype must be a float's"),
        ({"semiring": "max-times"}, -1, ValueError, "operand 1 has a negative value"),
    ],
)
def test_errors(options, scale, error, message):
    a = np.ones((3, 3))
    with pytest.raises(error, match=message):
        es.contract("ab,bc,cd->ad", a, scale * a, a, **options)
