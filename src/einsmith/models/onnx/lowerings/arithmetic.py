"""Lowers element-wise operators: activations, sums, products, scalings and truth values."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder, known

_GREATEST_POWER = 4
_UNBOUNDED = 1e38  # Exporters write float32's extremes for a bound that is absent.


def _leaky(build: GraphBuilder, x: Tensor, slope: Tensor | float) -> Tensor:
    above, below = build.clipped(x, low=0), build.clipped(x, high=0)
    return build.apply("+", above, build.apply("*", below, slope))


def _hard_sigmoid(build: GraphBuilder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return build.clipped(build.affine(x, alpha, beta), 0, 1)


def _elu(build: GraphBuilder, x: Tensor, alpha: float, rate: float = 1) -> Tensor:
    decay = build.apply("exp", build.affine(build.clipped(x, high=0), rate))
    return build.apply("+", build.clipped(x, low=0), build.affine(decay, alpha, -alpha))


def _celu(call: OnnxCall, build: GraphBuilder, x: Tensor) -> Tensor:
    if (alpha := call.attribute("alpha", 1.0)) <= 0:
        raise ValueError("its alpha is not positive")
    return _elu(build, x, alpha, 1 / alpha)


def _selu(call: OnnxCall, build: GraphBuilder, x: Tensor) -> Tensor:
    unscaled = _elu(build, x, call.attribute("alpha", 1.6732632))
    return build.affine(unscaled, call.attribute("gamma", 1.0507010))


def _softplus(build: GraphBuilder, x: Tensor) -> Tensor:
    """Builds a softplus in the form whose exponential stays within 1."""
    small = build.apply("exp", build.apply("negate", build.magnitude(x)))
    above = build.clipped(x, low=0)
    return build.apply("+", above, build.apply("log_from_1", build.affine(small, 1, 1)))


def _gelu(call: OnnxCall, build: GraphBuilder, x: Tensor) -> Tensor:
    if call.attribute("approximate", "none") == "tanh":
        gain, near = math.sqrt(2 / math.pi), build.clipped(x, -4, 4)  # Beyond 4, tanh is flat.
        factor = build.affine(build.apply("*", near, near), 0.044715 * gain, gain)
        step = build.apply("tanh", build.apply("*", near, factor))
    else:
        step = build.apply("erf", build.affine(x, math.sqrt(0.5)))
    return build.apply("*", x, build.affine(step, 0.5, 0.5))


def _operand_of(build: GraphBuilder, x: Tensor, function: Any, *others: float) -> Tensor | None:
    """Returns what that function was applied to, if it made x with just those other numbers."""
    node = build.makers.get(x)
    if not node or node.operator != op.Elementwise(function):
        return None
    data = [y for y in node.inputs if y.values is None or y.size > 1]
    numbers = tuple(y.values.item() for y in node.inputs if y.values is not None and y.size == 1)
    return data[0] if len(data) == 1 and numbers == others else None


def _reciprocal(build: GraphBuilder, x: Tensor) -> Tensor:
    """Builds 1 / x, or a sigmoid where scikit-learn spells one as 1 / (1 + exp(-x)), whose
    exponential no integer holds.
    """
    power = _operand_of(build, x, "+", 1)
    if not (exponent := power and _operand_of(build, power, "exp")):
        return build.apply("divide", 1, x)
    logits = build.apply("negate", exponent)
    build.logits[result := build.apply("sigmoid", logits)] = logits
    return result


def _added(build: GraphBuilder, a: Tensor, b: Tensor) -> Tensor:
    total, (lesser, greater) = build.apply("+", a, b), sorted((a, b), key=lambda x: x.size)
    return build.ranked_as(greater, total) if lesser.size == 1 < greater.size else total


ACTIVATIONS: dict[str, Callable[[OnnxCall, GraphBuilder, Tensor], Tensor]] = {
    "Abs": lambda call, build, x: build.magnitude(x),
    "Celu": _celu,
    "Elu": lambda call, build, x: _elu(build, x, call.attribute("alpha", 1.0)),
    "Erf": lambda call, build, x: build.apply("erf", x),
    "Exp": lambda call, build, x: build.apply("exp", x),
    "Gelu": _gelu,
    "HardSigmoid": lambda call, build, x: _hard_sigmoid(
        build, x, call.attribute("alpha", 0.2), call.attribute("beta", 0.5)
    ),
    "HardSwish": lambda call, build, x: build.apply("*", x, _hard_sigmoid(build, x, 1 / 6, 0.5)),
    "LeakyRelu": lambda call, build, x: _leaky(build, x, call.attribute("alpha", 0.01)),
    "Log": lambda call, build, x: build.apply("log", x),
    "Mish": lambda call, build, x: build.apply("*", x, build.apply("tanh", _softplus(build, x))),
    "Neg": lambda call, build, x: build.apply("negate", x),
    "Not": lambda call, build, x: build.opposite(x),
    "PRelu": lambda call, build, x: _leaky(build, x, build.real(call, 1)),
    "Reciprocal": lambda call, build, x: _reciprocal(build, x),
    "Relu": lambda call, build, x: build.clipped(x, low=0),
    "Selu": _selu,
    "Sigmoid": lambda call, build, x: build.apply("sigmoid", x),
    "Softplus": lambda call, build, x: _softplus(build, x),
    "Softsign": lambda call, build, x: build.apply(
        "share", x, build.affine(build.magnitude(x), 1, 1)
    ),
    "Sqrt": lambda call, build, x: build.apply("sqrt", x),
    "Swish": lambda call, build, x: build.apply(
        "*", x, build.apply("sigmoid", build.affine(x, call.attribute("alpha", 1.0)))
    ),
    "Tanh": lambda call, build, x: build.apply("tanh", x),
}


def activation(call: OnnxCall, build: GraphBuilder) -> Tensor:
    return ACTIVATIONS[call.kind](call, build, build.real(call))


def _extreme(build: GraphBuilder, a: Tensor, b: Tensor, function: str) -> Tensor:
    a, b = sorted((a, b), key=lambda x: x.values is not None)
    if b.values is not None and b.size == 1 and len(b.shape) <= len(a.shape):
        return build.clipped(a, **{"low" if function == "max" else "high": b.values.item()})
    return build.apply(function, a, b)


COMBINATIONS: dict[str, Callable[[GraphBuilder, Tensor, Tensor], Tensor]] = {
    "Add": _added,
    "And": lambda build, a, b: build.apply("min", a, b),
    "Max": lambda build, a, b: _extreme(build, a, b, "max"),
    "Mean": _added,
    "Min": lambda build, a, b: _extreme(build, a, b, "min"),
    "Mul": lambda build, a, b: build.apply("*", a, b),
    "Or": lambda build, a, b: build.apply("max", a, b),
    "Sub": lambda build, a, b: build.apply("-", a, b),
    "Sum": _added,
}


def combination(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if call.attribute("axis") is not None:
        raise ValueError("it broadcasts along an axis, as opsets before 7 did")
    operands = [build.real(call, at) for at in range(len(call.inputs))]
    result = reduce(partial(COMBINATIONS[call.kind], build), operands)
    return build.affine(result, 1 / len(operands)) if call.kind == "Mean" else result


def divide(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, divisor = build.real(call), build.real(call, 1)
    if divisor.values is None:
        result = build.apply("divide", x, divisor)
        keeps_order = divisor.size == 1 and build.is_unsigned(divisor)
        return build.ranked_as(x, result) if keeps_order else result
    if not divisor.values.all():
        raise ValueError("it divides by zero")
    return build.apply("*", x, 1 / divisor.values)


def power(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x, exponent = build.real(call), known(call, 1)
    if exponent.size == 1 and abs(exponent.item()) == 0.5:
        root = build.apply("sqrt", x)
        return root if exponent.item() > 0 else _reciprocal(build, root)
    if exponent.size > 1 or exponent.item() not in range(1, _GREATEST_POWER + 1):
        raise ValueError(
            f"its exponent is not a whole number from 1 to {_GREATEST_POWER}, nor 0.5 or -0.5"
        )
    return reduce(partial(build.apply, "*"), [x] * int(exponent.item()))


def clip(call: OnnxCall, build: GraphBuilder) -> Tensor:
    low, high = (
        float(np.asarray(known(call, at, name, sign * math.inf)).item())
        for at, name, sign in ((1, "min", -1), (2, "max", 1))
    )
    low, high = (x if abs(x) < _UNBOUNDED else math.copysign(math.inf, x) for x in (low, high))
    return build.clipped(build.real(call), low, high)


def batch_norm(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if call.attribute("training_mode") or any(call.proto.output[1:]):
        raise ValueError("it is in training mode; call eval() before exporting")
    x = build.real(call)
    along_channels = (-1,) + (1,) * (len(x.shape) - 2)
    gain, bias, average, variance = (
        known(call, at).astype(float).reshape(along_channels) for at in range(1, 5)
    )
    with np.errstate(all="ignore"):
        factor = gain / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return build.affine(x, factor, bias - average * factor)


def scaler(call: OnnxCall, build: GraphBuilder) -> Tensor:
    offset, scale = np.array(call.attribute("offset", [0])), np.array(call.attribute("scale", [1]))
    return build.affine(build.affine(build.real(call), 1, -offset), scale)


def equal(call: OnnxCall, build: GraphBuilder) -> Tensor:
    distance = build.magnitude(build.apply("-", build.real(call), build.real(call, 1)))
    return build.opposite(build.apply("positive", distance))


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
    rest = build.apply("*", other, build.opposite(mask))
    result = build.apply("+", build.apply("*", chosen, mask), rest)
    build.selections.add(build.beneath(result)[0])
    return result


def binarizer(call: OnnxCall, build: GraphBuilder) -> Tensor:
    threshold = call.attribute("threshold", 0.0)
    return build.apply("positive", build.affine(build.real(call), 1, -threshold))
