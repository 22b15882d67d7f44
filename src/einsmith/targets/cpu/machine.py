"""The hardware as data: instruction sets, and the caches of the machine at hand."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

LINE_BYTES = 64
LANE128_BYTES = 16
FRESH_BYTES = 32 << 20  # From this size on, glibc maps new pages for every array.


@dataclass(frozen=True, slots=True)
class InstructionSet:
    name: str
    vector_bytes: int
    accumulators: int  # This many vector registers are left for sums once the operands have theirs.
    widest_tile: int  # A microkernel's NR is at most this many vectors.
    flags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # These CPU features are named as NumPy names them.
    masked_loads: bool = False
    masked_stores: bool = False  # This implies all that `HAS_AVX512` stands for in the kernels.
    non_temporal_stores: bool = False
    converts_float16: bool = False  # It converts a whole vector at a time.
    macros: tuple[str, ...] = ()  # A compiler defines these when it may use the instruction set.

    def tallest_tile(self, vectors: int) -> int:
        """Returns the largest MR. Each row takes an integer register, and x86 can spare eight."""
        return min(8, self.accumulators // vectors)


AVX512 = InstructionSet(
    "avx512", 64, 24, 3, ("-march=skylake-avx512", "-mprefer-vector-width=512"), ("AVX512_SKX",),
    masked_loads=True, masked_stores=True, non_temporal_stores=True, converts_float16=True,
    macros=("__AVX512DQ__", "__AVX512VL__"),
)  # fmt: skip
AVX2 = InstructionSet(
    "avx2",
    32,
    12,
    3,
    ("-march=haswell",),
    ("AVX2", "FMA3"),
    masked_loads=True,
    non_temporal_stores=True,
    converts_float16=True,
    macros=("__AVX2__", "__FMA__"),
)
NEON = InstructionSet("neon", 16, 24, 3, requires=("ASIMD",), macros=("__aarch64__",))
PORTABLE = InstructionSet("portable", 16, 12, 2)

INSTRUCTION_SETS = (AVX512, AVX2, NEON, PORTABLE)  # The best comes first.


class MemoryLevel(NamedTuple):
    """A level of the memory, as one core of a current server sees it."""

    bytes_per_cycle: float
    restart_bytes: int  # Starting a new run costs as much as reading this many bytes more.


L2, L3, DRAM = MemoryLevel(32, 48), MemoryLevel(16, 130), MemoryLevel(5, 200)


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    isa: InstructionSet
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20
    gigahertz: float = 3.0
    has_near_l3: bool = False  # AMD's L3 is near: it serves a few cores, not a whole mesh.

    def level_holding(self, size: int) -> MemoryLevel:
        """Returns the level where `size` bytes stay. Only a part of the shared L3 counts."""
        if size <= self.l2_bytes:
            return L2
        return L3 if size <= min(self.l3_bytes // 2, 24 << 20) else DRAM


def supported_instruction_sets() -> list[InstructionSet]:
    from numpy._core._multiarray_umath import __cpu_features__

    return [isa for isa in INSTRUCTION_SETS if all(map(__cpu_features__.get, isa.requires))]


@cache
def this_machine() -> Machine:
    """Describes the host. Where Linux does not say, the modest defaults of `Machine` stand."""
    facts = _first_processor()
    sizes = {f"l{level}_bytes": size for level, size in _cache_sizes().items() if level <= 3}
    name = facts.get("model name") or facts.get("CPU part") or platform.machine()
    if "model" in facts:
        name += f" (family {facts.get('cpu family')}, model {facts['model']})"
    gigahertz = max(float(facts.get("cpu MHz", 3000)) / 1000, 2.0)  # An idle core reports less.
    is_amd = facts.get("vendor_id") == "AuthenticAMD"
    return Machine(
        name, _chosen_instruction_set(), gigahertz=gigahertz, has_near_l3=is_amd, **sizes
    )


def _chosen_instruction_set() -> InstructionSet:
    supported = {isa.name: isa for isa in supported_instruction_sets()}
    name = os.environ.get("EINSMITH_ISA", "").strip().lower() or next(iter(supported))
    if name not in supported:
        raise ValueError(f"EINSMITH_ISA is {name!r}, but this CPU runs {', '.join(supported)}")
    return supported[name]


def _first_processor() -> dict[str, str]:
    facts = {}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    return facts


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = (
                (folder / f).read_text().strip() for f in ("type", "level", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kibibytes << 10
    return sizes
