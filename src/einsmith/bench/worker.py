"""Runs one peer: `python -m einsmith.bench.worker PEER` answers JSON with JSON."""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from time import perf_counter
from typing import Any

import numpy as np

import einsmith
from einsmith.bench import checking, layers
from einsmith.bench.peers import PEERS, PeerCall
from einsmith.bench.problems import StoredOperand, result_shape, stored_operands
from einsmith.bench.setting import OURS, Setting
from einsmith.frontends.presets import AnyProblem, Layer, read_problem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array
from einsmith.runtime import plan_cache, recording
from einsmith.runtime.floor import copy_rate
from einsmith.targets.cpu.machine import this_machine

_COPY_BYTES = 256 << 20


@cache
def _random_values(dtype: str) -> Array:
    """Returns a prime number of values, so that repeating them lines up with no axis."""
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, 1_000_003))
    kind = np.dtype(dtype).kind
    values = {"c": real + 1j * imaginary, "i": real * 4, "u": abs(real) * 4}.get(kind, real)
    return np.asarray(values.astype(dtype))


def make_operands(problem: AnyProblem, dtype: str) -> list[Array]:
    return _filled(stored_operands(problem, np.dtype(dtype)), dtype)


def _filled(stored: list[StoredOperand], dtype: str) -> list[Array]:
    values = _random_values(dtype)
    return [
        own.view_of(_repeated(values[at * 1009 % len(values) :], own.shape, dtype))
        for at, own in enumerate(stored)
    ]


def _repeated(values: Array, shape: Sequence[int], dtype: str) -> Array:
    array, values = np.empty(shape, dtype), values.astype(dtype, copy=False)
    flat = array.reshape(-1)
    for start in range(0, flat.size, len(values) or 1):
        flat[start : start + len(values)] = values[: flat.size - start]
    return array


def _best_times(contender: PeerCall, seconds: float) -> list[float]:
    """Calls for about `seconds`. Returns the least times to any layout and to the final one."""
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
            return best
        del result


class Worker:
    """Answers the harness's requests on a CPU, and is a `checking.Checker`."""

    def __init__(self, peer: str, setting: Setting) -> None:
        self._name, self._peer, self._setting = peer, PEERS[peer], setting
        self._version = getattr(importlib.import_module(self._peer.module), "__version__", "")
        self.unload()

    def describe(self) -> str:
        text = f"{self._peer.module} {self._version}"
        if self._peer.module == "numpy":
            from threadpoolctl import ThreadpoolController

            for library in ThreadpoolController().select(user_api="blas").info():
                text += f", {library['internal_api']} {library.get('architecture', '')}"
        if self._peer.module == "pytblis":
            text += f", {os.environ.get('BLIS_ARCH_TYPE', 'its own choice of')} kernels"
        return text

    def machine(self) -> str:
        return f"{this_machine().name}, {this_machine().isa.name}"

    def load(self, encoded: list[Any], dtype: str, stored: list[Any]) -> None:
        self._problem = problem = read_problem(*encoded)
        self._dtype, self._operands = dtype, _filled([StoredOperand(*x) for x in stored], dtype)
        self._contender = self._contender_for(self._name, problem, self._operands, dtype)

    def _contender_for(
        self, name: str, problem: AnyProblem, operands: list[Array], dtype: str
    ) -> PeerCall:
        if isinstance(problem, Problem):
            set_up = PEERS[name].set_up
            assert set_up
            return set_up(problem.text, operands, result_shape(problem))
        if name == OURS:
            constant_weights = self._setting.constant_weights
            return PeerCall(layers.our_call(problem, operands, dtype, constant_weights))
        if name == "numpy":
            return PeerCall(layers.numpy_call(problem, operands))
        if name == "onnxruntime":
            assert isinstance(problem, Layer)
            return PeerCall(layers.onnxruntime_call(problem, operands, self._setting.threads))
        import torch

        return PeerCall(layers.torch_call(problem, list(map(torch.from_numpy, operands)), dtype))

    def unload(self) -> None:
        self._operands = []
        self._contender = PeerCall(lambda: None)

    def route(self) -> str:
        """Returns our route, and compiles what the call needs so that no timing includes that."""
        routes: list[str] = []
        recording.listeners.append(lambda work, call: routes.append(work.route))
        try:
            plan_cache.shortcuts.clear()
            self._contender.compute()
        finally:
            recording.listeners.pop()
        return routes[-1] if routes else "view"

    def time(self, seconds: float) -> dict[str, Any]:
        any_layout, contiguous = _best_times(self._contender, seconds)
        return {"seconds": contiguous, "any_layout_seconds": any_layout}

    def time_into_out(self, seconds: float) -> float:
        assert isinstance(self._problem, Problem)
        out = np.ones(result_shape(self._problem), self._operands[0].dtype)
        contender = PeerCall(lambda: einsmith.einsum(self._problem.text, *self._operands, out=out))
        return _best_times(contender, seconds)[1]

    def copy_bandwidth(self, threads: int) -> float:
        return copy_rate(threads, _COPY_BYTES, 0.4)

    def check(self, encoded: list[Any], stored: list[Any], draws: int) -> bool | None:
        operands = [StoredOperand(*x) for x in stored]
        return checking.check(self, read_problem(*encoded), self._setting, operands, draws)

    repeated = staticmethod(_repeated)

    def converted(self, array: Any, dtype: str) -> Array:
        return np.array(array, dtype)

    def our_results(self, problem: AnyProblem, operands: list[Any]) -> list[Any]:
        dtype = self._setting.dtype_name
        results = [self._contender_for(OURS, problem, operands, dtype).compute()]
        if isinstance(problem, Problem):
            out = np.full(result_shape(problem), checking.STALE, dtype)
            results.append(einsmith.einsum(problem.text, *operands, out=out))
        return list(map(np.asarray, results))

    def own_result(self, problem: AnyProblem, operands: list[Any], dtype: str) -> Array:
        return np.asarray(self._contender_for(self._name, problem, operands, dtype).compute())


@lru_cache(maxsize=1)
def _worker(peer: str, setting: Setting) -> object:
    if not setting.on_gpu:
        return Worker(peer, setting)
    from einsmith.bench.gpu_worker import GpuWorker

    return GpuWorker(peer, setting)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    # Libraries may print, which must not reach the answers.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    # NumPy's result must not be timed as ours.
    warnings.filterwarnings("error", "einsmith answers through NumPy")
    for line in sys.stdin:
        setting, method, arguments = json.loads(line)
        try:
            request: Callable[..., Any] = getattr(_worker(sys.argv[1], Setting(*setting)), method)
            answer = {"value": request(*arguments)}
        except Exception as error:  # A peer may refuse a problem in any way.
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
