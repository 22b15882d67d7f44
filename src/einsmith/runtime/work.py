"""What a call does, as a profile lists it, and how much arithmetic and memory that takes."""

from collections.abc import Collection, Iterable
from math import prod
from typing import NamedTuple

from einsmith.frontends.workload import Caption
from einsmith.ir import Fused, Nest, Sizes, Statement
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Layout, Shape, byte_range
from einsmith.planning.absence import Absence
from einsmith.planning.pad_view import is_clearing
from einsmith.planning.plan import Launch, Library, Plan, in_order, steps_in


class Place(NamedTuple):
    """Where a call runs: on so many of the CPU's threads, or on a GPU."""

    threads: int = 0
    gpu: int | None = None
    allows_tf32: bool = False

    @property
    def name(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


class Work(NamedTuple):
    """Calls whose work is equal are alike."""

    text: str
    sizes: tuple[tuple[str, int], ...]
    shapes: tuple[Shape | None, ...]  # An input that is left out has None.
    dtype: DType
    route: str
    place: Place
    flops: int
    bytes: int  # One pass over the operands and results moves this many.


def flops_of(multiplications: int, dtype: DType, has_two_factors: bool = True) -> int:
    is_complex = dtype.kind == "c"
    return multiplications * ((8 if is_complex else 2) if has_two_factors else 1 + is_complex)


def _flops_in(
    statement: Statement | Fused, absent: Collection[str], sizes: Sizes, dtype: DType
) -> int:
    sums = statement.sums if isinstance(statement, Fused) else [statement]
    sums = statement.statements if isinstance(statement, Nest) else sums
    return sum(
        flops_of(prod(sizes[index] for index in term.indices), dtype, len(term.factors) > 1)
        * max(1, len(term.factors) - 1)
        for each in sums
        for term in each.terms
        if not is_clearing(each) and not any(x.tensor in absent for x in term.factors)
    )


def bytes_in(layouts: Iterable[Layout]) -> int:
    """A broadcast array has less memory than elements."""
    spans = ((layout.bytes, *byte_range(layout)) for layout in layouts if layout.bytes)
    return sum(min(size, end - start) for size, start, end in spans)


def work_of(plan: Plan, place: Place) -> Work:
    workload, layouts = plan.workload, plan.layouts
    shapes = tuple(None if name in plan.absent else layouts[name].shape for name in workload.inputs)
    caption = workload.caption or Caption(workload.text.strip(), ())
    return Work(
        caption.text,
        caption.sizes or tuple(sorted(workload.sizes.items())),
        caption.shapes or shapes,
        layouts[workload.program.outputs[0]].dtype,
        plan.route,
        place,
        useful_flops(plan),
        bytes_in(layouts[name] for name in plan.arguments),
    )


def useful_flops(plan: Plan) -> int:
    """Counts the operations as written or as planned, whichever are fewer.

    As written, a product of three has too many. As planned, a scatter multiplies padding.
    """
    workload = plan.workload
    dtype = plan.layouts[workload.program.outputs[0]].dtype
    written = in_order(Launch(statement, None) for statement in workload.program.statements)
    absence = Absence(written, workload)
    holding, as_written, as_planned = absence.holding(plan.absent), 0, 0
    for step, _ in steps_in(written):
        absent = {name for name, number in absence.reads[step].items() if number in holding}
        as_written += _flops_in(step.statement, absent, workload.sizes, dtype)
    for step, repeats in steps_in(plan.root):
        if isinstance(step, Library):
            as_planned += repeats * _flops_in(step.statement, (), plan.sizes, dtype)
        elif not step.adds_parts and step.route != "pad":
            flops = repeats * _flops_in(step.statement, step.absent, plan.sizes, dtype)
            as_planned += flops // 2 if step.route == "symmetric" else flops
    return min(as_written, as_planned)
