"""Prints the kernels of some steps as one text, with one copy of each kernel.

The text has three layers. The primitives depend on no step. A kernel is a struct whose members are
its family's files, and whose base has its constants; if those differ between steps, it is a
template over them. A step then has its own constants, its shape and its entry point.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from einsmith.ir.dtypes import name_of
from einsmith.targets.gpu.cascade.schedule import GpuCascadeSchedule
from einsmith.targets.gpu.constants import AnyGpuSchedule, constants_of
from einsmith.targets.gpu.declarations import filled, is_type, shape_text, struct_text
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule
from einsmith.targets.gpu.schedule import Fields
from einsmith.targets.includes import Includer, identifiers_in

_FOLDER = Path(__file__).parent
_GIVEN_SHAPE = "using ShapeArgument = Kernel::Shape;\n\n"

# As a plain argument, the shape would be folded in too late for the best code.
_FIXED_SHAPE = """\
__device__ constexpr Kernel::Shape SHAPE = {};
struct ShapeArgument {{
    DEVICE operator const Kernel::Shape &() const {{ return SHAPE; }}
}};

"""


class PrintedKernels(NamedTuple):
    kernels: str
    steps: list[str]  # Each needs a namespace of its own, in which it defines `Kernel`.


def kernel_source(schedule: AnyGpuSchedule, fixes_shape: bool) -> str:
    """Returns a translation unit whose one kernel has its family's name."""
    if isinstance(schedule, GpuFusedSchedule):
        types = f"sums in {name_of(schedule.view.sum_type)}"
    elif isinstance(schedule, GpuNestSchedule | GpuCascadeSchedule):
        types = f"values in {name_of(schedule.sum_type)}"
    else:
        types = "{} by {} into {}".format(*map(name_of, schedule.product.dtypes))
    primitives = primitives_source(schedule.device, [schedule.family]).strip()
    kernel, (step,) = print_kernels([schedule], fixes_shape)
    return (
        f"/* einsmith's {schedule.family} kernel: {types}. */\n"
        f'#define ENTRY extern "C" __global__\n\n{primitives}\n\n{kernel}\n\n{step}\n'
    )


def print_kernels(
    schedules: Sequence[AnyGpuSchedule],
    fixes_shape: bool,
    trim: Callable[[str, list[Fields]], str] | None = None,
) -> PrintedKernels:
    """`trim` shortens a kernel's members, given the constants of each step that runs on it."""
    constants = [constants_of(schedule, fixes_shape) for schedule in schedules]
    by_kernel = defaultdict(list)
    for at, (schedule, own) in enumerate(zip(schedules, constants, strict=True)):
        by_kernel[schedule.family, "mfma" in own].append(at)
    kernels, steps = [], [""] * len(schedules)
    for (family, uses_mfma), numbers in by_kernel.items():
        name, each = family.title() + "Mfma" * uses_mfma, [constants[at] for at in numbers]
        body = trim(_body(family, uses_mfma), each) if trim else _body(family, uses_mfma)
        used = {*_identifiers(body), "BLOCKS_PER_SM", "THREADS"}
        common, varying = _shared_out([_only(own, used) for own in each])
        kernels.append(_kernel(name, body, common, varying, used))
        for at, own in zip(numbers, varying, strict=True):
            kernel = f"using Kernel = {name};"
            if any(varying):
                own_struct = struct_text(f"Constants : {name}Constants", own)
                kernel = f"{own_struct}\nusing Kernel = {name}<Constants>;"
            steps[at] = f"{kernel}\n{_entry(schedules[at], fixes_shape)}"
    return PrintedKernels("\n\n".join(kernels), steps)


