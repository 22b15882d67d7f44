"""Truth values for each element, which are the reals 0 and 1."""

from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import Call
from einsmith.models.onnx.meanings.arithmetic import magnitude
from einsmith.models.onnx.meanings.builder import Builder


def opposite(build: Builder, mask: Tensor) -> Tensor:
    if mask.values is not None:
        return build.constant(1 - mask.values, mask.name)
    return build.apply("positive", build.apply("-", 0.5, mask))


def negation(call: Call, build: Builder) -> Tensor:
    return opposite(build, build.real(call))


def connective(call: Call, build: Builder, function: str) -> Tensor:
    return build.apply(function, build.real(call), build.real(call, 1))


def equal(call: Call, build: Builder) -> Tensor:
    distance = magnitude(build, build.apply("-", build.real(call), build.real(call, 1)))
    return opposite(build, build.apply("positive", distance))


def is_nan(call: Call, build: Builder) -> Tensor:
    """PyTorch asks this of attention's weights, in case a mask left a whole row out."""
    x = build.real(call)
    maker = build.makers.get(build.before_reshape(build.beneath(x)[0]))
    has_varying_mask = any(node.operator == op.Elementwise("positive") for node in build.nodes)
    if has_varying_mask or not (maker and maker.operator == op.Elementwise("share")):
        raise ValueError("integers have no NaN, so it may only follow a softmax with a fixed mask")
    return build.filled(x.shape, 0)


def where(call: Call, build: Builder) -> Tensor:
    mask, chosen, other = (build.real(call, at) for at in range(3))
    if mask.values is not None and not mask.values.any() and other.shape == call.shapes[0]:
        return other
    rest = build.apply("*", other, opposite(build, mask))
    result = build.apply("+", build.apply("*", chosen, mask), rest)
    build.selections.add(build.beneath(result)[0])
    return result


def binarizer(call: Call, build: Builder) -> Tensor:
    threshold = call.attribute("threshold", 0.0)
    return build.apply("positive", build.affine(build.real(call), 1, -threshold))
