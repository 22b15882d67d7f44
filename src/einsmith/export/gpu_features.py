"""What an export's steps settle about the conditions in the GPU's kernels."""

import re
from collections import defaultdict

from einsmith.export.trimming.folding import Assumptions
from einsmith.ir.dtypes import BFLOAT16, FLOAT16, DType
from einsmith.targets.gpu.cascade.schedule import GpuCascadeSchedule
from einsmith.targets.gpu.constants import AnyGpuSchedule
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule
from einsmith.targets.gpu.schedule import Enumerator, Fields, GpuSchedule
from einsmith.targets.gpu.types import type_name


def _dtypes_of(schedule: AnyGpuSchedule) -> list[DType]:
    if isinstance(schedule, GpuFusedSchedule):
        return [schedule.view.sum_type, *(tensor.dtype for tensor in schedule.tensors)]
    if isinstance(schedule, GpuNestSchedule | GpuCascadeSchedule):
        return [schedule.sum_type, *(access.dtype for access in schedule.accesses)]
    return [*schedule.product.dtypes, *(extra.dtype for extra in schedule.product.extras)]


def primitive_assumptions(schedules: list[AnyGpuSchedule], capability: int) -> Assumptions:
    """Returns what holds for all the steps."""
    dtypes = {x for schedule in schedules for x in _dtypes_of(schedule)}
    kinds = {"is_complex<{}>": "c", "is_same<{}, bool>": "b"}
    failing = [test for test, kind in kinds.items() if all(x.kind != kind for x in dtypes)]
    failing += ["is_16_bit_float<{}>"] * dtypes.isdisjoint({FLOAT16, BFLOAT16})
    possible = {test.format(x): [0] for test in failing for x in ("T", "From", "To", "Element")}
    # An export still builds for any later architecture, and from sm_80 on for any since then.
    possible["__CUDA_ARCH__"] = [10 * min(capability, 80), 10_000]
    products = [x for x in schedules if isinstance(x, GpuSchedule)]
    possible["WIDTH"] = [x.constants["WIDTH"] for x in products if x.family == "hopper"]
    never = frozenset(map(type_name, {FLOAT16, BFLOAT16} - dtypes))
    return Assumptions(never=never, possible=possible, is_cpp=True)


def kernel_assumptions(body: str, each: list[Fields], shared: Assumptions) -> Assumptions:
    """Adds the values that the steps of one kernel give to the names in its body."""
    values: dict[str, set[int | str]] = defaultdict(set)
    for enumerator in re.findall(r"\b(?:Copy|Instruction|Reduction|Spacing)::\w+", body):
        values[enumerator].add(enumerator)

    def note(name: str, value: object) -> None:
        if isinstance(value, int | Enumerator):
            values[name].add(value if isinstance(value, int) else "::".join(value))

    for own in each:
        values["sizeof(Index)"].add(own["Index"].itemsize)
        values["sizeof(Integer)"] |= {4, own["Index"].itemsize}
        for name, value in own.items():
            note(name, value)
        if "Element" in own:
            note("sizeof(Element)", own["Element"].itemsize)
        for side in "AB" * ("OperandA" in own):
            operand = own[f"Operand{side}"]
            for name, value in operand.items():
                note(f"Operand{side}::{name}", value)
                note(f"Operand::{name}", value)
            note("COPY", operand["COPY"])
            note("BOUNDS", own[f"BOUNDS_OF_{side}"])
            note("is_same<Stored, Element>", bool(operand["Type"] == own["Element"]))
    return shared._replace(possible={**shared.possible, **values})
