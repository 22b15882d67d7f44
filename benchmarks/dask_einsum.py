"""Times contractions of Dask arrays beside `dask.array.einsum`, and their peaks of memory.

python benchmarks/dask_einsum.py
python benchmarks/dask_einsum.py --cluster --each 3

The problems are drawn from `einsmith bench`'s suites and from networks of 3 to 5 operands, and
their chunks are drawn too. Time includes building the graph. It needs Linux and glibc.
"""

import ctypes
import gc
import random
import re
import signal
import string
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from math import inf, prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import opt_einsum
import typer
from threadpoolctl import threadpool_limits

import einsmith as es
from einsmith.bench.problems import demands_of
from einsmith.bench.suites import suite
from einsmith.frontends.cases import Case
from einsmith.frontends.problem import Problem, make_problem

SUITES = ("shuffled", "irregular", "gemms", "random")
ELEMENTS = (2e6, 6e7)  # of the operands and the result: enough to need chunks, and quick to time
MOST_FLOPS = 2e10
CHUNK_BYTES = (2 << 20, 8 << 20, 32 << 20)
MOST_CUT_AXES = 8
MOST_PRODUCTS = 4096  # of chunks that agree, past which only the scheduler would be timed
MOST_SPEEDUP = 8  # Dask is stopped there, since on some problems it takes minutes
NOISE_BYTES = 1 << 20  # a smaller peak is the allocator's doing
MOST_FOR_PLAIN_LOOPS = 1e8  # multiplications, past which `optimize=False` is hopeless


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    was_stopped: bool


def fits(problem: Problem) -> bool:
    has_size = ELEMENTS[0] <= problem.elements <= ELEMENTS[1]
    return has_size and demands_of(problem, np.dtype(float))["flops"] <= MOST_FLOPS


def networks(draw: random.Random) -> Iterator[Case]:
    """Each index joins two tensors, of which the result may be one."""
    while True:
        tensors = [""] * draw.randint(4, 6)
        labels = string.ascii_lowercase[: len(tensors) + draw.randint(0, 2)]
        for label in labels:
            for at in draw.sample(range(len(tensors)), 2):
                tensors[at] += label
        sizes = {label: round(8 * 250 ** draw.random()) for label in labels}
        if all(tensors[1:]):
            yield Case("network", make_problem(f"{','.join(tensors[1:])}->{tensors[0]}", sizes))


def cases(each: int, draw: random.Random) -> Iterator[Case]:
    for name in SUITES:
        fitting = [case for case in suite(name, draw.randrange(1000)) if fits(case.problem)]
        yield from draw.sample(fitting, min(each, len(fitting)))
    fitting_networks = (case for case in networks(draw) if fits(case.problem))
    yield from (next(fitting_networks) for _ in range(each))


def automatic_chunks(shape: tuple[int, ...], limit: int, dtype: str) -> Any:
    """Asked to cut twenty short axes, Dask would make a chunk of each element."""
    asked = tuple("auto" if axis < MOST_CUT_AXES else -1 for axis in range(len(shape)))
    return da.core.normalize_chunks(asked, shape, limit, np.dtype(dtype))


