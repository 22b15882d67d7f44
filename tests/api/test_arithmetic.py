"""The formula's arithmetic is what runs: no cancellation, overflow, rounding or NaN is added."""

import numpy as np
import pytest
from exports import Export
from formulas import CASES, cases
from fusions import fuse
from layers import channels_last, check_all_passes, random_layer
from numpy.testing import assert_array_equal
from plans import run_on_numpy
from support import seeds

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.ir.dtypes import as_dtype
from einsmith.planning import slicing
from einsmith.planning.planner import make_plan
from einsmith.planning.target import DEFAULT, NumpyTarget
from einsmith.runtime.targets import this_cpu


def on_numpy(text, sizes, arrays, dtype="float64"):
    """The lowered program, without the cost of compiling it."""
    given = {name: x for name, x in arrays.items() if x is not None}
    shapes = {name: x.shape for name, x in given.items()}
    workload = make_formula(text, sizes, shapes).workload(as_dtype(dtype))
    (name,) = workload.program.outputs
    shape, _, kind = workload.layouts({})[name]
    given.setdefault(name, np.empty(shape, kind))
    run_on_numpy(workload, given)
    return given[name]


@cases(quick=CASES)
def test_through_numpy(case):
    case.check(on_numpy(case.text, case.sizes, case.arrays(), case.dtype))


@cases(quick=["a sum of differences", "an absent factor", "an infinite tap of a scatter"])
@pytest.mark.parametrize("always", [pytest.param(False, marks=pytest.mark.slow), True])
def test_on_the_kernels(case, always, monkeypatch):
    fuse(monkeypatch, always)
    kernel = es.compile(case.text, case.sizes, dtype=case.dtype, shapes=case.shapes())
    case.check(kernel(**case.arrays()))


@cases(quick=["an infinite tap of a scatter"])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_an_export(case, dynamic, tmp_path):
    problem = make_formula(case.text, case.sizes, case.shapes())
    export = Export(tmp_path, problem, case.dtype, dynamic)
    shapes = dict.fromkeys("dey", np.shape(case.expected))
    (result,) = export.call(export.library().f, case.arrays(), case.sizes, shapes)
    case.check(result)


@pytest.mark.parametrize("shape", [(2, 3), (40, 50), (3, 3000)])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "longdouble"])
def test_a_copy_keeps_the_sign_of_zero(shape, dtype):
    zeros = -np.zeros(shape, dtype)
    for copy in (
        es.einsum("ij->ji", zeros, order="C"),
        es.einsum("ij->ji", zeros, out=np.ones(shape[::-1], dtype)),
    ):
        assert np.signbit(copy.real).all()
        assert_array_equal(np.signbit(copy.imag), np.signbit(zeros.imag).T)
    assert not np.signbit(es.einsum("ij->i", zeros).real).any()  # as in NumPy


def random_value(rng, depth, known):
    """Returns its text, and a function of the tensors that gives None where it is absent."""
    choice = rng.random()
    if not depth or choice < 0.2:
        name = str(rng.choice(known))
        return f"{name}[i]", lambda tensors: tensors[name]
    (a, f), (b, g) = (random_value(rng, depth - 1, known) for _ in range(2))
    if choice < 0.3:
        return f"relu({a})", lambda tensors: np.maximum(zero_for_none(f(tensors)), 0)
    if choice < 0.4 and "sum" not in a:

        def total(tensors):
            x, m = f(tensors), tensors["m"]
            return None if x is None or m is None else (x[:, None] * m).sum(1)

        return f"sum({a} * m[i,k])", total
    operator = str(rng.choice([*"+-**"]))

    def value(tensors):
        x, y = f(tensors), g(tensors)
        if operator == "*":
            return None if x is None or y is None else x * y
        sign = 1 if operator == "+" else -1
        return None if x is None and y is None else zero_for_none(x) + sign * zero_for_none(y)

    return f"({a} {operator} {b})", value


def zero_for_none(values):
    return np.zeros(24) if values is None else values


def check_absence(rng, compile_program):
    (first, f), (second, g) = (random_value(rng, 3, list(known)) for known in ("abcd", "abttt"))
    text = f"t[i] = {first}\ny[i] = {second}"
    sizes = {"i": 24} | ({"k": 3} if "k" in text else {})
    run = compile_program(text, sizes)
    for _ in range(8):
        tensors = {name: rng.integers(-2, 3, 24).astype(float) for name in "abcd"}
        tensors["m"] = rng.integers(-2, 3, (24, 3)).astype(float)
        for values in tensors.values():
            values[rng.integers(24, size=3)] = np.nan
        tensors = {name: x if rng.random() < 0.6 else None for name, x in tensors.items()}
        expected = zero_for_none(g(tensors | {"t": f(tensors)}))
        given = {name: x for name, x in tensors.items() if f"{name}[" in text}
        assert_array_equal(run(given), expected, text)


