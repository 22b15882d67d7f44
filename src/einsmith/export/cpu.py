"""Plans an export for a CPU, and prints the plan of each of its steps."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from einsmith.export.code import Code, Remarked, initialiser
from einsmith.export.driver import Driver
from einsmith.export.interface import Interface
from einsmith.export.steps import Body, Layouts
from einsmith.integers import ceil_div
from einsmith.ir import Fused, Sizes, Statement
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import guided
from einsmith.planning.fused_view import FusedView
from einsmith.planning.view import Axis, View, origin_of
from einsmith.runtime.plans import FusedStep, OnCpu, Scheduler, Step
from einsmith.runtime.programs.padding import slab_blocks
from einsmith.runtime.programs.plans import prepare
from einsmith.runtime.programs.prices import cycles_of, has_windows, route
from einsmith.runtime.programs.routes import prepare_for_cpu
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule
from einsmith.targets.cpu.schedule import CpuSchedule

# A reduction is cut finely where that is cheap, since the code may meet many more threads.
_MOST_PARTS, _MOST_PARTS_BYTES = 256, 64 << 10


def drive(interface: Interface, threads: int) -> Driver:
    if interface.is_dynamic:
        prepared = prepare(
            interface.workload,
            {},
            lambda x: cycles_of(guided(x), threads, joins=False),
            has_fixed_sizes=False,
        )
    else:
        prepared = prepare_for_cpu(interface.workload, {}, threads, joins=False)
    return Driver(interface, prepared, _Cpu(threads, interface.is_dynamic), _Cpu(threads, True))


def axes_of(schedule: CpuSchedule | CpuFusedSchedule) -> list[Axis]:
    """In the order of the plan."""
    if isinstance(schedule, CpuSchedule):
        return [axis for group in schedule.groups for axis in group.axes]
    return [
        axis for split in schedule.term_groups for *_, depth in split.terms for axis, _ in depth
    ]


class _Cpu:
    """A schedule is chosen for the guides, and then given the axes that have run-time extents."""

    call = "es_step_{}((es_tensors){{"

    def __init__(self, threads: int, is_dynamic: bool) -> None:
        self._threads, self.is_dynamic = threads, is_dynamic

    def route(
        self, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> tuple[Statement, dict[str, int] | None]:
        may_slide = has_windows(statement) and not self.is_dynamic
        if may_slide and (windowed := route(statement, sizes, layouts, self._threads).windowed):
            return windowed, None
        if not any(factor.bounded for factor in statement.factors):
            return statement, None
        return statement, slab_blocks(*guided((statement, sizes, layouts)), self._threads)

    def scheduler(self, layouts: Layouts, sizes: Sizes) -> Scheduler[CpuSchedule]:
        return Scheduler(layouts, sizes, self)

    def schedule(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> CpuSchedule:
        chosen = OnCpu(self._threads).schedule(statement, guided(view), layouts, adds_parts)
        assert chosen
        if view == chosen.view or view.bounds:
            return chosen
        own = {axis.indices: axis for axis in view.axes}
        groups = [x._replace(axes=tuple(own[y.indices] for y in x.axes)) for x in chosen.groups]
        return replace(chosen, view=view, groups=tuple(groups))

    def fuse(self, statement: Fused, view: FusedView) -> CpuFusedSchedule:
        chosen = OnCpu(self._threads).fuse(statement, guided(view))
        splits = []
        for split in chosen.term_groups:
            terms = []
            for number, b, depth in split.terms:
                own = {axis.indices: axis for axis in view.products[number].depth}
                terms.append((number, b, tuple((own[x.indices], block) for x, block in depth)))
            splits.append(split._replace(terms=tuple(terms)))
        tiles = prod(ceil_div(int(view.extents[at]), chosen.blocks[at]) for at in view.reduced)
        parts = min(tiles, _MOST_PARTS, _MOST_PARTS_BYTES // int(view.part_bytes))
        return replace(
            chosen, view=view, term_groups=tuple(splits), k_splits=max(parts, chosen.k_splits)
        )

    def body(self, step: Step[Any] | FusedStep, layouts: Layouts, adds: str) -> Body:
        schedule, code = step.schedule, Code()
        assert schedule
        fields = schedule.fields()
        names = [axis.name for axis in axes_of(schedule)]
        fields["axes"] = list(map(Remarked, fields["axes"], names))
        if isinstance(step, FusedStep):
            accesses = [*step.statement.reads, *step.statement.outputs]
            guide, more = _fused_guide(schedule), []
            _remark_on_fused(fields, step, schedule)
        else:
            statement = step.statement
            operands = [statement.factors[0], statement.factors[-1]][
                :: -1 if schedule.swapped else 1
            ]
            accesses = [*operands, statement.output, *statement.extras]
            guide, more = _guide(schedule), [adds]
        origins = [origin_of(x, layouts[x.tensor].strides) for x in accesses]
        code.add("static es_kept kept;")
        code.add(f"static const es_guide guide = {initialiser(guide, column=30)};")
        code.add_list("const int64_t origins[] = {", origins, "};")
        code.add(f"plan p = {initialiser(fields, column=9)};")
        code.add_list(
            "launch(", ["&p", "&guide", "tensors", "origins", *more, "&kept"], ", state);"
        )
        return Body(str(code), accesses)


def _rounded(cycles: float) -> float:
    return float(f"{cycles:.2g}")


def _guide(schedule: CpuSchedule) -> dict[str, Any]:
    return {
        "cycles": _rounded(schedule.estimate.cycles),
        "multiply_adds": _rounded(prod(int(axis.extent) for axis in axes_of(schedule))),
        "blocks": [
            prod(ceil_div(int(x.extent), y) for x, y in zip(group.axes, group.blocks, strict=True))
            for group in schedule.groups
        ],
    }


def _fused_guide(schedule: CpuFusedSchedule) -> dict[str, Any]:
    view = guided(schedule.view)
    work = _rounded(view.multiply_adds + prod(view.extents))
    return {"cycles": _rounded(schedule.estimate.cycles), "multiply_adds": work}


def _remark_on_fused(fields: dict[str, Any], step: FusedStep, schedule: CpuFusedSchedule) -> None:
    order = ", ".join(schedule.view.indices[at] for at in schedule.order)
    fields["space"]["extent"] = Remarked(fields["space"]["extent"], order)
    terms = [term for each in step.statement.sums for term in each.terms]
    numbers = [number for split in schedule.term_groups for number, *_ in split.terms]
    for term, number in zip(fields["terms"], numbers, strict=False):
        term["tensors"] = Remarked(term["tensors"], " * ".join(map(str, terms[number].factors)))
