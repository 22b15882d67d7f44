"""Checks a convolution's arguments, and expresses each of its three passes as a program.

The input is x[n,g,c,...], the filter w[g,m,c,...] and the output y[n,g,m,...]: the groups have an
axis of their own. A transposed convolution is the input-gradient pass of an ordinary one.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import Any

from einsmith.frontends.workload import Caption, Workload
from einsmith.ir import Access, Affine, Apply, Expression, Program, Statement, Term
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Shape
from einsmith.ir.statements import TOTAL

MAX_SPATIAL_RANK = 16

Padding = tuple[tuple[int, int], ...]


class Pass(StrEnum):
    FORWARD = "forward"
    INPUT_GRAD = "input-grad"
    FILTER_GRAD = "filter-grad"

    @property
    def tensors(self) -> tuple[str, str, str]:
        """Returns the names of the two tensors that the pass reads, then the one that it writes."""
        x, w, y = "xwy"
        return {"forward": (x, w, y), "input-grad": (y, w, x), "filter-grad": (y, x, w)}[self.value]


def pass_named(name: Any) -> Pass:
    try:
        return Pass(str(name).lower().replace("_", "-"))
    except ValueError:
        names = ", ".join(x.value for x in Pass)
        raise ValueError(f"there is no pass {name!r:.80}; the passes are: {names}") from None


@dataclass(frozen=True, slots=True)
class Convolution:
    batch: int
    channels: int
    filters: int
    image: Shape
    window: Shape
    stride: Shape
    dilation: Shape
    padding: Padding
    groups: int = 1
    flip: bool = False

    def __post_init__(self) -> None:
        for what, number in (("input", self.channels), ("output", self.filters)):
            if number % self.groups:
                raise ValueError(
                    f"groups={self.groups} does not divide the {number} {what} channels"
                )
        for axis, (size, reach, pads) in enumerate(
            zip(self.image, self.reach, self.padding, strict=True)
        ):
            if self.window[axis] < 1:
                raise ValueError(f"the window is empty along spatial axis {axis}")
            if reach > size + sum(pads):
                raise ValueError(
                    f"along spatial axis {axis} the window spans {reach} "
                    f"(size {self.window[axis]}, dilation {self.dilation[axis]}), "
                    f"but the padded input only {size + sum(pads)} ({pads[0]} + {size} + {pads[1]})"
                )

    @property
    def reach(self) -> Shape:
        return reach_of(self.window, self.dilation)

    @property
    def output(self) -> Shape:
        axes = zip(self.image, self.padding, self.reach, self.stride, strict=True)
        return tuple((size + sum(pads) - reach) // step + 1 for size, pads, reach, step in axes)

    def shape(self, tensor: str) -> Shape:
        """Returns a tensor's shape as the caller has it, with a batch axis and no group axis."""
        return {
            "x": (self.batch, self.channels, *self.image),
            "w": (self.filters, self.channels // self.groups, *self.window),
            "y": (self.batch, self.filters, *self.output),
        }[tensor]

    def grouped_shape(self, tensor: str) -> Shape:
        shape, at = self.shape(tensor), int(tensor != "w")
        return (*shape[:at], self.groups, shape[at] // self.groups, *shape[at + 1 :])

    @property
    def multiply_adds(self) -> int:
        return prod(self.shape("y")) * prod(self.shape("w")[1:])

    def workload(
        self, which: Pass, dtype: DType, has_bias: bool = False, channels_last: Collection[str] = ()
    ) -> Workload:
        """Returns one pass as a program. `channels_last` names the tensors stored that way."""
        rank = len(self.image)
        places, taps = _index_names("opq", rank), _index_names("trs", rank)
        sizes = {"n": self.batch, "g": self.groups}
        sizes |= {"m": self.filters // self.groups, "c": self.channels // self.groups}
        sizes |= zip((*places, *taps), (*self.output, *self.window), strict=True)
        windows = []
        for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
            step, start = self.dilation[axis], -self.padding[axis][0]
            if self.flip:
                step, start = -step, start + self.reach[axis] - 1
            windows.append(Affine(((place, self.stride[axis]), (tap, step)), start))
        n, g, m, c = map(Affine.of, "ngmc")
        accesses = {
            "x": Access("x", (n, g, c, *windows), dtype, bounded=frozenset(range(3, 3 + rank))),
            "w": Access("w", (g, m, c, *map(Affine.of, taps)), dtype),
            "y": Access("y", (n, g, m, *map(Affine.of, places)), dtype),
        }
        first, second, output = (accesses[name] for name in which.tensors)
        shapes = {name: self.grouped_shape(name) for name in accesses}
        bias = Access("b", output.subscripts[1:3], dtype)
        terms = (Term((first, second)),)
        statements: list[Statement] = []
        epilogue: Expression = TOTAL
        if has_bias:
            shapes["b"] = shapes[output.tensor][1:3]
        if has_bias and which is Pass.INPUT_GRAD:
            pixels = _index_names("dhw", rank)
            sizes |= zip(pixels, self.image, strict=True)
            whole = Access("x", (n, g, c, *map(Affine.of, pixels)), dtype)
            statements.append(Statement(whole, (), bias))
        elif has_bias:
            epilogue = Apply("+", (TOTAL, bias))
        statements.append(Statement(output, terms, epilogue, accumulates=which is Pass.INPUT_GRAD))
        program = Program(tuple(statements), (output.tensor,))
        inputs = (first.tensor, second.tensor, *"b" * has_bias)
        nestings = dict.fromkeys("xy", (2, 1, *range(rank + 2, 2, -1), 0))
        nestings["w"] = (2, *range(rank + 2, 2, -1), 1, 0)
        nestings = {name: nestings[name] for name in channels_last}
        caption = self._caption(which, has_bias)
        return Workload(str(program), program, sizes, inputs, shapes, nestings, caption)

    def _caption(self, which: Pass, has_bias: bool) -> Caption:
        """Returns a title with the settings that are not defaults, and the shapes of the inputs."""
        pads = [before if before == after else (before, after) for before, after in self.padding]
        settings = {
            "stride": (self.stride, 1),
            "padding": (pads, 0),
            "dilation": (self.dilation, 1),
            "groups": ([self.groups], 1),
            "flip": ([self.flip], False),
        }
        words = [
            f"{name}={values[0] if len(set(values)) == 1 else tuple(values)}".replace(" ", "")
            for name, (values, default) in settings.items()
            if set(values) != {default}
        ]
        first, second, written = map(self.shape, which.tensors)
        shapes = (first, second, *[written[1:2]] * has_bias)
        return Caption(" ".join(["conv", which, *words]), shapes)


def _index_names(letters: str, rank: int) -> list[str]:
    if rank <= 3:
        return list(letters[3 - rank :])
    return [f"{letters[1]}{axis}" for axis in range(rank)]


def reach_of(window: Shape, dilation: Shape) -> Shape:
    return tuple((size - 1) * step + 1 for size, step in zip(window, dilation, strict=True))


def whole_number(name: str, given: Any, least: int, limit_bits: int = 40) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {given!r:.80}") from None
    if not least <= number < 1 << limit_bits:
        limit = f"at least {least}" if number < least else f"less than 2^{limit_bits}"
        raise ValueError(f"{name} must be {limit}, not {number}")
    return number


def _entries(name: str, given: Any, rank: int) -> Sequence[Any]:
    """Returns one entry for each axis. A single entry serves them all, as in PyTorch."""
    entries = given if isinstance(given, list | tuple) else [given]
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} has {len(entries)} entries, for {rank} spatial axes")
    return entries if len(entries) == rank else [entries[0]] * rank


def per_axis(name: str, given: Any, rank: int, least: int = 1) -> Shape:
    return tuple(whole_number(name, entry, least) for entry in _entries(name, given, rank))


def padding_of(given: Any, image: Shape, reach: Shape, stride: Shape) -> Padding:
    if not isinstance(given, str):
        pairs = [
            x if isinstance(x, list | tuple) else (x, x)
            for x in _entries("padding", given, len(image))
        ]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"each entry of padding is a number or a pair, not {given!r:.80}")
        return tuple(
            (whole_number("padding", x, 0), whole_number("padding", y, 0)) for x, y in pairs
        )
    if given.lower() not in ("same", "valid"):
        raise ValueError(f"padding must be numbers, 'same' or 'valid', not {given!r:.80}")
    totals = [
        max(0, span - ((size - 1) % step + 1)) if given.lower() == "same" else 0
        for size, span, step in zip(image, reach, stride, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def _split_shapes(x: Shape, w: Shape) -> tuple[int, int, Shape]:
    """Returns the input's batch size, its number of channels and its spatial shape."""
    if not 3 <= len(w) <= MAX_SPATIAL_RANK + 2:
        raise ValueError(
            f"w has shape {w}; it needs two axes of channels and 1 to {MAX_SPATIAL_RANK} of space"
        )
    if len(x) not in (len(w) - 1, len(w)):
        raise ValueError(
            f"x has shape {x}; for w of shape {w} it needs {len(w)} axes, "
            f"or {len(w) - 1} with no batch"
        )
    batch, channels, *image = (1, *x)[-len(w) :]
    return batch, channels, tuple(image)


def convolution_of(
    x: Shape,
    w: Shape,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    flip: Any = False,
) -> Convolution:
    batch, channels, image = _split_shapes(x, w)
    steps, gaps = per_axis("stride", stride, len(image)), per_axis("dilation", dilation, len(image))
    pads = padding_of(padding, image, reach_of(w[2:], gaps), steps)
    groups = whole_number("groups", groups, 1)
    convolution = Convolution(
        batch, channels, w[0], image, w[2:], steps, gaps, pads, groups, bool(flip)
    )
    if w[1] * groups != channels:
        raise ValueError(
            f"x has {channels} channels, but w of shape {w} takes {w[1]} "
            f"in each of {groups} group(s)"
        )
    return convolution


def transposed_convolution_of(
    x: Shape,
    w: Shape,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    flip: Any,
) -> Convolution:
    """Returns the ordinary convolution whose output has the shape `x`."""
    batch, channels, small = _split_shapes(x, w)
    if channels != w[0]:
        raise ValueError(f"x has {channels} channels, but w of shape {w} takes {w[0]}")
    steps, gaps = per_axis("stride", stride, len(small)), per_axis("dilation", dilation, len(small))
    more = per_axis("output_padding", output_padding, len(small), least=0)
    reach, groups = reach_of(w[2:], gaps), whole_number("groups", groups, 1)
    if channels % groups:
        raise ValueError(f"groups={groups} does not divide the {channels} input channels")
    pads = list(padding_of(padding, tuple(map(operator.mul, small, steps)), reach, steps))
    image = []
    for axis, (size, step, extra, (before, after)) in enumerate(
        zip(small, steps, more, pads, strict=True)
    ):
        if extra >= max(step, gaps[axis]):
            raise ValueError(
                f"output_padding={extra} must be less than stride={step} or dilation={gaps[axis]}"
            )
        if isinstance(padding, str) and padding.lower() == "same":
            after -= max(0, step - reach[axis])
        image.append((size - 1) * step + reach[axis] - before - after + extra)
        if image[-1] < 1 or size < 1:
            raise ValueError(
                f"along spatial axis {axis}, an input of {size} gives an output of {image[-1]}"
            )
        # The padding is negative where the last outputs meet no window.
        pads[axis] = (before, after - extra)
    geometry = tuple(image), w[2:], steps, gaps, tuple(pads)
    return Convolution(batch, w[1] * groups, channels, *geometry, groups, bool(flip))
