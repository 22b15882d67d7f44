"""Statements that NumPy runs: tiny ones, types that have no kernel, and all if nothing compiles."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy._core.multiarray import c_einsum

from einsmith.frontends.equation import Equation
from einsmith.ir import Access, Statement
from einsmith.ir.dtypes import BFLOAT16, Array, DType, convert, summed_in
from einsmith.runtime.scales import UNSCALED, Scales

MAX_LABELS = len(string.ascii_letters)
MAX_OPERANDS = 31


def _in_letters(inputs: Sequence[Sequence[str]], output: Sequence[str]) -> str:
    distinct = {label: 0 for labels in inputs for label in labels}
    if len(distinct) > MAX_LABELS:
        raise ValueError(f"NumPy runs this step, and it takes at most {MAX_LABELS} indices")
    letter = dict(zip(distinct, string.ascii_letters, strict=False)).__getitem__
    return f"{','.join([''.join(map(letter, x)) for x in inputs])}->{''.join(map(letter, output))}"


def plain_call(equation: Equation, dtypes: Sequence[DType], dtype: DType) -> Callable[..., Any]:
    """NumPy's loop with nothing around it: the least that a tiny call can cost."""
    options: dict[str, Any] = {"order": "C"} if len(equation.output) > 1 else {}
    if any(own != dtype for own in dtypes):
        options["dtype"] = dtype
    return partial(c_einsum, _in_letters(equation.inputs, equation.output), **options)


def _labels(access: Access) -> list[str]:
    """Axes of extent 1 have no index; they are squeezed away."""
    return [subscript.terms[0][0] for subscript in access.subscripts if subscript.terms]


class NumpyStep:
    def __init__(self, statement: Statement, through_blas: bool = False) -> None:
        self._factors = statement.terms[0].factors
        self._dtype = summed_in(statement.output.dtype)
        self._einsum = partial(np.einsum, optimize=True) if through_blas else c_einsum
        self._converts = through_blas
        self._subscripts = _in_letters(list(map(_labels, self._factors)), _labels(statement.output))

    def run(self, operands: Sequence[Array], out: Array, scales: Scales) -> None:
        arrays = []
        for array, factor in zip(operands, self._factors, strict=True):
            if self._converts or array.dtype == BFLOAT16:
                array = convert(array, self._dtype)
            arrays.append((np.asarray(array.conj()) if factor.conjugate else array).squeeze())
        out = out.squeeze()
        if scales is UNSCALED and out.dtype == self._dtype and out.dtype.kind != "O":
            self._einsum(self._subscripts, *arrays, dtype=self._dtype, out=out)
            return
        total = np.empty(out.shape, self._dtype)
        total[()] = self._einsum(self._subscripts, *arrays, dtype=self._dtype)
        store_scaled(total, out, scales)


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
