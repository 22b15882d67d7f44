"""Operators of spectral and finite elements: many small problems, each worked out in cache."""

import random
from math import prod
from typing import NamedTuple

from einsmith.bench.plain_c import LoopsInC
from einsmith.frontends.cases import Case

_DRAWN_OF_EACH_KIND = 4


class _Kind(NamedTuple):
    """The indices of a key of `extents` have one size, between those limits."""

    text: str
    element: str  # These are the loops for one element `e`.
    extents: dict[str, tuple[int, int]]
    points: str  # An element's largest tensor has these indices.


def _sum(result: str, index: str, addend: str) -> str:
    return f"{{ real sum = 0; FOR({index}, N{index.upper()}) sum += {addend}; {result} = sum; }}"


def _each(indices: str, body: str) -> str:
    return " ".join(f"FOR({x}, N{x.upper()})" for x in indices) + f" {body}\n"


def _pass(result: str, indices: str, index: str, addend: str) -> str:
    """Returns one contraction. It first declares a result that has no element's subscript."""
    extents = "".join(f"[N{x.upper()}]" for x in indices)
    element = result + "".join(f"[{x}]" for x in indices)
    return f"real {result}{extents};\n" * ("[" not in result) + _each(
        indices, _sum(element, index, addend)
    )


_UP = _pass("p", "ajk", "i", "B[a][i] * u[e][i][j][k]") + _pass(
    "q", "abk", "j", "B[b][j] * p[a][j][k]"
)

