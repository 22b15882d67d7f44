"""Prints an export for a GPU as CUDA or HIP."""

from einsmith.export.files import PARTS, render
from einsmith.export.gpu import gpu_driver
from einsmith.export.interface import Interface
from einsmith.planning.target import Policy
from einsmith.targets.gpu.pruning import without_unused
from einsmith.targets.gpu.source import PrintedKernels, print_kernels
from einsmith.targets.includes import Includer

_TEMPLATES = {
    "cuda": {".cu": "cuda.cu"},
    "hip": {".hip": "kernels.hip", "_launch.hip": "launch.hip"},
}


def gpu_sources(interface: Interface, policy: Policy) -> dict[str, str]:
    """Returns each file's text, by the end of its name."""
    assert interface.device
    driver, runtime, files = gpu_driver(interface, policy), interface.runtime, Includer(PARTS)
    schedules = [launch.step.schedule for launch in driver.launches]
    values = {
        "interface": interface,
        "driver": driver,
        "needs_hopper": any(schedule.family == "hopper" for schedule in schedules),
        "parts": {name: files.read(name) for name in ("pad.cuh", "tensor_map.cuh")},
    }

    def rendered(support: str, kernels: PrintedKernels) -> dict[str, str]:
        return {
            ending: render(template, support=support, kernels=kernels, **values)
            for ending, template in _TEMPLATES[runtime].items()
        }

    # A first rendering, with no support and no kernels, shows what the export needs of them.
    own = "".join(rendered("", PrintedKernels("", [""] * len(schedules))).values())
    names = ("state.h", "launch.cuh", "launch_amd.cuh" if runtime == "hip" else "launch_nvidia.cuh")
    support = "".join(map(files.read, names)).replace("cuda", runtime)  # HIP mirrors CUDA's names.
    kernels = print_kernels(schedules, not interface.is_dynamic, interface.device, own)
    return rendered(without_unused(support, own), kernels)
