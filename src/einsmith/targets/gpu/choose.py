"""Ranks the candidates of every kernel for one step."""

from collections.abc import Iterator

from einsmith.planning.view import C
from einsmith.targets.gpu import hopper, stream, tiled
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.evidence import handicap
from einsmith.targets.gpu.instructions import instructions_for
from einsmith.targets.gpu.product import Product, count
from einsmith.targets.gpu.schedule import Candidate, Pruned
from einsmith.targets.gpu.sides import Sides

_MOST_PARTIAL_BYTES = 16 << 20  # a larger result fills the card without splitting its sums


def all_options(product: Product, device: Device, may_split: bool) -> Iterator[Candidate | Pruned]:
    versions = [(product, False)]
    if may_split and count(product.k) >= 256 and product.bytes[C] <= _MOST_PARTIAL_BYTES:
        versions.append((product.into_parts(), True))
    for version, splits in versions:
        yield from stream.candidates(version, device, splits)
        if min(count(version.m), count(version.n)) > 1 and version.k:
            for instruction in instructions_for(version, device):
                family = hopper if instruction.kind == "WGMMA" else tiled
                yield from family.candidates(Sides(version, device, instruction), splits)


def rank(product: Product, device: Device, may_split: bool) -> tuple[list[Candidate], list[Pruned]]:
    """The candidates, best first, and those that cannot run."""
    options = list(all_options(product, device, may_split))
    candidates = [x for x in options if not isinstance(x, Pruned)]
    candidates.sort(key=lambda candidate: candidate.estimate.seconds * handicap(candidate.instruction, device.capability))
    return candidates, [x for x in options if isinstance(x, Pruned)]
