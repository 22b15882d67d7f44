"""`compile`: a contraction planned and built ahead of its first call."""

from collections.abc import Mapping
from typing import Any

from einsmith.explanation import Explanation, explain
from einsmith.frontends.problem import Problem, make_problem
from einsmith.ir.dtypes import DType, as_dtype, name_of
from einsmith.runtime import dispatch, native
from einsmith.runtime.arrays import shape_of
from einsmith.runtime.execution import Executable
from einsmith.runtime.plans import ALWAYS_KERNELS, plan_problem
from einsmith.runtime.scales import make_scales
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu.source import can_write, kernel_source

TARGETS = ("cpu",)


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise ValueError(f"there is no target {target!r}; the targets are: {', '.join(TARGETS)}")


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

    def __init__(self, problem: Problem, dtype: DType, dynamic: bool) -> None:
        self._problem, self._dtype = problem, dtype
        self._text = str(problem.subscripts)
        self._shapes = None if dynamic else problem.shapes
        self._threads = get_num_threads()
        self._plan = plan_problem(problem, dtype, ALWAYS_KERNELS, self._threads)
        self._has_kernels = Executable(self._plan).has_kernels  # builds and loads them now

    def __call__(self, *operands: Any, out: Any = None, alpha: Any = 1, beta: Any = 0) -> Any:
        """`alpha * product + beta * out`. Operands may have any strides, and narrower types."""
        if len(operands) != len(self._problem.subscripts.inputs):
            count = len(self._problem.subscripts.inputs)
            raise TypeError(f"{self._text!r} takes {count} operand(s), not {len(operands)}")
        for at, expected in enumerate(self._shapes or ()):
            if (shape := shape_of(operands[at], at)) != expected:
                raise ValueError(self._wrong_shape(at, shape, expected))
        scales = make_scales(alpha, beta)
        options = dispatch.Options(out, self._dtype, policy=ALWAYS_KERNELS, scales=scales)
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
        """The C of each kernel that the plan uses, one translation unit after another."""
        keys = {native.key_for(step.schedule): 0 for step in self._plan.steps if step.schedule}
        statements = "".join(f" * {step.statement}\n" for step in self._plan.steps)
        return f"/* {self._text}\n *\n{statements} */\n" + "\n".join(map(kernel_source, keys))

    def explain(self) -> Explanation:
        """The view, the tiles, the predicted time and traffic, and what was rejected."""
        return explain(self._text, self._plan, self._threads, self._has_kernels)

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
) -> Kernel:
    """Plans and builds the contraction that the einsum subscripts `problem` describe.

    `sizes` gives each index's extent. With `dynamic=True` each call takes its extents from its
    arrays instead.
    """
    check_target(target)
    return Kernel(make_problem(problem, sizes), kernel_dtype(dtype), dynamic)
