"""Plans as the tests want them, with no arrays and no compiler."""

from einsmith.ir.dtypes import as_dtype
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, NumpyTarget
from einsmith.runtime import targets
from einsmith.runtime.cpu.numpy_executor import on_numpy


def plan_for(problem, dtype, target="cpu", policy=ALWAYS_KERNELS, threads=2):
    workload = problem.workload(as_dtype(dtype))
    return make_plan(workload, {}, targets.target_named(target, policy, threads), policy)


def run_on_numpy(workload, arrays):
    """`arrays` has the outputs, and the inputs that are present."""
    executor = on_numpy(make_plan(workload, {}, NumpyTarget(), ALWAYS_KERNELS))
    executor = executor.without(frozenset(workload.inputs) - arrays.keys())
    executor.run(*map(arrays.__getitem__, executor.plan.arguments))
