"""opt_einsum, cotengra and quimb on our kernels. A profile shows that the steps do arrive."""

import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose
from support import reference, run_python, seeds

import einsmith as es
from einsmith.reports.profiling import report as reports
from einsmith.runtime.floor import Floor

ROOT = Path(__file__).parents[2]
OWN_FUNCTIONS = {"implementation": (es.einsum, es.tensordot)}
WAYS = pytest.mark.parametrize(
    "way",
    [
        {"backend": "einsmith"},
        {"backend": "einsmith", "prefer_einsum": True},
        OWN_FUNCTIONS,
        OWN_FUNCTIONS | {"prefer_einsum": True},
    ],
    ids=["backend", "backend-einsum", "implementation", "implementation-einsum"],
)
NETWORKS = {
    "chain": "ij,jk,kl,lm->mi",
    "scalar": "ij,jk,ki->",
    "hyper-indices": "ax,bx,cxy,ya->xcb",
    "traces and lone sums": "iij,jkz,kl,m->ml",
    "a scalar operand": ",ij,jk->ki",
    "non-ASCII": "αβ,βЖ,Ж中é,é->中α",
}
EACH_NETWORK = pytest.mark.parametrize("text", NETWORKS.values(), ids=NETWORKS)


@pytest.fixture(autouse=True)
def no_measuring(monkeypatch):
    monkeypatch.setattr(reports, "floor_at", lambda place, dtype: Floor(1, 1))


@pytest.fixture
def cotengra():
    return pytest.importorskip("cotengra")


@pytest.fixture
def qtn():
    """Its tests are slow, since quimb compiles for many seconds when it is first imported."""
    return pytest.importorskip("quimb.tensor")


@contextmanager
def steps_arrive(least):
    with es.profile() as report:
        yield
    assert report.data["calls"] >= least


def network(text):
    """Its arrays and its value."""
    rng, labels = np.random.default_rng(0), sorted(set(text) - set(",->"))
    terms = text.partition("->")[0].split(",")
    arrays = [rng.normal(size=[5 + labels.index(x) for x in term]) for term in terms]
    in_ascii = text.translate({ord(x): chr(97 + at) for at, x in enumerate(labels)})
    return arrays, reference(in_ascii, *arrays)


def ring(count):
    """The trace of a product of matrices, with an index for each."""
    matrices = np.random.default_rng(0).normal(size=(count, 8, 8)) / 8**0.5
    symbol = opt_einsum.get_symbol
    text = ",".join(symbol(at) + symbol((at + 1) % count) for at in range(count)) + "->"
    return text, list(matrices), np.trace(np.linalg.multi_dot(matrices))


@EACH_NETWORK
@pytest.mark.parametrize("use_blas", [True, False])
def test_opt_einsum(text, use_blas):
    arrays, expected = network(text)
    with steps_arrive(len(arrays) - 1):
        result = opt_einsum.contract(text, *arrays, backend="einsmith", use_blas=use_blas)
    assert_allclose(result, expected)


@pytest.mark.parametrize("use_blas", [True, False])
def test_opt_einsums_expressions_constants_and_out(use_blas):
    (a, b, c, d), expected = network(text := NETWORKS["chain"])
    expression = opt_einsum.contract_expression(
        text,
        a.shape,
        b,
        c,
        d.shape,
        constants=[1, 2],
        optimize=[(1, 2), (0, 1), (0, 1)],
        use_blas=use_blas,
    )
    with steps_arrive(1):
        expression.evaluate_constants(backend="einsmith")
    out = np.empty_like(expected)
    with steps_arrive(4):
        assert_allclose(expression(a, d, backend="einsmith"), expected)
        assert expression(2 * a, d, out=out, backend="einsmith") is out
    assert_allclose(out, 2 * expected)


def test_opt_einsums_other_options():
    arrays, expected = network(text := NETWORKS["chain"])
    options = {"backend": "einsmith", "use_blas": False}
    with steps_arrive(5):
        result = opt_einsum.contract(
            text, *arrays, order="F", dtype=float, casting="safe", **options
        )
        assert_allclose(opt_einsum.contract(text, *arrays, memory_limit=1, **options), expected)
        a, b = arrays[:2]
        assert_allclose(
            opt_einsum.contract(a, ["x", "bond"], b, ["bond", "y"], ["y", "x"], **options),
            (a @ b).T,
        )
    assert_allclose(result, expected)
    assert result.flags.f_contiguous
    with opt_einsum.shared_intermediates(), es.profile() as report:
        for _ in range(2):
            assert_allclose(opt_einsum.contract(text, *arrays, backend="einsmith"), expected)
    assert report.data["calls"] == 3


