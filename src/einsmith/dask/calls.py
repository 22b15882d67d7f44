"""Turns one call that has a Dask array into a lazy result."""

from collections.abc import Sequence
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import handle_out

from einsmith.dask import tasks
from einsmith.dask.graphs import DaskFactor, axes_of, multiply
from einsmith.dask.grids import ChunkGrid, agreed_grid
from einsmith.frontends.equation import RESULT, Equation, bind, check_out_shape, operand_name
from einsmith.frontends.subscripts import Labels, Subscripts, parse
from einsmith.ir import Statement
from einsmith.ir.dtypes import BFLOAT16, DType, as_dtype, is_numeric, summed_in
from einsmith.ir.layouts import Layout
from einsmith.planning.pairwise import numbered, split_into_pairs
from einsmith.runtime import arrays
from einsmith.runtime.options import Options
from einsmith.runtime.orders import check_order
from einsmith.runtime.promotion import Types, check_casting, resolve_types


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    check_casting(options.casting)
    check_order(options.order)
    options.check_beta()
    operands = [_adopt(x, f"operand {at}") for at, x in enumerate(given)]
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    equation = bind(parsed, [x.shape for x in operands])
    if options.allows_view and equation.only_rearranges and operands[0].ndim == len(equation.sizes):
        return operands[0].transpose([equation.inputs[0].index(x) for x in equation.output])

    out = options.out
    if out is not None:
        _check_out(out, equation)
    types = resolve_types(
        tuple(as_dtype(x.dtype) for x in operands),
        () if options.dtype is None else (as_dtype(options.dtype),),
        () if out is None else (as_dtype(out.dtype),),
        options.casting,
        options.scales.kinds,
    )
    beta = options.scales.beta
    dtype = _public(types.common if beta == 0 else summed_in(types.common))
    result = _product(equation, _all_chunked(equation, operands), types, options, dtype)
    return result if out is None else _write(result, out, beta)


def _adopt(given: Any, name: str) -> Any:
    """Returns an operand as a Dask array or a NumPy one."""
    if not isinstance(given, da.Array):
        array = arrays.adopt(given, name).array
        return array.view(_public(array.dtype)) if array.dtype == BFLOAT16 else array
    if not isinstance(given._meta, np.ndarray | np.generic):
        kind = type(given._meta)
        raise TypeError(
            f"{name} has chunks of type {kind.__module__}.{kind.__name__}, "
            "but einsmith takes Dask arrays of NumPy chunks only"
        )
    if not is_numeric(as_dtype(given.dtype)):
        raise TypeError(f"{name} has dtype {given.dtype}, which is not numeric")
    return given


def _public(dtype: DType) -> DType:
    """Returns the type that the caller knows, which differs for bfloat16."""
    try:
        return np.dtype("bfloat16") if dtype == BFLOAT16 else dtype
    except TypeError:
        raise TypeError("Dask can hold bfloat16 only once ml_dtypes is imported") from None


def _check_out(out: Any, equation: Equation) -> None:
    if not isinstance(out, da.Array | np.ndarray):
        raise TypeError(f"out must be a Dask array or a NumPy array, not {type(out).__name__}")
    if isinstance(out, np.ndarray):
        arrays.check_writable(out, "out")
        if not arrays.adopt(out, "out").array.flags.writeable:
            raise ValueError("out is read-only")
    elif any(map(isnan, _adopt(out, "out").shape)):
        raise ValueError("out has chunks of unknown size: call its compute_chunk_sizes() first")
    check_out_shape(equation, out.shape)


def _all_chunked(equation: Equation, operands: Sequence[Any]) -> list[da.Array]:
    pairs = list(zip(equation.inputs, operands, strict=True))
    grid = agreed_grid(
        (index, chunks)
        for labels, x in pairs
        if isinstance(x, da.Array)
        for index, chunks in zip(labels, x.chunks, strict=True)
        if sum(chunks) > 1
    )
    return [x if isinstance(x, da.Array) else _chunked(x, labels, grid) for labels, x in pairs]


def _chunked(array: Any, labels: Labels, grid: ChunkGrid) -> da.Array:
    """Chunks an array as the Dask operands are, so that a worker fetches only what it needs."""
    free = -1 if array.dtype.hasobject or not array.size else "auto"
    chunks = [
        grid[index] if index in grid and extent > 1 and labels.count(index) == 1 else free
        for index, extent in zip(labels, array.shape, strict=True)
    ]
    return da.from_array(array, tuple(chunks))


def _product(
    equation: Equation, operands: Sequence[da.Array], types: Types, options: Options, dtype: DType
) -> da.Array:
    """Returns `alpha` times the contraction, built one planned pair at a time."""
    declared = [as_dtype(x.dtype) for x in operands]
    read_as = [types.common if at in types.converted else x for at, x in enumerate(declared)]
    asked = options.conjugates or (False,) * len(operands)
    conjugates = [flag and x.kind in "cO" for flag, x in zip(asked, read_as, strict=True)]
    tensors = {operand_name(at): x for at, x in enumerate(operands)}
    shapes = {name: x.shape for name, x in tensors.items()} | {RESULT: equation.output_shape}
    sum_type = summed_in(types.common)
    statements = split_into_pairs(
        equation.statement(read_as, conjugates, types.common),
        equation.sizes,
        {name: Layout.contiguous(shape, sum_type).strides for name, shape in shapes.items()},
        options.policy.strategy,
        numbered("t", sum_type),
    )
    if 0 in equation.sizes.values():
        return _zeros(equation, operands, dtype)

    def run(statement: Statement, alpha: Any, result_type: DType) -> da.Array:
        factors = []
        for access in statement.terms[0].factors:
            array = tensors.pop(access.tensor)
            reading = tasks.Reading(as_dtype(array.dtype), access.dtype, access.conjugate)
            factors.append(DaskFactor(array, axes_of(access), reading))
        return multiply(factors, axes_of(statement.output), alpha, sum_type, result_type)

    *earlier, last = statements
    for statement in earlier:
        tensors[statement.output.tensor] = run(statement, 1, sum_type)
    return run(last, options.scales.alpha, dtype)


def _zeros(equation: Equation, operands: Sequence[da.Array], dtype: DType) -> da.Array:
    grid = agreed_grid(
        axis
        for labels, x in zip(equation.inputs, operands, strict=True)
        for axis in zip(labels, x.chunks, strict=True)
        if sum(axis[1]) == equation.sizes[axis[0]]
    )
    chunks = tuple(grid[index] or (0,) for index in equation.output)
    return da.zeros(equation.output_shape, dtype=dtype, chunks=chunks)


def _write(product: da.Array, out: Any, beta: Any) -> Any:
    """Stores the product. A Dask `out` takes the new values lazily, and a NumPy one now."""
    is_lazy = isinstance(out, da.Array)
    result = da.broadcast_to(product, out.shape)
    if is_lazy:
        result = result.rechunk(out.chunks)
    meta = np.empty((0,) * out.ndim, out.dtype)
    if beta != 0:
        old = out if is_lazy else da.from_array(np.asarray(out), result.chunks)
        result = da.map_blocks(tasks.add_to_out, result, old, beta, out.dtype, meta=meta)
    elif result.dtype != out.dtype:
        result = da.map_blocks(tasks.converted, result, out.dtype, meta=meta)
    if is_lazy:
        return handle_out(out, result)
    out[...] = result.compute()
    return out
