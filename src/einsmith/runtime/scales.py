"""`alpha` and `beta`, in `out = alpha * product + beta * out`."""

from numbers import Complex, Integral, Real
from typing import Any, NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array, DType

_PLAIN_NUMBERS: dict[Any, Any] = {Integral: int, Real: float, Complex: complex}


class Scales(NamedTuple):
    alpha: Any
    beta: Any

    @property
    def kinds(self) -> tuple[Any, ...]:
        """Returns Python's types of the scales that are neither 0 nor 1."""
        return tuple([type(value) for value in self if value not in (0, 1)])

    def as_array(self, dtype: DType) -> Array:
        if dtype.kind in "iu":  # They wrap, as the sums do.
            return np.array([int(value) % (1 << 64) for value in self], np.uint64).astype(dtype)
        return np.array(self, dtype)


UNSCALED = Scales(1, 0)


def make_scales(alpha: Any, beta: Any) -> Scales:
    scales = Scales(_number("alpha", alpha), _number("beta", beta))
    return UNSCALED if scales == UNSCALED else scales


def _number(name: str, given: Any) -> Any:
    """Returns a Python number, so that its precision never widens the result."""
    if type(given) in (int, float, complex):
        return int(given.real) if given in (0, 1) else given
    if getattr(given, "requires_grad", False):
        raise ValueError(f"{name} requires a gradient, which einsmith does not record")
    value = given.item() if getattr(given, "shape", None) == () else given
    for kind, plain in _PLAIN_NUMBERS.items():
        if isinstance(value, kind):
            return _number(name, plain(value))
    raise TypeError(f"{name} must be a number, not {given!r:.80}")
