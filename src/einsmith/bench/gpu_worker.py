"""Runs one peer's side of a benchmark on a GPU. Every peer takes PyTorch's tensors."""

import importlib.metadata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil, inf, prod
from time import perf_counter
from typing import Any

import torch

import einsmith
from einsmith.bench import candidates, checking, layers
from einsmith.bench.layers import TimedCall
from einsmith.bench.problems import StoredOperand, elements_of, result_shape
from einsmith.bench.setting import OURS, Setting
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, read_problem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array, as_dtype, name_of, summed_in
from einsmith.planning import tuned
from einsmith.planning.plan import Plan
from einsmith.reports.facts import Facts
from einsmith.runtime import plan_cache
from einsmith.runtime.gpu.driver import card
from einsmith.targets.gpu.build import build_kernels
from einsmith.tuning.agreement import agree, tolerance_for

DEVICE = "cuda"

_ROTATED_BYTES = 1 << 30  # Calls rotate among this much data, so that none finds its own in L2.
_MOST_SETS = 16
_COPY_BYTES = 1 << 30
_CYCLES_PER_SECOND = 3e9  # This is more than any GPU's clock.


def _device_and_host_seconds(calls: Sequence[TimedCall], seconds: float) -> tuple[float, float]:
    """Returns one call's least time on the device and on the host.

    The GPU is kept busy until the calls are all queued.
    """
    best, host = inf, 0.0
    deadline = perf_counter() + seconds
    for turn in range(1 << 30):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(min(2 * host, 0.02) * _CYCLES_PER_SECOND))
        begin.record()
        start = perf_counter()
        # The results are kept, so that each call writes its own memory.
        results = [call() for call in calls]
        host = min(host or inf, perf_counter() - start)
        end.record()
        end.synchronize()
        del results
        if turn:
            best = min(best, begin.elapsed_time(end) / 1e3)
            if perf_counter() >= deadline:
                break
    return best / len(calls), host / len(calls)


