"""Ranks the candidates of every kernel for one step."""

from collections.abc import Iterator
from operator import itemgetter

from einsmith.ir.expressions import is_redo
from einsmith.planning.view import C
from einsmith.targets.gpu import hopper, stream, tiled
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.evidence import handicap
from einsmith.targets.gpu.instructions import instructions_for
from einsmith.targets.gpu.product import Product, count
from einsmith.targets.gpu.schedule import Candidate, Pruned
from einsmith.targets.gpu.sides import Sides

_MOST_PARTIAL_BYTES = 16 << 20  # a larger result fills the card without splitting its sums
_MOST_GENERIC_BYTES = 8 << 20
_GENERIC_BONUS_SECONDS = 1e-6  # a tenth of what a call costs the host


def all_options(product: Product, device: Device, may_split: bool) -> Iterator[Candidate | Pruned]:
    if is_redo(product.epilogue):  # Only this kernel can leave out a product with padding.
        yield from stream.candidates(product, device, False)
        return
    versions = [(product, False)]
    if may_split and count(product.k) >= 256 and product.bytes[C] <= _MOST_PARTIAL_BYTES:
        versions.append((product.into_parts(), True))
    for version, splits in versions:
        yield from stream.candidates(version, device, splits)
        if min(count(version.m), count(version.n)) > 1 and version.k:
            for instruction in instructions_for(version, device):
                family = hopper if instruction.kind == "WGMMA" else tiled
                yield from family.candidates(Sides(version, device, instruction), splits)


def rank(
    product: Product, device: Device, may_split: bool, shares_kernels: bool
) -> tuple[list[Candidate], list[Pruned]]:
    """The candidates, best first, and those that cannot run.

    With `shares_kernels`, a small product takes a generic kernel unless that is clearly slower, so
    that the many small shapes of a program do not each cost a compile.
    """
    scored: list[tuple[float, Candidate]] = []
    pruned: list[Pruned] = []

    def add(version: Product, bonus: float) -> None:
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
