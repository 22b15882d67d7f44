"""The named sets of problems: published ones, and two that are generated from a seed."""

import random
import string
from collections.abc import Callable
from math import prod

from einsmith.frontends.cases import Case, published
from einsmith.frontends.problem import Problem, make_problem

_PUBLISHED = ("tccg", "tccg-all", "irregular", "gemms", "convs", "vgg16", "resnet18")


def _published(name: str) -> list[Case]:
    if name == "tccg-all":
        return sorted(_published("tccg") + _published("tccg_rest"), key=lambda case: case.name)
    return published(name)


def _problem(tensors: list[list[str]], sizes: dict[str, int], draw: random.Random) -> Problem:
    """The last tensor is the result. Each gets its indices in a random order."""
    *inputs, output = ("".join(draw.sample(labels, len(labels))) for labels in tensors)
    return make_problem(f"{','.join(inputs)}->{output}", sizes)


def _shuffled(seed: int) -> list[Case]:
    """TCCG's contractions, smaller, with every index order shuffled and every extent odd."""
    draw = random.Random(seed)
    cases = []
    for name, problem in _published("tccg"):
        assert isinstance(problem, Problem)
        work = prod(problem.sizes.values())
        shrink = min(0.9, (2e9 / work) ** (1 / len(problem.sizes)))
        sizes = {x: int(n * shrink * draw.uniform(0.85, 1.1)) | 1 for x, n in problem.sizes.items()}
        tensors = [*map(list, problem.subscripts.inputs), list(problem.subscripts.output)]
        cases.append(Case(name.replace("tccg", "shuffled"), _problem(tensors, sizes, draw)))
    return cases


def _random(seed: int) -> list[Case]:
    """Two operands of any pattern: batch, free and summed indices with extents from 2 to 500."""
    draw = random.Random(seed)
    roles = [(0, 2), (1, 2), (0, 1)] * 3 + [(0, 1, 2)] * 2
    cases: list[Case] = []
    while len(cases) < 60:
        labels = string.ascii_lowercase[: draw.randint(2, 9)]
        sizes = {label: round(2 * 250 ** draw.random() ** 1.5) for label in labels}
        tensors: list[list[str]] = [[], [], []]
        for label in labels:
            for tensor in draw.choice(roles):
                tensors[tensor].append(label)
        problem = _problem(tensors, sizes, draw)
        if all(tensors[:2]) and 3e4 < problem.elements < 2e7 and prod(sizes.values()) < 2e9:
            cases.append(Case(f"random{len(cases) + 1:02}", problem))
    return cases


_GENERATED: dict[str, Callable[[int], list[Case]]] = {"shuffled": _shuffled, "random": _random}

SUITES = (*_PUBLISHED, *_GENERATED)


def suite(name: str, seed: int) -> list[Case]:
    return _GENERATED[name](seed) if name in _GENERATED else _published(name)
