"""The statements of a loop program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from einsmith.micro.loops.values import Buffer, Expression, Linear, Load, Lookup, Variable


@dataclass(eq=False)
class Store:
    """For all values of `over`. If it is one of several `terms`, it adds to what is there."""

    buffer: Buffer
    over: tuple[Variable, ...]
    address: Linear
    value: Expression
    terms: int = 0
    place: str = ""


@dataclass(eq=False)
class Assign:
    variable: Variable
    value: Expression
    place: str = ""
    checked: Linear | None = None  # an index that `value` clamps, and that real data must not need


@dataclass(eq=False)
class Repeat:
    counter: Variable
    steps: list["Step"]


@dataclass(eq=False)
class Choose:
    """Runs `then` if the condition is above zero."""

    condition: Variable
    then: list["Step"]
    otherwise: list["Step"]


@dataclass(eq=False)
class External:
    """Calls the user's C."""

    function: str
    arguments: tuple[Buffer, ...]
    result: Buffer
    shape: tuple[int, ...]
    place: str = ""


Step: TypeAlias = Store | Assign | Repeat | Choose | External
Leaf: TypeAlias = Store | Assign | External


@dataclass(eq=False)
class Program:
    input: Buffer
    output: Buffer
    steps: list[Step] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        touched = (x for step in leaves(self.steps) for x in buffers_of(step))
        return list(dict.fromkeys([self.input, *touched, self.output]))

    @property
    def calls(self) -> list[External]:
        return [step for step in leaves(self.steps) if isinstance(step, External)]


def leaves(steps: Sequence[Step]) -> Iterator[Leaf]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from leaves(step.steps)
        elif isinstance(step, Choose):
            yield from leaves(step.then + step.otherwise)
        else:
            yield step


def read_by(value: Expression) -> list[Buffer]:
    reads = (x for x in value.parts() if isinstance(x, Load | Lookup))
    return list({x.buffer if isinstance(x, Load) else x.table: 0 for x in reads})


def buffers_of(step: Leaf) -> list[Buffer]:
    if isinstance(step, External):
        return [*step.arguments, step.result]
    return read_by(step.value) + ([step.buffer] if isinstance(step, Store) else [])


def without_dead_steps(steps: Sequence[Step]) -> list[Step]:
    """Rounding can make a term vanish, and with it the only use of a tensor."""
    needed: set[Buffer | Variable] = set()

    def kept(steps: Sequence[Step]) -> list[Step]:
        live: list[Step] = []
        for step in reversed(steps):
            if isinstance(step, Repeat):
                if inner := kept(step.steps):
                    live.append(Repeat(step.counter, inner))
            elif isinstance(step, Choose):
                choice = Choose(step.condition, kept(step.then), kept(step.otherwise))
                if choice.then or choice.otherwise:
                    live.append(choice)
                    needed.add(step.condition)
            elif isinstance(step, External):
                live.append(step)
                needed.update(step.arguments)
            elif isinstance(step, Assign):
                if step.variable in needed:
                    live.append(step)
                    needed.update(read_by(step.value), step.value.variables)
            elif step.buffer in needed or step.buffer.role == "output":
                live.append(step)
                needed.update(read_by(step.value), step.value.variables, step.address.variables)
        return live[::-1]

    while True:
        count, live = len(needed), kept(steps)
        if len(needed) == count:
            return live
