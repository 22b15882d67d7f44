"""Plans a workload for given layouts. Nothing here compiles or computes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontends.workload import Workload
from einsmith.ir import Fused, Program, Statement
from einsmith.planning.lowering import Choices, Lowered, lower
from einsmith.planning.rewriting import map_accesses
from einsmith.runtime.layout import Layout
from einsmith.runtime.plans import Plan, S, Scheduler, Target

ZERO = "zero'of_"  # with a type's name, a tensor of one element that the runtime provides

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
        last = {
            x.tensor: at for at, y in enumerate(self.statements) for x in (*y.reads, *y.outputs)
        }
        spent: list[list[str]] = [[] for _ in self.statements]
        for name in last.keys() - kept:
            spent[last[name]].append(name)
        return spent

    def vanishing(self) -> set[str]:
        """The intermediates that are one product, whole or in pieces, and absent if a factor is."""
        writers: dict[str, list[Statement | Fused]] = {}  # in the order in which they are finished
        for statement in self.statements:
            for output in statement.outputs:
                writers[output.tensor] = writers.pop(output.tensor, [])
                writers[output.tensor].append(statement)
        kept = {*self.workload.inputs, *self.workload.program.outputs}
        sources: dict[str, set[str]] = {}  # the tensors without which each is absent
        for name, pieces in writers.items():
            if pieces[1:] and any(x.tensor.startswith(ZERO) for x in pieces[0].reads):
                del pieces[0]  # it only clears the way
            if name not in kept and all(isinstance(x, Statement) and x.is_product for x in pieces):
                first, *others = (
                    {source for x in piece.factors for source in sources.get(x.tensor, [x.tensor])}
                    for piece in pieces
                )
                if all(x == first for x in others):
                    sources[name] = first
        return set(sources)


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
    unrolls_scatters: bool = False,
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
        own = {x: layouts.get(x) or Layout.contiguous(*lowered.temporaries[x]) for x in used}
        return Prepared(workload, lowered.statements, own, lowered.sizes)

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
            Choices(prefers_fused if cost else None, unrolls_scatters, has_fixed_sizes),
        )
    )
    ends = {name: layouts[name] for name in (*workload.inputs, *workload.program.outputs)}
    return prepared._replace(layouts=ends | prepared.layouts)


def plan_program(prepared: Prepared, target: Target[S]) -> Plan[S]:
    scheduler = Scheduler(prepared.layouts, prepared.sizes, target)
    for statement in prepared.statements:
        scheduler.add(statement)
    workload = prepared.workload
    names = (workload.inputs, workload.program.outputs)
    return Plan(tuple(scheduler.steps), scheduler.layouts, scheduler.sizes, workload.sizes, *names)
