"""Lists the suites `tccg`, `gemms` and `convs` in bfloat16, on PyTorch's tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.bench.calls import call_for
from einsmith.bench.peers import Setting
from einsmith.bench.problems import stored_operands
from einsmith.bench.races.runner import small_integers
from einsmith.frontends.cases import published
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import BFLOAT16, Array

PEERS = {"torch": "torch"}


@dataclass(frozen=True)
class _InBfloat16:
    name: str
    problem: AnyProblem

    def call_for(self, peer: str) -> Callable[[], Any]:
        import torch

        rng, operands = np.random.default_rng(0), []
        for stored in stored_operands(self.problem, BFLOAT16):
            values = torch.from_numpy(small_integers(rng, stored.shape, "int8"))
            operands.append(stored.view_of(values.bfloat16()))
        setting = Setting("bfloat16", torch.get_num_threads())
        return call_for(peer, self.problem, operands, "bfloat16", setting)

    def arrays_in(self, peer: str, result: Any) -> list[Array]:
        return [result.float().numpy()]


def races(seed: int) -> Iterator[_InBfloat16]:
    for suite in ("tccg", "gemms", "convs"):
        for name, problem in published(suite):
            yield _InBfloat16(name if suite in name else f"{suite}-{name}", problem)
