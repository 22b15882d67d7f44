"""Sums and other reductions over all pairs of points from two sets."""

import random
from typing import NamedTuple

from einsmith.bench.plain_c import LoopsInC
from einsmith.frontends.cases import Case

_DRAWN_OF_EACH_KIND = 3
_SQUARE = "r[i,j] = sum((x[i,d] - y[j,d]) * (x[i,d] - y[j,d]))"
_C_SQUARE = "real r = 0; FOR(d, ND) r += (x[i][d] - y[j][d]) * (x[i][d] - y[j][d]);"


class _Kind(NamedTuple):
    text: str  # This follows the squared distance `r`.
    point: str  # These are the loops for one point `i`.
    dimensions: tuple[int, ...] = (1, 2, 3, 3, 3, 4, 8, 16)
    sharing: str = ""  # This is a clause for the parallel loop.


def _pairs(clause: str, body: str) -> str:
    return f"\n#pragma omp simd {clause}\nFOR(j, NJ) {{ {_C_SQUARE} {body} }}\n"


def _summed(addend: str, result: str = "p[i] =") -> str:
    return f"real sum = 0; {_pairs('reduction(+:sum)', f'sum += {addend};')} {result} sum;"


def _summed_thrice(weight: str, factor: str) -> str:
    """Three scalars keep the running sums, since compilers vectorise an array of them badly."""
    sums = " ".join(f"s{at} += w * ({factor.format(at)});" for at in range(3))
    loop = _pairs("reduction(+:s0, s1, s2)", f"real w = {weight}; {sums}")
    return f"real s0 = 0, s1 = 0, s2 = 0; {loop} p[i][0] = s0, p[i][1] = s1, p[i][2] = s2;"


_KINDS = {
    "gauss": _Kind("p[i] = sum(q[j] * exp(-r[i,j]))", _summed("q[j] * exp(-r)")),
    "coulomb": _Kind(
        "p[i] = sum(q[j] / sqrt(r[i,j] + 0.01))", _summed("q[j] / sqrt(r + (real)0.01)"), (2, 3)
    ),
    "cauchy": _Kind("p[i] = sum(q[j] / (1 + r[i,j]))", _summed("q[j] / (1 + r)")),
    "matern": _Kind(
        "p[i] = sum(q[j] * (1 + sqrt(3 * r[i,j])) * exp(-sqrt(3 * r[i,j])))",
        _summed("q[j] * (1 + sqrt(3 * r)) * exp(-sqrt(3 * r))"),
    ),
    "gravity": _Kind(
        "p[i,d] = sum(q[j] * (y[j,d] - x[i,d]) / ((r[i,j] + 0.25) * sqrt(r[i,j] + 0.25)))",
        _summed_thrice("q[j] / ((r + 0.25f) * sqrt(r + 0.25f))", "y[j][{0}] - x[i][{0}]"),
        (3,),
    ),
    "field": _Kind(
        "p[i,c] = sum(exp(-r[i,j]) * q[j,c])", _summed_thrice("exp(-r)", "q[j][{0}]"), (2, 3, 5)
    ),
    "energy": _Kind(
        "s[i,j] = 1 / (r[i,j] + 0.5) ** 3\n"
        "p[] = sum(where(r[i,j] < 1.1, s[i,j] * (s[i,j] - 1), 0))",
        "real sum = 0;"
        + _pairs(
            "reduction(+:sum)",
            "real t = r + (real)0.5, s = 1 / (t * t * t); sum += r < (real)1.1 ? s * (s - 1) : 0;",
        )
        + "p[0] += sum;",
        (2, 3),
        "reduction(+:p[:1])",
    ),
    "distances": _Kind("p[i,j] = sqrt(r[i,j])", _pairs("", "p[i][j] = sqrt(r);")),
    "nearest": _Kind(
        "p[i] = min(r[i,j])",
        f"real best = 1e30; {_pairs('reduction(min:best)', 'best = fmin(best, r);')} p[i] = best;",
    ),
    "softmin": _Kind(
        "p[i] = logsumexp(q[j] - r[i,j])",
        "real row[NJ], top = -1e30, sum = 0;"
        + _pairs("reduction(max:top)", "row[j] = q[j] - r; top = fmax(top, row[j]);")
        + "#pragma omp simd reduction(+:sum)\nFOR(j, NJ) sum += exp(row[j] - top);\n"
        + "p[i] = top + log(sum);",
    ),
}


def _program(kind: _Kind, sizes: dict[str, int], dtype: str) -> LoopsInC:
    sizes = sizes | ({"c": 3} if ",c]" in kind.text else {})
    loops = f"#pragma omp parallel for {kind.sharing}\nFOR(i, NI) {{\n{kind.point}\n}}"
    loops = "p[0] = 0;\n" * bool(kind.sharing) + loops
    return LoopsInC(f"{_SQUARE}\n{kind.text}", sizes, {}, dtype=dtype, loops=loops)


def pairs(seed: int) -> list[Case]:
    draw = random.Random(seed)
    cases = [Case("gauss", _program(_KINDS["gauss"], {"i": 4096, "j": 4096, "d": 3}, "float64"))]
    for name, kind in _KINDS.items():
        for number in range(1, _DRAWN_OF_EACH_KIND + 1):
            sizes = {index: round(10 ** draw.uniform(2.8, 3.7)) for index in "ij"}
            sizes["d"] = draw.choice(kind.dimensions)
            program = _program(kind, sizes, draw.choice(("float32", "float64")))
            cases.append(Case(f"{name}{number}", program))
    return cases
