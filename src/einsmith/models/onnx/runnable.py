"""Reads a model that is to run: loads its weights, and lowers every operator."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from einsmith.models.data.datasets import Classes
from einsmith.models.graph import Graph, Node, Opaque, State, Tensor
from einsmith.models.graph.graphs import MAX_ELEMENTS
from einsmith.models.onnx.calls import CannotRun, OnnxCall
from einsmith.models.onnx.dimensions import OpenDimensions
from einsmith.models.onnx.ends import USUAL_ENDS, WantedEnds, state_pairs
from einsmith.models.onnx.inference import fold, infer_types
from einsmith.models.onnx.lowerings import INTEGER_LOWERINGS, LOWERINGS
from einsmith.models.onnx.lowerings.builder import GraphBuilder, check_shape, plain_name
from einsmith.models.onnx.lowerings.classifiers import chosen
from einsmith.models.onnx.reader import NameScope, Reader, check_reshape
from einsmith.models.onnx.values import (
    UNKNOWN,
    OnnxValue,
    constant,
    dtype_of,
    loaded,
    shape_in,
    typed,
)

MAX_CONSTANT_ELEMENTS = 1 << 26  # This limits all the constants together.


class LoweredNode(NamedTuple):
    """A node of the file that was lowered, and its outputs."""

    call: OnnxCall
    outputs: list[OnnxValue]


class InnerValue(NamedTuple):
    """A value of the file that is no output of the C: a label's scores, or the next state."""

    value: OnnxValue
    graph: Graph  # It takes the inputs and then the state, and ends in this value.


class Runnable(NamedTuple):
    graph: Graph
    classes: Classes | None
    output_names: list[str]
    # The rest are the file's own, once constants are worked out, for `onnx.reference` to run.
    lowered_nodes: list[LoweredNode]
    given: list[OnnxValue]  # They are the inputs, and then the state.
    results: list[OnnxValue | None]  # The file does not hold a comparison's margin.
    inner: list[InnerValue]


