"""Reads Conv, ConvTranspose and their kin as passes of a `Convolution`."""

from dataclasses import replace

from einsmith.frontends.convolution import (
    Convolution,
    Padding,
    Pass,
    convolution_of,
    per_axis,
    transposed_convolution_of,
)
from einsmith.ir import Term
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Contraction, Node, Tensor
from einsmith.models.onnx.calls import CannotRun, OnnxCall
from einsmith.models.onnx.products import InputPositions, finish, sum_type


def sliding(call: OnnxCall, x: Shape, w: Shape, groups: int) -> Convolution:
    """Returns how a convolution's or a pool's windows move."""
    if call.attribute("channels_last"):
        raise ValueError("its channels come last")
    is_same = _mode(call).startswith("SAME")
    strides, dilations = call.attribute("strides", 1), call.attribute("dilations", 1)
    padding = "same" if is_same else _explicit_padding(call, len(w) - 2)
    try:
        found = convolution_of(x, w, strides, padding, dilations, groups)
    except ValueError as error:
        raise CannotRun(f"{call.place} cannot run at these sizes: {error}") from None
    if _mode(call) == "SAME_LOWER":
        found = replace(found, padding=tuple((after, before) for before, after in found.padding))
    return found


def convolution(call: OnnxCall, at: InputPositions) -> list[Node]:
    w = call.input(at.second).tensor
    x = call.input(at.first, rank=len(w.shape)).tensor
    found = sliding(call, x.shape, w.shape, call.attribute("group", 1))
    bias = call.optional(at.bias)
    if bias and bias.tensor.size != found.filters:
        raise ValueError(f"its bias has shape {bias.shape}, for {found.filters} filters")
    reads = [x, w, bias.tensor] if bias else [x, w]
    return finish(call, at, _contraction(found, Pass.FORWARD, reads), reads, found.shape("y"))


def scattering(call: OnnxCall, x: Tensor, w: Tensor) -> Convolution:
    """Returns the convolution that a ConvTranspose is the transpose of."""
    rank = len(w.shape) - 2
    strides = per_axis("strides", call.attribute("strides", 1), rank)
    dilations = per_axis("dilations", call.attribute("dilations", 1), rank)
    extra = per_axis("output_padding", call.attribute("output_padding", 0), rank, least=0)
    groups = call.attribute("group", 1)
    whole = transposed_convolution_of(x.shape, w.shape, strides, 0, extra, groups, dilations, False)

    padding = _explicit_padding(call, rank)
    wanted = call.attribute("output_shape")
    if not wanted and _mode(call).startswith("SAME"):
        axes = zip(x.shape[2:], strides, whole.image, strict=True)
        wanted = [min(size * step, most) for size, step, most in axes]
    if wanted:
        asked = per_axis("output_shape", wanted[-rank:], rank)
        totals = [most - size for most, size in zip(whole.image, asked, strict=True)]
        is_upper = _mode(call) == "SAME_UPPER"
        starts = [max(0, total // 2 if is_upper else total - total // 2) for total in totals]
        padding = tuple((x, total - x) for x, total in zip(starts, totals, strict=True))
    image = tuple(most - sum(pads) for most, pads in zip(whole.image, padding, strict=True))
    if min(image) < 1:
        raise ValueError(f"its padding leaves an output of {image}")
    padding = tuple((x, y - more) for (x, y), more in zip(padding, extra, strict=True))
    return replace(whole, image=image, padding=padding)


def transposed_convolution(call: OnnxCall) -> list[Node]:
    """Converts a ConvTranspose.

    Its bias is a separate node, since a scatter's epilogue would add it once for each tap.
    """
    w = call.input(1).tensor
    x = call.input(0, rank=len(w.shape)).tensor
    found = scattering(call, x, w)
    product = _contraction(found, Pass.INPUT_GRAD, [x, w])
    return finish(call, InputPositions(), product, [x, w], found.shape("x"))


def _mode(call: OnnxCall) -> str:
    mode: str = call.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"):
        raise ValueError(f"there is no auto_pad {mode!r:.80}")
    return mode


def _explicit_padding(call: OnnxCall, rank: int) -> Padding:
    given = call.attribute("pads", 0) if _mode(call) == "NOTSET" else 0
    pads = per_axis("pads", given, 2 * rank, least=0)
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _contraction(found: Convolution, which: Pass, reads: list[Tensor]) -> Contraction:
    if not found.multiply_adds:
        raise ValueError("one of its tensors is empty")
    workload = found.workload(which, sum_type(*reads[:2]), has_bias=len(reads) > 2)
    (statement,) = workload.program.statements
    factors = (replace(x, dtype=y.dtype) for x, y in zip(statement.factors, reads, strict=False))
    statement = replace(statement, terms=(Term(tuple(factors)),))
    return Contraction(statement, workload.sizes, workload.shapes)
