"""A rough model of a contraction's time in its host and in our kernels.

It must answer before anything is planned, so it knows only what hosts do that we do not: they copy
operands into matrices, or run one loop over all the indices.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from math import prod
from typing import NamedTuple

from einsmith.frontends.equation import Equation
from einsmith.integrations.switch.ledger import Estimate
from einsmith.ir.dtypes import DType

# These are seconds on one core with AVX2.
MULTIPLIED_BYTE = 6e-12  # A multiply-add costs this for each byte of its real type.
STREAMED_BYTE = 6e-11
_COPIED_ELEMENT = 1.2e-9
_LOOP_POINT, _LOOP_FACTOR = 3e-10, 4e-10  # NumPy's loop has vectors for two operands at most.
_LOOP_ROW = 8e-9
_INTEGER_PRODUCT = 6e-10  # BLAS has no integers.
_BATCH_ENTRY = 1e-7
_HOST_STEP, _OWN_CALL = 8e-6, 1.2e-5
_PLANNED_STEP = 1.2e-3

_PACKING = 0.8  # BLAS packs both operands and clears the result, which adds this much traffic.
_SHARED_PRODUCT = 1 << 19  # BLAS gives a product of fewer multiply-adds to one thread.


class HostMethod(Enum):
    LOOP = auto()
    MATRICES = auto()
    THREADED_MATRICES = auto()  # Its copies and batches use all the threads too.


class _Tensor(NamedTuple):
    extents: dict[str, int]
    strides: dict[str, int]  # They count elements.

    @property
    def size(self) -> int:
        return prod(self.extents.values())

    @property
    def innermost(self) -> int:
        return self.extents[min(self.extents, key=lambda x: abs(self.strides[x]))]

    def is_matrix(self, rows: Sequence[str], columns: Sequence[str]) -> bool:
        """Whether BLAS can read it in place, with each group of labels as one axis."""
        steps, groups = self.strides, [x for x in (rows, columns) if x]
        merges = all(steps[x] == steps[y] * self.extents[y] for z in groups for x, y in pairwise(z))
        return merges and (len(groups) < 2 or 1 in (steps[rows[-1]], steps[columns[-1]]))


def estimate(
    equation: Equation,
    strides: Sequence[Sequence[int]],
    dtype: DType,
    method: HostMethod,
    threads: int,
) -> Estimate:
    """`strides` count elements. Both sides are taken to multiply in the same, greedy order."""
    tensors = [
        _Tensor(
            {x: n for x, n in zip(labels, shape, strict=True) if n > 1},
            dict(zip(labels, steps, strict=True)),
        )
        for labels, shape, steps in zip(equation.inputs, equation.shapes, strides, strict=True)
    ]
    parts = 2 if dtype.kind == "c" else 1
    product, streamed = MULTIPLIED_BYTE * dtype.itemsize * parts, STREAMED_BYTE * dtype.itemsize
    helpers = threads if method is HostMethod.THREADED_MATRICES else 1
    elements = sum(x.size for x in tensors) + prod(equation.output_shape)
    point = _LOOP_POINT if len(tensors) < 3 and parts == 1 else _LOOP_FACTOR * len(tensors)
    row = min((x.innermost for x in tensors if x.extents), default=1)
    loop = max((point + _LOOP_ROW / row) * prod(equation.sizes.values()), streamed * elements)

    a, *others = sorted(tensors, key=lambda x: -x.size)
    steps, host, own = len(others), 0.0, _OWN_CALL
    while others:
        choices = [_joined(a, others, at, equation.output) for at in range(len(others))]
        at, c = min(enumerate(choices), key=lambda x: x[1].size)
        b = others.pop(at)
        points = prod((a.extents | b.extents).values())
        traffic = streamed * (a.size + b.size + c.size)
        work = product * points + traffic
        own += work / threads

        summed = [x for x in a.extents if x in b.extents and x not in c.extents]
        batch = prod(n for x, n in c.extents.items() if x in a.extents and x in b.extents)
        if summed and points > max(a.size, b.size):  # It is no product with a vector.
            work += _PACKING * traffic
        host += _HOST_STEP + work / (threads if points > batch * _SHARED_PRODUCT else helpers)
        if summed:
            host += _BATCH_ENTRY * batch / helpers + _INTEGER_PRODUCT * points * (
                dtype.kind in "iu"
            )
            for x, partner in ((a, b), (b, a)):
                kept = [y for y in x.extents if y not in partner.extents]
                if x.is_matrix(kept, summed):
                    continue
                # PyTorch copies whole rows where a matrix's last axis is the tensor's innermost.
                last = (kept if x is tensors[1] and kept else summed)[-1]
                by_rows = method is HostMethod.THREADED_MATRICES and x.strides[last] == 1
                element = streamed + _LOOP_ROW / x.extents[last] if by_rows else _COPIED_ELEMENT
                host += (min(element, _COPIED_ELEMENT) + streamed) * x.size / helpers
        a = c
    return Estimate(loop if method is HostMethod.LOOP else host, own, _PLANNED_STEP * steps)


def _joined(a: _Tensor, others: list[_Tensor], at: int, output: Sequence[str]) -> _Tensor:
    """Returns the product of `a` and one of the others, as a batch of matrices holds it."""
    b = others[at].extents
    wanted = set(output).union(*(x.extents for x in others[:at] + others[at + 1 :]))
    every = {x: n for x, n in a.extents.items() if x in b} | a.extents | b
    extents = {x: n for x, n in every.items() if x in wanted}
    sizes = list(extents.values())
    return _Tensor(extents, {x: prod(sizes[at + 1 :]) for at, x in enumerate(extents)})
