"""Every candidate schedule, not only the chosen one, on every vector width, outside Python.

Made-up machines with tiny caches make small problems take every path that large ones do.
"""

import platform
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from standalone import BUILDS, WARNINGS, Case, check, instruction_set
from support import FLOATS, random_pair, reference, small_integers, with_random_strides

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import parse
from einsmith.ir.dtypes import as_dtype
from einsmith.planning.view import make_view
from einsmith.runtime.scales import Scales
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.choose import all_schedules
from einsmith.targets.cpu.source import KernelKey, kernel_source, read_with_includes
from einsmith.toolchain.compilers import OPTIMISATION

QUICK = {
    ("avx512", "float32"),
    ("avx512", "float16"),
    ("avx2", "float64"),
    ("wide", "float32"),
    ("neon", "complex64"),
}
MIXED = ["float16", "bfloat16", "float32,complex128,complex128", "int8,uint16,int32"]

# Shapes that reach what random ones rarely do: non-temporal stores, several ragged axes,
# interleaved matrices, vectors that span two runs, three adjacent steps or vectors, runs of
# one 128-bit lane, runs that repeat in an operand, and narrow matrices that are read in place.
CHOSEN = [
    ("akc,dk->cda", [(96, 9, 80), (5, 9)]),
    ("ki,jk->ij", [(70, 90), (130, 70)]),
    ("abc,cba->bca", [(37, 41, 43), (43, 41, 37)]),
    ("ikl,lkj->ij", [(29, 45, 47), (47, 45, 53)]),
    ("ikb,kjb->ijb", [(19, 23, 37), (23, 21, 37)]),
    ("bikc,jckb->cjib", [(11, 17, 9, 6), (18, 6, 9, 11)]),
    ("kac,bdk->dabc", [(13, 10, 11), (3, 9, 13)]),
    ("cae,ea->ce", [(9, 70, 3), (3, 70)]),
    ("akc,bck->abc", [(21, 5, 4), (9, 4, 5)]),
    ("ac,a->ca", [(70, 3), (70,)]),
    ("ca,a->ac", [(3, 70), (70,)]),
    ("ir,jr->ijr", [(11, 3), (71, 3)]),
    ("kjr,rik->ijr", [(2, 45, 2), (2, 13, 2)]),
    ("k,ik->i", [(301,), (7, 301)]),
    ("ki,k->i", [(9, 301), (9,)]),
]


def draw_cases(isa, dtypes, count):
    """Yields a schedule, its arrays, its scales, and what the result's memory should become."""
    rng = np.random.default_rng(0)
    for number, (text, shapes) in enumerate(
        CHOSEN + [random_pair(rng, 150_000) for _ in range(count)]
    ):
        operands = [small_integers(rng, x, t) for x, t in zip(shapes, dtypes, strict=False)]
        if dtypes[0] == dtypes[1] and number % 8 == 7:
            first, output = text.partition(",")[0], text.partition("->")[2]
            text, operands = f"{first}->{''.join(x for x in output if x in first)}", operands[:1]
        conjugates = [bool(rng.integers(2)) and x.dtype.kind == "c" for x in operands]
        product = reference(
            text, *(x.conj() if c else x for x, c in zip(operands, conjugates, strict=True))
        )
        out, scales = small_integers(rng, np.shape(product), dtypes[2]), Scales(1, 0)
        if number >= len(CHOSEN) and number % 2:
            *operands, out = (with_random_strides(rng, x) for x in (*operands, out))
        if number >= len(CHOSEN) and number % 3 == 0:
            scales = Scales(2, -1)
        expected = scales.alpha * product + scales.beta * out.astype(product.dtype)
        if out.dtype.kind == "i":
            expected = expected.astype(np.int64)

        equation = bind(parse(text), [x.shape for x in operands])
        *types, out_type = (as_dtype(x.dtype.name) for x in (*operands, out))
        statement = equation.statement(types, conjugates, out_type)
        named = {f"x{at}": x for at, x in enumerate(operands)} | {"out": out}
        view = make_view(statement, equation.sizes, named)
        for caches in [(2 << 10, 8 << 10, 32 << 10), (32 << 10, 512 << 10, 8 << 20)]:
            for schedule in all_schedules(view, machine.Machine("test", isa, *caches), threads=3):
                arrays = (operands[0], operands[-1], out)
                yield Case(schedule, arrays, expected, scales)


def parameters():
    for build in BUILDS:
        for dtypes in FLOATS + (MIXED if build in ("avx512", "avx2", "neon") else []):
            if (build, dtypes) in QUICK:
                yield build, dtypes, 36
            yield pytest.param(build, dtypes, 400, marks=pytest.mark.slow)


@pytest.mark.parametrize(("build", "dtypes", "count"), list(parameters()))
def test_every_candidate(build, dtypes, count, tmp_path):
    types = [getattr(ml_dtypes, name, name) for name in (dtypes.split(",") * 3)[:3]]
    cases = draw_cases(instruction_set(build), types, count)
    assert check(build, cases, tmp_path) == {"gemm", "stream"}


def test_the_cases_reach_every_feature():
    schedules = [case[0] for case in draw_cases(machine.AVX2, ["float64"] * 3, 60)]
    seen = {(x.family, x.vector_group, *(access.name for access in x.access)) for x in schedules}
    assert len(seen) >= 13, seen
    assert any(x.non_temporal for x in schedules)
    narrow = [case[0] for case in draw_cases(machine.AVX2, ["float16"] * 3, 0)]
    assert {x.vector_group for x in narrow if x.access[0].name == "WIDENED"} == {0, 1}
    assert any(x.prefetches_scratch for x in schedules)
    assert all(any(x.interleaves_prefetch[operand] for x in schedules) for operand in (0, 1))
    assert all(any(x.packs_one_period[operand] for x in schedules) for operand in (0, 1))
    staged = [x for x in schedules if x.stages_c]
    assert {max(x.groups[0].blocks, default=1) > 1 for x in staged} == {False, True}
    assert any(x.k_splits > 1 for x in staged)
    assert any(x.family == "stream" and all(x.prefetches) for x in schedules)
    assert any(x.family == "gemm" and all(x.prefetches) for x in schedules)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("compiler", ["cc", pytest.param("clang", marks=pytest.mark.slow)])
def test_avx512_tiles_keep_their_sums_in_registers(compiler):
    """This needs no AVX-512 hardware, so it also shows that the masked loads and stores compile."""
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    source = kernel_source(KernelKey("gemm", (np.dtype("float64"),) * 3, machine.AVX512))
    command = [
        compiler,
        *WARNINGS,
        *OPTIMISATION,
        *machine.AVX512.flags,
        "-S",
        "-xc",
        "-",
        "-o",
        "-",
    ]
    assembly = subprocess.run(
        command, input=source, capture_output=True, text=True, check=True
    ).stdout
    loops = [
        block
        for block in re.split(r"\n\.L\w+:|\n\tj\w+", assembly)
        if block.count("vfmadd") in (24, 96)
    ]
    assert loops
    assert not [loop for loop in loops if re.search(r"zmm.*\(%r[sb]p\)|\(%r[sb]p\).*zmm", loop)]


def test_the_pool_compiles_cleanly():
    command = ["cc", *WARNINGS, "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(
        command, input=read_with_includes("kernels/interpreter.c"), text=True, check=False
    )
    assert done.returncode == 0
