"""Exported C and Fortran, built as their users would build them."""

import ctypes
import itertools
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from exports import KINDS, STRICT, Export, random_problem, run
from fusions import TRIPLES, RandomFusion, fuse
from layers import RandomProgram
from support import random_pair, reference, seeds, small_integers

import einsmith as es
from einsmith.export import cpu as cpu_export
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.runtime.targets import gpu_named
from einsmith.targets.cpu.machine import AVX2, Machine

QUICK = ["gcc", "-O1", "-march=native", "-fopenmp"]


@seeds(1, 10)
def test_a_dynamic_contraction_takes_any_extents(seed, tmp_path):
    rng, dtype = np.random.default_rng(seed), ["float64", "complex64"][seed % 2]
    text, shapes = random_pair(rng)
    guides = dict(zip(re.sub(",|->.*", "", text), sum(shapes, ()), strict=True))
    export = Export(tmp_path, make_problem(text, guides), dtype, dynamic=True)
    library = export.library()
    for _ in range(60):
        sizes = {
            x: int(rng.choice([0, 1, 1, 2, 3, 7, 16, 37, n, n, 2 * n + 1]))
            for x, n in guides.items()
        }
        if np.prod([max(n, 1) for n in sizes.values()]) < 3e6:
            a, b = (small_integers(rng, x, dtype) for x in make_problem(text, sizes).shapes)
            expected = reference(text, a, b)
            (result,) = export.call(library.f, {"x0": a, "x1": b}, sizes, {"out": expected.shape})
            assert np.array_equal(result, expected), sizes
    assert library.f(*[None] * 3, *[ctypes.c_int64(-1)] * len(guides)) == 1
    assert library.f(*[None] * 3, *[ctypes.c_int64(2)] * len(guides)) == 1


@seeds(2, 40)
def test_programs(seed, tmp_path):
    program = RandomProgram(np.random.default_rng(seed))
    shapes = {name: x.shape for name, x in program.arrays.items()}
    export = Export(tmp_path, make_formula(program.text, program.sizes, shapes), dynamic=seed % 2)
    *_, result = export.call(
        export.library().f, program.arrays, program.sizes, {"y": program.expected.shape}
    )
    assert np.allclose(result, program.expected, rtol=1e-11, atol=1e-11), program.text


@seeds(1, 12)
def test_null_skips_its_terms(seed, tmp_path, monkeypatch):
    fuse(monkeypatch, always=seed % 3 < 2)
    case = RandomFusion(np.random.default_rng(seed))
    problem = make_formula(case.text, case.sizes, outputs=case.outputs)
    export = Export(tmp_path, problem, dynamic=seed % 2 == 0)
    function = export.library().f
    for absent in ([], case.some_absent(), case.some_absent()):
        expected, given = case.expected(absent), case.arrays | dict.fromkeys(absent)
        for _, factors in itertools.chain(*case.terms.values()):
            if any(name in absent and "k" in indices for name, indices in factors):
                given |= {x: given[x] * np.nan for x, _ in factors if given[x] is not None}
        shapes = {name: x.shape for name, x in zip(case.outputs, expected, strict=True)}
        assert all(map(np.array_equal, export.call(function, given, case.sizes, shapes), expected))


@seeds(1, 96)
def test_self_tests_pass_under_a_sanitizer(seed, tmp_path):
    problem, dtype = random_problem(np.random.default_rng(seed + 4), KINDS[seed % 4])
    Export(tmp_path, problem, dtype, dynamic=seed // 4 % 2 == 0).self_test()


@pytest.mark.parametrize("across", ["4-s", pytest.param("9-2*s", marks=pytest.mark.slow)])
def test_a_stride_is_not_taken_for_what_it_is_at_the_given_sizes(across, tmp_path):
    problem = make_formula(f"y[s] = x[s,{across}] * z[s]", {"s": 2}, {"x": (2, 19)})
    Export(tmp_path, problem, "float32", dynamic=True).self_test(QUICK)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [("ij,j->i", "complex64"), pytest.param("ik,kj->ij", "complex128", marks=pytest.mark.slow)],
)
def test_complex_products_survive_a_compiler_that_ignores_signed_zeros(text, dtype, tmp_path):
    sizes = {index: 67 for index in text if index.isalpha()}
    export = Export(tmp_path, make_problem(text, sizes), dtype)
    export.self_test(["gcc", "-O2", "-fno-signed-zeros", "-march=native"])