_KINDS = {
    "laplacian": _Kind(
        """r[e,i,j,k] = sum(D[i,l] * u[e,l,j,k])
s[e,i,j,k] = sum(D[j,l] * u[e,i,l,k])
t[e,i,j,k] = sum(D[k,l] * u[e,i,j,l])
a[e,i,j,k] = g0[e,i,j,k]*r[e,i,j,k] + g1[e,i,j,k]*s[e,i,j,k] + g2[e,i,j,k]*t[e,i,j,k]
b[e,i,j,k] = g1[e,i,j,k]*r[e,i,j,k] + g3[e,i,j,k]*s[e,i,j,k] + g4[e,i,j,k]*t[e,i,j,k]
c[e,i,j,k] = g2[e,i,j,k]*r[e,i,j,k] + g4[e,i,j,k]*s[e,i,j,k] + g5[e,i,j,k]*t[e,i,j,k]
w[e,i,j,k] = sum(D[l,i]*a[e,l,j,k]) + sum(D[l,j]*b[e,i,l,k]) + sum(D[l,k]*c[e,i,j,l])""",
        """real a[NI][NJ][NK], b[NI][NJ][NK], c[NI][NJ][NK];
FOR(i, NI) FOR(j, NJ) FOR(k, NK) {
    real r = 0, s = 0, t = 0;
    FOR(l, NL) {
        r += D[i][l] * u[e][l][j][k];
        s += D[j][l] * u[e][i][l][k];
        t += D[k][l] * u[e][i][j][l];
    }
    a[i][j][k] = g0[e][i][j][k] * r + g1[e][i][j][k] * s + g2[e][i][j][k] * t;
    b[i][j][k] = g1[e][i][j][k] * r + g3[e][i][j][k] * s + g4[e][i][j][k] * t;
    c[i][j][k] = g2[e][i][j][k] * r + g4[e][i][j][k] * s + g5[e][i][j][k] * t;
}
"""
        + _pass(
            "w[e]", "ijk", "l", "D[l][i] * a[l][j][k] + D[l][j] * b[i][l][k] + D[l][k] * c[i][j][l]"
        ),
        {"ijkl": (3, 12)},
        "ijk",
    ),
    "helmholtz": _Kind(
        """r[e,i,j] = sum(D[i,l] * u[e,l,j])
s[e,i,j] = sum(D[j,l] * u[e,i,l])
a[e,i,j] = g[e,0,i,j] * r[e,i,j] + g[e,1,i,j] * s[e,i,j]
b[e,i,j] = g[e,1,i,j] * r[e,i,j] + g[e,2,i,j] * s[e,i,j]
w[e,i,j] = m[e,i,j] * u[e,i,j] + sum(D[l,i] * a[e,l,j]) + sum(D[l,j] * b[e,i,l])""",
        """real a[NI][NJ], b[NI][NJ];
FOR(i, NI) FOR(j, NJ) {
    real r = 0, s = 0;
    FOR(l, NL) r += D[i][l] * u[e][l][j], s += D[j][l] * u[e][i][l];
    a[i][j] = g[e][0][i][j] * r + g[e][1][i][j] * s;
    b[i][j] = g[e][1][i][j] * r + g[e][2][i][j] * s;
}
FOR(i, NI) FOR(j, NJ) {
    real sum = m[e][i][j] * u[e][i][j];
    FOR(l, NL) sum += D[l][i] * a[l][j] + D[l][j] * b[i][l];
    w[e][i][j] = sum;
}""",
        {"ijl": (3, 16)},
        "ij",
    ),
    "interpolation": _Kind(
        "w[e,a,b,c] = sum(B[a,i] * B[b,j] * B[c,k] * u[e,i,j,k])",
        _UP + _pass("w[e]", "abc", "k", "B[c][k] * q[a][b][k]"),
        {"ijk": (2, 8), "abc": (4, 10)},
        "abc",
    ),
    "mass": _Kind(
        """v[e,a,b,c] = m[e,a,b,c] * sum(B[a,i] * B[b,j] * B[c,k] * u[e,i,j,k])
w[e,i,j,k] = sum(B[a,i] * B[b,j] * B[c,k] * v[e,a,b,c])""",
        _UP
        + _pass("v", "abc", "k", "B[c][k] * q[a][b][k]")
        + _each("abc", "v[a][b][c] *= m[e][a][b][c];")
        + _pass("r", "abk", "c", "B[c][k] * v[a][b][c]")
        + _pass("s", "ajk", "b", "B[b][j] * r[a][b][k]")
        + _pass("w[e]", "ijk", "a", "B[a][i] * s[a][j][k]"),
        {"ijk": (2, 6), "abc": (4, 9)},
        "abc",
    ),
    "advection": _Kind(
        """r[e,i,j,k] = sum(D[i,l] * u[e,l,j,k])
s[e,i,j,k] = sum(D[j,l] * u[e,i,l,k])
t[e,i,j,k] = sum(D[k,l] * u[e,i,j,l])
w[e,i,j,k] = x[e,i,j,k] * r[e,i,j,k] + y[e,i,j,k] * s[e,i,j,k] + z[e,i,j,k] * t[e,i,j,k]""",
        """FOR(i, NI) FOR(j, NJ) FOR(k, NK) {
    real r = 0, s = 0, t = 0;
    FOR(l, NL) {
        r += D[i][l] * u[e][l][j][k];
        s += D[j][l] * u[e][i][l][k];
        t += D[k][l] * u[e][i][j][l];
    }
    w[e][i][j][k] = x[e][i][j][k] * r + y[e][i][j][k] * s + z[e][i][j][k] * t;
}""",
        {"ijkl": (3, 12)},
        "ijk",
    ),
    "galerkin": _Kind(
        """t[e,x,i,q] = sum(K[x,i,j] * u[e,j,q])
w[e,i,p] = sum(t[e,x,i,q] * A[e,x,q,p])""",
        _pass("t", "xiq", "j", "K[x][i][j] * u[e][j][q]")
        + _each("ip", "{ real sum = 0; " + _each("xq", "sum += t[x][i][q] * A[e][x][q][p];"))
        + "w[e][i][p] = sum; }",
        {"x": (2, 3), "ij": (4, 35), "pq": (3, 9)},
        "xip",
    ),
    "stress": _Kind(
        """F[e,q,i,j] = sum(u[e,a,i] * G[q,a,j])
S[e,q,i,j] = m[e] * (F[e,q,i,j] + F[e,q,j,i]) + n[e] * sum(F[e,q,k,k]) * T[i,j]
w[e,a,i] = sum(S[e,q,i,j] * G[q,a,j])""",
        _pass("F", "qij", "a", "u[e][a][i] * G[q][a][j]")
        + """real S[NQ][NI][NJ];
FOR(q, NQ) {
    real trace = 0;
    FOR(k, NK) trace += F[q][k][k];
    FOR(i, NI) FOR(j, NJ) S[q][i][j] = m[e] * (F[q][i][j] + F[q][j][i]) + n[e] * trace * T[i][j];
}
"""
        + _each("ai", "{ real sum = 0; " + _each("qj", "sum += S[q][i][j] * G[q][a][j];"))
        + "w[e][a][i] = sum; }",
        {"ijk": (2, 3), "a": (3, 10), "q": (1, 8)},
        "qij",
    ),
    "local": _Kind(
        "w[e,i] = sum(K[e,i,j] * u[e,j]) - m[e] * u[e,i]",
        _each("i", "{ real sum = 0; " + _each("j", "sum += K[e][i][j] * u[e][j];"))
        + "w[e][i] = sum - m[e] * u[e][i]; }",
        {"ij": (3, 27)},
        "ij",
    ),
}


def _program(kind: _Kind, sizes: dict[str, int], dtype: str) -> LoopsInC:
    loops = f"#pragma omp parallel for\nFOR(e, NE) {{\n{kind.element}\n}}"
    return LoopsInC(kind.text, sizes, {}, dtype=dtype, loops=loops)


def elements(seed: int) -> list[Case]:
    draw, cases = random.Random(seed), []
    for count, side in (8000, 4), (1000, 8):
        sizes = {"e": count} | dict.fromkeys("ijkl", side)
        cases.append(Case(f"laplacian-of-{side}", _program(_KINDS["laplacian"], sizes, "float64")))
    for name, kind in _KINDS.items():
        for number in range(1, _DRAWN_OF_EACH_KIND + 1):
            drawn = {indices: draw.randint(*limits) for indices, limits in kind.extents.items()}
            sizes = {index: size for indices, size in drawn.items() for index in indices}
            count = round(10 ** draw.uniform(5.2, 6.2) / prod(sizes[x] for x in kind.points))
            dtype = draw.choice(("float64", "float64", "float32"))
            cases.append(Case(f"{name}{number}", _program(kind, {"e": count} | sizes, dtype)))
    return cases
