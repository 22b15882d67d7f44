"""Plans an export for a GPU, and prints the launch of each step."""

from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

from einsmith.export.code import Code
from einsmith.export.driver import Body, Dialect, Driver
from einsmith.export.interface import Interface
from einsmith.ir import Access, Fused, Statement
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import Size, blocks_along
from einsmith.planning.fused_view import FusedView
from einsmith.planning.pad_view import PadView
from einsmith.planning.plan import Launch
from einsmith.planning.target import Policy, Traits
from einsmith.planning.view import origin_of
from einsmith.targets.gpu.fused.choose import GpuFusedCandidate, fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule
from einsmith.targets.gpu.schedule import GpuSchedule
from einsmith.targets.gpu.target import GpuTarget
from einsmith.targets.initialisers import initialiser


def gpu_driver(interface: Interface, policy: Policy) -> Driver:
    assert interface.device
    target = (_AnyExtentsTarget if interface.is_dynamic else GpuTarget)(interface.device, policy)
    return Driver(interface, target, policy, Dialect("einsmith::step{}::launch({{", _body))


class _AnyExtents(GpuFusedSchedule):
    """Its counts are expressions in the extents of a call, and its offsets take 64 bits."""

    def __init__(self, chosen: GpuFusedCandidate) -> None:
        super().__init__(chosen)
        self.blocks = self._tiles_along(range(len(self.bits)))
        self.k_splits, self.is_wide = self._tiles_along(sorted(self.view.reduced)), True

    def _tiles_along(self, indices: Sequence[int]) -> int:
        blocks = [1 << self.bits[at] for at in indices]
        return blocks_along([self.view.extents[at] for at in indices], blocks)


class _GpuPadSchedule(NamedTuple):
    view: PadView
    family: str = "pad"


class _AnyExtentsTarget(GpuTarget):
    """Only the fused kernel takes any extents, and it reads padded copies."""

    @cached_property
    def traits(self) -> Traits:
        return super().traits._replace(has_fixed_sizes=False, only_fuses=True, slab_bytes=inf)

    def fuse(self, statement: Fused, view: FusedView) -> GpuFusedSchedule:
        return _AnyExtents(fused_candidates(view, self.device)[0])

    def pad(self, view: PadView) -> _GpuPadSchedule | None:
        return _GpuPadSchedule(view) if view.has_source else None


def _body(step: Launch, layouts: Layouts) -> Body:
    code, schedule = Code(), step.schedule
    code.add("if (state->is_measuring || state->error) return;")
    parameters = ["&call", "&shape"]
    if isinstance(step.statement, Fused):
        accesses = _fused_call(code, step, layouts)
    elif not step.statement.terms:
        accesses = _nest_call(code, schedule)
    else:
        accesses = _call(code, step.statement, schedule, layouts)
        parameters += _tensor_maps(code, schedule)
    code.add_list("void *parameters[] = {", parameters, "};")
    shared_bytes = 0 if schedule.device.gfx else schedule.shared_bytes
    grid = [schedule.family, schedule.blocks, "Kernel::THREADS", shared_bytes]
    code.add_list("es_launch(", [*grid, "parameters", "state"], ");")
    return Body(str(code), accesses)


def _fused_call(code: Code, step: Launch, layouts: Layouts) -> list[Access]:
    accesses, schedule = list(step.accesses), step.schedule
    pointers = _pointers(accesses, layouts, "tensors")
    code.add_list("Kernel::Call call = {{", [f"(void *){x}" for x in pointers], "}};")
    for _, product, _, first in schedule.terms:
        if late := [x.extent for x in product.k_axes if isinstance(x.extent, Size)]:
            empty = " || ".join(f"{extent} < 1" for extent in late)
            code.add(f"if ({empty}) call.tensors[{first}] = nullptr;")
    shape = initialiser(schedule.shape, column=22) if isinstance(schedule, _AnyExtents) else "{}"
    code.add(f"ShapeArgument shape = {shape};")
    return accesses


def _nest_call(code: Code, schedule: GpuNestSchedule) -> list[Access]:
    pointers = [f"(void *)tensors[{at}]" for at in range(len(schedule.accesses))]
    numbers = list(map(str, schedule.numbers)) or [""]
    pointers[-1], numbers[0] = pointers[-1] + "}", "{" + numbers[0]
    code.add_list("Kernel::Call call = {{", [*pointers, *numbers], "}};")
    shape = "{}" if schedule.fixes_shape else initialiser(schedule.shape, column=22)
    code.add(f"ShapeArgument shape = {shape};")
    return list(schedule.accesses)


def _pointers(accesses: Sequence[Access], layouts: Layouts, array: str) -> list[str]:
    origins = [origin_of(x, layouts[x.tensor].strides) for x in accesses]
    return [
        f"es_moved({array}[{at}], {origin})" if origin else f"{array}[{at}]"
        for at, origin in enumerate(origins)
    ]


def _call(
    code: Code, statement: Statement, schedule: GpuSchedule, layouts: Layouts
) -> list[Access]:
    operands = [statement.factors[0], statement.factors[-1]]
    accesses = [*operands[:: -1 if schedule.product.swapped else 1], statement.output]
    accesses += statement.extras
    most = max(layouts[access.tensor].bytes for access in statement.reads)
    code.add(f"const es_present present(tensors, {most}, state);")
    a, b, c, *extras = _pointers(accesses, layouts, "present.at")
    one = "{1, 0}" if schedule.product.sum_type.kind == "c" else "1"
    scale = one if statement.accumulates else "{}"
    members = [f"(const Kernel::TypeOfA *){a}", f"(const Kernel::TypeOfB *){b}"]
    members += [f"(Kernel::TypeOfC *){c}", "{}", scale, scale]
    extras = extras or [""]
    extras[0] = "{" + extras[0]
    extras[-1] += "}"
    code.add_list("Kernel::Call call = {", [*members, *extras, "present.absent"], "};")
    code.add("ShapeArgument shape = {};")
    return accesses


def _tensor_maps(code: Code, schedule: GpuSchedule) -> list[str]:
    for operand, layout in zip("ab", schedule.tensor_maps, strict=False):
        if layout:
            arguments = [f"call.{operand}", *map(initialiser, layout), "state"]
            code.add_list(f"TensorMap {operand}_map = encoded_map(", arguments, ");")
        else:
            code.add(f"TensorMap {operand}_map = {{}};")
    return ["&a_map", "&b_map"] if schedule.tensor_maps else []
