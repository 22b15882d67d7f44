"""The hardware as data: instruction sets, and the caches of the machine at hand."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from einsmith.targets.cpu.costs import GENERIC, Costs, MemoryLevel, costs_for
from einsmith.targets.cpu.microkernels import MICROKERNELS, Microkernel

LINE_BYTES = 64
LANE128_BYTES = 16
FRESH_BYTES = 32 << 20  # From this size on, glibc maps new pages for every array.
_CORES = Path("/sys/devices/system/cpu")


@dataclass(frozen=True, slots=True)
class InstructionSet:
    name: str
    vector_bytes: int
    accumulators: int  # This many vector registers are left for sums once the operands have theirs.
    widest_tile: int  # A microkernel's NR is at most this many vectors.
    most_rows: int  # The usual microkernel's MR is at most this, and at most MAX_MR in blocks.h.
    flags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # These CPU features are named as NumPy names them.
    masked_loads: bool = False
    masked_stores: bool = False
    masked_halves: bool = False  # It has masked loads of 16-bit floats too.
    split_vectors: bool = False  # `load_split` and `store_after_split` are not lane by lane.
    alternate_stores: bool = False  # `store_alternate` is not lane by lane.
    copies_thirds: bool = False  # It has `copy_thirds`, for three interleaved channels.
    non_temporal_stores: bool = False
    converts_float16: bool = False  # It converts a whole vector at a time.
    macros: tuple[str, ...] = ()  # A compiler defines these when it may use the instruction set.

    def tallest_tile(self, vectors: int) -> int:
        """Returns the largest MR for a tile that is so many vectors wide."""
        return min(self.most_rows, self.accumulators // vectors)

    @property
    def microkernel(self) -> Microkernel:
        """Returns the one that serves all types, by widening them to that of the sums."""
        return _widening(self)


@cache
def _widening(isa: InstructionSet) -> Microkernel:
    heights = tuple(map(isa.tallest_tile, range(1, isa.widest_tile + 1)))
    return Microkernel("multiply-add", isa.name, heights)


# Each row of a tile takes an integer register, and x86 can spare eight.
AVX512 = InstructionSet(
    "avx512", 64, 24, 3, 8, ("-march=skylake-avx512", "-mprefer-vector-width=512"), ("AVX512_SKX",),
    masked_loads=True, masked_stores=True, masked_halves=True, split_vectors=True,
    alternate_stores=True, copies_thirds=True, non_temporal_stores=True, converts_float16=True,
    macros=("__AVX512DQ__", "__AVX512VL__"),
)  # fmt: skip
AVX2 = InstructionSet(
    "avx2", 32, 12, 3, 8, ("-march=haswell",), ("AVX2", "FMA3"),
    masked_loads=True, non_temporal_stores=True, converts_float16=True,
    macros=("__AVX2__", "__FMA__"),
)  # fmt: skip
NEON = InstructionSet("neon", 16, 24, 3, 8, requires=("ASIMD",), macros=("__aarch64__",))
PORTABLE = InstructionSet("portable", 16, 12, 2, 8)

INSTRUCTION_SETS = (AVX512, AVX2, NEON, PORTABLE)  # The best comes first.
_failed: set[str] = set()


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    isa: InstructionSet
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20
    gigahertz: float = 3.0
    costs: Costs = GENERIC
    microkernels: tuple[Microkernel, ...] = ()  # It has these beside its instruction set's own.
    l3_cores: int = 1  # So many share one L3, counted as the operating system counts them.

    def level_holding(self, size: int) -> MemoryLevel:
        """Returns the level where `size` bytes stay. Only a part of the shared L3 counts."""
        memory = self.costs.memory
        if size <= self.l2_bytes:
            return memory.l2
        return memory.l3 if size <= min(self.l3_bytes // 2, memory.most_l3_bytes) else memory.dram


def supported_instruction_sets() -> list[InstructionSet]:
    from numpy._core._multiarray_umath import __cpu_features__

    return [isa for isa in INSTRUCTION_SETS if all(map(__cpu_features__.get, isa.requires))]


@cache
def this_machine() -> Machine:
    """Describes the host. Where Linux does not say, the modest defaults of `Machine` stand."""
    facts = _first_processor()
    sizes = {f"l{level}_bytes": size for level, size in _cache_sizes().items() if level <= 3}
    sizes["l3_cores"] = max(1, _l3_mask(0).bit_count())
    name = facts.get("model name") or facts.get("CPU part") or platform.machine()
    if "model" in facts:
        name += f" (family {facts.get('cpu family')}, model {facts['model']})"
    gigahertz = max(float(facts.get("cpu MHz", 3000)) / 1000, 2.0)  # An idle core reports less.
    isa, features = _chosen_instruction_set(), _features()
    costs = costs_for(*processor_family(), isa.name)
    usable = [x for x in MICROKERNELS if x.isa == isa.name and features.issuperset(x.requires)]
    left_out = {*os.environ.get("EINSMITH_WITHOUT", "").lower().replace(",", " ").split(), *_failed}
    usable = [x for x in usable if x.name not in left_out]
    return Machine(name, isa, **sizes, gigahertz=gigahertz, costs=costs, microkernels=tuple(usable))


def set_aside(microkernel: Microkernel) -> None:
    """Leaves a microkernel out of the host's description from now on."""
    _failed.add(microkernel.name)
    this_machine.cache_clear()


def _features() -> set[str]:
    """Returns the processor's features as Linux names them, and its vendor."""
    from numpy._core._multiarray_umath import __cpu_features__

    facts = _first_processor()
    listed = (facts.get("flags") or facts.get("Features", "")).split()
    return {*listed, processor_family()[0], *["asimddp"] * __cpu_features__.get("ASIMDDP", False)}


def processor_family() -> tuple[str, str]:
    """Returns the host's vendor and family. Arm's are numbers, of its implementer and part."""
    facts = _first_processor()
    vendor = facts.get("vendor_id") or facts.get("CPU implementer", "")
    return vendor, facts.get("cpu family") or facts.get("CPU part", "")


def _chosen_instruction_set() -> InstructionSet:
    supported = {isa.name: isa for isa in supported_instruction_sets()}
    name = os.environ.get("EINSMITH_ISA", "").strip().lower() or next(iter(supported))
    if name not in supported:
        raise ValueError(f"EINSMITH_ISA is {name!r}, but this CPU runs {', '.join(supported)}")
    return supported[name]


@cache
def _first_processor() -> dict[str, str]:
    facts = {}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    return facts


def l3_numbers() -> list[int]:
    """Returns the number of each core's L3, up to the last core for which Linux names one."""
    masks, seen = list[int](), 0
    for core in range(os.cpu_count() or 1):
        if not seen >> core & 1 and (mask := _l3_mask(core)):
            masks.append(mask)
            seen |= mask
    return [
        next((number for number, mask in enumerate(masks) if mask >> core & 1), 0)
        for core in range(seen.bit_length())
    ]


def _l3_mask(core: int) -> int:
    """Returns a bit for each core that shares this core's L3."""
    with suppress(OSError, ValueError):
        text = (_CORES / f"cpu{core}/cache/index3/shared_cpu_map").read_text()
        return int(text.replace(",", ""), 16)
    return 0


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in (_CORES / "cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = (
                (folder / f).read_text().strip() for f in ("type", "level", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kibibytes << 10
    return sizes
