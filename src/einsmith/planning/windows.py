"""The sliding windows of a statement, and pieces of a statement over part of their values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.ir import Access, Affine, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layouts, Shape
from einsmith.planning.rewriting import Indices, map_accesses, substituted, tightened

Declare = Callable[[Shape, DType], str]  # It adds a C-contiguous intermediate to the layouts.


class Window(NamedTuple):
    """An axis of a factor along which one kept index and one summed index move."""

    factor: int
    axis: int
    kept: str
    kept_step: int
    summed: str
    summed_step: int


def windows_of(statement: Statement) -> list[Window]:
    found, kept = [], statement.output.indices
    for at, factor in enumerate(statement.factors):
        for axis, subscript in enumerate(factor.subscripts):
            terms = sorted(subscript.terms, key=lambda term: term[0] not in kept)
            if [index in kept for index, _ in terms] == [True, False]:
                found.append(Window(at, axis, *terms[0], *terms[1]))
    return found


def with_subscript(access: Access, axis: int, subscript: Affine, is_bounded: bool) -> Access:
    subscripts = (*access.subscripts[:axis], subscript, *access.subscripts[axis + 1 :])
    bounded = access.bounded | {axis} if is_bounded else access.bounded - {axis}
    return replace(access, subscripts=subscripts, bounded=bounded)


def narrowed(
    statement: Statement, ranges: Mapping[str, range], sizes: Indices, layouts: Layouts
) -> Statement:
    """Keeps only those values of some indices, and drops the bounds that are then never met."""
    values = {index: sizes.over(index, values) for index, values in ranges.items()}
    return map_accesses(
        substituted(statement, values), lambda x: tightened(x, layouts[x.tensor].shape, sizes)
    )
