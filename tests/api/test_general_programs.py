"""Reductions, conditions, gathers and periodic subscripts in index notation."""

import tracemalloc

import numpy as np
import pytest
from general_programs import GeneralProgram, check_functions
from numpy.testing import assert_allclose, assert_array_equal
from plans import run_on_numpy
from support import seeds, with_random_strides

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.ir.evaluate import evaluate
from einsmith.planning.plan import Loop, nodes_in
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, NumpyTarget
from einsmith.runtime.cpu.numpy_executor import on_numpy

DTYPES = ["float64", "float32", "float64", "complex128"]


@seeds(1, 40)
def test_random_programs_mean_what_numpy_says(seed):
    """The evaluator, and then the plan as NumPy runs it."""
    rng = np.random.default_rng(seed)
    for dtype in DTYPES * 12:
        program = GeneralProgram(rng, dtype)
        workload = make_formula(program.text, program.sizes, program.shapes).workload(program.dtype)
        with np.errstate(all="ignore"):
            program.check(*evaluate(workload.program, workload.sizes, program.arrays))
        arrays = {"y": np.full(program.expected.shape, np.nan, dtype)} | program.inputs()
        run_on_numpy(workload, arrays)
        program.check(arrays["y"])


@seeds(1, 200)
def test_random_programs_on_kernels(seed):
    rng, dtype = np.random.default_rng(seed), [*DTYPES, "float16"][seed % 5]
    program = GeneralProgram(rng, dtype, largest=20, depth=2)
    kernel = es.compile(program.text, program.sizes, dtype=dtype, shapes=program.shapes)
    program.check(kernel(**{x: with_random_strides(rng, y) for x, y in program.inputs().items()}))
    program.leave_out_inputs()
    program.check(kernel(**program.inputs()))
    assert "Step 1" in kernel.explain()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_functions_are_accurate_for_every_argument(dtype):
    def call(text, outputs, x, y):
        return es.compile(text, {"i": len(x)}, dtype=dtype, outputs=outputs)(x=x, y=y)

    check_functions(dtype, call)


def test_complex_functions_at_the_ends_of_the_range():
    parts = [0, 1, -3, 1e-200, 1e200, -np.inf]
    z = np.array([complex(re, im) for re in parts for im in parts])
    kernel = es.compile(
        "a[i] = abs(z[i])\ne[i] = exp(z[i])", {"i": 36}, dtype=complex, outputs=["a", "e"]
    )
    sizes, powers = kernel(z=z)
    assert_allclose(sizes, np.abs(z), 1e-15)
    with np.errstate(all="ignore"):
        assert_allclose(powers, np.exp(z), 1e-15)


def meaning(text, sizes, dtype=float, **arrays):
    """Returns the result as NumPy runs the plan, which needs no compiler."""
    shapes = {name: np.shape(x) for name, x in arrays.items() if x is not None}
    workload = make_formula(text, sizes, shapes).workload(np.dtype(dtype))
    types = {x: int if x in workload.tables else dtype for x in shapes}
    arrays = {name: np.array(arrays[name], types[name]) for name in shapes}
    arrays.setdefault("y", np.full(workload.shape_of("y"), 77, dtype))
    run_on_numpy(workload, arrays)
    return arrays["y"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("-x[i] ** 2", [-1, -4, -9]),
        ("2 ** -x[i] * 8", [4, 2, 1]),
        ("x[i] ** 2 ** 0 + 2 ** 3 ** 2", [513, 514, 515]),
        ("1 < x[i] + 0 <= 2", [0, 1, 0]),
        ("i == 0 or i == 1 and x[i] > 5", [1, 0, 0]),
        ("(i > 0) & (i < 2) | (x[i] == 3)", [0, 1, 1]),
        ("where(i + 16777217 > 16777217, x[i], -inf)", [-np.inf, 2, 3]),
        ("x[i] * (-i % 3) + 2 * i % 3", [0, 6, 4]),
        ("x[-i % 3] + x[(i+1) % n]", [3, 6, 3]),
        ("sum(where(i == j, x[j], 0) * sum(x[k]) * sum(x[k]))", [36, 72, 108]),
        ("min(sum[k](x[k] * x[j])) + sum(x[i])", [7, 8, 9]),
    ],
)
def test_what_expressions_mean(value, expected):
    sizes = {index: 3 for index in "ijk" if index == "i" or f"[{index}]" in value}
    assert_array_equal(meaning(f"y[i] = {value}", sizes, "f", x=[1, 2, 3]), expected)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("complex128", marks=pytest.mark.slow)])
