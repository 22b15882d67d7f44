"""Rewrites a quantised model in one form: float operators between Q and DQ nodes, and float ends.

Q is QuantizeLinear, and DQ is DequantizeLinear.
"""

from collections.abc import Iterator
from functools import partial

import onnx
from onnx.helper import make_node

from einsmith.models.onnx.calls import running_order

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

# Each operand is followed by its scale and its zero point. These are where the operands start,
# where the output's scale is, and where the bias is.
_OPERATORS: dict[str, tuple[range, int, int | None]] = {
    **dict.fromkeys(
        map("QLinear{}".format, ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")),
        (range(1), 3, None),
    ),
    **dict.fromkeys(("QLinearAdd", "QLinearMatMul", "QLinearMul"), (range(0, 6, 3), 6, None)),
    "QGemm": (range(0, 6, 3), 7, 6),
    "QLinearConcat": (range(2, 1 << 20, 3), 0, None),
    "QLinearConv": (range(0, 6, 3), 6, 8),
    "QLinearSoftmax": (range(1), 3, None),
}
_UNSIGNED = onnx.TensorProto.UINT8
# In this domain, Q and DQ take all their attributes whatever the model's opset.
_node = partial(make_node, domain="com.microsoft")


def is_quantized(model: onnx.ModelProto) -> bool:
    """Tells whether activations are quantised. If only weights are, it is a float model."""
    constants = {x.name for x in model.graph.initializer}
    for node in model.graph.node:
        if constants.issuperset(filter(None, node.input)):
            constants.update(node.output)
        elif node.op_type in (QUANTIZE, DEQUANTIZE, *_OPERATORS):
            return True
    return False


def _expanded(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Spells an operator of the QOperator form as DQ nodes, a float operator and a Q node."""
    if node.op_type not in _OPERATORS or any(
        x.name == "channels_last" and x.i for x in node.attribute
    ):
        yield node
        return
    starts, at_scale, at_bias = _OPERATORS[node.op_type]
    kind, given, stem = node.op_type[1:].removeprefix("Linear"), node.input, node.output[0]
    attributes = {x.name: x for x in node.attribute if x.name not in ("channels_last", "opset")}
    has_filters_first = kind == "Conv" or ("transB" in attributes and attributes["transB"].i)
    name = node.name or stem
    operands: list[str] = []

    def dequantized(inputs: list[str], axis: int) -> onnx.NodeProto:
        operands.append(f"{stem}/operand{len(operands)}")
        return _node(DEQUANTIZE, inputs, operands[-1:], name, axis=axis)

    for at in range(starts.start, min(starts.stop, len(given)), starts.step):
        yield dequantized(given[at : at + 3], 0 if has_filters_first else -1)
    if at_bias and any(given[at_bias : at_bias + 1]):
        yield make_node("Mul", [given[1], given[4]], [f"{stem}/bias_scale"], name)
        yield dequantized([given[at_bias], f"{stem}/bias_scale"], -1)
        if "alpha" in attributes:  # QGemm adds its bias before it scales.
            attributes["beta"] = onnx.helper.make_attribute("beta", attributes["alpha"].f)
    numbers = given[at_scale : at_scale + 2]
    real = make_node(kind, operands, [f"{stem}/real" if any(numbers) else stem], name)
    real.attribute.extend(attributes.values())
    yield real
    if any(numbers):
        yield _node(QUANTIZE, [real.output[0], *numbers], [stem], name)


def _with_real_input(info: onnx.ValueInfoProto, nodes: list[onnx.NodeProto]) -> None:
    """Puts a Q before an input of levels, with the numbers of the first DQ that it reaches."""
    reached, levels = {info.name}, f"{info.name}/levels"
    for node in nodes:
        if node.input and node.input[0] in reached:
            reached.update(node.output)
            if node.op_type == DEQUANTIZE:
                break
    else:
        return
    for reader in nodes:
        reader.input[:] = [levels if x == info.name else x for x in reader.input]
    element_type = info.type.tensor_type.elem_type
    first = _node(QUANTIZE, [info.name, *node.input[1:]], [levels], output_dtype=element_type)
    nodes.insert(0, first)
    info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def _with_real_output(info: onnx.ValueInfoProto, nodes: list[onnx.NodeProto]) -> None:
    """Puts a DQ after an output of levels, with the numbers of the Q that made them."""
    source, levels = info.name, f"{info.name}/levels"
    for node in reversed(nodes):
        if source in node.output and node.op_type == QUANTIZE:
            break
        if source in node.output and node.input:
            source = node.input[0]
    else:
        return
    for names in (x for each in nodes for x in (each.input, each.output)):
        names[:] = [levels if x == info.name else x for x in names]
    nodes.append(_node(DEQUANTIZE, [levels, *node.input[1:]], [info.name]))
    info.ClearField("type")


def to_qdq(model: onnx.ModelProto, notes: list[str]) -> None:
    graph = model.graph
    nodes = [x for at in running_order(graph.node) for x in _expanded(graph.node[at])]
    constants = {x.name for x in graph.initializer}
    ends = [("input", x, _with_real_input) for x in graph.input if x.name not in constants]
    ends += [("output", x, _with_real_output) for x in graph.output]
    for role, info, convert in ends:
        if info.type.tensor_type.elem_type == _UNSIGNED:
            note = f"the file's {role} is uint8; the C's is int8, each element 128 less"
            notes += [note] * (note not in notes)
        if info.type.tensor_type.elem_type in (_UNSIGNED, onnx.TensorProto.INT8):
            convert(info, nodes)
    graph.CopyFrom(
        onnx.GraphProto(
            node=nodes, input=graph.input, output=graph.output, initializer=graph.initializer
        )
    )
