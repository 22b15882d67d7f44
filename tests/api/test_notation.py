"""Index notation: its meaning, its options and its errors."""

import math

import numpy as np
import pytest
from layers import FUNCTIONS, RandomProgram
from numpy.testing import assert_allclose, assert_array_equal
from plans import run_on_numpy
from support import seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.frontends.formula import make_formula

rng = np.random.default_rng(0)
LAYER = "y[n,m,p] = relu(sum(x[n,c,2*p+r-1] * w[m,c,r]) + b[m])"
SIZES = {"n": 2, "m": 40, "c": 8, "p": 50, "r": 3}


def layer(x, w, b):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)
    return np.maximum(np.einsum("ncpr,mcr->nmp", windows[:, :, ::2], w) + b[:, None], 0)


@seeds(1, 10)
def test_lowering_keeps_the_meaning_of_random_programs(seed):
    """Through NumPy, since each epilogue would cost a compile."""
    rng = np.random.default_rng(seed)
    for _ in range(400):
        program = RandomProgram(rng)
        shapes = {name: array.shape for name, array in program.arrays.items()}
        workload = make_formula(program.text, program.sizes, shapes).workload(np.dtype(float))
        arrays = {"y": np.full(program.expected.shape, np.nan)} | program.arrays
        run_on_numpy(workload, arrays)
        assert_allclose(arrays["y"], program.expected, atol=1e-10, err_msg=program.text)


