"""Chooses the lengths of an FFT's tiles, and how many of them go through the buffers at once."""

from collections.abc import Iterator
from enum import Enum
from functools import cache
from itertools import count
from math import prod
from typing import NamedTuple

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Statement
from einsmith.ir.dtypes import summed_in
from einsmith.ir.sizes import Size
from einsmith.planning.target import Target
from einsmith.planning.temporaries import Tensors
from einsmith.planning.windows import Window

_FEWEST_TAPS = 8
_LENGTHS_OVER_REACH = (1.25, 1.5, 2, 3, 4, 6, 8, 16, 32)
LINES_TOGETHER = 4  # The library transforms so many lines in one vector.
SHARED_POINTS = 1 << 15  # The threads share the lines of a transform that has so many points.
_WAITS = 4  # Sharing a transform out costs so many launches, as threads wait for Python's lock.
_MOST_MEMORY = 8  # Past their usual room, the buffers may take so many times the tensors' bytes.


class FftSharing(Enum):
    """What the threads share out."""

    FILTERS = "the blocks of the filters"
    DATA = "the blocks of the data"
    LINES = "the lines of each transform"


class FftAxis(NamedTuple):
    window: Window
    reach: int
    length: int = 0
    outputs: int = 0  # So many results of a tile are free of the wrap-around.
    wrapped: int = 0  # A lone tile's padding at its end serves for so much at its start.


class FftTiles(NamedTuple):
    cycles: float
    axes: tuple[FftAxis, ...]  # The data's slowest comes first.
    filter_blocks: dict[str, int]  # The outer loop takes so many values of these indices,
    data_blocks: dict[str, int]  # and the inner loop so many of these.
    sharing: FftSharing
    is_constant: bool


@cache
def smooth_length(least: int) -> int:
    """Returns the first multiple of 4 from there on with no prime factor over 5."""
    odd: list[int] = [3**x * 5**y for x in range(5) for y in range(4)]
    return min(next(x << n for n in count(2) if x << n >= least) for x in odd)


def filter_windows(statement: Statement, tensors: Tensors) -> list[Window]:
    """Returns the data's windows, or nothing unless the other factor is a plain filter."""
    kept, sizes = statement.output.indices, tensors.sizes
    for at, data in enumerate(statement.factors):
        other, found = statement.factors[1 - at], []
        uses = [index for subscript in data.subscripts for index, _ in subscript.terms]
        for axis, subscript in enumerate(data.subscripts):
            places = [x for x in subscript.terms if x[0] in kept and x[0] not in other.indices]
            taps = [x for x in subscript.terms if x[0] not in kept and x[0] in other.indices]
            if (
                len(places) == len(taps) == 1
                and min(x[1] for x in subscript.terms if x != taps[0]) > 0
            ):
                found.append(Window(at, axis, *places[0], *taps[0]))
        is_plain = len(uses) == len(set(uses)) and not (other.bounded or data.conjugate)
        if is_plain and prod(sizes[x.summed] for x in found) >= _FEWEST_TAPS:
            strides = tensors.layouts[data.tensor].strides
            return sorted(found, key=lambda x: -abs(strides[x.axis]))
    return []


def best_fft_tiles(
    statement: Statement, tensors: Tensors, target: Target, constants: tuple[bool, bool]
) -> FftTiles | None:
    is_float = summed_in(statement.output.dtype).kind in "fc"
    if not (is_float and (windows := filter_windows(statement, tensors))):
        return None
    model = _Model(statement, tensors, target, windows, constants[1 - windows[0].factor])
    return min(model.options(), key=lambda tiles: tiles.cycles, default=None)


def _whole_axis(data: Access, window: Window, tensors: Tensors) -> FftAxis:
    subscript, extent = data.subscripts[window.axis], tensors.shape_of(data)[window.axis]
    reach = abs(window.summed_step) * (tensors.sizes[window.summed] - 1) + 1
    low, high = subscript.range(tensors.sizes)
    is_fixed = len(subscript.terms) == 2 and not isinstance(low, Size)
    wrapped = max(0, min(-low, high + 1 - extent, reach - 1, high + 1 - low - reach))
    return FftAxis(window, reach, wrapped=wrapped if is_fixed else 0)


