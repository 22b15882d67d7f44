"""Guards on a GPU, where the host never waits to learn whether a tensor is finite.

A launch adds up the guard's tensors into a flag. Each gather that reads padding is then followed by
one that ends at once if the flag is finite, and else writes the same piece without the padding.
"""

from collections.abc import Iterator
from dataclasses import replace

from einsmith.ir import Access, Apply, Fused, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.expressions import REDO
from einsmith.ir.layouts import Layout
from einsmith.ir.statements import TOTAL, Guard
from einsmith.planning.guards import regions_of
from einsmith.planning.rewriting import Indices
from einsmith.runtime.programs.padding import laid_like
from einsmith.runtime.programs.plans import Prepared


def with_guards_as_launches(prepared: Prepared) -> Prepared:
    statements: list[Statement | Fused] = []
    guarded = prepared._replace(layouts=dict(prepared.layouts), sizes=Indices(prepared.sizes))
    for positions, guard in regions_of(prepared.statements):
        own = [prepared.statements[at] for at in positions]
        pieces = [replace(x, guard=None) for x in own if isinstance(x, Statement)]
        statements += _redoing(guarded, guard, pieces, positions.start) if guard else own
    return guarded._replace(statements=statements)


def _redoing(
    prepared: Prepared, guard: Guard, pieces: list[Statement], number: int
) -> Iterator[Statement]:
    layouts, sizes, result = prepared.layouts, prepared.sizes, guard.source[0].output
    assert isinstance(sizes, Indices)

    def whole(name: str) -> Access:
        shape, _, dtype = layouts[name]
        return Access(name, sizes.spanning(shape), dtype)

    flag = Access(f"finite'step{number}", (), summed_in(result.dtype))
    layouts[flag.tensor] = Layout.contiguous((), flag.dtype)
    for at, name in enumerate(sorted(guard.tensors)):
        yield Statement(flag, (Term((whole(name),)),), accumulates=at > 0)
    saved = f"saved'step{number}"
    if guard.source[0].accumulates:
        layouts[saved], old = (
            laid_like(layouts[result.tensor], layouts[result.tensor].shape),
            whole(result.tensor),
        )
        yield Statement(replace(old, tensor=saved), (Term((old,)),), Apply(REDO, (flag, TOTAL)))
    for piece in pieces:
        yield piece
        if len(piece.factors) == 2 and any(factor.bounded for factor in piece.factors):
            before = replace(piece.output, tensor=saved)
            value = Apply("+", (piece.epilogue, before)) if piece.accumulates else piece.epilogue
            yield Statement(piece.output, piece.terms, Apply(REDO, (flag, value)))
