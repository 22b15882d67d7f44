"""Lets a nest in a loop over tiles see each tile of a large tensor as a tensor of its own."""

from dataclasses import replace

from einsmith.ir import Access, Affine, Nest, Sizes
from einsmith.ir.layouts import Layouts
from einsmith.planning.rewriting import map_accesses
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.nest.choose import nest_candidates
from einsmith.targets.cpu.nest.schedule import NestSchedule


def best_nest(
    nest: Nest, sizes: Sizes, layouts: Layouts, machine: Machine, threads: int
) -> NestSchedule | None:
    """The kernel is given each box's first element, so it needs no offsets for those."""
    boxes, smaller = nest.boxes, {}
    for name, access in boxes.items():
        shape = tuple(sizes[x.terms[0][0]] if x.terms else 1 for x in access.subscripts)
        if shape != layouts[name].shape:
            smaller[name] = layouts[name]._replace(shape=shape)

    def from_origin(access: Access) -> Access:
        subscripts = tuple(Affine(x.terms) for x in access.subscripts)
        return replace(access, subscripts=subscripts) if access.tensor in boxes else access

    moved = replace(nest, results=tuple(map_accesses(x, from_origin) for x in nest.statements))
    found = nest_candidates(moved, sizes, {**layouts, **smaller}, machine, threads)
    # The step that joins a result's parts would write all of it.
    return next((x for x in found if x.in_parts.isdisjoint(smaller)), None)
