"""Truth values for each element, which are the reals 0 and 1."""

from einsmith.frontends.onnx.calls import Call
from einsmith.frontends.onnx.meanings.builder import Builder
from einsmith.graph import Tensor


def opposite(build: Builder, mask: Tensor) -> Tensor:
    return build.apply("positive", build.apply("-", 0.5, mask))


def negation(call: Call, build: Builder) -> Tensor:
    return opposite(build, build.real(call))


def where(call: Call, build: Builder) -> Tensor:
    mask, chosen, other = (build.real(call, at) for at in range(3))
    rest = build.apply("*", other, opposite(build, mask))
    return build.apply("+", build.apply("*", chosen, mask), rest)


def binarizer(call: Call, build: Builder) -> Tensor:
    threshold = call.attribute("threshold", 0.0)
    return build.apply("positive", build.affine(build.real(call), 1, -threshold))
