"""The pad kernel (kernels/pad.h), which copies a box with zeros around it, or only clears one."""

from math import prod
from typing import NamedTuple

from einsmith.planning.pad_view import PadView
from einsmith.targets.cpu.costs import Costs
from einsmith.targets.cpu.tasks import threads_for


class PadSchedule(NamedTuple):
    view: PadView
    threads: int
    cycles: float  # from start to finish
    family: str = "pad"


def schedule_for(costs: Costs, view: PadView, threads: int) -> PadSchedule:
    cycles = cycles_of(costs, view)
    return PadSchedule(view, threads := threads_for(costs, cycles, threads), cycles / threads)


def cycles_of(costs: Costs, view: PadView) -> float:
    """A row is what lies end to end in both tensors, up to the first axis that has padding."""
    pad, row = costs.pad, 1
    for start, length, extent, stride, pitch in view.axes:
        if pitch != row * view.itemsize or (view.has_source and stride != pitch):
            break
        row *= length
        if view.has_source and (start or length != extent):
            break
    elements = view.bytes // view.itemsize
    rows = elements / max(1, row) * (pad.row_cycles if row > 1 else pad.lone_element_cycles)
    copied = prod(min(x.length, x.extent) for x in view.axes) * view.itemsize * view.has_source
    return rows + copied * pad.copied_byte_cycles + view.bytes * pad.written_byte_cycles
