"""Runs one peer: `python -m einsmith.bench.worker PEER` answers the harness's requests."""

import importlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from time import perf_counter
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.calls import TimedCall
from einsmith.bench.checking import STALE, CheckingWorker
from einsmith.bench.peers import OURS, PEERS, Setting
from einsmith.bench.plain_c import FLAGS
from einsmith.bench.problems import result_shape, stored_operands
from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array
from einsmith.reports.explanation.schedules import machine_text
from einsmith.runtime import plan_cache, recording
from einsmith.runtime.floor import copy_rate
from einsmith.targets.cpu.machine import this_machine
from einsmith.toolchain.compilers import require_compilers

_COPY_BYTES = 256 << 20
# These peers choose the layout of an einsum's result, and need a copy to make it C-contiguous.
_MADE_CONTIGUOUS: dict[str, Callable[[Any], Any]] = {
    "numpy": np.ascontiguousarray,
    "numpy-plain": np.ascontiguousarray,
    "torch": lambda result: result.contiguous(),
}


@cache
def _random_values(dtype: str) -> Array:
    """Returns a prime number of values, so that repeating them lines up with no axis."""
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, 1_000_003))
    kind = np.dtype(dtype).kind
    values = {"c": real + 1j * imaginary, "i": real * 4, "u": abs(real) * 4}.get(kind, real)
    return np.asarray(values.astype(dtype))


def make_operands(problem: AnyProblem, dtype: str) -> list[Array]:
    values = _random_values(dtype)
    return [
        own.view_of(_repeated(values[at * 1009 % len(values) :], own.shape, dtype))
        for at, own in enumerate(stored_operands(problem, np.dtype(dtype)))
    ]


def _repeated(values: Array, shape: Sequence[int], dtype: str) -> Array:
    array, values = np.empty(shape, dtype), values.astype(dtype, copy=False)
    flat = array.reshape(-1)
    for start in range(0, flat.size, len(values) or 1):
        flat[start : start + len(values)] = values[: flat.size - start]
    return array


def _best_times(
    call: TimedCall, lay_out: Callable[[Any], Any] | None, seconds: float
) -> list[float]:
    """Calls for about `seconds`. Returns the least times to any layout and to the final one."""
    best = [float("inf")] * 2
    deadline = perf_counter() + seconds
    while True:
        start = perf_counter()
        result = call()
        computed = perf_counter()
        result = lay_out(result) if lay_out else result
        end = perf_counter()
        best = [min(best[0], computed - start), min(best[1], end - start)]
        if end >= deadline:
            return best
        del result


class Worker(CheckingWorker):
    """Answers the harness's requests on a CPU."""

    def describe(self) -> str:
        if self._peer == "c":
            return f"{require_compilers()[0].version()}, {' '.join(FLAGS)}"
        module = PEERS[self._peer].module
        text = f"{module} {getattr(importlib.import_module(module), '__version__', '')}"
        if module == "numpy":
            from threadpoolctl import ThreadpoolController

            for library in ThreadpoolController().select(user_api="blas").info():
                text += f", {library['internal_api']} {library.get('architecture', '')}"
        if module == "pytblis":
            text += f", {os.environ.get('BLIS_ARCH_TYPE', 'its own choice of')} kernels"
        return text

    def machine(self) -> str:
        return machine_text(this_machine())

    def load(self, problem: AnyProblem, dtype: str) -> None:
        self._problem, self._operands = problem, make_operands(problem, dtype)
        self._timed = self._call(self._peer, problem, self._operands, dtype)

    def unload(self) -> None:
        self._operands, self._timed = [], lambda: None

    def route(self) -> str:
        """Returns our route, and compiles what the call needs so that no timing includes that."""
        routes: list[str] = []
        recording.listeners.append(lambda work, call: routes.append(work.route))
        try:
            plan_cache.shortcuts.clear()
            self._timed()
        finally:
            recording.listeners.pop()
        return routes[-1] if routes else "view"

    def time(self, seconds: float) -> dict[str, Any]:
        lay_out = _MADE_CONTIGUOUS.get(self._peer) if isinstance(self._problem, Problem) else None
        any_layout, contiguous = _best_times(self._timed, lay_out, seconds)
        return {"seconds": contiguous, "any_layout_seconds": any_layout}

    def time_into_out(self, seconds: float) -> float:
        assert isinstance(self._problem, Problem)
        out = np.ones(result_shape(self._problem), self._operands[0].dtype)
        call = partial(einsmith.einsum, self._problem.text, *self._operands, out=out)
        return _best_times(call, None, seconds)[1]

    def copy_bandwidth(self, threads: int) -> float:
        return copy_rate(threads, _COPY_BYTES, 0.4)

    repeated = staticmethod(_repeated)

    def converted(self, array: Any, dtype: str) -> Array:
        return np.array(array, dtype)

    def our_results(self, problem: AnyProblem, operands: list[Any]) -> list[Any]:
        dtype = self._setting.dtype_name
        results = [self._call(OURS, problem, operands, dtype)()]
        if isinstance(problem, Problem):
            out = np.full(result_shape(problem), STALE, dtype)
            results.append(einsmith.einsum(problem.text, *operands, out=out))
        return list(map(np.asarray, results))

    def own_result(self, problem: AnyProblem, operands: list[Any], dtype: str) -> Array:
        return np.asarray(super().own_result(problem, operands, dtype))


def _worker(peer: str, setting: Setting) -> CheckingWorker:
    if not setting.on_gpu:
        return Worker(peer, setting)
    from einsmith.bench.gpu_worker import GpuWorker

    return GpuWorker(peer, setting)


def serve(make_worker: Callable[[str, Setting], object]) -> None:
    """Answers each request with a value and an error's message, until the harness hangs up."""
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # Libraries may print, which must not reach the answers.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    # NumPy's result must not be timed as ours.
    warnings.filterwarnings("error", "einsmith answers through NumPy")
    worker_for = lru_cache(maxsize=1)(make_worker)
    while requests.peek(1):
        setting, method, arguments = pickle.load(requests)
        try:
            answer = getattr(worker_for(sys.argv[1], setting), method)(*arguments), ""
        except Exception as error:  # A peer may refuse a problem in any way.
            answer = None, f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(_worker)
