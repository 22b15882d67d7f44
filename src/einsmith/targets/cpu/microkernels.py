"""The GEMM kernel's microkernels as data, and the choice of a tile for one.

Every microkernel reads panels that are packed alike: a vector has one lane for each row or column,
and a lane has the next `per_lane` values of K. docs/adding-a-target.md shows how to add one.
"""

from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.targets.cpu.costs import CoreCosts

MOST_SHORT_STEPS = 32  # A sum of up to so many terms has the microkernels of gemm/short_sums.h.
_BYTES = ("int8", "uint8")


class Microkernel(NamedTuple):
    name: str
    isa: str
    heights: tuple[int, ...]  # These are the largest MR for an NR of one vector, of two, and so on.
    # In kernels/arithmetic/, this file arranges a packed panel, and has the plain loop.
    arithmetic: str = "multiply_add"
    tile: str = "broadcast"  # In kernels/tiles/, this file has the loop over K.
    operands: tuple[str, ...] = ()  # A and B may have these types. With none, they may have any.
    sums: tuple[str, ...] = ()  # The sums may have these.
    lanes: tuple[str, str] | None = None  # The instruction reads A's and B's values as these types.
    per_lane: int = 1
    depth: int = 1  # A panel's K is padded with zeros to a multiple of this.
    layout: str = "lanes"  # A "zipped" or a "transposed" panel is rearranged; see panels.h.
    rate: float = 1  # It takes so many packed vectors of B in the time of one multiply-add.
    latency_factor: float = 1  # This too is relative to a multiply-add.
    requires: tuple[str, ...] = ()  # Linux lists these features of the processor.
    flags: tuple[str, ...] = ()  # The compiler needs these, beside the instruction set's.
    macros: tuple[str, ...] | None = ()  # An export uses it if these are defined, or never if None.
    assembly: str = ""  # Its operands are `sum`, `a` and `b`, and on Arm a `lane` of `a`.
    accumulates: bool = True  # If not, the instruction sets `sum` to the products alone.
    has_run: bool = False  # Its assembly has passed the tests on real hardware.

    @property
    def checks_itself(self) -> bool:
        return bool(self.assembly) and not self.has_run

    @property
    def takes_whole_vectors(self) -> bool:
        """Says whether a tile's rows are whole packed vectors of A."""
        return self.tile != "broadcast"

    @property
    def is_widening(self) -> bool:
        """Says whether it is the one that serves all types, and can read A in place."""
        return self.arithmetic == "multiply_add" and self.tile == "broadcast"

    def steps(self, kc: int) -> int:
        """Returns how many packed vectors hold so many values of K."""
        return round_up(kc, self.depth) // self.per_lane

    def takes(self, a: str, b: str, sums: str) -> bool:
        """Packing can give A the other sign, but B keeps its own."""
        keeps_b = not self.lanes or b not in _BYTES or self.lanes[1] in (b, "int16")
        is_listed = not self.operands or (a in self.operands and b in self.operands)
        return is_listed and keeps_b and (not self.sums or sums in self.sums)


def _dot(name: str, like: Microkernel, a: str, b: str, assembly: str) -> Microkernel:
    """Returns an instruction that sums the products in each lane, with the other's tiles."""
    return like._replace(
        name=name,
        arithmetic="dot",
        operands=_BYTES if b in _BYTES else (b,),
        sums=("float32",) if b == "bfloat16" else ("uint32",),
        lanes=(a, b),
        per_lane=4 if b in _BYTES else 2,
        depth=like.depth * (4 if b in _BYTES else 2),
        assembly=assembly,
    )


def _on_x86(isa: str, heights: tuple[int, ...], vnni: Microkernel, vex: str) -> list[Microkernel]:
    # Its products take a register before they are added, which leaves AVX2 two vectors of B.
    plain = Microkernel("", isa, heights, accumulates=False, has_run=isa == "avx2")
    words = _dot("vpmaddwd", plain, "int16", "int16", "vpmaddwd %[a], %[b], %[sum]")
    return [
        # The forms that end in `s` saturate, and are never used.
        _dot("vpdpbusd", vnni, "uint8", "int8", vex + "vpdpbusd %[b], %[a], %[sum]"),
        _dot("vpdpbusd", vnni, "int8", "uint8", vex + "vpdpbusd %[a], %[b], %[sum]"),
        _dot("vpdpwssd", vnni, "int16", "int16", vex + "vpdpwssd %[a], %[b], %[sum]"),
        words,
        words._replace(operands=_BYTES, depth=4),
    ]


def _bits(isa: str, heights: tuple[int, ...]) -> Microkernel:
    return Microkernel(
        "bits", isa, heights, "bits", operands=("bool",), sums=("bool",),
        per_lane=32, depth=32,
    )  # fmt: skip


# Two by two tiles of 16 rows and 16 vectors of K. The process must ask Linux for their registers.
_AMX = Microkernel(
    "", "avx512", (32, 32), tile="amx", depth=16, layout="transposed", rate=4, macros=None
)
_AMX_BF16, _AMX_INT8 = (_AMX._replace(requires=(x,)) for x in ("amx_bf16", "amx_int8"))
# On Intel's cores vdpbf16ps is no faster than the two multiply-adds that it replaces.
_AVX512_BF16 = Microkernel(
    "", "avx512", (8, 8, 8), latency_factor=1.5,
    requires=("avx512_bf16", "AuthenticAMD"), macros=("__AVX512BF16__",),
)  # fmt: skip
_AVX512_VNNI = Microkernel(
    "", "avx512", (8, 8, 8), requires=("avx512_vnni",), macros=("__AVX512VNNI__",)
)
_AVX_VNNI = Microkernel("", "avx2", (8, 6, 4), requires=("avx_vnni",), macros=("__AVXVNNI__",))

