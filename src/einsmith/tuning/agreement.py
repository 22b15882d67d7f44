"""Whether two ways of computing a problem gave the same result, on operands chosen for that."""

from math import inf
from typing import Any

import numpy as np

from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.ir.dtypes import BFLOAT16, DType, summed_in
from einsmith.ir.statements import TOTAL

_BFLOAT16_EPSILON = 2.0**-7


def is_one_sum(problem: AnyProblem, dtype: DType) -> bool:
    """Whether each result is one plain sum of products of two operands, with no intermediate."""
    if isinstance(problem, Layer):
        return True
    statement, *others = problem.workload(dtype).program.statements
    factors, scales = statement.factors, [term.scale for term in statement.terms]
    if others or statement.epilogue != TOTAL or statement.reduced or scales != [1]:
        return False
    unshared = set(factors[0].indices) ^ set(factors[-1].indices)
    are_distinct = len({x.tensor for x in factors}) == len(factors)  # Squares make large sums.
    return are_distinct and len(factors) <= 2 and unshared <= set(statement.kept)


def tolerance_for(problem: AnyProblem, dtype: DType, precision: str | None) -> float:
    """Returns 0 where small integers give the same result in any order, even in 16 bits or TF32.

    Otherwise it is half the digits of the sums, or two units in the last place of a narrower type.
    """
    sum_type = summed_in(dtype)
    if (is_one_sum(problem, dtype) and precision != "fast") or sum_type.kind not in "fc":
        return 0
    is_short = dtype == BFLOAT16 or precision == "tf32"
    epsilon = _BFLOAT16_EPSILON if is_short else np.finfo(dtype).eps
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
