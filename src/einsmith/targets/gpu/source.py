"""Prints a kernel: the `.cuh` and `.cu` files, with generated constants and shape included."""

from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.ir import Access, Total
from einsmith.ir.dtypes import name_of
from einsmith.ir.expressions import is_redo
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B
from einsmith.targets.epilogues import absent_bit, expression_text
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.fused.source import constants_of, structure_of
from einsmith.targets.gpu.product import Scaling
from einsmith.targets.gpu.schedule import Enumerator, Fields, GpuSchedule
from einsmith.targets.gpu.types import INFINITY, type_name
from einsmith.targets.includes import Includer
from einsmith.targets.initialisers import initialiser

_KERNELS = Path(__file__).parent
_ON_AMD = {
    "kernels/hardware.cuh": "kernels/amd_hardware.cuh",
    "kernels/math.cuh": "kernels/amd_math.cuh",
    "tiled/multiply.cuh": "tiled/mfma.cuh",
}


def kernel_source(schedule: GpuSchedule | GpuFusedSchedule, fixes_shape: bool) -> str:
    """Returns a translation unit whose one kernel has its family's name."""
    if isinstance(schedule, GpuFusedSchedule):
        types = f"sums in {name_of(schedule.view.sum_type)}"
    else:
        types = "{} by {} into {}".format(*map(name_of, schedule.product.dtypes))
    return (
        f"/* einsmith's {schedule.family} kernel: {types}. */\n"
        '#define ENTRY extern "C" __global__\n\n'
        + common_source(schedule.device, needs_hopper=schedule.family == "hopper")
        + own_source(schedule, fixes_shape)
    )


def common_source(device: Device, needs_hopper: bool) -> str:
    """Returns the source that does not depend on a kernel's constants."""
    files = Includer(_KERNELS, _for_amd("kernels/hardware.cuh") if device.gfx else {})
    return files.read(
        "hopper/hopper_hardware.cuh" if needs_hopper else "kernels/hardware.cuh"
    ) + files.read("kernels/elements.cuh")


def _for_amd(*names: str) -> dict[str, str]:
    return {name: (_KERNELS / _ON_AMD[name]).read_text(encoding="utf-8") for name in names}


def own_source(schedule: GpuSchedule | GpuFusedSchedule, fixes_shape: bool) -> str:
    generated = {"hopper/hopper_hardware.cuh": "", "kernels/elements.cuh": ""}
    if isinstance(schedule, GpuFusedSchedule):
        constants, generated["structure.cuh"] = constants_of(schedule), structure_of(schedule)
    else:
        constants, generated["epilogue.cuh"] = (
            _constants(schedule, fixes_shape),
            _epilogue(schedule),
        )
    generated["constants.cuh"] = "/* This kernel's constants. */\n" + _declarations(
        constants, "constexpr"
    )
    if schedule.device.gfx:
        generated |= _for_amd("kernels/math.cuh")
        generated["constants.cuh"] += _FIXED_SHARED_MEMORY.format(max(schedule.shared_bytes, 16))
    if isinstance(schedule, GpuSchedule) and schedule.builtin:
        generated |= _for_amd("tiled/multiply.cuh")
        generated["instruction.cuh"] = _MFMA.format(schedule.builtin)
    generated["shape.cuh"] = _fixed_shape(schedule.shape) if fixes_shape else _GIVEN_SHAPE
    return (
        Includer(_KERNELS, generated).read(f"{schedule.family}/{schedule.family}.cu").strip() + "\n"
    )


def _constants(schedule: GpuSchedule, fixes_shape: bool) -> Fields:
    product = schedule.product
    digits = max(1, len(schedule.shape["digits"])) if fixes_shape else schedule.digit_capacity
    return {
        **dict(zip(("TypeOfA", "TypeOfB", "TypeOfC"), product.dtypes, strict=True)),
        "Sum": product.sum_type,
        "Index": np.dtype(np.int64 if schedule.is_wide else np.int32),
        "DIGITS": digits,
        "HAS_FIXED_SHAPE": fixes_shape,
        "EXTRAS": len(product.extras),
        "BOUNDS_OF_A": len(product.bounds_of(A)),
        "BOUNDS_OF_B": len(product.bounds_of(B)),
        "IS_SCALED": product.scaling is not Scaling.NONE,
        "READS_RESULT": product.reads_result,
        **schedule.constants,
    }


