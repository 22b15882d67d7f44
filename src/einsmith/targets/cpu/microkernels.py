"""Chooses the microkernel's tile, for the kernel families that have one."""

from functools import lru_cache

from einsmith.integers import ceil_div
from einsmith.targets.cpu.costs import CoreCosts
from einsmith.targets.cpu.machine import LINE_BYTES, InstructionSet


@lru_cache(maxsize=4096)
def best_tile(
    isa: InstructionSet, core: CoreCosts, rows: int, vectors: int, whole_lines: bool = False
) -> tuple[tuple[int, int], float, float]:
    """Returns the tile, its cycles per vector and step of K, and its tiles per vector."""
    options: list[tuple[float, float, tuple[int, int]]] = []
    for widest in range(2, isa.widest_tile + 1):
        if options and whole_lines and widest * isa.vector_bytes % LINE_BYTES:
            continue
        tallest = isa.tallest_tile(min(widest, vectors))
        mr, nv = rows / ceil_div(rows, tallest), vectors / ceil_div(vectors, widest)
        multiplying = mr * nv / core.multiply_adds_per_cycle
        loading = (mr + nv + 1) / core.loads_per_cycle
        step = max(multiplying, loading, core.latency_cycles) + core.issue_cycles * (mr + nv)
        options.append((step / (mr * nv), 1 / (mr * nv), (tallest, min(widest, vectors))))
    step_cycles, tiles, tile = min(options)
    return tile, step_cycles, tiles
