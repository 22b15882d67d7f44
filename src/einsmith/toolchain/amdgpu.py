"""Turns HIP device code into a code object, with the `cc` extra. It needs no ROCm and no GPU."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from einsmith.extras import how_to_install
from einsmith.toolchain.compilers import zig_tool
from einsmith.toolchain.errors import BuildError

REMEDY = how_to_install("cc")


class CompiledKernel(NamedTuple):
    name: str
    assembly: str
    registers: int  # These are one thread's vector registers.
    lds_bytes: int
    spills: int  # This counts both scalar and vector registers.
    scratch_bytes: int

    def count(self, mnemonic: str) -> int:
        """Counts the instructions whose names start with `mnemonic`."""
        return len(re.findall(rf"^\s+{mnemonic}", self.assembly, re.MULTILINE))


class CodeObject(NamedTuple):
    binary: bytes
    kernels: list[CompiledKernel]


def compile_code_object(source: str, architecture: str) -> CodeObject:
    """Compiles HIP source, with any warning as an error.

    Zig's driver cannot find its linker, so this takes three steps.
    """
    clang, linker = zig_tool("clang"), zig_tool("ld.lld")
    if not clang or not linker:
        raise BuildError(f"there is no compiler for AMD's chips; {REMEDY}")
    with tempfile.TemporaryDirectory(prefix="einsmith-") as folder:
        hip, text, code, linked = (f"{folder}/kernel.{x}" for x in ("hip", "s", "o", "hsaco"))
        Path(hip).write_text(source, encoding="utf-8")
        language = ["-xhip", "-std=c++17", "-O3", "-Werror", f"--offload-arch={architecture}"]
        clang.run(
            [*language, "--cuda-device-only", "-nogpulib", "-nogpuinc", "-S", hip, "-o", text]
        )
        clang.run(["--target=amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-c", text, "-o", code])
        linker.run(["-shared", code, "-o", linked])
        return CodeObject(Path(linked).read_bytes(), _kernels(Path(text).read_text("utf-8")))


def _kernels(assembly: str) -> list[CompiledKernel]:
    metadata = assembly.partition(".amdgpu_metadata")[2].partition("\n...")[0]
    return [
        CompiledKernel(
            x[".name"],
            assembly.partition(f"\n{x['.name']}:")[2].partition(".Lfunc_end")[0],
            x[".vgpr_count"],
            x[".group_segment_fixed_size"],
            x[".vgpr_spill_count"] + x[".sgpr_spill_count"],
            x[".private_segment_fixed_size"],
        )
        for x in yaml.safe_load(metadata)["amdhsa.kernels"]
    ]
