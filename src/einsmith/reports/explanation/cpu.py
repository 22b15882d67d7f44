"""Explains a plan for the CPU."""

from math import prod
from typing import Any

from einsmith.ir import Fused
from einsmith.ir.dtypes import DType, summed_in
from einsmith.planning.plan import Launch, Plan, tile_threads
from einsmith.reports.explanation.fused import fused_facts, fused_lines
from einsmith.reports.explanation.report import (
    Explanation,
    Lines,
    prediction_lines,
    report,
    verdict,
    view_text,
)
from einsmith.reports.explanation.schedules import (
    machine_text,
    prediction_facts,
    seconds_of,
    threads_line,
)
from einsmith.reports.explanation.winograd import winograd_facts, winograd_lines
from einsmith.reports.facts import Facts
from einsmith.runtime.work import flops_of
from einsmith.targets.cpu.choose import all_schedules, choose
from einsmith.targets.cpu.fused.choose import fused_candidates
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule, TermSide
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import CpuAxisGroup, CpuSchedule
from einsmith.targets.cpu.symmetric.schedule import SymmetricSchedule
from einsmith.targets.cpu.target import CpuTarget
from einsmith.units import format_bytes, format_seconds


def explain_for_cpu(plan: Plan) -> Explanation:
    threads, has_kernels = plan.target.traits.threads, isinstance(plan.target, CpuTarget)
    roofline = roofline_for(plan.layouts[plan.workload.program.outputs[0]].dtype, threads)
    heading = {"target": "cpu", "has_kernels": has_kernels, "roofline": roofline}
    in_tiles = tile_threads(plan.root)
    return report(
        plan, heading, lambda x: _step_facts(1 if x in in_tiles else threads, x), _step_lines
    )


def roofline_for(result_type: DType, threads: int) -> Facts:
    """Returns the rates that the cost model assumes."""
    machine, dtype = this_machine(), summed_in(result_type)
    lanes = machine.isa.vector_bytes / dtype.itemsize * (2 if dtype.kind == "c" else 1)
    gigacycles, memory = machine.gigahertz * threads, machine.costs.memory
    levels = {"memory": memory.dram, "L3": memory.l3, "L2": memory.l2}
    return {
        "machine": f"{machine.name}, {threads} thread(s)",
        "gflops": 2 * machine.costs.core.multiply_adds_per_cycle * lanes * gigacycles,
        "gigabytes_per_second": {x: y.bytes_per_cycle * gigacycles for x, y in levels.items()},
    }


def _step_facts(threads: int, step: Launch) -> Facts:
    chosen = step.schedule
    if step.route == "nest":
        from einsmith.reports.explanation.nests import nest_facts

        return nest_facts(chosen)
    if isinstance(step.statement, Fused):
        return _fused_facts(step.statement, chosen, threads)
    if step.route == "pad":
        return {
            "kernel": "pad",
            "threads": chosen.threads,
            "predicted_seconds": seconds_of(chosen.cycles, this_machine()),
            "traffic_bytes": chosen.view.bytes,
        }
    if step.route == "winograd":
        return winograd_facts(chosen)
    if step.route == "small":
        return _small_facts(chosen)
    if step.route == "symmetric":
        return _symmetric_facts(chosen, threads)
    names = [x.tensor for x in step.accesses[: 1 + chosen.view.has_b]]
    every = all_schedules(chosen.view, this_machine(), threads)
    return {
        "machine": machine_text(chosen.machine),
        **_schedule_facts(chosen, names),
        "rejected": [_schedule_facts(x, names) for x in every if _idea(x) != _idea(chosen)],
    }


def _small_facts(chosen: Any) -> Facts:
    is_memory_bound = 2 * chosen.elements > chosen.cycles * chosen.threads
    return {
        "kernel": "small",
        "machine": machine_text(chosen.machine),
        "threads": chosen.threads,
        "predicted_seconds": seconds_of(chosen.cycles, chosen.machine),
        "traffic_bytes": chosen.elements * chosen.view.dtypes[0].itemsize,
        "bound": "memory" if is_memory_bound else "arithmetic",
        "rejected": [],
    }


def _symmetric_facts(chosen: SymmetricSchedule, threads: int) -> Facts:
    machine, direct = chosen.machine, choose(chosen.view.direct, chosen.machine, threads)
    return {
        "kernel": "symmetric",
        "machine": machine_text(machine),
        "flops": flops_of(chosen.view.direct.multiply_adds, chosen.view.dtype) // 2,
        "is_hermitian": len(set(chosen.view.conjugates)) > 1,
        "square": chosen.square,
        "threads": chosen.threads,
        "tasks": chosen.tasks,
        **prediction_facts(chosen),
        "rejected": [_schedule_facts(direct, ["A", "B"])],
    }


