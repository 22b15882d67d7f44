"""Finds which of a list's tunables are valid for a convolution, and which of those to use."""

from collections.abc import Sequence
from typing import NamedTuple

from einsmith.igemm.cost import TunableCost, cost_of
from einsmith.igemm.resources import excess_of
from einsmith.igemm.tunables import Tunable
from einsmith.igemm.validity import Gemm, why_invalid
from einsmith.targets.gpu.devices import Device


class RankedTunable(NamedTuple):
    row: int  # It counts from 0 in the list.
    tunable: Tunable
    cost: TunableCost


class Selection(NamedTuple):
    valid: list[RankedTunable]  # The one to use is first.
    invalid: dict[int, str]  # It gives the reason for each row.


def select(tunables: Sequence[Tunable], gemm: Gemm, device: Device, is_original: bool) -> Selection:
    """Ranks the valid tunables by cost.

    The original enumerator keeps the list's order instead, and does not ask whether a kernel can be
    built.
    """
    selection = Selection([], {})
    for row, tunable in enumerate(tunables):
        reason = why_invalid(tunable, gemm)
        if not reason and not is_original:
            reason = excess_of(tunable, device)
        if reason:
            selection.invalid[row] = reason
        else:
            selection.valid.append(RankedTunable(row, tunable, cost_of(tunable, gemm, device)))
    if not is_original:
        selection.valid.sort(key=lambda candidate: candidate.cost.estimate.seconds)
    return selection
