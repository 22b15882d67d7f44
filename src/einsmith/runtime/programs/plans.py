"""Plans a workload for given layouts. Nothing here compiles or computes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontends.workload import Workload
from einsmith.ir import Fused, Program, Statement
from einsmith.ir.layouts import Layout
from einsmith.ir.statements import Guard
from einsmith.planning.absence import Absence
from einsmith.planning.guards import tensors_of
from einsmith.planning.lowering import Choices, Lowered, Scatters, lower
from einsmith.planning.rewriting import map_accesses
from einsmith.runtime.plans import Plan, S, Scheduler, Target

_WORTH_OF_MEMORY = 1.1  # a fused kernel may be so much slower, since it needs no intermediates


class Prepared(NamedTuple):
    """A workload as statements that one kernel can run."""

    workload: Workload
    statements: list[Statement | Fused]
    layouts: dict[str, Layout]  # of every tensor
    sizes: dict[str, int]

    def spent(self) -> list[list[str]]:
        """For each statement, the intermediates that no later one needs."""
        kept = {*self.workload.inputs, *self.workload.program.outputs}
        last = {name: at for at, x in enumerate(self.statements) for name in tensors_of(x)}
        spent: list[list[str]] = [[] for _ in self.statements]
        for name in last.keys() - kept:
            spent[last[name]].append(name)
        return spent

    def absence(self) -> Absence:
        return Absence(self.statements, self.workload.inputs, self.workload.program.outputs)


def usual_layouts(workload: Workload) -> dict[str, Layout]:
    """Of the inputs and outputs, where no arrays say otherwise."""
    dtypes = {access.tensor: access.dtype for access in workload.accesses()}
    return {
        name: Layout.nested(workload.shape_of(name), dtypes[name], workload.nestings.get(name))
        for name in (*workload.inputs, *workload.program.outputs)
    }


def prepare(
    workload: Workload,
    given: Mapping[str, Layout],
    cost: Callable[[Prepared], float] | None = None,
    scatters: Scatters = Scatters.GATHERED,
    has_fixed_sizes: bool = True,
) -> Prepared:
    """An operand's type may be narrower than the program's. Without `cost`, no kernel is fused."""
    layouts = usual_layouts(workload) | dict(given)
    for access in workload.accesses():
        if access.tensor not in layouts:
            shape = workload.shape_of(access.tensor)
            layouts[access.tensor] = Layout.nested(
                shape, access.dtype, workload.nestings.get(access.tensor)
            )
    for name, layout in layouts.items():
        layout.check_size(name)
    typed = [
        map_accesses(statement, lambda x: replace(x, dtype=layouts[x.tensor].dtype))
        for statement in workload.program.statements
    ]

    def with_layouts(lowered: Lowered) -> Prepared:
        used = {x.tensor: 0 for y in lowered.statements for x in (*y.reads, *y.outputs)}
        own = {x: layouts.get(x) or Layout(*lowered.tensors.temporaries[x]) for x in used}
        return Prepared(workload, lowered.statements, own, lowered.tensors.sizes)

    def prefers_fused(together: Lowered, apart: Lowered) -> bool:
        return bool(
            cost and cost(with_layouts(together)) < cost(with_layouts(apart)) * _WORTH_OF_MEMORY
        )

    prepared = with_layouts(
        lower(
            Program(tuple(typed), workload.program.outputs),
            workload.sizes,
            {name: layout.shape for name, layout in layouts.items()},
            {name: layout.strides for name, layout in layouts.items()},
            set(workload.inputs),
            Choices(prefers_fused if cost else None, scatters, has_fixed_sizes),
        )
    )
    ends = {name: layouts[name] for name in (*workload.inputs, *workload.program.outputs)}
    return prepared._replace(layouts=ends | prepared.layouts)


def prepare_source(prepared: Prepared, guard: Guard, has_fixed_sizes: bool = True) -> Prepared:
    """Returns what runs where a guard fails: its source, as a workload of its own."""
    first = guard.source[0]
    read = [x.tensor for statement in guard.source for x in statement.reads]
    inputs = tuple(dict.fromkeys([*read, *[first.output.tensor] * first.accumulates]))
    layouts = {name: prepared.layouts[name] for name in (*inputs, first.output.tensor)}
    program = Program(guard.source, (first.output.tensor,))
    shapes = {name: layout.shape for name, layout in layouts.items()}
    workload = Workload(str(program), program, prepared.sizes, inputs, shapes)
    return prepare(workload, layouts, None, Scatters.EXACT, has_fixed_sizes)


def plan_program(prepared: Prepared, target: Target[S]) -> Plan[S]:
    scheduler = Scheduler(prepared.layouts, prepared.sizes, target)
    for statement in prepared.statements:
        scheduler.add(statement)
    workload = prepared.workload
    names = (workload.inputs, workload.program.outputs)
    return Plan(tuple(scheduler.steps), scheduler.layouts, scheduler.sizes, workload.sizes, *names)
