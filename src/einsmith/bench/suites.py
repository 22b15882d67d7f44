"""Lists the named sets of problems: published ones, and some generated from a seed."""

import random
from collections.abc import Callable
from math import prod

from einsmith.bench.mixed import any_pair, mixed, shuffled
from einsmith.frontends.cases import Case, published
from einsmith.frontends.problem import Problem

_PUBLISHED = ("tccg", "tccg-all", "irregular", "gemms", "convs", "vgg16", "resnet18")


def _published(name: str) -> list[Case]:
    if name == "tccg-all":
        return sorted(_published("tccg") + _published("tccg_rest"), key=lambda case: case.name)
    return published(name)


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


_GENERATED: dict[str, Callable[[int], list[Case]]] = {
    "shuffled": _shuffled,
    "random": _random,
    "mixed": mixed,
}

SUITES = (*_PUBLISHED, *_GENERATED)


def suite(name: str, seed: int) -> list[Case]:
    return _GENERATED[name](seed) if name in _GENERATED else _published(name)
