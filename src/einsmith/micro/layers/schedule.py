"""Turns a graph of integer operators into a loop program that calls a kernel for each."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from einsmith.micro.chips import Chip
from einsmith.micro.layers.dsp import dsp_kernel
from einsmith.micro.layers.kernels import LayerKernel, plain_kernel
from einsmith.micro.program.arena import kernel_lead
from einsmith.micro.program.formulas import indices_for
from einsmith.micro.program.lowering import check_work
from einsmith.micro.program.steps import ArrayStore, KernelCall, LoopProgram, buffers_of
from einsmith.micro.program.values import ArrayLoad, FlatArray, signed_range
from einsmith.models.graph import Graph, Node, Tensor, integer
from einsmith.models.graph import operators as op

_Move: TypeAlias = KernelCall | ArrayStore  # The stores are plain copies.


def _buffer(tensor: Tensor) -> FlatArray:
    bits = 8 * tensor.dtype.itemsize
    buffer = FlatArray(tensor.name, tensor.size, bits=bits, bounds=signed_range(bits))
    buffer.scale, buffer.zero_point = tensor.scale, tensor.zero_point
    return buffer


def _kernel(node: Node, chip: Chip, notes: list[str]) -> LayerKernel:
    if chip.has_dsp and isinstance(node.operator, integer.Int8Convolution):
        if isinstance(found := dsp_kernel(node.operator), LayerKernel):
            return found
        notes.append(f"{node.place}, {node.name}, runs in slower plain loops, since {found}")
    return plain_kernel(node)


def call_of(
    node: Node, inputs: tuple[FlatArray, ...], output: FlatArray, chip: Chip, notes: list[str]
) -> KernelCall:
    """Returns the call of the chip's best kernel for a node."""
    kernel = _kernel(node, chip, notes)
    scratch = FlatArray("scratch", kernel.scratch_words, bits=32) if kernel.scratch_words else None
    return KernelCall(node, kernel, inputs, output, scratch)


def _copying(source: FlatArray, target: FlatArray, place: str) -> ArrayStore:
    over, (at,) = indices_for((target.size,))
    return ArrayStore(target, over, at, ArrayLoad(source, at), place=place)


def _renamed(step: _Move, old: FlatArray, new: FlatArray) -> _Move:
    if isinstance(step, ArrayStore):
        source, target = (new if x is old else x for x in buffers_of(step))
        return _copying(source, target, step.place)
    *inputs, output = (new if x is old else x for x in (*step.inputs, step.output))
    return replace(step, inputs=tuple(inputs), output=output)


def _keep(calls: list[_Move], after: FlatArray, state: FlatArray) -> None:
    """Has the next state written straight over the last, or else copied once that is spent."""
    born = next(at for at, x in enumerate(calls) if after in buffers_of(x))
    spent = max((at for at, x in enumerate(calls) if state in buffers_of(x)), default=-1)
    maker = calls[born]
    is_in_step = isinstance(maker, ArrayStore) or kernel_lead(maker, state) == 0
    if spent > born or (spent == born and not is_in_step):
        calls.insert(spent + 1, _copying(after, state, "the next state"))
    else:
        calls[:] = [_renamed(x, after, state) for x in calls]


def schedule(graph: Graph, chip: Chip, notes: list[str]) -> LoopProgram:
    check_work(graph)
    inputs = [replace(_buffer(x), role="input") for x in graph.inputs]
    state = [replace(_buffer(x.before), role="state", values=x.initial) for x in graph.state]
    given = (*graph.inputs, *(x.before for x in graph.state))
    buffers = dict(zip(given, (*inputs, *state), strict=True))
    calls: list[_Move] = []

    def held(tensor: Tensor, place: str) -> FlatArray:
        if tensor.values is not None and tensor not in buffers:  # Kernels read only RAM.
            buffers[tensor] = _buffer(tensor)
            values, name = tensor.values.astype(np.int64).ravel(), f"{tensor.name}_values"
            table = replace(buffers[tensor], name=name, role="constant", values=values)
            calls.append(_copying(table, buffers[tensor], place))
        return buffers[tensor]

    for node in graph.nodes:
        sources = tuple(held(x, node.place) for x in node.inputs)
        if isinstance(node.operator, op.Reshape):
            buffers[node.output] = sources[0]
            continue
        buffers[node.output] = _buffer(node.output)
        calls.append(call_of(node, sources, buffers[node.output], chip, notes))
    results: list[FlatArray] = []
    for tensor in graph.results:  # Each needs memory of its own.
        result = held(tensor, "the model")
        if result.role != "arena" or result in results:
            calls.append(_copying(result, result := _buffer(tensor), "the model"))
        result.name, result.scale, result.zero_point = tensor.name, tensor.scale, tensor.zero_point
        results.append(result)
    outputs, afters = results[: len(graph.outputs)], results[len(graph.outputs) :]
    for output in outputs:
        output.role = "output"
    for after, kept in zip(afters, state, strict=True):
        _keep(calls, after, kept)
    return LoopProgram(inputs, outputs, state, [*calls])
