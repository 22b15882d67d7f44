"""Ranks the candidates of every kernel for one step."""

from collections.abc import Iterator
from operator import itemgetter

from einsmith.ir.expressions import is_redo
from einsmith.planning.view import C
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.evidence import handicap
from einsmith.targets.gpu.hopper.choose import hopper_candidates
from einsmith.targets.gpu.instructions import instructions_for
from einsmith.targets.gpu.product import GpuProduct, count
from einsmith.targets.gpu.schedule import GpuCandidate, Pruned
from einsmith.targets.gpu.sides import SideChooser
from einsmith.targets.gpu.stream.choose import stream_candidates
from einsmith.targets.gpu.tiled.choose import tiled_candidates

_MOST_PARTIAL_BYTES = 16 << 20  # A larger result fills the card without split-K.
_MOST_GENERIC_BYTES = 8 << 20
_GENERIC_BONUS_SECONDS = 1e-6  # This is a tenth of what a call costs the host.


def all_options(
    product: GpuProduct, device: Device, may_split: bool
) -> Iterator[GpuCandidate | Pruned]:
    if is_redo(product.epilogue):  # Only this kernel can leave out a product with padding.
        yield from stream_candidates(product, device, False)
        return
    versions = [(product, False)]
    if may_split and count(product.k) >= 256 and product.bytes[C] <= _MOST_PARTIAL_BYTES:
        versions.append((product.for_split_k(), True))
    for version, splits_k in versions:
        yield from stream_candidates(version, device, splits_k)
        if min(count(version.m), count(version.n)) > 1 and version.k:
            for instruction in instructions_for(version, device):
                family = hopper_candidates if instruction.kind == "WGMMA" else tiled_candidates
                yield from family(SideChooser(version, device, instruction), splits_k)


def rank(
    product: GpuProduct, device: Device, may_split: bool, shares_kernels: bool
) -> tuple[list[GpuCandidate], list[Pruned]]:
    """Returns the candidates, best first, and those that cannot run.

    With `shares_kernels`, a small product takes a generic kernel unless that is clearly slower, so
    that the many small shapes of a program do not each cost a compile.
    """
    scored: list[tuple[float, GpuCandidate]] = []
    pruned: list[Pruned] = []

    def add(version: GpuProduct, bonus: float) -> None:
        for option in all_options(version, device, may_split):
            if isinstance(option, Pruned):
                pruned.append(option)
            else:
                seconds = option.estimate.seconds * handicap(option.instruction, device.capability)
                scored.append((seconds - bonus, option))

    if shares_kernels and sum(product.bytes) <= _MOST_GENERIC_BYTES:
        add(product.as_generic(), _GENERIC_BONUS_SECONDS)
    if not any(seconds < LEAST_SECONDS for seconds, _ in scored):
        add(product, 0)
    return [candidate for _, candidate in sorted(scored, key=itemgetter(0))], pruned
