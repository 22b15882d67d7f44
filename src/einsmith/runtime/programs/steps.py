"""A sequence of launches over named tensors, with memory for those that it makes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from einsmith.ir import Statement
from einsmith.planning.view import origin_of
from einsmith.runtime.layout import Layout
from einsmith.runtime.scales import UNSCALED, Scales

Addresses = dict[str, int]
Allocator = Callable[[int], Callable[[], tuple[Any, int]]]  # from a size to memory and its address

_ADDING = Scales(1, 1)


class Action(NamedTuple):
    run: Callable[[Addresses], None]
    tensors: Sequence[str]


def launching(
    statement: Statement, layouts: dict[str, Layout], launch: Callable[[list[int], Scales], None]
) -> Action:
    """`launch` takes the addresses of A, B, C and the epilogue's tensors."""
    factors = statement.factors
    accesses = (factors[0], factors[-1], statement.output, *statement.extras)
    origins = [(x.tensor, origin_of(x, layouts[x.tensor].strides)) for x in accesses]
    scales = _ADDING if statement.accumulates else UNSCALED

    def run(addresses: Addresses) -> None:
        launch([addresses[name] + origin for name, origin in origins], scales)

    return Action(run, [name for name, _ in origins])


def in_sequence(
    actions: Sequence[Action],
    layouts: dict[str, Layout],
    given: Iterable[str],
    allocator: Allocator,
) -> Action:
    """A tensor that is not `given` has memory from its first use to its last."""
    known, last_use = set(given), {name: at for at, x in enumerate(actions) for name in x.tensors}
    outer = [name for name in last_use if name in known]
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

    return Action(run, outer)
