"""Gives the benchmark one view of problems of every kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from einsmith.bench.generators.attention import AttentionProgram
from einsmith.bench.peers import Setting
from einsmith.bench.plain_c import LoopsInC
from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.planning.plan import Plan
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, Policy
from einsmith.runtime.arrays import is_tensor
from einsmith.runtime.targets import this_cpu
from einsmith.runtime.work import Place, work_of
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.target import GpuTarget


class StoredOperand(NamedTuple):
    """An operand as it lies in memory."""

    shape: Shape
    axes: Sequence[int] = ()  # These give the operand's own order, as in `numpy.transpose`.
    # This is an axis, and the slice of it that is used.
    part: tuple[int, int, int, int] | None = None

    @classmethod
    def permuted(cls, shape: Shape, outermost_first: Sequence[int]) -> "StoredOperand":
        axes = tuple(map(outermost_first.index, range(len(shape))))
        return cls(tuple(shape[axis] for axis in outermost_first), axes)

    def view_of(self, array: Any) -> Any:
        """Returns the operand's view of a NumPy array or a tensor that has this shape."""
        if self.part:
            axis, *ends = self.part
            array = array[(slice(None),) * axis + (slice(*ends),)]
        if not self.axes:
            return array
        return array.permute(*self.axes) if is_tensor(array) else array.transpose(self.axes)


class Drawn(NamedTuple):
    """The element type and the layouts that a generated case adds to its problem."""

    dtype: str
    operands: tuple[StoredOperand, ...]


@dataclass(frozen=True, kw_only=True)
class DrawnProblem(Problem):
    drawn: Drawn


@dataclass(frozen=True, kw_only=True)
class DrawnLayer(Layer):
    drawn: Drawn


def own_dtype(problem: AnyProblem) -> str | None:
    if isinstance(problem, LoopsInC | AttentionProgram):
        return problem.dtype
    return problem.drawn.dtype if isinstance(problem, DrawnProblem | DrawnLayer) else None


def stored_operands(problem: AnyProblem, dtype: DType) -> list[StoredOperand]:
    if isinstance(problem, DrawnProblem | DrawnLayer):
        return list(problem.drawn.operands)
    if isinstance(problem, Problem):
        return list(map(StoredOperand, problem.shapes))
    if not isinstance(problem, Layer):
        workload = problem.workload(dtype)
        for name in sorted(workload.tables):
            raise ValueError(f"the time depends on the values in {name}, so time a call instead")
        return [StoredOperand(workload.shapes[name]) for name in workload.inputs]
    *read, written = problem.which.tensors
    operands = []
    for name in read:
        shape, is_last = problem.convolution.shape(name), problem.has_channels_last(name)
        channels_last = (0, *range(2, len(shape)), 1)
        operands.append(
            StoredOperand.permuted(shape, channels_last) if is_last else StoredOperand(shape)
        )
    return operands + [StoredOperand(problem.convolution.shape(written)[1:2])] * problem.has_bias


def result_shape(problem: Problem) -> Shape:
    return problem.shape_of(problem.subscripts.output)


def elements_of(problem: AnyProblem, dtype: DType) -> int:
    """Counts the elements of the operands and the result together."""
    if isinstance(problem, Problem):
        return problem.elements
    workload = problem.workload(dtype)
    return sum(prod(workload.shape_of(x)) for x in {*workload.inputs, *workload.program.outputs})


def demands_of(problem: AnyProblem, dtype: DType) -> dict[str, int]:
    """Returns the roofline's inputs: the useful arithmetic, and one pass over the tensors."""
    work = work_of(make_plan(problem.workload(dtype), {}, this_cpu(1), ALWAYS_KERNELS), Place(1))
    return {"flops": work.flops, "bytes": work.bytes}


def gpu_plan(problem: AnyProblem, setting: Setting, device: Device, fixes_shape: bool) -> Plan:
    policy = Policy(allows_tf32=bool(setting.precision), fixes_shape=fixes_shape)
    return make_plan(problem.workload(setting.dtype), {}, GpuTarget(device, policy), policy)
