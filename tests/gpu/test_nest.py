"""Reductions, conditions, gathers and scatters on a GPU."""
# ruff: noqa: F811

import numpy as np
import pytest
from arrays import upload
from general_programs import GeneralProgram, check_functions
from support import seeds, with_random_strides
from test_exported import built as cuda_export  # noqa: F401
from test_hip import built as hip_export  # noqa: F401

import einsmith as es
from einsmith.frontends.formula import make_formula

DTYPES = ["float32", "float64", "complex64"]


@seeds(0, 40)
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    program = GeneralProgram(rng, [*DTYPES, "float16"][seed % 4], largest=12, depth=2)
    options = {"dtype": program.dtype, "shapes": program.shapes}
    kernel = es.compile(program.text, program.sizes, target="cuda", **options)
    arrays = {x: upload(with_random_strides(rng, y)) for x, y in program.inputs().items()}
    if arrays:
        program.check(kernel(**arrays).get())
    program.leave_out_inputs()
    arrays = {name: x if x is None else upload(x) for name, x in program.inputs().items()}
    if any(x is not None for x in arrays.values()):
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


def exported(built, program, *arguments):
    problem = make_formula(program.text, program.sizes, program.shapes)
    export, library = built(problem, program.dtype.name, *arguments)
    shapes = {"y": program.expected.shape}
    program.check(*export.call(library.f, program.inputs(), program.sizes, shapes, upload))
    assert library.self_test() == 0


@pytest.mark.parametrize("dynamic", [False, True])
@seeds(0, 12)
def test_random_exports(seed, dynamic, cuda_export):
    rng = np.random.default_rng([seed, dynamic])
    exported(cuda_export, GeneralProgram(rng, DTYPES[seed % 3], depth=2), dynamic)


@seeds(0, 6)
def test_random_exports_for_amd(seed, hip_export):
    program = GeneralProgram(np.random.default_rng([seed, 2]), DTYPES[seed % 3], depth=2)
    exported(hip_export, program, "gfx942", seed % 2 == 0)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_export_refuses_an_index_out_of_range(dynamic, cuda_export):
    text, sizes = (
        "y[2*index[e]+c] += max(x[(e+j) % n] * (j != c))",
        {"e": 3, "c": 2, "j": 2, "n": 4},
    )
    export, library = cuda_export(make_formula(text, sizes, {"y": (6,)}), "float32", dynamic)
    given = {"y": np.zeros(6, "f"), "index": np.array([2, 0, 2]), "x": np.float32([1, 2, 4, 8])}
    (y,) = export.call(library.f, given, sizes, {}, upload)
    assert y.tolist() == [4, 2, 0, 0, 10, 5]
    for bad in (3, -1, 2**63 - 1, None):
        given["index"] = bad and np.array([2, bad, 2])
        assert not export.call(library.f, given, sizes, {}, upload, status=1)[0].any()
    assert library.self_test() == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_for_amd_are_accurate(dtype, hip_export):
    """They are our own, since ROCm's device library may be absent."""

    def call(text, outputs, **given):
        sizes, shapes = {"i": len(given["x"])}, dict.fromkeys(outputs, given["x"].shape)
        export, library = hip_export(make_formula(text, sizes, outputs=outputs), dtype, "gfx942")
        return export.call(library.f, given, sizes, shapes, upload)

    check_functions(dtype, call)


@pytest.mark.slow
def test_causal_attention():
    text = """
        s[i,j] = where(j <= i, sum(q[i,d] * k[j,d]) / 2, -inf)
        top[i] = max(s[i,j])
        e[i,j] = exp(s[i,j] - top[i])
        total[i] = sum(e[i,j])
        out[i,c] = sum(e[i,j] * v[j,c]) / total[i]
    """
    q, k, v = np.random.default_rng(0).normal(size=(3, 190, 4)).astype("f")
    kernel = es.compile(text, {"i": 190, "j": 190, "d": 4, "c": 4}, dtype="float32", target="cuda")
    weights = np.tril(np.exp(q @ k.T / 2))
    result = kernel(q=upload(q), k=upload(k), v=upload(v)).get()
    np.testing.assert_allclose(result, weights @ v / weights.sum(1, keepdims=True), atol=1e-5)
