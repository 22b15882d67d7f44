"""The parts of an explanation that every target has."""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

from einsmith.ir.dtypes import name_of
from einsmith.planning.view import C, View
from einsmith.runtime.plans import FusedStep, Plan, S
from einsmith.units import format_bytes, format_seconds

Facts = dict[str, Any]
Lines = Iterator[tuple[str, str]]

_VIEW_GROUPS = ("batch", "m", "n", "k")


class Explanation(str):
    """A plan in words; `data` has the same facts for programs. Neither is a stable interface."""

    data: Facts

    def __repr__(self) -> str:
        return str(self)


def report(
    problem: str,
    plan: Plan[S],
    heading: Facts,
    kernel_facts: Callable[[int], Facts],
    kernel_lines: Callable[[Facts], Lines],
    notes: Iterable[str] = (),
) -> Explanation:
    steps: list[Facts] = []
    sizes = " ".join(f"{index}={extent}" for index, extent in plan.own_sizes.items())
    dtype = name_of(plan.layouts[plan.outputs[0]].dtype)
    lines = [problem.strip() + ("\n" if "[" in problem else "  ") + f"{sizes}  {dtype}", *notes]
    for at, step in enumerate(plan.steps):
        facts: Facts = {"statement": str(step.statement), "route": step.route_name}
        if isinstance(step, FusedStep):
            facts |= kernel_facts(at)
            rows = list(kernel_lines(facts))
        elif step.schedule is None:
            facts["reason"] = step.route.value
            rows = [("route", step.route.value)]
        else:
            facts |= _view_facts(plan.as_planned(at)[1]) | kernel_facts(at)
            rows = list(kernel_lines(facts))
        steps.append(facts)
        lines += [
            "",
            f"Step {at + 1}: " + _wrapped(step.statement),
            *(f"  {x:<10} {text}" for x, text in rows),
        ]
    explanation = Explanation("\n".join(lines))
    explanation.data = {
        "problem": problem,
        "sizes": dict(plan.own_sizes),
        "dtype": dtype,
        **heading,
        "predicted_seconds": sum(step.get("predicted_seconds", 0) for step in steps),
        "steps": steps,
    }
    return explanation


def _wrapped(statement: object) -> str:
    """A fused statement has several lines, and a long sum gets a line for each term."""
    lines = [
        x.replace(") + ", ")\n  + ").replace(") - ", ")\n  - ") if len(x) > 200 else x
        for x in str(statement).splitlines()
    ]
    return "\n".join(lines).replace("\n", "\n        ")


def _view_facts(view: View) -> Facts:
    groups = {
        name: {axis.name: axis.extent for axis in reversed(getattr(view, name))}
        for name in _VIEW_GROUPS
    }
    return {"view": groups, "flops": flops_of(view)}


def flops_of(view: View) -> int:
    is_complex = view.dtypes[C].kind == "c"
    return view.multiply_adds * ((8 if is_complex else 2) if view.has_b else 1 + is_complex)


def view_text(step: Facts) -> str:
    groups = [
        f"{name.upper() if len(name) == 1 else name} = {prod(axes.values())} ({', '.join(axes)})"
        for name, axes in step["view"].items()
        if axes
    ]
    return ", ".join(groups) or "one element"


def prediction_lines(step: Facts) -> Lines:
    seconds = step["predicted_seconds"]
    rate, traffic = step["flops"] / seconds / 1e9, format_bytes(step["traffic_bytes"])
    speed = f"{rate:.3g} GFLOP/s" if rate < 1000 else f"{rate / 1000:.3g} TFLOP/s"
    yield "predicted", f"{format_seconds(seconds)}, {speed}, {traffic} of traffic"
    yield "bound by", step["bound"]


def verdict(other: Facts, step: Facts) -> str:
    ratio = other["predicted_seconds"] / step["predicted_seconds"]
    return f"{ratio:.2f}x the time, bound by {other['bound']}"
