"""Works out the values that index arrays may hold. They are checked before a program runs."""

from typing import NamedTuple

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Sizes
from einsmith.ir.layouts import Shape


class IndexRange(NamedTuple):
    """Each of a box of elements must keep `step * element` from `least` to `most`."""

    table: str
    box: tuple[tuple[int, int, int], ...]  # Each axis has a start, a count and a stride.
    step: int  # It is positive.
    least: int
    most: int
    tensor: str  # The elements subscript an axis of this.
    axis: int

    @property
    def allowed(self) -> range:
        return range(-(-self.least // self.step), self.most // self.step + 1)


def index_ranges(workload: Workload) -> list[IndexRange]:
    found, sizes = [], workload.sizes
    for statement in (x for x in workload.program.statements if x.tables):
        if any(sizes[index] == 0 for index in statement.kept):
            continue
        for access in (*statement.reads, statement.output):
            for axis, table, step in (x for x in access.lookups if x.axis not in access.periodic):
                extent = workload.shape_of(access.tensor)[axis]
                low, high = access.subscripts[axis].range(sizes)
                ends = (-low, extent - 1 - high) if step > 0 else (high + 1 - extent, low)
                box = _box(table, workload.shape_of(table.tensor), sizes)
                found.append(IndexRange(table.tensor, box, abs(step), *ends, access.tensor, axis))
    return list(dict.fromkeys(found))


def allowed_everywhere(workload: Workload, table: str) -> range:
    """Returns values that any element of the index array may hold, for data to time a plan on."""
    ranges = [x.allowed for x in index_ranges(workload) if x.table == table] or [range(1000)]
    if values := range(max(x.start for x in ranges), min(x.stop for x in ranges)):
        return values
    raise ValueError(f"no value suits every use of {table}, so there is no data to run it on")


def _box(table: Access, shape: Shape, sizes: Sizes) -> tuple[tuple[int, int, int], ...]:
    """Returns the least box that holds every element that may be read."""
    box, whole = [], table.periodic | {x.axis for x in table.lookups}
    for axis, subscript in enumerate(table.subscripts):
        low, high = subscript.range(sizes)
        if axis in whole:
            box.append((0, shape[axis], 1))
        elif len(subscript.terms) == 1:
            ((index, step),) = subscript.terms
            box.append((low, sizes[index], abs(step)))
        else:
            box.append((low, high + 1 - low, 1))
    return tuple(box)
