"""Defines the statements of a loop program, which every model becomes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from einsmith.integers import round_up
from einsmith.micro.layers.kernels import LayerKernel
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    IndexedLoad,
    Indices,
    Linear,
    ScalarExpr,
    TableLoad,
    Variable,
)
from einsmith.models.graph import Node


@dataclass(eq=False)
class ArrayStore:
    """Writes for all values of `over`. If it is one of several `terms`, it adds instead."""

    buffer: FlatArray
    over: Indices
    address: Linear
    value: ScalarExpr
    terms: int = 0
    place: str = ""


@dataclass(eq=False)
class Assign:
    variable: Variable
    value: ScalarExpr
    place: str = ""
    checked: Linear | None = None  # `value` clamps this index, which real data must not need.


@dataclass(eq=False)
class Repeat:
    counter: Variable
    steps: list["LoopStep"]


@dataclass(eq=False)
class Conditional:
    """Runs `then` if the condition is above zero."""

    condition: Variable
    then: list["LoopStep"]
    otherwise: list["LoopStep"]


@dataclass(eq=False)
class ExternalCall:
    """Calls the user's C."""

    function: str
    arguments: tuple[FlatArray, ...]
    result: FlatArray
    shape: tuple[int, ...]
    place: str = ""


@dataclass(eq=False)
class KernelCall:
    """Runs one of the integer operators that have kernels of their own."""

    node: Node
    kernel: LayerKernel
    inputs: tuple[FlatArray, ...]
    output: FlatArray
    scratch: FlatArray | None = None
    # If it takes only parts of its inputs and its output, they start so many elements in.
    offsets: tuple[Linear, ...] = ()

    @property
    def place(self) -> str:
        return self.node.place


Leaf: TypeAlias = ArrayStore | Assign | ExternalCall | KernelCall
LoopStep: TypeAlias = Leaf | Repeat | Conditional


@dataclass(eq=False)
class LoopProgram:
    inputs: list[FlatArray]
    outputs: list[FlatArray]
    state: list[FlatArray]  # It lasts from one run to the next, and starts as its `values`.
    steps: list[LoopStep] = field(default_factory=list)

    @property
    def given(self) -> list[FlatArray]:
        """Returns all that has a value when a run starts."""
        return self.inputs + self.state

    @property
    def state_bytes(self) -> int:
        """Counts the state, and the flag that says it has been set, as C lays them out."""
        widest = max((x.bits // 8 for x in self.state), default=0)
        return widest and round_up(sum(x.bytes for x in self.state) + 1, widest)

    @property
    def gives_labels(self) -> bool:
        return all(x.is_whole for x in self.outputs)

    @property
    def buffers(self) -> list[FlatArray]:
        touched = (x for step in leaves(self.steps) for x in buffers_of(step))
        return list(dict.fromkeys([*self.given, *touched, *self.outputs]))

    @property
    def calls(self) -> list[ExternalCall]:
        return [x for x in all_steps(self.steps) if isinstance(x, ExternalCall)]

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [x for x in all_steps(self.steps) if isinstance(x, KernelCall)]

    @property
    def stores(self) -> list[ArrayStore]:
        return [x for x in all_steps(self.steps) if isinstance(x, ArrayStore)]

    @property
    def assignments(self) -> list[Assign]:
        return [x for x in all_steps(self.steps) if isinstance(x, Assign)]

    @property
    def elements(self) -> int:
        """Returns the size of all the arrays that are not constant."""
        return sum(x.size for x in self.buffers if x.role != "constant")


def all_steps(steps: Sequence[LoopStep]) -> Iterator[LoopStep]:
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from all_steps(step.steps)
        elif isinstance(step, Conditional):
            yield from all_steps(step.then + step.otherwise)


def leaves(steps: Sequence[LoopStep]) -> Iterator[Leaf]:
    return (x for x in all_steps(steps) if isinstance(x, Leaf))


def parts_of(step: Leaf) -> list[ScalarExpr]:
    return list(step.value.parts()) if isinstance(step, ArrayStore | Assign) else []


def read_by(value: ScalarExpr) -> list[FlatArray]:
    reads = (x for x in value.parts() if isinstance(x, ArrayLoad | IndexedLoad | TableLoad))
    return list({x.table if isinstance(x, TableLoad) else x.buffer: 0 for x in reads})


def buffers_of(step: Leaf) -> list[FlatArray]:
    if isinstance(step, ExternalCall):
        return [*step.arguments, step.result]
    if isinstance(step, KernelCall):
        return [*step.inputs, step.output, *filter(None, [step.scratch])]
    return read_by(step.value) + ([step.buffer] if isinstance(step, ArrayStore) else [])


def without_dead_steps(steps: Sequence[LoopStep]) -> list[LoopStep]:
    """Drops unused steps. Rounding can make a term vanish, and with it a tensor's only use."""
    needed: set[FlatArray | Variable] = set()

    def kept(steps: Sequence[LoopStep]) -> list[LoopStep]:
        live: list[LoopStep] = []
        for step in reversed(steps):
            if isinstance(step, Repeat):
                if inner := kept(step.steps):
                    live.append(Repeat(step.counter, inner))
            elif isinstance(step, Conditional):
                choice = Conditional(step.condition, kept(step.then), kept(step.otherwise))
                if choice.then or choice.otherwise:
                    live.append(choice)
                    needed.add(step.condition)
            elif isinstance(step, ExternalCall | KernelCall):
                live.append(step)
                needed.update(buffers_of(step))
            elif isinstance(step, Assign):
                if step.variable in needed:
                    live.append(step)
                    needed.update(read_by(step.value), step.value.variables)
            elif step.buffer in needed or step.buffer.role != "arena":
                live.append(step)
                needed.update(read_by(step.value), step.value.variables, step.address.variables)
        return live[::-1]

    while True:
        count, live = len(needed), kept(steps)
        if len(needed) == count:
            return live
