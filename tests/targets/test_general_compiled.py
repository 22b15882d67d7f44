"""General programs through NVIDIA's and AMD's compilers. None of this needs a GPU."""

import io
import re

import pytest
from amd_code import compile_code_object
from exports import Export, run
from plans import plan_for

from einsmith.frontends.formula import make_formula
from einsmith.planning.target import Policy
from einsmith.runtime.targets import gpu_named
from einsmith.targets.gpu.build import sources_of
from einsmith.toolchain import nvrtc

TEXT = """
    t[e] = logsumexp(where(j <= e, abs(x[(e+j) % n]) ** 1.5 + sin(abs(exp(x[(e-j) % n]))), -inf))
    y[2*index[e]+c-1, c-1] += sqrt(t[e]) * log(t[e]) * cos(t[e]) * silu(t[e]) * conj(x[c % n]) ** -2
"""
PROBLEM = make_formula(TEXT, {"e": 5000, "j": 300, "n": 77, "c": 2}, {"y": (900, 2)})
DTYPES = [
    "float32",
    *(pytest.param(x, marks=pytest.mark.slow) for x in ("float64", "bfloat16", "complex128")),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvrtc_compiles_them_without_warnings(dtype):
    pytest.importorskip("cuda.core")
    plan = plan_for(PROBLEM, dtype, "cuda:sm_80", Policy(fixes_shape=dtype == "float64"))
    sources = [source for source in sources_of(plan) if "struct Nest" in source]
    assert len(sources) == 2
    for source in sources:
        nvrtc.compile_cubin(source, "sm_80", log := io.StringIO())
        assert "warning" not in log.getvalue()


@pytest.mark.parametrize("dtype", DTYPES)
def test_clang_compiles_them_for_amd(dtype, tmp_path):
    pytest.importorskip("ziglang")
    Export(tmp_path, PROBLEM, dtype, dtype == "float64", gpu_named("hip:gfx942"))
    code = compile_code_object((tmp_path / "f.hip").read_text(), "gfx942")
    assert code.binary.startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "dynamic"), [("float32", False), ("complex128", True)])
def test_nvcc_builds_their_exports_cleanly(dtype, dynamic, tmp_path):
    Export(tmp_path, PROBLEM, dtype, dynamic, gpu_named("cuda:sm_80"))
    command = re.search(r"nvcc .*", (tmp_path / "f.cu").read_text())[0].split()
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
    assert not run(tmp_path, *command, *strict)
    assert not run(tmp_path, "nvcc", *strict, "f_test.c", "f.o", "-o", "test")


@pytest.mark.slow
def test_rocm_builds_their_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    Export(tmp_path, PROBLEM, "float32", True, gpu_named("hip:gfx90a"))
    flags = ["-std=c++17", "-O3", "--offload-arch=gfx90a", "-Wall", "-Werror", "-x", "hip"]
    run(tmp_path, "hipcc", *flags, "f_launch.hip", "f_test.c", "-o", "f_test")
    assert (tmp_path / "f_test").exists()
