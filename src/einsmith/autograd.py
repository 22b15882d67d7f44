"""PyTorch operators whose gradients are again these operators, so all of them run on our kernels.

Importing this registers them. That happens when a tensor first needs a gradient.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from einsmith.convolutions import run_pass
from einsmith.frontends.convolution import Convolution, Pass
from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import Subscripts, from_sublists, parse
from einsmith.ir.dtypes import as_dtype, common_type, name_of, summed_in
from einsmith.planning.pairwise import plan_path
from einsmith.runtime import dispatch
from einsmith.runtime.options import Options
from einsmith.runtime.orders import check_order
from einsmith.runtime.plans import Policy
from einsmith.runtime.promotion import resolve_types

_library = torch.library.Library("einsmith", "DEF")
_library.define("product(Tensor[] operands, str labels, ScalarType dtype, bool tf32) -> Tensor")
_library.define(
    "convolve(Tensor first, Tensor second, Tensor? bias, str which, int[] sizes, bool tf32)"
    " -> Tensor"
)


def _as_tensor(given: Any) -> Any:
    return given if isinstance(given, torch.Tensor) else torch.as_tensor(np.array(given))


def _product(operands: Sequence[Any], labels: Sequence[list[int]], dtype: Any, tf32: bool) -> Any:
    return torch.ops.einsmith.product(operands, json.dumps(labels), dtype, tf32)


def _run_product(operands: list[Any], labels: str, dtype: Any, tf32: bool) -> Any:
    *inputs, output = json.loads(labels)
    common = common_type([as_dtype(dtype), *(as_dtype(x.dtype) for x in operands)])
    options = Options(dtype=common, order="C", policy=Policy(allows_tf32=tf32))
    with torch.no_grad():
        return dispatch.contract(from_sublists(inputs, output), operands, options).to(dtype)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    operands, labels, _, ctx.tf32 = inputs
    ctx.labels, ctx.wanted = json.loads(labels), [x.requires_grad for x in operands]
    ctx.likes = [(x.shape, x.dtype) for x in operands]
    # An operand is kept only for its partner's gradient.
    ctx.save_for_backward(
        *(
            x if any(ctx.wanted[:at] + ctx.wanted[at + 1 :]) else None
            for at, x in enumerate(operands)
        )
    )


def _product_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    *inputs, output = ctx.labels
    gradients: list[Any] = [None] * len(inputs)
    for at in (at for at, is_wanted in enumerate(ctx.wanted) if is_wanted):
        shape, dtype = ctx.likes[at]
        others = [other for other in range(len(inputs)) if other != at]
        labels = [output, *(inputs[other] for other in others)]
        shared = [x for x in inputs[at] if any(x in each for each in labels)]
        operands = [gradient, *(ctx.saved_tensors[other].conj() for other in others)]
        takes_real_part = gradient.is_complex() and not dtype.is_complex
        result = _product(
            operands, [*labels, shared], gradient.dtype if takes_real_part else dtype, ctx.tf32
        )
        result = result.real.to(dtype) if takes_real_part else result
        lengths = [n if x in shared else 1 for x, n in zip(inputs[at], shape, strict=True)]
        gradients[at] = result.reshape(lengths).expand(shape)
    return gradients, None, None, None


def _distinct(tensor: Any, labels: list[int]) -> tuple[Any, list[int]]:
    """A view with no axis of extent 1, and no label twice."""
    kept = [
        (label, extent) for label, extent in zip(labels, tensor.shape, strict=True) if extent != 1
    ]
    tensor, labels = tensor.reshape([extent for _, extent in kept]), [label for label, _ in kept]
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        tensor = tensor.diagonal(0, first, second)
        labels = [x for at, x in enumerate(labels) if at not in (first, second)] + repeated[:1]
    return tensor, labels


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    """One operator for each step of the path, so that the backward pass follows it in reverse."""
    if options.out is not None:
        raise ValueError(
            "out= cannot record a gradient; leave it out, or call under torch.no_grad()"
        )
    options.check_beta()
    tensors = [_as_tensor(x) for x in given]
    for at, conjugates in enumerate(options.conjugates):
        tensors[at] = tensors[at].conj() if conjugates else tensors[at]
    equation = bind(
        parse(subscripts) if isinstance(subscripts, str) else subscripts,
        [tuple(x.shape) for x in tensors],
    )
    dtypes = [as_dtype(x.dtype) for x in tensors]
    requested = () if options.dtype is None else (as_dtype(options.dtype),)
    types = resolve_types(tuple(dtypes), requested, (), options.casting, options.scales.kinds)
    dtype, wide = (getattr(torch, name_of(x)) for x in (types.common, summed_in(types.common)))
    for at in types.converted:
        tensors[at] = tensors[at].to(dtype)

    numbers = {index: at for at, index in enumerate(equation.sizes)}
    nodes = [
        _distinct(x, [numbers[y] for y in labels])
        for x, labels in zip(tensors, equation.inputs, strict=True)
    ]
    output = [numbers[x] for x in equation.output if equation.sizes[x] != 1]
    if options.allows_view and equation.only_rearranges:
        tensor, labels = nodes[0]
        return tensor.permute([labels.index(x) for x in output]).reshape(equation.output_shape)
    statement = equation.statement(dtypes, [False] * len(dtypes), types.common)
    network, path = plan_path(statement, equation.sizes, options.policy.strategy)
    tf32, alpha = options.policy.allows_tf32, options.scales.alpha
    for pair in path[:-1]:
        labels = sorted(numbers[x] for x in network.tensors[network.join(*pair)])
        operands, inputs = zip(*(nodes[x] for x in pair), strict=True)
        nodes.append((_product(list(operands), [*inputs, labels], wide, tf32), labels))
    operands, inputs = zip(*(nodes[x] for x in (path[-1] if path else [0])), strict=True)
    is_reversed = check_order(options.order) == "F"
    result = _product(
        list(operands),
        [*inputs, output[::-1] if is_reversed else output],
        dtype if alpha == 1 else wide,
        tf32,
    )
    result = result if alpha == 1 else (result * alpha).to(dtype)
    return (result.permute(list(range(result.ndim))[::-1]) if is_reversed else result).reshape(
        equation.output_shape
    )


def _encoded(x: Convolution) -> list[int]:
    before, after = zip(*x.padding, strict=True)
    return [
        x.batch,
        x.channels,
        x.filters,
        x.groups,
        x.flip,
        *x.image,
        *x.window,
        *x.stride,
        *x.dilation,
        *before,
        *after,
    ]


def _decoded(sizes: Sequence[int]) -> Convolution:
    batch, channels, filters, groups, flip, *rest = sizes
    image, window, stride, dilation, before, after = map(tuple, np.reshape(rest, (6, -1)).tolist())
    padding = tuple(zip(before, after, strict=True))
    return Convolution(
        batch, channels, filters, image, window, stride, dilation, padding, groups, bool(flip)
    )


def _run_convolve(
    first: Any, second: Any, bias: Any, which: str, sizes: list[int], tf32: bool
) -> Any:
    with torch.no_grad():
        return run_pass(Pass(which), _decoded(sizes), first, second, bias, tf32)


def _save_convolve(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    first, second, _, ctx.which, ctx.sizes, ctx.tf32 = inputs
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None
    )


def _convolve_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """Each tensor's gradient is the pass that writes that tensor."""
    *reads, written = Pass(ctx.which).tensors
    saved = zip(reads, ctx.saved_tensors, strict=True)
    tensors = {name: x.conj() for name, x in saved if x is not None} | {written: gradient}
    gradients: list[Any] = [None] * 6
    for at, name in enumerate(reads):
        if ctx.needs_input_grad[at]:
            which = next(x for x in Pass if x.tensors[-1] == name)
            first, second = (tensors[x] for x in which.tensors[:2])
            gradients[at] = torch.ops.einsmith.convolve(
                first, second, None, which.value, ctx.sizes, ctx.tf32
            )
    if ctx.needs_input_grad[2]:
        gradients[2] = _product(
            [gradient], [list(range(gradient.ndim)), [1]], gradient.dtype, False
        )
    return tuple(gradients)


def convolve(which: Pass, convolution: Convolution, x: Any, w: Any, bias: Any, tf32: bool) -> Any:
    x, w, bias = (None if given is None else _as_tensor(given) for given in (x, w, bias))
    is_batched = x.ndim == w.ndim
    result = torch.ops.einsmith.convolve(
        x if is_batched else x[None], w, bias, which.value, _encoded(convolution), tf32
    )
    return result if is_batched else result[0]


for _name, _run, _save, _backward in (
    ("product", _run_product, _save_product, _product_backward),
    ("convolve", _run_convolve, _save_convolve, _convolve_backward),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_autograd(
        f"einsmith::{_name}", _backward, setup_context=_save, lib=_library
    )
