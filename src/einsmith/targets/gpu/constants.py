"""The constants that a step's kernel is compiled with: types, numbers and a few functions."""

import numpy as np

from einsmith.ir import Access, Total
from einsmith.ir.expressions import is_redo
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import A, B
from einsmith.targets.epilogues import absent_bit
from einsmith.targets.gpu.cascade.schedule import GpuCascadeSchedule
from einsmith.targets.gpu.declarations import MemberFunction
from einsmith.targets.gpu.fused.constants import fused_constants
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule
from einsmith.targets.gpu.product import Scaling
from einsmith.targets.gpu.schedule import Enumerator, Fields, GpuSchedule
from einsmith.targets.gpu.types import epilogue_text, type_name

AnyGpuSchedule = GpuSchedule | GpuFusedSchedule | GpuNestSchedule | GpuCascadeSchedule

_EPILOGUE = """\
template <int COUNT, class Call>
static DEVICE void apply_epilogue(Vector<Sum, COUNT> &sums, const Call &call,
                                  const Index *offsets, const Index *strides) {{
{}    UNROLL for (int v = 0; v < COUNT; v++) {{
        sums.at[v] = {};
    }}
}}"""

_MFMA = """\
template <class Operand, class Block> static DEVICE Block mfma(Operand x, Operand y, Block sums) {{
    return __builtin_amdgcn_mfma_{}(x, y, sums, 0, 0, 0);
}}"""

_LDS = "static DEVICE char *shared_memory() {{ return fixed_shared_memory<{}>(); }}"


def constants_of(schedule: AnyGpuSchedule, fixes_shape: bool) -> Fields:
    if isinstance(schedule, GpuFusedSchedule):
        own = fused_constants(schedule)
    elif isinstance(schedule, GpuNestSchedule | GpuCascadeSchedule):
        own = dict(schedule.constants)
    else:
        own = _of_product(schedule, fixes_shape)
    if schedule.device.gfx:
        own["shared_memory"] = MemberFunction(_LDS.format(max(schedule.shared_bytes, 16)))
    return own


def _of_product(schedule: GpuSchedule, fixes_shape: bool) -> Fields:
    product = schedule.product
    constants = {
        **dict(zip(("TypeOfA", "TypeOfB", "TypeOfC"), product.dtypes, strict=True)),
        "Sum": product.sum_type,
        "Index": np.dtype(np.int64 if schedule.is_wide else np.int32),
        "DIGITS": max(1, len(schedule.shape["digits"])) if fixes_shape else schedule.digit_capacity,
        "HAS_FIXED_SHAPE": fixes_shape,
        "HAS_EPILOGUE": product.epilogue != TOTAL,
        "EXTRAS": len(product.extras),
        "BOUNDS_OF_A": len(product.bounds_of(A)),
        "BOUNDS_OF_B": len(product.bounds_of(B)),
        "IS_SCALED": product.scaling is not Scaling.NONE,
        "READS_RESULT": product.reads_result,
        "BLOCKS_PER_SM": 1,
        **schedule.constants,
    }
    mfma = {"mfma": MemberFunction(_MFMA.format(schedule.builtin))} if schedule.builtin else {}
    return _by_kind(constants) | mfma | {"apply_epilogue": _epilogue(schedule)}


def _by_kind(constants: Fields) -> Fields:
    """Puts the types first and the structs last, so that like values share a declaration."""
    return {
        name: _by_kind(value) if isinstance(value, dict) else value
        for kind in (np.dtype, Enumerator, bool, int, dict)
        for name, value in constants.items()
        if isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
    }


def _in_epilogue(leaf: Access | Total) -> str:
    return "sums.at[v]" if isinstance(leaf, Total) else f"extra{leaf.tensor}.at[v]"


def _epilogue(schedule: GpuSchedule) -> MemberFunction:
    product = schedule.product
    if product.epilogue == TOTAL:
        return MemberFunction(
            "template <class... Any> static DEVICE void apply_epilogue(Any &&...) {}"
        )
    reads = "".join(
        f"    const auto extra{at} = convert_each<Sum>(gather<Spacing::{spacing}, COUNT>(\n"
        f"        (const {type_name(extra.dtype)} *)call.extras[{at}] + offsets[{at}], "
        f"strides[{at}]));\n"
        for at, (extra, spacing) in enumerate(
            zip(product.extras, schedule.extra_spacings, strict=True)
        )
        if at or not is_redo(product.epilogue)  # The kernel itself reads the flag.
    )
    value = epilogue_text(product.epilogue, _in_epilogue, lambda x: f"call.{absent_bit(x)}")
    return MemberFunction(_EPILOGUE.format(reads, value))
