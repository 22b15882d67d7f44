"""What some steps settle about the conditions in the kernels' source, so that it can be pruned."""

from collections import defaultdict

from einsmith.ir.dtypes import BFLOAT16, FLOAT16, DType
from einsmith.targets.gpu.constants import AnyGpuSchedule
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.pruning import PossibleValues
from einsmith.targets.gpu.schedule import Enumerator, Fields


def dtypes_of(schedule: AnyGpuSchedule) -> list[DType]:
    if isinstance(schedule, GpuFusedSchedule):
        return [schedule.view.sum_type, *(tensor.dtype for tensor in schedule.tensors)]
    return [*schedule.product.dtypes, *(extra.dtype for extra in schedule.product.extras)]


def _about_types(dtypes: set[DType]) -> PossibleValues:
    """Returns the kernels' tests of a type that no step's types can pass."""
    kinds = {"is_complex<{}>": "c", "is_same<{}, bool>": "b"}
    tests = [test for test, kind in kinds.items() if all(x.kind != kind for x in dtypes)]
    tests += ["is_16_bit_float<{}>"] * dtypes.isdisjoint({FLOAT16, BFLOAT16})
    return {test.format(x): [False] for test in tests for x in ("T", "From", "To", "Element")}


def values_in_kernel(each: list[Fields], dtypes: set[DType]) -> PossibleValues:
    """Returns the values that some steps give to each name in their kernel's conditions."""
    values: dict[str, set[int | str]] = defaultdict(set)

    def note(name: str, value: object) -> None:
        if isinstance(value, int | Enumerator):
            values[name].add(value if isinstance(value, int) else "::".join(value))

    for own in each:
        values["sizeof(Index)"].add(own["Index"].itemsize)
        values["sizeof(Integer)"] |= {4, own["Index"].itemsize}
        for name, value in own.items():
            note(name, value)
        for side in "AB" * ("OperandA" in own):
            operand = own[f"Operand{side}"]
            for name, value in operand.items():
                note(f"Operand{side}::{name}", value)
                note(f"Operand::{name}", value)
            note("COPY", operand["COPY"])
            note("BOUNDS", own[f"BOUNDS_OF_{side}"])
            note("is_same<Stored, Element>", bool(operand["Type"] == own["Element"]))
    return {**values, **_about_types(dtypes)}


def values_in_primitives(each: list[Fields], dtypes: set[DType], device: Device) -> PossibleValues:
    """An export still builds for any later architecture, and from sm_80 on for any since then."""
    widths = [own["TILE_COLUMNS"] for own in each if "PRODUCER_REGISTERS" in own]
    architectures = [10 * min(device.capability, 80), 10_000]
    return {"__CUDA_ARCH__": architectures, "N": widths, **_about_types(dtypes)}
