"""Infers the types of one node's outputs, and their values where they are shape arithmetic."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from einsmith.ir.dtypes import Array
from einsmith.models.onnx.calls import OnnxCall, bodies_of, domain_of, nested_nodes
from einsmith.models.onnx.values import MAX_LOADED_ELEMENTS, UNKNOWN, OnnxValue, shape_in

MAX_FOLDED_ELEMENTS = 1 << 16

# Their results are no larger than their inputs, but only running them tells the size.
_SELECTIONS = frozenset({"Compress", "NonZero", "Unique"})
# Each takes time in proportion to its tensors.
_ARITHMETIC = _SELECTIONS | {
    *("Abs", "Add", "And", "ArgMax", "ArgMin", "Cast", "CastLike", "Ceil", "Clip", "Concat"),
    *("Constant", "ConstantOfShape", "CumSum", "Div", "Equal", "Expand", "Flatten", "Floor"),
    *("Gather", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Identity", "Less"),
    *("LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range"),
    *("Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Relu", "Reshape"),
    *("Round", "ScatterElements", "ScatterND", "Shape", "Sign", "Size", "Slice", "Split", "Sqrt"),
    *("Squeeze", "Sub", "Sum", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor"),
    "ReduceL2",  # A weight norm has this.
}

# `onnx` has no schemas for ONNX Runtime's operators. Each is listed with a standard operator whose
# first output has the same type, and with the inputs that this takes.
_STAND_INS = {
    "LayerNormalization": ("Identity", (0,)),  # It also writes this before opset 17.
    "SimplifiedLayerNormalization": ("Identity", (0,)),
    **{
        f"com.microsoft.{kind}": stand_in
        for kinds, stand_in in {
            "BiasGelu FastGelu Gelu QuickGelu BiasSoftmax RotaryEmbedding": ("Identity", (0,)),
            "SkipLayerNormalization SkipSimplifiedLayerNormalization": ("Identity", (0,)),
            "QLinearLeakyRelu QLinearSigmoid QLinearSoftmax": ("Identity", (0,)),
            "QLinearAdd QLinearMul": ("Add", (0, 3)),
            "QLinearAveragePool": ("AveragePool", (0,)),
            "QLinearConcat": ("Concat", range(2, 1 << 20, 3)),
            "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,)),
            "QuantizeLinear": ("QuantizeLinear", (0, 1, 2)),
            "DequantizeLinear": ("DequantizeLinear", (0, 1, 2)),
        }.items()
        for kind in kinds.split()
    },
}


def infer_types(call: OnnxCall) -> list[onnx.TypeProto]:
    """Returns the outputs' types, or raises a ValueError that says what is in the way."""
    is_standard = call.kind == "LayerNormalization" and call.opset >= 17
    has_stand_in = call.kind in _STAND_INS and not is_standard
    inferred = _infer_by_stand_in(call) if has_stand_in else _infer_by_schema(call)
    return [inferred.get(name, onnx.TypeProto()) for name in call.proto.output]


def _infer_by_schema(call: OnnxCall) -> dict[str, onnx.TypeProto]:
    named = {x: value for x, value in zip(call.proto.input, call.inputs, strict=True) if value}
    types = {name: value.type for name, value in (named | dict(call.captured)).items()}
    data = {
        name: onnx.numpy_helper.from_array(value.tensor.values)
        for name, value in named.items()
        if value.tensor.values is not None and value.tensor.size <= MAX_LOADED_ELEMENTS
    }
    if call.kind == "Resize":
        data |= _scales_for_inference(call)
    _forget_declared_shapes(call.proto)
    # Runtimes drop a last window that starts in the padding; schemas say so only from 22 on.
    newer = {"": max(call.opset, 22)} if call.attribute("ceil_mode") else {}
    return _infer(call.proto, types, data, {**call.opsets, **newer})


def _scales_for_inference(call: OnnxCall) -> dict[str, onnx.TensorProto]:
    """Returns scales that give ONNX Runtime's lengths, which are products in float32.

    Inference multiplies in double precision, where 10 times the float32 of 0.7 is under 7.
    """
    at, shape = 2 if call.opset > 10 else 1, call.input(0).shape
    scales = value.tensor.values if (value := call.optional(at)) else None
    extents = np.take(shape, call.attribute("axes", range(len(shape))), mode="wrap")
    if scales is None or scales.shape != extents.shape or min(shape, default=0) < 1:
        return {}
    lengths = np.floor(np.multiply(scales, extents, dtype=np.float32))
    safe = np.asarray((lengths + 0.5) / extents, np.float32)
    return {call.proto.input[at]: onnx.numpy_helper.from_array(safe)}


