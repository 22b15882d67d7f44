"""Finds how statements are linked: by the tensors that one writes and a later one reads."""

from collections.abc import Sequence
from typing import TypeGuard

from einsmith.ir import Access, Affine, Fused, Statement
from einsmith.planning.rewriting import substituted
from einsmith.planning.temporaries import Tensors


def is_whole(access: Access, tensors: Tensors) -> bool:
    """Whether it takes each element of its tensor once, by plain subscripts."""
    extents = [tensors.sizes[x.index] if x.index else int(x == Affine()) for x in access.subscripts]
    is_diagonal = len(access.indices) < sum(bool(x.terms) for x in access.subscripts)
    return tuple(extents) == tensors.shape_of(access) and access.is_affine and not is_diagonal


def is_link(statement: Statement | Fused) -> TypeGuard[Statement]:
    """Whether it is a product that has no windows, so that any of its indices can be tiled."""
    if type(statement) is not Statement or not statement.terms or statement.guard:
        return False
    return all(
        x.dtype.kind in "fciu"
        and x.dtype.isnative
        and not x.bounded
        and all(len(y.terms) < 2 for y in x.subscripts)
        for x in (*statement.reads, statement.output)
    )


def indices_of(statement: Statement) -> tuple[str, ...]:
    accesses = (statement.output, *statement.reads)
    return tuple(dict.fromkeys([*(x for y in accesses for x in y.indices), *statement.reduced]))


def aligned(statements: Sequence[Statement], tensors: Tensors) -> list[Statement]:
    """Gives each writer the names of indices that its last reader has, and no other later name.

    A tile of an index is then the same substitution in every statement.
    """
    reads: dict[str, Access] = {}
    used: set[str] = set()
    renamed = []
    for statement in reversed(statements):
        output, read = statement.output, reads.get(statement.output.tensor)
        if read and is_whole(read, tensors) and is_whole(output, tensors):
            clashing = [x for x in indices_of(statement) if x in used and x not in output.indices]
            names = {index: tensors.sizes.like(index, tensors.sizes[index]) for index in clashing}
            pairs = zip(output.subscripts, read.subscripts, strict=True)
            names |= {own.index: theirs for own, theirs in pairs if own.index and own != theirs}
            statement = substituted(statement, names) if names else statement
        reads = {x.tensor: x for x in statement.reads} | reads
        used.update(indices_of(statement))
        renamed.append(statement)
    return renamed[::-1]
