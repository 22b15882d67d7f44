"""Chooses the kernels that can run a layer on a chip."""

from collections.abc import Iterator

from einsmith.micro.chips import Chip
from einsmith.micro.layers import dsp
from einsmith.micro.layers.blocked import blocked_kernel
from einsmith.micro.layers.depthwise import PLANE_PIXELS, depthwise_kernel
from einsmith.micro.layers.kernels import LayerKernel, plain_kernel
from einsmith.micro.layers.sums import obstacle_in, with_constants_folded
from einsmith.models.graph import Node
from einsmith.models.graph.integer import Int8Convolution


def _fast_kernels(layer: Int8Convolution, chip: Chip) -> Iterator[LayerKernel]:
    if layer.groups == layer.channels > 1:
        for pixels in (PLANE_PIXELS, PLANE_PIXELS // 3, 1):
            yield depthwise_kernel(layer, chip, pixels)
        return
    is_near = (dsp.LANES - 1) * layer.filters <= dsp.FARTHEST_OFFSET
    has_pixels = layer.y.outputs * layer.x.outputs > 1
    if chip.kernels == "dsp" and is_near and has_pixels and layer.groups == 1:
        yield dsp.tiled_kernel(layer)
    for halvings in range(chip.tile_pixels.bit_length()):
        yield blocked_kernel(layer, chip, chip.tile_pixels >> halvings)


def kernels_for(node: Node, chip: Chip, notes: list[str]) -> Iterator[LayerKernel]:
    """Yields the fastest kernel, and then slower ones that need less scratch memory."""
    if chip.kernels != "plain" and isinstance(node.operator, Int8Convolution):
        layer = with_constants_folded(node.operator)
        if obstacle := obstacle_in(layer):
            notes.append(f"{node.place}, {node.name}, runs in slower plain loops, since {obstacle}")
        else:
            yield from _fast_kernels(layer, chip)
    yield plain_kernel(node)


def kernel_for(node: Node, chip: Chip, notes: list[str]) -> LayerKernel:
    return next(kernels_for(node, chip, notes))
