"""Statements that NumPy runs: tiny ones, types that have no kernel, and all if nothing compiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy._core.multiarray import c_einsum

from einsmith.frontends.equation import Equation
from einsmith.ir import Access, Sizes, Statement
from einsmith.ir.dtypes import Array, DType, convert, summed_in
from einsmith.runtime.numpy_sums import Factor, SumOfProducts, in_letters, part_in
from einsmith.runtime.scales import UNSCALED, Scales

MAX_OPERANDS = 31


def plain_call(equation: Equation, dtypes: Sequence[DType], dtype: DType) -> Callable[..., Any]:
    """NumPy's loop with nothing around it: the least that a tiny call can cost."""
    options: dict[str, Any] = {"order": "C"} if len(equation.output) > 1 else {}
    if any(own != dtype for own in dtypes):
        options["dtype"] = dtype
    return partial(c_einsum, in_letters(equation.inputs, equation.output), **options)


def _labels(access: Access) -> list[str]:
    """Axes of extent 1 have no index; they are squeezed away."""
    return [subscript.terms[0][0] for subscript in access.subscripts if subscript.terms]


class NumpyStep:
    def __init__(self, statement: Statement, sizes: Sizes, through_blas: bool = False) -> None:
        self._kept, self._dtype = _labels(statement.output), summed_in(statement.output.dtype)
        factors = [Factor(_labels(x), x.conjugate) for x in statement.terms[0].factors]
        self._sum = SumOfProducts(factors, self._kept, sizes, self._dtype, through_blas)
        # Most steps are tiny, and those go straight to NumPy's loop.
        is_as_stored = all(x.dtype == self._dtype and not x.conjugate for x in statement.reads)
        is_simple = is_as_stored and not (through_blas or self._dtype.hasobject)
        self._is_direct = is_simple and self._sum.is_one_box and not self._sum.only_copies

    def run(self, operands: Sequence[Array], out: Array, scales: Scales) -> None:
        arrays, out = [array.squeeze() for array in operands], out.squeeze()
        is_in_place = scales is UNSCALED and out.dtype == self._dtype
        if is_in_place and self._is_direct:
            c_einsum(self._sum.subscripts, *arrays, dtype=self._dtype, out=out)
            return
        for box in self._sum.boxes():
            part = part_in(box, out, self._kept)
            if is_in_place:
                self._sum.write(box, arrays, part)
            else:
                total = np.empty(part.shape, self._dtype)
                self._sum.write(box, arrays, total)
                store_scaled(total, part, scales)


def store_scaled(total: Array, out: Array, scales: Scales) -> None:
    """`out = alpha * total + beta * out`; `total` is spent."""
    with np.errstate(all="ignore"):  # as in the kernels, and in NumPy's einsum
        if scales is not UNSCALED:
            alpha, beta = scales.as_array(total.dtype)
            _scale(total, alpha)
            if beta:
                old = convert(out, total.dtype).copy()
                _scale(old, beta)
                total += old
        out[...] = convert(total, out.dtype)


def _scale(values: Array, factor: Any) -> None:
    if values.dtype.kind == "c" and not factor.imag:  # 0 * inf in a cross term would be NaN
        np.multiply(values.real, factor.real, out=values.real)
        np.multiply(values.imag, factor.real, out=values.imag)
    else:
        values *= factor
