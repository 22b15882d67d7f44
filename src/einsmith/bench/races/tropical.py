"""Draws max-plus products of matrices, in single and double precision."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.products import Pair, matrix_sizes

PEERS = {"tropical-gemm": "tropical_gemm"}


class _MaxPlus(Pair):
    def call_for(self, peer: str) -> Callable[[], Any]:
        rng, dtype = np.random.default_rng(0), self.name.partition("-")[2]
        a, b = (rng.integers(-9999, 9999, shape).astype(dtype) for shape in self.shapes)
        if peer == OURS:
            return lambda: einsmith.einsum(self.text, a, b, semiring="max-plus")
        import tropical_gemm

        is_single = dtype == "float32"
        run = tropical_gemm.maxplus_matmul if is_single else tropical_gemm.maxplus_matmul_f64
        return lambda: run(a, b)


def races(seed: int) -> Iterator[Pair]:
    for number, (name, shapes) in enumerate(matrix_sizes(seed, 24)):
        yield _MaxPlus(f"{name}-float{64 if number % 2 else 32}", "ik,kj->ij", shapes)
