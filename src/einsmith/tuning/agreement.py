"""Whether two ways of computing a problem gave the same result, on operands chosen for that."""

from math import inf
from typing import Any

import numpy as np

from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import BFLOAT16, DType, summed_in

_BFLOAT16_EPSILON = 2.0**-7


def is_one_sum(problem: AnyProblem) -> bool:
    """Whether each result is one sum of products of two operands, with no intermediate."""
    if not isinstance(problem, Problem):
        return isinstance(problem, Layer)
    first, *others = map(set, problem.subscripts.inputs)
    return not others or (len(others) == 1 and first ^ others[0] <= set(problem.subscripts.output))


def tolerance_for(problem: AnyProblem, dtype: DType, allows_tf32: bool) -> float:
    """Returns 0 where small integers give the same result in any order, even in 16 bits or TF32.

    Otherwise it is half the digits of the sums, or two units in the last place of a narrower type.
    """
    sum_type = summed_in(dtype)
    if is_one_sum(problem) or sum_type.kind not in "fc":
        return 0
    epsilon = _BFLOAT16_EPSILON if dtype == BFLOAT16 or allows_tf32 else np.finfo(dtype).eps
    return max(float(np.finfo(sum_type).eps) ** 0.5, 2 * float(epsilon))


def agree(got: Any, expected: Any, tolerance: float) -> bool:
    """Compares every element of two NumPy arrays or of two tensors.

    The tolerance is a share of the expected element's magnitude plus the mean one.
    """
    if got.shape != expected.shape:
        return False
    if (same := got == expected).all():
        return True
    same |= (got != got) & (expected != expected)
    if tolerance and (is_finite := (size := abs(expected)) < inf).any():
        with np.errstate(invalid="ignore", over="ignore"):
            same |= is_finite & (abs(got - expected) <= tolerance * (size + size[is_finite].mean()))
    return bool(same.all())
