"""Checks our whole results against a peer's, at the benchmark's own size and in its layouts."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, Protocol

import numpy as np

from einsmith.bench.problems import StoredOperand
from einsmith.bench.setting import Setting
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import Array, DType, name_of, summed_in
from einsmith.tuning.agreement import agree, is_one_sum, tolerance_for

STALE = 99  # It fills a given result, so that an element that is not written shows.

_PERIOD = 1_000_003  # It is prime, so that repeating the values lines up with no axis.
# With no zero every term counts, and with mixed signs sums stay small enough for 16 bits to tell.
_INTEGERS = np.array([-2, -1, 1, 2], np.int8)


class Checker(Protocol):
    """A peer's process, which also runs einsmith. Its arrays are NumPy's or PyTorch's."""

    def repeated(self, values: Array, shape: Sequence[int], dtype: str) -> Any:
        """Returns a contiguous array that repeats the values."""

    def converted(self, array: Any, dtype: str) -> Any:
        """Returns a copy in another type."""

    def our_results(self, problem: AnyProblem, operands: list[Any]) -> list[Any]:
        """Returns one result for each way of calling einsmith that is timed."""

    def own_result(self, problem: AnyProblem, operands: list[Any], dtype: str) -> Any: ...


def _values(problem: AnyProblem, dtype: DType, count: int, rng: np.random.Generator) -> Array:
    parts: Any = rng.choice(_INTEGERS, (2, count))
    if isinstance(problem, Formula) and dtype.kind in "fc" and not is_one_sum(problem, dtype):
        # Exponentials of integer sums would overflow, and integer divisors would often be zero.
        divides = any("/" in str(x) for x in problem.workload(dtype).program.statements)
        parts = rng.uniform(-0.5, 0.5, parts.shape) if divides else parts / 4
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def draw_operands(
    checker: Checker,
    problem: AnyProblem,
    setting: Setting,
    stored: Sequence[StoredOperand],
    seed: int,
) -> list[Any]:
    rng, sum_type = np.random.default_rng(seed), summed_in(setting.dtype)
    operands = []
    for own in stored:
        values = _values(problem, sum_type, min(prod(own.shape), _PERIOD), rng)
        operands.append(own.view_of(checker.repeated(values, own.shape, setting.dtype_name)))
    return operands


def check(
    checker: Checker,
    problem: AnyProblem,
    setting: Setting,
    stored: Sequence[StoredOperand],
    draws: int,
) -> bool | None:
    """Returns None if the peer's results held nothing finite to compare."""
    sum_type = summed_in(setting.dtype)
    wide = name_of(sum_type)
    tolerance = tolerance_for(problem, setting.dtype, bool(setting.precision))
    is_exact, verdict = is_one_sum(problem, setting.dtype), None
    for seed in range(draws):
        operands = draw_operands(checker, problem, setting, stored, seed)
        copies = [checker.converted(x, wide) for x in operands]  # `+=` changes an operand
        # Ours come first, so that no memory that they are given can hold the right answer already.
        results = checker.our_results(problem, operands)
        expected = checker.own_result(problem, copies, wide)
        del operands, copies
        if is_exact and sum_type.kind == "f":
            expected = expected.round()  # A peer may convolve by Winograd's method or by FFT.
        elif is_exact and sum_type.kind == "c":
            expected = expected.real.round() + 1j * expected.imag.round()
        if is_narrow := sum_type != setting.dtype:
            expected = checker.converted(checker.converted(expected, setting.dtype_name), wide)
        for result in results:
            if not agree(
                checker.converted(result, wide) if is_narrow else result, expected, tolerance
            ):
                return False
        if verdict or 0 in expected.shape or (abs(expected) < inf).any():
            verdict = True
    return verdict
