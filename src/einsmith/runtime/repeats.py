"""Notices when a call has one array twice, so that its plan can use that.

A plan's key has only shapes and strides. Where those allow a repeat that could pay, the executor
compares the arrays' addresses at each call, and keeps a plan for each outcome. No other call does.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Statement, Term
from einsmith.ir.layouts import Layout, Layouts
from einsmith.planning.plan import Plan
from einsmith.planning.symmetry import mirrored_indices
from einsmith.runtime.cpu.native import address_of_data
from einsmith.runtime.executor import Executor
from einsmith.runtime.scales import Scales
from einsmith.runtime.work import Work

_LEAST_BYTES = 32 << 10  # A product of smaller arrays is too quick to repay the look.
_MOST_PLANS = 8

Aliases = list[list[int]]  # Each list has the places of inputs that may be views of one array.
Sources = tuple[int, ...]  # Each input has the place of the first that is the same array.


def possible_aliases(workload: Workload, layouts: Layouts) -> Aliases:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at, name in enumerate(workload.inputs):
        layout = layouts[name]
        if layout.bytes >= _LEAST_BYTES:
            alike[layout.dtype, *sorted(_axes_of(layout))].append(at)
    if not (aliases := [places for places in alike.values() if places[1:]]) or workload.changed:
        return []
    first = {at: places[0] for places in aliases for at in places}
    sources = tuple([first.get(at, at) for at in range(len(workload.inputs))])
    statements = with_sources(workload, layouts, sources).program.statements
    terms = [replace(x, terms=(term,)) for x in statements for term in x.terms]
    return aliases if any(len(x.factors) > 2 or mirrored_indices(x) for x in terms) else []


def _axes_of(layout: Layout) -> list[tuple[int, int]]:
    return [(n, stride * (n != 1)) for n, stride in zip(layout.shape, layout.strides, strict=True)]


def with_sources(workload: Workload, layouts: Layouts, sources: Sources) -> Workload:
    """Returns a workload whose products read each array under the name that it first has."""
    names = {x: workload.inputs[at] for x, at in zip(workload.inputs, sources, strict=True)}

    def from_source(access: Access) -> Access:
        source = names.get(access.tensor, access.tensor)
        if source == access.tensor or access.bounded:
            return access
        own, theirs = (_axes_of(layouts[x]) for x in (access.tensor, source))
        in_order = sorted(zip(own, access.subscripts, strict=True), key=lambda x: x[0])
        places = sorted(range(len(theirs)), key=theirs.__getitem__)
        subscripts = tuple([in_order[places.index(at)][1] for at in range(len(places))])
        return replace(access, tensor=source, subscripts=subscripts)

    def changed(statement: Statement) -> Statement:
        terms = [Term(tuple(map(from_source, x.factors)), x.scale) for x in statement.terms]
        return replace(statement, terms=tuple(terms))

    statements = tuple(map(changed, workload.program.statements))
    return replace(workload, program=replace(workload.program, statements=statements))


class AliasingExecutor(Executor):
    """`load` plans for given sources. The `plan` is that of the latest call."""

    def __init__(
        self, aliases: Aliases, load: Callable[[Sources], Executor], inputs: Sequence[Any]
    ) -> None:
        self._aliases, self._load, self._count = aliases, load, len(inputs)
        self._executors: dict[Sources, Executor] = {}
        self._distinct = tuple(range(self._count))
        super().__init__(self._executor_for(inputs).plan, self._latest.place)
        self.run = self._run

    def _executor_for(self, handles: Sequence[Any]) -> Executor:
        sources = self._distinct
        for places in self._aliases:
            first: dict[int, int] = {}
            for at in places:
                address = x if type(x := handles[at]) is int else address_of_data(x)
                if (source := first.setdefault(address, at)) != at:
                    sources = (*sources[:at], source, *sources[at + 1 :])
        if (executor := self._executors.get(sources)) is None:
            if len(self._executors) >= _MOST_PLANS:
                self._executors.clear()
            executor = self._executors[sources] = self._load(sources)
        self._latest, self.plan = executor, executor.plan
        return executor

    def _run(self, *handles: Any) -> None:
        self._executor_for(handles).run(*handles)

    def run_scaled(self, handles: Sequence[Any], scales: Scales) -> None:
        self._executor_for(handles).run_scaled(handles, scales)

    def for_plan(self, plan: Plan) -> Executor:
        return self._latest.for_plan(plan)

    def work(self) -> Work:
        return self._latest.work()