@pytest.mark.parametrize("use_blas", [True, False])
def test_opt_einsum_past_52_indices(use_blas):
    text, arrays, expected = ring(60)
    with steps_arrive(59):
        result = opt_einsum.contract(text, *arrays, backend="einsmith", use_blas=use_blas)
    assert_allclose(result, expected)


@pytest.mark.parametrize("use_blas", [True, False])
def test_one_step_past_52_indices(use_blas):
    labels = "".join(map(opt_einsum.get_symbol, range(61)))
    a, b = np.ones((20, *[1] * 29, 30)), np.ones((30, *[1] * 29, 40))
    text = f"{labels[:31]},{labels[30:]}->{labels[:30]}{labels[31:]}"
    result = opt_einsum.contract(text, a, b, backend="einsmith", use_blas=use_blas)
    assert np.array_equal(result, np.full((20, *[1] * 58, 40), 30))


@pytest.mark.parametrize("dtype", ["float64", "bool", "object", ">f8"])
def test_a_repeated_tensordot_tells_its_axes_apart(dtype):
    a, b = np.random.default_rng(0).integers(0, 3, (2, 5, 5, 5)).astype(dtype)
    for axes in 2 * [
        0,
        1,
        3,
        (0, 1),
        (1, 0),
        ((0, 1), (1, 0)),
        ([0, 1], [2, 1]),
        [[2], [0]],
        ((), ()),
    ]:
        for x in (a, a.T):
            assert np.array_equal(es.tensordot(x, b, axes), np.tensordot(x, b, axes))
    with pytest.raises(ValueError, match="axis 2 of operand 0 has extent 5"):
        es.tensordot(a, b[:1], 1)


@WAYS
@EACH_NETWORK
def test_cotengra(cotengra, text, way):
    arrays, expected = network(text)
    with steps_arrive(len(arrays) - 1):
        assert_allclose(cotengra.einsum(text, *arrays, optimize="greedy", **way), expected)


@WAYS
@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("sliced", ["", "y", "xb", "ayc"])
def test_cotengra_slices_and_strips_exponents(cotengra, sliced, strips, way):
    arrays, expected = network(text := NETWORKS["hyper-indices"])
    tree = cotengra.einsum_tree(
        text, *(x.shape for x in arrays), optimize="greedy", canonicalize=False
    )
    for index in sliced:
        tree.remove_ind_(index)
    with steps_arrive(3 * tree.nslices):
        result = tree.contract(arrays, strip_exponent=strips, check_zero=strips, **way)
    assert_allclose(result[0] * 10 ** result[1] if strips else result, expected)


@WAYS
def test_cotengra_past_52_indices_and_past_the_largest_float(cotengra, way):
    text, arrays, expected = ring(60)
    huge = [x * 1e10 for x in arrays]
    with steps_arrive(59):
        mantissa, exponent = cotengra.einsum(
            text, *huge, optimize="greedy", strip_exponent=True, **way
        )
    assert_allclose(mantissa * 10 ** (exponent - 600), expected)


@pytest.mark.parametrize("text", ["ij->ij", "ij->ji", "ii->", "ij->j"])
@pytest.mark.parametrize("strips", [False, True])
def test_cotengra_with_one_tensor(cotengra, text, strips):
    arrays, expected = network(text)
    result = cotengra.einsum(text, *arrays, backend="einsmith", strip_exponent=strips)
    assert_allclose(result[0] * 10 ** result[1] if strips else result, expected)


@WAYS
def test_cotengras_expressions_with_constants(cotengra, way):
    (a, b, c, d), expected = network(text := NETWORKS["chain"])
    options = {"constants": [1, 2], "optimize": [(1, 2), (0, 1), (0, 1)], **way}
    backend = options.pop("backend", None)
    expression = cotengra.einsum_expression(text, a.shape, b, c, d.shape, **options)
    with es.profile() as report:
        assert_allclose(expression(a, d, backend=backend), expected)
    assert report.data["calls"] == 2


@EACH_NETWORK
@pytest.mark.parametrize("prefer_einsum", [False, True])
def test_cotengras_autojit(cotengra, text, prefer_einsum):
    arrays, expected = network(text)
    options = {"optimize": "greedy", "prefer_einsum": prefer_einsum, **OWN_FUNCTIONS}
    with steps_arrive(len(arrays) - 1):
        assert_allclose(cotengra.einsum(text, *arrays, autojit=True, **options), expected)


