"""A prepared workload through NumPy, where no kernel can be built."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.ir import Access, Apply, Constant, Expression, Sizes, Statement, Total
from einsmith.ir.dtypes import Array, convert, is_all_finite, summed_in
from einsmith.ir.evaluate import value_of
from einsmith.ir.statements import TOTAL
from einsmith.planning.absence import absence_of
from einsmith.planning.guards import regions_of
from einsmith.planning.rewriting import clearing
from einsmith.planning.view import index_strides
from einsmith.runtime import recording
from einsmith.runtime.numpy_sums import Box, Factor, SumOfProducts, part_in
from einsmith.runtime.programs.plans import Prepared, prepare_source
from einsmith.runtime.threads import get_num_threads
from einsmith.runtime.work import Place, program_work

_NEGATED = Apply("*", (Constant(-1), TOTAL))


def run_on_numpy(prepared: Prepared, given: Mapping[str, Array]) -> None:
    """`given` has the outputs, and the inputs that are present. No statement may be fused."""
    absent = frozenset(prepared.workload.inputs - given.keys())
    recording.running(lambda: program_work(prepared, "numpy", Place(get_num_threads()), absent))
    with np.errstate(all="ignore"):
        run_statements(prepared, dict(given))


def run_statements(prepared: Prepared, tensors: dict[str, Array]) -> None:
    absence, spent = prepared.absence(), prepared.spent()
    holding = absence.holding(prepared.workload.inputs - tensors.keys())
    absent = [{x for x, number in reads.items() if number in holding} for reads in absence.reads]

    def make_room_for(name: str) -> None:
        if name not in tensors:
            tensors[name] = np.zeros(prepared.layouts[name].shape, prepared.layouts[name].dtype)

    for positions, guard in regions_of(prepared.statements):
        lacking = absent[positions.start]
        is_exact = not guard or all(is_all_finite(tensors[x]) for x in guard.tensors - lacking)
        if guard and not is_exact:
            make_room_for(guard.source[0].output.tensor)
            source = prepare_source(prepared, guard)
            run_statements(
                source,
                {x: y for x, y in tensors.items() if x in source.layouts and x not in lacking},
            )
        for at in positions:
            statement = prepared.statements[at]
            assert isinstance(statement, Statement)
            if is_exact and absence.skips[at] not in holding:
                make_room_for(statement.output.tensor)
                _run(
                    _without(statement, absent[at]) if absent[at] else statement,
                    prepared.sizes,
                    tensors,
                )
            for name in spent[at]:
                tensors.pop(name, None)


def _without(statement: Statement, absent: set[str]) -> Statement:
    """Puts zero in the place of all that is absent."""
    lacks_total = any(factor.tensor in absent for factor in statement.factors)

    def is_absent(leaf: Access | Total) -> bool | None:
        return (lacks_total if isinstance(leaf, Total) else leaf.tensor in absent) or None

    def present(node: Expression) -> Expression:
        if absence_of(node, is_absent, lambda is_any, parts: True):
            return Constant(0)
        return (
            Apply(node.function, tuple(map(present, node.arguments)))
            if isinstance(node, Apply)
            else node
        )

    terms = clearing(statement.output).terms if lacks_total else statement.terms
    return replace(statement, terms=terms, epilogue=present(statement.epilogue))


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
