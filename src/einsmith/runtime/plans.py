"""Plans a contraction for given shapes, strides and types. Nothing here compiles or computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

from einsmith.frontends.equation import RESULT, Equation, bind, operand_name
from einsmith.frontends.problem import Problem
from einsmith.ir import Access, Affine, Fused, Sizes, Statement, Term
from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.layouts import Layout
from einsmith.planning.order import AUTOMATIC, Strategy
from einsmith.planning.pairwise import split_into_pairs
from einsmith.planning.view import View, index_strides, make_view
from einsmith.runtime import numpy_route
from einsmith.targets.cpu.choices import CpuFusedChoice, CpuProductChoice
from einsmith.targets.cpu.choose import choose
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import CpuSchedule
from einsmith.targets.cpu.source import can_read, can_write

if TYPE_CHECKING:
    from einsmith.planning.fused_view import FusedView
    from einsmith.targets.cpu.fused.schedule import CpuFusedSchedule

# Up to this many multiplications NumPy's loop is done before a kernel has started.
TINY = 256


class Policy(NamedTuple):
    strategy: Strategy = AUTOMATIC
    tiny: int = TINY
    allows_tf32: bool = False
    fixes_shape: bool = False  # where a kernel gains from having its extents compiled in


DEFAULT = Policy()
ALWAYS_KERNELS = Policy(tiny=0)


class Route(Enum):
    KERNEL = "our kernel"
    TINY = "NumPy's loop, since the step is tiny"
    NO_KERNEL = "NumPy's loop, since its types have no kernel"
    EMPTY = "nothing to multiply, since an extent is 0"


class AnySchedule(Protocol):
    @property
    def family(self) -> str: ...

    @property
    def k_splits(self) -> int: ...

    def into_partial_results(self, dtype: DType) -> Self: ...


S = TypeVar("S", bound=AnySchedule)
S_co = TypeVar("S_co", bound=AnySchedule, covariant=True)


class AnyFusedSchedule(Protocol):
    @property
    def view(self) -> "FusedView": ...

    @property
    def k_splits(self) -> int: ...


class Target(Protocol[S_co]):
    def fuse(self, statement: Fused, view: "FusedView") -> AnyFusedSchedule: ...

    def schedule(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> S_co | None:
        """None if the types have no kernel. A step that `adds_parts` must not be split in turn."""


class OnCpu(NamedTuple):
    threads: int

    def fuse(self, statement: Fused, view: "FusedView") -> "CpuFusedSchedule":
        from einsmith.planning.tuned import decide

        return decide(CpuFusedChoice(view, this_machine(), self.threads), statement)

    def schedule(
        self, statement: Statement, view: View, layouts: Mapping[str, Layout], adds_parts: bool
    ) -> CpuSchedule | None:
        if not (
            can_write(statement.output.dtype) and all(can_read(x.dtype) for x in statement.reads)
        ):
            return None
        if adds_parts:
            return choose(view, this_machine(), 1)
        from einsmith.planning.tuned import decide  # its imports would slow a first tiny call

        return decide(CpuProductChoice(view, this_machine(), self.threads), statement)


class Step(NamedTuple, Generic[S]):
    statement: Statement
    route: Route
    schedule: S | None = None

    @property
    def route_name(self) -> str:
        return self.schedule.family if self.schedule else "numpy"


class FusedStep(NamedTuple):
    statement: Fused
    schedule: Any  # the target's own kind

    @property
    def route_name(self) -> str:
        return "fused"


@dataclass(frozen=True, slots=True)
class Plan(Generic[S]):
    steps: tuple[Step[S] | FusedStep, ...]
    layouts: dict[str, Layout]  # of operands, intermediates and results
    sizes: Sizes
    own_sizes: Sizes  # without the indices that planning added
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def route(self) -> str:
        return "+".join({step.route_name: 0 for step in self.steps})

    def splits_at(self, at: int) -> bool:
        step = self.steps[at]
        return isinstance(step, Step) and step.schedule is not None and step.schedule.k_splits > 1

    def as_planned(self, at: int) -> tuple[Statement, View]:
        """A step as its target saw it: a split sum has the result of the step that totals it."""
        own, total = (self.steps[x].statement for x in (at, at + self.splits_at(at)))
        assert isinstance(own, Statement)
        assert isinstance(total, Statement)
        statement = replace(total, terms=own.terms)
        return statement, make_view(statement, self.sizes, self.layouts)


@dataclass(frozen=True, slots=True)
class EinsumPlan(Plan[S]):
    steps: tuple[Step[S], ...]
    equation: Equation


class Scheduler(Generic[S]):
    """Gives each statement a step, or two if its sum is split."""

    def __init__(
        self, layouts: Mapping[str, Layout], sizes: Sizes, target: Target[S], tiny: int = 0
    ) -> None:
        self.steps: list[Step[S] | FusedStep] = []
        self.layouts, self.sizes = dict(layouts), dict(sizes)
        self._target, self._tiny = target, tiny

    def add(self, statement: Statement | Fused, adds_parts: bool = False) -> None:
        if isinstance(statement, Fused):
            self._add_fused(statement)
            return
        self._lay_out(statement.output)
        if _multiplications(statement, self.sizes) <= self._tiny:
            self.steps.append(Step(statement, Route.TINY))
            return
        schedule = self._target.schedule(
            statement, make_view(statement, self.sizes, self.layouts), self.layouts, adds_parts
        )
        if schedule is None or schedule.k_splits == 1:
            self.steps.append(
                Step(statement, Route.KERNEL if schedule else Route.NO_KERNEL, schedule)
            )
            return
        parts = self._partial_results(statement.output, schedule.k_splits)
        split = schedule.into_partial_results(parts.dtype)
        self.steps.append(Step(Statement(parts, statement.terms), Route.KERNEL, split))
        self.add(replace(statement, terms=(Term((parts,)),)), adds_parts=True)

    def _add_fused(self, fused: Fused) -> None:
        """A reduced result comes in parts, which a further step adds up."""
        from einsmith.planning.fused_view import make_fused_view

        schedule = self._target.fuse(fused, make_fused_view(fused, self.sizes, self.layouts))
        part, results = f"part'step{len(self.steps)}", []
        totals: list[Statement] = []
        self.sizes[part] = schedule.k_splits
        for result in fused.results:
            if result.reduced:
                kept = [part, *(index for index in fused.space if index not in result.reduced)]
                name = f"parts'step{len(self.steps) + len(totals)}"
                parts = Access(name, tuple(map(Affine.of, kept)), schedule.view.sum_type)
                self._lay_out(parts)
                totals.append(
                    Statement(result.output, (Term((parts,)),), accumulates=result.accumulates)
                )
                result = replace(result, output=parts, accumulates=False)
            results.append(result)
        self.steps.append(FusedStep(replace(fused, results=tuple(results)), schedule))
        for total in totals:
            self.add(total)

    def _lay_out(self, access: Access) -> None:
        if access.tensor not in self.layouts:
            shape = tuple([self.sizes[x] for x in access.indices])
            self.layouts[access.tensor] = Layout.contiguous(shape, access.dtype)

    def _partial_results(self, output: Access, count: int) -> Access:
        """One for each part of the depth, dense, with its axes nested as the output's are."""
        strides = index_strides(output, self.layouts[output.tensor].strides)
        part = f"part'step{len(self.steps)}"
        nested = (part, *sorted(strides, key=lambda index: -abs(strides[index])))
        parts = Access(
            f"parts'step{len(self.steps)}", tuple(map(Affine.of, nested)), summed_in(output.dtype)
        )
        self.sizes[part] = count
        self._lay_out(parts)
        return parts


