"""A plan: the tree of steps that computes a workload on one target.

Executors run it, exports print it and explanations describe it. None of them makes a choice.
Inside a loop, the offsets of subscripts are polynomials in the loop's variable (`ir/sizes.py`).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, TypeAlias

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Fused, Nest, Sizes, Statement
from einsmith.ir.layouts import Layouts
from einsmith.planning.target import LibraryReason, Policy, Target


@dataclass(frozen=True, slots=True)
class Transform(Statement):
    """Its output is a linear function of its one factor, such as the FFT along one axis."""

    function: str = ""
    along: tuple[str, ...] = ()  # The factor's index gives way to the output's.

    def __str__(self) -> str:
        along = "".join(f", along {index}" for index in self.along[:1])
        return f"{self.output} = {self.function}({self.factors[0]}{along})"


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """One kernel, with the schedule that its target chose."""

    statement: Statement | Fused
    schedule: Any
    source: Statement | None = None  # Both launches of a split-K sum have the sum that was split.
    absent: frozenset[str] = frozenset()  # The call lacks these of the tensors that it reads.
    prepared: tuple[Access, ...] = ()  # Its kernel also reads these results of the set-up.

    @property
    def route(self) -> str:
        return str(self.schedule.family)

    @property
    def adds_parts(self) -> bool:
        """Whether it is the second launch of a split-K sum."""
        return self.source is not None and self.source.outputs == self.statement.outputs

    @property
    def is_product(self) -> bool:
        """Whether its kernel takes A, B and C. A product in a semiring has no terms."""
        own = self.statement
        return isinstance(own, Statement) and (bool(own.terms) or self.route in ("gemm", "stream"))

    @property
    def accesses(self) -> tuple[Access, ...]:
        """Returns the tensors in a kernel's order: for a product A, B, C, and then the rest."""
        own = self.statement
        if isinstance(own, Nest):
            return own.origins
        if isinstance(own, Fused) or not self.is_product:
            return (*own.reads, *own.outputs)
        if not own.terms:
            return (own.reads[0], own.reads[-1], own.output, *self.prepared)
        return (own.factors[0], own.factors[-1], own.output, *own.extras, *self.prepared)

    @property
    def absent_bits(self) -> int:
        """A product's kernel takes a bit for its sum, and one for each read of its epilogue."""
        if not self.absent or isinstance(self.statement, Fused) or not self.statement.terms:
            return int(bool(self.absent) and self.is_product)
        reads = (self.statement.factors[0], *self.statement.extras)
        return sum((access.tensor in self.absent) << bit for bit, access in enumerate(reads))


@dataclass(frozen=True, slots=True, eq=False)
class Library:
    """A step that NumPy runs."""

    statement: Statement
    reason: LibraryReason

    @property
    def route(self) -> str:
        return "fft" if isinstance(self.statement, Transform) else "numpy"


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """Statements that are planned only when a call reaches them, which few calls do."""

    statements: tuple[Statement, ...]
    absent: frozenset[str] = frozenset()
    local: frozenset[str] = frozenset()  # No other node uses these tensors.

    @property
    def outputs(self) -> list[str]:
        written = {statement.output.tensor: None for statement in self.statements}
        return [name for name in written if name not in self.local]

    @property
    def inputs(self) -> list[str]:
        """Returns the tensors whose earlier values it needs."""
        is_needed: dict[str, bool] = {}
        for statement in self.statements:
            is_needed = {x.tensor: True for x in statement.reads} | is_needed
            is_needed.setdefault(statement.output.tensor, statement.accumulates)
        return [name for name in is_needed if is_needed[name]]


