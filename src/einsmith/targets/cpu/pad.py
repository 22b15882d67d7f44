"""The pad kernel (kernels/pad.h), which copies a box with zeros around it, or only clears one."""

from math import prod
from typing import NamedTuple

from einsmith.planning.pad_view import PadView
from einsmith.targets.cpu.tasks import threads_for

_CYCLES_PER_BYTE_COPIED, _CYCLES_PER_BYTE_WRITTEN = 0.3, 0.1
_CYCLES_PER_ROW, _CYCLES_PER_LONE_ELEMENT = 12, 3


class PadSchedule(NamedTuple):
    view: PadView
    threads: int
    cycles: float  # from start to finish
    family: str = "pad"


def schedule_for(view: PadView, threads: int) -> PadSchedule:
    cycles = cycles_of(view)
    return PadSchedule(view, threads := threads_for(cycles, threads), cycles / threads)


def cycles_of(view: PadView) -> float:
    """A row is what lies end to end in both tensors, up to the first axis that has padding."""
    row = 1
    for start, length, extent, stride, pitch in view.axes:
        if pitch != row * view.itemsize or (view.has_source and stride != pitch):
            break
        row *= length
        if view.has_source and (start or length != extent):
            break
    elements = view.bytes // view.itemsize
    rows = elements / max(1, row) * (_CYCLES_PER_ROW if row > 1 else _CYCLES_PER_LONE_ELEMENT)
    copied = prod(min(x.length, x.extent) for x in view.axes) * view.itemsize * view.has_source
    return rows + copied * _CYCLES_PER_BYTE_COPIED + view.bytes * _CYCLES_PER_BYTE_WRITTEN
