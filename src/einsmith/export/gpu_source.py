"""Prints an export for a GPU as CUDA or HIP."""

from einsmith.export.code import identifiers_in
from einsmith.export.files import PARTS, render
from einsmith.export.gpu import gpu_driver
from einsmith.export.gpu_features import kernel_assumptions, primitive_assumptions
from einsmith.export.interface import Interface
from einsmith.export.trimming.linking import reached_part, trimmed_alone
from einsmith.planning.target import Policy
from einsmith.targets.gpu.schedule import Fields
from einsmith.targets.gpu.source import primitives_source, print_kernels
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
    families = {schedule.family for schedule in schedules}
    assumed = primitive_assumptions(schedules, interface.device.capability)

    def trim(body: str, each: list[Fields]) -> str:
        return trimmed_alone(body, {"run"}, kernel_assumptions(body, each, assumed))

    values = {
        "interface": interface,
        "driver": driver,
        "needs_hopper": "hopper" in families,
        "tensor_map": files.read("tensor_map.cuh"),
        **print_kernels(schedules, not interface.is_dynamic, trim)._asdict(),
    }

    def rendered(support: str, primitives: str) -> dict[str, str]:
        return {
            ending: render(template, support=support, primitives=primitives, **values)
            for ending, template in _TEMPLATES[runtime].items()
        }

    # A first rendering, with no support and no primitives, shows what the export needs of them.
    needed = set(identifiers_in("".join(rendered("", "").values())))
    names = ("state.h", "launch.cuh", "launch_amd.cuh" if runtime == "hip" else "launch_nvidia.cuh")
    support = "".join(map(files.read, names)).replace("cuda", runtime)  # HIP mirrors CUDA's names.
    primitives = trimmed_alone(primitives_source(interface.device, families), needed, assumed)
    return rendered(reached_part(support, needed), primitives)
