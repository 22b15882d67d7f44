"""Reads a model's nodes in one pass, in which each is folded, converted or kept as opaque."""

from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from einsmith.models.graph import Graph, Node, Opaque, Tensor
from einsmith.models.onnx.calls import (
    CannotRun,
    OnnxCall,
    bodies_of,
    captured_by,
    domain_of,
    nested_nodes,
    running_order,
)
from einsmith.models.onnx.converters import CONVERTERS, multiplies
from einsmith.models.onnx.dimensions import axes_of, bind_dimensions, extent_of
from einsmith.models.onnx.inference import fold, infer_types
from einsmith.models.onnx.masks import Masks
from einsmith.models.onnx.repeats import with_repeats
from einsmith.models.onnx.values import (
    UNKNOWN,
    OnnxValue,
    constant,
    loaded,
    shape_in,
    stored,
    tensor_type,
    typed,
)
from einsmith.models.onnx.views import with_views
from einsmith.models.onnx.widths import with_widths

NameScope = ChainMap[str, OnnxValue]

_RANDOM = ("Bernoulli", "Multinomial", "Random")


class Reader:
    def __init__(self, model: onnx.ModelProto, folder: Path, sizes: Mapping[str, int]) -> None:
        graph = self._graph = model.graph
        self._folder = folder
        self._opsets = {domain_of(x.domain): x.version for x in model.opset_import}
        self._functions = {(x.domain, x.name) for x in model.functions}
        parameters = {x.name for x in graph.initializer}
        parameters.update(x.values.name for x in graph.sparse_initializer)
        self._inputs = [x for x in graph.input if x.name not in parameters]
        self._sizes = bind_dimensions(self._inputs, sizes)
        self._declared = {x.name: x for x in (*graph.output, *graph.value_info)}
        self._nodes: list[Node] = []
        self._count = 0
        self._steps: list[tuple[OnnxCall, OnnxValue]] = []
        self._protos: dict[Tensor, onnx.TensorProto] = {}

    def read(self) -> Graph:
        given = {x.name: self._input(x) for x in self._inputs}
        outputs = tuple(x.tensor for x in self._read_graph(self._graph, ChainMap(given)))
        return Graph(tuple(x.tensor for x in given.values()), tuple(self._nodes), outputs)

    def with_redundancy(self, graph: Graph, notes: list[str]) -> Graph:
        """Tells each product of the graph about its mask, and its operands' copies and bits."""

        def load(tensor: Tensor) -> OnnxValue | None:
            proto = self._protos.get(tensor)
            return None if proto is None else loaded(tensor.name, proto, self._folder)

        masks = Masks(self._steps, graph.outputs, load)
        masked = masks.applied_to(with_repeats(graph.nodes, self._steps))
        nodes = tuple(with_widths(with_views(masked, self._steps), self._steps))
        notes += masks.notes
        return replace(graph, nodes=nodes)

    def _input(self, info: onnx.ValueInfoProto) -> OnnxValue:
        return typed(info.name, self._bound_type(info))

    def _stored(self, name: str, proto: onnx.TensorProto) -> OnnxValue:
        value = stored(name, proto, self._folder)
        self._protos[value.tensor] = proto
        return value

    def _bound_type(self, info: onnx.ValueInfoProto) -> onnx.TypeProto:
        if not info.type.tensor_type.HasField("shape"):
            return info.type
        shape = [extent_of(axis, self._sizes) for axis in axes_of(info)]
        return onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, shape)

    def _read_graph(self, graph: onnx.GraphProto, outer: NameScope) -> list[OnnxValue]:
        scope = outer.new_child()
        for proto in graph.initializer:
            scope[proto.name] = self._stored(proto.name, proto)
        for sparse in graph.sparse_initializer:
            type_ = onnx.helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
            scope[sparse.values.name] = typed(sparse.values.name, type_, is_constant=True)
        first, self._count = self._count, self._count + len(graph.node)
        for at in running_order(graph.node):
            proto = graph.node[at]
            name = str(proto.name or f"{proto.op_type}_{first + at}")
            place = f"node {name!r}"
            inputs = [_find(scope, x, place) if x else None for x in proto.input]
            captured = {x: _find(scope, x, place) for x in captured_by(proto)}
            call = OnnxCall(proto, name, place, inputs, captured, self._opsets)
            results = self._read_node(call, scope)
            self._steps += [(call, value) for value in results]
            for output, value in zip(proto.output, results, strict=False):
                scope[output] = value
                self._check_declared(output, value)
        return [_find(scope, x.name, "the graph's output") for x in graph.output]

    def _read_node(self, call: OnnxCall, scope: NameScope) -> list[OnnxValue]:
        if call.kind == "Constant" and isinstance(x := call.attribute("value"), onnx.TensorProto):
            return [self._stored(name, x) for name in call.proto.output]
        if branch := _branch_taken(call):
            return self._read_graph(branch, scope)
        return self._interpret(call)

    def _interpret(self, call: OnnxCall) -> list[OnnxValue]:
        is_constant = all(x.is_constant for x in call.reads) and not call.kind.startswith(_RANDOM)
        inherited = next((x.trouble for x in call.reads if x.trouble), "")
        reason = self._hidden_products(call)
        if call.kind in CONVERTERS:
            try:
                return self._convert(call, is_constant)
            except CannotRun:
                raise
            except (ValueError, TypeError) as error:  # An attribute may have any type.
                reason = inherited or str(error)

        types: list[onnx.TypeProto] = [onnx.TypeProto() for _ in call.proto.output]
        obstacle = _why_unresolved(call)
        try:
            types = infer_types(call)
            if (arrays := fold(call, types)) is not None:
                return list(map(constant, call.proto.output, arrays))
        except ValueError as error:
            obstacle = str(error)
        own = f"no shape is known after {call.place} ({call.proto.op_type}): {obstacle}"
        types = list(map(self._completed, call.proto.output, types))
        is_constant &= not reason and all(UNKNOWN not in shape_in(x) for x in types)
        named = zip(call.proto.output, types, strict=True)
        outputs = [typed(name, type_, is_constant, inherited or own) for name, type_ in named]
        check_reshape(call, outputs)
        if not is_constant:
            writes = [x.tensor for x in outputs if x.tensor.name]
            opaque = Opaque(str(call.proto.op_type), reason)
            self._nodes.append(call.node(opaque, [x.tensor for x in call.reads], writes))
        return outputs

    def _convert(self, call: OnnxCall, is_constant: bool) -> list[OnnxValue]:
        if not all(x.is_resolved for x in call.reads):
            raise ValueError("the shape of an input is not known")
        nodes = CONVERTERS[call.kind](call)
        written = {x.name: x for node in nodes for x in node.outputs}
        if any(name and name not in written for name in call.proto.output):
            raise ValueError("it has too many outputs")
        if not is_constant:
            self._nodes += nodes
        return [
            OnnxValue(x, tensor_type(x.dtype, x.shape), is_constant)
            if (x := written.get(name))
            else typed(name, onnx.TypeProto())
            for name in call.proto.output
        ]

    def _hidden_products(self, call: OnnxCall) -> str:
        if (call.proto.domain, call.proto.op_type) in self._functions:
            return "it is a function for another opset, and any products in it are left out"
        inner = (x for body in bodies_of(call.proto) for x in nested_nodes(body.node))
        if counts := Counter(x.op_type for x in inner if multiplies(x)):
            listed = ", ".join(f"{count} {kind}" for kind, count in counts.items())
            return f"its body holds products, which are left out: {listed}"
        return "it holds products, which are left out" if multiplies(call.proto) else ""

    def _completed(self, name: str, inferred: onnx.TypeProto) -> onnx.TypeProto:
        """Returns the inferred type, or the file's declaration where inference has no answer."""
        if name not in self._declared or UNKNOWN not in shape_in(inferred):
            return inferred
        declared = self._bound_type(self._declared[name])
        is_fixed = all(isinstance(axis, int) for axis in axes_of(self._declared[name]))
        may_be_stale = is_fixed and any(size != 1 for size in self._sizes.values())
        return inferred if may_be_stale or UNKNOWN in shape_in(declared) else declared

    def _check_declared(self, name: str, value: OnnxValue) -> None:
        """Drops all the file's declared shapes if this one is wrong."""
        if name in self._declared and value.is_resolved:
            shape = shape_in(self._bound_type(self._declared[name]))
            if UNKNOWN not in shape and shape != value.shape:
                self._declared = {}


