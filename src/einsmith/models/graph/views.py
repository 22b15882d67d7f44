"""Describes which part of its inputs each part of an operator's output depends on."""

from typing import NamedTuple

from einsmith.ir.layouts import Shape


class AxisReach(NamedTuple):
    """Position `p` depends on the positions from `scale * p + low` to `scale * p + high`."""

    scale: int = 1
    low: int = 0
    high: int = 0

    def through(self, outer: "AxisReach") -> "AxisReach":
        """Returns the reach of something that reads these positions as `outer` does."""
        low, high = self.scale * outer.low + self.low, self.scale * outer.high + self.high
        return AxisReach(self.scale * outer.scale, low, high)


class AxisSource(NamedTuple):
    """The axis of an input that an axis of the output follows."""

    axis: int
    reach: AxisReach = AxisReach()
    # If so, the output is right but for a factor that is known at the axis's end, as in an online
    # softmax (Milakov and Gimelshein, 2018). A sum over the axis can apply that factor afterwards.
    is_online: bool = False


class InputView(NamedTuple):
    """An input, reshaped to `shape`. An axis that no source names may be needed whole."""

    shape: Shape
    sources: tuple[AxisSource | None, ...]  # There is one for each axis of the output.
    is_linear: bool = False  # If so, a factor on this input could be applied to the output instead.
    is_deferred: bool = False  # If so, it is such a factor, for the axes that have no source.


def broadcast_view(shape: Shape, output: Shape, is_linear: bool = False) -> InputView:
    """Returns the view in which axes of equal extent, counted from the last, follow each other."""
    axes = zip(range(len(shape) - len(output), len(shape)), output, strict=True)
    sources = (AxisSource(at) if at >= 0 and shape[at] == extent else None for at, extent in axes)
    return InputView(shape, tuple(sources), is_linear)
