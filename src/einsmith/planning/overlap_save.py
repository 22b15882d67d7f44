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

import numpy as np

from einsmith.integers import ceil_div, round_up
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.ir.dtypes import summed_in
from einsmith.planning.fft_tiles import LINES_TOGETHER, FftAxis, FftTiles, Sharing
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


def _joined(*parts: Affine) -> Affine:
    return Affine(sum((x.terms for x in parts), ()), sum(x.offset for x in parts))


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
            if constant:
                spectrum, node = substitute_in(constant, outer), NOTHING
            else:
                spectrum, node = self._filter_spectrum(substitute_in(weights, outer))

            def for_data(inner: Tile) -> PlanNode:
                return in_order(self._block(outer | inner, spectrum))

            return in_order([node, self._loop(tiles.data_blocks, for_data, Sharing.DATA)])

        return self._loop(tiles.filter_blocks, for_filters, Sharing.FILTERS)

    def _loop(
        self, blocks: dict[str, int], body: Callable[[Tile], PlanNode], what: Sharing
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
        padded = self._declared(weights, others + self._points, "padded")
        places = {
            point: line(Affine.of(x.window.summed), -step, (x.reach - 1) * (step > 0))
            for point, x in zip(self._points, self._axes, strict=True)
            for step in [x.window.summed_step]
        }
        copy = Statement(substitute_in(padded, places), (Term((weights,)),))
        spectrum, transforms = self._forward(padded, sqrt(prod(x.length for x in self._axes)))
        return spectrum, in_order([self._launch(clearing(padded)), self._launch(copy), transforms])

    def _forward(self, source: Access, scale: float = 1) -> tuple[Access, PlanNode]:
        others = [index for index in source.indices if index not in self._points]
        spectrum = self._declared(source, others + self._frequencies, "spectrum")
        source = substitute_in(
            source, dict(zip(self._points[:-1], map(Affine.of, self._frequencies), strict=False))
        )
        name = "fft" if self._dtype.kind == "c" else "rfft"
        nodes = [
            self._transform(
                name, source, spectrum, self._points[-1], self._frequencies[-1], scale=scale
            )
        ]
        nodes += [self._transform("fft", spectrum, spectrum, x, x) for x in self._frequencies[:-1]]
        return spectrum, in_order(nodes)

    def _transform(
        self, name: str, source: Access, into: Access, *along: str, scale: float = 1
    ) -> PlanNode:
        """Outside a parallel loop, the threads share the lines."""
        step = Transform(into, (Term((source,), scale),), function=name, along=along)
        others = [index for index in into.indices if index not in along]
        index, traits = (
            max(others, key=self._sizes.__getitem__, default=""),
            self._loops.target.traits,
        )
        block = round_up(ceil_div(self._sizes.get(index, 1), traits.threads), LINES_TOGETHER)
        points = prod(self._sizes[x] for x in source.indices)
        if block >= self._sizes.get(index, 1) or points < traits.launch_cycles / traits.threads:
            return Library(step, LibraryReason.FFT)
        return self._loops.parallel(
            {index: block},
            lambda tile: Library(substituted(step, tile), LibraryReason.FFT),
            may_call_python=True,
        )

    def _block(self, tile: Tile, of_filter: Access) -> Iterator[PlanNode]:
        """Yields the steps for one block. A block that is not finite is summed again, directly."""
        statement, sizes, axes = substituted(self._statement, tile), self._sizes, self._axes
        data, weights = statement.factors[self._at], statement.factors[1 - self._at]
        places = [tile.get(x.window.kept, Affine.of(x.window.kept)).terms for x in axes]
        names = [terms[0][0] if terms else "" for terms in places]
        counts = [sizes.get(name, 1) for name in names]
        numbers = [
            sizes.like("tile", ceil_div(n, x.outputs)) for n, x in zip(counts, axes, strict=True)
        ]
        within = [sizes.like("j", min(n, x.outputs)) for n, x in zip(counts, axes, strict=True)]
        firsts = [line(number, x.outputs, 0) for number, x in zip(numbers, axes, strict=True)]

        starts = [subscript.range(sizes)[0] for subscript in data.subscripts]
        inside = in_copy(data, "", starts)
        tiled = substitute_in(inside, dict(zip(names, firsts, strict=True)))
        subscripts = list(tiled.subscripts)
        for x, point in zip(axes, self._points, strict=True):
            terms = [term for term in subscripts[x.window.axis].terms if term[0] not in self._taps]
            subscripts[x.window.axis] = Affine((*terms, (point, 1)))
        shape = tuple(subscript.range(sizes)[1] + 1 for subscript in subscripts)
        bounded = data.bounded | {x.window.axis for x in axes}
        copy = padded_copy(replace(data, bounded=bounded), starts, shape, self._tensors)
        yield self._launch(copy)
        of_data, transforms = self._forward(
            Access(copy.output.tensor, tuple(subscripts), data.dtype)
        )
        yield transforms

        term = Term((of_data, of_filter))
        kept = [x for x in statement.output.indices if x in term.indices] + _indices(*numbers)
        spectrum = self._declared(statement.output, kept + self._frequencies, "spectrum")
        yield self._launch(Statement(spectrum, (term,)))
        valid = [
            line(j, x.window.kept_step, x.reach - 1) for j, x in zip(within, axes, strict=True)
        ]
        for frequency, rows in zip(self._frequencies[:-1], valid, strict=False):
            yield self._transform("ifft", spectrum, spectrum, frequency, frequency)
            spectrum = substitute_in(spectrum, {frequency: rows})
        last = self._points[-1]
        circular = self._declared(statement.output, [*kept, *_indices(*within[:-1]), last], "tiles")
        name = "ifft" if self._dtype.kind == "c" else "irfft"
        yield self._transform(name, spectrum, circular, self._frequencies[-1], last)

        results = substitute_in(circular, {last: valid[-1]})
        in_tiles = dict(zip(names, map(_joined, firsts, within), strict=True))
        direct = substitute_in(replace(inside, tensor=copy.output.tensor), in_tiles)
        redone = Deferred((Statement(results, (Term((direct, weights)),)),))
        yield When((circular.tensor,), NOTHING, redone)
        finish = substituted(replace(statement, terms=(Term((results,)),), guard=None), in_tiles)
        for parts in product(*map(self._whole_and_partial, axes, counts, numbers, within)):
            yield self._launch(substituted(finish, dict(x for part in parts for x in part)))

    def _whole_and_partial(
        self, axis: FftAxis, count: int, number: Affine, within: Affine
    ) -> list[list[tuple[str, Affine]]]:
        """Returns the values of the indices for the whole tiles, and for any last partial one."""
        whole, left = divmod(count, axis.outputs)
        if not (whole and left):
            return [[]]
        tile, place = _indices(number, within)
        partial = [(tile, Affine((), whole)), (place, self._sizes.like(place, left))]
        return [[(tile, self._sizes.like(tile, whole))], partial]
