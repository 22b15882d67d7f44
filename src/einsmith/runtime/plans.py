"""Plans a contraction for given shapes, strides and types. Nothing here compiles or computes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from math import prod
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from einsmith.frontends.equation import RESULT, Equation, Shape, bind, operand_name
from einsmith.frontends.problem import Problem
from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import DType, name_of, summed_in
from einsmith.planning.order import AUTOMATIC, Strategy
from einsmith.planning.pairwise import split_into_pairs
from einsmith.planning.view import Strides, View, dense_strides, make_view
from einsmith.runtime import numpy_route
from einsmith.targets.cpu.choose import choose
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import Schedule
from einsmith.targets.cpu.source import can_read, can_write

# Up to this many multiplications NumPy's loop is done before a kernel has started.
TINY = 256


class Policy(NamedTuple):
    strategy: Strategy = AUTOMATIC
    tiny: int = TINY
    allows_tf32: bool = False
    fixes_shape: bool = False  # where a kernel gains from having its extents compiled in


DEFAULT = Policy()
ALWAYS_KERNELS = Policy(tiny=0)


class Layout(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: DType

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def contiguous(shape: Shape, dtype: DType) -> "Layout":
        nesting = list(range(len(shape)))[::-1]
        return Layout(shape, dense_strides(shape, dtype.itemsize, nesting), dtype)


class Route(Enum):
    KERNEL = "our kernel"
    TINY = "NumPy's loop, since the step is tiny"
    NO_KERNEL = "NumPy's loop, since its types have no kernel"
    EMPTY = "nothing to multiply, since an extent is 0"


class AnySchedule(Protocol):
    @property
    def family(self) -> str: ...

    @property
    def depth_parts(self) -> int: ...

    def into_partial_results(self, dtype: DType) -> Self: ...


S = TypeVar("S", bound=AnySchedule)
S_co = TypeVar("S_co", bound=AnySchedule, covariant=True)


class Target(Protocol[S_co]):
    def schedule(self, statement: Statement, view: View, adds_parts: bool) -> S_co | None:
        """None if the types have no kernel. A step that `adds_parts` must not be split in turn."""


class OnCpu(NamedTuple):
    threads: int

    def schedule(self, statement: Statement, view: View, adds_parts: bool) -> Schedule | None:
        if can_write(statement.output.dtype) and all(can_read(x.dtype) for x in statement.reads):
            return choose(view, this_machine(), 1 if adds_parts else self.threads)
        return None


class Step(NamedTuple, Generic[S]):
    statement: Statement
    route: Route
    schedule: S | None = None

    @property
    def route_name(self) -> str:
        return self.schedule.family if self.schedule else "numpy"


@dataclass(frozen=True, slots=True)
class Plan(Generic[S]):
    equation: Equation
    steps: tuple[Step[S], ...]
    layouts: dict[str, Layout]  # of operands, intermediates and the result
    sizes: Sizes

    @property
    def route(self) -> str:
        return "+".join({step.route_name: 0 for step in self.steps})

    def splits_at(self, at: int) -> bool:
        schedule = self.steps[at].schedule
        return schedule is not None and schedule.depth_parts > 1

    def as_planned(self, at: int) -> tuple[Statement, View]:
        """A step as its target saw it: a split sum has the result of the step that totals it."""
        output = self.steps[at + self.splits_at(at)].statement.output
        statement = Statement(output, self.steps[at].statement.terms)
        strides = {name: layout.strides for name, layout in self.layouts.items()}
        return statement, make_view(statement, self.sizes, strides)


def make_plan(
    equation: Equation,
    operands: Sequence[Layout],
    conjugates: Sequence[bool],
    result: Layout,
    policy: Policy,
    target: Target[S],
) -> Plan[S]:
    statement = equation.statement([x.dtype for x in operands], conjugates, result.dtype)
    layouts = {operand_name(at): layout for at, layout in enumerate(operands)} | {RESULT: result}
    strides = {name: layout.strides for name, layout in layouts.items()}
    sizes = dict(equation.sizes)
    program = split_into_pairs(statement, sizes, strides, policy.strategy, summed_in(result.dtype))
    if 0 in sizes.values():
        return Plan(equation, (Step(statement, Route.EMPTY),), layouts, sizes)
    if (
        len(operands) <= numpy_route.MAX_OPERANDS
        and _multiplications(statement, sizes) <= policy.tiny
    ):
        return Plan(equation, (Step(statement, Route.TINY),), layouts, sizes)

    steps: list[Step[S]] = []

    def lay_out(access: Access) -> None:
        if access.tensor not in layouts:
            layout = Layout.contiguous(tuple([sizes[x] for x in access.indices]), access.dtype)
            layouts[access.tensor], strides[access.tensor] = layout, layout.strides

    def add(statement: Statement, adds_parts: bool = False) -> None:
        lay_out(statement.output)
        if _multiplications(statement, sizes) <= policy.tiny:
            steps.append(Step(statement, Route.TINY))
            return
        schedule = target.schedule(statement, make_view(statement, sizes, strides), adds_parts)
        if schedule is None or schedule.depth_parts == 1:
            steps.append(Step(statement, Route.KERNEL if schedule else Route.NO_KERNEL, schedule))
            return
        split, total = split_sum(statement, schedule, layouts[statement.output.tensor], len(steps))
        sizes[split.statement.output.indices[0]] = schedule.depth_parts
        lay_out(split.statement.output)
        steps.append(split)
        add(total, adds_parts=True)

    for pair in program.statements:
        add(pair)
    return Plan(equation, tuple(steps), layouts, sizes)


def plan_problem(problem: Problem, dtype: DType, policy: Policy, target: Target[S]) -> Plan[S]:
    """The plan for C-contiguous tensors of one type."""
    equation = bind(problem.subscripts, problem.shapes)
    *operands, result = (
        Layout.contiguous(x, dtype) for x in (*problem.shapes, equation.output_shape)
    )
    for at, layout in enumerate((*operands, result)):
        if layout.bytes >= 1 << 62:
            name = f"operand {at}" if at < len(operands) else "the result"
            raise ValueError(f"{name}, of shape {layout.shape}, is larger than any array can be")
    return make_plan(equation, operands, [False] * len(operands), result, policy, target)


def split_sum(
    statement: Statement, schedule: S, result: Layout, number: int
) -> tuple[Step[S], Statement]:
    """A step that leaves a result for each part of the depth, and the statement that adds them."""
    output = statement.output
    axes = zip(output.subscripts, result.strides, strict=True)
    nested = [x for x, _ in sorted(axes, key=lambda axis: -abs(axis[1])) if x.terms]
    dtype = summed_in(output.dtype)
    partial = Access(f"parts{number}", (Affine.of(f"part{number}"), *nested), dtype)
    step = Step(
        Statement(partial, statement.terms), Route.KERNEL, schedule.into_partial_results(dtype)
    )
    return step, Statement(output, (Term((partial,)),))


def _multiplications(statement: Statement, sizes: Sizes) -> int:
    term = statement.terms[0]
    return prod([sizes[index] for index in term.indices]) * max(1, len(term.factors) - 1)


@cache
def _physical_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 1 << 62
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(layout: Layout, what: str) -> None:
    """Allocation alone may succeed, and the process be killed once the pages are touched."""
    if layout.bytes > _physical_memory():
        raise MemoryError(
            f"{what}, of shape {layout.shape} and type {name_of(layout.dtype)}, needs "
            f"{layout.bytes >> 30:,} GiB; this machine has {_physical_memory() / 2**30:.1f} GiB"
        )
