"""Merges a short innermost index into the next one, so that vectors can run across both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einsmith.ir import Access, Affine, IndexValue, Statement
from einsmith.ir.expressions import leaves_in
from einsmith.ir.layouts import Layout
from einsmith.ir.sizes import Size
from einsmith.planning.rewriting import Indices, map_accesses

_LONG_ENOUGH = 8  # An index of so many vectors loses little in its last one.


def with_merged_indices(
    statements: Sequence[Statement], sizes: Indices, layouts: dict[str, Layout], lanes: int
) -> tuple[Statement, ...]:
    """Adds the new index to `sizes`, and reshapes `layouts`."""
    output = statements[-1].output
    order = layouts[output.tensor].fastest_first
    inner, outer, *_ = [
        *filter(None, (output.subscripts[axis].index for axis in order)),
        None,
        None,
    ]
    accesses = {x for y in statements for x in (*y.reads, y.output)}
    if not (inner and outer and _may_merge(statements, inner, outer, sizes, lanes)):
        return tuple(statements)
    axes: dict[str, tuple[int, int] | None] = {}
    for access in accesses:
        own = _axes_of(access, inner, outer, layouts[access.tensor], sizes)
        is_apart = own is None and {inner, outer} & set(access.indices)
        if is_apart or axes.setdefault(access.tensor, own) != own:
            return tuple(statements)
    both, count = f"{outer}'{inner}", sizes[inner]
    sizes[both] = sizes[outer] * count
    for tensor, (slow, fast) in ((name, pair) for name, pair in axes.items() if pair):
        shape, strides = list(layouts[tensor].shape), list(layouts[tensor].strides)
        shape[slow], shape[fast], strides[slow] = shape[slow] * count, 1, strides[fast]
        layouts[tensor] = layouts[tensor]._replace(shape=tuple(shape), strides=tuple(strides))

    def merged(access: Access) -> Access:
        if not (pair := axes[access.tensor]):
            return access
        (slow, fast), subscripts = pair, list(access.subscripts)
        subscripts[slow] = Affine(((both, 1),), subscripts[slow].offset * count)
        subscripts[fast] = Affine()
        return replace(access, subscripts=tuple(subscripts))

    return with_merged_indices([map_accesses(x, merged) for x in statements], sizes, layouts, lanes)


def _may_merge(
    statements: Sequence[Statement], inner: str, outer: str, sizes: Mapping[str, int], lanes: int
) -> bool:
    """Each statement must keep both indices or have neither, and use them only in subscripts."""
    if isinstance(sizes[inner] * sizes[outer], Size) or sizes[inner] >= _LONG_ENOUGH * lanes:
        return False
    for statement in statements:
        used = {x for access in statement.reads for x in access.indices}.union(statement.kept)
        has_values = any(isinstance(x, IndexValue) for x in leaves_in(statement.epilogue))
        if {inner, outer} & used and not {inner, outer} <= set(statement.output.indices):
            return False
        if has_values or statement.tables:
            return False
    return True


def _axes_of(
    access: Access, inner: str, outer: str, layout: Layout, sizes: Mapping[str, int]
) -> tuple[int, int] | None:
    """Returns the axes of the outer and the inner index, if they lie end to end."""
    terms = [x.terms for x in access.subscripts]
    uses = [index for each in terms for index, _ in each if index in (inner, outer)]
    if len(uses) != 2 or ((outer, 1),) not in terms or Affine.of(inner) not in access.subscripts:
        return None
    slow, fast = terms.index(((outer, 1),)), access.subscripts.index(Affine.of(inner))
    is_whole = layout.shape[fast] == sizes[inner] and fast not in access.bounded | access.periodic
    is_dense = layout.strides[slow] == layout.strides[fast] * sizes[inner]
    return (slow, fast) if is_whole and is_dense else None
