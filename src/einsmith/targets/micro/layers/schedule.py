"""The calls that run a graph of integer operators, and where their tensors lie in the arena."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from einsmith.graph import Graph, Node, Tensor, integer
from einsmith.graph import operators as op
from einsmith.targets.micro.arena import Arena
from einsmith.targets.micro.chips import Chip
from einsmith.targets.micro.layers.dsp import dsp_kernel
from einsmith.targets.micro.layers.kernels import Kernel, plain_kernel
from einsmith.targets.micro.limits import MAX_OPERATIONS
from einsmith.targets.micro.values import Buffer

_WORD = 4


class Call(NamedTuple):
    node: Node
    kernel: Kernel
    inputs: tuple[Buffer, ...]
    output: Buffer
    scratch: Buffer | None = None


class Schedule(NamedTuple):
    input: Buffer
    output: Buffer
    calls: list[Call]
    arena: Arena


def _buffer(tensor: Tensor) -> Buffer:
    buffer = Buffer(tensor.name, tensor.size, bits=8, bounds=(-128, 127))
    buffer.scale, buffer.zero_point = tensor.scale, tensor.zero_point
    return buffer


def _work(node: Node) -> int:
    match layer := node.operator:
        case integer.Convolution():
            return node.output.size * math.prod(layer.weights.shape[1:])
        case integer.Pool():
            return node.output.size * layer.y.taps * layer.x.taps
    return max(node.output.size, node.inputs[0].size)


def _kernel(node: Node, chip: Chip, notes: list[str]) -> Kernel:
    if chip.has_dsp and isinstance(node.operator, integer.Convolution):
        if isinstance(found := dsp_kernel(node.operator), Kernel):
            return found
        notes.append(f"{node.place}, {node.name}, runs in slower plain loops, since {found}")
    return plain_kernel(node)


def _arena(calls: list[Call]) -> Arena:
    """Each buffer goes to the lowest address that is free, or that its kernel lets it share."""
    lives: dict[Buffer, range] = {}
    for at, call in enumerate(calls):
        for buffer in (*call.inputs, call.output, call.scratch):
            if buffer and buffer.role == "arena":
                lives[buffer] = range(lives[buffer].start if buffer in lives else at, at + 1)
    distances: dict[tuple[Buffer, Buffer], int] = {}  # from the second to the first
    for at, (node, kernel, inputs, output, _) in enumerate(calls):
        for source in inputs:
            is_broadcast = (
                isinstance(node.operator, integer.Arithmetic) and source.size < output.size
            )
            is_spent = source in lives and lives[source][-1] == at
            if kernel.lead is not None and is_spent and not is_broadcast:
                distances[source, output], distances[output, source] = kernel.lead, -kernel.lead

    def placed(order: Callable[[Buffer], tuple[int, ...]]) -> Arena:
        offsets: dict[Buffer, int] = {}
        alive: dict[int, list[Buffer]] = defaultdict(list)
        for buffer in sorted(lives, key=order):
            rivals = sorted(
                {x: 0 for at in lives[buffer] for x in alive[at]}, key=offsets.__getitem__
            )
            shared = {
                x: offsets[x] + distances[buffer, x] for x in rivals if (buffer, x) in distances
            }
            options = []
            for wanted in (0, *(x for x in shared.values() if x > 0)):
                offset = wanted
                for rival in rivals:
                    end = offsets[rival] + rival.bytes
                    if offset != shared.get(rival) and offsets[rival] < offset + buffer.bytes:
                        offset = max(offset, end + -end % _WORD)
                is_clear = all(
                    offset == shared.get(x) or not -buffer.bytes < offset - offsets[x] < x.bytes
                    for x in rivals
                )
                options += [offset] * is_clear
            top = max((offsets[x] + x.bytes for x in rivals), default=0)
            offsets[buffer] = min([*options, top + -top % _WORD])
            for at in lives[buffer]:
                alive[at].append(buffer)
        end = max((offset + x.bytes for x, offset in offsets.items()), default=0)
        return Arena(offsets, end + -end % _WORD)

    scratch = {x.scratch for x in calls}
    orders: list[Callable[[Buffer], tuple[int, ...]]] = [
        lambda x: (x in scratch, -lives[x].start),
        lambda x: (x in scratch, lives[x].start),
        lambda x: (-x.bytes, -lives[x].start),
        lambda x: (-x.bytes, lives[x].start),
        lambda x: (-x.bytes * len(lives[x]),),
    ]
    return min(map(placed, orders), key=lambda x: x.bytes)


def schedule(graph: Graph, chip: Chip, notes: list[str]) -> Schedule:
    if sum(map(_work, graph.nodes)) > MAX_OPERATIONS:
        raise ValueError(
            f"one inference runs over {MAX_OPERATIONS:,} operations, which is the limit"
        )
    (first,), (last,) = graph.inputs, graph.outputs
    buffers, calls = {first: _buffer(first)}, []
    buffers[first].role = "input"
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor.values is not None and tensor not in buffers:  # kernels read only RAM
                buffers[tensor] = _buffer(tensor)
                loading = Node("CONSTANT", op.Reshape(), (), (tensor,), node.place)
                kernel = Kernel("copy", tables={"values": tensor.values})
                calls.append(Call(loading, kernel, (), buffers[tensor]))
        inputs = tuple(buffers[x] for x in node.inputs)
        if isinstance(node.operator, op.Reshape):
            buffers[node.output] = inputs[0]
            continue
        kernel, buffers[node.output] = _kernel(node, chip, notes), _buffer(node.output)
        scratch = Buffer("scratch", kernel.scratch_words, bits=32) if kernel.scratch_words else None
        calls.append(Call(node, kernel, inputs, buffers[node.output], scratch))
    output = buffers[last]
    if output is buffers[first]:
        node, output = Node("RESHAPE", op.Reshape(), (first,), (last,), "the model"), _buffer(last)
        calls.append(Call(node, plain_kernel(node), (buffers[first],), output))
    output.role, output.scale, output.zero_point = "output", last.scale, last.zero_point
    return Schedule(buffers[first], output, calls, _arena(calls))
