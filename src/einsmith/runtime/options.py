"""What a caller may ask of one contraction, on any device."""

from typing import Any, NamedTuple

from einsmith.ir.dtypes import DType, summed_in
from einsmith.ir.semirings import Semiring
from einsmith.planning.target import DEFAULT, Policy
from einsmith.runtime.scales import UNSCALED, Scales


class Options(NamedTuple):
    out: Any = None
    dtype: Any = None
    order: Any = None
    casting: str = "safe"
    policy: Policy = DEFAULT
    scales: Scales = UNSCALED
    conjugates: tuple[bool, ...] = ()
    semiring: Semiring | None = None

    @property
    def allows_view(self) -> bool:
        is_plain = (
            self.out is self.dtype is self.order is self.semiring is None
            and self.scales is UNSCALED
        )
        return is_plain and not any(self.conjugates)

    @property
    def scale_types(self) -> tuple[type, ...]:
        """Returns the Python types that the result must hold. A semiring's zero is a float."""
        return (float,) if self.semiring else self.scales.kinds

    def check_type(self, dtype: DType) -> None:
        if self.semiring and summed_in(dtype).kind != "f":
            raise TypeError(f"the {self.semiring.name} semiring takes real numbers, not {dtype}")

    def check_beta(self) -> None:
        if self.out is None and self.scales.beta != 0:
            raise ValueError("beta scales what out holds, so it needs out=")


PLAIN = Options()
