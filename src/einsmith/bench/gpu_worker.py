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
from einsmith.bench.calls import TimedCall
from einsmith.bench.checking import STALE, CheckingWorker
from einsmith.bench.peers import OURS, Setting
from einsmith.bench.problems import (
    elements_of,
    gpu_plan,
    result_shape,
    stored_operands,
)
from einsmith.frontends.presets import AnyProblem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array, as_dtype
from einsmith.runtime.gpu.driver import card
from einsmith.targets.gpu.build import build_kernels

DEVICE = "cuda"

_ROTATED_BYTES = 1 << 30  # Calls rotate among this much data, so that none finds its own in L2.
_MOST_SETS = 16
_COPY_BYTES = 1 << 30
_CYCLES_PER_SECOND = 3e9  # This is more than any GPU's clock.


def device_and_host_seconds(calls: Sequence[TimedCall], seconds: float) -> tuple[float, float]:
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


class GpuWorker(CheckingWorker):
    """Answers the harness's requests on a GPU."""

    def __init__(self, peer: str, setting: Setting) -> None:
        super().__init__(peer, setting)
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU")
        _set_up_torch(bool(setting.precision), tunes=True)
        # 16-bit products must be summed in float32, as ours are.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self._to_free: list[Any] = []

    def describe(self) -> str:
        if self._peer == "cutensor":
            from nvmath.bindings import cutensor

            through = importlib.metadata.version("nvmath-python")
            return f"cuTENSOR {cutensor.get_version()}, through nvmath-python {through}"
        return f"{self._peer} {(einsmith if self._peer == OURS else torch).__version__}"

    def machine(self) -> str:
        return str(torch.cuda.get_device_name())

    def build(self, problems: list[AnyProblem]) -> None:
        """Compiles the kernels of all the cases side by side."""

        def build_one(problem: AnyProblem, fixes_shape: bool) -> None:
            device = card(0).device
            build_kernels(gpu_plan(problem, self._setting, device, fixes_shape), device)

        with ThreadPoolExecutor() as pool:
            for fixes_shape in (False, True):
                list(pool.map(partial(build_one, fixes_shape=fixes_shape), problems))

    def load(self, problem: AnyProblem, dtype: str) -> None:
        stored, element = stored_operands(problem, as_dtype(dtype)), getattr(torch, dtype)
        size = 1 + elements_of(problem, as_dtype(dtype)) * element.itemsize
        torch.manual_seed(0)
        self._problem = problem
        self._sets = [
            [x.view_of(torch.randn(x.shape, dtype=element, device=DEVICE)) for x in stored]
            for _ in range(min(_MOST_SETS, ceil(_ROTATED_BYTES / size)))
        ]
        self._calls = [self._call(self._peer, problem, x, dtype) for x in self._sets]

    def _call(self, peer: str, problem: AnyProblem, operands: list[Any], dtype: str) -> TimedCall:
        if peer == "cutensor" and isinstance(problem, Problem):
            return self._cutensor_call(problem, operands)
        return super()._call(peer, problem, operands, dtype)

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
        for contraction in self._to_free:
            contraction.free()
        self._to_free, self._sets, self._calls = [], [], []
        torch.cuda.empty_cache()

    def route(self) -> str:
        return gpu_plan(self._problem, self._setting, card(0).device, fixes_shape=False).route

    def time(self, seconds: float) -> dict[str, Any]:
        result = self._calls[0]()
        any_layout, host = device_and_host_seconds(self._calls, seconds)
        answer = {"seconds": any_layout, "any_layout_seconds": any_layout, "host_seconds": host}
        if isinstance(self._problem, Problem) and not result.is_contiguous():
            calls = [lambda call=call: call().contiguous() for call in self._calls]
            answer["seconds"] = device_and_host_seconds(calls, seconds)[0]
        return answer

    def time_into_out(self, seconds: float) -> float:
        assert isinstance(self._problem, Problem)
        outs = [operands[0].new_empty(result_shape(self._problem)) for operands in self._sets]
        calls = [partial(call, out=out) for call, out in zip(self._calls, outs, strict=True)]
        return device_and_host_seconds(calls, seconds)[0]

    def time_compiled(self, seconds: float) -> float:
        """Times a kernel that has the extents compiled in."""
        kernel = self._compiled(self._problem)
        return device_and_host_seconds([partial(kernel, *x) for x in self._sets], seconds)[0]

    def _compiled(self, problem: AnyProblem) -> TimedCall:
        dtype, precision = self._setting.dtype_name, self._setting.precision
        return einsmith.compile(
            problem.text, problem.sizes, dtype=dtype, target="cuda", precision=precision
        )

    def check(self, problem: AnyProblem, draws: int) -> bool | None:
        _set_up_torch(allows_tf32=False, tunes=False)
        try:
            return super().check(problem, draws)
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
        out = operands[0].new_full(result_shape(problem), STALE)
        return [call(), call(out=out), self._compiled(problem)(*operands)]

    def copy_bandwidth(self, threads: int) -> float:
        """Returns the bytes read plus the bytes written in a second."""
        source, target = torch.zeros((2, _COPY_BYTES // 4), device=DEVICE)
        return 2 * _COPY_BYTES / device_and_host_seconds([partial(target.copy_, source)], 0.1)[0]
