"""Programs whose results show whether the formula's own arithmetic ran, for every target."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

NAN, INF = np.nan, np.inf


class Case(NamedTuple):
    text: str
    sizes: dict
    given: dict  # An input that is left out has None.
    expected: object  # This is the value of the last line's tensor.
    dtype: str = "float32"

    def arrays(self):
        dtype = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype
        return {k: v if v is None else np.array(v).astype(dtype) for k, v in self.given.items()}

    def shapes(self):
        return {name: np.shape(x) for name, x in self.given.items() if x is not None}

    def check(self, result):
        got, wanted = np.asarray(result).astype(float), np.array(self.expected, float)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)
        if np.signbit(wanted[wanted == 0]).any():
            assert np.array_equal(np.signbit(got), np.signbit(wanted))


def full(value, *shape):
    return np.full(shape, value, float)


def scattered(x, w, extent, step, gap, start):
    """`y[step * p + gap * r + start] += x[p] * w[r]`, a product at a time."""
    y = np.zeros(extent)
    for p, r in np.ndindex(len(x), len(w)):
        if 0 <= (at := step * p + gap * r + start) < extent:
            y[at] += x[p] * w[r]
    return y


def scatter_case(x, w, extent, step, gap, start):
    text = f"y[{step}*p+{gap}*r+{start}] += sum(x[c,p] * w[c,r])"
    given = {"y": np.ones(extent), "x": [x, np.zeros(len(x))], "w": [w, np.zeros(len(w))]}
    expected = 1 + scattered(x, w, extent, step, gap, start)
    return Case(text, {"c": 2, "p": len(x), "r": len(w)}, given, expected)


LARGE, SMALL = [1e8, 1, 1], [1e8, 0, 0]
MATRICES = {"i": 20, "j": 24, "k": 1000}
DIAGONALS = np.minimum(np.arange(1, 1200), np.arange(1199, 0, -1))
TENS = np.arange(10.0) ** 2

CASES = {
    "a sum of differences": Case("e[] = sum(a[i] - b[i])", {"i": 3}, {"a": LARGE, "b": SMALL}, 2),
    "a divisor in a sum": Case("e[] = sum(x[i] / 1000)", {"i": 900}, {"x": full(1e36, 900)}, 9e35),
    "a scatter in 16 bits": Case(
        "y[p+r] += x[p,r]",
        {"p": 600, "r": 600},
        {"y": np.zeros(1199), "x": full(1, 600, 600)},
        DIAGONALS.astype(ml_dtypes.bfloat16),
        "bfloat16",
    ),
    "the sign of zero": Case(
        "y[j,i] = 1 / x[i,j]", {"i": 9, "j": 40}, {"x": full(-0.0, 9, 40)}, full(-INF, 40, 9)
    ),
    "an absent factor": Case(
        "y[i] = a[i] * b[i] + c[i]", {"i": 2}, {"a": None, "b": [NAN, INF], "c": [1, 2]}, [1, 2]
    ),
    "an infinite tap of a scatter": scatter_case([1, 2, 3, 4, 5, 6], [INF, 1, 1], 8, 1, 1, 0),
    "differences along a longer axis": Case(
        "d[i] = u[i+1] - u[i]", {"i": 9}, {"u": TENS}, np.diff(TENS)
    ),
    "adding along a longer axis": Case(
        "f[i] += a[i]\nf[i+1] += -a[i]", {"i": 3}, {"f": [0] * 4, "a": [1, 2, 4]}, [1, 1, 2, -4]
    ),
    "a sum of sums of two": Case(
        "e[] = sum(a[i] + b[i])", {"i": 3}, {"a": LARGE, "b": [-1e8, 0, 0]}, 2
    ),
    "a sum of differences of products": Case(
        "y[p] = sum(a[p+r-1] * w[r] - b[p+r-1] * w[r])",
        {"p": 3, "r": 3},
        {"a": LARGE, "b": SMALL, "w": [1, 1, 1]},
        [1, 2, 2],
    ),
    "a difference beside a sum": Case(
        "t[i] = sum(a[i,k])\ny[i] = t[i] - x[i] + z[i]",
        {"i": 2, "k": 2},
        {"a": full(5e7, 2, 2), "x": [1e8] * 2, "z": [1, 2]},
        [1, 2],
    ),
    "a small factor in a product": Case(
        "y[i,j] = sum(a[i,k] * b[k,j] * 0.001)",
        MATRICES,
        {"a": full(2.0**119, 20, 1000), "b": full(1, 1000, 24)},
        full(2.0**119, 20, 24),
    ),
    "a huge divisor beside a small factor": Case(
        "y[i,j] = sum(a[i,k] * b[k,j] / 1e25)",
        MATRICES,
        {"a": full(2.0**-70, 20, 1000), "b": full(2.0**100, 1000, 24)},
        full(2.0**30 * 1e-22, 20, 24),
    ),
    "a tiny number beside a small factor": Case(
        "y[i,j] = sum(a[i,k] * b[k,j] * 1e-25)",
        MATRICES,
        {"a": full(2.0**-70, 20, 1000), "b": full(2.0**100, 1000, 24)},
        full(2.0**30 * 1e-22, 20, 24),
    ),
    "a tiny number that scales one of two huge factors": Case(
        "y[i,j] = sum(1e-30 * a[i,k] * b[k,j])",
        MATRICES,
        {"a": full(2.0**100, 20, 1000), "b": full(2.0**100, 1000, 24)},
        full(2.0**200 * 1e-27, 20, 24),
    ),
    "a huge number that scales one of two tiny factors": Case(
        "y[i,j] = sum(a[i,k] * (b[k,j] * 1e30))",
        MATRICES,
        {"a": full(2.0**-100, 20, 1000), "b": full(2.0**-100, 1000, 24)},
        full(2.0**-200 * 1e33, 20, 24),
    ),
    "a tiny number that scales a huge window": Case(
        "y[p] = sum(1e-30 * x[p + r] * w[r])",
        {"p": 300, "r": 4},
        {"x": full(2.0**100, 303), "w": full(2.0**100, 4)},
        full(2.0**200 * 4e-30, 300),
    ),
    "a tiny number before a divided product": Case(
        "y[i,j] = sum(1e-25 * (a[i,k] * b[k,j]) / d[j])",
        MATRICES,
        {"a": full(2.0**-100, 20, 1000), "b": full(2.0**120, 1000, 24), "d": full(2, 24)},
        full(2.0**19 * 1e-22, 20, 24),
    ),
    "a tensor that divides a product": Case(
        "y[i,j] = sum(a[i,k] * b[k,j] / d[i,j])",
        MATRICES,
        {"a": full(2.0**119, 20, 1000), "b": full(1, 1000, 24), "d": full(1000, 20, 24)},
        full(2.0**119, 20, 24),
    ),
    "divisors near both ends of the range": Case(
        "y[i,j] = sum(e[i,k] * v[k,j] / d[i])",
        {"i": 2, "j": 3, "k": 1000},
        {
            "e": [[2.0**-125] * 1000, [2.0**119] * 1000],
            "v": full(1.001, 1000, 3),
            "d": [2.0**-115, -(2.0**119)],
        },
        [[1.001 * 1000 / 1024] * 3, [-1001] * 3],
    ),
    "a tensor that scales a sum": Case(
        "y[i] = sum(x[i,k] * s[i])",
        {"i": 2, "k": 1024},
        {"x": full(2.0**120, 2, 1024), "s": [2.0**-10] * 2},
        [2.0**120] * 2,
    ),
    "a large factor outside sums": Case(
        "y[i,j] = 1024 * sum(a[i,k] * b[k,j]) + 1024 * sum(b[k,j] * a[i,k])",
        MATRICES,
        {"a": full(2.0**120, 20, 1000), "b": full(2.0**-120, 1000, 24)},
        full(2_048_000, 20, 24),
    ),
    "many additions in 16 bits": Case(
        "y[i] += x[i+1]\n" * 300, {"i": 2}, {"y": [0, 0], "x": [1] * 3}, [300] * 2, "bfloat16"
    ),
    "a shifted negative zero": Case(
        "y[i] = x[i+1]", {"i": 40}, {"x": full(-0.0, 41)}, full(-0.0, 40)
    ),
    "the tanh of negative zero": Case("y[i] = tanh(x[i])", {"i": 2}, {"x": [-0.0] * 2}, [-0.0] * 2),
    "an absent dividend": Case("y[i] = a[i] / b[i]", {"i": 2}, {"a": None, "b": [NAN, 0]}, [0, 0]),
    "an absent sum times a NaN": Case(
        "y[i] = sum(a[i,k] * b[k]) * s[i] + 1",
        {"i": 2, "k": 100_000},
        {"a": None, "b": full(NAN, 100_000), "s": [NAN, INF]},
        [1, 1],
    ),
    "an absent intermediate": Case(
        "t[i] = a[i] + 2 * b[i]\ny[j] = sum(t[j+r] * w[r])",
        {"i": 4, "j": 3, "r": 2},
        {"a": None, "b": None, "w": [NAN, INF]},
        [0, 0, 0],
    ),
    "a factor that is also added": Case(
        "y[p] = sum(x[p+r-1] * w[r]) + x[p]",
        {"p": 4, "r": 3},
        {"x": [1, NAN, 3, 4], "w": None},
        [1, NAN, 3, 4],
    ),
    "a NaN under a long filter": scatter_case([1, NAN, 3, 4], [1, 2, 3], 6, 1, 2, -1),
    "a NaN tap of a strided scatter": scatter_case([1, 2, 3, 4, 5], [1, 2, 3, NAN], 12, 2, 1, 0),
}


def cases(quick):
    """Parametrises `case`. Each costs a compile, so all but the `quick` ones are marked slow."""
    marked = [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, case in CASES.items()
    ]
    return pytest.mark.parametrize("case", marked)
