"""How the Winograd kernel runs one view."""

from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any, ClassVar, NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import summed_in
from einsmith.planning.view import A, B, C, View
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.schedule import CpuEstimate
from einsmith.targets.cpu.source import KernelKey
from einsmith.targets.cpu.winograd.tiling import BATCH, COLUMNS, ROWS, K, WinogradTiling, real_type

_MOST_STREAMS = 16  # Entries that lie far apart are each a stream for the hardware's prefetcher.


class Reuse(IntEnum):
    """When an operand's blocks are transformed. It mirrors `reuse` in winograd_tables.h."""

    EACH_TIME = 0
    KEPT = 1
    CONSTANT = 2
    SETS_UP = 3


class Blocks(NamedTuple):
    rows: int
    columns: int
    k: int
    reuses: tuple[Reuse, Reuse]


@dataclass(frozen=True, slots=True)
class WinogradSchedule:
    view: View
    machine: Machine
    tiling: WinogradTiling
    blocks: Blocks
    tile: tuple[int, int]
    prefetches: tuple[bool, bool]
    threads: int
    estimate: CpuEstimate
    cycles: float  # This is the predicted time from start to finish.

    family: ClassVar[str] = "winograd"
    k_splits: ClassVar[int] = 1

    @property
    def swapped(self) -> bool:
        return self.tiling.swapped

    @property
    def key(self) -> KernelKey:
        """A complex product runs on the real kernel."""
        view = self.view
        a, b, c, *extras = map(real_type, view.dtypes + view.extra_dtypes)
        return KernelKey(self.family, (a, b, c), self.machine.isa, view.epilogue, tuple(extras))

    @property
    def counts(self) -> list[int]:
        """Returns the number of blocks in each group."""
        return list(map(ceil_div, self.tiling.extents, (1, *self.blocks[:3])))

    @property
    def tasks(self) -> int:
        return prod(self.counts[:K])

    @property
    def constant_bytes(self) -> int:
        """Returns the size of the transformed filter, or 0 if no set-up makes one."""
        if self.blocks.reuses[B] < Reuse.CONSTANT:
            return 0
        vector_bytes, counts = self.machine.isa.vector_bytes, self.counts
        vectors = ceil_div(self.blocks.columns, lanes_of(self.view, self.machine)) * self.blocks.k
        blocks = counts[BATCH] * counts[COLUMNS] * counts[K]
        return blocks * self.tiling.points * (vectors * vector_bytes + LINE_BYTES)

    @property
    def set_up(self) -> "WinogradSchedule":
        """Returns the schedule that only transforms the filter."""
        return replace(self, blocks=self.blocks._replace(reuses=(Reuse.EACH_TIME, Reuse.SETS_UP)))

    def fields(self) -> dict[str, Any]:
        """Returns the members of `plan` in winograd_tables.h."""
        tiling, groups, first = self.tiling, [], 0
        for axes, extent, block in zip(
            tiling.groups, tiling.extents, (1, *self.blocks[:3]), strict=True
        ):
            groups.append((first, len(axes), extent, block))
            first += len(axes)
        entries, vectors = zip(
            *(strip_of(tiling, tensor, self.machine) for tensor in (A, B, C)), strict=True
        )
        return {
            "tile": self.tile,
            "a_lanes": tiling.lanes,
            "reuses": self.blocks.reuses,
            "prefetches": self.prefetches,
            "conjugates": self.view.conjugates[:: -1 if self.swapped else 1],
            "buffer_vectors": max(vectors),
            "strip_entries": entries,
            "shifts": tiling.shifts,
            "windows": [[*window[:3], list(window.extents)] for window in tiling.windows],
            "groups": groups,
            "axes": [list(axis) for group in tiling.groups for axis in group],
        }


def lanes_of(view: View, machine: Machine) -> int:
    return machine.isa.vector_bytes // summed_in(real_type(view.dtypes[C])).itemsize


def entries_of(tiling: WinogradTiling, tensor: int) -> int:
    """Returns the group whose values a tensor's strips run through."""
    return ROWS if tensor == C or (tensor == A and tiling.lanes == K) else K


def strip_of(tiling: WinogradTiling, tensor: int, machine: Machine) -> tuple[int, int]:
    """Returns the most entries of a strip that stays in L1, and the vectors of its buffer."""
    *others, last = tiling.windows
    each = prod(window.points for window in others) * last.extents[tensor].size
    room = machine.l1_bytes // 2 // machine.isa.vector_bytes
    along = tiling.groups[entries_of(tiling, tensor)][0]
    is_far = not any(along.moves) and abs(along.strides[tensor]) > 8 * LINE_BYTES
    entries = min(max(1, room // each), along.extent, _MOST_STREAMS if is_far else room)
    return entries, entries * each