@seeds(1, 10)
def test_a_product_with_an_absent_factor_is_zero_through_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        check_absence(rng, lambda text, sizes: lambda given: on_numpy(text, sizes, given))


@seeds(1, 12)
def test_a_product_with_an_absent_factor_is_zero(seed, monkeypatch, tmp_path):
    def compiled(text, sizes):
        if seed % 4 < 2:
            kernel = es.compile(text, sizes)
            return lambda given: kernel(**given)
        export = Export(tmp_path, make_formula(text, sizes), dynamic=seed > 7)
        function = export.library().f
        return lambda given: export.call(function, given, sizes, {"y": 24})[0]

    fuse(monkeypatch, always=seed % 2 == 0)
    check_absence(np.random.default_rng(seed), compiled)


def test_a_transposed_convolution_spreads_a_nan_only_where_it_lands():
    x = np.ones((1, 1, 4, 4))
    x[0, 0, 1, 2] = np.nan
    y = es.conv_transpose(x, np.ones((1, 1, 3, 3)), dilation=2, padding=1)[0, 0]
    rows, columns = np.nonzero(np.isnan(y))
    assert (sorted(set(rows)), sorted(set(columns)), len(rows)) == ([0, 2, 4], [1, 3, 5], 9)


@seeds(0, 12)  # The tests of each form sample this.
def test_convolutions_of_numbers_that_are_not_finite(seed):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "float64", "float16"][seed % 3]
    for _ in range(12):
        arrange = [np.copy, lambda v: channels_last(v) if v.ndim > 1 else v][rng.integers(2)]
        check_all_passes(rng, *random_layer(rng, 60_000), dtype, arrange, is_spoilt=True)


def test_an_index_takes_its_size_from_an_axis_that_nothing_shifts():
    kernel = es.compile("d[i] = (u[i+1] - u[i]) / h[i]", {"i": 2}, dynamic=True)
    assert kernel(u=np.arange(5.0) ** 2, h=np.ones(4)).tolist() == [1, 3, 5, 7]


def test_a_scatter_reads_no_more_of_a_longer_axis_than_its_index_spans():
    text = "y[p+r] += sum(x[c,p] * w[c,r])\ny[p] += sum(x[c,p+1])"
    x, w = np.arange(12.0).reshape(2, 6), np.ones((2, 2))
    expected = np.convolve(x[:, :4].sum(0), [1, 1]) + np.append(x[:, 1:5].sum(0), 0)
    arrays = {"y": np.zeros(5), "x": x, "w": w}
    assert_array_equal(on_numpy(text, {"p": 4, "r": 2, "c": 2}, arrays), expected)


@pytest.mark.parametrize("third", ["c[i,k]", "y[i,k]", "c[i-1,k+1]"])
@pytest.mark.parametrize("target", [NumpyTarget(), this_cpu()], ids=["numpy", "cpu"])
def test_a_sum_of_differences_never_stores_all_its_addends(third, target):
    text = f"y[i,j] += sum(a[i,k] * b[k,j] - {third} * d[k,j])"
    formula = make_formula(text, dict.fromkeys("ijk", 600), {third[0]: (600, 600)})
    plan = make_plan(formula.workload(as_dtype("float32")), {}, target, DEFAULT)
    assert (
        max(plan.layouts[x.tensor].bytes for y in plan.steps for x in y.statement.outputs) < 2**25
    )


@pytest.mark.parametrize("most_bytes", [8, 800])
def test_a_sum_of_differences_in_slices(most_bytes, monkeypatch):
    monkeypatch.setattr(
        slicing.Slicer, "_limit", lambda _, x, is_addends: most_bytes if is_addends else np.inf
    )
    a, b, y = np.random.default_rng(0).integers(-3, 4, (3, 7, 7)).astype(float)
    text, expected = "y[i,j] += sum(a[i,k] * b[k,j] - y[i,k] * a[k,j])", y + a @ b - y @ a
    assert_array_equal(on_numpy(text, dict.fromkeys("ijk", 7), {"a": a, "b": b, "y": y}), expected)
