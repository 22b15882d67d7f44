"""Libraries of many problems, BLAS's arguments, and Fortran's subroutines."""

import ctypes
import subprocess

import numpy as np
import pytest
from exports import SANITIZED, STRICT, run
from support import invoke, random_pair

import einsmith as es

TABLE = """name,subscripts,sizes
ladder,"abcd,ijcd->ijab",a=9 b=8 c=7 d=10 i=3 j=4
times,"ik,kj->ij",i=37 j=50 k=21
dot,"i,i->",i=1000
chain,"ab,bc,cd->ad",a=9 b=30 c=7 d=20
"""
PROGRAMS = """Layer,conv,n=1 c=4 m=6 h=9 w=9 r=3 s=3 pad=1
softmax,"y[i,j] = exp(x[i,j] - logsumexp[k](x[i,k]))",i=5 j=9 k=9
picked,"y[e] = x[at[e]] * x[e]",e=12
"""
FORTRAN = ["gfortran", "-std=f2018", "-Wall", "-Werror", "-fcheck=bounds", "-Wno-uninitialized"]


def emit(folder, table, *options):
    (folder / "problems.csv").write_text(table)
    invoke("emit", str(folder / "problems.csv"), "--name", "lib", "-o", str(folder), *options)


def run_fortran(folder, name, program):
    (folder / "main.f90").write_text(program)
    run(folder, "gcc", "-O1", "-march=native", "-c", f"{name}.c")
    run(folder, *FORTRAN, f"{name}_mod.f90", "main.f90", f"{name}.o", "-o", "main")
    return subprocess.run(["./main"], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "options"),
    [
        (TABLE + PROGRAMS, []),
        (TABLE + PROGRAMS, ["--dynamic", "--dtype", "float32"]),
        (TABLE, ["--blas", "--dtype", "complex64"]),
        (TABLE, ["--blas", "--dynamic", "--dtype", "int8"]),
    ],
    ids=["fixed", "dynamic", "complex", "int8"],
)
def test_a_library_passes_its_own_test(table, options, tmp_path):
    emit(tmp_path, table, *options)
    assert not run(tmp_path, *SANITIZED, *STRICT, "lib.c", "lib_test.c", "-o", "test", "-lm")
    assert run(tmp_path, "./test").count("passed") == table.count("\n") - 1
    run(tmp_path, *FORTRAN, "-c", "lib_mod.f90")
    run(tmp_path, "g++", "-fsyntax-only", "-xc++", "lib.h")
    emit(tmp_path, table, *options)  # Its files are known as its own.


