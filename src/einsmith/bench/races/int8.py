"""Lists the products of the suite `gemms`, in 8-bit integers that are summed in 32 bits."""

from collections.abc import Callable, Iterator
from typing import Any

import einsmith
from einsmith.bench.peers import OURS
from einsmith.bench.races.products import Pair
from einsmith.frontends.cases import published
from einsmith.frontends.problem import Problem

PEERS = {"torch": "torch"}


class _Int8(Pair):
    def call_for(self, peer: str) -> Callable[[], Any]:
        a, b = self.operands("int8")
        if peer == OURS:
            return lambda: einsmith.einsum(self.text, a, b, dtype="int32")
        import torch

        x, y = map(torch.from_numpy, (a, b))
        return lambda: torch._int_mm(x, y)


def races(seed: int) -> Iterator[Pair]:
    for name, problem in published("gemms"):
        assert isinstance(problem, Problem)
        yield _Int8(name, problem.text, problem.shapes)
