"""Finds the products of a tensor with itself whose results are symmetric or Hermitian."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from einsmith.ir import Apply, Fused, Sizes, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layouts
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import Axis, View, index_strides, merge_axes

_CONJUGATE = Apply("conj", (TOTAL,))


class SymmetricView(NamedTuple):
    """`C[batch, m, n] = sum over k of A[batch, m, k] * A[batch, n, k]`.

    Each axis has its stride in A, in C as a row, and in C as a column. The axes of the `side` are
    those of M and N alike.
    """

    batch: tuple[Axis, ...]
    side: tuple[Axis, ...]
    k: tuple[Axis, ...]
    direct: View  # This is the same product, with no use made of its symmetry.
    conjugates: tuple[bool, bool]  # These are for the rows and for the columns.

    @property
    def dtype(self) -> DType:
        return self.direct.dtypes[0]

    @property
    def has_epilogue(self) -> bool:
        return self.direct.epilogue != TOTAL

    @property
    def counts(self) -> list[int]:
        return [prod([x.extent for x in group]) for group in (self.batch, self.side, self.k)]


def mirrored_indices(statement: Statement) -> dict[str, str]:
    """Returns the index of N for each of M, if swapping them only swaps the factors."""
    factors, kept = statement.factors, statement.output.indices
    if len(factors) != 2 or factors[0].tensor != factors[1].tensor:
        return {}
    first, second = factors
    if first.bounded or second.bounded:
        return {}
    pairs: dict[str, str] = {}
    for x, y in zip(first.subscripts, second.subscripts, strict=True):
        if x != y:
            if not (x.index and y.index and x.index in kept and y.index in kept):
                return {}
            pairs[x.index] = y.index
    in_first, in_second = ([y for x in z.subscripts for y, _ in x.terms] for z in factors)
    are_own = all(x not in in_second and y not in in_first for x, y in pairs.items())
    are_single = all(in_first.count(x) == in_second.count(y) == 1 for x, y in pairs.items())
    return pairs if are_own and are_single and set(kept) <= {*in_first, *in_second} else {}


def symmetric_view(
    statement: Statement, direct: View, sizes: Sizes, layouts: Layouts
) -> SymmetricView | None:
    pairs, output = mirrored_indices(statement), statement.output
    if not pairs or any(sizes[x] != sizes[y] for x, y in pairs.items()):
        return None
    first, second = statement.factors
    if not first.dtype == second.dtype == output.dtype:
        return None
    in_a, in_c = (index_strides(x, layouts[x.tensor].strides) for x in (first, output))
    if min(abs(in_c[x]) for x in pairs) < min(abs(in_c[x]) for x in pairs.values()):
        # The columns take C's fastest index.
        first, second, pairs = second, first, {y: x for x, y in pairs.items()}
        in_a = index_strides(first, layouts[first.tensor].strides)
    groups: list[list[Axis]] = [[], [], []]
    for index, stride in in_a.items():
        strides = stride, in_c.get(index, 0), in_c.get(pairs.get(index, index), 0)
        group = 1 if index in pairs else 0 if index in in_c else 2
        groups[group] += [Axis((index,), sizes[index], strides)] * (sizes[index] != 1)
    batch, side, k = map(merge_axes, groups)
    return SymmetricView(batch, side, k, direct, (first.conjugate, second.conjugate))


def without_conjugate_copies(
    statements: list[Statement | Fused],
    kept: Collection[str],
    is_halved: Callable[[Statement], bool],
) -> list[Statement | Fused]:
    """Index notation copies `conj(a[i,k])`, which would hide that its product is Hermitian."""
    for at, (copy, reader) in enumerate(pairwise(statements)):
        if not (isinstance(copy, Statement) and isinstance(reader, Statement)):
            continue
        if copy.epilogue != _CONJUGATE or len(copy.factors) != 1 or copy.accumulates:
            continue
        (source,), name = copy.factors, copy.output.tensor
        uses = [x for each in statements for x in (*each.reads, *each.outputs) if x.tensor == name]
        is_plain = replace(source, tensor=name) == copy.output and not source.bounded
        if is_plain and name not in kept and len(uses) == 2 and copy.output in reader.factors:
            factors = [
                replace(source, conjugate=True) if x == copy.output else x for x in reader.factors
            ]
            product = replace(reader, terms=(replace(reader.terms[0], factors=tuple(factors)),))
            if product.output.tensor != source.tensor and is_halved(product):
                rest = [*statements[:at], product, *statements[at + 2 :]]
                return without_conjugate_copies(rest, kept, is_halved)
    return statements