class _Model:
    """Counts lines: a line is one tile of one channel. A window's place counts tiles here."""

    def __init__(
        self,
        statement: Statement,
        tensors: Tensors,
        target: Target,
        windows: list[Window],
        is_constant: bool,
    ) -> None:
        self._sizes, self._target, self._is_constant = tensors.sizes, target, is_constant
        self._dtype, self._threads = summed_in(statement.output.dtype), target.traits.threads
        self._axes = [_whole_axis(statement.factors[x.factor], x, tensors) for x in windows]
        taps, at = {x.summed for x in windows}, windows[0].factor

        def others(access: Access) -> list[str]:
            return [index for index in access.indices if index not in taps]

        self._data, self._filter = others(statement.factors[at]), others(statement.factors[1 - at])
        self._every = list(dict.fromkeys(self._data + self._filter))
        self._kept = [index for index in statement.output.indices if index in self._every]
        whole = sum(map(tensors.bytes_of, (*statement.factors, statement.output)))
        self._most_bytes = max(2 * target.traits.slab_bytes, _MOST_MEMORY * whole)

    def options(self) -> Iterator[FftTiles]:
        traits = self._target.traits
        near = traits.cached_slab_bytes / self._threads
        for axes in self._tilings():
            counts = {x: self._sizes[x] for x in self._every}
            counts |= {x.window.kept: ceil_div(counts[x.window.kept], x.outputs) for x in axes}
            line_bytes = prod(x.length for x in axes) * self._dtype.itemsize
            whole = self._lines(counts)
            rooms = (2 * near, 8 * near, traits.slab_bytes / self._threads, traits.slab_bytes)
            lines = {min(whole, int(room // line_bytes)) for room in rooms}
            lines.add(min(ceil_div(whole, self._threads), int(2 * traits.slab_bytes // line_bytes)))
            distinct = {
                tuple(x.values()): x for x in (self._blocks(counts, n, line_bytes) for n in lines)
            }
            for blocks in distinct.values():
                yield from self._priced(axes, counts, blocks, line_bytes)

    def _tilings(self) -> list[tuple[FftAxis, ...]]:
        def cut(axis: FftAxis, ratio: float, multiple: int) -> FftAxis:
            places, step = self._sizes[axis.window.kept], axis.window.kept_step
            tiles = ceil_div(places, max(1, int((ratio - 1) * axis.reach / step)))
            outputs = ceil_div(places, round_up(tiles, multiple))
            wrapped = axis.wrapped * (outputs == places)
            length = smooth_length((outputs - 1) * step + axis.reach - wrapped)
            if tiles > LINES_TOGETHER**2 * self._threads:  # The last tile's waste matters little.
                outputs = (length - axis.reach) // step + 1
            return axis._replace(length=length, outputs=outputs, wrapped=wrapped)

        first, *others = self._axes
        multiples = (1, self._threads, *[self._threads * LINES_TOGETHER] * (not others))
        found = {
            (cut(first, ratio, multiple), *(cut(x, own, 1) for x in others)): None
            for ratio in _LENGTHS_OVER_REACH
            for own in (ratio, _LENGTHS_OVER_REACH[-1])
            for multiple in multiples
        }
        return list(found)

    def _lines(self, blocks: dict[str, int]) -> int:
        """The data and the result each have a real buffer and a spectrum."""
        return 2 * sum(prod(blocks[x] for x in own) for own in (self._data, self._kept))

    def _blocks(self, counts: dict[str, int], lines: int, line_bytes: int) -> dict[str, int]:
        """Filters that share the data come first, then the data's indices, and last the shared."""
        blocks = counts | dict.fromkeys(self._kept, 1)
        room = self._target.traits.slab_bytes // line_bytes
        fastest_first = self._kept[::-1]
        for index in sorted(fastest_first, key=lambda x: (x in self._data, x in self._filter)):
            least = self._lines(blocks)
            most = (lines - least) // (self._lines(blocks | {index: 2}) - least) + 1
            if index in self._filter:
                spare = int(room // prod(blocks[x] for x in self._filter))
                most = min(most, spare) if index in self._data else spare
            blocks[index] = ceil_div(counts[index], ceil_div(counts[index], max(1, int(most))))
            if LINES_TOGETHER < blocks[index] < counts[index]:
                blocks[index] = round_up(blocks[index], LINES_TOGETHER)
            if blocks[index] < counts[index] and index in self._data:
                break
        return blocks

    def _transform_cycles(
        self, axes: tuple[FftAxis, ...], own: list[str], blocks: dict[str, int], rows: list[int]
    ) -> float:
        """Returns the cost of a block's transforms. Along the last axis only `rows` count."""
        lines, points = prod(blocks[x] for x in own), prod(x.length for x in axes)
        together = max((blocks[x] for x in own), default=1)
        across = [*(points // x.length for x in axes[:-1]), prod(rows[:-1])]
        return sum(
            self._target.fft_cycles(x.length, lines * n, together * n, self._dtype)
            for x, n in zip(axes, across, strict=True)
        )

    def _priced(
        self,
        axes: tuple[FftAxis, ...],
        counts: dict[str, int],
        blocks: dict[str, int],
        line_bytes: int,
    ) -> Iterator[FftTiles]:
        target, threads = self._target, self._threads
        cut = [index for index in self._kept if blocks[index] < counts[index]]
        outer, inner = ([x for x in cut if (x in self._filter) == y] for y in (True, False))
        filters, turns = (prod(ceil_div(counts[x], blocks[x]) for x in y) for y in (outer, inner))
        filter_bytes = 2 * line_bytes * prod(blocks[x] for x in self._filter)
        data_bytes = line_bytes * self._lines(blocks)
        products = line_bytes * prod(blocks[x] for x in self._every)
        for_filter = self._transform_cycles(axes, self._filter, blocks, [x.reach for x in axes])
        for_filter += target.pass_cycles(filter_bytes, 0)
        for_filter *= not self._is_constant
        for_data = self._transform_cycles(axes, self._data, blocks, [x.length for x in axes])
        for_data += self._transform_cycles(axes, self._kept, blocks, [x.outputs for x in axes])
        passes = target.pass_cycles(data_bytes, products)

        def spread(cycles: float, own: list[str]) -> float:
            """Returns the cycles of all threads, while they share the lines of one block."""
            lines = max((blocks[x] for x in own), default=1) * (threads if axes[1:] else 1)
            busy = min(threads, ceil_div(lines, LINES_TOGETHER))
            busy = busy if lines * line_bytes >= SHARED_POINTS * self._dtype.itemsize else 1
            return cycles * threads / busy + _WAITS * len(axes) * target.traits.launch_cycles * (
                busy > 1
            )

        # A parallel loop's buffers are its threads' own, while any others are new in each call.
        launch, fresh = target.traits.launch_cycles, threads * target.traits.fresh_byte_cycles
        shared = 0 if self._is_constant else spread(for_filter, self._filter)
        start, each = filters * shared + fresh * filter_bytes, for_data + passes
        in_lines = spread(for_data, self._kept) + passes + 3 * launch
        options = [(FftSharing.LINES, 1, start + fresh * data_bytes + filters * turns * in_lines)]
        if inner:
            cycles = start + filters * (round_up(turns, threads) * each + launch)
            options.append((FftSharing.DATA, min(threads, turns), cycles))
        if outer:
            cycles = round_up(filters, threads) * (for_filter + turns * each) + launch
            options.append((FftSharing.FILTERS, min(threads, filters), cycles))
        places = {x.window.kept: x.outputs for x in axes}
        outer_blocks, inner_blocks = (
            {x: blocks[x] * places.get(x, 1) for x in y} for y in (outer, inner)
        )
        for sharing, copies, cycles in options:
            if copies * data_bytes + filter_bytes <= self._most_bytes:
                yield FftTiles(cycles, axes, outer_blocks, inner_blocks, sharing, self._is_constant)