def test_the_self_test_of_an_empty_result(tmp_path):
    Export(tmp_path, make_formula("y[2*i,-1] += x[i]", {"i": 5})).self_test(QUICK)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = load_b(", "y = 1.001f * load_b("),
        ("if (state->is_measuring) return;", "if (state) return;"),
    ],
)
def test_a_self_test_finds_a_fault(right, wrong, tmp_path, library_kernels):
    export = Export(tmp_path, make_problem("ij,j->i", {"i": 900, "j": 30}), "float32")
    source = tmp_path / "f.c"
    source.write_text(source.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=r"FAILED, element \d+ of out is wrong"):
        export.self_test(QUICK)


EVERY_KERNEL_TWICE = """
    p[i,j] = sum(a[i,k] * b[k,j])
    q[j,k] = relu(sum(p[i,j] * a[i,k]))
    u[k] = sum(q[j,k] * v[j])
    w[i] = exp(sum(a[i,k] * u[k]) / 4096)
    y[k,i,j] = sum(image[k,i+r-1,j+s-1] * taps[k,r,s])
    z[k,i,j] = sum(y[k,i+r-1,j+s-1] * taps[k,r,s]) + w[i]
    e[] = sum((sum_1[i,j] * v[j] + w[i] * v[j]) * p[i,j])
    f[] = sum(tanh(z[k,i,j]) * u[k]) + e[]
"""


@pytest.mark.parametrize(
    "compiler",
    [
        "clang -O1 -march=native -fopenmp",
        *(
            pytest.param(compiler, marks=pytest.mark.slow)
            for compiler in [
                "gcc -O3 -march=native -fopenmp",
                "gcc -O2",
                "clang -O2",
                "aarch64-linux-gnu-gcc -O2 -static",
            ]
        ),
    ],
)
def test_many_kernels_share_a_file(compiler, tmp_path, monkeypatch):
    fuse(monkeypatch, always=True)
    sizes = {"i": 40, "j": 48, "k": 36, "r": 3, "s": 3}
    export = Export(tmp_path, make_formula(EVERY_KERNEL_TWICE, sizes), name="work")
    families = re.findall(r": the (\w+) kernel\. \*/", (tmp_path / "work.c").read_text())
    assert {"gemm", "stream", "fused"} <= set(families)
    export.self_test(compiler.split(), ["qemu-aarch64"] * ("aarch64" in compiler))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_triples(dynamic, tmp_path):
    sizes = parse_sizes("a=9 b=8 c=7 d=10 i=5 j=6 k=4 l=5")
    problem = make_formula(TRIPLES, sizes, outputs=["bracket", "energy"])
    Export(tmp_path, problem, dynamic=dynamic).self_test(QUICK)


