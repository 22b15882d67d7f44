"""A race on two operands, for the suites whose types or semirings NumPy's `einsum` lacks."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from einsmith.bench.races.runner import small_integers
from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape

_MULTIPLY_ADDS = (1e6, 4e9)


@dataclass(frozen=True)
class Pair:
    name: str
    text: str
    shapes: tuple[Shape, ...]

    def operands(self, dtype: str) -> list[Array]:
        rng = np.random.default_rng(0)
        return [small_integers(rng, shape, dtype) for shape in self.shapes]

    def arrays_in(self, peer: str, result: Any) -> list[Array]:
        return [np.asarray(result.float() if hasattr(result, "float") else result)]


def matrix_sizes(seed: int, count: int) -> Iterator[tuple[str, tuple[Shape, Shape]]]:
    """Yields the names and shapes of products, with sides from 16 to 4,096."""
    draw = random.Random(seed)
    while count:
        m, k, n = sides = [round(16 * 256 ** draw.random()) for _ in range(3)]
        if _MULTIPLY_ADDS[0] < prod(sides) < _MULTIPLY_ADDS[1]:
            count -= 1
            yield f"{m}x{k}x{n}", ((m, k), (k, n))
