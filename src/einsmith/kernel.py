"""`compile`: a contraction planned and built ahead of its first call."""

from collections.abc import Mapping
from typing import Any

from einsmith.backends import PlannedForGpu, plan_for
from einsmith.explanation.report import Explanation
from einsmith.frontends.problem import Problem, make_problem
from einsmith.ir.dtypes import DType, as_dtype, name_of
from einsmith.runtime import dispatch
from einsmith.runtime.arrays import is_on_gpu, place_of, shape_of
from einsmith.runtime.options import Options, allows_tf32
from einsmith.runtime.plans import ALWAYS_KERNELS, Policy
from einsmith.runtime.scales import make_scales
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu.source import can_write


def kernel_dtype(given: Any) -> DType:
    try:
        dtype = as_dtype(given)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{given!r} is not a dtype; try 'float32' or 'complex128'") from None
    if not can_write(dtype):
        raise TypeError(f"kernels take floats, complex numbers and integers, not {name_of(dtype)}")
    return dtype


class Kernel:
    """What `compile` returns. Call it with the operands, by position."""

    def __init__(self, problem: Problem, dtype: DType, target: str, policy: Policy) -> None:
        self._problem, self._dtype, self._target, self._policy = problem, dtype, target, policy
        self._text = str(problem.subscripts)
        self._shapes = problem.shapes if policy.fixes_shape else None
        self._planned = plan_for(target, problem, dtype, policy, get_num_threads())
        self._planned.build()

    def __call__(self, *operands: Any, out: Any = None, alpha: Any = 1, beta: Any = 0) -> Any:
        """`alpha * product + beta * out`. Operands may have any strides, and narrower types."""
        if len(operands) != len(self._problem.subscripts.inputs):
            count = len(self._problem.subscripts.inputs)
            raise TypeError(f"{self._text!r} takes {count} operand(s), not {len(operands)}")
        for at, expected in enumerate(self._shapes or ()):
            if (shape := shape_of(operands[at], at)) != expected:
                raise ValueError(self._wrong_shape(at, shape, expected))
        if is_on_gpu(operands[0]) != isinstance(self._planned, PlannedForGpu):
            place = place_of(operands[0])
            raise TypeError(f"operand 0 is on {place}, but the kernel's target is {self._target}")
        options = Options(out, self._dtype, policy=self._policy, scales=make_scales(alpha, beta))
        return dispatch.contract(self._text, operands, options)

    def _wrong_shape(self, at: int, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
        labels = self._problem.subscripts.inputs[at]
        sizes = ", ".join(
            f"{label}={extent}" for label, extent in zip(labels, expected, strict=True)
        )
        return (
            f"operand {at} has shape {shape}, but was compiled for ({sizes}); "
            "compile with dynamic=True to take any extents"
        )

    @property
    def source(self) -> str:
        """The C or CUDA of each kernel that the plan uses, one translation unit after another."""
        statements = "".join(f" * {step.statement}\n" for step in self._planned.plan.steps)
        return f"/* {self._text}\n *\n{statements} */\n" + "\n".join(self._planned.sources())

    def explain(self) -> Explanation:
        """The view, the tiles, the predicted time and traffic, and what was rejected."""
        return self._planned.explain()

    def __repr__(self) -> str:
        sizes = " ".join(f"{index}={extent}" for index, extent in self._problem.sizes.items())
        return f"<einsmith.Kernel {self._text} {sizes} {name_of(self._dtype)}>"


def compile(
    problem: str,
    sizes: Mapping[str, int],
    *,
    dtype: Any = "float64",
    target: str = "cpu",
    dynamic: bool = False,
    precision: str | None = None,
) -> Kernel:
    """Plans and builds the contraction that the einsum subscripts `problem` describe.

    `sizes` gives each index's extent. With `dynamic=True` each call takes its extents from its
    arrays instead. `target` is "cpu", "cuda", or an architecture such as "cuda:sm_90".
    """
    policy = ALWAYS_KERNELS._replace(allows_tf32=allows_tf32(precision), fixes_shape=not dynamic)
    return Kernel(make_problem(problem, sizes), kernel_dtype(dtype), target, policy)
