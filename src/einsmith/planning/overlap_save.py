"""A convolution by FFT: the overlap-save method, as loops with buffers around the transforms.

A block of the data is copied with its padding, and cut into tiles that overlap by the filter's
reach. Each tile's spectrum is multiplied by the filter's, and summed over the channels. The inverse
transform gives a circular convolution, whose end is free of the wrap-around. A stride keeps only
some of those results, and a dilation spreads the filter out with zeros.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.planning.fft_tiles import LINES_TOGETHER, SHARED_POINTS, FftAxis, FftSharing, FftTiles
from einsmith.planning.loops import LoopBuilder, Tile
from einsmith.planning.padding import padded_copy
from einsmith.planning.plan import NOTHING, Deferred, Library, PlanNode, Transform, When, in_order
from einsmith.planning.rewriting import clearing, in_copy, line, substitute_in, substituted
from einsmith.planning.target import LibraryReason


def overlap_save(
    statement: Statement,
    tiles: FftTiles,
    loops: LoopBuilder,
    launch: Callable[[Statement], PlanNode],
) -> PlanNode:
    return _Builder(statement, tiles, loops, launch).whole()


class _Cut(NamedTuple):
    """One axis of a block. Its place is `outputs * tile + within`, and "" if it has one value."""

    axis: FftAxis
    place: str
    tile: Affine
    within: Affine

    @property
    def start(self) -> Affine:
        return line(self.tile, self.axis.outputs, 0)

    @property
    def valid(self) -> Affine:
        """Returns where a result lies in its tile's circular convolution."""
        return line(
            self.within, self.axis.window.kept_step, self.axis.reach - 1 - self.axis.wrapped
        )


def _indices(*subscripts: Affine) -> list[str]:
    return [index for subscript in subscripts for index, _ in subscript.terms]


