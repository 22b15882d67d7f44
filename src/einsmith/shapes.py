"""The sizes of matrix products and convolutions, for planning kernels and buffers. All public."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from einsmith.frontends.convolution import (
    Convolution,
    Pass,
    convolution_of,
    pass_named,
    whole_number,
)

__all__ = ["ConvShape", "GemmShape", "MatrixShape"]

_MODES = ("cross-correlation", "convolution")


def _choice(name: str, given: Any, choices: Sequence[str]) -> str:
    spelled = str(given).lower().replace("_", "-")
    if spelled not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r:.80}")
    return spelled


class MatrixShape(NamedTuple):
    rows: int
    columns: int

    @property
    def size(self) -> int:
        """Returns its elements, which is also the stride between the matrices of a packed batch."""
        return self.rows * self.columns

    def leading_dimension(self, layout: str = "row-major") -> int:
        is_by_rows = _choice("layout", layout, ("row-major", "column-major")) == "row-major"
        return self.columns if is_by_rows else self.rows


@dataclass(frozen=True)
class GemmShape:
    """`batch_count` products of an m x k matrix and a k x n one."""

    m: int
    n: int
    k: int
    batch_count: int = 1
    split_k_slices: int = 1

    def __post_init__(self) -> None:
        for name in ("m", "n", "k", "batch_count"):
            whole_number(name, getattr(self, name), 0, limit_bits=63)
        if whole_number("split_k_slices", self.split_k_slices, 1) > max(self.k, 1):
            raise ValueError(f"k={self.k} cannot be split into {self.split_k_slices} slices")

    @property
    def a(self) -> MatrixShape:
        return MatrixShape(self.m, self.k)

    @property
    def b(self) -> MatrixShape:
        return MatrixShape(self.k, self.n)

    @property
    def c(self) -> MatrixShape:
        return MatrixShape(self.m, self.n)

    @property
    def multiply_adds(self) -> int:
        return self.batch_count * self.m * self.n * self.k

    def k_slices(self) -> list[range]:
        """Their lengths differ by 1 at most."""
        count = self.split_k_slices
        return [range(self.k * at // count, self.k * (at + 1) // count) for at in range(count)]


class ConvShape:
    """A convolution, from its tensors' shapes and the arguments that `einsmith.conv` takes."""

    def __init__(
        self,
        input_shape: Sequence[int],
        filter_shape: Sequence[int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        mode: str = "cross-correlation",
        layout: str = "channels-first",
        split_k_slices: int = 1,
    ) -> None:
        self.mode = _choice("mode", mode, _MODES)
        self.layout = _choice("layout", layout, ("channels-first", "channels-last"))
        self.split_k_slices = whole_number("split_k_slices", split_k_slices, 1)
        self.input_shape = tuple(whole_number("input_shape", x, 0) for x in input_shape)
        self.filter_shape = tuple(whole_number("filter_shape", x, 0) for x in filter_shape)
        if len(self.input_shape) != len(self.filter_shape) or len(self.input_shape) < 3:
            raise ValueError(
                f"the shapes {self.input_shape} and {self.filter_shape} must have equal numbers of "
                "axes: a batch or filters, channels, and some of space"
            )
        x, w = (
            (shape[0], shape[-1], *shape[1:-1]) if self.layout == "channels-last" else shape
            for shape in (self.input_shape, self.filter_shape)
        )
        if x[1] != w[1] * whole_number("groups", groups, 1):
            raise ValueError(
                f"the input {self.input_shape} has {x[1]} channels, but the filters "
                f"{self.filter_shape} take {w[1]} in each of {groups} group(s)"
            )
        self._convolution: Convolution = convolution_of(x, w, stride, padding, dilation, groups)
        self.stride, self.dilation = self._convolution.stride, self._convolution.dilation
        self.padding, self.groups = self._convolution.padding, self._convolution.groups

    @property
    def output_size(self) -> tuple[int, ...]:
        """Returns the output's extents along the spatial axes."""
        return self._convolution.output

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, filters, *size = self._convolution.shape("y")
        return (
            (batch, *size, filters) if self.layout == "channels-last" else (batch, filters, *size)
        )

    @property
    def multiply_adds(self) -> int:
        return self._convolution.multiply_adds

    def implicit_gemm(self, which: str = "forward") -> GemmShape:
        """Returns a product for each group, for "forward", "input-grad" or "filter-grad"."""
        x = self._convolution
        filters, channels, taps = x.filters // x.groups, x.channels // x.groups, prod(x.window)
        outputs = x.batch * prod(x.output)
        m, n, k = {
            Pass.FORWARD: (outputs, filters, taps * channels),
            Pass.INPUT_GRAD: (x.batch * prod(x.image), channels, taps * filters),
            Pass.FILTER_GRAD: (filters, taps * channels, outputs),
        }[pass_named(which)]
        return GemmShape(m, n, k, x.groups, self.split_k_slices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConvShape) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._convolution)

    def __repr__(self) -> str:
        names = ("stride", "padding", "dilation", "groups", "mode", "layout", "split_k_slices")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"ConvShape({self.input_shape}, {self.filter_shape}, {options})"
