"""Attention and chains of small matrices, each in one kernel whether or not that pays."""

import itertools
import math

import numpy as np
import pytest
from arrays import upload, values
from cascades import PROGRAMS, inputs_of, masked, workload_of
from support import with_random_strides
from test_exported import built  # noqa: F401

import einsmith as es
from einsmith.frontends.derivatives import differentiate
from einsmith.frontends.formula import make_formula
from einsmith.frontends.writing import FreshNames
from einsmith.ir.evaluate import evaluate
from einsmith.planning.cascades import regions, search
from einsmith.targets.gpu import target
from einsmith.targets.gpu.cascade.choose import CascadeTiling

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZES = {"h": 2, "i": 37, "j": 53, "d": 10, "c": 18, "g": 2}
TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "tf32": 0.1, "float16": 2e-3, "bfloat16": 1e-2}
UNFUSED = ("cross-entropy", "sums over rows")
# Each way to multiply has a type, a card, and whether single precision is widened.
METHODS = {
    "BFLOAT16_HALVES": ("bfloat16", 90, False),
    "FLOAT64": ("float64", 90, False),
    "MULTIPLY_ADDS": ("float32", 86, False),
    "TF32_HALVES": ("float16", 80, False),
    "TF32": ("tf32", 80, False),
    "FLOAT64 for float32": ("float32", 90, True),
    "MULTIPLY_ADDS with no asynchronous copies": ("float16", 75, False),
}


@pytest.fixture
def fusing(monkeypatch, become):
    """Returns a function that takes a way to multiply, and gives its options."""
    monkeypatch.setattr(regions, "_LEAST_BYTES", 0)
    monkeypatch.setattr(search, "WORTH_OF_MEMORY", math.inf)
    methods = set()

    def by(method):
        dtype, capability, widens = METHODS[method]

        def small_tiles(problem):
            tiling = CascadeTiling(problem, 2, 16, widens)
            methods.update(x.method for x in tiling.operands)
            return [tiling]

        become(capability)
        monkeypatch.setattr(target, "cascade_candidates", small_tiles)
        return {
            "dtype": dtype.replace("tf32", "float32"),
            "precision": "tf32" if dtype == "tf32" else None,
        }

    by.methods = methods
    return by


def check(kernel, workload, arrays, method, given=None):
    tolerance = TOLERANCES[METHODS[method][0]]
    expected = evaluate(
        workload.program, workload.sizes, {x: y.astype(float) for x, y in arrays.items()}
    )
    found = kernel(**{name: upload(x) for name, x in arrays.items()} | (given or {}))
    for own, wanted in zip(found if type(found) is tuple else [found], expected, strict=True):
        np.testing.assert_allclose(
            own.get().astype(float), wanted.astype(float), tolerance, tolerance
        )


def trials():
    others = (name for name in PROGRAMS if name not in ("causal", *UNFUSED))
    for pair in [
        *(("causal", x) for x in METHODS),
        *zip(others, itertools.cycle(METHODS)),
    ]:
        yield pytest.param(*pair, marks=slow)


@pytest.mark.parametrize(("name", "method"), list(trials()))
def test_values_agree_with_the_evaluator(name, method, fusing):
    options = fusing(method)
    workload = workload_of(text := PROGRAMS[name][0], sizes=SIZES)
    kernel = es.compile(text, workload.sizes, target="cuda", **options)
    assert "cascade kernel" in kernel.explain()
    for seed, special in enumerate([1, np.nan, np.inf, -np.inf, np.inf]):
        rng, arrays = np.random.default_rng(seed), inputs_of(workload, float, seed)
        array = arrays["v" if seed == 4 and "v" in arrays else rng.choice(list(arrays))]
        array.flat[-1 if seed == 4 else rng.integers(array.size)] = special
        check(
            kernel,
            workload,
            {x: (y / 3).astype(options["dtype"]) for x, y in arrays.items()},
            method,
        )
    assert name != "causal" or method.split()[0] in fusing.methods


@slow
@pytest.mark.parametrize("name", ["causal", "by logsumexp", "no softmax"])
def test_a_gradient(name, fusing):
    options, text = fusing("FLOAT64"), PROGRAMS[name][0]
    program = make_formula(text, {}).checked(np.dtype(float))
    text, _, gradients, *_ = differentiate(program, program.outputs, "q", FreshNames([text]))
    workload = workload_of(text, sizes=SIZES, outputs=(outputs := list(gradients.values())))
    kernel = es.compile(text, workload.sizes, target="cuda", outputs=outputs, **options)
    check(kernel, workload, inputs_of(workload, float), "FLOAT64")
    assert fusing.methods


@slow
def test_layers_with_biases_and_a_gather(fusing):
    text = """
        t[i,j] = gelu(sum(x[label[i],d] * w[j,d]) + bias[j])
        u[i,c] = sum(t[i,j] * v[j,c]) + shift[c+1]
        y[c,i] = u[i,c] / sqrt(sum(u[i,g] * u[i,g]))
    """
    sizes = {"i": 37, "j": 53, "d": 10, "c": 18, "g": 18}
    shapes = {"x": (53, 10), "shift": (18,)}
    kernel = es.compile(text, sizes, shapes=shapes, target="cuda", **fusing("FLOAT64"))
    workload = make_formula(text, sizes, shapes).workload(np.dtype(float))
    check(kernel, workload, inputs_of(workload, float), "FLOAT64")
    assert fusing.methods


@slow
def test_several_results_and_absent_inputs(fusing):
    options, outputs = fusing("FLOAT64"), ["out", "z"]
    text = masked("j <= i") + "z[h,i] = top[h,i] + log(total[h,i])"
    workload = workload_of(text, sizes=SIZES, outputs=outputs)
    kernel = es.compile(text, workload.sizes, target="cuda", outputs=outputs, **options)
    arrays = inputs_of(workload, float)
    check(kernel, workload, arrays, "FLOAT64")
    check(kernel, workload, arrays | {"v": 0 * arrays["v"]}, "FLOAT64", {"v": None})
    spoilt = {"q": None, "k": upload(np.nan * arrays["k"])}
    check(kernel, workload, arrays | {"q": 0 * arrays["q"]}, "FLOAT64", spoilt)


@pytest.mark.parametrize(
    "method", [x if x == "FLOAT64" else pytest.param(x, marks=slow) for x in METHODS]
)
def test_a_batched_chain_in_any_layout(method, fusing, emulator_if_any):
    rng, options = np.random.default_rng(list(METHODS).index(method)), fusing(method)
    i, j, k, l = rng.integers(9, 40, 4)  # noqa: E741
    operands = [values(rng, (3, *x), options["dtype"]) for x in ((i, j), (j, k), (k, l))]
    expected = np.einsum("bij,bjk,bkl->bil", *(x.astype(float) for x in operands), optimize=True)
    given = [upload(with_random_strides(rng, x)) for x in operands]
    found = es.einsum("bij,bjk,bkl->bil", *given, precision=options["precision"]).get()
    assert np.array_equal(found, expected.astype(found.dtype))
    assert method.split()[0] in fusing.methods
    assert not (emulator_if_any and emulator_if_any.counter("bank_conflicts"))


@slow
def test_an_export_passes_its_own_test(fusing, built):  # noqa: F811
    fusing("BFLOAT16_HALVES")
    workload = workload_of(text := PROGRAMS["window"][0], sizes=SIZES)
    export, library = built(make_formula(text, workload.sizes), "bfloat16")
    assert "run_rows" in (export.folder / "f.cu").read_text()
    assert library.self_test() == 0
