"""Prints a kernel: a short preamble of constants, then the C files with their includes inlined."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from einsmith.ir import Access, Apply, Expression, Total
from einsmith.ir.dtypes import BFLOAT16, FLOAT32, DType, convert, name_of, summed_in
from einsmith.ir.expressions import OPERATORS
from einsmith.ir.semirings import SEMIRINGS
from einsmith.ir.statements import TOTAL
from einsmith.targets.cpu.machine import LANE128_BYTES, InstructionSet
from einsmith.targets.cpu.microkernels import Microkernel
from einsmith.targets.epilogues import absent_bit, expression_text, name_of_leaf
from einsmith.targets.includes import Includer

HALO_DIMENSIONS = 6  # The direct kernel's copy has this many dimensions.

_SOURCES = Path(__file__).parent

_INFINITY = "__builtin_inf()"
_C_TYPES = {"f4": "float", "f8": "double", "u4": "uint32_t", "u8": "uint64_t"}


def can_read(dtype: DType) -> bool:
    if dtype.type in (np.longdouble, np.clongdouble):
        return False
    return dtype == BFLOAT16 or (dtype.isnative and dtype.kind in "biufc")


def can_write(dtype: DType) -> bool:
    """Says whether a kernel can write any statement's values in this type."""
    return can_read(dtype) and dtype.kind != "b"


def exponent_bits(dtype: DType) -> int:
    """Returns the bits of 8 bytes of floats that are all set in an infinity or a NaN."""
    infinity = complex(np.inf, np.inf) if dtype.kind == "c" else np.inf
    return int.from_bytes(convert(np.full(4, infinity), dtype).tobytes()[:8], sys.byteorder)


@cache
def sum_type_for(result: DType) -> DType:
    """Returns the type of the sums. Integers are unsigned, so that they wrap as NumPy's do.

    Booleans are counted in a float, which unlike an integer never comes back to zero.
    """
    if result.kind == "b":
        return FLOAT32
    if result.kind in "iu":
        return np.dtype(np.uint64 if result.itemsize == 8 else np.uint32)
    return summed_in(result)


class FusedStructure(NamedTuple):
    """The structure of a fused statement."""

    rank: int
    terms: int
    sums: int
    results: tuple[tuple[Expression, bool], ...]  # Each has a value, and may be reduced.


@dataclass(frozen=True, slots=True)
class KernelKey:
    """All that a compiled kernel depends on. Extents, strides and blocks are its arguments."""

    family: str  # This names the kernel's folder, such as "gemm" or "stream".
    dtypes: tuple[DType, DType, DType]
    isa: InstructionSet
    epilogue: Expression = TOTAL
    extra_dtypes: tuple[DType, ...] = ()
    fusion: FusedStructure | None = None
    microkernel: Microkernel | None = None  # None is the instruction set's own.
    loops: str = ""  # A nest's generated code follows its family's file.

    @property
    def flags(self) -> tuple[str, ...]:
        return self.isa.flags + (self.microkernel.flags if self.microkernel else ())


def kernel_source(key: KernelKey, emulates: bool = False) -> str:
    """Returns a kernel that serves every shape. If it emulates, plain C is its instruction."""
    a, b, c = map(name_of, key.dtypes)
    isa = key.isa
    tiles = all_tiles(key)
    return (
        f"/* einsmith's {key.family} kernel for {isa.name}: {a} by {b} into {c}. */\n"
        "#include <stdint.h>\n\n"
        + type_preamble(key, stride_count(key), "/* A plan may have any number. */")
        + definitions(formulas(key))
        + vector_preamble(key, isa, tiles, range(1, isa.tallest_tile(1) + 1))
        + definitions({"HAS_INSTRUCTION": int(not emulates)})
        + "\n"
        + library_source(key)
        + f"\n{key.loops}" * bool(key.loops)
    )


def library_source(key: KernelKey, without: Iterable[str] = ()) -> str:
    """Returns the files of a kernel, which need its preambles before them."""
    microkernel = key.microkernel or key.isa.microkernel
    chosen = {
        "tile.h": _SOURCES / f"kernels/tiles/{microkernel.tile}.h",
        "panels.h": _SOURCES / "kernels/panels.h" if _arranges_panels(microkernel) else "",
    }
    includer = Includer(_SOURCES, dict.fromkeys(without, "") | chosen)
    names = ["kernels/functions.h"] * (key.epilogue != TOTAL)
    names += [f"kernels/arithmetic/{microkernel.arithmetic}.h", f"{key.family}/{key.family}.c"]
    return "".join(map(includer.read, names)).rstrip() + "\n"


