"""Checks the shapes that each SeeDot operator takes, and builds the nodes that it becomes."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einsmith.ir import Affine
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Node, Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import INT, MAX_ELEMENTS, MAX_RANK, Operator, whole

_ON_INTS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Misuse(Exception):
    """An operator's complaint, to which the caller adds the place."""


def described(tensor: Tensor) -> str:
    if tensor.is_integer:
        return "an int"
    return f"({', '.join(map(str, tensor.shape))})" if tensor.shape else "a scalar"


def require(condition: object, wanted: str, *given: Tensor) -> None:
    if not condition:
        got = f", but got {' and '.join(map(described, given))}" if given else ""
        raise Misuse(wanted + got)


def check_shape(shape: Shape) -> None:
    require(len(shape) <= MAX_RANK, f"a tensor may have {MAX_RANK} axes at most")
    require(all(x > 0 for x in shape), f"the shape {shape} holds no elements")
    size = math.prod(shape)
    require(size <= MAX_ELEMENTS, f"a tensor may have {MAX_ELEMENTS:,} elements at most")


def filled(name: str, shape: Shape, value: float) -> Tensor:
    check_shape(shape)
    return Tensor(name, shape, values=np.broadcast_to(np.float64(value), shape))


@dataclass
class SeeDotBuilder:
    """Collects the nodes of one graph. Each takes the current name and place."""

    nodes: list[Node] = field(default_factory=list)
    name: str = "result"
    place: str = ""

    def add(
        self, what: Operator, inputs: tuple[Tensor, ...], shape: Shape, dtype: DType = FLOAT32
    ) -> Tensor:
        check_shape(shape)
        output = Tensor(self.name, shape, dtype)
        self.nodes.append(Node(self.name, what, inputs, (output,), self.place))
        return output

    def entrywise(self, function: Any, a: Tensor, b: Tensor) -> Tensor:
        if a.is_integer and a.values is not None and b.values is not None:
            value = _ON_INTS[function](int(a.values), int(b.values))
            require(abs(value) < 2**31, "this int needs over 32 bits")
            return whole(value)
        shape = max(a.shape, b.shape, key=len)
        return self.add(op.Elementwise(function), (a, b), shape, a.dtype)

    def binary(self, mark: str, a: Tensor, b: Tensor) -> Tensor:
        if a.is_integer or b.is_integer:
            require(mark in _ON_INTS, f"{mark!r} takes tensors", a, b)
            mixes = f"{mark!r} cannot mix ints and tensors (a real has a point, as in 2.0)"
            require(a.is_integer and b.is_integer, mixes, a, b)
        if mark in _ON_INTS and not (a.shape and b.shape):
            return self.entrywise(mark, a, b)
        if mark in ("+", "-", "<*>"):
            require(a.shape == b.shape and a.shape, f"{mark!r} takes two equal shapes", a, b)
        elif mark in ("<+>", "<->"):
            require(a.shape and b.shape == a.shape[-1:], f"{mark!r} takes (..., c) and (c)", a, b)
        else:
            return self.same_convolution(a, b) if mark == "#" else self.product(mark, a, b)
        return self.entrywise(mark.strip("<>"), a, b)

    def product(self, mark: str, a: Tensor, b: Tensor) -> Tensor:
        fit = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0]
        if mark == "|*|":
            require(fit and b.shape[1] == 1, "'|*|' takes (m, k) and (k, 1)", a, b)
        require(fit, "'*' takes a scalar and a tensor, or (m, k) and (k, n)", a, b)
        (m, k), n = a.shape, b.shape[1]
        product = op.product_of("ik", "kj", "ij", {"i": m, "j": n, "k": k}, a.shape)
        return self.add(product, (a, b), (m, n))

    def same_convolution(self, a: Tensor, filters: Tensor) -> Tensor:
        fit = len(a.shape) == len(filters.shape) == 4 and a.shape[3] == filters.shape[2]
        require(fit, "'#' takes (n, h, w, ci) and (kh, kw, ci, co)", a, filters)
        kh, kw = filters.shape[:2]
        grouped = self.add(op.Reshape(), (filters,), (1, *filters.shape))
        padding = ((kh - 1) // 2, kh // 2, (kw - 1) // 2, kw // 2)
        return self.conv2d(a, grouped, (1, 1), padding, (1, 1), 1)

    def conv2d(
        self,
        a: Tensor,
        filters: Tensor,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
        groups: int,
    ) -> Tensor:
        wanted = (
            f"a convolution in G = {groups} groups takes (n, h, w, G*ci) and (G, kh, kw, ci, co)"
        )
        require(len(a.shape) == 4 and len(filters.shape) == 5, wanted, a, filters)
        (n, h, w, channels), (g, r, s, c, m) = a.shape, filters.shape
        require(groups == g and channels == g * c, wanted, a, filters)
        require(min(stride + dilation) > 0, "strides and dilations must be 1 or more")
        p = (h + padding[0] + padding[1] - dilation[0] * (r - 1) - 1) // stride[0] + 1
        q = (w + padding[2] + padding[3] - dilation[1] * (s - 1) - 1) // stride[1] + 1
        require(min(p, q) > 0, "the filter must fit in the padded image", a, filters)
        row = Affine((("p", stride[0]), ("r", dilation[0])), -padding[0])
        column = Affine((("q", stride[1]), ("s", dilation[1])), -padding[2])
        sizes = dict(zip("npqgmrsc", (n, p, q, g, m, r, s, c), strict=True))
        pixel = ("n", row, column, "g", "c")
        product = op.product_of(pixel, "grscm", "npqgm", sizes, (n, h, w, g, c))
        return self.add(product, (a, filters), (n, p, q, g * m))

    def mbconv(self, a: Tensor, *rest: Any) -> Tensor:
        *parameters, stride, padding = rest
        for stage in range(3):
            filters, multiplier, bias = parameters[3 * stage : 3 * stage + 3]
            if stage == 1:
                is_depthwise = filters.shape[3:] == (1, 1)
                require(is_depthwise, "mbconv's second filter is (ct, kh, kw, 1, 1)", filters)
                a = self.conv2d(a, filters, stride, padding, (1, 1), filters.shape[0])
            else:
                is_pointwise = filters.shape[:3] == (1, 1, 1)
                require(is_pointwise, "mbconv's outer filters are (1, 1, 1, ci, co)", filters)
                a = self.conv2d(a, filters, (1, 1), (0, 0, 0, 0), (1, 1), 1)
            wanted = f"stage {stage + 1} of mbconv takes a multiplier and a bias of ({a.shape[3]})"
            require(multiplier.shape == bias.shape == a.shape[3:], wanted, multiplier, bias)
            a = self.entrywise("*", self.entrywise("+", a, bias), multiplier)
            a = self.function("relu6", a) if stage < 2 else a
        return a

    def function(self, word: Any, a: Tensor) -> Tensor:
        if word == "negate" and a.is_integer:
            return self.entrywise("-", whole(0), a)
        require(not a.is_integer, f"{word} takes a tensor", a)
        if word in ("relu", "relu6"):
            return self.add(op.Clip(0, 6 if word == "relu6" else math.inf), (a,), a.shape)
        if word == "argmax":
            require(a.shape, "argmax takes a tensor with axes", a)
            return self.add(op.ArgMax(), (a,), (), INT)
        if word == "sgn":
            require(a.size == 1, "sgn takes exactly one element", a)
            return self.add(op.Elementwise("positive"), (a,), (), INT)
        if word == "normaliseL2":
            require(len(a.shape) == 4, "normaliseL2 takes (n, h, w, c)", a)
            return self.add(op.NormaliseL2(), (a,), a.shape)
        return self.add(op.Elementwise(word), (a,), a.shape)

    def transposed(self, a: Tensor) -> Tensor:
        require(len(a.shape) == 2, "'^T' takes a matrix", a)
        return self.add(op.Transpose((1, 0)), (a,), a.shape[::-1])

    def reshape(self, a: Tensor, shape: Shape, order: Shape) -> Tensor:
        axes, count = tuple(axis - 1 for axis in order), math.prod(shape)
        is_permutation = sorted(axes) == list(range(len(a.shape)))
        require(is_permutation, f"the order {order} must name each axis once, counting from 1", a)
        require(count == a.size, f"the shape {shape} takes {count} elements", a)
        if axes != tuple(sorted(axes)):
            a = self.add(op.Transpose(axes), (a,), tuple(a.shape[axis] for axis in axes))
        return self.add(op.Reshape(), (a,), shape)

    def reverse(self, a: Tensor, axis: int) -> Tensor:
        require(axis < len(a.shape), f"reversing axis {axis} takes {axis + 1} axes or more", a)
        return self.add(op.Reverse(axis), (a,), a.shape)

    def maxpool(self, a: Tensor, window: Any, padding: Shape = (), stride: Any = None) -> Tensor:
        require(len(a.shape) == 4, "maxpool takes (n, h, w, c)", a)
        if stride is None:
            divides = window and a.shape[1] % window == a.shape[2] % window == 0
            require(divides, f"the window {window} must divide the height and the width", a)
            window = stride = (window, window)
        require(not any(padding), "maxpool's padding must be 0")
        require(min(window + stride) > 0, "windows and strides must be 1 or more")
        pool = op.MaxPool((1, *window, 1), (1, *stride, 1))
        axes = zip(a.shape, pool.window, pool.stride, strict=True)
        shape = tuple((extent - width) // step + 1 for extent, width, step in axes)
        require(min(shape) > 0, f"the window {window} must fit in the image", a)
        return self.add(pool, (a,), shape)

    def index(self, a: Tensor, position: Tensor) -> Tensor:
        require(a.shape, "only a tensor with axes can be indexed", a)
        starts = (position, *[whole(0)] * len(a.shape[1:]))
        return self.add(op.Reshape(), (self.slice(a, starts, (1, *a.shape[1:])),), a.shape[1:])

    def slice(self, a: Tensor, starts: tuple[Tensor, ...], lengths: Shape) -> Tensor:
        _check_block(a, starts, lengths)
        return self.add(op.Slice(), (a, *starts), lengths)

    def update(
        self, a: Tensor, block: Tensor, starts: tuple[Tensor, ...], lengths: Shape
    ) -> Tensor:
        _check_block(a, starts, lengths)
        require(block.shape == lengths, f"this slice takes the shape {lengths}", block)
        return self.add(op.Update(), (a, block, *starts), a.shape)

    def call(self, function: str, arguments: tuple[Tensor, ...]) -> Tensor:
        first = arguments[0]
        are_alike = all(described(x) == described(first) for x in arguments)
        require(are_alike, f"the C function {function} takes arguments of one type", *arguments)
        return self.add(op.UserCall(function), arguments, first.shape, first.dtype)


def _check_block(a: Tensor, starts: tuple[Tensor, ...], lengths: Shape) -> None:
    require(len(starts) == len(a.shape), "a slice takes one bracket for each axis", a)
    for axis, (start, length, extent) in enumerate(zip(starts, lengths, a.shape, strict=True)):
        require(start.is_integer, "an index is an int", start)
        first = 0 if start.values is None else int(start.values)
        span = f"index {first} is" if length == 1 else f"{length} elements from {first} reach"
        outside = f"{span} outside axis {axis} of {described(a)}"
        require(0 <= first <= extent - length, outside)
