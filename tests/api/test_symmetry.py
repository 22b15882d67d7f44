"""A call that has one array twice computes half of its result, or a repeated product once."""

from math import prod

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import seeds, small_integers, with_random_strides

import einsmith as es


def routes(*arguments, **options):
    return [step["route"] for step in es.explain(*arguments, **options).data["steps"]]


def random_product(rng, dtype):
    """Any batch, groups and layouts. The second operand is the first with its axes permuted."""
    while True:
        side, summed = "iae"[: rng.choice([1, 1, 2, 3])], "kl"[: rng.integers(1, 3)]
        batch = "cd"[: rng.choice([0, 0, 1, 2])]
        sizes = {
            x: int(rng.choice([2, 3, 5, 16, 37, 130, 301, 700])) for x in side + summed + batch
        }
        n, k, count = (prod(sizes[x] for x in y) for y in (side, summed, batch))
        if n >= 30 and k >= 30 and 3e6 < n * n * k * count < 4e7:
            break
    first = rng.permutation(list(sizes))
    axes, mirror = rng.permutation(len(first)), str.maketrans("iae", "jbf")
    output = "".join(rng.permutation(list(batch + side + side.translate(mirror))))
    output = output if rng.random() < 0.5 else batch + side + side.translate(mirror)
    a = with_random_strides(rng, small_integers(rng, [sizes[x] for x in first], dtype))
    return (
        f"{''.join(first)},{''.join(first[axes]).translate(mirror)}->{output}",
        a,
        a.transpose(axes),
    )


@seeds(1, 40)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("complex128", marks=pytest.mark.slow)])
def test_any_symmetric_product(seed, dtype, set_threads):
    rng, halved = np.random.default_rng(seed), 0
    for _ in range(12):
        set_threads(int(rng.choice([1, 2, 5])))
        text, a, b = random_product(rng, dtype)
        conj = list(rng.random(2) < 0.4)
        alpha = rng.choice([1, 2, 1j]) if dtype == "complex128" else rng.choice([1, -2])
        beta = int(rng.choice([0, 0, 1, 3]))
        x, y = (z.conj() if flag else z.copy() for z, flag in zip((a, b), conj, strict=True))
        product = np.einsum(text, x, y, optimize=True)
        assert_array_equal(es.contract(text, a, b, conj=conj), product, text)
        out = with_random_strides(rng, small_integers(rng, product.shape, dtype))
        expected = alpha * product + beta * out
        es.contract(text, a, b, alpha=alpha, beta=beta, conj=conj, out=out)
        assert_array_equal(out, expected, text)
        halved += "symmetric" in routes(text, a, b)
    assert halved >= 3


def test_calls_on_one_array_and_on_two_take_turns():
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (200, 300), "float32") for _ in "ab")
    for x, y in [(a, a), (a, b), (a, a), (a, b), (b, b[:])]:
        assert_array_equal(es.einsum("ik,jk->ij", x, y), x @ y.T)
        assert_array_equal(es.tensordot(x, y.T, 1), x @ y.T)
    with es.profile() as report:
        es.tensordot(a, a.T, 1)
    assert "symmetric" in str(report)
    assert routes("ik,jk->ij", a, a) == ["symmetric"]
    assert routes("ik,jk->ij", a, b) == ["gemm"]
    assert "half" in es.explain("ik,jk->ij", a, a)


def test_one_array_twice_need_not_be_symmetric():
    whole = small_integers(np.random.default_rng(0), (2, 150, 150), "float32")
    a = whole[0]
    for text, x, y in [
        ("ik,kj->ij", a, a),
        ("ik,jk->ij", a, a.T),
        ("ik,jk->ij", a, a[:100]),
        ("ik,jk->ij", a[:-1], a[1:]),
        ("cik,ckj->cij", whole, whole),
    ]:
        assert_array_equal(es.einsum(text, x, y), np.einsum(text, x, y))


def test_a_hermitian_result_is_exactly_so():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(120, 90)) + 1j * rng.normal(size=(120, 90))
    a[7, 3] = np.nan
    result = es.contract("ik,jk->ij", a, a, conj=(False, True))
    assert_array_equal(result, result.conj().T)
    np.testing.assert_allclose(result, a @ a.conj().T)


def test_a_conjugate_in_notation():
    a = small_integers(np.random.default_rng(0), (120, 300), "complex128")
    sizes = {"i": 120, "j": 120, "k": 300}
    kernel = es.compile("c[i,j] = sum(a[i,k] * conj(a[j,k]))", sizes, dtype="complex128")
    assert kernel.explain().data["steps"][0]["route"] == "symmetric"
    assert_array_equal(kernel(a=a), a @ a.conj().T)


@pytest.mark.slow
@pytest.mark.parametrize("second", ["a", "b"])
def test_notation_with_an_epilogue_that_is_not_symmetric(second):
    rng = np.random.default_rng(0)
    a, d = small_integers(rng, (200, 600), "float32"), small_integers(rng, (200, 200), "float32")
    text = f"c[i,j] = relu(sum(a[i,k] * {second}[j,k]) + d[i,j])"
    kernel = es.compile(text, {"i": 200, "j": 200, "k": 600}, dtype="float32")
    with es.profile() as report:
        assert_array_equal(kernel(**{"a": a, second: a}, d=d), np.maximum(a @ a.T + d, 0))
    assert "symmetric" in str(report)
    assert_array_equal(kernel(**{second: None, "a": None}, d=d), np.maximum(d, 0))


@pytest.mark.slow
def test_an_export_takes_the_direct_method(tmp_path):
    sizes = {"i": 200, "j": 200, "k": 600}
    kernel = es.compile("c[i,j] = sum(a[i,k] * a[j,k])", sizes, dtype="float32")
    assert [step["route"] for step in kernel.explain().data["steps"]] == ["symmetric"]
    assert not any("symmetric" in path.read_text() for path in kernel.export(tmp_path))


@pytest.mark.parametrize(
    ("text", "operands", "products"),
    [
        ("ij,jk,kl,lm->im", "aaaa", 2),
        ("ij,jk,kl,lm,mn,no,op,pq->iq", "aaaaaaaa", 3),
        ("ij,jk,kl,li->", "abab", 2),
        ("ij,jk,kl,lm->im", "atat", 2),
        ("ij,jk,kl,lm->im", "abba", 3),
        ("ij,jk,kl,lm,m->i", "aaaav", 4),
    ],
)
def test_a_repeated_product_is_computed_once(text, operands, products):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (64, 64), "float64") for _ in "ab")
    given = [{"a": a, "b": b, "t": a.T, "v": b[0]}[x] for x in operands]
    assert_array_equal(es.einsum(text, *given), np.einsum(text, *given, optimize=True))
    assert len(routes(text, *given)) == products


@seeds(0, 100)
def test_any_network_of_two_arrays(seed):
    rng = np.random.default_rng(seed)
    a, b = (small_integers(rng, (16, 16, 16), "float64") for _ in "ab")
    for _ in range(8):
        terms = [
            "".join(rng.choice(list("ijklm"), 3, replace=False)) for _ in range(rng.integers(4, 7))
        ]
        given = [(a if rng.random() < 0.8 else b).transpose(rng.permutation(3)) for _ in terms]
        text = f"{','.join(terms)}->{''.join(x for x in terms[0] if rng.random() < 0.4)}"
        assert_array_equal(
            es.einsum(text, *given), np.einsum(text, *given, optimize=("greedy", 1e7))
        )
