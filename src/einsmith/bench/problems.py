"""What the benchmark asks of a problem of any kind."""

from math import prod
from typing import Any

from einsmith.backends import PlannedForCpu
from einsmith.frontends.equation import Shape
from einsmith.frontends.presets import LAYOUTS, AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.runtime.plans import ALWAYS_KERNELS


def encoded(problem: AnyProblem) -> list[Any]:
    """The arguments of `read_problem`."""
    variant = (
        [problem.asked.value, LAYOUTS[problem.channels_last]] if isinstance(problem, Layer) else []
    )
    return [problem.text, dict(problem.sizes), *variant]


def stored_shapes(problem: AnyProblem, dtype: DType) -> list[Shape]:
    """Of the operands as they lie in memory: with channels last, if they are."""
    if isinstance(problem, Problem):
        return list(problem.shapes)
    if isinstance(problem, Layer):
        shapes = map(problem.convolution.shape, problem.which.tensors[:2])
        return [(x[0], *x[2:], x[1]) if problem.channels_last else x for x in shapes]
    workload = problem.workload(dtype)
    return [workload.shapes[name] for name in workload.inputs]


def has_channels_last(problem: AnyProblem) -> bool:
    return isinstance(problem, Layer) and problem.channels_last


def elements_of(problem: AnyProblem, dtype: DType) -> int:
    """In the operands and the result together."""
    if isinstance(problem, Problem):
        return problem.elements
    workload = problem.workload(dtype)
    return sum(prod(workload.shape_of(x)) for x in {*workload.inputs, *workload.program.outputs})


def useful_flops(problem: AnyProblem, dtype: DType) -> int:
    if isinstance(problem, Layer):
        return problem.convolution.multiply_adds * (8 if dtype.kind == "c" else 2)
    planned = PlannedForCpu(problem, dtype, ALWAYS_KERNELS, threads=1)
    return sum(step.get("flops", 0) for step in planned.explain().data["steps"])
