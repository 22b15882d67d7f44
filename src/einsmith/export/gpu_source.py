"""Prints an export for a GPU as CUDA or HIP."""

from typing import Any

from einsmith.export.files import PARTS, render
from einsmith.export.gpu import gpu_driver
from einsmith.export.interface import Interface
from einsmith.planning.target import Policy
from einsmith.targets.gpu.source import common_source, own_source
from einsmith.targets.includes import Includer


def gpu_sources(interface: Interface, policy: Policy) -> dict[str, str]:
    """Returns each file's text, by the end of its name."""
    assert interface.device
    driver = gpu_driver(interface, policy)
    schedules: list[Any] = [launch.step.schedule for launch in driver.launches]
    needs_hopper = any(schedule.family == "hopper" for schedule in schedules)
    parts, runtime = Includer(PARTS), interface.runtime
    values = {
        "interface": interface,
        "driver": driver,
        "part": lambda name: parts.read(name).replace("cuda", runtime),  # HIP mirrors CUDA's names
        "common": common_source(interface.device, needs_hopper).strip(),
        "needs_hopper": needs_hopper,
        "slab_rank": driver.slab_rank,
        "kernels": [
            own_source(schedule, not interface.is_dynamic).strip() for schedule in schedules
        ],
    }
    templates = (
        {".hip": "kernels.hip", "_launch.hip": "launch.hip"}
        if runtime == "hip"
        else {".cu": "cuda.cu"}
    )
    return {ending: render(template, **values) for ending, template in templates.items()}
