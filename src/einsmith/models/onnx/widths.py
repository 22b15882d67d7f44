"""Finds the operands of products that a model stores in fewer bits than it multiplies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from einsmith.ir.dtypes import bits_of
from einsmith.models.graph import Contraction, Node, Tensor
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.repeats import RESHAPES
from einsmith.models.onnx.values import OnnxValue

_PASSING = RESHAPES | {"DequantizeLinear", "Identity", "Transpose"}


def with_widths(
    nodes: Iterable[Node], steps: Sequence[tuple[OnnxCall, OnnxValue]]
) -> Iterator[Node]:
    """Yields the nodes, and gives each product its operands' `stored_bits`."""
    stored: dict[Tensor, int] = {}
    packed: dict[str, int] = {}  # These nodes unpack their own weights.
    for call, result in steps:
        if call.proto.op_type in _PASSING and call.reads:
            source = call.reads[0].tensor
            stored[result.tensor] = stored.get(source, bits_of(source.dtype))
        if call.proto.op_type == "MatMulNBits" and (bits := call.attribute("bits", 4)) in range(
            1, 9
        ):
            packed[call.name] = bits
    for node in nodes:
        if isinstance(product := node.operator, Contraction):
            read = zip(product.operands, node.inputs, strict=False)
            own = {name: stored[tensor] for name, tensor in read if tensor in stored}
            own |= {"w": packed[node.name]} if node.name in packed else {}
            node = replace(node, operator=replace(product, stored_bits=own)) if own else node
        yield node
