"""Times exported C beside the same problems in Python, on the same arrays and in turns.

python benchmarks/export_speed.py --compiler gcc --dynamic
python benchmarks/export_speed.py --cases products --seed 3
"""

import ctypes
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from math import prod
from pathlib import Path
from statistics import geometric_mean, median

import typer

from einsmith.api.kernel import kernel_dtype
from einsmith.bench.suites import suite
from einsmith.export.folder import Destination
from einsmith.export.interface import make_interface
from einsmith.export.package import write_export
from einsmith.frontends.presets import AnyProblem, read_problem
from einsmith.frontends.problem import parse_sizes
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime.threads import get_num_threads
from einsmith.tuning.harness import PlanCall, TimingHarness

TRIPLES = (Path(__file__).parents[1] / "examples" / "triples.txt").read_text()
DEPTHWISE = "n=8 c=96 m=96 groups=96 h=56 w=56 r=3 s=3 pad=1"
CASES = [
    *((*case, "float64") for case in suite("shuffled", 0)[::6] + suite("random", 0)[::10]),
    ("triples", read_problem(TRIPLES, dict.fromkeys("abcdijkl", 16)), "float64"),
    *((*case, "float32") for case in suite("resnet18", 0)[:8:2]),
    ("depthwise", read_problem("conv", parse_sizes(DEPTHWISE)), "float32"),
]
PRODUCTS = (*["ik,kj->ij"] * 3, "ik,jk->ij", "ki,kj->ij", "ik,kj->ji", "bik,bkj->bij")
# Each has a window, a stride and a padding.
UPSAMPLINGS = ((4, 2, 1), (4, 2, 1), (3, 2, 1), (2, 2, 0), (3, 2, 0), (3, 1, 1), (5, 2, 2))
DRAWN = 12

TypedCase = tuple[str, AnyProblem, str]


class Cases(StrEnum):
    USUAL = "usual"
    PRODUCTS = "products"
    TRANSPOSED = "transposed"


def drawn_products(draw: random.Random) -> Iterator[TypedCase]:
    for _ in range(DRAWN):
        text, sizes = draw.choice(PRODUCTS), {"i": 0}
        while not 1e7 < prod(sizes.values()) < 6e8:
            sizes = {x: round(2 ** draw.uniform(5, 11)) for x in "ijk"}
            sizes |= {"b": draw.randint(2, 40)} if "b" in text else {}
        yield f"{text} {sizes}", read_problem(text, sizes), draw.choice(("float32", "float64"))


def drawn_transposed(draw: random.Random) -> Iterator[TypedCase]:
    """Yields layers as decoders have them: the smaller the image, the more channels."""
    for _ in range(DRAWN):
        (window, stride, pad), c = draw.choice(UPSAMPLINGS), draw.choice((32, 64, 128, 256))
        n, m, side = draw.choice((1, 2, 4)), draw.choice((c, c // 2, 3)), draw.randint(1200, 2600)
        sizes = f"n={n} c={c} m={m} h={side // c} w={side // c} r={window} s={window}"
        sizes += f" stride={stride} pad={pad}"
        yield sizes, read_problem("transposed-conv", parse_sizes(sizes)), "float32"


def measure(
    problem: AnyProblem, dtype_name: str, compiler: str, dynamic: bool
) -> tuple[float, int]:
    """Returns the export's time over Python's, and its count of lines."""
    dtype, policy = kernel_dtype(dtype_name), ALWAYS_KERNELS._replace(fixes_shape=not dynamic)
    with tempfile.TemporaryDirectory() as folder:
        destination = Destination(Path(folder), "f")
        write_export(problem, dtype, None, policy, get_num_threads(), destination)
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([compiler, *flags, "f.c", "-o", "f.so", "-lm"], cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/f.so").f
        lines = Path(folder, "f.c").read_text().count("\n")

    workload, harness = problem.workload(dtype), TimingHarness(problem, dtype, policy, {})
    extents = {f"extent_{index}": size for index, size in workload.sizes.items()}
    for name in workload.inputs:
        extents |= {f"{name}_extent_{at}": x for at, x in enumerate(workload.shape_of(name))}
    interface = make_interface(problem, dtype, None, "f", dynamic)
    arguments = [ctypes.c_void_p(harness.arrays[x.tensor].ctypes.data) for x in interface.arrays]
    arguments += [ctypes.c_int64(extents[name]) for name in interface.extents]
    ours, exported = harness.build(), partial(function, *arguments)
    if not (harness.agrees(ours) and harness.agrees(exported)):
        raise AssertionError("the export gives another result")
    repeats = max(1, int(0.01 / harness.seconds(ours, 2)))

    def seconds(call: PlanCall) -> float:
        time.sleep(0.012)  # until the other side's threads stop spinning
        return min(harness.seconds(call, repeats) for _ in range(2))

    return median(seconds(exported) / seconds(ours) for _ in range(9)), lines


def main(
    compiler: str = "gcc", dynamic: bool = False, cases: Cases = Cases.USUAL, seed: int = 0
) -> None:
    drawn = drawn_products if cases is Cases.PRODUCTS else drawn_transposed
    ratios = []
    for name, problem, dtype in CASES if cases is Cases.USUAL else drawn(random.Random(seed)):
        ratio, lines = measure(problem, dtype, compiler, dynamic)
        ratios.append(ratio)
        print(f"{ratio:5.2f}x {lines:5} lines  {name}", flush=True)
    print(f"Over Python's time: {geometric_mean(ratios):.2f}x, at worst {max(ratios):.2f}x")


if __name__ == "__main__":
    typer.run(main)
