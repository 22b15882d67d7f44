"""Explains a call on given arrays, which may be block-sparse."""

from collections.abc import Sequence
from math import prod
from typing import Any

from einsmith.frontends.subscripts import Subscripts
from einsmith.ir.dtypes import name_of
from einsmith.planning.blocks import BlockProducts
from einsmith.reports.explanation.cpu import roofline_for
from einsmith.reports.explanation.plans import explain
from einsmith.reports.explanation.report import Explanation, Lines, Section, prediction_lines
from einsmith.reports.explanation.schedules import seconds_of
from einsmith.reports.facts import Facts
from einsmith.runtime import sparse
from einsmith.runtime.contractions import plan_of
from einsmith.runtime.options import Options
from einsmith.runtime.sparse.contractions import BlockCall
from einsmith.runtime.work import flops_of
from einsmith.targets.cpu.sparse.schedule import SparseSchedule


def explain_call(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options
) -> Explanation:
    if handler := sparse.handler_of(given):
        return _explain_blocks(handler.prepared(subscripts, given, options)[0])
    if plan := plan_of(subscripts, given, options):
        return explain(plan)
    return Explanation.of([("The result is a view, so nothing runs.", [])], {"steps": []})


def _explain_blocks(call: BlockCall) -> Explanation:
    text, _, sizes = call.equation.caption()
    title = f"{text}  {' '.join(f'{x}={n}' for x, n in sizes)}  {name_of(call.dtype)}, block-sparse"
    sections: list[Section] = [(title, [])]
    steps = [_step_facts(step, call) for step in call.steps]
    for facts, launch in zip(
        steps, call.executor.plan.launches if call.executor else (), strict=False
    ):
        facts |= _schedule_facts(launch.schedule)
    for number, facts in enumerate(steps, 1):
        sections.append((f"Step {number}: {facts['statement']}", list(_lines(facts))))
    data: Facts = {"problem": text, "sizes": dict(sizes), "dtype": name_of(call.dtype)}
    data["roofline"] = roofline_for(call.dtype, call.work.place.threads)
    seconds = sum(facts.get("predicted_seconds", 0) for facts in steps)
    return Explanation.of(sections, data | {"predicted_seconds": seconds, "steps": steps})


def _step_facts(step: BlockProducts, call: BlockCall) -> Facts:
    multiply_adds, statement = int(step.multiply_adds.sum()), step.statement
    dense = prod(call.equation.sizes[index] for group in step.groups for index in group)
    return {
        "statement": str(statement),
        "route": "numpy",
        "traffic_bytes": 0,  # NumPy's steps have no prediction.
        "rejected": [],
        "products": len(step.in_a),
        "result_blocks": len(step.c.layout),
        "largest_product": int(step.multiply_adds.max(initial=0)),
        "share_of_dense": multiply_adds / max(1, dense),
        "flops": flops_of(multiply_adds, call.dtype, len(statement.factors) > 1),
    }


def _schedule_facts(schedule: SparseSchedule) -> Facts:
    is_arithmetic = 2 * schedule.arithmetic_cycles > schedule.cycles * schedule.threads
    return {
        "route": "sparse",
        "threads": schedule.threads,
        "tasks": schedule.tasks,
        "predicted_seconds": seconds_of(max(1, schedule.cycles), schedule.machine),
        "traffic_bytes": schedule.traffic_bytes,
        "bound": "arithmetic" if is_arithmetic else "memory and starting each product",
    }


def _lines(step: Facts) -> Lines:
    yield "blocks", f"{step['products']:,} products, summed into {step['result_blocks']:,} blocks"
    share, largest = f"{100 * step['share_of_dense']:.3g}%", f"{step['largest_product']:,}"
    yield "work", f"{share} of the dense product's; the largest block product has {largest} terms"
    if step["route"] == "numpy":
        yield "route", "NumPy, a product at a time, since no kernel takes it"
        return
    yield "route", "our sparse kernel, which runs all the products as one launch"
    yield "threads", f"{step['threads']}, sharing {step['tasks']} task(s) of equal predicted time"
    yield from prediction_lines(step)
