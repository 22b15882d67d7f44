"""What the benchmark asks of a problem of any kind."""

from math import prod
from typing import Any, NamedTuple

from einsmith.backends import PlannedForCpu
from einsmith.frontends.equation import Shape
from einsmith.frontends.presets import LAYOUTS, AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.runtime.plans import ALWAYS_KERNELS


def encoded(problem: AnyProblem) -> list[Any]:
    """The arguments of `read_problem`."""
    if isinstance(problem, Layer) and problem.command:
        layout = None if problem.other_layout else LAYOUTS[problem.channels_last]
        return [problem.command.text, {}, problem.asked.value, layout]
    variant = (
        [problem.asked.value, LAYOUTS[problem.channels_last]] if isinstance(problem, Layer) else []
    )
    return [problem.text, dict(problem.sizes), *variant]


class Stored(NamedTuple):
    """An operand as it lies in memory."""

    shape: Shape
    has_channels_last: bool = False


def stored_operands(problem: AnyProblem, dtype: DType) -> list[Stored]:
    if isinstance(problem, Problem):
        return list(map(Stored, problem.shapes))
    if not isinstance(problem, Layer):
        workload = problem.workload(dtype)
        return [Stored(workload.shapes[name]) for name in workload.inputs]
    *read, written = problem.which.tensors
    operands = []
    for name in read:
        x, is_last = problem.convolution.shape(name), problem.has_channels_last(name)
        operands.append(Stored((x[0], *x[2:], x[1]) if is_last else x, is_last))
    return operands + [Stored(problem.convolution.shape(written)[1:2])] * problem.has_bias


def elements_of(problem: AnyProblem, dtype: DType) -> int:
    """In the operands and the result together."""
    if isinstance(problem, Problem):
        return problem.elements
    workload = problem.workload(dtype)
    return sum(prod(workload.shape_of(x)) for x in {*workload.inputs, *workload.program.outputs})


def demands_of(problem: AnyProblem, dtype: DType) -> dict[str, int]:
    """What its floor is made of: the useful arithmetic, and one pass over the tensors."""
    work = PlannedForCpu(problem, dtype, ALWAYS_KERNELS, threads=1).work()
    return {"flops": work.flops, "bytes": work.bytes}
