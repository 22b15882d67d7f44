"""Defines what a node does to its inputs. Every tensor is row-major, and axes count from 0."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.layouts import Shape
from einsmith.models.graph.redundancy import Mask, Repeats
from einsmith.models.graph.views import InputView


@dataclass(frozen=True)
class Contraction:
    """A matrix product, a convolution or any other statement.

    The node's inputs are the statement's `operands`, in order. `shapes` gives the shape in which
    the statement sees each of its tensors, the output too: a reshape of the node's own.

    `repeats`, by operand, and `mask`, over a query's and a key's `masked_indices`, tell of work
    that may be saved. They do not change the result.
    """

    statement: Statement
    sizes: Sizes
    shapes: Mapping[str, tuple[int, ...]]
    repeats: Mapping[str, Repeats] = field(default_factory=dict)
    mask: Mask | None = None
    masked_indices: tuple[str, ...] = ()
    stored_bits: Mapping[str, int] = field(default_factory=dict)  # These operands are dequantised.

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple({access.tensor: 0 for access in self.statement.reads})

    @property
    def multiply_adds(self) -> int:
        kept = self.statement.kept
        spaces = ({*kept, *term.indices} for term in self.statement.terms)
        return sum(math.prod(self.sizes[index] for index in space) for space in spaces)


def product_of(
    x: Sequence[str | Affine], w: Sequence[str], y: Sequence[str], sizes: Sizes, x_shape: Shape
) -> Contraction:
    """Builds `y = sum(x * w)` from their subscripts. Beyond `x_shape`, a window reads zeros."""

    def access(tensor: str, subscripts: Sequence[str | Affine]) -> Access:
        affines = tuple(Affine.of(x) if isinstance(x, str) else x for x in subscripts)
        bounded = frozenset(axis for axis, x in enumerate(affines) if not x.index)
        return Access(tensor, affines, FLOAT32, bounded=bounded)

    statement = Statement(access("y", y), (Term((access("x", x), access("w", w))),))
    shapes = {"x": x_shape, "w": tuple(sizes[i] for i in w), "y": tuple(sizes[i] for i in y)}
    return Contraction(statement, sizes, shapes)


@dataclass(frozen=True)
class Elementwise:
    """Applies a function with NumPy's broadcasting. `positive` gives 1 where x > 0, and else 0.

    `log_from_1` takes values from 1 up. `share` divides a value by a total that is no smaller than
    its magnitude, and `divide` by anything. Both give 0 for 0.
    """

    function: Literal[
        "+", "-", "*", "min", "max", "negate", "positive", "share", "divide",
        "exp", "tanh", "sigmoid", "erf", "log", "log_from_1", "sqrt",
    ]  # fmt: skip


@dataclass(frozen=True)
class Clip:
    """Clamps each element. ReLU is `Clip(0, inf)`."""

    low: float
    high: float


@dataclass(frozen=True)
class Reshape:
    """Gives the input in the output's shape."""


@dataclass(frozen=True)
class Transpose:
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Reverse:
    axis: int


@dataclass(frozen=True)
class Slice:
    """Takes a tensor and an integer start for each axis. Gives a block of the output's shape."""


@dataclass(frozen=True)
class Update:
    """Takes a tensor, a block and the block's starts. Gives the tensor with the block in it."""


@dataclass(frozen=True)
class MaxPool:
    """Takes each window's maximum, ignoring padding. A tuple is empty or covers every axis."""

    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class ArgMax:
    """Gives the flat position of the first maximum."""


@dataclass(frozen=True)
class Relabel:
    """Gives the label at the position that its input names."""

    labels: tuple[int, ...]


@dataclass(frozen=True)
class NormaliseL2:
    """Divides each vector along the last axis by its length. A zero vector stays zero."""


@dataclass(frozen=True)
class UserCall:
    """Calls a function in the user's own C. Its inputs and its output have one shape."""

    function: str


@dataclass(frozen=True)
class Opaque:
    """An operator that einsmith cannot interpret, kept so that it can be listed."""

    kind: str  # The model's file calls it this.
    reason: str = ""  # It is set where only this use of the operator is the trouble.
    views: tuple[InputView, ...] = ()  # They are its first inputs'. It needs any others whole.
