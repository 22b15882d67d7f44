"""A GPU's export has one copy of each kernel, and only the parts of it that its steps use."""

import re

import numpy as np
import pytest
from exports import KINDS, Export, random_problem, run
from support import seeds

from einsmith.bench.suites import suite
from einsmith.export import gpu_source
from einsmith.frontends.presets import LAYOUTS, in_variant, read_problem
from einsmith.frontends.problem import parse_sizes
from einsmith.runtime.targets import gpu_named
from einsmith.toolchain.compilers import zig_tool


def exported(folder, problem, dtype, target, dynamic=False):
    folder.mkdir(exist_ok=True)
    Export(folder, problem, dtype, dynamic, gpu_named(target))
    return (folder / ("f.hip" if "hip" in target else "f.cu")).read_text()


def test_steps_share_their_kernels(tmp_path):
    layer = read_problem(
        "transposed-conv", parse_sizes("n=16 c=64 m=64 h=28 w=28 r=3 s=3 stride=2")
    )
    text = exported(tmp_path, layer, "float32", "cuda:sm_80")
    assert text.count("ENTRY void") >= 4
    assert re.findall(r"}; // struct (\w+)", text) in (["Stream", "Tiled"], ["Tiled", "Stream"])


@pytest.mark.parametrize(
    ("dtype", "target", "present", "absent"),
    [
        ("float64", "cuda:sm_90", "f64.f64", "Half Complex ldmatrix tf32.tf32 read_aligned gelu"),
        ("bfloat16", "cuda:sm_90", "bf16.bf16", "mma.sync cp.async.cg Loader f16.f16 WGMMA_64"),
        ("float16", "hip:gfx942", "mfma_f32", "Complex copy_async read_aligned exponential"),
    ],
)
def test_a_product_has_only_what_it_uses(dtype, target, present, absent, tmp_path):
    text = exported(tmp_path, read_problem("ik,kj->ij", dict.fromkeys("ijk", 4096)), dtype, target)
    assert present in text
    assert [word for word in absent.split() if word in text] == []
    assert text.count("\n") < 1020


def any_problem(seed):
    """Returns a problem and its type. Only large problems take most of the kernels' paths."""
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        return random_problem(rng, KINDS[seed // 3 % 4])
    cases = suite("convs" if seed % 3 == 1 else "tccg-all", 0)
    problem = cases[rng.integers(len(cases))].problem
    if seed % 3 == 1:
        problem = in_variant(problem, "input-grad" if seed % 2 else "forward", rng.choice(LAYOUTS))
    return problem, str(rng.choice(["float64", "float32", "float16", "bfloat16"]))


@seeds(1, 40)
def test_trimming_changes_no_instruction(seed, tmp_path, monkeypatch):
    """Registers are numbered as the compiler meets them, so only the instructions are compared."""
    (problem, dtype), target = any_problem(seed + 2), f"cuda:sm_{(90, 80, 90, 75)[seed % 4]}"

    def instructions(folder):
        text = exported(folder, problem, dtype, target, dynamic=seed % 12 == 1)
        command = re.search(r"nvcc .*", text)[0].replace(" -c ", " -ptx ").split()
        assert not run(folder, *command, "-Werror=all-warnings")
        return sorted(re.findall(r"(?m)^\s+(?:@\S+ )?([a-z]\S+)", (folder / "f.ptx").read_text()))

    trimmed = instructions(tmp_path / "trimmed")
    monkeypatch.setattr(gpu_source, "trimmed_alone", lambda text, *_: text)
    assert trimmed == instructions(tmp_path / "whole")


@seeds(1, 60)
def test_clang_finds_nothing_left_unused(seed, tmp_path):
    pytest.importorskip("ziglang")
    chip = ("gfx942", "gfx908")[seed % 2]
    exported(tmp_path, *any_problem(seed), f"hip:{chip}", dynamic=seed % 12 == 0)
    alone = [f"--offload-arch={chip}", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-S"]
    files = [str(tmp_path / "f.hip"), "-o", str(tmp_path / "f.s")]
    zig_tool("clang").run(["-xhip", "-std=c++17", "-O0", "-Wall", "-Werror", *alone, *files])
