"""One peer's process: `python -m einsmith.bench.worker PEER SETTING` answers JSON with JSON."""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

import einsmith
from einsmith.backends import PlannedForCpu
from einsmith.bench import layers
from einsmith.bench.peers import PEERS, Contender
from einsmith.bench.problems import Stored, stored_operands
from einsmith.bench.setting import OURS, Setting
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, Layer, read_problem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array
from einsmith.runtime import dispatch
from einsmith.runtime.floor import copy_rate
from einsmith.runtime.plans import ALWAYS_KERNELS
from einsmith.targets.cpu.machine import this_machine

_SAMPLES = 2048
_COPY_BYTES = 256 << 20


@cache
def _random_values(dtype: str) -> Array:
    """A prime number of them, so that repeating them lines up with no axis."""
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, 1_000_003))
    kind = np.dtype(dtype).kind
    values = {"c": real + 1j * imaginary, "i": real * 4, "u": abs(real) * 4}.get(kind, real)
    return np.asarray(values.astype(dtype))


def make_operands(problem: AnyProblem, dtype: str) -> list[Array]:
    return _filled(stored_operands(problem, np.dtype(dtype)), dtype)


def _filled(stored: list[Stored], dtype: str) -> list[Array]:
    values = _random_values(dtype)
    operands = [np.empty(x.shape, dtype) for x in stored]
    for at, operand in enumerate(operands):
        source, flat = values[at * 1009 % len(values) :], operand.reshape(-1)
        for start in range(0, flat.size, len(source)):
            flat[start : start + len(source)] = source[: flat.size - start]
    return list(map(Stored.view_of, stored, operands))


def _best_times(contender: Contender, seconds: float) -> tuple[list[float], Any]:
    """The least time to any layout and to the finished result, calling for about that long."""
    best = [float("inf")] * 2
    deadline = perf_counter() + seconds
    while True:
        start = perf_counter()
        result = contender.compute()
        computed = perf_counter()
        result = contender.lay_out(result)
        end = perf_counter()
        best = [min(best[0], computed - start), min(best[1], end - start)]
        if end >= deadline:
            return best, result
        del result


class Worker:
    """Each public method is a request."""

    def __init__(self, peer: str, setting: Setting) -> None:
        self._name, self._peer, self._setting = peer, PEERS[peer], setting
        self._version = getattr(importlib.import_module(self._peer.module), "__version__", "")
        self.unload()

    def describe(self) -> str:
        text = f"{self._peer.module} {self._version}"
        if self._peer.module == "numpy":
            from threadpoolctl import threadpool_info

            for library in threadpool_info():
                text += f", {library['internal_api']} {library.get('architecture', '')}"
        if self._peer.module == "pytblis":
            text += f", {os.environ.get('BLIS_ARCH_TYPE', 'its own choice of')} kernels"
        return text

    def machine(self) -> str:
        return f"{this_machine().name}, {this_machine().isa.name}"

    def load(self, encoded: list[Any], dtype: str, stored: list[Any]) -> None:
        self._problem = problem = read_problem(*encoded)
        self._dtype, self._operands = dtype, _filled([Stored(*x) for x in stored], dtype)
        if isinstance(problem, Problem):
            self._shape = problem.shape_of(problem.subscripts.output)
            assert self._peer.set_up
            self._contender = self._peer.set_up(problem.text, self._operands, self._shape)
        else:
            self._contender = Contender(self._program_call(problem))

    def _program_call(self, problem: Layer | Formula) -> layers.Call:
        if self._name == OURS:
            return layers.our_call(
                problem, self._operands, self._dtype, self._setting.constant_weights
            )
        if self._name == "numpy":
            return layers.numpy_call(problem, self._operands)
        if self._name == "onnxruntime":
            assert isinstance(problem, Layer)
            return layers.onnxruntime_call(problem, self._operands, self._setting.threads)
        import torch

        return layers.torch_call(problem, list(map(torch.from_numpy, self._operands)), self._dtype)

    def unload(self) -> None:
        self._operands = []
        self._contender = Contender(lambda: None)

    def route(self) -> str:
        """Also compiles whatever the call needs, so that no timing includes that."""
        if isinstance(self._problem, Problem):
            return dispatch.route_of(self._problem.text, self._operands)
        self._contender.compute()
        dtype = np.dtype(self._dtype)
        return PlannedForCpu(self._problem, dtype, ALWAYS_KERNELS, self._setting.threads).plan.route

    def time(self, seconds: float, sample: bool) -> dict[str, Any]:
        (any_layout, contiguous), result = _best_times(self._contender, seconds)
        answer: dict[str, Any] = {"seconds": contiguous, "any_layout_seconds": any_layout}
        if sample:
            flat = np.asarray(result).reshape(-1)
            picked = (
                flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLES)]
                if flat.size
                else flat
            )
            answer["sample"] = picked.astype(complex).view(float).tolist()
        return answer

    def time_into_out(self, seconds: float) -> float:
        out = np.ones(self._shape, self._operands[0].dtype)
        contender = Contender(lambda: einsmith.einsum(self._problem.text, *self._operands, out=out))
        return _best_times(contender, seconds)[0][1]

    def copy_bandwidth(self, threads: int) -> float:
        return copy_rate(threads, _COPY_BYTES, 0.4)


@cache
def _worker(peer: str, encoded_setting: str) -> object:
    setting = Setting(*json.loads(encoded_setting))
    if not setting.on_gpu:
        return Worker(peer, setting)
    from einsmith.bench.gpu_worker import GpuWorker

    return GpuWorker(peer, setting)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "einsmith answers through NumPy")  # that is no result of ours
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            request: Callable[..., Any] = getattr(_worker(*sys.argv[1:]), method)
            answer = {"value": request(*arguments)}
        except Exception as error:  # a peer may refuse a problem in any way
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
