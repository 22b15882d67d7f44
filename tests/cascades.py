"""Programs whose reductions depend on each other, as those of attention do."""

import numpy as np

from einsmith.frontends.formula import make_formula

PRODUCT = "sum(q[h,i,d] * k[h,j,d])"
SOFTMAX = """
    top[h,i] = max(s[h,i,j])
    e[h,i,j] = exp(s[h,i,j] - top[h,i])
    total[h,i] = sum(e[h,i,j])
    out[h,i,c] = sum(e[h,i,j] * v[h,j,c]) / total[h,i]
"""
SIZES = {"h": 2, "i": 20, "j": 37, "d": 3, "c": 5, "g": 2}


def masked(condition, rest=SOFTMAX):
    return f"s[h,i,j] = where({condition}, {PRODUCT} / 2, -inf)\n{rest}"


# Each program has whether it takes one pass over the columns, and whether that skips tiles.
PROGRAMS = {
    "plain": (f"s[h,i,j] = sum(q[h,i,d] * k[h,j,d] / 3)\n{SOFTMAX}", True, False),
    "causal": (masked("j <= i"), True, True),
    "window": (masked("0 <= i - j < 7"), True, True),
    "band": (masked("abs(j - i - 9) <= 4"), True, True),
    "empty rows": (masked("j < i - 3"), True, True),
    "negated": (f"s[h,i,j] = where(j > i or j < i - 5, -inf, {PRODUCT})\n{SOFTMAX}", True, True),
    "either": (masked("j <= i or j > 30"), True, False),
    "finite mask": (f"s[h,i,j] = where(j <= i, {PRODUCT}, -3)\n{SOFTMAX}", True, False),
    "soft cap and bias": (
        f"s[h,i,j] = where(j <= i, 3 * tanh({PRODUCT} / 3) + bias[h,i-j], -inf)\n{SOFTMAX}",
        True,
        True,
    ),
    "added bias": (f"s[h,i,j] = {PRODUCT}\ns[h,i,j] += bias[i,j]\n{SOFTMAX}", True, False),
    "probabilities first": (
        masked(
            "j <= i",
            """top[h,i] = max(s[h,i,j])
            less[h,i,j] = s[h,i,j] - top[h,i]
            e[h,i,j] = exp(less[h,i,j] / 2)
            total[h,i] = sum(e[h,i,other])
            p[h,i,j] = e[h,i,j] / total[h,i]
            out[h,i,c] = sum(p[h,i,j] * v[h,j,c])""",
        ),
        True,
        True,
    ),
    "by logsumexp": (
        masked(
            "j <= i",
            "z[h,i] = logsumexp(s[h,i,j])\nout[h,i,c] = sum(exp(s[h,i,j] - z[h,i]) * v[h,j,c])",
        ),
        True,
        True,
    ),
    "soft minimum": (
        f"""s[h,i,j] = {PRODUCT}
        low[h,i] = min(s[h,i,j])
        out[h,i] = low[h,i] - log(sum(exp(2 * (low[h,i] - s[h,i,j])))) / 2""",
        True,
        False,
    ),
    "logsumexp": (f"out[h,i] = logsumexp[j]({PRODUCT})", True, False),
    "no softmax": (
        f"s[h,i,j] = where(j <= i, {PRODUCT}, 0)\nout[h,i,c] = sum(s[h,i,j] * v[h,j,c])",
        True,
        True,
    ),
    "grouped heads": (
        masked("j <= i").replace("h,i", "h,g,i"),
        True,
        True,
    ),
    "another maximum": (
        f"s[h,i,j] = {PRODUCT}\n{SOFTMAX}".replace("max(s[h,i,j])", "max(abs(s[h,i,j]))"),
        False,
        False,
    ),
    "cross-entropy": (
        f"s[h,i,j] = {PRODUCT}\nout[] = sum[h,i](logsumexp[j](s[h,i,j]) - s[h,i,label[i]])",
        False,
        False,
    ),
    "sums over rows": (
        f"s[h,i,j] = {PRODUCT}\n{SOFTMAX}\nback[h,j,c] = sum(e[h,i,j] * out[h,i,c])",
        False,
        False,
    ),
    "between products": (
        "q[h,i,d] = sum(x[i,g] * w[g,h,d])\n" + masked("j <= i") + "y[i] += sum(out[h,i,c])",
        True,
        True,
    ),
}


def workload_of(text, dtype="float64", sizes=SIZES, outputs=None):
    formula = make_formula(text, {}, None, outputs)
    indices = formula.checked(np.dtype(dtype)).indices
    sizes = {x: sizes.get(x, sizes["j"]) for x in indices}
    return make_formula(text, sizes, None, outputs).workload(np.dtype(dtype))


def inputs_of(workload, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(0, workload.sizes["j"], shape)
        if name == "label"
        else (3 * rng.normal(size=shape)).astype(dtype)
        for name, shape in workload.shapes.items()
    }