def make_operands(problem: Problem, dtype: str, draw: random.Random) -> list[da.Array]:
    """Half the problems have Dask's automatic chunks, which seldom agree between operands."""
    limit = min(draw.choice(CHUNK_BYTES), problem.elements * np.dtype(dtype).itemsize // 8)
    chunks = [automatic_chunks(shape, limit, dtype) for shape in problem.shapes]
    if draw.random() < 0.5:
        inputs, finest = problem.subscripts.inputs, dict(problem.sizes)
        for labels, own in zip(inputs, chunks, strict=True):
            finest |= {x: min(finest[x], max(axis)) for x, axis in zip(labels, own, strict=True)}
        if prod(-(-problem.sizes[x] // size) for x, size in finest.items()) <= MOST_PRODUCTS:
            chunks = [tuple(finest[x] for x in labels) for labels in inputs]
    rng = da.random.default_rng(0)
    return [
        rng.random(shape, chunks=own).astype(dtype)
        for shape, own in zip(problem.shapes, chunks, strict=True)
    ]


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def reset_peak() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


class Threads:
    def __init__(self, stack: ExitStack) -> None:
        self._count = es.get_num_threads()
        self._pool = stack.enter_context(ThreadPoolExecutor(self._count))

    def persist(self, array: da.Array) -> da.Array:
        return array.persist(scheduler="threads", pool=self._pool)

    def wait_until_idle(self) -> None:
        all_free = threading.Barrier(self._count)
        list(self._pool.map(lambda _: all_free.wait(), range(self._count)))

    def total(self, function: Callable[[], int]) -> int:
        return function()


class Cluster:
    """A worker process of one thread for each core."""

    def __init__(self, stack: ExitStack) -> None:
        import distributed

        self._wait = distributed.wait
        self._client = stack.enter_context(
            distributed.Client(
                n_workers=es.get_num_threads(),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
            )
        )

    def persist(self, array: da.Array) -> da.Array:
        array = self._client.persist(array)
        self._wait(array)
        return array

    def wait_until_idle(self) -> None:
        time.sleep(0.2)  # workers drop the last result in the background
        while self.total(lambda dask_worker: dask_worker.state.executing_count):
            time.sleep(0.1)

    def total(self, function: Callable[..., int]) -> int:
        return sum(self._client.run(function).values())


def give_up(*_: Any) -> None:
    raise TimeoutError


def measure(call: Callable[[], da.Array], on: Any, runs: int, limit: float = 0) -> Measurement:
    """The best time and the least peak. A run is stopped at `limit`, and counts as it stands."""
    signal.signal(signal.SIGALRM, give_up)
    times, peaks = [], []
    while len(times) < runs and not (times and 0 < limit <= times[0]):
        on.wait_until_idle()  # a run that was stopped leaves tasks running
        before = on.total(reset_peak)
        start = time.perf_counter()
        with suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, limit)
            on.persist(call())
            signal.setitimer(signal.ITIMER_REAL, 0)
        times.append(time.perf_counter() - start)
        peaks.append(on.total(partial(resident_bytes, "VmHWM")) - before)
    return Measurement(min(min(times), limit or inf), min(peaks), 0 < limit <= min(times))


def check(problem: Problem, operands: list[da.Array], result: da.Array) -> None:
    """Compares a few values along each of the result's indices with NumPy's."""
    steps = {x: problem.sizes[x] // 3 + 1 for x in problem.subscripts.output}
    tensors = zip((*problem.subscripts.inputs, steps), (*operands, result), strict=True)
    *given, ours = dask.compute(
        *(array[tuple(slice(None, None, steps.get(x)) for x in own)] for own, array in tensors)
    )
    expected = opt_einsum.contract(problem.text, *given)
    np.testing.assert_allclose(ours, expected, rtol=np.finfo(ours.dtype).eps ** 0.5)


def compare(
    problem: Problem, operands: list[da.Array], on: Any, runs: int
) -> tuple[Measurement, Measurement]:
    """Ours, and Dask's with the faster setting of `optimize`."""
    call = partial(es.einsum, problem.text, *operands)
    check(problem, operands, on.persist(call()))  # which also builds the kernels
    ours = measure(call, on, runs)
    call = partial(da.einsum, problem.text, *operands)
    theirs = measure(partial(call, optimize=True), on, runs, MOST_SPEEDUP * ours.seconds)
    if prod(problem.sizes.values()) < MOST_FOR_PLAIN_LOOPS:
        plain = measure(partial(call, optimize=False), on, runs, MOST_SPEEDUP * ours.seconds)
        theirs = min(theirs, plain)
    return ours, theirs


def main(
    each: int = 6,
    seed: int = 0,
    dtype: str = "float64",
    runs: int = 2,
    cluster: bool = False,
    lazy_operands: bool = False,
) -> None:
    """Draws `each` problems from each of five sets. Lazy operands are generated within the time."""
    warnings.simplefilter("ignore", da.PerformanceWarning)
    draw = random.Random(seed)
    speedups, savings = [], []
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # as Dask's manual advises
        on = Cluster(stack) if cluster else Threads(stack)
        print(f"Dask {dask.__version__}, {dtype}; ours first, then Dask's")
        for name, problem in cases(each, draw):
            operands = make_operands(problem, dtype, draw)
            operands = operands if lazy_operands else list(map(on.persist, operands))
            ours, theirs = compare(problem, operands, on, runs)
            speedups.append(theirs.seconds / ours.seconds)
            if not theirs.was_stopped:  # short of its peak
                savings.append(
                    max(theirs.peak_bytes, NOISE_BYTES) / max(ours.peak_bytes, NOISE_BYTES)
                )
            print(
                f"{speedups[-1]:6.2f}x {ours.seconds * 1e3:6.0f} {theirs.seconds * 1e3:6.0f} ms "
                f"{ours.peak_bytes >> 20:5} {theirs.peak_bytes >> 20:5} MiB  {name} "
                f"{problem.text:.40}, in {[x.npartitions for x in operands]} chunks",
                flush=True,
            )
    for what, ratios in (("faster", speedups), ("less memory", savings)):
        print(
            f"{geometric_mean(ratios):.2f}x {what} over {len(ratios)} problems; "
            f"the worst is {min(ratios):.2f}x, and {sum(x < 1 for x in ratios)} are below 1"
        )


if __name__ == "__main__":
    typer.run(main)
