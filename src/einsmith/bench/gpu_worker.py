"""One peer's side of a benchmark on a GPU. Every peer takes PyTorch's tensors."""

import importlib.metadata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil, inf
from time import perf_counter
from typing import Any

import torch

import einsmith
from einsmith.backends import PlannedForGpu, gpu_named
from einsmith.bench import layers
from einsmith.bench.problems import Stored, elements_of
from einsmith.bench.setting import OURS, Setting
from einsmith.frontends.presets import AnyProblem, read_problem
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import as_dtype
from einsmith.runtime.plans import Policy

Call = Callable[..., Any]

DEVICE = "cuda"

_SAMPLES = 2048
_ROTATED_BYTES = 1 << 30  # of operands and results, so that no call finds its own in L2
_MOST_SETS = 16
_COPY_BYTES = 1 << 30
_CYCLES_PER_SECOND = 3e9  # more than any GPU's clock


def _device_and_host_seconds(calls: Sequence[Call], seconds: float) -> tuple[float, float]:
    """The least of each for one call. The GPU is kept busy until the calls are all queued."""
    best, host = inf, 0.0
    deadline = perf_counter() + seconds
    for turn in range(1 << 30):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(min(2 * host, 0.02) * _CYCLES_PER_SECOND))
        begin.record()
        start = perf_counter()
        results = [call() for call in calls]  # kept, so that each call writes its own memory
        host = min(host or inf, perf_counter() - start)
        end.record()
        end.synchronize()
        del results
        if turn:
            best = min(best, begin.elapsed_time(end) / 1e3)
            if perf_counter() >= deadline:
                break
    return best / len(calls), host / len(calls)


class GpuWorker:
    """Each public method is a request."""

    def __init__(self, peer: str, setting: Setting) -> None:
        self._peer, self._setting = peer, setting
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU")
        torch.backends.cuda.matmul.allow_tf32 = bool(setting.precision)
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = (
            bool(setting.precision),
            True,
        )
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
            self._planned(read_problem(*problem), fixes_shape).build()

        with ThreadPoolExecutor() as pool:
            for fixes_shape in (False, True):
                list(pool.map(partial(build_one, fixes_shape=fixes_shape), problems))

    def _planned(self, problem: AnyProblem, fixes_shape: bool) -> PlannedForGpu:
        device = gpu_named("cuda")
        assert device
        policy = Policy(allows_tf32=bool(self._setting.precision), fixes_shape=fixes_shape)
        return PlannedForGpu(problem, self._setting.dtype, policy, device)

    def load(self, encoded: list[Any], dtype: str, stored: list[Any]) -> None:
        self._problem = problem = read_problem(*encoded)
        self._text, element = problem.text, getattr(torch, dtype)
        if isinstance(problem, Problem):
            self._shape = problem.shape_of(problem.subscripts.output)
        size = 1 + elements_of(problem, as_dtype(dtype)) * element.itemsize
        torch.manual_seed(0)

        def operand(own: Stored) -> Any:
            return own.view_of(torch.randn(own.shape, dtype=element, device=DEVICE))

        operands, sets = [Stored(*x) for x in stored], min(_MOST_SETS, ceil(_ROTATED_BYTES / size))
        self._sets = [list(map(operand, operands)) for _ in range(sets)]
        self._calls = [self._call_on(operands) for operands in self._sets]

    def _call_on(self, operands: list[Any]) -> Call:
        if not isinstance(self._problem, Problem):
            dtype, precision = self._setting.dtype_name, self._setting.precision
            if self._peer == "torch":
                return layers.torch_call(self._problem, operands, dtype)
            return layers.our_call(self._problem, operands, dtype, False, "cuda", precision)
        if self._peer == "torch":
            return partial(torch.einsum, self._text, *operands)
        if self._peer == "cutensor":
            return self._cutensor_call(operands)
        order = "C" if len(operands) == 1 else None
        return partial(
            einsmith.einsum, self._text, *operands, order=order, precision=self._setting.precision
        )

    def _cutensor_call(self, operands: list[Any]) -> Call:
        from nvmath.bindings.cutensor import ComputeDesc
        from nvmath.tensor import BinaryContraction

        options: dict[str, Any] = {"memory_limit": 4 << 30}
        if self._setting.precision:
            options["compute_type"] = ComputeDesc.COMPUTE_TF32()
        out = operands[0].new_empty(self._shape)
        contraction = BinaryContraction(self._text, *operands, out=out, options=options)
        contraction.plan()
        self._to_free.append(contraction)
        return partial(contraction.execute)

    def unload(self) -> None:
        for contraction in getattr(self, "_to_free", ()):
            contraction.free()
        self._to_free: list[Any] = []
        self._sets, self._calls = [], []
        torch.cuda.empty_cache()

    def route(self) -> str:
        return self._planned(self._problem, fixes_shape=False).plan.route

    def time(self, seconds: float, sample: bool) -> dict[str, Any]:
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
        if sample:
            flat, generator = result.reshape(-1), torch.Generator().manual_seed(0)
            picks = torch.randint(
                max(len(flat), 1), (_SAMPLES * bool(len(flat)),), generator=generator
            )
            picked = flat[picks.to(DEVICE)].cpu().to(torch.complex128)
            answer["sample"] = torch.view_as_real(picked).reshape(-1).tolist()
        return answer

    def time_into_out(self, seconds: float) -> float:
        outs = [operands[0].new_empty(self._shape) for operands in self._sets]
        calls = [partial(call, out=out) for call, out in zip(self._calls, outs, strict=True)]
        return _device_and_host_seconds(calls, seconds)[0]

    def time_compiled(self, seconds: float) -> float:
        """With the extents compiled in."""
        dtype, precision = self._setting.dtype_name, self._setting.precision
        kernel = einsmith.compile(
            self._text, self._problem.sizes, dtype=dtype, target="cuda", precision=precision
        )
        return _device_and_host_seconds([partial(kernel, *x) for x in self._sets], seconds)[0]

    def copy_bandwidth(self, threads: int) -> float:
        """Bytes read plus bytes written, per second."""
        source, target = torch.zeros((2, _COPY_BYTES // 4), device=DEVICE)
        return 2 * _COPY_BYTES / _device_and_host_seconds([partial(target.copy_, source)], 0.1)[0]
