"""Judges HIP kernels by their compiled code, which needs no AMD card."""

from typing import NamedTuple

from einsmith.export.package import export
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import DType
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device
from einsmith.targets.gpu.instructions import instructions_for
from einsmith.targets.gpu.product import GpuProduct
from einsmith.targets.gpu.schedule import GpuSchedule
from einsmith.targets.gpu.target import GpuTarget
from einsmith.toolchain.amdgpu import CompiledKernel, compile_code_object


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
