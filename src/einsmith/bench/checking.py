"""Checks our whole results against a peer's, at the benchmark's own size and in its layouts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from einsmith.bench.calls import TimedCall, call_for
from einsmith.bench.peers import Setting
from einsmith.bench.problems import stored_operands
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem
from einsmith.ir.dtypes import Array, DType, name_of, summed_in
from einsmith.tuning.agreement import agree, is_one_sum, tolerance_for

STALE = 99  # It fills a given result, so that an element that is not written shows.

_PERIOD = 1_000_003  # It is prime, so that repeating the values lines up with no axis.
# With no zero every term counts, and with mixed signs sums stay small enough for 16 bits to tell.
_INTEGERS = np.array([-2, -1, 1, 2], np.int8)


def _values(problem: AnyProblem, dtype: DType, count: int, rng: np.random.Generator) -> Array:
    parts: Any = rng.choice(_INTEGERS, (2, count))
    if isinstance(problem, Formula) and dtype.kind in "fc" and not is_one_sum(problem, dtype):
        # Exponentials of integer sums would overflow, and integer divisors would often be zero.
        divides = any("/" in str(x) for x in problem.workload(dtype).program.statements)
        parts = rng.uniform(-0.5, 0.5, parts.shape) if divides else parts / 4
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


class CheckingWorker(ABC):
    """A peer's process, which also runs einsmith. Its arrays are NumPy's or PyTorch's."""

    def __init__(self, peer: str, setting: Setting) -> None:
        self._peer, self._setting = peer, setting

    @abstractmethod
    def repeated(self, values: Array, shape: Sequence[int], dtype: str) -> Any:
        """Returns a contiguous array that repeats the values."""

    @abstractmethod
    def converted(self, array: Any, dtype: str) -> Any:
        """Returns a copy in another type."""

    @abstractmethod
    def our_results(self, problem: AnyProblem, operands: list[Any]) -> list[Any]:
        """Returns one result for each way of calling einsmith that is timed."""

    def own_result(self, problem: AnyProblem, operands: list[Any], dtype: str) -> Any:
        return self._call(self._peer, problem, operands, dtype)()

    def _call(self, peer: str, problem: AnyProblem, operands: list[Any], dtype: str) -> TimedCall:
        return call_for(peer, problem, operands, dtype, self._setting)

    def _draw_operands(self, problem: AnyProblem, seed: int) -> list[Any]:
        rng, dtype, operands = np.random.default_rng(seed), self._setting.dtype, []
        for stored in stored_operands(problem, dtype):
            values = _values(problem, summed_in(dtype), min(prod(stored.shape), _PERIOD), rng)
            operands.append(stored.view_of(self.repeated(values, stored.shape, name_of(dtype))))
        return operands

    def check(self, problem: AnyProblem, draws: int) -> bool | None:
        """Returns None if the peer's results held nothing finite to compare."""
        dtype, sum_type = self._setting.dtype, summed_in(self._setting.dtype)
        narrow, wide = name_of(dtype), name_of(sum_type)
        tolerance = tolerance_for(problem, dtype, self._setting.precision)
        is_exact, verdict = is_one_sum(problem, dtype), None
        for seed in range(draws):
            operands = self._draw_operands(problem, seed)
            copies = [self.converted(x, wide) for x in operands]  # `+=` changes an operand.
            # Ours come first, so that no memory that they are given holds the right answer already.
            results = self.our_results(problem, operands)
            expected = self.own_result(problem, copies, wide)
            del operands, copies
            if is_exact and sum_type.kind == "f":
                expected = expected.round()  # A peer may convolve by Winograd's method or by FFT.
            elif is_exact and sum_type.kind == "c":
                expected = expected.real.round() + 1j * expected.imag.round()
            if narrow != wide:
                expected = self.converted(self.converted(expected, narrow), wide)
            widened = (x if narrow == wide else self.converted(x, wide) for x in results)
            if not all(agree(result, expected, tolerance) for result in widened):
                return False
            if verdict or 0 in expected.shape or (abs(expected) < inf).any():
                verdict = True
        return verdict
