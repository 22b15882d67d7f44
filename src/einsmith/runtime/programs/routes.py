"""The CPU's choices above single kernels: how a scatter is lowered, and who pads a window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Fused, Sizes, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.planning.fused_view import make_fused_view
from einsmith.planning.view import index_strides, make_view
from einsmith.runtime.layout import Layout
from einsmith.runtime.programs.padding import pad, slab_blocks
from einsmith.runtime.programs.plans import Prepared, prepare
from einsmith.targets.cpu import fused
from einsmith.targets.cpu.choose import best_cycles
from einsmith.targets.cpu.machine import L3, LINE_BYTES, this_machine

_CYCLES_PER_BYTE, _CYCLES_PER_ROW = 0.3, 12  # of copying into a slab
_CYCLES_PER_BYTE_ADDED_TO = 0.1
_CYCLES_PER_FRESH_BYTE = 0.15  # for its page to be mapped and cleared
_CYCLES_PER_LAUNCH = 25_000
_WASTE_WORTH_AVOIDING = 1.12
_MOST_PASSES = 64


def route(
    statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> tuple[float, Statement | None]:
    """Its cycles; and if the window kernel is best, the statement as that takes it."""

    def priced(bounds: Callable[[Access], frozenset[int]]) -> tuple[float, Statement]:
        factors = tuple(replace(x, bounded=bounds(x)) for x in statement.factors)
        changed = replace(statement, terms=(Term(factors),))
        return best_cycles(make_view(changed, sizes, layouts), this_machine(), threads), changed

    others, _ = priced(lambda access: frozenset())
    others += sum(_copying_cycles(x, layouts[x.tensor]) for x in statement.factors if x.bounded)
    own, windowed = priced(_sliding) if _has_plain_windows(statement) else (inf, statement)
    return (own, windowed) if own < others else (others, None)


def has_windows(statement: Statement) -> bool:
    return any(map(_sliding, statement.factors))


def _has_plain_windows(statement: Statement) -> bool:
    """The window kernel copies a box, so an index of a window may move along no other axis."""
    windowed = [x for x in statement.factors if _sliding(x)]
    uses = [sum(len(y.terms) for y in x.subscripts) for x in windowed]
    return bool(windowed) and uses == [len(x.indices) for x in windowed]


def _sliding(access: Access) -> frozenset[int]:
    return access.bounded | {axis for axis, x in enumerate(access.subscripts) if len(x.terms) > 1}


def _copying_cycles(access: Access, layout: Layout) -> float:
    """A row is what lies end to end in the slab too: nothing beyond the first padded axis."""
    row = 1
    for axis in sorted(range(len(layout.shape)), key=lambda axis: abs(layout.strides[axis])):
        if (
            layout.shape[axis] > 1
            and row > 1
            and layout.strides[axis] != row * layout.dtype.itemsize
        ):
            break
        row *= max(layout.shape[axis], 1)
        if axis in access.bounded and row > 1:
            break
    return layout.bytes * _CYCLES_PER_BYTE + prod(layout.shape) / row * _CYCLES_PER_ROW


def cycles_of(prepared: Prepared, threads: int) -> float:
    workload, statements, layouts, sizes = prepared
    written = {output.tensor for statement in statements for output in statement.outputs}
    fresh = written - {*workload.inputs, *workload.program.outputs}
    total = sum(layouts[name].bytes for name in fresh) * _CYCLES_PER_FRESH_BYTE
    for statement in statements:
        total += threads * _CYCLES_PER_LAUNCH
        if isinstance(statement, Fused):
            view = make_fused_view(statement, sizes, layouts)
            options = fused.candidates(view, this_machine(), threads)
            total += options[0].estimate.cycles if options else inf
            continue
        output = statement.output
        added_to = statement.accumulates * prod(sizes[index] for index in output.indices)
        skipped = sum(_skipped_bytes(factor, sizes, layouts) for factor in statement.factors)
        total += route(statement, sizes, layouts, threads)[0] + skipped / L3.bytes_per_cycle
        total += added_to * output.dtype.itemsize * _CYCLES_PER_BYTE_ADDED_TO
    return total


def _skipped_bytes(access: Access, sizes: Sizes, layouts: Mapping[str, Layout]) -> int:
    """What shares its cache lines, and is fetched for nothing."""
    strides = index_strides(access, layouts[access.tensor].strides)
    gap = min([LINE_BYTES, *(abs(step) for step in strides.values() if step)])
    elements = min(prod(sizes[index] for index in strides), prod(layouts[access.tensor].shape))
    return elements * max(0, gap - access.dtype.itemsize)


def prepare_for_cpu(workload: Workload, given: Mapping[str, Layout], threads: int) -> Prepared:
    """Gathers multiply the zeros around a small image, which one pass for each tap does not."""
    cost = partial(cycles_of, threads=threads)
    prepared = prepare(workload, given, cost)
    scatters = [x for x in workload.program.statements if x.terms and _sliding(x.output)]
    passes = sum(
        prod(min(workload.sizes[i] for i, _ in y.terms) for y in x.output.subscripts if y.terms[1:])
        for x in scatters
    )
    is_rounded = any(summed_in(x.output.dtype) != x.output.dtype for x in scatters)
    if not scatters or is_rounded or passes > _MOST_PASSES:
        return prepared
    if any(y.terms[2:] for x in scatters for y in x.output.subscripts):
        return prepared
    needed = _work(workload.program.statements, workload.sizes)
    if _work(prepared.statements, prepared.sizes) < needed * _WASTE_WORTH_AVOIDING:
        return prepared
    return min(prepared, prepare(workload, given, cost, unrolls_scatters=True), key=cost)


def _work(statements: Sequence[Statement | Fused], sizes: Sizes) -> int:
    terms = [term for x in statements if isinstance(x, Statement) for term in x.terms]
    return sum(prod(sizes[index] for index in term.indices) for term in terms)


def as_launched(prepared: Prepared, threads: int) -> Prepared:
    """For an explanation. A statement that goes through slabs is shown on its first."""
    statements: list[Statement | Fused] = []
    layouts, sizes = dict(prepared.layouts), prepared.sizes
    for statement in prepared.statements:
        if isinstance(statement, Statement) and has_windows(statement):
            if windowed := route(statement, sizes, layouts, threads)[1]:
                statement = windowed
            elif any(factor.bounded for factor in statement.factors):
                blocks = slab_blocks(statement, sizes, layouts, threads)
                statement, _, slab_layouts = pad(statement, sizes, layouts, blocks)
                layouts |= slab_layouts
        statements.append(statement)
    return Prepared(prepared.workload, statements, layouts, sizes)
