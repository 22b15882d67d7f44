"""A sequence of launches over named tensors, with memory for those that it makes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from einsmith.ir import Fused, Statement
from einsmith.planning.view import origin_of
from einsmith.runtime.layout import Layout
from einsmith.runtime.native import Piece
from einsmith.runtime.orders import byte_range
from einsmith.runtime.programs.plans import Prepared
from einsmith.runtime.scales import UNSCALED, Scales

Addresses = dict[str, int]
Allocator = Callable[[int], Callable[[], tuple[Any, int]]]  # from a size to memory and its address

_ADDING = Scales(1, 1)
_ALIGNMENT = 256  # of zeros that stand in for an array, whose kernel may count on its own


class Action(NamedTuple):
    run: Callable[[Addresses], None]
    tensors: Sequence[str]
    piece: Piece | None = None  # if it is one launch on the CPU


def arguments_of(
    statement: Statement, layouts: dict[str, Layout]
) -> tuple[list[tuple[str, int]], Scales]:
    """The tensor and the offset of A, B, C and each read of the epilogue; and the scales."""
    factors = statement.factors
    accesses = (factors[0], factors[-1], statement.output, *statement.extras)
    origins = [(x.tensor, origin_of(x, layouts[x.tensor].strides)) for x in accesses]
    return origins, _ADDING if statement.accumulates else UNSCALED


def launching(
    launch: Callable[[list[int], Scales], None], origins: list[tuple[str, int]], scales: Scales
) -> Action:
    """`launch` takes the addresses of A, B, C and the epilogue's tensors."""

    def run(addresses: Addresses) -> None:
        launch([addresses[name] + origin for name, origin in origins], scales)

    return Action(run, [name for name, _ in origins])


def launching_fused(
    fused: Fused, layouts: dict[str, Layout], launch: Callable[[list[int]], None]
) -> Action:
    """`launch` takes the addresses of the factors, the other reads and the outputs."""
    accesses = (*fused.reads, *fused.outputs)
    origins = [(x.tensor, origin_of(x, layouts[x.tensor].strides)) for x in accesses]

    def run(addresses: Addresses) -> None:
        launch([addresses[name] and addresses[name] + origin for name, origin in origins])

    return Action(run, [name for name, _ in origins])


def minding_absence(
    prepared: Prepared, actions: Sequence[Action], zeros: Callable[[int], tuple[Any, int]]
) -> list[Action]:
    """A tensor at address 0 is absent. A term that has it is skipped, and other reads are zero."""
    layouts, vanishing = prepared.layouts, prepared.vanishing()
    optional = {name for name in (*prepared.workload.inputs, *vanishing) if layouts[name].bytes}

    def minding(statement: Statement | Fused, action: Action) -> Action:
        reads = [x.tensor for x in statement.reads if x.tensor in optional]
        if isinstance(statement, Fused) or not reads:
            return action
        factors, output = {x.tensor for x in statement.factors}, statement.output.tensor
        partners = factors - {x.tensor for x in statement.extras}
        adds_nothing = statement.accumulates and statement.is_product

        def run(addresses: Addresses) -> None:
            if all(map(addresses.__getitem__, reads)):
                action.run(addresses)
            elif output in vanishing:
                addresses[output] = 0
            elif not adds_nothing:
                absent = {x for x in reads if not addresses[x]}
                absent |= partners if absent & factors else set()  # they may hold NaN
                starts, ends = zip(*(byte_range(layouts[name]) for name in absent), strict=True)
                before = -(min(starts) // _ALIGNMENT) * _ALIGNMENT
                _memory, address = zeros(before + max(ends))
                action.run(addresses | dict.fromkeys(absent, address + before))

        return action._replace(run=run)

    return list(map(minding, prepared.statements, actions))


def in_sequence(
    actions: Sequence[Action],
    layouts: dict[str, Layout],
    given: Iterable[str],
    allocator: Allocator,
) -> Action:
    """A tensor that is not `given` has memory from its first use to its last."""
    known, last_use = set(given), {name: at for at, x in enumerate(actions) for name in x.tensors}
    outer = {name: None for name in last_use if name in known}
    if len(actions) == 1 and len(outer) == len(last_use):
        return actions[0]
    steps = []
    for at, action in enumerate(actions):
        names = dict.fromkeys(action.tensors)
        new = [(name, allocator(layouts[name].bytes)) for name in names if name not in known]
        steps.append((new, action.run, [x for x in names if last_use[x] == at and x not in outer]))
        known.update(names)

    def run(given: Addresses) -> None:
        addresses, memory = dict(given), {}
        for new, action, finished in steps:
            for name, allocate in new:
                memory[name], addresses[name] = allocate()
            action(addresses)
            for name in finished:
                del memory[name]

    return Action(run, list(outer))
