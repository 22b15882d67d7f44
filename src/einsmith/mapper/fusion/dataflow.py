"""Says which tensors each layer reads and writes, and how its indices run over them.

Only a layer's output, an input or a parameter is stored. The work between layers is done as a layer
reads, or, where branches meet, as the last of them writes.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from einsmith.ir import Access, Affine, Sizes
from einsmith.ir.layouts import Shape
from einsmith.mapper.layers import NetworkLayer
from einsmith.models.graph.views import AxisReach, InputView

OUTPUT, RESIDUAL = "output", "residual"  # A use is one of these, or else a factor's position.
_POINT = AxisReach()


class AxisDigit(NamedTuple):
    """A digit of the positions in some view of a stored tensor, which is a digit of one axis too.

    It takes `extent` values, which are `place` apart in the view and `unit` apart on the `axis`.
    One with a `reach` is a whole axis of both.
    """

    place: int
    extent: int
    axis: int
    unit: int = 1
    reach: AxisReach | None = None
    is_online: bool = False

    def within(self, low: int, high: int) -> "AxisDigit | None":
        """Returns the part of it that lies between two places, if that is a digit too."""
        top = self.place * self.extent
        start, end = max(self.place, low), min(top, high)
        pairs = ((start, self.place), (start, low), (end, start), (top, end), (high, end))
        if end <= start or any(x % y for x, y in pairs):
            return None
        if self.reach and (start, end) != (self.place, top):
            return None
        return self._replace(place=start, extent=end // start, unit=self.unit * start // self.place)


@dataclass(eq=False)
class StoredTensor:
    name: str
    shape: Shape
    ready: int = -1  # It exists once the layer with this number has run.
    is_produced: bool = False  # If so, it is that layer's output.
    is_exported: bool = False  # If so, something needs it in the outermost memory.
    # These are the sets of branches that its readers see added to it. Only one can be stored.
    versions: set[frozenset["TensorUse"]] = field(default_factory=set)


class TensorUse(NamedTuple):
    tensor: StoredTensor
    kind: str | int
    links: tuple[tuple[str, AxisDigit], ...]  # Each is a digit of one of the layer's indices.


@dataclass(frozen=True)
class DerivedTensor:
    """Something that is worked out from one stored tensor, with the digits that pass through."""

    tensor: StoredTensor
    size: int
    digits: tuple[AxisDigit, ...]
    residuals: frozenset[TensorUse] = frozenset()

    def by_axis(self, shape: Shape) -> list[list[AxisDigit]]:
        """Returns the digits of each axis of a view, with their places along that axis."""
        axes, stride = [], 1
        for extent in reversed(shape):
            parts = (x.within(stride, stride * extent) for x in self.digits)
            axes.append([x._replace(place=x.place // stride) for x in parts if x])
            stride *= extent
        return axes[::-1] if stride == self.size else [[] for _ in shape]


class ViewedTensor(NamedTuple):
    """A factor or the output of a layer, in the shape in which its statement sees it."""

    shape: Shape
    subscripts: tuple[Affine | None, ...]  # Along an axis with none, the factor repeats.


def touched_by(access: Access, sizes: Sizes) -> ViewedTensor:
    """Returns the view of a tensor that ends where the access does."""
    return ViewedTensor(tuple(x.range(sizes)[1] + 1 for x in access.subscripts), access.subscripts)


class Dataflow:
    """Records a network's steps in order. `uses` has each layer's factors, output and residuals."""

    def __init__(self) -> None:
        self.layers: list[NetworkLayer] = []
        self.uses: list[list[TensorUse]] = []
        self._output_indices: list[list[str | None]] = []

    def given(self, name: str, shape: Shape, ready: int = -1) -> DerivedTensor:
        strides = (prod(shape[at + 1 :]) for at in range(len(shape)))
        digits = tuple(map(AxisDigit, strides, shape, range(len(shape))))
        return DerivedTensor(StoredTensor(name, shape, ready), prod(shape), digits)

    def export(self, value: DerivedTensor) -> None:
        value.tensor.is_exported = True
        self._read(value)

    def through_dram(
        self, name: str, shape: Shape, reads: Iterable[DerivedTensor]
    ) -> DerivedTensor:
        """Returns the result of work that cannot be done on the way into or out of a layer."""
        ready = -1
        for value in reads:
            self.export(value)
            ready = max(ready, value.tensor.ready)
        return self.given(name, shape, ready)

    def product(
        self,
        layer: NetworkLayer,
        name: str,
        reads: Sequence[DerivedTensor],
        views: Sequence[ViewedTensor],
    ) -> DerivedTensor:
        """Adds a layer. `views` has its factors' and then its output's."""
        result = self.given(name, views[-1].shape, len(self.layers))
        result.tensor.is_produced = True
        for value in reads:
            self._read(value)
        kinds: list[str | int] = [*range(len(reads)), OUTPUT]
        uses = zip((*reads, result), kinds, views, strict=True)
        self.uses.append([TensorUse(x.tensor, kind, _links(layer, x, y)) for x, kind, y in uses])
        self._output_indices.append([x.index if x else None for x in views[-1].subscripts])
        self.layers.append(layer)
        return result

    def between(
        self, name: str, shape: Shape, reads: Sequence[tuple[DerivedTensor, InputView | None]]
    ) -> DerivedTensor:
        """Adds work that is no product. An input with no view is needed whole."""
        size = prod(shape)
        branches: dict[StoredTensor, list[DerivedTensor]] = defaultdict(list)
        for value, view in sorted(reads, key=lambda x: bool(x[1] and x[1].is_deferred)):
            if not (reads[1:] and _is_like_a_bias(value, view, size)):
                passed, earlier = _passed(value, view, shape), branches[value.tensor]
                if view and view.is_deferred and earlier:
                    passed = _deferred(passed, view, earlier[0].by_axis(shape), shape)
                earlier.append(passed)
        *others, last = sorted(map(_joined, branches.values()), key=lambda x: x.tensor.ready) or [
            self.given(name, shape)
        ]
        own = [(value.size, view) for value, view in reads if value.tensor is last.tensor]
        is_larger = size > max((n for n, _ in own), default=size)
        is_merged = last.tensor.is_produced and all(
            x.tensor.ready < last.tensor.ready for x in others
        )
        if (others and (is_larger or not is_merged)) or (is_larger and not all(x for _, x in own)):
            return self.through_dram(name, shape, (value for value, _ in reads))
        residuals = {self._residual(x, last) for x in others}
        return replace(last, residuals=last.residuals | residuals)

    def _residual(self, branch: DerivedTensor, owner: DerivedTensor) -> TensorUse:
        self._read(branch)
        indices, links = self._output_indices[owner.tensor.ready], []
        for own in (x for x in owner.digits if not x.reach and not x.is_online):
            for digit in branch.digits:
                part = digit.within(own.place, own.place * own.extent)
                if part and not part.is_online and (index := indices[own.axis]):
                    links.append((index, part._replace(place=own.unit * part.place // own.place)))
        return TensorUse(branch.tensor, RESIDUAL, tuple(links))

    def _read(self, value: DerivedTensor) -> None:
        value.tensor.versions.add(value.residuals)
        for use in sorted(value.residuals, key=lambda x: (x.tensor.name, str(x.links))):
            if use not in (uses := self.uses[value.tensor.ready]):
                uses.append(use)


def _is_like_a_bias(value: DerivedTensor, view: InputView | None, size: int) -> bool:
    """Tells whether an input is smaller than a result, without being a part of it."""
    is_spread = not view or prod(view.shape[x.axis] for x in view.sources if x) == value.size
    return value.tensor.ready < 0 and value.size < size and is_spread


def _links(
    layer: NetworkLayer, value: DerivedTensor, view: ViewedTensor
) -> tuple[tuple[str, AxisDigit], ...]:
    links, kept = [], layer.statement.kept
    for subscript, extent, digits in zip(
        view.subscripts, view.shape, value.by_axis(view.shape), strict=True
    ):
        if subscript and (index := subscript.index) and layer.sizes[index] == extent:
            links += [(index, x) for x in digits if not (x.is_online and index in kept)]
        elif subscript and (window := window_in(subscript, kept, layer.sizes)):
            index, reach = window
            moved = _reaching(value.tensor, digits, extent, reach, layer.sizes[index])
            links += [(index, x) for x in moved]
    return tuple(links)


def window_in(subscript: Affine, kept: Sequence[str], sizes: Sizes) -> tuple[str, AxisReach] | None:
    """Returns the one kept index of a subscript, with what the other indices make it reach."""
    places = [(x, step) for x, step in subscript.terms if x in kept]
    if len(places) != 1 or places[0][1] < 1:
        return None
    taps = Affine(tuple(x for x in subscript.terms if x not in places), subscript.offset)
    return places[0][0], AxisReach(places[0][1], *taps.range(sizes))


def _reaching(
    tensor: StoredTensor, digits: list[AxisDigit], before: int, reach: AxisReach, after: int
) -> list[AxisDigit]:
    """Returns the digits of an axis of `after` positions that reach into one of `before`."""
    if reach == _POINT and before == after:
        return digits
    return [
        x._replace(extent=after, reach=(x.reach or _POINT).through(reach))
        for x in digits
        if x.extent == before and (x.reach or before == tensor.shape[x.axis]) and not x.is_online
    ]


def _passed(value: DerivedTensor, view: InputView | None, shape: Shape) -> DerivedTensor:
    digits = []
    if view:
        axes = value.by_axis(view.shape)
        for at, source in enumerate(view.sources):
            if not source:
                continue
            own = [x for x in axes[source.axis] if view.is_linear or not x.is_online]
            own = _reaching(value.tensor, own, view.shape[source.axis], source.reach, shape[at])
            for x in own:
                is_online = x.is_online or source.is_online
                digits.append(
                    x._replace(place=x.place * prod(shape[at + 1 :]), is_online=is_online)
                )
    return replace(value, size=prod(shape), digits=tuple(digits))


def _deferred(
    total: DerivedTensor, view: InputView, axes: list[list[AxisDigit]], shape: Shape
) -> DerivedTensor:
    """Lets what a total scales pass its digits on, online, along the axes that the total lacks."""
    more = (
        x._replace(place=x.place * prod(shape[at + 1 :]), is_online=True)
        for at, source in enumerate(view.sources)
        for x in axes[at]
        if not source and not x.reach
    )
    return replace(total, digits=(*total.digits, *more))


def _joined(values: Sequence[DerivedTensor]) -> DerivedTensor:
    """Keeps the digits that pass through all of several values of one stored tensor."""
    digits = values[0].digits
    for other in values[1:]:
        digits = tuple(z for x in digits for y in other.digits if (z := _in_both(x, y)))
    residuals = frozenset().union(*(x.residuals for x in values))
    return replace(values[0], digits=digits, residuals=residuals)


def _in_both(first: AxisDigit, second: AxisDigit) -> AxisDigit | None:
    x = first.within(second.place, second.place * second.extent)
    y = second.within(first.place, first.place * first.extent)
    if not x or not y or x[:4] != y[:4]:
        return None
    x = x._replace(is_online=x.is_online or y.is_online)
    if x.reach == y.reach:
        return x
    a, b = x.reach or _POINT, y.reach or _POINT
    reach = AxisReach(a.scale, min(a.low, b.low), max(a.high, b.high))
    return x._replace(reach=reach) if a.scale == b.scale else None
