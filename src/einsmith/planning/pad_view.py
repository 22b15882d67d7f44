"""The view of a statement that does no arithmetic: it copies a box, with zeros around it."""

from math import prod
from typing import NamedTuple

from einsmith.ir import Affine, Constant, Sizes, Statement
from einsmith.ir.layouts import Layouts
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import index_strides

_ZERO = Constant(0)


class PadAxis(NamedTuple):
    """It is `es_axis` in the kernels. The box may leave the source, which has `extent` elements."""

    start: int
    length: int
    extent: int
    stride: int  # It is the source's, in bytes.
    pitch: int  # It is the box's stride.


class PadView(NamedTuple):
    """The source's address is that of its first element, and the box's that of its own."""

    axes: tuple[PadAxis, ...]  # The box's fastest axis comes first.
    itemsize: int
    has_source: bool

    @property
    def bytes(self) -> int:
        return prod(axis.length for axis in self.axes) * self.itemsize


def is_clearing(statement: Statement) -> bool:
    return statement.epilogue == _ZERO and not statement.accumulates


def make_pad_view(statement: Statement, sizes: Sizes, layouts: Layouts) -> PadView | None:
    """Returns None unless the statement clears its output, or copies past the ends of a tensor."""
    output, source = statement.output, statement.terms[0].factors[0]
    if not source.bounded and statement.epilogue is TOTAL:
        return None
    pitches = index_strides(output, layouts[output.tensor].strides)
    if is_clearing(statement):
        axes = [PadAxis(0, sizes[index], 0, 0, pitch) for index, pitch in pitches.items()]
    elif source.bounded and _only_copies(statement):
        shape, strides, _ = layouts[source.tensor]
        axes = [
            PadAxis(at.offset, sizes.get(index, 1), extent, stride, pitches.get(index, 0))
            for at, extent, stride in zip(source.subscripts, shape, strides, strict=True)
            for index in [at.terms[0][0] if at.terms else ""]
        ]
    else:
        return None
    axes.sort(key=lambda axis: (axis.length == 1, abs(axis.pitch)))
    return PadView(tuple(axes), output.dtype.itemsize, not is_clearing(statement))


def _only_copies(statement: Statement) -> bool:
    """Whether each index of the output takes unit steps along an axis of its own in the source."""
    (source, *others), output = statement.factors, statement.output
    is_bare = statement.epilogue == TOTAL and not (others or statement.accumulates)
    if not is_bare or source.conjugate or source.dtype != output.dtype:
        return False
    steps = [x.terms for x in source.subscripts if x.terms]
    return sorted(steps) == sorted(Affine.of(index).terms for index in output.indices)
