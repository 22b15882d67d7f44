"""The floor: no program beats its arithmetic at the peak rate, or one pass over its tensors.

`einsmith bench` measures the two rates on every peer, at length. A profile takes a quick look.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from math import inf
from time import perf_counter
from typing import NamedTuple

import numpy as np

from einsmith.frontends.problem import Problem, make_problem
from einsmith.ir.dtypes import BFLOAT16, FLOAT16, DType, summed_in
from einsmith.planning.planner import make_plan
from einsmith.planning.target import DEFAULT
from einsmith.runtime.affinity import unbind_this_thread
from einsmith.runtime.cpu.executor import host_executor
from einsmith.runtime.targets import this_cpu
from einsmith.runtime.work import Place, flops_of
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.instructions import MFMAS

PRODUCT_SIDE = 1536  # A CPU's peak is measured on this.

_QUICK_SECONDS = 0.05  # Each measurement takes so long, beyond its first call.
_QUICK_FLOPS_PER_THREAD = 1e9
_QUICK_COPY_BYTES = 128 << 20


class Floor(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, size: float) -> float:
        return max(flops / self.flops_per_second, size / self.bytes_per_second)

    def bound(self, flops: float, size: float) -> str:
        is_memory = size / self.bytes_per_second >= flops / self.flops_per_second
        return "memory" if is_memory else "arithmetic"

    def facts(self) -> dict[str, float]:
        return {"gflops": self[0] / 1e9, "gigabytes_per_second": self[1] / 1e9}


def product_type(dtype: DType) -> DType:
    """Returns the type of the plain matrix product whose rate is a CPU's peak for `dtype`."""
    summed = summed_in(dtype)
    return summed if summed.char in "fdFD" else np.dtype(float)


def square_product(side: int, dtype: DType) -> tuple[Problem, float]:
    """Returns that product, and its floating-point operations."""
    return make_problem("mk,kn->mn", dict.fromkeys("mnk", side)), flops_of(side**3, dtype)


def _least_seconds(call: Callable[[], object], seconds: float) -> float:
    call()
    best, deadline = inf, perf_counter() + seconds
    while (start := perf_counter()) < deadline or best == inf:
        call()
        best = min(best, perf_counter() - start)
    return best


def copy_rate(threads: int, size: int, seconds: float) -> float:
    """Bytes read plus bytes written, per second."""
    source, target = np.ones((2, threads, size // 8 // threads))
    with ThreadPoolExecutor(threads, initializer=unbind_this_thread) as pool:
        least = _least_seconds(lambda: list(pool.map(np.copyto, target, source)), seconds)
    return float(2 * source.nbytes / least)


@cache
def _quick_copy_rate(threads: int) -> float:
    return copy_rate(threads, _QUICK_COPY_BYTES, _QUICK_SECONDS)


@cache
def _quick_peak_rate(dtype: DType, threads: int) -> float:
    """Takes the better of ours and NumPy's. Ours goes first, since BLAS's threads spin on."""
    from threadpoolctl import threadpool_limits

    side = round((threads * _QUICK_FLOPS_PER_THREAD / flops_of(1, dtype)) ** (1 / 3) / 96) * 96
    side = min(side, PRODUCT_SIDE)
    a, b, out = np.ones((3, side, side), dtype)
    problem, flops = square_product(side, dtype)
    ours = host_executor(make_plan(problem.workload(dtype), {}, this_cpu(threads), DEFAULT))
    least = _least_seconds(partial(ours.run, a, b, out), _QUICK_SECONDS)
    with threadpool_limits(threads, "blas"):
        least = min(least, _least_seconds(partial(np.matmul, a, b, out), _QUICK_SECONDS))
    return flops / least


def nominal_floor(device: Device, dtype: DType, allows_tf32: bool) -> Floor:
    """Returns a card's floor by its figures: its fastest instruction, at its usual clock."""
    rates, summed = device.rates, summed_in(dtype)
    real = np.finfo(summed).dtype if summed.kind in "fc" else None
    options: list[float] = [rates.mma64, rates.fma64] if real is not None else [rates.fma32 / 2]
    options += [x.rate(device) for x in MFMAS if x.element in {dtype, real}]
    if real is not None and real == np.float32:
        options += [rates.fma32, max(rates.tf32, rates.wgmma / 2) * allows_tf32]
    if dtype in (FLOAT16, BFLOAT16):
        options += [rates.mma16, rates.wgmma]
    if dtype.kind in "iu" and dtype.itemsize == 1:
        options += [2 * rates.mma16, 2 * rates.wgmma]
    cycles_per_second = device.multiprocessors * device.gigahertz * 1e9
    return Floor(2 * max(options) * cycles_per_second, device.gigabytes_per_second * 1e9)


def floor_at(place: Place, dtype: DType) -> Floor:
    """A CPU's rates are measured once in a process."""
    if place.gpu is None:
        peak = _quick_peak_rate(product_type(dtype), place.threads)
        return Floor(peak, _quick_copy_rate(place.threads))
    from einsmith.runtime.gpu.driver import card

    return nominal_floor(card(place.gpu).device, dtype, place.allows_tf32)
