"""A prepared workload through NumPy, where no kernel can be built."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.ir import Access, Apply, Constant, Sizes, Statement
from einsmith.ir.dtypes import Array, convert, summed_in
from einsmith.ir.evaluate import value_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import index_strides
from einsmith.runtime import recording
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
    numbers = {index: at for at, index in enumerate(statement.terms[0].indices)}

    def read(access: Access, indices: tuple[str, ...] = kept) -> Array:
        return _windows(access, convert(tensors[access.tensor], dtype), indices, sizes)

    operands = [
        y for x in statement.factors for y in (read(x, x.indices), [numbers[i] for i in x.indices])
    ]
    total = np.einsum(*operands, [numbers[x] for x in kept if x in numbers], optimize=True)
    total = np.reshape(total, [sizes[x] if x in numbers else 1 for x in kept])
    out = _windows(statement.output, tensors[statement.output.tensor], kept, sizes)
    if statement.accumulates and out.dtype == dtype and statement.epilogue == _NEGATED:
        out -= total
        return
    values = np.asarray(value_of(statement.epilogue, total, read))
    if statement.accumulates and out.dtype == dtype:
        out += values
    else:
        out[...] = convert(
            values + convert(out, dtype) if statement.accumulates else values, out.dtype
        )
