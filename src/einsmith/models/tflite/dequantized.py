"""Lowers the float operators that a converter leaves between DEQUANTIZE and QUANTIZE.

A function of one int8 element has only 256 results, so any chain of them becomes one table.
"""

import math
from collections.abc import Callable

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor, integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator
from einsmith.models.tflite.functions import LEVELS, factor_of, in_float32, nearest
from einsmith.models.tflite.uses import Dequantized, OperatorUse, range_of, require

_LOG_BITS = 16  # A float LOG_SOFTMAX gets so many after the point.

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ABS": np.abs,
    "CEIL": np.ceil,
    "COS": in_float32(np.cos),
    "ELU": lambda x: np.where(x < 0, in_float32(np.exp)(x) - np.float32(1), x),
    "EXP": in_float32(np.exp),
    "FLOOR": np.floor,
    "GELU": in_float32(lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))),
    "LOG": in_float32(np.log),
    "NEG": np.negative,
    "ROUND": np.rint,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SIN": in_float32(np.sin),
    "SQRT": np.sqrt,
    "SQUARE": np.square,
}
_WITH_A_CONSTANT = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}
_WITH_A_CONSTANT |= {"MAXIMUM": np.maximum, "MINIMUM": np.minimum}


def function_of(use: OperatorUse) -> Callable[[Array], Array]:
    if use.options.get("Approximate"):
        return in_float32(
            lambda x: x / 2 * (1 + np.tanh((x + 0.044715 * x**3) / (np.pi / 2) ** 0.5))
        )
    return FUNCTIONS[use.kind]


def reals_of(view: Dequantized) -> Array:
    source = view.source
    require(source.dtype == np.int8, "floating point is tabulated only for int8")
    own = ((LEVELS - source.zero_point) * source.scale).astype(np.float32)
    return own if view.reals is None else view.reals


def quantized(reals: Array, like: Tensor) -> Array:
    steps = nearest(np.nan_to_num(reals / np.float32(like.scale)))
    return np.asarray(np.clip(steps + like.zero_point, *range_of(like.dtype)))


def table_of(levels: Array, output: Tensor) -> Operator:
    is_idle = output.dtype == np.int8 and (levels == LEVELS).all()
    return op.Reshape() if is_idle else integer.LookupTable(levels)


def quantizing(view: Dequantized, output: Tensor) -> Operator:
    ours, theirs = ((x.dtype, x.scale, x.zero_point) for x in (view.source, output))
    if view.reals is None and ours == theirs:
        return op.Reshape()
    return table_of(quantized(reals_of(view), output), output)


def read_dequantize(use: OperatorUse) -> None:
    source = use.input()
    require(source.size == use.stored_output.size, "it changes the number of elements")
    use.reading.floats[use.outputs[0]] = Dequantized(source)


def _log_softmax(use: OperatorUse, view: Dequantized) -> Dequantized:
    source = view.source
    require(view.reals is None and source.dtype == np.int8, "its input is not dequantised int8")
    require(source.shape and source.shape[-1] < 4096, "it has not 1 to 4,095 classes")
    require(2**-26 < source.scale < 16, f"its input has the scale {source.scale:g}")
    powers = np.minimum(nearest(np.exp(-np.arange(256) * source.scale) * 2**31), 2**31 - 1)
    layer = integer.LogSoftmax(powers, factor_of(source.scale * 2**26), 255, _LOG_BITS)
    result = Tensor(use.stored_output.name, source.shape, np.dtype(np.int32), scale=2**-_LOG_BITS)
    use.reading.notes.append(f"{use.place}, LOG_SOFTMAX, is float32; the C's is in 65,536ths")
    return Dequantized(use.add(layer, [source], result))


def read_float_operator(use: OperatorUse) -> None:
    floats, is_binary = use.reading.floats, use.kind in _WITH_A_CONSTANT
    is_known = is_binary or use.kind in FUNCTIONS or use.kind == "LOG_SOFTMAX"
    require(is_known, "it works in float32")
    views = [floats.get(x) for x in use.inputs]
    sources = {x.source for x in views if x}
    constants = [use.stored(at) for at, view in enumerate(views) if not view]
    is_alone = len(sources) == 1 and all(x.values is not None and x.size == 1 for x in constants)
    is_plain = len(views) == 1 + is_binary and not use.options.get("FusedActivationFunction")
    require(is_alone and is_plain, "it works in float32")
    (source,) = sources
    require(source.size == use.stored_output.size, "it changes the number of elements")
    if use.kind == "LOG_SOFTMAX":
        floats[use.outputs[0]] = _log_softmax(use, floats[use.inputs[0]])
        return
    operands = [reals_of(x) if x else np.float32(constants[0].values).ravel() for x in views]
    function = _WITH_A_CONSTANT[use.kind] if is_binary else function_of(use)
    floats[use.outputs[0]] = Dequantized(source, function(*operands))
