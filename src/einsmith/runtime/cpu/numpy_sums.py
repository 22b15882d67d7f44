"""NumPy's einsum, a box of the index space at a time.

NumPy's loops are deaf to Ctrl-C. A box takes a fraction of a second, and Python hears the signal
between two of them.
"""

import string
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy._core.multiarray import c_einsum

from einsmith.integers import ceil_div
from einsmith.ir import Sizes
from einsmith.ir.dtypes import BFLOAT16, Array, DType, convert
from einsmith.runtime.scales import UNSCALED, Scales

IndexBox = dict[str, slice]  # An index that it lacks takes all its values.

MAX_LABELS = len(string.ascii_letters)

# The multiplications in a box, and the elements of one tensor, which may be copied.
BLAS_PRODUCTS, LOOP_PRODUCTS, OBJECT_PRODUCTS = 1 << 29, 1 << 22, 1 << 16
ELEMENTS = 1 << 20


class Factor(NamedTuple):
    indices: Sequence[str]  # There is one for each axis of its array.
    conjugate: bool = False


def in_letters(inputs: Sequence[Sequence[str]], output: Sequence[str]) -> str:
    distinct = {label: 0 for labels in inputs for label in labels}
    if len(distinct) > MAX_LABELS:
        raise ValueError(f"NumPy runs this step, and it takes at most {MAX_LABELS} indices")
    letter = dict(zip(distinct, string.ascii_letters, strict=False)).__getitem__
    return f"{','.join([''.join(map(letter, x)) for x in inputs])}->{''.join(map(letter, output))}"


def part_in(box: IndexBox, array: Array, indices: Sequence[str]) -> Array:
    if not box:
        return array
    spans: list[Any] = [box.get(index, slice(None)) for index in indices]
    return array[(*spans, ...)]


class SumOfProducts:
    """The product of the factors, summed over every index that is not `kept`."""

    def __init__(
        self,
        factors: Sequence[Factor],
        kept: Sequence[str],
        sizes: Sizes,
        dtype: DType,
        through_blas: bool,
    ) -> None:
        self._factors, self._sizes, self._dtype = factors, sizes, dtype
        self._converts, self._through_blas = through_blas, through_blas and dtype.char in "fdFD"
        read = {index: sizes[index] for x in factors for index in x.indices}
        inputs = [factor.indices for factor in factors]
        self.subscripts = in_letters(inputs, [x for x in kept if x in read])
        self.only_copies = len(factors) == 1 and read.keys() <= set(kept)
        # NumPy would sum first and scale afterwards, by when the sum may have overflowed.
        scale, *others = sorted((set(x) for x in inputs), key=len)
        self._scales_first = through_blas and len(others) == 1 and scale <= others[0] & set(kept)
        self._multiplying = in_letters(inputs, list(read))
        most = OBJECT_PRODUCTS if dtype.hasobject else LOOP_PRODUCTS
        extents = {index: sizes[index] for index in kept} | read
        box = _box_extents(extents, [*inputs, kept], BLAS_PRODUCTS if self._through_blas else most)
        cut = {index: extent for index, extent in box.items() if extent < sizes[index]}
        self._kept_cuts = [x for x in cut.items() if x[0] in kept]
        self._summed_cuts = [x for x in cut.items() if x[0] not in kept]

    def boxes(self) -> Iterator[IndexBox]:
        """Returns the parts of the result."""
        return _boxes({}, self._kept_cuts, self._sizes)

    def write(self, box: IndexBox, arrays: Sequence[Array], out: Array) -> None:
        """`out` is that box of the result, without the indices that no factor has."""
        if not self._summed_cuts:
            self._write_part(box, arrays, out)
            return
        parts, addend = _boxes(box, self._summed_cuts, self._sizes), np.empty_like(out)
        self._write_part(next(parts), arrays, out)
        for part in parts:
            self._write_part(part, arrays, addend)
            with np.errstate(all="ignore"):  # NumPy's einsum is silent too.
                out += addend

    def _write_part(self, box: IndexBox, arrays: Sequence[Array], out: Array) -> None:
        parts = []
        for array, (indices, conjugate) in zip(arrays, self._factors, strict=True):
            part = part_in(box, array, indices)
            if self._converts or part.dtype == BFLOAT16:
                part = convert(part, self._dtype)
            parts.append(np.asarray(part.conj()) if conjugate else part)
        if self.only_copies:  # NumPy's loop would add to a zero, and lose the sign of -0.0.
            out[()] = c_einsum(self.subscripts, *parts)
        elif self._scales_first:
            products, kept = self._multiplying.split("->")[1], self.subscripts.split("->")[1]
            out[()] = c_einsum(f"{products}->{kept}", c_einsum(self._multiplying, *parts))
        elif self._through_blas:
            with np.errstate(all="ignore"):
                out[()] = np.einsum(self.subscripts, *parts, optimize=True)
        elif self._dtype.hasobject:
            out[()] = c_einsum(self.subscripts, *parts, dtype=self._dtype)
        else:
            c_einsum(self.subscripts, *parts, dtype=self._dtype, out=out)


def _box_extents(
    extents: Mapping[str, int], tensors: Sequence[Sequence[str]], most_products: int
) -> dict[str, int]:
    """Halves the longest side, or the outermost of equal ones, until the box is small enough."""
    box = dict(extents)
    if prod(box.values()) <= min(ELEMENTS, most_products):
        return box
    for indices, most in [*((x, ELEMENTS) for x in tensors), (list(box), most_products)]:
        distinct = dict.fromkeys(indices)
        while prod([box[index] for index in distinct]) > most:
            longest = max(distinct, key=box.__getitem__)
            box[longest] = ceil_div(box[longest], 2)
    return box


def _boxes(within: IndexBox, cuts: Sequence[tuple[str, int]], sizes: Sizes) -> Iterator[IndexBox]:
    """It recurses, since `itertools.product` would first list every start of a huge extent."""
    if not cuts:
        yield within
        return
    (index, step), *inner = cuts
    for start in range(0, sizes[index], step):
        yield from _boxes({**within, index: slice(start, start + step)}, inner, sizes)


def store_scaled(total: Array, out: Array, scales: Scales) -> None:
    """Sets `out` to `alpha * total + beta * out`. It may overwrite `total`."""
    with np.errstate(all="ignore"):  # The kernels and NumPy's einsum are silent too.
        if scales is not UNSCALED:
            alpha, beta = scales.as_array(total.dtype)
            _scale(total, alpha)
            if beta:
                old = convert(out, total.dtype).copy()
                _scale(old, beta)
                total += old
        out[...] = convert(total, out.dtype)


def _scale(values: Array, factor: Any) -> None:
    if values.dtype.kind == "c" and not factor.imag:  # 0 * inf in a cross term would be NaN.
        np.multiply(values.real, factor.real, out=values.real)
        np.multiply(values.imag, factor.real, out=values.imag)
    else:
        values *= factor