def _set_up_torch(allows_tf32: bool, tunes: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allows_tf32
    torch.backends.cudnn.benchmark = tunes


class GpuWorker:
    """Answers the harness's requests on a GPU, and is a `checking.Checker`."""

    def __init__(self, peer: str, setting: Setting) -> None:
        self._peer, self._setting = peer, setting
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU")
        _set_up_torch(bool(setting.precision), tunes=True)
        # 16-bit products must be summed in float32, as ours are.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.unload()

    def describe(self) -> str:
        if self._peer == "cutensor":
            from nvmath.bindings import cutensor

            through = importlib.metadata.version("nvmath-python")
            return f"cuTENSOR {cutensor.get_version()}, through nvmath-python {through}"
        return f"{self._peer} {(einsmith if self._peer == OURS else torch).__version__}"

    def machine(self) -> str:
        return str(torch.cuda.get_device_name())

    def build(self, problems: list[list[Any]]) -> None:
        """Compiles the kernels of all the cases side by side."""

        def build_one(problem: list[Any], fixes_shape: bool) -> None:
            build_kernels(self._planned(read_problem(*problem), fixes_shape), card(0).device)

        with ThreadPoolExecutor() as pool:
            for fixes_shape in (False, True):
                list(pool.map(partial(build_one, fixes_shape=fixes_shape), problems))

    def _planned(self, problem: AnyProblem, fixes_shape: bool) -> Plan:
        return candidates.plan(problem, self._setting, card(0).device, fixes_shape)

    def load(self, encoded: list[Any], dtype: str, stored: list[Any]) -> None:
        self._problem = problem = read_problem(*encoded)
        self._stored, element = [StoredOperand(*x) for x in stored], getattr(torch, dtype)
        size = 1 + elements_of(problem, as_dtype(dtype)) * element.itemsize
        torch.manual_seed(0)

        def operand(own: StoredOperand) -> Any:
            return own.view_of(torch.randn(own.shape, dtype=element, device=DEVICE))

        sets = min(_MOST_SETS, ceil(_ROTATED_BYTES / size))
        self._sets = [list(map(operand, self._stored)) for _ in range(sets)]
        self._calls = [self._call(self._peer, problem, x, dtype) for x in self._sets]

    def _call(self, peer: str, problem: AnyProblem, operands: list[Any], dtype: str) -> TimedCall:
        precision = self._setting.precision
        if not isinstance(problem, Problem):
            if peer == "torch":
                return layers.torch_call(problem, operands, dtype)
            return layers.our_call(problem, operands, dtype, False, "cuda", precision)
        if peer == "torch":
            return partial(torch.einsum, problem.text, *operands)
        if peer == "cutensor":
            return self._cutensor_call(problem, operands)
        order = "C" if len(operands) == 1 else None
        return partial(einsmith.einsum, problem.text, *operands, order=order, precision=precision)

    def _cutensor_call(self, problem: Problem, operands: list[Any]) -> TimedCall:
        from nvmath.bindings.cutensor import ComputeDesc
        from nvmath.tensor import BinaryContraction

        options: dict[str, Any] = {"memory_limit": 4 << 30}
        if self._setting.precision:
            options["compute_type"] = ComputeDesc.COMPUTE_TF32()
        out = operands[0].new_empty(result_shape(problem))
        contraction = BinaryContraction(problem.text, *operands, out=out, options=options)
        contraction.plan()
        self._to_free.append(contraction)
        return partial(contraction.execute)

    def unload(self) -> None:
        for contraction in getattr(self, "_to_free", ()):
            contraction.free()
        self._to_free: list[Any] = []
        self._sets, self._calls = [], []
        self._exact_operands: list[Any] = []
        self._exact_result: Any = None
        torch.cuda.empty_cache()

    def route(self) -> str:
        return self._planned(self._problem, fixes_shape=False).route

    def time(self, seconds: float) -> dict[str, Any]:
        result = self._calls[0]()
        any_layout, host = _device_and_host_seconds(self._calls, seconds)
        answer: dict[str, Any] = {
            "seconds": any_layout,
            "any_layout_seconds": any_layout,
            "host_seconds": host,
        }
        if isinstance(self._problem, Problem) and not result.is_contiguous():
            calls = [lambda call=call: call().contiguous() for call in self._calls]
            answer["seconds"] = _device_and_host_seconds(calls, seconds)[0]
        return answer

    def time_into_out(self, seconds: float) -> float:
        assert isinstance(self._problem, Problem)
        outs = [operands[0].new_empty(result_shape(self._problem)) for operands in self._sets]
        calls = [partial(call, out=out) for call, out in zip(self._calls, outs, strict=True)]
        return _device_and_host_seconds(calls, seconds)[0]

    def time_compiled(self, seconds: float) -> float:
        """Times a kernel that has the extents compiled in."""
        kernel = self._compiled(self._problem)
        return _device_and_host_seconds([partial(kernel, *x) for x in self._sets], seconds)[0]

    def _compiled(self, problem: AnyProblem) -> TimedCall:
        dtype, precision = self._setting.dtype_name, self._setting.precision
        return einsmith.compile(
            problem.text, problem.sizes, dtype=dtype, target="cuda", precision=precision
        )

    def list_candidates(self, count: int) -> list[Facts]:
        """Describes the loaded problem's best candidates, which `time_candidate` then runs."""
        self._exact_operands = checking.draw_operands(
            self, self._problem, self._setting, self._stored, seed=0
        )
        plan_cache.clear()
        with tuned.watching({}) as watch:
            self._exact_result = self._result_on_exact_operands()
        self._choices = watch.choices
        self._trials = list(candidates.trials_for(watch.choices, count))
        whole = sum(choice.seconds() for _, choice in watch.choices.values())
        return [
            trial.facts() | {"other_steps_predicted_seconds": whole - trial.choice.seconds()}
            for trial in self._trials
        ]

    def _result_on_exact_operands(self) -> Any:
        problem, dtype = self._problem, self._setting.dtype_name
        operands = self._exact_operands
        if isinstance(problem, Formula):  # `+=` changes an operand.
            operands = [x.clone() for x in operands]
        result = self._call(OURS, problem, operands, dtype)()
        copy = self.converted(result, name_of(summed_in(self._setting.dtype)))
        result.fill_(checking.STALE)  # The next candidate may be given this memory.
        return copy

    def time_candidate(self, number: int, seconds: float) -> Facts:
        """Times the whole call, and compares its result with that of the model's choice."""
        problem, setting, trial = self._problem, self._setting, self._trials[number]
        # Each set of a program's operands would be planned again.
        sets = self._sets[:1] if isinstance(problem, Formula) else self._sets
        plan_cache.clear()
        try:
            with tuned.watching({trial.key: trial.recipe}, self._choices):
                result = self._result_on_exact_operands()
                calls = [self._call(OURS, problem, x, setting.dtype_name) for x in sets]
                measured = _device_and_host_seconds(calls, seconds)[0]
        finally:
            plan_cache.clear()
        tolerance = tolerance_for(problem, setting.dtype, bool(setting.precision))
        return {"seconds": measured, "correct": agree(result, self._exact_result, tolerance)}

    def check(self, encoded: list[Any], stored: list[Any], draws: int) -> bool | None:
        operands = [StoredOperand(*x) for x in stored]
        _set_up_torch(allows_tf32=False, tunes=False)
        try:
            return checking.check(self, read_problem(*encoded), self._setting, operands, draws)
        finally:
            _set_up_torch(bool(self._setting.precision), tunes=True)
            torch.cuda.empty_cache()

    def repeated(self, values: Array, shape: Sequence[int], dtype: str) -> Any:
        period = torch.from_numpy(values).to(DEVICE, getattr(torch, dtype))
        return period.repeat(ceil(prod(shape) / (len(values) or 1)))[: prod(shape)].view(shape)

    def converted(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype), copy=True)

    def our_results(self, problem: AnyProblem, operands: list[Any]) -> list[Any]:
        call = self._call(OURS, problem, operands, self._setting.dtype_name)
        if not isinstance(problem, Problem):
            return [call()]
        out = operands[0].new_full(result_shape(problem), checking.STALE)
        return [call(), call(out=out), self._compiled(problem)(*operands)]

    def own_result(self, problem: AnyProblem, operands: list[Any], dtype: str) -> Any:
        return self._call(self._peer, problem, operands, dtype)()

    def copy_bandwidth(self, threads: int) -> float:
        """Returns the bytes read plus the bytes written in a second."""
        source, target = torch.zeros((2, _COPY_BYTES // 4), device=DEVICE)
        return 2 * _COPY_BYTES / _device_and_host_seconds([partial(target.copy_, source)], 0.1)[0]
