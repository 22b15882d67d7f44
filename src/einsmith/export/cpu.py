"""Plans an export for a CPU, and prints the plan of each of its steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from einsmith.export.code import Code, Remarked, initialiser
from einsmith.export.cpu_nests import nest_body
from einsmith.export.driver import Body, Dialect, Driver
from einsmith.export.interface import Interface
from einsmith.frontends.workload import Workload
from einsmith.integers import ceil_div
from einsmith.ir import Fused, Statement
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import guided
from einsmith.planning.fused_view import FusedView
from einsmith.planning.plan import Launch, steps_in
from einsmith.planning.planner import make_plan
from einsmith.planning.symmetry import SymmetricView
from einsmith.planning.target import ALWAYS_KERNELS, Policy, Traits
from einsmith.planning.view import Axis, View
from einsmith.runtime.memory import usable_memory
from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import CpuSchedule
from einsmith.targets.cpu.target import CpuTarget

# A reduction is cut finely where that is cheap, since the code may meet many more threads.
_MOST_PARTS, _MOST_PARTS_BYTES = 256, 64 << 10
# Loops may be 10% slower than a kernel. The model is a little harder on them than timings are.
_WORTH_OF_BREVITY = 1.15


def drive(interface: Interface, threads: int, numbers: Iterator[int]) -> Driver:
    host = this_machine()
    machine = replace(
        host, microkernels=tuple(x for x in host.microkernels if x.macros is not None)
    )
    fixed, late = (
        _ExportedCpu(machine, threads, usable_memory(), is_dynamic=x) for x in (False, True)
    )
    policy = ALWAYS_KERNELS._replace(fixes_shape=not interface.is_dynamic)
    target = late if interface.is_dynamic or interface.strides else fixed
    short = _ExportedCpu(machine, threads, usable_memory(), only_nests=True)
    is_alone = target is fixed and not (interface.suffix or interface.scales)
    if is_alone and _is_as_fast(interface.workload, short, fixed, policy):
        target = late = short
    dialect = Dialect("es_step_{}((es_tensors){{", _body, late)
    return Driver(interface, target, policy, dialect, numbers)


def _is_as_fast(workload: Workload, short: CpuTarget, usual: CpuTarget, policy: Policy) -> bool:
    """Whether one product can run as generated loops, which are far shorter than a kernel."""
    *others, last = workload.program.statements
    if len(last.factors) != 2 or any(x.terms or x.is_general for x in others):
        return False
    plans = [make_plan(workload, {}, target, policy) for target in (short, usual)]
    cycles = [
        sum(x.schedule.cycles * n for x, n in steps_in(plan.root) if isinstance(x, Launch))
        for plan in plans
    ]
    return plans[0].route == "nest" and cycles[0] <= _WORTH_OF_BREVITY * cycles[1]


def axes_of(schedule: CpuSchedule | CpuFusedSchedule) -> list[Axis]:
    """Returns the axes in the order in which the C plan lists them."""
    if isinstance(schedule, CpuSchedule):
        return [axis for group in schedule.groups for axis in group.axes]
    return [
        axis for split in schedule.term_groups for *_, k_axes in split.terms for axis, _ in k_axes
    ]


@dataclass(frozen=True)
class _ExportedCpu(CpuTarget):
    """A schedule is chosen for the guides, and then given the axes that have run-time extents."""

    is_dynamic: bool = False
    only_nests: bool = False

    @cached_property
    def traits(self) -> Traits:
        traits = super().traits._replace(library=None, has_semirings=False)
        late = traits._replace(
            has_fixed_sizes=False, rewrites_convolutions=False, joined_cycles=None
        )
        short = traits._replace(only_nests=True, rewrites_convolutions=False)
        return late if self.is_dynamic else short if self.only_nests else traits

    def symmetric(self, view: SymmetricView) -> None:
        return None

    def schedule(
        self, statement: Statement, view: View, layouts: Layouts, may_split: bool
    ) -> CpuSchedule:
        chosen = super().schedule(statement, guided(view), layouts, may_split)
        assert isinstance(chosen, CpuSchedule)
        if view == chosen.view or view.bounds:
            return chosen
        own = {axis.indices: axis for axis in view.axes}
        groups = [x._replace(axes=tuple(own[y.indices] for y in x.axes)) for x in chosen.groups]
        return replace(chosen, view=view, groups=tuple(groups))

    def small(self, statement: Statement, view: View) -> None:
        """An export is planned once, so it gains nothing from a kernel that plans itself."""

    def fuse(self, statement: Fused, view: FusedView) -> CpuFusedSchedule:
        chosen = super().fuse(statement, guided(view))
        splits = []
        for split in chosen.term_groups:
            terms = []
            for number, b, k_axes in split.terms:
                own = {axis.indices: axis for axis in view.products[number].k_axes}
                terms.append((number, b, tuple((own[x.indices], block) for x, block in k_axes)))
            splits.append(split._replace(terms=tuple(terms)))
        tiles = prod(ceil_div(int(view.extents[at]), chosen.blocks[at]) for at in view.reduced)
        parts = min(tiles, _MOST_PARTS, _MOST_PARTS_BYTES // int(view.part_bytes))
        return replace(
            chosen, view=view, term_groups=tuple(splits), k_splits=max(parts, chosen.k_splits)
        )


def _body(launch: Launch, layouts: Layouts) -> Body:
    schedule, statement, accesses = launch.schedule, launch.statement, list(launch.accesses)
    if launch.route == "nest":
        return nest_body(launch)
    code, fields = Code(), schedule.fields()
    fields["axes"] = list(map(Remarked, fields["axes"], [x.name for x in axes_of(schedule)]))
    if isinstance(statement, Fused):
        guide, more = _fused_guide(schedule), []
        _remark_on_fused(fields, statement, schedule)
    else:
        accesses[:2] = accesses[1::-1] if schedule.swapped else accesses[:2]
        guide, more = _guide(schedule), [str(statement.accumulates).lower()]
    code.add("static es_kept kept;")
    code.add(f"static const es_guide guide = {initialiser(guide, column=30)};")
    code.add(f"plan p = {initialiser(fields, column=9)};")
    code.add_list("launch(", ["&p", "&guide", "tensors", *more, "&kept"], ", state);")
    return Body(str(code), accesses, takes_origins=True)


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


def _remark_on_fused(fields: dict[str, Any], fused: Fused, schedule: CpuFusedSchedule) -> None:
    order = ", ".join(schedule.view.indices[at] for at in schedule.order)
    fields["space"]["extent"] = Remarked(fields["space"]["extent"], order)
    terms = [term for each in fused.sums for term in each.terms]
    numbers = [number for split in schedule.term_groups for number, *_ in split.terms]
    for term, number in zip(fields["terms"], numbers, strict=False):
        term["tensors"] = Remarked(term["tensors"], " * ".join(map(str, terms[number].factors)))
