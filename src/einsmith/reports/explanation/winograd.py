"""Explains a launch of the Winograd kernel."""

from math import prod

from einsmith.reports.explanation.report import Lines, prediction_lines
from einsmith.reports.explanation.schedules import machine_text, prediction_facts, threads_line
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
        "machine": machine_text(machine),
        "method": tiling.name,
        "saving": direct / (tiling.points * prod(tiling.extents)),
        "blocks": dict(zip(("rows", "columns", "K"), schedule.blocks, strict=False)),
        "transformed": [_WHEN[reuse] for reuse in schedule.blocks.reuses],
        "threads": schedule.threads,
        "tasks": schedule.tasks,
        **prediction_facts(schedule),
        "rejected": [],
    }


def winograd_lines(step: Facts) -> Lines:
    yield "method", f"{step['method']}, with {step['saving']:.2f} times fewer multiplications"
    yield "blocks", ", ".join(f"{name} {size}" for name, size in step["blocks"].items())
    yield "operands", "the data is transformed {}, and the filter {}".format(*step["transformed"])
    yield threads_line(step)
    yield from prediction_lines(step)