def test_remainders_of_indices_are_exact(dtype):
    text = "y[i,j] = where((i + j + 16777217) % 2 == 0, x[i,j], (i - 5*j) % 7)"
    (i, j), x = np.ogrid[:5, :37], np.full((5, 37), 9, dtype)
    expected = np.where((i + j) % 2, x, (i - 5 * j) % 7)
    assert_array_equal(es.compile(text, {"i": 5, "j": 37}, dtype=dtype)(x=x), expected)


def test_the_new_words_are_still_names():
    text = "y[inf] = max[inf] + and[inf] * or[inf] - inf[inf] + sum[inf]"
    arrays = {name: [at] for at, name in enumerate(["max", "and", "or", "inf", "sum"], 1)}
    assert meaning(text, {"inf": 1}, **arrays) == 8


@pytest.mark.parametrize(
    ("name", "expected"), [("sum", 0), ("max", -np.inf), ("min", np.inf), ("logsumexp", -np.inf)]
)
def test_reducing_nothing(name, expected):
    text = f"y[i] = {name}(x[i,j] + j)"
    assert_array_equal(meaning(text, {"i": 2, "j": 0}, x=np.ones((2, 0))), [expected] * 2)


def test_absent_inputs_in_general_statements():
    text = "t[] = logsumexp(a[j])\ny[i] = a[index[i]] * b[i] + t[] + i"
    result = meaning(text, {"i": 2, "j": 3}, a=None, b=[np.nan, np.inf], index=[2, 0])
    assert_allclose(result, np.log(3) + np.arange(2))


def test_a_16_bit_scatter_is_rounded_once():
    text, x, index = "y[index[e]] += x[e]", np.ones(4095, "f2"), np.zeros(4095, int)
    assert_array_equal(meaning(text, {"e": 4095}, "f2", y=[1, 0], index=index, x=x), [4096, 0])
    kernel = es.compile(text, {"e": 4095}, dtype="f2", shapes={"y": (2,)})
    for _ in range(2):
        assert_array_equal(kernel(y=np.array([1, 0], "f2"), index=index, x=x), [4096, 0])


def test_subscripts_still_wrap_where_an_input_is_absent():
    kernel = es.compile("y[(i-3) % 7, k] += x[k] + i", {"i": 7, "k": 15})
    padded = np.zeros((21, 15))
    kernel(y=padded[7:14], x=None)
    assert_array_equal(padded[:, 0], [0] * 7 + [3, 4, 5, 6, 0, 1, 2] + [0] * 7)


def test_slices_know_where_their_indices_start():
    text, sizes = (
        "y[i] = max[j](where(j <= i, sum(x[i,d] * x[j,d]), -inf))",
        {"i": 99, "j": 99, "d": 2},
    )
    x, y = np.random.default_rng(0).normal(size=(99, 2)), np.empty(99)
    workload = make_formula(text, sizes).workload(x.dtype)
    plan = make_plan(workload, {}, NumpyTarget(memory_bytes=50_000), ALWAYS_KERNELS)
    assert any(isinstance(node, Loop) for node in nodes_in(plan.root))
    on_numpy(plan).run(x, y)
    assert_allclose(y, np.where(np.tri(99), x @ x.T, -np.inf).max(axis=1))


