"""Prepares a call of a program on named arrays, as index notation and convolutions make."""

from collections.abc import Callable, Hashable, Mapping, Sequence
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


class Binding(NamedTuple):
    """A workload, and how it sees the caller's arrays: perhaps with other axes than theirs."""

    workload: Workload
    seen: dict[str, Layout]  # It has the inputs that are present, in the order of the arrays.
    policy: Policy
    result_shapes: Mapping[str, Shape] = {}  # These are the caller's, where they differ.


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
    workload, seen, policy, result_shapes = bind(native)
    inputs, outputs = list(seen), workload.program.outputs
    changed = [inputs.index(name) for name in workload.changed]
    lazy = [at for at, x in enumerate(described) if x != Operand(native[at])]
    for at in changed:
        if at in lazy:
            raise ValueError(
                f"{inputs[at]} is added to, so it cannot be a converted or lazily conjugated view"
            )
        if native[at].bytes and overlaps_itself(native[at]):
            raise ValueError(f"{inputs[at]} is added to, but its elements share memory")

    def with_copies(positions: list[int], operands: Operands, bind: Bind) -> Any:
        return _run(request, operands.copied(positions, contract_operands), bind)

    if lazy:
        return PreparedCall(partial(with_copies, lazy))

    layouts = workload.layouts(seen)
    for name, layout in layouts.items():
        layout.check_size(name)
    new = {x: layouts[x].reshaped(result_shapes.get(x)) for x in outputs if x not in inputs}
    allocators = list(map(operands.allocator, new.values()))
    plan = dispatch.plan_for(workload, layouts, operands.target(inputs, policy, UNSCALED), policy)
    absent = frozenset(workload.inputs) - seen.keys()
    executor = dispatch.executor_for(plan, operands).without(absent)
    extents, places = Extents(native), [[*inputs, *new].index(name) for name in outputs]

    def run(operands: Operands, bind: Bind) -> Any:
        for at in changed:
            arrays.check_writable(operands.given[at], inputs[at])
            operands.check_writable(at, f"{inputs[at]} is added to, but it is read-only")
        if changed and (shared := _sharing_memory(operands, extents, changed, inputs)):
            return with_copies(shared, operands, bind)
        results = [allocate() for allocate in allocators]
        if recording.listeners:
            recording.running(executor.work)
        executor.run(*operands.handles, *[handle for _, handle in results])
        for at in changed:
            arrays.mark_written(operands.given[at])
        every = [*operands.given, *[operands.finished(array) for array, _ in results]]
        return every[places[0]] if len(places) == 1 else tuple([every[at] for at in places])

    is_bare = operands.are_plain and inputs and not changed and len(new) == len(outputs) == 1
    return PreparedCall(run, operands.bare_call(executor, *new.values()) if is_bare else None)


def _sharing_memory(
    operands: Operands, extents: Extents, changed: list[int], names: list[str]
) -> list[int]:
    """Returns the inputs that must be copied, since they lie where the program adds."""
    addresses, shared = operands.addresses(), []
    for at in changed:
        for other in extents.meeting(at, addresses):
            if other in changed:
                raise ValueError(f"{names[at]} and {names[other]} are both added to, but overlap")
            shared.append(other)
    return shared
