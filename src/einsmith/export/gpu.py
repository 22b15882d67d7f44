"""Plans an export for a GPU, and prints the launch of each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from einsmith.export.code import Code
from einsmith.export.driver import Driver
from einsmith.export.interface import Interface
from einsmith.export.steps import Body, Layouts
from einsmith.ir import Access, Affine, Fused, Sizes, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.sizes import Size, blocks_along, guided
from einsmith.planning.fused_view import MAX_RANK, FusedView, make_fused_view
from einsmith.planning.rewriting import with_total
from einsmith.planning.view import origin_of
from einsmith.runtime.gpu.guards import with_guards_as_launches
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.plans import FusedStep, Policy, Scheduler, Step
from einsmith.runtime.programs.padding import apart
from einsmith.runtime.programs.plans import prepare
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.fused.choose import fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.schedule import GpuSchedule
from einsmith.targets.initialisers import initialiser


def gpu_driver(interface: Interface, policy: Policy) -> tuple[Driver, int]:
    """Returns the printed steps, and the largest rank of a tensor that they may pad."""
    assert interface.device
    target, is_dynamic = OnGpu(interface.device, policy), interface.is_dynamic
    prepared = prepare(
        interface.workload,
        {},
        lambda x: target.seconds(guided(x)),
        has_fixed_sizes=not is_dynamic,
    )
    prepared = with_guards_as_launches(prepared)
    driver = Driver(interface, prepared, _Gpu(target, is_dynamic))
    return driver, max(len(x.shape) for x in prepared.layouts.values())


@dataclass(frozen=True)
class _AnyExtents(GpuFusedSchedule):
    """Its counts are expressions in the extents of a call."""

    is_dynamic: bool = True

    @property
    def blocks(self) -> int:
        return self._tiles_along(range(len(self.view.extents)))

    @property
    def k_splits(self) -> int:
        return self._tiles_along(sorted(self.view.reduced))

    def _tiles_along(self, indices: Sequence[int]) -> int:
        blocks = [1 << self.candidate.bits[at] for at in indices]
        return blocks_along([self.view.extents[at] for at in indices], blocks)


class _OnAnyExtents(OnGpu):
    def fuse(self, statement: Fused, view: FusedView) -> GpuFusedSchedule:
        return _AnyExtents(fused_candidates(view, self.device)[0])


class _AllFused(Scheduler[GpuSchedule]):
    """Only the fused kernel tests every index's bound, and so takes any extents."""

    def __init__(self, layouts: Layouts, sizes: Sizes, target: OnGpu) -> None:
        super().__init__(layouts, {**sizes, "'": 1}, _OnAnyExtents(target.device, target.policy))
        self._device = target.device

    def add(self, statement: Statement | Fused, adds_parts: bool = False) -> None:
        if isinstance(statement, Fused):
            return super().add(statement)
        self._lay_out(statement.output)
        if len(statement.output.indices) > MAX_RANK:
            raise ValueError(
                f"{statement.output} has more than {MAX_RANK} indices, "
                "which a GPU's dynamic export cannot take"
            )
        summing, finishing = apart(statement, f"total'{len(self.sizes)}'{len(self.steps)}")
        by_outputs = self._fused(statement, ())
        summed = tuple(x for x in statement.terms[0].indices if x not in statement.output.indices)
        if summed and not adds_parts and len(statement.terms[0].indices) <= MAX_RANK:
            by_terms = self._fused(summing, summed)
            if self._seconds(by_terms) + 2 * LEAST_SECONDS < self._seconds(by_outputs):
                self._lay_out(summing.output)
                super().add(by_terms)
                return self.add(finishing)
        super().add(by_outputs)

    def _fused(self, statement: Statement, reduced: tuple[str, ...]) -> Fused:
        """Threads share out the `reduced` indices too, which a result with few elements needs."""
        space = (*statement.output.indices, *reduced) or ("'",)
        total = Access("total'", tuple(map(Affine.of, space)), summed_in(statement.output.dtype))
        if len(statement.factors) == 1 and set(statement.factors[0].indices) <= set(space):
            epilogue = with_total(statement.epilogue, statement.factors[0])  # It keeps -0.0.
            return Fused(
                space, (), (replace(statement, terms=(), epilogue=epilogue, reduced=reduced),)
            )
        epilogue = with_total(statement.epilogue, total)
        result = replace(statement, terms=(), epilogue=epilogue, reduced=reduced)
        return Fused(space, (Statement(total, statement.terms),), (result,))

    def _seconds(self, statement: Fused) -> float:
        view = make_fused_view(statement, self.sizes, self.layouts)
        return fused_candidates(view, self._device)[0].estimate.seconds


