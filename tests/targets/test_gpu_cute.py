"""NVIDIA's instructions as we read them, beside CuTe's reading in the `nvidia-cutlass` package.

A kernel and its emulation could share a misreading of the manual. These tests need no GPU.
"""

import re
import shutil
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
from exports import run
from plans import plan_for

from einsmith.frontends.problem import make_problem
from einsmith.planning.target import Policy
from einsmith.targets.gpu.devices import typical_device
from einsmith.targets.gpu.source import primitives_source, print_kernels

HERE = Path(__file__).parent
EMULATOR = HERE.parent / "gpu" / "emulator"


@pytest.fixture
def headers():
    """Returns the options that find CuTe, and the CUDA toolkit's headers that it includes."""
    package = find_spec("cutlass_library") or pytest.skip("it needs nvidia-cutlass")
    find = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory
    folders = [Path(package.origin).parent / "source" / "include", find("cudart"), find("cccl")]
    if not all(folders) or not shutil.which("g++"):
        pytest.skip("it needs g++ and the CUDA toolkit")
    return [f"-I{folder}" for folder in folders]


# Each product's kernel has the instruction beside it, at the width that the planner chooses.
KERNELS = [
    ("ik,kj->ij", "bfloat16", "16_F32BF16BF16_SS<Major::K, Major::MN>"),
    ("ki,jk->ij", "float16", "16_F32F16F16_SS<Major::MN, Major::K>"),
    ("ik,jk->ij", "float32", "8_F32TF32TF32_SS_TN<>"),
    ("ik,kj->ij", "float32", "8_F32TF32TF32_RS_TN<>"),
    ("ik,jk->ij", "uint8", "32_S32U8U8_SS_TN"),
    ("ki,jk->ij", "int8", "32_S32S8S8_RS_TN"),
]


def test_layouts_swizzles_and_descriptors(headers, tmp_path):
    primitives = primitives_source(typical_device(90))
    parts = ['#include "primitives.h"', primitives[primitives.index("/* Elements and short") :]]
    checks = []
    for at, (text, dtype, atom) in enumerate(KERNELS):
        problem = make_problem(text, dict.fromkeys("ijk", 4096))
        schedule = (
            plan_for(problem, dtype, "cuda:sm_90", Policy(allows_tf32=True)).steps[0].schedule
        )
        parts.append(f"namespace step{at} {{ {print_kernels([schedule], False).kernels}\n}}")
        checks.append(f"WGMMA(step{at}::Hopper, MMA_64x{schedule.constants['WIDTH']}x{atom})")
    (tmp_path / "kernels.h").write_text("\n".join([*parts, f"#define KERNELS {' '.join(checks)}"]))
    files = [HERE / "cute_layouts.cpp", EMULATOR / "block.cpp", EMULATOR / "primitives.cpp"]
    run(
        tmp_path, "g++", "-std=c++20", "-w", "-I.", f"-I{EMULATOR}", *headers, *files, "-o", "check"
    )
    counts = re.findall(r"(?m): (\d+)$", run(tmp_path, tmp_path / "check"))
    assert len(counts) == 13 + len(KERNELS)
    assert min(map(int, counts)) >= 128


SIGNS = {"S8": "(signed char)0", "U8": "(unsigned char)0"}
HALVES = {"F16": "Half{}", "BF16": "BFloat16{}"}


def listed(name, count, cast=""):
    return ", ".join(f"{cast}({name}[{at}])" for at in range(count))


def mma_forms():
    """Yields the sums' type and shape, the fragments' type, our call, and CuTe's."""
    cases = [("SM90_16x8x8_F64F64F64F64", "double", "double", "mma_f64(")]
    cases += [("SM80_16x8x8_F32TF32TF32F32", "float", "float", "mma_tf32(")]
    for name, tag in HALVES.items():
        cases += [(f"SM80_16x8x16_F32{name}{name}F32", "float", "unsigned", f"mma({tag}, ")]
    for a, b in product(SIGNS, SIGNS):
        call = f"mma_8_bit({SIGNS[a]}, {SIGNS[b]}, "
        cases += [(f"SM80_16x8x32_S32{a}{b}S32", "int", "unsigned", call)]
    for atom, total, register, call in cases:
        sums = listed("sums", 4, "(unsigned &)" * (total == "int"))
        cast = "__float_as_uint" * (register == "float")
        theirs = f"{atom}_TN::fma({sums}, {listed('a', 4, cast)}, {listed('b', 2, cast)}, {sums})"
        yield total, "[4]", register, f"{call}sums, a, b)", theirs


