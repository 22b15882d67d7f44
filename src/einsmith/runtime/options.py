"""What a caller may ask of one contraction, on any device."""

from typing import Any, NamedTuple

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

    @property
    def allows_view(self) -> bool:
        is_plain = self.out is self.dtype is self.order is None and self.scales is UNSCALED
        return is_plain and not any(self.conjugates)

    def check_beta(self) -> None:
        if self.out is None and self.scales.beta != 0:
            raise ValueError("beta scales what out holds, so it needs out=")


PLAIN = Options()
