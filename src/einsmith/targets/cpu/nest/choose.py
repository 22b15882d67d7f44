"""Lists the ways to run a nest, and estimates them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import inf, prod

from einsmith.integers import ceil_div
from einsmith.ir import Access, Affine, Nest, Sizes, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.layouts import Layout, Layouts
from einsmith.ir.sizes import Size
from einsmith.planning.rewriting import Indices, map_accesses, substituted, tightened
from einsmith.targets.cpu.machine import Machine
from einsmith.targets.cpu.nest.merging import with_merged_indices
from einsmith.targets.cpu.nest.products import are_products, blocked_products
from einsmith.targets.cpu.nest.registers import Pack, StageChoice, best_registers
from einsmith.targets.cpu.nest.schedule import NestSchedule
from einsmith.targets.cpu.nest.stages import MOST_VALUES, Stage, stages_of
from einsmith.targets.cpu.nest.tiles import NestTiling, whole_access, with_blocks, with_dimension
from einsmith.targets.cpu.nest.traffic import memory_cycles
from einsmith.targets.cpu.nest.values import Load, Value, Values, Write
from einsmith.targets.cpu.schedule import make_estimate
from einsmith.targets.cpu.source import can_read
from einsmith.targets.cpu.tasks import threads_for

_MOST_OWN_BYTES = 12 << 20
_SHARED_REPEATS = 8  # Unrolling so many values of an index lets them share what they all need.
_LONGEST_CYCLES = 3e8  # More work is cut up even for one thread, as Ctrl-C is heard between tiles.
_TASKS_PER_THREAD = 16
_MOST_PARTS_BYTES = 64 << 10  # Where the parts take more, each thread has only one.


def nest_candidates(
    nest: Nest, sizes: Sizes, layouts: Layouts, machine: Machine, threads: int
) -> list[NestSchedule]:
    """Returns the schedules, the best first. There are none if no nest can run the statements."""
    accesses = [x for y in nest.statements for x in (*y.reads, y.output)]
    indices = [x for y in accesses for x in y.indices]
    indices += [x for y in nest.statements for x in y.reduced]
    own_sizes = tuple((x, sizes[x]) for x in dict.fromkeys(indices))
    own_layouts = {x.tensor: layouts[x.tensor] for x in accesses if x.tensor not in nest.local}
    for output in (x.output for x in nest.statements if x.output.tensor in nest.local):
        shape = tuple(sizes[index] for index in output.indices)
        own_layouts[output.tensor] = Layout.contiguous(shape, output.dtype)
    sum_types = {summed_in(x.output.dtype) for x in nest.statements}
    is_empty = 0 in dict(own_sizes).values() or any(0 in x.shape for x in own_layouts.values())
    is_readable = all(can_read(x.dtype) for x in accesses)
    if is_empty or not is_readable or len(sum_types) > 1 or sum_types.pop().kind not in "fc":
        return []
    return _candidates(nest, own_sizes, tuple(own_layouts.items()), machine, threads)


@lru_cache(256)
def _candidates(
    nest: Nest,
    sizes: tuple[tuple[str, int], ...],
    layouts: tuple[tuple[str, Layout], ...],
    machine: Machine,
    threads: int,
) -> list[NestSchedule]:
    chooser = _Chooser(nest, Indices(sizes), dict(layouts), machine, threads)
    found = [*chooser.schedules(1), *chooser.schedules(_SHARED_REPEATS)]
    is_light = not any(stage.reductions for x in found for stage in x.tiling.stages)
    if is_light or min(x.tiling.own_bytes for x in found) > machine.l2_bytes // 2:
        found += chooser.schedules(inf)
    found = list(filter(_has_few_parts, found))
    if blocked := list(chooser.product_schedules()):
        factor, vectors = machine.costs.nest.unblocked_factor, set(map(_vector_of, blocked))
        found = [
            replace(x, cycles=x.cycles * factor) if _vector_of(x) in vectors else x for x in found
        ]
        found += blocked
    return sorted(found, key=lambda x: x.cycles)


def _vector_of(schedule: NestSchedule) -> str | None:
    return next((x.vector for x in schedule.tiling.stages if x.reductions), None)


def _has_few_parts(schedule: NestSchedule) -> bool:
    """Joining the parts must be less work than the nest itself."""
    tiling = schedule.tiling
    elements = sum(prod(map(int, tiling.layouts[name].shape)) for name in schedule.in_parts)
    points = max(prod(int(tiling.sizes[x]) for x in stage.indices) for stage in tiling.stages)
    return 2 * schedule.tasks * elements <= points


class _Chooser:
    def __init__(
        self, nest: Nest, sizes: Indices, layouts: dict[str, Layout], machine: Machine, threads: int
    ) -> None:
        self._given, self._sizes, self._layouts = nest, sizes, layouts
        self._machine, self._threads = machine, threads
        self._sum_type = summed_in(nest.outputs[0].dtype)
        self._lanes = machine.isa.vector_bytes // self._sum_type.itemsize
        statements = list(map(self._simplified, nest.statements))
        merged = with_merged_indices(statements, sizes, layouts, self._lanes)
        self._nest, self._values = replace(nest, results=merged), Values(sizes, layouts)
        self._tried: list[list[Stage]] = []
        self._has_products = are_products(merged, sizes) and not nest.local

    def _simplified(self, statement: Statement) -> Statement:
        """Drops the indices that have one value, and the bounds that are never met."""
        statement = substituted(statement, {x: Affine() for x, n in self._sizes.items() if n == 1})

        def inside(access: Access) -> Access:
            shape = self._layouts[access.tensor].shape
            numbers = [
                *shape,
                *(x.offset for x in access.subscripts),
                *map(self._sizes.get, access.indices),
            ]
            is_late = any(isinstance(x, Size) for x in numbers) or access.lookups
            return access if is_late else tightened(access, shape, self._sizes)

        return map_accesses(statement, inside)

    def schedules(self, most_repeats: float) -> Iterator[NestSchedule]:
        stages = stages_of(self._nest, self._values, most_repeats)
        if not stages or stages in self._tried or sum(len(x.values) for x in stages) > MOST_VALUES:
            return
        self._tried.append(stages)
        whole = NestTiling(tuple(stages), self._sizes, self._layouts, self._nest.local, self._lanes)
        indices = sorted(stages[-1].indices, key=lambda x: -whole.spacing.get(x, 0))
        tilings = [_along(whole, indices, False)]
        cycles = self._rough_cycles(whole)
        threads = threads_for(self._machine.costs, cycles, self._threads)
        pieces = max(threads, int(cycles / _LONGEST_CYCLES))
        points = prod(int(x.extent) for x in tilings[0].dimensions)
        if points < _TASKS_PER_THREAD * self._lanes * pieces or not tilings[0].dimensions:
            tilings += [x for x in [_along(whole, indices, True)] if x.in_parts]
        if (
            self._threads == pieces == 1
            and sum(map(self._touched_bytes, whole.arrays)) <= self._machine.l2_bytes // 2
        ):
            yield self._scheduled(whole, None)  # A tile of a loop may need no tiles of its own.
        for tiling in tilings:
            for across in (None, *range(len(tiling.dimensions))):
                is_long = across is None or tiling.dimensions[across].extent >= self._lanes
                if is_long and (across is None or len(stages) > 1 or across == 0):
                    blocked = with_blocks(_across(tiling, across), self._machine, pieces, across)
                    if blocked.own_bytes <= _MOST_OWN_BYTES:
                        yield self._scheduled(*_without_uncut(whole, blocked, across))

    def product_schedules(self) -> Iterator[NestSchedule]:
        """One product that stays in L2 has no use for blocks."""
        statements, machine = self._nest.statements, self._machine
        size = sum(map(self._touched_bytes, self._layouts)) if self._has_products else 0
        if not size or (size <= machine.l2_bytes // 2 and len(statements) == 1):
            return
        points = sum(prod(self._sizes[x] for x in y.terms[0].indices) for y in statements)
        threads = threads_for(machine.costs, points / self._lanes, self._threads)
        for tiling in blocked_products(statements, self._values, machine, self._lanes, threads):
            if tiling.own_bytes <= _MOST_OWN_BYTES:
                choices = [best_registers(tiling, x, machine, None, set()) for x in tiling.stages]
                stages = tuple(x.stage for x in choices)
                yield self._estimated(replace(tiling, stages=stages), choices)

    def _rough_cycles(self, tiling: NestTiling) -> float:
        points = (
            prod(int(self._sizes[x]) for x in y.indices) for z in tiling.stages for y in z.values
        )
        return sum(points) / self._lanes

    def _scheduled(self, tiling: NestTiling, across: int | None) -> NestSchedule:
        writes = [x.access.tensor for stage in tiling.stages for x in stage.writes]
        reads = {x.access.tensor for stage in tiling.stages for x in stage.loads}
        packable = reads - set(writes)
        if {x.dtype for x in self._nest.outputs} == {self._sum_type}:
            packable |= {x for x in writes if writes.count(x) == 1} - reads - tiling.in_parts
        choices = [self._registers(tiling, x, across, packable) for x in tiling.stages]
        if any(x.packs for x in choices):
            unpacked = replace(tiling, stages=tuple(x.stage for x in choices))
            tiling = self._packed(tiling, choices) or unpacked
            choices = [
                best_registers(tiling, x, self._machine, x.vector, set()) for x in tiling.stages
            ]
        return self._estimated(replace(tiling, stages=tuple(x.stage for x in choices)), choices)

    def _registers(
        self, tiling: NestTiling, stage: Stage, across: int | None, packable: set[str]
    ) -> StageChoice:
        vector = next((x for x, y in stage.shares.items() if y.dimension == across), None)
        return best_registers(tiling, stage, self._machine, vector, packable)

    def _packed(self, tiling: NestTiling, choices: list[StageChoice]) -> NestTiling | None:
        """Gives each copy a stage of its own: before its first reader, or after its writer."""
        values, stages, copies = self._values, list[Stage](), dict[Pack, str]()
        layouts = dict(tiling.layouts)
        for _, stage, packs in choices:
            new, afterwards = dict[Value, Value](), list[Stage]()
            for tensor, axis in sorted(packs):
                is_written = any(x.access.tensor == tensor for x in stage.writes)
                if (tensor, axis) not in copies:
                    shape, _, dtype = layouts[tensor]
                    name = copies[tensor, axis] = f"{tensor}'packed{axis or ''}"
                    layouts[name] = layouts[tensor].dense_like(shape, self._sum_type)
                    whole = whole_access(tensor, shape, dtype, self._sizes)
                    whole = next(
                        (x.access for x in stage.writes if x.access.tensor == tensor), whole
                    )
                    copy = replace(whole, tensor=name, dtype=self._sum_type)
                    source, target = (copy, whole) if is_written else (whole, copy)
                    write = values.one(Write((values.one(Load((), source)),), target))
                    own = Stage((write,), whole.indices, vector=whole.indices[axis])
                    (afterwards if is_written else stages).append(own)
                for move in (x for x in stage.moves if x.access.tensor == tensor):
                    if (stage.vector, 1) in move.access.subscripts[axis].terms:
                        moved = replace(
                            move.access, tensor=copies[tensor, axis], dtype=self._sum_type
                        )
                        new[move] = replace(move, access=moved)
            stages.append(Stage(values.replaced(stage.roots, new), stage.kept, vector=stage.vector))
            stages += afterwards
        innermost = tiling.innermost + tuple((name, axis) for (_, axis), name in copies.items())
        names = frozenset(copies.values())
        whole_tiling = NestTiling(
            tuple(stages), self._sizes, layouts, names.union(tiling.local), self._lanes
        )
        whole_tiling = replace(whole_tiling, innermost=innermost, packed=names)
        packed = _along(whole_tiling, [x.name for x in tiling.dimensions], bool(tiling.in_parts))
        if len(packed.dimensions) != len(tiling.dimensions):
            return None
        packed = replace(packed, dimensions=tiling.dimensions)
        return packed if packed.own_bytes <= _MOST_OWN_BYTES else None

    def _touched_bytes(self, tensor: str) -> int:
        """In a loop over tiles, a nest touches only a part of a large tensor."""
        accesses = {x for y in self._nest.statements for x in (*y.reads, y.output)}
        points = (
            prod(int(self._sizes[y]) for y in x.indices) for x in accesses if x.tensor == tensor
        )
        layout = self._layouts[tensor]
        return min(int(layout.bytes), sum(points) * layout.dtype.itemsize)

    def _estimated(self, tiling: NestTiling, choices: list[StageChoice]) -> NestSchedule:
        machine, costs = self._machine, self._machine.costs
        work = needed = once = 0.0
        for cycles, stage, _ in choices:
            share = prod(tiling.length(stage, x) / int(self._sizes[x]) for x in stage.shares)
            needed += cycles / share
            last = max([-1, *(x.dimension for x in stage.shares.values())])
            blocks = [int(x.extent) / x.block for x in tiling.dimensions[: last + 1]]
            work += (cycles + costs.nest.stage_cycles) * prod(blocks) if blocks else 0
            once += 0 if blocks else cycles
        is_whole = not tiling.dimensions
        written = {x.tensor for x in self._nest.outputs}
        sizes = {
            name: self._touched_bytes(name) for name, x in tiling.arrays.items() if not x.is_own
        }
        traffic = sum(
            n * (costs.memory.write_factor if x in written else 1) for x, n in sizes.items()
        )
        memory = traffic / machine.level_holding(sum(sizes.values())).bytes_per_cycle
        waiting, footprint = 0.0, sum(sizes.values())
        if self._has_products and footprint > machine.l2_bytes:
            # Nothing prefetches for a nest, so short runs and further passes hardly overlap.
            passes = sum(memory_cycles(tiling, x, machine, footprint) for x in tiling.stages)
            waiting = max(0, passes - memory) + costs.nest.unfetched_share * min(memory, work)
        elif tiling.own_bytes > machine.l1_bytes:
            level = machine.level_holding(int(tiling.own_bytes))
            waiting = int(tiling.own_bytes) * tiling.tiles / level.bytes_per_cycle
            memory += waiting
        estimate = make_estimate(costs, work + once * is_whole, waiting, memory, traffic)
        threads = min(threads_for(costs, estimate.cycles, self._threads), tiling.tiles)
        tasks = min(tiling.tiles, threads * _TASKS_PER_THREAD if threads > 1 else 1)
        part_bytes = sum(int(self._layouts[x].bytes) for x in tiling.in_parts)
        tasks = tasks if tasks * part_bytes <= _MOST_PARTS_BYTES else threads
        busiest = ceil_div(tiling.tiles, threads) / tiling.tiles
        cycles = estimate.cycles * busiest + once * (not is_whole)
        if part_bytes:
            cycles += costs.threads.split_k_cycles
            cycles += tasks * part_bytes * costs.threads.split_k_byte_cycles / threads
        ideal = make_estimate(costs, needed, 0, memory).cycles
        wasted = cycles * threads_for(costs, ideal, self._threads) - ideal
        labels = self._values.labels
        return NestSchedule(
            self._given, tiling, labels, machine, threads, tasks, estimate, cycles, wasted
        )


def _along(tiling: NestTiling, indices: list[str], may_use_parts: bool) -> NestTiling:
    """Adds a dimension for each of the indices that allows it."""
    for index in indices:
        tiling = with_dimension(tiling, index, may_use_parts) or tiling
    return tiling


def _without_uncut(
    whole: NestTiling, tiling: NestTiling, across: int | None
) -> tuple[NestTiling, int | None]:
    """Drops the dimensions that one tile covers, and returns the new number of `across`."""
    cut = [x for at, x in enumerate(tiling.dimensions) if x.block != x.extent or at == across]
    fewer = _along(whole, [x.name for x in cut], bool(tiling.in_parts))
    fewer = replace(fewer, dimensions=tuple(cut), innermost=tiling.innermost)
    return fewer, None if across is None else cut.index(tiling.dimensions[across])


def _across(tiling: NestTiling, dimension: int | None) -> NestTiling:
    """Makes a dimension the innermost of the threads' own tensors, so that vectors lie along it."""
    innermost = [
        (write.access.tensor, axis)
        for stage in tiling.stages
        for write in stage.writes
        for axis, x in enumerate(write.access.subscripts)
        if x.index in stage.shares and stage.shares[x.index].dimension == dimension
    ]
    return replace(tiling, innermost=tuple(innermost))
