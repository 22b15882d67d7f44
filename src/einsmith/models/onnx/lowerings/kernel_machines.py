"""Lowers the support vector machines of `ai.onnx.ml`, whose layout is LIBSVM's."""

from functools import partial, reduce
from itertools import combinations

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Opaque, Tensor
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder
from einsmith.models.onnx.lowerings.classifiers import chosen, relabelled

_GREATEST_DEGREE = 6


def _weighted(call: OnnxCall, build: GraphBuilder, weights: Array, offsets: Array) -> Tensor:
    """Builds sums of the kernel of the input with each support vector: one for each row."""
    x = build.real(call)
    if x.size != x.shape[-1]:
        raise ValueError("it takes several rows")
    if (transform := call.attribute("post_transform", "NONE")) != "NONE":
        raise ValueError(f"its post_transform is {transform!r:.80}")
    x, name = build.reshaped(x, (1, x.size)), build.name
    vectors = np.reshape(call.attribute("support_vectors", []), (-1, x.size))
    gamma, constant, degree = call.attribute("kernel_params", (0, 0, 0))
    kind = call.attribute("kernel_type", "LINEAR")
    with build.named(f"{name}_kernel"):
        if kind == "LINEAR":
            kernel, weights = x, weights @ vectors if len(vectors) else weights
        elif kind == "RBF":
            gaps = build.apply("-", x, build.constant(vectors, f"{name}_vectors"))
            squares = build.reshaped(build.multiplied(gaps, gaps, "mk,mk->m"), (1, len(vectors)))
            kernel = build.apply("exp", build.affine(squares, -gamma))
        else:
            products = build.multiplied(x, build.constant(vectors, f"{name}_vectors"))
            inner = build.affine(products, gamma, constant)
            if kind == "SIGMOID":
                kernel = build.apply("tanh", inner)
            elif kind == "POLY" and degree in range(1, _GREATEST_DEGREE + 1):
                kernel = reduce(partial(build.apply, "*"), [inner] * int(degree))
            else:
                raise ValueError(f"its kernel is {kind!r:.80}, of degree {degree:g}")
    return build.affine(build.multiplied(kernel, build.constant(weights)), 1, offsets)


def regressor(call: OnnxCall, build: GraphBuilder) -> Tensor:
    if call.attribute("one_class"):
        raise ValueError("it has one_class set")
    weights = np.array([call.attribute("coefficients")])
    return _weighted(call, build, weights, np.array(call.attribute("rho")))


def classifier(call: OnnxCall, build: GraphBuilder) -> list[Tensor]:
    """Lowers an SVC. Each pair of classes has a margin, and a vote goes to whichever it favours."""
    classes = np.array(call.attribute("classlabels_strings") or call.attribute("classlabels_ints"))
    counts = call.attribute("vectors_per_class", [])
    if len(counts) != len(classes) or len(classes) < 2:
        raise ValueError("it has not support vectors for each of several classes")
    owners = np.arange(len(classes)).repeat(counts)
    duals = np.reshape(call.attribute("coefficients"), (len(classes) - 1, len(owners)))
    pairs = list(combinations(range(len(classes)), 2))
    weights = np.array([duals[b - 1] * (owners == a) + duals[a] * (owners == b) for a, b in pairs])
    # The signs make a margin above zero favour the second class of its pair.
    margins = _weighted(call, build, -weights, -np.array(call.attribute("rho")))
    shape = (1, len(classes) if call.attribute("prob_a") else max(2, len(pairs)))
    scores = build.add(Opaque(call.proto.op_type, "only its label can be given"), [margins], shape)
    if len(pairs) == 1:
        return [relabelled(build, chosen(build, margins, margins), classes), scores]
    firsts, seconds = np.eye(len(classes))[np.transpose(pairs)]
    with build.named(f"{build.name}_votes"):
        wins = build.multiplied(
            build.apply("positive", margins), build.constant((seconds - firsts).T)
        )
        # A tie goes to the earlier class, however the votes are rounded.
        votes = build.affine(
            wins, 1, firsts.sum(axis=0) - np.arange(len(classes)) / len(classes) / 2
        )
    return [relabelled(build, chosen(build, votes, votes), classes), scores]
