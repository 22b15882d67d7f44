"""Targets by name, as `compile`, `explain` and `emit` take them."""

from typing import TYPE_CHECKING

from einsmith.planning.target import Policy, Target
from einsmith.runtime.memory import usable_memory
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu.machine import this_machine

if TYPE_CHECKING:
    from einsmith.targets.cpu.target import CpuTarget
    from einsmith.targets.gpu.devices import Device


def this_cpu(threads: int | None = None) -> "CpuTarget":
    from einsmith.targets.cpu.target import CpuTarget

    return CpuTarget(this_machine(), threads or get_num_threads(), usable_memory())


def target_named(name: str, policy: Policy, threads: int | None = None) -> Target:
    if device := gpu_named(name):
        from einsmith.targets.gpu.target import GpuTarget

        return GpuTarget(device, policy)
    return this_cpu(threads)


def gpu_named(target: str) -> "Device | None":
    """Returns None for the CPU. Plain `cuda` is this machine's first GPU."""
    kind, _, architecture = str(target).lower().partition(":")
    if kind == "cpu" and not architecture:
        return None
    from einsmith.targets.gpu import devices

    if kind == "cuda" and not architecture:
        from einsmith.runtime.gpu.driver import card

        try:
            return card(0).device
        except RuntimeError as error:
            remedy = "To explain or emit a kernel without one, name a target such as 'cuda:sm_90'"
            raise ValueError(f"{error}. {remedy}") from None
    if kind == "cuda" and (device := devices.device_named(architecture)):
        return device
    if kind == "hip" and (device := devices.amd_device_named(architecture)):
        return device
    names = ["cpu", "cuda", *(f"cuda:sm_{capability}" for capability in devices.CAPABILITIES)]
    names += [device.target for device in devices.AMD_DEVICES.values()]
    raise ValueError(f"there is no target {target!r}; the targets are: {', '.join(names)}")
