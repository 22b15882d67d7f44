"""Lists the calls that run an int8 graph, and places their tensors in the arena."""

import math
from dataclasses import replace
from typing import NamedTuple

from einsmith.micro.chips import Chip
from einsmith.micro.layers.dsp import dsp_kernel
from einsmith.micro.layers.kernels import LayerKernel, plain_kernel
from einsmith.micro.loops.lowering import MAX_OPERATIONS
from einsmith.micro.loops.placement import WORD, Arena, ArenaBlock, packed
from einsmith.micro.loops.values import FlatArray, signed_range
from einsmith.models.graph import Graph, Node, Tensor, integer
from einsmith.models.graph import operators as op


class KernelCall(NamedTuple):
    node: Node
    kernel: LayerKernel
    inputs: tuple[FlatArray, ...]
    output: FlatArray
    scratch: FlatArray | None = None


class LayerSchedule(NamedTuple):
    inputs: list[FlatArray]
    outputs: list[FlatArray]
    state: list[FlatArray]  # Each has its initial values.
    calls: list[KernelCall]


def _buffer(tensor: Tensor) -> FlatArray:
    bits = 8 * tensor.dtype.itemsize
    buffer = FlatArray(tensor.name, tensor.size, bits=bits, bounds=signed_range(bits))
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


def _may_overwrite(call: KernelCall, source: FlatArray) -> bool:
    """Tells whether a call's output may lie over an input, at the kernel's lead."""
    is_arithmetic = isinstance(call.node.operator, integer.Arithmetic)
    is_broadcast = is_arithmetic and source.size < call.output.size
    return call.kernel.lead is not None and source.bits == call.output.bits and not is_broadcast


def plan_layers(schedule: LayerSchedule, in_place: bool) -> Arena:
    """Plans the arena, which in place holds the inputs and the outputs too."""
    roles = ("arena", *("input", "output") * in_place)
    # The caller's compiler may swap reading one wide type with writing another.
    are_apart = len({x.bits for x in (*schedule.inputs, *schedule.outputs)} - {8}) > 1
    first = (*schedule.inputs, *schedule.outputs * are_apart)
    blocks = {x: ArenaBlock([x], -1, -1, WORD) for x in first if in_place}
    for at, call in enumerate(schedule.calls):
        for buffer in (*call.inputs, call.output, call.scratch):
            if buffer and buffer.role in roles:
                born = ArenaBlock([buffer], at, at, WORD, is_scratch=buffer is call.scratch)
                blocks.setdefault(buffer, born).last = at
    for output in schedule.outputs * in_place:
        blocks[output].last = len(schedule.calls)
    leads = {}
    for at, call in enumerate(schedule.calls):
        result, lead = blocks.get(call.output), call.kernel.lead or 0
        for source in call.inputs:
            is_spent = source in blocks and blocks[source].last == at
            if result and result.first == at and is_spent and _may_overwrite(call, source):
                leads[result, blocks[source]] = range(lead, lead + 1)
    return packed(list(blocks.values()), leads)


def _copying(tensor: Tensor, source: FlatArray, target: FlatArray, place: str) -> KernelCall:
    node = Node("COPY", op.Reshape(), (tensor,), (tensor,), place)
    return KernelCall(node, plain_kernel(node), (source,), target)


def _keep(calls: list[KernelCall], tensor: Tensor, after: FlatArray, state: FlatArray) -> None:
    """Has the next state written straight over the last, or else copied once that is spent."""
    born = next(at for at, x in enumerate(calls) if x.output is after)
    spent = max((at for at, x in enumerate(calls) if state in x.inputs), default=-1)
    is_in_step = calls[born].kernel.lead == 0 and _may_overwrite(calls[born], state)
    if spent > born or (spent == born and not is_in_step):
        calls.insert(spent + 1, _copying(tensor, after, state, "the next state"))
        return
    for at, call in enumerate(calls):
        *inputs, output = (state if x is after else x for x in (*call.inputs, call.output))
        calls[at] = call._replace(inputs=tuple(inputs), output=output)


def schedule(graph: Graph, chip: Chip, notes: list[str]) -> LayerSchedule:
    if sum(map(_work, graph.nodes)) > MAX_OPERATIONS:
        raise ValueError(
            f"one inference runs over {MAX_OPERATIONS:,} operations, which is the limit"
        )
    inputs = [replace(_buffer(x), role="input") for x in graph.inputs]
    state = [replace(_buffer(x.before), role="state", values=x.initial) for x in graph.state]
    given = (*graph.inputs, *(x.before for x in graph.state))
    buffers = dict(zip(given, (*inputs, *state), strict=True))
    calls: list[KernelCall] = []

    def held(tensor: Tensor, place: str) -> FlatArray:
        if tensor.values is not None and tensor not in buffers:  # Kernels read only RAM.
            buffers[tensor] = _buffer(tensor)
            loading = Node("CONSTANT", op.Reshape(), (), (tensor,), place)
            kernel = LayerKernel("copy", tables={"values": tensor.values})
            calls.append(KernelCall(loading, kernel, (), buffers[tensor]))
        return buffers[tensor]

    for node in graph.nodes:
        sources = tuple(held(x, node.place) for x in node.inputs)
        if isinstance(node.operator, op.Reshape):
            buffers[node.output] = sources[0]
            continue
        kernel, buffers[node.output] = _kernel(node, chip, notes), _buffer(node.output)
        words = kernel.scratch_words
        scratch = FlatArray("scratch", words, bits=32) if words else None
        calls.append(KernelCall(node, kernel, sources, buffers[node.output], scratch))
    results: list[FlatArray] = []
    for tensor in graph.results:  # Each needs memory of its own.
        result = held(tensor, "the model")
        if result.role != "arena" or result in results:
            calls.append(_copying(tensor, result, result := _buffer(tensor), "the model"))
        result.name, result.scale, result.zero_point = tensor.name, tensor.scale, tensor.zero_point
        results.append(result)
    outputs, afters = results[: len(graph.outputs)], results[len(graph.outputs) :]
    for output in outputs:
        output.role = "output"
    for (_, tensor, _), after, kept in zip(graph.state, afters, state, strict=True):
        _keep(calls, tensor, after, kept)
    return LayerSchedule(inputs, outputs, state, calls)
