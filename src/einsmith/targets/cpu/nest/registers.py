"""Chooses a stage's vector index and how far to unroll each loop, by what its turns would cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import gcd, inf, prod
from typing import NamedTuple

from einsmith.integers import ceil_div
from einsmith.ir import Access, Constant
from einsmith.ir.sizes import Size
from einsmith.planning.groups import is_plain
from einsmith.planning.view import index_strides
from einsmith.targets.cpu.machine import LINE_BYTES, Machine
from einsmith.targets.cpu.nest.stages import Stage
from einsmith.targets.cpu.nest.tiles import NestTiling, transposition_of
from einsmith.targets.cpu.nest.traffic import runs_of
from einsmith.targets.cpu.nest.values import (
    Accumulation,
    Application,
    Load,
    Number,
    Path,
    Value,
    Write,
    is_product,
    needed_part,
)

_COPIES = (1, 2, 3, 4, 5, 6, 8)
_WAITED_SHARE = 0.6  # The rest of a reread from an outer cache hides behind the prefetcher.
_MOST_SHORT_POWER = 16
_EXPOSED_SHARE = 0.2  # Arithmetic and moves overlap, but this share of the lesser shows.
_SLACK = 1.3  # Running sums that only just cover the latency still stall.
_MOST_UNROLLED = 9  # An index of at most so many values may lose its loop.
_MOST_UNROLLED_TERMS = 27
# More code for a turn would slow the compiler, and crowd the instruction cache.
_MOST_CODE_CYCLES, _MOST_CODE_CYCLES_IN_ALL = 250, 500
_MOST_GATHERS = 16
_LONG_CHAIN_CYCLES = 24
_WORTH_A_COPY = 1.003  # Unrolling must repay its code.
_MOST_VECTORS_TRIED = 6
_USUAL_ROWS = 6
_WAY_BYTES = 4096  # Lines that are so far apart share a set of L1.

Copies = dict[str, int]
Pack = tuple[str, int]  # A thread copies this tensor, with that axis innermost.


class StageChoice(NamedTuple):
    cycles: float  # These are for one tile.
    stage: Stage
    packs: frozenset[Pack] = frozenset()


def best_registers(
    tiling: NestTiling, stage: Stage, machine: Machine, vector: str | None, packable: set[str]
) -> StageChoice:
    """Tries every index for the vectors, unless one is given."""
    if stage.summed:
        return _Turns(tiling, stage, stage, machine, packable).best()
    for index in [stage.vector] if stage.vector else stage.kept * stage.is_copy:
        if transposition_of(tiling, own := replace(stage, vector=index, copies={})):
            vectors = prod(
                ceil_div(tiling.length(stage, x), tiling.lanes if x == index else 1)
                for x in stage.kept
            )
            return StageChoice(vectors * _transposing_cycles(machine), own)
    spacing = tiling.spacing
    natural = sorted(stage.kept, key=lambda x: -spacing.get(x, 0))
    indices = [x for x in stage.indices if tiling.length(stage, x) > 1]
    indices.sort(key=lambda x: (tiling.length(stage, x) < tiling.lanes, spacing.get(x, inf)))
    moves = [x.access for x in stage.moves]
    adjacent = [x for x in indices if _is_adjacent(tiling, stage, moves, x)]
    if adjacent and not (stage.reductions and any(x.bounded for x in moves)):
        indices, vector = adjacent, vector if vector in adjacent else None
    best: StageChoice | None = None
    tried: list[str | None] = [vector] if vector else [*indices[:_MOST_VECTORS_TRIED]] or [None]
    for vector in tried:
        inner = sorted(natural, key=lambda x: x == vector)
        for order in dict.fromkeys([tuple(natural), tuple(inner)]):
            own = replace(stage, kept=order, vector=vector)
            turns = _Turns(tiling, own, stage, machine, packable)
            if best and turns.least_cycles() >= best.cycles:
                break
            best = min(filter(None, (best, turns.best())), key=lambda x: x.cycles)
    assert best
    return best


def _is_adjacent(tiling: NestTiling, stage: Stage, moves: list[Access], index: str) -> bool:
    """Whether whole vectors along a kept index need no lane moved by itself."""
    is_long = index in stage.kept and tiling.length(stage, index) >= 2 * tiling.lanes
    return is_long and all(step_of(tiling, x, index) in (0, x.dtype.itemsize) for x in moves)


def _transposing_cycles(machine: Machine) -> float:
    return machine.costs.load.transposed_cycles + machine.costs.nest.store_cycles


def step_of(tiling: NestTiling, access: Access, index: str | None) -> int | None:
    """Returns the bytes between the lanes of a vector, or None if they are looked up."""
    if any(index in table.indices for table in access.tables):
        return None
    return index_strides(access, tiling.arrays[access.tensor].layout.strides).get(index or "", 0)


class _Move(NamedTuple):
    """Loads or stores that run equally often."""

    path: Path
    indices: frozenset[str]
    user_indices: frozenset[str]  # They stand inside the loops of these.
    cycles: float
    far_cycles: float = 0  # They cost this much if their tensor is too large for L1.
    restart_cycles: float = 0  # Each run of them costs this much more.


class _Turns:
    """The cost of a stage's loops, for one order and one vector index."""

    def __init__(
        self, tiling: NestTiling, stage: Stage, graph: Stage, machine: Machine, packable: set[str]
    ) -> None:
        self._tiling, self._stage, self._machine = tiling, stage, machine
        self._costs, self._loads = machine.costs.nest, graph.loads
        self._units = {x: tiling.length(stage, x) for x in graph.indices}
        if stage.vector:
            self._units[stage.vector] = ceil_div(self._units[stage.vector], tiling.lanes)
        self._arithmetic: dict[tuple[Path, frozenset[str]], float] = defaultdict(float)
        self._sums: dict[Path, Counter[frozenset[str]]] = defaultdict(Counter)
        self._products: set[Path] = set()
        self._moves: Counter[_Move] = Counter()
        # For each copy that a thread could make, these are the moves without it and with it.
        self._packs: dict[Pack, tuple[list[_Move], list[_Move], float]] = {}
        seen = set()
        for value, user, inside in graph.uses:
            path = needed_part(inside, value)
            if (value, path) in seen:
                continue
            seen.add((value, path))
            if isinstance(value, Application):
                self._arithmetic[path, value.indices] += self._value_cycles(value)
            elif isinstance(value, Accumulation):
                self._add_reduction(value, path)
            elif isinstance(value, Write):
                self._add_write(value, path, packable)
            elif isinstance(value, Load) and user:
                around = user.indices.union(user.over if isinstance(user, Accumulation) else ())
                self._add_load(value.access, path, inside, around, packable)
        self._fixed = {} if stage.summed else self._unrolled_reductions(graph)
        self._chains = self._longest_chains(graph)
        computing = sum(not x.is_copy for x in tiling.stages)
        self._most_code = min(_MOST_CODE_CYCLES, _MOST_CODE_CYCLES_IN_ALL / max(1, computing))
        if not self._products and any(x.access.bounded or x.access.periodic for x in graph.loads):
            self._most_code /= 2  # The boundaries have loops of their own.

    def _longest_chains(self, graph: Stage) -> dict[Path, float]:
        """Returns the latency of the operations that wait for each other in one turn."""
        own, step = dict[Value, float](), self._machine.costs.core.latency_cycles
        for value in graph.values:
            own[value] = 0
            if isinstance(value, Application):
                cycles = max(step, step * self._value_cycles(value))
                own[value] = cycles + max(own[x] for x in value.arguments)
        chains: dict[Path, float] = defaultdict(float)
        for value, _, inside in graph.uses:
            path = needed_part(inside, value)
            chains[path] = max(chains[path], own[value])
        return chains

    def _value_cycles(self, value: Application) -> float:
        """A short power takes a few products, and perhaps a root and a division."""
        last, power = value.arguments[-1], inf
        if value.function == "**" and isinstance(last, Number):
            power = last.expression.value.real if isinstance(last.expression, Constant) else inf
        if not (abs(power) <= _MOST_SHORT_POWER and float(2 * power).is_integer()):
            return self._operation_cycles(value.function)
        steps = ["*"] * (1 + int(abs(power)).bit_length()) + ["sqrt"] * bool(power % 1)
        return sum(map(self._operation_cycles, steps + ["/"] * (power < 0)))

    def _operation_cycles(self, function: str) -> float:
        parts = 1 + (self._stage.roots[0].access.dtype.kind == "c") * (3 if function == "*" else 0)
        if function in ("+", "-", "*"):
            return parts * self._costs.operation_cycles
        return parts * self._machine.costs.functions.of(function)

    def _add_reduction(self, value: Accumulation, path: Path) -> None:
        inside, each = (*path, value.loop), self._costs.operation_cycles / 2
        if value.operator != "sum":
            each = self._operation_cycles("exp" if value.operator == "logsumexp" else "max") + 1
        if value.operator == "sum" and is_product(value) and self._stage.summed:
            is_complex = self._stage.roots[0].access.dtype.kind == "c"
            parts = self._costs.complex_product_factor if is_complex else 1
            each = parts / self._machine.costs.core.multiply_adds_per_cycle
            each -= sum(
                self._value_cycles(x) for x in value.arguments if isinstance(x, Application)
            )
        self._arithmetic[inside, value.indices.union(value.over)] += each
        self._sums[inside][value.indices] += 1
        self._products.update([inside] * is_product(value))
        if self._stage.vector in value.over:
            self._arithmetic[path, value.indices] += self._costs.across_lanes_cycles

    def _store_cycles(self, write: Write) -> float:
        access, costs, vector = write.access, self._costs, self._stage.vector
        if vector not in access.indices:
            return costs.store_cycles
        if step_of(self._tiling, access, vector) != access.dtype.itemsize:
            return costs.stored_lane_cycles * self._tiling.lanes * (1 + bool(write.join))
        is_own = self._tiling.arrays[access.tensor].is_own
        is_partial = self._tiling.length(self._stage, vector) % self._tiling.lanes and not is_own
        return costs.store_cycles + bool(is_partial) * costs.partial_cycles / self._units[vector]

    def _add_load(
        self, access: Access, path: Path, inside: Path, around: frozenset[str], packable: set[str]
    ) -> None:
        """A plain load stays where it is used, but one that takes each lane apart moves out."""
        tiling, costs, vector = self._tiling, self._costs, self._stage.vector
        indices, step = frozenset(access.indices), step_of(tiling, access, vector)
        plain = _Move(inside, indices, around, costs.load_cycles)
        size = tiling.bytes_of(self._stage, access)
        if self._stage.summed and not step:
            far_cycles = costs.loaded_lane_cycles * (not self._stays_in_l1(access))
            self._moves[plain._replace(far_cycles=far_cycles)] += 1
            return
        if size > self._machine.l1_bytes and around - indices:
            level = self._machine.level_holding(size)
            each = access.dtype.itemsize * (tiling.lanes if step else 1)
            plain = plain._replace(far_cycles=each / level.bytes_per_cycle * _WAITED_SHARE)
        restart = 0.0
        is_panel = self._stage.summed and access.tensor in tiling.packed
        if size > self._machine.l1_bytes and step and not is_panel:
            level = self._machine.level_holding(
                size if around - indices else int(tiling.layouts[access.tensor].bytes)
            )
            restart = level.restart_bytes / level.bytes_per_cycle
        if size > self._machine.l2_bytes and not step and inside:
            # A sum that takes one element of each far row waits for all their cache lines.
            steps = [step_of(tiling, access, x) for x in inside[-1][0] if x in indices]
            if min([abs(x or 0) for x in steps] or [0]) >= LINE_BYTES:
                plain = plain._replace(far_cycles=costs.loaded_lane_cycles)
        if step in (0, access.dtype.itemsize):
            self._moves[plain._replace(restart_cycles=restart)] += 1
            return
        apart = _Move(path, indices, indices, costs.loaded_lane_cycles * tiling.lanes)
        self._add_apart(access, apart, plain, packable)

    def _stays_in_l1(self, access: Access) -> bool:
        """Whether a microkernel's rows of A do. Steps of a power of two use few of the sets."""
        tiling, stage = self._tiling, self._stage
        rows = [x for x in stage.kept if x in access.indices and self._units[x] > 1][-1:]
        lengths = {x: self._units[x] for x in access.indices if x not in stage.kept}
        steps = [abs(step_of(tiling, access, x) or 0) for x in lengths]
        count, run = runs_of(tiling, access, lengths | dict.fromkeys(rows, _USUAL_ROWS))
        crowding = gcd(min(steps, default=0), _WAY_BYTES) // LINE_BYTES
        return count * run * max(1, crowding) <= self._machine.l1_bytes * 5 // 8

    def _add_write(self, write: Write, path: Path, packable: set[str]) -> None:
        access, costs = write.access, self._costs
        own = _Move(path, write.indices, write.indices, self._store_cycles(write))
        is_apart = step_of(self._tiling, access, self._stage.vector) not in (
            0,
            access.dtype.itemsize,
        )
        if is_apart and not write.join and is_plain(access):
            self._add_apart(access, own, own._replace(cycles=costs.store_cycles), packable)
        else:
            self._moves[own] += 1

    def _add_apart(self, access: Access, apart: _Move, plain: _Move, packable: set[str]) -> None:
        """Notes a move of each lane by itself, which would be plain in a transposed copy."""
        tiling, stage = self._tiling, self._stage
        axes = [at for at, x in enumerate(access.subscripts) if (stage.vector, 1) in x.terms]
        size = tiling.bytes_of(stage, access)
        is_small = size <= self._machine.l2_bytes
        if access.lookups or len(axes) != 1 or access.tensor not in packable or not is_small:
            self._moves[apart] += 1
            return
        is_cut = any(x in stage.shares for x in access.indices if x != stage.vector)
        each = apart.cycles + self._costs.store_cycles
        each = each if is_cut else _transposing_cycles(self._machine)
        once = each * ceil_div(size, access.dtype.itemsize * tiling.lanes)
        once /= tiling.tiles if stage.shares.keys().isdisjoint(access.indices) else 1
        without, packed, _ = self._packs.setdefault((access.tensor, axes[0]), ([], [], once))
        without.append(apart)
        packed.append(plain)

    def _can_unroll(self, index: str) -> bool:
        is_late = isinstance(self._tiling.sizes[index], Size) and index not in self._stage.shares
        return self._units[index] <= _MOST_UNROLLED and not is_late

    def _unrolled_reductions(self, graph: Stage) -> Copies:
        """A short sum loses its loop, so that what it reads can wait in registers."""
        copies: Copies = {}
        for reduction in graph.reductions:
            terms = 1
            for index in sorted(reduction.over, key=lambda x: self._tiling.spacing.get(x, 0)):
                terms *= self._units[index]
                is_short = self._can_unroll(index) and terms <= _MOST_UNROLLED_TERMS
                if is_short and index not in self._stage.shares:
                    copies[index] = self._units[index]
        return copies

    def least_cycles(self) -> float:
        """Returns a bound for every order and unrolling: each value is worked out at least once."""

        def cycles_of(moves: Iterable[_Move]) -> float:
            return sum(x.cycles * prod([self._units[y] for y in x.indices]) for x in moves)

        arithmetic = sum(
            cycles * prod([self._units[x] for x in indices])
            for (_, indices), cycles in self._arithmetic.items()
        )
        moves = cycles_of(self._moves.elements()) + sum(
            min(cycles_of(without), once + cycles_of(packed))
            for without, packed, once in self._packs.values()
        )
        return max(arithmetic, moves)

    def best(self) -> StageChoice:
        """Starts from the best pair of a vector's and another index's copies, and then descends."""
        vector, free = self._stage.vector, [*self._stage.kept[:: -1 if self._stage.summed else 1]]
        free = [x for x in free if x == vector or self._may_unroll(x)]
        free += [vector] if vector and vector not in (*free, *self._fixed) else []
        looping = {x: y for x, y in self._fixed.items() if x == vector or y <= 4}
        starts = [self._fixed, looping | {x: 1 for x in self._fixed if x not in looping}]
        starts += [x | {y: self._units[y] for y in free if self._can_unroll(y)} for x in starts]
        if vector in free:
            wide = [x | {vector: n} for x in starts[:2] for n in self._options(vector) if n <= 4]
            starts += [y for x in wide for y in self._neighbours(x, free)] if self._sums else wide
        tried: set[frozenset[tuple[str, int]]] = set()

        def untried(options: Iterable[Copies]) -> Iterator[tuple[float, Copies, frozenset[Pack]]]:
            for copies in options:
                if (key := frozenset(x for x in copies.items() if x[1] > 1)) not in tried:
                    tried.add(key)
                    yield self._choice(copies)

        best = min(untried(starts), key=lambda x: x[0])
        while True:
            other = min(untried(self._neighbours(best[1], free)), key=lambda x: x[0], default=best)
            if other[0] >= best[0]:
                is_long = max(self._chains.values()) >= _LONG_CHAIN_CYCLES
                stage = replace(self._stage, copies=best[1], is_interleaved=is_long)
                return StageChoice(best[0], stage, best[2])
            best = other

    def _may_unroll(self, index: str) -> bool:
        """Each copy of a long outer loop is one more stream for memory to serve."""
        stage, tiling = self._stage, self._tiling
        if tiling.sizes[index] <= _MOST_UNROLLED or not self._sums:
            return tiling.sizes[index] <= _MOST_UNROLLED
        others = prod(self._units[x] for x in stage.kept if x != index)
        lacking = [x.access for x in self._loads if index not in x.indices]
        is_reused = any(tiling.bytes_of(stage, x) > self._machine.l1_bytes // 8 for x in lacking)
        return index not in stage.shares or is_reused or bool(stage.summed) or others < _COPIES[-1]

    def _options(self, index: str) -> set[int]:
        units = self._units[index]
        return {x for x in _COPIES if x <= units} | ({units} if self._can_unroll(index) else set())

    def _neighbours(self, copies: Copies, free: list[str]) -> Iterator[Copies]:
        return (copies | {index: n} for index in free for n in sorted(self._options(index)))

    def _choice(self, copies: Copies) -> tuple[float, Copies, frozenset[Pack]]:
        costs, core, units, vector = (
            self._costs,
            self._machine.costs.core,
            self._units,
            self._stage.vector,
        )
        turns = {x: ceil_div(n, copies.get(x, 1)) for x, n in units.items()}
        outer = [x for x in self._stage.kept if turns[x] > 1]

        def loops_of(path: Path) -> list[str]:
            return outer + [x for over, _ in path for x in over if turns[x] > 1]

        def runs(path: Path, indices: frozenset[str], around: frozenset[str]) -> int:
            loops, count = loops_of(path), prod([units[x] for x in indices])
            while loops and loops[-1] not in around:
                loops.pop()
            return count * prod([turns[x] for x in loops if x not in indices])

        def move_cycles(move: _Move) -> float:
            each, loops = max(move.cycles, move.far_cycles), loops_of(move.path)
            if vector and turns[vector] > 1 and loops and loops[-1] != vector:
                each += move.restart_cycles / copies.get(vector, 1)
            return each * runs(move.path, move.indices, move.user_indices)

        def printed(indices: frozenset[str]) -> int:
            return prod([copies.get(x, 1) for x in indices])

        arithmetic, moves = defaultdict[Path, float](float), defaultdict[Path, float](float)
        code, total, packs, every = 0.0, 0.0, set(), self._moves.copy()
        for (path, indices), cycles in self._arithmetic.items():
            arithmetic[path] += cycles * runs(path, indices, indices)
            code += cycles * printed(indices)
        for pack, (without, packed, once) in self._packs.items():
            is_cheaper = once + sum(map(move_cycles, packed)) < sum(map(move_cycles, without))
            is_packed = is_cheaper or sum(printed(x.indices) for x in without) > _MOST_GATHERS
            total += once * is_packed
            packs |= {pack} if is_packed else set()
            every.update(packed if is_packed else without)
        for move, count in every.items():
            moves[move.path] += count * move_cycles(move)
            code += count * move.cycles * printed(move.indices)
        for path in dict.fromkeys([(), *arithmetic, *moves]):
            loops = loops_of(path)
            rounds = prod([turns[x] for x in loops])
            busy = sorted([arithmetic[path], moves[path]])
            exposed = _EXPOSED_SHARE
            if path in self._products and arithmetic[path] > moves[path]:
                exposed = core.issue_cycles / costs.load_cycles  # It is as a microkernel.
            cycles = busy[1] + exposed * busy[0]
            # The core overlaps short turns by itself, but a long one waits for its longest chain.
            seen = min(1, 3 * cycles / rounds / costs.overlap_cycles)
            cycles = max(cycles, rounds * self._chains[path] * seen)
            if path:
                cycles = self._with_stalls(path, copies, cycles, rounds, turns)
            if loops and (not path or loops[-1] in path[-1][0]):
                turn = costs.turn_cycles / (2 if path and self._stage.summed else 1)
                cycles += rounds * (turn + costs.loop_cycles / turns[loops[-1]])
            total += cycles
        unrolled = prod(n for x, n in copies.items() if x not in self._fixed)
        ragged = sum(bool(units[x] % n) for x, n in copies.items())
        total *= 1 + sum(
            self._leftover(x, n) * min(n - 1, 2) for x, n in copies.items() if self._sums
        )
        total *= _WORTH_A_COPY ** (ragged if self._stage.summed else unrolled + 8 * ragged)
        total *= max(1, code * (1 + ragged / 2) / self._most_code)
        return total, copies, frozenset(packs)

    def _leftover(self, index: str, copies: int) -> float:
        """Returns the share of a tiled index's values that whole turns leave over."""
        if index not in self._stage.shares:
            return 0
        step = copies * (self._tiling.lanes if index == self._stage.vector else 1)
        length, extent = self._tiling.length(self._stage, index), int(self._tiling.sizes[index])
        return (extent // length * (length % step) + extent % length % step) / extent

    def _with_stalls(
        self, path: Path, copies: Copies, cycles: float, rounds: int, turns: Mapping[str, int]
    ) -> float:
        """Too few running sums wait for each other, and too many leave the registers."""
        over, vector = path[-1][0], self._stage.vector
        apart = copies.get(vector, 1) if vector in over else 1
        sums = apart * sum(
            count * prod([copies.get(x, 1) for x in indices])
            for indices, count in self._sums[path].items()
        )
        steps = prod([copies.get(x, 1) for x in over]) // apart
        chain = steps * prod([turns[x] for x in over]) * self._machine.costs.core.latency_cycles
        waiting = rounds * steps * self._machine.costs.core.latency_cycles * _SLACK
        waiting *= min(1, chain / self._costs.overlap_cycles)
        # A complex product also keeps each operand with its parts exchanged.
        is_complex = path in self._products and self._stage.roots[0].access.dtype.kind == "c"
        room = self._machine.isa.accumulators * (2 if is_complex else 3) // 3
        spilled = max(0, sums - room) * self._costs.spill_cycles
        held = min(
            [copies.get(x, 1) for y in self._sums[path] for x in y if copies.get(x, 1) > 1] or [0]
        )
        if path in self._products and sums + held + 1 >= self._machine.isa.accumulators * 4 // 3:
            spilled += self._costs.spill_cycles  # No register is left for the compiler.
        return max(cycles, waiting) + rounds * steps * spilled
