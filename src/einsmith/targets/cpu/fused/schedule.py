"""The fused kernel's schedule: how it runs one view."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

from einsmith.ir.layouts import dense_strides
from einsmith.planning.fused_view import FusedTensor, FusedView
from einsmith.planning.view import Axis
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.schedule import CpuEstimate
from einsmith.targets.cpu.source import FusedStructure, KernelKey


class TermSide(IntEnum):
    UNSPLIT = 0
    ROW = 1
    COLUMN = 2


class CpuTermGroup(NamedTuple):
    """Terms of one sum that split the indices alike."""

    sides: tuple[TermSide, ...]
    tile: tuple[int, int]
    # Each term has its number, the factor that is B, and its K axes with their blocks.
    terms: tuple[tuple[int, int, tuple[tuple[Axis, int], ...]], ...]


@dataclass(frozen=True, slots=True)
class CpuFusedSchedule:
    view: FusedView
    machine: Machine
    order: tuple[int, ...]  # A tile nests the view's indices so, with the vectors' first.
    blocks: tuple[int, ...]
    term_groups: tuple[CpuTermGroup, ...]
    kc: int
    prefetches: bool
    panel_bytes: int  # Each thread may keep this many bytes of packed operands.
    kept_parts: int
    k_splits: int  # Each reduced result is summed in this many parts.
    threads: int
    estimate: CpuEstimate
    cycles: float

    @property
    def family(self) -> str:
        return "fused"

    @property
    def key(self) -> KernelKey:
        view = self.view
        operand = next((x.factors[0].dtype for x in view.products), view.sum_type)
        result = next((x.tensor.dtype for x in view.results if not x.is_reduced), view.sum_type)
        results = tuple((x.value, x.is_reduced) for x in view.results)
        fusion = FusedStructure(len(view.indices), len(view.products), view.sum_count, results)
        reads = tuple(x.dtype for x in view.reads)
        return KernelKey(
            "fused", (operand, operand, result), self.machine.isa, extra_dtypes=reads, fusion=fusion
        )

    def fields(self) -> dict[str, Any]:
        """Returns the members of the kernel's `plan` struct, nested as in passes.h."""
        view = self.view
        firsts = list(accumulate((len(x.factors) for x in view.products), initial=0))
        terms: list[Any] = []
        axes: list[Any] = []
        for group in self.term_groups:
            for at, (number, b, k) in enumerate(group.terms):
                product = view.products[number]
                a = 1 - b if len(product.factors) == 2 else None
                terms.append(
                    {
                        "sum": product.sum,
                        "is_like_last": int(at > 0),
                        "mr": group.tile[0],
                        "nv": group.tile[1],
                        "sides": self._ordered(group.sides),
                        "tensors": [-1 if a is None else firsts[number] + a, firsts[number] + b],
                        "operands": [
                            self._strided(None if x is None else product.factors[x]) for x in (a, b)
                        ],
                        "k": [len(axes), len(k), 0, 1, 1],
                        "scale": [float(product.scale.real), float(product.scale.imag)],
                    }
                )
                axes += [
                    [axis.extent, block, [0 if a is None else axis.strides[a], axis.strides[b], 0]]
                    for axis, block in k
                ]
        return {
            "kept_parts": self.kept_parts,
            "k_splits": self.k_splits,
            "kc": self.kc,
            "prefetches": int(self.prefetches),
            "panel_bytes": self.panel_bytes,
            "first_read": firsts[-1],
            "space": self._space(),
            "terms": terms or [self._no_term()],
            "axes": axes,
        }

    def _no_term(self) -> dict[str, Any]:
        """Returns a term of zeros, since an array in C cannot be empty."""
        none = self._strided(None)
        numbers = dict.fromkeys(("sum", "is_like_last", "mr", "nv"), 0)
        arrays = {"sides": none[0], "tensors": [0, 0], "operands": [none, none], "k": [0] * 5}
        return {**numbers, **arrays, "scale": [0.0, 0.0]}

    def _ordered(self, values: Sequence[int]) -> list[int]:
        return [values[at] for at in self.order]

    def _strided(self, tensor: FusedTensor | None) -> list[list[int]]:
        return [self._ordered(tensor.strides) if tensor else [0] * len(self.order)]

    def _space(self) -> dict[str, Any]:
        view = self.view
        tile, tile_bytes = self._dense(frozenset())
        totals, totals_bytes = self._dense(view.reduced)
        return {
            "extent": self._ordered(view.extents),
            "block": self._ordered(self.blocks),
            "is_reduced": [int(at in view.reduced) for at in self.order],
            "tile": [tile],
            "totals": [totals],
            "tile_bytes": tile_bytes,
            "totals_bytes": totals_bytes if view.reduced else 0,
            "part_bytes": view.part_bytes,
            "reads": [self._strided(x) for x in view.reads or [None]],
            "results": [self._strided(x.tensor) for x in view.results],
            "accumulates": [int(x.accumulates) for x in view.results],
        }

    def _dense(self, lacking: frozenset[int]) -> tuple[list[int], int]:
        """Returns the strides and bytes of a tile that lacks some indices, in whole vectors."""
        size, vector_bytes = self.view.sum_type.itemsize, self.machine.isa.vector_bytes
        shape = [1 if at in lacking else self.blocks[at] for at in self.order]
        shape[0] += -shape[0] % (vector_bytes // size)
        strides = dense_strides(tuple(shape), size, list(range(len(shape))))
        kept = [0 if at in lacking else x for at, x in zip(self.order, strides, strict=True)]
        return kept, strides[-1] * shape[-1]