@dataclass(frozen=True, slots=True, eq=False)
class Sequence:
    nodes: tuple["PlanNode", ...] = ()
    is_independent: bool = False  # Such nodes are launches, and may all run at once.
    constants: tuple[tuple[str, str], ...] = ()  # An export works these sizes out first, in C.


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Its body, once for each value of the variable from 0 to `count - 1`, and then any remainder.

    The turns of a parallel loop are tiles, which its threads claim in any order. One thread runs
    all the launches of a tile, in buffers of its own. Where the body is a parallel loop too, the
    two share out their tiles as one, and the remainder is a loop with as many turns.
    """

    variable: str
    count: int  # In a loop that is not parallel, it may be linear in the outer loops' variables.
    body: "PlanNode"
    remainder: "PlanNode | None" = None
    threads: int = 0  # If it is 0, the turns run in order and each launch has all the threads.

    @property
    def turns(self) -> int:
        return self.count + (self.remainder is not None)

    @property
    def tiles_per_turn(self) -> int:
        return self.body.tiles if isinstance(self.body, Loop) and self.body.threads else 1

    @property
    def tiles(self) -> int:
        return self.turns * self.tiles_per_turn


@dataclass(frozen=True, slots=True, eq=False)
class When:
    """Its body if its tensors are finite and no bound is negative, and else the other node."""

    finite: tuple[str, ...]
    body: "PlanNode"
    otherwise: "PlanNode"
    nonnegative: tuple[int, ...] = ()  # These are linear in the loops' variables.
    share: float = 1  # They hold in about this share of the loops' turns.
    conditions: tuple[str, ...] = ()  # An export's extents must pass these tests, which are in C.


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """Scratch memory that lives for its body. The tensors of one slot take turns in it."""

    slots: tuple[tuple[str, ...], ...]
    body: "PlanNode"
    is_zeroed: bool = False


Step: TypeAlias = Launch | Library
PlanNode: TypeAlias = Launch | Library | Deferred | Sequence | Loop | When | Buffer

NOTHING = Sequence()


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    workload: Workload
    root: PlanNode
    layouts: Layouts  # These and the sizes include what planning has added.
    sizes: Sizes
    target: Target
    policy: Policy
    must_be_finite: frozenset[str] = frozenset()  # Slower steps take over where these are not.
    tuned_steps: int = 0  # In so many steps, stored tuning overruled the cost model.
    absent: frozenset[str] = frozenset()  # The plan is for calls that leave out these inputs.
    # It runs once, on constant inputs. The root takes its outputs after the arguments.
    set_up: "Plan | None" = None

    @property
    def arguments(self) -> list[str]:
        return [name for name in self.workload.arguments if name not in self.absent]

    @property
    def steps(self) -> list[Step]:
        return [step for step, _ in steps_in(self.root)]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def route(self) -> str:
        """Returns the kinds of kernel that do the arithmetic."""
        routes = {step.route: None for step in self.steps}
        return "+".join([route for route in routes if route != "pad"] or routes)


def in_order(nodes: Iterable[PlanNode]) -> PlanNode:
    listed = [node for node in nodes if node is not NOTHING]
    return Sequence(tuple(listed)) if len(listed) > 1 else listed[0] if listed else NOTHING


def children_of(node: PlanNode) -> tuple[PlanNode, ...]:
    if isinstance(node, Sequence):
        return node.nodes
    if isinstance(node, When):
        return node.body, node.otherwise
    if isinstance(node, Loop) and node.remainder:
        return node.body, node.remainder
    return (node.body,) if isinstance(node, Loop | Buffer) else ()


def map_children(node: PlanNode, change: Callable[[PlanNode], PlanNode]) -> PlanNode:
    if isinstance(node, Sequence):
        return replace(node, nodes=tuple(x for x in map(change, node.nodes) if x is not NOTHING))
    if isinstance(node, When):
        return replace(node, body=change(node.body), otherwise=change(node.otherwise))
    if isinstance(node, Loop) and node.remainder:
        return replace(node, body=change(node.body), remainder=change(node.remainder))
    return replace(node, body=change(node.body)) if isinstance(node, Loop | Buffer) else node


def nodes_in(node: PlanNode) -> Iterator[PlanNode]:
    """Yields each node before its children."""
    yield node
    for child in children_of(node):
        yield from nodes_in(child)


def steps_in(node: PlanNode, repeats: int = 1) -> Iterator[tuple[Step, int]]:
    """Yields each step with the number of times that it runs."""
    if isinstance(node, Launch | Library):
        yield node, repeats
    for at, child in enumerate(children_of(node)):
        turns = int(node.count) if isinstance(node, Loop) and at == 0 else 1
        share = node.share if isinstance(node, When) and at == 0 else 1
        yield from steps_in(child, repeats * turns if share == 1 else ceil(repeats * share))


def tile_threads(root: PlanNode) -> dict[Step, int]:
    """Returns the steps that are in parallel loops, each with the threads that share its loop."""
    loops = (node for node in nodes_in(root) if isinstance(node, Loop) and node.threads)
    return {step: loop.threads for loop in loops for step, _ in steps_in(loop)}


def tensors_of(node: PlanNode) -> list[str]:
    """Returns the tensors that the node itself reads or writes, leaving its children aside."""
    if isinstance(node, Launch | Library):
        return list({x.tensor: None for x in (*node.statement.reads, *node.statement.outputs)})
    if isinstance(node, Deferred):
        return list(dict.fromkeys([*node.inputs, *node.outputs]))
    return list(node.finite) if isinstance(node, When) else []