def primitives_source(device: Device, families: Collection[str] = ()) -> str:
    """Returns the source that depends on no step's constants, with the hardware's own first."""
    maker, files = "amd_" * bool(device.gfx), Includer(_FOLDER)
    hopper = "hopper/hopper_hardware.cuh" * ("hopper" in families)
    fused = "fused/lists.cuh" * ("fused" in families)
    nest = "nest/reads.cuh" * ("nest" in families or "cascade" in families)
    cascade = "cascade/rows.cuh" * ("cascade" in families)
    names = [f"kernels/{maker}hardware.cuh", hopper, "kernels/elements.cuh"]
    names += [f"kernels/{maker}math.cuh", "kernels/functions.cuh", fused, nest, cascade]
    return "".join(map(files.read, filter(None, names)))


@cache
def _body(family: str, uses_mfma: bool) -> str:
    """Returns the members of a kernel's struct."""
    mfma = (
        {"tiled/multiply.cuh": (_FOLDER / "tiled/mfma.cuh").read_text("utf-8")} if uses_mfma else {}
    )
    return Includer(_FOLDER, mfma).read(f"{family}/{family}.cu")


@lru_cache(maxsize=256)  # Every new shape asks again about its kernel's text.
def _identifiers(text: str) -> frozenset[str]:
    return frozenset(identifiers_in(text))


def _kernel(name: str, body: str, common: Fields, varying: list[Fields], used: set[str]) -> str:
    head = f"struct {name} : {name}Constants {{"
    if any(varying):
        members = {x: value for x, value in (common | varying[0]).items() if x in used}
        types = [f"typename Step::{x}" for x, value in members.items() if is_type(value)]
        others = [f"Step::{x}" for x, value in members.items() if not is_type(value)]
        lists = (filled("using ", x, ";", "") for x in (types, others))  # GCC cannot mix them.
        head = "\n".join([f"template <class Step> struct {name} : Step {{", *lists])
    return (
        f"/* These constants hold for every step that runs on `{name}`. */\n"
        f"{struct_text(f'{name}Constants', common)}\n\n{head}\n\n"
        f"{body.strip()}\n\n}}; // struct {name}"
    )


def _entry(schedule: AnyGpuSchedule, fixes_shape: bool) -> str:
    """Returns a step's `__global__` function, after its shape if that is compiled in."""
    family, in_place = schedule.family, "const __grid_constant__ "
    maps = ["a_map", "b_map"] * (family == "hopper")
    parameters = [
        (in_place if family in ("fused", "nest", "cascade") else "const ") + "Kernel::Call call",
        f"{in_place}ShapeArgument shape",
        *(f"{in_place}TensorMap {name}" for name in maps),
    ]
    arguments = ", ".join(["call", "shape", *maps])

    return (
        (_FIXED_SHAPE.format(shape_text(schedule.shape)) if fixes_shape else _GIVEN_SHAPE)
        + "ENTRY void LAUNCH_BOUNDS(Kernel::THREADS, Kernel::BLOCKS_PER_SM)\n"
        + filled(f"{family}(", parameters, ") {")
        + f"\n    Kernel::run({arguments});\n}}"
    )


def _only(constants: Fields, used: set[str]) -> Fields:
    """Returns the constants that a kernel names, and those that they name in turn."""
    kept: Fields = {}
    for name, value in reversed(constants.items()):
        if name in used:
            # A struct whose members it never names is passed whole to a primitive.
            kept[name] = (_only(value, used) or value) if isinstance(value, dict) else value
            used = used | names if (names := _names_in(value)) else used
    return dict(reversed(kept.items()))


def _names_in(value: object) -> set[str]:
    if isinstance(value, dict):
        return set[str]().union(*map(_names_in, value.values()))
    return set(_identifiers(value[0])) if isinstance(value, tuple) else set()


def _shared_out(each: list[Fields]) -> tuple[Fields, list[Fields]]:
    """Returns the constants that all the steps have in common, and each step's others."""
    common: Fields = {}
    for name, value in each[0].items():
        is_same = all(repr(own.get(name)) == repr(value) for own in each)
        if is_same and not _names_in(value) & (each[0].keys() - common.keys() - {name}):
            common[name] = value
    return common, [{x: value for x, value in own.items() if x not in common} for own in each]
