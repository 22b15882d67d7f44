"""Block-sparse tensors give what their dense forms do."""

import copy
import pickle
import string
from itertools import product

import numpy as np
import pytest
from support import NO_COMPILER, run_python, seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.runtime import plan_cache


def drawn(rng, sizes, dtype="float64", share=0.6):
    """Returns a block-sparse tensor, and its dense form, which is built without it."""
    ends = [np.cumsum([0, *axis]) for axis in sizes]
    dense, blocks = np.zeros([x[-1] for x in ends], dtype), {}
    for key in product(*(range(len(axis)) for axis in sizes)):
        if rng.random() < share:
            box = (*(slice(x[at], x[at + 1]) for x, at in zip(ends, key, strict=True)), ...)
            dense[box] = small_integers(rng, dense[box].shape, dtype)
            blocks[key] = with_random_strides(rng, dense[box])
    return es.BlockSparse(dict(reversed(blocks.items())), sizes, dtype=dtype), dense


def random_call(rng, dtype, extents, most_work):
    """Any subscripts: batches, diagonals, lone sums, scalars, and some dense operands."""
    while True:
        labels = list(string.ascii_lowercase[: rng.integers(1, 6)])
        cuts = {x: list(rng.choice(extents, rng.integers(1, 4))) for x in labels}
        if np.prod([max(1, sum(x)) for x in cuts.values()]) <= most_work:
            break
    terms = [
        rng.choice(labels, rank, replace=rank > len(labels) or rng.random() < 0.1)
        for rank in rng.choice([0, 1, 2, 2, 2, 3, 3], rng.choice([1, 2, 2, 2, 3, 4]))
    ]
    output = [x for x in rng.permutation(sorted(set().union(*terms))) if rng.random() < 0.6]
    pairs = [drawn(rng, [cuts[x] for x in term], dtype) for term in terms]
    kept = rng.integers(len(terms))
    given = [
        sparse if at == kept or rng.random() < 0.7 else with_random_strides(rng, dense)
        for at, (sparse, dense) in enumerate(pairs)
    ]
    text = f"{','.join(map(''.join, terms))}->{''.join(output)}"
    return text, given, [dense for _, dense in pairs]


@seeds(1, 100)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "int32"])
def test_any_subscripts(seed, dtype):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        text, given, dense = random_call(rng, dtype, [0, 1, 1, 2, 3, 5, 9], 20_000)
        result = es.einsum(text, *given)
        assert result.dtype == dtype
        np.testing.assert_array_equal(np.asarray(result), np.einsum(text, *dense), text)


@seeds(0, 100)
def test_blocks_that_are_cut_into_pieces_and_shared_among_threads(seed, set_threads):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        set_threads(int(rng.choice([1, 2, 3, 7])))
        dtype = rng.choice(["float64", "complex64"])
        text, given, dense = random_call(rng, dtype, [1, 2, 3, 7, 40, 90, 333], 2e6)
        expected = np.einsum(text, *[x.astype(complex) for x in dense], optimize=True)
        if abs(expected).max() < 1 << 20:  # Single precision holds such sums exactly.
            np.testing.assert_array_equal(np.asarray(es.einsum(text, *given)), expected, text)


@seeds(1, 100)
def test_matrices_of_any_blocks_either_way_round(seed, set_threads):
    rng = np.random.default_rng(seed)
    for dtype in ["float64", "complex64"] * 4:
        set_threads(int(rng.choice([1, 2, 5])))
        cuts = {x: rng.choice([1, 3, 6, 19, 50, 101, 270], rng.integers(1, 5)) for x in "ijk"}
        terms = ["".join(rng.permutation(list(x))) for x in ("ik", "kj", "ij")]
        (a, x), (b, y) = (drawn(rng, [cuts[x] for x in term], dtype) for term in terms[:2])
        text = "{},{}->{}".format(*terms)
        expected = np.einsum(text, x, y, optimize=True)
        np.testing.assert_array_equal(es.einsum(text, a, b).to_dense(), expected, text)


