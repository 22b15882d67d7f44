"""Measures what einsmith costs beyond its kernels. Each figure comes from a new process."""

import json
import subprocess
import sys
import tempfile
import timeit
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.peers import environment_for
from einsmith.bench.suites import suite
from einsmith.bench.worker import make_operands
from einsmith.frontends.equation import bind
from einsmith.frontends.problem import Problem, make_problem
from einsmith.frontends.subscripts import parse
from einsmith.planning.planner import make_plan
from einsmith.planning.target import DEFAULT
from einsmith.runtime.cpu.executor import host_executor
from einsmith.runtime.targets import this_cpu

_TIME_IMPORT = (
    "import numpy, time; start = time.perf_counter(); from einsmith import einsum; "
    "print(time.perf_counter() - start)"
)
_MEMORY_CASES = [
    ("fbea,ecfd->dcba", dict.fromkeys("abcdef", 48)),
    ("adb,cd->cba", {"a": 312, "b": 312, "c": 24, "d": 312}),
    ("abx,bc->ac", {"a": 4000, "b": 2000, "c": 8, "x": 2}),
]


def measure_overheads(threads: int) -> dict[str, float]:
    def run(*arguments: str, **variables: str) -> Any:
        environment = environment_for(threads) | variables
        command = [sys.executable, "-P", *arguments]
        return json.loads(subprocess.check_output(command, env=environment, text=True))

    with tempfile.TemporaryDirectory() as empty:
        # An installed package has its bytecode cached.
        bytecode = {"PYTHONPYCACHEPREFIX": empty, "PYTHONDONTWRITEBYTECODE": ""}
        figures = {"import_seconds": min(run("-c", _TIME_IMPORT, **bytecode) for _ in range(5))}
        figures |= run("-m", __name__, "first_call", EINSMITH_CACHE_DIR=empty)
    for name in ("tiny_call", "planning", "extra_memory"):
        figures |= run("-m", __name__, name)
    return figures


def first_call() -> dict[str, float]:
    a = np.ones((40, 40, 40))
    start = perf_counter()
    einsmith.einsum("abc,cbd->ad", a, a)
    return {"first_call_seconds": perf_counter() - start}


def tiny_call() -> dict[str, float]:
    names = {"einsmith": einsmith, "np": np, "a": np.ones((3, 3))}
    timers = [
        timeit.Timer(f"{x}.einsum('ij,jk->ik', a, a)", globals=names) for x in ("einsmith", "np")
    ]
    rounds = [[timer.timeit(2000) / 2000 for timer in timers] for _ in range(40)]
    ours, numpy = map(min, zip(*rounds, strict=True))
    return {"tiny_call_seconds": ours, "numpy_tiny_call_seconds": numpy}


def planning() -> dict[str, float]:
    """Times the way from subscripts to a kernel that is ready to launch, with no plan cached."""
    dtype = np.dtype(float)

    def time_once(text: str, shapes: tuple[tuple[int, ...], ...]) -> float:
        parse.cache_clear()
        start = perf_counter()
        equation = bind(parse(text), shapes)
        workload = equation.workload([dtype] * 2, [False] * 2, dtype)
        host_executor(make_plan(workload, {}, this_cpu(), DEFAULT))
        return perf_counter() - start

    problems = [case.problem for name in ("tccg", "irregular") for case in suite(name, 0)]
    rounds = [
        [time_once(str(x.subscripts), x.shapes) for x in problems if isinstance(x, Problem)]
        for _ in range(5)
    ]
    times = list(map(min, zip(*rounds, strict=True)))
    return {"planning_median_seconds": median(times), "planning_worst_seconds": max(times)}


def extra_memory() -> dict[str, float]:
    """Measures how far calls raise the peak of resident memory, beyond operands and results."""
    import resource

    def peak_bytes() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    calls = []
    for text, sizes in _MEMORY_CASES:
        problem = make_problem(text, sizes)
        out = np.ones(problem.shape_of(problem.subscripts.output))
        calls.append((text, make_operands(problem, "float64"), out))
    before = peak_bytes()
    for text, operands, out in calls:
        einsmith.einsum(text, *operands, out=out)
    return {"extra_bytes_per_thread": (peak_bytes() - before) / einsmith.get_num_threads()}


if __name__ == "__main__":
    measures = {x.__name__: x for x in (first_call, tiny_call, planning, extra_memory)}
    print(json.dumps(measures[sys.argv[1]]()))