def _fused_facts(fused: Fused, chosen: CpuFusedSchedule, threads: int) -> Facts:
    view, machine = chosen.view, this_machine()

    def predicted(schedule: CpuFusedSchedule) -> Facts:
        return {
            "idea": f"vectors along {view.indices[schedule.order[0]]}",
            **prediction_facts(schedule),
        }

    groups = [
        (
            [at for at, side in enumerate(x.sides) if side == TermSide.ROW],
            [term[0] for term in x.terms],
        )
        for x in chosen.term_groups
    ]
    others = [candidate.schedule() for candidate in fused_candidates(view, machine, threads)]
    return {
        "machine": machine_text(machine),
        **fused_facts(fused, view, chosen.blocks, groups),
        **predicted(chosen),
        "choices": {
            "vectors": f"along {view.indices[chosen.order[0]]}",
            "threads": f"{chosen.threads}, sharing {chosen.kept_parts * chosen.k_splits} tasks",
        },
        "rejected": [predicted(x) for x in others if x.order[0] != chosen.order[0]],
    }


def _idea(schedule: CpuSchedule) -> tuple[Any, ...]:
    """Returns what tells one candidate from another."""
    vectors = schedule.groups[schedule.vector_group]
    along = [axis.indices for axis in vectors.axes[:1]]
    return schedule.family, schedule.swapped, along, schedule.is_wide, schedule.microkernel


def _schedule_facts(schedule: CpuSchedule, operand_names: list[str]) -> Facts:
    lanes = schedule.groups[schedule.vector_group]
    a, b, _ = schedule.tensors
    reads = {
        x: y.name.lower().replace("_", " ") for x, y in zip((a, b), schedule.access, strict=True)
    }
    reads[b] += " once for all calls" if schedule.kept_bytes else ""
    reads[b] += " once in each L3" if schedule.shared_bytes else ""
    return {
        "kernel": schedule.family,
        "vectors_along": [axis.name for axis in lanes.axes[: lanes.run_rank]],
        "instruction": schedule.microkernel.name if schedule.microkernel else None,
        "tile": list(schedule.tile) if any(schedule.tile) else None,
        "blocks": {group.name: _block_facts(group) for group in schedule.groups if group.axes},
        "operands": {name: reads[at] for at, name in enumerate(operand_names)},
        "result": "staged" if schedule.stages_c else "in place",
        "threads": schedule.threads,
        "tasks": prod(group.parts for group in schedule.groups),
        **prediction_facts(schedule),
    }


def _block_facts(group: CpuAxisGroup) -> list[Facts]:
    return [
        {"index": axis.name, "block": block, "extent": axis.extent}
        for axis, block in zip(group.axes, group.blocks, strict=True)
        if axis.indices
    ]


def _step_lines(step: Facts) -> Lines:
    if step["kernel"] == "nest":
        from einsmith.reports.explanation.nests import nest_lines

        yield from nest_lines(step)
        return
    if step["kernel"] == "fused":
        yield from fused_lines(step)
        return
    if step["kernel"] == "pad":
        yield "route", f"our pad kernel, which fills {format_bytes(step['traffic_bytes'])}"
        yield "predicted", format_seconds(step["predicted_seconds"])
        return
    yield "route", f"our {step['kernel']} kernel, on {step['machine']}"
    yield "view", view_text(step)
    if step["kernel"] == "winograd":
        yield from winograd_lines(step)
        return
    if step["kernel"] == "small":
        yield "threads", str(step["threads"])
        yield from prediction_lines(step)
        return
    if step["kernel"] == "symmetric":
        kind, side = "Hermitian" if step["is_hermitian"] else "symmetric", step["square"]
        yield "result", f"{kind}: half is computed, in squares of {side} x {side}, and mirrored"
    else:
        yield from _blocking_lines(step)
    yield threads_line(step)
    yield from prediction_lines(step)
    for at, other in enumerate(step["rejected"]):
        yield (
            "" if at else "rejected",
            f"{other['kernel']}, {_tile_text(other)}: {verdict(other, step)}",
        )


def _blocking_lines(step: Facts) -> Lines:
    yield "tile", _tile_text(step)
    for at, (name, blocks) in enumerate(step["blocks"].items()):
        cuts = [f"{block['index']} {block['block']}/{block['extent']}" for block in blocks]
        yield "" if at else "blocks", f"{name.upper() if name == 'k' else name}: {' x '.join(cuts)}"
    yield "operands", ", ".join(f"{name} {how}" for name, how in step["operands"].items())
    if step["result"] == "staged":
        yield "result", "staged: each block is finished in cache, then written in its own order"


def _tile_text(facts: Facts) -> str:
    along = f"vectors along {', '.join(facts['vectors_along']) or 'one element'}"
    along += f", by {facts['instruction']}" if facts["instruction"] else ""
    return "{} rows x {} {}".format(*facts["tile"], along) if facts["tile"] else along
