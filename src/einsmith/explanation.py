"""Says what a plan will do, and why: the text and data behind `explain` and `einsum_path`."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from einsmith.frontends.equation import RESULT, Equation
from einsmith.ir.dtypes import name_of
from einsmith.planning.order import Strategy, as_steps
from einsmith.planning.pairwise import plan_path
from einsmith.planning.view import A, B, C, View
from einsmith.runtime.plans import Plan, Step
from einsmith.targets.cpu.choose import all_schedules
from einsmith.targets.cpu.schedule import Group, Schedule
from einsmith.units import format_bytes, format_seconds

_VIEW_GROUPS = ("batch", "m", "n", "k")


class Explanation(str):
    """A plan in words; `data` has the same facts for programs. Neither is a stable interface."""

    data: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)


def explain(problem: str, plan: Plan, threads: int, has_kernels: bool = True) -> Explanation:
    steps = [_step_facts(step, threads) for step in plan.steps]
    data = {
        "problem": problem,
        "sizes": dict(plan.equation.sizes),
        "dtype": name_of(plan.layouts[RESULT].dtype),
        "target": "cpu",
        "predicted_seconds": sum(step.get("predicted_seconds", 0) for step in steps),
        "has_kernels": has_kernels,
        "steps": steps,
    }
    explanation = Explanation("\n".join(_lines(data)))
    explanation.data = data
    return explanation


def _step_facts(step: Step, threads: int) -> dict[str, Any]:
    facts: dict[str, Any] = {"statement": str(step.statement), "route": step.route_name}
    if (chosen := step.schedule) is None:
        return facts | {"reason": step.route.value}
    view = chosen.view
    names = [factor.tensor for factor in step.statement.reads]
    others = [x for x in all_schedules(view, chosen.machine, threads) if _idea(x) != _idea(chosen)]
    return facts | {
        "machine": f"{chosen.machine.name}, {chosen.machine.isa.name}",
        "view": {
            name: {axis.name: axis.extent for axis in reversed(getattr(view, name))}
            for name in _VIEW_GROUPS
        },
        "flops": flops_of(view),
        **_schedule_facts(chosen, names),
        "rejected": [_schedule_facts(other, names) for other in others],
    }


def flops_of(view: View) -> int:
    is_complex = view.dtypes[C].kind == "c"
    return view.multiply_adds * ((8 if is_complex else 2) if view.has_b else 1 + is_complex)


def _idea(schedule: Schedule) -> tuple[Any, ...]:
    """What tells one candidate from another."""
    vectors = schedule.groups[schedule.vector_group]
    return schedule.family, schedule.swapped, [axis.indices for axis in vectors.axes[:1]]


def _schedule_facts(schedule: Schedule, operand_names: list[str]) -> dict[str, Any]:
    lanes = schedule.groups[schedule.vector_group]
    a, b, _ = schedule.tensors
    reads = {a: schedule.access[A], b: schedule.access[B]}
    hertz = schedule.machine.gigahertz * 1e9
    return {
        "kernel": schedule.family,
        "vectors_along": [axis.name for axis in lanes.axes[: lanes.run_rank]],
        "tile": list(schedule.tile) if schedule.family == "packed" else None,
        "blocks": {group.name: _digits(group) for group in schedule.groups if group.axes},
        "operands": {
            name: reads[at].name.lower().replace("_", " ") for at, name in enumerate(operand_names)
        },
        "threads": schedule.threads,
        "tasks": prod(group.parts for group in schedule.groups),
        "predicted_seconds": schedule.cycles / hertz,
        "traffic_bytes": round(schedule.estimate.traffic_bytes),
        "bound": schedule.estimate.bound,
    }


def _digits(group: Group) -> list[dict[str, Any]]:
    return [
        {"index": axis.name, "block": block, "extent": axis.extent}
        for axis, block in zip(group.axes, group.blocks, strict=True)
    ]


def _lines(data: dict[str, Any]) -> Iterator[str]:
    sizes = " ".join(f"{index}={extent}" for index, extent in data["sizes"].items())
    yield f"{data['problem']}  {sizes}  {data['dtype']}"
    if not data["has_kernels"]:
        yield "No kernel could be built, so NumPy runs these steps instead; see `einsmith doctor`."
    for number, step in enumerate(data["steps"], 1):
        yield ""
        yield f"Step {number}: {step['statement']}"
        for label, text in _step_lines(step):
            yield f"  {label:<10} {text}"


def _step_lines(step: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "kernel" not in step:
        yield "route", step["reason"]
        return
    yield "route", f"our {step['kernel']} kernel, on {step['machine']}"
    groups = [
        f"{name.upper() if len(name) == 1 else name} = {prod(axes.values())} ({', '.join(axes)})"
        for name, axes in step["view"].items()
        if axes
    ]
    yield "view", ", ".join(groups) or "one element"
    yield "tile", _tile_text(step)
    for at, (name, digits) in enumerate(step["blocks"].items()):
        cuts = [f"{digit['index']} {digit['block']}/{digit['extent']}" for digit in digits]
        yield "" if at else "blocks", f"{name}: {' x '.join(cuts)}"
    yield "operands", ", ".join(f"{name} {how}" for name, how in step["operands"].items())
    yield "threads", f"{step['threads']}, sharing {step['tasks']} task(s)"
    seconds = step["predicted_seconds"]
    rate, traffic = step["flops"] / seconds / 1e9, format_bytes(step["traffic_bytes"])
    yield "predicted", f"{format_seconds(seconds)}, {rate:.3g} GFLOP/s, {traffic} of traffic"
    yield "bound by", step["bound"]
    for at, other in enumerate(step["rejected"]):
        ratio = other["predicted_seconds"] / seconds
        verdict = f"{ratio:.2f}x the time, bound by {other['bound']}"
        yield "" if at else "rejected", f"{other['kernel']}, {_tile_text(other)}: {verdict}"


def _tile_text(facts: dict[str, Any]) -> str:
    along = f"vectors along {', '.join(facts['vectors_along']) or 'one element'}"
    return "{} rows x {} {}".format(*facts["tile"], along) if facts["tile"] else along


def describe_path(equation: Equation, strategy: Strategy) -> tuple[list[tuple[int, ...]], str]:
    """The steps in NumPy's form, and a table of them."""
    count, sizes, anything = len(equation.inputs), equation.sizes, np.dtype(float)
    statement = equation.statement([anything] * count, [False] * count, anything)
    network, path = plan_path(statement, sizes, strategy)
    steps = as_steps(path, count)

    def spelled(number: int) -> str:
        indices = sorted(network.tensors[number])
        return ("" if all(map(str.isalpha, indices)) else " ").join(indices)

    rows = [f"{'step':<12} {'multiply-adds':>14} {'elements':>14}  indices"]
    total = 0
    for step, (first, second) in zip(steps, path, strict=False):
        result = network.join(first, second)
        work = prod(sizes[index] for index in network.tensors[first] | network.tensors[second])
        elements = prod(sizes[index] for index in network.tensors[result])
        total += work
        indices = f"{spelled(first)},{spelled(second)}->{spelled(result)}"
        rows.append(f"{step!s:<12} {_count(work):>14} {_count(elements):>14}  {indices}")
    naive = _count(prod(sizes.values()))
    rows.append(f"{'total':<12} {_count(total):>14}  (one loop nest has {naive} iterations)")
    return steps, "\n".join(rows)


def _count(number: int) -> str:
    return f"{number:,}" if number < 10**11 else f"about 2^{number.bit_length() - 1}"