def _find(scope: NameScope, name: str, reader: str) -> OnnxValue:
    if name not in scope:
        raise ValueError(f"{reader} needs {name!r:.200}, which nothing provides")
    return scope[name]


def _branch_taken(call: OnnxCall) -> "onnx.GraphProto | None":
    condition = call.optional(0) if call.kind == "If" else None
    if condition is None or condition.tensor.values is None:
        return None
    branch = call.attribute("then_branch" if condition.tensor.values.all() else "else_branch")
    return branch if isinstance(branch, onnx.GraphProto) else None


def _why_unresolved(call: OnnxCall) -> str:
    for value in call.reads[1:]:
        if value.is_constant and value.tensor.values is None and len(value.shape) < 2:
            return f"the elements of {value.tensor.name!r} are not available"
    return "it depends on the data"


def check_reshape(call: OnnxCall, outputs: list[OnnxValue]) -> None:
    """Refuses a reshape that changes the size, since inference believes a constant shape."""
    if call.kind == "Reshape" and call.reads and outputs:
        before, after = call.reads[0], outputs[0]
        if before.is_resolved and after.is_resolved and before.tensor.size != after.tensor.size:
            raise ValueError(
                f"{call.place} reshapes {before.shape} to {after.shape}, "
                "so the model cannot run at these sizes"
            )
