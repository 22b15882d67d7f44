"""Reads matrix products and Einsum as contractions of activations `x` with weights `w`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import Labels, Subscripts, parse
from einsmith.ir import Access, Affine, Apply, Constant, Expression, Sizes, Statement, Term
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.layouts import Shape
from einsmith.ir.statements import TOTAL
from einsmith.models.graph import Contraction, Node, Tensor
from einsmith.models.graph.graphs import INT
from einsmith.models.onnx.calls import OnnxCall


@dataclass(frozen=True)
class InputPositions:
    """Which of a node's inputs are which. Any others are scales, zero points or a residual."""

    first: int = 0
    second: int = 1
    bias: int | None = None
    type_like: int | None = None  # The output has this input's type, if not the sum's.


@dataclass(frozen=True)
class LabelledTensor:
    tensor: Tensor
    labels: Sequence[str]
    view: Shape | None = None  # It is set if the product sees the tensor in another shape.

    @property
    def shape(self) -> Shape:
        return self.tensor.shape if self.view is None else self.view


def contract(
    factors: Sequence[LabelledTensor],
    output: Sequence[str],
    dtype: DType,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Contraction:
    """Builds a product of activations, weights and any more factors. Extents of 1 broadcast."""
    subscripts = Subscripts(tuple(tuple(x.labels) for x in factors), tuple(output))
    extents = bind(subscripts, [x.shape for x in factors]).sizes
    if 0 in extents.values():
        raise ValueError("one of its tensors is empty")
    owned = [_unbroadcast(x.labels, x.shape, extents) for x in factors]
    names = _index_names(owned, subscripts.output)
    shapes: dict[str, Shape] = {}

    def access(tensor: str, labels: Sequence[str], dtype: DType) -> Access:
        shapes[tensor] = tuple(extents[label] for label in labels)
        return Access(tensor, tuple(Affine.of(names[label]) for label in labels), dtype)

    tensors = chain("xw", (f"x{at}" for at in count(2)))
    reads = tuple(map(access, tensors, owned, (x.tensor.dtype for x in factors)))
    result = access("y", output, dtype)
    epilogue: Expression = TOTAL
    if bias is not None:
        if np.broadcast_shapes(bias.shape, shapes["y"]) != shapes["y"]:
            raise ValueError(f"its bias has shape {bias.shape}, and its output {shapes['y']}")
        labels = _unbroadcast(output[len(output) - len(bias.shape) :], bias.shape, extents)
        added: Expression = access("b", labels, bias.dtype)
        added = added if beta == 1 else Apply("*", (Constant(beta), added))
        epilogue = Apply("+", (TOTAL, added))
    sizes = {names[label]: extent for label, extent in extents.items()}
    return Contraction(Statement(result, (Term(reads, alpha),), epilogue), sizes, shapes)


def _unbroadcast(labels: Sequence[str], shape: Shape, extents: Sizes) -> Labels:
    return tuple(x for x, extent in zip(labels, shape, strict=True) if extent == extents[x])


def _index_names(factors: Sequence[Labels], output: Labels) -> dict[str, str]:
    """Names the indices. The last in each role is m, n or k, unless one is so called already."""
    x, w = factors[:2]
    roles = {
        "m": [label for label in w if label in output and label not in x],
        "n": [label for label in x if label in output and label not in w],
        "k": [label for label in x if label in w and label not in output],
    }
    names = {name if name in found else found[-1]: name for name, found in roles.items() if found}
    spare: Iterator[str] = chain("bhijltuv", (f"b{at}" for at in count(1)))
    for label in chain(output, *factors):
        if label not in names:
            names[label] = next(spare)
    return names


def sum_type(x: Tensor, w: Tensor) -> DType:
    return INT if x.is_integer and w.is_integer and x.dtype.itemsize < 4 else x.dtype


def finish(
    call: OnnxCall, at: InputPositions, product: Contraction, reads: Sequence[Tensor], shape: Shape
) -> list[Node]:
    """Returns the product's node, and one for whatever else a fused or quantised operator does."""
    dtype = product.statement.output.dtype
    used = (at.first, at.second, at.bias)
    rest = [x.tensor for position, x in enumerate(call.inputs) if x and position not in used]
    like = call.optional(at.type_like)
    scaled = dtype if at.type_like is None else like.tensor.dtype if like else FLOAT32
    output = call.output(0, shape, scaled)
    if not rest and not call.attribute("activation"):
        return [call.node(product, reads, [output])]
    total = call.temporary("sum", shape, dtype)
    part = "bias" if call.kind == "ConvTranspose" else "epilogue"
    return [call.node(product, reads, [total]), call.opaque_part(part, [total, *rest], [output])]


def matrix_product(call: OnnxCall, at: InputPositions) -> list[Node]:
    """Converts MatMul, Gemm and their kin."""
    rank = 2 if "Gemm" in call.kind else None
    first, second = call.input(at.first, rank), call.input(at.second, rank)
    if call.attribute("transBatchA") or call.attribute("transBatchB"):
        raise ValueError("it transposes its batch axes")
    if not (first.shape and second.shape):
        raise ValueError("one of its operands is a scalar")
    is_swapped = first.is_constant and not second.is_constant
    row, column = "mn" if is_swapped else "nm"
    a = _matrix(first.tensor, row, "k", call.attribute("transA"))
    b = _matrix(second.tensor, "k", column, call.attribute("transB"))
    if a.shape[a.labels.index("k")] != b.shape[b.labels.index("k")]:
        raise ValueError(f"the shapes {first.shape} and {second.shape} cannot be multiplied")
    batch = max(a.labels, b.labels, key=len)[:-2]
    factors = (b, a) if is_swapped else (a, b)
    alpha, beta = call.attribute("alpha", 1), call.attribute("beta", 1)
    added = call.optional(at.bias)
    bias = added.tensor if added and beta else None
    dtype = sum_type(first.tensor, second.tensor)
    product = contract(factors, (*batch, row, column), dtype, bias, alpha, beta)
    *shape, rows, columns = product.shapes["y"]
    shape += [rows] * (len(first.shape) > 1) + [columns] * (len(second.shape) > 1)
    reads = [x.tensor for x in factors] + ([bias] if bias else [])
    return finish(call, at, product, reads, tuple(shape))


def _matrix(tensor: Tensor, row: str, column: str, is_transposed: int | None) -> LabelledTensor:
    if len(tensor.shape) == 1:
        view = (tensor.size, 1) if row == "k" else (1, tensor.size)
        return LabelledTensor(tensor, (row, column), view)
    batch = [f"batch{at}" for at in range(len(tensor.shape) - 2, 0, -1)]
    return LabelledTensor(tensor, (*batch, column, row) if is_transposed else (*batch, row, column))


def packed_matrix_product(call: OnnxCall) -> list[Node]:
    """Converts MatMulNBits, whose weights are a few bits each."""
    x = call.input(0).tensor
    w = call.temporary("weights", (call.attribute("K", 0), call.attribute("N", 0)), x.dtype)
    packed = [value.tensor for value in call.inputs[1:5] if value]
    inputs = [call.input(0), replace(call.input(1), tensor=w), *call.inputs[5:6]]
    product = matrix_product(replace(call, inputs=inputs), InputPositions(bias=2))
    return [call.opaque_part("unpacking", packed, [w]), *product]


def einsum(call: OnnxCall) -> list[Node]:
    values = call.reads
    if len(values) < 2:
        raise ValueError("it multiplies nothing")
    equation = bind(parse(call.attribute("equation", "")), [x.shape for x in values])
    factors = [
        LabelledTensor(x.tensor, labels) for x, labels in zip(values, equation.inputs, strict=True)
    ]
    if values[0].is_constant and not values[1].is_constant:
        factors[:2] = factors[1], factors[0]
    output = call.output(0, equation.output_shape, values[0].tensor.dtype)
    product = contract(factors, equation.output, output.dtype)
    return [call.node(product, [x.tensor for x in factors], [output])]


def linear_model(call: OnnxCall) -> list[Node]:
    """Converts LinearClassifier and LinearRegressor, whose weights are attributes."""
    x = call.input(0).tensor
    weights = np.array(call.attribute("coefficients", []), FLOAT32).reshape(-1, *x.shape[-1:])
    intercepts = np.array(call.attribute("intercepts") or [0] * len(weights), FLOAT32)
    w = Tensor(f"{call.name}/coefficients", weights.shape, FLOAT32, weights)
    bias = Tensor(f"{call.name}/intercepts", intercepts.shape, FLOAT32, intercepts)
    samples = LabelledTensor(x, "nk", (1, *x.shape) if len(x.shape) == 1 else None)
    product = contract([samples, LabelledTensor(w, "mk")], "nm", FLOAT32, bias)
    rows, columns = shape = product.shapes["y"]
    outputs = [call.output(0, shape, FLOAT32)]
    if call.proto.op_type == "LinearClassifier":
        names = call.attribute("classlabels_strings")
        classes = max(columns, len(names or call.attribute("classlabels_ints", [])))
        labels = call.output(0, (rows,), np.dtype(object if names else np.int64))
        outputs = [labels, call.output(1, (rows, classes), FLOAT32)]
    elif call.attribute("post_transform", "NONE") == "NONE":
        return [call.node(product, [x, w, bias], outputs)]
    scores = call.temporary("scores", shape, FLOAT32)
    epilogue = call.opaque_part("epilogue", [scores], outputs)
    return [call.node(product, [x, w, bias], [scores]), epilogue]
