"""Draws products of an array with itself, whose results are symmetric."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.runner import small_integers
from einsmith.ir.dtypes import Array

PEERS = {"syrk": "numpy"}  # NumPy's `matmul` calls it for an array and its own transpose.

_CASES = 48
_FORMS = ("ik,jk->ij", "ki,kj->ij", "ik,kj->ij", "iak,jbk->iajb", "kia,kjb->iajb", "cik,cjk->cij")
_DTYPES = ("float64", "float64", "float32", "float32", "complex128", "complex64")
_SIDES, _SUMS, _MULTIPLY_ADDS = (32, 3000), (16, 100_000), (1e6, 4e9)


@dataclass(frozen=True)
class _Gram:
    name: str
    text: str
    sizes: dict[str, int]
    dtype: str

    def call_for(self, peer: str) -> Callable[[], Any]:
        labels = self.text.partition(",")[0]
        a = small_integers(np.random.default_rng(0), [self.sizes[x] for x in labels], self.dtype)
        if peer == OURS:
            return partial(einsmith.einsum, self.text, a, a.T if self.text == "ik,kj->ij" else a)
        k, batch = self.sizes["k"], a.shape[: labels.count("c")]
        matrix = a.reshape(k, -1).T if labels[0] == "k" else a.reshape(*batch, -1, k)
        return partial(np.matmul, matrix, matrix.mT)

    def arrays_in(self, peer: str, result: Any) -> list[Array]:
        return [result]


def races(seed: int) -> Iterator[_Gram]:
    draw = random.Random(seed)
    for number in range(_CASES):
        text, dtype, work = _FORMS[number % len(_FORMS)], draw.choice(_DTYPES), 0
        while not _MULTIPLY_ADDS[0] < work < _MULTIPLY_ADDS[1]:
            n, k = (round(low * (high / low) ** draw.random()) for low, high in (_SIDES, _SUMS))
            sizes = {"c": draw.randint(2, 32)} if "c" in text else {}
            sizes |= {"i": (i := draw.randint(2, 16)), "a": n // i} if "a" in text else {"i": n}
            sizes["k"] = k
            work = prod(sizes.values()) * n * (4 if dtype[0] == "c" else 1)
        name = f"{text.replace('->', '>')}-{'x'.join(map(str, sizes.values()))}-{dtype}"
        yield _Gram(name.replace(",", "."), text, sizes, dtype)