def _infer(
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    data: dict[str, onnx.TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, onnx.TypeProto]:
    domain = node.domain = domain_of(node.domain)
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
        return dict(onnx.shape_inference.infer_node_outputs(schema, node, types, data, {}, imports))
    except (onnx.defs.SchemaError, TypeError):
        raise ValueError("onnx does not define it") from None
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error).strip().partition("\n")[0]) from None
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"onnx cannot infer its shape: {error}") from None


def _infer_by_stand_in(call: OnnxCall) -> dict[str, onnx.TypeProto]:
    kind, positions = _STAND_INS[call.kind]
    if call.attribute("channels_last"):
        raise ValueError("its channels come last")
    taken = [x for at, x in enumerate(call.inputs) if x and at in positions]
    types = {f"input{at}": onnx.TypeProto() for at in range(len(taken))}
    for copy, value in zip(types.values(), taken, strict=True):
        copy.CopyFrom(value.type)
        if "QLinear" in call.kind:  # The standard pools take no integers.
            copy.tensor_type.elem_type = onnx.TensorProto.FLOAT
    node = onnx.helper.make_node(kind, list(types), call.proto.output[:1])
    known = onnx.defs.get_schema(kind).attributes
    node.attribute.extend(x for x in call.proto.attribute if x.name in known)
    results = _infer(node, types, {}, {"": onnx.defs.onnx_opset_version()})
    for result in results.values() if "QLinear" in call.kind else ():
        result.tensor_type.elem_type = taken[0].type.tensor_type.elem_type
    if "Skip" in call.kind:  # The fourth output is the sum before normalisation.
        results |= dict.fromkeys(call.proto.output[3:4], taken[0].type)
    return results


def _forget_declared_shapes(node: onnx.NodeProto) -> None:
    """Clears the shapes declared in a node's bodies, which may date from another batch size."""
    for body in (body for inner in nested_nodes([node]) for body in bodies_of(inner)):
        body.ClearField("value_info")
        for info in (*body.input, *body.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def fold(
    call: OnnxCall,
    types: Sequence[onnx.TypeProto],
    most_elements: int = MAX_FOLDED_ELEMENTS,
    kinds: str = "biuf",
) -> list[Array] | None:
    """Returns the outputs' values, if they are small and known before the model runs."""
    if call.kind not in _ARITHMETIC:
        return None
    feeds = {}
    for at, (name, value) in enumerate(zip(call.proto.input, call.inputs, strict=True)):
        if value is not None:
            feeds[name] = _elements(call.kind, at, value)
            if feeds[name] is None:
                return None
    for shape in map(shape_in, () if call.kind in _SELECTIONS else types):
        if UNKNOWN in shape or math.prod(shape) > most_elements:
            return None
    arrays = evaluator_of(call)(feeds)
    return arrays if all(array.dtype.kind in kinds for array in arrays) else None


def evaluator_of(call: OnnxCall) -> Callable[[Mapping[str, Any]], list[Array]]:
    """Returns a function that runs one node in `onnx.reference`."""
    outputs = [onnx.ValueInfoProto(name=name) for name in call.proto.output]
    graph = onnx.GraphProto(node=[call.proto], output=outputs)
    evaluator = cache(lambda: ReferenceEvaluator(graph, opsets=dict(call.opsets)))

    def evaluate(feeds: Mapping[str, Any]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return list(map(np.asarray, evaluator().run(None, dict(feeds))))
        except Exception as error:  # The evaluator passes on whatever NumPy raises.
            raise ValueError(f"it cannot be evaluated: {error!s:.200}") from None

    return evaluate


def _elements(kind: str, position: int, value: OnnxValue) -> "Array | None":
    if kind in ("Shape", "Size") and value.is_resolved:
        return np.broadcast_to(np.False_, value.shape)
    if kind == "CastLike" and position == 1 and value.type.tensor_type.elem_type:
        return np.zeros((), value.tensor.dtype)
    return value.tensor.values
