"""Estimates energy and area from a component's class and size.

The figures fit the 32-45 nm statistics of Accelergy-Project/timeloop-accelergy-exercises.
"""

from dataclasses import replace
from math import inf, prod, sqrt

from einsmith.mapper.accelerator.architecture import Architecture, Memory

CLASSES = ("dram", "sram", "regfile")
MAC_8_BIT_PJ, MAC_8_BIT_UM2 = 0.55, 332

_DRAM_PJ_PER_BIT = 8
_DECODER_PJ = 0.1
_SRAM_PJ = 0.00043  # This is for each bit accessed, times the square root of the bits held.
_REGISTER_FILE_PJ = 0.00055  # This is for each bit held.
_UM2_PER_BIT = {"sram": 0.34, "regfile": 1.7}


def access_pj(class_: str, words: float, word_bits: int, row: int = 1) -> float:
    """Estimates the energy for one word, in an array whose accesses move `row` of them."""
    if class_ == "dram" or words == inf:
        return _DRAM_PJ_PER_BIT * word_bits
    if class_ == "regfile":
        return (_DECODER_PJ + _REGISTER_FILE_PJ * words * word_bits) / row
    return _DECODER_PJ / row + _SRAM_PJ * sqrt(words * word_bits) * word_bits


def _estimated_um2(memory: Memory) -> float:
    per_bit = _UM2_PER_BIT.get(memory.class_ or "")
    return per_bit * memory.words * memory.word if per_bit else 0


def repriced(before: Memory, after: Memory) -> Memory:
    """Scales a changed memory's energies, leakage and area as their estimates change."""
    if not (before.class_ and after.class_) or inf in (before.words, after.words):
        return after
    old, new = (access_pj(x.class_ or "", x.words, x.word) for x in (before, after))
    growth = _estimated_um2(after) / area if (area := _estimated_um2(before)) else 1
    return replace(
        after,
        read_pj=after.read_pj * (new / old),
        write_pj=after.write_pj * (new / old),
        leak_pj=after.leak_pj * growth,
        area_um2=after.area_um2 and after.area_um2 * growth,
    )


def unpriced(architecture: Architecture) -> list[str]:
    """Names the bounded memories whose area is not known."""
    memories = architecture.memories.values()
    return [x.name for x in memories if x.size and not x.class_ and x.area_um2 is None]


def area_mm2(architecture: Architecture) -> float | None:
    """Adds up every instance of the memories and multipliers, if any says what it takes."""
    memories, compute = architecture.memories, architecture.compute.area_um2
    if compute is None and all(x.area_um2 is None and not x.class_ for x in memories.values()):
        return None
    each = {
        at: _estimated_um2(x) if x.area_um2 is None else x.area_um2 for at, x in memories.items()
    }
    each[len(architecture.levels)] = MAC_8_BIT_UM2 if compute is None else compute
    meshes = architecture.fanouts.items()
    return sum(um2 * prod(x.mesh for y, x in meshes if y < at) for at, um2 in each.items()) / 1e6
