"""What statements cost on the CPU, in cycles summed over all threads; and who pads a window."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Fused, Sizes, Statement, Term
from einsmith.ir.layouts import Layout, byte_range
from einsmith.planning.fused_view import make_fused_view
from einsmith.planning.independence import independent_runs
from einsmith.planning.view import index_strides, make_view
from einsmith.runtime.programs.padding import pad, slab_blocks
from einsmith.runtime.programs.plans import Prepared
from einsmith.targets.cpu.choose import best_cycles
from einsmith.targets.cpu.fused.choose import fused_candidates
from einsmith.targets.cpu.geometry import Geometry, fetched_bytes
from einsmith.targets.cpu.machine import this_machine
from einsmith.targets.cpu.schedule import CpuEstimate

_CYCLES_PER_BYTE, _CYCLES_PER_ROW = 0.3, 12  # of copying into a slab
_CYCLES_PER_BYTE_ADDED_TO, _CYCLES_PER_LANE_ADDED_TO = 0.12, 2.5
_CYCLES_PER_BYTE_CLEARED = 0.1
_CYCLES_PER_FRESH_BYTE = 0.15  # for its page to be mapped and cleared
_CYCLES_PER_LAUNCH = 25_000  # on each thread
_CYCLES_PER_PIECE = 4_000  # of a joined launch

_cycles_of_view = lru_cache(512)(best_cycles)  # pieces are often alike


class Route(NamedTuple):
    cycles: float
    windowed: Statement | None  # if the window kernel is best, the statement as that takes it
    slab_launches: int = 0  # beyond the statement's own


def route(statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int) -> Route:
    others = _through_slabs(statement, sizes, layouts, threads)
    if not _has_plain_windows(statement):
        return others
    factors = tuple(replace(x, bounded=sliding_axes(x)) for x in statement.factors)
    windowed = replace(statement, terms=(Term(factors),))
    own = _cycles_of_view(make_view(windowed, sizes, layouts), this_machine(), threads)
    return Route(own, windowed) if own < others.cycles else others


def _through_slabs(
    statement: Statement, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> Route:
    if not any(factor.bounded for factor in statement.factors):
        view = make_view(statement, sizes, layouts)
        return Route(_cycles_of_view(view, this_machine(), threads), None)
    blocks = slab_blocks(statement, sizes, layouts, threads)
    inner, slabs, slab_layouts = pad(statement, sizes, layouts, blocks)
    view = make_view(inner, {**sizes, **blocks}, {**layouts, **slab_layouts})
    each = _cycles_of_view(view, this_machine(), threads)
    each += sum(_copying_cycles(x, layouts[x.tensor], slab_layouts[to]) for to, x in slabs.items())
    count = prod(ceil_div(sizes[index], block) for index, block in blocks.items())
    whole = each * prod(sizes[index] / block for index, block in blocks.items())
    return Route(whole, None, count * (1 + len(slabs)) - 1)


def has_windows(statement: Statement) -> bool:
    return any(map(sliding_axes, statement.factors))


def _has_plain_windows(statement: Statement) -> bool:
    """The window kernel copies a box, so an index of a window may move along no other axis."""
    windowed = [x for x in statement.factors if sliding_axes(x)]
    uses = [sum(len(y.terms) for y in x.subscripts) for x in windowed]
    return bool(windowed) and uses == [len(x.indices) for x in windowed]


def sliding_axes(access: Access) -> frozenset[int]:
    return access.bounded | {axis for axis, x in enumerate(access.subscripts) if len(x.terms) > 1}


def _copying_cycles(access: Access, layout: Layout, slab: Layout) -> float:
    """A row is what lies end to end in the slab too: nothing beyond the first padded axis."""
    row, shape = 1, list(map(min, layout.shape, slab.shape))
    for axis in sorted(range(len(shape)), key=lambda axis: abs(layout.strides[axis])):
        if shape[axis] > 1 and row > 1 and layout.strides[axis] != row * layout.dtype.itemsize:
            break
        row *= max(shape[axis], 1)
        if axis in access.bounded and row > 1:
            break
    copied = prod(shape) * (layout.dtype.itemsize * _CYCLES_PER_BYTE + _CYCLES_PER_ROW / row)
    return copied + slab.bytes * _CYCLES_PER_BYTE_CLEARED


def cycles_of(prepared: Prepared, threads: int, joins: bool = True) -> float:
    workload, statements, layouts, sizes = prepared
    written = {output.tensor for statement in statements for output in statement.outputs}
    fresh = written - {*workload.inputs, *workload.program.outputs}
    total = sum(layouts[name].bytes for name in fresh) * _CYCLES_PER_FRESH_BYTE
    return total + cycles_in_sequence(statements, sizes, layouts, threads, joins)


def cycles_in_sequence(
    statements: Sequence[Statement | Fused],
    sizes: Sizes,
    layouts: Mapping[str, Layout],
    threads: int,
    joins: bool,
    limit: float = inf,
) -> float:
    """Infinite as soon as they are seen to pass `limit`, for pieces of one statement."""
    works = [multiplications_in([statement], sizes) for statement in statements]
    routes: dict[int, Route] = {}
    total, left = 0.0, sum(works)
    for at in sorted(range(len(works)), key=lambda at: -works[at]):
        routes[at] = own = _alone(statements[at], sizes, layouts, threads)
        total, left = total + own.cycles, left - works[at]
        is_first = len(routes) == 1  # no piece runs at a better rate than the largest
        if total + is_first * left * own.cycles / max(1, works[at]) > limit:
            return inf
    for run in independent_runs(statements, sizes):
        pieces = sum(not routes[at].slab_launches for at in run) if joins else 0
        joined = max(0, pieces - 1)
        launches = len(run) - joined + sum(routes[at].slab_launches for at in run)
        total += joined * _CYCLES_PER_PIECE + launches * threads * _CYCLES_PER_LAUNCH
    return total


def multiplications_in(statements: Sequence[Statement | Fused], sizes: Sizes) -> int:
    terms = [term for x in statements if isinstance(x, Statement) for term in x.terms]
    return sum(prod(sizes[index] for index in term.indices) for term in terms)


def _alone(
    statement: Statement | Fused, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> Route:
    if isinstance(statement, Fused):
        view = make_fused_view(statement, sizes, layouts)
        options = fused_candidates(view, this_machine(), threads)
        return Route(options[0].estimate.cycles if options else inf, None)
    output, own = statement.output, route(statement, sizes, layouts, threads)
    more = _adding_cycles(output, sizes, layouts[output.tensor]) if statement.accumulates else 0
    accesses = (*statement.factors, output)
    level = this_machine().level_holding(sum(layouts[x.tensor].bytes for x in accesses))
    skipped = sum(_skipped_bytes(x, sizes, layouts[x.tensor]) for x in accesses)
    return own._replace(cycles=own.cycles + more + skipped / level.bytes_per_cycle)


def _adding_cycles(output: Access, sizes: Sizes, layout: Layout) -> float:
    """To read what is added to: by vectors where it has runs, and else lane by lane."""
    itemsize = run = output.dtype.itemsize
    for step, index in sorted((y, x) for x, y in index_strides(output, layout.strides).items()):
        run *= sizes[index] if step == run else 1
    has_runs = 2 * run >= this_machine().isa.vector_bytes
    each = itemsize * _CYCLES_PER_BYTE_ADDED_TO if has_runs else _CYCLES_PER_LANE_ADDED_TO
    return each * prod(sizes[index] for index in output.indices)


def _skipped_bytes(access: Access, sizes: Sizes, layout: Layout) -> float:
    """What shares its cache lines, and is fetched for nothing."""
    strides = index_strides(access, layout.strides)
    axes = [(step, sizes[index]) for index, step in strides.items()]
    used, fetched = fetched_bytes(axes, access.dtype.itemsize)
    low, high = byte_range(layout)
    return max(0, min(fetched, high - low) - used)


def least_cycles(
    statement: Statement, share: float, sizes: Sizes, layouts: Mapping[str, Layout], threads: int
) -> float:
    """For that share of its arithmetic at the core's peak, and one pass over its tensors."""
    g = Geometry(make_view(statement, sizes, layouts), this_machine())
    arithmetic = share * g.view.multiply_adds * g.parts / g.lanes / 2
    memory = sum(g.bytes) / g.first_level.bytes_per_cycle
    return CpuEstimate(arithmetic, 0, memory, 0).cycles + threads * _CYCLES_PER_LAUNCH
