"""A sequence of launches over named tensors, with memory for those that it makes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from einsmith.ir import Fused, Statement
from einsmith.ir.layouts import Layout, byte_range
from einsmith.planning.absence import Absence
from einsmith.planning.view import origin_of
from einsmith.runtime.native import Piece
from einsmith.runtime.programs.plans import Prepared
from einsmith.runtime.scales import UNSCALED, Scales

Addresses = dict[str, int]
Allocator = Callable[[int], Callable[[], tuple[Any, int]]]  # from a size to memory and its address

# Beside the tensors, `Addresses` has these two masks in a call that lacks an input.
ABSENT = "'absent"  # a bit for each of the conditions of its `Absence` that holds
_ABSENT_READS = "'absent reads"  # as `launching` passes it on

_MOST_PATTERNS = 256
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
    launch: Callable[[list[int], Scales, int], None], origins: list[tuple[str, int]], scales: Scales
) -> Action:
    """`launch` takes the addresses of A, B, C and the epilogue's tensors, and then a bit for the
    total and for each of those tensors, which is set if that is absent."""

    def run(addresses: Addresses) -> None:
        places = [addresses[name] + origin for name, origin in origins]
        launch(places, scales, addresses.get(_ABSENT_READS, 0))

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


def noting_absence(
    absence: Absence, run: Callable[[Addresses], None]
) -> Callable[[Addresses], None]:
    """An input at address 0 is absent. The actions find what follows from that under `ABSENT`."""
    optional = absence.optional

    @lru_cache(_MOST_PATTERNS)
    def conditions_without(*absent: str) -> int:
        return sum(1 << number for number in absence.holding(absent))

    def noting(addresses: Addresses) -> None:
        if not all(map(addresses.__getitem__, optional)):
            absent = [name for name in optional if not addresses[name]]
            addresses = addresses | {ABSENT: conditions_without(*absent)}
        run(addresses)

    return noting


def absent_among(reads: Mapping[str, int], addresses: Addresses) -> set[str]:
    """`reads` has the condition under which each tensor is absent."""
    return {name for name, number in reads.items() if addresses.get(ABSENT, 0) >> number & 1}


def minding_absence(
    prepared: Prepared,
    absence: Absence,
    at: int,
    action: Action,
    zeros: Callable[[int], tuple[Any, int]],
) -> Action:
    """For the statement `at`. What is absent is address 0 to a fused kernel, and else zeros."""
    statement, skip, layouts = prepared.statements[at], absence.skips[at], prepared.layouts
    factors, extras = {x.tensor for x in statement.factors}, [x.tensor for x in statement.extras]
    reads = {x: number for x, number in absence.reads[at].items() if x in factors or x in extras}
    if not reads and skip is None:
        return action

    def run(addresses: Addresses) -> None:
        if ABSENT not in addresses:
            return action.run(addresses)
        if skip is not None and addresses[ABSENT] >> skip & 1:
            return None
        absent = absent_among(reads, addresses)
        if isinstance(statement, Fused) or not absent:
            return action.run(addresses | dict.fromkeys(absent, 0))
        flags = [bool(absent & factors), *(name in absent for name in extras)]
        absent |= factors.difference(extras) if flags[0] else set()  # They may hold NaN.
        starts, ends = zip(*(byte_range(layouts[name]) for name in absent), strict=True)
        before = -(min(starts) // _ALIGNMENT) * _ALIGNMENT
        _memory, address = zeros(before + max(ends))
        bits = {_ABSENT_READS: sum(flag << bit for bit, flag in enumerate(flags))}
        return action.run(addresses | dict.fromkeys(absent, address + before) | bits)

    return action._replace(run=run)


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
