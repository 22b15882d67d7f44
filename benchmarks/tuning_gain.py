"""Judges the cost model: what does tuning gain on each problem of a suite?

python benchmarks/tuning_gain.py shuffled --seconds 2
"""

import os
import tempfile
from statistics import geometric_mean

import typer

from einsmith.api.kernel import kernel_dtype
from einsmith.bench.suites import suite
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.tuning.tune import tune


def main(
    name: str, dtype: str = "float64", target: str = "cpu", seconds: float = 2, seed: int = 0
) -> None:
    gains = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EINSMITH_CACHE_DIR"] = folder  # the user's own tuning stays as it is
        for case, problem in suite(name, seed):
            report = tune(problem, kernel_dtype(dtype), target, ALWAYS_KERNELS, seconds).data
            gains.append(report["speedup"])
            print(f"{gains[-1]:5.2f}x {case}:", "; ".join(x["winner"] for x in report["steps"]))
    print(f"Geometric mean {geometric_mean(gains):.2f}x, largest {max(gains):.2f}x")
    print(f"{sum(gain > 1.3 for gain in gains)} of {len(gains)} gain more than 30%")


if __name__ == "__main__":
    typer.run(main)
