"""Defines tensors, nodes, and the graphs that they make."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from einsmith.ir.dtypes import FLOAT32, Array, DType
from einsmith.ir.layouts import Shape
from einsmith.models.graph import integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.forests import Forest

INT: DType = np.dtype(np.int32)

# These limit one tensor of a model to quantise, whichever format it comes from.
MAX_ELEMENTS, MAX_RANK = 1 << 24, 8
# An infinite constant is read as this, which is beyond any float32 but which zero still cancels.
INFINITY = 1e45


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is written once. It equals only itself, so names need not be unique.

    Only a constant has `values`, and a model that is read for its shapes may leave them out.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType = FLOAT32
    values: "Array | None" = field(default=None, repr=False)
    # The model's author declares that its elements lie within these.
    bounds: tuple[float, float] | None = None
    scale: float = 1.0  # If it arrives quantised, an element stands for (q - zero_point) * scale.
    zero_point: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"


def whole(value: int) -> Tensor:
    return Tensor(str(value), (), INT, np.array(value, INT))


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    operator: "Operator"
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    place: str = ""  # Messages give this as its place in the model's file. See `error_in`.

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def bodies(self) -> tuple["Graph", ...]:
        if isinstance(self.operator, Branch):
            return self.operator.then, self.operator.otherwise
        return (self.operator.body,) if isinstance(self.operator, GraphLoop | GraphSum) else ()

    @property
    def captured(self) -> list[Tensor]:
        """Returns what its bodies read or give, once for each use."""
        return [x for body in self.bodies for x in body.reads]


class State(NamedTuple):
    """A value that lasts from one run of a graph to the next."""

    before: Tensor  # Nodes read it like an input.
    after: Tensor  # The next run reads it as `before`.
    initial: Array


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run.

    A tensor that no node writes and that is no input is a parameter. The body of a loop or a branch
    may also read what the graphs around it have written.
    """

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    state: tuple[State, ...] = ()

    @property
    def results(self) -> tuple[Tensor, ...]:
        """Returns the outputs, and then the next state."""
        return (*self.outputs, *(x.after for x in self.state))

    @property
    def reads(self) -> list[Tensor]:
        """Returns what it reads or gives, once for each use."""
        return [*self.results, *(x for node in self.nodes for x in (*node.inputs, *node.captured))]


@dataclass(frozen=True)
class GraphLoop:
    """Runs its body for each of `rounds`, with a state that starts as the node's inputs.

    The body takes the counter and the state. It gives the next state, and then any other results.
    The node's outputs are the body's in the last round.
    """

    rounds: range
    body: Graph


@dataclass(frozen=True)
class GraphSum:
    """Adds up the one output of its body, which takes the counter."""

    rounds: range
    body: Graph


@dataclass(frozen=True)
class Branch:
    """Runs `then` if the node's one input is above zero. Its outputs are those of the body run."""

    then: Graph
    otherwise: Graph


Operator: TypeAlias = (
    op.Contraction
    | op.Elementwise
    | op.Clip
    | op.Reshape
    | op.Transpose
    | op.Reverse
    | op.Slice
    | op.Update
    | op.MaxPool
    | op.ArgMax
    | op.Relabel
    | op.NormaliseL2
    | op.UserCall
    | op.Opaque
    | integer.Int8Operator
    | Forest
    | GraphLoop
    | GraphSum
    | Branch
)


def walk(graph: Graph, repeats: int = 1) -> Iterator[tuple[Node, int]]:
    """Yields every node, those in bodies too, with the most times that it runs in one pass."""
    for node in graph.nodes:
        yield node, repeats
        rounds = len(node.operator.rounds) if isinstance(node.operator, GraphLoop | GraphSum) else 1
        for body in node.bodies:
            yield from walk(body, repeats * rounds)


class FilePlace(str):
    """Reads as a few words, such as "line 3"; `error` can also show the line, with a caret."""

    error: Callable[[str], ValueError]


def error_in(place: str, message: str) -> ValueError:
    if isinstance(place, FilePlace):
        return place.error(message)
    return ValueError(f"{place}: {message}")
