"""Reproduces how float32 loses a score that is added to a huge mask.

A row that is all hidden is therefore uniform, whereas integers would keep its scores. So a
softmax's input is split into its scores and its masks, and the hidden scores are cleared.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import INFINITY
from einsmith.models.onnx.lowerings.builder import GraphBuilder

_ABSORBING = 2.0**26  # From here on, float32's steps are 8 or more.
_MAX_DEPTH = 16  # This limits the nodes between a mask and its softmax.
_FOLDS = {"+": np.add, "-": np.subtract, "*": np.multiply}


class _Parts(NamedTuple):
    """A tensor as `scores + mask`. None stands for zeros."""

    scores: Tensor | None
    mask: Tensor | None = None
    hidden: Tensor | None = None  # It is 1 or more where the mask is huge, and else 0.
    absorbs: bool = False  # If so, a mask was added to scores, and did not just replace them.


def as_in_float32(build: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns what a softmax over those axes should read in place of `x`."""
    scores, mask, hidden, absorbs = _MaskSplitter(build).parts(x, 0)
    if not (absorbs and scores and mask and hidden):
        return x
    if hidden.values is not None:
        is_whole_row = np.broadcast_to(hidden.values, x.shape).all(axis=tuple(axes))
        if not is_whole_row.any():
            return x
    shown = build.opposite(hidden if hidden.values is None else build.constant(hidden.values > 0))
    return build.apply("+", build.apply("*", scores, shown), mask)


class _MaskSplitter:
    def __init__(self, build: GraphBuilder) -> None:
        self._build = build
        self._known: dict[Tensor, _Parts] = {}

    def parts(self, x: Tensor, depth: int) -> _Parts:
        if x not in self._known:
            self._known[x] = self._split(x, depth) or _Parts(x)
        return self._known[x]

    def _split(self, x: Tensor, depth: int) -> _Parts | None:
        """Splits a tensor into scores and a mask, or returns None if it has no mask."""
        build = self._build
        if x.values is not None:
            if not (is_huge := abs(x.values) >= _ABSORBING).any():
                return None
            # A row of infinities has no softmax, so they need not clear anything.
            parts = x.values * ~is_huge, x.values * is_huge, is_huge & (abs(x.values) < INFINITY)
            scores, mask, hidden = (build.constant(y, x.name) if y.any() else None for y in parts)
            return _Parts(scores, mask, hidden)
        if not (node := build.makers.get(x)) or depth > _MAX_DEPTH:
            return None
        what = node.operator
        function = what.function if isinstance(what, op.Elementwise) else ""
        if not (function in _FOLDS or isinstance(what, op.Reshape | op.Transpose)):
            return None
        split = [self.parts(y, depth + 1) for y in node.inputs]
        if not any(y.mask for y in split):
            return None
        if isinstance(what, op.Reshape):
            return self._viewed(split[0], node.inputs[0], partial(build.reshaped, shape=x.shape))
        if isinstance(what, op.Transpose):
            return self._viewed(split[0], node.inputs[0], partial(build.transposed, axes=what.axes))
        a, b = split
        if function == "*":
            masked, factor = (a, node.inputs[1]) if a.mask else (b, node.inputs[0])
            return None if a.mask and b.mask else self._scaled(masked, factor)
        meets = bool((a.scores and b.hidden) or (b.scores and a.hidden))
        return _Parts(
            self._joined(function, a.scores, b.scores),
            self._joined(function, a.mask, b.mask),
            self._joined("+", a.hidden, b.hidden),
            a.absorbs or b.absorbs or (meets and x not in build.selections),
        )

    def _joined(self, function: str, a: Tensor | None, b: Tensor | None) -> Tensor | None:
        if not (a and b):
            if function == "*":
                return None
            is_negated = b and function == "-"
            return self._joined("*", b, self._build.constant(-1)) if is_negated else a or b
        if a.values is None or b.values is None:
            return self._build.apply(function, a, b)
        return self._build.constant(_FOLDS[function](a.values, b.values), a.name)

    def _scaled(self, parts: _Parts, factor: Tensor) -> _Parts:
        build = self._build
        if factor.values is not None:
            size = build.constant(factor.values != 0)
        else:
            size = factor if build.is_unsigned(factor) else build.magnitude(factor)
        scores, mask = (self._joined("*", y, factor) for y in (parts.scores, parts.mask))
        return _Parts(scores, mask, self._joined("*", parts.hidden, size), parts.absorbs)

    def _viewed(self, parts: _Parts, source: Tensor, view: Callable[[Tensor], Tensor]) -> _Parts:
        def viewed(x: Tensor | None) -> Tensor | None:
            if x and x.size < source.size:
                x = self._joined("*", x, self._build.filled(source.shape, 1))
            return x and view(self._build.reshaped(x, source.shape))

        return _Parts(viewed(parts.scores), viewed(parts.mask), viewed(parts.hidden), parts.absorbs)
