"""Rewrites that keep a program's sums in range, and round each of them only once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from math import frexp, prod

import numpy as np

from einsmith.ir import Access, Apply, Constant, Program, Statement, Term
from einsmith.ir.dtypes import BFLOAT16, FLOAT16, summed_in
from einsmith.ir.layouts import Layouts
from einsmith.ir.statements import TOTAL
from einsmith.planning.groups import is_plain
from einsmith.planning.rewriting import redirected, with_total
from einsmith.planning.temporaries import Tensors

_MOST_HALVES = 5  # The sum of any number of products of so many float16 values fits a float32.
_USUAL_BITS = 24  # Sums of up to 2^24 products are scaled alike, and so share their kernels.


def has_16_bit_results(program: Program, layouts: Layouts) -> bool:
    """Returns whether the results' rounding hides that of an intermediate's 16-bit halves."""
    return all(layouts[name].dtype in (FLOAT16, BFLOAT16) for name in program.outputs)


def with_scales_inside(statement: Statement, tensors: Tensors) -> Iterator[Statement]:
    """A kernel scales a sum at its end, by when it may have overflowed if the scale is under 1.

    So a power of two goes into the smallest factor instead, which changes no digit of the result.
    It need only make up for the number of products, and a smaller one could make that underflow.
    """
    if not statement.terms or not 0 < abs(statement.terms[0].scale) < 1:
        yield statement
        return
    (term,), sum_type = statement.terms, summed_in(statement.output.dtype)
    wide = [x for x in term.factors if x.dtype != np.float16]
    if not wide and len(term.factors) <= _MOST_HALVES:
        yield statement
        return
    power = 2.0 ** (frexp(abs(term.scale))[1] - 1)
    products = prod(tensors.sizes[x] for x in term.indices if x not in statement.output.indices)
    least = 0.5 ** max(_USUAL_BITS, frexp(products)[1])
    if term.factors[1:] and power < least:
        rest = Apply("*", (Constant(term.scale / least), TOTAL))
        statement = replace(statement, epilogue=with_total(statement.epilogue, rest))
        term, power = Term(term.factors, least), least
    smallest = min(wide or term.factors, key=tensors.bytes_of)
    dtype = BFLOAT16 if smallest.dtype == BFLOAT16 == statement.output.dtype else sum_type
    factors = list(term.factors)
    if len(factors) == 1:
        factors.append(Access(tensors.shaped_like(smallest, dtype, ()), (), dtype))
        yield Statement(factors[-1], (), Constant(power))
    else:
        scaled = replace(smallest, tensor=tensors.shaped_like(smallest, dtype), dtype=dtype)
        factors[factors.index(smallest)] = scaled
        whole = smallest if is_plain(smallest) else tensors.whole(smallest)
        value = Apply("*", (Constant(power), whole))
        yield Statement(Access(scaled.tensor, whole.subscripts, dtype), (), value)
    yield replace(statement, terms=(Term(tuple(factors), term.scale / power),))


def with_wide_sums(
    statements: Sequence[Statement],
    tensors: Tensors,
    given: Collection[str],
    is_one_pass: Callable[[Sequence[Statement]], bool],
) -> list[Statement]:
    """A 16-bit tensor that several passes would add to is added up in float32, and then rounded.

    `is_one_pass` is asked about the statements from a tensor's first write to its last.
    """
    writes = defaultdict(list)
    for at, statement in enumerate(statements):
        if statement.output.dtype != summed_in(statement.output.dtype):
            writes[statement.output.tensor].append(at)
    changed = list(statements)
    before: dict[int, Statement] = {}
    after: dict[int, Statement] = {}
    for name, places in writes.items():
        first, last = places[0], places[-1]
        if is_one_pass(changed[first : last + 1]):
            continue
        narrow = tensors.whole(changed[first].output)
        dtype = summed_in(narrow.dtype)
        wide = Access(tensors.shaped_like(narrow, dtype), narrow.subscripts, dtype)
        is_read = any(x.tensor == name for y in changed[first : last + 1] for x in y.reads)
        if name in given and is_read:
            before[first] = Statement(wide, (), narrow)
        elif is_plain(changed[first].output):
            changed[first] = replace(changed[first], accumulates=False)
        for at in range(first, last + 1):
            changed[at] = redirected(changed[at], name, wide)
        after[last] = Statement(narrow, (), wide, accumulates=name in given and not is_read)
    return [y for at, x in enumerate(changed) for y in (before.get(at), x, after.get(at)) if y]
