"""Views a forward NCHW convolution as MISA's GEMM, and says which tunables can compute it."""

from dataclasses import dataclass
from functools import cached_property
from math import isqrt, prod

from einsmith.frontends.convolution import Convolution
from einsmith.igemm.tunables import ELEMENT_BITS, Tunable
from einsmith.integers import round_up

_MOST_BYTES = 2**32 - 2  # Offsets have 32 bits.


@dataclass(frozen=True)
class Gemm:
    """One group's implicit GEMM: filters by output positions, summed over channels and taps."""

    convolution: Convolution
    precision: str

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BITS[self.precision] // 8

    @cached_property
    def m(self) -> int:
        return self.convolution.filters // self.convolution.groups

    @cached_property
    def k(self) -> int:
        return prod(self.convolution.shape("w")[1:])

    @cached_property
    def positions(self) -> int:
        return prod(self.convolution.output)

    def n(self, tunable: Tunable) -> int:
        return self.batch * round_up(self.positions, tunable.nxb if tunable.nxe else 1)

    @cached_property
    def batch(self) -> int:
        """Returns one launch's batch: the largest equal part that offsets reach, or 0 if none."""
        whole = self.convolution.batch
        image = max(prod(self.convolution.shape(x)[1:]) for x in "xy") * self.element_bytes
        most = min(_MOST_BYTES // image, whole)
        small = (x for x in range(1, min(isqrt(whole), most) + 1) if whole % x == 0)
        return max((part for x in small for part in (x, whole // x) if part <= most), default=0)

    @cached_property
    def is_pointwise(self) -> bool:
        return prod(self.convolution.window) == 1

    @cached_property
    def is_unit(self) -> bool:
        convolution = self.convolution
        steps = prod(convolution.stride + convolution.dilation)
        return self.is_pointwise and steps == 1 and not any(map(any, convolution.padding))


def why_invalid(tunable: Tunable, gemm: Gemm) -> str | None:
    """Returns the first of MISA's rules that a well-formed tunable breaks."""
    if not tunable.is_forward_nchw or tunable.precision != gemm.precision:
        return f"it is for {tunable.direction} {tunable.tensor_layout} {tunable.precision}"
    if not gemm.batch:
        return "one image takes 4 GiB or more, which 32-bit offsets cannot reach"
    _, columns, tile_k = tunable.tile
    if gemm.batch % (images := columns // tunable.nxb):
        return f"its tile takes {images} images, which does not divide the batch of {gemm.batch}"
    if not tunable.nxe and not gemm.is_unit:
        return "nxe = 0 needs a 1x1 filter with no stride, dilation or padding"
    if not tunable.nxe and gemm.positions % tunable.nxb:
        return f"nxe = 0 needs nxb = {tunable.nxb} to divide the {gemm.positions} output positions"
    if gemm.k % tunable.filter_vector:
        return f"its filter loads of {tunable.filter_vector} do not divide gemm_k = {gemm.k}"
    channels, taps, _, run = tunable.tensor_b_thread_lengths
    if taps > 1 and not gemm.is_pointwise:
        return "each thread reads the input at several depths, which needs a 1x1 filter"
    if gemm.k % tile_k and (not tunable.nxe or channels * taps > 1):
        return f"it cannot pad K, and its {tile_k} does not divide gemm_k = {gemm.k}"
    if run > 1 and not gemm.is_unit:
        return "its vector loads of the input need a 1x1 filter with no stride, dilation or padding"
    if gemm.positions % run:
        return f"its input loads of {run} do not divide the {gemm.positions} positions"
    return None