@seeds(1, 12)
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        program = RandomProgram(rng)
        arrays = {name: with_random_strides(rng, x) for name, x in program.arrays.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        result = es.compile(program.text, program.sizes, shapes=shapes)(**arrays)
        assert_allclose(result, program.expected, atol=1e-10, err_msg=program.text)


def test_a_layer_is_one_kernel_with_constants_and_any_extents():
    x, w, b = (small_integers(rng, shape, "f") for shape in ((2, 8, 100), (40, 8, 3), 40))
    kernel = es.compile(LAYER, SIZES, dtype="float32")
    assert_array_equal(kernel(x=x, w=w, b=b), layer(x, w, b), strict=True)
    assert [step["route"] for step in kernel.explain().data["steps"]] in (["gemm"], ["direct"])

    given = w.copy()
    kernel = es.compile(LAYER, SIZES, dtype="float32", constants={"w": given}, dynamic=True)
    given[...] = 0
    for length in (100, 99, 7):
        assert_array_equal(kernel(x=x[:1, :, :length], b=b), layer(x[:1, :, :length], w, b))


@pytest.mark.parametrize(
    "sizes", [(70, 50, 30), pytest.param((3, 2, 200_000), marks=pytest.mark.slow), (1, 300, 9)]
)
def test_a_residual_in_any_layout(sizes):
    kernel = es.compile(
        "y[i,j] += 2 * sum(a[i,k] * b[k,j]) * s[j] - e[j,i]", dict(zip("ijk", sizes, strict=True))
    )
    i, j, k = sizes
    for _ in range(6):
        shapes = {"y": (i, j), "a": (i, k), "b": (k, j), "s": j, "e": (j, i)}
        x = {
            name: with_random_strides(rng, small_integers(rng, s, float))
            for name, s in shapes.items()
        }
        expected = x["y"] + 2 * x["a"] @ x["b"] * x["s"] - x["e"].T
        assert kernel(**x) is x["y"]
        assert_array_equal(x["y"], expected)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_functions_are_accurate(dtype):
    x = np.concatenate([rng.normal(size=3000) * 10.0 ** rng.uniform(-6, 1.5, 3000), [0]]).astype(
        dtype
    )
    names, eps = ["gelu", "sigmoid", "tanh", "exp"], np.finfo(dtype).eps
    text = "\n".join(f"{name}_[i] = {name}(x[i])" for name in names)
    kernel = es.compile(text, {"i": 1}, dtype=dtype, dynamic=True, outputs=[f"{x}_" for x in names])
    for name, result in zip(names, kernel(x=x), strict=True):
        expected = np.array([FUNCTIONS[name](float(value)) for value in x])
        assert_allclose(
            result, expected, rtol=4 * eps, atol=2 * eps * (name == "gelu"), err_msg=name
        )
    extremes = np.array([np.nan, np.inf, 1000, -1000], dtype)
    expected = [[np.inf, 1000, 0], [1, 1, 0], [1, 1, -1], [np.inf, np.inf, 0]]
    assert_array_equal(kernel(x=extremes), [[np.nan, *row] for row in expected])


def test_complex_numbers():
    z, u = rng.normal(size=(2, 40)) + 1j * rng.normal(size=(2, 40))
    kernel = es.compile(
        "y[i] = (z[i] * u[i] + 2j) / (1e200 * u[i]) - s[]", {"i": 40}, dtype=complex
    )
    assert_allclose(kernel(z=z, u=u, s=0), (z * u + 2j) / (1e200 * u), rtol=1e-13)


def test_an_array_that_is_added_to_may_overlap_what_is_read():
    y = np.arange(6.0)
    assert_array_equal(es.compile("y[i] += y[i-1]", {"i": 6})(y=y), [0, 1, 3, 5, 7, 9])
    assert_array_equal(es.compile("y[i] += x[i]", {"i": 6})(y=y, x=y[::-1]), [9, 8, 8, 8, 8, 9])


def test_many_reads_and_any_names():
    names = ["int", "α", "self", "out", "lambda", "x_1", "sum_", "Ω2", "total"]  # noqa: RUF001
    text = (
        "\ufeff# a comment */\r\n\r\n  y[ü] = ("
        + " +\r\n\t".join(f"{x}[ü]" for x in names)
        + ")  # end"
    )
    kernel = es.compile(text, {"ü": 5})
    assert_array_equal(kernel(**{name: np.full(5, 2.0**at) for at, name in enumerate(names)}), 511)
    assert es.compile("e[] = sum(x[i] * x[i])", {"i": 9})(x=np.ones(9, "f")) == 9


@pytest.mark.parametrize(
    ("text", "message", "place"),
    [
        ("y[i] = x[i] +", "expected a tensor", 13),
        ("y[i] = x[i] x[i]", "expected an operator", 12),
        ("y[i] = 2 * x", "expected '['", 12),
        ("y[i] = x[i*i]", "cannot multiply indices", 11),
        ("y[i] = x[i/2]", "expected ',' or ']'", 10),
        ("y[i] = x[1.5]", "an index or a whole number", 9),
        ("y[i] = (x[i]", "never closed", 7),
        ("y[i] = x[i)", "closes nothing", 10),
        ("y[i] *= x[i]", "expected '=', '+=' or '-='", 5),
        ("y[i] = x[i,k]", "'k' is neither on the left nor inside sum", 11),
        ("y[] = max(sum(x[i,k]))", "name this one's indices, as in max[i](...)", 6),
        ("y[] = sum(exp(x[i] - max(x[i])))", "write a new one for the axis to reduce", 21),
        ("y[] = sum(x[i] / sum(x[i]))", "sum has no index left", 17),
        ("y[i] = max[i](x[i])", "cannot reduce 'i', which is in use", 7),
        ("y[i] = max[k](x[i])", "'k', which is not inside it", 7),
        ("y[] = sum[k](x[i,k])", "'i' is neither on the left", 15),
        ("y[i] = x[i+1 % k]", "brackets around all that wraps", 9),
        ("y[i] = x[i] % 2", "% takes indices on its left", 12),
        ("y[i] = x[i] + i % 0", "% takes a whole number from 1", 16),
        ("y[i] = x[i % 0]", "period cannot be 0", 13),
        ("y[i] = x[i] + x[i % k]", "extent 4, but its period is 5", 14),
        ("y[i] = x[a[i] + b[i]]", "takes one index array", 16),
        ("y[i] = x[a[i] + i]", "'i' is both added to a", 9),
        ("y[i] = x[a[i]] * a[i]", "a is an index array", 17),
        ("y[i] = x[a[i-1]]", "i-1 leaves it", 9),
        ("y[a[i]] = x[i]", "only += can scatter", 0),
        ("y[i] = 0 < (0 < x[i]) < 1", "cannot hold another", 14),
        ("y[i] = mean(x[i,k])", "no function 'mean'", 7),
        ("y[i] = tan(x[i])", "no function 'tan'", 7),
        ("y[i] = max(x[i], 1, 2)", "takes 1 or 2 argument(s), not 3", 7),
        ("y[i+1] = x[i]", "only += can scatter", 0),
        ("y[i] = x[i] * x[i,i]", "had 1 subscript(s)", 14),
        ("y[i] = 2j", "imaginary", 7),
        ("y[i] = sum(x[q])", "'q' has no size", 13),
        ("t[i] = x[i]\nt[i] = x[i]", "already has a value", 0),
        ("t[i] = x[i]\ny[k] = t[k]", "extent 4, but its index has size k=5", 7),
    ],
)
def test_errors_show_the_line_with_a_caret(text, message, place):
    with pytest.raises(ValueError, match=r"^line") as caught:
        es.compile(text, {"i": 4, "k": 5})
    heading, line, caret = str(caught.value).split("\n")
    assert message in heading
    assert (line[4:], caret[4:]) == (text.split("\n")[-1], " " * place + "^")


def test_limits():
    deep, long = "(" * 23 + "x[i]" + ")" * 23, " + ".join(["x[i]"] * 200)
    for value in (deep, long):
        assert make_formula(f"y[i] = {value}", {"i": 2}).workload(np.dtype(float)).inputs == ("x",)
    for value in (f"({deep})", f"{long} + {long}", " " * 10**6):
        with pytest.raises(ValueError, match=r"limit|at most"):
            es.compile(f"y[i] = {value}", {"i": 2})


def test_bad_calls():
    kernel, x = es.compile("y[i] += x[i]", {"i": 6}, dtype="float32"), np.ones(6, "f")
    for arrays, message in [
        ({"x": x}, "takes, by name: y, x; it got: x"),
        ({"x": x[:5], "y": x}, "axis 0 of x has extent 5"),
        ({"x": x.astype(float), "y": x}, "cannot hold"),
        ({"x": x, "y": x.astype("e")}, "must be float32"),
        ({"x": x, "y": np.broadcast_to(x, 6)}, "read-only"),
        ({"x": x, "y": np.lib.stride_tricks.as_strided(x, (6,), (0,))}, "share memory"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            kernel(**arrays)
    assert math.fsum(x) == 6


@pytest.mark.parametrize("size", [5, 100])
def test_an_index_on_a_window_and_on_another_axis(size):
    band = np.arange(size * (size + 2.0)).reshape(size, -1)
    kernel = es.compile("y[i] = sum(b[i,i+r] * w[r])", {"i": size, "r": 3})
    assert kernel(b=band, w=np.ones(3)).tolist() == [band[i, i : i + 3].sum() for i in range(size)]


@pytest.mark.parametrize(
    ("text", "sizes", "length", "expected"),
    [
        ("y[p] = sum(x[2*p+r])", {"r": 2, "p": 4}, 11, [2] * 5),
        ("y[p] = sum(x[2*p+r-1])", {"p": 9, "r": 3}, 8, [2, 3, 3, 3]),
        ("h[p] = sum(x[p+r])\ny[q] = sum(h[q+r])", {"p": 6, "q": 4, "r": 3}, 12, [9] * 8),
    ],
)
def test_only_windows_follow_a_dynamic_input(text, sizes, length, expected):
    assert es.compile(text, sizes, dynamic=True)(x=np.ones(length)).tolist() == expected


def test_adding_to_an_empty_array():
    empty = np.zeros((0, 3))
    assert es.compile("y[i,j] += x[i,j]", {"i": 0, "j": 3})(x=empty.copy(), y=empty) is empty


def test_names_that_python_normalises():
    micro, mu = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"
    kernel = es.compile(f"y[{micro}] = 2 * {micro}[{micro}]", {mu: 2})
    assert kernel(**{mu: np.ones(2)}).tolist() == kernel(**{micro: np.ones(2)}).tolist() == [2, 2]


def test_a_padded_window_beside_a_factor_that_is_summed_first():
    kernel = es.compile("y[] = sum(x[s-1] * w[r,s])", {"r": 30, "s": 2})
    assert kernel(x=np.ones(1), w=np.ones((30, 2))) == 30


def test_a_tensor_may_be_named_as_the_parts_of_a_split_sum(set_threads):
    set_threads(2)
    a = np.ones((3, 400_000))
    kernel = es.compile("parts[j] = sum(a[j,i] * b[i]) + c[j-1]", {"j": 3, "i": a.shape[1]})
    assert "parts'parts" in str(kernel.explain())
    assert_array_equal(kernel(a=a, b=a[0], c=np.array([5.0, 7.0])) - a.shape[1], [0, 5, 7])
