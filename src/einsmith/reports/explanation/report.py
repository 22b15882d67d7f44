"""The parts of an explanation that every target has."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

from einsmith.extras import how_to_install
from einsmith.ir import Statement
from einsmith.ir.dtypes import name_of, summed_in
from einsmith.planning.plan import Launch, Library, Plan, Transform, steps_in, tile_threads
from einsmith.planning.view import C, View, make_view
from einsmith.reports.explanation.schedules import seconds_of
from einsmith.reports.facts import Facts
from einsmith.runtime.work import flops_of
from einsmith.targets.cpu.machine import this_machine
from einsmith.units import format_bytes, format_flops, format_seconds

Lines = Iterator[tuple[str, str]]
Section = tuple[str, Sequence[tuple[str, str]]]  # It has a title, and rows of a name and a text.

_PICTURE_PIXELS = 640
_MOST_STEPS_SHOWN = 32
_VIEW_GROUPS = ("batch", "m", "n", "k")


class Explanation(str):
    """A plan in words; `data` has the same facts for programs. Neither is a stable interface."""

    data: Facts
    sections: Sequence[Section] = ()

    @staticmethod
    def of(sections: Sequence[Section], data: Facts) -> "Explanation":
        explanation = Explanation(
            "\n\n".join(
                "\n".join([title, *(f"  {name:<10} {text}" for name, text in rows)])
                for title, rows in sections
            )
        )
        explanation.sections, explanation.data = sections, data
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        """A notebook shows the text of one that has no sections."""
        from einsmith.reports import figures, notebook, roofline

        if not self.sections:
            return None
        parts = [notebook.code(title) + notebook.table((), rows) for title, rows in self.sections]
        if roofline.placed_steps(self.data) and figures.can_draw():
            png = figures.picture(partial(roofline.paint, self.data))
            parts.insert(1, notebook.picture(png, "The steps under the roofline", _PICTURE_PIXELS))
        elif roofline.placed_steps(self.data):
            parts.append(notebook.paragraph(f"For a roofline, {how_to_install('plots')}."))
        return notebook.page(*parts)


def report(
    plan: Plan,
    heading: Facts,
    kernel_facts: Callable[[Launch], Facts],
    kernel_lines: Callable[[Facts], Lines],
) -> Explanation:
    """Times and traffic are those of one run of a step. The total counts its repeats."""
    workload, steps = plan.workload, list[Facts]()
    sizes = " ".join(f"{index}={extent}" for index, extent in workload.sizes.items())
    dtype = name_of(plan.layouts[workload.program.outputs[0]].dtype)
    title = workload.text.strip() + ("\n" if "[" in workload.text else "  ") + f"{sizes}  {dtype}"
    sections: list[Section] = [(title, [])]
    sharing = tile_threads(plan.root)
    for step in plan.set_up.steps if plan.set_up else ():
        sections.append((f"Set-up, once for the constants: {step.statement}", ()))
    for number, (step, repeats) in enumerate(steps_in(plan.root), 1):
        facts: Facts = {"statement": str(step.statement), "route": step.route, "repeats": repeats}
        if isinstance(step, Library):
            facts["reason"] = step.reason.value
            rows = [("route", step.reason.value)]
            if isinstance(transform := step.statement, Transform):
                facts |= _fft_facts(plan, transform)
                rows.append(("transform", "{lines:,} line(s) of {length:,} points".format(**facts)))
                rows.append(("predicted", format_seconds(facts["predicted_seconds"])))
        else:
            is_product = isinstance(step.statement, Statement) and step.route not in ("pad", "nest")
            facts |= _view_facts(as_planned(plan, step)[1]) if is_product else {}
            facts |= kernel_facts(step)
            rows = list(kernel_lines(facts))
        facts["loop_threads"] = threads = min(repeats, sharing.get(step, 1))
        loop = "in a loop over tiles" + f" that {threads} threads share" * (threads > 1)
        rows += [("repeated", f"{repeats:,} times, {loop}")] * (repeats > 1)
        steps.append(facts)
        sections.append((f"Step {number}: {_wrapped(step.statement)}", rows))
    seconds = [x.get("predicted_seconds", 0) * x["repeats"] / x["loop_threads"] for x in steps]
    if len(steps) > _MOST_STEPS_SHOWN:
        sections[-len(steps) :] = _slowest(sections[-len(steps) :], seconds)
    data: Facts = {
        "problem": workload.text,
        "sizes": dict(workload.sizes),
        "dtype": dtype,
        **heading,
        "predicted_seconds": sum(seconds),
        "steps": steps,
        "must_be_finite": sorted(plan.must_be_finite),
        "tuned_steps": plan.tuned_steps,
    }
    if tensors := " or ".join(data["must_be_finite"]):
        sections.append(
            (f"Slower steps take over if there is an infinity or a NaN in {tensors}.", ())
        )
    if plan.tuned_steps:
        sections.append((f"Tuning overruled the cost model in {plan.tuned_steps} step(s).", ()))
    return Explanation.of(sections, data)


def _fft_facts(plan: Plan, transform: Transform) -> Facts:
    length = max(plan.sizes[index] for index in transform.along)
    lines = prod(plan.sizes[x] for x in transform.output.indices if x not in transform.along)
    real = min(transform.output.dtype, transform.factors[0].dtype, key=lambda x: x.kind == "c")
    cycles = plan.target.fft_cycles(length, lines, lines, summed_in(real))
    seconds = seconds_of(cycles, this_machine())
    return {"length": length, "lines": lines, "predicted_seconds": seconds}


def as_planned(plan: Plan, launch: Launch) -> tuple[Statement, View]:
    """Returns a product as its target saw it, which for a split-K sum is before the split."""
    statement = launch.statement if launch.adds_parts else launch.source or launch.statement
    assert isinstance(statement, Statement)
    if not statement.terms:  # It is a product in a semiring.
        return statement, launch.schedule.view
    return statement, make_view(statement, plan.sizes, plan.layouts)


def _slowest(sections: list[Section], seconds: list[float]) -> list[Section]:
    ranked = sorted(range(len(seconds)), key=lambda at: -seconds[at])
    shown, others = ranked[: _MOST_STEPS_SHOWN // 2], ranked[_MOST_STEPS_SHOWN // 2 :]
    together = format_seconds(sum(seconds[at] for at in others))
    title = f"{len(others)} quicker steps, which the data and --json list"
    return [*(sections[at] for at in sorted(shown)), (title, [("predicted", f"{together} in all")])]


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
    return {"view": groups, "flops": flops_of(view.multiply_adds, view.dtypes[C], view.has_b)}


def view_text(step: Facts) -> str:
    groups = [
        f"{name.upper() if len(name) == 1 else name} = {prod(axes.values())} ({', '.join(axes)})"
        for name, axes in step["view"].items()
        if axes
    ]
    return ", ".join(groups) or "one element"


def prediction_lines(step: Facts) -> Lines:
    seconds = step["predicted_seconds"]
    speed, traffic = format_flops(step["flops"] / seconds), format_bytes(step["traffic_bytes"])
    yield "predicted", f"{format_seconds(seconds)}, {speed}, {traffic} of traffic"
    yield "bound by", step["bound"]


def verdict(other: Facts, step: Facts) -> str:
    ratio = other["predicted_seconds"] / step["predicted_seconds"]
    cause = f"but {other['drawback']}" if "drawback" in other else f"bound by {other['bound']}"
    return f"{ratio:.2f}x the time, {cause}"