@seeds(1, 50)
def test_transposes_and_sums_of_one_tensor(seed, set_threads):
    rng = np.random.default_rng(seed)
    for dtype in ["float64", "complex64"] * 10:
        set_threads(int(rng.choice([1, 3])))
        labels = "ijk"[: rng.integers(1, 4)]
        cuts = [rng.choice([1, 3, 9, 37, 300][: 7 - len(labels)], 2) for _ in labels]
        text = (
            f"{labels}->{''.join(x for x in rng.permutation(list(labels)) if rng.random() < 0.6)}"
        )
        a, x = drawn(rng, cuts, dtype)
        np.testing.assert_array_equal(np.asarray(es.einsum(text, a)), np.einsum(text, x), text)
        out = np.ones(np.einsum(text, x).shape, dtype)
        es.contract(text, a, alpha=2, beta=1, out=out)
        np.testing.assert_array_equal(out, 2 * np.einsum(text, x) + 1, text)


def test_a_long_sum_and_a_wide_result():
    rng = np.random.default_rng(0)
    (a, x), (b, y) = (
        drawn(rng, sizes, share=1) for sizes in ([[300], [700, 3]], [[700, 3], [290]])
    )
    np.testing.assert_array_equal(es.tensordot(a, b, 1).to_dense(), x @ y)
    assert es.tensordot(a, a) == np.vdot(x, x)


@seeds(1, 50)
def test_scales_conjugates_and_out(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        text, given, dense = random_call(rng, "complex64", [1, 2, 3, 17], 20_000)
        conj, alpha = list(rng.random(len(given)) < 0.3), complex(rng.choice([1, 2, 1j]))
        beta = int(rng.choice([0, 1, -2]))
        conjugated = [x.conj() if flag else x for x, flag in zip(dense, conj, strict=True)]
        expected = alpha * np.einsum(text, *conjugated)
        made = es.contract(text, *given, alpha=alpha, conj=conj)
        np.testing.assert_array_equal(np.asarray(made), expected, text)
        if isinstance(made, es.BlockSparse) and rng.random() < 0.7:
            out = drawn(rng, made.sizes, "complex64", 1)[0] if rng.random() < 0.5 else made
        else:
            # The quick seed does without a kernel for the wider type.
            dtype = rng.choice(["complex64", "complex128"]) if seed else "complex64"
            old = small_integers(rng, expected.shape, dtype)
            out = with_random_strides(rng, old)
        expected = expected + beta * np.asarray(out)
        assert es.contract(text, *given, alpha=alpha, beta=beta, conj=conj, out=out) is out
        np.testing.assert_array_equal(np.asarray(out), expected, text)


def test_out_may_be_an_operand():
    a, x = drawn(np.random.default_rng(0), [[3, 20]] * 2, share=1)
    es.einsum("ij,jk->ik", a, a, out=a)
    np.testing.assert_array_equal(a.to_dense(), x @ x)


def test_the_kind_of_the_result():
    a = es.BlockSparse({(0, 1): np.ones((3, 4)), (2, 0): np.ones((2, 4))}, [[3, 5, 2], [4, 4]])
    assert list(es.einsum("ij,kj->ik", a, a).blocks) == [(0, 0), (2, 2)]
    assert list(es.einsum("ij,j->ji", a, np.arange(8.0)).blocks) == [(0, 2), (1, 0)]
    assert list(es.transpose(a).blocks) == [(0, 2), (1, 0)]
    assert "2 products" in es.explain("ij,kj->ik", a, a)
    assert type(es.einsum("ij,j", a, np.ones(8))) is np.ndarray
    assert type(es.einsum("ij,jk", a, np.ones((8, 2)))) is np.ndarray
    assert es.einsum("ij,ij", a, a) == 20
    assert es.einsum(a, [..., 0], np.full((1, 8), 2), [..., 0], [...]).sum() == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "complex128", "bool", "object", "longdouble"]
)
def test_other_types(dtype):
    rng = np.random.default_rng(0)
    for _ in range(100):
        text, given, dense = random_call(rng, dtype, [1, 2, 3, 5], 300)
        result, expected = np.asarray(es.einsum(text, *given)), np.einsum(text, *dense)
        assert result.dtype == dtype or not result.ndim
        np.testing.assert_array_equal(result, expected, text)


