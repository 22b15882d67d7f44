"""Proposes which runs of statements to tile, and how, from their memory traffic."""

from collections.abc import Collection, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Statement
from einsmith.planning.chains.links import indices_of, is_whole
from einsmith.planning.chains.loop import ChainTiling
from einsmith.planning.chains.model import RoughModel, Strided
from einsmith.planning.target import Traits
from einsmith.planning.temporaries import Tensors

_LONGEST_RUN = 12
_FIRST_INDICES = 3  # So many indices are tried as the one that is cut first.
_CACHE_SHARES = (0.4, 1.2, 4)  # What a step works on in a tile may take so much of the cache.
_MOST_TILE_BYTES = 3 << 20  # This is beside the 12 MiB of scratch that a kernel may use.
_MOST_PARTS_BYTES = 2 << 20  # This is for each thread.
_SPANS_PER_THREAD = 4
_NEARLY = 1.5  # A tile of this many times the wanted size needs no further index.
_STEP_CYCLES = 2500  # A step of a tile takes this long to start and to finish.
_REREAD_FACTOR = 2  # What several tiles read comes in short bursts.
_LATE_SHARE = 0.2  # Threads finish this share of a span apart.
_UNITS = (48, 16, 8, 4, 1)  # Multiples of these make whole vectors and microkernels.

Blocks = dict[str, int]


class Run(NamedTuple):
    """Consecutive statements that have one tiling, or else one whole statement."""

    members: range
    tiling: ChainTiling | None
    traffic_cycles: float
    outer_cycles: float  # This is the part of that which its kernels' own costs leave out.
    repeats: float = 1  # It keeps the threads for as long as this many whole tiles would take one.


