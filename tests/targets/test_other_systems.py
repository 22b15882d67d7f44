"""Every CPU kernel builds for macOS on Apple silicon, and Windows is told what to do."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import run_python

from einsmith.frontends.presets import read_problem
from einsmith.ir.dtypes import as_dtype
from einsmith.mapper import accelerator
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.targets.cpu.machine import NEON, Machine
from einsmith.targets.cpu.microkernels import MICROKERNELS
from einsmith.targets.cpu.source import KernelKey, kernel_source, read_with_includes
from einsmith.targets.cpu.target import CpuTarget
from einsmith.targets.includes import Includer
from einsmith.toolchain.compilers import OPTIMISATION, zig_tool

FAMILIES = ["gemm", "stream", "direct", "small", "sparse", "symmetric", "winograd", "layers"]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def build_for_apple(tmp_path):
    """Links a dynamic library, so that a function that macOS lacks is an error."""
    if not (zig := zig_tool("cc", "-target", "aarch64-macos", "-mcpu=apple_m2")):
        pytest.skip("ziglang is not installed")

    def build(source):
        (tmp_path / "k.c").write_text(source)
        flags = [*OPTIMISATION, "-shared", "-Werror", "-g0"]
        subprocess.run([*zig.command, *flags, "k.c", "-o", "k.dylib"], cwd=tmp_path, check=True)
        assert (tmp_path / "k.dylib").stat().st_size

    return build


@pytest.mark.slow
def test_the_interpreter_and_the_mappers_search(build_for_apple):
    build_for_apple(read_with_includes("kernels/interpreter.c"))
    build_for_apple(Includer(Path(accelerator.__file__).with_name("c")).read("search.c"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, dtype, build_for_apple):
    build_for_apple(kernel_source(KernelKey(family, (np.dtype(dtype),) * 3, NEON)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "microkernel", [x for x in MICROKERNELS if x.isa == "neon"], ids=lambda x: x.name
)
def test_each_microkernel(microkernel, build_for_apple):
    names = microkernel.operands or microkernel.sums
    result = microkernel.sums[0]
    a, b = next((a, b) for a in names for b in names if microkernel.takes(a, b, result))
    dtypes = tuple(map(as_dtype, (a, b, result)))
    build_for_apple(kernel_source(KernelKey("gemm", dtypes, NEON, microkernel=microkernel)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "text", "sizes"),
    [
        ("fused", (EXAMPLES / "triples.txt").read_text(), dict.fromkeys("abcdijkl", 16)),
        ("nest", "y[i] = max(exp(x[i,j]) / sqrt(abs(x[i,j])))", {"i": 99, "j": 99}),
    ],
    ids=["fused", "nest"],
)
def test_programs(family, text, sizes, build_for_apple):
    workload = read_problem(text, sizes).workload(np.dtype("float64"))
    target = CpuTarget(Machine("Apple M2", NEON), 8)
    plan = make_plan(workload, {}, target, ALWAYS_KERNELS._replace(fixes_shape=True))
    keys = {launch.schedule.key for launch in plan.launches if launch.route == family}
    assert keys
    for key in keys:
        build_for_apple(kernel_source(key))


def test_windows_is_told_to_use_wsl():
    run_python("""
        import sys
        import pytest

        sys.platform = "win32"
        with pytest.raises(ImportError, match="WSL"):
            import einsmith
    """)
