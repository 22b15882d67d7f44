"""Draws contractions and convolutions from a seed, of every float type, on any kind of view."""

import random
import string
from math import pow, prod

from einsmith.bench.problems import Drawn, DrawnLayer, DrawnProblem, StoredOperand, stored_operands
from einsmith.frontends.cases import Case
from einsmith.frontends.presets import LAYOUTS, Layer, read_problem
from einsmith.frontends.problem import Problem, make_problem
from einsmith.ir.dtypes import as_dtype

_CASES = 300
_DTYPES = ("float32", "float64", "complex64", "complex128")
_LEAST_ELEMENTS, _MOST_ELEMENTS = 3e4, 2e7
_MOST_MULTIPLY_ADDS = 2e9
# Each lists the tensors that have an index.
_ROLES = [(0, 2), (1, 2), (0, 1)] * 3 + [(0, 1, 2)] * 2


def _extent(draw: random.Random, most: int = 500) -> int:
    """Draws an extent from 2 up.

    Small ones are likelier, or few problems of high rank would fit.
    """
    return round(2 * pow(most / 2, pow(draw.random(), 1.5)))


def shuffled(tensors: list[list[str]], sizes: dict[str, int], draw: random.Random) -> Problem:
    """Gives each tensor its indices in a random order. The last tensor is the result."""
    *inputs, output = ("".join(draw.sample(labels, len(labels))) for labels in tensors)
    return make_problem(f"{','.join(inputs)}->{output}", sizes)


def any_pair(draw: random.Random, most_indices: int) -> Problem:
    """Draws two operands with any pattern of batch, free and summed indices."""
    while True:
        labels = string.ascii_lowercase[: draw.randint(2, most_indices)]
        sizes = {label: _extent(draw) for label in labels}
        tensors: list[list[str]] = [[], [], []]
        for label in labels:
            for tensor in draw.choice(_ROLES):
                tensors[tensor].append(label)
        problem = shuffled(tensors, sizes, draw)
        fits = _LEAST_ELEMENTS < problem.elements < _MOST_ELEMENTS
        if all(tensors[:2]) and fits and prod(sizes.values()) < _MOST_MULTIPLY_ADDS:
            return problem


def _sliced(stored: StoredOperand, draw: random.Random) -> StoredOperand:
    """Stores an operand as part of a larger array, perhaps as every second slice along an axis."""
    axis, step = draw.randrange(len(stored.shape)), draw.choice((1, 1, 2))
    start, shape = draw.randint(0, 2), list(stored.shape)
    stop = start + shape[axis] * step
    shape[axis] = stop + draw.randint(0, 3)
    return StoredOperand(tuple(shape), stored.axes, (axis, start, stop, step))


def _contraction(draw: random.Random, dtype: str) -> Problem:
    problem = any_pair(draw, 12)
    while not all(2 <= len(shape) <= 8 for shape in problem.shapes):
        problem = any_pair(draw, 12)
    operands = []
    for shape in problem.shapes:
        axes = list(range(len(shape)))
        if draw.random() < 0.3:
            draw.shuffle(axes)
        stored = StoredOperand.permuted(shape, axes)
        operands.append(_sliced(stored, draw) if draw.random() < 0.3 else stored)
    return DrawnProblem(**vars(problem), drawn=Drawn(dtype, tuple(operands)))


def _any_layer(draw: random.Random) -> Layer:
    groups = draw.choice((1, 1, 1, draw.randint(2, 8), _extent(draw)))
    widest = 2 if groups > 8 else 500 // groups
    c, m = (draw.choice((1, 1, 1, 2)) if groups > 8 else _extent(draw, widest) for _ in "cm")
    sizes = {"n": draw.choice((1, _extent(draw, 64))), "c": c * groups, "m": m * groups}
    stride, dilation = draw.choice((1, 1, 1, 2, 2, 3)), draw.choice((1, 1, 1, 1, 2))
    window, pads = draw.choice((1, 2, 3, 3, 3, 3, 4, 5, 7)), draw.random() < 0.6
    sizes |= {"groups": groups, "stride": stride, "dilation": dilation}
    sizes["pad"] = pads * (window - 1) * dilation // 2
    for axis, tap in (("w", "s"), ("h", "r"), ("d", "t"))[: draw.choice((1, 2, 2, 2, 3))]:
        sizes |= {axis: (window - 1) * dilation + _extent(draw), tap: window}
    which = draw.choice(("forward", "forward", "input-grad", "filter-grad"))
    layer = read_problem("conv", sizes, which, draw.choice(LAYOUTS))
    assert isinstance(layer, Layer)
    return layer


def _convolution(draw: random.Random, dtype: str) -> Layer:
    while True:
        layer = _any_layer(draw)
        x, w, y = (prod(layer.convolution.shape(name)) for name in "xwy")
        multiply_adds = y * w // layer.sizes["m"]
        if _LEAST_ELEMENTS < x + w + y < _MOST_ELEMENTS and multiply_adds < _MOST_MULTIPLY_ADDS:
            break
    first, second = stored_operands(layer, as_dtype(dtype))
    operands = (_sliced(first, draw) if draw.random() < 0.2 else first, second)
    return DrawnLayer(**vars(layer), drawn=Drawn(dtype, operands))


def mixed(seed: int) -> list[Case]:
    """Returns the suite for a seed, in which every third case is a convolution."""
    draw = random.Random(seed)
    kinds = (_convolution, _contraction, _contraction)
    return [
        Case(f"mixed{number:03}", kinds[number % 3](draw, draw.choice(_DTYPES)))
        for number in range(1, _CASES + 1)
    ]