class RunnableReader(Reader):
    kinds: Container[str] = LOWERINGS

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        try:
            super().__init__(model, folder, {})
        except OpenDimensions as error:
            raise ValueError(
                f"only the batch may be left open; export the model with a size for {error.listed}"
            ) from None
        self._build = GraphBuilder(self._nodes)
        self._constant_elements = 0
        self._given: dict[Tensor, OnnxValue] = {}
        self._lowered_nodes: list[LoweredNode] = []
        self._values: dict[Tensor, OnnxValue] = {}  # Each tensor stands for a value of the file.

    def read_runnable(self, wants_scores: bool, notes: list[str], wanted: WantedEnds) -> Runnable:
        whole = self.read()
        # A classifier's other outputs only explain its label.
        labels = [x for x in whole.outputs if x.is_integer and x.values is None]
        chief, classes = (labels or whole.outputs)[0], None
        _, needed = needed_for([chief], self._nodes)
        if wanted == USUAL_ENDS and needed.isdisjoint(whole.inputs[1:]):
            wanted = WantedEnds(state={})  # Its output needs none, whatever the names say.
        outputs, state = self._ends(whole, chief, wanted, notes)
        if any(x.after.is_integer for x in state):
            raise ValueError("--state: a label cannot be state")
        results = list(map(self._values.get, outputs.values()))
        inner = [x.after for x in state]
        if label := self._build.labels.get(chief):
            values = label.values[::-1] if label.is_mirrored else label.values
            classes = Classes(values, label.sign, label.names)
            if wants_scores:
                outputs = {"scores": chosen(self._build, label.scores, label.scores)}
                results = [self._values.get(label.scores)]
            else:
                notes += classes.notes
                inner.append(label.scores)
        graph = graph_for(whole.inputs, self._nodes, outputs.values(), state)
        refuse_opaque(graph.nodes)
        given = (*graph.inputs, *(x.before for x in state))
        checks = [
            InnerValue(self._values[x], Graph(given, needed_for([x], self._nodes)[0], (x,)))
            for x in inner
            if x in self._values
        ]
        values_given = [self._given[x] for x in given]
        return Runnable(
            graph, classes, [*outputs], self._lowered_nodes, values_given, results, checks
        )

    def _ends(
        self, whole: Graph, chief: Tensor, wanted: WantedEnds, notes: list[str]
    ) -> tuple[dict[str, Tensor], list[State]]:
        """Returns the C's outputs by name, and its state. The default output is `chief`."""
        inputs = {x.name: x for x in whole.inputs}
        # A ZipMap only pairs probabilities with their classes.
        zipped = {x.outputs: x.inputs[0] for x in self._nodes if _is_zip_map(x)}
        names = (x.name for x in self._graph.output)
        outputs = {name: zipped.get((x,), x) for name, x in zip(names, whole.outputs, strict=True)}
        pairs = state_pairs(inputs, outputs, wanted.state, notes)
        state = [State(inputs[x], outputs[y], np.zeros(inputs[x].size)) for x, y in pairs.items()]
        varying = {name: x for name, x in outputs.items() if x.values is None or x is chief}
        free = {name: x for name, x in varying.items() if name not in pairs.values()} or varying
        if not wanted.all_outputs:
            first, *others = sorted(free, key=lambda name: free[name] is not chief)
            if others and chief not in self._build.labels:
                listed = ", ".join(f"{x!r:.80}" for x in others)
                notes.append(f"the C gives the output {first!r:.80}; --all-outputs adds {listed}")
            free = {first: free[first]}
        return free, state

    def _read_graph(self, graph: onnx.GraphProto, outer: NameScope) -> list[OnnxValue]:
        outputs = super()._read_graph(graph, outer)
        self._values |= {x.tensor: x for x in reversed(outputs)}
        return outputs

    def _input(self, info: onnx.ValueInfoProto) -> OnnxValue:
        """Reads an input as real numbers, even if it has whole ones, such as pixels."""
        value = super()._input(info)
        try:
            if not value.is_resolved or value.tensor.dtype.kind == "O":
                raise ValueError("it is not a tensor of numbers")
            check_shape(value.shape)
        except ValueError as error:
            raise ValueError(f"input {info.name!r:.80} cannot be quantised: {error}") from None
        tensor = Tensor(info.name, value.shape)
        self._given[tensor] = self._values[tensor] = replace(value, tensor=tensor)
        return self._given[tensor]

    def _stored(self, name: str, proto: onnx.TensorProto) -> OnnxValue:
        self._count_constant(math.prod(proto.dims))
        return loaded(name, proto, self._folder)

    def _count_constant(self, elements: int) -> None:
        self._constant_elements += abs(elements)
        if self._constant_elements > MAX_CONSTANT_ELEMENTS:
            raise CannotRun(
                f"its constants have over {MAX_CONSTANT_ELEMENTS:,} elements, which is the limit"
            )

    def _interpret(self, call: OnnxCall) -> list[OnnxValue]:
        """Folds or lowers a node. One that fails stays opaque, since the output may not need it."""
        names = list(call.proto.output)
        types = [onnx.TypeProto() for _ in names]
        reason = "einsmith does not have this operator"
        try:
            types = infer_types(call)
            if (arrays := fold(call, types, MAX_ELEMENTS)) is not None:
                self._count_constant(sum(x.size for x in arrays))
                return list(map(constant, names, arrays))
            check_reshape(call, list(map(typed, names, types)))
            if call.kind in self.kinds and all(x.is_resolved for x in call.reads):
                return self._lowered(call, types)
        except CannotRun:
            raise
        except (ValueError, TypeError, IndexError) as error:  # An attribute may be anything.
            reason = str(error) if call.kind in self.kinds else reason
        if call.kind in self.kinds and not all(x.is_resolved for x in call.reads):
            reason = ""  # The node that lost the shape is the one to blame.
        outputs = list(map(typed, names, map(self._completed, names, types)))
        opaque = Opaque(str(call.proto.op_type), reason)
        reads, writes = ([x.tensor for x in values] for values in (call.reads, outputs))
        self._nodes.append(call.node(opaque, reads, writes))
        return outputs

    def _lowered(self, call: OnnxCall, types: list[onnx.TypeProto]) -> list[OnnxValue]:
        element_type = types[0].tensor_type.elem_type
        is_whole = element_type and dtype_of(element_type).kind in "biu"
        if is_whole and call.kind not in INTEGER_LOWERINGS:
            raise ValueError("it computes with whole numbers")
        self._build.name, self._build.place = plain_name(call.name), call.place[:200]
        shaped = replace(call, shapes=list(map(shape_in, types)))
        results = LOWERINGS[call.kind](shaped, self._build)
        tensors = [results] if isinstance(results, Tensor) else results
        if any(call.proto.output[len(tensors) :]):
            raise ValueError("only its first output can be given")
        values = []
        for tensor, type_ in zip(tensors, types, strict=False):
            shape = (1,) if tensor.is_integer else tensor.shape
            if UNKNOWN in shape_in(type_):
                element_type = type_.tensor_type.elem_type or onnx.TensorProto.FLOAT
                type_ = onnx.helper.make_tensor_type_proto(element_type, shape)
            elif shape_in(type_) != shape and not tensor.is_integer:
                raise ValueError(f"it gives the shape {shape}, where ONNX has {shape_in(type_)}")
            values.append(OnnxValue(tensor, type_, tensor.values is not None))
            self._values.setdefault(tensor, values[-1])
        self._lowered_nodes.append(LoweredNode(call, values))
        return values


def _is_zip_map(node: Node) -> bool:
    return (
        isinstance(node.operator, Opaque) and node.operator.kind == "ZipMap" and bool(node.inputs)
    )


def graph_for(
    inputs: Iterable[Tensor], nodes: list[Node], outputs: Iterable[Tensor], state: Sequence[State]
) -> Graph:
    """Returns the graph without the nodes and the inputs that its results do not need."""
    graph = Graph((), (), tuple(outputs), tuple(state))
    kept, needed = needed_for(graph.results, nodes)
    needed -= {x.before for x in state}
    if not (used := tuple(x for x in inputs if x in needed)):
        refuse_opaque(kept)
        raise ValueError("its output does not depend on any input")
    return replace(graph, inputs=used, nodes=kept)


def needed_for(
    results: Iterable[Tensor], nodes: list[Node]
) -> tuple[tuple[Node, ...], set[Tensor]]:
    needed, kept = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs, node.captured)
    return tuple(reversed(kept)), needed


def refuse_opaque(nodes: tuple[Node, ...]) -> None:
    opaque = [(x.place, x.operator) for x in nodes if isinstance(x.operator, Opaque)]
    blamed = [(place, what) for place, what in opaque if what.reason] or opaque
    if blamed:
        lines = (
            f"\n  {place:.200} ({what.kind:.80}): {what.reason or 'its shapes are not known'}"
            for place, what in blamed
        )
        count = f"{len(blamed)} node{'s' * (len(blamed) > 1)}"
        raise ValueError(f"{count} cannot be quantised:{''.join(lines)}")
