"""Counts the instructions of a basic block, and estimates its cycles with no wait states.

The Cortex-M timings are from the instruction summaries in Arm's Technical Reference Manuals
(DDI 0439 and DDI 0432). The Cortex-M55's are a rougher model of its two beats a cycle.
RISC-V has no standard ones, so these are lowRISC's for the Ibex core with
its single-cycle multiplier.
"""

import struct
from collections.abc import Callable, Iterator

_DIVISION = 7  # A Cortex-M4 takes 2 to 12 cycles.
REFILL = 2  # A taken branch costs this many more. Arm gives 1 to 3.


def _split(code: bytes, is_long: Callable[[int], bool]) -> Iterator[tuple[int, int | None]]:
    halves = iter(struct.unpack(f"<{len(code) // 2}H", code))
    return ((x, next(halves) if is_long(x) else None) for x in halves)


def _thumb(code: bytes) -> Iterator[tuple[str, int]]:
    """Yields each instruction's kind, and the words that it moves."""
    for first, second in _split(code, lambda x: x >= 0xE800):
        is_load = first & 0x10
        if second is None:
            if first >> 12 == 0xC or first & 0xF600 == 0xB400:
                yield "multiple", (first & (0xFF if first >> 12 == 0xC else 0x1FF)).bit_count()
            elif first >> 12 == 5:
                yield "load" if first & 0xE00 >= 0x600 else "store", 1
            elif first >> 11 == 9 or 6 <= first >> 12 <= 9:
                yield "load" if first & 0x800 else "store", 1
            else:
                yield "other", 0
        elif first & 0xEC00 == 0xEC00:
            yield "vector arithmetic" if first & 0x200 else "vector memory", 0
        elif first & 0xFE40 == 0xE800:
            yield "multiple", second.bit_count()
        elif first & 0xFE40 == 0xE840:
            yield "multiple", 2
        elif first & 0xFE00 == 0xF800:
            yield "load" if is_load else "store", 1
        elif first & 0xFFD0 == 0xFB90:
            yield "divide", 0
        else:
            yield "other", 0


def _cortex_m4(code: bytes) -> list[int]:
    """A load takes 2 cycles, or 1 straight after another. A store is buffered, and takes 1."""
    cycles, before = [], ""
    for kind, words in _thumb(code):
        special = {"multiple": 1 + words, "load": 1 + (before != "load"), "divide": _DIVISION}
        cycles.append(special.get(kind, 1))
        before = kind
    return cycles


def _cortex_m55(code: bytes) -> list[int]:
    """A vector takes 2 cycles, of which the second overlaps an instruction of another kind."""
    cycles, before = [], ""
    for kind, words in _thumb(code):
        special = {"multiple": (words + 1) // 2, "divide": _DIVISION}
        cycles.append(special.get(kind, 1) + (kind == before and kind.startswith("vector")))
        before = kind
    return cycles


def _cortex_m0(code: bytes) -> list[int]:
    return [1 + words for _, words in _thumb(code)]


def _ibex(code: bytes) -> list[int]:
    cycles = []
    for first, second in _split(code, lambda x: x & 3 == 3):
        if second is None:
            cycles.append(1 + (first & 1 == 0 and first >> 13 & 3 == 2))
        elif first & 0x7F == 0x33 and second >> 9 == 1:
            cycles.append((1, 2, 2, 2, 38, 38, 38, 38)[first >> 12 & 7])
        else:
            cycles.append(1 + (first & 0x5F == 3))
    return cycles


TIMINGS = {
    "cortex-m0": _cortex_m0,
    "cortex-m4": _cortex_m4,
    "cortex-m55": _cortex_m55,
    "rv32": _ibex,
}