class _Gpu:
    call = "einsmith::step{}::launch({{"

    def __init__(self, target: OnGpu, is_dynamic: bool) -> None:
        self._target, self.is_dynamic = target, is_dynamic

    def route(
        self, statement: Statement, sizes: Sizes, layouts: Layouts
    ) -> tuple[Statement, dict[str, int] | None]:
        is_padded = self.is_dynamic and any(factor.bounded for factor in statement.factors)
        return statement, {} if is_padded else None

    def scheduler(self, layouts: Layouts, sizes: Sizes) -> Scheduler[GpuSchedule]:
        return (_AllFused if self.is_dynamic else Scheduler)(layouts, sizes, self._target)

    def body(self, step: Step[Any] | FusedStep, layouts: Layouts, adds: str) -> Body:
        code, schedule = Code(), step.schedule
        assert schedule
        code.add("if (state->is_measuring || state->error) return;")
        parameters = ["&call", "&shape"]
        if isinstance(step, FusedStep):
            accesses = self._fused_call(code, step, layouts)
        else:
            accesses = _call(code, step.statement, schedule, layouts)
            parameters += _tensor_maps(code, schedule)
        code.add_list("void *parameters[] = {", parameters, "};")
        grid = [
            schedule.family,
            schedule.blocks,
            "THREADS",
            0 if schedule.device.gfx else schedule.shared_bytes,
        ]
        code.add_list("es_launch(", [*grid, "parameters", "state"], ");")
        return Body(str(code), accesses)

    def _fused_call(self, code: Code, step: FusedStep, layouts: Layouts) -> list[Access]:
        accesses, schedule = [*step.statement.reads, *step.statement.outputs], step.schedule
        pointers = _pointers(accesses, layouts, "tensors")
        code.add_list("Call call = {{", [f"(void *){x}" for x in pointers], "}};")
        for _, product, _, first in schedule.terms:
            if late := [x.extent for x in product.depth if isinstance(x.extent, Size)]:
                empty = " || ".join(f"{extent} < 1" for extent in late)
                code.add(f"if ({empty}) call.tensors[{first}] = nullptr;")
        shape = initialiser(schedule.shape, column=22) if self.is_dynamic else "{}"
        code.add(f"ShapeArgument shape = {shape};")
        return accesses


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
    members = [
        f"(const TypeOfA *){a}",
        f"(const TypeOfB *){b}",
        f"(TypeOfC *){c}",
        "{}",
        scale,
        scale,
    ]
    extras = extras or [""]
    extras[0] = "{" + extras[0]
    extras[-1] += "}"
    code.add_list("Call call = {", [*members, *extras, "present.absent"], "};")
    code.add("ShapeArgument shape = {};")
    return accesses


def _tensor_maps(code: Code, schedule: GpuSchedule) -> list[str]:
    for operand, layout in zip("ab", schedule.tensor_maps, strict=False):
        lists = map(initialiser, layout or ())
        if layout:
            code.add_list(
                f"TensorMap {operand}_map = encoded_map(",
                [f"call.{operand}", *lists, "state"],
                ");",
            )
        else:
            code.add(f"TensorMap {operand}_map = {{}};")
    return ["&a_map", "&b_map"] if schedule.tensor_maps else []
