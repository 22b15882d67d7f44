"""Compiles HIP device code with the `cc` extra, and judges it. It needs no ROCm and no GPU."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from einsmith.export.package import export
from einsmith.extras import how_to_install
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.instructions import instructions_for
from einsmith.targets.gpu.product import GpuProduct
from einsmith.targets.gpu.schedule import GpuSchedule
from einsmith.targets.gpu.target import GpuTarget
from einsmith.toolchain.compilers import zig_tool
from einsmith.toolchain.errors import BuildError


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
        raise BuildError(f"there is no compiler for AMD's chips; {how_to_install('cc')}")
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


class Proof(NamedTuple):
    kernels: list[CompiledKernel]
    is_tiled: bool  # A product with too little reuse streams instead.
    faults: list[str]

    def count(self, mnemonic: str) -> int:
        return sum(kernel.count(mnemonic) for kernel in self.kernels)


def _allows_wide_loads(product: GpuProduct) -> bool:
    """Tells whether an operand is made of whole, aligned vectors that no window slides along."""
    return any(
        axis
        and product.widths[tensor] * product.itemsizes[tensor] == VECTOR_BYTES
        and axis.extent % product.widths[tensor] == 0
        and not any(axis.moves[at] for at in product.bounds_of(tensor))
        for tensor, axis in zip(product.operands, product.unit_axes, strict=False)
    )


def prove(problem: AnyProblem, dtype: DType, device: Device, allows_tf32: bool = True) -> Proof:
    policy = Policy(fixes_shape=True, allows_tf32=allows_tf32)
    source = export(problem, dtype, device, policy, 1, "f")["f.hip"]
    steps = make_plan(problem.workload(dtype), {}, GpuTarget(device, policy), policy).launches
    tiled = [
        x.schedule.product
        for x in steps
        if isinstance(x.schedule, GpuSchedule) and x.schedule.family == "tiled"
    ]
    proof = Proof(compile_code_object(source, device.gfx).kernels, bool(tiled), [])
    has_matrix_cores = any(x.mfma for product in tiled for x in instructions_for(product, device))
    checks = {
        "no MFMA": has_matrix_cores and not proof.count("v_mfma"),
        "no 16-byte load": any(map(_allows_wide_loads, tiled))
        and not proof.count("global_load_dwordx4"),
        "spills": any(kernel.spills for kernel in proof.kernels),
        "scratch": any(kernel.scratch_bytes for kernel in proof.kernels),
        "too much LDS": any(kernel.lds_bytes > device.shared_bytes for kernel in proof.kernels),
    }
    return proof._replace(faults=[fault for fault, is_found in checks.items() if is_found])
