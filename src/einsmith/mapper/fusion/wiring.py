"""Finds how the layers of an ONNX model, a program or a shipped network are connected."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import prod

from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Affine
from einsmith.mapper.fusion.dataflow import Dataflow, DerivedTensor, ViewedTensor, touched_by
from einsmith.mapper.fusion.programs import ProgramWiring
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.redundancy import copied_digits
from einsmith.models.graph import Contraction, Graph, Node, Opaque, Tensor, walk
from einsmith.models.graph.views import AxisReach, AxisSource, InputView, broadcast_view

_Layers = Mapping[int, Sequence[NetworkLayer]]  # They are listed under their origins' ids.


def dataflow_of(network: LayerList) -> Dataflow:
    flow, layers = Dataflow(), defaultdict(list)
    for layer in network.layers:
        layers[id(layer.origin)].append(layer)
    if isinstance(network.source, Graph):
        _wire_graph(flow, network.source, layers)
    elif isinstance(network.source, Workload):
        ProgramWiring(flow, network.source, layers).run()
    elif network.name in ("vgg16", "resnet18"):
        _wire_classifier(flow, network.layers)
    else:
        for layer in network.layers:
            _add_unconnected(flow, layer)
    return flow


def _with_given_factors(
    flow: Dataflow, layer: NetworkLayer
) -> tuple[list[DerivedTensor], list[ViewedTensor]]:
    factors = layer.statement.factors
    views = [touched_by(x, layer.sizes) for x in (*factors, layer.statement.output)]
    names = (f"{layer.name}.{x.tensor}" for x in factors)
    return list(map(flow.given, names, (x.shape for x in views))), views


def _add_unconnected(flow: Dataflow, layer: NetworkLayer) -> None:
    flow.export(flow.product(layer, layer.name, *_with_given_factors(flow, layer)))


def _wire_graph(flow: Dataflow, graph: Graph, layers: _Layers) -> None:
    values = {x: flow.given(x.name, x.shape) for x in graph.inputs}
    parameters: dict[Tensor, DerivedTensor] = {}

    def value_of(tensor: Tensor) -> DerivedTensor:
        if tensor not in values and tensor not in parameters:
            parameters[tensor] = flow.given(tensor.name, tensor.shape)
        return values.get(tensor) or parameters[tensor]

    for node in graph.nodes:
        own, operator = layers.get(id(node), ()), node.operator
        if isinstance(operator, Contraction) and len(own) == 1:
            values[node.output] = _add_node(flow, own[0], node, operator, value_of)
        elif isinstance(operator, Opaque) and not operator.reason and _is_shaped(node):
            views = dict(enumerate(operator.views))
            for output in node.outputs:
                is_viewed = output.shape == node.outputs[0].shape or operator.kind == "Split"
                reads = [
                    (values[x], views.get(at) if is_viewed else None)
                    for at, x in enumerate(node.inputs)
                    if x in values
                ]
                values[output] = flow.between(output.name, output.shape, reads)
        else:
            needed = [values[x] for x in (*node.inputs, *node.captured) if x in values]
            for inner, _ in walk(Graph((), (node,), ())):
                for layer in layers.get(id(inner), ()):
                    _add_unconnected(flow, layer)
            for output in node.outputs:
                values[output] = flow.through_dram(output.name, output.shape, needed)
                values[output].tensor.ready = len(flow.layers) - 1
    for output in graph.outputs:
        flow.export(value_of(output))


def _is_shaped(node: Node) -> bool:
    return all(min(x.shape, default=1) > 0 for x in (*node.inputs, *node.outputs))


def _add_node(
    flow: Dataflow,
    layer: NetworkLayer,
    node: Node,
    product: Contraction,
    value_of: Callable[[Tensor], DerivedTensor],
) -> DerivedTensor:
    digits, tensors = (
        copied_digits(product)[0],
        dict(zip(product.operands, node.inputs, strict=True)),
    )

    def viewed(access: Access) -> ViewedTensor:
        axes: list[tuple[int, Affine | None]] = []
        for extent, subscript in zip(product.shapes[access.tensor], access.subscripts, strict=True):
            axes += [
                (layer.sizes[name], None if access.tensor in repeating else Affine.of(name))
                for name, repeating in digits.get(str(subscript), ())
            ] or [(extent, subscript)]
        return ViewedTensor(tuple(x for x, _ in axes), tuple(x for _, x in axes))

    statement, shape = product.statement, product.shapes[product.statement.output.tensor]
    reads = [value_of(tensors[x.tensor]) for x in statement.factors]
    views = list(map(viewed, (*statement.factors, statement.output)))
    result = flow.product(layer, node.output.name, reads, views)
    added = [
        (value_of(tensors[x.tensor]), broadcast_view(product.shapes[x.tensor], shape))
        for x in statement.extras
        if value_of(tensors[x.tensor]).tensor.ready >= 0
    ]
    return flow.between(node.output.name, shape, [(result, broadcast_view(shape, shape)), *added])


def _wire_classifier(flow: Dataflow, layers: Sequence[NetworkLayer]) -> None:
    """Connects VGG or ResNet by torchvision's names. A pool stands where the images shrink."""
    value = shortcut = flow.given("image", (1, 3, 224, 224))
    for layer, after in zip(layers, (*(x.name for x in layers[1:]), ""), strict=True):
        reads, views = _with_given_factors(flow, layer)
        at = int(len(views[0].shape) == 2)  # A dense layer has its weights first.
        if not at:  # Its padding is not stored.
            axes = views[0].subscripts[-2:]
            image = (x.terms[0][1] * layer.sizes[x.terms[0][0]] for x in axes if x)
            views[0] = views[0]._replace(shape=(*views[0].shape[:-2], *image))
        if "downsample" in layer.name:
            value, shortcut = shortcut, value
        if value.size != prod(shape := views[at].shape):
            pool = AxisReach(2, -1 if layer.name.startswith("layer") else 0, 1)
            same = broadcast_view(value.tensor.shape, shape)
            moved = (x or AxisSource(axis, pool) for axis, x in enumerate(same.sources))
            view = None if at else InputView(same.shape, tuple(moved))
            value = flow.between("pool", shape, [(value, view)])
        shortcut = value if layer.name.endswith(".conv1") else shortcut
        reads[at] = value
        value = flow.product(layer, layer.name, reads, views)
        if layer.name.endswith(("conv2", "downsample.0")) and "downsample" not in after:
            view = broadcast_view(views[-1].shape, views[-1].shape)
            value = flow.between(layer.name, view.shape, [(value, view), (shortcut, view)])
    flow.export(value)
