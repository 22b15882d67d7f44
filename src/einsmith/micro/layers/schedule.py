"""Turns a graph of integer operators into a loop program of kernel calls and loop nests."""

from collections.abc import Container
from dataclasses import replace

from einsmith.micro.chips import Chip
from einsmith.micro.layers.nests import has_kernel, nests_of
from einsmith.micro.layers.nests.terms import constant_array
from einsmith.micro.layers.selection import kernel_for
from einsmith.micro.program.arena import kernel_lead
from einsmith.micro.program.formulas import indices_for
from einsmith.micro.program.lowering import check_work
from einsmith.micro.program.steps import (
    ArrayStore,
    KernelCall,
    LoopProgram,
    LoopStep,
    Repeat,
    buffers_of,
    leaves,
)
from einsmith.micro.program.values import (
    ArrayLoad,
    FlatArray,
    IndexedLoad,
    ScalarExpr,
    signed_range,
    substituted,
)
from einsmith.models.graph import Graph, Node, Tensor
from einsmith.models.graph import operators as op


def _buffer(tensor: Tensor) -> FlatArray:
    bits = 8 * tensor.dtype.itemsize
    buffer = FlatArray(tensor.name, tensor.size, bits=bits, bounds=signed_range(bits))
    buffer.scale, buffer.zero_point = tensor.scale, tensor.zero_point
    buffer.is_whole = (bits, tensor.scale, tensor.zero_point) == (32, 1, 0)
    return buffer


def call_of(
    node: Node, inputs: tuple[FlatArray, ...], output: FlatArray, chip: Chip, notes: list[str]
) -> KernelCall:
    """Returns the call of the chip's best kernel for a node."""
    kernel = kernel_for(node, chip, notes)
    scratch = FlatArray("scratch", kernel.scratch_words, bits=32) if kernel.scratch_words else None
    return KernelCall(node, kernel, inputs, output, scratch)


def _copying(source: FlatArray, target: FlatArray, place: str) -> ArrayStore:
    over, (at,) = indices_for((target.size,))
    return ArrayStore(target, over, at, ArrayLoad(source, at), place=place)


def _renamed(step: LoopStep, old: FlatArray, new: FlatArray) -> LoopStep:
    def reread(part: ScalarExpr) -> ScalarExpr | None:
        if isinstance(part, IndexedLoad) and part.buffer is old:
            return IndexedLoad(new, substituted(part.position, reread))
        is_read = isinstance(part, ArrayLoad) and part.buffer is old
        return ArrayLoad(new, part.address) if is_read and isinstance(part, ArrayLoad) else None

    if isinstance(step, Repeat):
        return Repeat(step.counter, [_renamed(x, old, new) for x in step.steps])
    if isinstance(step, ArrayStore):
        buffer = new if step.buffer is old else step.buffer
        return replace(step, buffer=buffer, value=substituted(step.value, reread))
    assert isinstance(step, KernelCall)
    *inputs, output = (new if x is old else x for x in (*step.inputs, step.output))
    return replace(step, inputs=tuple(inputs), output=output)


def _keep(steps: list[LoopStep], after: FlatArray, state: FlatArray) -> None:
    """Has the next state written straight over the last, or else copied once that is spent."""
    used = [{x for leaf in leaves([step]) for x in buffers_of(leaf)} for step in steps]
    born = next(at for at, x in enumerate(used) if after in x)
    spent = max((at for at, x in enumerate(used) if state in x), default=-1)
    # A kernel with scratch memory may later give way to a smaller one, which needs another lead.
    maker = steps[born]
    is_in_step = (
        isinstance(maker, KernelCall) and not maker.scratch and kernel_lead(maker, state) == 0
    )
    if spent > born or (spent == born and not is_in_step):
        steps.insert(spent + 1, _copying(after, state, "the next state"))
    else:
        steps[:] = [
            _renamed(x, after, state) if after in y else x for x, y in zip(steps, used, strict=True)
        ]


def schedule(
    graph: Graph, chip: Chip, notes: list[str], plain: Container[Node] = ()
) -> LoopProgram:
    """Gives each node the chip's best kernel, but those in `plain` get plain loops."""
    check_work(graph)
    inputs = [replace(_buffer(x), role="input", shape=x.shape) for x in graph.inputs]
    state = [replace(_buffer(x.before), role="state", values=x.initial) for x in graph.state]
    given = (*graph.inputs, *(x.before for x in graph.state))
    buffers = dict(zip(given, (*inputs, *state), strict=True))
    steps: list[LoopStep] = []
    copies: dict[FlatArray, FlatArray] = {}

    def held(tensor: Tensor) -> FlatArray:
        if tensor.values is not None and tensor not in buffers:
            buffers[tensor] = constant_array(
                f"constant_{len(buffers)}", tensor.values, tensor.dtype
            )
        return buffers[tensor]

    def in_ram(source: FlatArray, place: str) -> FlatArray:
        if source.role == "constant" and source not in copies:
            copies[source] = replace(source, name=f"{source.name}_copy", role="arena", values=None)
            steps.append(_copying(source, copies[source], place))
        return copies.get(source, source)

    for at, node in enumerate(graph.nodes):
        sources, result = tuple(map(held, node.inputs)), _buffer(node.outputs[0])
        result.name = f"{node.name.lower().rpartition('sequence_')[2]}_{at}"
        if isinstance(node.operator, op.Reshape):
            result = sources[0]
        elif has_kernel(node):
            sources = tuple(in_ram(x, node.place) for x in sources)
            layer_chip = replace(chip, kernels="plain") if node in plain else chip
            steps.append(call_of(node, sources, result, layer_chip, notes))
        else:
            steps += nests_of(node, sources, result)
        # An LSTM updates its state where it lies.
        buffers |= zip(node.outputs, (result, *sources[1:]), strict=False)
    results: list[FlatArray] = []
    for tensor, own in zip(graph.results, [*[None] * len(graph.outputs), *state], strict=True):
        result = held(tensor)
        if result is not own and (result.role != "arena" or result in results):
            steps.append(_copying(result, result := _buffer(tensor), "the model"))
        results.append(result)
    outputs, afters = results[: len(graph.outputs)], results[len(graph.outputs) :]
    for output, tensor in zip(outputs, graph.outputs, strict=True):
        output.role, output.name, output.shape = "output", tensor.name, tensor.shape
        output.scale, output.zero_point = tensor.scale, tensor.zero_point
    for after, kept in zip(afters, state, strict=True):
        if after is not kept:
            _keep(steps, after, kept)
    return LoopProgram(inputs, outputs, state, steps)