def make_plan(
    equation: Equation,
    operands: Sequence[Layout],
    conjugates: Sequence[bool],
    result: Layout,
    policy: Policy,
    target: Target[S],
) -> EinsumPlan[S]:
    statement = equation.statement([x.dtype for x in operands], conjugates, result.dtype)
    layouts = {operand_name(at): layout for at, layout in enumerate(operands)}
    inputs, sizes = tuple(layouts), equation.sizes
    scheduler = Scheduler(layouts | {RESULT: result}, sizes, target, policy.tiny)
    strides = {name: layout.strides for name, layout in scheduler.layouts.items()}
    program = split_into_pairs(statement, sizes, strides, policy.strategy, summed_in(result.dtype))
    if 0 in sizes.values():
        scheduler.steps.append(Step(statement, Route.EMPTY))
    elif (
        len(operands) <= numpy_route.MAX_OPERANDS
        and _multiplications(statement, sizes) <= policy.tiny
    ):
        scheduler.steps.append(Step(statement, Route.TINY))
    else:
        for pair in program.statements:
            scheduler.add(pair)
    steps = tuple([step for step in scheduler.steps if isinstance(step, Step)])
    return EinsumPlan(steps, scheduler.layouts, scheduler.sizes, sizes, inputs, (RESULT,), equation)


def plan_problem(
    problem: Problem, dtype: DType, policy: Policy, target: Target[S]
) -> EinsumPlan[S]:
    """The plan for C-contiguous tensors of one type."""
    equation = bind(problem.subscripts, problem.shapes)
    *operands, result = (
        Layout.contiguous(x, dtype) for x in (*problem.shapes, equation.output_shape)
    )
    for at, operand in enumerate(operands):
        operand.check_size(f"operand {at}")
    result.check_size("the result")
    return make_plan(equation, operands, [False] * len(operands), result, policy, target)


def _multiplications(statement: Statement, sizes: Sizes) -> int:
    term = statement.terms[0]
    return prod([sizes[index] for index in term.indices]) * max(1, len(term.factors) - 1)