FORTRAN = """
program main
    use, intrinsic :: iso_c_binding
    use affine_mod
    implicit none
    real(c_double) :: a(37, 21), b(21, 50), c(37, 50), bias(50)
    integer(c_int64_t), parameter :: i = 37, j = 50, k = 21
    call random_number(a)
    call random_number(b)
    call random_number(bias)
    if (affine(a, b, bias, c, i, j, k) /= 0) error stop 1
    if (maxval(abs(c - matmul(a, b) - spread(bias, 1, 37))) > 1d-12) error stop 2
    if (affine(a, b, c=c, extent_i=i, extent_j=j, extent_k=k) /= 0) error stop 3
    if (maxval(abs(c - matmul(a, b))) > 1d-12) error stop 4
end program
"""
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user C Fortran)
enable_testing()
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(exported)
add_executable(main main.f90)
target_link_libraries(main einsmith::affine)
add_test(NAME main COMMAND main)
"""


@pytest.mark.slow
def test_a_fortran_program_built_by_cmake(tmp_path):
    text, sizes = "c[i,j] = sum(a[i,k] * A[k,j]) + bias[j]", {"i": 64, "j": 64, "k": 64}
    kernel = es.compile(text, sizes, dynamic=True)
    kernel.export(tmp_path / "exported", "affine", layout="column-major")
    (tmp_path / "main.f90").write_text(FORTRAN)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run(tmp_path, "gfortran", "--version")
    run(tmp_path, "cmake", "-B", "build")
    run(tmp_path, "cmake", "--build", "build")
    assert "0 tests failed out of 2" in run(tmp_path, "ctest", "--test-dir", "build")


def test_a_workspace_outlasts_a_change_of_the_thread_count(tmp_path):
    library = Export(tmp_path, make_problem("i,i->i", {"i": 500_000})).library()
    library.f_workspace_bytes.restype = ctypes.c_size_t
    x, result = np.full(500_000, 3.0), np.empty(500_000)
    usual = library.omp_get_max_threads()
    try:
        library.omp_set_num_threads(1)
        size = library.f_workspace_bytes()
        library.omp_set_num_threads(64)
        assert library.f_workspace_bytes() == size
        workspace = np.zeros(size + (64 << 20), np.uint8)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, x, result, workspace)]
        assert library.f_with_workspace(*pointers) == 0
    finally:
        library.omp_set_num_threads(usual)
    assert (result == 9).all()
    assert not workspace[size:].any()


def test_a_workspace_and_callers_on_many_threads(tmp_path):
    sizes, rng = {"i": 150, "j": 300, "k": 3}, np.random.default_rng(0)
    export = Export(tmp_path, make_problem("ij,j,ik->k", sizes), "complex128", dynamic=True)
    (tmp_path / "user.cpp").write_text(
        '#include "f.h"\nstd::complex<double> *x;\nint y = f(x, x, x, x, 1, 1, 1);\n'
    )
    run(tmp_path, "g++", *STRICT[1:], "-fsyntax-only", "user.cpp")
    library, faults = export.library(), []
    library.f_workspace_bytes.restype = ctypes.c_size_t

    def call(own, operands):
        extents = list(map(ctypes.c_int64, own.values()))
        size, result = library.f_workspace_bytes(*extents), np.empty(own["k"], complex)
        memory = np.full(size + 65, 0xA5, np.uint8)
        pointers = [ctypes.c_void_p(x.ctypes.data) for x in (*operands, result, memory[1:])]
        faults.append(library.f_with_workspace(*pointers[:4], *extents, pointers[4]))
        faults.append(not np.array_equal(result, reference("ij,j,ik->k", *operands)))
        faults.append((memory[size + 1 :] != 0xA5).any())

    cases = [{x: int(rng.integers(1, 2 * n)) for x, n in sizes.items()} for _ in range(24)]
    shapes = [make_problem("ij,j,ik->k", own).shapes for own in cases]
    operands = [[small_integers(rng, x, complex) for x in own] for own in shapes]
    threads = [threading.Thread(target=call, args=x) for x in zip(cases, operands, strict=True)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert faults == [0] * 72


def test_an_export_never_takes_the_file_of_another(tmp_path):
    kernel = es.compile("i,i", {"i": 9})
    for first, second in itertools.permutations(["dot", "dot_test"]):
        kernel.export(tmp_path / first, first), kernel.export(tmp_path / first, first)
        with pytest.raises(ValueError, match=f"dot_test.c: it belongs to the export '{first}'"):
            kernel.export(tmp_path / first, second)
        assert not (tmp_path / first / f"{second}.h").exists()


def test_a_project_file_that_is_there_stays(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    paths = es.compile("i,i", {"i": 9}).export(str(tmp_path))
    assert {path.name.removeprefix("contraction") for path in paths} == {
        ".h", ".c", "_mod.f90", "_test.c", "_targets.cmake"
    }  # fmt: skip
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"


GOLDEN = {
    "layer": ("y[m,p] = relu(sum(x[c,2*p+r-1] * w[m,c,r]) + b[m])", "m=64 p=100 c=32 r=3", "cpu"),
    "ladder": ("abcd,ijcd->ijab", "a=48 b=48 c=48 d=48 i=8 j=8", "cpu"),
    "product": ("ik,kj->ij", "i=1024 j=1024 k=1024", "cuda:sm_80"),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_exports(name, tmp_path, monkeypatch):
    """EINSMITH_TEST_GOLDEN=write renews tests/golden."""

    monkeypatch.setattr(cpu_export, "this_machine", lambda: Machine("any", AVX2))
    text, sizes, target = GOLDEN[name]
    problem = read_problem(text, parse_sizes(sizes))
    Export(tmp_path, problem, "float32", name == "ladder", gpu_named(target), name)
    for path in tmp_path.glob(f"{name}[._][chm]*"):
        golden = Path(__file__).parents[1] / "golden" / path.name
        if os.environ.get("EINSMITH_TEST_GOLDEN") == "write":
            golden.write_text(path.read_text())
        assert path.read_text() == golden.read_text()