def with_gaps(rng, values):
    """Returns the values inside a larger array of NaNs, and that array."""
    whole = np.full([n + rng.choice([0, 0, 1, 5]) for n in values.shape], np.nan)
    part = whole[(*map(slice, values.shape), ...)]
    part[...] = values
    return part, whole


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (4, []),
        pytest.param(60, [], marks=pytest.mark.slow),
        pytest.param(60, ["--dynamic"], marks=pytest.mark.slow),
    ],
)
def test_alpha_beta_and_strides(count, options, tmp_path):
    rng = np.random.default_rng(count)
    problems = [("ik,kj->ij", [(37, 21), (21, 50)]), ("ik,ik->", [(300, 900)] * 2)]
    problems += [random_pair(rng) for _ in range(count)]
    rows, extents = ["name,subscripts,sizes"], []
    for at, (text, shapes) in enumerate(problems):
        extents.append(
            dict(zip(text.partition("->")[0].replace(",", ""), sum(shapes, ()), strict=True))
        )
        rows.append(f'f{at},"{text}",' + " ".join(f"{x}={n}" for x, n in extents[-1].items()))
    emit(tmp_path, "\n".join(rows), "--blas", *options)
    assert (tmp_path / "lib.c").read_text().count("/* Kernel ") <= 2
    run(
        tmp_path,
        "gcc",
        *STRICT,
        "-O1",
        "-march=native",
        "-fopenmp",
        "-shared",
        "-fPIC",
        "lib.c",
        "-o",
        "lib.so",
    )
    library = ctypes.CDLL(tmp_path / "lib.so")
    for at, (text, shapes) in enumerate(problems):
        for alpha, beta in ((1, 0), (2, -3), (0, 2)):
            a, b = (
                with_gaps(rng, rng.integers(-3, 4, x) * (1 if alpha else np.nan))[0] for x in shapes
            )
            product = np.einsum(text, *map(np.nan_to_num, (a, b)))
            c, whole = with_gaps(rng, rng.integers(-3, 4, product.shape) * (1 if beta else np.nan))
            expected = alpha * product + beta * np.nan_to_num(c)
            strides = [step // 8 for x in (a, b, c) for step in x.strides[-2::-1]]
            numbers = [*(extents[at].values() if options else ()), *strides]
            x, y, z = (ctypes.c_void_p(own.ctypes.data) for own in (a, b, c))
            call = [ctypes.c_double(alpha), x, y, ctypes.c_double(beta), z]
            assert library[f"f{at}"](*call, *map(ctypes.c_int64, numbers)) == 0
            assert np.array_equal(c, expected), text
            assert np.isfinite(whole).sum() == c.size
            for bad in (0, 1 << 62) if strides else ():
                assert library[f"f{at}"](*call, *map(ctypes.c_int64, [*numbers[:-1], bad])) == 1


def test_a_subroutine_reads_and_checks_its_extents(tmp_path):
    kernel = es.compile("size[i] = sum(a[i,k] * b[k])", {"i": 9, "k": 9}, dynamic=True)
    kernel.export(tmp_path, "times", layout="column-major")
    done = run_fortran(
        tmp_path,
        "times",
        """use times_calls
        real(8) :: a(37, 21), b(42), c(37)
        integer :: status
        call random_number(a)
        call random_number(b)
        call times(a, b(::2), c)
        if (maxval(abs(c - matmul(a, b(::2)))) > 1d-12) error stop 5
        call times(a, b, c, stat=status)
        if (status /= 1) error stop 6
        call times(a, b(:21), c(2:))
        end""",
    )
    assert done.returncode == 1
    assert "times: size_2 has the shape 36\nbut it should have 37" in done.stderr


@pytest.mark.slow
def test_a_subroutine_takes_sections(tmp_path):
    emit(tmp_path, TABLE, "--blas", "--dynamic", "--layout", "column-major")
    done = run_fortran(
        tmp_path,
        "lib",
        """use lib_calls
        real(8) :: a(40, 30), b(30, 60), c(50, 60), wanted(50, 60), total
        call random_number(a)
        call random_number(b)
        c = 1
        wanted = 1
        call times(2d0, a(2:38, :21), b(5:25, ::2), 3d0, c(:37, 31:))
        wanted(:37, 31:) = 3 + 2 * matmul(a(2:38, :21), b(5:25, ::2))
        call times(1d0, a(::2, :), b(:, 9:1:-1), 0d0, c(20:1:-1, :9))
        wanted(20:1:-1, :9) = matmul(a(::2, :), b(:, 9:1:-1))
        call times(1d0, a(:3, :0), b(:0, :1), 5d0, c(48:, :1))
        wanted(48:, :1) = 5
        if (maxval(abs(c - wanted)) > 1d-12) error stop 5
        call dot(1d0, a(1, :), b(:, 1), 0d0, total)
        if (abs(total - sum(a(1, :) * b(:, 1))) > 1d-12) error stop 6
        end""",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ('Dot,"i,i->",i=3', [], "the name of the problem Dot clashes with the problem dot"),
        ('lib_mod,"i,i->",i=3', [], "clashes with the library's module lib_mod"),
        ('extent_i,"j,j->",j=3', ["--dynamic"], "extent_i clashes with an argument's"),
        ('my dot,"i,i->",i=3', [], "'my dot' cannot name a function"),
        ('C_loc,"i,i->",i=3', [], "'C_loc' cannot name a function"),
        ('write,"i,i->",i=3', [], "'write' cannot name a function"),
        ('none,"i,i->",i=0', [], "the problem none: index 'i' has size 0"),
        ("", ["--target", "cuda:sm_90"], "need the target cpu"),
        (PROGRAMS, ["--blas"], "the problem Layer: alpha, beta and strides are for einsum's"),
    ],
)
def test_errors_write_nothing(more, options, message, tmp_path):
    (table := tmp_path / "problems.csv").write_text(TABLE + more)
    done = invoke("emit", str(table), "--name", "lib", "-o", str(tmp_path), *options, status=2)
    assert message in " ".join(done.stderr.split())
    assert list(tmp_path.iterdir()) == [table]
