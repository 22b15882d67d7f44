"""Plans an export for a GPU, and prints the launch of each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any

from einsmith.export.code import Code
from einsmith.export.driver import Body, Dialect, Driver
from einsmith.export.interface import Interface
from einsmith.ir import Access, Fused, Nest, Sizes, Statement
from einsmith.ir.layouts import Layouts
from einsmith.ir.sizes import Size, blocks_along, guided, largest
from einsmith.planning.fused_view import FusedView
from einsmith.planning.plan import Launch
from einsmith.planning.target import Policy, Traits
from einsmith.planning.view import View, origin_of
from einsmith.targets.gpu.choose import rank
from einsmith.targets.gpu.fused.choose import GpuFusedCandidate, fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.late_extents import is_late, stand_in
from einsmith.targets.gpu.nest.schedule import GpuNestSchedule
from einsmith.targets.gpu.schedule import Fields, GpuCandidate, GpuSchedule, Pruned
from einsmith.targets.gpu.target import GpuTarget, span_in_array
from einsmith.targets.initialisers import INDENT, initialiser


def gpu_driver(interface: Interface, policy: Policy) -> Driver:
    assert interface.device
    target = (_AnyExtentsTarget if interface.is_dynamic else GpuTarget)(interface.device, policy)
    body = partial(_body, policy.fixes_shape)
    return Driver(interface, target, policy, Dialect("einsmith::step{}::launch({{", body))


class _AnyExtents(GpuFusedSchedule):
    """Its counts are expressions in the extents of a call, and its offsets take 64 bits."""

    def __init__(self, chosen: GpuFusedCandidate) -> None:
        super().__init__(chosen)
        self.blocks = self._tiles_along(range(len(self.bits)))
        self.k_splits, self.is_wide = self._tiles_along(sorted(self.view.reduced)), True

    def _tiles_along(self, indices: Sequence[int]) -> int:
        blocks = [1 << self.bits[at] for at in indices]
        return blocks_along([self.view.extents[at] for at in indices], blocks)


@dataclass(frozen=True)
class _AnyExtentsTarget(GpuTarget):
    is_typical: bool = False

    @cached_property
    def traits(self) -> Traits:
        return super().traits._replace(has_fixed_sizes=False)

    @property
    def for_typical_sizes(self) -> GpuTarget:
        return replace(self, is_typical=True)

    def schedule(
        self, statement: Statement, view: View, layouts: Layouts, may_split: bool
    ) -> GpuSchedule:
        return self.rank(statement, view, layouts, may_split, inf)[0][0].schedule()

    def kernel_cycles(self, statement: Statement | Fused, sizes: Sizes, layouts: Layouts) -> float:
        return super().kernel_cycles(*guided((statement, dict(sizes), dict(layouts))))

    def cycles_below(
        self, ceiling: float, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> float:
        return super().cycles_below(ceiling, *guided((statement, dict(sizes), dict(layouts))))

    def rank(
        self,
        statement: Statement,
        view: View,
        layouts: Layouts,
        may_split: bool,
        ceiling: float | None = None,
    ) -> tuple[list[GpuCandidate], list[Pruned]]:
        product = self._product(statement, layouts, view)
        if is_late(product):
            a, b = (span_in_array(statement.factors[at], layouts) for at in (0, -1))
            product = replace(product, arrays=(b, a) if product.swapped else (a, b))
            product = stand_in(product, self.is_typical)
        return rank(product, self.device, may_split, shares_kernels=False, ceiling=ceiling)

    def fuse(self, statement: Fused, view: FusedView) -> GpuFusedSchedule:
        return _AnyExtents(fused_candidates(view, self.device)[0])


def _body(fixes_shape: bool, step: Launch, layouts: Layouts) -> Body:
    code, schedule = Code(), step.schedule
    code.add("if (state->is_measuring || state->error) return;")
    parameters = ["&call", "&shape"]
    if isinstance(step.statement, Fused):
        accesses = _fused_call(code, step, layouts)
    elif not step.statement.terms:
        accesses = _nest_call(code, schedule)
    else:
        accesses = _call(code, step.statement, schedule, layouts)
        _shape(code, {} if fixes_shape else schedule.shape)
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
    for _, product, _, first in () if isinstance(step.statement, Nest) else schedule.terms:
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
    most = largest([layouts[access.tensor].bytes for access in statement.reads])
    code.add_wrapped(f"const es_present present(tensors, {most}, state);")
    a, b, c, *extras = _pointers(accesses, layouts, "present.at")
    one = "{1, 0}" if schedule.product.sum_type.kind == "c" else "1"
    scale = one if statement.accumulates else "{}"
    members = [f"(const Kernel::TypeOfA *){a}", f"(const Kernel::TypeOfB *){b}"]
    members += [f"(Kernel::TypeOfC *){c}", "{}", scale, scale]
    extras = extras or [""]
    extras[0] = "{" + extras[0]
    extras[-1] += "}"
    code.add_list("Kernel::Call call = {", [*members, *extras, "present.absent"], "};")
    return accesses


def _shape(code: Code, shape: Fields) -> None:
    def spelled(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"value"}:
            return f"es_divisor<Kernel>({value['value']})"
        if isinstance(value, dict):
            return {name: spelled(member) for name, member in value.items()}
        if isinstance(value, list):
            return list(map(spelled, value))
        return f"Index({value})" if isinstance(value, Size) else value

    if "Index(" in (text := initialiser(spelled(shape), column=22)):
        code.add("using Index = Kernel::Index;")
    for line in f"ShapeArgument shape = {text};".replace(f"\n{INDENT}", "\n").split("\n"):
        code.add_wrapped(line)


def _tensor_maps(code: Code, schedule: GpuSchedule) -> list[str]:
    for operand, layout in zip("ab", schedule.tensor_maps, strict=False):
        if layout:
            lists = [
                [f"cuuint64_t({x})" if isinstance(x, Size) else x for x in y] for y in layout[1:]
            ]
            arguments = [f"call.{operand}", layout.element, *map(initialiser, lists), "state"]
            code.add_list(f"TensorMap {operand}_map = encoded_map(", arguments, ");")
        else:
            code.add(f"TensorMap {operand}_map = {{}};")
    return ["&a_map", "&b_map"] if schedule.tensor_maps else []