def test_a_missing_block_meets_nothing():
    a = es.BlockSparse({(0, 0): [[1.0]]}, [[1], [1, 1]])
    assert es.einsum("ij,j->i", a, np.array([2, np.nan])) == [2]
    infinite = es.BlockSparse({(0, 0): np.full((2, 3), np.inf, "complex64")}, [[2], [3]])
    np.testing.assert_array_equal(es.einsum("ij->ji", infinite).data, infinite.data)


def test_more_keys_than_64_bits_can_number():
    sizes, keys = [[1] * 1000] * 8, [(999,) * 8, (5,) * 8]
    a = es.BlockSparse({key: np.full([1] * 8, 3.0) for key in keys}, sizes)
    result = es.einsum("abcdefgh,abcdefgh->hgfedcba", a, a)
    assert list(result.blocks) == keys[::-1]
    assert list(result.data) == [9, 9]


def test_the_plan_is_kept_for_the_same_structure():
    a, b = (drawn(np.random.default_rng(1), [[3, 4, 5]] * 2)[0] for _ in "ab")
    es.einsum("ij,jk->ik", a, a)
    entries = len(plan_cache.entries)
    with es.profile() as report:
        es.einsum("ij,jk->ik", b, b.with_data(2 * b.data))
    assert len(plan_cache.entries) == entries
    assert "sparse" in str(report)


def test_blocks_are_views_and_copies_are_whole():
    a = es.BlockSparse({1: [1.0, 2.0]}, [[1, 2]])
    a.blocks[1] *= 2
    for other in (a, copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        assert other.to_dense().tolist() == [0, 2, 4]
    with pytest.raises(KeyError, match="not stored"):
        a.blocks[(0,)] = [1.0]


def test_scaling_keeps_it_sparse():
    a = es.BlockSparse({1: [3.0, 4.0]}, [[1, 2]])
    for scaled in (a * 2, np.float64(2) * a, 10 * a / np.linalg.norm(a.data)):
        assert list(scaled.blocks[1]) == [6, 8]
    with pytest.raises(TypeError, match="unsupported operand"):
        a * a


def test_errors_name_the_place():
    a = es.BlockSparse({(0, 1): np.ones((3, 4))}, [[3, 5], [4, 4]])
    lines_up = r"axis 1 of operand 0 has sizes \[4, 4\], but axis 0 of operand 1 has sizes \[3, 5\]"
    with pytest.raises(ValueError, match="along index 'j': " + lines_up):
        es.einsum("ij,jk", a, a)
    with pytest.raises(ValueError, match=lines_up):
        es.tensordot(a, a, 1)
    with pytest.raises(ValueError, match="index 'j' has extent 8 on operand 0"):
        es.einsum("ij,j", a, np.ones(7))
    with pytest.raises(ValueError, match=r"block \(0, 0\), which out lacks"):
        es.einsum("ij,kj->ik", a, a, out=es.BlockSparse({}, [[3, 5]] * 2))
    with pytest.raises(ValueError, match="never broadcast"):
        es.einsum("i,i", es.BlockSparse({0: [1.0]}, [[1]]), np.ones(3))
    with pytest.raises(ValueError, match=r"shape \(3, 3\), .* \(3, 4\): they differ on axis 1"):
        es.BlockSparse({(0, 1): np.ones((3, 3))}, a.sizes)
    with pytest.raises(ValueError, match="out of range on axis 0"):
        es.BlockSparse({(-1, 1): np.ones((5, 4))}, a.sizes)
    with pytest.raises(TypeError, match="a list of integers for each axis"):
        es.BlockSparse({}, [3, 5])


@pytest.mark.slow
def test_a_notebook_shows_the_explanation():
    a = es.BlockSparse({(0, 1): np.ones((3, 4))}, [[3, 5], [4, 4]])
    for x in (a, a.with_data(a.data.astype(int)), es.BlockSparse({}, a.sizes)):
        assert "products" in es.explain("ij,kj->ik", x, x)._repr_html_()


def test_without_a_compiler():
    code = """
        import numpy as np, einsmith as es
        a = es.BlockSparse({(0, 1): np.ones((3, 4))}, [[3, 5], [4, 4]])
        print(es.einsum("ij,j->i", a, np.arange(8.0)[::-1]).tolist())
    """
    done = run_python(code, EINSMITH_CC=NO_COMPILER)
    assert done.stdout.strip() == str([6.0] * 3 + [0.0] * 5)
    assert "answers through NumPy" in done.stderr
