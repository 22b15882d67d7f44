"""Chooses a kernel in plain C loops for each integer operator."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from einsmith.integers import round_up
from einsmith.ir.dtypes import Array
from einsmith.micro.program.placement import WORD
from einsmith.models.graph import Node, integer
from einsmith.models.graph.integer import WindowAxis, steps_of


@dataclass(frozen=True)
class LayerKernel:
    template: str
    # The template needs these beside the layer.
    facts: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Array] = field(default_factory=dict)
    scratch_words: int = 0
    # The output may overlap an input that is read no more, if it starts exactly this far before it.
    lead: int | None = None


class StridedLoop(NamedTuple):
    extent: int
    steps: tuple[int, ...]  # There is one for each array.


def loops_over(shape: tuple[int, ...], *steps: tuple[int, ...]) -> list[StridedLoop]:
    """Returns as few loops as will do, by merging neighbouring axes where every array allows."""
    loops: list[StridedLoop] = []
    for count, *inner in zip(shape, *steps, strict=True):
        if loops and loops[-1].steps == tuple(count * x for x in inner):
            count *= loops.pop().extent
        if count > 1:
            loops.append(StridedLoop(count, tuple(inner)))
    return loops


def lead_of(y: WindowAxis, x: WindowAxis, channels: int, filters: int, gathered: int = 0) -> int:
    """Returns how far the output must start before the input that it overwrites.

    Pixels are written in order, perhaps after the windows of several are gathered.
    """
    rows, columns = (np.maximum(np.arange(a.outputs) * a.stride - a.padding, 0) for a in (y, x))
    firsts = np.add.outer(rows * x.extent, columns).ravel() * channels
    still_read = np.minimum.accumulate(firsts[::-1])[::-1]
    written = (np.arange(len(firsts)) + (not gathered)) * filters
    return round_up(int((written - still_read)[:: gathered or 1].max(initial=0)), WORD)


def _convolution(layer: integer.Int8Convolution) -> LayerKernel:
    factor = layer.requantize.factor
    tables: dict[str, Array] = {"weights": layer.weights.astype(np.int8)}
    tables["biases"] = layer.bias.astype(np.int32)
    is_uniform = not (np.ptp(factor.multiplier) or np.ptp(factor.exponent))
    if not is_uniform:
        tables["multipliers"] = factor.multiplier.astype(np.int32)
        tables["exponents"] = factor.exponent.astype(np.int8)
    lead = lead_of(layer.y, layer.x, layer.channels, layer.filters)
    return LayerKernel("convolution", {"is_uniform": is_uniform}, tables, lead=lead)


def _reduce(layer: integer.Reduce, shape: tuple[int, ...]) -> LayerKernel:
    kept = tuple(1 if at in layer.axes else x for at, x in enumerate(shape))
    reduced = tuple(x if at in layer.axes else 1 for at, x in enumerate(shape))
    outer, inner = (loops_over(x, steps_of(shape)) for x in (kept, reduced))
    return LayerKernel("reduce", {"outer": outer, "inner": inner, "count": int(np.prod(reduced))})


def _arithmetic(node: Node) -> LayerKernel:
    shape = np.broadcast_shapes(*(x.shape for x in node.inputs))
    shapes = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in node.inputs]
    steps = [tuple(step * (n > 1) for n, step in zip(x, steps_of(x), strict=True)) for x in shapes]
    return LayerKernel("arithmetic", {"loops": loops_over(shape, *steps)}, lead=0)


def plain_kernel(node: Node) -> LayerKernel:
    shape = node.inputs[0].shape
    match layer := node.operator:
        case integer.Int8Convolution():
            return _convolution(layer)
        case integer.Pool():
            return LayerKernel("pool", lead=lead_of(layer.y, layer.x, shape[3], shape[3]))
        case integer.Reduce():
            return _reduce(layer, shape)
        case integer.Arithmetic():
            return _arithmetic(node)
        case integer.LookupTable(levels):
            return LayerKernel("table", tables={"levels": levels.astype(np.int8)}, lead=0)
        case integer.Softmax(exponentials):
            return LayerKernel("softmax", tables={"powers": exponentials.astype(np.int32)}, lead=0)
        case integer.Rearrange(blocks):
            nests = [loops_over(x.shape, x.source_steps, x.target_steps) for x in blocks]
            return LayerKernel("rearrange", {"nests": nests})
    raise ValueError(f"{node.place} has no kernel")
