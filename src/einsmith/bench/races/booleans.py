"""Draws products of booleans, which NumPy is quickest at by way of float32."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.products import Pair, matrix_sizes

PEERS = {"numpy-float32": "numpy"}


class _Booleans(Pair):
    def call_for(self, peer: str) -> Callable[[], Any]:
        rng, k = np.random.default_rng(0), self.shapes[0][1]
        a, b = (rng.random(x, np.float32) < k**-0.5 for x in self.shapes)  # Not all of C is true.
        if peer == OURS:
            return lambda: einsmith.einsum(self.text, a, b)
        return lambda: a.astype(np.float32) @ b.astype(np.float32) > 0


def races(seed: int) -> Iterator[Pair]:
    return (_Booleans(name, "ik,kj->ij", shapes) for name, shapes in matrix_sizes(seed, 30))
