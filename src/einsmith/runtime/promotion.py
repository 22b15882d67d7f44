"""Which type a call runs in: by NumPy's rules, but for the sums that PyTorch widens."""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import DType, can_cast, common_type, is_numeric, name_of, summed_in
from einsmith.ir.layouts import Shape

CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def check_casting(casting: Any) -> None:
    if casting not in CASTINGS:
        raise ValueError(f"casting must be one of {', '.join(CASTINGS)}, not {casting!r}")


class Types(NamedTuple):
    common: DType
    converted: tuple[int, ...]  # A kernel cannot widen these operands as it loads them.


@lru_cache(maxsize=1024)
def integer_sum_type(
    subscripts: str | Subscripts, shapes: tuple[Shape, ...], dtypes: tuple[DType, ...]
) -> tuple[DType, ...]:
    """Returns the type of 64 bits in which these tensors are summed, or none if they keep theirs.

    `torch.einsum` gives an index that only one operand has to `torch.sum`, which widens integers
    and counts bools. Other sums are matrix products, which keep the type. It has none of those for
    bools, so we count there too.
    """
    if any(dtype.kind not in "biu" for dtype in dtypes):
        return ()
    equation = bind(parse(subscripts) if isinstance(subscripts, str) else subscripts, shapes)
    operands = [dict(zip(*x, strict=True)) for x in zip(equation.inputs, shapes, strict=True)]
    named = Counter(label for extents in operands for label in extents)
    varying = Counter(label for extents in operands for label, n in extents.items() if n != 1)
    summed, common = named.keys() - equation.output, common_type(dtypes)
    if not any(common.kind == "b" or 1 in (named[x], varying[x]) for x in summed):
        return ()
    return (common if common == np.uint64 else np.dtype(np.int64),)


@lru_cache(maxsize=1024)
def resolve_types(
    operands: tuple[DType, ...],
    requested: tuple[DType, ...],
    out: tuple[DType, ...],
    casting: str,
    scale_types: tuple[Any, ...],
    integer_sum: tuple[DType, ...] = (),
) -> Types:
    """`requested`, `out` and `integer_sum` hold one dtype or none, since float64 equals None.

    `integer_sum` is from `integer_sum_type`. It applies unless the caller has chosen a type.
    """
    common = common_type(requested or operands + out)
    if not is_numeric(common):
        raise TypeError(f"dtype {common} is not numeric")
    for scale_type in scale_types:
        needed = np.result_type(summed_in(common), scale_type(0))
        if needed != summed_in(common):
            if requested:
                raise TypeError(
                    f"alpha or beta is {scale_type.__name__}, but dtype is {name_of(common)}"
                )
            common = needed
    for at, dtype in enumerate(operands):
        if not can_cast(dtype, common, casting):
            raise TypeError(
                f"operand {at} cannot be cast from {name_of(dtype)} to {name_of(common)} "
                f"with casting={casting!r}"
            )
    if out and not can_cast(common, out[0], casting):
        raise TypeError(
            f"the result cannot be cast from {name_of(common)} to out's {name_of(out[0])} "
            f"with casting={casting!r}"
        )
    if integer_sum and not (requested or out) and all(kind is int for kind in scale_types):
        (common,) = integer_sum
    lossy = [not dtype.isnative or not can_cast(dtype, common, "safe") for dtype in operands]
    return Types(common, tuple(at for at, needs_copy in enumerate(lossy) if needs_copy))