def all_tiles(key: KernelKey) -> list[tuple[int, int]]:
    """Returns each tile's height and vectors. A height counts rows, or whole vectors of them."""
    microkernel = key.microkernel or key.isa.microkernel
    lanes = key.isa.vector_bytes // sum_type_for(key.dtypes[2]).itemsize
    unit = lanes if microkernel.takes_whole_vectors else 1
    heights = enumerate(microkernel.heights, 1)
    return [(mr, nv) for nv, tallest in heights for mr in range(1, tallest // unit + 1)]


def _arranges_panels(microkernel: Microkernel) -> bool:
    return microkernel.arithmetic != "multiply_add"


def _microkernel_constants(key: KernelKey) -> dict[str, object]:
    microkernel = key.microkernel or key.isa.microkernel
    constants: dict[str, object] = {
        "PER_LANE": microkernel.per_lane,
        "DEPTH": microkernel.depth,
        "IS_SEMIRING": int(microkernel.name in SEMIRINGS),
        "ARRANGES_PANELS": int(_arranges_panels(microkernel)),
        "TAKES_WHOLE_VECTORS": int(microkernel.takes_whole_vectors),
        "TRANSPOSES_A": int(microkernel.layout == "transposed"),
    }
    if microkernel.takes_whole_vectors:
        constants["TALLEST_TILE"] = max(all_tiles(key))[0]
    if _arranges_panels(microkernel):
        constants["PER_WORD"] = 4 // key.dtypes[0].itemsize if microkernel.per_lane > 1 else 1
        constants["ZIPS_STEPS"] = int(microkernel.layout == "zipped")
    if semiring := SEMIRINGS.get(microkernel.name):
        constants["TAKES_LEAST"] = int(semiring.reduction == "min")
        constants["MULTIPLIES"] = int(semiring.times == "*")
    if microkernel.lanes:
        a, b = map(str.upper, microkernel.lanes)
        constants |= {"A_LANE_TYPE": a, "B_LANE_TYPE": b}
        constants["FLUSHES_SUBNORMALS"] = int(b == "BFLOAT16")
        constants["INSTRUCTION"] = f'"{microkernel.assembly}"'
        constants["ACCUMULATES"] = int(microkernel.accumulates)
    return constants


def read_with_includes(name: str) -> str:
    return Includer(_SOURCES).read(name).rstrip() + "\n"


def stride_count(key: KernelKey) -> int:
    """An axis has a stride in A, B, C and the epilogue's tensors, and moves in a halo."""
    return 3 + len(key.extra_dtypes) * (not key.fusion) + HALO_DIMENSIONS * (key.family == "direct")


def type_preamble(key: KernelKey, strides: int, axes: object) -> str:
    """Returns the definitions that do not depend on the instruction set."""
    sum_type = sum_type_for(key.dtypes[2])
    real = np.empty(0, sum_type).real.dtype
    constants: dict[str, object] = {
        **{f"{x}_TYPE": name_of(y).upper() for x, y in zip("ABC", key.dtypes, strict=True)},
        "SUM_TYPE": sum_type.name.upper(),
        "REAL_BYTES": real.itemsize,
        "PARTS": sum_type.itemsize // real.itemsize,
        "EXTRAS": 0 if key.fusion else len(key.extra_dtypes),
        "HAS_EPILOGUE": str(key.epilogue != TOTAL).lower(),
        "IS_LIGHT": str(_is_light(key.epilogue)).lower(),
        "DIMENSIONS": HALO_DIMENSIONS,
        "STRIDES": strides,
        "AXES": axes,
        **_microkernel_constants(key),
    }
    if fusion := key.fusion:
        constants |= {"RANK": fusion.rank, "TERMS": fusion.terms, "SUMS": fusion.sums}
        constants |= {"READS": len(key.extra_dtypes), "RESULTS": len(fusion.results)}
        constants["REDUCED_RESULTS"] = sum(is_reduced for _, is_reduced in fusion.results)
    return f"typedef {_C_TYPES[real.str[1:]]} real;\n" + definitions(constants)


def formulas(key: KernelKey) -> dict[str, str]:
    """Returns the macros that are used in one place each, and may name the variables there."""
    own, types = "A_TYPE, B_TYPE, C_TYPE", [name_of(x).upper() for x in key.extra_dtypes]
    if key.fusion:
        read_types = ", ".join([*types, "SUM_TYPE"])
        return {"TENSOR_TYPES": own, "READ_TYPES": read_types, **_fusion_formulas(key, key.fusion)}
    epilogue = expression_text(key.epilogue, _INFINITY, _in_epilogue, absent_bit)
    return {"TENSOR_TYPES": ", ".join([own, *types]), "EPILOGUE": epilogue}


def vector_preamble(
    key: KernelKey, isa: InstructionSet, tiles: Iterable[tuple[int, int]], heights: Iterable[int]
) -> str:
    """`tiles` has each microkernel's MR and vectors, and `heights` the direct kernel's others."""
    sum_type = sum_type_for(key.dtypes[2])
    real_bytes = np.empty(0, sum_type).real.itemsize
    constants: dict[str, object] = {
        "VECTOR_BYTES": isa.vector_bytes,
        **_shuffles(isa.vector_bytes // 4, sum_type.itemsize // 4, real_bytes // 4),
        "ACCUMULATORS": isa.accumulators,
        "WIDEST_TILE": isa.widest_tile,
        "EACH_MICROKERNEL(X, f)": _macro_lines(f"X(f, {mr}, {nv})" for mr, nv in tiles),
        "EACH_HEIGHT(X, f)": _macro_lines(f"X(f, {mr})" for mr in heights),
    }
    return definitions(constants)


def _macro_lines(calls: Iterable[str]) -> str:
    listed = list(calls)
    lines = [" ".join(listed[at : at + 8]) for at in range(0, len(listed), 8)]
    return "\\\n    " * (len(listed) > 6) + " \\\n    ".join(lines)


def definitions(constants: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}".rstrip() + "\n" for name, value in constants.items())


def _fusion_formulas(key: KernelKey, fusion: FusedStructure) -> dict[str, str]:
    names = [f"sums[{at}]" for at in range(fusion.sums)]
    names += [f"reads[{at}]" for at in range(len(key.extra_dtypes))]
    bits = {name: f"absent & {1 << at:#x}" for at, name in enumerate(names)}
    values = [
        expression_text(value, _INFINITY, name_of_leaf, lambda leaf: bits[name_of_leaf(leaf)])
        for value, _ in fusion.results
    ]
    one = convert(np.ones(()), key.dtypes[0]).tobytes()
    return {
        "IS_REDUCED": ", ".join(str(is_reduced).lower() for _, is_reduced in fusion.results),
        "VALUES": ", ".join(values),
        "ONE": '"' + "".join(f"\\x{byte:02x}" for byte in one) + '"',
    }


def _in_epilogue(leaf: Access | Total) -> str:
    return "total" if isinstance(leaf, Total) else f"extras[{leaf.tensor}]"


def _is_light(expression: Expression) -> bool:
    return not isinstance(expression, Apply) or (
        expression.function in (*OPERATORS, "relu", "min", "max", "abs", "where", "conj")
        and expression.function != "**"
        and all(map(_is_light, expression.arguments))
    )


def _shuffles(words: int, element_words: int, real_words: int) -> dict[str, str]:
    """Returns the 32-bit words that each shuffle picks from two vectors laid end to end."""
    lane128_words = LANE128_BYTES // 4

    def zipped(word: int, half: int) -> int:
        lane128, within = divmod(word, lane128_words)
        element, part = divmod(within, element_words)
        source = half * lane128_words // 2 + element // 2 * element_words + part
        return element % 2 * words + lane128 * lane128_words + source

    every = range(words)
    evens = [word + word // element_words * element_words for word in every]
    lists = {"ALTERNATE": [word + element_words * (word >= words) for word in evens]}
    for row in range(3):
        thirds = [word + (word // element_words * 2 + row) * element_words for word in every]
        lists[f"THIRDS_{row}_START"] = [word % (2 * words) for word in thirds]
        lists[f"THIRDS_{row}_END"] = [
            word - words if word >= 2 * words else at for at, word in enumerate(thirds)
        ]
    if words == 16:
        twice = [
            word // (2 * element_words) * element_words + word % element_words for word in every
        ]
        lists |= {"TWICE_LOW": twice, "TWICE_HIGH": [word + words // 2 for word in twice]}
    if element_words < lane128_words:
        lists["ZIP_LOW"] = [zipped(word, 0) for word in every]
        lists["ZIP_HIGH"] = [zipped(word, 1) for word in every]
    if element_words > real_words:
        lists["SWAP_PARTS"] = [word ^ real_words for word in every]
        lists["ZIP_PARTS"] = [word + words * bool(word & real_words) for word in every]
        lists["REAL_PARTS"] = [word & ~real_words for word in every]
        lists["IMAGINARY_PARTS"] = [word | real_words for word in every]
    return {name: ", ".join(map(str, picks)) for name, picks in lists.items()}
