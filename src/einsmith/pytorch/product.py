"""The operator `einsmith::product`: an einsum of one or two tensors, with a contiguous result.

No tensor has an index twice, and nothing is broadcast.
"""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache, reduce
from math import prod
from typing import Any

import torch
from opt_einsum import get_symbol

from einsmith.ir.dtypes import as_dtype, common_type
from einsmith.planning.target import DEFAULT
from einsmith.pytorch.registration import (
    PrecisionArgument,
    check_one_device,
    precision_in,
    product_rule,
    register_by_precision,
    save_factors,
)
from einsmith.runtime.contractions import contract
from einsmith.runtime.options import PLAIN, Options


def spelled(inputs: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> str:
    """Subscripts for labels of any kind, as letters in order of appearance."""
    labels = dict.fromkeys(label for each in inputs for label in each)
    letters = {label: get_symbol(at) for at, label in enumerate(labels)}
    *operands, result = ("".join(letters[x] for x in each) for each in (*inputs, output))
    return f"{','.join(operands)}->{result}"


def _split(subscripts: str) -> tuple[list[str], str]:
    inputs, output = subscripts.split("->")
    return inputs.split(","), output


@cache
def _options(precision: PrecisionArgument, *dtypes: Any) -> Options:
    """`dtypes` are the result's, and then the operands'."""
    if not precision and dtypes == (dtypes[0],) * 3 and as_dtype(dtypes[0]).kind not in "biu":
        return PLAIN  # it has the quickest shortcut, and gives neither a view nor a wider type
    policy = DEFAULT.with_precision(precision_in(precision))
    return Options(dtype=common_type(map(as_dtype, dtypes)), policy=policy)


class _ProductRules:
    @staticmethod
    def run(
        first: Any, second: Any, subscripts: str, dtype: Any, precision: PrecisionArgument
    ) -> Any:
        operands = (first,) if second is None else (first, second)
        options = _options(precision, dtype, *[x.dtype for x in operands])
        result = contract(subscripts, operands, options)
        return result if result.dtype is dtype else result.to(dtype)

    @staticmethod
    def fake(
        first: Any, second: Any, subscripts: str, dtype: Any, precision: PrecisionArgument
    ) -> Any:
        check_one_device(first, second)
        inputs, output = _split(subscripts)
        sizes: dict[str, Any] = {}
        for labels, tensor in zip(inputs, (first, second), strict=False):
            for label, extent in zip(labels, tensor.shape, strict=True):
                torch._check(sizes.setdefault(label, extent) == extent)
        return first.new_empty([sizes[label] for label in output], dtype=dtype)

    @staticmethod
    def flops(first: Any, second: Any, subscripts: str, *_: Any) -> Any:
        """As for `torch.einsum`, only the matrix product counts."""
        if second is None:
            return 0
        (left, right), output = _split(subscripts)
        sizes = dict(zip(left + right, (*first.shape, *second.shape), strict=True))
        summed = [label for label in left if label in right and label not in output]
        return 2 * prod(sizes[label] for label in (*summed, *output)) if summed else 0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        first, second, ctx.subscripts, ctx.dtype, ctx.precision = inputs
        ctx.likes = [(x.shape, x.dtype) for x in (first, second) if x is not None]
        save_factors(ctx, first, second)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        gradients: list[Any] = [None] * 5
        saved = ctx.saved_tensors  # under torch.utils.checkpoint they can be read only once
        for at in range(len(ctx.likes)):
            if gradient is not None and ctx.needs_input_grad[at]:
                gradients[at] = _gradient_of(at, ctx, gradient, saved[1 - at])
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, first_tangent: Any, second_tangent: Any, *_: None) -> Any:
        with product_rule(ctx, first_tangent, second_tangent) as pairs:
            terms = [product(*pair, ctx.subscripts, ctx.dtype, ctx.precision) for pair in pairs]
            return reduce(torch.add, terms)

    @staticmethod
    def mapped(
        call: Any,
        info: Any,
        axes: Sequence[Any],
        first: Any,
        second: Any,
        subscripts: str,
        *rest: Any,
    ) -> tuple[Any, int]:
        """The mapped axis is one more index, wherever it lies."""
        inputs, output = _split(subscripts)
        widened = [
            labels if axis is None else [*labels[:axis], "mapped", *labels[axis:]]
            for labels, axis in zip(inputs, axes, strict=False)
        ]
        return call(first, second, spelled(widened, ["mapped", *output]), *rest), 0


@lru_cache(maxsize=1024)
def _reversed(subscripts: str, at: int) -> tuple[str, str, str]:
    """An operand's labels, those of them along which its gradient varies, and the subscripts."""
    inputs, output = _split(subscripts)
    own = inputs.pop(at)
    shared = "".join([label for label in own if label in "".join([output, *inputs])])
    return own, shared, f"{','.join([output, *inputs])}->{shared}"


def _gradient_of(at: int, ctx: Any, gradient: Any, partner: Any) -> Any:
    (own, shared, subscripts), (shape, dtype) = _reversed(ctx.subscripts, at), ctx.likes[at]
    takes_real_part = gradient.is_complex() and not dtype.is_complex
    result = product(
        gradient,
        None if partner is None else partner.conj(),
        subscripts,
        gradient.dtype if takes_real_part else dtype,
        ctx.precision,
    )
    if takes_real_part:
        result = result.real.to(dtype)
    if shared == own:
        return result
    lengths = [n if label in shared else 1 for label, n in zip(own, shape, strict=True)]
    return result.reshape(lengths).expand(shape)


product = register_by_precision(
    "product",
    "Tensor first, Tensor? second, str subscripts, ScalarType dtype",
    _ProductRules,
)
