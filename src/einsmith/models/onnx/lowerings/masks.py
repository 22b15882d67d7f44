"""Lowers element-wise truth values, which become the reals 0 and 1."""

from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.arithmetic import magnitude
from einsmith.models.onnx.lowerings.builder import GraphBuilder


def opposite(build: GraphBuilder, mask: Tensor) -> Tensor:
    if mask.values is not None:
        return build.constant(1 - mask.values, mask.name)
    return build.apply("positive", build.apply("-", 0.5, mask))


def negation(call: OnnxCall, build: GraphBuilder) -> Tensor:
    return opposite(build, build.real(call))


def connective(call: OnnxCall, build: GraphBuilder, function: str) -> Tensor:
    return build.apply(function, build.real(call), build.real(call, 1))


def equal(call: OnnxCall, build: GraphBuilder) -> Tensor:
    distance = magnitude(build, build.apply("-", build.real(call), build.real(call, 1)))
    return opposite(build, build.apply("positive", distance))


def is_nan(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers the IsNaN with which PyTorch tests attention's weights for a wholly masked row."""
    x = build.real(call)
    maker = build.makers.get(build.before_reshape(build.beneath(x)[0]))
    has_varying_mask = any(node.operator == op.Elementwise("positive") for node in build.nodes)
    if has_varying_mask or not (maker and maker.operator == op.Elementwise("share")):
        raise ValueError("integers have no NaN, so it may only follow a softmax with a fixed mask")
    return build.filled(x.shape, 0)


def where(call: OnnxCall, build: GraphBuilder) -> Tensor:
    mask, chosen, other = (build.real(call, at) for at in range(3))
    if mask.values is not None and not mask.values.any() and other.shape == call.shapes[0]:
        return other
    rest = build.apply("*", other, opposite(build, mask))
    result = build.apply("+", build.apply("*", chosen, mask), rest)
    build.selections.add(build.beneath(result)[0])
    return result


def binarizer(call: OnnxCall, build: GraphBuilder) -> Tensor:
    threshold = call.attribute("threshold", 0.0)
    return build.apply("positive", build.affine(build.real(call), 1, -threshold))
