"""Exported CUDA, built without einsmith and called through its C interface."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from arrays import upload, values

import einsmith as es
from einsmith.backends import PlannedForGpu, gpu_named
from einsmith.export.cuda import export_cuda
from einsmith.export.files import write_files
from einsmith.frontends.formula import make_formula
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.ir.dtypes import as_dtype
from einsmith.runtime.plans import Policy


def build_with_nvcc(folder, architecture):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    target = f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"
    command = ["nvcc", "-std=c++20", target, "-shared", "-Xcompiler=-fPIC", "f.cu", "-o", "f.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "f.so"


@pytest.mark.parametrize(
    ("text", "sizes", "dtype"),
    [
        ("ik,kj->ij", "i=130 j=136 k=200", "bfloat16"),
        ("aged,cbg->edcba", "a=24 b=5 c=4 d=8 e=3 g=24", "float64"),
        ("ik,jk,j->i", "i=5 j=6 k=3000", "complex64"),
    ],
)
def test_exported_code(text, sizes, dtype, tmp_path, emulator_if_any):
    problem, device = make_problem(text, parse_sizes(sizes)), gpu_named("cuda")
    plan = PlannedForGpu(problem, as_dtype(dtype), Policy(fixes_shape=True), device).plan
    write_files(export_cuda(text, plan, device, "f"), tmp_path)
    build = emulator_if_any.build_export if emulator_if_any else build_with_nvcc
    function = ctypes.CDLL(build(tmp_path, device.architecture)).f

    rng = np.random.default_rng(0)
    operands = [values(rng, shape, dtype) for shape in problem.shapes]
    expected = np.einsum(
        text, *(x.astype(complex if "complex" in dtype else float) for x in operands)
    )
    arrays = [*map(upload, operands), upload(np.zeros(expected.shape, dtype))]
    pointers = [ctypes.c_void_p(array.data.ptr) for array in arrays]
    assert function(*pointers, None) == 0
    assert np.array_equal(arrays[-1].get(), expected.astype(dtype))
    assert function(ctypes.c_void_p(pointers[0].value + 8), *pointers[1:], None) == 1


def test_an_exported_program(tmp_path, emulator_if_any):
    text = "α[m,p] += relu(sum(int[c,2*p+r-1] * stream[m,c,r]) + NULL[m])  # */ oops"  # noqa: RUF001
    sizes, device = {"m": 24, "p": 30, "c": 9, "r": 3}, gpu_named("cuda")
    formula = make_formula(text, sizes)
    plan = PlannedForGpu(formula, np.dtype("f"), Policy(fixes_shape=True), device).plan
    write_files(export_cuda(text, plan, device, "f"), tmp_path)
    build = emulator_if_any.build_export if emulator_if_any else build_with_nvcc
    function = ctypes.CDLL(build(tmp_path, device.architecture)).f

    rng = np.random.default_rng(0)
    x, w, b, y = host = [values(rng, shape, "f") for shape in ((9, 60), (24, 9, 3), 24, (24, 30))]
    arrays = list(map(upload, host))
    assert function(*(ctypes.c_void_p(array.data.ptr) for array in arrays), None) == 0
    assert np.array_equal(arrays[-1].get(), y + np.maximum(es.conv(x, w, b, 2, [(1, 0)]), 0))
