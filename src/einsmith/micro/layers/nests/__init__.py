"""Defines each integer operator as loop nests: its meaning, and its C if it has no kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from einsmith.micro.layers.nests import functions, products
from einsmith.micro.layers.nests.terms import Nests
from einsmith.micro.program.steps import LoopStep
from einsmith.micro.program.values import FlatArray
from einsmith.models.graph import Node, integer

_WRITERS: dict[type, Callable[[Nests, Any], None]] = {
    integer.Int8Convolution: products.write_convolution,
    integer.Pool: products.write_pool,
    integer.MatrixProduct: products.write_matrix_product,
    integer.Lstm: products.write_lstm,
    integer.Arithmetic: functions.write_arithmetic,
    integer.Rescale: functions.write_function,
    integer.Sigmoid: functions.write_function,
    integer.LookupTable: functions.write_function,
    integer.Reduce: functions.write_reduction,
    integer.ArgExtreme: functions.write_reduction,
    integer.Softmax: functions.write_softmax,
    integer.LogSoftmax: functions.write_softmax,
    integer.WideSoftmax: functions.write_wide_softmax,
    integer.UnitLength: functions.write_normalisation,
    integer.Rearrange: functions.write_rearrangement,
    integer.Gather: functions.write_gather,
    integer.Bilinear: functions.write_bilinear,
}


def has_kernel(node: Node) -> bool:
    """Tells whether a kernel runs the node. Most take only bytes, and one image."""
    first, are_bytes = node.inputs[0], all(x.dtype == np.int8 for x in node.inputs + node.outputs)
    match layer := node.operator:
        case integer.Int8Convolution(y, x, weights=weights):
            is_one = first.size == y.extent * x.extent * layer.channels
            return are_bytes and is_one and bool(-128 <= weights.min() <= weights.max() <= 127)
        case integer.Pool():
            return are_bytes and first.shape[0] == 1
        case integer.Arithmetic(function):
            return are_bytes and function in ("+", "-", "*")
        case integer.Reduce():
            return are_bytes and not layer.is_least
        case integer.LookupTable() | integer.Softmax():
            return are_bytes
    return isinstance(layer, integer.Rearrange)


def nests_of(node: Node, inputs: tuple[FlatArray, ...], output: FlatArray) -> list[LoopStep]:
    nests = Nests(node, inputs, output)
    _WRITERS[type(node.operator)](nests, node.operator)
    return nests.steps
