"""Builds loops over the tiles of an index. Slicing and padding are both made of these."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from einsmith.ir import Affine, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.ir.sizes import Size, blocks_along
from einsmith.ir.statements import TOTAL
from einsmith.planning.buffers import with_buffers
from einsmith.planning.plan import Loop, PlanNode, Sequence, in_order
from einsmith.planning.temporaries import Tensors

RunTimeSizes = list[tuple[str, str]]  # Each has a variable's name, and its value in C.


class LoopBuilder:
    """`fresh_name` gives a variable's name, which an export must keep apart from its own."""

    def __init__(self, tensors: Tensors, fresh_name: Callable[[str], str] | None = None) -> None:
        self.tensors, numbers = tensors, count(1)
        self.fresh_name = fresh_name or (lambda wanted: f"{wanted}{next(numbers)}")
        self.placed: set[str] = set()  # These tensors have their buffers already.

    def tiled(self, index: str, block: int, body: Callable[[Affine], PlanNode]) -> PlanNode:
        """`body` gets the subscript that stands for the index. A remainder has its own body."""
        sizes, extent = self.tensors.sizes, self.tensors.sizes[index]
        name = self.fresh_name(f"tile_{index.partition(chr(39))[0]}")
        start = block * Size.named(name, 0)
        if isinstance(extent, Size):
            constants: RunTimeSizes = []
            value = f"es_smaller({block}, {extent - start})"
            length = self.constant(constants, f"count_{index}", value, block)
            tile = Affine(sizes.like(index, length).terms, start)
            return Loop(
                name, blocks_along([extent], [block]), self.scope(constants, lambda: body(tile))
            )
        tiles, left = divmod(extent, block)
        terms = sizes.like(index, block).terms
        whole = Loop(name, tiles, body(Affine(terms, start))) if tiles > 1 else body(Affine(terms))
        rest = [body(Affine(sizes.like(index, left).terms, extent - left))] if left else []
        return in_order([whole, *rest])

    def constant(self, constants: RunTimeSizes, wanted: str, value: str, guide: int) -> int:
        """Returns a size that an export works out at run time."""
        constants.append((self.fresh_name(wanted), value))
        return Size.named(constants[-1][0], guide)

    def scope(self, constants: RunTimeSizes, body: Callable[[], PlanNode]) -> PlanNode:
        """The body's own temporaries may depend on the constants, so they get buffers here."""
        outer = set(self.tensors.layouts)
        node = body()
        own = [x for x in self.tensors.layouts if x not in outer and x not in self.placed]
        self.placed.update(own)
        return Sequence((with_buffers(node, own, self.tensors.layouts),), False, tuple(constants))


def can_add_in_tiles(statement: Statement) -> bool:
    """Tiles of a sum may add to its result, unless that has an epilogue or is rounded."""
    dtype = statement.output.dtype
    return statement.epilogue == TOTAL and summed_in(dtype) == dtype


def sum_and_epilogue(statement: Statement, tensors: Tensors) -> tuple[Statement, Statement]:
    """Splits a statement into its whole sum, which goes to a temporary, and all the rest."""
    used = statement.terms[0].indices
    kept = [index for index in statement.output.indices if index in used]
    total = tensors.temporary(kept, statement.output, "total")
    return Statement(total, statement.terms), replace(statement, terms=(Term((total,)),))
