"""Lists the named sets of problems: published ones, and some generated from a seed."""

import random
from collections.abc import Callable
from math import prod

from einsmith.bench.generators.attention import attention
from einsmith.bench.generators.chains import chains
from einsmith.bench.generators.elements import elements
from einsmith.bench.generators.mixed import any_pair, mixed, shuffled
from einsmith.bench.generators.pairs import pairs
from einsmith.bench.generators.stencils import stencils
from einsmith.frontends.cases import Case, published
from einsmith.frontends.presets import Layer, read_problem
from einsmith.frontends.problem import Problem

_PUBLISHED = ("tccg", "tccg-all", "irregular", "gemms", "convs", "vgg16", "resnet18", "winograd")


def _published(name: str) -> list[Case]:
    if name == "tccg-all":
        return sorted(_published("tccg") + _published("tccg_rest"), key=lambda case: case.name)
    if name == "winograd":
        layers = [
            Case(f"{x}-{y.name}", y.problem) for x in ("vgg16", "resnet18") for y in published(x)
        ]
        return [case for case in layers if _suits_winograd(case)]
    return published(name)


def _suits_winograd(case: Case) -> bool:
    assert isinstance(case.problem, Layer)
    return (case.problem.convolution.window, case.problem.convolution.stride) == ((3, 3), (1, 1))


def _shuffled(seed: int) -> list[Case]:
    """Returns TCCG's contractions, smaller, with index orders shuffled and extents odd."""
    draw = random.Random(seed)
    cases = []
    for name, problem in _published("tccg"):
        assert isinstance(problem, Problem)
        work = prod(problem.sizes.values())
        shrink = min(0.9, (2e9 / work) ** (1 / len(problem.sizes)))
        sizes = {x: int(n * shrink * draw.uniform(0.85, 1.1)) | 1 for x, n in problem.sizes.items()}
        tensors = [*map(list, problem.subscripts.inputs), list(problem.subscripts.output)]
        cases.append(Case(name.replace("tccg", "shuffled"), shuffled(tensors, sizes, draw)))
    return cases


def _random(seed: int) -> list[Case]:
    draw = random.Random(seed)
    return [Case(f"random{number:02}", any_pair(draw, 9)) for number in range(1, 61)]


def _near_gemm(seed: int) -> list[Case]:
    """Returns products of two four-index tensors, with odd extents and shuffled index orders."""
    draw, tensors = random.Random(seed), [list("abef"), list("cdef"), list("abcd")]
    return [
        Case(
            f"near{number:02}",
            shuffled(tensors, {x: draw.randrange(27, 40, 2) for x in "abcdef"}, draw),
        )
        for number in range(1, 25)
    ]


def _dense_3x3(seed: int) -> list[Case]:
    """Returns 3 x 3 layers as networks have them: the smaller the image, the more channels."""
    draw = random.Random(seed)
    cases = []
    for number in range(1, 25):
        shrinking = 2 ** (number % 5)
        c = round(draw.uniform(3, 6) * shrinking) * 8
        side = round(draw.uniform(96, 128) / shrinking)
        m, stride = draw.choice(((c, 1), (c, 1), (2 * c, 1), (c // 2, 1), (2 * c, 2)))
        sizes = {"n": draw.choice((1, 1, 4)), "c": c, "m": m, "h": side, "w": side, "r": 3, "s": 3}
        sizes |= {"stride": stride, "pad": draw.choice((1, 1, 0))}
        cases.append(Case(f"layer{number:02}", read_problem("conv", sizes, None, None)))
    return cases


_GENERATED: dict[str, Callable[[int], list[Case]]] = {
    "shuffled": _shuffled,
    "near-gemm": _near_gemm,
    "dense3x3": _dense_3x3,
    "random": _random,
    "mixed": mixed,
    "chains": chains,
    "stencils": stencils,
    "elements": elements,
    "pairs": pairs,
    "attention": attention,
}

SUITES = (*_PUBLISHED, *_GENERATED)


def suite(name: str, seed: int) -> list[Case]:
    return _GENERATED[name](seed) if name in _GENERATED else _published(name)
