"""Ranks the candidates of every kernel for one step."""

from collections.abc import Callable, Iterator
from math import inf
from operator import itemgetter

from einsmith.ir.expressions import is_redo
from einsmith.planning.view import C
from einsmith.targets.gpu.cost import LEAST_SECONDS, BlockWork, lower_bound
from einsmith.targets.gpu.devices import WARP, Device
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


def _options(
    product: GpuProduct, device: Device, may_split: bool, to_beat: Callable[[], float]
) -> Iterator[GpuCandidate | Pruned]:
    """The fastest instructions come first, so that fewer of the rest need to be priced."""
    if is_redo(product.epilogue):  # Only this kernel can leave out a product with padding.
        yield from stream_candidates(product, device, False)
        return

    def may_win(work: BlockWork) -> bool:
        return lower_bound(device, work, sum(product.bytes)) < to_beat()

    versions = [(product, False)]
    if may_split and count(product.k) >= 256 and product.bytes[C] <= _MOST_PARTIAL_BYTES:
        versions.append((product.for_split_k(), True))
    multiply_adds = count(product.axes)
    for version, splits_k in versions:
        if min(count(version.m), count(version.n)) > 1 and version.k:
            for instruction in sorted(instructions_for(version, device), key=lambda x: -x.rate):
                family = hopper_candidates if instruction.kind == "WGMMA" else tiled_candidates
                if may_win(BlockWork(multiply_adds / instruction.rate)):
                    yield from family(SideChooser(version, device, instruction), splits_k, may_win)
        if may_win(BlockWork(instructions=multiply_adds / WARP)):
            yield from stream_candidates(version, device, splits_k)


def rank(
    product: GpuProduct,
    device: Device,
    may_split: bool,
    shares_kernels: bool,
    ceiling: float | None = None,
) -> tuple[list[GpuCandidate], list[Pruned]]:
    """Returns the candidates, best first, and those that cannot run.

    With `shares_kernels`, a small product takes a generic kernel unless that is clearly slower, so
    that the many small shapes of a program do not each cost a compile. With a `ceiling` in seconds,
    any candidate may be left out that can beat neither it nor the best.
    """
    scored: list[tuple[float, GpuCandidate]] = []
    pruned: list[Pruned] = []
    best = inf

    def add(version: GpuProduct, bonus: float) -> None:
        nonlocal best

        def to_beat() -> float:
            return inf if ceiling is None else min(best + bonus, ceiling)

        for option in _options(version, device, may_split, to_beat):
            if isinstance(option, Pruned):
                pruned.append(option)
            else:
                seconds = option.estimate.seconds * handicap(option.instruction, device.capability)
                scored.append((seconds - bonus, option))
                best = min(best, seconds - bonus)

    if shares_kernels and sum(product.bytes) <= _MOST_GENERIC_BYTES:
        add(product.as_generic(), _GENERIC_BONUS_SECONDS)
    if best >= LEAST_SECONDS:
        add(product, 0)
    return [candidate for _, candidate in sorted(scored, key=itemgetter(0))], pruned