@pytest.mark.slow
@WAYS
def test_cotengra_keeps_tensors_and_their_gradients(cotengra, way):
    torch = pytest.importorskip("torch")
    arrays, _ = network(text := NETWORKS["hyper-indices"])
    tree = cotengra.einsum_tree(
        text, *(x.shape for x in arrays), optimize="greedy", canonicalize=False
    )
    tree.remove_ind_("c")
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    mantissa, exponent = tree.contract(tensors, strip_exponent=True, **way)
    results = mantissa * 10**exponent, torch.einsum(text, *tensors)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), tensors) for x in results))


@seeds(1, 30)
@WAYS
def test_cotengra_on_random_networks(cotengra, seed, way):
    inputs, output, shapes, sizes = cotengra.utils.rand_equation(
        12, 3, n_out=2, n_hyper_in=2, n_hyper_out=1, d_min=1, d_max=4, seed=seed
    )
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in shapes]
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy")
    expected = tree.contract(arrays)
    with steps_arrive(11):
        result = tree.slice(target_slices=4, seed=seed).contract(arrays, **way)
    assert_allclose(result, expected, atol=1e-10 * abs(expected).max())


def test_the_names_for_autoray_are_not_public():
    assert not {"abs", "array", "log10", "max", "stack"} & {*dir(es), *es.__all__}


@pytest.mark.slow
def test_nor_there_without_it():
    run_python("import einsmith; assert not hasattr(einsmith, 'max')")


@pytest.mark.slow
@WAYS
@pytest.mark.parametrize("strips", [False, True])
def test_quimb(qtn, strips, way):
    lattice = qtn.TN2D_rand(6, 6, 2, seed=0)  # of 60 indices
    expected = lattice.contract(all, optimize="greedy")
    with steps_arrive(35):
        result = lattice.contract(all, optimize="greedy", strip_exponent=strips, **way)
    assert_allclose(result[0] * 10 ** result[1] if strips else result, expected)


@pytest.mark.slow
def test_quimbs_contract_backend(qtn):
    state = qtn.MPS_rand_state(8, 6, seed=0)
    hyper = qtn.HTN2D_classical_ising_partition_function(3, 3, 0.4)

    def results():
        return [
            state.H @ state,
            (state[0] @ state[1]).data,
            (state[3] & state[4]).contract().data,
            qtn.tensor_contract(state[2]).data,
            state.to_dense(),
            hyper.contract(all, output_inds=(), optimize="greedy"),
            hyper.contract(all, output_inds=["s0,0", "s1,1"], optimize="greedy").data,
        ]

    expected = results()
    with qtn.contract_backend("einsmith"), steps_arrive(40):
        for ours, theirs in zip(results(), expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.slow
def test_quimbs_algorithms(qtn):
    def results():
        dmrg = qtn.DMRG2(qtn.MPO_ham_heis(10), bond_dims=[32], p0=qtn.MPS_rand_state(10, 4, seed=0))
        dmrg.opts["local_eig_ham_dense"] = False
        dmrg.solve(tol=1e-9)
        circuit = qtn.circ_ansatz_1D_brickwork(8, 4, seed=0)
        boundary = qtn.TN2D_classical_ising_partition_function(6, 6, 0.4).contract_boundary(
            max_bond=8
        )
        z = np.diag([1.0, -1.0])
        samples = [int(bits, 2) for bits in circuit.sample(3, seed=0)]
        return [
            dmrg.energy,
            circuit.amplitude("0" * 8),
            circuit.local_expectation(z, 3),
            boundary,
            *samples,
        ]

    expected = results()
    with qtn.contract_backend("einsmith"), qtn.tensor_linop_backend("einsmith"), steps_arrive(500):
        assert_allclose(results(), expected, rtol=1e-6)


@pytest.mark.slow
def test_the_circuit_example(qtn, monkeypatch, capsys):
    spec = importlib.util.spec_from_file_location("example", ROOT / "examples/quantum_circuit.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    options = "--rows 3 --columns 3 --cycles 8 --dtype complex128 --profile"
    monkeypatch.setattr(sys, "argv", ["example", *options.split()])
    example.main()
    output = capsys.readouterr().out
    exact = example.random_circuit(3, 3, 8, 0).to_dense(optimize="greedy", simplify_sequence="R")[
        0, 0
    ]
    assert f"einsmith: {exact:.5e}" in output
    assert "over floor" in output


def test_a_float_is_no_axis_even_after_an_equal_integer():
    a = np.ones((3, 3))
    for call in (
        lambda one: es.tensordot(a, a, (one, 0)),
        lambda one: es.tensordot(a, a, ([0], [one])),
        lambda one: es.einsum(a, [0, one], a, [1, 2]),
    ):
        assert call(1)[0, 0] == call(np.int64(1))[0, 0] == 3
        with pytest.raises(TypeError):
            call(1.0)
