"""Which type a call runs in, by NumPy's rules."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import DType, can_cast, common_type, is_numeric, name_of, summed_in

CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def check_casting(casting: Any) -> None:
    if casting not in CASTINGS:
        raise ValueError(f"casting must be one of {', '.join(CASTINGS)}, not {casting!r}")


class Types(NamedTuple):
    common: DType
    converted: tuple[int, ...]  # operands that a kernel cannot widen as it loads them


@lru_cache(maxsize=1024)
def resolve_types(
    operands: tuple[DType, ...],
    requested: tuple[DType, ...],
    out: tuple[DType, ...],
    casting: str,
    scale_types: tuple[Any, ...],
) -> Types:
    """`requested` and `out` hold one dtype or none: a dtype compares equal to None, as float64."""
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
    lossy = [not dtype.isnative or not can_cast(dtype, common, "safe") for dtype in operands]
    return Types(common, tuple(at for at, needs_copy in enumerate(lossy) if needs_copy))
