"""Lists the calls that run an int8 graph, and places their tensors in the arena."""

import math
from typing import NamedTuple

from einsmith.micro.chips import Chip
from einsmith.micro.layers.dsp import dsp_kernel
from einsmith.micro.layers.kernels import LayerKernel, plain_kernel
from einsmith.micro.loops.lowering import MAX_OPERATIONS
from einsmith.micro.loops.placement import WORD, Arena, ArenaBlock, packed
from einsmith.micro.loops.values import FlatArray
from einsmith.models.graph import Graph, Node, Tensor, integer
from einsmith.models.graph import operators as op


class KernelCall(NamedTuple):
    node: Node
    kernel: LayerKernel
    inputs: tuple[FlatArray, ...]
    output: FlatArray
    scratch: FlatArray | None = None


class LayerSchedule(NamedTuple):
    input: FlatArray
    output: FlatArray
    calls: list[KernelCall]


def _buffer(tensor: Tensor) -> FlatArray:
    buffer = FlatArray(tensor.name, tensor.size, bits=8, bounds=(-128, 127))
    buffer.scale, buffer.zero_point = tensor.scale, tensor.zero_point
    return buffer


def _work(node: Node) -> int:
    match layer := node.operator:
        case integer.Int8Convolution():
            return node.output.size * math.prod(layer.weights.shape[1:])
        case integer.Pool():
            return node.output.size * layer.y.taps * layer.x.taps
    return max(node.output.size, node.inputs[0].size)


def _kernel(node: Node, chip: Chip, notes: list[str]) -> LayerKernel:
    if chip.has_dsp and isinstance(node.operator, integer.Int8Convolution):
        if isinstance(found := dsp_kernel(node.operator), LayerKernel):
            return found
        notes.append(f"{node.place}, {node.name}, runs in slower plain loops, since {found}")
    return plain_kernel(node)


def plan_layers(schedule: LayerSchedule, in_place: bool) -> Arena:
    """Plans the arena, which in place holds the input and the output too."""
    blocks = {schedule.input: ArenaBlock([schedule.input], -1, -1, WORD)} if in_place else {}
    for at, call in enumerate(schedule.calls):
        for buffer in (*call.inputs, call.output, call.scratch):
            if buffer and (in_place or buffer.role == "arena"):
                born = ArenaBlock([buffer], at, at, WORD, is_scratch=buffer is call.scratch)
                blocks.setdefault(buffer, born).last = at
    if in_place:
        blocks[schedule.output].last = len(schedule.calls)
    leads = {}
    for at, (node, kernel, inputs, output, _) in enumerate(schedule.calls):
        for source in inputs:
            is_arithmetic = isinstance(node.operator, integer.Arithmetic)
            is_broadcast = is_arithmetic and source.size < output.size
            is_spent = source in blocks and blocks[source].last == at
            if kernel.lead is not None and output in blocks and is_spent and not is_broadcast:
                leads[blocks[output], blocks[source]] = range(kernel.lead, kernel.lead + 1)
    return packed(list(blocks.values()), leads)


def schedule(graph: Graph, chip: Chip, notes: list[str]) -> LayerSchedule:
    if sum(map(_work, graph.nodes)) > MAX_OPERATIONS:
        raise ValueError(
            f"one inference runs over {MAX_OPERATIONS:,} operations, which is the limit"
        )
    (first,), (last,) = graph.inputs, graph.outputs
    buffers, calls = {first: _buffer(first)}, []
    buffers[first].role = "input"
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor.values is not None and tensor not in buffers:  # Kernels read only RAM.
                buffers[tensor] = _buffer(tensor)
                loading = Node("CONSTANT", op.Reshape(), (), (tensor,), node.place)
                kernel = LayerKernel("copy", tables={"values": tensor.values})
                calls.append(KernelCall(loading, kernel, (), buffers[tensor]))
        inputs = tuple(buffers[x] for x in node.inputs)
        if isinstance(node.operator, op.Reshape):
            buffers[node.output] = inputs[0]
            continue
        kernel, buffers[node.output] = _kernel(node, chip, notes), _buffer(node.output)
        words = kernel.scratch_words
        scratch = FlatArray("scratch", words, bits=32) if words else None
        calls.append(KernelCall(node, kernel, inputs, buffers[node.output], scratch))
    output = buffers[last]
    if output is buffers[first]:
        node, output = Node("RESHAPE", op.Reshape(), (first,), (last,), "the model"), _buffer(last)
        calls.append(KernelCall(node, plain_kernel(node), (buffers[first],), output))
    output.role, output.scale, output.zero_point = "output", last.scale, last.zero_point
    return LayerSchedule(buffers[first], output, calls)
