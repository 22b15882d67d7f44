"""Prepares a call of a program on named arrays, as index notation and convolutions make."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import common_type
from einsmith.ir.layouts import Layout, Shape, overlaps_itself
from einsmith.planning.target import Policy
from einsmith.runtime import arrays, dispatch, recording
from einsmith.runtime.contractions import contract_operands
from einsmith.runtime.operands import Extents, Operand, Operands, PreparedCall
from einsmith.runtime.scales import UNSCALED
from einsmith.runtime.set_ups import SetUps, with_set_up


class Binding(NamedTuple):
    """A workload, and how it sees the caller's arrays: perhaps with other axes than theirs."""

    workload: Workload
    seen: dict[str, Layout]  # It has the inputs that are present and then any `out`, in order.
    policy: Policy
    result_shapes: Mapping[str, Shape] = {}  # These are the caller's, where they differ.
    set_ups: SetUps | None = None  # A workload that has constants needs this.


Bind = Callable[[list[Layout]], Binding]


def run_program(request: Hashable, given: Sequence[Any], names: Sequence[str], bind: Bind) -> Any:
    """Returns the one output, or a tuple of several. `bind` is asked once for arrays like these."""
    if (result := dispatch.by_shortcut(request, given)) is not None:
        return result
    return _checked(request, given, names, bind)


@recording.recorded
def _checked(request: Hashable, given: Sequence[Any], names: Sequence[str], bind: Bind) -> Any:
    return _run(request, dispatch.operands_of(given, names), bind)


def _run(request: Hashable, operands: Operands, bind: Bind) -> Any:
    return dispatch.call(request, operands, partial(_prepare, request, bind), bind)


def _prepare(request: Hashable, bind: Bind, operands: Operands) -> PreparedCall:
    described = operands.described()
    native = [x._replace(dtype=common_type([x.dtype])) for x, _, _ in described]
    workload, seen, policy, result_shapes, set_ups = bind(native)
    names, outputs = list(seen), workload.program.outputs
    written = {
        at: f"{name} is added to" if name in workload.inputs else f"the out for {name} is written"
        for at, name in enumerate(names)
        if name in outputs or name in workload.changed
    }
    lazy = [at for at, x in enumerate(described) if x != Operand(native[at])]
    for at, role in written.items():
        if at in lazy:
            raise ValueError(f"{role}, so it cannot be a converted or lazily conjugated view")
        if native[at].bytes and overlaps_itself(native[at]):
            raise ValueError(f"{role}, but its elements share memory")

    def with_copies(positions: list[int], operands: Operands, bind: Bind) -> Any:
        return _run(request, operands.copied(positions, contract_operands), bind)

    if lazy:
        return PreparedCall(partial(with_copies, lazy))

    layouts = workload.layouts(seen)
    for name, layout in layouts.items():
        layout.check_size(name)
    new = {x: layouts[x].reshaped(result_shapes.get(x)) for x in outputs if x not in seen}
    allocators = list(map(operands.allocator, new.values()))
    target = operands.target(names, policy, UNSCALED)
    if absent := frozenset(workload.inputs) - seen.keys():
        plan = dispatch.plan_for(workload, layouts, target, policy)
        executor = dispatch.executor_for(plan, operands).without(absent)
    else:
        inputs = [operands.handles[names.index(name)] for name in workload.inputs]
        executor = dispatch.executor_of(workload, layouts, target, policy, operands, inputs)
    executor = with_set_up(executor, set_ups) if set_ups else executor
    every = [*names, *new]
    extents, places = Extents(native), [every.index(name) for name in outputs]
    order = [every.index(name) for name in executor.plan.arguments]
    checks = _index_checks(workload, seen, operands) if workload.tables else []

    def run(operands: Operands, bind: Bind) -> Any:
        for at, role in written.items():
            arrays.check_writable(operands.given[at], names[at])
            operands.check_writable(at, f"{role}, but it is read-only")
        if written and (shared := _sharing_memory(operands, extents, written, names)):
            return with_copies(shared, operands, bind)
        for at, check in checks:
            check(operands.readable(at))
        results = [allocate() for allocate in allocators]
        if recording.listeners:
            recording.running(executor.work)
        handles = [*operands.handles, *[handle for _, handle in results]]
        executor.run(*[handles[at] for at in order])
        for at in written:
            arrays.mark_written(operands.given[at])
        every = [*operands.given, *[operands.finished(array) for array, _ in results]]
        return every[places[0]] if len(places) == 1 else tuple([every[at] for at in places])

    if not (operands.are_plain and names and len(outputs) == 1) or workload.changed or checks:
        return PreparedCall(run)
    if new:
        return PreparedCall(run, operands.bare_call(executor, *new.values()))
    return PreparedCall(run, operands.bare_call_into(executor))


def _index_checks(
    workload: Workload, seen: dict[str, Layout], operands: Operands
) -> list[tuple[int, Callable[[Any], None]]]:
    """Returns each array that a call must check, and how. Constants are checked here, once."""
    from einsmith.frontends.index_ranges import index_ranges
    from einsmith.runtime.index_checks import IndexCheck

    checks: list[tuple[int, Callable[[Any], None]]] = []
    for wanted in index_ranges(workload):
        if wanted.tensor in workload.inputs and wanted.tensor not in seen:
            continue  # An absent input is never read, and its extent may be unknown.
        at, check = list(seen).index(wanted.table), IndexCheck(wanted, seen[wanted.table].dtype)
        if wanted.table in workload.finite:
            check(operands.readable(at))
        else:
            checks.append((at, check))
    return checks


def _sharing_memory(
    operands: Operands, extents: Extents, written: Collection[int], names: list[str]
) -> list[int]:
    """Returns the inputs that must be copied, since they lie where the program writes."""
    addresses, shared = operands.addresses(), []
    for at in written:
        for other in extents.meeting(at, addresses):
            if other in written:
                raise ValueError(f"{names[at]} and {names[other]} are both written, but overlap")
            shared.append(other)
    return shared
