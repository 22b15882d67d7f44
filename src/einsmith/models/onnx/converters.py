"""Lists the operators whose products the reader finds for the mapper.

A converter gets a node whose inputs all have shapes. It returns graph nodes that write the node's
outputs, or raises a ValueError that says why it cannot.
"""

import re
from collections.abc import Callable
from functools import partial

import onnx

from einsmith.models.graph import Node
from einsmith.models.onnx.calls import OnnxCall, kind_of
from einsmith.models.onnx.convolutions import convolution, transposed_convolution
from einsmith.models.onnx.products import (
    InputPositions,
    einsum,
    linear_model,
    matrix_product,
    packed_matrix_product,
)
from einsmith.models.onnx.sequences import attention, recurrent

_CONVOLUTIONS = {
    "Conv": InputPositions(bias=2),
    "ConvInteger": InputPositions(),
    "QLinearConv": InputPositions(second=3, bias=8, type_like=7),
    "com.microsoft.FusedConv": InputPositions(bias=2),
    "com.microsoft.QLinearConv": InputPositions(second=3, bias=8, type_like=7),
}
_MATRIX_PRODUCTS = {
    "Gemm": InputPositions(bias=2),
    "MatMul": InputPositions(),
    "MatMulInteger": InputPositions(),
    "QLinearMatMul": InputPositions(second=3, type_like=7),
    "com.microsoft.DynamicQuantizeMatMul": InputPositions(),
    "com.microsoft.FusedGemm": InputPositions(bias=2),
    "com.microsoft.FusedMatMul": InputPositions(),
    "com.microsoft.MatMulInteger16": InputPositions(),
    "com.microsoft.MatMulIntegerToFloat": InputPositions(type_like=2),
    "com.microsoft.QGemm": InputPositions(second=3, type_like=8),
    "com.microsoft.TransposeMatMul": InputPositions(),
}

CONVERTERS: dict[str, Callable[[OnnxCall], list[Node]]] = {
    **{kind: partial(convolution, at=at) for kind, at in _CONVOLUTIONS.items()},
    **{kind: partial(matrix_product, at=at) for kind, at in _MATRIX_PRODUCTS.items()},
    "Attention": attention,
    "ConvTranspose": transposed_convolution,
    "Einsum": einsum,
    "GRU": partial(recurrent, gates=3),
    "LSTM": partial(recurrent, gates=4),
    "RNN": partial(recurrent, gates=1),
    "ai.onnx.ml.LinearClassifier": linear_model,
    "ai.onnx.ml.LinearRegressor": linear_model,
    "com.microsoft.MatMulNBits": packed_matrix_product,
}

_PRODUCT_NAMES = re.compile(r"Attention|Conv(?![a-z])|Gemm|LSTM|MatMul|MoE")


def multiplies(node: onnx.NodeProto) -> bool:
    """Tells whether a node holds matrix products, be there a converter for it or not."""
    return kind_of(node) in CONVERTERS or bool(_PRODUCT_NAMES.search(str(node.op_type)))