_BY_LANE = Microkernel("fmla", "neon", (24, 12, 8), tile="by_lane")
_DOTPROD = _BY_LANE._replace(
    requires=("asimddp",), macros=("__ARM_FEATURE_DOTPROD",), flags=("-march=armv8.2-a+dotprod",)
)
_BF16 = _BY_LANE._replace(
    requires=("bf16",),
    macros=("__ARM_FEATURE_BF16_VECTOR_ARITHMETIC",),
    flags=("-march=armv8.2-a+bf16",),
)
_I8MM = Microkernel(
    "", "neon", (16, 12, 8), tile="mmla", depth=2, layout="zipped", rate=2,
    requires=("i8mm",), macros=("__ARM_FEATURE_MATMUL_INT8",), flags=("-march=armv8.2-a+i8mm",),
)  # fmt: skip

# Where several take the same types, the fastest comes first.
MICROKERNELS = (
    _dot("tdpbf16ps", _AMX_BF16, "bfloat16", "bfloat16", "tdpbf16ps"),
    _dot("tdpbssd", _AMX_INT8, "int8", "int8", "tdpbssd"),
    _dot("tdpbuud", _AMX_INT8, "uint8", "uint8", "tdpbuud"),
    _dot("vdpbf16ps", _AVX512_BF16, "bfloat16", "bfloat16", "vdpbf16ps %[a], %[b], %[sum]"),
    *_on_x86("avx512", (8, 8, 8), _AVX512_VNNI, ""),
    *_on_x86("avx2", (8, 6), _AVX_VNNI, "%{vex%} "),
    _dot("smmla", _I8MM, "int8", "int8", "smmla %[sum].4s, %[a].16b, %[b].16b"),
    _dot("ummla", _I8MM, "uint8", "uint8", "ummla %[sum].4s, %[a].16b, %[b].16b"),
    _dot("sdot", _DOTPROD, "int8", "int8", "sdot %[sum].4s, %[b].16b, %[a].4b[%c[lane]]"),
    _dot("udot", _DOTPROD, "uint8", "uint8", "udot %[sum].4s, %[b].16b, %[a].4b[%c[lane]]"),
    _dot("bfdot", _BF16, "bfloat16", "bfloat16", "bfdot %[sum].4s, %[b].8h, %[a].2h[%c[lane]]"),
    _BY_LANE._replace(sums=("float32",)),
    _BY_LANE._replace(sums=("float64", "complex64"), heights=(16, 12, 8)),
    _bits("avx512", (8, 8, 8)),
    _bits("avx2", (8, 6)),
    _bits("neon", (8, 8, 8)),
    _bits("portable", (8, 6)),
)


def _tiling(count: int, largest: int) -> list[tuple[int, int]]:
    """Returns the two sizes of tile that `make_tiling` in blocks.h takes, and their numbers."""
    size, longer = divmod(count, tiles := ceil_div(count, largest))
    return [(size, tiles - longer), (size + 1, longer)]


@cache
def in_semiring(usual: Microkernel, name: str) -> Microkernel:
    """Returns the semiring's own, given an instruction set's usual one."""
    if name == "log":
        return usual._replace(name=name, arithmetic="log")
    # A term takes a register before it is compared, which leaves AVX2 two vectors of B.
    heights = usual.heights[:2] if usual.isa == "avx2" else usual.heights
    return usual._replace(name=name, heights=heights, arithmetic="tropical")


@lru_cache(maxsize=4096)
def best_tile(
    microkernel: Microkernel,
    core: CoreCosts,
    rows: int,
    vectors: int,
    rows_per_load: int = 1,
    vectors_together: int = 1,
) -> tuple[tuple[int, int], float, float]:
    """Returns the tile, its cycles for each vector of sums and of K, and its tiles per vector.

    A tile's width is a multiple of `vectors_together`, if it can be.
    """
    options: list[tuple[float, float, tuple[int, int]]] = []
    loads = ceil_div(rows, rows_per_load)
    multiply_adds_per_cycle = core.multiply_adds_per_cycle * microkernel.rate
    waiting = core.latency_cycles * microkernel.latency_factor
    for widest in range(2, len(microkernel.heights) + 1):
        if options and widest % vectors_together:
            continue
        tallest = microkernel.heights[min(widest, vectors) - 1]
        cycles = tiles = 0.0
        down, across = _tiling(loads, tallest // rows_per_load), _tiling(vectors, widest)
        for (a_loads, high), (nv, wide) in product(down, across):
            multiplying = a_loads * rows_per_load * nv / multiply_adds_per_cycle
            loading = (a_loads + nv + 1) / core.loads_per_cycle
            step = max(multiplying, loading, waiting) + core.issue_cycles * (a_loads + nv)
            cycles, tiles = cycles + step * high * wide, tiles + high * wide
        sums = rows * vectors
        options.append((cycles / sums, tiles / sums, (tallest, min(widest, vectors))))
    step_cycles, tiles_per_vector, tile = min(options)
    return tile, step_cycles, tiles_per_vector