def test_numpy_takes_a_large_space_in_boxes():
    x, text = np.random.default_rng(0).normal(size=2000), "y[] = logsumexp(x[i] - x[j] * (j < i))"
    tracemalloc.start()
    result = meaning(text, {"i": 2000, "j": 2000}, x=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    assert_allclose(result, np.log(np.exp(x[:, None] - x * np.tri(2000, k=-1)).sum()))


@pytest.mark.parametrize(
    ("subscript", "values", "message"),
    [
        (
            "index[e,1]",
            np.int8([[9, 0], [9, -1]]),
            r"index\[1, 1\] is -1, but axis 0 of y allows only 0 to 5",
        ),
        (
            "index[e,0]",
            np.uint64([[0, 9], [2**64 - 1, 9]]),
            r"index\[1, 0\] is 18446744073709551615",
        ),
        (
            "3*index[e,0]+c",
            np.array([[2, 0], [1, 0]], ">i4"),
            r"index\[0, 0\] is 2, .* only 0 to 1",
        ),
        ("2-index[e,0]", np.array([[-3, 0], [3, 0]]), r"index\[1, 0\] is 3, .* only -3 to 2"),
    ],
)
def test_an_index_out_of_range_is_named_before_anything_is_written(subscript, values, message):
    text = f"z[e] += 1\ny[{subscript}] += x[e]"
    sizes = {"e": 2} | ({"c": 3} if "+c" in subscript else {})
    kernel, y, z = (
        es.compile(text, sizes, shapes={"y": (6,), "index": (2, 2)}),
        np.zeros(6),
        np.zeros(2),
    )
    with pytest.raises(IndexError, match=message):
        kernel(z=z, y=y, index=values, x=np.ones(2))
    assert not np.r_[y, z].any()


def test_index_arrays_are_checked_in_every_call():
    text, x, index = "y[e] = x[index[e]]", np.arange(10.0), np.array([9, 0, 9], np.int32)
    kernel = es.compile(text, {"e": 3})
    for _ in range(3):
        assert_array_equal(kernel(x=x, index=index), [9, 0, 9])
    index[1] = 10
    with pytest.raises(IndexError, match=r"index\[1\] is 10"):
        kernel(x=x, index=index)
    with pytest.raises(IndexError, match=r"index\[1\] is 10"):
        es.compile(text, {"e": 3}, constants={"index": index})(x=x)
    assert not kernel(x=None, index=index << 26).any()
    for bad in (index * 1.0, index > 0, None):
        with pytest.raises(TypeError, match="index is an index array, so it cannot be"):
            kernel(x=x, index=bad)


def test_a_period_follows_a_dynamic_input():
    kernel = es.compile("y[i] = x[(i+1) % n] - x[(i-1) % n]", {"i": 4, "n": 4}, dynamic=True)
    x = np.arange(7.0) ** 2
    assert_array_equal(kernel(x=x), np.roll(x, -1) - np.roll(x, 1))


def test_out():
    kernel, u = es.compile("v[i] = u[i-1] + u[i]", {"i": 4}), np.arange(4.0)
    for out in [np.empty(4)] * 3 + [np.empty(8)[::-2], u]:
        assert kernel(u=u, out=out) is out
        assert_array_equal(out, [0, 1, 3, 5])
    for out, error, message in [
        (np.empty(5), ValueError, r"must have shape \(4,\), not \(5,\)"),
        (np.empty(4, "f"), TypeError, "must be float64, not float32"),
        (np.broadcast_to(0.0, 4), ValueError, "share memory"),
        (np.frombuffer(bytes(32)), ValueError, "read-only"),
        ((u, u), TypeError, "an array or None for each of: v"),
        (0.0, TypeError, "must be an array"),
    ]:
        with pytest.raises(error, match=message):
            kernel(u=u, out=out)


def test_out_for_several_results():
    text = "a[i] = u[i-1] + u[i]\nb[i] = a[i-1] + a[i]"
    kernel, u, b = es.compile(text, {"i": 4}, outputs=["a", "b"]), np.ones(4), np.empty(4)
    assert kernel(u=u, out=(None, b))[1] is b
    assert_array_equal(kernel(u=u, out=(b, None)), [[1, 2, 2, 2], [1, 3, 4, 4]])
    with pytest.raises(ValueError, match="overlap"):
        kernel(u=u, out=(b, b[::-1]))


def test_an_input_may_still_be_called_out():
    kernel = es.compile("v[i] = out[i-1] + out[i]", {"i": 4})
    assert_array_equal(kernel(out=np.ones(4)), [1, 2, 2, 2])
