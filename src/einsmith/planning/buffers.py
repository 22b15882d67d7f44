"""Works out how long each temporary lives, and lets those whose lives do not meet share memory."""

from collections.abc import Collection

from einsmith.integers import ceil_div
from einsmith.ir.layouts import Layouts, byte_range
from einsmith.planning.plan import Buffer, Loop, PlanNode, Sequence, children_of, tensors_of

_ALIGNMENT = 256  # Zeros stand in for an array whose kernel may count on its alignment.


def with_buffers(node: PlanNode, temporaries: Collection[str], layouts: Layouts) -> PlanNode:
    """The largest tensors choose their slots first, which keeps the total near the least."""
    lives = lifetimes(node, set(temporaries)) if temporaries else {}
    slots: list[list[str]] = []
    busy: list[int] = []  # Each slot has a bit for each moment at which it is in use.
    for name in sorted(lives, key=lambda name: -int(layouts[name].bytes)):
        moments = (1 << lives[name].stop) - (1 << lives[name].start)
        free = next((at for at, taken in enumerate(busy) if not taken & moments), len(slots))
        if free == len(slots):
            slots.append([])
            busy.append(0)
        slots[free].append(name)
        busy[free] |= moments
    return Buffer(tuple(map(tuple, slots)), node) if slots else node


def lifetimes(root: PlanNode, tensors: set[str]) -> dict[str, range]:
    """Returns the moments from each tensor's first use to its last. Each step takes one."""
    lives: dict[str, range] = {}
    loops: list[tuple[range, set[str]]] = []
    now = 0

    def visit(node: PlanNode, takes_time: bool = True) -> set[str]:
        nonlocal now
        start, used = now, tensors.intersection(own := tensors_of(node))
        for name in filter(used.__contains__, own):
            lives[name] = range(lives[name].start if name in lives else now, now + 1)
        is_joined = isinstance(node, Sequence) and node.is_independent
        now += takes_time and bool(own)
        for child in children_of(node):
            used |= visit(child, not is_joined)
        now += is_joined
        if isinstance(node, Loop):
            loops.append((range(start, now), used))
        return used

    visit(root)
    for moments, used in loops:
        for name in used:
            # What enters or leaves a loop must last through all of its turns.
            start, stop = lives[name].start, lives[name].stop
            if start < moments.start or stop > moments.stop:
                lives[name] = range(min(start, moments.start), max(stop, moments.stop))
    return lives


def slot_size(tensors: Collection[str], layouts: Layouts) -> tuple[int, int]:
    """Returns where in a slot its tensors start, and its bytes. Strides may be negative."""
    starts, ends = zip(*(byte_range(layouts[name]) for name in tensors), strict=True)
    offset = ceil_div(-min(starts), _ALIGNMENT) * _ALIGNMENT
    return offset, offset + max(ends)


def bytes_of(buffer: Buffer, layouts: Layouts) -> int:
    return sum(layouts[largest].bytes for largest, *_ in buffer.slots)
