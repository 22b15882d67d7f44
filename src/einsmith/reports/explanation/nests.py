"""Explains a generated loop nest."""

from math import prod

from einsmith.reports.explanation.report import Lines, prediction_lines
from einsmith.reports.explanation.schedules import machine_text, prediction_facts, threads_line
from einsmith.reports.facts import Facts
from einsmith.targets.cpu.nest.schedule import NestSchedule
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.values import Accumulation, Application
from einsmith.units import format_bytes


def nest_facts(schedule: NestSchedule) -> Facts:
    tiling, machine = schedule.tiling, schedule.machine
    own = {name: int(x.bytes) for name, x in tiling.arrays.items() if x.is_own}
    spaces = [
        x.indices.union(x.over if isinstance(x, Accumulation) else ())
        for stage in tiling.stages
        for x in stage.values
        if isinstance(x, Application | Accumulation)
    ]
    return {
        "kernel": "nest",
        "machine": machine_text(machine),
        "blocks": [
            {"index": x.name, "block": x.block, "extent": int(x.extent)} for x in tiling.dimensions
        ],
        "stages": list(map(_stage_facts, tiling.stages)),
        "in_registers": sorted(x for x in schedule.nest.local - own.keys() if "'" not in x),
        "in_tiles": own,
        "threads": schedule.threads,
        "tasks": schedule.tasks,
        "flops": sum(prod(int(tiling.sizes[x]) for x in space) for space in spaces),
        **prediction_facts(schedule),
        "rejected": [],
    }


def _stage_facts(stage: Stage) -> Facts:
    return {
        "writes": [x.access.tensor for x in stage.writes],
        "loops": list(stage.indices),
        "vectors_along": stage.vector,
        "unrolled": {index: count for index, count in stage.copies.items() if count > 1},
    }


def nest_lines(step: Facts) -> Lines:
    yield "route", f"a generated loop nest, on {step['machine']}"
    if cuts := [f"{x['index']} {x['block']}/{x['extent']}" for x in step["blocks"]]:
        yield "tile", " x ".join(cuts)
    for at, stage in enumerate(step["stages"]):
        parts = [f"loops {', '.join(stage['loops'])}"] * bool(stage["loops"])
        parts += [f"vectors along {stage['vectors_along']}"] * bool(stage["vectors_along"])
        unrolled = ", ".join(f"{index} by {count}" for index, count in stage["unrolled"].items())
        parts += [f"unrolls {unrolled}"] * bool(unrolled)
        yield "" if at else "stages", f"{', '.join(stage['writes'])}: {'; '.join(parts) or 'once'}"
    if step["in_registers"]:
        yield "registers", ", ".join(step["in_registers"])
    if own := step["in_tiles"]:
        yield "own tiles", f"{', '.join(own)}: {format_bytes(sum(own.values()))} for each thread"
    yield threads_line(step)
    yield from prediction_lines(step)