def _declarations(constants: Fields, qualifier: str, indent: str = "") -> str:
    """Declares the types first, then the values, and then the structs."""

    def kind(item: tuple[str, Any]) -> int:
        return 0 if isinstance(item[1], np.dtype) else 2 if isinstance(item[1], dict) else 1

    paragraphs = [
        "".join(indent + _declaration(name, value, qualifier) for name, value in items)
        for _, items in groupby(sorted(constants.items(), key=kind), key=kind)
    ]
    return ("" if indent else "\n").join(paragraphs)


def _declaration(name: str, value: Any, qualifier: str) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {type_name(value)};\n"
    if isinstance(value, dict):
        return f"struct {name} {{\n{_declarations(value, 'static constexpr', '    ')}}};\n"
    if isinstance(value, Enumerator):
        return f"{qualifier} auto {name} = {value.enumeration}::{value.member};\n"
    return f"{qualifier} {type(value).__name__} {name} = {str(value).lower()};\n"


def _in_epilogue(leaf: Access | Total) -> str:
    return "sums.at[v]" if isinstance(leaf, Total) else f"extra{leaf.tensor}.at[v]"


def _epilogue(schedule: GpuSchedule) -> str:
    product = schedule.product
    if product.epilogue == TOTAL:
        return _NO_EPILOGUE
    reads = "".join(
        f"    const auto extra{at} = convert_each<Sum>(gather<Spacing::{spacing}, COUNT>(\n"
        f"        (const {type_name(extra.dtype)} *)call.extras[{at}] + offsets[{at}], "
        f"strides[{at}]));\n"
        for at, (extra, spacing) in enumerate(
            zip(product.extras, schedule.extra_spacings, strict=True)
        )
        if at or not is_redo(product.epilogue)  # The kernel itself reads the flag.
    )
    value = expression_text(
        product.epilogue, INFINITY, _in_epilogue, lambda x: f"call.{absent_bit(x)}"
    )
    return f"""\
/* This kernel's epilogue. */
#include "kernels/functions.cuh"

template <int COUNT>
DEVICE void apply_epilogue(Vector<Sum, COUNT> &sums, [[maybe_unused]] const Call &call,
                           [[maybe_unused]] const Index *offsets,
                           [[maybe_unused]] const Index *strides) {{
{reads}    UNROLL for (int v = 0; v < COUNT; v++) {{
        sums.at[v] = {value};
    }}
}}
"""


_NO_EPILOGUE = """\
/* The sums are the results. */
template <class T> DEVICE void apply_epilogue(T &, const Call &, const Index *, const Index *) {}
"""

_FIXED_SHARED_MEMORY = """
DEVICE char *shared_memory() {{ return fixed_shared_memory<{}>(); }}
"""

_MFMA = """\
/* This kernel's instruction. */
DEVICE Block mfma(MfmaOperand x, MfmaOperand y, Block sums) {{
    return __builtin_amdgcn_mfma_{}(x, y, sums, 0, 0, 0);
}}
"""

_GIVEN_SHAPE = """\
/* Extents and strides are given at launch. */
using ShapeArgument = Shape;
DEVICE const Shape &shape_from(const ShapeArgument &given) { return given; }
"""


def _fixed_shape(shape: Fields) -> str:
    return f"""\
/* Extents and strides are compiled in. */
__device__ constexpr Shape SHAPE = {initialiser(_terse(shape), "", reserve=6)};

struct ShapeArgument {{}};
DEVICE const Shape &shape_from(const ShapeArgument &) {{ return SHAPE; }}
"""


def _terse(value: Any) -> Any:
    """Returns the shape without the names of its divisors' members, since divisors are many."""
    if isinstance(value, dict):
        members = {name: _terse(member) for name, member in value.items()}
        return tuple(members.values()) if "multiplier" in value else members
    return value if isinstance(value, int) else tuple(map(_terse, value))
