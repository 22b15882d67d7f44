"""A prepared workload through NumPy, where no kernel can be built."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.ir import Access, Apply, Constant, Sizes, Statement
from einsmith.ir.dtypes import Array, convert, summed_in
from einsmith.ir.evaluate import value_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import index_strides
from einsmith.runtime import recording
from einsmith.runtime.numpy_sums import Box, Factor, SumOfProducts, part_in
from einsmith.runtime.programs.plans import Prepared
from einsmith.runtime.threads import get_num_threads
from einsmith.runtime.work import Place, program_work

_NEGATED = Apply("*", (Constant(-1), TOTAL))


def run_on_numpy(prepared: Prepared, given: Mapping[str, Array]) -> None:
    """`given` has the inputs and the outputs. No statement may be fused."""
    recording.running(lambda: program_work(prepared, "numpy", Place(get_num_threads())))
    tensors = dict(given)
    for statement, spent in zip(prepared.statements, prepared.spent(), strict=True):
        assert isinstance(statement, Statement)
        if (name := statement.output.tensor) not in tensors:
            tensors[name] = np.zeros(prepared.layouts[name].shape, prepared.layouts[name].dtype)
        with np.errstate(all="ignore"):
            _run(statement, prepared.sizes, tensors)
        for name in spent:
            del tensors[name]


def _windows(access: Access, array: Array, indices: tuple[str, ...], sizes: Sizes) -> Array:
    """A view with an axis for each index."""
    ranges = [subscript.range(sizes) for subscript in access.subscripts]
    pads = [
        (max(0, -low), max(0, high + 1 - n))
        for (low, high), n in zip(ranges, array.shape, strict=True)
    ]
    array = np.pad(array, pads) if access.bounded else array
    first: list[Any] = [
        slice(x.offset + before, None)
        for x, (before, _) in zip(access.subscripts, pads, strict=True)
    ]
    strides = index_strides(access, array.strides)
    return as_strided(
        array[(*first, ...)], [sizes[x] for x in indices], [strides.get(x, 0) for x in indices]
    )


def _run(statement: Statement, sizes: Sizes, tensors: Mapping[str, Array]) -> None:
    kept, dtype = statement.output.indices, summed_in(statement.output.dtype)
    factors = [Factor(x.indices, x.conjugate) for x in statement.factors]
    arrays = [_windows(x, tensors[x.tensor], x.indices, sizes) for x in statement.factors]
    product = SumOfProducts(factors, kept, sizes, dtype, through_blas=True)
    multiplied = statement.terms[0].indices

    @cache
    def whole(access: Access) -> Array:
        return _windows(access, tensors[access.tensor], kept, sizes)

    def read(box: Box, access: Access) -> Array:
        part = convert(part_in(box, whole(access), kept), dtype)
        return np.asarray(part.conj()) if access.conjugate else part

    for box in product.boxes():
        out = part_in(box, whole(statement.output), kept)
        extents = dict(zip(kept, out.shape, strict=True))
        total = np.empty([extents[x] for x in kept if x in multiplied], dtype)
        product.write(box, arrays, total)
        total = total.reshape([extents[x] if x in multiplied else 1 for x in kept])
        if statement.accumulates and out.dtype == dtype and statement.epilogue == _NEGATED:
            out -= total
            continue
        values = np.asarray(value_of(statement.epilogue, total, partial(read, box)))
        if statement.accumulates and out.dtype == dtype:
            out += values
        else:
            out[...] = convert(
                values + convert(out, dtype) if statement.accumulates else values, out.dtype
            )
