"""Explains a launch of the Winograd kernel."""

from math import prod

from einsmith.reports.explanation.report import Lines, prediction_lines
from einsmith.reports.facts import Facts
from einsmith.targets.cpu.winograd.schedule import Reuse, WinogradSchedule

_WHEN = {
    Reuse.EACH_TIME: "a block at a time",
    Reuse.KEPT: "once by each thread",
    Reuse.CONSTANT: "once, in the set-up",
}


def winograd_facts(schedule: WinogradSchedule) -> Facts:
    tiling, view, machine = schedule.tiling, schedule.view, schedule.machine
    direct = view.multiply_adds * (4 if view.dtypes[0].kind == "c" else 1)
    return {
        "kernel": "winograd",
        "machine": f"{machine.name}, {machine.isa.name}",
        "method": tiling.name,
        "saving": direct / (tiling.points * prod(tiling.extents)),
        "blocks": dict(zip(("rows", "columns", "K"), schedule.blocks, strict=False)),
        "transformed": [_WHEN[reuse] for reuse in schedule.blocks.reuses],
        "threads": schedule.threads,
        "tasks": schedule.tasks,
        "predicted_seconds": schedule.cycles / machine.gigahertz / 1e9,
        "traffic_bytes": round(schedule.estimate.traffic_bytes),
        "bound": schedule.estimate.bound,
        "rejected": [],
    }


def winograd_lines(step: Facts) -> Lines:
    yield "method", f"{step['method']}, with {step['saving']:.2f} times fewer multiplications"
    yield "blocks", ", ".join(f"{name} {size}" for name, size in step["blocks"].items())
    yield "operands", "the data is transformed {}, and the filter {}".format(*step["transformed"])
    yield "threads", f"{step['threads']}, sharing {step['tasks']} task(s)"
    yield from prediction_lines(step)