class Tiler:
    """The statements are aligned, and no others read their `temporaries`."""

    def __init__(
        self,
        statements: Sequence[Statement],
        temporaries: Collection[str],
        tensors: Tensors,
        model: RoughModel,
        traits: Traits,
    ) -> None:
        self._statements, self._tensors, self._sizes = statements, tensors, tensors.sizes
        self._model, self._traits = model, traits
        self._touched = [
            [
                Strided.of(x, tensors.sizes, tensors.layouts[x.tensor])
                for x in (*own.reads, own.output)
            ]
            for own in statements
        ]
        self._peaks = [
            model.peak_cycles(prod([self._sizes[x] for x in indices_of(own)])) for own in statements
        ]
        self._last_reads = {
            x.tensor: at
            for at, statement in enumerate(statements)
            for x in statement.reads
            if x.tensor in temporaries
        }

    def partitions(self, count: int) -> list[list[Run]]:
        """Returns the cheapest few ways to cover the statements with runs."""
        best: list[list[list[Run]]] = [[[]]]
        for stop in range(1, len(self._statements) + 1):
            ways = [[*x, run] for run in self._runs_to(stop) for x in best[run.members.start]]
            best.append(sorted(ways, key=traffic_cycles)[:count])
        return best[-1]

    def untiled(self) -> list[Run]:
        return list(map(self._whole, range(len(self._statements))))

    def _whole(self, at: int) -> Run:
        size = sum([x.bytes for x in self._touched[at]])
        outer = self._traits.launch_cycles + self._fresh_cycles(self._touched[at][-1:])
        traffic = outer + self._model.memory_cycles(size, inf, size)
        return Run(range(at, at + 1), None, traffic, outer)

    def _fresh_cycles(self, results: list[Strided]) -> float:
        size = sum([x.bytes for x in results if x.name in self._last_reads])
        return size * self._traits.fresh_byte_cycles

    def _runs_to(self, stop: int) -> Iterator[Run]:
        """Yields the runs that end there. A tiled index must lie along every link in its run."""
        yield self._whole(stop - 1)
        shared = list(indices_of(self._statements[stop - 1]))
        for start in reversed(range(max(0, stop - _LONGEST_RUN), stop - 1)):
            first, others = self._statements[start], self._statements[start + 1 : stop]
            output, own = first.output, indices_of(first)
            if any(x.output.tensor == y.tensor for x in others for y in (output, *first.reads)):
                return
            shared = [index for index in shared if index in own]
            reads = [x for other in others for x in other.reads if x.tensor == output.tensor]
            for read in reads:
                if first.accumulates or not all(is_whole(x, self._tensors) for x in (output, read)):
                    return
                pairs = zip(output.subscripts, read.subscripts, strict=True)
                along = {x.index for x, y in pairs if x == y}
                shared = [index for index in shared if index in along]
            if not shared:
                return
            if reads:
                yield from self._tiled(range(start, stop), shared)

    def _tiled(self, members: range, shared: list[str]) -> Iterator[Run]:
        """Yields the best size of tile for each index that is worth cutting first."""
        written = [self._statements[at].output.tensor for at in members]
        own = frozenset(x for x in written if self._last_reads.get(x, inf) < members.stop)
        outer = [x for at in members for x in self._touched[at] if x.name not in own]

        def harm(index: str) -> float:
            """A cut makes some tensors' runs shorter, and the others are read for each tile."""
            return sum([x.bytes / x.strides.get(index, self._sizes[index]) for x in outer])

        shared = sorted(shared, key=harm)
        for first in shared[:_FIRST_INDICES]:
            order = [first, *(index for index in shared if index != first)]
            rooms = {min(x * self._model.cache_bytes, _MOST_TILE_BYTES) for x in _CACHE_SHARES}
            options = {(*self._blocks(members, order, room).items(),): 0 for room in sorted(rooms)}
            runs = [x for blocks in options if (x := self._priced(members, own, dict(blocks)))]
            if runs:
                yield min(runs, key=lambda run: run.traffic_cycles)

    def _blocks(self, members: range, order: list[str], room: float) -> Blocks:
        """Cuts the indices in turn, until the tiles are small enough and there are enough."""
        steps = [
            sum([x.bytes for x in self._touched[at] if order[0] in x.strides]) for at in members
        ]
        tiles = max(max(steps) / room, 2, _SPANS_PER_THREAD * self._traits.threads / 2)
        blocks = {}
        for index in order:
            blocks[index] = _even_block(self._sizes[index], self._sizes[index] / tiles)
            tiles /= self._sizes[index]
            if tiles < _NEARLY:
                break
        return {index: block for index, block in blocks.items() if block < self._sizes[index]}

    def _priced(self, members: range, own: frozenset[str], blocks: Blocks) -> Run | None:
        sizes, traits, memory_cycles = self._sizes, self._traits, self._model.memory_cycles
        shares = {index: block / sizes[index] for index, block in blocks.items()}
        tiles, near = 1 / prod(shares.values()), 0.0
        for touched in self._touched[members.start : members.stop]:
            parts = [x.bytes * prod([shares.get(y, 1) for y in x.strides]) for x in touched]
            pairs = list(zip(touched, parts, strict=True))
            private = sum([part for x, part in pairs if x.name in own])
            if private > 1.5 * _MOST_TILE_BYTES or not blocks:
                return None
            again = sum([part * tiles - x.bytes for x, part in pairs if x.name not in own])
            size = private * tiles + _REREAD_FACTOR * again
            near += memory_cycles(size, inf, 1.5 * sum(parts)) + tiles * _STEP_CYCLES

        outer = {x.name: x for at in members for x in self._touched[at] if x.name not in own}
        footprint = sum([x.bytes for x in outer.values()])
        far = sum(
            [memory_cycles(x.bytes, _run_bytes(x, blocks), footprint) for x in outer.values()]
        )
        results = [x for at in members if (x := self._touched[at][-1]).name not in own]
        spans, parts_bytes = self._spans(members, blocks, results)
        if parts_bytes > traits.threads * _MOST_PARTS_BYTES:
            return None
        fixed = traits.launch_cycles * (1 + bool(parts_bytes)) + self._fresh_cycles(results)
        fixed += parts_bytes * traits.fresh_byte_cycles + 3 * memory_cycles(
            parts_bytes, inf, footprint
        )
        waiting = self._waiting(spans)
        idle = (waiting - 1) * sum(self._peaks[members.start : members.stop])
        traffic = (near + far) * waiting + idle + fixed
        return Run(
            members, ChainTiling(own, blocks, spans), traffic, far / 2 + fixed, tiles * waiting
        )

    def _waiting(self, spans: Blocks) -> float:
        """Returns how much longer the busiest thread takes than an even share would."""
        threads, sizes = self._traits.threads, self._sizes
        count = prod([ceil_div(sizes[index], span) for index, span in spans.items()])
        longest = prod([min(1, span / sizes[index]) for index, span in spans.items()])
        # The second is Graham's bound for list scheduling.
        busiest = min(ceil_div(count, threads) * longest, longest + (1 - longest) / threads)
        return threads * busiest + _LATE_SHARE * longest * (threads - 1)

    def _spans(self, members: range, blocks: Blocks, results: list[Strided]) -> tuple[Blocks, int]:
        """Returns spans that cut the sums over tiled indices in few parts, and the parts' bytes."""
        sizes, outputs = self._sizes, [self._statements[at].output for at in members]
        summed = [index for index in blocks if any(index not in x.indices for x in outputs)]
        spans = {index: block for index, block in blocks.items() if index not in summed}
        if not summed:
            return spans, 0
        size = sum([x.bytes for x in results if not set(summed) <= x.strides.keys()])
        others = prod([ceil_div(sizes[index], block) for index, block in spans.items()])
        each = max(1, min(_SPANS_PER_THREAD, _MOST_PARTS_BYTES // size))
        wanted = ceil_div(self._traits.threads * each, others)
        for index in summed:
            tiles = ceil_div(sizes[index], blocks[index])
            spans[index] = blocks[index] * ceil_div(tiles, min(wanted, tiles))
            parts = ceil_div(sizes[index], spans[index])
            wanted, size = ceil_div(wanted, parts), size * parts
        return spans, size


def _even_block(extent: int, wanted: float) -> int:
    """Prefers a block that leaves no remainder, since that needs kernels of its own."""
    most = max(1, round(wanted))
    unit = next(x for x in _UNITS if 3 * x <= 2 * most or x in (most, 1))
    nearest = round(most / unit) * unit
    near = range(nearest, 2 * most // 3, -unit)[:16]
    even = round_up(ceil_div(extent, ceil_div(extent, nearest)), unit)
    return next((block for block in near if extent % block == 0), even)


def _run_bytes(tensor: Strided, blocks: Blocks) -> float:
    """Returns how many of a tile's bytes lie together."""
    return next((step * blocks[x] for x, step in tensor.strides.items() if x in blocks), inf)


def traffic_cycles(runs: Sequence[Run]) -> float:
    return sum([run.traffic_cycles for run in runs])
