"""The CPU's choices above single kernels: how a scatter is lowered, and how a window is padded."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from operator import itemgetter

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Constant, Fused, Statement, Term
from einsmith.ir.dtypes import name_of, summed_in
from einsmith.ir.layouts import Layout
from einsmith.ir.statements import TOTAL
from einsmith.planning.absence import ZERO
from einsmith.planning.lowering import Scatters
from einsmith.runtime.programs.forms import WORTH_CHANGING, in_best_forms
from einsmith.runtime.programs.margins import padded_once
from einsmith.runtime.programs.padding import pad, slab_blocks
from einsmith.runtime.programs.plans import Prepared, prepare
from einsmith.runtime.programs.prices import (
    cycles_of,
    has_windows,
    multiplications_in,
    route,
    sliding_axes,
)

_WASTE_WORTH_AVOIDING = 1.12
_MOST_PASSES = 64


def prepare_for_cpu(
    workload: Workload, given: Mapping[str, Layout], threads: int, joins: bool = True
) -> Prepared:
    """Without `joins` it is for an export, which launches each piece apart and has no `ZERO`."""
    cost = partial(cycles_of, threads=threads, joins=joins)
    finished = _copying_zeros if joins else lambda prepared: prepared
    gathering = prepare(workload, given, cost)
    formed = in_best_forms(gathering, threads, joins)
    options = [finished(formed)]
    if joins:
        forms = [formed] if formed.statements == gathering.statements else [formed, gathering]
        options += [finished(y) for x in forms if (y := padded_once(x, threads))]
    may_unroll = _may_unroll(workload, gathering)
    if len(options) == 1 and not may_unroll:
        return options[0]
    cycles, best = min(((cost(x), x) for x in options), key=itemgetter(0))
    if not may_unroll:
        return best
    unrolled = finished(prepare(workload, given, cost, Scatters.UNROLLED))
    return unrolled if cost(unrolled) < WORTH_CHANGING * cycles else best


def _copying_zeros(prepared: Prepared) -> Prepared:
    """A statement that clears its output copies `ZERO` there, and so need not read the output."""
    statements, layouts = list(prepared.statements), dict(prepared.layouts)
    for at, statement in enumerate(statements):
        if isinstance(statement, Statement) and statement.epilogue == Constant(0):
            zero = Access(f"{ZERO}{name_of(statement.output.dtype)}", (), statement.output.dtype)
            layouts[zero.tensor] = Layout.contiguous((), zero.dtype)
            statements[at] = replace(statement, terms=(Term((zero,)),), epilogue=TOTAL)
    return prepared._replace(statements=statements, layouts=layouts)


def _may_unroll(workload: Workload, gathering: Prepared) -> bool:
    """Gathers multiply the zeros around a small image, which one pass for each tap does not."""
    scatters = [x for x in workload.program.statements if x.terms and sliding_axes(x.output)]
    passes = sum(
        prod(min(workload.sizes[i] for i, _ in y.terms) for y in x.output.subscripts if y.terms[1:])
        for x in scatters
    )
    is_rounded = any(summed_in(x.output.dtype) != x.output.dtype for x in scatters)
    if not scatters or is_rounded or passes > _MOST_PASSES:
        return False
    if any(y.terms[2:] for x in scatters for y in x.output.subscripts):
        return False
    needed = multiplications_in(workload.program.statements, workload.sizes)
    return (
        multiplications_in(gathering.statements, gathering.sizes) >= needed * _WASTE_WORTH_AVOIDING
    )


def as_launched(prepared: Prepared, threads: int) -> Prepared:
    """For an explanation. A statement that goes through slabs is shown on its first."""
    statements: list[Statement | Fused] = []
    layouts, sizes = dict(prepared.layouts), prepared.sizes
    for statement in prepared.statements:
        if isinstance(statement, Statement) and has_windows(statement):
            if windowed := route(statement, sizes, layouts, threads).windowed:
                statement = windowed
            elif any(factor.bounded for factor in statement.factors):
                blocks = slab_blocks(statement, sizes, layouts, threads)
                statement, _, slab_layouts = pad(statement, sizes, layouts, blocks)
                layouts |= slab_layouts
        statements.append(statement)
    return Prepared(prepared.workload, statements, layouts, sizes)
