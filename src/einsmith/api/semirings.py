"""Checks a call of `einsum` or `contract` in a semiring."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einsmith import dask, jax
from einsmith.ir.dtypes import as_dtype
from einsmith.ir.semirings import semiring_named
from einsmith.runtime import placeholders, sparse
from einsmith.runtime.arrays import is_on_gpu, is_tensor
from einsmith.runtime.options import Options
from einsmith.runtime.torch_state import torch_state


def in_semiring(name: object, given: Sequence[Any], options: Options) -> tuple[list[Any], Options]:
    """Returns the call's operands and options."""
    semiring, out = semiring_named(name), options.out
    if tuple(options.scales) != (1, 0) or any(options.conjugates):
        raise ValueError("alpha, beta and conj have no meaning with a semiring")
    if sparse.handler_of((*given, out)) or dask.takes(given, out) or placeholders.among(given):
        raise TypeError("a semiring takes dense arrays in memory, not block-sparse or lazy ones")
    if options.dtype is not None and as_dtype(options.dtype).kind in "biu":
        raise TypeError("a semiring's sum of nothing may be infinite, so dtype must be a float's")
    operands = [x.resolve_neg() if is_tensor(x) else x for x in given]
    if semiring.times == "*" and len(operands) > 2:
        for at, x in enumerate(operands):
            if _has_negatives(x):
                raise ValueError(
                    f"operand {at} has a negative value, but max-times multiplies three operands "
                    "or more a pair at a time, which is right only if none has"
                )
    return operands, options._replace(semiring=semiring)


def _has_negatives(x: Any) -> bool:
    """A traced tensor has no values. PyTorch's adapter multiplies those all at once instead."""
    if is_tensor(x):
        return not torch_state().is_transforming() and not x.is_complex() and bool((x < 0).any())
    if jax.is_traced([x]):
        raise TypeError("max-times must read its three operands or more, so they cannot be tracers")
    return bool(((x if is_on_gpu(x) else np.asarray(x)) < 0).any())