class _Builder:
    def __init__(
        self,
        statement: Statement,
        tiles: FftTiles,
        loops: LoopBuilder,
        launch: Callable[[Statement], PlanNode],
    ) -> None:
        self._statement, self._tiles, self._loops, self._launch = statement, tiles, loops, launch
        self._tensors, self._sizes, self._axes = loops.tensors, loops.tensors.sizes, tiles.axes
        self._at, self._dtype = tiles.axes[0].window.factor, summed_in(statement.output.dtype)
        self._taps = [x.window.summed for x in self._axes]
        lengths = [x.length for x in self._axes]
        self._points = _indices(*(self._sizes.like("i", n) for n in lengths))
        lengths[-1] = lengths[-1] if self._dtype.kind == "c" else lengths[-1] // 2 + 1
        self._frequencies = _indices(*(self._sizes.like("f", n) for n in lengths))

    def whole(self) -> PlanNode:
        tiles, weights, constant = self._tiles, self._statement.factors[1 - self._at], None
        if tiles.is_constant:
            constant, node = self._filter_spectrum(weights)
            self._loops.set_up(node, constant.tensor)

        def for_filters(outer: Tile) -> PlanNode:
            node: PlanNode
            if constant:
                spectrum, node = substitute_in(constant, outer), NOTHING
            else:
                spectrum, node = self._filter_spectrum(substitute_in(weights, outer))

            def for_data(inner: Tile) -> PlanNode:
                return in_order(self._block(outer | inner, spectrum))

            return in_order([node, self._loop(tiles.data_blocks, for_data, FftSharing.DATA)])

        return self._loop(tiles.filter_blocks, for_filters, FftSharing.FILTERS)

    def _loop(
        self, blocks: dict[str, int], body: Callable[[Tile], PlanNode], what: FftSharing
    ) -> PlanNode:
        if self._tiles.sharing is what:
            return self._loops.parallel(blocks, body, may_call_python=True)
        return self._loops.in_order(blocks, body)

    def _declared(self, like: Access, indices: list[str], role: str) -> Access:
        is_spectrum = indices[-1] in self._frequencies
        dtype = np.result_type(self._dtype, np.complex64) if is_spectrum else self._dtype
        return self._tensors.nested(indices, replace(like, dtype=dtype), role)

    def _filter_spectrum(self, weights: Access) -> tuple[Access, PlanNode]:
        """The filter is stored reversed, and scaled for the unitary transforms."""
        others = [index for index in weights.indices if index not in self._taps]
        points = _indices(*(self._sizes.like("i", x.reach) for x in self._axes[:-1]))
        points.append(self._points[-1])
        padded = self._declared(weights, others + points, "padded")
        places = {
            point: line(Affine.of(x.window.summed), -step, (x.reach - 1) * (step > 0))
            for point, x in zip(points, self._axes, strict=True)
            for step in [x.window.summed_step]
        }
        copy = Statement(substitute_in(padded, places), (Term((weights,)),))
        scale = sqrt(prod(x.length for x in self._axes))
        spectrum, transforms = self._forward(padded, points, scale)
        fills = [clearing(padded), copy, *[clearing(spectrum)] * (len(points) > 1)]
        return spectrum, in_order([*map(self._launch, fills), transforms])

    def _forward(self, source: Access, points: list[str], scale: float) -> tuple[Access, PlanNode]:
        """The first transform leaves out any rows past the source's end."""
        others = [index for index in source.indices if index not in points]
        spectrum = self._declared(source, others + self._frequencies, "spectrum")
        *leading, last = self._frequencies
        rows = substitute_in(spectrum, dict(zip(leading, map(Affine.of, points), strict=False)))
        name = "fft" if self._dtype.kind == "c" else "rfft"
        nodes = [self._transform(name, source, rows, (points[-1], last), scale)]
        nodes += [self._transform("fft", spectrum, spectrum, (x, x)) for x in leading]
        return spectrum, in_order(nodes)

    def _transform(
        self, name: str, source: Access, into: Access, along: tuple[str, str], scale: float = 1
    ) -> PlanNode:
        """Outside a parallel loop, the threads share the lines."""
        step = Transform(into, (Term((source,), scale),), function=name, along=along)
        sizes, traits = self._sizes, self._loops.target.traits
        index = max((x for x in into.indices if x not in along), key=sizes.__getitem__, default="")
        block = round_up(ceil_div(sizes.get(index, 1), traits.threads), LINES_TOGETHER)
        if block >= sizes.get(index, 1) or prod(sizes[x] for x in source.indices) < SHARED_POINTS:
            return Library(step, LibraryReason.FFT)
        return self._loops.parallel(
            {index: block},
            lambda tile: Library(substituted(step, tile), LibraryReason.FFT),
            may_call_python=True,
        )

    def _block(self, tile: Tile, of_filter: Access) -> Iterator[PlanNode]:
        """Yields the steps for one block. A block that is not finite is summed again, directly."""
        statement = substituted(self._statement, tile)
        data, weights = statement.factors[self._at], statement.factors[1 - self._at]
        cuts = [self._cut(axis, tile) for axis in self._axes]
        copy, padded = self._padded(data, cuts)
        yield self._launch(copy)

        windows = {x.axis.window.axis: point for x, point in zip(cuts, self._points, strict=True)}
        subscripts = list(substitute_in(padded, {x.place: x.start for x in cuts}).subscripts)
        for axis, point in windows.items():
            terms = [term for term in subscripts[axis].terms if term[0] not in self._taps]
            subscripts[axis] = Affine((*terms, (point, 1)))
        tiles = Access(padded.tensor, tuple(subscripts), data.dtype)
        of_data, transforms = self._forward(tiles, self._points, 1)
        yield transforms

        term = Term((of_data, of_filter))
        kept = [x for x in statement.output.indices if x in term.indices]
        kept += _indices(*(x.tile for x in cuts))
        spectrum = self._declared(statement.output, kept + self._frequencies, "spectrum")
        yield self._launch(Statement(spectrum, (term,)))

        for frequency, cut in zip(self._frequencies[:-1], cuts, strict=False):
            yield self._transform("ifft", spectrum, spectrum, (frequency, frequency))
            spectrum = substitute_in(spectrum, {frequency: cut.valid})
        rows, last = _indices(*(x.within for x in cuts[:-1])), self._points[-1]
        circular = self._declared(statement.output, [*kept, *rows, last], "tiles")
        name = "ifft" if self._dtype.kind == "c" else "irfft"
        yield self._transform(name, spectrum, circular, (self._frequencies[-1], last))

        results = substitute_in(circular, {last: cuts[-1].valid})
        places = {x.place: Affine(x.start.terms + x.within.terms) for x in cuts}
        direct = Statement(results, (Term((substitute_in(padded, places), weights)),))
        yield When((circular.tensor,), NOTHING, Deferred((direct,)))
        finish = substituted(replace(statement, terms=(Term((results,)),), guard=None), places)
        for parts in product(*map(self._whole_and_partial, cuts)):
            yield self._launch(substituted(finish, dict(x for part in parts for x in part)))

    def _cut(self, axis: FftAxis, tile: Tile) -> _Cut:
        (place,) = _indices(tile.get(axis.window.kept, Affine.of(axis.window.kept))) or [""]
        count = self._sizes.get(place, 1)
        number = self._sizes.like("tile", ceil_div(count, axis.outputs))
        return _Cut(axis, place, number, self._sizes.like("j", min(count, axis.outputs)))

    def _padded(self, data: Access, cuts: list[_Cut]) -> tuple[Statement, Access]:
        """Returns a copy that is long enough for whole tiles, and the data as it lies there."""
        ranges = [subscript.range(self._sizes) for subscript in data.subscripts]
        starts, shape = [low for low, _ in ranges], [high - low + 1 for low, high in ranges]
        for axis, place, _, _ in cuts:
            last = (self._sizes.get(place, 1) - 1) % axis.outputs  # It counts within its tile.
            shape[axis.window.axis] += axis.length - axis.reach - last * axis.window.kept_step
            starts[axis.window.axis] += axis.wrapped
        bounded = data.bounded | {x.axis.window.axis for x in cuts}
        copy = padded_copy(replace(data, bounded=bounded), starts, tuple(shape), self._tensors)
        wrapped = frozenset(x.axis.window.axis for x in cuts if x.axis.wrapped)
        return copy, replace(in_copy(data, copy.output.tensor, starts), bounded=wrapped)

    def _whole_and_partial(self, cut: _Cut) -> list[list[tuple[str, Affine]]]:
        """Returns the values of the indices for the whole tiles, and for any last partial one."""
        whole, left = divmod(self._sizes.get(cut.place, 1), cut.axis.outputs)
        if not (whole and left):
            return [[]]
        tile, place = _indices(cut.tile, cut.within)
        partial = [(tile, Affine((), whole)), (place, self._sizes.like(place, left))]
        return [[(tile, self._sizes.like(tile, whole))], partial]
