"""The source of a plan's kernels, and building them ahead of any call. It needs no GPU."""

from einsmith.planning.plan import Plan
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.source import kernel_source
from einsmith.toolchain import nvrtc


def sources_of(plan: Plan) -> list[str]:
    sources = [kernel_source(x.schedule, plan.policy.fixes_shape) for x in plan.launches]
    return list(dict.fromkeys(sources))


def build_kernels(plan: Plan, device: Device) -> None:
    for source in () if device.gfx else sources_of(plan):  # AMD's kernels are only exported.
        nvrtc.cubin_for(source, device.architecture)
