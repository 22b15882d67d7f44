"""Chains of products from eight fields: a usual case of each, and more that a seed draws."""

import random
from math import pow
from typing import Any, NamedTuple

from einsmith.bench.problems import Drawn, DrawnProblem, StoredOperand
from einsmith.frontends.cases import Case
from einsmith.frontends.problem import Problem, make_problem

_DRAWN_OF_EACH_KIND = 5
_LEAST_FLOPS, _MOST_FLOPS = 4e7, 3e9
_MOST_ELEMENTS = 2e7


class _Kind(NamedTuple):
    """The indices of a key of `extents` have one size, given as the usual, least and most."""

    dtype: str
    subscripts: tuple[str, ...]  # The usual case has the first.
    extents: dict[str, tuple[int, int, int]]


_KINDS = {
    "dmrg": _Kind(
        "float64",
        (
            "awb,bstd,wsuv,vtxy,cyd->auxc",
            "awb,bsd,wsuy,cyd->auc",
            "awb,auc,wsuy,bsd->cyd",
            "bwa,bstd,wvsu,vytx,dyc->auxc",
        ),
        {"ab": (128, 48, 320), "cd": (128, 48, 320), "stux": (3, 2, 4), "wvy": (5, 3, 12)},
    ),
    "mttkrp": _Kind(
        "float64",
        ("ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr", "ijkl,ir,kr,lr->jr"),
        {"i": (256, 24, 500), "j": (160, 24, 500), "k": (200, 24, 500), "l": (16, 8, 64)}
        | {"r": (32, 8, 64)},
    ),
    "tucker": _Kind(
        "float64",
        ("abc,ia,jb,kc->ijk", "ijk,ia,jb,kc->abc", "ijk,jb,kc->ibc", "abc,ai,bj,ck->ijk"),
        dict.fromkeys("ijk", (192, 64, 320)) | dict.fromkeys("abc", (16, 6, 40)),
    ),
    "transform": _Kind(
        "float64",
        ("pqrs,pa,qb,rc,sd->abcd", "pqrs,pi,qa,rj,sb->iajb", "lpq,pi,qa->lia"),
        {"pqrs": (48, 24, 66), "abcd": (40, 16, 60), "ij": (10, 5, 20), "l": (500, 200, 4000)},
    ),
    "elements": _Kind(
        "float64",
        (
            "eijk,ai,bj,ck->eabc",
            "eabc,ai,bj,ck->eijk",
            "eij,ai,bj->eab",
            "eij,ai,bj,eab,ak,bl->ekl",
        ),
        {"e": (20_000, 2000, 100_000), "ijkl": (5, 3, 9), "abc": (6, 4, 10)},
    ),
    "galerkin": _Kind(
        "float64",
        ("xij,ejq,exqp->eip", "xij,ejq,xqp->eip", "ik,kj,ejq,eqp->eip"),
        {"e": (8000, 1000, 30_000), "x": (3, 2, 4), "ij": (20, 10, 56), "pq": (9, 4, 15)}
        | {"k": (10, 6, 21)},
    ),
    "bilinear": _Kind(
        "float32",
        ("ni,oij,nj->no", "ni,ij,nj->n", "ni,ijo,nj->no", "no,ni,nj->oij"),
        {"n": (20_000, 2000, 100_000), "i": (24, 8, 128), "j": (24, 8, 128), "o": (20, 4, 64)},
    ),
    "low-rank": _Kind(
        "float32",
        ("ti,ir,ro->to", "ti,ri,or->to", "ti,ir,r,ro->to", "ti,ir,rs,so->to"),
        {"t": (4096, 512, 16_384), "i": (1024, 256, 4096), "o": (1024, 256, 4096)}
        | {"rs": (8, 4, 64)},
    ),
}


def best_path(problem: Problem) -> tuple[Any, Any]:
    """Returns the path with the fewest operations, as opt_einsum finds it, and its facts."""
    import opt_einsum

    text, shapes = problem.text, problem.shapes
    path, facts = opt_einsum.contract_path(text, *shapes, shapes=True, optimize="auto-hq")
    return path, facts


def _chain(text: str, sizes: dict[str, int], dtype: str) -> Problem:
    problem = make_problem(text, {x: n for key, n in sizes.items() for x in key if x in text})
    operands = tuple(map(StoredOperand, problem.shapes))
    return DrawnProblem(**vars(problem), drawn=Drawn(dtype, operands))


def _drawn(kind: _Kind, text: str, draw: random.Random) -> Problem:
    while True:
        sizes = {
            key: round(least * pow(most / least, draw.random()))
            for key, (_, least, most) in kind.extents.items()
        }
        problem = _chain(text, sizes, draw.choice((kind.dtype, "float32", "float64")))
        _, facts = best_path(problem)
        elements = problem.elements + facts.largest_intermediate
        if _LEAST_FLOPS < facts.opt_cost < _MOST_FLOPS and elements < _MOST_ELEMENTS:
            return problem


def chains(seed: int) -> list[Case]:
    draw, cases = random.Random(seed), []
    for name, kind in _KINDS.items():
        usual = {key: extent for key, (extent, _, _) in kind.extents.items()}
        cases.append(Case(name, _chain(kind.subscripts[0], usual, kind.dtype)))
        for number in range(1, _DRAWN_OF_EACH_KIND + 1):
            text = kind.subscripts[number % len(kind.subscripts)]
            cases.append(Case(f"{name}{number}", _drawn(kind, text, draw)))
    return cases