def wgmma_forms(width):
    cases = [
        (f"16_F32{x}{x}_SS<Major::{a}, Major::{b}>", f"wgmma<{width}, {flags}>({tag}, ")
        for x, tag in HALVES.items()
        for a, b, flags in (("K", "MN", "0, 1"), ("MN", "K", "1, 0"))
    ]
    for source in ("SS", "RS"):
        cases += [(f"8_F32TF32TF32_{source}_TN<>", f"wgmma_tf32<{width}>(")]
        for a, b in product(SIGNS, SIGNS):
            call = f"wgmma_8_bit<{width}>({SIGNS[a]}, {SIGNS[b]}, "
            cases += [(f"32_S32{a}{b}_{source}_TN", call)]
    for atom, call in cases:
        total, cast = ("int", "(unsigned &)") if "S32" in atom else ("float", "")
        order = [f"{cast}sums[{v // 2 % 2}][{v // 4 * 2 + v % 2}]" for v in range(width // 2)]
        ours, theirs = ("a", listed("a", 4)) if "_RS" in atom else ("x", "x")
        theirs = f"MMA_64x{width}x{atom}::fma({theirs}, y, {', '.join(order)}, ScaleOut(adds))"
        yield total, f"[2][{width // 4}]", "unsigned", f"{call}sums, {ours}, y, adds)", theirs


PROBE = """
extern "C" __global__ void probe{at}(volatile {total} *at_sums, const volatile {register} *in) {{
    {total} sums{shape};
    {register} a[4] = {{in[1000], in[1001], in[1002], in[1003]}}, b[2] = {{in[1004], in[1005]}};
    const volatile unsigned long long *more = (const volatile unsigned long long *)in + 2000;
    const unsigned long long x = more[0], y = more[1];
    const int adds = *(const volatile int *)(more + 2);
    constexpr int COUNT = sizeof sums / sizeof({total});
    UNROLL for (int i = 0; i < COUNT; i++) (({total} *)sums)[i] = at_sums[i];
    {call};
    UNROLL for (int i = 0; i < COUNT; i++) at_sums[i] = (({total} *)sums)[i];
}}"""


def matrix_instruction(ptx):
    """Returns the instruction's words, with each register named by its offset in memory."""
    loads = re.findall(r"ld\.volatile\S+\s+(%\w+), \[%\w+(\+\d+)?\]", ptx)
    stores = re.findall(r"st\.volatile\S+\s+\[%\w+(\+\d+)?\], (%\w+)", ptx)
    names = {x: f"@{at}" for x, at in loads} | {x: f"@{at}" for at, x in stores}
    for copy, source in re.findall(r"mov\.\w+\s+(%\w+), (%\w+);", ptx):
        names.setdefault(copy, names.get(source))
    for flag, source in re.findall(r"setp\.ne\.b32 (\w+), (%\w+), 0;", ptx):
        names[flag] = f"nonzero{names[source]}"
    words = re.findall(r"[%\w.]+|[{}]", re.search(r"\b(wgmma\.mma_async|mma\.sync)[^;]+", ptx)[0])
    return [names[x] if x[0] == "%" else names.get(x, x) for x in words]


@pytest.mark.slow
def test_each_instruction_gets_its_operands_in_cutes_order(headers, tmp_path):
    """The emulator replaces our PTX, so only this test reads it."""
    forms = [*mma_forms(), *(x for width in (64, 128, 192, 256) for x in wgmma_forms(width))]
    lines = [f"#include <cute/arch/mma_{x}.hpp>" for x in ("sm80", "sm90", "sm90_gmma")]
    lines += ["using namespace cute::SM90::GMMA;", "namespace ours {"]
    lines += [primitives_source(typical_device(90), ["hopper"])]
    for total, shape, register, ours, theirs in forms:
        theirs = theirs.replace("SM90_", "cute::SM90::MMA_").replace("SM80_", "cute::SM80_")
        for call in (ours, theirs):
            names = {"total": total, "shape": shape, "register": register, "call": call}
            lines.append(PROBE.format(at=len(lines), **names))
    (tmp_path / "probes.cu").write_text("\n".join([*lines, "}"]))
    run(tmp_path, "nvcc", "-std=c++17", "-w", "-arch=sm_90a", "-ptx", headers[0], "probes.cu")
    found = list(map(matrix_instruction, (tmp_path / "probes.ptx").read_text().split(".entry")[1:]))
    assert len(found) == 2 * len(forms)
    assert all(sum(word[0] == "@" for word in words) >= 14 for words in found)
    assert found[::2] == found[1::2]
